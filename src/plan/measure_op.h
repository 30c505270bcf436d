/*
 * A measure compiled for the datapath. The common form, one variable under a conjunction of boolean
 * variables, needs no expression, and one mask test skips a measure of a rare condition. An op is
 * an immutable value that points to its measure.
 */
#pragma once

#include "aggregate/measure.h"
#include "aggregate/sketch.h"

/*
 * A variable mask has one bit per variable, set if a boolean is true or a number is defined. The
 * booleans are defined whenever `volume` is.
 */
#define VAR_BIT(name) (1U << VAR_##name)

enum {
	VARS_HEADER = VAR_BIT(VOLUME) | VAR_BIT(PAYLOAD) | VAR_BIT(TTL) | VAR_BIT(DSCP),
	VARS_TCP_FLAGS = VAR_BIT(SYN) | VAR_BIT(SYNACK) | VAR_BIT(FIN) | VAR_BIT(RST),
	VARS_RETRANSMIT = VAR_BIT(IS_LOST) | VAR_BIT(IS_REORDERED),
	/* The booleans that a stored TCP segment keeps for its ACK. */
	VARS_SEGMENT = VAR_BIT(ECN) | VARS_TCP_FLAGS | VARS_RETRANSMIT | VAR_BIT(IS_BURST),
	VARS_HANDSHAKE = VAR_BIT(IS_REFUSED) | VAR_BIT(IS_UNANSWERED) | VAR_BIT(HANDSHAKE_TIME),
	VARS_DNS = VAR_BIT(IS_DNS_QUERY) | VAR_BIT(DNS_LATENCY),
	VARS_TRANSACTION = VARS_HANDSHAKE | VAR_BIT(DNS_LATENCY),
	/* Few packets have these, and those take the slow path. See datapath/inspect.h. */
	VARS_INSPECTED = VARS_TRANSACTION | VAR_BIT(IS_DNS_QUERY) | VAR_BIT(IS_FRAGMENT) |
			 VAR_BIT(IS_TOO_BIG) | VAR_BIT(IS_CNP),
	VARS_BOOLEAN =
		VARS_SEGMENT | (VARS_INSPECTED & ~(VAR_BIT(HANDSHAKE_TIME) | VAR_BIT(DNS_LATENCY))),
	VARS_SPACING = VAR_BIT(IS_BURST) | VAR_BIT(IAT) | VAR_BIT(GAP),
	VARS_PROGRESS = VAR_BIT(SEQ) | VAR_BIT(ACK) | VAR_BIT(DUP),
	VARS_DURATION =
		VAR_BIT(RTT) | VAR_BIT(IAT) | VAR_BIT(HANDSHAKE_TIME) | VAR_BIT(DNS_LATENCY),
	VARS_EVERY_ACK =
		VAR_BIT(RWND) | VAR_BIT(ACK) | VAR_BIT(DUP), /* also defined by an unchanged ACK */
	VARS_ACK = VAR_BIT(RTT) | VARS_EVERY_ACK,
	/* The variables that need TCP connection state, and all that need per-flow state. */
	VARS_TCP_STATE = VARS_RETRANSMIT | VAR_BIT(IS_BURST) | VARS_ACK | VARS_PROGRESS,
	VARS_FLOW_STATE = VARS_TCP_STATE | VARS_SPACING,
	VARS_ALWAYS = 1U << VARIABLE_COUNT, /* set in every sample */
};

struct measure_op {
	uint32_t any_of;    /* a sample with none of these bits has no effect */
	uint32_t all_of;    /* the part of the guard that is a conjunction of bits */
	uint32_t read_mask; /* every variable that it reads */
	uint8_t kind;	    /* an enum measure_kind; a sum of a boolean becomes a count */
	uint8_t sources;
	uint8_t variable;     /* the value, or VARIABLE_COUNT for 1 */
	bool interpreted : 1; /* the guard and value of `measure` must be evaluated */
	bool in_seconds : 1;  /* the variable is in ns, and the measure in seconds */
	const struct measure *measure;
};

struct measure_op measure_op_compile(const struct measure *measure);

/* The number of cells that the op uses in an accumulator. */
static inline uint32_t measure_op_cell_count(const struct measure_op *op)
{
	return op->kind == MEASURE_SAMPLES ? sizeof(struct sample_block) / sizeof(union cell)
					   : measure_cell_count(op->kind);
}
