/* Decides when an event's windows are complete, evaluates them and advances its watermark. */
#include "controller/controller_state.h"

/* A host that is further behind than this delays only the events that are placed on it. */
constexpr uint64_t MAX_LAG_NS = 3 * HEARTBEAT_NS;
constexpr uint64_t CACHED_WINDOW_LIFETIME_NS = NS_PER_S;

/* A longer sequence of empty, partial windows is evaluated as one window. */
enum { LONG_OUTAGE_WINDOWS = 100 };

static uint64_t get_host_watermark(const struct controller *controller,
				   const struct placement *placement)
{
	const struct remote_host *host = host_table_get(controller, placement->host_index);

	return max_u64(max_u64(host->progress_ns, host->timed_out_ns), placement->from_ns);
}

/* Returns the fleet time through which the event waits for no host. */
static uint64_t compute_ready_time(const struct controller *controller, struct global_event *event)
{
	uint64_t ready_ns = NEVER;
	uint64_t reached_ns =
		controller->clock.ns < controller->clock_hold_ns ? 0 : controller->fleet_ns;

	for (size_t i = 0; i < event->placements.count; i++) {
		const struct placement *placement = &event->placements.items[i];
		const uint64_t host_ns = get_host_watermark(controller, placement);

		event->blocking_index = host_ns < ready_ns ? i : event->blocking_index;
		ready_ns = min_u64(ready_ns, host_ns);
		reached_ns = max_u64(
			reached_ns, host_table_get(controller, placement->host_index)->progress_ns);
	}
	/*
	 * A down host times out slightly into the future, so cap the result at a time that has
	 * passed.
	 */
	return min_u64(ready_ns, reached_ns);
}

static bool is_reply_missing(const struct controller *controller, const struct placement *placement,
			     const struct pending_window *pending)
{
	const struct remote_host *host = host_table_get(controller, placement->host_index);

	/* A host sends all of its suppressed rows when it stops. */
	return !host->is_stopped && host->visit_id != controller->visit_id &&
	       placement->from_ns < pending->end_ns &&
	       !(host->is_joined && session_has_acked_barrier(host, pending->polls.barrier));
}

/*
 * Returns false while a poll reply is awaited. Otherwise, marks the window partial for each host
 * that did not reply.
 */
static bool finish_poll(struct controller *controller, struct global_event *event,
			const struct pending_window *pending)
{
	const bool is_overdue =
		!controller->settings.is_replay &&
		controller->clock.ns > pending->polls.polled_ns + controller->settings.deadline_ns;
	const uint64_t end_ns = pending->end_ns;
	bool has_missing_replies = false;

	if (!pending->polls.barrier)
		return true;
	pending_window_visit_finished_hosts(controller, event, pending);
	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);

		if (!is_reply_missing(controller, placement, pending))
			continue;

		const bool is_expected = host->timed_out_ns < end_ns ||
					 (host->is_joined && host->progress_ns >= end_ns);

		/* The grace period covers a stall of the controller itself. */
		if (is_expected && (!is_overdue || controller->clock.ns < host->grace_until_ns))
			return false;
		has_missing_replies |= host->progress_ns >= end_ns;
	}
	for (size_t i = 0; has_missing_replies && i < event->placements.count; i++) {
		const struct remote_host *host =
			host_table_get(controller, event->placements.items[i].host_index);

		if (host->progress_ns < end_ns ||
		    !is_reply_missing(controller, &event->placements.items[i], pending))
			continue;
		global_event_add_partial(event, host->id, end_ns - event->every_ns, end_ns);
		remote_host_report_gap(controller, host, GAP_DOWN, end_ns - event->every_ns,
				       end_ns);
	}
	return true;
}

