/*
 * Several simulated controllers around a model of their database. As in `tem serve --cluster`, an
 * instance commits its output and state a little after it produces them, and only while it has its
 * lease. So `output` gets what the history would have.
 */
#pragma once

#include "service.h"

struct cluster_instance {
	struct simulated_cluster *cluster;
	struct simulated_instance *process;
	bool is_partitioned;	 /* from the database and the other instances, but not from hosts */
	uint64_t fence;		 /* 0 until it has a lease */
	uint64_t loaded_version; /* of the assignment that its controller runs */
	uint64_t hosts_serial;
	bool is_started, is_coordinator;
	bool *runs_event;     /* by event index */
	uint64_t *watermarks; /* by event index */
	struct buffer checkpoint_log, uncommitted_output;
	uint64_t sync_due_ns;
};

struct simulated_lease {
	uint64_t fence, renewed_ns; /* the fence is 0 without a lease */
};

/* Set the members before `is_database_away`, and zero the rest. */
struct simulated_cluster {
	/* Only `sim`, `events` and the callbacks are used. The callbacks append to `output`. */
	const struct simulated_service *service;
	struct buffer *output;
	uint64_t lease_ns;

	bool is_database_away;
	struct cluster_instance instances[MAX_SIMULATED_INSTANCES];
	/* The database. The leases are by instance index, and the arrays by event index. */
	struct simulated_lease leases[MAX_SIMULATED_INSTANCES];
	uint64_t version, coordinator_fence, next_incident_id, returned_ns;
	uint64_t *owners, *watermarks;
	struct buffer stored_log;
	/* The coordinator's last `save_hosts`, which the others get after a random delay. */
	struct buffer hosts;
	uint64_t hosts_serial;
	size_t handover_count, takeover_count;
};

/* Starts the simulation's `instance_count` instances. */
void cluster_start(struct simulated_cluster *cluster);
void cluster_start_instance(struct simulated_cluster *cluster, size_t index);
/* As after SIGTERM, or without `is_clean` as after SIGKILL. Does nothing if it is not running. */
void cluster_stop_instance(struct simulated_cluster *cluster, size_t index, bool is_clean);
/* Returns NULL unless the coordinator is running. */
struct controller *cluster_get_coordinator(const struct simulated_cluster *cluster);
void cluster_step(struct simulated_cluster *cluster, uint64_t step_ns);
/* Closes the open incidents, and frees everything. */
void cluster_finish(struct simulated_cluster *cluster);
