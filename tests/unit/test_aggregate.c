/* Row schemas, row tables and the evaluator, fed by a reference model of the datapath. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "aggregate/evaluator.h"
#include "app/output/format.h"
#include "language/evaluate.h"

constexpr uint64_t START_NS = 1700000000 * NS_PER_S;

struct eval_fixture {
	struct event_file file;
	struct row_schema *schema;
	struct evaluator *evaluator;
	struct row_table rows;
	struct buffer firings;
	uint64_t window_index;
};

static uint64_t seed;

static uint32_t random_int(uint32_t bound)
{
	seed = seed * 6364136223846793005U + 1442695040888963407U;
	return (seed >> 33) % bound;
}

static void init_fixture(struct eval_fixture *fixture, const char *clauses, size_t memory_limit)
{
	struct trumpet_error error;
	struct buffer source = {0};

	*fixture = (struct eval_fixture){0};
	buffer_printf(&source, "event e %s", clauses);
	if (event_file_parse(source.bytes.items, source.bytes.count, "test", &fixture->file,
			     &error))
		fail_msg("%s", error.message);
	buffer_free(&source);
	fixture->schema = row_schema_new(fixture->file.events[0]);
	fixture->evaluator = evaluator_new(fixture->schema, memory_limit);
	row_table_init(&fixture->rows, fixture->schema, memory_limit);
}

static void free_fixture(struct eval_fixture *fixture)
{
	row_table_free(&fixture->rows);
	evaluator_free(fixture->evaluator);
	row_schema_free(fixture->schema);
	event_file_free(&fixture->file);
	buffer_free(&fixture->firings);
}

static void measure_packet(struct row_table *rows, struct flow_key key,
			   const double variables[VARIABLE_COUNT])
{
	const struct row_schema *schema = rows->schema;
	const struct flow_key masked = key_masked(&key, &schema->masks[key.family]);
	struct row *row = row_table_upsert(rows, &masked, row_key_hash(&masked));

	for (uint32_t i = 0; row && i < schema->measure_count; i++) {
		const struct measure *measure = &schema->measures[i];
		const double value =
			measure->value ? expr_evaluate_packet(measure->value, &key, variables) : 1;

		if (!(measure->sources & FROM_PACKET) || isnan(value) ||
		    (measure->guard &&
		     !value_is_true(expr_evaluate_packet(measure->guard, &key, variables))))
			continue;
		if (measure->kind == MEASURE_SAMPLES)
			row_table_add_samples(rows, &row->cells[measure->cell],
					      &(struct sample_block){{sketch_round(value)}, 1});
		else
			measure_update(measure->kind, &row->cells[measure->cell],
				       measure->in_nanoseconds ? round(value * 1e9) : value);
	}
}

/* Adds one packet, with every variable set to `volume`. */
static void add_packet(struct eval_fixture *fixture, uint16_t src_port, uint16_t dst_port,
		       double volume)
{
	double variables[VARIABLE_COUNT];

	for (size_t i = 0; i < VARIABLE_COUNT; i++)
		variables[i] = volume;
	measure_packet(&fixture->rows,
		       (struct flow_key){.src_port = src_port, .dst_port = dst_port}, variables);
}

/* "1:500,2 " for the group with source port 1; a partial firing has `?` for the colon. */
static void on_firing_brief(void *out, const struct event_def *, const struct flow_key *group,
			    struct trumpet_firing *firing)
{
	buffer_printf(out, "%u%c", group->src_port, firing->partial ? '?' : ':');
	for (uint32_t i = 0; i < firing->value_count; i++) {
		buffer_put_double(out, firing->values[i]);
		buffer_puts(out, i + 1 < firing->value_count ? "," : " ");
	}
}

static void on_firing_json(void *out, const struct event_def *, const struct flow_key *,
			   struct trumpet_firing *firing)
{
	format_firing_json(out, firing);
}

static const char *end_window_with(struct eval_fixture *fixture, bool partial,
				   struct firing_sink sink)
{
	const uint64_t every_ns = fixture->schema->event->every_ns;
	const uint64_t start_ns = (START_NS / every_ns + fixture->window_index++) * every_ns;

