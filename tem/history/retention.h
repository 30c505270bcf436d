/*
 * Deletes the oldest history, by age and by size. PostgreSQL's files do not shrink on DELETE, so
 * the size is estimated from `size_marks`, whose rows record the bytes written up to a time. Only
 * the history's writer thread uses it.
 */
#pragma once

#include "history/database.h"

/* Zero-initialise, and set the first two members unless the defaults apply. */
struct retention {
	uint64_t keep_ns, keep_bytes;
	uint64_t uncommitted_bytes; /* incremented by the writer */
	uint64_t unmarked_bytes, due_ns;
};

/* Returns at once unless the check is due, or enough was written for a new size mark. */
int retention_enforce(struct retention *retention, struct database *database,
		      struct trumpet_error *error);
/* Call after each attempt to commit. */
void retention_end_transaction(struct retention *retention, bool is_committed);
