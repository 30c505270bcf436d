/*
 * One result of `tem watch`, formatted for every kind of client. A firing or an incident's change
 * has the same id whether it is live or read from the history, in every process. Stateless.
 */
#pragma once

#include "history/stored_row.h"
#include "server/message.h"
#include "util/wire.h"

enum watch_record_kind { WATCH_FIRING, WATCH_REPORT, WATCH_INCIDENT };

struct watch_record {
	enum watch_record_kind kind;
	struct record_id id; /* its time is the window's end, or that of the opening or closing */
	const char *event;   /* "" for a blind incident */
	const char *json;    /* one line, with its newline */
	const char *cells;   /* a table row; "" for a WATCH_FIRING */
};

/* The result points into `scratch`, whose contents it replaces. Check scratch->failed. */
struct watch_record watch_record_from_firing(struct buffer *scratch, const char *event,
					     const struct trumpet_firing *firing);
/* `event` is NULL for a blind incident. */
struct watch_record watch_record_from_incident(struct buffer *scratch, const char *event,
					       const struct trumpet_incident *incident);
struct watch_record watch_record_from_history(struct buffer *scratch, const struct stored_row *row);

void watch_record_encode(struct buffer *out, const struct watch_record *record);
/* The result points into `in`, which may fail. */
struct watch_record watch_record_decode(struct wire_reader *in);
