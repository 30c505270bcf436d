#include "cluster.h"

#include "controller/assignment.h"

constexpr uint64_t MAX_SYNC_INTERVAL_NS = 40 * NS_PER_MS;
enum { INCIDENT_IDS_PER_CONTROLLER = 1000000, MEAN_HOSTS_DELAY_STEPS = 3 };

static struct simulation *get_simulation(const struct simulated_cluster *cluster)
{
	return cluster->service->sim;
}

static size_t get_index(const struct cluster_instance *instance)
{
	return instance - instance->cluster->instances;
}

static bool has_lease(const struct cluster_instance *instance)
{
	return instance->fence &&
	       instance->cluster->leases[get_index(instance)].fence == instance->fence;
}

#define FOR_EACH_INSTANCE(instance, cluster)                                              \
	for (struct cluster_instance * (instance) = (cluster)->instances;                 \
	     (instance) < (cluster)->instances + get_simulation(cluster)->instance_count; \
	     (instance)++)

/* Controller callbacks */

/* Moves what a callback has appended after `offset` to the instance's uncommitted output. */
static void defer_output(struct cluster_instance *instance, size_t offset)
{
	struct buffer *output = instance->cluster->output;

	if (output->bytes.count > offset)
		buffer_append(&instance->uncommitted_output, output->bytes.items + offset,
			      output->bytes.count - offset);
	output->bytes.count = offset;
}

static void on_firing_tracked(void *user, const struct trumpet_firing *firing, uint64_t incident_id,
			      bool is_late)
{
	struct cluster_instance *instance = user;
	const size_t offset = instance->cluster->output->bytes.count;

	instance->cluster->service->on_firing(firing, incident_id, is_late);
	defer_output(instance, offset);
}

static void on_evaluated(void *user, void *watermark, const struct event_def *event,
			 uint64_t start_ns, uint64_t end_ns)
{
	struct cluster_instance *instance = user;
	const size_t offset = instance->cluster->output->bytes.count;

	*(uint64_t *)watermark = end_ns;
	service_report_evaluated(instance->cluster->service, instance->process->controller, event,
				 start_ns, end_ns);
	defer_output(instance, offset);
}

static void on_incident(void *user, const struct event_def *, const struct flow_key *,
			const struct trumpet_incident *incident)
{
	struct cluster_instance *instance = user;
	const size_t offset = instance->cluster->output->bytes.count;

	instance->cluster->service->on_incident(incident);
	defer_output(instance, offset);
}

static const struct event_def *find_event(void *user, const char *name)
{
	const struct cluster_instance *instance = user;
	const struct event_file *events = instance->cluster->service->events;

	for (size_t i = 0; i < events->count; i++)
		if (instance->runs_event[i] && !strcmp(events->events[i]->name, name))
			return events->events[i];
	return NULL;
}

static void forward_gap(void *user, const struct gap *gap)
{
	const struct cluster_instance *instance = user;
	const struct controller *coordinator = cluster_get_coordinator(instance->cluster);
	struct gap forwarded = *gap;

	forwarded.source_index = get_index(instance) + 1;
	if (coordinator && !instance->is_partitioned)
		incidents_add_gap(controller_get_incidents(coordinator), &forwarded);
}

static void save_hosts(void *user, const uint8_t *bytes, size_t size)
{
	const struct cluster_instance *instance = user;
	struct simulated_cluster *cluster = instance->cluster;

	if (instance->is_partitioned || !has_lease(instance))
		return;
	buffer_clear(&cluster->hosts);
	buffer_append(&cluster->hosts, bytes, size);
	cluster->hosts_serial++;
}

/* The database */

static struct cluster_view get_view(const struct cluster_instance *instance)
{
	const struct simulated_cluster *cluster = instance->cluster;
	struct cluster_view view = {cluster->version, instance->fence,
				    .coordinator_fence = cluster->coordinator_fence};

	for (size_t i = 0; i < get_simulation(cluster)->instance_count; i++)
		if (cluster->leases[i].fence)
			view.members[view.member_count++] = (struct cluster_member){
				cluster->leases[i].fence, simulation_get_instance_address(i)};
	return view;
}

static struct assignment count_events(const struct simulated_cluster *cluster,
				      const struct cluster_view *view)
{
	struct assignment assignment = {.view = view};

	for (size_t i = 0; i < cluster->service->events->count; i++)
		assignment_count(&assignment, cluster->owners[i], false);
	return assignment;
}

/* Follows a change of the leases. */
static void reassign_events(const struct cluster_instance *instance)
{
	struct simulated_cluster *cluster = instance->cluster;
	const struct cluster_view view = get_view(instance);
	struct assignment assignment = count_events(cluster, &view);

	cluster->version++;
	if (!view.member_count)
		return;
	if (!cluster_view_find(&view, cluster->coordinator_fence))
		cluster->coordinator_fence = view.members[0].fence;
	for (size_t i = 0; i < cluster->service->events->count; i++)
		if (!cluster_view_find(&view, cluster->owners[i]))
			cluster->owners[i] = assignment_add(&assignment, false);
}

