/*
 * Rejects the events that read what their filter's protocols do not have, such as `rtt` on UDP.
 * Like satisfiability.c, it never rejects an event that can fire.
 */
#include "language/parser.h"

#include <netinet/in.h>

#include "language/evaluate.h"
#include "language/print.h"
#include "language/sets.h"

/* Sets of protocols. Those with one bit have the same fields and variables. */
enum protocol_class {
	TCP = 1 << 0,
	UDP = 1 << 1,
	ICMP = 1 << 2,
	OTHER_WITH_PORTS = 1 << 3,
	OTHER = 1 << 4,
	ANY_PROTOCOL = 2 * OTHER - 1,
};

enum : uint32_t {
	PORT_FIELDS = FIELD_BIT(SRC_PORT) | FIELD_BIT(DST_PORT) | FIELD_BIT(SERVER_PORT),
	TCP_VARIABLES = 1 << VAR_SYN | 1 << VAR_SYNACK | 1 << VAR_FIN | 1 << VAR_RST |
			1 << VAR_IS_LOST | 1 << VAR_IS_REORDERED | 1 << VAR_IS_REFUSED |
			1 << VAR_IS_UNANSWERED | 1 << VAR_HANDSHAKE_TIME | 1 << VAR_RTT |
			1 << VAR_RWND | 1 << VAR_SEQ | 1 << VAR_ACK | 1 << VAR_DUP,
};

static unsigned classify_protocol(unsigned protocol)
{
	switch (protocol) {
	case IPPROTO_TCP:
		return TCP;
	case IPPROTO_UDP:
		return UDP;
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		return ICMP;
	case IPPROTO_SCTP:
	case IPPROTO_DCCP:
	case IPPROTO_UDPLITE:
		return OTHER_WITH_PORTS;
	default:
		return OTHER;
	}
}

/* The protocols in which a variable or a field can be true or defined. */
static unsigned get_leaf_protocols(const struct expr *leaf)
{
	if (leaf->variables & TCP_VARIABLES)
		return TCP;
	if (leaf->variables & (1 << VAR_IS_DNS_QUERY | 1 << VAR_DNS_LATENCY) ||
	    leaf->fields & FIELD_BIT(DNS_RCODE))
		return TCP | UDP;
	if (leaf->variables & 1 << VAR_IS_TOO_BIG || leaf->fields & ICMP_FIELDS)
		return ICMP;
	if (leaf->fields & PORT_FIELDS && !value_set_contains(leaf->set, IPV4, 0))
		return TCP | UDP | OTHER_WITH_PORTS;
	return leaf->variables & 1 << VAR_IS_CNP ? UDP : ANY_PROTOCOL;
}

/* The protocols whose packets, or groups of them, can give a value each of these results. */
struct outcome {
	unsigned nonzero, zero;
};

static struct outcome get_leaf_outcome(const struct expr *leaf)
{
	const unsigned protocols = get_leaf_protocols(leaf);
	struct outcome outcome = {0};

	if (!(leaf->fields & FIELD_BIT(PROTOCOL)))
		return (struct outcome){protocols,
					leaf->is_condition && !(leaf->fields & NULLABLE_FIELDS)
						? ANY_PROTOCOL
						: protocols};
	for (uint32_t i = 0, next = 0; i <= leaf->set->count[IPV4]; i++) {
		const struct value_range range = i < leaf->set->count[IPV4]
							 ? leaf->set->ranges[IPV4][i]
							 : (struct value_range){UINT8_MAX + 1, 0};

		for (; next < range.low; next++)
			outcome.zero |= classify_protocol(next);
		for (; next <= range.high; next++)
			outcome.nonzero |= classify_protocol(next);
	}
	return outcome;
}

static unsigned get_defined(struct outcome outcome)
{
	return outcome.nonzero | outcome.zero;
}

/* Where the other operand is not a constant, only an undefined one rules anything out. */
static struct outcome compare_outcomes(const struct expr *expr, struct outcome left,
				       struct outcome right)
{
	const unsigned defined = get_defined(left) & get_defined(right);
	const bool is_left_constant = expr->left->kind == EXPR_NUMBER;
	const unsigned only_zero = defined & ~(is_left_constant ? right : left).nonzero;

	if (!is_left_constant && expr->right->kind != EXPR_NUMBER)
		return (struct outcome){defined, defined};
	if (is_left_constant ? expr_apply(expr->kind, expr->left->number, 0)
			     : expr_apply(expr->kind, 0, expr->right->number))
		return (struct outcome){defined, defined & ~only_zero};
	return (struct outcome){defined & ~only_zero, defined};
}

/* `passing` has the protocols of the event's packets, any of which a group may hold. */
static struct outcome get_outcome(const struct expr *expr, unsigned passing)
{
	const struct outcome any = {ANY_PROTOCOL, ANY_PROTOCOL};

	if (expr->kind == EXPR_NUMBER)
		return (struct outcome){expr->number ? ANY_PROTOCOL : 0,
					expr->number ? 0 : ANY_PROTOCOL};
	if (expr->kind == EXPR_VARIABLE || expr->kind == EXPR_IN)
		return get_leaf_outcome(expr);
	if (!expr->left)
		return any;

	const struct outcome left = get_outcome(expr->left, passing);
	const struct outcome right = expr->right ? get_outcome(expr->right, passing) : left;
	const unsigned defined = get_defined(left) & get_defined(right);
	const unsigned any_defined = defined & passing ? ANY_PROTOCOL : 0,
		       any_nonzero = left.nonzero & passing ? ANY_PROTOCOL : 0;

