/*
 * The gaps that concern every event of a host, and their report to the controller. They are kept
 * while a window that overlaps them may be unevaluated, since a new session, perhaps with a new
 * controller, needs them again. It belongs to the uplink and its thread. Times are packet time.
 */
#pragma once

#include "protocol/channel.h"
#include "protocol/owned_ranges.h"
#include "util/gap.h"
#include "util/time_set.h"

/* The host saw packets with these addresses while its map did not have their true owner. */
struct stale_map_gap {
	struct time_range time;
	struct owned_ranges ranges;
	bool is_map_late; /* other hosts had a later map; else no map had the addresses yet */
	bool is_sent;	  /* in any session */
};

/* All zeros is empty. */
struct gap_report {
	struct time_set retained[GAP_CAUSE_COUNT], unsent[GAP_CAUSE_COUNT];
	VECTOR(struct stale_map_gap) stale_maps;
	bool has_unsent, is_resend_due;
};

void gap_report_free(struct gap_report *report);

void gap_report_add(struct gap_report *report, enum gap_cause cause, uint64_t from_ns,
		    uint64_t until_ns);
/*
 * Takes over `ranges`, and leaves them empty. Without `is_map_late`, it replaces the last gap if
 * that has the same start. False when memory runs out.
 */
bool gap_report_add_stale_map(struct gap_report *report, struct time_range time,
			      struct owned_ranges *ranges, bool is_map_late);

/* Adds the gaps of `source`, except those of its own backlog. */
void gap_report_merge(struct gap_report *report, const struct gap_report *source);

/* Gaps that ended by `released_ns` are marked as sent before. */
void gap_report_send(struct gap_report *report, struct channel *channel, uint64_t released_ns);
/* Forgets the gaps that end by `time_ns`. */
void gap_report_expire(struct gap_report *report, uint64_t time_ns);
void gap_report_end_session(struct gap_report *report);
