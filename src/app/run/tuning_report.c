/* Chooses candidate thresholds, counts their firings, and writes the report. */
#include <math.h>

#include "app/output/format.h"
#include "app/output/table.h"
#include "app/run/tuning_state.h"
#include "language/print.h"
#include "util/map.h"

enum { MAX_CANDIDATES = 12, MAX_BUCKETS = 14, BAR_COLUMNS = 40 };
enum { LOG_SCALE_RATIO = 10 }; /* of the maximum to the median, above which buckets grow */

static const struct {
	const char *name;
	double fraction;
} QUANTILES[] = {{"min", 0},   {"p1", 0.01},  {"p10", 0.1},	{"p50", 0.5},
		 {"p90", 0.9}, {"p99", 0.99}, {"p99.9", 0.999}, {"max", 1}};

struct candidate {
	double threshold;
	bool is_counted; /* false if the samples that it needs were pruned */
	uint64_t firing_count, group_count, incident_count;
};

struct histogram {
	size_t bucket_count;
	double edges[MAX_BUCKETS + 1]; /* bucket i is [edges[i], edges[i + 1]) */
	uint64_t counts[MAX_BUCKETS];
};

/* What the report says about one comparison. */
struct comparison_report {
	const struct tuning *tuning;
	const struct tuned_comparison *comparison;
	enum trumpet_unit unit;
	char *value_text;
	struct histogram histogram;
	struct candidate candidates[MAX_CANDIDATES];
	size_t candidate_count;
};

static double get_quantile(const struct tuned_comparison *comparison, double fraction)
{
	if (fraction == 0 || fraction == 1)
		return fraction == 0 ? comparison->min : comparison->max;
	return fmin(fmax(sketch_quantile(comparison->sketch, fraction), comparison->min),
		    comparison->max);
}

/* Numbers are round as people read them, which for a byte rate is in bits. */
static double get_display_scale(const struct comparison_report *report)
{
	return report->unit == TRUMPET_UNIT_BYTES_PER_SECOND ? 8 : 1;
}

/* Rounds to two significant digits. */
static double round_value(const struct comparison_report *report, double value)
{
	char text[32];

	snprintf(text, sizeof(text), "%.2g", value * get_display_scale(report));
	return strtod(text, NULL) / get_display_scale(report) + 0.0;
}

/* Histogram */

/* Returns element `index` of the series ..., 0.5, 1, 2, 5, 10, ..., in which 1 has the index 0. */
static double get_series_value(const struct comparison_report *report, int index)
{
	const int exponent = (int)floor(index / 3.0);

	return round_value(report, (const double[]){1, 2, 5}[index - 3 * exponent] *
					   pow(10, exponent) / get_display_scale(report));
}

/* Returns the index of the first element of that series above `value`, which must be positive. */
static int find_series_index(const struct comparison_report *report, double value)
{
	int index = 3 * ((int)floor(log10(value)) - 1);

	while (get_series_value(report, index) <= value)
		index++;
	return index;
}

static void set_log_edges(struct comparison_report *report)
{
	struct histogram *histogram = &report->histogram;
	const double min = report->comparison->min;
	const int last = find_series_index(report, report->comparison->max);
	int first = last - 1;

	while (last - first < MAX_BUCKETS - 1 &&
	       get_series_value(report, first) > report->comparison->min_positive)
		first--;
	first -= get_series_value(report, first) >
		 min; /* a bucket for zero and the smallest values */
	histogram->bucket_count = (size_t)(last - first);
	for (int index = first; index <= last; index++)
		histogram->edges[index - first] = get_series_value(report, index);
	if (histogram->edges[0] > min)
		histogram->edges[0] = 0;
}

