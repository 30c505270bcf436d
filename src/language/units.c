/*
 * Checks units in comparisons and sums. Bytes and seconds must agree. Packets need not, since an
 * average of bytes equals a quotient of bytes by packets.
 */
#include "language/parser.h"

#include <math.h>

enum { MAX_POWER = 8 };

struct value_unit units_of_variable(enum packet_variable variable)
{
	switch (variable) {
	case VAR_VOLUME:
	case VAR_PAYLOAD:
	case VAR_RWND:
	case VAR_SEQ:
	case VAR_ACK:
	case VAR_DUP:
		return (struct value_unit){.bytes = 1};
	case VAR_HANDSHAKE_TIME:
	case VAR_DNS_LATENCY:
	case VAR_RTT:
	case VAR_IAT:
		return (struct value_unit){.seconds = 1};
	case VAR_GAP:
		return (struct value_unit){.packets = 1};
	default:
		return (struct value_unit){0};
	}
}

enum dimension {
	DIM_PLAIN,
	DIM_COUNT,
	DIM_PERCENT,
	DIM_SIZE,
	DIM_TIME,
	DIM_BYTE_RATE,
	DIM_COUNT_RATE,
	DIM_COMPOUND
};

static const char *const DESCRIPTIONS[] = {
	[DIM_PLAIN] = "a plain number",
	[DIM_COUNT] = "a count",
	[DIM_PERCENT] = "a fraction",
	[DIM_SIZE] = "a number of bytes",
	[DIM_TIME] = "a time",
	[DIM_BYTE_RATE] = "a bit rate",
	[DIM_COUNT_RATE] = "a packet rate",
	[DIM_COMPOUND] = "a product of units",
};

static enum dimension get_dimension(const struct parsed_expr *operand)
{
	const struct value_unit unit = operand->expr->unit;

	if (!unit.bytes && !unit.seconds)
		return operand->is_percent	  ? DIM_PERCENT
		       : operand->count_power > 0 ? DIM_COUNT
						  : DIM_PLAIN;
	if (unit.bytes == 1 && (!unit.seconds || unit.seconds == -1))
		return unit.seconds ? DIM_BYTE_RATE : DIM_SIZE;
	if (!unit.bytes && abs(unit.seconds) == 1)
		return unit.seconds == 1 ? DIM_TIME : DIM_COUNT_RATE;
	return DIM_COMPOUND;
}

/* Returns a hint on how to make `measured` comparable with a value of the dimension `expected`. */
static const char *get_hint(const struct parsed_expr *measured, enum dimension expected)
{
	const enum dimension actual = get_dimension(measured);

	if (expected == DIM_PERCENT && actual == DIM_COUNT && measured->expr->kind != EXPR_DISTINCT)
		return "use `avg` of a condition for the share in which it holds, as in "
		       "avg(is_lost)";
	if (expected == DIM_PERCENT)
		return "for a share, divide by a total, as in sum(volume) / overall(sum(volume))";
	if (expected == DIM_BYTE_RATE && actual != DIM_TIME)
		return "rate(volume) is a bit rate";
	if (expected == DIM_COUNT_RATE && actual != DIM_TIME)
		return "rate() is a packet rate";
	switch (actual) {
	case DIM_BYTE_RATE:
		return "use kbps, Mbps or Gbps, or sum(volume) for the bytes in a window";
	case DIM_COUNT_RATE:
		return "use pps, kpps or Mpps, or count() for the packets in a window";
	case DIM_SIZE:
		return "use B, KB, MB or GB";
	case DIM_TIME:
		return "use us, ms or s";
	default:
		return expected == DIM_SIZE ? "drop the unit, or measure bytes with sum(volume)"
					    : "drop the unit, or give both sides the same one";
	}
}

/* Whether `a` can take on the unit of `b`. */
static bool can_adopt_unit(const struct parsed_expr *a, const struct parsed_expr *b)
{
	return a->is_unitless || (a->is_scaled && b->expr->kind != EXPR_NUMBER);
}

static void require_compatible(struct event_parser *p, const char *position,
			       const struct parsed_expr *a, const struct parsed_expr *b)
{
	const struct value_unit x = a->expr->unit, y = b->expr->unit;
	const enum dimension first = get_dimension(a), second = get_dimension(b);

	if (can_adopt_unit(a, b) || can_adopt_unit(b, a) ||
	    (x.bytes == y.bytes && x.seconds == y.seconds &&
	     !(first == DIM_PERCENT && second == DIM_COUNT) &&
	     !(first == DIM_COUNT && second == DIM_PERCENT)))
		return;
	parser_fail(p, position, "`%.*s` is %s but `%.*s` is %s; %s", SPAN_FORMAT(a->text),
		    DESCRIPTIONS[first], SPAN_FORMAT(b->text), DESCRIPTIONS[second],
		    a->expr->kind == EXPR_NUMBER ? get_hint(b, first) : get_hint(a, second));
}

/* A number without a unit is in seconds, which its author rarely means. */
static void warn_if_time_lacks_unit(struct event_parser *p, const struct parsed_expr *time,
				    const struct parsed_expr *number)
{
	if (get_dimension(time) != DIM_TIME || !number->is_unitless || number->expr->number == 0)
		return;

	const double value = number->expr->number;

	parser_warn(p, number->text.start,
		    "`%.*s` is a time and `%.*s` has no unit, so it means %g seconds; write `%gms` "
		    "or `%gs`",
		    SPAN_FORMAT(time->text), SPAN_FORMAT(number->text), value,
		    fabs(value) < 1 ? value * 1000 : value, value);
}

