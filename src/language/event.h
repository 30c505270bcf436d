/*
 * Validated event definitions, and the parser that builds them from text.
 *
 * Events are immutable, so any thread may read them. They are reference-counted: call event_ref to
 * keep one after its event_file is freed. Parsing is linear in the size of the text, apart from
 * sorting lists.
 */
#pragma once

#include <stdio.h>

#include "packet/fields.h"
#include "util/log.h"
#include "util/util.h"

/* Sets of field values */

struct value_range {
	u128 low, high; /* inclusive */
};

/*
 * Sorted ranges that neither overlap nor adjoin. A field that is not an address uses only [IPV4].
 */
struct value_set {
	const struct value_range *ranges[FAMILIES];
	uint32_t count[FAMILIES];
};

bool value_set_contains(const struct value_set *set, enum family family, u128 value);

/* Group keys */

struct key_set {
	uint32_t fields; /* 1 << field for each key; `5tuple` sets all FLOW_FIELDS */
	uint8_t src_length[FAMILIES], dst_length[FAMILIES];
	uint8_t extended_lengths[4][FAMILIES]; /* see key_set_get_lengths */
	bool hide_zero_tags; /* `5tuple` implied vlan and vni, so they print only when not 0 */
	uint8_t padding[3];  /* 0, since key sets are compared and hashed as bytes */
};

#define FIVE_TUPLE ((struct key_set){FLOW_FIELDS, {32, 128}, {32, 128}, .hide_zero_tags = true})

/* The prefix lengths, by family, of one of the ADDRESS_FIELDS. */
static inline uint8_t *key_set_get_lengths(const struct key_set *keys, enum field field)
{
	const uint32_t earlier = ADDRESS_FIELDS & EXTENDED_FIELDS & ((1U << field) - 1);

	return (uint8_t *)(field == FIELD_SRC_IP ? keys->src_length
			   : field == FIELD_DST_IP
				   ? keys->dst_length
				   : keys->extended_lengths[__builtin_popcount(earlier)]);
}

/* What one of the slots from FIELD_ATTRIBUTE on means in an event. */
struct local_key {
	const char *name; /* NULL in an unused slot */
	uint64_t parameter;
	struct attribute_subject attribute; /* in a slot of the ATTRIBUTE_FIELDS */
};

enum { LOCAL_KEY_COUNT = FIELD_COUNT - FIELD_ATTRIBUTE };

struct key_set key_set_union(struct key_set a, struct key_set b);
/*
 * Returns the mask that selects the keys from a flow key. It keeps the family only with an address.
 */
struct flow_key key_set_mask(const struct key_set *keys, enum family family);
/*
 * Returns the addresses that the masked `key` covers in `field`, which must be an address in
 * `keys`.
 */
struct value_range key_set_get_range(const struct key_set *keys, const struct flow_key *key,
				     enum field field);
/* Convert between a masked key and its public form. Both ignore the host. */
void key_set_describe(const struct key_set *keys, const struct flow_key *key,
		      struct trumpet_group *group);
struct flow_key key_from_group(const struct trumpet_group *group);

/* Expressions */

enum packet_variable {
	VAR_VOLUME,
	VAR_PAYLOAD,
	VAR_TTL,
	VAR_DSCP,
	VAR_ECN,
	VAR_SYN,
	VAR_SYNACK,
	VAR_FIN,
	VAR_RST,
	VAR_IS_LOST,
	VAR_IS_REORDERED,
	VAR_IS_BURST,
	VAR_IS_REFUSED,
	VAR_IS_UNANSWERED,
	VAR_IS_DNS_QUERY,
	VAR_IS_FRAGMENT,
	VAR_IS_TOO_BIG,
	VAR_IS_CNP,
	VAR_HANDSHAKE_TIME,
	VAR_DNS_LATENCY,
	VAR_RTT,
	VAR_RWND,
	VAR_IAT,
	VAR_GAP,
	/* The flow's state at the window's end. These cannot appear in per-packet aggregates. */
	VAR_SEQ,
	VAR_ACK,
	VAR_DUP,
	VARIABLE_COUNT,
};

static inline bool is_condition_variable(enum packet_variable variable)
{
	return variable >= VAR_ECN && variable <= VAR_IS_CNP;
}

enum aggregate_function {
	FN_COUNT, /* counts where a condition is true, or where a number is defined */
	FN_SUM,
	FN_MIN,
	FN_MAX,
	FN_AVG,
	FN_STDDEV,
	FN_RATE,
	FN_QUANTILE,
	FN_ENTROPY,
};

enum expr_kind {
	EXPR_NUMBER,   /* `number`, in bytes, seconds or fractions */
	EXPR_VARIABLE, /* `variable` */
	EXPR_IN,       /* the key's `field` is in `set`; `ip` and `port` become an EXPR_OR of two */
	EXPR_MATCH,    /* the text of `field` matches one of `patterns` */

	/* Unary operators on `left` */
	EXPR_NOT,
	EXPR_NEGATE,
	EXPR_ABS,

