/* An offloaded frame or mbuf gives the same firings as the packets that it is on the wire. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "app/output/format.h"
#include "app/synthetic/traffic.h"
#include "datapath/core.h"
#include "frame_builder.h"

enum { MAX_FRAME_COUNT = 4096, SEGMENT_SIZE = 1400 };
enum input_kind { WIRE_FRAMES, OFFLOADED_FRAMES, OFFLOADED_MBUFS };

static const char events[] =
	"event e show count(), sum(volume), sum(payload), max(volume), min(payload), count(fin),"
	" count(is_lost), count(is_burst), count(rtt), sum(rtt), seq, ack per 5tuple every 1s";

static uint8_t buffers[MAX_FRAME_COUNT][BUILT_FRAME_CAPACITY];
static struct trumpet_frame frames[MAX_FRAME_COUNT];
static uint32_t frame_count;

static struct trumpet_frame *add_frame(struct frame_spec spec, uint64_t time_ns)
{
	assert_true(frame_count < MAX_FRAME_COUNT);
	frames[frame_count] = build_frame(buffers[frame_count], spec, TRAFFIC_START_NS + time_ns);
	return &frames[frame_count++];
}

static void add_data(enum input_kind kind, struct frame_spec spec, uint64_t time_ns)
{
	if (kind != WIRE_FRAMES) {
		spec.is_big = spec.payload_size > 65000;
		spec.has_jumbo &= spec.is_big && spec.is_ipv6 && !spec.is_udp;

		struct trumpet_frame *frame = add_frame(spec, time_ns);

		frame->flags = TRUMPET_OFFLOADED;
		frame->segment_size = SEGMENT_SIZE;
		return;
	}
	for (uint32_t offset = 0; offset < spec.payload_size; offset += SEGMENT_SIZE) {
		struct frame_spec segment = spec;

		segment.has_jumbo = false;
		segment.seq += offset;
		segment.payload_size = min_u64(spec.payload_size - offset, SEGMENT_SIZE);
		segment.tcp_flags = offset + SEGMENT_SIZE < spec.payload_size ? 0 : spec.tcp_flags;
		add_frame(segment, time_ns);
	}
}

/* Data of random sizes with retransmissions, and ACKs that end within and after the frames. */
static void add_transfer(enum input_kind kind, struct frame_spec spec, uint64_t seed)
{
	enum { ROUND_COUNT = 12 };
	struct frame_spec reply = spec;

	reply.has_jumbo = false;
	reply.source = spec.destination = 2;
	reply.destination = spec.source = 1;
	spec.seq = UINT32_MAX - 20000;
	for (uint64_t round = 0; round < ROUND_COUNT; round++) {
		const uint64_t time_ns = round * NS_PER_MS;

		spec.payload_size = random_next(&seed) % 4 ? 1 + random_next(&seed) % 9000
							   : 70000 + round * SEGMENT_SIZE;
		spec.tcp_flags = round + 1 == ROUND_COUNT ? TCP_FIN | TCP_PSH : TCP_PSH;
		add_data(kind, spec, time_ns);
		if (round % 5 == 3)
			add_data(kind, spec, time_ns);
		reply.ack = spec.seq + min_u64(spec.payload_size, 2 * SEGMENT_SIZE);
		add_frame(reply, time_ns + 100);
		reply.ack = spec.seq += spec.payload_size;
		add_frame(reply, time_ns + 300);
	}
}

static void observe_as_mbufs(struct trumpet_core *core)
{
	static const uint64_t flags[] = {RTE_MBUF_F_TX_TCP_SEG, RTE_MBUF_F_TX_UDP_SEG,
					 RTE_MBUF_F_RX_LRO};
	static struct rte_mbuf mbufs[MAX_FRAME_COUNT], *pointers[MAX_FRAME_COUNT];
	static uint64_t times_ns[MAX_FRAME_COUNT];

	for (uint32_t i = 0; i < frame_count; i++) {
		mbufs[i] = (struct rte_mbuf){
			.buf_addr = buffers[i],
			.data_len = (uint16_t)frames[i].captured,
			.pkt_len = frames[i].length,
			.nb_segs = 1,
			.ol_flags = frames[i].flags ? flags[i % ARRAY_SIZE(flags)] : 0};
		mbufs[i].tso_segsz = frames[i].segment_size;
		pointers[i] = &mbufs[i];
		times_ns[i] = frames[i].time_ns;
	}
	trumpet_observe_mbufs(core, pointers, times_ns, frame_count, times_ns[0], 0);
}

static void on_firing(const struct trumpet_firing *firing, void *out)
{
	format_group(out, &firing->group);
	buffer_puts(out, " ");
	for (size_t i = 0; i < firing->value_count; i++)
		buffer_printf(out, "%s%s=%.17g", i ? "  " : "", firing->value_names[i],
			      firing->values[i]);
	buffer_puts(out, "\n");
}