	buffer_clear(&fixture->firings);
	evaluator_run(
		fixture->evaluator,
		&(struct window){start_ns, start_ns + every_ns, &fixture->rows, .partial = partial},
		NULL, &sink);
	row_table_clear(&fixture->rows);
	return buffer_cstr(&fixture->firings);
}

static const char *end_window(struct eval_fixture *fixture, bool partial)
{
	return end_window_with(fixture, partial,
			       (struct firing_sink){on_firing_brief, .user = &fixture->firings});
}

#define EXPECT(trial, firings) assert_string_equal(end_window(trial, false), firings)
#define EXPECT_PARTIAL(trial, firings) assert_string_equal(end_window(trial, true), firings)

static const char *const FUNCTION_CASES[][2] = {
	{"show count(), sum(volume), min(volume), max(volume), avg(volume), stddev(volume)",
	 "0:8,40,2,9,5,2 "},
	{"show rate(), rate(volume), p50(volume), p99(volume), count(volume > 4B)",
	 "0:800,4000,4,9,4 "},
	{"show avg(volume > 4B), sum(iat), avg(iat), sum(volume / 8)", "0:0.5,40,5,5 "},
	{"show distinct(srcPort), distinct(srcPort, dstPort), entropy(count() per srcPort)",
	 "0:2,4,1 "},
	{"show count(sum(volume) > 10B per dstPort), p50(sum(volume) per dstPort)", "0:1,8 "},
	{"show max(distinct(dstPort) per srcPort), stddev(sum(volume) per srcPort)", "0:2,6 "},
	{"show sum(volume) / overall(sum(volume)) per srcPort", "1:0.35 2:0.65 "},
	{"show count() per srcPort top 1 by sum(volume)", "2:4 "},
	{"show count() per srcPort top 1 by count()", "1:4 "},
	{"when sum(volume) > 14B show max(volume) per srcPort", "2:26,9 "},
	{"when sum(volume) >= 14B per srcPort", "1:14 2:26 "},
	{"show count(volume > 4B) where volume < 9B", "0:3 "},
};

static void test_aggregate_function_values(void **)
{
	static const double volumes[] = {2, 4, 4, 4, 5, 5, 7, 9};
	struct eval_fixture fixture;

	for (size_t i = 0; i < ARRAY_SIZE(FUNCTION_CASES); i++) {
		init_fixture(&fixture, FUNCTION_CASES[i][0], 0);
		for (size_t packet = ARRAY_SIZE(volumes); packet-- > 0;)
			add_packet(&fixture, 1 + packet / 4, packet / 2, volumes[packet]);
		EXPECT(&fixture, FUNCTION_CASES[i][1]);
		free_fixture(&fixture);
	}
	init_fixture(&fixture, "show count(), rate(), avg(ttl), p50(ttl), max(count() per vlan)",
		     0);
	EXPECT(&fixture, "0:0,0,null,null,null ");
	free_fixture(&fixture);
}

static void test_prev_and_ewma_are_per_group(void **)
{
	struct eval_fixture fixture;

	init_fixture(&fixture,
		     "show prev(sum(volume)), ewma(sum(volume), 0.5), prev(overall(count())) "
		     "per srcPort keep 10ms",
		     0);
	add_packet(&fixture, 1, 0, 8);
	EXPECT(&fixture, "1:0,null,0 ");
	add_packet(&fixture, 2, 0, 6);
	EXPECT(&fixture, "1:8,8,1 2:0,null,1 ");
	EXPECT(&fixture, "1:0,4,1 2:6,6,1 ");
	add_packet(&fixture, 2, 0, 1);
	EXPECT(&fixture, "2:0,3,0 ");
	add_packet(&fixture, 1, 0, 8);
	EXPECT(&fixture, "1:0,null,1 2:1,2,1 ");
	free_fixture(&fixture);
}

