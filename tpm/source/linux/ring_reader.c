#include "ring_reader.h"

#include <errno.h>

#include "app/cli/stop_signal.h"
#include "app/run/live_clock.h"
#include "datapath/core.h"
#include "util/thread.h"

/* A wake-up costs as much as a few hundred packets. */
constexpr uint64_t MIN_SLEEP_NS = NS_PER_MS;
constexpr uint64_t MAX_SLEEP_NS = 10 * NS_PER_MS;
constexpr uint64_t TARGET_WORK_NS = 400 * NS_PER_US; /* after each sleep */
/* The time in which a sudden burst of large frames, at 2 Mpps, takes a KiB of a ring. */
constexpr uint64_t BURST_NS_PER_KIB = NS_PER_US;
constexpr uint64_t RETRY_SLEEP_NS = 50 * NS_PER_US;
/* A frame waits this long for the header with which it leaves, but less at a window's end. */
constexpr uint64_t MAX_HOLD_NS = 3 * NS_PER_MS;
constexpr uint64_t MIN_HOLD_NS = 300 * NS_PER_US;
/* A device can carry frames just before the kernel announces it. */
constexpr uint64_t ANNOUNCEMENT_TIMEOUT_NS = 100 * NS_PER_MS;
/* At a stop, the records are read unless the watcher or a worker stalls for this long. */
constexpr uint64_t DRAIN_TIMEOUT_NS = 5 * NS_PER_S;

enum {
	BATCH_SIZE = 32,
	RECORDS_PER_PASS = 4096,
	MAX_HELD_FRAMES = 2048,
	RING_BYTES_PER_FRAME = 4096, /* about ten times the largest record */
	MAX_LINK_HEADER = 64,
};

/* The times are CLOCK_MONOTONIC, as are those of the frames until they are published. */
struct ring_reader {
	struct ring_reader_settings settings;
	struct trumpet_core *core;
	struct frame_queue *queue;
	struct packet_tracker *tracker;
	struct live_clock clock;
	struct netdev_view view;
	struct packet_parser parser;

	uint64_t now_ns;
	uint64_t processed_ns; /* the records before this time have been read */
	uint64_t watermark_ns; /* the frames before this time have been published */
	uint64_t appended_count, published_count, max_held_count;
	/* The rings can be released up to `positions` once this many frames are consumed. */
	struct {
		uint64_t frame_count;
		struct capture_positions positions;
	} checkpoint;

	uint64_t ring_drop_count, reported_gap_ns;
	/* The frames that could not be decided, since the last publication. */
	uint64_t unknown_count, unknown_from_ns;
	_Atomic uint64_t nic_drop_count, nic_drops_from_ns;

	pthread_t thread;
	atomic_bool is_stopping;
	uint64_t stream_keys[FRAME_QUEUE_CAPACITY];
	struct fragment_cache fragments;
};

struct parsed_record {
	struct trumpet_frame frame;
	struct observation observation;
	struct packet packet;
	struct packet_identity identity;
};

/* Gaps */

static void report_gap(struct ring_reader *reader, uint64_t count, uint64_t from_ns,
		       uint64_t until_ns)
{
	trumpet_core_missed(reader->core, count, from_ns + reader->clock.offset_ns,
			    until_ns + reader->clock.offset_ns);
}

/* A drop on an unwatched interface is a gap too, since the tracker needed that record. */
static void check_ring_drops(struct ring_reader *reader, uint64_t previous_check_ns)
{
	const struct netdev_table *table = reader->view.table;
	const uint64_t drop_count = iface_capture_get_drop_count(reader->settings.capture);
	uint64_t watched_count = 0;

	if (drop_count == reader->ring_drop_count)
		return;
	reader->ring_drop_count = drop_count;
	for (const struct netdev *device = table->devices; device < table->devices + table->count;
	     device++) {
		const uint64_t count =
			iface_capture_reset_drop_count(reader->settings.capture, device->ifindex);

		if (!netdev_is_watched(device))
			continue;
		reader->settings.counters[device->pattern_index].dropped_count += count;
		watched_count += count;
	}
	report_gap(reader, watched_count, previous_check_ns, clock_get_ns(CLOCK_MONOTONIC));
}

