/*
 * Events that commands build: from clauses without a name, from a filter alone, or from another
 * event. Stateless. Each function returns 0, -ENOMEM, or -EINVAL with "ORIGIN:LINE:COLUMN: cause",
 * where the position is in the caller's `text`. The caller releases the event with event_unref.
 */
#pragma once

#include "language/event.h"

/* The name of the events that query_parse_clauses returns. */
#define QUERY_NAME "query"

/* Parses the clauses of one event, such as "show count() per srcIP". It refuses actions. */
int query_parse_clauses(const char *text, struct event_parse_options options,
			const struct event_def **event, struct trumpet_error *error);
/* Parses what may follow `where`, into an event that counts and records those packets. */
int query_parse_capture(const char *text, struct event_parse_options options,
			const struct event_def **event, struct trumpet_error *error);
/* Returns canonical text, without file(), from which one of those two gives `event` again. */
const char *query_get_text(const struct event_def *event);
/* Parses what may follow `per`. */
int query_parse_keys(const char *text, const char *origin, struct key_set *keys,
		     struct trumpet_error *error);

/* Copies `event` under another name. */
int query_rename(const struct event_def *event, const char *name, const struct event_def **renamed,
		 struct trumpet_error *error);
/*
 * Builds a report of every group that `event` tests. Its values begin with those that the `when` of
 * `event` reads, at the same indexes. With `top`, all groups are reported, in order of rank.
 */
int query_derive_report(const struct event_def *event, const struct event_def **report,
			struct trumpet_error *error);
