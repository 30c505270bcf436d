#include "commands/commands.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "commands/client.h"
#include "state.h"

#define CURSOR_HOME "\033[H"
#define CLEAR_LINE "\033[K"
#define CLEAR_BELOW "\033[J"
#define WRAPPING(on) ((on) ? "\033[?7h" : "\033[?7l")

/* Overwrites the previous screen, truncated to the terminal's size. */
static void draw_screen(const char *screen)
{
	struct winsize size = {0};

	ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
	printf(CURSOR_HOME "%s", WRAPPING(false));
	for (unsigned row = 1; *screen && row != size.ws_row; row++) {
		const int length = (int)strcspn(screen, "\n");

		printf(CLEAR_LINE "%.*s\n", length, screen);
		screen += length + (screen[length] != 0);
	}
	printf(CLEAR_BELOW "%s", WRAPPING(true));
	fflush(stdout);
}

static int run_top(void *settings, const struct cli_operands *)
{
	SCOPED_BUFFER screen = {0};
	const struct client_request request = {.output = isatty(STDOUT_FILENO) ? &screen : NULL};
	int status;

	while (!(status = client_run(settings, &request)) && request.output) {
		draw_screen(buffer_cstr(&screen));
		buffer_clear(&screen);
		sleep(1);
	}
	return status;
}

const struct cli_command top_command = {
	.name = "top",
	.usage = "[OPTION]...",
	.summary = "Show open incidents, events and hosts, live",
	.details = "Ctrl-C ends it. Into a file or a pipe, it prints one screen.",
	.example = "tem top",
	.options = {{connection_options, 0}},
	.settings = &(struct client_settings){0},
	.run = run_top,
};
