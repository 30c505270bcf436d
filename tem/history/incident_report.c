#include "history/incident_report.h"

#include <inttypes.h>
#include <math.h>

#include "incident/flow_ranking.h"
#include "language/query.h"

enum { DEFAULT_FLOWS = 10, COLUMNS = 100, MAX_STEPS = 20000, LEAD_STEPS = 5 };

struct timeline {
	uint64_t from_ns, step_ns;
	size_t step_count;
};

static struct timeline make_timeline(uint64_t from_ns, uint64_t until_ns, size_t max_steps)
{
	const uint64_t span_ns = until_ns - (from_ns = round_down(from_ns, MIN_TIMELINE_STEP_NS));
	const uint64_t step_ns = next_multiple((span_ns - 1) / max_steps, MIN_TIMELINE_STEP_NS);

	return (struct timeline){from_ns, step_ns, (span_ns - 1) / step_ns + 1};
}

/* Sets `bytes` to the total of `flows` in each step, and returns the maximum. */
static uint64_t sum_flows(const struct ranked_flow *flows, size_t count, struct timeline timeline,
			  uint64_t bytes[MAX_STEPS])
{
	uint64_t peak = 0;

	memset(bytes, 0, timeline.step_count * sizeof(*bytes));
	for (size_t i = 0; i < count; i++)
		ranked_flow_add_timeline(&flows[i], timeline.from_ns, timeline.step_ns, bytes,
					 timeline.step_count);
	for (size_t i = 0; i < timeline.step_count; i++)
		peak = max_u64(peak, bytes[i]);
	return peak;
}

/* JSON */

static void add_timeline(struct buffer *out, const struct ranked_flow *flows, size_t count,
			 struct timeline timeline)
{
	uint64_t bytes[MAX_STEPS];

	sum_flows(flows, count, timeline, bytes);
	jsonw_put_raw(out, "timeline", "[");
	for (size_t i = 0; i < timeline.step_count; i++)
		jsonw_put_uint(out, NULL, bytes[i]);
	buffer_puts(out, "]");
}

static void add_recording(struct buffer *out, const struct recording *recording,
			  struct flow_ranking ranking, size_t max_flows)
{
	const struct timeline timeline =
		make_timeline(ranking.first_ns, ranking.last_ns + 1, MAX_STEPS);

	jsonw_put_raw(out, "recording", "{");
	jsonw_put_bool(out, "partial", recording->partial);
	jsonw_put_uint(out, "packets", ranking.packets);
	jsonw_put_uint(out, "bytes", ranking.bytes);
	jsonw_put_uint(out, "flow_count", ranking.flow_count);
	jsonw_put_uint(out, "from_us", timeline.from_ns / NS_PER_US);
	jsonw_put_uint(out, "step_us", timeline.step_ns / NS_PER_US);
	add_timeline(out, ranking.flows, ranking.count, timeline);
	jsonw_put_raw(out, "flows", "[");
	for (size_t i = 0; i < min_u64(ranking.count, max_flows); i++) {
		const struct ranked_flow *flow = &ranking.flows[i];

		jsonw_put_raw(out, NULL, "{");
		jsonw_put_name(out, "group");
		format_group_json(out, &flow->group);
		format_group_text_member(out, &(struct trumpet_firing){.group = flow->group});
		if (flow->host)
			jsonw_put_string(out, "host", flow->host);
		else
			jsonw_put_uint(out, "flow_count", flow->flow_count);
		jsonw_put_uint(out, "packets", flow->packets);
		jsonw_put_uint(out, "bytes", flow->bytes);
		add_timeline(out, flow, 1, timeline);
		buffer_puts(out, "}");
	}
	buffer_puts(out, "]}");
}

static void add_json_report(struct buffer *out, const struct stored_incident *incident,
			    struct flow_ranking ranking, size_t max_flows)
{
	buffer_puts(out, "{");
	stored_row_put_members(out, &incident->row);
	if (incident->is_recorded)
		add_recording(out, &incident->recording, ranking, max_flows);
	buffer_puts(out, "}\n");
}

/* Text */

void buffer_put_bar(struct buffer *out, double fraction)
{
	static const char *const bars[] = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
	const size_t max_level = ARRAY_SIZE(bars) - 1;

	buffer_puts(out,
		    bars[fraction > 0 ? (size_t)ceil(fmin(fraction, 1) * (double)max_level) : 0]);
}

