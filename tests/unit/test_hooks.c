/* Hooks across a restart, with real programs, and the labels of alerts. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <unistd.h>

#include "app/export/hooks/alert_json.h"
#include "app/export/hooks/hooks.h"

enum { MAX_RECORDS = 64 };

/* A hook_storage that is indexed by record id. It owns its strings. */
static struct notification_record stored[MAX_RECORDS];

static int write_records(void *, const struct notification_record *records, size_t count,
			 struct trumpet_error *)
{
	for (size_t i = 0; i < count; i++) {
		struct notification_record *slot = &stored[records[i].id % MAX_RECORDS];

		free((char *)slot->hook);
		free((char *)slot->message);
		*slot = records[i];
		slot->hook = slot->state == NOTIFICATION_DONE ? NULL : strdup(slot->hook);
		slot->message = slot->hook ? strdup(slot->message) : NULL;
	}
	return 0;
}

static int load_records(void *, notification_visitor *visit, void *user, struct trumpet_error *)
{
	for (uint64_t sequence = 0; sequence < MAX_RECORDS; sequence++)
		for (size_t i = 0; i < MAX_RECORDS; i++)
			if (stored[i].hook && stored[i].sequence == sequence)
				assert_true(visit(user, &stored[i]));
	return 0;
}

/* Each hook appends "NAME INCIDENT STATE" to the file $HOOK_LOG. */
static struct hooks *open_logging_hooks(void)
{
	static struct hook_settings settings;
	static const struct cli_command GRAMMAR = {.options = {{hook_options, 0}},
						   .settings = &settings};
#define LOGGING_HOOK(name) \
	"--hook=" name "=/bin/sh -c 'echo " name " $(cut -d, -f1,2 | tr -d \\\") >>$HOOK_LOG'"
	char *arguments[] = {"test", LOGGING_HOOK("block"), LOGGING_HOOK("unblock"), NULL};
	const struct hook_owner owner = {.logger.on_log = cli_log,
					 .storage = {load_records, write_records, NULL}};
	struct cli_operands operands;
	struct hooks *hooks;

	settings.sources.count = 0;
	assert_int_equal(options_parse(&GRAMMAR, 3, arguments, &operands, NULL), 0);
	assert_int_equal(hooks_open(&settings, &owner, &hooks, NULL), 0);
	return hooks;
}

static void report_incident(struct hooks *hooks,
			    void (*report)(struct hooks *, const struct trumpet_incident *),
			    uint64_t id, bool is_open)
{
	const struct trumpet_firing firing = {
		.event = "flood", .group = {.fields = TRUMPET_DST_PORT, .dst_port = id}};

	report(hooks, &(struct trumpet_incident){.id = id,
						 .open = is_open,
						 .latest = &firing,
						 .hook_count = 1,
						 .hooks = (const char *[]){"block"},
						 .close_hook_count = 1,
						 .close_hooks = (const char *[]){"unblock"}});
}

static void close_when_idle(struct hooks *hooks)
{
	struct buffer metrics = {0};

	do {
		usleep(10000);
		buffer_clear(&metrics);
		hooks_expose_metrics(hooks, &metrics);
	} while (!strstr(
		buffer_cstr(&metrics),
		"length{hook=\"block\"} 0\ntrumpet_hook_queue_length{hook=\"unblock\"} 0\n"));
	buffer_free(&metrics);
	hooks_close(hooks);
}

static void test_resumed_incidents_close_later_and_orphans_at_once(void **)
{
	char path[] = "/tmp/trumpet-hooks-XXXXXX", log[500] = "";
	const int fd = mkstemp(path);

	assert_true(fd >= 0);
	setenv("HOOK_LOG", path, true);

	struct hooks *hooks = open_logging_hooks();

	report_incident(hooks, hooks_notify, 1, true);
	report_incident(hooks, hooks_notify, 2, true);
	close_when_idle(hooks);

	/* Incident 2 is lost with the process, and the hooks were never notified of incident 3. */
	hooks = open_logging_hooks();
	report_incident(hooks, hooks_resume, 1, true);
	report_incident(hooks, hooks_resume, 3, true);
	hooks_close_orphans(hooks);
	report_incident(hooks, hooks_notify, 1, false);
	close_when_idle(hooks);

	hooks = open_logging_hooks();
	hooks_close_orphans(hooks);
	close_when_idle(hooks);

	assert_true(read(fd, log, sizeof(log) - 1) > 0);
	close(fd);
	unlink(path);
	assert_string_equal(log, "block {incident:1,state:open\n"
				 "block {incident:2,state:open\n"
				 "unblock {incident:2,state:closed\n"
				 "unblock {incident:1,state:closed\n"
				 "unblock {incident:3,state:closed\n");
	for (size_t i = 0; i < MAX_RECORDS; i++)
		assert_null(stored[i].hook);
}

static void test_blind_alert_is_labelled_by_its_cause(void **)
{
	json_t *alert = alert_json_new(
		"{\"incident\":7,\"kind\":\"blind\",\"time\":\"1970-01-01T00:00:01.000Z\","
		"\"host\":\"web\",\"cause\":\"down\",\"events\":1,\"event\":\"flood\"}",
		NULL, 2 * NS_PER_S);
	char *text = json_dumps(alert, JSON_COMPACT | JSON_SORT_KEYS);

	assert_string_equal(
		text,
		"{\"annotations\":{\"event\":\"flood\",\"events\":\"1\",\"incident\":\"7\"},"
		"\"endsAt\":\"1970-01-01T00:00:02.000Z\","
		"\"labels\":{\"alertname\":\"TrumpetBlind\",\"cause\":\"down\",\"host\":\"web\","
		"\"kind\":\"blind\"},\"startsAt\":\"1970-01-01T00:00:01.000Z\"}");
	free(text);
	json_decref(alert);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_resumed_incidents_close_later_and_orphans_at_once),
		cmocka_unit_test(test_blind_alert_is_labelled_by_its_cause),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
