/* The trigger index, the flow table and the SIMD parser, each against a reference. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "app/synthetic/traffic.h"
#include "datapath/tcp.h"
#include "language/evaluate.h"
#include "util/buffer.h"

enum { FILTER_COUNT = 200 };

static uint64_t seed = 1;

static unsigned random_int(unsigned limit)
{
	return (unsigned)random_below(&seed, limit);
}

/* Values come from small sets, so that filters overlap. */
static void write_filter(struct buffer *out, unsigned depth)
{
	static const char *const addresses[] = {"srcIP", "dstIP", "ip"}, *const ports[] = {
										 "srcPort",
										 "dstPort", "port"};
	const unsigned bits = random_int(9), low = random_int(256) >> bits << bits,
		       port = random_int(20);

	switch (random_int(depth ? 8 : 5)) {
	case 0:
		return buffer_printf(out, "%s = 10.0.0.%u/%u", addresses[random_int(3)], low,
				     32 - bits);
	case 1:
		return buffer_printf(out, "%s = fd00::%x/%u", addresses[random_int(3)], low,
				     128 - bits);
	case 2:
		return buffer_printf(out, "%s in {10.0.0.%u..10.0.0.%u, fd00::%x}",
				     addresses[random_int(3)], low / 2, low, low);
	case 3:
		return buffer_printf(out, "%s = %u..%u", ports[random_int(3)], port,
				     port + random_int(9));
	case 4:
		return buffer_printf(out, "%s %s %u", random_int(2) ? "vlan" : "vni",
				     random_int(2) ? "=" : "!=", random_int(3));
	default:
		buffer_puts(out, random_int(4) ? "(" : "not (");
		write_filter(out, depth - 1);
		buffer_puts(out, random_int(2) ? " and " : " or ");
		write_filter(out, depth - 1);
		buffer_puts(out, ")");
	}
}

static struct flow_key make_random_key(void)
{
	const enum family family = random_int(2);
	const u128 network = family == IPV4 ? 0x0a000000 : (u128)0xfd00 << 112;

	return (struct flow_key){network + random_int(300),
				 network + random_int(300),
				 random_int(30),
				 random_int(30),
				 random_int(3),
				 IPPROTO_TCP,
				 family,
				 .vni = random_int(3)};
}

static void on_match(void *matched, uint32_t filter)
{
	((bool *)matched)[filter] = true;
}

static void test_index_matches_linear_search(void **)
{
	struct event_file files[FILTER_COUNT];
	const struct expr *filters[FILTER_COUNT];
	struct arena arena = {0};
	struct trigger_index index;
	unsigned match_count = 0;

	for (size_t count = 0; count < FILTER_COUNT;) {
		struct buffer text = {0};

		buffer_puts(&text, "event e show count() where ");
		write_filter(&text, 3);
		if (!event_file_parse(text.bytes.items, text.bytes.count, "test", &files[count],
				      NULL)) {
			filters[count] = files[count].events[0]->filter;
			count++;
		}
		buffer_free(&text);
	}
	assert_int_equal(index_build(&index, filters, FILTER_COUNT, &arena), 0);
	for (int round = 0; round < 5000; round++) {
		const struct flow_key key = make_random_key(), other = make_random_key();
		const struct flow_signature signature = index_get_signature(&index, &key),
					    other_signature = index_get_signature(&index, &other);
		bool matched[FILTER_COUNT] = {0};

		index_search(&index, &(struct field_source){.key = &key}, on_match, matched);
		for (size_t i = 0; i < FILTER_COUNT; i++) {
			assert_int_equal(matched[i],
					 !filters[i] || value_is_true(expr_evaluate_packet(
								filters[i], &key, NULL)));
			match_count += matched[i];
		}
		assert_int_equal(!memcmp(&signature, &other_signature, sizeof(signature)),
				 index_get_signature_index(&index, &key) ==
					 index_get_signature_index(&index, &other));
	}
	assert_in_range(match_count, 5000, 5000 * (FILTER_COUNT - 20));
	for (size_t i = 0; i < FILTER_COUNT; i++)
		event_file_free(&files[i]);
	arena_free(&arena);
}

static struct trumpet_core *create_core(void)
{
	struct trumpet_core *core = core_new(&(struct core_settings){.memory = 4 << 20});

