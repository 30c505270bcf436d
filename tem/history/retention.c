#include "history/retention.h"

#include <inttypes.h>

#include "util/clock.h"

constexpr uint64_t DEFAULT_KEEP_NS = NS_PER_S * 30 * 24 * 3600;
constexpr uint64_t DEFAULT_KEEP_BYTES = 4000000000;
constexpr uint64_t PERIOD_NS = 60 * NS_PER_S;

enum { MARK_COUNT = 64 }; /* size marks per keep_bytes */

/* Each deletes rows whose `time_ms` is at most the cut-off, which is $1. */
static const char *const delete_statements[] = {
	/* An incident or a gap stays until its end is that old. */
	"DELETE FROM incident_changes WHERE incident IN"
	" (SELECT incident FROM incident_changes WHERE time_ms <= $1 AND closed_ms <= $1)",
	"DELETE FROM gaps WHERE time_ms <= $1 AND end_ms <= $1",
	"DELETE FROM firings WHERE time_ms <= $1",
	"DELETE FROM recordings WHERE time_ms <= $1",
	"DELETE FROM vectors WHERE time_ms <= $1",
	"DELETE FROM size_marks WHERE time_ms <= $1",
	/* The state log may resubmit the batches of the latest writers, however old they are. */
	"DELETE FROM last_batches WHERE time_ms <= $1"
	" AND writer NOT IN (SELECT writer FROM last_batches ORDER BY time_ms DESC LIMIT 64)",
};

void retention_end_transaction(struct retention *retention, bool is_committed)
{
	retention->unmarked_bytes += is_committed ? retention->uncommitted_bytes : 0;
	retention->uncommitted_bytes = 0;
}

int retention_enforce(struct retention *retention, struct database *database,
		      struct trumpet_error *error)
{
	const uint64_t keep_ns = retention->keep_ns ?: DEFAULT_KEEP_NS;
	const uint64_t keep_bytes = retention->keep_bytes ?: DEFAULT_KEEP_BYTES;
	const uint64_t now_ns = clock_get_ns(CLOCK_REALTIME),
		       monotonic_ns = clock_get_ns(CLOCK_MONOTONIC);
	const bool needs_mark = retention->unmarked_bytes > keep_bytes / MARK_COUNT;
	uint64_t cutoff_ms = 0;
	int rc = 0;

	if (!needs_mark && monotonic_ns < retention->due_ns)
		return 0;
	if (needs_mark)
		rc = DATABASE_EXECF(database, error,
				    "INSERT INTO size_marks VALUES (%" PRIu64 ", %" PRIu64 ")",
				    now_ns / NS_PER_MS, retention->unmarked_bytes);
	if (rc)
		return rc;
	retention->unmarked_bytes = needs_mark ? 0 : retention->unmarked_bytes;
	retention->due_ns = monotonic_ns + min_u64(PERIOD_NS, keep_ns / 10);
	rc = database_queryf(database, SQL_VISIT(sql_store_u64, &cutoff_ms), error,
			     "SELECT max(time_ms) FROM (SELECT time_ms, sum(bytes) OVER"
			     " (ORDER BY time_ms DESC) - bytes AS newer FROM size_marks) marks"
			     " WHERE newer >= %" PRIu64,
			     keep_bytes);
	cutoff_ms = max_u64(cutoff_ms, sub_saturate_u64(now_ns, keep_ns) / NS_PER_MS);
	for (size_t i = 0; !rc && i < ARRAY_SIZE(delete_statements); i++)
		rc = DATABASE_RUN(database, NULL, NULL, error, delete_statements[i],
				  UINT_TEXT(cutoff_ms));
	return rc;
}