static void check_gaps(struct ring_reader *reader, uint64_t previous_check_ns)
{
	check_ring_drops(reader, previous_check_ns);
	if (reader->view.gap_until_ns > reader->reported_gap_ns) {
		reader->reported_gap_ns = reader->view.gap_until_ns;
		report_gap(reader, 0, reader->watermark_ns, reader->view.gap_until_ns);
	}
	if (counter_get(&reader->nic_drop_count)) {
		const uint64_t count = atomic_exchange(&reader->nic_drop_count, 0);

		report_gap(reader, count, atomic_load(&reader->nic_drops_from_ns), reader->now_ns);
	}
}

static void add_unknown_frame(struct ring_reader *reader, uint64_t time_ns)
{
	if (!reader->unknown_count++ || time_ns < reader->unknown_from_ns)
		reader->unknown_from_ns = time_ns;
}

/* Publishing */

static bool has_same_addresses(const uint8_t *a, const uint8_t *b)
{
	return ip_get_family(a) == ip_get_family(b) && ip_get_source(a) == ip_get_source(b) &&
	       ip_get_destination(a) == ip_get_destination(b);
}

static bool is_same_flow(const struct departure_flow *a, const struct departure_flow *b)
{
	return a->ports == b->ports && a->tags == b->tags && a->vni == b->vni &&
	       has_same_addresses(a->ip, b->ip);
}

/* The core measures consecutive frames that share one copy as a burst, which is faster. */
static const struct departure *copy_departure(struct frame_queue *queue, size_t slot,
					      const struct departure *departure)
{
	const struct departure *previous = slot % BURST_FRAMES ? queue->departures[slot - 1] : NULL;

	if (previous && previous->has_header == departure->has_header &&
	    previous->has_flow == departure->has_flow &&
	    previous->is_guest_tunnel == departure->is_guest_tunnel &&
	    previous->is_from_overlay_port == departure->is_from_overlay_port &&
	    previous->is_to_overlay_port == departure->is_to_overlay_port &&
	    (!departure->has_header || has_same_addresses(previous->header, departure->header)) &&
	    (!departure->has_flow || is_same_flow(&previous->flow, &departure->flow)))
		return previous;
	return memcpy(&queue->departure_copies[slot], departure, sizeof(*departure));
}

static void publish_frames(struct ring_reader *reader, uint64_t end_sequence, uint64_t watermark_ns)
{
	struct worker_pool *workers = reader->settings.workers;
	struct frame_queue *queue = reader->queue;

	if (reader->unknown_count)
		report_gap(reader, reader->unknown_count, reader->unknown_from_ns,
			   reader->processed_ns);
	reader->unknown_count = 0;
	for (uint64_t sequence = reader->published_count; sequence < end_sequence; sequence++) {
		const size_t slot = frame_queue_get_slot(queue, sequence);
		struct trumpet_frame *frame = &queue->frames[slot];
		const struct departure *departure =
			reader->max_held_count
				? tracker_find_departure(reader->tracker, reader->stream_keys[slot],
							 frame->time_ns)
				: NULL;

		queue->departures[slot] = departure ? copy_departure(queue, slot, departure) : NULL;
		watermark_ns = max_u64(watermark_ns, frame->time_ns);
		frame->time_ns += reader->clock.offset_ns;
	}
	reader->published_count = end_sequence;
	reader->watermark_ns = max_u64(reader->watermark_ns, watermark_ns);
	workers_publish(workers, end_sequence, reader->watermark_ns + reader->clock.offset_ns);
	if (workers_get_consumed_count(workers) == reader->appended_count)
		counter_set(&queue->base, reader->appended_count);
}

static void publish_until(struct ring_reader *reader, uint64_t horizon_ns)
{
	uint64_t end_sequence = reader->appended_count;

	while (end_sequence > reader->published_count &&
	       reader->queue->frames[frame_queue_get_slot(reader->queue, end_sequence - 1)]
			       .time_ns > horizon_ns)
		end_sequence--;
	publish_frames(reader, end_sequence, horizon_ns);
}

