/*
 * Divides a threshold among hosts by their recent loads, so that a host reports only when it has
 * more traffic than usual. The shares never sum to more than the threshold: shares are lowered
 * first, and others are raised only after those hosts have acknowledged a barrier.
 */
#include "controller/controller_state.h"

constexpr uint64_t REBALANCE_INTERVAL_NS = NS_PER_S;

void shares_init(struct global_event *event)
{
	for (size_t i = 0; event->schema->is_split && i < event->placements.count; i++)
		event->placements.items[i].share = SHARE_TOTAL / event->placements.count;
	event->suppress_until_ns = NEVER;
}

void shares_send(struct controller *controller, const struct global_event *event,
		 const struct placement *placement, uint64_t from_ns)
{
	struct remote_host *host = host_table_get(controller, placement->host_index);

	if (!host->is_joined || !placement->is_sent)
		return;

	struct buffer *out =
		channel_begin_item(session_get_channel(controller, host), MESSAGE_SHARES, from_ns);
	wire_put_varint(out, event->id);
	wire_put_varint(out, placement->share);
}

static uint64_t sum_loads(const struct global_event *event)
{
	uint64_t total_load = 0;

	VECTOR_FOR_EACH (placement, &event->placements)
		total_load += placement->load;
	return total_load;
}

/*
 * Returns the host's target share. The headroom above `total_load` is divided half in proportion to
 * load and half equally, so that an idle host also gets some. Without headroom, a quarter is
 * set aside for that.
 */
static uint32_t compute_target_share(const struct global_event *event,
				     const struct placement *placement, uint64_t total_load)
{
	const uint64_t headroom = total_load < SHARE_TOTAL ? SHARE_TOTAL - total_load
							   : SHARE_TOTAL / 4,
		       by_load = SHARE_TOTAL - headroom / 2;

	if (event->reports_every_window)
		return 0;
	if (!total_load)
		return SHARE_TOTAL / event->placements.count;
	return placement->load * by_load / total_load + headroom / 2 / event->placements.count;
}

/*
 * Whether some host's load exceeds 2/3 of its share, and its target is more than 1/8 above that
 * share.
 */
static bool needs_rebalance(const struct global_event *event, uint64_t total_load)
{
	VECTOR_FOR_EACH (placement, &event->placements) {
		if (placement->share <= placement->load + placement->load / 2 &&
		    compute_target_share(event, placement, total_load) >
			    placement->share + placement->share / 8)
			return true;
	}
	return false;
}

static void lower_shares(struct controller *controller, struct global_event *event,
			 uint64_t total_load)
{
	event->lowering_barrier = ++controller->last_barrier;
	event->lowering_from_ns = controller->fleet_ns + HEARTBEAT_NS / 2;
	VECTOR_FOR_EACH (placement, &event->placements) {
		struct remote_host *host = host_table_get(controller, placement->host_index);
		const uint32_t share = compute_target_share(event, placement, total_load);

		if (share >= placement->share - placement->share / 16 || !placement->share)
			continue;
		placement->share = share;
		shares_send(controller, event, placement, event->lowering_from_ns);
		if (host->is_joined)
			session_request_barrier(host, event->lowering_barrier);
	}
}

/* Hosts without a session are skipped: they start the next one by sending all suppressed rows. */
static bool is_lowering_acked(const struct controller *controller, const struct global_event *event)
{
	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);

		if (host->is_joined && !session_has_acked_barrier(host, event->lowering_barrier))
			return false;
	}
	return true;
}

static void raise_shares(struct controller *controller, struct global_event *event)
{
	const uint64_t total_load = sum_loads(event);
	uint64_t unused = SHARE_TOTAL, total_deficit = 0;

	VECTOR_FOR_EACH (placement, &event->placements) {
		unused -= placement->share;
		total_deficit += sub_saturate_u64(
			compute_target_share(event, placement, total_load), placement->share);
	}
	for (size_t i = 0; total_deficit && i < event->placements.count; i++) {
		struct placement *placement = &event->placements.items[i];
		const uint32_t increment =
			sub_saturate_u64(compute_target_share(event, placement, total_load),
					 placement->share) *
			min_u64(unused, total_deficit) / total_deficit;

		if (increment > placement->share / 16) {
			placement->share += increment;
			shares_send(controller, event, placement, event->lowering_from_ns);
		}
	}
	event->suppress_until_ns = event->reports_every_window ? event->lowering_from_ns : NEVER;
	event->lowering_barrier = 0;
}

void shares_rebalance(struct controller *controller, struct global_event *event)
{
	const uint64_t elapsed_ns = controller->clock.ns - event->rebalanced_ns;

	if (event->lowering_barrier && is_lowering_acked(controller, event))
		raise_shares(controller, event);
	if (!event->schema->is_split || event->lowering_barrier ||
	    elapsed_ns < max_u64(REBALANCE_INTERVAL_NS, 4 * event->every_ns))
		return;

	const bool is_often_polled = event->polled_window_count > elapsed_ns / event->every_ns / 2;
	const bool has_new_loads = event->has_new_loads;

	event->rebalanced_ns = controller->clock.ns;
	event->polled_window_count = 0;
	event->has_new_loads = false;
	if (!has_new_loads && !is_often_polled)
		return;

	/*
	 * A host has one row per window of an unkeyed event, and sending that is cheaper than a
	 * poll.
	 */
	const uint64_t total_load = sum_loads(event);
	const bool was_every_window = event->reports_every_window;

	event->reports_every_window = !event->schema->keyed && total_load > SHARE_TOTAL &&
				      (is_often_polled || was_every_window);
	if (event->reports_every_window != was_every_window || needs_rebalance(event, total_load))
		lower_shares(controller, event, total_load);
}
