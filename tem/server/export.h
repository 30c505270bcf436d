/* The controller's exports of firings and incidents. */
#pragma once

#include "server/server.h"

/* Needs the server's state directory and logger. Returns -EINVAL for a usage error. */
int server_open_exports(struct server *server, struct trumpet_error *error);
/* What Kafka has not acknowledged stays in the state directory. */
void server_close_exports(struct server *server);
