/* A host's triggers, and the plan versions that carry them to its cores. */
#include <errno.h>

#include "host/rollup.h"
#include "language/sets.h"

/* Initialises the trigger's hot part from its schema. Returns whether the trigger is inline. */
static bool init_hot(struct trigger *trigger)
{
	const struct row_schema *schema = trigger->schema;
	const bool is_inline = !schema->keyed && schema->sum_count == schema->cell_count &&
			       schema->cell_count <= INLINE_CELLS;

	for (uint32_t i = 0; i < schema->measure_count; i++)
		trigger->hot->reads_flow_state |=
			!!(measure_op_compile(&schema->measures[i]).read_mask &
			   (VARS_FLOW_STATE | VARS_TRANSACTION));
	trigger->hot->due_threshold = -INFINITY;
	if (is_inline && trigger->handler.skips_below_threshold && schema->threshold_count == 1) {
		const struct threshold *threshold = schema->thresholds;
		const float rounded = (float)threshold->bound;
		const bool passes = threshold->inclusive ? rounded >= threshold->bound
							 : rounded > threshold->bound;

		trigger->hot->is_swapped = threshold->cell;
		trigger->hot->due_threshold = passes ? nextafterf(rounded, -INFINITY) : rounded;
	}
	return is_inline;
}

static void release_hot(struct host *host, struct trigger_hot *hot)
{
	hot->next_free = host->free_hot;
	host->free_hot = hot;
}

static bool reserve_hot(struct host *host)
{
	struct hot_page *page =
		host->free_hot ? NULL : aligned_alloc(HOT_PAGE_BYTES, HOT_PAGE_BYTES);

	if (!page)
		return host->free_hot;
	page->next = host->hot_pages;
	host->hot_pages = page;
	for (size_t i = HOT_PER_PAGE; i-- > 0;)
		release_hot(host, &page->entries[i]);
	return true;
}

struct trigger *host_add_trigger(struct host *host, const struct event_def *event,
				 const struct window_handler *handler)
{
	struct trigger *trigger = reserve_hot(host) ? malloc(sizeof(*trigger)) : NULL;

	if (!trigger)
		return NULL;
	*trigger = (struct trigger){.hot = host->free_hot,
				    .references = 1,
				    .serial = host->next_serial,
				    .complete_from_ns = NEVER,
				    .schema = row_schema_new(event),
				    .handler = *handler};
	host->free_hot = trigger->hot->next_free;
	*trigger->hot = (struct trigger_hot){0};
	*get_trigger_slot(trigger->hot) = trigger;
	if (!trigger->schema ||
	    !(init_hot(trigger) || shared_rows_create(trigger, host->settings.group_memory)) ||
	    !interval_group_join(host, trigger)) {
		shared_rows_leave(trigger);
		release_hot(host, trigger->hot);
		row_schema_free(trigger->schema);
		free(trigger);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&host->triggers, trigger, in_host);
	host->next_serial++;
	return trigger;
}

const struct row_schema *trigger_get_schema(const struct trigger *trigger)
{
	return trigger->schema;
}

void trigger_release(struct host *host, struct trigger *trigger)
{
	if (--trigger->references || trigger->hot->is_due)
		return;
	host->trigger_count--;
	trigger->hot->group->trigger_count--;
	release_hot(host, trigger->hot);
	shared_rows_leave(trigger);
	row_schema_free(trigger->schema);
	free(trigger);
}

void host_remove_trigger(struct host *host, struct trigger *trigger)
{
	trigger->is_removed = true;
	TAILQ_REMOVE(&host->triggers, trigger, in_host);
	interval_group_leave(trigger);
	trigger_release(host, trigger);
}

const struct owner_sets *host_get_owners(const struct host *host)
{
	return &host->owners;
}

void host_exclude_overlay_addresses(struct host *host)
{
	host->excludes_overlay_addresses = true;
}

bool host_excludes_overlay_addresses(const struct host *host)
{
	return host->excludes_overlay_addresses;
}

int host_set_owners(struct host *host, const struct owner_sets *owners)
{
	struct owner_sets copy;
	struct arena arena = {0};

	if (!owner_sets_copy(&copy, owners, &arena)) {
		arena_free(&arena);
		return -ENOMEM;
	}
	arena_free(&host->owner_arena);
	host->owner_arena = arena;
	host->owners = copy;
	return 0;
}

uint16_t host_get_plan_version(const struct host *host)
{
	return host->version->plan.version;
}

/* Plan versions */

static void release_version(struct host *host, struct plan_version *version)
{
	if (!version || --version->references)
		return;
	rollups_free(host, version);
	LIST_REMOVE(version, in_host);
	for (struct trigger **trigger = version->triggers; *trigger; trigger++)
		trigger_release(host, *trigger);
	plan_free(&version->plan);
	arena_free(&version->arena);
	free(version);
}

static struct plan_version *create_version(struct host *host)
{
	struct plan_version *version =
		calloc(1, sizeof(*version) + (host->trigger_count + 1) * sizeof(struct trigger *));
	struct plan_event *events = calloc(host->trigger_count + 1, sizeof(*events));
	uint32_t count = 0;
	struct trigger *trigger;

