#include "nic_drops.h"

#include <string.h>

#include "netlink.h"
#include "util/clock.h"

/* The kernel's MAX_NEST_DEV */
enum { MAX_STACK_DEPTH = 8 };

/* The pattern that selects the device, or else one of the devices above it. */
static int32_t find_pattern_above(const struct netdev_table *table, const struct netdev *device,
				  int depth)
{
	int32_t index = device->pattern_index;

	if (depth == MAX_STACK_DEPTH || (!device->master && !device->has_upper))
		return index;
	for (const struct netdev *upper = table->devices;
	     index == NETDEV_UNWATCHED && upper < table->devices + table->count; upper++)
		if (upper->lower == device->ifindex ||
		    (device->master && netdev_get_switch_id(upper) == device->master))
			index = find_pattern_above(table, upper, depth + 1);
	return index;
}

static int on_statistics(const struct nlmsghdr *message, int, void *user)
{
	const struct nlattr *attribute = netlink_parse_message(message, sizeof(struct if_stats_msg))
						 .items[IFLA_STATS_LINK_64];
	struct rtnl_link_stats64 statistics = {0};

	/* The structure grows with the kernel. */
	if (attribute)
		memcpy(&statistics, mnl_attr_get_payload(attribute),
		       min_u64(mnl_attr_get_payload_len(attribute), sizeof(statistics)));
	*(uint64_t *)user = statistics.rx_missed_errors + statistics.rx_fifo_errors;
	return 0;
}

static int read_drop_count(uint32_t ifindex, uint64_t *count)
{
	const struct if_stats_msg request = {
		.ifindex = ifindex, .filter_mask = IFLA_STATS_FILTER_BIT(IFLA_STATS_LINK_64)};

	return netlink_request(RTM_GETSTATS, NLM_F_ACK, &request, sizeof(request), on_statistics,
			       count);
}

/* A NIC that is new, or whose counters were reset, has no new drops. */
static uint64_t count_new_drops(const struct nic_drops *previous, struct nic_counter counter)
{
	for (size_t i = 0; i < previous->nics.count; i++)
		if (previous->nics.items[i].ifindex == counter.ifindex)
			return sub_saturate_u64(counter.drop_count,
						previous->nics.items[i].drop_count);
	return 0;
}

void nic_drops_check(struct nic_drops *drops, const struct netdev_table *table,
		     struct pattern_counters *counters, struct ring_reader *reader)
{
	struct nic_drops current = {.checked_ns = clock_get_ns(CLOCK_MONOTONIC)};
	uint64_t total_count = 0;

	for (const struct netdev *device = table->devices; device < table->devices + table->count;
	     device++) {
		const int32_t index = device->is_hardware && !device->removed_ns
					      ? find_pattern_above(table, device, 0)
					      : NETDEV_UNWATCHED;
		struct nic_counter counter = {.ifindex = device->ifindex};

		if (index == NETDEV_UNWATCHED ||
		    read_drop_count(device->ifindex, &counter.drop_count))
			continue;

		const uint64_t count = count_new_drops(drops, counter);

		counters[index].dropped_count += count;
		total_count += count;
		if (!VECTOR_PUSH(&current.nics, counter))
			break;
	}
	if (total_count)
		ring_reader_report_drops(reader, total_count, drops->checked_ns);
	nic_drops_free(drops);
	*drops = current;
}

void nic_drops_free(struct nic_drops *drops)
{
	VECTOR_FREE(&drops->nics);
}
