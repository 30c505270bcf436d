/*
 * Maps addresses to the hosts that own them, and logs recent changes.
 *
 * The map is built from the hosts' reports. Each version has an effective time, slightly in the
 * future, at which all hosts switch to it, so that exactly one version counts each packet. All
 * times are fleet time. The map belongs to the controller and its thread. Building a version is
 * linear in the number of ranges, and a query is a binary search.
 */
#pragma once

#include "protocol/owned_ranges.h"

enum address_change_kind {
	ADDRESS_CHANGED, /* the owners changed, in the version that is effective at `until_ns` */
	ADDRESS_UNDERCOUNTED, /* some packets were not counted, or not by the right host */
	ADDRESS_OVERCOUNTED,  /* in addition, the host counted by a stale map, so its rows are
				 ignored */
};

struct address_change {
	struct value_range range;
	uint64_t from_ns, until_ns;
	uint64_t max_until_ns; /* the maximum `until_ns` of the log up to this change */
	uint32_t host_id;
	uint8_t family, kind;
};

typedef VECTOR(struct address_change) address_change_list;

void address_change_encode(struct buffer *out, const struct address_change *change);
struct address_change address_change_decode(struct wire_reader *in);

/* How much of a set of addresses has an owner. Overlay addresses count as owned. */
enum address_ownership { OWNERSHIP_UNKNOWN, OWNERSHIP_NONE, OWNERSHIP_PARTIAL, OWNERSHIP_FULL };

struct address_map {
	struct owned_ranges reports; /* of all hosts, as of the last version */
	/* those that decide which host counts a packet; sent to the hosts */
	struct owned_ranges ranges;
	struct owned_ranges index; /* `ranges` and the overlay addresses */
	VECTOR(u128) max_highs;	   /* prefix maxima of `index`, by family */
	struct value_set owned;	   /* the union of `ranges` */
	struct value_set indexed;  /* the union of `index` */
	struct value_set assigned, exposed;
	struct arena arena;

	uint64_t effective_ns;
	address_change_list log;
	uint64_t log_start_ns;	       /* the log has every change after this time */
	address_change_list open_gaps; /* they end when the next version takes effect */
};

void address_map_free(struct address_map *map);

/*
 * Replaces the reports of the hosts whose index is set in `is_replaced` with the sorted `reports`.
 * Fills the empty `removed` and `added` with the difference in `ranges`, for address_map_commit.
 * When memory runs out, returns false and leaves `ranges` unchanged.
 */
bool address_map_update(struct address_map *map, const bool is_replaced[MAX_HOSTS],
			const struct owned_ranges *reports, struct owned_ranges *removed,
			struct owned_ranges *added);
/* Logs a difference, which may be empty, as taking effect at `effective_ns`. Ends the open gaps. */
void address_map_commit(struct address_map *map, uint64_t effective_ns,
			const struct owned_ranges *removed, const struct owned_ranges *added);
void address_map_log_change(struct address_map *map, struct address_change change);
/* Logs each range as ADDRESS_CHANGED. */
void address_map_log_ranges(struct address_map *map, const struct owned_ranges *ranges,
			    uint64_t effective_ns);
/* Drops the changes that end by `time_ns`. */
void address_map_expire(struct address_map *map, uint64_t time_ns);

/*
 * Returns the effective time of the version after `effective_ns`: NEVER if there is none, and 0 if
 * the log does not reach back that far.
 */
uint64_t address_map_find_next_version(const struct address_map *map, uint64_t effective_ns);
/*
 * Fills the empty `ranges` with those that may have changed after `time_ns`. Returns false when
 * memory runs out.
 */
bool address_map_list_changes(const struct address_map *map, uint64_t time_ns,
			      struct owned_ranges *ranges);
/* Returns the index of the first logged change that may end after `time_ns`. */
size_t address_map_find_changes(const struct address_map *map, uint64_t time_ns);

/* `addresses` may be NULL, for any address. */
enum address_ownership address_map_get_ownership(const struct address_map *map,
						 const struct value_set *addresses);
/* Visits the host of each range that overlaps `addresses`. A host may be visited repeatedly. */
void address_map_visit_owners(const struct address_map *map, const struct value_set *addresses,
			      void (*visit)(void *user, uint32_t host_index), void *user);

/* Saves `effective_ns`, `ranges`, the latest changes and open gaps, but not the reports. */
void address_map_save(const struct address_map *map, struct buffer *out);
void address_map_restore(struct address_map *map, struct wire_reader *in);
