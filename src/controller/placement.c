/* Chooses the hosts for each event, and sends the event to them. */
#include "controller/controller_state.h"
#include "language/evaluate.h"

enum { MAX_EVENTS_PER_MESSAGE = 20000 };
/* Standby placements cost memory on the hosts, and traffic at each start of the controller. */
enum { MAX_STANDBY_PLACEMENTS = 1 << 17 };
/* A host sends nothing while it compiles its events. This allows for a slow and busy host. */
constexpr uint64_t PLANNING_NS_PER_EVENT = 100 * NS_PER_US;

static int compare_host_indexes(const void *a, const void *b)
{
	return COMPARE(((const struct placement *)a)->host_index,
		       ((const struct placement *)b)->host_index);
}

static struct placement *find_placement(const placement_list *placements, uint32_t host_index)
{
	if (host_index < placements->count &&
	    placements->items[host_index].host_index == host_index)
		return &placements->items[host_index];
	return placements->count
		       ? bsearch(&(struct placement){.host_index = host_index}, placements->items,
				 placements->count, sizeof(struct placement), compare_host_indexes)
		       : NULL;
}

struct placement *placement_find(const struct global_event *event, uint32_t host_index)
{
	return find_placement(&event->placements, host_index);
}

struct placement *placement_find_any(const struct global_event *event, uint32_t host_index)
{
	return find_placement(&event->placements, host_index)
		       ?: find_placement(&event->passive, host_index);
}

static bool insert_placement(placement_list *placements, struct placement placement)
{
	if (!VECTOR_RESERVE(placements, placements->count + 1))
		return false;

	size_t index = placements->count++;
	for (; index && placements->items[index - 1].host_index > placement.host_index; index--)
		placements->items[index] = placements->items[index - 1];
	placements->items[index] = placement;
	return true;
}

static void erase_placement(placement_list *placements, struct placement *placement)
{
	memmove(placement, placement + 1,
		(placements->items + --placements->count - placement) * sizeof(*placement));
}

static void send_removal(struct controller *controller, const struct global_event *event,
			 const struct placement *placement, uint64_t barrier)
{
	struct remote_host *host = host_table_get(controller, placement->host_index);

	if (!host->is_joined || !placement->is_sent)
		return;
	wire_put_varint(
		channel_begin_item(session_get_channel(controller, host), MESSAGE_REMOVE, 0),
		event->id);
	session_request_barrier(host, barrier);
}

void placement_withdraw(struct controller *controller, struct global_event *event, uint64_t barrier)
{
	VECTOR_FOR_EACH (placement, &event->placements) {
		host_table_get(controller, placement->host_index)->event_count--;
		send_removal(controller, event, placement, barrier);
	}
	VECTOR_FOR_EACH (placement, &event->passive)
		send_removal(controller, event, placement, barrier);
	controller->passive_count -= event->passive.count;
	event->placements.count = event->passive.count = 0;
}

static void queue_event(struct controller *controller, struct remote_host *host,
			const struct global_event *event)
{
	if (!host->is_joined)
		return;
	session_get_channel(controller, host);
	if (!VECTOR_PUSH(&host->unsent_ids, event->id))
		session_end(controller, host);
}

enum placement_role { ROLE_COUNTS, ROLE_COUNTS_TUNNELS, ROLE_RECORDS, ROLE_STANDBY };

struct placement_request {
	struct controller *controller;
	struct global_event *event;
	uint64_t from_ns;
	enum placement_role role;
};

static void add_passive(const struct placement_request *request, struct remote_host *host,
			struct placement placement)
{
	struct placement *passive = find_placement(&request->event->passive, host->index);

	placement.is_standby = request->role == ROLE_STANDBY;
	if (passive) {
		passive->is_standby &= placement.is_standby;
	} else if (insert_placement(&request->event->passive, placement)) {
		request->controller->passive_count++;
		queue_event(request->controller, host, request->event);
	}
}

