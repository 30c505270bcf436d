/*
 * The addresses that this host owns, and their report to the controller. They are those given to
 * --local; or else the list from trumpet_set_addresses, with the source addresses of
 * TRUMPET_SENT_HERE packets. It belongs to the uplink and its thread. A change costs one sort of
 * the whole list.
 */
#pragma once

#include <sys/queue.h>

#include "datapath/stats_ring.h"
#include "protocol/channel.h"
#include "protocol/monotonic_clock.h"
#include "protocol/owned_ranges.h"
#include "util/map.h"

enum { MAX_LEARNED_ADDRESSES = 4096 };

/* What one controller has been sent. Zero-initialise. */
struct address_cursor {
	LIST_ENTRY(address_cursor) entry;
	struct owned_ranges sent; /* in this session */
	bool is_full_list_sent, has_changed;
	uint64_t changed_ns; /* Unix time of the first change that the controller may lack, or 0 */
	uint64_t first_unsent_change_ns; /* valid if `has_changed` */
	uint64_t report_due_ns;		 /* monotonic time */
};

/* All zeros is empty. */
struct address_report {
	struct owned_ranges configured;
	struct map learned;
	LIST_HEAD(, address_cursor) cursors;
	bool is_declared;
	uint64_t version;	 /* counts the changes */
	uint64_t last_change_ns; /* Unix time */
	uint64_t unreported_ns;	 /* of the first change that no controller has been sent, or 0 */
	uint64_t expiry_due_ns;	 /* monotonic time */
};

void address_report_free(struct address_report *report);

/* Sets the addresses of --local, which nothing replaces. False when memory runs out. */
bool address_report_declare(struct address_report *report, const struct value_set *addresses);
/* As trumpet_set_addresses. */
int address_report_configure(struct address_report *report, const struct trumpet_address *addresses,
			     size_t count, uint64_t unix_ns, struct trumpet_error *error);
/* Handles a packet's source address. False if MAX_LEARNED_ADDRESSES kept it from being learned. */
bool address_report_learn(struct address_report *report, enum source_origin origin,
			  enum family family, u128 address, struct monotonic_clock clock);
/* The learned addresses that are also in `others`. False when memory runs out. */
bool address_report_find_contested(const struct address_report *report,
				   const struct value_set *others, struct arena *arena,
				   struct value_set *contested);
/* Fills the empty `ranges` with all of them, sorted. False when memory runs out. */
bool address_report_list(const struct address_report *report, struct owned_ranges *ranges);
/* The addresses whose kind is in the mask. False when memory runs out. */
bool address_report_to_set(const struct address_report *report, uint32_t kind_mask,
			   struct arena *arena, struct value_set *set);

void address_report_add_cursor(struct address_report *report, struct address_cursor *cursor);
void address_cursor_remove(struct address_cursor *cursor);
/* Expires learned addresses. Sends the full list first in a session, and then the changes. */
void address_report_send(struct address_report *report, struct address_cursor *cursor,
			 struct channel *channel, struct monotonic_clock clock);
/* The controller has evaluated every window that ends by `released_ns`. */
void address_cursor_release(struct address_cursor *cursor, const struct address_report *report,
			    uint64_t released_ns);
void address_cursor_end_session(struct address_cursor *cursor);
