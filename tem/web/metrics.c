#include <math.h>

#include "app/export/prometheus.h"
#include "util/clock.h"
#include "web/http_routes.h"

enum host_gauge { GAUGE_UP, GAUGE_CLOCK_ERROR, GAUGE_REPORT_DELAY, GAUGE_COUNT };

struct host_sample {
	struct buffer labels;
	uint64_t counters[COUNTER_COUNT];
	double gauges[GAUGE_COUNT];
};

/* Locks for one host at a time, to keep detection's delay short. False for an unused index. */
static bool sample_host(struct server *server, uint32_t index, struct host_sample *sample)
{
	struct controller_host_status host;

	server_lock(server);
	const bool is_known = controller_get_host_status(server->controller, index, &host);
	if (is_known) {
		prom_add_label(&sample->labels, "host", host.name);
		memcpy(sample->counters, host.counters, sizeof(sample->counters));
		sample->gauges[GAUGE_UP] = host.state == HOST_UP;
		sample->gauges[GAUGE_CLOCK_ERROR] =
			host.round_trip_ns ? (double)host.clock_error_ns / NS_PER_S : NAN;
		sample->gauges[GAUGE_REPORT_DELAY] = (double)host.report_delay_ns / NS_PER_S;
	}
	server_unlock(server);
	return is_known;
}

static void put_host_metrics(struct server *server, struct buffer *out)
{
	static const struct prom_family families[GAUGE_COUNT] = {
		{"host_up", "1 while the host's windows arrive in time"},
		{"clock_error_seconds", "the host's clock minus the controller's"},
		{"report_delay_seconds", "the age of the host's latest window on arrival"},
	};

	server_lock(server);
	const uint32_t host_count = controller_get_host_count(server->controller);
	server_unlock(server);

	struct host_sample *samples = calloc(host_count + 1, sizeof(*samples));
	struct counter_source *sources = calloc(host_count + 1, sizeof(*sources));
	size_t count = 0;

	out->failed |= !samples || !sources;
	for (uint32_t i = 0; samples && sources && i < host_count; i++) {
		if (!sample_host(server, i, &samples[count]))
			continue;
		sources[count] = (struct counter_source){buffer_cstr(&samples[count].labels),
							 samples[count].counters};
		count++;
	}
	prom_put_counters(out, sources, count);
	for (enum host_gauge gauge = 0; gauge < GAUGE_COUNT; gauge++) {
		prom_put_family(out, families[gauge].name, families[gauge].help);
		for (size_t i = 0; i < count; i++)
			prom_put_sample(out, families[gauge].name, sources[i].labels,
					samples[i].gauges[gauge]);
	}
	for (size_t i = 0; i < count; i++)
		buffer_free(&samples[i].labels);
	free(samples);
	free(sources);
}

void routes_put_metrics(struct server *server, struct buffer *out)
{
	const struct history_status history = history_get_status(server->history);
	uint64_t counters[CONTROLLER_COUNTER_COUNT];

	server_lock(server);
	memcpy(counters, controller_get_counters(server->controller), sizeof(counters));
	const uint64_t lines_lost = server->lines_lost;
	server_unlock(server);

	put_host_metrics(server, out);
#define X(id, name, help) \
	prom_put_scalar(out, "controller_" name "_total", help, (double)counters[CONTROLLER_##id]);
	CONTROLLER_COUNTERS(X)
#undef X
	prom_put_lost_lines(out, lines_lost);
	prom_put_scalar(out, "history_failing", "1 while the database takes nothing",
			history.is_failing);
	prom_put_scalar(out, "history_queued_bytes", "what waits for the database",
			(double)history.queued_bytes);
	prom_put_scalar(out, "history_written_total",
			"incidents, firings, gaps and recordings stored",
			(double)history.written_count);
	prom_put_scalar(out, "history_lost_total", "those left out while the queue was full",
			(double)history.lost_count);
	inventory_sources_put_metrics(server, out);
	hooks_expose_metrics(server->hooks, out);
	exports_put_metrics(server->exports, out);
	series_put_metrics(server->series, out, clock_get_ns(CLOCK_REALTIME));
}
