#include "controller/controller_state.h"
#include "inventory/changes.h"

/* Polls wait behind the changes in a session, and evaluation waits while they are encoded. */
enum { CHUNK_BYTES = 32 << 10, MAX_BACKLOG_BYTES = 96 << 10, ENCODED_BYTES_PER_RUN = 64 << 10 };

/* Beyond an address map's lead: the time in which a host applies its last chunks. */
constexpr uint64_t EXTRA_LEAD_NS = 40 * NS_PER_MS;
/* A host that returns within this time gets only the changes that it has missed. */
constexpr uint64_t VERSION_RETENTION_NS = 15 * NS_PER_S;

static struct inventory_version get_published(const struct inventory_sync *sync)
{
	return inventory_timeline_find(&sync->timeline, NEVER);
}

static bool is_same_inventory(const struct inventory *a, const struct inventory *b)
{
	return inventory_get_digest(a) == inventory_get_digest(b);
}

bool inventory_sync_init(struct controller *controller)
{
	struct inventory_sync *sync = &controller->inventory;

	sync->due_ns = NEVER;
	sync->serial = 1;
	sync->known_from_ns = controller->settings.awaits_inventory ? NEVER : 0;
	return controller->settings.awaits_inventory ||
	       inventory_timeline_add(&sync->timeline, controller->fleet_ns,
				      controller->settings.inventory);
}

void inventory_sync_free(struct inventory_sync *sync)
{
	inventory_unref(sync->latest);
	inventory_unref(sync->staged);
	inventory_timeline_free(&sync->timeline);
	buffer_free(&sync->cached_chunk.bytes);
}

void controller_set_inventory(struct controller *controller, const struct inventory *inventory)
{
	struct inventory_sync *sync = &controller->inventory;

	inventory_assign(&sync->latest, inventory);
	sync->has_latest = true;
	sync->due_ns = min_u64(sync->due_ns, sync->stage_due_ns);
}

void inventory_sync_expire(struct controller *controller, uint64_t evaluated_ns,
			   uint64_t last_start_ns)
{
	inventory_timeline_expire(&controller->inventory.timeline,
				  min_u64(evaluated_ns, sub_saturate_u64(controller->fleet_ns,
									 VERSION_RETENTION_NS)));
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		time_set_expire(&host->inventory.stale_times, last_start_ns);
}

/* Stale hosts */

static void mark_unconfirmed(struct inventory_peer *peer, uint64_t from_ns)
{
	peer->stale_from_ns =
		peer->is_unconfirmed ? min_u64(peer->stale_from_ns, from_ns) : from_ns;
	peer->is_unconfirmed = true;
}

bool inventory_peer_is_stale(const struct inventory_peer *peer, uint64_t start_ns, uint64_t end_ns)
{
	return (peer->is_unconfirmed && peer->stale_from_ns < end_ns) ||
	       time_set_overlaps(&peer->stale_times, start_ns, end_ns);
}

/* The time before this session is on record as an outage. */
static void report_stale_time(struct controller *controller, const struct remote_host *host,
			      uint64_t until_ns)
{
	const uint64_t from_ns = max_u64(max_u64(host->inventory.stale_from_ns, host->from_ns),
					 host->inventory.base_ns);
	uint32_t event_count = 0;

	if (from_ns >= until_ns || !host->is_known)
		return;
	FOR_EACH_POINTER (const struct global_event, event, controller->events)
		event_count += event->schema->event->attributes != NULL;
	if (event_count)
		incidents_add_gap(controller->incidents,
				  &(struct gap){host->name, GAP_INVENTORY, from_ns, until_ns,
						.event_count = event_count});
}

/* A follower sends no version. It takes the newest that any host has as the one that all need. */
static void follow_adoption(struct controller *controller, struct inventory_peer *peer,
			    uint64_t from_ns, uint64_t digest, uint64_t adopted_ns)
{
	struct inventory_sync *sync = &controller->inventory;

	if (digest != sync->followed_digest && from_ns > sync->followed_ns) {
		sync->followed_digest = digest;
		sync->followed_ns = from_ns;
		FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
			mark_unconfirmed(&host->inventory, from_ns);
	}
	if (digest != sync->followed_digest)
		return mark_unconfirmed(peer, sync->followed_ns);
	time_set_add(&peer->stale_times, peer->is_unconfirmed ? peer->stale_from_ns : from_ns,
		     adopted_ns);
	peer->is_unconfirmed = false;
}

