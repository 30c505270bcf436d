/*
 * POST /api/commands/COMMAND: runs any request of server/requests.h as the client's token, and
 * streams the response. It runs on the HTTP connection's thread, and the request on its own.
 */
#pragma once

#include "app/export/http.h"
#include "web/api_json.h"

void command_api_handle_request(struct http_exchange *exchange);
