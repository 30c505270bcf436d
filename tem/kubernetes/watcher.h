/*
 * Follows a Kubernetes cluster's pods, services, endpoint slices and nodes, on a thread of its own,
 * and turns them into an inventory. It retries every failure with backoff, and meanwhile the last
 * inventory stays in effect.
 */
#pragma once

#include "inventory/inventory.h"
#include "util/log.h"

struct kube_watcher;

struct kube_watcher_settings {
	const char *kubeconfig_path; /* NULL in a pod; must outlive the watcher */
	struct logger logger;
	/* Runs on the watcher's thread, once everything has been listed and after each change. */
	void (*on_inventory)(void *user, const struct inventory *inventory);
	void *user;
};

/* Reads the configuration, and makes no request yet. -EINVAL is a usage error. */
int kube_watcher_new(const struct kube_watcher_settings *settings, struct kube_watcher **result,
		     struct trumpet_error *error);
int kube_watcher_start(struct kube_watcher *watcher, struct trumpet_error *error);
/* Stops the thread. Accepts NULL. */
void kube_watcher_free(struct kube_watcher *watcher);

/* From any thread: whether every resource is being watched. */
bool kube_watcher_is_current(const struct kube_watcher *watcher);
