/* The parser's results for valid event text, and its errors for invalid text. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <stdlib.h>

#include "language/evaluate.h"
#include "language/print.h"

static struct event_file parse_events(const char *text)
{
	struct trumpet_error error;
	struct event_file file;

	if (event_file_parse(text, strlen(text), "t", &file, &error))
		fail_msg("%.200s\n%s", text, error.message);
	return file;
}

static void assert_rejected(const char *text, const char *expected)
{
	struct trumpet_error error = {"(accepted)"};
	struct event_file file;

	if (event_file_parse(text, strlen(text), "t", &file, &error) != -EINVAL ||
	    !strstr(error.message, expected))
		fail_msg("%.200s\n  said: %s\n  not:  %s", text, error.message, expected);
	assert_int_equal(file.count, 0);
}

static void assert_prints(const struct expr *expr, const char *expected)
{
	char text[500] = "";
	FILE *out = fmemopen(text, sizeof(text), "w");

	if (expr)
		expr_print(out, expr);
	fclose(out);
	assert_string_equal(text, expected);
}

/* Defines `char *text`, written by the statements that follow. */
#define WRITE_TEXT(...)                                   \
	char *text;                                       \
	do {                                              \
		size_t size;                              \
		FILE *out = open_memstream(&text, &size); \
		__VA_ARGS__;                              \
		fclose(out);                              \
	} while (0)

static void test_parses_every_clause(void **)
{
	struct event_file file = parse_events(
		"event all then record, notify pager, install t lasting 1.5s hold 2s for "
		"30ms at source\n"
		"top 3 by count() keep 1min every 20ms per srcIP/24/48, dstIP/16, host\n"
		"show avg(rtt) as delay, sum(volume), p99.9(iat) when sum(volume) > 1.1KB "
		"where vlan = 7\n"
		"event least show count()");
	const struct event_def *event = file.events[0];

	assert_prints(event->filter, "vlan = 7");
	assert_true(event->when->right->number == 1100);
	assert_int_equal(event->value_count, 3);
	assert_string_equal(event->value_names[0], "sum(volume)");
	assert_string_equal(event->value_names[1], "delay");
	assert_string_equal(event->value_names[2], "p99.9(iat)");
	assert_true(event->values[2]->number == 0.999);
	assert_memory_equal(&event->per,
			    (&(struct key_set){0x83, {24, 48}, {16, 64}, .hide_zero_tags = false}),
			    sizeof(event->per));
	assert_int_equal(event->every_ns, 20 * NS_PER_MS);
	assert_int_equal(event->keep_ns, 60 * NS_PER_S);
	assert_int_equal(event->for_ns, 30 * NS_PER_MS);
	assert_int_equal(event->hold_ns, 2 * NS_PER_S);
	assert_int_equal(event->top, 3);
	assert_int_equal(event->side, AT_SOURCE);
	assert_true(event->has_record_action);
	assert_string_equal(event->actions[1].name, "pager");
	assert_int_equal(event->actions[2].lasting_ns, 1500 * NS_PER_MS);

	event = file.events[1];
	assert_null(event->when);
	assert_int_equal(event->every_ns, 10 * NS_PER_MS);
	assert_int_equal(event->for_ns, 10 * NS_PER_MS);
	assert_int_equal(event->hold_ns, NS_PER_S);
	event_file_free(&file);
}

static void test_on_close_reserves_no_keywords(void **)
{
	struct event_file file = parse_events(
		"let on = 80 let close = 443\n"
		"event on ON Close notify close, notify on where port in {on, close}\n"
		"show count() as on then notify block\n"
		"event top on close notify unblock when count() > 5\n"
		"event close where port = on show count() then notify on on close notify on");
	const struct event_def *event = file.events[0];

	assert_string_equal(event->definition,
			    "event on on close notify close, notify on where port in {on, close} "
			    "show count() as on then notify block");
	assert_int_equal(event->action_count, 3);
	assert_int_equal(event->actions[0].kind, ACTION_NOTIFY_CLOSE);
	assert_string_equal(event->actions[1].name, "on");
	assert_int_equal(event->actions[2].kind, ACTION_NOTIFY);
	assert_int_equal(file.events[2]->actions[1].kind, ACTION_NOTIFY_CLOSE);
	event_file_free(&file);

	assert_rejected("event e show count() on open notify a", "expected `close`");
	assert_rejected("event e show count() on close record", "the only action of `on close`");
	assert_rejected("event e show count() on close notify http://x", "only names a hook");
	assert_rejected("event e show count() on close notify a on close notify b",
			"a second `on`");
}

