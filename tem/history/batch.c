#include "history/batch.h"

#include <inttypes.h>
#include <math.h>

#include "app/output/format.h"
#include "util/clock.h"

enum { MAX_KEPT_PART_BYTES = 256 << 10 };

/* An update is encoded as this statement's parameters, as strings. "" stands for NULL. */
static const char update_sql[] =
	"UPDATE incident_changes SET firings = $2, partial = $3, value = $4, values_json = $5,"
	" hosts_json = $6, missing_hosts_json = $7, peak = $8, peak_values_json = $9,"
	" peak_ms = $10, last_ms = $11"
	" WHERE incident = $1 AND closed_ms IS NULL";

enum { UPDATE_PARAMETERS = 11 };

/* Encoding */

void batch_add_recording(struct history_batch *batch, uint64_t incident, const char *host,
			 bool is_partial, const uint8_t *vectors, size_t size)
{
	struct buffer *out = &batch->parts[TABLE_VECTORS];

	wire_put_varint(out, incident);
	wire_put_varint(out, is_partial);
	wire_put_string(out, host);
	wire_put_block(out, vectors, size);
}

static void end_parameter(struct buffer *out, struct buffer *parameter)
{
	wire_put_string(out, buffer_cstr(parameter));
	out->failed |= parameter->failed;
	buffer_clear(parameter);
}

static void put_values(struct buffer *out, struct buffer *parameter,
		       const struct trumpet_firing *firing, const double *values)
{
	if (firing->value_count && isfinite(values[0]))
		buffer_put_double(parameter, values[0]);
	end_parameter(out, parameter);
	format_values_json(parameter, firing, values);
	end_parameter(out, parameter);
}

void batch_add_incident_update(struct history_batch *batch, const struct trumpet_incident *incident)
{
	const struct trumpet_firing *latest = incident->latest;
	struct buffer *out = &batch->parts[INCIDENT_UPDATES], parameter = {0};

	wire_put_string(out, UINT_TEXT(incident->id));
	wire_put_string(out, UINT_TEXT(incident->firings));
	wire_put_string(out, UINT_TEXT(incident->partial));
	put_values(out, &parameter, latest, latest->values);
	format_names_json(&parameter, latest->hosts, latest->host_count);
	end_parameter(out, &parameter);
	format_names_json(&parameter, latest->missing_hosts, latest->missing_host_count);
	end_parameter(out, &parameter);
	put_values(out, &parameter, latest, incident->peak_values);
	wire_put_string(out, UINT_TEXT(incident->peak_ns / NS_PER_MS));
	wire_put_string(out, UINT_TEXT(latest->start_ns / NS_PER_MS));
	buffer_free(&parameter);
}

void batch_encode(struct history_batch *batch, struct batch_id id, struct buffer *out)
{
	wire_put_varint(out, id.writer_id);
	wire_put_varint(out, id.number);
	wire_put_varint(out, batch->item_count);
	for (struct buffer *part = batch->parts; part < batch->parts + BATCH_PARTS; part++) {
		wire_put_block(out, part->bytes.items ?: "", part->bytes.count);
		buffer_clear(part);
		if (part->bytes.capacity > MAX_KEPT_PART_BYTES)
			buffer_free(part);
	}
	batch->item_count = 0;
}

void batch_free(struct history_batch *batch)
{
	for (size_t i = 0; i < BATCH_PARTS; i++)
		buffer_free(&batch->parts[i]);
}

/* Decoding */

struct batch_summary batch_read_summary(struct wire_reader *in)
{
	struct batch_summary summary;

	summary.id.writer_id = wire_get_bounded(in, INT64_MAX);
	summary.id.number = wire_get_bounded(in, INT64_MAX);
	summary.item_count = wire_get_varint(in);
	return summary;
}

struct host_recording {
	uint64_t incident;
	bool is_partial;
	const char *host;
	struct wire_reader vectors;
};

static struct host_recording read_recording(struct wire_reader *in)
{
	struct host_recording encoded;

	encoded.incident = wire_get_bounded(in, INT64_MAX);
	encoded.is_partial = wire_get_varint(in);
	encoded.host = wire_get_string(in);
	encoded.vectors = wire_get_block(in);
	return encoded;
}

static void read_update(struct wire_reader *in, const char *parameters[UPDATE_PARAMETERS])
{
	for (size_t i = 0; i < UPDATE_PARAMETERS; i++) {
		const char *text = wire_get_string(in);

		parameters[i] = *text ? text : NULL;
	}
}

bool batch_is_valid(struct wire_reader in)
{
	const char *parameters[UPDATE_PARAMETERS];
	const struct batch_id id = batch_read_summary(&in).id;

	for (size_t i = 0; i < BATCH_PARTS; i++) {
		struct wire_reader part = wire_get_block(&in);

		while (wire_remaining(&part))
			if (i == TABLE_VECTORS)
				read_recording(&part);
			else if (i == INCIDENT_UPDATES)
				read_update(&part, parameters);
			else
				schema_skip_row(&part, &history_tables[i]);
		if (part.failed)
			return false;
	}
	return id.writer_id && !wire_remaining(&in);
}