/* Returns the span of COLUMNS steps with the most bytes, after a lead-in of LEAD_STEPS. */
static struct timeline find_busiest_span(const struct flow_ranking *ranking)
{
	const struct timeline all =
		make_timeline(ranking->first_ns, ranking->last_ns + 1, MAX_STEPS);
	uint64_t bytes[MAX_STEPS], sum = 0, max_sum = 0;
	size_t first = 0;

	sum_flows(ranking->flows, ranking->count, all, bytes);
	for (size_t i = 0; i < all.step_count; i++) {
		sum += bytes[i] -
		       (i >= COLUMNS - LEAD_STEPS ? bytes[i - (COLUMNS - LEAD_STEPS)] : 0);
		if (sum > max_sum) {
			max_sum = sum;
			first = sub_saturate_u64(i + 1, COLUMNS - LEAD_STEPS);
		}
	}
	while (first + 1 < all.step_count && !bytes[first])
		first++;
	return (struct timeline){all.from_ns + sub_saturate_u64(first, LEAD_STEPS) * all.step_ns,
				 all.step_ns, COLUMNS};
}

static void draw_row(struct buffer *out, const uint64_t *bytes, size_t step_count, uint64_t peak)
{
	buffer_puts(out, " │");
	for (size_t i = 0; i < step_count; i++)
		buffer_put_bar(out, peak ? (double)bytes[i] / (double)peak : 0);
	buffer_puts(out, "│\n");
}

static void draw_chart(struct buffer *out, const struct flow_ranking *ranking, size_t flow_count,
		       struct timeline timeline)
{
	uint64_t bytes[MAX_STEPS], total_bytes[MAX_STEPS], peak = 0;
	const uint64_t total_peak =
		sum_flows(ranking->flows, ranking->count, timeline, total_bytes);

	for (size_t i = 0; i < flow_count; i++)
		peak = max_u64(peak, sum_flows(&ranking->flows[i], 1, timeline, bytes));
	const uint64_t offset_ns = round_down(sub_saturate_u64(timeline.from_ns, ranking->first_ns),
					      MIN_TIMELINE_STEP_NS);

	buffer_printf(out,
		      "\nBytes in each %s, from %s into the recording. A full bar is %" PRIu64
		      ", or for all flows %" PRIu64 ".\n",
		      DURATION_TEXT(timeline.step_ns), DURATION_TEXT(offset_ns), peak, total_peak);
	for (size_t i = 0; i < flow_count; i++) {
		buffer_printf(out, "%3zu", i + 1);
		sum_flows(&ranking->flows[i], 1, timeline, bytes);
		draw_row(out, bytes, timeline.step_count, peak);
	}
	buffer_puts(out, "all");
	draw_row(out, total_bytes, timeline.step_count, total_peak);
}

static void list_flows(struct buffer *out, const struct flow_ranking *ranking, size_t flow_count)
{
	static const char *const headings[][MAX_COLUMNS] = {
		{"", "FLOW", "PACKETS", "BYTES", "SHARE", "HOST"},
		{"", "GROUP", "PACKETS", "BYTES", "SHARE", "FLOWS"}};
	const bool is_regrouped = flow_count && !ranking->flows[0].host;
	struct table table = {.headings = headings[is_regrouped],
			      .right_aligned = is_regrouped ? 0x3d : 0x1d};

	for (size_t i = 0; i < flow_count; i++) {
		const struct ranked_flow *flow = &ranking->flows[i];

		buffer_printf(&table.cells, "%3zu\t", i + 1);
		format_group(&table.cells, &flow->group);
		buffer_printf(&table.cells, "\t%s\t%s\t%.1f%%\t", COUNT_TEXT(flow->packets),
			      COUNT_TEXT(flow->bytes),
			      100 * (double)flow->bytes / (double)(ranking->bytes ?: 1));
		buffer_put_escaped(&table.cells, flow->host ?: COUNT_TEXT(flow->flow_count));
		buffer_puts(&table.cells, "\t");
	}
	table_finish(&table, out);
}

/* Appends a newline, then `label`, the time and any `values`. */
static void add_time_line(struct buffer *out, const struct stored_row *row, const char *label,
			  uint64_t time_ns, const double *values)
{
	buffer_printf(out, "\n%-8s%s", label, TIME_TEXT(time_ns));
	if (values) {
		buffer_puts(out, "  ");
		stored_row_put_values(out, row, values);
	}
}

