/*
 * The history's tables, which docs/history.md describes, and encoders for their rows. For both
 * backends a row is a tuple in PostgreSQL's binary COPY format. The functions keep no state.
 */
#pragma once

#include "protocol/recording.h"
#include "util/gap.h"
#include "util/wire.h"

enum { HISTORY_VERSION = 2, MAX_TABLE_COLUMNS = 32 };

enum column_type { SQL_BIGINT, SQL_INTEGER, SQL_REAL, SQL_TEXT, SQL_ADDRESS, SQL_BYTES, SQL_TYPES };
enum history_table {
	TABLE_INCIDENT_CHANGES,
	TABLE_FIRINGS,
	TABLE_RECORDINGS,
	TABLE_VECTORS,
	TABLE_GAPS,
	HISTORY_TABLES
};

struct table_spec {
	const char *name;
	struct {
		const char *name;
		enum column_type type;
		uint8_t added_in;	  /* the schema version, or 0 for the first */
	} columns[MAX_TABLE_COLUMNS + 1]; /* terminated by a NULL name */
};

extern const struct table_spec history_tables[HISTORY_TABLES];

/* An inet cell is a family, a prefix length, 0 and the address size, then the address. */
enum { INET_IPV4 = 2, INET_IPV6 = 3, INET_HEADER = 4 };

/*
 * Appends the SQL that migrates a schema from `version`, or creates it if that is 0. `create_view`
 * is the backend's CREATE VIEW prefix that tolerates an existing view.
 */
void schema_write(struct buffer *sql, uint64_t version, const char *const *type_names,
		  const char *create_view);

/* Advances past one row, and fails the reader unless each cell fits its column. */
void schema_skip_row(struct wire_reader *rows, const struct table_spec *table);

void schema_put_incident(struct buffer *rows, const struct trumpet_incident *incident);
/* `incident` is 0 for none. */
void schema_put_firing(struct buffer *rows, uint64_t incident, const struct trumpet_firing *firing);
void schema_put_gap(struct buffer *rows, const struct gap *gap);
void schema_put_recording(struct buffer *rows, uint64_t time_ns, uint64_t incident,
			  const char *host, const char *state);
/* Appends a row for each millisecond in which the flow has packets. */
void schema_put_vector(struct buffer *rows, uint64_t incident, const struct packet_vector *vector);
