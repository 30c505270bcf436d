#include "host/uplink/result_log.h"

#include "protocol/threshold_split.h"

/* A poll that waits for its window. */
struct pending_poll {
	uint64_t end_ns;
	uint32_t id, count;
	enum poll_scope scope;
	uint32_t *fingerprints; /* sorted */
};

/* An encoded row, or with `size` 0 a group for MESSAGE_ASK_POLL. */
struct stored_row {
	uint32_t fingerprint;
	uint32_t sent_session; /* the session that has had it */
	uint32_t size : 29;
	bool is_requested : 1;	   /* it is suppressed, and was sent nevertheless */
	enum poll_scope scope : 2; /* as in struct group_decision */
	uint8_t bytes[];
};

enum row_buffer { ROWS_REPORTED, ROWS_SUPPRESSED, ROW_BUFFERS };

/* One event's window. */
struct window_result {
	struct remote_trigger *trigger;
	uint64_t start_ns;
	size_t from[ROW_BUFFERS], to[ROW_BUFFERS]; /* its byte ranges in the batch's buffers */
	struct omitted_rows *omitted; /* suppressed too, but not encoded yet; or NULL */
	bool partial;
	enum gap_cause cause;	    /* as in struct window */
	enum poll_scope sent_scope; /* these suppressed rows are to be sent after all */
	uint32_t suppressed_count;
	bool suppresses_by_share; /* and not only as the sole owner of groups */
	bool causes_poll, was_polled, lost_omitted;
};

/* The windows that end at one time. */
struct result_batch {
	uint64_t end_ns;
	VECTOR(struct window_result) results; /* in the order of the triggers' serials */
	struct buffer buffers[ROW_BUFFERS];
	bool lost_suppressed;
	size_t memory, omitted_size; /* the first includes the second */
};

enum { TYPICAL_ROW_BYTES = 256, EARLY_RELEASE_BYTES = 4 << 20 };

static size_t get_stored_size(size_t size)
{
	return (sizeof(struct stored_row) + size + alignof(struct stored_row) - 1) &
	       ~(alignof(struct stored_row) - 1);
}

static void update_memory(struct result_log *log, struct result_batch *batch)
{
	log->memory -= batch->memory;
	batch->memory = sizeof(*batch) + batch->results.capacity * sizeof(struct window_result) +
			batch->omitted_size + batch->buffers[ROWS_REPORTED].bytes.capacity +
			batch->buffers[ROWS_SUPPRESSED].bytes.capacity;
	log->memory += batch->memory;
}

static void drop_oldest(struct result_log *log)
{
	struct result_batch *batch = log->batches.items[log->first++];
	const size_t dropped = log->first, remaining = log->batches.count - dropped;

	VECTOR_FOR_EACH (result, &batch->results) {
		remote_trigger_unref(result->trigger);
		free(result->omitted);
	}
	log->memory -= batch->memory;
	VECTOR_FREE(&batch->results);
	buffer_free(&batch->buffers[ROWS_REPORTED]);
	buffer_free(&batch->buffers[ROWS_SUPPRESSED]);
	free(batch);

	log->first_unsent = max_u64(log->first_unsent, dropped);
	log->first_with_omitted = max_u64(log->first_with_omitted, dropped);
	log->first_with_suppressed = max_u64(log->first_with_suppressed, dropped);
	if (dropped < remaining)
		return;
	memmove(log->batches.items, log->batches.items + dropped, remaining * sizeof(batch));
	log->batches.count = remaining;
	log->first = 0;
	log->first_unsent -= dropped;
	log->first_with_omitted -= dropped;
	log->first_with_suppressed -= dropped;
}

static struct result_batch *get_batch(const struct result_log *log, size_t index)
{
	return index < log->batches.count ? log->batches.items[index] : NULL;
}

