/*
 * Queries on the history, for the commands and the page. Each blocks on the caller's connection,
 * and appends to `out`.
 */
#pragma once

#include "history/stored_row.h"
#include "incident/recording_select.h"

/* Unparsed option values. NULL matches everything. */
struct history_filter {
	const char *incident, *event, *prefix, *host, *since, *until;
	uint32_t limit; /* keep the latest `limit` rows; 0 selects 100 */
	bool firings;	/* list firings instead of incidents */
};

/* Lists the oldest first. Returns -EINVAL for an invalid filter. */
int history_list(struct database *database, const struct history_filter *filter, bool json,
		 struct buffer *out, struct trumpet_error *error);

/* What `tem watch` shows. */
enum history_stream { STREAM_FIRINGS, STREAM_REPORTS, STREAM_INCIDENTS };

typedef void stored_row_visitor(void *user, struct stored_row *row);

/*
 * Visits, in time order, the firings or reports whose windows end at or after `since_ms` and are at
 * most `max_window_ms` long, or each opening and each closing of an incident from `since_ms` on.
 */
int history_replay(struct database *database, enum history_stream stream, uint64_t since_ms,
		   uint64_t max_window_ms, stored_row_visitor *visit, void *user,
		   struct trumpet_error *error);

struct stored_incident {
	struct stored_row row;
	bool is_recorded; /* its packets were requested from hosts */
	struct recording recording;
};

/* Fills the zeroed `incident`. Returns -ENOENT if there is no such incident. */
int history_get_incident(struct database *database, const char *id_text,
			 struct stored_incident *incident, struct trumpet_error *error);
void stored_incident_free(struct stored_incident *incident);
/* Appends the selected packets of an incident's recording as a pcapng file. */
int history_write_pcapng(struct database *database, const char *id_text,
			 const struct packet_selection *selection, struct buffer *out,
			 bool *is_partial, struct trumpet_error *error);

/* The maximum and minimum of an event's first value in each time step; NaN without firings. */
enum { TREND_STEPS = 120 };
struct trend {
	const char *event;
	uint64_t from_ms, step_ms;
	double high[TREND_STEPS], low[TREND_STEPS];
};

/* The caller sets `event` and `step_ms`. The last step contains `now_ns`. */
int history_get_trend(struct database *database, struct trend *trend, uint64_t now_ns,
		      struct trumpet_error *error);