void inventory_sync_handle_adopted(struct controller *controller, struct remote_host *host,
				   struct wire_reader *in)
{
	const struct inventory_timeline *timeline = &controller->inventory.timeline;
	const uint64_t from_ns = wire_get_time(in), digest = wire_get_varint(in);
	const uint64_t adopted_ns = max_u64(wire_get_time(in), from_ns);
	const struct inventory_version version = inventory_timeline_find(timeline, from_ns);
	struct inventory_peer *peer = &host->inventory;

	if (controller_is_follower(controller))
		return follow_adoption(controller, peer, from_ns, digest, adopted_ns);
	if (digest && !inventory_count_prefixes(version.inventory) && version.from_ns == from_ns)
		logger_printf(
			controller->settings.logger, TRUMPET_LOG_WARNING,
			"host %s uses its own --inventory and the controller has none, so the "
			"events that read attributes are partial there",
			host->name);
	/* A version that was replaced before its time confirms nothing. */
	if (in->failed || !peer->is_unconfirmed || version.from_ns != from_ns ||
	    inventory_get_digest(version.inventory) != digest)
		return;
	time_set_add(&peer->stale_times, peer->stale_from_ns, adopted_ns);
	report_stale_time(controller, host, adopted_ns);
	peer->stale_from_ns = inventory_timeline_get_next_change(timeline, from_ns);
	peer->is_unconfirmed = peer->stale_from_ns != NEVER;
}

/* Sessions */

bool inventory_sync_is_loading(const struct controller *controller, const struct remote_host *host)
{
	return host->inventory.has_base && !host->inventory.committed_serial &&
	       controller->inventory.timeline.versions.count;
}

void inventory_peer_end_session(struct inventory_peer *peer)
{
	inventory_unref(peer->base);
	inventory_unref(peer->target);
	*peer = (struct inventory_peer){.is_unconfirmed = peer->is_unconfirmed,
					.stale_from_ns = peer->stale_from_ns,
					.stale_times = peer->stale_times};
}

static void find_base(const struct inventory_sync *sync, struct inventory_peer *peer)
{
	VECTOR_FOR_EACH (version, &sync->timeline.versions)
		if (inventory_get_digest(version->inventory) == peer->base_digest)
			inventory_assign(&peer->base, version->inventory);
	if (sync->has_staged && inventory_get_digest(sync->staged) == peer->base_digest)
		inventory_assign(&peer->base, sync->staged);
	peer->needs_reset = inventory_get_digest(peer->base) != peer->base_digest;
}

void inventory_sync_handle_base(struct controller *controller, struct remote_host *host,
				struct wire_reader *in)
{
	struct inventory_sync *sync = &controller->inventory;
	struct inventory_peer *peer = &host->inventory;
	const struct inventory_version published = get_published(sync);

	if (controller_is_follower(controller))
		return;
	if (peer->has_base)
		return wire_fail(in);
	peer->has_base = true;
	peer->base_digest = wire_get_varint(in);
	peer->base_ns = controller->fleet_ns;
	find_base(sync, peer);
	/* It is unknown since when the host has had this version, which the timeline lacks. */
	if (peer->needs_reset)
		mark_unconfirmed(peer, 1);
	else if (peer->base_digest != inventory_get_digest(published.inventory))
		mark_unconfirmed(peer, min_u64(published.from_ns ?: NEVER, controller->fleet_ns));
	sync->due_ns = 0;
}

/* Sending */

/* Returns the number of bytes that it had to encode. */
static size_t send_chunk(struct inventory_sync *sync, struct inventory_peer *peer,
			 struct channel *channel)
{
	const uint64_t base_digest = inventory_get_digest(peer->base),
		       target_digest = inventory_get_digest(peer->target);
	const bool is_first = !peer->is_streaming;
	struct buffer *chunk = &sync->cached_chunk.bytes;
	const bool is_cached = is_first && chunk->bytes.count &&
			       sync->cached_chunk.base_digest == base_digest &&
			       sync->cached_chunk.target_digest == target_digest;
	struct buffer *out = CHANNEL_WRITE(channel, MESSAGE_INVENTORY_CHANGES, peer->needs_reset);
	const size_t start = out->bytes.count;

	peer->needs_reset = false;
	if (is_cached)
		buffer_append(out, chunk->bytes.items, chunk->bytes.count);
	peer->is_streaming =
		!is_cached && !inventory_encode_changes(peer->base, peer->target, &peer->cursor,
							CHUNK_BYTES, out);
	if (is_first && !is_cached && !peer->is_streaming && !out->failed) {
		buffer_clear(chunk);
		buffer_append(chunk, out->bytes.items + start, out->bytes.count - start);
		sync->cached_chunk.base_digest = base_digest;
		sync->cached_chunk.target_digest = target_digest;
	}
	if (!peer->is_streaming)
		inventory_assign(&peer->base, peer->target);
	return is_cached ? 0 : out->bytes.count - start;
}

