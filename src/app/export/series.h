/*
 * Prometheus time series for events: firing and incident counters by event, and each named value
 * with its group as labels. Groups come from the network, so the number of values is capped, and
 * one event may use a quarter of the cap. Idle series expire. The module copies all strings, and
 * the set lasts as long as the process.
 *
 * A mutex makes every function thread-safe. Recording a value costs formatting its labels and one
 * lookup.
 */
#pragma once

#include "util/buffer.h"

enum { SERIES_DEFAULT_LIMIT = 10000 };

struct series;

/* `limit` caps values and events separately; 0 selects the default. NULL if memory runs out. */
struct series *series_new(size_t limit);

/* A pinned event's counters start at 0 and never expire, so `increase` sees its first incident. */
void series_set_pinned(struct series *series, const char *name, bool is_pinned);
void series_unpin_all(struct series *series);
/* The instances "NAME.NUMBER" count as the event `name` from now on, since they may outlive it. */
void series_add_template(struct series *series, const char *name);
void series_record_firing(struct series *series, const struct trumpet_firing *firing);
/* A resumed incident was open before a restart: it counts as open, and not as opened. */
void series_record_incident(struct series *series, const struct trumpet_incident *incident,
			    bool is_resumed);

void series_put_metrics(struct series *series, struct buffer *out, uint64_t now_ns);