static void test_flow_state_survives_two_idle_minutes(void **)
{
	struct eval_fixture fixture;

	init_fixture(&fixture, "show prev(seq) per 5tuple every 1s", 0);
	add_packet(&fixture, 1, 0, 700);
	EXPECT(&fixture, "1:null ");
	fixture.window_index += 119;
	add_packet(&fixture, 1, 0, 900);
	EXPECT(&fixture, "1:700 ");
	fixture.window_index += 200;
	add_packet(&fixture, 1, 0, 5);
	EXPECT(&fixture, "1:null ");
	free_fixture(&fixture);
}

static void test_partial_window_fires_only_monotonic_conditions(void **)
{
	static const char *const cases[][2] = {
		{"when count() > 0", "0?1 "},
		{"when 9B > min(volume)", "0?5 "},
		{"when count() < 5", ""},
		{"when avg(volume) > 1B", ""},
		{"when sum(volume - 1B) > 1B", ""},
		{"when count() > 0 and count() < 5", ""},
		{"when count() < 5 or distinct(vlan) > 0", "0?1,1 "},
		{"when count(count() > 0 per vlan) > 0", "0?1 "},
		{"when count(count() < 2 per vlan) > 0", ""},
		{"show avg(volume)", "0?5 "},
	};
	struct eval_fixture fixture;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		init_fixture(&fixture, cases[i][0], 0);
		add_packet(&fixture, 1, 0, 5);
		EXPECT_PARTIAL(&fixture, cases[i][1]);
		free_fixture(&fixture);
	}

	init_fixture(&fixture, "show prev(count()), ewma(count(), 0.5)", 0);
	add_packet(&fixture, 1, 0, 5);
	EXPECT(&fixture, "0:0,null ");
	EXPECT_PARTIAL(&fixture, "0?1,1 ");
	EXPECT(&fixture, "0?null,1 ");
	EXPECT(&fixture, "0:0,0.5 ");
	free_fixture(&fixture);
}

static void test_empty_windows_are_evaluated_only_when_needed(void **)
{
	static const struct {
		const char *clauses;
		unsigned window_count;
	} cases[] = {
		{"when count() > 5", 0},
		{"when avg(ttl) > 5", 1},
		{"when count() > 5 per srcPort keep 1h", 0},
		{"when count() = 0 per srcPort keep 30ms", 3},
		{"when count() > 2 * prev(count())", 2},
		{"when count() = 0", 100},
	};
	struct eval_fixture fixture;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		unsigned windows = 0;

		init_fixture(&fixture, cases[i].clauses, 0);
		add_packet(&fixture, 1, 0, 5);
		end_window(&fixture, false);
		for (; windows < 100 && evaluator_needs_empty_window(fixture.evaluator); windows++)
			end_window(&fixture, false);
		assert_int_equal(windows, cases[i].window_count);
		free_fixture(&fixture);
	}
}

static void test_thresholds_are_necessary_conditions(void **)
{
	static const struct {
		const char *clauses;
		uint32_t threshold_count;
		double bound;
	} cases[] = {
		{"when sum(volume) > 125KB", 1, 125000},
		{"when 80Mbps < rate(volume) every 7ms", 1, 70000},
		{"when sum(rtt) > 0.3s", 1, 3e8},
		{"when avg(ttl) < 5 and count(syn) >= 9", 1, 9},
		{"when count() > 4 or max(ttl) > 9", 2, 4},
		{"when count() > 4 or avg(ttl) > 9", 0, 0},
		{"when count() >= 0", 0, 0},
		{"when count() > 4 show prev(count())", 0, 0},
		{"when count() > 4 show overall(count()) per vlan", 0, 0},
	};
	struct eval_fixture fixture;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		init_fixture(&fixture, cases[i].clauses, 0);
		assert_int_equal(fixture.schema->threshold_count, cases[i].threshold_count);
		assert_true(!cases[i].threshold_count ||
			    fixture.schema->thresholds[0].bound == cases[i].bound);
		free_fixture(&fixture);
	}
}

