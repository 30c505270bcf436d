#include "datapath/packet_log.h"

enum { PREFETCH_ENTRIES = 16 };

struct log_writer {
	struct log_entry *entries;
	uint64_t mask, head;
	const struct flow *slots;
};

static ALWAYS_INLINE struct log_entry *append_entry(struct log_writer *writer,
						    const struct flow *flow, uint64_t flags)
{
	struct log_entry *entry = &writer->entries[writer->head++ & writer->mask];
	const uint64_t hash = hash_fold(flow->id.a ^ hash_secret[0], flow->id.b ^ hash_secret[1]);

	prefetch((const void *)((uintptr_t)entry + PREFETCH_ENTRIES * sizeof(*entry)));
	prefetch((const void *)((uintptr_t)entry + PREFETCH_ENTRIES * sizeof(*entry) + CACHE_LINE));
	entry->tag = (hash & ~(uint64_t)LOG_FLAG_MASK) | flags;
	entry->slot = (uint32_t)(flow - writer->slots);
	return entry;
}

static ALWAYS_INLINE void append_packets(struct log_writer *writer, const struct burst *burst,
					 const struct sample_batch *batch, uint64_t rows)
{
	const uint64_t lost_rows = batch->var_rows[VAR_IS_LOST],
		       gap_rows = batch->var_rows[VAR_GAP], first_rows = ~batch->var_rows[VAR_IAT];

	FOR_EACH_BIT (row, rows) {
		struct log_entry *entry = append_entry(writer, batch->flows[row],
						       (lost_rows >> row & 1) * LOG_LOST +
							       (first_rows >> row & 1) * LOG_FIRST +
							       (gap_rows >> row & 1) * LOG_HAS_GAP);

		entry->gap = (uint32_t)(int64_t)batch->values[VAR_GAP][row];
		recorded_packet_fill(&entry->packet, burst, row);
	}
}

/* For an ACK's row whose flow is not simply the reverse of the ACK's own. */
static NOINLINE void set_acked_key(struct log_entry *entry, const struct trumpet_core *core,
				   size_t row)
{
	const struct flow_key key = sample_batch_get_key(&core->acks, &core->burst, row);

	recorded_packet_set_key(&entry->packet, &key);
	entry->packet.time_ns = core->now_ns;
	entry->tag &= ~(uint64_t)LOG_REVERSED;
}

static ALWAYS_INLINE void append_rtts(struct log_writer *writer, const struct trumpet_core *core,
				      uint64_t rows)
{
	const struct sample_batch *batch = &core->acks;
	const uint64_t other_rows = core->burst.departure_packet ? rows : batch->key_rows;

	FOR_EACH_BIT (row, rows) {
		struct log_entry *entry =
			append_entry(writer, batch->flows[row], LOG_RTT | LOG_REVERSED);

		if (UNLIKELY(other_rows >> row & 1))
			set_acked_key(entry, core, row);
		else
			recorded_packet_fill(&entry->packet, &core->burst, row);
		entry->packet.seq_ack = (uint64_t)(int64_t)batch->values[VAR_RTT][row];
	}
}

/* Under a guard such as `rtt > 5ms`, the packets that count are the segments that ACKs time. */
static ALWAYS_INLINE void append_timed_segments(struct log_writer *writer,
						const struct trumpet_core *core, uint64_t rows)
{
	const struct sample_batch *batch = &core->acks;

	FOR_EACH_BIT (row, rows) {
		struct log_entry *entry =
			append_entry(writer, batch->flows[row],
				     (batch->var_rows[VAR_IS_LOST] >> row & 1) * LOG_LOST);

		set_acked_key(entry, core, row);
		if (batch->var_rows[VAR_RTT] >> row & 1)
			entry->packet.volume = (uint32_t)batch->values[VAR_VOLUME][row];
	}
}

CLONED void packet_log_add(struct trumpet_core *core, struct sample_batch *batch)
{
	struct packet_log *log = core->log;
	struct log_writer writer = {log->entries, log->mask, counter_get(&log->head),
				    core->flows.slots};
	const bool has_packets = log->selection->sources == batch->source;
	double scratch[BURST_FRAMES];
	uint64_t rows = 0;

	FOR_EACH_BIT (row, batch->rows)
		rows |= (uint64_t)batch->classes[row]->layout->logs_packets << row;
	if (rows && log->selection->guard)
		rows = sample_batch_evaluate(batch, &core->burst, log->selection, rows, scratch)
			       .rows;
	if (writer.head + 2 * BURST_FRAMES >
	    atomic_load_explicit(&log->tail, memory_order_acquire) + log->mask) {
		if (!log->drain)
			return counter_add(&log->lost_count,
					   has_packets ? __builtin_popcountll(rows) : 0);
		log->drain(log->owner);
	}
	if (has_packets && batch->source == FROM_PACKET)
		append_packets(&writer, &core->burst, batch, rows);
	else if (UNLIKELY(has_packets))
		append_timed_segments(&writer, core, rows);
	if (batch->source == FROM_ACK)
		append_rtts(&writer, core, rows & batch->var_rows[VAR_RTT]);
	atomic_store_explicit(&log->head, writer.head, memory_order_release);
}
