#include "app/export/series.h"

#include <math.h>
#include <sys/queue.h>

#include "app/export/prometheus.h"
#include "util/hash.h"
#include "util/map.h"
#include "util/thread.h"

/* Longer than any usual scrape interval. */
constexpr uint64_t EXPIRY_NS = 600 * NS_PER_S;
constexpr uint64_t LATEST_GRACE_NS = 5 * NS_PER_S; /* for the next window's firing to arrive */
/* A value's maximum is kept for each period, and so covers the last 60 to 65 s. */
constexpr uint64_t MAXIMUM_PERIOD_NS = 5 * NS_PER_S;
enum { MAXIMUM_PERIODS = 13 };
enum { EVENT_LIMIT_DIVISOR = 4, PINNED_LIMIT_DIVISOR = 10 };

enum event_metric {
	METRIC_FIRINGS,
	METRIC_PARTIAL,
	METRIC_INCIDENTS,
	METRIC_OPEN,
	METRIC_REFUSED,
	METRIC_COUNT
};

static const struct prom_family metric_families[METRIC_COUNT] = {
	{"firings_total", "groups that fired, summed over windows"},
	{"partial_firings_total", "firings from windows that may lack packets"},
	{"incidents_total", "incidents opened, blind ones aside"},
	{"open_incidents", "incidents that are open, blind ones aside"},
	{"refused_values_total", "values left out because of the cap on series"},
};

/* The metrics that have one list of labels: an event's, a value's or an open blind incident's. */
struct series_entry {
	TAILQ_ENTRY(series_entry) link;
	uint64_t due_ns; /* when the window after its last firing ends */

	/* Of an event: */
	uint64_t metrics[METRIC_COUNT];
	size_t value_count;
	bool is_pinned;

	/* Of a value. A blind incident has only `latest`, the number of events that it affects. */
	struct series_entry *event;
	double latest, sum;
	uint64_t count;
	uint64_t last_period;		/* the latest in which a window ended */
	double maxima[MAXIMUM_PERIODS]; /* by period, as a ring; NaN without a value */

	char labels[];
};

struct series_table {
	struct map by_labels;
	TAILQ_HEAD(, series_entry) entries; /* oldest first */
};

struct series {
	pthread_mutex_t lock;
	size_t limit;
	struct series_table events, values, blind;
	struct series_table templates; /* their `labels` are their names */
	uint64_t refused_events;
	struct buffer labels; /* scratch, for get_entry */
};

struct series *series_new(size_t limit)
{
	struct series *series = malloc(sizeof(*series));

	if (series)
		*series = (struct series){
			.lock = PTHREAD_MUTEX_INITIALIZER,
			.limit = limit ?: SERIES_DEFAULT_LIMIT,
			.events.entries = TAILQ_HEAD_INITIALIZER(series->events.entries),
			.values.entries = TAILQ_HEAD_INITIALIZER(series->values.entries),
			.templates.entries = TAILQ_HEAD_INITIALIZER(series->templates.entries),
			.blind.entries = TAILQ_HEAD_INITIALIZER(series->blind.entries)};
	return series;
}

/* Finds the entry with `labels`, and clears those. Adds it if the table has fewer than `limit`. */
static struct series_entry *get_entry(struct series_table *table, struct buffer *labels,
				      size_t limit)
{
	const char *text = buffer_cstr(labels); /* empty if memory ran out */
	const size_t size = strlen(text) + 1;
	struct series_entry *entry =
		map_find_by_name(&table->by_labels, text, offsetof(struct series_entry, labels));

	buffer_clear(labels);
	labels->failed = false;
	if (entry || !*text || table->by_labels.count >= limit ||
	    !(entry = calloc(1, sizeof(*entry) + size)))
		return entry;
	memcpy(entry->labels, text, size);
	if (!map_add(&table->by_labels, hash_string(text), entry)) {
		free(entry);
		return NULL;
	}
	TAILQ_INSERT_TAIL(&table->entries, entry, link);
	return entry;
}

static void remove_entry(struct series_table *table, struct series_entry *entry)
{
	if (entry->event)
		entry->event->value_count--;
	map_remove(&table->by_labels, hash_string(entry->labels), entry);
	TAILQ_REMOVE(&table->entries, entry, link);
	free(entry);
}

