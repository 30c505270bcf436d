#include "flow_listing.h"

#include <errno.h>
#include <math.h>

#include "app/export/stream/record_json.h"

enum flow_column {
	COLUMN_PACKETS,
	COLUMN_BYTES,
	COLUMN_RATE,
	COLUMN_LOST,
	COLUMN_RTT,
	COLUMN_GAP_MEAN,
	COLUMN_GAP_P99,
	COLUMN_REVERSE_PACKETS,
	COLUMN_REVERSE_BYTES,
	/* In CSV these follow `partial`. */
	COLUMN_START,
	COLUMN_DURATION,
	COLUMN_FLAGS,
	COLUMN_COUNT
};

static const struct {
	const char *name, *heading;
} columns[COLUMN_COUNT] = {
	{"packets", "PACKETS"},
	{"bytes", "BYTES"},
	{"rate", "MBIT/S"},
	{"lost", "LOST"},
	{"rtt", "RTT"},
	{"gap_mean", "GAP MEAN"},
	{"gap_p99", "GAP P99"},
	{"reverse_packets", "REVERSE PACKETS"},
	{"reverse_bytes", "REVERSE BYTES"},
	{"start", "START"},
	{"duration", "DURATION"},
	{"flags", "FLAGS"},
};

struct flow_row {
	struct trumpet_flow flow;
	double values[COLUMN_COUNT]; /* NaN where undefined */
	uint64_t start_ns;	     /* COLUMN_START has it inexactly, for sorting */
};

/* `index` is of a meter. A conversation has that of its first one. */
struct sort_entry {
	double rank;
	uint32_t index;
};

static bool has_column(const struct flow_listing *listing, enum flow_column column)
{
	if (column == COLUMN_GAP_MEAN || column == COLUMN_GAP_P99)
		return !listing->has_conversations;
	return listing->has_conversations ||
	       (column != COLUMN_REVERSE_PACKETS && column != COLUMN_REVERSE_BYTES);
}

#define FOR_EACH_COLUMN(column, listing)                                        \
	for (enum flow_column(column) = 0; (column) < COLUMN_COUNT; (column)++) \
		if (has_column(listing, column))

int flow_listing_init(struct flow_listing *listing, struct trumpet_error *error)
{
	SCOPED_BUFFER names = {0};
	size_t count = 0;

	if (listing->every_ns)
		listing->headings[count++] = "TIME";
	listing->headings[count++] = listing->has_conversations ? "CONVERSATION" : "FLOW";
	listing->output->table =
		(struct table){.headings = listing->headings, .right_aligned = ~0U << count};
	listing->sort_column = COLUMN_FLAGS;
	FOR_EACH_COLUMN(column, listing)
	{
		listing->headings[count++] = columns[column].heading;
		if (!strcasecmp(columns[column].name, listing->sort ?: "bytes"))
			listing->sort_column = column;
		if (column < COLUMN_DURATION)
			buffer_printf(&names, "%s%s", column ? ", " : "", columns[column].name);
	}
	listing->output->table.right_aligned &= ~(1U << (count - 1));
	if (listing->sort_column == COLUMN_FLAGS)
		return error_set(error, EINVAL, "--sort takes %s or duration, not '%s'",
				 buffer_cstr(&names), listing->sort);
	return 0;
}

/* Rows */

static void set_times(struct flow_row *row, struct flow_record_times times)
{
	const bool has_packets = row->values[COLUMN_PACKETS] > 0;

	row->start_ns = times.first_ns;
	row->values[COLUMN_START] = has_packets ? (double)times.first_ns : NAN;
	row->values[COLUMN_DURATION] =
		has_packets ? (double)(times.last_ns - times.first_ns) / NS_PER_S : NAN;
}

static double get_rate(uint64_t bytes, uint64_t duration_ns)
{
	return duration_ns ? (double)bytes / ((double)duration_ns / NS_PER_S) : NAN;
}

/* Leaves out the flow and COLUMN_GAP_P99, which cost the most. */
static void measure_flow(const struct flow_listing *listing, const struct flow_cache *cache,
			 uint32_t index, struct flow_row *row)
{
	const struct flow_meter *meter = &cache->meters[index];
	const struct flow_spacing *spacing = &cache->spacings[index];

	row->values[COLUMN_PACKETS] = (double)meter->packets;
	row->values[COLUMN_BYTES] = (double)meter->bytes;
	/* Without --every, a flow's rate is measured from its first packet to its last. */
	row->values[COLUMN_RATE] =
		listing->every_ns ? get_rate(meter->bytes, listing->every_ns)
				  : get_rate(meter->bytes - cache->first_bytes[index],
					     sub_saturate_u64(meter->last_ns - meter->first_ns,
							      spacing->idle_ns));
	row->values[COLUMN_LOST] = meter->retransmissions;
	row->values[COLUMN_RTT] = flow_meter_get_rtt(meter);
	row->values[COLUMN_GAP_MEAN] =
		spacing->gap_count ? (double)spacing->gap_sum / (double)spacing->gap_count : NAN;
	row->values[COLUMN_FLAGS] = meter->tcp_flags;
	set_times(row, (struct flow_record_times){meter->first_ns, meter->last_ns});
}

