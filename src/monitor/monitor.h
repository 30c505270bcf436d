/*
 * What the programs need of a monitor beyond the public API. Any thread may call these functions,
 * which take the monitor's lock.
 */
#pragma once

#include "inventory/inventory.h"
#include "language/event.h"
#include "language/event_set.h"
#include "util/counter_ids.h"

/* As trumpet_open, with parsed events. It sets options.size. */
int monitor_open_with_events(struct trumpet_options options, const struct event_set *events,
			     struct trumpet **monitor, struct trumpet_error *error);
/*
 * Makes `events` the complete set of the monitor's own events, as local_events_replace_all does,
 * and reads the key again unless `key_file` is NULL. An error changes nothing.
 */
int monitor_reload(struct trumpet *monitor, const struct event_set *events, const char *key_file,
		   struct trumpet_error *error);

/*
 * For a source whose departures mark which packets cross an overlay guest's port. Any other packet
 * with such a guest's address is on its way to or from a gateway, and counts only in the tunnel.
 */
void monitor_exclude_overlay_addresses(struct trumpet *monitor);

/* As host_set_own_inventory. */
int monitor_set_inventory(struct trumpet *monitor, const struct inventory *inventory,
			  struct trumpet_error *error);

struct exporter_settings;

/* Starts flow records or vectors; see host/export/exporter.h. Call it before a core is opened. */
int monitor_start_export(struct trumpet *monitor, const struct exporter_settings *settings,
			 struct trumpet_error *error);

/* As trumpet_counters, by enum counter_id. */
void monitor_get_counters(struct trumpet *monitor, uint64_t values[COUNTER_COUNT]);
