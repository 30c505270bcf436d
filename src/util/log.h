/*
 * The one way in which a module reports a message to its owner. A logger is a callback and its
 * argument, and is copied by value. It is as thread-safe as its callback. Polling cores never log.
 */
#pragma once

#include "util/util.h"

/* All zeros discards messages. The callback has the signature of trumpet_options.on_log. */
struct logger {
	void (*on_log)(enum trumpet_log_level level, const char *message, void *user);
	void *user;
};

/* The state of one kind of message that can repeat without end. All zeros is its initial value. */
struct log_ratelimit {
	uint64_t next_ns;
};

constexpr uint64_t LOG_RATELIMIT_INTERVAL_NS = 10 * NS_PER_S;

/* A message is truncated to the size of trumpet_error.message. */
void logger_printf(struct logger logger, enum trumpet_log_level level, const char *format, ...)
	PRINTF_LIKE(3, 4);
/* Logs a warning, at most once in LOG_RATELIMIT_INTERVAL_NS of the clock that `now_ns` is on. */
void logger_warn_ratelimited(struct logger logger, struct log_ratelimit *limit, uint64_t now_ns,
			     const char *format, ...) PRINTF_LIKE(4, 5);