static void test_screening_follows_from_the_form_of_the_event(void **)
{
	static const struct {
		const char *clauses;
		bool is_split, is_decided_by_owner;
	} cases[] = {
		{"when count() > 4 show distinct(srcIP)", true, false},
		{"when entropy(count() per srcIP) > 2 and count() > 1000", true, false},
		{"when distinct(dstIP) > 200 per srcIP", true, false},
		{"when count() > 4 or avg(ttl) > 9", true, false},
		{"when max(ttl) = 1 per dstIP", true, true},
		{"when stddev(ttl) > 1 per dstIP", false, true},
		{"when count() > 4 per host", false, true},
		{"when count() = 0 and prev(count()) > 9 per 5tuple", false, true},
		{"when avg(ttl) = 9", false, false},
		{"when count() > 4 or count(syn) < 2", false, false},
		{"when count() = 0 per dstIP keep 1s", false, false},
		{"when count(syn) = prev(count(syn)) per dstIP", false, false},
		{"when count() > 4 show prev(prev(count())) per dstIP", false, false},
		{"when count() > 4 show ewma(count(), 0.5) per dstIP", false, false},
		{"when count() > 4 show overall(count()) per dstIP", false, false},
		{"show count() per dstIP", false, false},
	};
	struct eval_fixture fixture;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		init_fixture(&fixture, cases[i].clauses, 0);
		if (fixture.schema->is_split != cases[i].is_split ||
		    fixture.schema->is_decided_by_owner != cases[i].is_decided_by_owner)
			fail_msg("wrong screening for `%s`", cases[i].clauses);
		free_fixture(&fixture);
	}
}

/* Adding 0 hides the threshold from the bound filter, so the reference forms every group. */
static void test_bound_filter_keeps_every_firing_group(void **)
{
	struct eval_fixture filtered, reference;
	size_t firing_windows = 0;

	init_fixture(&filtered, "when distinct(dstPort) >= 20 show p50(volume) per srcPort", 0);
	init_fixture(&reference, "when distinct(dstPort) + 0 >= 20 show p50(volume) per srcPort",
		     0);
	for (uint32_t window = 0; window < 40; window++) {
		for (uint32_t packet = 0; packet < 6000; packet++) {
			const uint16_t source =
				random_int(10) ? 30 + random_int(60000) : random_int(30);
			const uint16_t target = random_int(40), volume = random_int(100);

			add_packet(&filtered, source, target, volume);
			add_packet(&reference, source, target, volume);
		}
		assert_string_equal(end_window(&filtered, false), end_window(&reference, false));
		firing_windows += reference.firings.bytes.count > 0;
	}
	assert_true(firing_windows > 20);
	free_fixture(&filtered);
	free_fixture(&reference);
}

