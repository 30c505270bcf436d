#include "app/run/replay_cluster.h"

#include "host/uplink/uplink.h"
#include "protocol/datagram.h"

struct replay_node {
	struct replay_cluster *cluster;
	struct host *host;
	struct trumpet_core *core;
	struct uplink *uplink;
	uint64_t truncated_ns; /* 0 unless its capture is truncated */
};

struct replay_datagram {
	uint32_t node_index;
	bool is_to_controller;
	struct datagram datagram;
};

struct replay_cluster {
	struct controller *controller;
	VECTOR(struct replay_datagram) queue;
	uint64_t now_ns, next_end_ns;
	uint64_t latest_ns; /* the latest time of any frame */
	bool is_out_of_memory;
	size_t count;
	struct replay_node nodes[];
};

static void enqueue_datagram(struct replay_cluster *cluster, uint32_t node_index,
			     bool is_to_controller, const uint8_t *bytes, size_t size)
{
	if (!VECTOR_RESERVE(&cluster->queue, cluster->queue.count + 1)) {
		cluster->is_out_of_memory = true;
		return;
	}

	struct replay_datagram *queued = &cluster->queue.items[cluster->queue.count++];
	queued->node_index = node_index;
	queued->is_to_controller = is_to_controller;
	queued->datagram.size = size;
	memcpy(queued->datagram.bytes, bytes, size);
}

static void send_to_controller(void *user, const struct uplink_destination *,
			       const uint8_t *datagram, size_t size)
{
	struct replay_node *node = user;

	enqueue_datagram(node->cluster, node - node->cluster->nodes, true, datagram, size);
}

/* A node's IPv4 address is its index. */
static void send_to_host(void *user, const struct peer_address *to, const uint8_t *datagram,
			 size_t size)
{
	enqueue_datagram(user, to->v4.sin_addr.s_addr, false, datagram, size);
}

/* Delivers datagrams and runs the hosts and the controller until the queue is empty. */
static void drain_queue(struct replay_cluster *cluster)
{
	for (bool is_first = true; is_first || cluster->queue.count; is_first = false) {
		for (size_t i = 0; i < cluster->queue.count; i++) {
			const struct replay_datagram queued = cluster->queue.items[i];
			const struct peer_address from = {.v4.sin_addr.s_addr = queued.node_index,
							  .size = sizeof(from.v4)};

			if (queued.is_to_controller)
				controller_receive(cluster->controller, &from,
						   queued.datagram.bytes, queued.datagram.size,
						   cluster->now_ns);
			else
				uplink_receive(cluster->nodes[queued.node_index].uplink,
					       queued.datagram.bytes, queued.datagram.size,
					       cluster->now_ns);
		}
		cluster->queue.count = 0;
		for (size_t i = 0; i < cluster->count && cluster->nodes[i].uplink; i++)
			uplink_run(cluster->nodes[i].uplink, cluster->now_ns);
		controller_run(cluster->controller, cluster->now_ns);
	}
	cluster->next_end_ns = NEVER;
	for (size_t i = 0; i < cluster->count && cluster->nodes[i].host; i++)
		cluster->next_end_ns = min_u64(cluster->next_end_ns,
					       host_get_next_window_end(cluster->nodes[i].host));
}

static int open_node(struct replay_cluster *cluster, struct replay_node *node,
		     const struct replay_cluster_host *host, const struct host_settings *settings,
		     const struct auth_key *key, struct trumpet_error *error)
{
	struct uplink_settings uplink = {.local = &host->owned,
					 .controller = "replay",
					 .replay = true,
					 .send = send_to_controller,
					 .user = node};
	int rc = auth_key_derive(key, host->name, &uplink.key, error);

	node->cluster = cluster;
	node->host = rc ? NULL : host_new(settings);
	node->core = node->host ? host_create_core(node->host) : NULL;
	if (!rc)
		rc = node->core ? host_open_core(node->host, node->core, error)
				: error_no_memory(error);
	if (!rc && !(node->uplink = uplink_new(node->host, &uplink)))
		rc = error_no_memory(error);
	return rc;
}

int replay_cluster_new(const struct replay_cluster_host *hosts, size_t count,
		       const struct host_settings *base_settings,
		       struct controller_settings settings, struct controller_callbacks callbacks,
		       struct replay_cluster **result, struct trumpet_error *error)
{
	enum { HOSTS_ON_HUGE_PAGES = 4 };
	struct replay_cluster *cluster =
		calloc(1, sizeof(*cluster) + count * sizeof(struct replay_node));
	struct host_settings host_settings = *base_settings;

