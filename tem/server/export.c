#include "server/export.h"

#include <errno.h>

static struct logger failure_logger;

static void on_failure(void)
{
	logger_printf(failure_logger, TRUMPET_LOG_ERROR,
		      "an --export has failed, and sends nothing until tem serve restarts");
}

int server_open_exports(struct server *server, struct trumpet_error *error)
{
	const struct server_settings *settings = server->settings;
	const struct export_owner owner = {&settings->exports, server->logger,
					   .state_directory = server->state.path,
					   .on_failure = on_failure};

	if (export_settings_have_packets(&settings->exports))
		return error_set(error, EINVAL,
				 "a controller sees no packets, so give --export flows=URL and "
				 "vectors=URL to each tpm");
	failure_logger = server->logger;
	return export_settings_validate(&settings->exports, !settings->quiet, error)
		       ?: exports_open(&owner, NULL, &server->exports, error);
}

void server_close_exports(struct server *server)
{
	struct trumpet_error error;

	if (exports_close(server->exports, &error))
		logger_printf(server->logger, TRUMPET_LOG_ERROR, "%s", error.message);
	server->exports = NULL;
}