static void test_sender_variables_default_to_source(void **)
{
	struct event_file file = parse_events(
		"event a when count(is_lost) > 1 event b show avg(rtt)\n"
		"event c when count() > 1 show avg(rtt) event d where is_lost show count()\n"
		"event e show avg(rtt) at destination");
	for (size_t i = 0; i < file.count; i++)
		assert_int_equal(file.events[i]->side, i < 2 ? AT_SOURCE : AT_DESTINATION);
	event_file_free(&file);
}

static void test_where_splits_into_filter_and_guard(void **)
{
	static const char *const CASES[][3] = {
		{"ip != 10.0.0.0/8", "not (srcIP = 10.0.0.0/8 or dstIP = 10.0.0.0/8)", ""},
		{"port in {443, 80, 81 .. 90,}",
		 "srcPort in {80..90, 443} or dstPort in {80..90, 443}", ""},
		{"dstPort < 1024 & protocol == TCP", "dstPort = 0..1023 and protocol = tcp", ""},
		{"srcIP not in {FE80::/10, ::1, 1.1.1.1..1.1.1.9}",
		 "not (srcIP in {1.1.1.1..1.1.1.9, ::1, fe80::/10})", ""},
		{"srcIP in {b, 1.2.3.4}", "srcIP = 10.9.0.0/23 or srcIP = 1.2.3.4", ""},
		{"syn and dstPort = 80 and ttl < 5", "dstPort = 80", "syn and ttl < 5"},
		{"dstPort = 80 and syn or vni = 3", "dstPort = 80 or vni = 3",
		 "dstPort = 80 and syn or vni = 3"},
		{"not (dstPort = 80 or syn)", "not (dstPort = 80)", "not (dstPort = 80 or syn)"},
		{"not (dstPort = 80 and syn)", "", "not (dstPort = 80 and syn)"},
	};
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++) {
		WRITE_TEXT(fprintf(out,
				   "let a = 10.9.0.0/24 let b = {a, 10.9.1.0/24} event e show "
				   "count() where %s",
				   CASES[i][0]));
		struct event_file file = parse_events(text);
		assert_prints(file.events[0]->filter, CASES[i][1]);
		assert_prints(file.events[0]->guard, CASES[i][2]);
		event_file_free(&file);
		free(text);
	}
}

static void test_parses_expressions(void **)
{
	static const char *const CASES[][2] = {
		{"count() > 1 + 2 * 3 - -1", "count() > 8"},
		{"not count() > 1 | count() = 2 & rate() >= 2kpps",
		 "not (count() > 1) or count() = 2 and rate() >= 2kpps"},
		{"rate(volume) > 1 MB/s", "rate(volume) > 8Mbps"},
		{"sum(volume) / 10ms > 1gbps", "sum(volume) / 10ms > 1Gbps"},
		{"sum(volume) - 40 * count() > 1KiB", "sum(volume) - 40 * count() > 1.024KB"},
		{"sum(volume) / count() < 100B", "sum(volume) / count() < 100B"},
		{"count(is_lost) > 10 % * count()", "count(is_lost) > 0.1 * count()"},
		{"avg(sum(volume) > 1e6 per dstIP) >= 50%",
		 "avg(sum(volume) > 1000000 per dstIP) >= 0.5"},
		{"abs(count() - ewma(count(), 25%)) > distinct(srcIP/24, 5-tuple)",
		 "abs(count() - ewma(count(), 0.25)) > distinct(5tuple)"},
		{"max(seq - (ack - dup) per 5tuple) > overall(p50(volume))",
		 "max(seq - (ack - dup) per 5tuple) > overall(p50(volume))"},
		{"entropy(count() per srcIP) < 2", "entropy(count() per srcIP) < 2"},
		{"count() = 0", "count() = 0"},
		{"count() = 0 per 5tuple keep 1s", "count() = 0"},
		{"count() = 0 and prev(count()) > 9 per 5tuple",
		 "count() = 0 and prev(count()) > 9"},
		{"count() = 0 and min(rwnd) = 0 per 5tuple", "count() = 0 and min(rwnd) = 0"},
		{"count() >= 5 and count() <= 5", "count() >= 5 and count() <= 5"},
	};
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++) {
		WRITE_TEXT(fprintf(out, "event e when %s", CASES[i][0]));
		struct event_file file = parse_events(text);
		assert_prints(file.events[0]->when, CASES[i][1]);
		event_file_free(&file);
		free(text);
	}
}

