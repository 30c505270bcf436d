/*
 * Arbitrary frames, through the parser and the flow state. Each is copied to a block of exactly its
 * captured size, so that ASan detects any overread.
 *
 * An input is a byte of options, then records: a struct frame_record and its captured bytes.
 * REPEATED repeats each frame within one burst, which reaches the SIMD parser. BATCHED also
 * observes the frames in larger bursts, whose fast paths must give the same values. OFFLOADED gives
 * each frame a small segment size.
 */
#include "fuzz.h"

#include <math.h>
#include <string.h>

#include "util/counter_ids.h"
#include "util/hash.h"

#define FLOW_EVENT                                                             \
	"event flow when count() > 0 per 5tuple every 100ms\n"                 \
	"  show max(ttl), max(dscp), count(ecn), count(syn), count(is_lost), " \
	"count(is_reordered),\n"                                               \
	"    count(is_burst), sum(rtt), min(rwnd), min(iat), max(gap), seq, ack, dup\n"

/* An expression rules out the batch path. */
static const char slow_path_events[] = "event all show count(), count(payload > volume), "
				       "count(synack or fin or rst) every 100ms\n" FLOW_EVENT;
static const char batch_path_events[] =
	"event all show count(), 0 * sum(volume), sum(payload), p50(iat) every 100ms\n" FLOW_EVENT;

enum fuzz_option {
	TUNNELS_OFF = 1,
	REPEATED = 2,
	BATCHED = 4,
	OFFLOADED = 8,
	NESTED = 16,
	DEDUP = 32
};
enum { COPY_COUNT = 9, BURST_SIZE = 4 * COPY_COUNT };

struct frame_record {
	uint8_t link, captured;
	uint8_t uncaptured; /* its square is the bytes that the snap length removed */
	uint8_t delay;	    /* its square is the microseconds since the last frame */
};

struct replay_result {
	uint64_t accounted, digest;
};

static void on_firing(const struct trumpet_firing *firing, void *user)
{
	struct replay_result *result = user;

	for (uint32_t i = 0; i < firing->value_count; i++) {
		const double value = isnan(firing->values[i]) ? -1 : firing->values[i];

		REQUIRE(!(firing->values[i] < 0));
		result->digest = hash_pair(result->digest, hash_bytes(&value, sizeof(value)));
	}
	if (!strcmp(firing->event, "all")) {
		REQUIRE(firing->values[1] == 0);
		result->accounted += (uint64_t)firing->values[0];
	}
}

static void observe_and_free(struct trumpet_core *core, struct trumpet_frame *burst, uint32_t count,
			     uint32_t copies)
{
	trumpet_observe_frames(core, burst, count);
	for (uint32_t i = 0; i < count; i += copies)
		free((void *)burst[i].data);
}

/* Returns the number of frames observed. */
static uint64_t observe_records(struct trumpet_core *core, const uint8_t *data, size_t size,
				uint32_t copies, uint32_t burst_size, uint8_t flags)
{
	uint64_t time_ns = 1700000000 * NS_PER_S, frame_count = 0;
	struct trumpet_frame burst[BURST_SIZE];
	struct frame_record record;
	uint32_t count = 0;

	for (size_t offset = 0; offset + sizeof(record) <= size; frame_count += copies) {
		memcpy(&record, data + offset, sizeof(record));
		offset += sizeof(record);
		time_ns += record.delay * record.delay * NS_PER_US;

		const uint32_t captured = (uint32_t)min_u64(record.captured, size - offset);
		const struct trumpet_frame frame = {
			.data = memcpy(malloc(captured), data + offset, captured),
			.time_ns = time_ns,
			.captured = captured,
			.length = captured + record.uncaptured * record.uncaptured,
			.link = record.link % (TRUMPET_LINK_OTHER + 1),
			.flags = flags,
			.segment_size = 24 + record.uncaptured * record.uncaptured / 4,
		};

		for (uint32_t i = 0; i < copies; i++)
			burst[count++] = frame;
		if (count == burst_size) {
			observe_and_free(core, burst, count, copies);
			count = 0;
		}
		offset += captured;
	}
	observe_and_free(core, burst, count, copies);
	return frame_count;
}

/* Returns a digest of the firings' values. */
static uint64_t replay_input(const uint8_t *data, size_t size, bool is_batched)
{
	struct replay_result result = {0};
	const uint32_t copies = data[0] & REPEATED ? COPY_COUNT : 1;
	const struct trumpet_options options = {
		.size = sizeof(options),
		.events = data[0] & BATCHED ? batch_path_events : slow_path_events,
		.on_firing = on_firing,
		.user = &result,
		.core_memory = 1 << 20,
		.tunnels_off = data[0] & TUNNELS_OFF,
		.replay = true,
		.tunnel_levels = data[0] & NESTED ? TRUMPET_MAX_TUNNEL_LEVELS : 1,
		.dedup = data[0] & DEDUP};
	struct trumpet_counter counters[COUNTER_COUNT];
	struct trumpet_core *core;
	struct trumpet *monitor;

	REQUIRE(!trumpet_open(&options, &monitor, NULL));
	REQUIRE(!trumpet_core_open(monitor, &core, NULL));

	const uint64_t frame_count =
		observe_records(core, data + 1, size - 1, copies, is_batched ? BURST_SIZE : copies,
				data[0] & OFFLOADED ? TRUMPET_OFFLOADED : 0);

	trumpet_core_close(core);
	trumpet_counters(monitor, counters, COUNTER_COUNT);
	trumpet_close(monitor);
	for (size_t i = 0; i < COUNTER_COUNT; i++)
		result.accounted += counters[i].unmeasured ? counters[i].value : 0;
	REQUIRE(result.accounted == counters[COUNTER_PACKETS].value);
	REQUIRE(data[0] & OFFLOADED ? result.accounted >= frame_count
				    : result.accounted == frame_count);
	return result.digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!size)
		return 0;

	const uint64_t digest = replay_input(data, size, false);

	REQUIRE(!(data[0] & BATCHED) || replay_input(data, size, true) == digest);
	return 0;
}
