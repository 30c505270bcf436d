#include "util/log.h"

#include <stdarg.h>
#include <stdio.h>

static PRINTF_LIKE(3, 0) void log_formatted(struct logger logger, enum trumpet_log_level level,
					    const char *format, va_list arguments)
{
	struct trumpet_error text;

	if (!logger.on_log)
		return;
	vsnprintf(text.message, sizeof(text.message), format, arguments);
	logger.on_log(level, text.message, logger.user);
}

void logger_printf(struct logger logger, enum trumpet_log_level level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	log_formatted(logger, level, format, arguments);
	va_end(arguments);
}

void logger_warn_ratelimited(struct logger logger, struct log_ratelimit *limit, uint64_t now_ns,
			     const char *format, ...)
{
	va_list arguments;

	if (now_ns < limit->next_ns)
		return;
	limit->next_ns = now_ns + LOG_RATELIMIT_INTERVAL_NS;
	va_start(arguments, format);
	log_formatted(logger, TRUMPET_LOG_WARNING, format, arguments);
	va_end(arguments);
}