	switch (expr->kind) {
	case EXPR_NOT:
		return (struct outcome){left.zero, left.nonzero};
	case EXPR_AND:
		return (struct outcome){left.nonzero & right.nonzero, left.zero | right.zero};
	case EXPR_OR:
		return (struct outcome){left.nonzero | right.nonzero, left.zero & right.zero};
	case EXPR_MULTIPLY:
	case EXPR_DIVIDE:
		return (struct outcome){left.nonzero & right.nonzero, defined};
	case EXPR_AGGREGATE:
	case EXPR_SUBGROUPS:
		if (expr->function == FN_COUNT && !expr->left->is_condition)
			return (struct outcome){any_defined, ANY_PROTOCOL};
		return (struct outcome){any_nonzero, expr->function == FN_COUNT ||
								     expr->function == FN_SUM ||
								     expr->function == FN_RATE
							     ? ANY_PROTOCOL
							     : any_defined};
	default:
		if (expr->kind >= EXPR_EQUAL && expr->kind <= EXPR_GREATER_EQUAL)
			return compare_outcomes(expr, left, right);
		return (struct outcome){(left.nonzero | right.nonzero) & defined, defined};
	}
}

/* The first variable or field in `expr` that none of the `passing` protocols has, or NULL. */
static const struct expr *find_absent_leaf(const struct expr *expr, unsigned passing)
{
	if (!expr)
		return NULL;
	if (expr->kind == EXPR_VARIABLE || expr->kind == EXPR_IN)
		return get_leaf_protocols(expr) & passing ? NULL : expr;
	return find_absent_leaf(expr->left, passing) ?: find_absent_leaf(expr->right, passing);
}

static const char *describe_need(const struct expr *leaf, unsigned passing)
{
	if (leaf->fields & PORT_FIELDS)
		return passing & ICMP ? "needs ports, which ICMP does not have; test `icmpType` or "
					"`icmpCode`"
				      : "needs ports, which the filter's protocols do not have; "
					"test `srcIP` or `dstIP`";
	switch (get_leaf_protocols(leaf)) {
	case TCP:
		if (passing & UDP && leaf->variables & (1 << VAR_RTT | 1 << VAR_HANDSHAKE_TIME))
			return "needs TCP, which the filter leaves out; on UDP, `dns_latency` "
			       "times DNS and `iat` gives the time between packets";
		return "needs TCP, which the filter leaves out; other protocols have `volume`, "
		       "`iat` and `is_burst`, and ICMP errors have `icmpType`";
	case ICMP:
		return "needs ICMP, which the filter leaves out; an ICMP error is a packet of its "
		       "own, so test `protocol in {icmp, icmp6}`";
	case UDP:
		return "needs UDP, which the filter leaves out; on TCP, `ecn` shows congestion";
	default:
		return "needs DNS over UDP or TCP, which the filter leaves out; test `port = 53`";
	}
}

static const char *get_leaf_name(const struct expr *leaf)
{
	return leaf->kind == EXPR_IN ? field_get_name(leaf->field)
				     : word_get_spelling(WORD_VARIABLE, leaf->variable);
}

/* Fails if `condition` is true for none of the `passing` protocols. Returns those for which it is.
 */
static unsigned narrow_protocols(struct event_parser *p, enum clause clause,
				 const struct expr *condition, unsigned passing)
{
	if (!condition)
		return passing;
	if (condition->kind == EXPR_AND && clause == CLAUSE_WHERE)
		return narrow_protocols(p, clause, condition->right,
					narrow_protocols(p, clause, condition->left, passing));

	const unsigned remaining = get_outcome(condition, passing).nonzero & passing;
	const struct expr *leaf = remaining ? NULL : find_absent_leaf(condition, passing);

	if (leaf)
		parser_fail(p, p->clause_positions[clause], "`%s` could never fire: `%s` %s",
			    p->event->name, get_leaf_name(leaf), describe_need(leaf, passing));
	return remaining ?: passing;
}

/* The protocols that the filter's tests of `protocol` allow, so that errors blame the others. */
static unsigned get_named_protocols(const struct expr *filter)
{
	if (filter && filter->kind == EXPR_AND)
		return get_named_protocols(filter->left) & get_named_protocols(filter->right);
	return filter && filter->fields == FIELD_BIT(PROTOCOL)
		       ? get_outcome(filter, ANY_PROTOCOL).nonzero
		       : ANY_PROTOCOL;
}

void protocols_check(struct event_parser *p)
{
	const struct event_def *event = p->event;

	/* A $key's stand-in matches every value, so its negation would seem to match none. */
	if (event->parameters)
		return;

	unsigned passing = get_named_protocols(event->filter) ?: ANY_PROTOCOL;

	passing = narrow_protocols(p, CLAUSE_WHERE, event->filter, passing);
	passing = narrow_protocols(p, CLAUSE_WHERE, event->guard, passing);
	narrow_protocols(p, CLAUSE_WHEN, event->when, passing);
	for (uint32_t i = 0; i < event->value_count; i++) {
		const struct expr *leaf = find_absent_leaf(event->values[i], passing);

		if (leaf)
			return parser_warn(p, p->clause_positions[CLAUSE_WHERE], "`%s` %s",
					   get_leaf_name(leaf), describe_need(leaf, passing));
	}
	if (event->per.fields & PORT_FIELDS && !event->per.hide_zero_tags && passing == ICMP)
		parser_warn(p, p->clause_positions[CLAUSE_PER],
			    "ICMP has no ports, so they are 0 in every group; group by `icmpType, "
			    "icmpCode`");
}
