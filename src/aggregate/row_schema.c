#include "aggregate/row_schema.h"

#include "aggregate/program.h"

static const void *append_copy(char **end, const void *bytes, size_t size)
{
	void *copy = size ? memcpy(*end, bytes, size) : NULL;

	*end += size;
	return copy;
}

/* A schema is one allocation and omits the instructions, since most events are idle. */
static struct row_schema *extract_schema(struct eval_program *program)
{
	const size_t measures_size = program->measures.count * sizeof(struct measure);
	const size_t thresholds_size = program->thresholds.count * sizeof(struct threshold);
	const size_t bounds_size = program->bounds.count * sizeof(struct group_bound);
	const size_t cells_size = program->cell_count * sizeof(union cell);
	struct row_schema *schema = malloc(sizeof(*schema) + measures_size + thresholds_size +
					   bounds_size + cells_size);

	if (!schema)
		return NULL;
	*schema = (struct row_schema){
		.event = event_ref(program->event),
		.keys = program->keys,
		.masks = {key_set_mask(&program->keys, IPV4), key_set_mask(&program->keys, IPV6)},
		.keyed = program->keys.fields & ~FIELD_BIT(HOST),
		.reads_flow_key = program->keys.fields & (FLOW_FIELDS | ROLE_FIELDS),
		.measure_count = program->measures.count,
		.presence_count = program->presence_count,
		.cell_count = program->cell_count,
		.threshold_count = program->thresholds.count,
		.bound_count = program->bounds.count,
		.are_bounds_gates = program->are_bounds_gates,
		.is_threshold_only = program_is_threshold_only(program),
		.is_split = program->gates.count && !(program->event->per.fields & TRUMPET_HOST),
		.is_decided_by_owner = program->is_decided_by_owner,
		.tests_empty_window = program->tests_empty_window,
		.tests_ratio = program->tests_ratio,
		.fires_if_incomplete = program->fires_if_incomplete,
		.spans_groups = program->roots.count > 1 || program->event->top,
		.max_lag = min_u64(program->prev_depth, MAX_LAG),
		.guards = program->guards,
	};
	for (size_t i = 0; i < program->levels.count; i++)
		schema->has_history |= program->levels.items[i]->history.count > 0;
	while (schema->sum_count < schema->measure_count &&
	       program->measures.items[schema->sum_count].kind <= MEASURE_SUM)
		schema->sum_count++;
	program->guards = (struct arena){0};

	char *end = (char *)(schema + 1);
	schema->thresholds = append_copy(&end, program->thresholds.items, thresholds_size);
	schema->bounds = append_copy(&end, program->bounds.items, bounds_size);
	schema->initial_cells = append_copy(&end, program->groups->initial_cells.items, cells_size);
	schema->measures = append_copy(&end, program->measures.items, measures_size);
	return schema;
}

struct row_schema *row_schema_new(const struct event_def *event)
{
	struct eval_program program;
	struct row_schema *schema =
		program_compile(&program, event) ? extract_schema(&program) : NULL;

	program_free(&program);
	return schema;
}

void row_schema_free(struct row_schema *schema)
{
	if (!schema)
		return;
	event_unref(schema->event);
	arena_free(&schema->guards);
	free(schema);
}
