/* Merges the rows that hosts report into pending windows. */
#include "controller/controller_state.h"

enum {
	MAX_PENDING_WINDOWS = 1 << 20, /* over all events */
	MAX_CACHED_ROWS = 64,	       /* a larger window is freed and not cached */
};

/* Partial intervals */

void global_event_add_partial(struct global_event *event, uint32_t host_id, uint64_t from_ns,
			      uint64_t until_ns)
{
	enum { MAX_SEARCHED_INTERVALS = 8 };

	if (until_ns <= max_u64(from_ns, event->evaluated_ns))
		return;
	for (size_t i = event->partials.count;
	     i > sub_saturate_u64(event->partials.count, MAX_SEARCHED_INTERVALS); i--) {
		struct partial_interval *partial = &event->partials.items[i - 1];

		if (partial->host_id == host_id && partial->from_ns <= until_ns &&
		    from_ns <= partial->until_ns) {
			*partial = (struct partial_interval){min_u64(from_ns, partial->from_ns),
							     max_u64(until_ns, partial->until_ns),
							     host_id};
			return;
		}
	}
	if (!VECTOR_PUSH(&event->partials, (struct partial_interval){from_ns, until_ns, host_id}))
		event->unknown_until_ns = max_u64(event->unknown_until_ns, until_ns);
}

/* Pending windows */

void global_event_activate(struct controller *controller, struct global_event *event)
{
	if (event->is_active)
		return;
	controller->active.items[controller->active.count++] = event;
	event->is_active = controller->needs_evaluation = controller->is_active_unsorted = true;
}

static struct pending_window *alloc_window(const struct controller *controller,
					   struct global_event *event)
{
	static const union cell no_cells;
	struct pending_window *pending = event->cached_window;

	event->cached_window = NULL;
	if (pending || !(pending = aligned_alloc(alignof(struct pending_window), sizeof(*pending))))
		return pending;
	*pending = (struct pending_window){.inline_sum_count =
						   row_schema_count_inline_sums(event->schema)};
	row_table_init(&pending->rows, event->schema, controller->settings.group_memory);
	row_table_init_raw(&pending->polls.groups, &no_cells, 0, controller->settings.group_memory);
	return pending;
}

void pending_window_free_cached(struct global_event *event)
{
	struct pending_window *pending = event->cached_window;

	if (!pending)
		return;
	row_table_free(&pending->rows);
	VECTOR_FREE(&pending->first_contribution);
	VECTOR_FREE(&pending->contributions);
	row_table_free(&pending->polls.groups);
	free(pending);
	event->cached_window = NULL;
}

void pending_window_release(struct controller *controller, struct global_event *event,
			    struct pending_window *pending)
{
	controller->pending_count--;
	optional_table_free(&pending->complete_rows);
	event->last_pending = event->last_pending == pending ? NULL : event->last_pending;
	pending_window_free_cached(event);
	event->cached_window = pending;
	if (max_u64(pending->rows.count, pending->polls.groups.count) > MAX_CACHED_ROWS)
		return pending_window_free_cached(event);
	row_table_clear(&pending->rows);
	row_table_clear(&pending->polls.groups);
}

static NOINLINE struct pending_window *get_or_insert_window(struct controller *controller,
							    struct global_event *event,
							    pending_list *list, uint64_t end_ns)
{
	size_t index = 0;

	for (size_t high = list->count; index < high;) {
		const size_t middle = (index + high) / 2;

		if (list->items[middle]->end_ns < end_ns)
			index = middle + 1;
		else
			high = middle;
	}
	if (index < list->count && list->items[index]->end_ns == end_ns)
		return list->items[index];
	if (end_ns % event->every_ns || controller->pending_count == MAX_PENDING_WINDOWS ||
	    !VECTOR_RESERVE(list, list->count + 1))
		return NULL;

	struct pending_window *pending = alloc_window(controller, event);
	if (!pending)
		return NULL;
	pending->end_ns = end_ns;
	pending->single_row = NULL;
	pending->first_contribution.count = pending->contributions.count = 0;
	pending->polls = (struct window_polls){.groups = pending->polls.groups};
	pending->expects_duplicates = false;
	memmove(list->items + index + 1, list->items + index,
		(list->count++ - index) * sizeof(*list->items));
	list->items[index] = pending;
	controller->pending_count++;
	global_event_activate(controller, event);
	return pending;
}

void reports_expect_duplicates(struct controller *controller)
{
	FOR_EACH_POINTER (struct global_event, event, controller->active) {
		FOR_EACH_POINTER (struct pending_window, pending, event->windows) {
			pending->expects_duplicates = event->needs_poll = true;
			pending->single_row = NULL;
			pending->polls.has_requested_progress = false;
			pending->polls.polled_scope = POLL_NONE;
			pending->polls.polled_count = 0;
		}
		FOR_EACH_POINTER (struct pending_window, pending, event->late_windows)
			pending->expects_duplicates = true;
	}
}

/* Rows */

/* One row of a MESSAGE_ROWS. */
struct row_report {
	const struct remote_host *host;
	uint64_t end_ns;
	struct wire_reader row;
	enum poll_scope scope;
	bool is_partial;
};

