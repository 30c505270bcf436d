#include "util/util.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

int error_set(struct trumpet_error *error, int code, const char *format, ...)
{
	if (error) {
		va_list arguments;
		va_start(arguments, format);
		vsnprintf(error->message, sizeof(error->message), format, arguments);
		va_end(arguments);
	}
	return -code;
}

int error_add_context(struct trumpet_error *error, int rc, const char *format, ...)
{
	struct trumpet_error context;
	va_list arguments;

	if (!rc || !error)
		return rc;
	const struct trumpet_error cause = *error;

	va_start(arguments, format);
	vsnprintf(context.message, sizeof(context.message), format, arguments);
	va_end(arguments);
	return error_set(error, -rc, "%s: %s", context.message, cause.message);
}

int error_no_memory(struct trumpet_error *error)
{
	return error_set(error, ENOMEM, "out of memory");
}