	/* Binary operators on `left` and `right` */
	EXPR_AND,
	EXPR_OR,
	EXPR_ADD,
	EXPR_SUBTRACT,
	EXPR_MULTIPLY,
	EXPR_DIVIDE,
	EXPR_EQUAL,
	EXPR_NOT_EQUAL,
	EXPR_LESS,
	EXPR_LESS_EQUAL,
	EXPR_GREATER,
	EXPR_GREATER_EQUAL,

	/* Values of a group */
	EXPR_AGGREGATE, /* `function` over packets of `left`, which is NULL in count() and rate() */
	EXPR_SUBGROUPS, /* `function` over the subgroups by `keys` of `left` */
	EXPR_DISTINCT,	/* the number of subgroups by `keys` that have packets */
	EXPR_OVERALL,	/* `left` over all the event's packets */
	EXPR_PREV,	/* `left` one window ago */
	EXPR_EWMA,	/* `left` smoothed, with weight `number` */
};

/* In a pattern, `*` matches any text and `?` any one character. */
struct pattern_set {
	const char *subject; /* the name of what is tested */
	const char *const *items;
	uint32_t count;			    /* 0 tests whether it is undefined */
	struct attribute_subject attribute; /* for FIELD_ATTRIBUTE */
};

/* Powers of the base units: a rate of bytes is {.bytes = 1, .seconds = -1}. */
struct value_unit {
	int8_t bytes, packets, seconds;
};

/*
 * A value is a double: true is 1, false is 0 and undefined is NaN. Constant parts are folded, and
 * a tree is at most a few hundred nodes deep, so code may recurse over it.
 */
struct expr {
	enum expr_kind kind;
	struct value_unit unit;
	bool is_condition;
	uint32_t fields;    /* 1 << field for each EXPR_IN and EXPR_MATCH in this subtree */
	uint32_t variables; /* 1 << variable for each variable in this subtree */
	uint64_t hash;	    /* equal for nodes that expr_equal considers equal */
	const struct expr *left, *right;
	double number; /* also the fraction of an FN_QUANTILE */
	union {
		enum packet_variable variable;
		enum field field;
		enum aggregate_function function;
	};
	union {
		const struct value_set *set;
		const struct pattern_set *patterns;
		struct key_set keys;
	};
};

static inline bool expr_is_operator(const struct expr *expr)
{
	return expr->kind >= EXPR_NOT && expr->kind <= EXPR_GREATER_EQUAL;
}

/* Whether it is an aggregate over time slices, which includes those without packets. */
static inline bool expr_has_slices(const struct expr *expr)
{
	return expr->kind == EXPR_SUBGROUPS && expr->keys.fields & SLICE_FIELDS;
}

/* Compares structure and constants. Either argument may be NULL. */
bool expr_equal(const struct expr *a, const struct expr *b);

/* Returns the unit in which a reported value is shown. */
enum trumpet_unit units_get_display_unit(const struct expr *expr);

/* Events */

enum counting_side { AT_DESTINATION, AT_SOURCE };

struct event_action {
	/* ACTION_NOTIFY_CLOSE runs when the incident closes, and the others when it opens. */
	enum { ACTION_INSTALL, ACTION_NOTIFY, ACTION_RECORD, ACTION_NOTIFY_CLOSE } kind;
	const char *name; /* the template or hook */
	uint64_t lasting_ns;
};

/* A list that `let` defines. The events that use it share it. */
struct named_list {
	const char *name;
	struct value_set set;
	enum field field;   /* a field whose type matches the values */
	uint8_t digest[16]; /* of the name and the values; the same in every process */
};

/* One use of an attribute in an event's text. */
struct attribute_reference {
	const char *name;  /* such as "dst.service" */
	bool is_parameter; /* a template's $key */
	const struct attribute_reference *next;
};

struct event_def {
	const char *name;
	/* The canonical source, on one line. It refers to `lists` by name only. */
	const char *definition;
	const struct named_list *const *lists;
	uint32_t list_count;
	const struct attribute_reference *attributes; /* NULL if it reads none */
	bool is_template;    /* if set, only the members above and `parameters` are valid */
	uint32_t parameters; /* 1 << field for each $key of a template */

	/*
	 * `where`, split into two conditions that must both hold; NULL means true. The filter has
	 * only EXPR_IN, MATCH, NOT, AND and OR, and is evaluated when a flow is classified. The
	 * guard is evaluated per packet.
	 */
	const struct expr *filter, *guard;
	const struct expr *when; /* NULL for a periodic report */

	/* What a firing reports: the outermost aggregates of `when`, then the items of `show`. */
	uint32_t value_count;
	const char *const *value_names;
	const struct expr *const *values;
	const uint8_t *value_units; /* an enum trumpet_unit for each */

	struct key_set per;
	const struct local_key *local_keys; /* LOCAL_KEY_COUNT, or NULL if it has none */
	uint64_t every_ns, keep_ns;
	bool spans_capture; /* it has `every all`, and `every_ns` is EVERY_ALL_NS */
	uint32_t top;	    /* 0 means no limit */
	const struct expr *top_by;
	enum counting_side side; /* with the default applied */