	assert_non_null(core);
	return core;
}

static struct flow *find_flow(struct flow_table *flows, uint64_t number)
{
	const struct flow_id id = {number, FLOW_ID_IN_USE};

	return flow_table_find(flow_table_get_home(flows, id), id);
}

static struct flow *insert_flow(struct flow_table *flows, uint64_t number, uint64_t now_ns)
{
	const struct flow_id id = {number, FLOW_ID_IN_USE};
	struct flow *flow = flow_table_claim_slot(flows, flow_table_get_home(flows, id), now_ns);

	flow_init(flows, flow, id, now_ns);
	return flow;
}

static void test_flow_table_matches_reference(void **)
{
	enum { KEY_COUNT = 20000 };
	static uint64_t seen_ns[KEY_COUNT];
	struct trumpet_core *core = create_core();
	struct flow_table *flows = &core->flows;

	for (uint64_t now_ns = NS_PER_S; now_ns < 2000 * NS_PER_S; now_ns += 10 * NS_PER_MS) {
		const unsigned key = random_int(KEY_COUNT);
		struct flow *flow = find_flow(flows, key);

		if (!seen_ns[key] || now_ns > seen_ns[key] + 2 * FLOW_IDLE_TIMEOUT_NS)
			assert_null(flow);
		else if (now_ns < seen_ns[key] + FLOW_IDLE_TIMEOUT_NS)
			assert_non_null(flow);
		(flow ?: insert_flow(flows, key, now_ns))->last_ns = seen_ns[key] = now_ns;
		flow_table_expire(flows, now_ns, 1000);
	}
	assert_int_equal(flows->evicted_count, 0);
	core_free(core);
}

/* Keys in arithmetic progression collide under a weak hash. */
static void test_flood_keeps_established_flows_and_short_probes(void **)
{
	enum { ESTABLISHED = 8000 };

	for (unsigned shift = 0; shift <= 40; shift += 8) {
		struct trumpet_core *core = create_core();
		struct flow_table *flows = &core->flows;
		uint64_t distance_sum = 0;

		for (uint64_t i = 0; i < ESTABLISHED; i++)
			insert_flow(flows, i << shift, 1)->state = 0;
		for (uint64_t i = ESTABLISHED; i < 25 * ESTABLISHED; i++)
			insert_flow(flows, i << shift, 2);
		for (uint64_t i = 0; i < ESTABLISHED; i++)
			assert_non_null(find_flow(flows, i << shift));
		for (size_t i = 0; i < flows->home_count; i++)
			distance_sum += flows->slots[i].max_probe_distance;
		assert_true(flows->evicted_count > 0 && distance_sum < 4 * flows->home_count);
		core_free(core);
	}
}

static void test_default_core_holds_million_flows_in_256_mb(void **)
{
	struct trumpet_core *core = core_new(
		&(struct core_settings){.memory = DEFAULT_CORE_MEMORY, .paging = PAGES_HUGE});

	assert_true(sizeof(*core) + DEFAULT_CORE_MEMORY + sizeof(struct msg_ring) < 256000000);
	for (uint64_t i = 0; i < 1000000; i++)
		insert_flow(&core->flows, random_next(&seed), 1);
	assert_int_equal(core->flows.count, 1000000);
	assert_int_equal(core->flows.evicted_count, 0);
	core_free(core);
}

/* The frames of a burst usually have this form. A family of FAMILIES stands for a mix. */
struct frame_form {
	enum frame_encap encap;
	enum family family;
	bool has_vlan;
};

/* Inserts up to 3 words of options into an untagged frame. Returns their size. */
static uint16_t add_geneve_options(uint8_t *frame, uint16_t length)
{
	enum { GENEVE = ETH_HEADER_LEN + IPV4_HEADER_LEN + UDP_HEADER_LEN, OPTIONS = GENEVE + 8 };
	const uint16_t size = 4 * random_int(4);

	memmove(frame + OPTIONS + size, frame + OPTIONS, length - OPTIONS);
	frame[GENEVE] += size / 4;
	frame[ETH_HEADER_LEN + IPV4_LENGTH + 1] += size;
	return size;
}

