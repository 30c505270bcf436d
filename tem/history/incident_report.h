/*
 * The report of `tem show`: an incident's top flows, with their bytes over time. The functions
 * append to `out` and keep no state.
 */
#pragma once

#include "history/reader.h"

/* Time steps are 100 us, or a multiple of that for a long span. */
struct incident_report_options {
	uint32_t max_flows;	    /* 0 selects 10 */
	uint64_t from_ns, until_ns; /* from the first packet; both 0 selects the busiest span */
	const char *keys;	    /* as after `per`, to list groups instead of flows; or NULL */
};

/* Fails as history_get_incident does. The JSON is one line, and covers the entire recording. */
int incident_report_write(struct database *database, const char *id_text,
			  const struct incident_report_options *options, bool json,
			  struct buffer *out, struct trumpet_error *error);

/* Appends a bar character of height `fraction`, from 0 to 1; a space for 0 or NaN. */
void buffer_put_bar(struct buffer *out, double fraction);
