/*
 * Keeps one link for each member of a controller cluster, and moves triggers and their results
 * between links. docs/protocol.md has the rules.
 */
#include "host/uplink/link.h"

static bool is_seed(const struct uplink_link *link)
{
	return link->session.destination.seed_index != NO_SEED;
}

static struct uplink_link *find_link(const struct uplink *uplink, uint64_t fence)
{
	FOR_EACH_LINK (link, uplink)
		if (link->fence == fence)
			return link;
	return NULL;
}

static bool has_other_session(const struct uplink_link *link)
{
	FOR_EACH_LINK (other, link->uplink)
		if (other != link && session_is_up(&other->session) &&
		    (other->fence || other->triggers.is_synced))
			return true;
	return false;
}

static bool is_member_up(const struct uplink *uplink, uint64_t fence)
{
	const struct uplink_link *link = fence ? find_link(uplink, fence) : NULL;

	return link && session_is_up(&link->session);
}

bool membership_needs_connection(const struct uplink_link *link)
{
	const struct uplink *uplink = link->uplink;

	if (link->fence || !is_seed(link))
		return link->fence;
	if (is_member_up(uplink, link->duplicate_fence))
		return false;
	/* A seed may reach a member whose advertised address does not. */
	for (size_t i = 0; i < uplink->view.member_count; i++)
		if (!is_member_up(uplink, uplink->view.members[i].fence))
			return true;
	return !has_other_session(link);
}

void membership_adopt_results(struct uplink_link *link)
{
	FOR_EACH_LINK (source, link->uplink) {
		if (source->triggers.has_departed_triggers)
			result_log_adopt(&link->results, &source->results);
		source->triggers.has_departed_triggers = false;
	}
}

/* Moves the triggers that have no id in the session of `source`. */
static void move_unassigned(struct uplink_link *source, struct uplink_link *target)
{
	trigger_set_move_unassigned(&source->triggers, &target->triggers);
	membership_adopt_results(target);
}

/* Ends the link's service of a member, and moves its triggers to `target`. */
static void unbind_link(struct uplink_link *link, struct uplink_link *target)
{
	link_end_session(link);
	move_unassigned(link, target);
	link->fence = 0;
	if (!is_seed(link))
		link_free(link);
}

/* Once every member has sent its events for the latest view, the other triggers were removed. */
static void remove_obsolete_triggers(struct uplink *uplink)
{
	for (size_t i = 0; i < uplink->view.member_count; i++) {
		const struct uplink_link *link = find_link(uplink, uplink->view.members[i].fence);

		if (!link || !link->triggers.is_synced || link->has_pending_handover ||
		    link->triggers.view_version != uplink->view.version)
			return;
	}
	trigger_set_remove_unassigned(&uplink->unassigned->triggers);
	result_log_clear(&uplink->unassigned->results);
}

void membership_handle_synced(struct uplink_link *link)
{
	if (!link->fence)
		return trigger_set_remove_unassigned(&link->triggers);
	move_unassigned(link, link->uplink->unassigned);
	remove_obsolete_triggers(link->uplink);
}

static void reject_session(struct uplink_link *link)
{
	link_end_session(link);
	session_delay_hello(&link->session);
}

/* Only one controller that is not in a cluster is served at a time, and takes every trigger. */
static void join_single_controller(struct uplink_link *link)
{
	struct uplink *uplink = link->uplink;

	if (has_other_session(link) || !is_seed(link))
		return reject_session(link);
	for (struct uplink_link *next, *other = TAILQ_FIRST(&uplink->links); other; other = next) {
		next = TAILQ_NEXT(other, entry);
		if (other != link)
			unbind_link(other, link);
	}
	uplink->unassigned = NULL;
	uplink->view = (struct cluster_view){0};
	link->fence = link->triggers.view_version = 0;
}

/* Returns false when memory runs out. */
static bool update_links(struct uplink *uplink)
{
	const struct cluster_view *view = &uplink->view;

	for (struct uplink_link *next, *link = TAILQ_FIRST(&uplink->links); link; link = next) {
		next = TAILQ_NEXT(link, entry);
		if (link->fence && !cluster_view_find(view, link->fence))
			unbind_link(link, uplink->unassigned);
	}
	for (size_t i = 0; i < view->member_count; i++) {
		const struct cluster_member *member = &view->members[i];

		if (find_link(uplink, member->fence))
			continue;

		struct uplink_link *link =
			link_new(uplink, &(struct uplink_destination){NO_SEED, member->address});

		if (!link)
			return false;
		link->fence = member->fence;
	}
	return true;
}

/* The member has replaced the session of any other link that reached it. */
static void bind_link(struct uplink_link *link, uint64_t fence)
{
	struct uplink *uplink = link->uplink;
	struct uplink_link *previous = find_link(uplink, fence);

	if (previous == link)
		return;
	if (previous) {
		previous->duplicate_fence = fence;
		unbind_link(previous, uplink->unassigned);
	}
	link->fence = fence;
	link->duplicate_fence = 0;
}

void membership_handle_view(struct uplink_link *link, struct wire_reader *in)
{
	struct uplink *uplink = link->uplink;
	struct cluster_view view;

	cluster_view_decode(in, &view);
	if (in->failed)
		return;
	if (!view.version)
		return join_single_controller(link);
	if (!uplink->unassigned &&
	    !(uplink->unassigned =
		      link_new(uplink, &(struct uplink_destination){.seed_index = NO_SEED})))
		return wire_fail(in);
	if (view.version > uplink->view.version)
		uplink->view = view;
	/* The instance has lost its lease. Without sessions it evaluates and notifies nothing. */
	if (!cluster_view_find(&uplink->view, view.own_fence))
		return reject_session(link);
	bind_link(link, view.own_fence);
	link->triggers.view_version = view.version;
	link->is_follower = cluster_view_is_follower(&view);
	link->has_pending_handover = view.has_pending_handover;
	if (!update_links(uplink))
		return wire_fail(in);
	/* The previous coordinator may have sent a map since this session began. */
	if (!link->is_follower && !link->triggers.is_synced && link->joined_map_ns != NEVER &&
	    link->joined_map_ns != uplink->pool.map.received.effective_ns)
		return link_end_session(link);
	link->joined_map_ns = NEVER;
	remove_obsolete_triggers(uplink);
}