static void test_memory_limit_makes_window_partial(void **)
{
	struct eval_fixture fixture;

	init_fixture(&fixture, "when distinct(srcPort) > 10", 4096);
	for (uint16_t port = 0; port < 1000; port++)
		add_packet(&fixture, port, 0, 1);
	assert_in_range(fixture.rows.count, 11, 4096 / fixture.rows.row_size);
	assert_memory_equal(end_window(&fixture, false), "0?", 2);
	for (uint16_t port = 0; port < 11; port++)
		add_packet(&fixture, port, 0, 1);
	EXPECT(&fixture, "0:11 ");
	free_fixture(&fixture);

	/* Expired groups release their memory, however many there have been. */
	init_fixture(&fixture, "when count() < prev(count()) per srcPort", 4096);
	for (uint16_t port = 0; port < 1000; port++) {
		char expected[20] = "";

		add_packet(&fixture, port, 0, 1);
		if (port)
			snprintf(expected, sizeof(expected), "%u:0,1 ", port - 1);
		EXPECT(&fixture, expected);
	}
	free_fixture(&fixture);

	init_fixture(&fixture, "when count() = 0 per srcPort keep 1s", 4096);
	for (uint16_t port = 0; port < 100; port++) {
		add_packet(&fixture, port, 0, 1);
		end_window(&fixture, false);
	}
	add_packet(&fixture, 100, 0, 1);
	EXPECT(&fixture, "");
	free_fixture(&fixture);
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static void test_quantiles_are_within_one_percent(void **)
{
	static double values[5000];

	seed = 1;
	for (int round = 0; round < 60; round++) {
		struct sketch_pool pool = {.limit = SIZE_MAX};
		struct sketch *parts[3] = {0};
		const uint32_t count =
			random_int(8) ? 1 + random_int(1U << random_int(13)) : ARRAY_SIZE(values);

		for (uint32_t i = 0; i < count; i++) {
			values[i] =
				ldexp((double)random_int(2000) - 300.5, (int)random_int(30) - 20);
			assert_true(
				sketch_add(&pool, &parts[random_int(3)],
					   &(struct sample_block){{sketch_round(values[i])}, 1}));
		}
		assert_true(sketch_merge(&pool, &parts[0], parts[1]));
		assert_true(sketch_merge(&pool, &parts[0], parts[2]));
		qsort(values, count, sizeof(*values), compare_doubles);
		for (uint32_t percent = 1; percent <= 100; percent++) {
			const double exact = values[(percent * count + 99) / 100 - 1];

			assert_true(fabs(sketch_quantile(parts[0], percent / 100.0) - exact) <=
				    fabs(exact) / 100);
		}
		sketch_pool_free(&pool);
	}
}

static struct flow_key make_random_key(void)
{
	const enum family family = random_int(2);
	const u128 high = family == IPV6 ? (u128)random_int(3) << 100 : 0;

	return (struct flow_key){high | random_int(3) << 8 | random_int(2),
				 high | (uint64_t)random_int(3) << 30,
				 random_int(3) * 300,
				 random_int(40),
				 random_int(2),
				 random_int(2),
				 family,
				 .vni = random_int(2)};
}

/* Merges each row of `source` through its encoding. A truncated encoding must have no effect. */
static void merge_via_encoding(struct row_table *target, const struct row_table *source)
{
	static uint8_t bytes[1 << 16];
	const uint32_t sum_count = row_schema_count_inline_sums(source->schema);
	uint32_t index;

	for (uint32_t i = source->count; i-- > 0;) {
		const struct row *row = row_table_at(source, i);
		const size_t size = row_encode(source->schema, row, bytes, sizeof(bytes));

		assert_int_equal(row_encode(source->schema, row, NULL, size - 1), size);
		assert_int_equal(
			row_table_merge_encoded(target, bytes, random_int(size), 0, &index), 0);
		if (sum_count && target->count) {
			assert_false(row_add_encoded(row_table_at(target, 0), sum_count, bytes,
						     random_int(size)));
			if (row_add_encoded(row_table_at(target, 0), sum_count, bytes, size))
				continue;
		}
		assert_int_equal(row_table_merge_encoded(target, bytes, size, 0, &index), size);
		assert_memory_equal(&row_table_at(target, index)->key, &row->key, sizeof(row->key));
	}
}

static void test_results_are_independent_of_partitioning(void **)
{
	static const char *const events[] = {
		"show sum(payload / volume), stddev(payload / volume), stddev(iat), p90(ttl - 99)",
		"show avg(volume), count(syn), sum(payload - 20)",
		"show min(iat), max(payload - volume), p50(volume), count(syn) per 5tuple",
		"show entropy(sum(volume) per dstPort), avg(avg(ttl) per 5tuple) per srcIP/24",
		("show stddev(avg(iat) per srcIP) - ewma(avg(iat), 0.1) per vni, dstIP"
		 " top 3 by count()"),
	};

	seed = 2;
	for (size_t e = 0; e < ARRAY_SIZE(events); e++) {
		struct eval_fixture single, split;
		struct row_table parts[3];

		init_fixture(&single, events[e], 0);
		init_fixture(&split, events[e], 0);
		for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
			row_table_init(&parts[i], split.schema, 0);
		for (uint32_t packets = 6000; packets; packets /= 5) {
			for (uint32_t i = 0; i < packets; i++) {
				const struct flow_key key = make_random_key();
				const double variables[VARIABLE_COUNT] = {
					40 + random_int(1461), random_int(40), random_int(256),
					[VAR_SYN] = random_int(2),
					[VAR_IAT] = random_int(2000000000) / 1e9};

				measure_packet(&single.rows, key, variables);
				measure_packet(&parts[random_int(ARRAY_SIZE(parts))], key,
					       variables);
			}
			for (uint32_t i = 0; i < parts[0].count; i++)
				row_table_merge(&parts[1], &row_table_at(&parts[0], i)->key,
						row_table_at(&parts[0], i));
			merge_via_encoding(&split.rows, &parts[2]);
			merge_via_encoding(&split.rows, &parts[1]);
			end_window_with(
				&single, false,
				(struct firing_sink){on_firing_json, .user = &single.firings});
			end_window_with(
				&split, false,
				(struct firing_sink){on_firing_json, .user = &split.firings});
			assert_true(single.firings.bytes.count > 0);
			assert_string_equal(buffer_cstr(&single.firings),
					    buffer_cstr(&split.firings));
			for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
				row_table_clear(&parts[i]);
		}
		for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
			row_table_free(&parts[i]);
		free_fixture(&single);
		free_fixture(&split);
	}
}

struct ranked_group {
	struct flow_key key;
	double rank;
};

static int compare_ranked(const void *left, const void *right)
{
	const struct ranked_group *a = left, *b = right;

	if (a->rank != b->rank)
		return a->rank > b->rank ? -1 : 1;
	if (a->key.family != b->key.family)
		return a->key.family - b->key.family;
	for (enum field field = 0; field < PACKET_FIELDS; field++)
		if (key_get_field(&a->key, field) != key_get_field(&b->key, field))
			return key_get_field(&a->key, field) < key_get_field(&b->key, field) ? -1
											     : 1;
	return 0;
}

static void assert_next_group(void *user, const struct event_def *, const struct flow_key *group,
			      struct trumpet_firing *)
{
	const struct ranked_group **next = user;

	assert_memory_equal(group, &(*next)++->key, sizeof(*group));
}

static void test_firings_are_sorted_by_rank_and_key(void **)
{
	static struct ranked_group expected[20000];

	seed = 3;
	for (uint32_t top = 0; top < 1000; top = 3 * top + 1) {
		const struct ranked_group *next = expected;
		char clauses[100] = "show count() per 5tuple";
		struct eval_fixture fixture;

		if (top)
			sprintf(strchr(clauses, 0), " top %u by count() - 2", top);
		init_fixture(&fixture, clauses, 0);
		for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
			measure_packet(&fixture.rows, make_random_key(), NULL);

		const uint32_t count = fixture.rows.count;
		for (uint32_t i = 0; i < count; i++) {
			const struct row *row = row_table_at(&fixture.rows, i);

			expected[i] = (struct ranked_group){row->key, top ? row->cells->number : 0};
		}
		qsort(expected, count, sizeof(*expected), compare_ranked);
		end_window_with(&fixture, false,
				(struct firing_sink){assert_next_group, .user = &next});
		assert_int_equal(next - expected, top ? top : count);
		free_fixture(&fixture);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_aggregate_function_values),
		cmocka_unit_test(test_prev_and_ewma_are_per_group),
		cmocka_unit_test(test_flow_state_survives_two_idle_minutes),
		cmocka_unit_test(test_partial_window_fires_only_monotonic_conditions),
		cmocka_unit_test(test_empty_windows_are_evaluated_only_when_needed),
		cmocka_unit_test(test_thresholds_are_necessary_conditions),
		cmocka_unit_test(test_screening_follows_from_the_form_of_the_event),
		cmocka_unit_test(test_bound_filter_keeps_every_firing_group),
		cmocka_unit_test(test_memory_limit_makes_window_partial),
		cmocka_unit_test(test_quantiles_are_within_one_percent),
		cmocka_unit_test(test_results_are_independent_of_partitioning),
		cmocka_unit_test(test_firings_are_sorted_by_rank_and_key),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