static void set_linear_edges(struct comparison_report *report)
{
	struct histogram *histogram = &report->histogram;
	const double min = report->comparison->min, max = report->comparison->max;
	/* A narrower bucket than 2% of the values would be below the sketch's resolution. */
	const double min_width =
		fmax((max - min) / (MAX_BUCKETS - 2), fmax(fabs(min), fabs(max)) / 50);
	const double width =
		min_width > 0 ? get_series_value(report, find_series_index(report, min_width)) : 1;
	const double first = floor(min / width);

	histogram->edges[0] = first * width;
	do {
		histogram->bucket_count++;
		histogram->edges[histogram->bucket_count] =
			(first + (double)histogram->bucket_count) * width;
	} while (histogram->edges[histogram->bucket_count] <= max &&
		 histogram->bucket_count < MAX_BUCKETS);
}

static bool on_sketch_sample(void *user, sketch_sample sample, uint64_t copies)
{
	struct histogram *histogram = user;
	size_t bucket = histogram->bucket_count - 1;

	/* The edges are rounded as the samples were, so that a value on an edge is not below it. */
	while (bucket && sketch_sample_get_value(sample) <
				 sketch_sample_get_value(sketch_round(histogram->edges[bucket])))
		bucket--;
	histogram->counts[bucket] += copies;
	return true;
}

static void build_histogram(struct comparison_report *report)
{
	const struct tuned_comparison *comparison = report->comparison;

	if (!comparison->value_count)
		return;
	if (comparison->min >= 0 &&
	    comparison->max > LOG_SCALE_RATIO * get_quantile(comparison, 0.5) &&
	    comparison->max > MAX_BUCKETS * comparison->min)
		set_log_edges(report);
	else
		set_linear_edges(report);
	sketch_for_each(comparison->sketch, on_sketch_sample, &report->histogram);
}

/* Candidates */

static void add_candidate(struct comparison_report *report, double threshold)
{
	for (size_t i = 0; i < report->candidate_count; i++)
		if (report->candidates[i].threshold == threshold)
			return;
	if (isfinite(threshold))
		report->candidates[report->candidate_count++] =
			(struct candidate){.threshold = threshold};
}

/* Returns the first round threshold that no value passes. */
static double find_quiet_threshold(const struct comparison_report *report)
{
	const struct tuned_comparison *comparison = report->comparison;
	const double extreme = comparison->sign > 0 ? comparison->max : comparison->min;
	const double threshold = round_value(report, extreme);
	const double scale = get_display_scale(report);

	if (!tuned_comparison_passes(comparison, comparison->sign * extreme, threshold))
		return threshold;

	const double step =
		extreme != 0 ? pow(10, floor(log10(fabs(extreme * scale))) - 1) / scale : 1;

	return round_value(report, threshold + comparison->sign * step);
}

static int compare_candidates(const void *a, const void *b)
{
	return COMPARE(((const struct candidate *)a)->threshold,
		       ((const struct candidate *)b)->threshold);
}

static void choose_candidates(struct comparison_report *report)
{
	static const double fractions[] = {0.5, 0.75, 0.9, 0.99, 0.999, 0.9999};
	const struct tuned_comparison *comparison = report->comparison;

	add_candidate(report, comparison->threshold);
	if (!comparison->is_adjustable || !comparison->value_count)
		return;
	add_candidate(report, round_value(report, comparison->threshold / 2));
	add_candidate(report, round_value(report, comparison->threshold * 2));
	add_candidate(report, find_quiet_threshold(report));
	for (size_t i = 0; i < ARRAY_SIZE(fractions); i++) {
		const double fraction = comparison->sign > 0 ? fractions[i] : 1 - fractions[i];

		add_candidate(report, round_value(report, get_quantile(comparison, fraction)));
	}
	qsort(report->candidates, report->candidate_count, sizeof(struct candidate),
	      compare_candidates);
}

/* A group's latest series of firings. */
struct group_series {
	uint64_t first_window, last_window;
	bool has_fired, is_open;
};

static bool has_group_hash(const void *sample, const void *hash)
{
	return ((const struct tuning_sample *)sample)->group_hash == *(const uint64_t *)hash;
}