static void release_records(struct ring_reader *reader)
{
	struct iface_capture *capture = reader->settings.capture;
	const uint64_t consumed_count = workers_get_consumed_count(reader->settings.workers);

	if (consumed_count < reader->checkpoint.frame_count)
		return;
	iface_capture_release(capture, &reader->checkpoint.positions);
	reader->checkpoint.frame_count = reader->appended_count;
	reader->checkpoint.positions = iface_capture_get_positions(capture);
	if (consumed_count == reader->appended_count)
		iface_capture_release(capture, &reader->checkpoint.positions);
}

/* Windows end at multiples of this, in Unix time. */
static uint64_t get_epoch_ns(const struct ring_reader *reader)
{
	return max_u64(reader->core->plan->epoch_ns, NS_PER_MS);
}

/*
 * Returns the time up to which frames no longer wait for their departure, or for the monitor to
 * learn of a new address. It must know that before the address's first window ends.
 */
static uint64_t compute_horizon(const struct ring_reader *reader)
{
	if (!reader->max_held_count)
		return reader->processed_ns;

	const uint64_t latest_ns = reader->processed_ns - MIN_HOLD_NS;
	const uint64_t epoch_age_ns = (latest_ns + reader->clock.offset_ns) % get_epoch_ns(reader);
	struct guest_detector *detector = reader->settings.detector;

	return min_u64(latest_ns - min_u64(epoch_age_ns, MAX_HOLD_NS - MIN_HOLD_NS),
		       detector ? guest_detector_find_first_unapplied(detector) - 1 : NEVER);
}

/* Records */

/*
 * A link that is not Ethernet mostly has no header. InfiniBand and multipoint GRE have one whose
 * length depends on the direction, and the IP packet is what exactly fills the rest of the frame.
 */
static uint32_t find_ip_offset(const struct capture_record *record)
{
	for (uint32_t offset = 0;
	     offset <= MAX_LINK_HEADER && offset + IPV4_HEADER_LEN <= record->captured_length;
	     offset += 2) {
		const uint8_t *ip = record->data + offset;
		const uint32_t length = record->length - offset;

		if ((ip[0] >> 4 == 4 && load_be16(ip + IPV4_LENGTH) == length) ||
		    (ip[0] >> 4 == 6 && load_be16(ip + IPV6_LENGTH) == length - IPV6_HEADER_LEN))
			return offset;
	}
	return 0;
}

static ALWAYS_INLINE struct trumpet_frame make_frame(const struct capture_record *record,
						     const struct netdev *device, uint64_t time_ns)
{
	const uint32_t offset = LIKELY(device->is_ethernet) ? 0 : find_ip_offset(record);

	return (struct trumpet_frame){
		.data = record->data + offset,
		.time_ns = time_ns,
		.captured = record->captured_length - offset,
		.length = record->length - offset,
		.vlan = record->vlan,
		.link = device->is_ethernet ? TRUMPET_LINK_ETHERNET : TRUMPET_LINK_RAW,
		.flags = (record->segment_size ? TRUMPET_OFFLOADED : 0) | TRUMPET_HAS_INTERFACE |
			 (record->is_egress ? TRUMPET_EGRESS : TRUMPET_INGRESS),
		.segment_size = record->segment_size,
		.interface = device->interface,
	};
}

/* Finds the record's device, which is mostly that of the last one. NULL if it is unknown. */
static ALWAYS_INLINE const struct netdev *find_device(const struct ring_reader *reader,
						      const struct capture_record *record,
						      const struct netdev *previous)
{
	return LIKELY(previous && previous->ifindex == record->ifindex)
		       ? previous
		       : netdev_table_find(reader->view.table, record->ifindex);
}

/*
 * With one standalone interface, only a forwarded frame can be a copy. Appends the first records
 * while they are of that interface and are not forwarded, and returns their number.
 */
