/*
 * The messages of a session; their numbers are the wire format. Each field is a varint unless
 * noted, `?` marks a boolean, and `...` repeats what is in brackets to the message's end. Times are
 * Unix times on the hosts' packet clocks. docs/protocol.md says how the messages fit together.
 */
#pragma once

#include "util/wire.h"

enum message_type {
	/* From the controller */

	/*
	 * The map's effective time; the time from which the host's map is stale; the host's number;
	 * full map?; ranges removed; ranges added. In a full map, the first list has the ranges
	 * that changed since the effective time of the host's map.
	 */
	MESSAGE_ADDRESS_MAP = 1,
	MESSAGE_EVENTS, /* count, that many of 2 * id + awaited?, their source text */
	MESSAGE_REMOVE, /* 0, [id]... */
	MESSAGE_SYNCED, /* the host now knows all of its events */
	MESSAGE_SHARES, /* from, [id, share]...; the event is awaited from now on */
	/* window end, [id, poll_scope, count, that many fingerprints of further groups]... */
	MESSAGE_POLL,
	MESSAGE_ASK_PROGRESS, /* window end: send PROGRESS on passing it */
	MESSAGE_BARRIER,      /* a number, for PROGRESS to echo */
	/* Two times: the windows that end by them may be dropped; and have been evaluated. */
	MESSAGE_RELEASE,
	MESSAGE_SHED,	      /* bytes */
	MESSAGE_RECORD,	      /* incident, event id, group, the time that it opened */
	MESSAGE_CAPTURE = 16, /* event id, duration in ns */
	MESSAGE_CLUSTER = 28, /* a cluster view; it answers JOIN, and follows each change */

	/* start from the empty inventory?, a chunk as in inventory/changes.h */
	MESSAGE_INVENTORY_CHANGES = 20,
	MESSAGE_INVENTORY_COMMIT, /* effective time, digest: of the version that the changes made */

	/* From a host */

	MESSAGE_JOIN = 32, /* learns addresses?, tunnels?, map's effective time, last release */
	/*
	 * The effective time of the host's map; are rows resent? The controller ignores rows and
	 * progress past that of the next version, and the host resends those after MAP_ADOPTED.
	 */
	MESSAGE_MAP_ADOPTED,
	MESSAGE_STARTED,   /* time, [id]... */
	MESSAGE_ROWS,	   /* window end, [id, row_flag bits and poll_scope; block of a row]... */
	MESSAGE_EVENT_GAP, /* one event lacks packets: id, gap_cause, from, until */
	MESSAGE_PROGRESS,  /* complete through this window end, last barrier, progress_flags */
	MESSAGE_LOADS,	   /* 0, [id, load]... */
	MESSAGE_ADDRESSES, /* time of the change, full list?, ranges removed, ranges added */
	MESSAGE_TUNNELS,   /* the host has seen its first tunnelled packet */
	MESSAGE_STATUS,	   /* [counter]... */
	MESSAGE_GOODBYE,
	MESSAGE_RECORDING, /* incident, partial?, [packet vector]... */
	MESSAGE_GAP,	   /* every event lacks packets: gap_cause, from, until, sent before? */
	/* The host's map lacked an owner: from, until, sent before?, map late?, affected ranges */
	MESSAGE_STALE_MAP,
	MESSAGE_ASK_POLL,   /* window end, [id, fingerprint]...: of groups that have no rows here */
	MESSAGE_SUPPRESSED, /* window end, [id, number of suppressed rows]... */
	MESSAGE_CAPTURED = 52, /* event id, capture_flag bits, packet count, [packet vector]... */

	MESSAGE_INVENTORY_BASE = 60, /* the digest of the host's inventory; follows JOIN */
	MESSAGE_INVENTORY_ADOPTED,   /* effective time, digest, the time that all cores used it */
	/* For the events in later STARTED messages: windows that end by this time are gone. */
	MESSAGE_RELEASED = 68,
};

enum capture_flag { CAPTURE_PARTIAL = 1, CAPTURE_LAST = 2 };

enum progress_flag {
	PROGRESS_HAS_BACKLOG = 1,
	PROGRESS_NEEDS_RELEASE = 2, /* its log is large: send RELEASE at each heartbeat */
};

/* A set of suppressed rows. A row names the set in which other hosts may have rows of its group. */
enum poll_scope : uint8_t {
	POLL_NONE,
	POLL_SHARED, /* those within a host's share */
	POLL_ALL,    /* also those of the groups that a host owns */
	POLL_SCOPE_COUNT,
};

/* A row starts with ROW_ID_UNIT * id + flags + poll_scope. */
enum row_flag {
	ROW_SCOPE_MASK = 3,
	ROW_FROM_PARTIAL_WINDOW = 4,
	ROW_ID_UNIT = 8,
};

/* A poll can list this many groups, however few rows the hosts have suppressed. */
enum { MIN_LISTED_GROUPS = 32, FINGERPRINTS_PER_ROW = 2 /* of about the same size */ };

constexpr uint64_t HEARTBEAT_NS = 100 * NS_PER_MS;
/* A host keeps the windows that the controller has not evaluated for up to this long. */
constexpr uint64_t HOST_RETENTION_NS = 600 * NS_PER_S;
/* A host that gets no answer repeats its hello at least this often. */
constexpr uint64_t MAX_HELLO_INTERVAL_NS = NS_PER_S;
