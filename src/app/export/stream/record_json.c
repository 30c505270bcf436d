#include "app/export/stream/record_json.h"

#include <limits.h>
#include <sodium.h>

#include "app/output/format.h"

struct trumpet_group flow_get_group(const struct trumpet_flow *flow)
{
	const uint8_t length = flow->ip_version == 4 ? 32 : 128;
	struct trumpet_group group = {
		.fields = TRUMPET_SRC_IP | TRUMPET_DST_IP | TRUMPET_SRC_PORT | TRUMPET_DST_PORT |
			  TRUMPET_PROTOCOL | (flow->vlan ? TRUMPET_VLAN : 0) |
			  (flow->vni ? TRUMPET_VNI : 0),
		.ip_version = flow->ip_version,
		.src_length = length,
		.dst_length = length,
		.protocol = flow->protocol,
		.src_port = flow->src_port,
		.dst_port = flow->dst_port,
		.vlan = flow->vlan,
		.vni = flow->vni,
	};

	memcpy(group.src_ip, flow->src_ip, sizeof(group.src_ip));
	memcpy(group.dst_ip, flow->dst_ip, sizeof(group.dst_ip));
	return group;
}

void format_tcp_flags(struct buffer *out, uint8_t tcp_flags)
{
	char *letters = buffer_reserve(out, CHAR_BIT);

	for (; letters && tcp_flags; tcp_flags &= tcp_flags - 1, out->bytes.count++)
		*letters++ = "FSRPAUEC"[__builtin_ctz(tcp_flags)];
}

void format_connection_key(struct buffer *out, const struct trumpet_flow *flow)
{
	const struct trumpet_flow reversed = flow_reverse(flow);
	const struct trumpet_group group =
		flow_get_group(flow_is_descending(flow) ? flow : &reversed);

	format_group(out, &group);
}

void format_flow_attributes_json(struct buffer *out, const struct flow_record *record)
{
	if (!record->inventory)
		return;

	const struct flow_key key = flow_to_key(&record->flow);
	struct trumpet_attribute attributes[2 * INVENTORY_MAX_ATTRIBUTES];
	size_t count = 0;

	for (size_t end = 0; end < 2; end++)
		count += inventory_describe(
			record->inventory,
			(struct inventory_address){end ? key.dst : key.src, key.family, key.vni},
			address_bits(key.family), end ? "dst" : "src", attributes + count);
	if (count)
		format_attributes_json(out, attributes, count);
}

static void put_meter_members(struct buffer *out, const struct flow_meter *meter)
{
	jsonw_put_uint(out, "packets", meter->packets);
	jsonw_put_uint(out, "bytes", meter->bytes);
	jsonw_put_uint(out, "lost", meter->retransmissions);
	jsonw_put_double(out, "rtt", flow_meter_get_rtt(meter));
	jsonw_put_raw(out, "flags", "\"");
	format_tcp_flags(out, meter->tcp_flags);
	buffer_puts(out, "\"");
}

static void end_object(struct buffer *out, const char *host_name)
{
	if (host_name)
		jsonw_put_string(out, "monitor", host_name);
	buffer_puts(out, "}");
}

void format_flow_record_json(struct buffer *out, const struct flow_record *record,
			     const struct buffer *attributes, const char *host_name)
{
	static const char *const reasons[] = {[FLOW_END_IDLE] = "\"idle\"",
					      [FLOW_END_ACTIVE] = "\"active\"",
					      [FLOW_END_CLOSED] = "\"closed\"",
					      [FLOW_END_FORCED] = "\"shutdown\"",
					      [FLOW_END_EVICTED] = "\"evicted\""};
	const struct trumpet_group group = flow_get_group(&record->flow);
	const struct flow_record_times times = flow_record_get_times(record);

	buffer_puts(out, "{\"flow\":");
	format_group_json(out, &group);
	jsonw_put_time(out, "start", times.first_ns);
	jsonw_put_double(out, "duration", (double)(times.last_ns - times.first_ns) / NS_PER_S);
	put_meter_members(out, record->meters[FORWARD]);
	jsonw_put_raw(out, "reverse", "{");
	put_meter_members(out, record->meters[REVERSE]);
	buffer_puts(out, "}");
	jsonw_put_raw(out, "end_reason", reasons[record->end_reason]);
	if (attributes->bytes.count) {
		jsonw_put_name(out, "attributes");
		buffer_append(out, attributes->bytes.items, attributes->bytes.count);
	}
	end_object(out, host_name);
}

void format_loss_json(struct buffer *out, uint64_t record_count, uint64_t packet_count,
		      const char *host_name)
{
	buffer_puts(out, "{");
	jsonw_put_uint(out, "lost_records", record_count);
	jsonw_put_uint(out, "lost_packets", packet_count);
	end_object(out, host_name);
}

static void put_result_key(struct buffer *key, const struct trumpet_firing *firing)
{
	buffer_puts(key, firing->event);
	buffer_puts(key, " ");
	format_firing_group_json(key, firing);
}

/* Starts an object with a hash of the key, the host's name and the numbers. */
static void begin_result(struct buffer *out, const struct buffer *key, const char *host_name,
			 const uint64_t numbers[3])
{
	const uint64_t stored[] = {htole64(numbers[0]), htole64(numbers[1]), htole64(numbers[2])};
	const char *name = host_name ?: "";
	crypto_generichash_state state;
	uint8_t hash[16];
	char id[2 * sizeof(hash) + 1];

	crypto_generichash_init(&state, NULL, 0, sizeof(hash));
	crypto_generichash_update(&state, (const uint8_t *)stored, sizeof(stored));
	crypto_generichash_update(&state, (const uint8_t *)name, strlen(name) + 1);
	crypto_generichash_update(&state, (const uint8_t *)key->bytes.items, key->bytes.count);
	crypto_generichash_final(&state, hash, sizeof(hash));
	buffer_puts(out, "{");
	jsonw_put_string(out, "id", sodium_bin2hex(id, sizeof(id), hash, sizeof(hash)));
}

void format_exported_firing(struct buffer *out, struct buffer *key,
			    const struct trumpet_firing *firing, const char *host_name)
{
	put_result_key(key, firing);
	begin_result(out, key, host_name, (uint64_t[]){0, firing->start_ns, firing->interval_ms});
	format_firing_members(out, firing, NULL);
	end_object(out, host_name);
}

void format_exported_incident(struct buffer *out, struct buffer *key,
			      const struct trumpet_incident *incident, const char *host_name)
{
	if (incident->blind) {
		buffer_printf(key, "blind %s ", incident->cause ?: "");
		buffer_put_json(key, incident->host ?: "");
	} else {
		put_result_key(key, incident->latest);
	}
	begin_result(out, key, host_name,
		     (uint64_t[]){incident->open ? 1 : 2, incident->start_ns, incident->opened_ns});
	format_incident_members(out, incident, NULL);
	end_object(out, host_name);
}
