/* Sorts the flow records of one interval, and prints them as a table, CSV or JSON lines. */
#pragma once

#include "app/output/output_writer.h"
#include "host/export/flow_cache.h"

/* Set the members up to `output`, and call flow_listing_init. */
struct flow_listing {
	bool json, csv;
	bool has_conversations; /* a row is both directions of a connection */
	const char *sort;	/* a column's name, or NULL */
	uint32_t top;		/* 0 for all rows */
	uint64_t every_ns;	/* 0 for one interval */
	struct output_writer *output;

	int sort_column;
	bool has_rows;
	const char *headings[MAX_COLUMNS];
};

/* Fails with -EINVAL for an unknown `sort`. */
int flow_listing_init(struct flow_listing *listing, struct trumpet_error *error);
void flow_listing_print(struct flow_listing *listing, struct flow_cache *cache, uint64_t start_ns,
			bool is_partial);
