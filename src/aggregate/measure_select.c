/* Chooses the measures behind each aggregate over packets, and what feeds them. */
#include "aggregate/program.h"

#define BIT(variable) (1U << (variable))

enum {
	ALWAYS_DEFINED = BIT(VAR_HANDSHAKE_TIME) - 1,
};

static uint32_t get_variables(const struct expr *expr)
{
	return expr ? expr->variables : 0;
}

/* In an expression that also reads the packet, `rwnd` is the latest advertised window. */
static uint8_t get_source(const struct expr *value, const struct expr *guard)
{
	const uint32_t variables = get_variables(value) | get_variables(guard);

	return variables & BIT(VAR_RTT) || variables == BIT(VAR_RWND) ? FROM_ACK : FROM_PACKET;
}

static bool is_always_defined(const struct expr *expr)
{
	if (!expr)
		return true;
	if (expr->kind == EXPR_DIVIDE && (expr->right->kind != EXPR_NUMBER || !expr->right->number))
		return false;
	if (expr->kind == EXPR_NUMBER)
		return !isnan(expr->number);
	return !(expr->variables & ~ALWAYS_DEFINED) && !(expr->fields & NULLABLE_FIELDS) &&
	       is_always_defined(expr->left) && is_always_defined(expr->right);
}

/* `second_scale` is the value of one second: 1, or NS_PER_S. */
static bool is_integer(const struct expr *expr, double second_scale)
{
	if (!expr || expr->is_condition)
		return true;
	if (expr->kind == EXPR_NUMBER) {
		const double scale = expr->unit.seconds == 1 ? second_scale : 1;

		return expr->number == nearbyint(expr->number * scale) / scale;
	}
	if (expr->kind == EXPR_VARIABLE)
		return !expr->unit.seconds || second_scale == NS_PER_S;
	return expr->kind != EXPR_DIVIDE && is_integer(expr->left, second_scale) &&
	       is_integer(expr->right, second_scale);
}

static bool is_time(const struct expr *expr)
{
	return expr && expr->unit.seconds == 1 && !expr->unit.bytes && !expr->unit.packets;
}

/* Adds the measure unless the program has it, lists it in `level`, and returns its first cell. */
static uint32_t add_measure(struct eval_program *program, struct group_level *level,
			    struct measure measure)
{
	uint32_t index = 0;

	for (; index < program->measures.count; index++) {
		const struct measure *existing = &program->measures.items[index];

		if (existing->kind == measure.kind && existing->sources == measure.sources &&
		    expr_equal(existing->value, measure.value) &&
		    expr_equal(existing->guard, measure.guard))
			break;
	}
	if (index == program->measures.count) {
		measure.cell = program->cell_count;
		program->cell_count += measure_cell_count(measure.kind);
		PROGRAM_PUSH(program, &program->measures, measure);
	}
	if (program->out_of_memory)
		return 0;

	bool is_listed = !level;
	program->measures.items[index].is_presence_only &= measure.is_presence_only;
	for (size_t i = 0; !is_listed && i < level->measures.count; i++)
		is_listed = level->measures.items[i] == index;
	if (!is_listed)
		PROGRAM_PUSH(program, &level->measures, index);
	return program->measures.items[index].cell;
}

/* Returns `guard and condition`, where `guard` is the event's. */
static const struct expr *combine_guard(struct eval_program *program, const struct expr *condition)
{
	const struct expr *guard = program->event->guard;

	if (!guard)
		return condition;
	struct expr *conjunction = ARENA_NEW(&program->guards, struct expr, 1);
	if (!conjunction) {
		program->out_of_memory = true;
		return NULL;
	}
	*conjunction = (struct expr){
		.kind = EXPR_AND,
		.is_condition = true,
		.fields = guard->fields | condition->fields,
		.variables = guard->variables | condition->variables,
		.hash = hash_pair(guard->hash, condition->hash),
		.left = guard,
		.right = condition,
	};
	return conjunction;
}

/* Counts the samples of a value, which is as cheap as count() where it is always defined. */
static struct measure make_count_measure(const struct expr *value, const struct expr *guard)
{
	return (struct measure){
		.kind = MEASURE_COUNT,
		.sources = get_source(value, guard),
		.value = is_always_defined(value) ? NULL : value,
		.guard = guard,
	};
}

