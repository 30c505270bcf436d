/* Evaluates a window, and lists the reporting and the missing hosts of each firing. */
#include "controller/controller_state.h"

/* The state of one evaluation of one row table. */
struct firing_context {
	struct controller *controller;
	struct global_event *event;
	const struct pending_window *pending; /* NULL for an empty window */
	uint64_t end_ns;

	struct coverage *coverages[MAX_LAG + 1]; /* valid for the lags in gaps.lag_mask */
	struct window_gaps gaps;
	uint8_t extra_flags;	    /* group gap flags that apply to every group */
	bool excludes_partial_rows; /* the rows are the window's `complete_rows` */
	bool records_groups;	    /* this window may be evaluated again */
	bool has_fired;

	/* If rows are subgroups: each group's first row, and each row's successor in its group. */
	bool has_groups;
	struct row_table groups;
	VECTOR(uint32_t) next_row;
};

/* Host names */

static const char *get_host_name(void *user, uint32_t id)
{
	const struct remote_host *host =
		host_table_find_by_id(((const struct firing_context *)user)->controller, id);

	return host ? host->name : NULL;
}

static void index_rows_by_group(struct firing_context *context)
{
	static const union cell no_row = {NO_ROW};
	const struct row_table *rows = &context->pending->rows;
	const struct key_set *keys = &context->event->schema->event->per;

	context->has_groups = true;
	row_table_init_raw(&context->groups, &no_row, 1,
			   context->controller->settings.group_memory);
	row_table_set_fields(&context->groups, keys->fields);
	if (!VECTOR_RESERVE(&context->next_row, rows->count))
		return;
	for (uint32_t i = 0; i < rows->count; i++) {
		struct group_key storage;
		const struct flow_key *key = group_key_project(
			&storage, keys, &row_table_at(rows, i)->key, rows->extended_fields);
		struct row *group = row_table_upsert(&context->groups, key,
						     row_table_hash(&context->groups, key));

		if (group) {
			context->next_row.items[i] = (uint32_t)group->cells[0].number;
			group->cells[0].number = i;
		}
	}
}

static void add_row_hosts(struct firing_context *context, uint32_t row_index)
{
	const struct pending_window *pending = context->pending;
	struct controller *controller = context->controller;

	for (uint32_t next = pending->first_contribution.items[row_index]; next != NO_ROW;
	     next = pending->contributions.items[next].next) {
		const struct contribution *contribution = &pending->contributions.items[next];
		struct remote_host *host = host_table_find_by_id(controller, contribution->host_id);

		if (host && host->visit_id != controller->visit_id &&
		    !(contribution->is_partial && context->excludes_partial_rows) &&
		    VECTOR_PUSH(&controller->names, host->name))
			host->visit_id = controller->visit_id;
	}
}

static void add_group_hosts(struct firing_context *context, const struct flow_key *group)
{
	const struct row_table *rows = &context->pending->rows;
	const struct key_set *per = &context->event->schema->event->per,
			     *keys = &context->event->schema->keys;
	const bool rows_are_groups = !memcmp(per, keys, offsetof(struct key_set, hide_zero_tags));

	if (!rows_are_groups && !context->has_groups)
		index_rows_by_group(context);

	const struct row *row =
		row_table_find(rows_are_groups ? rows : &context->groups, group,
			       group_key_hash(group, group_key_count_words(per->fields)));
	if (row && rows_are_groups)
		add_row_hosts(context, ((const char *)row - rows->bytes) / rows->row_size);
	for (uint32_t i = row && !rows_are_groups ? (uint32_t)row->cells[0].number : NO_ROW;
	     i != NO_ROW; i = context->next_row.items[i])
		add_row_hosts(context, i);
}