/* The index of the first batch that ends after this time. */
static size_t find_first_after(const struct result_log *log, uint64_t time_ns)
{
	size_t low = log->first, high = log->batches.count;

	while (low < high) {
		const size_t middle = (low + high) / 2;
		if (log->batches.items[middle]->end_ns <= time_ns)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Reports that the results of the windows that end by `end_ns` were dropped. */
static void mark_lost(struct result_log *log, uint64_t end_ns)
{
	log->lost_ns = max_u64(log->lost_ns, end_ns);
	gap_report_add(&log->gaps, GAP_BACKLOG, log->released_ns, end_ns);
}

/* Storing */

static bool store_row(struct buffer *buffer, const struct row_schema *schema, const struct row *row,
		      struct stored_row header)
{
	for (size_t capacity = TYPICAL_ROW_BYTES;; capacity = header.size) {
		struct stored_row *stored =
			(struct stored_row *)buffer_reserve(buffer, get_stored_size(capacity));
		if (!stored)
			return false;
		header.size = row ? row_encode(schema, row, stored->bytes, capacity) : 0;
		if (header.size <= capacity) {
			*stored = header;
			buffer->bytes.count += get_stored_size(header.size);
			return true;
		}
	}
}

static uint32_t get_share(const struct remote_trigger *trigger, uint64_t end_ns)
{
	return end_ns > trigger->next_from_ns ? trigger->next_share : trigger->share;
}

static void store_rows(struct result_log *log, struct result_batch *batch,
		       struct window_result *result, const struct window *window)
{
	struct remote_trigger *trigger = result->trigger;
	const uint32_t share = get_share(trigger, window->end_ns);
	bool ok = true;

	if (!row_filter_run(&trigger->filter, &trigger->set->pool->map, window, share,
			    &log->decisions)) {
		result->partial = true;
		result->cause = GAP_GROUP_MEMORY;
	}
	for (uint32_t i = 0; i < window->rows->count; i++) {
		const struct group_decision group = window_decisions_get(&log->decisions, i);

		result->suppressed_count += group.is_suppressed;
		result->suppresses_by_share |= group.is_suppressed && group.scope == POLL_SHARED;
		result->causes_poll |= !group.is_suppressed && group.scope != POLL_NONE;
		ok &= store_row(
			&batch->buffers[group.is_suppressed ? ROWS_SUPPRESSED : ROWS_REPORTED],
			trigger->schema, row_table_at(window->rows, i),
			(struct stored_row){group.fingerprint, .scope = group.scope});
	}
	if (result->omitted) {
		result->suppressed_count += result->omitted->count;
		result->suppresses_by_share |= result->omitted->has_shared_groups;
		batch->omitted_size += result->omitted->size;
	}
	VECTOR_FOR_EACH (fingerprint, &log->decisions.absent_groups)
		ok &= store_row(&batch->buffers[ROWS_REPORTED], NULL, NULL,
				(struct stored_row){.fingerprint = *fingerprint});
	if (!ok) {
		result->partial = true;
		result->cause = GAP_BACKLOG;
	}
}

static bool store_groups_of_owner(struct buffer *buffer, const struct window_result *result,
				  enum group_owner owner)
{
	const struct row_schema *schema = result->trigger->schema;
	const struct flow_key masks[] = {key_set_mask(&schema->event->per, IPV4),
					 key_set_mask(&schema->event->per, IPV6)};
	struct stored_row header = {.scope = owner == GROUP_SHARED ? POLL_SHARED : POLL_NONE};
	struct row_table rows;

	row_table_init(&rows, schema, SIZE_MAX);
	omitted_rows_merge(result->omitted, owner, &rows);

	bool ok = !rows.overflowed;

	for (uint32_t i = 0; i < rows.count; i++) {
		const struct row *row = row_table_at(&rows, i);
		const struct flow_key group = key_masked(&row->key, &masks[row->key.family]);

		header.fingerprint = group_key_fingerprint(&group, 0);
		ok &= store_row(buffer, schema, row, header);
	}
	row_table_free(&rows);
	return ok;
}

/* Encodes the omitted rows after a copy of the other suppressed ones, so that they are one range.
 */
static void store_omitted_rows(struct result_log *log, struct result_batch *batch,
			       struct window_result *result)
{
	struct buffer *buffer = &batch->buffers[ROWS_SUPPRESSED];
	const size_t old_from = result->from[ROWS_SUPPRESSED],
		     size = result->to[ROWS_SUPPRESSED] - old_from;

	if (!result->omitted)
		return;

	char *copy = result->trigger->schema ? buffer_reserve(buffer, size + 1) : NULL;

	if (copy) {
		memcpy(copy, buffer->bytes.items + old_from, size);
		result->from[ROWS_SUPPRESSED] = buffer->bytes.count;
		buffer->bytes.count += size;
	}
	result->lost_omitted = !copy || !store_groups_of_owner(buffer, result, GROUP_SHARED) ||
			       !store_groups_of_owner(buffer, result, GROUP_LOCAL);
	if (copy)
		result->to[ROWS_SUPPRESSED] = buffer->bytes.count;
	batch->omitted_size -= result->omitted->size;
	free(result->omitted);
	result->omitted = NULL;
	update_memory(log, batch);
}

/*
 * Omitted rows shrink when they are encoded. Then suppressed rows are dropped first: few are ever
 * polled, and a firing survives as partial.
 */
static void enforce_limits(struct result_log *log)
{
	const size_t limit = log->session->settings.memory ?: UPLINK_DEFAULT_MEMORY;
	struct result_batch *batch;

	while (log->memory > limit && (batch = get_batch(log, log->first_with_omitted))) {
		VECTOR_FOR_EACH (result, &batch->results)
			store_omitted_rows(log, batch, result);
		log->first_with_omitted++;
	}
	while (log->memory > limit && (batch = get_batch(log, log->first_with_suppressed))) {
		buffer_free(&batch->buffers[ROWS_SUPPRESSED]);
		batch->lost_suppressed = true;
		update_memory(log, batch);
		log->first_with_suppressed++;
	}
	while ((batch = get_batch(log, log->first)) &&
	       (log->memory > limit || batch->end_ns + HOST_RETENTION_NS < log->delivered_ns)) {
		if (batch->end_ns > log->evaluated_ns)
			mark_lost(log, batch->end_ns);
		else
			log->evicted_ns = batch->end_ns;
		drop_oldest(log);
	}
}

/* Growing the buffers incrementally would be a large part of a report's latency. */
static void reserve_like(struct result_batch *batch, const struct result_batch *last)
{
	if (!VECTOR_RESERVE(&batch->results, last->results.count))
		return;
	for (enum row_buffer kind = 0; kind < ROW_BUFFERS; kind++)
		if (last->buffers[kind].bytes.count)
			buffer_reserve(&batch->buffers[kind],
				       last->buffers[kind].bytes.count +
					       get_stored_size(TYPICAL_ROW_BYTES));
}

static struct result_batch *get_or_add_batch(struct result_log *log, uint64_t end_ns)
{
	const size_t count = log->batches.count;
	struct result_batch *batch = count > log->first ? log->batches.items[count - 1] : NULL;

	if (batch && batch->end_ns == end_ns)
		return batch;
	if (!log->session->settings.replay)
		enforce_limits(log);
	batch = calloc(1, sizeof(*batch));
	if (!batch || !VECTOR_PUSH(&log->batches, batch)) {
		free(batch);
		return NULL;
	}
	batch->end_ns = end_ns;
	if (log->batches.count > log->first + 1)
		reserve_like(batch, log->batches.items[log->batches.count - 2]);
	return batch;
}

bool result_log_filter_rows(void *remote_trigger, uint64_t start_ns, struct unmerged_rows rows,
			    struct bound_filter *filter)
{
	struct remote_trigger *trigger = remote_trigger;
	struct result_log *log = trigger->set->log;

	return row_filter_omit(&trigger->filter, &trigger->set->pool->map, start_ns,
			       get_share(trigger, start_ns + trigger->schema->event->every_ns),
			       rows, filter, &log->decisions);
}

bool result_log_add_window(void *remote_trigger, const struct window *window)
{
	struct remote_trigger *trigger = remote_trigger;
	struct result_log *log = trigger->set->log;
	struct omitted_rows *omitted = trigger->filter.omitted;

	trigger->filter.omitted = NULL;
	/* A gap of the whole host is reported once, and not for each event. */
	if (!window->rows->count && !omitted && window->cause == GAP_START &&
	    !trigger->filter.followed.count)
		return false;

	struct result_batch *batch = get_or_add_batch(log, window->end_ns);
	struct window_result result = {trigger, window->start_ns, .omitted = omitted,
				       .partial = window->partial, .cause = window->cause};

	if (!batch || !VECTOR_RESERVE(&batch->results, batch->results.count + 1)) {
		free(omitted);
		mark_lost(log, window->end_ns);
		return false;
	}
	for (enum row_buffer kind = 0; kind < ROW_BUFFERS; kind++)
		result.from[kind] = batch->buffers[kind].bytes.count;
	store_rows(log, batch, &result, window);
	for (enum row_buffer kind = 0; kind < ROW_BUFFERS; kind++)
		result.to[kind] = batch->buffers[kind].bytes.count;
	batch->results.items[batch->results.count++] = result;
	remote_trigger_ref(trigger);
	update_memory(log, batch);
	return trigger->filter.followed.count;
}

void result_log_advance(struct result_log *log, uint64_t watermark_ns)
{
	log->delivered_ns = max_u64(log->delivered_ns, min_u64(watermark_ns, NEVER));
}

/* Sending */

static int compare_fingerprints(const void *left, const void *right)
{
	return COMPARE(*(const uint32_t *)left, *(const uint32_t *)right);
}

/* One event lacks packets in [from_ns, until_ns). */
static void send_event_gap(struct result_log *log, uint32_t id, enum gap_cause cause,
			   uint64_t from_ns, uint64_t until_ns)
{
	CHANNEL_WRITE(log->session->channel, MESSAGE_EVENT_GAP, id, cause, from_ns, until_ns);
	log->needs_progress = true;
}

static bool is_in_scope(const struct stored_row *suppressed, enum poll_scope scope)
{
	return scope == POLL_ALL || (scope == POLL_SHARED && suppressed->scope == POLL_SHARED);
}

static bool is_row_due(const struct stored_row *stored, const struct window_result *result,
		       enum row_buffer kind, const struct pending_poll *poll)
{
	if (!poll)
		return kind == ROWS_REPORTED || stored->is_requested ||
		       is_in_scope(stored, result->sent_scope);
	return is_in_scope(stored, poll->scope) ||
	       (poll->count && bsearch(&stored->fingerprint, poll->fingerprints, poll->count,
				       sizeof(uint32_t), compare_fingerprints));
}

/* Adds an item of two numbers to a list for the batch's window end. */
static void send_item(struct result_log *log, const struct result_batch *batch,
		      enum message_type type, uint32_t id, uint32_t value)
{
	struct buffer *out =
		channel_begin_item(log->session->channel, type, batch->end_ns / NS_PER_MS);

	wire_put_varint(out, id);
	wire_put_varint(out, value);
}

static void send_rows(struct result_log *log, struct result_batch *batch,
		      struct window_result *result, enum row_buffer kind,
		      const struct pending_poll *poll)
{
	const uint64_t id = result->trigger->id;

	if (kind == ROWS_SUPPRESSED)
		store_omitted_rows(log, batch, result);
	if (kind == ROWS_SUPPRESSED && (batch->lost_suppressed || result->lost_omitted)) {
		if (result->suppressed_count)
			send_event_gap(log, id, GAP_BACKLOG, result->start_ns, batch->end_ns);
		return;
	}
	for (size_t offset = result->from[kind]; offset < result->to[kind];) {
		struct stored_row *stored =
			(struct stored_row *)(batch->buffers[kind].bytes.items + offset);
		struct buffer *out;

		offset += get_stored_size(stored->size);
		if (stored->sent_session == log->session->number ||
		    !is_row_due(stored, result, kind, poll))
			continue;
		stored->sent_session = log->session->number;
		stored->is_requested = kind == ROWS_SUPPRESSED;
		log->needs_progress = true;
		if (!stored->size) {
			send_item(log, batch, MESSAGE_ASK_POLL, id, stored->fingerprint);
			continue;
		}
		out = channel_begin_item(log->session->channel, MESSAGE_ROWS,
					 batch->end_ns / NS_PER_MS);
		wire_put_varint(out, ROW_ID_UNIT * id +
					     (result->partial ? ROW_FROM_PARTIAL_WINDOW : 0) +
					     (poll ? POLL_NONE : stored->scope));
		wire_put_block(out, stored->bytes, stored->size);
	}
}

static void send_batch(struct result_log *log, struct result_batch *batch)
{
	VECTOR_FOR_EACH (result, &batch->results) {
		if (!result->trigger->id)
			continue;
		if (result->cause != GAP_START)
			send_event_gap(log, result->trigger->id, result->cause, result->start_ns,
				       batch->end_ns);
		if (result->causes_poll &&
		    result->suppressed_count > MIN_LISTED_GROUPS / FINGERPRINTS_PER_ROW)
			send_item(log, batch, MESSAGE_SUPPRESSED, result->trigger->id,
				  result->suppressed_count);
		send_rows(log, batch, result, ROWS_REPORTED, NULL);
		if (result->sent_scope != POLL_NONE || result->was_polled)
			send_rows(log, batch, result, ROWS_SUPPRESSED, NULL);
	}
}

static int compare_serial(const void *serial, const void *result)
{
	return COMPARE(*(const uint64_t *)serial,
		       ((const struct window_result *)result)->trigger->serial);
}

static struct window_result *find_result(const struct result_batch *batch,
					 const struct remote_trigger *trigger)
{
	if (!batch->results.count)
		return NULL;
	return bsearch(&trigger->serial, batch->results.items, batch->results.count,
		       sizeof(struct window_result), compare_serial);
}

static void send_suppressed(struct result_log *log, size_t index, struct window_result *result)
{
	if (!result || !(result->suppresses_by_share || log->is_finished))
		return;
	result->sent_scope = log->is_finished ? POLL_ALL : POLL_SHARED;
	if (index < log->first_unsent && result->trigger->id)
		send_rows(log, get_batch(log, index), result, ROWS_SUPPRESSED, NULL);
}

void result_log_send_suppressed(struct result_log *log, const struct remote_trigger *trigger,
				uint64_t after_ns)
{
	struct result_batch *batch;

	for (size_t index = find_first_after(log, after_ns); (batch = get_batch(log, index));
	     index++) {
		if (trigger)
			send_suppressed(log, index, find_result(batch, trigger));
		for (size_t i = 0; !trigger && i < batch->results.count; i++)
			send_suppressed(log, index, &batch->results.items[i]);
	}
}

void result_log_finish(struct result_log *log)
{
	log->is_finished = true;
	result_log_send_suppressed(log, NULL, 0);
	if (log->session->settings.replay)
		log->delivered_ns = NEVER;
}

/* Marks the rows from byte `offset` on as unsent. */
static void reset_sent_rows(const struct buffer *rows, size_t offset)
{
	while (offset < rows->bytes.count) {
		struct stored_row *stored = (struct stored_row *)(rows->bytes.items + offset);

		stored->sent_session = 0;
		offset += get_stored_size(stored->size);
	}
}

void result_log_resend(struct result_log *log, uint64_t after_ns)
{
	const size_t first = find_first_after(log, after_ns);

	for (size_t index = first; index < log->first_unsent; index++)
		for (enum row_buffer kind = 0; kind < ROW_BUFFERS; kind++)
			reset_sent_rows(&log->batches.items[index]->buffers[kind], 0);
	log->first_unsent = min_u64(log->first_unsent, first);
	log->needs_progress |= log->reported_ns > after_ns;
	log->sent_ns = min_u64(log->sent_ns, round_down(after_ns, NS_PER_MS));
}

static void answer_poll(struct result_log *log, const struct pending_poll *poll)
{
	const struct remote_trigger *trigger = trigger_set_find(log->triggers, poll->id);
	struct result_batch *batch = get_batch(log, find_first_after(log, poll->end_ns - 1));
	struct window_result *result;

	if (!trigger)
		return;
	if (poll->end_ns <= max_u64(log->lost_ns, log->released_ns))
		return send_event_gap(log, poll->id, GAP_START, poll->end_ns - 1, poll->end_ns);
	if (!batch || batch->end_ns != poll->end_ns || !(result = find_result(batch, trigger)))
		return;
	result->was_polled = true;
	send_rows(log, batch, result, ROWS_SUPPRESSED, poll);
}

/* Answers the polls for windows that have been sent, and drops those for evaluated ones. */
static void answer_polls(struct result_log *log)
{
	size_t kept_count = 0;

	for (size_t i = 0; i < log->polls.count; i++) {
		const struct pending_poll poll = log->polls.items[i];
		if (poll.end_ns <= log->sent_ns) {
			answer_poll(log, &poll);
		} else if (poll.end_ns > log->released_ns) {
			log->polls.items[kept_count++] = poll;
			continue;
		}
		free(poll.fingerprints);
	}
	log->polls.count = kept_count;
}

static void handle_poll(struct result_log *log, struct wire_reader *in)
{
	const uint64_t end_ns = wire_get_window_end(in);

	log->asked_ns = max_u64(log->asked_ns, end_ns);
	while (wire_remaining(in)) {
		struct pending_poll poll = {.end_ns = end_ns,
					    .id = wire_get_bounded(in, UINT32_MAX)};

		poll.scope = wire_get_bounded(in, POLL_ALL);
		poll.count = wire_get_bounded(in, wire_remaining(in));
		poll.fingerprints = poll.count ? malloc(poll.count * sizeof(uint32_t)) : NULL;
		if (end_ns == 0 || (poll.count && !poll.fingerprints) ||
		    !VECTOR_PUSH(&log->polls, poll)) {
			free(poll.fingerprints);
			return wire_fail(in);
		}
		for (uint32_t i = 0; i < poll.count; i++)
			poll.fingerprints[i] = wire_get_bounded(in, UINT32_MAX);
		if (poll.count)
			qsort(poll.fingerprints, poll.count, sizeof(uint32_t),
			      compare_fingerprints);
	}
}

void result_log_handle_message(struct result_log *log, uint64_t type, struct wire_reader *in)
{
	if (type == MESSAGE_POLL) {
		handle_poll(log, in);
	} else if (type == MESSAGE_ASK_PROGRESS) {
		log->asked_ns = max_u64(log->asked_ns, wire_get_window_end(in));
	} else if (type == MESSAGE_BARRIER) {
		log->barrier = wire_get_varint(in);
	} else if (type == MESSAGE_RELEASE) {
		log->released_ns = wire_get_time(in);
		log->evaluated_ns = wire_get_time(in);
		while (get_batch(log, log->first) &&
		       get_batch(log, log->first)->end_ns <= log->released_ns)
			drop_oldest(log);
	} else {
		wire_fail(in);
	}
}

static void send_progress(struct result_log *log, bool has_backlog)
{
	const struct uplink_session *session = log->session;
	const uint64_t interval_ns =
		session->settings.replay ? NS_PER_MS : log->triggers->progress_interval_ns;
	const uint64_t sent_ns = log->sent_ns, reported_ns = log->reported_ns;
	const bool is_awaited = (sent_ns > reported_ns && reported_ns < log->asked_ns) ||
				(interval_ns && sent_ns / interval_ns > reported_ns / interval_ns);
	const bool is_due = session->clock.ns >= log->progress_due_ns;
	const bool sends = log->needs_progress || log->barrier != log->reported_barrier ||
			   ((is_awaited || is_due) && session_can_send(session));

	if (is_due || sends)
		log->progress_due_ns = session->clock.ns + HEARTBEAT_NS;
	if (!sends)
		return;
	gap_report_send(&log->gaps, session->channel, log->released_ns);
	CHANNEL_WRITE(session->channel, MESSAGE_PROGRESS, sent_ns / NS_PER_MS, log->barrier,
		      (has_backlog ? PROGRESS_HAS_BACKLOG : 0) |
			      (log->memory > EARLY_RELEASE_BYTES ? PROGRESS_NEEDS_RELEASE : 0));
	log->needs_progress = false;
	log->reported_ns = sent_ns;
	log->reported_barrier = log->barrier;
}

/* Returns whether every finished window has been sent. */
static bool send_batches(struct result_log *log)
{
	struct result_batch *batch;

	while ((batch = get_batch(log, log->first_unsent)) &&
	       (batch->end_ns <= log->delivered_ns || log->is_finished)) {
		if (!session_can_send(log->session))
			return false;
		send_batch(log, batch);
		log->first_unsent++;
		log->sent_ns = min_u64(batch->end_ns, log->delivered_ns);
	}
	log->sent_ns = log->delivered_ns;
	return true;
}

bool result_log_send(struct result_log *log)
{
	/* The controller accepts no rows before it knows which map they were counted by. */
	const bool all_sent = !log->triggers->sent_adopted_ns || send_batches(log);

	answer_polls(log);
	send_progress(log, !all_sent);
	return all_sent;
}

void result_log_end_session(struct result_log *log)
{
	for (size_t i = 0; i < log->polls.count; i++)
		free(log->polls.items[i].fingerprints);
	log->polls.count = 0;
	log->first_unsent = log->first;
	log->sent_ns = log->reported_ns = log->asked_ns = log->evaluated_ns = 0;
	log->barrier = log->reported_barrier = log->progress_due_ns = 0;
	gap_report_end_session(&log->gaps);
}

void result_log_clear(struct result_log *log)
{
	while (get_batch(log, log->first))
		drop_oldest(log);
}

void result_log_free(struct result_log *log)
{
	result_log_end_session(log);
	result_log_clear(log);
	gap_report_free(&log->gaps);
	VECTOR_FREE(&log->batches);
	VECTOR_FREE(&log->polls);
	VECTOR_FREE(&log->decisions.groups);
	VECTOR_FREE(&log->decisions.owners);
	VECTOR_FREE(&log->decisions.group_owners);
	VECTOR_FREE(&log->decisions.absent_groups);
}

/* Moving results between logs */

/* Returns NULL when memory runs out. */
static struct result_batch *get_or_insert_batch(struct result_log *log, uint64_t end_ns)
{
	const size_t index = find_first_after(log, end_ns - 1);
	struct result_batch *batch = get_batch(log, index);

	if (batch && batch->end_ns == end_ns)
		return batch;
	if (!VECTOR_RESERVE(&log->batches, log->batches.count + 1) ||
	    !(batch = calloc(1, sizeof(*batch))))
		return NULL;
	batch->end_ns = end_ns;
	memmove(log->batches.items + index + 1, log->batches.items + index,
		(log->batches.count++ - index) * sizeof(batch));
	log->first_with_omitted = min_u64(log->first_with_omitted, index);
	log->first_with_suppressed = min_u64(log->first_with_suppressed, index);
	return log->batches.items[index] = batch;
}

/* Returns false when memory runs out. */
static bool copy_result(struct result_batch *batch, const struct result_batch *source,
			struct window_result result)
{
	for (enum row_buffer kind = 0; kind < ROW_BUFFERS; kind++) {
		struct buffer *rows = &batch->buffers[kind];
		const size_t start = rows->bytes.count, size = result.to[kind] - result.from[kind];

		if (kind == ROWS_SUPPRESSED && size && source->lost_suppressed)
			batch->lost_suppressed = true;
		else if (size)
			buffer_append(rows, source->buffers[kind].bytes.items + result.from[kind],
				      size);
		if (rows->failed)
			return false;
		reset_sent_rows(rows, start);
		result.from[kind] = start;
		result.to[kind] = start + size;
	}
	return VECTOR_PUSH(&batch->results, result);
}

static int compare_results(const void *left, const void *right)
{
	return compare_serial(&((const struct window_result *)left)->trigger->serial, right);
}

static void adopt_batch(struct result_log *log, struct result_log *source_log,
			struct result_batch *source)
{
	struct result_batch *batch = NULL;
	size_t kept_count = 0;

	VECTOR_FOR_EACH (result, &source->results) {
		if (result->trigger->set != log->triggers) {
			source->results.items[kept_count++] = *result;
			continue;
		}

		const size_t omitted_size = result->omitted ? result->omitted->size : 0;

		source->omitted_size -= omitted_size;
		batch = batch ?: get_or_insert_batch(log, source->end_ns);
		if (!batch || !copy_result(batch, source, *result)) {
			mark_lost(log, source->end_ns);
			remote_trigger_unref(result->trigger);
			free(result->omitted);
		} else {
			batch->omitted_size += omitted_size;
		}
	}
	source->results.count = kept_count;
	update_memory(source_log, source);
	if (!batch || !batch->results.count)
		return;
	qsort(batch->results.items, batch->results.count, sizeof(struct window_result),
	      compare_results);
	update_memory(log, batch);
}

void result_log_adopt(struct result_log *log, struct result_log *source)
{
	for (size_t index = source->first; index < source->batches.count; index++)
		adopt_batch(log, source, source->batches.items[index]);
}
