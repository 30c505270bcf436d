/*
 * Any frame on any kind of Linux interface, through the tracker and the guest detector. The first
 * byte selects the device and the direction, and the second skb_iif and a length beyond the
 * capture.
 */
#include "fuzz.h"

/* These sources belong to tpm, not to a library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "../../tpm/source/linux/guest_detector.c"
#include "../../tpm/source/linux/netdev.c"
#include "../../tpm/source/linux/netlink.c"
#include "../../tpm/source/linux/tracker.c"
#include "../../tpm/source/linux/tracker_departure.c"
/* NOLINTEND(bugprone-suspicious-include) */

enum { DEVICE_COUNT = NETDEV_DUMMY + 1, MAX_CAPTURED_LENGTH = 408 };

static struct netdev_table *devices;
static struct packet_tracker *tracker;
static struct guest_detector *detector;
static struct port_roles roles;
static struct fragment_cache fragments;
static uint64_t time_ns = NS_PER_S;

static void initialize_state(void)
{
	struct netdev list[DEVICE_COUNT];

	for (enum netdev_kind kind = 0; kind <= NETDEV_DUMMY; kind++)
		list[kind] = (struct netdev){.ifindex = kind + 1U,
					     .master = kind == NETDEV_TAP ? NETDEV_BRIDGE + 1 : 0,
					     .lower = kind >= NETDEV_VLAN && kind <= NETDEV_STACKED
							      ? NETDEV_BOND + 1
							      : 0,
					     .pattern_index = kind % 3 ? NETDEV_UNWATCHED : 0,
					     .kind = kind,
					     .is_up = true,
					     .is_ethernet = true};
	devices = netdev_table_build(list, DEVICE_COUNT);
	tracker = tracker_create(&roles);
	detector = guest_detector_create();
	tracker_enable_departures(tracker, true, true);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < 2 || size - 2 > MAX_CAPTURED_LENGTH)
		return 0;
	if (!devices)
		initialize_state();

	const struct netdev *device = &devices->devices[data[0] / 2 % DEVICE_COUNT];
	struct capture_record *record = malloc(sizeof(*record) + size - 2);
	struct packet_parser parser = {.now_ns = time_ns += NS_PER_MS,
				       .fragments = &fragments,
				       .tunnels = devices->tunnels};
	struct observation observation = {record, devices, device,
					  .is_watched = netdev_is_watched(device)};
	struct tracker_result result;
	struct packet_identity identity;
	struct guest_report report;
	struct packet packet;

	*record = (struct capture_record){.time_ns = time_ns,
					  .ifindex = device->ifindex,
					  .ingress_ifindex = data[1] % 16,
					  .length = size - 2 + data[1] / 16 * 100,
					  .captured_length = size - 2,
					  .is_egress = data[0] % 2};
	memcpy(record->data, data + 2, size - 2);
	if (packet_parse(&parser, &packet,
			 (struct frame_span){record->data, record->captured_length, record->length},
			 TRUMPET_LINK_ETHERNET, 0) == PARSE_OK) {
		observation.packet = &packet;
		tracker_prepare(tracker, &observation, &identity);
		tracker_observe(tracker, &observation, &identity, &result);
		REQUIRE(result.action != TRACKER_COUNT || observation.is_watched);
		/* Whatever it contains, a frame from an uplink is a new packet. */
		if (device->kind == NETDEV_EXTERNAL && !record->is_egress)
			REQUIRE(result.action == TRACKER_COUNT);
		if (result.exposed_end)
			guest_detector_expose(detector, &observation, result.exposed_end);
	}
	guest_detector_observe(detector, &observation);
	while (guest_detector_pop_report(detector, &report))
		REQUIRE(ip_address_is_ownable(&report.address) &&
			report.ifindex == device->ifindex);
	guest_detector_mark_applied(detector);
	free(record);
	return 0;
}
