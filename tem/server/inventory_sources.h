/*
 * The sources of the controller's inventory, a file and a Kubernetes cluster, and their union.
 * Where both give a prefix the same attribute, the file wins. Each source is updated by its own
 * thread, which holds server_lock only to hand over the result.
 */
#pragma once

#include <pthread.h>

#include "app/inventory/inventory_file.h"
#include "inventory/timeline.h"
#include "util/buffer.h"

struct server;

struct inventory_settings {
	const char *path, *kubeconfig_path;
	bool uses_kubernetes;
};

/* For a struct inventory_settings. */
extern const struct option_spec kubernetes_options[];

struct inventory_sources {
	struct kube_watcher *watcher;
	pthread_mutex_t mutex; /* guards the next four, and is taken before server_lock */
	struct inventory *file, *cluster, *merged;
	bool is_merge_incomplete; /* memory ran out */

	/* Guarded by server_lock */
	struct inventory *current;
	bool is_awaited; /* the cluster has not been listed yet */
};

/* Reads the file and the cluster's configuration, before the controller starts. */
int inventory_sources_open(struct server *server, struct trumpet_error *error);
/* Starts to follow the cluster, once there is a controller. */
int inventory_sources_start(struct server *server, struct trumpet_error *error);
/* Also accepts a server for which inventory_sources_open was not called or failed. */
void inventory_sources_close(struct server *server);

/* The two steps of a reload. The first changes nothing, and returns a new reference. */
int inventory_sources_reread_file(const struct server *server, struct inventory **inventory,
				  struct trumpet_error *error);
void inventory_sources_set_file(struct server *server, const struct inventory *inventory);

/* The controller's `align_inventory`; `user` is the server. */
void inventory_sources_align(void *user, struct inventory_alignment *alignment);
/* As inventory_check_event, for the current inventory. It takes server_lock. */
bool inventory_sources_check_event(struct server *server, const struct event_def *event,
				   struct logger logger);
void inventory_sources_put_metrics(struct server *server, struct buffer *out);
