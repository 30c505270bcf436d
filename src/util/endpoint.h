/*
 * Parses, resolves and formats ADDR:PORT: "10.0.0.1:7474", "[::1]:7474", "controller.example" or
 * "7474". Endpoints are plain values, and any thread may call these functions.
 */
#pragma once

#include <netinet/in.h>

#include "util/util.h"

enum { CONTROLLER_PORT = 7474, ENDPOINT_TEXT_BYTES = 80 };

struct endpoint {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t size;
};

struct endpoint_name {
	char host[255]; /* an address or a host name */
	uint16_t port;
};

/* The defaults replace a part that `text` omits. Fails with -EINVAL. */
int endpoint_split(const char *text, const char *default_host, uint16_t default_port,
		   struct endpoint_name *name, struct trumpet_error *error);
bool endpoint_has_valid_host_name(const struct endpoint_name *name);
/* May block, unless getaddrinfo's `flags` have AI_NUMERICHOST. Fails with -EHOSTUNREACH. */
int endpoint_resolve(const struct endpoint_name *name, int flags, struct endpoint *endpoint,
		     struct trumpet_error *error);
/* endpoint_split, then endpoint_resolve. */
int endpoint_parse(const char *text, const char *default_host, uint16_t default_port,
		   struct endpoint *endpoint, struct trumpet_error *error);
/* Returns `text`. */
const char *endpoint_format(const struct sockaddr *address, char text[ENDPOINT_TEXT_BYTES]);
bool endpoint_is_loopback(const struct endpoint *endpoint);