/* Measures and then removes the frames. Returns the firings. */
static struct buffer measure_frames(struct trumpet_options options, enum input_kind kind)
{
	struct buffer out = {0};
	struct trumpet_core *core;
	struct trumpet *monitor;

	options.size = sizeof(options);
	options.events = options.events ?: events;
	options.on_firing = on_firing;
	options.user = &out;
	options.core_memory = 4 << 20;
	options.replay = true;
	assert_int_equal(trumpet_open(&options, &monitor, NULL), 0);
	assert_int_equal(trumpet_core_open(monitor, &core, NULL), 0);
	if (kind == OFFLOADED_MBUFS)
		observe_as_mbufs(core);
	else
		trumpet_observe_frames(core, frames, frame_count);
	trumpet_close(monitor);
	frame_count = 0;
	return out;
}

static void test_offloaded_input_equals_wire_packets(void **)
{
	for (uint64_t variant = 0; variant < 128; variant++) {
		const struct frame_spec spec = {.is_ipv6 = variant & 1,
						.is_udp = variant & 2,
						.has_jumbo = variant & 4,
						.omits_payload = variant & 8,
						.vni = variant & 16,
						.vxlan_port = variant & 32 ? 4800 : 0};
		const struct trumpet_options options = {
			.tunnels_off = variant & 64,
			.tunnel_ports = {{4800, TRUMPET_TUNNEL_VXLAN}}};

		add_transfer(WIRE_FRAMES, spec, variant + 1);

		struct buffer expected = measure_frames(options, WIRE_FRAMES);

		assert_non_null(strstr(buffer_cstr(&expected), "count()="));
		for (enum input_kind kind = OFFLOADED_FRAMES; kind <= OFFLOADED_MBUFS; kind++) {
			add_transfer(kind, spec, variant + 1);

			struct buffer actual = measure_frames(options, kind);

			assert_string_equal(buffer_cstr(&actual), buffer_cstr(&expected));
			buffer_free(&actual);
		}
		buffer_free(&expected);
	}
}

static void assert_totals(enum input_kind kind, const char *expected)
{
	const struct trumpet_options options = {
		.events = "event e show count() as packets, sum(payload) as bytes every 1s"};
	struct buffer out = measure_frames(options, kind);

	assert_non_null(strstr(buffer_cstr(&out), expected));
	buffer_free(&out);
}

static void test_segment_size_is_read_only_with_flag(void **)
{
	for (enum input_kind kind = OFFLOADED_FRAMES; kind <= OFFLOADED_MBUFS; kind++) {
		add_frame((struct frame_spec){.payload_size = 5000}, 0)->segment_size = 1000;
		assert_totals(kind, "packets=1  bytes=5000");
	}
}

/* The bnxt and qede drivers set RX_LRO and no tso_segsz. */
static void test_frame_without_segment_size_is_one_packet(void **)
{
	for (enum input_kind kind = OFFLOADED_FRAMES; kind <= OFFLOADED_MBUFS; kind++) {
		add_frame((struct frame_spec){.payload_size = 5000}, 0)->flags = TRUMPET_OFFLOADED;
		assert_totals(kind, "packets=1  bytes=5000");
	}
}

static void test_segment_count_is_limited(void **)
{
	for (uint32_t size = UINT16_MAX; size <= UINT16_MAX + 1; size++) {
		struct trumpet_frame *frame =
			add_frame((struct frame_spec){.is_big = true, .payload_size = size}, 0);

		frame->flags = TRUMPET_OFFLOADED;
		frame->segment_size = 1;
		assert_totals(OFFLOADED_FRAMES, size == UINT16_MAX ? "packets=65535  bytes=65535"
								   : "packets=1  bytes=65536");
	}
}

/* UDP GRO joins whole tunnel datagrams, each with inner headers of its own. */
static void test_coalesced_tunnel_datagrams_are_split_at_outer_level(void **)
{
	enum { OUTER_SIZE = ETH_HEADER_LEN + IPV4_HEADER_LEN + UDP_HEADER_LEN };
	struct trumpet_frame *frame =
		add_frame((struct frame_spec){.is_udp = true, .vni = 1, .payload_size = 10}, 0);
	const uint32_t size = frame->length - OUTER_SIZE;

	memcpy(buffers[0] + frame->length, buffers[0] + OUTER_SIZE, size);
	frame->captured = frame->length += size;
	put_number(buffers[0] + ETH_HEADER_LEN + 2, frame->length - ETH_HEADER_LEN, 2);
	frame->flags = TRUMPET_OFFLOADED;
	frame->segment_size = size;
	assert_totals(OFFLOADED_FRAMES, "packets=2  bytes=20");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_offloaded_input_equals_wire_packets),
		cmocka_unit_test(test_segment_size_is_read_only_with_flag),
		cmocka_unit_test(test_frame_without_segment_size_is_one_packet),
		cmocka_unit_test(test_segment_count_is_limited),
		cmocka_unit_test(test_coalesced_tunnel_datagrams_are_split_at_outer_level),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
