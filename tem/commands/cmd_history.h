/* The server's handlers for the commands that read the history, when a client is remote. */
#pragma once

#include "server/requests.h"

command_handler history_handle_list, history_handle_show, history_handle_packets,
	history_handle_sql;