static bool has_version(const struct inventory_peer *peer, const struct inventory *inventory)
{
	return !peer->is_streaming && !peer->needs_reset &&
	       is_same_inventory(peer->base, inventory);
}

/* Sends what fits in the session and in *budget_bytes. Returns whether nothing remains. */
static bool update_host(struct controller *controller, struct remote_host *host,
			size_t *budget_bytes)
{
	struct inventory_sync *sync = &controller->inventory;
	struct inventory_peer *peer = &host->inventory;
	const struct inventory_version published = get_published(sync);
	const struct inventory *goal = sync->has_staged ? sync->staged : published.inventory;

	for (;;) {
		if (peer->committed_serial != sync->serial && sync->timeline.versions.count &&
		    has_version(peer, published.inventory)) {
			CHANNEL_WRITE(session_get_channel(controller, host),
				      MESSAGE_INVENTORY_COMMIT, published.from_ns,
				      inventory_get_digest(published.inventory));
			peer->committed_serial = sync->serial;
		}
		if (has_version(peer, goal))
			return true;
		if (!*budget_bytes || channel_get_backlog(host->channel) > MAX_BACKLOG_BYTES)
			return false;
		if (!peer->is_streaming) {
			inventory_assign(&peer->target, goal);
			peer->cursor = (struct inventory_cursor){0};
		}
		*budget_bytes = sub_saturate_u64(
			*budget_bytes,
			send_chunk(sync, peer, session_get_channel(controller, host)));
	}
}

/* Updates the hosts that had the published version, or the others. Returns as update_host does. */
static bool update_hosts(struct controller *controller, bool are_current, size_t *budget_bytes)
{
	bool is_done = true;

	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (host->inventory.has_base && (host->inventory.committed_serial ==
						 controller->inventory.serial) == are_current)
			is_done &= update_host(controller, host, budget_bytes);
	return is_done;
}

/* Versions */

static void stage_latest(struct controller *controller)
{
	struct inventory_sync *sync = &controller->inventory;
	const bool is_first = !sync->timeline.versions.count;

	sync->has_latest = false;
	sync->has_staged =
		is_first || !is_same_inventory(sync->latest, get_published(sync).inventory);
	if (!sync->has_staged)
		return;
	inventory_assign(&sync->staged, sync->latest);
	sync->stage_due_ns = controller->clock.ns + INVENTORY_BATCH_NS;
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (is_first && host->inventory.has_base)
			find_base(sync, &host->inventory);
}

static uint64_t choose_effective_time(const struct controller *controller)
{
	struct inventory_alignment alignment = {0};

	FOR_EACH_POINTER (const struct global_event, event, controller->events)
		inventory_alignment_add(&alignment, event->schema->event);
	if (controller->callbacks.align_inventory)
		controller->callbacks.align_inventory(controller->callbacks.user, &alignment);
	return inventory_alignment_get_boundary(
		&alignment,
		controller->fleet_ns + address_sync_get_lead(controller) + EXTRA_LEAD_NS);
}

static void publish_staged(struct controller *controller)
{
	struct inventory_sync *sync = &controller->inventory;
	const uint64_t from_ns = choose_effective_time(controller);

	if (!inventory_timeline_add(&sync->timeline, from_ns, sync->staged))
		return;
	sync->has_staged = false;
	sync->serial++;
	sync->known_from_ns = min_u64(sync->known_from_ns, from_ns);
	FOR_EACH_POINTER (struct remote_host, host, controller->hosts)
		if (!controller_is_follower(controller))
			mark_unconfirmed(&host->inventory, from_ns);
}

uint64_t inventory_sync_run(struct controller *controller)
{
	struct inventory_sync *sync = &controller->inventory;
	const uint64_t now_ns = controller->clock.ns;
	size_t budget_bytes = ENCODED_BYTES_PER_RUN;

	if (now_ns < sync->due_ns)
		return sync->due_ns - now_ns;
	if (sync->has_latest && !sync->has_staged && now_ns >= sync->stage_due_ns)
		stage_latest(controller);
	if (sync->has_staged && update_hosts(controller, true, &budget_bytes))
		publish_staged(controller);

	const bool is_done =
		!sync->timeline.versions.count || update_hosts(controller, false, &budget_bytes);

	if (!is_done || sync->has_staged)
		sync->due_ns = controller->settings.is_replay ? 0 : now_ns + NS_PER_MS / 2;
	else
		sync->due_ns = sync->has_latest ? sync->stage_due_ns : NEVER;
	return sub_saturate_u64(sync->due_ns, now_ns);
}