static struct contribution make_contribution(const struct row_report *report, uint32_t next)
{
	return (struct contribution){report->host->id, report->host->incarnation,
				     report->is_partial, next};
}

/* A row from a new incarnation of the same host is no duplicate: it counts other packets. */
static NOINLINE bool is_duplicate(const struct pending_window *pending,
				  const struct row_report *report)
{
	struct group_key storage;
	const struct flow_key *key =
		row_decode_key(pending->rows.schema, report->row.next, wire_remaining(&report->row),
			       report->host->id, &storage);
	const struct row *existing =
		row_table_find(&pending->rows, key, row_table_hash(&pending->rows, key));
	const size_t index = existing ? (size_t)((const char *)existing - pending->rows.bytes) /
						pending->rows.row_size
				      : SIZE_MAX;

	for (uint32_t next = index < pending->first_contribution.count
				     ? pending->first_contribution.items[index]
				     : NO_ROW;
	     next != NO_ROW; next = pending->contributions.items[next].next)
		if (pending->contributions.items[next].host_id == report->host->id &&
		    pending->contributions.items[next].incarnation == report->host->incarnation)
			return true;
	return false;
}

/* Every row so far came from a complete window, so `complete_rows` starts as a copy of `rows`. */
static NOINLINE void init_complete_rows(struct pending_window *pending)
{
	pending->single_row = NULL;
	pending->complete_rows = malloc(sizeof(*pending->complete_rows));
	if (!pending->complete_rows) {
		pending->rows.overflowed = true;
		return;
	}
	row_table_init(pending->complete_rows, pending->rows.schema, pending->rows.memory_limit);
	pending->complete_rows->overflowed = pending->rows.overflowed;
	for (uint32_t i = 0; i < pending->rows.count; i++)
		row_table_merge(pending->complete_rows, &row_table_at(&pending->rows, i)->key,
				row_table_at(&pending->rows, i));
}

/* Sets `*index` to the merged row's index, or NO_ROW. Returns false if the row is malformed. */
static bool merge_report(struct global_event *event, struct pending_window *pending,
			 const struct row_report *report, uint32_t *index)
{
	const uint32_t count = pending->rows.count;
	const struct wire_reader row = report->row;

	*index = NO_ROW;
	if (UNLIKELY(pending->expects_duplicates) && is_duplicate(pending, report))
		return true;
	if (UNLIKELY(report->is_partial) && event->schema->tests_ratio && !pending->complete_rows)
		init_complete_rows(pending);
	if (!VECTOR_RESERVE(&pending->first_contribution, count + 1) ||
	    !VECTOR_RESERVE(&pending->contributions, pending->contributions.count + 1)) {
		pending->rows.overflowed = true;
		if (pending->complete_rows)
			pending->complete_rows->overflowed = true;
		return true;
	}
	if (UNLIKELY(pending->complete_rows) && !report->is_partial)
		row_table_merge_encoded(pending->complete_rows, row.next, wire_remaining(&row),
					report->host->id, index);
	if (!row_table_merge_encoded(&pending->rows, row.next, wire_remaining(&row),
				     report->host->id, index))
		return false;
	if (*index == NO_ROW)
		return true;
	if (*index == count)
		pending->first_contribution.items[pending->first_contribution.count++] = NO_ROW;
	pending->contributions.items[pending->contributions.count] =
		make_contribution(report, pending->first_contribution.items[*index]);
	pending->first_contribution.items[*index] = pending->contributions.count++;
	event->needs_poll |= *index == count;
	if (report->scope > pending->polls.scope) {
		const struct key_set *per = &event->schema->event->per;
		struct group_key storage;
		const struct flow_key *group =
			group_key_project(&storage, per, &row_table_at(&pending->rows, *index)->key,
					  event->schema->keys.fields);

		polls_add_group(event, &pending->polls, report->scope,
				group_key_fingerprint(group, per->fields));
	}
	if (pending->inline_sum_count && !pending->expects_duplicates && !pending->complete_rows &&
	    !event->tracks_contributors)
		pending->single_row = row_table_at(&pending->rows, 0);
	return true;
}

/* The fast path of merge_report, for a window with one row. Returns false if it does not apply. */
static ALWAYS_INLINE bool add_to_single_row(struct pending_window *pending,
					    const struct row_report *report)
{
	const size_t count = pending->contributions.count;

	if (!pending->single_row || UNLIKELY(count == pending->contributions.capacity))
		return false;
	if (report->scope > pending->polls.scope ||
	    !row_add_encoded(pending->single_row, pending->inline_sum_count, report->row.next,
			     wire_remaining(&report->row)))
		return false;
	pending->contributions.items[count] = make_contribution(report, count - 1);
	pending->first_contribution.items[0] = count;
	pending->contributions.count = count + 1;
	return true;
}

