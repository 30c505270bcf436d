/*
 * A checkpoint's entries. Whatever is restored from them must keep running, and must save a
 * checkpoint that restores the same incidents.
 */
#include "app/output/format.h"
#include "controller/controller.h"
#include "fuzz.h"

/* The seed is from a controller that ran these, at about this time. */
static const char source[] =
	"event flood when sum(volume) > 0 per dstIP every 100ms hold 1h"
	" then install detail lasting 1h\n"
	"event slow when count() > 0 per host every 100ms for 1h\n"
	"event surge when count() > prev(count()) + ewma(count(), 0.5) per srcIP every 100ms keep "
	"1h\n"
	"template detail where dstIP = $dstIP when count() > 0 per srcIP every 100ms";
constexpr uint64_t START_NS = 1799529752 * NS_PER_S;

static struct event_file events;

static const struct event_def *find_event(void *, const char *name)
{
	for (size_t i = 0; i < events.count; i++)
		if (!strcmp(events.events[i]->name, name))
			return events.events[i];
	return NULL;
}

static void on_send(void *, const struct peer_address *, const uint8_t *, size_t)
{
}

static void on_changed(void *, const struct event_def *, const struct flow_key *,
		       const struct trumpet_incident *incident)
{
	struct buffer json = {0};

	format_incident_json(&json, incident);
	buffer_free(&json);
}

static struct controller *start_controller(const struct buffer *stored_log, struct buffer *new_log)
{
	const struct controller_callbacks callbacks = {
		.send = on_send, .on_incident = on_changed, .find_event = find_event};
	struct checkpoint checkpoint = {0};
	struct controller *controller;

	REQUIRE(!controller_new(&(struct controller_settings){.checkpoint_log = new_log},
				&callbacks, START_NS, &controller, NULL));
	REQUIRE(checkpoint_load(&checkpoint, stored_log));
	for (size_t i = 0; i < events.count; i++)
		REQUIRE(events.events[i]->is_template ||
			!controller_add_event(controller, events.events[i], START_NS, NULL));
	controller_restore(controller, &checkpoint, START_NS);
	checkpoint_free(&checkpoint);
	return controller;
}

static void stop_controller(struct controller *controller, struct buffer *new_log)
{
	struct incident_table *incidents = controller_get_incidents(controller);

	for (uint64_t step = 1; step <= 3; step++) {
		controller_run(controller, START_NS + step * 100 * NS_PER_MS);
		incidents_expire_gaps(incidents, START_NS + step * 4 * NS_PER_S);
	}
	incidents_close_all(incidents);
	REQUIRE(incidents_get_counts(incidents).open == 0);
	controller_free(controller);
	buffer_free(new_log);
}

static bool describe_incident(void *out, const struct event_def *,
			      const struct trumpet_incident *incident)
{
	format_incident_json(out, incident);
	return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct buffer log = {0}, new_logs[2] = {0}, descriptions[2] = {0};
	struct controller *first, *second;

	REQUIRE(events.count || !event_file_parse(source, strlen(source), "fuzz", &events, NULL));
	buffer_append(&log, data, size);
	first = start_controller(&log, &new_logs[0]);
	controller_save(first, true);
	second = start_controller(&new_logs[0], &new_logs[1]);
	incidents_visit_open(controller_get_incidents(first), describe_incident, &descriptions[0]);
	incidents_visit_open(controller_get_incidents(second), describe_incident, &descriptions[1]);
	REQUIRE(descriptions[0].bytes.count == descriptions[1].bytes.count);
	REQUIRE(incidents_get_counts(controller_get_incidents(first)).installed ==
		incidents_get_counts(controller_get_incidents(second)).installed);
	stop_controller(first, &new_logs[0]);
	stop_controller(second, &new_logs[1]);
	buffer_free(&log);
	buffer_free(&descriptions[0]);
	buffer_free(&descriptions[1]);
	return 0;
}