static struct measure make_main_measure(struct eval_program *program,
					enum aggregate_function function, const struct expr *value)
{
	const struct expr *guard = program->event->guard;
	struct measure measure = {function_get_measure(function), get_source(value, guard), value,
				  .guard = guard};

	if (measure.kind > MEASURE_WIDE_SUM)
		return measure;
	if (value && value->is_condition)
		return make_count_measure(NULL, combine_guard(program, value));
	if (!value || function == FN_COUNT)
		return make_count_measure(value, guard);
	measure.in_nanoseconds = is_time(value);
	measure.is_integer = is_integer(value, measure.in_nanoseconds ? NS_PER_S : 1);
	if (measure.in_nanoseconds || measure.is_integer)
		measure.kind = MEASURE_SUM;
	return measure;
}

struct statistic program_add_aggregate(struct eval_program *program, struct group_level *level,
				       const struct expr *aggregate)
{
	const enum aggregate_function function = aggregate ? aggregate->function : FN_COUNT;
	const struct expr *value = aggregate ? aggregate->left : NULL;
	const struct expr *guard = program->event->guard;
	const struct measure measure = make_main_measure(program, function, value);
	struct statistic statistic = {
		.function = function,
		.kind = measure.kind,
		.in_nanoseconds = measure.in_nanoseconds,
		.value = add_measure(program, level, measure),
		.fraction = aggregate ? aggregate->number : 0,
	};

	if (function_needs_count(function))
		statistic.count = add_measure(program, level, make_count_measure(value, guard));
	if (function == FN_STDDEV)
		statistic.auxiliary =
			add_measure(program, level,
				    (struct measure){MEASURE_SQUARES, measure.sources, value, guard,
						     .in_nanoseconds = measure.in_nanoseconds,
						     .is_integer = measure.is_integer});
	return statistic;
}

uint32_t program_add_flow_state(struct eval_program *program, struct group_level *level,
				const struct expr *variable)
{
	const uint8_t sources = FROM_PACKET | (variable->variable == VAR_SEQ ? 0 : FROM_ACK);

	return add_measure(program, level,
			   (struct measure){MEASURE_LATEST, sources, variable,
					    .guard = program->event->guard});
}

static const struct expr *find_variable(const struct expr *expr, enum packet_variable variable)
{
	if (!(get_variables(expr) & BIT(variable)))
		return NULL;
	if (expr->kind == EXPR_VARIABLE)
		return expr;
	return find_variable(get_variables(expr->left) & BIT(variable) ? expr->left : expr->right,
			     variable);
}

static void add_presence_count(struct eval_program *program, uint8_t source,
			       const struct expr *value)
{
	add_measure(program, NULL,
		    (struct measure){MEASURE_COUNT, source, value, program->event->guard,
				     .is_presence_only = true});
}

/* Adds counts so that any sample for one of the expression's measures makes the row exist. */
static void add_presence_counts(struct eval_program *program, const struct expr *expr)
{
	if (!expr)
		return;
	if (expr->kind == EXPR_VARIABLE) {
		add_presence_count(program, FROM_PACKET, NULL);
		if (expr->variable != VAR_SEQ)
			add_presence_count(program, FROM_ACK, NULL);
	} else if (expr->kind != EXPR_AGGREGATE) {
		add_presence_counts(program, expr->left);
		add_presence_counts(program, expr->right);
	} else if (get_source(expr->left, program->event->guard) == FROM_PACKET) {
		add_presence_count(program, FROM_PACKET, NULL);
	} else {
		for (enum packet_variable variable = VAR_RTT; variable <= VAR_RWND; variable++)
			if (get_variables(expr->left) & BIT(variable))
				add_presence_count(program, FROM_ACK,
						   find_variable(expr->left, variable));
	}
}

void program_add_presence_counts(struct eval_program *program)
{
	const struct event_def *event = program->event;

	add_presence_count(program, get_source(NULL, event->guard), NULL);
	add_presence_counts(program, event->when);
	add_presence_counts(program, event->top_by);
	for (uint32_t i = 0; i < event->value_count; i++)
		add_presence_counts(program, event->values[i]);
	program->presence_count = program->measures.count;
}