/* Such a host is not missing from the event's windows while it is down. */
static bool is_excluded_by_name(const struct global_event *event, const struct remote_host *host)
{
	const struct expr *filter = event->schema->event->filter;

	return filter && filter->fields & FIELD_BIT(HOST) &&
	       expr_evaluate_fields(filter, &(struct field_source){.host_name = host->name},
				    NULL) == 0;
}

static void place_on_host(void *user, uint32_t host_index)
{
	const struct placement_request *request = user;
	struct controller *controller = request->controller;
	struct global_event *event = request->event;
	struct remote_host *host = host_table_get(controller, host_index);

	if (!host || !host->is_known || host->is_forgotten || placement_find(event, host_index) ||
	    is_excluded_by_name(event, host))
		return;

	struct placement placement = {max_u64(request->from_ns, host->from_ns), NEVER, host_index,
				      .is_for_tunnels = request->role == ROLE_COUNTS_TUNNELS};

	if (request->role >= ROLE_RECORDS)
		return add_passive(request, host, placement);

	/* A passive host already measures the event, so promoting it sends only its share. */
	struct placement *passive = find_placement(&event->passive, host_index);

	if (passive) {
		placement.installed_ns = passive->installed_ns;
		placement.is_sent = passive->is_sent;
	}
	if (!insert_placement(&event->placements, placement))
		return global_event_add_partial(event, NO_HOST, placement.from_ns, NEVER);
	if (passive) {
		erase_placement(&event->passive, passive);
		controller->passive_count--;
		shares_send(controller, event, &placement, 0);
	} else {
		queue_event(controller, host, event);
	}
	event->has_new_loads = true;
	host->event_count++;
}

static void place_on_all_hosts(struct placement_request *request, enum placement_role role)
{
	const struct global_event *event = request->event;
	const size_t placed_count =
		event->placements.count + (role == ROLE_STANDBY ? event->passive.count : 0);

	request->role = role;
	for (uint32_t host_index = 0; placed_count < request->controller->hosts.count &&
				      host_index < request->controller->hosts.count;
	     host_index++)
		place_on_host(request, host_index);
}

/*
 * Places the event on the owners of `bounds[rank]`. Returns whether all those addresses are owned.
 */
static bool place_on_owners(struct placement_request *request, int rank, enum placement_role role)
{
	const struct address_map *map = &request->controller->address_map;
	const struct value_set *addresses = request->event->bounds[rank];

	request->role = role;
	if (addresses)
		address_map_visit_owners(map, addresses, place_on_host, request);
	return addresses && value_set_covers(&map->owned, addresses);
}

/*
 * A tunnelled packet is attributed by its outer addresses, so a host that sees tunnels can count
 * any event's packets. The other hosts get standby placements, to be ready for their first
 * tunnelled packet.
 */
static void place_for_tunnels(struct placement_request *request)
{
	const struct controller *controller = request->controller;

	request->role = ROLE_COUNTS;
	for (uint32_t host_index = 0;
	     controller->has_tunnels && host_index < controller->hosts.count; host_index++)
		if (host_table_get(controller, host_index) &&
		    host_table_get(controller, host_index)->has_tunnels)
			place_on_host(request, host_index);
	if (controller->passive_count + controller->hosts.count <= MAX_STANDBY_PLACEMENTS)
		place_on_all_hosts(request, ROLE_STANDBY);
}

void placement_update(struct controller *controller, struct global_event *event, uint64_t from_ns)
{
	struct placement_request request = {controller, event, from_ns, ROLE_COUNTS};
	const struct event_def *def = event->schema->event;
	const bool had_placements = event->placements.count;

	for (int rank = 0; rank < 2; rank++)
		event->bound_ownership[rank] =
			address_map_get_ownership(&controller->address_map, event->bounds[rank]);
	event->tracks_contributors =
		event->schema->keys.fields & 1U << event_get_deciding_field(def, 0) ||
		event->bound_ownership[0] == OWNERSHIP_PARTIAL;
	if (event->bounds[0] && (place_on_owners(&request, 0, ROLE_COUNTS) ||
				 place_on_owners(&request, 1, ROLE_COUNTS)))
		place_for_tunnels(&request);
	else
		place_on_all_hosts(&request, ROLE_COUNTS);
	/* Record at both ends of a packet. If an end has no owner, any host may forward it. */
	if (def->has_record_action && !(place_on_owners(&request, 0, ROLE_RECORDS) &&
					place_on_owners(&request, 1, ROLE_RECORDS)))
		place_on_all_hosts(&request, ROLE_RECORDS);
	if (!had_placements && event->placements.count)
		shares_init(event);
}

