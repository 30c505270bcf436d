#include "app/export/stream/transport.h"

#include <stdio.h>

#include "util/clock.h"

void transport_warn(struct transport *transport, const char *format, ...)
{
	struct trumpet_error cause;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause.message, sizeof(cause.message), format, arguments);
	va_end(arguments);
	logger_warn_ratelimited(transport->owner->logger, &transport->log_limit,
				clock_get_ns(CLOCK_MONOTONIC_COARSE), "export of %s to %s: %s",
				export_kind_get_name(transport->target->kind),
				transport->target->url, cause.message);
}

void transport_fail(struct transport *transport, int code, const char *format, ...)
{
	va_list arguments;

	if (transport->rc)
		return;
	va_start(arguments, format);
	vsnprintf(transport->error.message, sizeof(transport->error.message), format, arguments);
	va_end(arguments);
	transport->rc = -code;
	if (transport->owner->on_failure)
		transport->owner->on_failure();
}
