/*
 * The versions of the inventory, each with the packet time at which it takes effect, and the choice
 * of that time. A timeline holds a reference to each version. One thread at a time changes it.
 */
#pragma once

#include "inventory/inventory.h"
#include "language/event.h"
#include "util/vector.h"

/* Each version makes the cores classify their flows again, so changes are batched for this long. */
constexpr uint64_t INVENTORY_BATCH_NS = 250 * NS_PER_MS;

struct inventory_version {
	uint64_t from_ns;
	struct inventory *inventory;
};

/* All zeros is empty. */
struct inventory_timeline {
	VECTOR(struct inventory_version) versions; /* by time */
};

/* Replaces the versions from `from_ns` on. False, with nothing changed, when memory runs out. */
bool inventory_timeline_add(struct inventory_timeline *timeline, uint64_t from_ns,
			    const struct inventory *inventory);
/* Keeps only the versions that are in effect at `time_ns` or later. */
void inventory_timeline_expire(struct inventory_timeline *timeline, uint64_t time_ns);
void inventory_timeline_free(struct inventory_timeline *timeline);

/* The version at `time_ns`, or the oldest if that is later. All zeros in an empty timeline. */
struct inventory_version inventory_timeline_find(const struct inventory_timeline *timeline,
						 uint64_t time_ns);
/* When the first version after `time_ns` takes effect, or NEVER. */
uint64_t inventory_timeline_get_next_change(const struct inventory_timeline *timeline,
					    uint64_t time_ns);

/* The window lengths of the events that read attributes. All zeros has none. */
struct inventory_alignment {
	uint64_t shortest_ns;
	uint64_t common_ns; /* the least common multiple of the lengths up to a second */
};

void inventory_alignment_add(struct inventory_alignment *alignment, const struct event_def *event);
/* The first time after `time_ns` at which a version may take effect. */
uint64_t inventory_alignment_get_boundary(const struct inventory_alignment *alignment,
					  uint64_t time_ns);

enum { FIRING_MAX_ATTRIBUTES = ATTRIBUTE_END_COUNT * INVENTORY_MAX_ATTRIBUTES };

/*
 * Gives the firing the attributes that its group's addresses had at the end of its window. They are
 * stored in `storage`, and their text belongs to the timeline.
 */
void inventory_timeline_describe_firing(const struct inventory_timeline *timeline,
					const struct event_def *event, const struct flow_key *group,
					struct trumpet_firing *firing,
					struct trumpet_attribute storage[FIRING_MAX_ATTRIBUTES]);
