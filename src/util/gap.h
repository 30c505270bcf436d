/* Why packets are missing from a result. The values are part of the protocol and saved state. */
#pragma once

#include "util/buffer.h"

enum gap_cause {
	GAP_START,	    /* the monitor or the event started or stopped; not a fault */
	GAP_DOWN,	    /* the controller did not get the host's windows in time */
	GAP_DROPS,	    /* a port dropped packets, or a core shed or discarded them */
	GAP_CLOCK,	    /* the host's clock stepped */
	GAP_FLOW_TABLE,	    /* a full flow table lost TCP state */
	GAP_GROUP_MEMORY,   /* an event's groups outgrew --group-memory */
	GAP_BACKLOG,	    /* the host discarded windows that the controller had not collected */
	GAP_ADDRESS_CHANGE, /* the address map lagged behind an address that moved */
	GAP_INCIDENT_LIMIT, /* groups fired and got no incident */
	GAP_STATE_LOG,	    /* a restart found that the state log lacked what had been committed */
	GAP_INVENTORY,	    /* the host got a version of the inventory after its effective time */
	GAP_CAUSE_COUNT,
};

/* The name that incidents and the history use, such as "down". */
static inline const char *gap_cause_name(enum gap_cause cause)
{
	static const char *const names[GAP_CAUSE_COUNT] = {
		"start",	  "down",	  "drops",     "clock",
		"flow_table",	  "group_memory", "backlog",   "address_change",
		"incident_limit", "state_log",	  "inventory",
	};

	return names[cause];
}

enum { MAX_GAP_SOURCES = 16 };

/* An interval in which a host, or the controller, missed packets. */
struct gap {
	const char *host; /* "" for the controller */
	enum gap_cause cause;
	uint64_t from_ns, until_ns;
	/* Either one event is affected, which has windows of `every_ns`, or `event` is NULL. */
	const char *event;
	uint64_t every_ns;
	uint32_t event_count;
	/* Below MAX_GAP_SOURCES. Each controller of a cluster has its own, and counts its own
	 * events. */
	uint32_t source_index;
};

/* "web1 is dropping packets; 3 events may fail to fire", for a blind incident's `cause`. */
void gap_describe(struct buffer *out, const char *cause, const char *host, uint64_t event_count);
