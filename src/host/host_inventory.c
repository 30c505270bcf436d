#include <errno.h>

#include "host/host_state.h"

/* A change of the host's own inventory takes effect at least this far ahead. */
constexpr uint64_t OWN_LEAD_NS = 50 * NS_PER_MS;
/* A core looks for a new timeline at each tick, and may be in the middle of one. */
constexpr uint64_t ADOPTION_DELAY_NS = 2 * NS_PER_MS;

static void free_timeline(struct inventory_timeline *timeline)
{
	if (timeline)
		inventory_timeline_free(timeline);
	free(timeline);
}

void inventory_offer_free(struct inventory_offer *offer)
{
	free_timeline(offer->previous);
	free_timeline(offer->latest);
}

bool core_reader_offer_inventory(const struct host *host, struct core_reader *reader)
{
	struct inventory_offer *offer = &reader->inventory;
	struct inventory_timeline *copy = calloc(1, sizeof(*copy));
	bool ok = copy;

	VECTOR_FOR_EACH (version, &host->inventory.timeline.versions)
		ok = ok && inventory_timeline_add(copy, version->from_ns, version->inventory);
	if (!ok) {
		free_timeline(copy);
		return false;
	}
	if (atomic_exchange(&reader->core->shared.pending_inventory, copy)) {
		free_timeline(offer->latest);
	} else {
		free_timeline(offer->previous);
		offer->previous = offer->latest;
	}
	offer->latest = copy;
	return true;
}

void host_inventory_expire(struct host *host)
{
	inventory_timeline_expire(&host->inventory.timeline, host->delivered_ns);
	for (size_t i = 0; i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];

		if (!reader->inventory.previous ||
		    atomic_load(&reader->core->shared.pending_inventory))
			continue;
		free_timeline(reader->inventory.previous);
		reader->inventory.previous = NULL;
	}
}

void host_inventory_free(struct host_inventory *inventory)
{
	inventory_timeline_free(&inventory->timeline);
	inventory_unref(inventory->own);
}

const struct inventory_timeline *host_get_inventory_timeline(const struct host *host)
{
	return &host->inventory.timeline;
}

const struct inventory *host_get_inventory(const struct host *host, uint64_t time_ns)
{
	return inventory_timeline_find(&host->inventory.timeline, time_ns).inventory;
}

/* Marks the windows that read attributes and start before `until_ns`. */
static void mark_stale_windows(struct host *host, uint64_t until_ns)
{
	struct trigger *trigger;

	TAILQ_FOREACH (trigger, &host->triggers, in_host) {
		if (!trigger->schema->event->attributes || trigger->complete_from_ns == NEVER)
			continue;
		trigger->complete_from_ns = max_u64(trigger->complete_from_ns, until_ns);
		trigger->hot->is_requested = true;
		trigger_mark_due(trigger->hot);
	}
}

/* Returns as host_set_controller_inventory does. */
static uint64_t add_version(struct host *host, const struct inventory *inventory, uint64_t from_ns,
			    uint64_t now_ns)
{
	struct host_inventory *state = &host->inventory;

	if (inventory_get_digest(inventory) ==
		    inventory_get_digest(host_get_inventory(host, NEVER)) &&
	    state->adopted_ns != NEVER)
		return max_u64(from_ns, state->adopted_ns);

	bool ok = (state->timeline.versions.count ||
		   inventory_timeline_add(&state->timeline, 0, NULL)) &&
		  inventory_timeline_add(&state->timeline, from_ns, inventory);

	for (size_t i = 0; ok && i < host->readers.count; i++)
		ok = core_reader_offer_inventory(host, host->readers.items[i]);

	/* Read after the offers, so that a core that is not past this time has seen its offer. */
	const uint64_t core_ns = host_get_time(host);
	const uint64_t ready_ns = core_ns ? max_u64(core_ns, now_ns) + ADOPTION_DELAY_NS : 0;

	if (ready_ns > from_ns)
		mark_stale_windows(host, ready_ns);
	return state->adopted_ns = ok ? max_u64(from_ns, ready_ns) : NEVER;
}

/* A version that has not taken effect yet is replaced, so that frequent changes are batched. */
static uint64_t choose_own_time(const struct host *host)
{
	const uint64_t now_ns = host_get_time(host);
	const uint64_t latest_ns =
		inventory_timeline_find(&host->inventory.timeline, NEVER).from_ns;
	struct inventory_alignment alignment = {0};
	struct trigger *trigger;

	if (!now_ns)
		return 0;
	if (latest_ns > now_ns + OWN_LEAD_NS)
		return latest_ns;
	TAILQ_FOREACH (trigger, &host->triggers, in_host)
		inventory_alignment_add(&alignment, trigger->schema->event);
	return inventory_alignment_get_boundary(
		&alignment, max_u64(now_ns + OWN_LEAD_NS, latest_ns + INVENTORY_BATCH_NS - 1));
}

int host_set_own_inventory(struct host *host, const struct inventory *inventory)
{
	inventory_assign(&host->inventory.own, inventory);
	if (host->inventory.is_from_controller)
		return 0;
	return add_version(host, inventory, choose_own_time(host), 0) == NEVER ? -ENOMEM : 0;
}

uint64_t host_set_controller_inventory(struct host *host, const struct inventory *inventory,
				       uint64_t from_ns, uint64_t now_ns)
{
	host->inventory.is_from_controller = inventory_count_prefixes(inventory);
	return add_version(host,
			   host->inventory.is_from_controller ? inventory : host->inventory.own,
			   from_ns, now_ns);
}
