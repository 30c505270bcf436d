/*
 * Which comparisons can still be tested when packets are missing. It follows from the form of an
 * expression alone, so these pure functions run when an event is compiled. docs/language.md has the
 * rules.
 */
#pragma once

#include "language/event.h"

/* From the most that can be known about a group's window to the least. */
enum completeness {
	COMPLETE,
	COMPLETE_GROUP, /* the group has all of its packets, but `overall` does not */
	SAMPLED,	/* it has all packets of some hosts, and none of the others' */
	INCOMPLETE,	/* it has an arbitrary subset of its packets */
	COMPLETENESS_LEVELS,
};

/* Whether the comparison, or with `is_negated` its negation, may fire when it is true. */
bool comparison_is_testable(const struct expr *comparison, bool is_negated,
			    enum completeness completeness);

/* Whether the expression, which may be NULL, has a node of this kind. */
bool expr_contains(const struct expr *expr, enum expr_kind kind);