static void commit(struct cluster_instance *instance, bool is_snapshot)
{
	struct simulated_cluster *cluster = instance->cluster;
	struct controller *controller = instance->process->controller;

	if (!controller)
		return;
	controller_save(controller, is_snapshot);
	buffer_append(&cluster->stored_log, buffer_cstr(&instance->checkpoint_log),
		      instance->checkpoint_log.bytes.count);
	buffer_append(cluster->output, buffer_cstr(&instance->uncommitted_output),
		      instance->uncommitted_output.bytes.count);
	buffer_clear(&instance->checkpoint_log);
	buffer_clear(&instance->uncommitted_output);
	for (size_t i = 0; i < cluster->service->events->count; i++)
		if (instance->runs_event[i])
			cluster->watermarks[i] = instance->watermarks[i];
	controller_set_stored_watermark(controller, controller_get_watermark(controller));
}

/* Instances */

static void stop_controller(struct cluster_instance *instance)
{
	if (instance->process->controller)
		controller_free(instance->process->controller);
	instance->process->controller = NULL;
	buffer_free(&instance->checkpoint_log);
	buffer_free(&instance->uncommitted_output);
}

static void restart_controller(struct cluster_instance *instance)
{
	struct simulated_cluster *cluster = instance->cluster;
	const struct simulation *sim = get_simulation(cluster);
	const struct event_file *events = cluster->service->events;
	const struct controller_callbacks callbacks = {.on_firing_tracked = on_firing_tracked,
						       .on_evaluated = on_evaluated,
						       .on_incident = on_incident,
						       .find_event = find_event,
						       .forward_gap = forward_gap,
						       .save_hosts = save_hosts,
						       .user = instance};
	struct controller_settings settings = sim->settings;
	struct checkpoint checkpoint = {0};
	SCOPED_BUFFER hosts = {0};

	commit(instance, true);
	settings.is_takeover = instance->process->controller;
	stop_controller(instance);
	buffer_append(&hosts, buffer_cstr(&cluster->hosts), cluster->hosts.bytes.count);
	instance->hosts_serial = cluster->hosts_serial;
	settings.saved_hosts = hosts.bytes.count ? (const uint8_t *)hosts.bytes.items : NULL;
	settings.saved_hosts_size = hosts.bytes.count;
	settings.checkpoint_log = &instance->checkpoint_log;
	settings.cluster = get_view(instance);
	settings.first_incident_id = cluster->next_incident_id += INCIDENT_IDS_PER_CONTROLLER;
	instance->is_coordinator = !cluster_view_is_follower(&settings.cluster);
	simulated_instance_start(instance->process, &settings, callbacks);

	struct controller *controller = instance->process->controller;

	for (size_t i = 0; i < events->count; i++) {
		instance->runs_event[i] = cluster->owners[i] == instance->fence;
		instance->watermarks[i] = cluster->watermarks[i];
		MUST(!instance->runs_event[i] ||
		     !controller_add_event(controller, events->events[i], instance->watermarks[i],
					   &instance->watermarks[i]));
	}
	MUST(checkpoint_load(&checkpoint, &cluster->stored_log));
	controller_restore(controller, &checkpoint, simulation_get_controller_time(sim));
	checkpoint_free(&checkpoint);
}

static void load_assignment(struct cluster_instance *instance)
{
	const struct simulated_cluster *cluster = instance->cluster;
	const struct cluster_view view = get_view(instance);
	bool needs_restart = !instance->process->controller ||
			     instance->is_coordinator == cluster_view_is_follower(&view);

	for (size_t i = 0; i < cluster->service->events->count; i++)
		needs_restart |= instance->runs_event[i] != (cluster->owners[i] == instance->fence);
	if (needs_restart)
		restart_controller(instance);
	else
		controller_set_cluster_view(instance->process->controller, &view);
	instance->loaded_version = cluster->version;
}

static void shed_events(struct cluster_instance *instance)
{
	struct simulated_cluster *cluster = instance->cluster;
	const struct cluster_view view = get_view(instance);
	struct assignment assignment = count_events(cluster, &view);

	if (!assignment_is_overloaded(&assignment))
		return;
	for (size_t i = 0; i < cluster->service->events->count; i++)
		if (cluster->owners[i] == instance->fence)
			cluster->owners[i] = assignment_shed(&assignment) ?: instance->fence;
	cluster->version++;
	cluster->handover_count++;
	load_assignment(instance);
}

static void expire_leases(const struct cluster_instance *instance)
{
	struct simulated_cluster *cluster = instance->cluster;
	const struct simulation *sim = get_simulation(cluster);

	for (size_t i = 0; i < sim->instance_count; i++) {
		struct simulated_lease *lease = &cluster->leases[i];

		if (!lease->fence ||
		    sim->now_ns <
			    max_u64(lease->renewed_ns, cluster->returned_ns) + cluster->lease_ns)
			continue;
		lease->fence = 0;
		cluster->takeover_count++;
		reassign_events(instance);
	}
}

