/* Formats the `label` and `summary` of a live incident. Each function appends, and keeps no state.
 */
#pragma once

#include "util/buffer.h"

/* {"severity":"page","team":"payments"} */
void format_labels_json(struct buffer *out, const struct trumpet_incident *incident);
/*
 * The summary with the incident's keys, attributes and peak values, as one line of valid UTF-8.
 * `summary_template` must not be NULL.
 */
void format_summary(struct buffer *out, const struct trumpet_incident *incident);