static size_t append_untracked_records(struct ring_reader *reader,
				       const struct capture_record *const *records, size_t count)
{
	const struct netdev *device = find_device(reader, records[0], NULL);

	if (!reader->view.table->has_single_standalone || reader->max_held_count ||
	    reader->settings.detector || !device || !netdev_is_watched(device))
		return 0;

	const size_t first_slot = frame_queue_get_slot(reader->queue, reader->appended_count);
	uint64_t time_ns = reader->processed_ns;
	size_t i = 0;

	for (; i < count && records[i]->ifindex == device->ifindex &&
	       !(records[i]->is_egress && records[i]->ingress_ifindex);
	     i++) {
		const size_t slot = (first_slot + i) % FRAME_QUEUE_CAPACITY;

		time_ns = max_u64(time_ns, records[i]->time_ns);
		reader->queue->frames[slot] = make_frame(records[i], device, time_ns);
		reader->stream_keys[slot] = 0;
	}
	reader->processed_ns = time_ns;
	reader->appended_count += i;
	counter_add(&reader->settings.counters[device->pattern_index].received_count, i);
	return i;
}

static ALWAYS_INLINE void prepare_record(struct ring_reader *reader,
					 const struct capture_record *record,
					 const struct netdev *device, struct parsed_record *entry)
{
	const int32_t pattern_index = netdev_get_pattern_index(device, record->time_ns);

	entry->frame = make_frame(record, device, reader->processed_ns);
	entry->observation = (struct observation){.record = record,
						  .devices = reader->view.table,
						  .device = device,
						  .is_watched = pattern_index != NETDEV_UNWATCHED};
	if (entry->observation.is_watched)
		counter_add(&reader->settings.counters[pattern_index].received_count, 1);
	reader->parser.now_ns = reader->processed_ns;
	if (packet_parse(&reader->parser, &entry->packet, span_from_frame(&entry->frame),
			 entry->frame.link, entry->frame.vlan) != PARSE_OK)
		return;
	entry->observation.packet = &entry->packet;
	tracker_prepare(reader->tracker, &entry->observation, &entry->identity);
}

static ALWAYS_INLINE void track_entry(struct ring_reader *reader, const struct parsed_record *entry)
{
	const struct observation *observation = &entry->observation;
	/* The core only counts a frame without IP as skipped, so its copies do no harm. */
	struct tracker_result result = {observation->is_watched ? TRACKER_COUNT : TRACKER_SKIP,
					.is_new = true};

	if (observation->packet)
		tracker_observe(reader->tracker, observation, &entry->identity, &result);
	if (reader->settings.detector && result.is_new)
		guest_detector_observe(reader->settings.detector, observation);
	if (reader->settings.detector && UNLIKELY(result.exposed_end))
		guest_detector_expose(reader->settings.detector, observation, result.exposed_end);
	if (result.action == TRACKER_COUNT) {
		const size_t slot = frame_queue_get_slot(reader->queue, reader->appended_count++);

		reader->queue->frames[slot] = entry->frame;
		reader->stream_keys[slot] = result.stream_key;
	} else if (UNLIKELY(result.action == TRACKER_UNKNOWN)) {
		add_unknown_frame(reader, entry->frame.time_ns);
	}
}

/* Returns the number of records processed. It stops at a device that may yet be announced. */
static size_t track_records(struct ring_reader *reader, const struct capture_record *const *records,
			    size_t count)
{
	struct parsed_record batch[BATCH_SIZE], *end = batch;
	const struct netdev *device = NULL;
	size_t i = 0;

	for (; i < count; i++) {
		device = find_device(reader, records[i], device);
		if (UNLIKELY(!device) &&
		    records[i]->time_ns + ANNOUNCEMENT_TIMEOUT_NS > reader->view.complete_until_ns)
			break;
		/* Processors that share a ring may reserve slightly out of order. */
		reader->processed_ns = max_u64(reader->processed_ns, records[i]->time_ns);
		if (LIKELY(device))
			prepare_record(reader, records[i], device, end++);
		else
			add_unknown_frame(reader, reader->processed_ns);
	}
	for (const struct parsed_record *entry = batch; entry < end; entry++)
		track_entry(reader, entry);
	return i;
}