static void sync_instance(struct cluster_instance *instance)
{
	struct simulated_cluster *cluster = instance->cluster;
	struct simulated_lease *lease = &cluster->leases[get_index(instance)];
	const uint64_t now_ns = get_simulation(cluster)->now_ns;

	if (has_lease(instance)) {
		lease->renewed_ns = now_ns;
		commit(instance, false);
	} else {
		stop_controller(instance);
		instance->fence = 0;
	}
	expire_leases(instance);
	if (!instance->fence && !lease->fence) {
		instance->fence = cluster->version + 1;
		*lease = (struct simulated_lease){instance->fence, now_ns};
		reassign_events(instance);
	}
	if (!instance->fence)
		return;
	if (instance->loaded_version != cluster->version)
		load_assignment(instance);
	else
		shed_events(instance);
}

void cluster_start_instance(struct simulated_cluster *cluster, size_t index)
{
	cluster->instances[index].is_started = true;
}

void cluster_stop_instance(struct simulated_cluster *cluster, size_t index, bool is_clean)
{
	struct cluster_instance *instance = &cluster->instances[index];

	if (is_clean && has_lease(instance) && !instance->is_partitioned &&
	    !cluster->is_database_away) {
		commit(instance, true);
		cluster->leases[index].fence = 0;
		reassign_events(instance);
	}
	stop_controller(instance);
	instance->fence = 0;
	instance->is_started = false;
}

void cluster_start(struct simulated_cluster *cluster)
{
	struct simulation *sim = get_simulation(cluster);
	const size_t event_count = cluster->service->events->count;

	MUST(cluster->owners = calloc(event_count, sizeof(*cluster->owners)));
	MUST(cluster->watermarks = calloc(event_count, sizeof(*cluster->watermarks)));
	for (size_t i = 0; i < event_count; i++)
		cluster->watermarks[i] = sim->now_ns;
	FOR_EACH_INSTANCE (instance, cluster) {
		instance->cluster = cluster;

		const size_t index = get_index(instance);

		instance->process = &sim->instances[index];
		instance->is_started = true;
		instance->fence = ++cluster->version;
		cluster->leases[index] = (struct simulated_lease){instance->fence, sim->now_ns};
		MUST(instance->runs_event = calloc(event_count, sizeof(*instance->runs_event)));
		MUST(instance->watermarks = calloc(event_count, sizeof(*instance->watermarks)));
	}
	reassign_events(cluster->instances);
	FOR_EACH_INSTANCE (instance, cluster)
		load_assignment(instance);
}

struct controller *cluster_get_coordinator(const struct simulated_cluster *cluster)
{
	for (size_t i = 0; i < get_simulation(cluster)->instance_count; i++) {
		const struct cluster_instance *instance = &cluster->instances[i];

		if (has_lease(instance) && instance->is_coordinator && !instance->is_partitioned &&
		    !instance->process->is_stalled)
			return instance->process->controller;
	}
	return NULL;
}

static void follow_hosts(struct cluster_instance *instance)
{
	const struct simulated_cluster *cluster = instance->cluster;

	if (instance->is_coordinator || instance->hosts_serial == cluster->hosts_serial ||
	    random_below(&get_simulation(cluster)->random_state, MEAN_HOSTS_DELAY_STEPS))
		return;
	instance->hosts_serial = cluster->hosts_serial;
	instance->process->due_ns = 0;
	MUST(!controller_follow_hosts(instance->process->controller,
				      (const uint8_t *)cluster->hosts.bytes.items,
				      cluster->hosts.bytes.count, NULL));
}

void cluster_step(struct simulated_cluster *cluster, uint64_t step_ns)
{
	struct simulation *sim = get_simulation(cluster);

	simulation_step(sim, step_ns);
	if (cluster->is_database_away)
		cluster->returned_ns = sim->now_ns;
	FOR_EACH_INSTANCE (instance, cluster) {
		const struct controller *controller = instance->process->controller;

		if (!instance->is_started || instance->process->is_stalled)
			continue;
		if (controller)
			incidents_expire_gaps(controller_get_incidents(controller),
					      simulation_get_controller_time(sim));
		if (instance->is_partitioned)
			continue;
		if (controller && has_lease(instance))
			follow_hosts(instance);
		if (cluster->is_database_away || sim->now_ns < instance->sync_due_ns)
			continue;
		instance->sync_due_ns =
			sim->now_ns + random_below(&sim->random_state, MAX_SYNC_INTERVAL_NS);
		sync_instance(instance);
	}
}

void cluster_finish(struct simulated_cluster *cluster)
{
	FOR_EACH_INSTANCE (instance, cluster) {
		MUST(has_lease(instance));
		incidents_close_all(controller_get_incidents(instance->process->controller));
		commit(instance, false);
		stop_controller(instance);
		free(instance->runs_event);
		free(instance->watermarks);
	}
	free(cluster->owners);
	free(cluster->watermarks);
	buffer_free(&cluster->stored_log);
	buffer_free(&cluster->hosts);
}
