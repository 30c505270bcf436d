/*
 * Tunes an event's thresholds, for `tem tune` and the replays. The caller runs the tuning's report
 * event, which reports every group that the tuned event tests, and passes in its firings.
 *
 * Each comparison of `when` is tuned on its own, with the others as written. A tuning keeps the
 * distribution of each compared value, and the million most extreme values, from which it counts
 * the firings, groups and incidents of each candidate threshold exactly. One thread at a time.
 * A firing costs one evaluation of `when` for each comparison, and a report about 10 passes over
 * the kept values.
 */
#pragma once

#include "language/event.h"
#include "util/buffer.h"

struct tuning;

/* Takes a reference to `event`. Fails with -EINVAL for a template. */
int tuning_new(const struct event_def *event, struct tuning **result, struct trumpet_error *error);
/* Accepts NULL. */
void tuning_free(struct tuning *tuning);

/* It has the tuned event's name, and lives as long as the tuning. */
const struct event_def *tuning_get_report_event(const struct tuning *tuning);
/* Firings come in order of their windows. */
void tuning_add_firing(struct tuning *tuning, const struct trumpet_firing *firing);
/* Appends a section of text, or a line of JSON, for each comparison. */
void tuning_write_report(struct tuning *tuning, bool json, struct buffer *out);
