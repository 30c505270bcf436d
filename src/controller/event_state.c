/*
 * Saves and restores an event's state across controller restarts: its watermark, the evaluator's
 * history, its contributors, and the coverage and fired groups of its latest windows.
 */
#include "controller/controller_state.h"

/* These limit the save rate of events with short windows, and of events with large state. */
constexpr uint64_t MIN_SAVE_INTERVAL_NS = 900 * NS_PER_MS;
constexpr uint64_t SAVE_INTERVAL_NS_PER_BYTE = 200;

static bool has_state(const struct global_event *event)
{
	return !event->query &&
	       (event->schema->has_history || event->contributors || event->fired_groups);
}

static void save_rows(const struct row_table *rows, struct buffer *out)
{
	wire_put_varint(out, rows != NULL);
	if (rows)
		row_table_save(rows, NULL, NULL, out);
}

static void save_event(struct controller *controller, struct global_event *event,
		       uint64_t late_floor_ns)
{
	struct buffer out = {0}, history = {0};

	evaluator_save(event->evaluator, &history);
	wire_put_varint(&out, event->evaluated_ns);
	wire_put_block(&out, history.bytes.items, history.bytes.count);
	save_rows(event->contributors, &out);
	wire_put_varint(&out, late_floor_ns);
	save_rows(event->fired_groups, &out);
	wire_put_varint(&out, event->recent_coverages.count);
	for (size_t i = 0; i < event->recent_coverages.count; i++)
		coverage_save(&event->recent_coverages.items[i], &out);
	if (!out.failed && !history.failed)
		checkpoint_put(
			controller->settings.checkpoint_log,
			(struct checkpoint_key){CHECKPOINT_EVENT, event->schema->event->name, 0},
			(const uint8_t *)out.bytes.items, out.bytes.count);
	event->saves_late_windows_ns =
		late_floor_ns < event->evaluated_ns ? event->evaluated_ns : 0;
	event->save_due_ns =
		controller->clock.ns +
		max_u64(MIN_SAVE_INTERVAL_NS, out.bytes.count * SAVE_INTERVAL_NS_PER_BYTE);
	buffer_free(&out);
	buffer_free(&history);
}

void event_state_save_if_due(struct controller *controller, struct global_event *event)
{
	if (controller->settings.checkpoint_log && has_state(event) &&
	    controller->clock.ns >= event->save_due_ns)
		save_event(controller, event, event->late_floor_ns);
}

void event_state_add_late_firing(struct controller *controller, struct global_event *event)
{
	if (!controller->settings.checkpoint_log)
		return;
	checkpoint_put_number(
		controller->settings.checkpoint_log,
		(struct checkpoint_key){CHECKPOINT_WATERMARK, event->schema->event->name, 0},
		event->evaluated_ns);
	/* State that was saved at this watermark would count as current, but lacks this firing. */
	if (event->saves_late_windows_ns == event->evaluated_ns)
		save_event(controller, event, event->evaluated_ns);
}

void event_state_save_all(struct controller *controller)
{
	FOR_EACH_POINTER (struct global_event, event, controller->events)
		if (has_state(event))
			save_event(controller, event, event->late_floor_ns);
}

static void restore_rows(struct row_table **rows, size_t memory_limit, struct wire_reader *in)
{
	if (!wire_get_varint(in))
		return;
	if (scalar_table_ensure(rows, memory_limit))
		row_table_restore(*rows, in);
	else
		wire_fail(in);
}

void event_state_restore(void *user, struct checkpoint_entry entry)
{
	struct controller *controller = user;
	struct global_event *event = event_table_find(controller, entry.key.name);
	struct wire_reader in = entry.value;

	if (!event)
		return;

	const uint64_t evaluated_ns = wire_get_time(&in);
	const struct wire_reader history = wire_get_block(&in);

	restore_rows(&event->contributors, controller->settings.group_memory, &in);

	const uint64_t late_floor_ns = wire_get_time(&in);

	restore_rows(&event->fired_groups, 0, &in);
	for (uint64_t count = wire_get_bounded(&in, MAX_LAG); count && !in.failed; count--) {
		if (VECTOR_PUSH(&event->recent_coverages, (struct coverage){0}))
			coverage_restore(
				&event->recent_coverages.items[event->recent_coverages.count - 1],
				&in);
		else
			wire_fail(&in);
	}

	const bool is_current = !in.failed && evaluated_ns == event->evaluated_ns;

	event->saves_late_windows_ns = is_current ? evaluated_ns : 0;
	if (is_current)
		event->late_floor_ns = late_floor_ns;
	else
		global_event_expire_coverages(event, NEVER);
	evaluator_restore(event->evaluator, history, event->evaluated_ns, is_current);
	if (evaluator_needs_empty_window(event->evaluator))
		global_event_activate(controller, event);
}
