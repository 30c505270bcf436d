#include "server/listing.h"

#include <math.h>
#include <stdio.h>

#include "app/output/json_writer.h"
#include "app/output/table.h"
#include "language/print.h"
#include "util/endpoint.h"
#include "util/thread.h"

enum { MAX_SHOWN_RANGES = 3 };

/* Events */

static int compare_event_names(const void *a, const void *b)
{
	return strverscmp((*(const struct event_def *const *)a)->name,
			  (*(const struct event_def *const *)b)->name);
}

static void add_event_json(struct buffer *out, const struct event_def *event,
			   const struct controller_event_status *status)
{
	buffer_puts(out, "{");
	jsonw_put_string(out, "name", event->name);
	jsonw_put_bool(out, "template", event->is_template);
	if (status) {
		jsonw_put_string(out, "plan", status->plan);
		jsonw_put_uint(out, "hosts", status->hosts);
		jsonw_put_uint(out, "hosts_up", status->hosts_up);
		jsonw_put_bool(out, "blind", status->is_blind);
	}
	jsonw_put_string(out, "definition", event->definition);
	buffer_puts(out, "}\n");
}

static void add_event_row(struct table *table, const struct event_def *event,
			  const struct controller_event_status *status)
{
	struct buffer *cell = &table->cells;
	const char *clauses = strchr(strchr(event->definition, ' ') + 1, ' ');

	buffer_put_escaped(cell, event->name);
	if (status)
		buffer_printf(cell, "\t%s\t%s\t%u/%u\t",
			      !status->hosts	 ? "no hosts"
			      : status->is_blind ? "blind"
						 : "running",
			      status->plan, status->hosts_up, status->hosts);
	else
		buffer_puts(cell, "\ttemplate\t-\t-\t");
	buffer_put_escaped(cell, clauses ? clauses + 1 : "");
	buffer_puts(&table->cells, "\t");
}

bool listing_find_events(struct server *server, const char *match, event_list *events)
{
	const struct map *entries = &server->catalog.entries;
	LOCK_GUARD(&server->change_lock);

	if (!VECTOR_RESERVE(events, entries->count))
		return false;
	for (size_t i = 0; i < entries->capacity; i++) {
		const struct catalog_entry *entry = entries->slots[i].item;

		if (entry && strcasestr(entry->event->name, match))
			events->items[events->count++] = event_ref(entry->event);
	}
	if (events->count)
		qsort(events->items, events->count, sizeof(*events->items), compare_event_names);
	return true;
}

void listing_put_events(struct server *server, bool json, const char *match, size_t limit,
			struct buffer *out)
{
	static const char *const headings[] = {"NAME",	"STATE",      "PLAN",
					       "HOSTS", "DEFINITION", NULL};
	struct table table = {.headings = headings};
	event_list events = {0};

	out->failed |= !listing_find_events(server, match, &events);
	for (size_t i = 0; i < events.count && i < limit; i++) {
		const struct event_def *event = events.items[i];
		struct controller_event_status status;

		server_lock(server);
		const bool is_running =
			controller_get_event_status(server->controller, event->name, &status);
		server_unlock(server);
		if (!is_running && !event->is_template)
			continue; /* removed concurrently */
		if (json)
			add_event_json(out, event, is_running ? &status : NULL);
		else
			add_event_row(&table, event, is_running ? &status : NULL);
	}
	table_finish(&table, out);
	event_list_release(&events);
}

/* Hosts */

/* Returns the number of packets that `host` should have measured and did not. */
static uint64_t sum_drops(const struct controller_host_status *host)
{
	const uint64_t *counters = host->counters;

	return counters[COUNTER_MISSED] + counters[COUNTER_SHED] + counters[COUNTER_JOURNAL_FULL] +
	       counters[COUNTER_CLOCK];
}

static bool is_connected(const struct controller_host_status *host)
{
	return host->state != HOST_DOWN && host->state != HOST_STOPPED;
}

/* Appends every owned prefix and range for JSON, and the first few for a table. */
static void add_owned_ranges(struct buffer *out, const struct controller_host_status *host,
			     bool json)
{
	char *list = NULL, *save_pointer;
	size_t size, count = 0;
	FILE *stream = open_memstream(&list, &size);

	if (stream)
		value_set_print(stream, &host->owned, FIELD_SRC_IP);
	if (!stream || fclose(stream)) {
		out->failed = true;
		free(list);
		return;
	}
	for (const char *item = strtok_r(list, ", ", &save_pointer); item;
	     item = strtok_r(NULL, ", ", &save_pointer), count++)
		if (json)
			jsonw_put_string(out, NULL, item);
		else if (count < MAX_SHOWN_RANGES)
			buffer_printf(out, "%s%s", count ? "," : "", item);
	if (!json && count > MAX_SHOWN_RANGES)
		buffer_printf(out, " and %zu more", count - MAX_SHOWN_RANGES);
	if (!json)
		buffer_printf(out, "%s%s", count ? "" : "none",
			      host->learns_addresses ? " (learned)" : "");
	free(list);
}

