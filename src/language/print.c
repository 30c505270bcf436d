#include "language/print.h"

#include <inttypes.h>
#include <math.h>

#include "language/filter_value.h"
#include "language/sets.h"

const char *field_get_name(enum field field)
{
	return field == FIELD_DSCP ? "dscp" : word_get_spelling(WORD_FIELD, field);
}

static const char *variable_get_name(enum packet_variable variable)
{
	return word_get_spelling(WORD_VARIABLE, variable);
}

static void print_addresses(FILE *out, struct value_range range, enum family family)
{
	const unsigned length = range_get_first_prefix(range, address_bits(family));
	char text[ADDRESS_STRING_BYTES];

	fputs(address_to_string(family, range.low, text), out);
	if (range_from_prefix(family, range.low, length).high != range.high)
		fprintf(out, "..%s", address_to_string(family, range.high, text));
	else if (range.low != range.high)
		fprintf(out, "/%u", length);
}

static void print_macs(FILE *out, struct value_range range)
{
	char text[MAC_STRING_BYTES];

	fputs(mac_to_string(range.low, text), out);
	if (range.low != range.high)
		fprintf(out, "..%s", mac_to_string(range.high, text));
}

static void print_numbers(FILE *out, struct value_range range, enum field field)
{
	const unsigned low = (unsigned)range.low, high = (unsigned)range.high;

	if (low != high)
		fprintf(out, "%u..%u", low, high);
	else if (field == FIELD_PROTOCOL && protocol_get_name(low))
		fputs(protocol_get_name(low), out);
	else if (field_get_value_name(field, low))
		fputs(field_get_value_name(field, low), out);
	else
		fprintf(out, "%u", low);
}

void value_set_print(FILE *out, const struct value_set *set, enum field field)
{
	const char *separator = "";

	for (int family = 0; family < FAMILIES; family++) {
		for (uint32_t i = 0; i < set->count[family]; i++, separator = ", ") {
			fputs(separator, out);
			if (is_address_field(field))
				print_addresses(out, set->ranges[family][i], family);
			else if (MAC_FIELDS >> field & 1)
				print_macs(out, set->ranges[family][i]);
			else
				print_numbers(out, set->ranges[family][i], field);
		}
	}
}

void named_list_print(FILE *out, const struct named_list *list)
{
	fprintf(out, "let %s = {", list->name);
	value_set_print(out, &list->set, list->field);
	fputs("}\n", out);
}

/* "5tuple" or "srcIP/24, dstPort". */
static void key_set_print(FILE *out, const struct key_set *keys)
{
	const char *separator = keys->hide_zero_tags ? ", " : "";

	if (keys->hide_zero_tags)
		fputs("5tuple", out);
	FOR_EACH_FIELD (field, keys->fields & ~(keys->hide_zero_tags ? FLOW_FIELDS : 0)) {
		fprintf(out, "%s%s", separator,
			field < FIELD_ATTRIBUTE ? field_get_name(field) : "...");
		separator = ", ";
		const uint8_t *length =
			is_address_field(field) ? key_set_get_lengths(keys, field) : NULL;
		if (!length || (length[IPV4] == 32 && length[IPV6] == 128))
			continue;
		fprintf(out, "/%u", length[IPV4]);
		if (length[IPV6] != 64)
			fprintf(out, "/%u", length[IPV6]);
	}
}

/* Uses the largest of `units`, which are powers of 1000, in which `value` is at least 1. */
static void print_scaled(FILE *out, double value, const char *const units[4])
{
	int i = 0;

	for (; i < 3 && units[i + 1] && fabs(value) >= 1000; i++)
		value /= 1000;
	fprintf(out, "%.15g%s", value, units[i]);
}

static void print_number(FILE *out, const struct expr *expr)
{
	const struct value_unit unit = expr->unit;
	const double value = expr->number;

	if (expr->is_condition)
		fputs(value != 0 ? "true" : "false", out);
	else if (unit.bytes == 1 && !unit.seconds)
		print_scaled(out, value, (const char *[4]){"B", "KB", "MB", "GB"});
	else if (unit.bytes == 1 && unit.seconds == -1)
		print_scaled(out, value * 8, (const char *[4]){"bps", "kbps", "Mbps", "Gbps"});
	else if (!unit.bytes && unit.seconds == -1)
		print_scaled(out, value, (const char *[4]){"pps", "kpps", "Mpps"});
	else if (!unit.bytes && unit.seconds == 1)
		print_scaled(out, value * 1e9, (const char *[4]){"ns", "us", "ms", "s"});
	else
		fprintf(out, "%.15g", value);
}

enum precedence {
	PRECEDENCE_NONE,
	PRECEDENCE_OR,
	PRECEDENCE_AND,
	PRECEDENCE_NOT,
	PRECEDENCE_COMPARE,
	PRECEDENCE_ADD,
	PRECEDENCE_MULTIPLY,
	PRECEDENCE_SIGN
};