static void measure_conversation(const struct flow_listing *listing, const struct flow_cache *cache,
				 uint32_t index, struct flow_row *row)
{
	const struct flow_record record = flow_cache_get_record(cache, index / DIRECTION_COUNT);
	const struct flow_meter *forward = record.meters[FORWARD],
				*reverse = record.meters[REVERSE];
	const struct flow_record_times times = flow_record_get_times(&record);
	const double forward_rtt = flow_meter_get_rtt(forward),
		     reverse_rtt = flow_meter_get_rtt(reverse);

	row->flow = record.flow;
	row->values[COLUMN_PACKETS] = (double)(forward->packets + reverse->packets);
	row->values[COLUMN_BYTES] = (double)(forward->bytes + reverse->bytes);
	row->values[COLUMN_RATE] = get_rate(forward->bytes + reverse->bytes,
					    listing->every_ns ?: times.last_ns - times.first_ns);
	row->values[COLUMN_LOST] = (double)forward->retransmissions + reverse->retransmissions;
	/* Each direction's is from the monitor to one end and back, so the two add up. */
	row->values[COLUMN_RTT] = isnan(forward_rtt) || isnan(reverse_rtt)
					  ? fmax(forward_rtt, reverse_rtt)
					  : forward_rtt + reverse_rtt;
	row->values[COLUMN_REVERSE_PACKETS] = (double)reverse->packets;
	row->values[COLUMN_REVERSE_BYTES] = (double)reverse->bytes;
	row->values[COLUMN_FLAGS] = forward->tcp_flags | reverse->tcp_flags;
	set_times(row, times);
}

static void measure_row(const struct flow_listing *listing, struct flow_cache *cache,
			uint32_t index, bool has_quantile, struct flow_row *row)
{
	if (listing->has_conversations)
		return measure_conversation(listing, cache, index, row);
	measure_flow(listing, cache, index, row);
	row->flow = flow_cache_get_flow(cache, index);
	row->values[COLUMN_GAP_P99] =
		has_quantile ? flow_cache_get_gap_quantile(cache, index, 0.99) : NAN;
}

/* Formats */

/* For CSV and JSON, without quotes. The value must be defined. */
static void put_value(struct buffer *out, const struct flow_row *row, enum flow_column column)
{
	if (column == COLUMN_START)
		buffer_put_time(out, row->start_ns);
	else if (column == COLUMN_FLAGS)
		format_tcp_flags(out, (uint8_t)row->values[column]);
	else
		buffer_put_double(out, row->values[column]);
}

static void format_csv_heading(const struct flow_listing *listing, struct buffer *out)
{
	buffer_puts(out, "time,srcIP,dstIP,srcPort,dstPort,protocol,vlan,vni");
	FOR_EACH_COLUMN(column, listing)
	buffer_printf(out, "%s,%s", column == COLUMN_START ? ",partial" : "", columns[column].name);
	buffer_puts(out, "\n");
}

static void format_csv_row(const struct flow_listing *listing, const struct flow_row *row,
			   uint64_t start_ns, bool is_partial)
{
	const struct trumpet_group group = flow_get_group(&row->flow);
	struct buffer *out = &listing->output->pending;

	if (!listing->has_rows)
		format_csv_heading(listing, out);
	if (listing->every_ns)
		buffer_put_time(out, start_ns);
	for (enum field field = 0; field <= FIELD_VNI; field++) {
		buffer_puts(out, ",");
		format_group_field(out, &group, field);
	}
	FOR_EACH_COLUMN(column, listing)
	{
		if (column == COLUMN_START)
			buffer_puts(out, is_partial ? ",true" : ",false");
		buffer_puts(out, ",");
		if (!isnan(row->values[column]))
			put_value(out, row, column);
	}
	buffer_puts(out, "\n");
}