	if (!cluster)
		return error_no_memory(error);
	settings.group_memory = base_settings->group_memory;
	settings.is_replay = true;
	callbacks.send = send_to_host;
	callbacks.send_user = cluster;
	cluster->count = count;
	host_settings.lazy_paging = count > HOSTS_ON_HUGE_PAGES;

	int rc = auth_key_generate(&settings.key, error)
			 ?: controller_new(&settings, &callbacks, 0, &cluster->controller, error);
	for (size_t i = 0; !rc && i < count; i++)
		rc = open_node(cluster, &cluster->nodes[i], &hosts[i], &host_settings,
			       &settings.key, error);
	*result = cluster;
	if (rc)
		return rc;
	drain_queue(cluster);
	return 0;
}

struct controller *replay_cluster_get_controller(struct replay_cluster *cluster)
{
	return cluster->controller;
}

void replay_cluster_free(struct replay_cluster *cluster)
{
	if (!cluster)
		return;
	if (cluster->controller)
		controller_free(cluster->controller);
	for (size_t i = 0; i < cluster->count; i++) {
		uplink_free(cluster->nodes[i].uplink);
		host_free(cluster->nodes[i].host);
	}
	VECTOR_FREE(&cluster->queue);
	free(cluster);
}

static void sweep_all(struct replay_cluster *cluster, uint64_t time_ns)
{
	cluster->now_ns = time_ns;
	for (struct replay_node *node = cluster->nodes; node < cluster->nodes + cluster->count;
	     node++) {
		if (node->truncated_ns)
			trumpet_core_missed(node->core, 0, node->truncated_ns, time_ns);
		trumpet_sweep(node->core, time_ns, 0);
	}
}

/* Stops at the next window end first, because a template instance that it installs starts there. */
static void advance_time(struct replay_cluster *cluster, uint64_t time_ns)
{
	if (!cluster->now_ns) {
		drain_queue(cluster);
		controller_begin_replay(cluster->controller, time_ns);
	} else if (cluster->next_end_ns < time_ns) {
		sweep_all(cluster, cluster->next_end_ns);
		drain_queue(cluster);
		if (time_ns < cluster->next_end_ns)
			return;
	}
	sweep_all(cluster, time_ns);
	drain_queue(cluster);
}

void replay_cluster_observe(struct replay_cluster *cluster, size_t host_index,
			    const struct trumpet_frame *frames, uint32_t count)
{
	for (uint32_t first = 0, end; first < count; first = end) {
		const uint64_t time_ns = min_u64(max_u64(frames[first].time_ns, 1), NEVER - 1);

		if (!cluster->now_ns || time_ns >= cluster->next_end_ns)
			advance_time(cluster, time_ns);
		cluster->latest_ns = max_u64(cluster->latest_ns, time_ns);
		for (end = first + 1; end < count && frames[end].time_ns < cluster->next_end_ns;
		     end++)
			cluster->latest_ns = max_u64(cluster->latest_ns, frames[end].time_ns);
		trumpet_observe_frames(cluster->nodes[host_index].core, frames + first,
				       end - first);
	}
}

void replay_cluster_truncate(struct replay_cluster *cluster, size_t host_index, uint64_t time_ns)
{
	cluster->nodes[host_index].truncated_ns = time_ns;
}

int replay_cluster_finish(struct replay_cluster *cluster, struct trumpet_error *error)
{
	if (!cluster->now_ns)
		return 0;
	sweep_all(cluster, cluster->latest_ns);
	controller_end_replay(cluster->controller, cluster->latest_ns);
	for (size_t i = 0; i < cluster->count; i++) {
		host_finish(cluster->nodes[i].host);
		uplink_finish(cluster->nodes[i].uplink);
	}
	drain_queue(cluster);
	return cluster->is_out_of_memory ? error_no_memory(error) : 0;
}

void replay_cluster_get_counters(const struct replay_cluster *cluster,
				 uint64_t values[COUNTER_COUNT])
{
	memset(values, 0, COUNTER_COUNT * sizeof(*values));
	for (size_t i = 0; i < cluster->count; i++) {
		uint64_t host_values[COUNTER_COUNT];

		host_get_counters(cluster->nodes[i].host, host_values);
		for (enum counter_id counter = 0; counter < COUNTER_COUNT; counter++)
			values[counter] += host_values[counter];
	}
}
