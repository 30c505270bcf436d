/*
 * Flows that match the same rules, and have the same values of the plan's extended fields, share a
 * class, which says what to measure for them. The core supplies the memory, and only its thread
 * uses the table.
 *
 * A flow finds its class by its signature, and only a new signature searches the trigger index.
 * Class ids only increase, so a new plan or a full table invalidates all classes in constant time,
 * and each flow is classified again at its next packet.
 */
#pragma once

#include "datapath/stats_ring.h"
#include "plan/plan.h"

/* A plan with one core's scratch arrays, whose sizes depend on it. The host owns it. */
struct core_plan {
	const struct plan *plan;
	uint32_t *rule_generations, *op_generations; /* zeroed; one per rule and per op */
	uint32_t *matched_rules;		     /* one per rule */
	/* One per subject of the plan's attributes; then its `measured_count` for each class. */
	const struct symbol **flow_attributes, **class_attributes;
};

/* One op in an accumulator: the members of its measure_op that samples need, and its first cell. */
struct accum_field {
	uint32_t all_of;
	uint8_t kind, variable;
	bool interpreted, in_seconds;
	uint32_t cell, op_id;
};

/* A layout's fields are sorted by group, so that each kind of sample scans one range of them. */
enum field_group { FIELDS_PACKET, FIELDS_PACKET_AND_ACK, FIELDS_ACK, FIELD_GROUP_COUNT };

/* The layout of an accumulator. */
struct accum_layout {
	uint32_t first_field, field_count;
	uint32_t groups[FIELD_GROUP_COUNT]; /* the first field of each */
	uint32_t units;
	uint32_t first_extreme, end_extreme; /* these fields include all that do not start at 0 */
};

enum {
	/* Any packet may have these, so they rule out no packet. */
	VARS_NUMERIC = VARS_ALWAYS | ((VARS_ALWAYS - 1) & ~(VARS_BOOLEAN | VARS_INSPECTED)),
};

enum class_flag {
	CLASS_SAMPLES_ALL = VAR_BIT(VOLUME), /* stands for any of the VARS_NUMERIC */
	/* a packet with none of these changes no field */
	CLASS_VAR_MASK = CLASS_SAMPLES_ALL | VARS_BOOLEAN | VARS_INSPECTED,
	CLASS_COUNTS = 1 << 24, /* every packet adds to the class's accumulator */
	CLASS_COUNTS_FLOWS = CLASS_COUNTS << ACCUM_FLOW,
	CLASS_SAMPLES_ACKS = 1 << 23,
	CLASS_READS_SEGMENTS = 1 << 22, /* an op reads variables of the segment that an ACK times */
	CLASS_RECORDS = 1 << 27,
	/* a packet with no rare variable only adds to one accumulator */
	CLASS_COUNT_ONLY = 1 << 28,
	CLASS_BATCHABLE = 1 << 29, /* its samples may wait for a flush; see sample_batch.h */
	CLASS_HAS_LONG = 1 << 30,  /* its flows have ACCUM_LONG accumulators */
};

/* Classes with the same ops share one layout, so that it stays in the cache. */
struct class_layout {
	struct accum_layout accums[ACCUM_KINDS];
	uint64_t hash; /* of its ops */
	bool logs_packets;
};

/* What every packet reads of its class. It is small, so that thousands stay in the cache. */
struct flow_class {
	uint64_t accum;	    /* a position in the stats ring; see accumulator.h */
	uint32_t read_mask; /* the variables that its ops read */
	uint32_t flags;
	const struct class_layout *layout;
	uint64_t hash; /* the sum of its rules' hashes and of its packet_fields' */
};

static_assert(CLASS_VAR_MASK < CLASS_READS_SEGMENTS, "the flags follow the variables");

/* If so, flow.accum caches the class's accumulator. */
static ALWAYS_INLINE bool class_shares_accum(const struct flow_class *class)
{
	return (class->flags & (CLASS_COUNT_ONLY | CLASS_COUNTS)) ==
	       (CLASS_COUNT_ONLY | CLASS_COUNTS);
}

static ALWAYS_INLINE uint64_t class_is_recorded(const struct flow_class *class)
{
	return !!(class->flags & CLASS_RECORDS);
}

/* It outlives its class, until `capacity` more have been created. */
struct class_fields {
	struct packet_fields fields;
	uint32_t class;
};

