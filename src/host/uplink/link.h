/*
 * A host's connection to one controller: the session, and the triggers and results that belong to
 * it. A host has one link for each instance of a cluster. The uplink owns its links, on its thread.
 */
#pragma once

#include "host/recording_jobs.h"
#include "host/uplink/inventory_receiver.h"
#include "host/uplink/result_log.h"

struct uplink_link {
	TAILQ_ENTRY(uplink_link) entry;
	struct uplink *uplink;
	struct uplink_session session;
	struct trigger_set triggers;
	struct result_log results;
	struct address_cursor address_cursor;
	struct recording_jobs recordings;
	struct inventory_receiver inventory;
	uint64_t sent_adoption_ns; /* of the last inventory reported to a follower, or NEVER */
	bool is_goodbye_sent, has_sent_tunnels;
	uint64_t status_due_ns; /* monotonic time */
	uint64_t joined_map_ns; /* the map version in this session's MESSAGE_JOIN */

	/* membership.c */
	uint64_t fence; /* of the member that it serves, or 0 */
	/* For a seed: another link serves this member, which the seed's address also reaches. */
	uint64_t duplicate_fence;
	bool is_follower, has_pending_handover; /* as in the member's last view */
	char address_text[ENDPOINT_TEXT_BYTES]; /* for a link that is not a seed */
};

struct uplink {
	struct host *host;
	struct uplink_settings settings;
	uint64_t boot_id;
	struct monotonic_clock clock;
	struct trigger_pool pool;
	struct address_report addresses;
	struct inventory_adoption inventory_change; /* the latest */
	bool learns_addresses, has_tunnels, is_finished;
	struct log_ratelimit address_warning;

	TAILQ_HEAD(, uplink_link) links; /* the seeds come first, and are never removed */
	/*
	 * The element of `links` that has no controller, or NULL outside a cluster. It keeps the
	 * triggers and results that are moving between members.
	 */
	struct uplink_link *unassigned;
	struct cluster_view view; /* the latest of any member */
};

#define FOR_EACH_LINK(link, uplink)                                               \
	for (struct uplink_link * (link) = TAILQ_FIRST(&(uplink)->links); (link); \
	     (link) = TAILQ_NEXT(link, entry))

/* link.c */

/* Appends a link to the uplink's. Returns NULL when memory runs out. */
struct uplink_link *link_new(struct uplink *uplink, const struct uplink_destination *destination);
/* Also removes the link's triggers from the host. */
void link_free(struct uplink_link *link);
void link_end_session(struct uplink_link *link);
/* Returns whether the datagram belonged to the link's session. */
bool link_receive(struct uplink_link *link, const uint8_t *datagram, size_t size);
/* Sends what is due. Returns the monotonic time at which it is next due. */
uint64_t link_run(struct uplink_link *link);

/* membership.c */

/* Handles MESSAGE_CLUSTER. It may end the link's session, and free other links. */
void membership_handle_view(struct uplink_link *link, struct wire_reader *in);
/* Call after MESSAGE_SYNCED, to dispose of the triggers that the controller did not assign. */
void membership_handle_synced(struct uplink_link *link);
/* Moves to `link` the results of the triggers that it has taken from other links. */
void membership_adopt_results(struct uplink_link *link);
/* Whether a link that is not up should send hellos. */
bool membership_needs_connection(const struct uplink_link *link);
