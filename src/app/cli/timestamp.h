/* Parses the timestamps of the command line and the HTTP API. Stateless and thread-safe. */
#pragma once

#include "util/util.h"

/*
 * Parses an RFC 3339 timestamp, a prefix of one that ends with the day or the minute, or an age
 * such as "2h", which is subtracted from `now_ns`. A timestamp without an offset is in UTC. The
 * result is Unix time, and 0 for any earlier time. Fails with -EINVAL.
 */
int timestamp_parse_ms(const char *text, uint64_t now_ns, uint64_t *time_ms,
		       struct trumpet_error *error);
