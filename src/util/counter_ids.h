/*
 * Every counter of a core: enum suffix, name, kind and help. The order is part of the protocol. The
 * name of an UNMEASURED one begins with "skipped_".
 */
#pragma once

#include "util/util.h"

#define CORE_COUNTERS(X)                                                                           \
	X(PACKETS, "packets", TOTAL, "packets seen")                                               \
	X(NOT_IP, "skipped_not_ip", UNMEASURED, "not IP")                                          \
	X(UNKNOWN_LINK, "skipped_unknown_link", UNMEASURED, "of an unknown link type")             \
	X(CUT_SHORT, "skipped_cut_short", UNMEASURED, "cut off before the end of the IP header")   \
	X(MALFORMED, "skipped_malformed", UNMEASURED, "with a malformed IP header")                \
	X(MISSED, "skipped_missed", UNMEASURED, "dropped before the monitor saw them")             \
	X(SHED, "skipped_shed", UNMEASURED, "of small flows, shed under overload")                 \
	X(JOURNAL_FULL, "skipped_backlog", UNMEASURED, "lost while the control thread was behind") \
	X(CLOCK, "skipped_clock", UNMEASURED, "seen while the clock was stepped back")             \
	X(TRANSPORT_CUT, "transport_cut", TOTAL, "measured without a whole transport header")      \
	X(TIME_BACK, "time_stepped_back", TOTAL, "counted later than their timestamps")            \
	X(LATE, "late", TOTAL, "handed over by a stalled core after their window")                 \
	X(TUNNELLED, "tunnelled", TOTAL, "measured inside a tunnel")                               \
	X(FLOWS, "flows", GAUGE, "flows in the table")                                             \
	X(NEW_FLOWS, "new_flows", TOTAL, "flows begun")                                            \
	X(FORGOTTEN, "forgotten_flows", TOTAL, "flows forgotten for lack of room")                 \
	X(SEARCHES, "index_searches", TOTAL, "searches of the trigger index")                      \
	X(BUSY_NS, "busy_ns", TOTAL, "time spent on packets, estimated from a sample")             \
	X(CORES, "cores", GAUGE, "cores that are open")                                            \
	X(DELAY_NS, "gather_delay_ns", GAUGE, "from the latest window's end to its gathering")     \
	X(SHED_BYTES, "shed_threshold_bytes", GAUGE, "flows below this size are being shed")       \
	X(DUPLICATE, "skipped_duplicate", UNMEASURED, "dropped as duplicates")

enum counter_id {
#define X(id, name, kind, help) COUNTER_##id,
	CORE_COUNTERS(X)
#undef X
		COUNTER_COUNT
};

/* Returns the counter's name, help and kind, with a value of 0. */
struct trumpet_counter counter_describe(enum counter_id counter);

uint64_t counter_sum_unmeasured(const uint64_t counters[COUNTER_COUNT]);
