#include "guest_detector.h"

#include <netinet/icmp6.h>
#include <semaphore.h>
#include <time.h>

#include "packet/parse.h"
#include "util/hash.h"

enum {
	QUEUE_CAPACITY = 8192,
	FILTER_SLOTS = 8192,
	PORT_SLOTS = 1024,
	MAX_REPORTS_PER_PORT = 256, /* in each period */
	PERIOD_SHIFT = 30,	    /* a period is about a second */
	NEW_AFTER_PERIODS = 60,
	/* A gateway has few ports for many addresses, so it repeats each report more rarely. */
	EXPOSED_REPEAT_PERIODS = 16,
};

struct guest_detector {
	struct guest_report queue[QUEUE_CAPACITY];
	_Atomic uint64_t pushed_count, applied_count;
	uint64_t popped_count;
	uint64_t scanned_count; /* no unapplied report before this one is new */
	sem_t new_reports;
	uint64_t filter[FILTER_SLOTS]; /* the hash of a recent report and its period */
	struct port_budget {
		uint32_t period, report_count;
	} ports[PORT_SLOTS];
};

struct guest_detector *guest_detector_create(void)
{
	struct guest_detector *detector = calloc(1, sizeof(*detector));

	if (detector)
		sem_init(&detector->new_reports, false, 0);
	return detector;
}

void guest_detector_destroy(struct guest_detector *detector)
{
	if (detector)
		sem_destroy(&detector->new_reports);
	free(detector);
}

/* RFC 826 */
static struct ip_address parse_arp_sender(const struct capture_record *record)
{
	enum { PROTOCOL = ETH_HLEN + 2, SENDER_ADDRESS = ETH_HLEN + 14, ARP_END = ETH_HLEN + 28 };

	if (record->captured_length < ARP_END ||
	    load_be16(record->data + ETH_TYPE_OFFSET) != ETH_P_ARP ||
	    load_be16(record->data + PROTOCOL) != ETH_P_IP)
		return (struct ip_address){0};
	return ip_address_make(record->data + SENDER_ADDRESS, IPV4_ADDRESS_SIZE);
}

/* `index` is 0 for the source, and 1 for the destination. */
static struct ip_address get_address(const uint8_t *ip, size_t index)
{
	const bool is_ipv4 = ip_get_family(ip) == IPV4;
	const size_t size = is_ipv4 ? IPV4_ADDRESS_SIZE : IPV6_ADDRESS_SIZE;

	return ip_address_make(ip + (is_ipv4 ? IPV4_ADDRESSES : IPV6_ADDRESSES) + index * size,
			       size);
}

static struct ip_address get_source_address(const uint8_t *ip)
{
	return get_address(ip, 0);
}

/* RFC 4861: a solicitation's source, or an advertisement's target. */
static struct ip_address parse_ndp_sender(const struct observation *observation)
{
	const struct packet *packet = observation->packet;

	if ((packet->tags & TAGS_PROTOCOL) != IPPROTO_ICMPV6 || packet->outer ||
	    ip_get_ttl(packet->ip) != UINT8_MAX)
		return (struct ip_address){0};

	const uint8_t *target = observation_get_payload(observation, IPV6_ADDRESS_SIZE);
	const uint8_t type = target ? target[-(ptrdiff_t)sizeof(struct icmp6_hdr)] : 0;

	if (type == ND_NEIGHBOR_ADVERT)
		return ip_address_make(target, IPV6_ADDRESS_SIZE);
	return type == ND_NEIGHBOR_SOLICIT ? get_source_address(packet->ip)
					   : (struct ip_address){0};
}

/* A guest that routes has decremented the TTL, and does not own what it forwards. */
static bool has_initial_ttl(const uint8_t *ip)
{
	const uint8_t ttl = ip_get_ttl(ip);

	return ttl == 64 || ttl == 128 || ttl == UINT8_MAX;
}

