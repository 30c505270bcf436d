#include "server/dashboard.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>

#include "history/incident_report.h"
#include "server/listing.h"
#include "util/clock.h"

enum { SCREEN_ROWS = 12, SCREEN_STEPS = 60, NAME_WIDTH = 24, MIN_STEP_MS = 1000 };

struct open_listing {
	bool json;
	size_t remaining_count;
	struct buffer *out;
	struct table table;
};

static bool on_open_incident(void *user, const struct event_def *,
			     const struct trumpet_incident *incident)
{
	struct open_listing *listing = user;

	if (listing->json) {
		buffer_puts(listing->out, "{");
		format_incident_members(listing->out, incident, NULL);
		format_group_text_member(listing->out, incident->latest);
		buffer_puts(listing->out, "}\n");
	} else {
		format_incident_row(&listing->table.cells, incident, incident->start_ns, ROW_CELLS);
	}
	return --listing->remaining_count;
}

void dashboard_put_incidents(struct server *server, bool json, size_t limit, struct buffer *out)
{
	static const char *const headings[] = {"SINCE", "INCIDENT", "EVENT",
					       "GROUP", "VALUES",   NULL};
	struct open_listing listing = {json, limit, out, {.headings = headings}};

	server_lock(server);
	incidents_visit_open(server->incidents, on_open_incident, &listing);
	server_unlock(server);
	table_finish(&listing.table, out);
}

/* Trends */

/* Returns the comparison of the event's first value with a constant, or NULL. */
static const struct expr *find_threshold(const struct event_def *event,
					 const struct expr *condition)
{
	if (!condition || !event->value_count)
		return NULL;
	if (condition->kind == EXPR_AND || condition->kind == EXPR_OR)
		return find_threshold(event, condition->left)
			       ?: find_threshold(event, condition->right);
	return condition->kind >= EXPR_EQUAL && condition->kind <= EXPR_GREATER_EQUAL &&
			       condition->right->kind == EXPR_NUMBER &&
			       expr_equal(condition->left, event->values[0])
		       ? condition
		       : NULL;
}

struct plot {
	struct trend trend;
	const double *values; /* each step's extreme, in the direction of the comparison */
	double threshold;
};

static int read_plot(struct database *database, const struct event_def *event, struct plot *plot,
		     struct trumpet_error *error)
{
	const struct expr *condition = find_threshold(event, event->when);
	const bool is_lower_bound =
		condition && (condition->kind == EXPR_LESS || condition->kind == EXPR_LESS_EQUAL);

	plot->trend.event = event->name;
	plot->trend.step_ms = max_u64(event->every_ns / NS_PER_MS, MIN_STEP_MS);
	plot->values = is_lower_bound ? plot->trend.low : plot->trend.high;
	plot->threshold = condition ? condition->right->number : NAN;
	return history_get_trend(database, &plot->trend, clock_get_ns(CLOCK_REALTIME), error);
}

int dashboard_put_trend(struct server *server, struct database *database, const char *name,
			struct buffer *out, struct trumpet_error *error)
{
	struct plot plot;

	server_lock(server);
	const struct event_def *event = event_map_find_event(&server->catalog.entries, name);

	event = event && !event->is_template ? event_ref(event) : NULL;
	server_unlock(server);
	if (!event)
		return error_set(error, ENOENT, "there is no event `%s`", name);

	const int rc = read_plot(database, event, &plot, error);

	buffer_puts(out, "{");
	jsonw_put_string(out, "value", event->value_count ? event->value_names[0] : "");
	jsonw_put_double(out, "threshold", plot.threshold);
	jsonw_put_uint(out, "from_ms", plot.trend.from_ms);
	jsonw_put_uint(out, "step_ms", plot.trend.step_ms);
	jsonw_put_raw(out, "values", "[");
	for (size_t i = 0; i < TREND_STEPS; i++)
		jsonw_put_double(out, NULL, plot.values[i]);
	buffer_puts(out, "]}\n");
	event_unref(event);
	return rc;
}

/* The screen */

static void draw_plot(struct buffer *out, const struct event_def *event, const struct plot *plot)
{
	const double *values = plot->values + TREND_STEPS - SCREEN_STEPS;
	double peak = NAN;

	for (size_t i = 0; i < SCREEN_STEPS; i++)
		peak = fmax(peak, values[i]);
	buffer_printf(out, "%-*.*s │", NAME_WIDTH, NAME_WIDTH, event->name);
	for (size_t i = 0; i < SCREEN_STEPS; i++)
		buffer_put_bar(out, isnan(values[i]) ? 0 : fmax(values[i] / peak, 0.01));
	buffer_puts(out, isnan(peak) ? "│ quiet" : "│ peak ");
	if (!isnan(peak))
		buffer_put_rounded(out, peak, 3);
	if (!isnan(plot->threshold)) {
		buffer_puts(out, ", threshold ");
		buffer_put_rounded(out, plot->threshold, 3);
	}
	buffer_puts(out, "\n");
}

static void draw_events(struct server *server, struct buffer *out)
{
	struct database *database = NULL;
	struct trumpet_error error;
	event_list events = {0};
	int rc = database_open_readonly(&server->state, &database, &error);

	out->failed |= !listing_find_events(server, "", &events);
	for (size_t i = 0; !rc && i < events.count && i < SCREEN_ROWS; i++) {
		struct plot plot;

		if (!events.items[i]->is_template &&
		    !(rc = read_plot(database, events.items[i], &plot, &error)))
			draw_plot(out, events.items[i], &plot);
	}
	if (rc)
		buffer_put_escaped(out, error.message);
	else if (events.count > SCREEN_ROWS)
		buffer_printf(out, "and %zu more events", events.count - SCREEN_ROWS);
	buffer_puts(out, rc || events.count > SCREEN_ROWS ? "\n" : "");
	event_list_release(&events);
	database_close(database);
}

void dashboard_put_screen(struct server *server, struct buffer *out)
{
	const struct host_totals hosts = listing_count_hosts(server);

	server_lock(server);
	const struct incident_counts incidents = incidents_get_counts(server->incidents);
	server_unlock(server);
	buffer_printf(out, "%s   open incidents: %" PRIu64 "   hosts up: %zu of %zu\n\n",
		      TIME_TEXT(clock_get_ns(CLOCK_REALTIME)), incidents.open, hosts.up,
		      hosts.known);
	dashboard_put_incidents(server, false, SCREEN_ROWS, out);
	buffer_puts(out, incidents.open ? "\n" : "");
	draw_events(server, out);
	buffer_puts(out, "\n");
	listing_put_hosts(server, false, out);
}
