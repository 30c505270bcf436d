#include "commands/commands.h"

#include <signal.h>
#include <sys/stat.h>

#include "app/cli/reload.h"
#include "app/output/watchdog.h"
#include "server/loop.h"
#include "server/requests.h"
#include "web/command_api.h"
#include "web/http_routes.h"

static int serve_socket(struct server *server, struct trumpet_error *error)
{
	const int fd = state_listen(&server->state, error);

	if (fd < 0)
		return fd;
	const int rc = listener_start(fd, requests_dispatch, server, error);
	if (!rc) {
		logger_printf(server->logger, TRUMPET_LOG_INFO,
			      "listening for hosts on %s, with %zu events and the key in %s",
			      loop_get_address(), server->catalog.entries.count,
			      server->state.path);
		hooks_close_orphans(server->hooks);
		server_run(server);
		listener_stop();
	}
	state_unlisten(&server->state, fd);
	return rc;
}

static int run_serve(void *user, const struct cli_operands *)
{
	const struct server_settings *settings = user;
	static struct server server;
	struct trumpet_error error;

	umask(S_IRWXG | S_IRWXO);
	/* Exceeding RLIMIT_FSIZE must fail the write, as a full disk does. */
	signal(SIGXFSZ, SIG_IGN);

	int rc = server_open(&server, settings, &error);

	if (!rc && settings->http.address &&
	    !(rc = http_start(&settings->http, routes_handle_request, &server, &error)))
		logger_printf(server.logger, TRUMPET_LOG_INFO, "the page is at %s", http_get_url());
	rc = rc ?: reload_start(server_reload, &server, server.logger, &error);
	rc = rc ?: inventory_sources_start(&server, &error);
	rc = rc ?: serve_socket(&server, &error);
	reload_stop();
	http_stop();
	server_close(&server);
	watchdog_start();
	server_drain(&server);
	return cli_report_error(rc, &error);
}

#define AT(member) offsetof(struct server_settings, member)
static const struct option_spec serve_options[] = {
	STATE_OPTION(AT(state)),
	{"listen", 0, "ADDR:PORT", "where hosts connect, over UDP (default 0.0.0.0:7474)",
	 option_set_string, AT(listen)},
	{"json", 0, NULL, "print every firing as a line of JSON", option_set_flag, AT(json)},
	{"quiet", 'q', NULL, "print no results", option_set_flag, AT(quiet)},
	{"deadline", 0, "TIME", "how long a window waits for a silent host (default 2s)",
	 option_set_duration, AT(deadline_ns)},
	{"forget-after", 0, "TIME", "forget a host that has been down this long (default 10min)",
	 option_set_duration, AT(forget_after_ns)},
	{"group-memory", 0, "SIZE", "memory for the groups of one event's window", option_set_size,
	 AT(group_memory)},
	{"http-tokens", 0, "FILE", "accept these tokens: lines of NAME admin|read-only TOKEN",
	 option_set_string, AT(http.tokens_file)},
	{"page-url", 0, "URL", "the page's address in notifications (default: from --http)",
	 option_set_string, AT(page_url)},
	{"drop-net-admin", 0, NULL, "give up CAP_NET_ADMIN once the socket has its buffers",
	 option_set_flag, AT(drop_net_admin)},
	{0},
};

const struct cli_command serve_command = {
	.name = "serve",
	.usage = "[OPTION]...",
	.summary = "Run the controller",
	.details = "The first start makes the state directory and the key that hosts need. It\n"
		   "prints what `tem watch` would, and stops on Ctrl-C or SIGTERM. SIGHUP reloads\n"
		   "the --hooks and --inventory files, the key, the tokens and the certificate.",
	.example = "tem serve --state ~/trumpet --listen 10.0.0.9:7474",
	.options = {{serve_options, 0},
		    {inventory_options, AT(inventory.path)},
		    {kubernetes_options, AT(inventory)},
		    {hook_options, AT(hooks)},
		    {export_options, AT(exports)},
		    {history_options, AT(history)},
		    {http_options, AT(http)}},
	.settings = &(struct server_settings){.http.post_prefix = API_COMMAND_PREFIX},
	.has_reload = true,
	.run = run_serve,
};