static void test_values_are_outermost_aggregates(void **)
{
	static const char *const NAMES[] = {"ack", "prev(ack)", "sum(is_lost & is_burst)",
					    "count()/2"};
	struct event_file file =
		parse_events("event e per 5tuple show count()/2 when abs(ack - prev(ack)) > 0 and "
			     "(SUM ( is_lost\t&\n is_burst ) > 1 or ack > 5)");
	assert_int_equal(file.events[0]->value_count, ARRAY_SIZE(NAMES));
	for (size_t i = 0; i < ARRAY_SIZE(NAMES); i++)
		assert_string_equal(file.events[0]->value_names[i], NAMES[i]);
	event_file_free(&file);
}

static void test_whitespace_and_case_are_normalized(void **)
{
	static const char *const TEXTS[] = {
		"event e where protocol = tcp when p99(rtt) > 5ms per 5tuple every 10ms",
		"\xef\xbb\xbf# \xe9\r\nEVENT e\r\n\tWHERE Protocol = TCP # web\r\n\tWhen P99( RTT "
		") > 5 MS\r\n"
		"\tPER 5-Tuple\r\n\tevery 10 ms\r\n",
		"# old Mac\revent e\rwhere protocol = tcp when p99 (rtt) >\u00a05\u00a0ms per "
		"5tuple every 10ms",
	};
	for (size_t i = 0; i < ARRAY_SIZE(TEXTS); i++) {
		struct event_file file = parse_events(TEXTS[i]);
		assert_string_equal(file.events[0]->definition, TEXTS[0]);
		event_file_free(&file);
	}
}

static void test_list_separators_give_one_definition(void **)
{
	static const char *const TEXTS[] = {
		"template t where ip in {10.0.0.0/8, ::1, 1.1.1.1..1.1.1.2, $srcIP/24} show "
		"count()",
		"template t where ip in {10.0.0.0/8 ::1\t1.1.1.1..1.1.1.2 $srcIP/24} show count()",
		"template t where ip in {\r\n10.0.0.0/8 # a, b\r\n\r\n::1,\r\n1.1.1.1..1.1.1.2\r\n"
		"$srcIP/24\r\n} show count()",
	};

	for (size_t i = 0; i < ARRAY_SIZE(TEXTS); i++) {
		struct event_file file = parse_events(TEXTS[i]);

		assert_string_equal(file.events[0]->definition, TEXTS[0]);
		event_file_free(&file);
	}
}

