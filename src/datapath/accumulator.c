#include "datapath/accumulator.h"

/* `units` is the size of the accumulator without its key. */
static ALWAYS_INLINE void clear_cells(struct accumulator *accum, const struct accum_layout *layout,
				      const struct accum_field *fields, size_t units)
{
	typedef uint64_t unit __attribute__((vector_size(STATS_UNIT_BYTES), may_alias));

	for (size_t i = 1; i < units; i++)
		((volatile unit *)accum)[i] =
			(unit){}; /* volatile, or it becomes a call of memset */
	for (uint32_t i = layout->first_extreme; i < layout->end_extreme; i++)
		if (fields[i].kind >= MEASURE_MIN && fields[i].kind != MEASURE_SAMPLES)
			measure_clear(MEASURE_MIN, &accum->cells[fields[i].cell]);
}

static ALWAYS_INLINE struct accumulator *
append_accum(struct trumpet_core *core, const struct flow_class *class, enum accum_kind kind)
{
	const struct accum_layout *layout = &class->layout->accums[kind];
	const struct accum_field *fields = &core->classes.fields[layout->first_field];
	struct accumulator *accum = stats_ring_append(accum_get_ring(core, kind), layout->units,
						      core->now_ns, kind != ACCUM_CLASS);

	if (UNLIKELY(!accum))
		return NULL;
	*accum = (struct accumulator){
		.tag = (kind == ACCUM_CLASS ? RECORD_CLASS_ACCUM : RECORD_FLOW_ACCUM) |
		       (layout->units > RECORD_UNITS_MASK ? 0 : layout->units)
			       << RECORD_UNITS_SHIFT |
		       class_get_index(&core->classes, class) << RECORD_NUMBER_SHIFT};
	prefetch((char *)accum + 8 * CACHE_LINE);
	clear_cells(accum, layout, fields, layout->units - (kind == ACCUM_CLASS ? 0 : KEY_UNITS));
	return accum;
}

struct accumulator *accum_open_class(struct trumpet_core *core, struct flow_class *class)
{
	struct accumulator *accum = append_accum(core, class, ACCUM_CLASS);

	if (accum) {
		class->accum = core->stats.head - class->layout->accums[ACCUM_CLASS].units;
	} else {
		core_add_counter(core, COUNTER_JOURNAL_FULL, 1);
		stats_ring_mark_partial(&core->stats, PARTIAL_ALL, core->now_ns, core->now_ns);
	}
	return accum;
}

static ALWAYS_INLINE struct accumulator *append_flow_accum(struct trumpet_core *core,
							   struct flow_class *class,
							   struct flow *flow, enum accum_kind kind,
							   struct flow_key **key)
{
	const uint32_t units = class->layout->accums[kind].units;
	struct accumulator *accum = append_accum(core, class, kind);

	if (UNLIKELY(!accum)) {
		core->packets.lacks_accums = true;
		accum_set_flag(core, class, ACCUM_MISSING_FLOWS);
		return NULL;
	}
	*key = accum_get_key(accum, units);
	accum_set_position(core, class, flow, kind, accum_get_ring(core, kind)->head - units);
	return accum;
}

struct accumulator *accum_append_flow(struct trumpet_core *core, struct flow_class *class,
				      struct flow *flow, enum accum_kind kind,
				      struct flow_key **key)
{
	return append_flow_accum(core, class, flow, kind, key);
}

struct accumulator *accum_open_flow(struct trumpet_core *core, struct flow_class *class,
				    struct flow *flow, enum accum_kind kind, size_t index)
{
	struct flow_key *key;
	struct accumulator *accum =
		kind == ACCUM_FLOW ? append_flow_accum(core, class, flow, ACCUM_FLOW, &key)
				   : append_flow_accum(core, class, flow, ACCUM_LONG, &key);

	if (accum)
		burst_get_key(key, &core->burst, index);
	return accum;
}