static void push_report(struct guest_detector *detector, const struct guest_report *report)
{
	const uint32_t period = (uint32_t)(report->time_ns >> PERIOD_SHIFT);
	const uint64_t hash =
		hash_pair(load_raw64(report->address.bytes) + report->evidence,
			  load_raw64(report->address.bytes + 8) ^ (uint64_t)report->ifindex << 32) +
		load_raw32(report->mac + 2);
	uint64_t *filter_entry = &detector->filter[hash % FILTER_SLOTS];
	/* Another report's entry gives a random, and so very large, age. */
	const uint64_t age = period - (*filter_entry ^ hash);

	if (LIKELY(age < (report->evidence == GUEST_EXPOSED ? EXPOSED_REPEAT_PERIODS : 1)))
		return;

	struct port_budget *budget = &detector->ports[report->ifindex % PORT_SLOTS];
	const uint64_t pushed_count = counter_get(&detector->pushed_count);

	if (budget->period != period)
		*budget = (struct port_budget){.period = period};
	if (budget->report_count == MAX_REPORTS_PER_PORT ||
	    pushed_count - atomic_load(&detector->applied_count) == QUEUE_CAPACITY)
		return;
	budget->report_count++;
	*filter_entry = hash ^ period;

	struct guest_report *queued = &detector->queue[pushed_count % QUEUE_CAPACITY];

	*queued = *report;
	queued->is_new = age > NEW_AFTER_PERIODS && report->evidence != GUEST_ELSEWHERE;
	atomic_store(&detector->pushed_count, pushed_count + 1);
	if (queued->is_new)
		sem_post(&detector->new_reports);
}

/* Only the lower device is in this namespace, and the frame has another MAC address than that. */
static bool is_from_macvlan(const struct observation *observation, const uint8_t *mac)
{
	const struct netdev *device = observation->device;

	return !observation->record->ingress_ifindex && !device->master &&
	       !device->is_guest_candidate && device->kind != NETDEV_LOOPBACK &&
	       memcmp(mac, device->mac, ETH_ALEN) != 0;
}

void guest_detector_observe(struct guest_detector *detector, const struct observation *observation)
{
	const struct capture_record *record = observation->record;
	const struct netdev *device = observation->device;
	const uint8_t *mac = observation_get_source_mac(observation);

	if (!mac)
		return;

	const bool is_macvtap = device->kind == NETDEV_MACVTAP;
	const bool is_from_guest = record->is_egress
					   ? is_macvtap || is_from_macvlan(observation, mac)
					   : device->is_guest_candidate;

	if (!is_from_guest &&
	    (record->is_egress || !(device->master || netdev_is_boundary(device))))
		return;

	struct guest_report report = {
		.time_ns = record->time_ns,
		.ifindex = device->ifindex,
		.address = observation->packet ? parse_ndp_sender(observation)
					       : parse_arp_sender(record),
		.evidence = is_from_guest ? GUEST_ANNOUNCED : GUEST_ELSEWHERE,
		.is_macvlan = record->is_egress && !is_macvtap,
	};

	if (!report.address.version && is_from_guest && observation->packet &&
	    has_initial_ttl(observation_get_outer_ip(observation))) {
		report.address = get_source_address(observation_get_outer_ip(observation));
		report.evidence = GUEST_SOURCE_ADDRESS;
	}
	if (!ip_address_is_ownable(&report.address))
		return;
	memcpy(report.mac, mac, ETH_ALEN);
	push_report(detector, &report);
}

void guest_detector_expose(struct guest_detector *detector, const struct observation *observation,
			   enum exposed_end end)
{
	const struct guest_report report = {
		.time_ns = observation->record->time_ns,
		.ifindex = observation->device->ifindex,
		.address = get_address(observation_get_outer_ip(observation),
				       end == EXPOSED_DESTINATION),
		.evidence = GUEST_EXPOSED,
	};

	if (ip_address_is_ownable(&report.address))
		push_report(detector, &report);
}

uint64_t guest_detector_find_first_unapplied(struct guest_detector *detector)
{
	for (detector->scanned_count =
		     max_u64(detector->scanned_count, atomic_load(&detector->applied_count));
	     detector->scanned_count < counter_get(&detector->pushed_count);
	     detector->scanned_count++) {
		const struct guest_report *report =
			&detector->queue[detector->scanned_count % QUEUE_CAPACITY];

		if (report->is_new)
			return report->time_ns;
	}
	return NEVER;
}

void guest_detector_wait(struct guest_detector *detector, uint64_t deadline_ns)
{
	const struct timespec deadline = {(time_t)(deadline_ns / NS_PER_S),
					  (long)(deadline_ns % NS_PER_S)};

	sem_clockwait(&detector->new_reports, CLOCK_MONOTONIC, &deadline);
	while (!sem_trywait(&detector->new_reports))
		;
}

bool guest_detector_pop_report(struct guest_detector *detector, struct guest_report *report)
{
	if (detector->popped_count == atomic_load(&detector->pushed_count))
		return false;
	*report = detector->queue[detector->popped_count++ % QUEUE_CAPACITY];
	return true;
}

void guest_detector_mark_applied(struct guest_detector *detector)
{
	atomic_store(&detector->applied_count, detector->popped_count);
}