static uint16_t add_outer_vlan(uint8_t *frame, uint16_t length)
{
	const uint16_t tag[] = {htobe16(ETHERTYPE_VLAN), random_int(UINT16_MAX)};

	memmove(frame + ETH_TYPE_OFFSET + sizeof(tag), frame + ETH_TYPE_OFFSET,
		length - ETH_TYPE_OFFSET);
	memcpy(frame + ETH_TYPE_OFFSET, tag, sizeof(tag));
	return sizeof(tag);
}

/* The frame may have a flipped bit or be truncated. */
static struct rte_mbuf make_random_mbuf(struct frame_form form)
{
	struct flow_key key = make_random_key();
	uint8_t bytes[FRAME_CAPACITY];

	key.src = (u128)random_next(&seed) << 64 | random_next(&seed);
	key.dst = (u128)random_next(&seed) << 64 | random_next(&seed);
	key.family = random_int(8) && form.family < FAMILIES ? form.family : random_int(FAMILIES);
	key.protocol = random_int(3) ? IPPROTO_TCP : IPPROTO_UDP;
	key.vlan = !random_int(16) ? random_int(VLAN_ID_MASK) : 0;
	key.vni =
		form.encap != FRAME_PLAIN || !random_int(16) ? random_int(1 << random_int(25)) : 0;
	key.dst_port = random_int(20) ? key.dst_port : PORT_GENEVE;

	uint16_t length = frame_write(
		bytes, &key,
		(struct tcp_fields){random_int(1000), random_int(1000), TCP_ACK, random_int(2)},
		form.encap);

	if (form.encap == FRAME_GENEVE && load_be16(bytes + ETH_TYPE_OFFSET) == ETHERTYPE_IP4)
		length += add_geneve_options(bytes, length);
	if (form.has_vlan)
		length += add_outer_vlan(bytes, length);

	const uint16_t captured = random_int(8) ? length : 1 + random_int(length);

	if (random_int(2))
		bytes[random_int(length)] ^= 1U << random_int(8);
	return (struct rte_mbuf){.buf_addr = memcpy(malloc(captured), bytes, captured),
				 .data_len = captured,
				 .pkt_len = random_int(8) ? length : captured,
				 .nb_segs = 1,
				 .vlan_tci = random_int(2) * random_int(UINT16_MAX)};
}

static void check_lookup(const struct flow_lookups *lookups, size_t i, struct flow_lookup expected)
{
	assert_true(lookups->id_a[i] == expected.id.a && lookups->id_b[i] == expected.id.b);
	assert_ptr_equal(lookups->home[i], expected.home);
}

static void check_packet(struct trumpet_core *core, size_t i, const struct rte_mbuf *mbuf)
{
	const struct burst *burst = &core->burst;
	struct packet expected, scratch;
	const struct packet *actual = burst_get_packet(burst, i, &scratch);

	assert_int_equal(
		packet_parse(&core->parser, &expected,
			     (struct frame_span){mbuf->buf_addr, mbuf->data_len, mbuf->pkt_len},
			     TRUMPET_LINK_ETHERNET, burst->has_vlans ? mbuf->vlan_tci : 0),
		PARSE_OK);
	check_lookup(&burst->forward, i, flow_lookup_from_packet(&core->flows, &expected, false));
	check_lookup(&burst->reverse, i, flow_lookup_from_packet(&core->flows, &expected, true));
	assert_memory_equal(actual->ip, expected.ip,
			    ip_get_family(expected.ip) == IPV4 ? IPV4_HEADER_LEN : IPV6_HEADER_LEN);
	assert_true(actual->volume == expected.volume && actual->payload == expected.payload &&
		    actual->ports == expected.ports && actual->tags == expected.tags &&
		    actual->vni == expected.vni);
	assert_true(!actual->outer == !expected.outer && !actual->tcp == !expected.tcp);
	assert_true(burst->ip_extra[i].ttl == ip_get_ttl(expected.ip) &&
		    burst->ip_extra[i].traffic_class == ip_get_traffic_class(expected.ip));
	if (expected.outer)
		assert_memory_equal(actual->outer, expected.outer, IPV4_HEADER_LEN);
	if (!expected.tcp)
		return;
	assert_memory_equal(actual->tcp, expected.tcp, TCP_PARSED_LEN);
	assert_ptr_equal(burst_get_frame_ip(burst, i) + burst_get_ip_header_len(burst, i),
			 expected.tcp);
	assert_int_equal(burst->prediction[i], tcp_get_prediction(expected.tcp));
	assert_int_equal(burst->segment[i].seq, load_be32(expected.tcp + TCP_SEQ));
}

