/*
 * Keeps the monitor's list of owned addresses current. It follows addresses, routes, neighbours and
 * forwarding through netlink, takes the guest detector's reports, and calls ownership_derive.
 *
 * One thread at a time uses it. Its calls may block, on the kernel and on the monitor.
 */
#pragma once

#include "guest_detector.h"
#include "port_roles.h"
#include "util/log.h"

struct address_watcher;

/* What these point to must outlive the watcher. */
struct address_watcher_settings {
	struct trumpet *monitor;
	struct guest_detector *detector;
	struct port_roles *roles; /* the watcher writes it */
	struct logger logger;
	bool is_promiscuous;
};

int address_watcher_open(const struct address_watcher_settings *settings,
			 struct address_watcher **opened, struct trumpet_error *error);
void address_watcher_close(struct address_watcher *watcher);

/* Applies what has changed since the last call. Without a change it makes two system calls. */
int address_watcher_update(struct address_watcher *watcher, const struct netdev_table *devices,
			   struct trumpet_error *error);
