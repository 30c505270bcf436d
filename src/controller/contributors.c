/*
 * Tracks contributors: hosts that count packets for addresses that other hosts own, or for the
 * unowned part of a partly owned prefix. The address map does not link such a host to the group,
 * but the group is partial without it.
 *
 * A row's key holds the addresses as a range in `src` and `dst`, or zeros for the addresses of the
 * event's filter. Its `host` is the host's id, or NO_HOST for any host. Its cell is the end of the
 * last window with such packets.
 */
#include "controller/controller_state.h"

/* A contributor expires once it has delivered this much time without such packets. */
constexpr uint64_t CONTRIBUTOR_LIFETIME_NS = 600 * NS_PER_S;

static struct flow_key make_key(const struct value_set *addresses, uint32_t host_id)
{
	const enum family family = addresses && addresses->count[IPV6] ? IPV6 : IPV4;
	const struct value_range range =
		addresses ? addresses->ranges[family][0] : (struct value_range){0};

	return (struct flow_key){range.low, range.high, .family = family,
				 .protocol = addresses != NULL, .host = host_id};
}

static void add_contributor(struct controller *controller, struct global_event *event,
			    const struct value_set *addresses, uint32_t host_id, uint64_t end_ns)
{
	const uint32_t ids[] = {host_id, NO_HOST};

	if (!scalar_table_ensure(&event->contributors, controller->settings.group_memory))
		return global_event_add_partial(event, NO_HOST, end_ns - 1, end_ns);
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		const struct flow_key key = make_key(addresses, ids[i]);
		struct row *row = row_table_upsert(event->contributors, &key, row_key_hash(&key));

		if (row)
			row->cells[0].number = fmax(row->cells[0].number, (double)end_ns);
	}
}

void contributors_add_row(struct controller *controller, struct global_event *event,
			  const struct remote_host *host, const struct flow_key *key,
			  uint64_t end_ns)
{
	const struct event_def *def = event->schema->event;
	const enum field field = event_get_deciding_field(def, 0);
	const struct key_set *const key_sets[] = {&event->schema->keys, &def->per};
	struct value_range previous = {1, 0};

	if (event->bound_ownership[0] >= OWNERSHIP_PARTIAL &&
	    !value_set_overlaps(&host->owned, event->bounds[0]))
		add_contributor(controller, event, NULL, host->id, end_ns);
	for (size_t i = 0; i < ARRAY_SIZE(key_sets) && key_sets[i]->fields & 1U << field; i++) {
		const struct value_range range = key_set_get_range(key_sets[i], key, field);
		const struct value_set addresses = range_as_set(&range, key->family);

		if (value_set_overlaps(&host->owned, &addresses))
			return;
		if ((range.low != previous.low || range.high != previous.high) &&
		    value_set_overlaps(&controller->address_map.indexed, &addresses))
			add_contributor(controller, event, &addresses, host->id, end_ns);
		previous = range;
	}
}

bool contributors_has(const struct global_event *event, const struct value_set *addresses,
		      uint32_t host_id)
{
	const struct flow_key key = make_key(addresses, host_id);

	return event->contributors &&
	       (event->contributors->overflowed ||
		row_table_find(event->contributors, &key, row_key_hash(&key)));
}

struct contributor_expiry {
	const struct controller *controller;
	uint64_t min_delivered_ns; /* over all hosts */
};

static bool is_live(const struct row *row, const void *user)
{
	const struct contributor_expiry *expiry = user;
	const struct remote_host *host = host_table_find_by_id(expiry->controller, row->key.host);

	return (host || row->key.host == NO_HOST) &&
	       row->cells[0].number + (double)CONTRIBUTOR_LIFETIME_NS >
		       (double)(host ? host->delivered_ns : expiry->min_delivered_ns);
}

void contributors_expire(struct controller *controller)
{
	struct contributor_expiry expiry = {controller, NEVER};

	FOR_EACH_POINTER (const struct remote_host, host, controller->hosts)
		expiry.min_delivered_ns = min_u64(expiry.min_delivered_ns, host->delivered_ns);
	FOR_EACH_POINTER (struct global_event, event, controller->events) {
		if (!event->contributors)
			continue;
		row_table_retain(event->contributors, is_live, &expiry);
		event->contributors->overflowed &=
			event->contributors->count > row_table_max_rows(event->contributors) / 2;
		if (!event->contributors->count)
			optional_table_free(&event->contributors);
	}
}