/* Returns the number of records read. */
static size_t read_records(struct ring_reader *reader, uint64_t limit_ns)
{
	struct iface_capture *capture = reader->settings.capture;
	/* A consumed slot may hold the departure of the next few. */
	const size_t capacity = workers_get_consumed_count(reader->settings.workers) +
				FRAME_QUEUE_CAPACITY - BURST_FRAMES - reader->appended_count;
	const size_t max_count = min_u64(capacity, RECORDS_PER_PASS);
	const struct capture_record *records[BATCH_SIZE];
	size_t total_count = 0, count;

	iface_capture_begin_read(capture, limit_ns);
	while ((count = iface_capture_read_records(capture, records,
						   min_u64(max_count - total_count, BATCH_SIZE)))) {
		size_t processed_count = append_untracked_records(reader, records, count);

		processed_count +=
			track_records(reader, records + processed_count, count - processed_count);
		if (UNLIKELY(processed_count < count))
			iface_capture_unread_records(capture, records + processed_count,
						     count - processed_count);
		total_count += processed_count;
		if (reader->appended_count - reader->published_count >=
		    reader->max_held_count + BURST_FRAMES)
			publish_frames(reader, reader->appended_count - reader->max_held_count, 0);
	}
	if (iface_capture_is_drained(capture))
		reader->processed_ns = max_u64(reader->processed_ns, limit_ns);
	return total_count;
}

/* The thread */

/* How many frames may be held, and how many left unread, and leave most of a ring free. */
static uint64_t get_frame_budget(const struct ring_reader *reader)
{
	return reader->settings.ring_size / RING_BYTES_PER_FRAME;
}

/* How a packet leaves matters only to events that count by owner, or that need both directions. */
static void configure_departures(struct ring_reader *reader)
{
	const struct plan *plan = reader->core->plan;
	const bool needs_flows =
		plan->read_mask & VARS_TCP_STATE && !reader->view.table->has_single_standalone;
	const bool is_enabled = plan->by_owner || needs_flows;

	tracker_enable_departures(reader->tracker, plan->by_owner, needs_flows);
	reader->max_held_count =
		is_enabled ? min_u64(MAX_HELD_FRAMES, get_frame_budget(reader)) : 0;
}

/* Reads records up to `end_ns` or the present, and returns their number. */
static size_t run_pass(struct ring_reader *reader, uint64_t end_ns)
{
	const uint64_t previous_ns = reader->now_ns,
		       wall_ns = live_clock_now(&reader->clock, reader->core);

	reader->now_ns = wall_ns - reader->clock.offset_ns;
	reader->view = netdev_watcher_get_view(reader->settings.watcher, reader->now_ns,
					       reader->processed_ns);
	reader->parser.tunnels = reader->view.table->tunnels;
	configure_departures(reader);
	check_gaps(reader, previous_ns);

	const size_t count = read_records(
		reader, min_u64(min_u64(reader->now_ns, end_ns), reader->view.complete_until_ns));

	publish_until(reader, compute_horizon(reader));
	release_records(reader);
	return count;
}

/*
 * Sleeps as long as the load allows: what gathers meanwhile must fit the rings, and must not delay
 * a window's end by much. The last cycle of sleep and work began at `cycle_ns`, and its work at
 * `woken_ns`.
 */
static void sleep_until_next_pass(struct ring_reader *reader, uint64_t record_count,
				  uint64_t cycle_ns, uint64_t woken_ns)
{
	const uint64_t wall_ns = reader->now_ns + reader->clock.offset_ns;
	const uint64_t hold_ns = reader->max_held_count ? MIN_HOLD_NS : 0;
	const uint64_t epoch_end_ns = next_multiple(wall_ns - hold_ns, get_epoch_ns(reader));
	const uint64_t end_ns = clock_get_ns(CLOCK_MONOTONIC),
		       elapsed_ns = min_u64(end_ns - cycle_ns, NS_PER_S);
	const uint64_t max_sleep_ns =
		min_u64(MAX_SLEEP_NS, (reader->settings.ring_size >> 10) * BURST_NS_PER_KIB / 2);
	const uint64_t sleep_ns =
		min_u64(elapsed_ns * get_frame_budget(reader) / (record_count + 1),
			elapsed_ns * TARGET_WORK_NS / (end_ns - woken_ns + 1));

	live_clock_sleep(&reader->clock,
			 min_u64(wall_ns + max_u64(MIN_SLEEP_NS, min_u64(sleep_ns, max_sleep_ns)),
				 epoch_end_ns + hold_ns));
}