	if (!version || !events) {
		free(version);
		free(events);
		return NULL;
	}
	version->references = 1;
	LIST_INSERT_HEAD(&host->versions, version, in_host);
	version->next_serial = host->next_serial;
	TAILQ_FOREACH (trigger, &host->triggers, in_host) {
		trigger->references++;
		version->triggers[count] = trigger;
		events[count++] =
			(struct plan_event){.schema = trigger->schema,
					    .by_owner = trigger->handler.by_owner,
					    .logs_packets = trigger->handler.logs_packets};
	}

	int rc = plan_build(&version->plan, events, count, &host->owners);

	free(events);
	if (!rc && plan_needs_transactions(&version->plan) && !host->transactions &&
	    !(host->transactions = transaction_table_new(
		      host->settings.replay || host->settings.lazy_paging ? PAGES_SMALL
									  : PAGES_RESIDENT)))
		rc = -ENOMEM;
	if (!rc) {
		version->plan.version = (uint16_t)++host->version_count;
		version->plan.host_name = host->name;
		version->plan.transactions = host->transactions;
		shared_rows_assign(version, host->version ? host->version->next_serial : 0);
		if (rollups_build(host, version))
			return version;
	}
	release_version(host, version);
	return NULL;
}

void plan_ref_free(struct host *host, struct plan_ref *ref)
{
	if (ref)
		release_version(host, ref->version);
	free(ref);
}

bool core_reader_offer_plan(struct host *host, struct core_reader *reader)
{
	const struct plan *plan = &host->version->plan;
	const size_t word_count = next_multiple(2 * (size_t)plan->rule_count + plan->op_count, 2);
	const size_t attribute_count =
		plan->attributes.subjects.count +
		(size_t)plan->attributes.measured_count * reader->core->classes.capacity;
	const size_t size = sizeof(struct plan_ref) + word_count * sizeof(uint32_t) +
			    attribute_count * sizeof(struct symbol *);
	struct plan_ref *ref = malloc(size);
	struct core_shared *shared = &reader->core->shared;

	if (!ref)
		return false;
	/* Unlike calloc, this faults the pages in now, and not on the polling core. */
	explicit_bzero(ref, size);
	ref->version = host->version;
	ref->version->references++;

	const struct symbol **attributes = (const struct symbol **)(ref->words + word_count);

	ref->core_plan = (struct core_plan){plan,
					    ref->words,
					    ref->words + 2 * (size_t)plan->rule_count,
					    ref->words + plan->rule_count,
					    attributes,
					    attributes + plan->attributes.subjects.count};
	counter_set(&shared->plan_from_ns, host->version_from_ns);
	plan_ref_free(host,
		      (struct plan_ref *)atomic_exchange(&shared->pending_plan, &ref->core_plan));
	return true;
}

/* Triggers with serials in [first_serial, end_serial) have missed the packets before `time_ns`. */
static void start_triggers(struct host *host, uint64_t first_serial, uint64_t end_serial,
			   uint64_t time_ns)
{
	struct trigger *trigger;

	TAILQ_FOREACH_REVERSE (trigger, &host->triggers, trigger_queue, in_host) {
		if (trigger->serial < first_serial)
			break;
		if (trigger->serial >= end_serial)
			continue;
		if (trigger->complete_from_ns == NEVER || trigger->complete_from_ns < time_ns)
			trigger->complete_from_ns = time_ns;
		trigger->hot->is_requested |=
			(trigger->handler.needs_empty_window &&
			 trigger->schema->tests_empty_window) ||
			(!trigger->handler.skips_empty_gaps &&
			 trigger->complete_from_ns > trigger->hot->group->start_ns);
		if (trigger->hot->is_requested)
			trigger_mark_due(trigger->hot);
	}
}

int host_commit(struct host *host, uint64_t from_ns)
{
	struct plan_version *const old = host->version, *const version = create_version(host);
	const uint64_t now_ns = host_get_time(host);
	bool offered = true;

	if (!version)
		return -ENOMEM;
	host->version = version;
	host->version_from_ns = max_u64(host->version_from_ns, from_ns);
	for (size_t i = 0; i < host->readers.count; i++)
		offered &= core_reader_offer_plan(host, host->readers.items[i]);
	/* A replay's core reports exactly what it had seen when it adopts the plan. */
	start_triggers(host, old ? old->next_serial : 0, version->next_serial,
		       !offered ? NEVER - 1
				: max_u64(host->version_from_ns, host->settings.replay
									 ? host->delivered_ns
								 : now_ns ? now_ns + 1
									  : 0));
	release_version(host, old);
	return offered ? 0 : -ENOMEM;
}

void core_reader_switch_plan(struct host *host, struct core_reader *reader,
			     const struct interval_record *record)
{
	struct plan_ref *const ref = (struct plan_ref *)record->core_plan;

	if (reader->plan_ref && record->header.first_ns)
		start_triggers(host, reader->plan_ref->version->next_serial,
			       ref->version->next_serial, record->header.first_ns);
	core_reader_drop_classes(reader);
	plan_ref_free(host, reader->plan_ref);
	reader->plan_ref = ref;
}

void triggers_free(struct host *host)
{
	release_version(host, host->version);
	for (struct trigger *next, *trigger = TAILQ_FIRST(&host->triggers); trigger;
	     trigger = next) {
		next = TAILQ_NEXT(trigger, in_host);
		host_remove_trigger(host, trigger);
	}
	arena_free(&host->owner_arena);
}