/* What decides a flow's class, with the core_plan's `flow_attributes`. */
struct class_query {
	const struct flow_key *key;
	const struct packet_fields *fields; /* NULL unless the plan has `class_fields` */
	uint8_t side_mask;
};

struct class_cache_entry {
	struct flow_signature signature;
	uint32_t class;
};

enum { FIELDS_PER_CLASS = 2, HASH_SLOTS_PER_CLASS = 2, DIRECT_SLOTS_PER_CLASS = 2 };
enum { LAYOUT_CACHE_SIZE = 256, CLASSES_PER_LAYOUT = 8 };
/* On average. This keeps the host's memory for a core's classes under a third of the core's. */
enum { FANOUT_BYTES_PER_CLASS = 512 };

struct class_table {
	struct flow_class *items;
	struct class_layout *layouts;
	uint32_t base, count; /* items[i] has the id base + i */
	uint32_t capacity;    /* a power of two */
	struct accum_field *fields;
	uint32_t field_count, layout_count, generation;
	struct class_cache_entry *by_signature; /* a two-way cache of `capacity` entries */
	uint32_t *direct; /* by signature index, used instead if the plan has few */
	uint32_t *by_hash;
	/* By class id modulo `capacity`. They are written only if the plan has `class_fields`. */
	struct class_fields *values;
	uint64_t *fingerprints; /* see packet_fields_get_fingerprint */
	struct core_plan *core_plan;
	bool merges_tiers; /* ACCUM_LONG events use ACCUM_FLOW accumulators */
	bool is_full;	   /* a class did not fit since the last reset */
	uint64_t searches;
	uint64_t fanout_bytes;		       /* the sum over all classes of their rules' */
	uint32_t by_layout[LAYOUT_CACHE_SIZE]; /* by layout hash: the latest class that has it */
};

static ALWAYS_INLINE bool class_is_valid(const struct class_table *classes, uint32_t id)
{
	return id - classes->base < classes->count;
}

static ALWAYS_INLINE struct flow_class *class_get(const struct class_table *classes, uint32_t id)
{
	return &classes->items[id - classes->base];
}

static ALWAYS_INLINE uint32_t class_get_index(const struct class_table *classes,
					      const struct flow_class *class)
{
	return (uint32_t)(class - classes->items);
}

/* The values of the attributes that measures test, for the class at `index`. */
static inline const struct symbol **class_get_attributes(const struct class_table *classes,
							 uint32_t index)
{
	const struct core_plan *core_plan = classes->core_plan;

	return core_plan->class_attributes +
	       (size_t)index * core_plan->plan->attributes.measured_count;
}

/* NULL if the class had none, or they have been overwritten. `id` need not be valid. */
static inline const struct packet_fields *class_find_fields(const struct class_table *classes,
							    uint32_t id)
{
	const struct class_fields *entry = &classes->values[id & (classes->capacity - 1)];

	return id && entry->class == id ? &entry->fields : NULL;
}

/* Whether a later class has overwritten the fields that class `id` may have had. */
static inline bool class_has_lost_fields(const struct class_table *classes, uint32_t id)
{
	return id && (int32_t)(classes->values[id & (classes->capacity - 1)].class - id) > 0;
}

/*
 * The key's slot in `direct`, which may hold an invalid id. NULL if there are too many signatures.
 */
static ALWAYS_INLINE uint32_t *class_table_get_slot(const struct class_table *classes,
						    const struct flow_key *key, uint8_t side_mask)
{
	const struct plan *plan = classes->core_plan->plan;
	const uint32_t mask_count = plan->by_owner ? SIDE_MASK_ALL + 1 : 1;

	if (plan->class_fields ||
	    plan->index.signature_count * mask_count > classes->capacity * DIRECT_SLOTS_PER_CLASS)
		return NULL;
	return &classes->direct[index_get_signature_index(&plan->index, key) * mask_count +
				(side_mask & (mask_count - 1))];
}

/* Invalidates every class. */
void class_table_reset(struct class_table *classes, struct core_plan *core_plan);

/*
 * Returns the class id for `query`, and describes a new class in `ring`. Returns 0 if the table or
 * the ring has no space.
 */
uint32_t class_table_find(struct class_table *classes, struct stats_ring *ring,
			  const struct class_query *query);