/* Returns the number of frames that `parse` accepted. */
static unsigned check_burst(struct trumpet_core *core, simd_parser_fn *parse,
			    struct frame_form form, enum simd_scope scope)
{
	static struct rte_mbuf mbufs[BURST_FRAMES];
	struct rte_mbuf *pointers[BURST_FRAMES];
	struct burst *burst = &core->burst;

	burst->count = 1 + random_int(BURST_FRAMES);
	burst->simd_scope = scope;
	burst->outer_mask = 0;
	burst->has_reverse = true;
	burst->has_vlans = random_int(2);
	for (size_t i = 0; i < burst->count; i++) {
		mbufs[i] = make_random_mbuf(form);
		pointers[i] = &mbufs[i];
		if (burst->has_vlans)
			burst_load_mbuf(burst, i, &mbufs[i]);
	}

	const uint64_t parsed_mask = parse(&core->flows, burst, burst->has_vlans ? NULL : pointers);

	for (size_t i = 0; i < burst->count; i++) {
		if (parsed_mask >> i & 1)
			check_packet(core, i, &mbufs[i]);
		free(mbufs[i].buf_addr);
	}
	return __builtin_popcountll(parsed_mask);
}

static void test_simd_parser_matches_scalar_parser(void **)
{
	static const enum frame_encap encaps[] = {FRAME_PLAIN, FRAME_VXLAN, FRAME_GENEVE};
	struct trumpet_core *core = create_core();

	for (simd_parser_fn **parse = core->simd_parsers; *parse; parse++) {
		for (unsigned kind = 0; kind < 2 * 3 * ARRAY_SIZE(encaps); kind++) {
			const struct frame_form form = {encaps[kind / 6], kind % 3, kind / 3 % 2};
			const enum simd_scope min_scope = form.encap != FRAME_PLAIN || form.has_vlan
								  ? SIMD_ENCAPSULATED
							  : form.family == IPV4 ? SIMD_IPV4
										: SIMD_IP;
			unsigned parsed_count = 0;

			for (int round = 0; round < 1000; round++)
				parsed_count += check_burst(
					core, *parse, form,
					min_scope + round % (SIMD_ENCAPSULATED + 1 - min_scope));
			assert_true(parsed_count > 10000);
		}
	}
	core_free(core);
}

/* Keys that differ in one bit are the likeliest to collide if the id drops information. */
static void test_every_key_bit_changes_flow_id(void **)
{
	struct trumpet_core *core = create_core();
	uint8_t ip[IPV6_HEADER_LEN] = {0x60};
	struct packet packet = {.ip = ip, .tags = TAGS_IPV6};
	const struct flow_id original = flow_id_from_packet(&core->flows, &packet, false);
	const struct {
		void *bytes;
		unsigned bits;
	} fields[] = {{ip + IPV6_ADDRESSES, 256}, {&packet.ports, 32}, {&packet.vni, 32}};

	for (size_t field = 0; field < ARRAY_SIZE(fields); field++) {
		for (unsigned bit = 0; bit < fields[field].bits; bit++) {
			uint8_t *byte = (uint8_t *)fields[field].bytes + bit / 8;

			*byte ^= 1U << bit % 8;
			const struct flow_id id = flow_id_from_packet(&core->flows, &packet, false);
			assert_true(id.a != original.a || id.b != original.b);
			*byte ^= 1U << bit % 8;
		}
	}
	core_free(core);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_index_matches_linear_search),
		cmocka_unit_test(test_flow_table_matches_reference),
		cmocka_unit_test(test_flood_keeps_established_flows_and_short_probes),
		cmocka_unit_test(test_default_core_holds_million_flows_in_256_mb),
		cmocka_unit_test(test_simd_parser_matches_scalar_parser),
		cmocka_unit_test(test_every_key_bit_changes_flow_id),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
