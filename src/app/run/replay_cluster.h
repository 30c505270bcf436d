/*
 * Replays captures through several hosts and a controller in one thread. The cluster owns them,
 * and they exchange their usual datagrams without loss or delay. Firings are
 * deterministic: ordered by window end, and then by the order in which the events were added.
 */
#pragma once

#include "controller/controller.h"
#include "host/host.h"

struct replay_cluster;

struct replay_cluster_host {
	const char *name; /* valid and unique */
	struct value_set owned;
};

/* `base_settings` applies to every host. The cluster sets the controller's key and `send`. */
int replay_cluster_new(const struct replay_cluster_host *hosts, size_t count,
		       const struct host_settings *base_settings,
		       struct controller_settings settings, struct controller_callbacks callbacks,
		       struct replay_cluster **result, struct trumpet_error *error);
/* Call it even if replay_cluster_new failed. Accepts NULL. */
void replay_cluster_free(struct replay_cluster *cluster);

/* Events may be added and removed before the first frame, or from a callback. */
struct controller *replay_cluster_get_controller(struct replay_cluster *cluster);

/* Passes frames to one host. Calls for all hosts must be in order of time. */
void replay_cluster_observe(struct replay_cluster *cluster, size_t host_index,
			    const struct trumpet_frame *frames, uint32_t count);
/* The host's capture is truncated at `time_ns`, so its events are partial from then on. */
void replay_cluster_truncate(struct replay_cluster *cluster, size_t host_index, uint64_t time_ns);
/* Closes the open windows and delivers their firings. Returns 0, or -ENOMEM if any were lost. */
int replay_cluster_finish(struct replay_cluster *cluster, struct trumpet_error *error);

/* Sums the counters over the hosts. */
void replay_cluster_get_counters(const struct replay_cluster *cluster,
				 uint64_t values[COUNTER_COUNT]);