static struct pending_window *find_report_window(struct controller *controller,
						 struct global_event *event,
						 const struct row_report *report)
{
	const uint64_t end_ns = report->end_ns;
	const struct event_def *def = event->schema->event;

	if (event->last_pending && event->last_pending->end_ns == end_ns)
		return event->last_pending;
	if (end_ns > event->evaluated_ns) {
		event->last_pending =
			get_or_insert_window(controller, event, &event->windows, end_ns);
		if (!event->last_pending)
			global_event_add_partial(event, NO_HOST, end_ns - 1, end_ns);
		return event->last_pending;
	}
	controller->counters[CONTROLLER_LATE_REPORTS]++;
	/*
	 * A new session repeats the rows that the host had delivered. A periodic `top` over one
	 * host's rows would be wrong.
	 */
	if (end_ns <= max_u64(event->late_floor_ns, report->host->delivered_ns) ||
	    (!def->when && def->top))
		return NULL;
	return get_or_insert_window(controller, event, &event->late_windows, end_ns);
}

/*
 * Whether the host counted the row under a stale map, so that another host may have the same
 * packets.
 */
static bool may_be_overcounted(const struct controller *controller,
			       const struct global_event *event, const struct row_report *report)
{
	const struct address_map *map = &controller->address_map;
	const uint64_t start_ns = report->end_ns - event->every_ns;

	if (!time_set_overlaps(&report->host->stale_map_times, start_ns, report->end_ns))
		return false;

	struct group_key storage;
	const struct flow_key *key =
		row_decode_key(event->schema, report->row.next, wire_remaining(&report->row),
			       report->host->id, &storage);

	for (size_t i = address_map_find_changes(map, start_ns); i < map->log.count; i++) {
		const struct address_change *change = &map->log.items[i];
		const struct value_set addresses = range_as_set(&change->range, change->family);

		if (change->kind == ADDRESS_OVERCOUNTED && change->host_id == report->host->id &&
		    change->from_ns < report->end_ns && change->until_ns > start_ns &&
		    coverage_is_group_affected(controller, event, key, &addresses))
			return true;
	}
	return false;
}

/* Returns false if the row is malformed. */
static NOINLINE bool handle_row(struct controller *controller, struct global_event *event,
				struct row_report report)
{
	uint32_t index;

	/* Such a row could cause a false firing. A periodic report is more accurate with it. */
	if (event->schema->event->when && may_be_overcounted(controller, event, &report))
		return true;
	if (report.is_partial)
		global_event_add_partial(event, report.host->id, report.end_ns - event->every_ns,
					 report.end_ns);

	struct pending_window *pending = find_report_window(controller, event, &report);

	if (!pending)
		return true;
	if (!merge_report(event, pending, &report, &index))
		return false;
	if (index != NO_ROW && (event->tracks_contributors || report.host->has_tunnels))
		contributors_add_row(controller, event, report.host,
				     &row_table_at(&pending->rows, index)->key, report.end_ns);
	return true;
}

static bool is_window_ignored(const struct remote_host *host, uint64_t end_ns)
{
	return end_ns > host->unacked_map_ns || end_ns <= host->from_ns;
}

void reports_handle_rows(struct controller *controller, struct remote_host *host,
			 struct wire_reader *message)
{
	struct wire_reader rest = *message, *in = &rest; /* a local copy can stay in registers */
	const uint64_t end_ns = wire_get_window_end(in);
	const bool is_ignored = is_window_ignored(host, end_ns);
	const bool has_stale_map = time_set_count(&host->stale_map_times);

	controller->needs_evaluation = true;
	while (wire_remaining(in)) {
		const uint64_t id_and_flags = wire_get_varint(in);
		const struct row_report report = {host, end_ns, wire_get_block(in),
						  min_u64(id_and_flags & ROW_SCOPE_MASK, POLL_ALL),
						  id_and_flags & ROW_FROM_PARTIAL_WINDOW};
		struct global_event *event =
			is_ignored || report.row.failed
				? NULL
				: event_table_get(controller, id_and_flags / ROW_ID_UNIT);

		controller->counters[CONTROLLER_REPORTS]++;
		if (!event)
			continue;

		const bool allows_fast_path = !report.is_partial && !has_stale_map &&
					      !(host->has_tunnels && event->bounds[0]);

		if (allows_fast_path && event->last_pending &&
		    event->last_pending->end_ns == end_ns &&
		    add_to_single_row(event->last_pending, &report))
			continue;
		if (!handle_row(controller, event, report))
			wire_fail(in);
	}
	*message = rest;
}

void reports_handle_poll_items(struct controller *controller, const struct remote_host *host,
			       enum message_type type, struct wire_reader *in)
{
	const struct row_report report = {host, .end_ns = wire_get_window_end(in)};

	controller->needs_evaluation = true;
	while (wire_remaining(in)) {
		struct global_event *event = event_table_get(controller, wire_get_varint(in));
		const uint32_t value = wire_get_bounded(in, UINT32_MAX);

		if (!event || in->failed || is_window_ignored(host, report.end_ns) ||
		    report.end_ns <= event->evaluated_ns)
			continue;

		struct pending_window *pending = find_report_window(controller, event, &report);

		if (pending && type == MESSAGE_ASK_POLL)
			polls_add_group(event, &pending->polls, POLL_ALL, value);
		else if (pending)
			pending->polls.max_suppressed_rows =
				max_u64(pending->polls.max_suppressed_rows, value);
	}
}
