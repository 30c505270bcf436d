/*
 * The drops of NICs. No virtual device has any, so each NIC gets the kernel's real statistics for
 * lo, with the two counters replaced.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* These sources belong to tpm, not to a library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "../../tpm/source/linux/netdev.c"
#include "../../tpm/source/linux/netlink.c"
static typeof(netlink_request) request_statistics;
#define netlink_request request_statistics
#include "../../tpm/source/linux/nic_drops.c"
#undef netlink_request
/* NOLINTEND(bugprone-suspicious-include) */

enum { WATCHED = 1, SLAVE, BOND, UNWATCHED, DEVICE_COUNT = UNWATCHED };

static uint64_t missed_count, reported_count;

static int on_loopback_statistics(const struct nlmsghdr *message, int nsid, void *user)
{
	char *statistics =
		mnl_attr_get_payload(netlink_parse_message(message, sizeof(struct if_stats_msg))
					     .items[IFLA_STATS_LINK_64]);

	memcpy(statistics + offsetof(struct rtnl_link_stats64, rx_missed_errors), &missed_count,
	       sizeof(missed_count));
	memcpy(statistics + offsetof(struct rtnl_link_stats64, rx_fifo_errors), &missed_count,
	       sizeof(missed_count));
	return on_statistics(message, nsid, user);
}

static int request_statistics(uint16_t type, uint16_t flags, const void *request,
			      size_t request_size, netlink_handler *, void *user)
{
	struct if_stats_msg copy = *(const struct if_stats_msg *)request;

	copy.ifindex = if_nametoindex("lo");
	return netlink_request(type, flags, &copy, request_size, on_loopback_statistics, user);
}

void ring_reader_report_drops(struct ring_reader *, uint64_t count, uint64_t)
{
	reported_count += count;
}

static void test_new_drops_of_nics_at_or_below_watched_devices_are_reported(void **)
{
	static const struct netdev devices[DEVICE_COUNT] = {
		{WATCHED, .pattern_index = 0, .is_hardware = true},
		{SLAVE, .master = BOND, .pattern_index = NETDEV_UNWATCHED, .is_hardware = true},
		{BOND, .pattern_index = 1, .kind = NETDEV_BOND},
		{UNWATCHED, .pattern_index = NETDEV_UNWATCHED, .is_hardware = true},
	};
	/* The first value predates monitoring, and the third is a counter reset. */
	static const uint64_t missed_counts[] = {1000, 1005, 0, 2};
	struct netdev_table *table = netdev_table_build(devices, DEVICE_COUNT);
	struct pattern_counters counters[2] = {0};
	struct nic_drops drops = {0};

	for (size_t i = 0; i < ARRAY_SIZE(missed_counts); i++) {
		missed_count = missed_counts[i];
		nic_drops_check(&drops, table, counters, NULL);
	}
	assert_int_equal(counters[0].dropped_count, 14);
	assert_int_equal(counters[1].dropped_count, 14);
	assert_int_equal(reported_count, 28);
	nic_drops_free(&drops);
	free(table);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_new_drops_of_nics_at_or_below_watched_devices_are_reported),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