static struct series_entry *get_event(struct series *series, const char *name, size_t limit)
{
	prom_add_label(&series->labels, "event", name);
	return get_entry(&series->events, &series->labels, limit);
}

/* Returns the entry of the template if `name` is "TEMPLATE.NUMBER", and otherwise its own. */
static struct series_entry *get_event_or_template(struct series *series, const char *name,
						  size_t limit)
{
	const char *dot = series->templates.by_labels.count ? strrchr(name, '.') : NULL;
	const struct series_entry *template = NULL;

	if (dot && dot[1] && !dot[1 + strspn(dot + 1, "0123456789")]) {
		buffer_append(&series->labels, name, (size_t)(dot - name));
		template = get_entry(&series->templates, &series->labels, 0);
	}
	return get_event(series, template ? template->labels : name, limit);
}

void series_add_template(struct series *series, const char *name)
{
	LOCK_GUARD(&series->lock);

	buffer_puts(&series->labels, name);
	get_entry(&series->templates, &series->labels, SIZE_MAX);
}

void series_set_pinned(struct series *series, const char *name, bool is_pinned)
{
	LOCK_GUARD(&series->lock);
	struct series_entry *event =
		get_event(series, name, is_pinned ? series->limit / PINNED_LIMIT_DIVISOR : 0);

	if (event)
		event->is_pinned = is_pinned;
}

void series_unpin_all(struct series *series)
{
	struct series_entry *event;
	LOCK_GUARD(&series->lock);

	TAILQ_FOREACH (event, &series->events.entries, link)
		event->is_pinned = false;
}

/* A late firing counts in the period of its window, unless that has left the ring. */
static void update_maximum(struct series_entry *value, uint64_t period, double number)
{
	const uint64_t new_count =
		value->last_period ? sub_saturate_u64(period, value->last_period) : MAXIMUM_PERIODS;

	for (uint64_t i = 0; i < min_u64(new_count, MAXIMUM_PERIODS); i++)
		value->maxima[(period + MAXIMUM_PERIODS - i) % MAXIMUM_PERIODS] = NAN;
	value->last_period = max_u64(value->last_period, period);
	if (value->last_period - period < MAXIMUM_PERIODS)
		value->maxima[period % MAXIMUM_PERIODS] =
			fmax(value->maxima[period % MAXIMUM_PERIODS], number);
}

static bool has_current_value(const struct series_entry *value, uint64_t now_ns)
{
	return now_ns <= value->due_ns + LATEST_GRACE_NS && isfinite(value->latest);
}

/* Returns NaN if there is none. The latest value counts while it is current, in a long window. */
static double get_maximum(const struct series_entry *value, uint64_t now_ns)
{
	const uint64_t age = sub_saturate_u64(now_ns / MAXIMUM_PERIOD_NS, value->last_period);
	double maximum = has_current_value(value, now_ns) ? value->latest : NAN;

	for (uint64_t i = 0; value->count && i + age < MAXIMUM_PERIODS; i++)
		maximum = fmax(maximum, value->maxima[(value->last_period + MAXIMUM_PERIODS - i) %
						      MAXIMUM_PERIODS]);
	return maximum;
}

static void record_value(struct series *series, struct series_entry *event,
			 const struct trumpet_firing *firing, uint32_t index)
{
	const bool is_full = event->value_count * EVENT_LIMIT_DIVISOR >= series->limit;

	buffer_puts(&series->labels, event->labels);
	prom_add_label(&series->labels, "name", firing->value_names[index]);
	prom_add_firing_labels(&series->labels, firing);
	struct series_entry *value =
		get_entry(&series->values, &series->labels, is_full ? 0 : series->limit);

	if (!value) {
		event->metrics[METRIC_REFUSED]++;
		return;
	}
	event->value_count += !value->event;
	value->event = event;
	value->due_ns = event->due_ns;
	value->latest = firing->values[index];
	if (isfinite(value->latest)) {
		value->sum += value->latest;
		value->count++;
		update_maximum(value,
			       (firing->start_ns + NS_PER_MS * firing->interval_ms) /
				       MAXIMUM_PERIOD_NS,
			       value->latest);
	}
}