/* Numbers the groups from 0, and returns the number of each sample's; NULL without memory. */
static uint32_t *number_groups(const struct tuned_comparison *comparison, size_t *group_count)
{
	struct tuning_sample *samples = comparison->samples.items;
	uint32_t *numbers = calloc(comparison->samples.count + 1, sizeof(*numbers));
	struct map first_samples = {0};

	for (size_t i = 0; numbers && i < comparison->samples.count; i++) {
		const uint64_t hash = samples[i].group_hash;
		const struct tuning_sample *first =
			map_find(&first_samples, hash, has_group_hash, &hash);

		numbers[i] = first ? numbers[first - samples] : (uint32_t)first_samples.count;
		if (!first && !map_add(&first_samples, hash, &samples[i])) {
			free(numbers);
			numbers = NULL;
		}
	}
	*group_count = first_samples.count;
	map_free(&first_samples);
	return numbers;
}

/* Applies the rules of `for` and `hold`. Returns whether the firing opens an incident. */
static bool add_to_series(struct group_series *series, const struct event_def *event,
			  uint64_t window)
{
	const uint64_t hold_ns = series->is_open ? event->hold_ns : 0;
	const uint64_t max_distance = max_u64((hold_ns + event->every_ns - 1) / event->every_ns, 1);

	if (!series->has_fired || window - series->last_window > max_distance)
		*series = (struct group_series){.first_window = window, .has_fired = true};
	series->last_window = window;
	if (series->is_open)
		return false;
	series->is_open = (window - series->first_window + 1) * event->every_ns >= event->for_ns;
	return series->is_open;
}

/* `groups` is zeroed. */
static void count_firings(const struct comparison_report *report, struct candidate *candidate,
			  const uint32_t *numbers, struct group_series *groups)
{
	const struct tuned_comparison *comparison = report->comparison;
	const struct event_def *event = report->tuning->event;
	uint64_t window = UINT64_MAX, rank = 0;

	candidate->is_counted =
		!tuned_comparison_passes(comparison, comparison->floor, candidate->threshold);
	for (size_t i = 0; candidate->is_counted && i < comparison->samples.count; i++) {
		const struct tuning_sample *sample = &comparison->samples.items[i];

		if (!tuned_comparison_passes(comparison, sample->score, candidate->threshold))
			continue;
		rank = sample->window_index == window ? rank + 1 : 0;
		window = sample->window_index;
		if (event->top && rank >= event->top)
			continue;
		candidate->firing_count++;
		candidate->group_count += !groups[numbers[i]].has_fired;
		candidate->incident_count += add_to_series(&groups[numbers[i]], event, window);
	}
}

static bool count_candidates(struct comparison_report *report)
{
	size_t group_count;
	uint32_t *numbers = number_groups(report->comparison, &group_count);
	struct group_series *groups = numbers ? calloc(group_count + 1, sizeof(*groups)) : NULL;
	const bool ok = groups;

	for (size_t i = 0; ok && i < report->candidate_count; i++) {
		memset(groups, 0, group_count * sizeof(*groups));
		count_firings(report, &report->candidates[i], numbers, groups);
	}
	free(groups);
	free(numbers);
	return ok;
}

/* JSON */

static void put_count_member(struct buffer *out, const char *name,
			     const struct candidate *candidate, uint64_t count)
{
	jsonw_put_double(out, name, candidate->is_counted ? (double)count : NAN);
}

static void put_json_distribution(struct buffer *out, const struct comparison_report *report)
{
	const struct tuned_comparison *comparison = report->comparison;
	const struct histogram *histogram = &report->histogram;

	jsonw_put_raw(out, "quantiles", "{");
	for (size_t i = 0; comparison->value_count && i < ARRAY_SIZE(QUANTILES); i++)
		jsonw_put_double(out, QUANTILES[i].name,
				 get_quantile(comparison, QUANTILES[i].fraction));
	buffer_puts(out, "}");
	jsonw_put_raw(out, "histogram", "[");
	for (size_t i = 0; i < histogram->bucket_count; i++) {
		jsonw_put_raw(out, NULL, "{");
		jsonw_put_double(out, "from", histogram->edges[i]);
		jsonw_put_double(out, "to", histogram->edges[i + 1]);
		jsonw_put_uint(out, "count", histogram->counts[i]);
		buffer_puts(out, "}");
	}
	buffer_puts(out, "]");
}