/* Appends the incident's row of the listing, and then its details. */
static void add_summary(struct buffer *out, const struct stored_row *row)
{
	const struct trumpet_incident *incident = &row->incident;
	const struct trumpet_firing *latest = &row->firing;
	struct table table = {0};

	stored_row_add_to_table(&table, row);
	table_finish(&table, out);
	if (!incident->blind && !row->fields.is_schema_1) {
		add_time_line(out, row, "first", incident->start_ns, incident->first_values);
		add_time_line(out, row, "peak", incident->peak_ns, incident->peak_values);
		add_time_line(out, row, "last", latest->start_ns, latest->values);
	}
	if (!incident->open)
		add_time_line(out, row, "closed", incident->closed_ns, NULL);
	if (incident->blind)
		return buffer_puts(out, incident->open ? "" : "\n");
	buffer_puts(out, row->fields.summary ? "\nsummary " : "");
	buffer_put_escaped(out, row->fields.summary ?: "");
	buffer_puts(out, row->fields.labels_json ? "\nlabels  " : "");
	buffer_put_escaped(out, row->fields.labels_json ?: "");
	buffer_printf(out, "\nfirings %s", COUNT_TEXT(incident->firings));
	buffer_puts(out, latest->attribute_count ? "\nabout   " : "");
	format_attributes(out, latest);
	buffer_puts(out, latest->missing_host_count ? "\nwithout " : "");
	format_names(out, latest->missing_hosts, latest->missing_host_count, " ");
	buffer_puts(out, "\n\n");
}

static void add_text_report(struct buffer *out, const struct stored_incident *incident,
			    struct flow_ranking ranking,
			    const struct incident_report_options *options)
{
	add_summary(out, &incident->row);
	if (incident->row.incident.blind)
		return;
	if (!incident->is_recorded)
		return buffer_puts(
			out,
			"No packets were recorded. An event asks for them with `then record`.\n");

	const size_t flow_count = min_u64(ranking.count, options->max_flows ?: DEFAULT_FLOWS);
	const uint64_t from_ns = ranking.first_ns + options->from_ns;
	const uint64_t until_ns = options->until_ns > options->from_ns
					  ? ranking.first_ns + options->until_ns
					  : round_down(from_ns, MIN_TIMELINE_STEP_NS) +
						    COLUMNS * MIN_TIMELINE_STEP_NS;

	buffer_printf(out, "Recorded %" PRIu64 " packets of %zu flows in ", ranking.packets,
		      ranking.flow_count);
	buffer_put_duration(
		out, next_multiple(ranking.last_ns - ranking.first_ns, MIN_TIMELINE_STEP_NS));
	buffer_puts(out, incident->recording.partial ? " (partial).\n\n" : ".\n\n");
	list_flows(out, &ranking, flow_count);
	if (flow_count)
		draw_chart(out, &ranking, flow_count,
			   options->from_ns || options->until_ns
				   ? make_timeline(from_ns, until_ns, COLUMNS)
				   : find_busiest_span(&ranking));
}

static int parse_keys(const char *text, struct key_set *keys, struct trumpet_error *error)
{
	return query_parse_keys(text, "--by", keys, error) ?: flow_ranking_check_keys(keys, error);
}

int incident_report_write(struct database *database, const char *id_text,
			  const struct incident_report_options *options, bool json,
			  struct buffer *out, struct trumpet_error *error)
{
	struct stored_incident incident = {0};
	struct flow_ranking ranking = {0};
	struct key_set keys;
	int rc = options->keys ? parse_keys(options->keys, &keys, error) : 0;

	rc = rc ?: history_get_incident(database, id_text, &incident, error);
	if (!rc && (!flow_ranking_build(&incident.recording, &ranking) ||
		    (options->keys && !flow_ranking_regroup(&ranking, &incident.recording, &keys))))
		rc = error_no_memory(error);
	if (!rc && json)
		add_json_report(out, &incident, ranking, options->max_flows ?: DEFAULT_FLOWS);
	else if (!rc)
		add_text_report(out, &incident, ranking, options);
	flow_ranking_free(&ranking);
	stored_incident_free(&incident);
	return rc;
}
