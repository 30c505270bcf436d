/* Builds, hashes and compares expression nodes. */
#include "language/parser.h"

#include "language/evaluate.h"
#include "language/patterns.h"
#include "language/sets.h"
#include "util/hash.h"

static bool has_keys(const struct expr *expr)
{
	return expr->kind == EXPR_SUBGROUPS || expr->kind == EXPR_DISTINCT;
}

bool expr_equal(const struct expr *a, const struct expr *b)
{
	if (a == b)
		return true;
	if (!a || !b || a->hash != b->hash || a->kind != b->kind || a->number != b->number ||
	    a->function != b->function || a->is_condition != b->is_condition ||
	    !unit_equal(a->unit, b->unit))
		return false;
	if (a->kind == EXPR_IN)
		return value_set_equal(a->set, b->set);
	if (a->kind == EXPR_MATCH)
		return pattern_set_equal(a->patterns, b->patterns);
	if (has_keys(a) && memcmp(&a->keys, &b->keys, sizeof(a->keys)) != 0)
		return false;
	return expr_equal(a->left, b->left) && expr_equal(a->right, b->right);
}

uint64_t value_set_hash(const struct value_set *set)
{
	uint64_t hash = 0;

	for (int family = 0; family < FAMILIES; family++)
		if (set->count[family])
			hash = hash_pair(
				hash + (uint64_t)family,
				hash_bytes(set->ranges[family],
					   set->count[family] * sizeof(struct value_range)));
	return hash;
}

static uint64_t hash_node(const struct expr *expr)
{
	uint64_t number, hash = expr->hash;

	memcpy(&number, &expr->number, sizeof(number));
	if (has_keys(expr))
		hash = hash_bytes(&expr->keys, sizeof(expr->keys));
	if (expr->left)
		hash = hash_pair(hash + expr->left->hash, expr->right ? expr->right->hash : 0);
	return hash_pair(hash + (expr->kind << 8 | expr->function), number);
}

static bool is_constant(const struct expr *expr)
{
	return !expr || expr->kind == EXPR_NUMBER;
}

const struct expr *expr_intern(struct event_parser *p, struct expr node)
{
	if (node.kind >= EXPR_NOT && node.kind <= EXPR_GREATER_EQUAL && is_constant(node.left) &&
	    is_constant(node.right)) {
		/* Adding 0 turns -0 into 0, so that equal numbers have equal hashes. */
		node.number = expr_apply(node.kind, node.left->number,
					 node.right ? node.right->number : 0) +
			      0.0;
		node.kind = EXPR_NUMBER;
		node.left = node.right = NULL;
	}
	node.fields = node.kind == EXPR_IN || node.kind == EXPR_MATCH ? 1U << node.field : 0;
	node.variables = node.kind == EXPR_VARIABLE ? 1U << node.variable : 0;
	const struct expr *const operands[] = {node.left, node.right};
	for (size_t i = 0; i < ARRAY_SIZE(operands) && operands[i]; i++) {
		node.fields |= operands[i]->fields;
		node.variables |= operands[i]->variables;
	}
	node.hash = hash_node(&node);

	const struct expr **cached = &p->expr_cache[node.hash % EXPR_CACHE_SIZE];
	if (!expr_equal(*cached, &node))
		*cached = memcpy(parser_alloc(p, p->store, sizeof(node)), &node, sizeof(node));
	return *cached;
}

const struct expr *expr_make_logical(struct event_parser *p, enum expr_kind kind,
				     const struct expr *left, const struct expr *right)
{
	return expr_intern(
		p, (struct expr){.kind = kind, .is_condition = true, .left = left, .right = right});
}

static const struct expr *join_range(struct event_parser *p, enum expr_kind kind, size_t start,
				     size_t count)
{
	if (count == 1)
		return p->operand_stack.items[start];
	const size_t half = (count + 1) / 2;
	const struct expr *left = join_range(p, kind, start, half);
	return expr_make_logical(p, kind, left, join_range(p, kind, start + half, count - half));
}

const struct expr *expr_join(struct event_parser *p, enum expr_kind kind, size_t base)
{
	const size_t count = p->operand_stack.count - base;

	p->operand_stack.count = base;
	return count ? join_range(p, kind, base, count) : NULL;
}