/* Writing */

struct batch_transaction {
	struct database *database;
	uint64_t row_bytes;
	struct trumpet_error *error;
	struct history_batch merged;
	struct batch_id last; /* the current writer's highest batch, stored or pending */
};

static int load_rows(struct batch_transaction *transaction, enum history_table table,
		     const struct buffer *rows)
{
	if (rows->failed)
		return error_no_memory(transaction->error);
	transaction->row_bytes += rows->bytes.count;
	return rows->bytes.count
		       ? transaction->database->load(transaction->database, &history_tables[table],
						     rows, transaction->error)
		       : 0;
}

static int load_recording(struct batch_transaction *transaction, struct wire_reader *recordings)
{
	const struct host_recording encoded = read_recording(recordings);
	struct recording recording = {0};
	SCOPED_BUFFER rows = {0}, recording_row = {0};
	const bool is_corrupt = recording_decode(&recording, encoded.host, encoded.vectors.next,
						 wire_remaining(&encoded.vectors));

	for (size_t i = 0; i < recording.vectors.count; i++)
		schema_put_vector(&rows, encoded.incident, &recording.vectors.items[i]);
	schema_put_recording(&recording_row, clock_get_ns(CLOCK_REALTIME), encoded.incident,
			     encoded.host, encoded.is_partial || is_corrupt ? "partial" : "whole");

	const int rc = load_rows(transaction, TABLE_VECTORS, &rows)
			       ?: load_rows(transaction, TABLE_RECORDINGS, &recording_row);

	recording_free(&recording);
	return rc;
}

static int apply_update(struct batch_transaction *transaction, struct wire_reader *updates)
{
	const char *parameters[UPDATE_PARAMETERS];

	read_update(updates, parameters);
	return transaction->database->query(
		transaction->database,
		&(struct sql_query){update_sql, parameters, .parameter_count = UPDATE_PARAMETERS},
		transaction->error);
}

static int write_parts(struct batch_transaction *transaction)
{
	int rc = 0;

	for (size_t i = 0; !rc && i < BATCH_PARTS; i++) {
		const struct buffer *part = &transaction->merged.parts[i];
		struct wire_reader in =
			wire_reader_init(part->bytes.items ?: "", part->bytes.count);

		if (part->failed || (i != TABLE_VECTORS && i != INCIDENT_UPDATES))
			rc = load_rows(transaction, i, part);
		else
			while (!rc && wire_remaining(&in))
				rc = i == TABLE_VECTORS ? load_recording(transaction, &in)
							: apply_update(transaction, &in);
	}
	return rc;
}

static int store_last_batch(struct batch_transaction *transaction)
{
	if (!transaction->last.number)
		return 0;
	return DATABASE_EXECF(transaction->database, transaction->error,
			      "DELETE FROM last_batches WHERE writer = %1$" PRIu64 ";"
			      "INSERT INTO last_batches VALUES (%3$" PRIu64 ", %1$" PRIu64
			      ", %2$" PRIu64 ")",
			      transaction->last.writer_id, transaction->last.number,
			      clock_get_ns(CLOCK_REALTIME) / NS_PER_MS);
}

static int switch_writer(struct batch_transaction *transaction, uint64_t writer_id)
{
	const int rc = store_last_batch(transaction);

	transaction->last = (struct batch_id){.writer_id = writer_id};
	return rc
		       ?: database_queryf(
				  transaction->database,
				  SQL_VISIT(sql_store_u64, &transaction->last.number),
				  transaction->error,
				  "SELECT max(batch) FROM last_batches WHERE writer = %" PRIu64,
				  writer_id);
}

int batch_write_all(struct database *database, const struct buffer *batches, uint64_t *row_bytes,
		    struct trumpet_error *error)
{
	struct batch_transaction transaction = {.database = database, .error = error};
	struct wire_reader in = wire_reader_init(batches->bytes.items, batches->bytes.count);
	int rc = database->execute(database, database->begin_batches_sql, error);

	while (!rc && wire_remaining(&in)) {
		const struct batch_id id = batch_read_summary(&in).id;

		if (id.writer_id != transaction.last.writer_id)
			rc = switch_writer(&transaction, id.writer_id);
		for (size_t i = 0; i < BATCH_PARTS; i++) {
			const struct wire_reader part = wire_get_block(&in);

			if (id.number > transaction.last.number)
				buffer_append(&transaction.merged.parts[i], part.next,
					      wire_remaining(&part));
		}
		transaction.last.number = max_u64(transaction.last.number, id.number);
	}
	rc = rc ?: write_parts(&transaction) ?: store_last_batch(&transaction);
	rc = rc ?: database->execute(database, "COMMIT", error);
	*row_bytes += transaction.row_bytes;
	batch_free(&transaction.merged);
	return rc;
}