static void format_json_row(const struct flow_listing *listing, const struct flow_row *row,
			    uint64_t start_ns, bool is_partial)
{
	const struct trumpet_group group = flow_get_group(&row->flow);
	struct buffer *out = &listing->output->pending;

	buffer_puts(out, "{");
	if (listing->every_ns)
		jsonw_put_time(out, "time", start_ns);
	jsonw_put_name(out, "flow");
	format_group_json(out, &group);
#pragma GCC unroll 12
	FOR_EACH_COLUMN(column, listing)
	{
		if ((column != COLUMN_START && column != COLUMN_FLAGS) ||
		    isnan(row->values[column])) {
			jsonw_put_double(out, columns[column].name, row->values[column]);
			continue;
		}
		jsonw_put_raw(out, columns[column].name, "\"");
		put_value(out, row, column);
		buffer_puts(out, "\"");
	}
	buffer_puts(out, is_partial ? ",\"partial\":true}\n" : "}\n");
}

/* As "%.3f", which takes longer than the rest of the row. */
static void put_three_decimals(struct buffer *out, double value)
{
	const uint64_t thousandths = (uint64_t)llrint(fmin(value * 1000, 0x1p62));
	const char fraction[] = {'.', (char)('0' + thousandths / 100 % 10),
				 (char)('0' + thousandths / 10 % 10),
				 (char)('0' + thousandths % 10)};

	buffer_put_uint(out, thousandths / 1000);
	buffer_append(out, fraction, sizeof(fraction));
}

static void format_table_row(const struct flow_listing *listing, const struct flow_row *row,
			     uint64_t start_ns, bool is_partial)
{
	const struct trumpet_group group = flow_get_group(&row->flow);
	struct buffer *cell = &listing->output->table.cells;

	if (listing->every_ns) {
		buffer_put_time(cell, start_ns);
		buffer_puts(cell, "\t");
	}
	format_group(cell, &group);
	buffer_puts(cell, is_partial && listing->every_ns ? " (partial)\t" : "\t");
	FOR_EACH_COLUMN(column, listing)
	{
		const double value = row->values[column];

		if (isnan(value) || (column == COLUMN_FLAGS && value == 0))
			buffer_puts(cell, "-");
		else if (column == COLUMN_RTT || column == COLUMN_DURATION)
			buffer_put_duration(cell, (uint64_t)llrint(value * 1e6) * NS_PER_US);
		else if (column == COLUMN_RATE)
			put_three_decimals(cell, value * 8 / 1e6);
		else if (column == COLUMN_GAP_MEAN)
			buffer_put_rounded(cell, value, 4);
		else
			put_value(cell, row, column);
		buffer_puts(cell, "\t");
	}
}

/* Sorting */

/* Ties stay in the order in which their connections began. */
static int compare_entries(const void *left, const void *right)
{
	const struct sort_entry *a = left, *b = right;

	return a->rank != b->rank ? COMPARE(b->rank, a->rank) : COMPARE(a->index, b->index);
}

/* Lists the rows: the earliest start or else the largest value first, and undefined ones last. */
static size_t sort_rows(const struct flow_listing *listing, struct flow_cache *cache,
			struct sort_entry *entries)
{
	const enum flow_column column = listing->sort_column;
	const uint32_t step = listing->has_conversations ? DIRECTION_COUNT : 1;
	size_t count = 0;

	for (uint32_t index = 0; index < cache->used_count * DIRECTION_COUNT; index += step) {
		struct flow_row row;

		if (step == 1 && !cache->meters[index].packets && !cache->meters[index].rtt_count)
			continue;
		measure_row(listing, cache, index, column == COLUMN_GAP_P99, &row);

		const double rank =
			column == COLUMN_START ? -row.values[column] : row.values[column];

		entries[count++] = (struct sort_entry){isnan(rank) ? -INFINITY : rank, index};
	}
	qsort(entries, count, sizeof(*entries), compare_entries);
	return min_u64(count, listing->top ?: SIZE_MAX);
}

void flow_listing_print(struct flow_listing *listing, struct flow_cache *cache, uint64_t start_ns,
			bool is_partial)
{
	enum { PREFETCH_ROWS = 2 };
	struct sort_entry *entries =
		calloc((size_t)cache->used_count * DIRECTION_COUNT, sizeof(*entries));
	const size_t count = entries ? sort_rows(listing, cache, entries) : 0;
	auto format_row = listing->csv	  ? format_csv_row
			  : listing->json ? format_json_row
					  : format_table_row;

	listing->output->pending.failed |= !entries;
	for (size_t i = 0; i < count && !listing->output->rc; i++) {
		struct flow_row row;

		if (i + PREFETCH_ROWS < count) {
			flow_cache_prefetch(cache, entries[i + PREFETCH_ROWS].index);
			prefetch(cache->spacings[entries[i + 1].index].gaps);
		}
		measure_row(listing, cache, entries[i].index, true, &row);
		format_row(listing, &row, start_ns, is_partial);
		listing->has_rows = true;
		output_flush_if_full(listing->output);
	}
	free(entries);
	output_flush(listing->output);
}