static int8_t add_powers(struct event_parser *p, const char *position, int a, int b)
{
	if (abs(a + b) > MAX_POWER)
		parser_fail(p, position, "a unit may be raised to a power of at most %d",
			    MAX_POWER);
	return (int8_t)(a + b);
}

static void multiply_units(struct event_parser *p, const char *position,
			   const struct parsed_expr *a, const struct parsed_expr *b,
			   struct expr *node, struct parsed_expr *result)
{
	const struct value_unit x = a->expr->unit, y = b->expr->unit;
	const int sign = node->kind == EXPR_MULTIPLY ? 1 : -1;
	struct value_unit *unit = &node->unit;

	unit->bytes = add_powers(p, position, x.bytes, sign * y.bytes);
	unit->seconds = add_powers(p, position, x.seconds, sign * y.seconds);
	if (!unit->bytes && (!x.bytes || !y.bytes) && unit->seconds <= 0)
		unit->packets = add_powers(p, position, x.packets, sign * y.packets);
	result->count_power = add_powers(p, position, a->count_power, sign * b->count_power);
	result->is_percent = (a->is_percent && b->is_unitless) || (a->is_unitless && b->is_percent);
	result->is_scaled = sign > 0 && !unit->bytes && !unit->seconds && !result->is_unitless &&
			    !result->is_percent && (a->is_unitless || b->is_unitless);
}

void units_combine(struct event_parser *p, const char *position, const struct parsed_expr *a,
		   const struct parsed_expr *b, struct expr *node, struct parsed_expr *result)
{
	result->is_unitless = a->is_unitless && b->is_unitless;
	if (node->kind == EXPR_MULTIPLY || node->kind == EXPR_DIVIDE) {
		multiply_units(p, position, a, b, node, result);
		return;
	}
	require_compatible(p, position, a, b);
	warn_if_time_lacks_unit(p, a, b);
	warn_if_time_lacks_unit(p, b, a);
	if (node->kind >= EXPR_EQUAL) {
		node->is_condition = true;
		return;
	}
	const struct parsed_expr *unit_operand = !b->is_unitless && can_adopt_unit(a, b) ? b : a;
	node->unit = unit_operand->expr->unit;
	result->count_power = unit_operand->count_power;
	result->is_scaled = unit_operand->is_scaled;
	result->is_percent = unit_operand->is_percent && a->expr->kind == b->expr->kind;
}

/* Display units */

/* Whether the value adds up over packets or subgroups, so that a quotient of two is a share. */
static bool is_total(const struct expr *expr)
{
	switch (expr->kind) {
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		return expr->function <= FN_SUM || expr->function == FN_RATE;
	case EXPR_ADD:
	case EXPR_SUBTRACT:
		return is_total(expr->left) && is_total(expr->right);
	case EXPR_ABS:
	case EXPR_OVERALL:
	case EXPR_PREV:
	case EXPR_EWMA:
		return is_total(expr->left);
	default:
		return expr->kind == EXPR_DISTINCT;
	}
}

static bool is_fraction(const struct expr *expr)
{
	const struct expr *left = expr->left, *right = expr->right;

	switch (expr->kind) {
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		if (expr->function <= FN_SUM || expr->function == FN_RATE ||
		    expr->function == FN_ENTROPY)
			return false;
		return left->is_condition ? expr->function == FN_AVG : is_fraction(left);
	case EXPR_DIVIDE:
		return unit_equal(left->unit, right->unit) && is_total(left) && is_total(right);
	case EXPR_ADD:
	case EXPR_SUBTRACT:
		return (left->kind == EXPR_NUMBER || is_fraction(left)) &&
		       (right->kind == EXPR_NUMBER || is_fraction(right));
	case EXPR_EWMA:
		return left->is_condition || is_fraction(left);
	case EXPR_NEGATE:
	case EXPR_ABS:
	case EXPR_OVERALL:
	case EXPR_PREV:
		return is_fraction(left);
	default:
		return false;
	}
}

/* Whether a unitless factor scales the value, as in `1000 * avg(rtt)` for milliseconds. */
static bool is_rescaled(const struct expr *expr)
{
	if (expr->kind != EXPR_MULTIPLY && expr->kind != EXPR_DIVIDE)
		return false;

	const struct expr *const operands[] = {expr->left, expr->right};

	for (size_t i = 0; i < ARRAY_SIZE(operands); i++)
		if (operands[i]->kind == EXPR_NUMBER
			    ? unit_equal(operands[i]->unit, (struct value_unit){0})
			    : is_rescaled(operands[i]))
			return true;
	return false;
}

enum trumpet_unit units_get_display_unit(const struct expr *expr)
{
	const struct value_unit unit = expr->unit;

	if (is_rescaled(expr))
		return TRUMPET_UNIT_NONE;
	if (unit.bytes == 1 && (!unit.seconds || unit.seconds == -1))
		return unit.seconds ? TRUMPET_UNIT_BYTES_PER_SECOND : TRUMPET_UNIT_BYTES;
	if (!unit.bytes && unit.seconds == 1)
		return TRUMPET_UNIT_SECONDS;
	if (!unit.bytes && unit.seconds == -1 && unit.packets == 1)
		return TRUMPET_UNIT_PACKETS_PER_SECOND;
	return is_fraction(expr) ? TRUMPET_UNIT_FRACTION : TRUMPET_UNIT_NONE;
}
