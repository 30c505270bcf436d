/*
 * Follows the namespace's network devices through netlink, on a thread of its own. It publishes
 * each state as a netdev_table, and sets the capture's policies and promiscuous modes to match.
 *
 * One thread, the reader, calls netdev_watcher_get_view, which never blocks. Any thread may copy
 * the table. A change costs time in proportion to the number of devices.
 */
#pragma once

#include "iface_capture.h"
#include "netdev.h"
#include "util/log.h"

struct netdev_watcher;

struct netdev_watcher_settings {
	const string_list *patterns;
	struct iface_capture *capture;
	struct logger logger;
	bool is_promiscuous;
	bool derives_ownership; /* guests and departures matter also on unwatched interfaces */
};

/* What the settings point to must outlive the watcher. */
int netdev_watcher_open(const struct netdev_watcher_settings *settings,
			struct netdev_watcher **opened, struct trumpet_error *error);
void netdev_watcher_close(struct netdev_watcher *watcher);

/* The times are CLOCK_MONOTONIC. */
struct netdev_view {
	const struct netdev_table *table; /* valid until the next view */
	uint64_t complete_until_ns; /* the table has every change announced before this time */
	uint64_t gap_until_ns; /* a watched interface was not captured in full up to this time */
	int rc;		       /* the negative errno that ended the watcher's thread, or 0 */
};

/* The reader has finished with the records before `processed_ns`. Makes one system call. */
struct netdev_view netdev_watcher_get_view(struct netdev_watcher *watcher, uint64_t now_ns,
					   uint64_t processed_ns);

/*
 * Replaces the caller's copy of the table, which may be NULL, if it is out of date. The caller
 * frees the last one. Returns 0 or -ENOMEM.
 */
int netdev_watcher_update_copy(struct netdev_watcher *watcher, struct netdev_table **copy);