static void advance_watermark(struct controller *controller, struct global_event *event,
			      uint64_t end_ns, bool has_fired)
{
	const struct event_def *def = event->schema->event;
	size_t kept_count = 0;

	event->last_start_ns = event->evaluated_ns;
	event->evaluated_ns = end_ns;
	for (size_t i = 0; i < event->partials.count; i++)
		if (event->partials.items[i].until_ns > event->last_start_ns)
			event->partials.items[kept_count++] = event->partials.items[i];
	event->partials.count = kept_count;
	global_event_expire_coverages(
		event, sub_saturate_u64(end_ns, event->schema->max_lag * event->every_ns));
	if (event->is_removed)
		return;
	if (event->query)
		return event->query->on_evaluated(event->query->user, end_ns);
	controller->notifying.event = event;
	if (controller->callbacks.on_evaluated)
		controller->callbacks.on_evaluated(controller->callbacks.user, event->user_data,
						   def, event->last_start_ns, end_ns);
	/* Stored with the firings, so that a later controller never repeats them. */
	if (has_fired && controller->settings.checkpoint_log)
		checkpoint_put_number(controller->settings.checkpoint_log,
				      (struct checkpoint_key){CHECKPOINT_WATERMARK, def->name, 0},
				      end_ns);
	incidents_advance_event(controller->incidents, def, event->last_start_ns, end_ns, false);
	if (controller->notifying.is_built)
		coverage_free(&controller->notifying.coverage);
	controller->notifying.event = NULL;
	controller->notifying.is_built = false;
}

/* `pending` is NULL if the window is empty. */
static void evaluate_one_window(struct controller *controller, struct global_event *event,
				struct pending_window *pending)
{
	struct window window = {event->evaluated_ns, event->evaluated_ns + event->every_ns,
				.rows = NULL};
	struct coverage coverage = {0};
	const bool has_gaps =
		coverage_build(&coverage, controller, event, window.start_ns, window.end_ns);
	const bool has_fired = firing_evaluate_window(controller, event, pending,
						      has_gaps ? &coverage : NULL, window);

	if (pending)
		pending_window_release(controller, event, pending);
	if (has_gaps && event->schema->max_lag && VECTOR_PUSH(&event->recent_coverages, coverage))
		coverage = (struct coverage){0};
	else if (has_gaps && event->schema->max_lag)
		global_event_add_partial(event, NO_HOST, window.end_ns,
					 window.end_ns + event->schema->max_lag * event->every_ns);
	coverage_free(&coverage);
	advance_watermark(controller, event, window.end_ns, has_fired);
	if (!event->is_removed)
		event_state_save_if_due(controller, event);
}

/* Returns the fleet time before which no host of the event has a complete window. */
static uint64_t find_outage_end(const struct controller *controller,
				const struct global_event *event)
{
	uint64_t end_ns = NEVER;

	VECTOR_FOR_EACH (placement, &event->placements) {
		const struct remote_host *host = host_table_get(controller, placement->host_index);
		const struct time_range gap = time_set_get(&host->gaps, 0);

		if (host->progress_ns > event->evaluated_ns)
			end_ns = min_u64(
				end_ns,
				max_u64(max_u64(placement->from_ns, placement->installed_ns),
					gap.from_ns <= event->evaluated_ns ? gap.until_ns : 0));
	}
	return end_ns;
}

/* Evaluates the next empty window before `end_ns`, or several that have the same result. */
static void evaluate_empty_windows(struct controller *controller, struct global_event *event,
				   uint64_t end_ns)
{
	const uint64_t start_ns = event->evaluated_ns, every_ns = event->every_ns;
	/* The last `max_lag` windows cannot be skipped, since `prev` reads their coverage. */
	const uint64_t unread_end_ns = sub_saturate_u64(end_ns, event->schema->max_lag * every_ns);
	const uint64_t long_outage_end_ns = start_ns + LONG_OUTAGE_WINDOWS * every_ns;

	if (!evaluator_needs_empty_window(event->evaluator) && unread_end_ns > start_ns)
		return advance_watermark(controller, event, unread_end_ns, false);
	if (end_ns > long_outage_end_ns)
		end_ns = min_u64(end_ns, round_down(find_outage_end(controller, event), every_ns));
	if (end_ns <= long_outage_end_ns)
		return evaluate_one_window(controller, event, NULL);
	advance_watermark(
		controller, event, end_ns,
		firing_evaluate_window(controller, event, NULL, NULL,
				       (struct window){start_ns, end_ns, .partial = true}));
}