static void test_errors_give_position_cause_and_hint(void **)
{
	static const char *const CASES[][2] = {
		{"event e\r\n  when sum(volme) > 1",
		 "t:2:12: unknown name `volme`; did you mean `volume`?"},
		{"\xef\xbb\xbf"
		 "evnt e",
		 "t:1:1: expected `event`, `template` or `let`, found `evnt`; did you mean "
		 "`event`?"},
		{"\xff\xfe"
		 "e",
		 "UTF-16"},
		{"event e when count() \u2265 5",
		 "t:1:22: `\u2265` is a mathematical sign, which is not ASCII; write `>=`"},
		{"event e where dstPort\u22645", "write `<=`"},
		{"event e where dstPort = 1\u20135", "`..` in a range"},
		{"event \u201ce\u201d show count()", "curly quote"},
		{"event e show count() as \u2018n\u2019", "curly quote"},
		{"event heavy\u00a0flow show count()", "non-breaking space"},
		{"event e when count() > 10\u202f000", "non-breaking space"},
		{"event e when count() >\u00a0= 10", "non-breaking space"},
		{"event e when sum(vol\u200bume) > 1", "zero-width space"},
		{"event e where dstIP = 10.0.\u00a00.1", "non-breaking space"},
		{"let ports = {8\u00a0080}", "non-breaking space"},
		{"let ports = {80 443\nevent e show count()", "t:2:1: expected `,` or `}`"},
		{"let ports = {80 - 90}", "`-` is not"},
		{"when count() > 1", "put `event NAME` before it"},
		{"event when count() > 1", "needs a name"},
		{"event e per srcIP", "needs `when`"},
		{"event e show count() evry 1s", "did you mean `every`?"},
		{"event e show count() event e show count()", "defined twice"},
		{"event e show count() every 1s every 2s", "a second `every`"},
		{"event e show count() every 10", "needs a unit of time"},
		{"event e show count() every 1500us", "whole number of milliseconds"},
		{"event e show count() every 2h", "from 1ms to 1h"},
		{"event e show count() every 5M", "`Mpps` or `min`"},
		{"event e show count() per 5tuples", "did you mean `5tuple`?"},
		{"event e show count() per port", "srcPort or dstPort"},
		{"event e show count() per srcIP/64", "write /24/64"},
		{"event e show count() as n, sum(volume) as n", "two values are named `n`"},
		{"event e when sum(is_lost) > 10%", "use `avg`"},
		{"event e when sum(volume) > 10Mb", "bits or bytes"},
		{"event e when rate(volume) > 10 MBps", "bits or bytes"},
		{"event e when sum(volume) > 1Gbps", "rate(volume)"},
		{"event e when 5KB < avg(rtt)", "use us, ms or s"},
		{"event e when 2 * count() > 1KB", "sum(volume)"},
		{"event e when count() > 10,000", "no commas"},
		{"event e when count() > 1e999", "too large"},
		{"event e when count() / 0 > 1", "divides by zero"},
		{"event e when 1 < count() < 5", "do not chain"},
		{"event e when count()", "compare it"},
		{"event e when count > 1", "write count()"},
		{"event e when (count() > 1", "t:1:26: expected `)`"},
		{"event e when volume > 1", "as in sum(volume)"},
		{"event e when dstPort = 80", "move it to `where`"},
		{"event e when max(count()) > 1", "max(count() per srcIP)"},
		{"event e when p999(rtt) > 1", "p99.9"},
		{"event e when ewma(count(), 2) > 1", "weight"},
		{"event e when entropy(volume) > 1", "over subgroups"},
		{"event e when seq > 1 per srcIP", "`per 5tuple`"},
		{"event e when overall(seq) > 1 per 5tuple", "state of one flow"},
		{"event e where count() > 1", "test it in `when`"},
		{"event e where tcp", "protocol = tcp"},
		{"event e where protocol = tpc", "did you mean `tcp`?"},
		{"event e where dstPort = 65536", "0 to 65535"},
		{"event e where dstPort = 80, 443", "in braces"},
		{"event e where dstPort = 1-5", "LOW..HIGH"},
		{"event e where dstPort = 9..1", "lower end first"},
		{"event e where dstIP = 80", "not an address"},
		{"event e where dstIP = 10.0.0.256", "not an IP address"},
		{"event e where dstIP = 10.0.0.0/33", "from 0 to 32"},
		{"event e where dstIP = 10.0.0.7/24", "write 10.0.0.0/24"},
		{"let backups = {::1} event e where ip in backup", "did you mean `backups`?"},
		{"let mixed = {::1, 80}", "as the values before it"},
		{"event e where ip = $srcIP", "only a template"},
		{"template t where ip = $srcPort", "no value for"},
		{"template t where ip = $srcIP show count() event e show count() then install t "
		 "lasting 1s",
		 "must have srcIP in its `per`"},
		{"event e show count() then install e lasting 1s", "which is an event"},
		{"event e show count() then notify http://x", "only names a hook"},
		{"event e when count() = 0 per 5tuple", "add `keep`"},
		{"event e when sum(volume) < 1 per host", "add `keep`"},
		{"event e when count(count() = 0 per srcIP) > 1", "add `keep`"},
		{"event e when avg(is_lost) > 10", "never above 1; write a share as"},
		{"event e when count() < 0", "never below 0"},
		{"event e when count() > 9 and count() <= 9", "never both true"},
		{"event e show count() where dstPort = 80 and dstPort = 443", "did you mean `or`?"},
		{"event e show count() where srcIP = ::1 and dstIP = 1.1.1.1", "never both true"},
		{"event e when count(syn) > 1 where protocol = udp", "needs TCP"},
	};
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++)
		assert_rejected(CASES[i][0], CASES[i][1]);
}

static void test_rejects_input_over_limits(void **)
{
	static const struct {
		const char *prefix, *repeated;
		int repeat_count;
		const char *message;
	} CASES[] = {
		{"event e when ", "(", 100000, "nested more than 64"},
		{"event e when ", "not ", 100000, "nested more than 64"},
		{"event e when ", "- ", 100000, "nested more than 64"},
		{"event e when count()", " + count()", 300, "operations deep"},
		{"event e where syn", " or fin", 20000, "at most 20000 terms"},
		{"event e where vni = 1", " and (port = 1 or ip = ::1)", 9, "alternatives"},
		{"event ", "e", 129, "at most 128 characters"},
		{"event e show count() then record", ", record", 16, "at most 16 actions"},
	};
	for (size_t i = 0; i < ARRAY_SIZE(CASES); i++) {
		WRITE_TEXT(fputs(CASES[i].prefix, out); for (int n = 0; n < CASES[i].repeat_count;
							     n++) fputs(CASES[i].repeated, out));
		assert_rejected(text, CASES[i].message);
		free(text);
	}
}

