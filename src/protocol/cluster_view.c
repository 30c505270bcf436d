#include "protocol/cluster_view.h"

#include <netdb.h>

void cluster_view_encode(struct buffer *out, const struct cluster_view *view)
{
	char text[ENDPOINT_TEXT_BYTES];

	wire_put_varint(out, view->version);
	wire_put_varint(out, view->own_fence);
	wire_put_varint(out, view->coordinator_fence);
	wire_put_varint(out, view->has_pending_handover);
	for (size_t i = 0; i < view->member_count; i++) {
		wire_put_varint(out, view->members[i].fence);
		wire_put_string(out, endpoint_format(&view->members[i].address.any, text));
	}
}

static bool decode_member(struct wire_reader *in, struct cluster_member *member)
{
	struct endpoint_name name;

	member->fence = wire_get_varint(in);
	return member->fence &&
	       !endpoint_split(wire_get_string(in), NULL, CONTROLLER_PORT, &name, NULL) &&
	       !endpoint_resolve(&name, AI_NUMERICHOST, &member->address, NULL);
}

void cluster_view_decode(struct wire_reader *in, struct cluster_view *view)
{
	*view = (struct cluster_view){.version = wire_get_varint(in)};
	view->own_fence = wire_get_varint(in);
	view->coordinator_fence = wire_get_varint(in);
	view->has_pending_handover = wire_get_bounded(in, true);
	while (wire_remaining(in)) {
		struct cluster_member member;

		if (view->member_count == MAX_CLUSTER_MEMBERS || !decode_member(in, &member) ||
		    cluster_view_find(view, member.fence))
			return wire_fail(in);
		view->members[view->member_count++] = member;
	}
	if (view->version ? !cluster_view_find(view, view->own_fence)
			  : view->own_fence || view->coordinator_fence || view->member_count)
		wire_fail(in);
}

const struct cluster_member *cluster_view_find(const struct cluster_view *view, uint64_t fence)
{
	for (size_t i = 0; i < view->member_count; i++)
		if (view->members[i].fence == fence)
			return &view->members[i];
	return NULL;
}