static void sleep_before_retry(struct ring_reader *reader)
{
	live_clock_sleep(&reader->clock, reader->now_ns + reader->clock.offset_ns + RETRY_SLEEP_NS);
}

static void drain_records(struct ring_reader *reader)
{
	const uint64_t end_ns = clock_get_ns(CLOCK_MONOTONIC);
	uint64_t progress_ns = end_ns;

	while (reader->processed_ns < end_ns && !reader->view.rc &&
	       reader->now_ns < progress_ns + DRAIN_TIMEOUT_NS) {
		if (run_pass(reader, end_ns))
			progress_ns = reader->now_ns;
		else
			sleep_before_retry(reader);
	}
	if (reader->processed_ns < end_ns)
		report_gap(reader, 0, reader->processed_ns, end_ns);
	publish_until(reader, reader->processed_ns);
	workers_sweep(reader->settings.workers, false);
}

static void *run_reader(void *argument)
{
	struct ring_reader *reader = argument;
	uint64_t record_count = 0, cycle_ns = reader->now_ns, woken_ns = reader->now_ns;

	live_clock_reduce_timer_slack();
	while (!atomic_load(&reader->is_stopping) && !reader->view.rc) {
		const size_t count = run_pass(reader, NEVER);
		const bool is_behind = reader->processed_ns < reader->now_ns;

		record_count += count;
		if (workers_sweep(reader->settings.workers, is_behind && count))
			continue;
		if (is_behind) {
			sleep_before_retry(reader);
			continue;
		}
		sleep_until_next_pass(reader, record_count, cycle_ns, woken_ns);
		record_count = 0;
		cycle_ns = reader->now_ns;
		woken_ns = clock_get_ns(CLOCK_MONOTONIC);
	}
	drain_records(reader);
	stop_request();
	return NULL;
}

static void free_reader(struct ring_reader *reader)
{
	tracker_destroy(reader->tracker);
	pages_unmap(reader, sizeof(*reader));
}

/* The monitor's first window is partial unless the capture covers it from its start. */
static int start_capture(struct ring_reader *reader, struct trumpet_error *error)
{
	int rc = iface_capture_start(reader->settings.capture, error);

	if (rc)
		return rc;

	const uint64_t wall_ns = live_clock_now(&reader->clock, reader->core);

	reader->now_ns = reader->processed_ns = wall_ns - reader->clock.offset_ns;
	publish_until(reader, reader->now_ns);
	workers_sweep(reader->settings.workers, false);
	return thread_start(&reader->thread, "trumpet-reader", run_reader, reader, error);
}

int ring_reader_start(const struct ring_reader_settings *settings, struct ring_reader **started,
		      struct trumpet_error *error)
{
	struct ring_reader *reader = pages_map(sizeof(*reader), PAGES_RESIDENT);

	if (!reader)
		return error_no_memory(error);
	reader->settings = *settings;
	reader->core = workers_get_first_core(settings->workers);
	reader->queue = workers_get_queue(settings->workers);
	reader->parser.fragments = &reader->fragments;
	reader->tracker = tracker_create(settings->roles);

	const int rc = reader->tracker ? start_capture(reader, error) : error_no_memory(error);

	if (rc)
		free_reader(reader);
	else
		*started = reader;
	return rc;
}

int ring_reader_stop(struct ring_reader *reader, struct trumpet_error *error)
{
	atomic_store(&reader->is_stopping, true);
	pthread_join(reader->thread, NULL);

	const int rc = reader->view.rc;

	free_reader(reader);
	return rc ? error_set(error, EIO, "cannot follow the interfaces: %s", strerror(-rc)) : 0;
}

void ring_reader_report_drops(struct ring_reader *reader, uint64_t count, uint64_t from_ns)
{
	if (!atomic_load(&reader->nic_drop_count))
		atomic_store(&reader->nic_drops_from_ns, from_ns);
	reader->nic_drop_count += count;
}

uint64_t ring_reader_get_cpu_time_ns(const struct ring_reader *reader)
{
	clockid_t clock;

	return pthread_getcpuclockid(reader->thread, &clock) ? 0 : clock_get_ns(clock);
}