void placement_update_all(struct controller *controller, uint64_t from_ns)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		placement_update(controller, event, from_ns);
}

void placement_add_tunnel_host(struct controller *controller, struct remote_host *host)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		place_on_host(&(struct placement_request){controller, event, host->progress_ns,
							  ROLE_COUNTS_TUNNELS},
			      host->index);
}

void placement_sync_host(struct controller *controller, struct remote_host *host)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events) {
		struct placement *placement = placement_find_any(event, host->index);

		if (!placement)
			continue;
		placement->installed_ns = NEVER;
		placement->is_sent = placement->is_for_tunnels = false;
		queue_event(controller, host, event);
	}
	host->needs_synced = true;
}

void placement_remove_host(struct controller *controller, const struct remote_host *host)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events) {
		struct placement *placement = placement_find(event, host->index);
		struct placement *passive = find_placement(&event->passive, host->index);

		controller->passive_count -= passive != NULL;
		if (passive)
			erase_placement(&event->passive, passive);
		if (!placement)
			continue;
		event->has_new_loads = true;
		erase_placement(&event->placements, placement);
	}
}

static bool send_events(struct controller *controller, struct remote_host *host,
			struct global_event *const *events, size_t count)
{
	const struct event_def **defs = calloc(count, sizeof(*defs));
	char *source = NULL;
	size_t size;
	FILE *stream = defs ? open_memstream(&source, &size) : NULL;

	for (size_t i = 0; stream && i < count; i++)
		defs[i] = events[i]->schema->event;
	if (stream)
		event_file_print(stream, defs, count);

	const bool ok = stream && fclose(stream) == 0;
	if (ok) {
		struct buffer *out = channel_begin_message(host->channel, MESSAGE_EVENTS);

		wire_put_varint(out, count);
		for (size_t i = 0; i < count; i++)
			wire_put_varint(out, 2 * events[i]->id +
						     !!placement_find(events[i], host->index));
		buffer_append(out, source, size);
		for (size_t i = 0; i < count; i++) {
			const struct placement *placement =
				placement_find_any(events[i], host->index);

			if (placement->share)
				shares_send(controller, events[i], placement, 0);
		}
	}
	free(source);
	free(defs);
	return ok;
}

void placement_send_queued(struct controller *controller, struct remote_host *host)
{
	if (controller->holds_events)
		return;

	VECTOR(struct global_event *) events = {0};
	bool ok = VECTOR_RESERVE(&events, host->unsent_ids.count);

	for (size_t i = 0; ok && i < host->unsent_ids.count; i++) {
		struct global_event *event = event_table_get(controller, host->unsent_ids.items[i]);
		struct placement *placement = event ? placement_find_any(event, host->index) : NULL;

		if (placement && !placement->is_sent) {
			placement->is_sent = true;
			events.items[events.count++] = event;
		}
	}
	for (size_t i = 0; ok && i < events.count; i += MAX_EVENTS_PER_MESSAGE)
		ok = send_events(controller, host, events.items + i,
				 min_u64(events.count - i, MAX_EVENTS_PER_MESSAGE));
	if (events.count)
		host->planning_until_ns =
			host->last_rx_ns + host->event_count * PLANNING_NS_PER_EVENT;
	VECTOR_FREE(&events);
	VECTOR_FREE(&host->unsent_ids);
	if (!ok)
		session_abort(controller, host);
	else if (host->needs_synced && host->has_map)
		channel_begin_message(host->channel, MESSAGE_SYNCED);
	host->needs_synced &= !host->has_map;
}
