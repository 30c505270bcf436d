#include "datapath/flow_table.h"

enum {
	MAX_LOAD_PERCENT = 76,
	FULL_PROBE_DISTANCE = 7,
	EXPIRY_STEP_SLOTS = 16,
};

/* The expiry scan covers the whole table in this time. */
constexpr uint64_t SCAN_PERIOD_NS = 30 * NS_PER_S;
/* After a FIN or RST, a flow that has been idle this long may be replaced. */
constexpr uint64_t LINGER_NS = NS_PER_S;
/* A connection's second packet usually follows its first within this time. */
constexpr uint64_t MIN_EVICTION_AGE_NS = 10 * NS_PER_MS;

static uint64_t draw_secret(uint64_t *counter, bool deterministic)
{
	const uint64_t number = (*counter)++;

	return deterministic
		       ? hash_fold(hash_fold(number + 1, HASH_GOLDEN_RATIO), ~HASH_GOLDEN_RATIO)
		       : hash_bytes(&number, sizeof(number));
}

void flow_table_init(struct flow_table *table, struct flow *slots, struct tcp_state *tcp_states,
		     size_t home_count, bool deterministic)
{
	uint64_t counter = 0;

	*table = (struct flow_table){
		.slots = slots,
		.tcp_states = tcp_states,
		.home_count = home_count,
		.capacity = home_count * MAX_LOAD_PERCENT / 100,
	};
	for (size_t i = 0; i < ARRAY_SIZE(table->secret); i++)
		table->secret[i] = draw_secret(&counter, deterministic);
	table->secret[2] |= 1; /* the multiplier must be odd */
	for (size_t i = 0; i < ARRAY_SIZE(table->id_secrets); i++) {
		table->id_secrets[i].source = draw_secret(&counter, deterministic);
		table->id_secrets[i].destination = draw_secret(&counter, deterministic);
		table->id_secrets[i].ports_tags = draw_secret(&counter, deterministic);
		table->id_secrets[i].vni = draw_secret(&counter, deterministic) | 1;
	}
}

static bool is_expired(const struct flow *flow, uint64_t now_ns)
{
	return now_ns >
	       flow->last_ns + (flow->flags & FLOW_ENDED ? LINGER_NS : FLOW_IDLE_TIMEOUT_NS);
}

static void count_eviction(struct flow_table *table, uint64_t now_ns)
{
	table->evicted_count++;
	table->evicted_ns = now_ns;
}

/* Returns a free or evictable slot near `home`, or NULL. */
static struct flow *find_free_slot(struct flow_table *table, struct flow *home, uint64_t now_ns)
{
	const bool full = table->count >= table->capacity;
	struct flow *const last = home + (full ? FULL_PROBE_DISTANCE : MAX_PROBE_DISTANCE);
	struct flow *oldest = NULL; /* unconfirmed flow */

	for (struct flow *slot = home; slot <= last; slot++) {
		if (!slot->id.b) {
			table->count++;
			return slot;
		}
		if (!full)
			continue;
		if (is_expired(slot, now_ns))
			return slot;
		if (!(slot->state & FLOW_UNCONFIRMED) ||
		    (oldest && oldest->last_ns <= slot->last_ns))
			continue;
		oldest = slot;
		if (LIKELY(now_ns > slot->last_ns + MIN_EVICTION_AGE_NS))
			break;
	}
	count_eviction(table, now_ns);
	return oldest;
}

struct flow *flow_table_claim_slot(struct flow_table *table, struct flow *home, uint64_t now_ns)
{
	struct flow *flow = find_free_slot(table, home, now_ns);

	if (!flow)
		flow = &table->slots[flow_table_count_slots(table->home_count) - 1];
	else if (flow - home > home->max_probe_distance)
		home->max_probe_distance = (uint8_t)(flow - home);
	return flow;
}

void flow_alloc_tcp_state(struct flow_table *table, struct flow *flow)
{
	const uint32_t id = table->free_tcp_state ?: ++table->tcp_states_used;

	if (table->free_tcp_state)
		table->free_tcp_state = table->tcp_states[id].next_free;
	table->tcp_states[id] =
		(struct tcp_state){.last_serial = flow->last_serial, .min_rtt_ns = RTT_UNKNOWN};
	flow->tcp_state_id = id;
	flow->flags |= FLOW_HAS_TCP_STATE;
}

void flow_table_remove(struct flow_table *table, struct flow *flow)
{
	flow_free_tcp_state(table, flow);
	flow->id = (struct flow_id){0};
	table->count--;
}

static void shrink_probe_distance(const struct flow_table *table, struct flow *home)
{
	while (home->max_probe_distance &&
	       (!home[home->max_probe_distance].id.b ||
		flow_table_get_home(table, home[home->max_probe_distance].id) != home))
		home->max_probe_distance--;
}

/*
 * Segment ids wrap at 2^32, so a very old link would eventually name another flow's segment. This
 * moves it up to 2^29 behind the current id, where it still counts as overwritten.
 */
static void age_segment_link(const struct flow_table *table, uint32_t *link)
{
	const uint32_t eighth = UINT32_C(1) << 29, age = table->segment_id - *link;

	if (UNLIKELY(age >= 2 * eighth && age < 7 * eighth) && *link)
		*link = (table->segment_id - eighth) | 1;
}

static void age_segment_links(const struct flow_table *table, struct flow *flow)
{
	age_segment_link(table, &flow->last_segment);
	if (!(flow->flags & FLOW_HAS_TCP_STATE))
		return;
	age_segment_link(table, &flow_get_tcp_state(table, flow)->ack_cursor);
	age_segment_link(table, &flow_get_tcp_state(table, flow)->seek_cursor);
}

bool flow_table_expire(struct flow_table *table, uint64_t now_ns, uint32_t max_slots)
{
	const uint64_t slots = flow_table_count_slots(table->home_count) - 1,
		       ns_per_slot = SCAN_PERIOD_NS / slots + 1;

	table->scanned_ns =
		max_u64(table->scanned_ns ?: now_ns, sub_saturate_u64(now_ns, SCAN_PERIOD_NS));

	const uint64_t due = sub_saturate_u64(now_ns, table->scanned_ns) / ns_per_slot;

	table->scan_due_ns = table->scanned_ns + EXPIRY_STEP_SLOTS * ns_per_slot;
	if (due < EXPIRY_STEP_SLOTS)
		return false;
	for (uint64_t remaining = table->count ? min_u64(due, max_slots) : 0; remaining;
	     remaining--) {
		struct flow *flow = &table->slots[table->cursor];

		if (flow->id.b && now_ns > flow->last_ns + FLOW_IDLE_TIMEOUT_NS)
			flow_table_remove(table, flow);
		else if (flow->id.b)
			age_segment_links(table, flow);
		shrink_probe_distance(table, flow);
		table->cursor = table->cursor + 1 == slots ? 0 : table->cursor + 1;
	}
	table->scanned_ns += (table->count ? min_u64(due, max_slots) : due) * ns_per_slot;
	return table->count && due > max_slots;
}

void flow_table_expire_if_crowded(struct flow_table *table, uint64_t now_ns, uint32_t new_flows)
{
	if (table->count > table->capacity / 2 && now_ns >= table->scan_due_ns)
		flow_table_expire(table, now_ns, EXPIRY_STEP_SLOTS * new_flows);
}
