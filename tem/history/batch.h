/*
 * The rows that one iteration of the controller adds to the history, and how they are written.
 *
 * An encoded batch may be stored and offered again by the next controller. Each has the id of the
 * process that made it and a rising number, and the database notes the last that it has taken, so
 * none is written twice. The encoding is a stored format.
 */
#pragma once

#include "history/database.h"
#include "util/wire.h"

/*
 * A batch has a part for each table, and one for incident updates. The VECTORS part holds hosts'
 * recordings instead of rows: incident id, partial flag, host name and encoded vectors.
 */
enum { INCIDENT_UPDATES = HISTORY_TABLES, BATCH_PARTS };

/* Zero-initialise. */
struct history_batch {
	struct buffer parts[BATCH_PARTS];
	uint64_t item_count;
};

struct batch_id {
	uint64_t writer_id, number;
};

void batch_add_recording(struct history_batch *batch, uint64_t incident, const char *host,
			 bool is_partial, const uint8_t *vectors, size_t size);
/* Adds an update of an open incident's row to its current values and firing count. */
void batch_add_incident_update(struct history_batch *batch,
			       const struct trumpet_incident *incident);

/* Appends the encoding, and leaves the batch empty. */
void batch_encode(struct history_batch *batch, struct batch_id id, struct buffer *out);
void batch_free(struct history_batch *batch);

struct batch_summary {
	struct batch_id id;
	uint64_t item_count;
};

/* Whether the bytes are one batch, whose rows fit their tables. The functions below require that.
 */
bool batch_is_valid(struct wire_reader in);
/* Reads the header of an encoded batch. */
struct batch_summary batch_read_summary(struct wire_reader *in);

/*
 * Writes concatenated encoded batches in one transaction, skipping those that the database already
 * has. Adds the size of the new rows to `row_bytes`.
 */
int batch_write_all(struct database *database, const struct buffer *batches, uint64_t *row_bytes,
		    struct trumpet_error *error);