static void test_long_operator_chains_are_balanced(void **)
{
	WRITE_TEXT(fputs("event e show count() where vni = 0", out);
		   for (int n = 1; n < 10000; n++) fprintf(out, " or vni = %d", 2 * n));
	struct event_file file = parse_events(text);
	assert_true(expr_evaluate_packet(file.events[0]->filter, &(struct flow_key){.vni = 19998},
					 NULL) == 1);
	assert_true(expr_evaluate_packet(file.events[0]->filter, &(struct flow_key){.vni = 19997},
					 NULL) == 0);
	event_file_free(&file);
	free(text);
}

static size_t print_and_reparse(const struct event_file *file, struct event_file *reparsed)
{
	WRITE_TEXT(event_file_print(out, file->events, file->count));
	const size_t size = strlen(text);

	*reparsed = parse_events(text);
	free(text);
	return size;
}

static void test_events_share_lists_and_outlive_their_file(void **)
{
	WRITE_TEXT(fputs("let l = {", out);
		   for (int n = 0; n < 2000; n++) fprintf(out, "%d,", 2 * n); fputs("}", out);
		   for (int n = 0; n < 2000; n++)
			   fprintf(out, "event e%d where vni in l show count()\n", n);
		   fputs("let l = 1 event last where vni in l show count()", out));
	struct event_file file = parse_events(text), reparsed;

	assert_ptr_equal(file.events[0]->filter->set, file.events[1999]->filter->set);
	assert_in_range(print_and_reparse(&file, &reparsed), 1, 2 * strlen(text));
	for (size_t i = 0; i < file.count; i++)
		assert_true(event_equal(file.events[i], reparsed.events[i]));

	const struct event_def *last = event_ref(file.events[2000]);
	event_file_free(&file);
	event_file_free(&reparsed);
	assert_prints(last->filter, "vni = 1");
	file = parse_events("let l = 2 event last where vni in l show count()");
	assert_false(event_equal(last, file.events[0]));
	event_unref(last);
	event_file_free(&file);
	free(text);
}

static void test_template_substitutes_group_fields(void **)
{
	struct event_file
		file = parse_events(
			"let l = 53 template t where dstIP = $SRCIP and srcIP in {$dstIP/16} "
			"and dstPort in {l, $srcPort} and vlan = $vlan show count()"),
		instance;
	struct trumpet_group group = {
		.fields = TRUMPET_SRC_IP | TRUMPET_DST_IP | TRUMPET_SRC_PORT,
		.ip_version = 4,
		.src_ip = {10, 1, 2},
		.src_length = 24,
		.dst_ip = {10, 3, 4, 5},
		.dst_length = 32,
		.src_port = 99,
	};

	assert_int_equal(event_instantiate(file.events[0], "t.1",
					   &(struct trumpet_firing){.group = group}, &instance,
					   NULL),
			 0);
	assert_string_equal(instance.events[0]->name, "t.1");
	assert_false(instance.events[0]->is_template);
	assert_prints(instance.events[0]->filter, "dstIP = 10.1.2.0/24 and srcIP = 10.3.0.0/16 and "
						  "(dstPort = 53 or dstPort = 99) and vlan = 0");
	event_file_free(&instance);
	group.fields = TRUMPET_SRC_IP;
	assert_int_equal(event_instantiate(file.events[0], "t.2",
					   &(struct trumpet_firing){.group = group}, &instance,
					   NULL),
			 -EINVAL);
	event_file_free(&file);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_parses_every_clause),
		cmocka_unit_test(test_on_close_reserves_no_keywords),
		cmocka_unit_test(test_sender_variables_default_to_source),
		cmocka_unit_test(test_where_splits_into_filter_and_guard),
		cmocka_unit_test(test_parses_expressions),
		cmocka_unit_test(test_values_are_outermost_aggregates),
		cmocka_unit_test(test_whitespace_and_case_are_normalized),
		cmocka_unit_test(test_list_separators_give_one_definition),
		cmocka_unit_test(test_errors_give_position_cause_and_hint),
		cmocka_unit_test(test_rejects_input_over_limits),
		cmocka_unit_test(test_long_operator_chains_are_balanced),
		cmocka_unit_test(test_events_share_lists_and_outlive_their_file),
		cmocka_unit_test(test_template_substitutes_group_fields),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