static const struct {
	const char *text;
	enum precedence precedence; /* PRECEDENCE_NONE never needs parentheses */
} OPERATORS[EXPR_EWMA + 1] = {
	[EXPR_IN] = {"", PRECEDENCE_COMPARE},
	[EXPR_MATCH] = {"", PRECEDENCE_COMPARE},
	[EXPR_NOT] = {"not ", PRECEDENCE_NOT},
	[EXPR_NEGATE] = {"-", PRECEDENCE_SIGN},
	[EXPR_AND] = {" and ", PRECEDENCE_AND},
	[EXPR_OR] = {" or ", PRECEDENCE_OR},
	[EXPR_ADD] = {" + ", PRECEDENCE_ADD},
	[EXPR_SUBTRACT] = {" - ", PRECEDENCE_ADD},
	[EXPR_MULTIPLY] = {" * ", PRECEDENCE_MULTIPLY},
	[EXPR_DIVIDE] = {" / ", PRECEDENCE_MULTIPLY},
	[EXPR_EQUAL] = {" = ", PRECEDENCE_COMPARE},
	[EXPR_NOT_EQUAL] = {" != ", PRECEDENCE_COMPARE},
	[EXPR_LESS] = {" < ", PRECEDENCE_COMPARE},
	[EXPR_LESS_EQUAL] = {" <= ", PRECEDENCE_COMPARE},
	[EXPR_GREATER] = {" > ", PRECEDENCE_COMPARE},
	[EXPR_GREATER_EQUAL] = {" >= ", PRECEDENCE_COMPARE},
};

struct short_text expr_get_operator_text(enum expr_kind kind)
{
	const char *padded = OPERATORS[kind].text;
	struct short_text text = {};

	memcpy(text.chars, padded + 1, strlen(padded) - 2);
	return text;
}

static void print_operand(FILE *out, const struct expr *expr, unsigned min_precedence)
{
	const bool needs_parentheses = OPERATORS[expr->kind].precedence &&
				       OPERATORS[expr->kind].precedence < min_precedence;

	fputs(needs_parentheses ? "(" : "", out);
	expr_print(out, expr);
	fputs(needs_parentheses ? ")" : "", out);
}

static void print_call(FILE *out, const struct expr *expr)
{
	if (expr->kind != EXPR_AGGREGATE && expr->kind != EXPR_SUBGROUPS)
		fprintf(out, "%s(", word_get_spelling(WORD_OPERATOR, expr->kind));
	else if (expr->function == FN_QUANTILE)
		fprintf(out, "p%.12g(", expr->number * 100);
	else
		fprintf(out, "%s(", word_get_spelling(WORD_FUNCTION, expr->function));
	if (expr->left)
		expr_print(out, expr->left);
	if (expr->kind == EXPR_SUBGROUPS)
		fputs(" per ", out);
	if (expr->kind == EXPR_SUBGROUPS || expr->kind == EXPR_DISTINCT)
		key_set_print(out, &expr->keys);
	if (expr->kind == EXPR_EWMA)
		fprintf(out, ", %.15g", expr->number);
	fputc(')', out);
}

void string_print(FILE *out, const char *text)
{
	fputc('"', out);
	for (; *text; text++)
		fprintf(out, *text == '"' || *text == '\\' ? "\\%c" : "%c", *text);
	fputc('"', out);
}

static void print_patterns(FILE *out, const struct pattern_set *set)
{
	if (!set->count) {
		fprintf(out, "%s = null", set->subject);
		return;
	}
	fprintf(out, "%s %s", set->subject, set->count == 1 ? "= " : "in {");
	for (uint32_t i = 0; i < set->count; i++) {
		fputs(i ? ", " : "", out);
		string_print(out, set->items[i]);
	}
	fputs(set->count == 1 ? "" : "}", out);
}

void expr_print(FILE *out, const struct expr *expr)
{
	const enum precedence precedence = OPERATORS[expr->kind].precedence;

	if (expr->kind == EXPR_NUMBER) {
		print_number(out, expr);
	} else if (expr->kind == EXPR_VARIABLE) {
		fputs(variable_get_name(expr->variable), out);
	} else if (expr->kind == EXPR_IN) {
		const bool is_single = value_set_count_ranges(expr->set) == 1;
		fprintf(out, "%s %s", field_get_name(expr->field), is_single ? "= " : "in {");
		value_set_print(out, expr->set, expr->field);
		fputs(is_single ? "" : "}", out);
	} else if (expr->kind == EXPR_MATCH) {
		print_patterns(out, expr->patterns);
	} else if (!precedence) {
		print_call(out, expr);
	} else if (!expr->right) {
		fputs(OPERATORS[expr->kind].text, out);
		print_operand(out, expr->left, PRECEDENCE_SIGN);
	} else {
		print_operand(out, expr->left, precedence + (precedence == PRECEDENCE_COMPARE));
		fputs(OPERATORS[expr->kind].text, out);
		print_operand(out, expr->right, precedence + (precedence > PRECEDENCE_AND));
	}
}