	uint64_t for_ns, hold_ns;
	uint32_t action_count;
	const struct event_action *actions;
	bool has_record_action; /* one of the actions is ACTION_RECORD */
	uint32_t label_count;
	const struct trumpet_label *labels;
	const char *summary; /* see summary.h; NULL if it has none */

	struct event_store *store; /* owns the memory of all of the above */
};

/*
 * Returns the address field that decides which host counts a packet: the owner of the address of
 * rank 0 does, or if there is none, the owner of the address of rank 1.
 */
static inline enum field event_get_deciding_field(const struct event_def *event, int rank)
{
	return (event->side == AT_SOURCE) == (rank == 0) ? FIELD_SRC_IP : FIELD_DST_IP;
}

/* The window of `every all`. It starts at time 0, and is longer than any capture. */
constexpr uint64_t EVERY_ALL_NS = UINT64_C(8000000000) * NS_PER_S;

/* Returns the index of the first of the event's `values` that equals `expr`, or -1. */
int event_find_value(const struct event_def *event, const struct expr *expr);

/* Returns the longest duration that divides each time slice among `fields`, or 0 without any. */
uint64_t event_get_slice_ns(const struct event_def *event, uint32_t fields);
/* Fails with -EINVAL if the event can run only in a replay. */
int event_check_live(const struct event_def *event, struct trumpet_error *error);

struct event_file {
	const struct event_def *const *events;
	size_t count;
	struct event_store *store;
	bool has_read_files; /* its text uses file(), so it does not define the events by itself */
};

enum {
	EVENT_FILE_MAX_BYTES = 64 << 20,
	EVENT_FILE_MAX_EVENTS = 250000,
	EVENT_FILE_MAX_VALUES = 4000000, /* in all lists and filters; a prefix or a range is one */
	EVENT_MAX_TERMS = 20000,
	EVENT_MAX_NESTING = 64,
	EVENT_MAX_DEPTH = 256,
	EVENT_MAX_ALTERNATIVES = 65536, /* of a filter, once `and` is multiplied out over `or` */
	EVENT_MAX_NAME = 128,
	EVENT_MAX_VALUES = 256,
	EVENT_MAX_VALUE_NAME = 1000,
	EVENT_MAX_ACTIONS = 16,
	EVENT_MAX_TOP = 1000000000,
	EVENT_MAX_LABELS = 32,
	EVENT_MAX_LABEL_BYTES = 256,
	EVENT_MAX_SUMMARY_BYTES = 1000,
};

/*
 * Returns 0, -ENOMEM, or -EINVAL with "ORIGIN:LINE:COLUMN: cause". `text` need not be
 * NUL-terminated.
 */
int event_file_parse(const char *text, size_t size, const char *origin, struct event_file *file,
		     struct trumpet_error *error);

/* All zeros gives what event_file_parse does. */
struct event_parse_options {
	struct logger logger; /* for warnings, as "ORIGIN:LINE:COLUMN: cause" */
	bool reads_files;     /* allows file("PATH"), which blocks while it reads */
	const char
		*path; /* of the text. PATH is relative to it; if NULL, to the working directory */
	/* Also rejects events for their protocols. Stored events may be older than those checks. */
	bool is_user_input;
	size_t prefix_size; /* of generated text at the start, which positions do not count */
	/* Receives, by enum clause, where the last event's clauses begin in the text; or NULL. */
	const char **clause_positions;
};

int event_file_parse_with_options(const char *text, size_t size, const char *origin,
				  struct event_parse_options options, struct event_file *file,
				  struct trumpet_error *error);
void event_file_free(struct event_file *file);

/* Whether two events have the same source, ignoring comments, layout and letter case. */
bool event_equal(const struct event_def *a, const struct event_def *b);
/* Whether the events have the same labels, in any order. */
bool event_has_same_labels(const struct event_def *a, const struct event_def *b);
/* Writes a file that parses to these events. A list that several of them use is written once. */
void event_file_print(FILE *out, const struct event_def *const *events, size_t count);
/* Writes the list's `let` line, which must precede the events that use it. */
void named_list_print(FILE *out, const struct named_list *list);

/*
 * Checks that `template`, which may be NULL, is a template, and that `event` supplies all of its
 * $keys for the ACTION_INSTALL `action`. The parser cannot check templates from other files.
 */
int event_check_install(const struct event_def *event, const struct event_action *action,
			const struct event_def *template, struct trumpet_error *error);

/*
 * Creates the event `name` from `template`, substituting $srcIP and the other parameters from
 * `firing`. A name is a letter or `_`, then letters, digits, `_`, `-` and `.`, as in "culprit.17".
 */
int event_instantiate(const struct event_def *template, const char *name,
		      const struct trumpet_firing *firing, struct event_file *file,
		      struct trumpet_error *error);

/* The text of the firing's host or extended `field`. NULL if it lacks that, or it is undefined. */
const char *firing_find_key_text(const struct trumpet_firing *firing, enum field field);

const struct event_def *event_ref(const struct event_def *event);
void event_unref(const struct event_def *event);