static void add_host_json(struct buffer *out, const struct controller_host_status *host)
{
	const double scale = NS_PER_S, measured_scale = host->round_trip_ns ? scale : NAN;
	char address[ENDPOINT_TEXT_BYTES];

	buffer_puts(out, "{");
	jsonw_put_string(out, "name", host->name);
	jsonw_put_bool(out, "up", host->state == HOST_UP);
	jsonw_put_string(out, "state", host_state_name(host->state));
	jsonw_put_string(out, "address",
			 host->address.size ? endpoint_format(&host->address.any, address) : NULL);
	jsonw_put_raw(out, "owns", "[");
	add_owned_ranges(out, host, true);
	buffer_puts(out, "]");
	jsonw_put_bool(out, "learns", host->learns_addresses);
	jsonw_put_uint(out, "events", host->event_count);
	jsonw_put_double(out, "silent_s", (double)host->silent_ns / scale);
	jsonw_put_double(out, "clock_error_s", (double)host->clock_error_ns / measured_scale);
	jsonw_put_double(out, "round_trip_s", (double)host->round_trip_ns / measured_scale);
	jsonw_put_double(out, "report_delay_s", (double)host->report_delay_ns / scale);
	jsonw_put_double(out, "packets_per_second", host->packets_per_second);
	jsonw_put_uint(out, "drops", sum_drops(host));
	jsonw_put_raw(out, "counters", "{");
	for (enum counter_id counter = 0; counter < COUNTER_COUNT; counter++)
		jsonw_put_uint(out, counter_describe(counter).name, host->counters[counter]);
	buffer_puts(out, "}}\n");
}

static void add_host_row(struct table *table, const struct controller_host_status *host)
{
	const uint64_t counts[] = {(uint64_t)llround(host->packets_per_second),
				   host->counters[COUNTER_FLOWS], sum_drops(host),
				   host->event_count};
	const uint64_t clock_error_ns = round_down(llabs(host->clock_error_ns), NS_PER_US);
	struct buffer *cell = &table->cells;
	char address[ENDPOINT_TEXT_BYTES];

	buffer_put_escaped(cell, host->name);
	buffer_printf(cell, "\t%s", host_state_name(host->state));
	if (!is_connected(host))
		buffer_printf(cell, " %s", DURATION_TEXT(round_down(host->silent_ns, NS_PER_S)));
	buffer_printf(cell, "\t%s\t%s%s\t",
		      host->address.size ? endpoint_format(&host->address.any, address) : "-",
		      !host->round_trip_ns || host->clock_error_ns < 0 ? "-" : "+",
		      host->round_trip_ns ? DURATION_TEXT(clock_error_ns) : "");
	for (size_t i = 0; i < ARRAY_SIZE(counts); i++)
		buffer_printf(cell, "%s\t", COUNT_TEXT(counts[i]));
	add_owned_ranges(cell, host, false);
	buffer_puts(&table->cells, "\t");
}

struct named_host {
	uint32_t index;
	char name[MAX_HOST_NAME_BYTES + 1];
};

static int compare_host_names(const void *a, const void *b)
{
	return strverscmp(((const struct named_host *)a)->name,
			  ((const struct named_host *)b)->name);
}

void listing_put_hosts(struct server *server, bool json, struct buffer *out)
{
	static const char *const headings[] = {"NAME",	"STATE", "ADDRESS", "CLOCK", "PACKETS/S",
					       "FLOWS", "DROPS", "EVENTS",  "OWNS",  NULL};
	struct table table = {.headings = headings, .right_aligned = 0x1f << 3};
	VECTOR(struct named_host) sorted = {0};
	struct controller_host_status host;

	server_lock(server);
	for (uint32_t i = 0; i < controller_get_host_count(server->controller); i++) {
		struct named_host named = {.index = i};

		if (!controller_get_host_status(server->controller, i, &host))
			continue;
		snprintf(named.name, sizeof(named.name), "%s", host.name);
		out->failed |= !VECTOR_PUSH(&sorted, named);
	}
	server_unlock(server);
	if (sorted.count)
		qsort(sorted.items, sorted.count, sizeof(*sorted.items), compare_host_names);
	for (size_t i = 0; i < sorted.count; i++) {
		server_lock(server);
		const bool is_known = controller_get_host_status(server->controller,
								 sorted.items[i].index, &host);
		if (is_known && json)
			add_host_json(out, &host);
		else if (is_known)
			add_host_row(&table, &host);
		server_unlock(server);
	}
	table_finish(&table, out);
	VECTOR_FREE(&sorted);
}

struct host_totals listing_count_hosts(struct server *server)
{
	struct host_totals count = {0};
	struct controller_host_status host;

	server_lock(server);
	for (uint32_t i = 0; i < controller_get_host_count(server->controller); i++) {
		if (!controller_get_host_status(server->controller, i, &host))
			continue;
		count.known++;
		count.connected += is_connected(&host);
		count.up += host.state == HOST_UP;
	}
	server_unlock(server);
	return count;
}
