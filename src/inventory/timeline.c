#include "inventory/timeline.h"

#include "language/attributes.h"
#include "language/group_key.h"

/* A change waits at most this long for a window boundary. */
constexpr uint64_t MAX_BOUNDARY_INTERVAL_NS = 10 * NS_PER_S;

/* The number of versions that take effect at or before `time_ns`. */
static size_t count_versions_until(const struct inventory_timeline *timeline, uint64_t time_ns)
{
	size_t count = timeline->versions.count;

	while (count && timeline->versions.items[count - 1].from_ns > time_ns)
		count--;
	return count;
}

static void remove_versions(struct inventory_timeline *timeline, size_t first, size_t end)
{
	struct inventory_version *versions = timeline->versions.items;

	if (first == end)
		return;
	for (size_t i = first; i < end; i++)
		inventory_unref(versions[i].inventory);
	memmove(versions + first, versions + end,
		(timeline->versions.count - end) * sizeof(*versions));
	timeline->versions.count -= end - first;
}

bool inventory_timeline_add(struct inventory_timeline *timeline, uint64_t from_ns,
			    const struct inventory *inventory)
{
	const size_t kept_count = from_ns ? count_versions_until(timeline, from_ns - 1) : 0;

	if (!VECTOR_RESERVE(&timeline->versions, timeline->versions.count + 1))
		return false;
	timeline->versions.items[timeline->versions.count++] =
		(struct inventory_version){from_ns, inventory_ref(inventory)};
	remove_versions(timeline, kept_count, timeline->versions.count - 1);
	return true;
}

void inventory_timeline_expire(struct inventory_timeline *timeline, uint64_t time_ns)
{
	remove_versions(timeline, 0, sub_saturate_u64(count_versions_until(timeline, time_ns), 1));
}

void inventory_timeline_free(struct inventory_timeline *timeline)
{
	remove_versions(timeline, 0, timeline->versions.count);
	VECTOR_FREE(&timeline->versions);
}

struct inventory_version inventory_timeline_find(const struct inventory_timeline *timeline,
						 uint64_t time_ns)
{
	if (!timeline->versions.count)
		return (struct inventory_version){0};
	return timeline->versions
		.items[sub_saturate_u64(count_versions_until(timeline, time_ns), 1)];
}

uint64_t inventory_timeline_get_next_change(const struct inventory_timeline *timeline,
					    uint64_t time_ns)
{
	const size_t index = count_versions_until(timeline, time_ns);

	return index < timeline->versions.count ? timeline->versions.items[index].from_ns : NEVER;
}

void inventory_alignment_add(struct inventory_alignment *alignment, const struct event_def *event)
{
	const uint64_t every_ns = event->every_ns, common_ns = alignment->common_ns ?: NS_PER_MS;

	if (!event->attributes)
		return;
	alignment->shortest_ns = min_u64(alignment->shortest_ns ?: NEVER, every_ns);
	if (every_ns <= NS_PER_S && common_ns <= MAX_BOUNDARY_INTERVAL_NS)
		alignment->common_ns = common_ns / gcd_u64(common_ns, every_ns) * every_ns;
}

uint64_t inventory_alignment_get_boundary(const struct inventory_alignment *alignment,
					  uint64_t time_ns)
{
	if (alignment->common_ns && alignment->common_ns <= MAX_BOUNDARY_INTERVAL_NS)
		return next_multiple(time_ns, alignment->common_ns);
	return next_multiple(time_ns, alignment->shortest_ns > MAX_BOUNDARY_INTERVAL_NS
					      ? NS_PER_S
					      : alignment->shortest_ns ?: NS_PER_MS);
}

void inventory_timeline_describe_firing(const struct inventory_timeline *timeline,
					const struct event_def *event, const struct flow_key *group,
					struct trumpet_firing *firing,
					struct trumpet_attribute storage[FIRING_MAX_ATTRIBUTES])
{
	static const enum field fields[ATTRIBUTE_END_COUNT] = {FIELD_SRC_IP, FIELD_DST_IP,
							       FIELD_CLIENT_IP, FIELD_SERVER_IP};
	const struct inventory *inventory =
		inventory_timeline_find(timeline, firing->start_ns + event->every_ns - 1).inventory;

	for (enum attribute_end end = 0; inventory && end < ATTRIBUTE_END_COUNT; end++) {
		if (!(event->per.fields >> fields[end] & 1))
			continue;

		const struct field_value value =
			group_key_get_value(group, event->per.fields, fields[end]);

		firing->attributes = storage;
		firing->attribute_count += inventory_describe(
			inventory,
			(struct inventory_address){value.number, value.family, group->vni},
			key_set_get_lengths(&event->per, fields[end])[value.family],
			attribute_end_get_name(end), storage + firing->attribute_count);
	}
}
