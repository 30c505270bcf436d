/*
 * Decides whether this host counts a flow, and reports what packets reveal about addresses. The
 * decision is made when a flow is classified, so it costs nothing for later packets.
 */
#include "datapath/core.h"

enum { MAX_ADDRESS_REPORTS_PER_SECOND = 8192 };

static ALWAYS_INLINE uint64_t hash_address(u128 address)
{
	return hash_pair((uint64_t)address, (uint64_t)(address >> 64));
}

static ALWAYS_INLINE _Atomic uint16_t *get_address_slot(const struct trumpet_core *core,
							u128 address)
{
	return &core->address_versions[hash_address(address) & core->address_version_mask];
}

static ALWAYS_INLINE void mark_addresses(const struct trumpet_core *core,
					 const struct address_pair *pair)
{
	const uint16_t version = core->plan->version;

	atomic_store_explicit(get_address_slot(core, pair->source), version, memory_order_relaxed);
	atomic_store_explicit(get_address_slot(core, pair->destination), version,
			      memory_order_relaxed);
}

bool core_has_seen_address(const struct trumpet_core *core, u128 address, uint16_t first_version,
			   uint16_t last_version)
{
	const uint16_t version =
		atomic_load_explicit(get_address_slot(core, address), memory_order_relaxed);

	return (uint16_t)(version - first_version) <= (uint16_t)(last_version - first_version);
}

uint8_t core_find_side_mask(const struct trumpet_core *core, const struct address_pair *pair)
{
	mark_addresses(core, pair);
	return plan_get_side_mask(core->plan, pair);
}

static struct address_pair read_address_pair(const uint8_t *ip, bool reversed)
{
	const u128 source = ip_get_source(ip), destination = ip_get_destination(ip);

	return (struct address_pair){reversed ? destination : source,
				     reversed ? source : destination, ip_get_family(ip)};
}

uint8_t core_find_tunnel_state(const struct trumpet_core *core, const uint8_t *outer, bool reversed)
{
	const struct address_pair pair = read_address_pair(outer, reversed);

	return FLOW_OUTER_SIDES | core_find_side_mask(core, &pair);
}

uint8_t core_find_rewritten_state(const struct trumpet_core *core, size_t index, bool reversed)
{
	const struct departure *departure = core->burst.departure;

	/* The guest's address may be reused by another host, so only the tunnel locates it. */
	if (departure->has_header && departure->is_guest_tunnel)
		return core_find_tunnel_state(core, departure->header, reversed);

	struct packet scratch;
	const struct packet *packet = burst_get_packet(&core->burst, index, &scratch);
	const uint8_t *ip = packet->outer ?: packet->ip;
	const struct host_boundary entry = {read_address_pair(ip, reversed),
					    departure->is_from_overlay_port};
	const struct host_boundary exit = {
		read_address_pair(departure->has_header ? departure->header : ip, reversed),
		departure->is_to_overlay_port};

	mark_addresses(core, &entry.addresses);
	mark_addresses(core, &exit.addresses);
	/* The reverse direction arrives with the addresses that this one leaves with. */
	return FLOW_OUTER_SIDES |
	       plan_get_rewritten_side_mask(core->plan, reversed ? &exit : &entry,
					    reversed ? &entry : &exit);
}

/* Tells the host about the source address of `ip`, at most about once a second. */
static void report_source(struct trumpet_core *core, const uint8_t *ip, enum source_origin origin)
{
	const u128 address = ip_get_source(ip);
	const uint64_t hash = hash_address(address) + origin;
	const uint64_t this_second = hash ^ core->now_ns >> 30;
	uint64_t *cached = &core->source_cache[hash % SOURCE_CACHE_SIZE];

	if (LIKELY(*cached == this_second) ||
	    core->sources_this_second == MAX_ADDRESS_REPORTS_PER_SECOND)
		return;

	struct source_record *record =
		stats_ring_add_control(&core->stats, RECORD_SOURCE,
				       origin * FAMILIES + ip_get_family(ip), sizeof(*record));
	if (!record)
		return;
	record->address = address;
	*cached = this_second;
	core->sources_this_second++;
	core->publish_soon = true;
}

void core_report_sources(struct trumpet_core *core)
{
	const struct burst *burst = &core->burst;
	const uint64_t parsed_mask = low_bits(burst->count) & ~burst->skip_mask;
	struct packet scratch;

	FOR_EACH_BIT (index, burst->sent_here_mask & parsed_mask) {
		const struct packet *packet = burst_get_packet(burst, index, &scratch);

		report_source(core, packet->outer ?: packet->ip, SOURCE_LOCAL);
		if (packet->outer)
			report_source(core, packet->ip, SOURCE_LOCAL_OVERLAY);
	}
}

void core_check_remote_source(struct trumpet_core *core, size_t index)
{
	struct packet scratch;
	const struct packet *packet = burst_get_packet(&core->burst, index, &scratch);
	const uint8_t *ip = packet->outer ?: packet->ip;

	if (!(core->burst.sent_here_mask >> index & 1) &&
	    value_set_contains(&core->plan->owners.contested, ip_get_family(ip), ip_get_source(ip)))
		report_source(core, ip, SOURCE_REMOTE);
}