void series_record_firing(struct series *series, const struct trumpet_firing *firing)
{
	LOCK_GUARD(&series->lock);
	struct series_entry *event = get_event_or_template(series, firing->event, series->limit);

	series->refused_events += !event;
	if (!event)
		return;
	event->due_ns = firing->start_ns + 2 * NS_PER_MS * firing->interval_ms;
	event->metrics[METRIC_FIRINGS]++;
	event->metrics[METRIC_PARTIAL] += firing->partial;
	/* Skip values without `as`, whose name is the text of their aggregate. */
	for (uint32_t i = 0; i < firing->value_count; i++)
		if (!strpbrk(firing->value_names[i], "( "))
			record_value(series, event, firing, i);
}

/* At most one blind incident is open for each host and cause. */
static struct series_entry *get_blind(struct series *series,
				      const struct trumpet_incident *incident)
{
	prom_add_label(&series->labels, "host", incident->host);
	prom_add_label(&series->labels, "cause", incident->cause);
	return get_entry(&series->blind, &series->labels, incident->open ? SIZE_MAX : 0);
}

void series_record_incident(struct series *series, const struct trumpet_incident *incident,
			    bool is_resumed)
{
	LOCK_GUARD(&series->lock);
	struct series_entry *entry =
		incident->blind ? get_blind(series, incident)
				: get_event_or_template(series, incident->latest->event,
							incident->open ? series->limit : 0);

	if (!entry) {
		series->refused_events += incident->open;
	} else if (incident->open) {
		entry->due_ns = max_u64(entry->due_ns, incident->opened_ns);
		entry->latest = incident->event_count;
		entry->metrics[METRIC_INCIDENTS] += !is_resumed;
		entry->metrics[METRIC_OPEN]++;
	} else {
		entry->due_ns = max_u64(entry->due_ns, incident->closed_ns);
		entry->metrics[METRIC_OPEN] = sub_saturate_u64(entry->metrics[METRIC_OPEN], 1);
		if (incident->blind && !entry->metrics[METRIC_OPEN])
			remove_entry(&series->blind, entry);
	}
}

/* Removes the entries that were due before `before_ns` and are not in use. */
static void expire_entries(struct series_table *table, uint64_t before_ns)
{
	for (struct series_entry *next, *entry = TAILQ_FIRST(&table->entries); entry;
	     entry = next) {
		const bool is_in_use =
			entry->is_pinned || entry->value_count || entry->metrics[METRIC_OPEN];

		next = TAILQ_NEXT(entry, link);
		if (entry->due_ns < before_ns && !is_in_use)
			remove_entry(table, entry);
	}
}

void series_put_metrics(struct series *series, struct buffer *out, uint64_t now_ns)
{
	const struct series_entry *entry;
	LOCK_GUARD(&series->lock);

	expire_entries(&series->values, sub_saturate_u64(now_ns, EXPIRY_NS));
	expire_entries(&series->events, sub_saturate_u64(now_ns, EXPIRY_NS));
	for (enum event_metric metric = 0; metric < METRIC_COUNT; metric++) {
		const char *name = metric_families[metric].name;

		prom_put_family(out, name, metric_families[metric].help);
		TAILQ_FOREACH (entry, &series->events.entries, link)
			prom_put_sample(out, name, entry->labels, (double)entry->metrics[metric]);
	}
	prom_put_family(out, "blind", "events that an open blind incident affects");
	TAILQ_FOREACH (entry, &series->blind.entries, link)
		prom_put_sample(out, "blind", entry->labels, entry->latest);
	prom_put_scalar(out, "refused_events_total",
			"firings and incidents left out because of the cap on series",
			(double)series->refused_events);
	prom_put_family(out, "value", "a named value, while its group goes on firing");
	TAILQ_FOREACH (entry, &series->values.entries, link)
		if (has_current_value(entry, now_ns))
			prom_put_sample(out, "value", entry->labels, entry->latest);
	prom_put_family(out, "value_max", "a named value's maximum over the last minute");
	TAILQ_FOREACH (entry, &series->values.entries, link) {
		const double maximum = get_maximum(entry, now_ns);

		if (!isnan(maximum))
			prom_put_sample(out, "value_max", entry->labels, maximum);
	}
	buffer_puts(out, "# HELP trumpet_values a named value, over every window that fired\n"
			 "# TYPE trumpet_values summary\n");
	TAILQ_FOREACH (entry, &series->values.entries, link) {
		prom_put_sample(out, "values_sum", entry->labels, entry->sum);
		prom_put_sample(out, "values_count", entry->labels, (double)entry->count);
	}
}
