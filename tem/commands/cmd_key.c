#include "commands/commands.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/auth_key.h"
#include "state.h"

struct key_settings {
	const char *state, *output;
};

static int derive_host_key(const char *directory, const char *host, struct auth_key *key,
			   struct trumpet_error *error)
{
	char path[PATH_MAX];
	struct state_dir state;
	struct auth_key shared;
	const int rc = state_open(&state, directory, error)
			       ?: auth_key_read(state_get_path(&state, STATE_KEY_FILE, path),
						&shared, error);

	state_close(&state);
	if (rc == -ENOENT)
		return error_set(error, ENOENT, "%s has no key yet; the first `tem serve` makes it",
				 state.path);
	return rc ?: auth_key_derive(&shared, host, key, error);
}

static int run_key(void *user, const struct cli_operands *hosts)
{
	const struct key_settings *settings = user;
	char text[KEY_TEXT_BYTES];
	struct trumpet_error error;
	struct auth_key key;

	int rc = derive_host_key(settings->state, hosts->items[0], &key, &error);
	if (!rc && settings->output)
		rc = auth_key_write(settings->output, &key, &error);
	if (rc)
		return cli_report_error(rc, &error);
	if (!settings->output) {
		struct stat output;

		/* A file that shell redirection has just created may be world-readable. */
		if (!fstat(STDOUT_FILENO, &output) && S_ISREG(output.st_mode) && !output.st_size)
			fchmod(STDOUT_FILENO, S_IRUSR | S_IWUSR);
		auth_key_format(&key, text);
		fputs(text, stdout);
	}
	return EXIT_SUCCESS;
}

static const struct option_spec key_options[] = {
	STATE_OPTION(offsetof(struct key_settings, state)),
	{"output", 'o', "FILE", "write a new file, for its owner only", option_set_string,
	 offsetof(struct key_settings, output)},
	{0},
};

const struct cli_command key_command = {
	.name = "key",
	.usage = "[OPTION]... HOST",
	.summary = "Issue a key that speaks for one host only",
	.details = "Give it to that host's `tpm run --key`, in place of the shared key.",
	.example = "tem key web1 -o web1.key",
	.options = {{key_options, 0}},
	.settings = &(struct key_settings){0},
	.max_operands = 1,
	.operand_hint = "name one host",
	.run = run_key,
};