static void put_json(struct buffer *out, const struct comparison_report *report)
{
	const struct tuning *tuning = report->tuning;
	const struct tuned_comparison *comparison = report->comparison;

	buffer_puts(out, "{");
	jsonw_put_string(out, "event", tuning->event->name);
	jsonw_put_string(out, "value", report->value_text);
	jsonw_put_string(out, "operator", expr_get_operator_text(comparison->operation).chars);
	jsonw_put_double(out, "threshold", comparison->threshold);
	if (tuning->until_ns)
		jsonw_put_time(out, "time", tuning->from_ns);
	jsonw_put_uint(out, "duration_ms", (tuning->until_ns - tuning->from_ns) / NS_PER_MS);
	jsonw_put_uint(out, "samples", comparison->value_count);
	jsonw_put_uint(out, "partial_samples", tuning->partial_count);
	put_json_distribution(out, report);
	jsonw_put_raw(out, "candidates", "[");
	for (size_t i = 0; i < report->candidate_count; i++) {
		const struct candidate *candidate = &report->candidates[i];

		jsonw_put_raw(out, NULL, "{");
		jsonw_put_double(out, "threshold", candidate->threshold);
		put_count_member(out, "firings", candidate, candidate->firing_count);
		put_count_member(out, "groups", candidate, candidate->group_count);
		put_count_member(out, "incidents", candidate, candidate->incident_count);
		buffer_puts(out, "}");
	}
	buffer_puts(out, "]}\n");
}

/* Text */

static void put_quantity_cell(struct table *table, const struct comparison_report *report,
			      double value)
{
	format_quantity(&table->cells, value, report->unit);
	buffer_puts(&table->cells, "\t");
}

static void put_quantile_table(struct buffer *out, const struct comparison_report *report)
{
	const char *headings[ARRAY_SIZE(QUANTILES) + 1] = {0};
	struct table table = {.headings = headings};

	for (size_t i = 0; i < ARRAY_SIZE(QUANTILES); i++) {
		headings[i] = QUANTILES[i].name;
		put_quantity_cell(&table, report,
				  get_quantile(report->comparison, QUANTILES[i].fraction));
	}
	buffer_puts(out, "\n");
	table_finish(&table, out);
}

static void put_histogram_table(struct buffer *out, const struct comparison_report *report)
{
	static const char *const headings[] = {"FROM", "BELOW", "VALUES", "", NULL};
	const struct histogram *histogram = &report->histogram;
	struct table table = {.headings = headings, .right_aligned = 0x7};
	uint64_t peak = 1;

	for (size_t i = 0; i < histogram->bucket_count; i++)
		peak = max_u64(peak, histogram->counts[i]);
	for (size_t i = 0; i < histogram->bucket_count; i++) {
		put_quantity_cell(&table, report, histogram->edges[i]);
		put_quantity_cell(&table, report, histogram->edges[i + 1]);
		buffer_printf(&table.cells, "%s\t", COUNT_TEXT(histogram->counts[i]));
		for (uint64_t j = 0; j * peak < histogram->counts[i] * BAR_COLUMNS; j++)
			buffer_puts(&table.cells, "#");
		buffer_puts(&table.cells, "\t");
	}
	buffer_puts(out, "\n");
	table_finish(&table, out);
}

static void put_candidate_table(struct buffer *out, const struct comparison_report *report)
{
	static const char *const headings[] = {"THRESHOLD", "FIRINGS", "GROUPS",
					       "INCIDENTS", "",	       NULL};
	const struct tuned_comparison *comparison = report->comparison;
	struct table table = {.headings = headings, .right_aligned = 0xe};

	for (size_t i = 0; i < report->candidate_count; i++) {
		const struct candidate *candidate = &report->candidates[i];

		buffer_printf(&table.cells, "%s ",
			      expr_get_operator_text(comparison->operation).chars);
		put_quantity_cell(&table, report, candidate->threshold);
		if (candidate->is_counted)
			buffer_printf(&table.cells, "%s\t%s\t%s\t",
				      COUNT_TEXT(candidate->firing_count),
				      COUNT_TEXT(candidate->group_count),
				      COUNT_TEXT(candidate->incident_count));
		else
			buffer_puts(&table.cells, "too many\t-\t-\t");
		buffer_puts(&table.cells,
			    candidate->threshold == comparison->threshold ? "as written\t" : "\t");
	}
	buffer_puts(out, "\n");
	table_finish(&table, out);
}

