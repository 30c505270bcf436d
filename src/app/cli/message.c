#include "app/cli/command.h"

#include <errno.h>
#include <stdio.h>

#include "app/output/format.h"
#include "app/output/progress.h"
#include "util/buffer.h"

/* One write, so that messages from several threads or processes do not mix. */
void cli_print_message(const char *format, ...)
{
	SCOPED_BUFFER message = {0}, line = {0};
	va_list arguments;

	va_start(arguments, format);
	buffer_vprintf(&message, format, arguments);
	va_end(arguments);
	format_log_line(&line, TRUMPET_LOG_INFO, buffer_cstr(&message));
	progress_clear();
	fputs(message.failed || line.failed ? "out of memory\n" : buffer_cstr(&line), stderr);
}

int cli_usage_error(const char *format, ...)
{
	SCOPED_BUFFER cause = {0};
	va_list arguments;

	va_start(arguments, format);
	buffer_vprintf(&cause, format, arguments);
	va_end(arguments);
	cli_print_message("%s; see '%s %s --help'", buffer_cstr(&cause),
			  program_invocation_short_name, cli_current_command->name);
	return EXIT_USAGE;
}

int cli_report_error(int rc, const struct trumpet_error *error)
{
	if (!rc)
		return EXIT_SUCCESS;
	cli_print_message("%s", error->message);
	return rc == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
}

void cli_log(enum trumpet_log_level level, const char *message, void *)
{
	cli_print_message("%s%s", level == TRUMPET_LOG_WARNING ? "warning: " : "", message);
}