static int compare_names(const void *a, const void *b)
{
	return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

/* Returns an array that is never NULL. */
static const char *const *sort_names(name_list *names)
{
	static const char *const no_names[] = {NULL};

	if (names->count > 1)
		qsort(names->items, names->count, sizeof(char *), compare_names);
	return names->items ?: no_names;
}

static void set_missing_hosts(struct firing_context *context, const struct flow_key *group,
			      struct trumpet_firing *firing)
{
	struct controller *controller = context->controller;
	const struct global_event *event = context->event;

	controller->visit_id++;
	controller->missing_names.count = 0;
	for (uint64_t lags = context->gaps.lag_mask; lags; lags &= lags - 1) {
		const struct coverage *coverage = context->coverages[__builtin_ctzll(lags)];

		firing->partial |= coverage_list_missing_hosts(coverage, controller, event,
							       &event->schema->event->per, group);
		if (event->schema->spans_groups)
			firing->partial |= coverage_list_missing_hosts(coverage, controller, event,
								       &(struct key_set){0},
								       &(struct flow_key){0});
	}
	firing->missing_host_count = controller->missing_names.count;
	firing->missing_hosts = sort_names(&controller->missing_names);
}

/* Fired groups, which keep a second evaluation of a window from repeating a firing */

enum { MAX_FIRED_GROUP_BYTES = 32 << 20 };

/* Hashes `end_ns` and the extension into the addresses. A collision can only suppress a late
 * firing. */
static struct flow_key make_fired_key(const struct flow_key *group, uint32_t fields,
				      uint64_t end_ns)
{
	uint64_t mixed = end_ns * HASH_GOLDEN_RATIO;
	struct flow_key key = *group;

	for (uint32_t count = group_key_count_words(fields); count; count--)
		mixed = hash_fold(mixed ^ *group_key_get_extension(group, count),
				  HASH_GOLDEN_RATIO);
	key.src ^= (u128)mixed << 64;
	key.dst ^= (u128)group->family << 64 | mixed;
	key.family = IPV6;
	return key;
}

/* Returns false if the group has already fired in this window. */
static bool record_fired_group(struct firing_context *context, const struct flow_key *group)
{
	struct global_event *event = context->event;

	context->has_fired = true;
	if (!context->records_groups) {
		event->late_floor_ns = context->end_ns;
		return true;
	}

	const struct flow_key key =
		make_fired_key(group, event->schema->event->per.fields, context->end_ns);
	struct row *row = scalar_table_ensure(&event->fired_groups, MAX_FIRED_GROUP_BYTES)
				  ? row_table_upsert(event->fired_groups, &key, row_key_hash(&key))
				  : NULL;

	if (!row) {
		event->late_floor_ns = max_u64(event->late_floor_ns, context->end_ns);
		return true;
	}
	if (row->cells[0].number)
		return false;

	const uint64_t end_ms = context->end_ns / NS_PER_MS;

	row->cells[0].number = (double)end_ms;
	return true;
}

static bool is_after_floor(const struct row *row, const void *event)
{
	const uint64_t floor_ms = ((const struct global_event *)event)->late_floor_ns / NS_PER_MS;

	return row->cells[0].number > (double)floor_ms;
}

void firing_expire_groups(struct global_event *event, uint64_t floor_ns)
{
	event->late_floor_ns = max_u64(event->late_floor_ns, floor_ns);
	if (!event->fired_groups)
		return;
	row_table_retain(event->fired_groups, is_after_floor, event);
	if (!event->fired_groups->count)
		optional_table_free(&event->fired_groups);
}

/* Evaluation */

static void on_firing(void *user, const struct event_def *def, const struct flow_key *group,
		      struct trumpet_firing *firing)
{
	struct firing_context *context = user;
	struct controller *controller = context->controller;
	const struct controller_callbacks *callbacks = &controller->callbacks;
	struct trumpet_attribute attributes[FIRING_MAX_ATTRIBUTES];

	/* With `keep`, a group may outlive its host. */
	if (context->event->is_removed ||
	    (def->per.fields & TRUMPET_HOST && !host_table_find_by_id(controller, group->host)) ||
	    !record_fired_group(context, group) ||
	    incidents_is_instance_expired(controller->incidents, def, firing->start_ns))
		return;
	controller->visit_id++;
	controller->names.count = 0;
	if (context->pending)
		add_group_hosts(context, group);
	firing->host_count = controller->names.count;
	firing->hosts = sort_names(&controller->names);
	firing->partial |= context->gaps.is_stateless;
	if (context->gaps.lag_mask)
		set_missing_hosts(context, group, firing);
	inventory_timeline_describe_firing(&controller->inventory.timeline, def, group, firing,
					   attributes);
	if (context->event->query)
		return context->event->query->on_firing(context->event->query->user, firing);
	if (callbacks->on_firing)
		callbacks->on_firing(callbacks->user, def, firing);

	const uint64_t evaluated_ns = context->event->evaluated_ns;
	const uint64_t incident_id =
		incidents_add_firing(controller->incidents, def, group, firing, evaluated_ns);

	if (callbacks->on_firing_tracked)
		callbacks->on_firing_tracked(callbacks->user, firing, incident_id,
					     evaluated_ns != firing->start_ns);
}

static uint8_t classify_group(void *user, uint32_t lag, const struct key_set *keys,
			      const struct flow_key *key)
{
	struct firing_context *context = user;
	const uint8_t flags = coverage_classify(context->coverages[lag], context->controller,
						context->event, keys, key);

	if (!context->gaps.is_stateless)
		return flags;
	/* A ratio over some hosts' rows is valid only for a group that no other host counts. */
	return GROUP_LACKS_HOSTS | context->extra_flags | (flags ? GROUP_LACKS_PACKETS : 0);
}

static struct window_outcome evaluate_rows(struct firing_context *context,
					   const struct window *window)
{
	context->gaps.classify = classify_group;
	context->gaps.user = context;
	return evaluator_run(context->event->evaluator, window,
			     context->gaps.lag_mask ? &context->gaps : NULL,
			     &(struct firing_sink){on_firing, get_host_name, context,
						   context->controller->replay_span});
}

/* Leaves `coverages` uninitialised, since only the elements in `lag_mask` are read. */
static void init_context(struct firing_context *context, struct controller *controller,
			 struct global_event *event, const struct pending_window *pending,
			 uint64_t end_ns)
{
	memset(&context->gaps, 0, sizeof(*context) - offsetof(struct firing_context, gaps));
	context->controller = controller;
	context->event = event;
	context->pending = pending;
	context->end_ns = end_ns;
}

static void free_context(struct firing_context *context)
{
	if (context->has_groups)
		row_table_free(&context->groups);
	VECTOR_FREE(&context->next_row);
}

static void add_coverage(struct firing_context *context, uint64_t lag, struct coverage *coverage)
{
	context->coverages[lag] = coverage;
	context->gaps.lag_mask |= UINT64_C(1) << lag;
}

bool firing_evaluate_window(struct controller *controller, struct global_event *event,
			    const struct pending_window *pending, struct coverage *coverage,
			    struct window window)
{
	const struct row_table *complete_rows = pending ? pending->complete_rows : NULL;
	struct firing_context context;

	init_context(&context, controller, event, pending, window.end_ns);
	if (coverage)
		add_coverage(&context, 0, coverage);
	VECTOR_FOR_EACH (earlier, &event->recent_coverages) {
		const uint64_t lag = (window.start_ns - earlier->start_ns) / event->every_ns;

		if (!lag || lag > event->schema->max_lag)
			continue;
		coverage_add_later_changes(earlier, &controller->address_map);
		add_coverage(&context, lag, earlier);
	}

	/* `complete_rows` omits partial windows, whose rows can still cross a threshold. */
	const bool evaluates_twice =
		complete_rows && coverage && event->schema->fires_if_incomplete;

	context.excludes_partial_rows = complete_rows;
	context.records_groups = evaluates_twice || (coverage && coverage->expects_late_rows);
	window.rows = complete_rows ?: pending ? &pending->rows : NULL;
	window.partial |= coverage && coverage->is_unknown;

	bool has_overflowed = evaluate_rows(&context, &window).has_overflowed;

	if (evaluates_twice && !event->is_removed) {
		context.excludes_partial_rows = false;
		context.gaps = (struct window_gaps){.lag_mask = 1, .is_stateless = true};
		context.extra_flags = GROUP_LACKS_PACKETS;
		window.rows = &pending->rows;
		has_overflowed |= evaluate_rows(&context, &window).has_overflowed;
	}
	if (has_overflowed) {
		global_event_add_partial(event, NO_HOST, window.start_ns, window.end_ns);
		global_event_report_gap(controller, event, "", GAP_GROUP_MEMORY, window.start_ns,
					window.end_ns);
	}
	free_context(&context);
	return context.has_fired;
}

void firing_evaluate_late_window(struct controller *controller, struct global_event *event,
				 const struct pending_window *pending)
{
	struct firing_context context;
	struct coverage coverage = {0};

	init_context(&context, controller, event, pending, pending->end_ns);
	context.gaps.is_stateless = context.records_groups = true;
	context.extra_flags = event->schema->spans_groups ? GROUP_LACKS_PACKETS : 0;
	controller->visit_id++;
	VECTOR_FOR_EACH (contribution, &pending->contributions) {
		struct remote_host *host = host_table_find_by_id(controller, contribution->host_id);

		if (host)
			host->visit_id = controller->visit_id;
		context.extra_flags |= contribution->is_partial ? GROUP_LACKS_PACKETS : 0;
	}
	coverage_build_for_late_rows(&coverage, controller, event, pending->end_ns);
	add_coverage(&context, 0, &coverage);
	evaluate_rows(&context,
		      &(struct window){coverage.start_ns, coverage.end_ns, .rows = &pending->rows});
	if (context.has_fired)
		event_state_add_late_firing(controller, event);
	coverage_free(&coverage);
	free_context(&context);
}