/* Evaluates the next window, or several empty ones. Returns false if it has to wait. */
static bool evaluate_next(struct controller *controller, struct global_event *event,
			  uint64_t ready_ns)
{
	const uint64_t every_ns = event->every_ns, start_ns = event->evaluated_ns;
	struct pending_window *pending = event->windows.count ? event->windows.items[0] : NULL;
	const uint64_t rows_from_ns = pending ? pending->end_ns - every_ns : NEVER;

	if (event->is_removed || ready_ns < start_ns + every_ns ||
	    start_ns > controller->replay_end_ns)
		return false;
	if (rows_from_ns > start_ns) {
		const uint64_t last_end_ns =
			controller->replay_end_ns == NEVER
				? NEVER
				: next_multiple(controller->replay_end_ns, every_ns);

		evaluate_empty_windows(controller, event,
				       min_u64(min_u64(rows_from_ns, last_end_ns),
					       round_down(ready_ns, every_ns)));
		return true;
	}
	if (!finish_poll(controller, event, pending))
		return false;
	memmove(event->windows.items, event->windows.items + 1,
		--event->windows.count * sizeof(*event->windows.items));
	evaluate_one_window(controller, event, pending);
	return true;
}

static bool is_awaiting_senders(const struct controller *controller,
				const struct pending_window *pending)
{
	for (size_t i = pending->contributions.count; i-- > 0;) {
		const struct remote_host *sender =
			host_table_find_by_id(controller, pending->contributions.items[i].host_id);

		if (sender && sender->is_joined && sender->progress_ns < pending->end_ns &&
		    !sender->is_stopped)
			return true;
	}
	return false;
}

/* Late rows come from a host that was disconnected until after the window timed out. */
static void evaluate_late_windows(struct controller *controller, struct global_event *event)
{
	size_t done_count = 0;

	for (; done_count < event->late_windows.count &&
	       !is_awaiting_senders(controller, event->late_windows.items[done_count]);
	     done_count++) {
		if (event->late_windows.items[done_count]->end_ns > event->late_floor_ns)
			firing_evaluate_late_window(controller, event,
						    event->late_windows.items[done_count]);
		pending_window_release(controller, event, event->late_windows.items[done_count]);
	}
	if (done_count)
		memmove(event->late_windows.items, event->late_windows.items + done_count,
			(event->late_windows.count -= done_count) *
				sizeof(*event->late_windows.items));
}

/* Returns the end of the next window that can fire, or NEVER. */
static uint64_t get_awaited_end(const struct controller *controller,
				const struct global_event *event)
{
	if (event->is_removed || event->evaluated_ns > controller->replay_end_ns)
		return NEVER;
	if (evaluator_needs_empty_window(event->evaluator))
		return event->evaluated_ns + event->every_ns;
	return event->windows.count ? event->windows.items[0]->end_ns : NEVER;
}

/* Evaluates the awaited windows that end by `watermark_ns`. Returns false if it had to wait. */
static bool evaluate_ready_windows(struct controller *controller, struct global_event *event,
				   uint64_t watermark_ns)
{
	const uint64_t end_ns = get_awaited_end(controller, event);

	if (end_ns > watermark_ns)
		return true;
	if (event->blocking_index < event->placements.count &&
	    get_host_watermark(controller, &event->placements.items[event->blocking_index]) <
		    end_ns)
		return false;

	const uint64_t ready_ns = compute_ready_time(controller, event);
	while (get_awaited_end(controller, event) <= watermark_ns)
		if (!evaluate_next(controller, event, ready_ns))
			return false;
	return true;
}

static int compare_serials(const void *a, const void *b)
{
	return COMPARE((*(struct global_event *const *)a)->serial,
		       (*(struct global_event *const *)b)->serial);
}