static void put_summary(struct buffer *out, const struct comparison_report *report)
{
	const struct tuning *tuning = report->tuning;
	const struct tuned_comparison *comparison = report->comparison;
	const struct buffer *group = &comparison->extreme_group;

	buffer_printf(out, "%s value%s", COUNT_TEXT(comparison->value_count),
		      PLURAL_SUFFIX(comparison->value_count));
	if (!tuning->event->spans_capture)
		buffer_printf(out, " in %s", DURATION_TEXT(tuning->until_ns - tuning->from_ns));
	buffer_printf(out, ". The %s was ", comparison->sign > 0 ? "highest" : "lowest");
	format_quantity(out, comparison->sign > 0 ? comparison->max : comparison->min,
			report->unit);
	buffer_printf(out, ", at %s%s", TIME_TEXT(comparison->extreme_ns),
		      group->bytes.count ? ", for " : "");
	if (group->bytes.count)
		buffer_append(out, group->bytes.items, group->bytes.count);
	buffer_puts(out, ".\n");
	if (tuning->partial_count)
		buffer_printf(out,
			      "%s of the groups' windows lacked packets, and count as measured.\n",
			      COUNT_TEXT(tuning->partial_count));
}

static void put_text(struct buffer *out, const struct comparison_report *report)
{
	const struct tuned_comparison *comparison = report->comparison;

	buffer_printf(out, "%s%s: ", comparison == report->tuning->comparisons ? "" : "\n",
		      report->tuning->event->name);
	buffer_put_escaped(out, report->value_text);
	if (comparison->source) {
		buffer_printf(out, " %s ", expr_get_operator_text(comparison->operation).chars);
		format_quantity(out, comparison->threshold, report->unit);
	}
	buffer_puts(out, "\n");
	if (comparison->value_count) {
		put_summary(out, report);
		put_quantile_table(out, report);
		put_histogram_table(out, report);
	} else {
		buffer_puts(out, "No window had a value.\n");
	}
	if (report->candidate_count && report->tuning->until_ns)
		put_candidate_table(out, report);
}

/* Returns a string for the caller to free, or NULL. */
static char *print_value(const struct event_def *event, const struct expr *value)
{
	const int index = event_find_value(event, value);
	char *text = NULL;
	size_t size;

	if (index >= 0)
		return strdup(event->value_names[index]);

	FILE *stream = open_memstream(&text, &size);

	if (stream) {
		expr_print(stream, value);
		fclose(stream);
	}
	return text;
}

static enum trumpet_unit get_unit(const struct tuned_comparison *comparison)
{
	const enum trumpet_unit unit = units_get_display_unit(comparison->value);

	/* `a > 3 * b` has a factor for a threshold, and not a share. */
	return unit == TRUMPET_UNIT_FRACTION && comparison->threshold > 1 ? TRUMPET_UNIT_NONE
									  : unit;
}

void tuning_write_report(struct tuning *tuning, bool json, struct buffer *out)
{
	out->failed |= tuning->is_out_of_memory;
	for (size_t i = 0; !out->failed && i < tuning->comparison_count; i++) {
		const struct tuned_comparison *comparison = &tuning->comparisons[i];
		struct comparison_report report = {
			tuning, comparison, get_unit(comparison),
			.value_text = print_value(tuning->event, comparison->value)};

		build_histogram(&report);
		choose_candidates(&report);
		if (!report.value_text || !count_candidates(&report))
			out->failed = true;
		else
			(json ? put_json : put_text)(out, &report);
		free(report.value_text);
	}
}
