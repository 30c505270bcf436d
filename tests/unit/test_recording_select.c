/* Removal of the hosts' copies, against the packets that were sent. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <netinet/in.h>

#include "app/synthetic/traffic.h"
#include "incident/recording_select.h"

enum { PACKET_COUNT = 60, GAP_NS = 1000, DELAY_NS = 5500, SEGMENT_BYTES = 100 };

/* Its `window` is its index, which the selection does not compare. */
static struct trumpet_packet make_packet(uint32_t index, uint32_t segment, bool has_tcp)
{
	return (struct trumpet_packet){.time_ns = (index + 1) * GAP_NS,
				       .volume = SEGMENT_BYTES + 40,
				       .payload = SEGMENT_BYTES,
				       .seq = has_tcp ? segment * SEGMENT_BYTES : 0,
				       .window = index,
				       .has_tcp = has_tcp};
}

/* Adds the packets of `sent` that are in `mask`, as `host` saw them `delay_ns` later. */
static void add_host(struct recording *recording, const char *host, const struct flow_key *key,
		     const struct trumpet_packet *sent, uint64_t mask, uint64_t delay_ns)
{
	struct trumpet_packet *packets =
		ARENA_NEW(&recording->arena, struct trumpet_packet, PACKET_COUNT);
	size_t count = 0;

	for (size_t i = 0; i < PACKET_COUNT; i++) {
		if (!(mask >> i & 1))
			continue;
		packets[count] = sent[i];
		packets[count++].time_ns += delay_ns;
	}
	assert_true(VECTOR_PUSH(&recording->vectors,
				(struct packet_vector){*key, host, packets, count}));
}

/* Frees the recording, and returns the indexes of its selected packets, none of which repeats. */
static uint64_t select_packets(struct recording *recording)
{
	uint64_t mask = 0;

	assert_true(recording_select(recording, &(struct packet_selection){0}));
	VECTOR_FOR_EACH (vector, &recording->vectors)
		for (size_t i = 0; i < vector->count; i++)
			mask |= UINT64_C(1) << vector->packets[i].window;
	assert_int_equal(recording->packet_count, __builtin_popcountll(mask));
	recording_free(recording);
	return mask;
}

static uint64_t make_range(unsigned first, unsigned end)
{
	return (UINT64_C(1) << end) - (UINT64_C(1) << first);
}

static const struct flow_key TCP_KEY = {1, 2, 1000, 80, .protocol = IPPROTO_TCP};

static void test_lossy_path_gives_the_senders_packets(void **)
{
	for (uint64_t seed = 1; seed <= 200; seed++) {
		const uint64_t all = make_range(0, PACKET_COUNT);
		struct trumpet_packet sent[PACKET_COUNT];
		struct recording recording = {0};
		struct flow_key tagged = TCP_KEY;
		uint64_t state = seed;

		/* A quarter are retransmissions. Without TCP, all packets have equal headers. */
		for (uint32_t i = 0; i < PACKET_COUNT; i++)
			sent[i] = make_packet(i, random_next(&state) % 4 ? i : i / 2, seed % 2);

		const uint64_t half = random_next(&state);
		const uint64_t forwarded = (half | random_next(&state)) & all;

		tagged.vlan = 7;
		add_host(&recording, "receiver", &TCP_KEY, sent, forwarded & random_next(&state),
			 2 * DELAY_NS);
		add_host(&recording, "sender", &TCP_KEY, sent, all, 0);
		add_host(&recording, "router", &tagged, sent, forwarded, DELAY_NS);
		assert_int_equal(select_packets(&recording), all);
	}
}

static void test_hosts_complete_each_other(void **)
{
	const uint64_t all = make_range(0, PACKET_COUNT), even = all / 3;
	const uint64_t masks[][2] = {
		{even, all & ~even},					/* equal-cost paths */
		{all & ~make_range(10, 20), all & ~make_range(30, 45)}, /* drops in the monitors */
		{make_range(0, 40), make_range(30, PACKET_COUNT)},	/* one stopped early */
	};
	struct trumpet_packet sent[PACKET_COUNT];

	for (uint32_t i = 0; i < PACKET_COUNT; i++)
		sent[i] = make_packet(i, i, true);
	for (size_t i = 0; i < ARRAY_SIZE(masks); i++) {
		struct recording recording = {0};

		add_host(&recording, "a", &TCP_KEY, sent, masks[i][0], 0);
		add_host(&recording, "b", &TCP_KEY, sent, masks[i][1], DELAY_NS);
		assert_int_equal(select_packets(&recording), all);
	}
}

static void test_segments_in_flight_at_the_start_are_not_reordered(void **)
{
	struct trumpet_packet sent[PACKET_COUNT];
	struct recording recording = {0};

	for (uint32_t i = 0; i < PACKET_COUNT; i++)
		sent[i] = make_packet(i, i, true);
	add_host(&recording, "a", &TCP_KEY, sent, make_range(5, PACKET_COUNT), 0);
	add_host(&recording, "b", &TCP_KEY, sent, make_range(0, PACKET_COUNT - 5), DELAY_NS);
	assert_int_equal(select_packets(&recording), make_range(5, PACKET_COUNT));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_lossy_path_gives_the_senders_packets),
		cmocka_unit_test(test_hosts_complete_each_other),
		cmocka_unit_test(test_segments_in_flight_at_the_start_are_not_reordered),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