/* A replay's firings are ordered by window end, and then by event `serial`. */
static void evaluate_in_order(struct controller *controller)
{
	for (;;) {
		uint64_t end_ns = NEVER;

		FOR_EACH_POINTER (struct global_event, event, controller->active)
			end_ns = min_u64(end_ns, get_awaited_end(controller, event));
		if (end_ns == NEVER)
			return;
		if (controller->is_active_unsorted)
			qsort(controller->active.items, controller->active.count,
			      sizeof(struct global_event *), compare_serials);
		controller->is_active_unsorted = false;
		FOR_EACH_POINTER (struct global_event, event, controller->active)
			if (!evaluate_ready_windows(controller, event, end_ns))
				return;
	}
}

void windows_evaluate_ready(struct controller *controller)
{
	size_t kept_count = 0;

	controller->needs_evaluation = false;
	FOR_EACH_POINTER (struct global_event, event, controller->active) {
		polls_send(controller, event);
		evaluate_late_windows(controller, event);
		if (!controller->settings.is_replay)
			evaluate_ready_windows(controller, event, NEVER - 1);
	}
	if (controller->settings.is_replay)
		evaluate_in_order(controller);
	FOR_EACH_POINTER (struct global_event, event, controller->active) {
		event->is_active =
			get_awaited_end(controller, event) != NEVER || event->late_windows.count;
		if (event->is_active)
			controller->active.items[kept_count++] = event;
	}
	controller->active.count = kept_count;
}

/* Few hosts lag, so most events can use this summary and skip scanning their placements. */
struct progress_summary {
	uint64_t min_progress_ns; /* over the hosts that are not lagging */
	VECTOR(uint32_t) lagging;
	bool is_valid;
};

static uint64_t estimate_ready_time(const struct controller *controller, struct global_event *event,
				    const struct progress_summary *summary)
{
	uint64_t ready_ns = summary->min_progress_ns;

	if (!summary->is_valid || event->placements.count <= summary->lagging.count + 4)
		return compute_ready_time(controller, event);
	for (size_t i = 0; i < summary->lagging.count; i++) {
		const struct placement *placement =
			placement_find(event, summary->lagging.items[i]);

		if (placement)
			ready_ns = min_u64(ready_ns, get_host_watermark(controller, placement));
	}
	return ready_ns;
}

struct event_watermarks windows_evaluate_all(struct controller *controller)
{
	struct progress_summary summary = {.min_progress_ns = NEVER, .is_valid = true};
	struct event_watermarks watermarks = {controller->fleet_ns, controller->fleet_ns};

	windows_evaluate_ready(controller);
	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts) {
		if (host->progress_ns + MAX_LAG_NS >= controller->fleet_ns)
			summary.min_progress_ns =
				min_u64(summary.min_progress_ns, host->progress_ns);
		else
			summary.is_valid &= VECTOR_PUSH(&summary.lagging, host->index);
	}
	FOR_EACH_POINTER (struct global_event, event, controller->events) {
		const uint64_t ready_ns = estimate_ready_time(controller, event, &summary);

		while (event->has_started &&
		       event->evaluated_ns + event->every_ns < get_awaited_end(controller, event) &&
		       evaluate_next(controller, event, ready_ns))
			;
		if (event->has_started && !event->is_removed &&
		    evaluator_needs_empty_window(event->evaluator))
			global_event_activate(controller, event);
		if (event->cached_window &&
		    event->cached_window->end_ns + CACHED_WINDOW_LIFETIME_NS < controller->fleet_ns)
			pending_window_free_cached(event);
		watermarks.evaluated_ns =
			min_u64(watermarks.evaluated_ns, event->evaluated_ns + event->every_ns - 1);
		watermarks.last_start_ns = min_u64(watermarks.last_start_ns, event->last_start_ns);
	}
	VECTOR_FREE(&summary.lagging);
	return watermarks;
}
