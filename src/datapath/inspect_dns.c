/* Reads DNS headers (RFC 1035, section 4), and matches responses with their queries. */
#include "datapath/inspect.h"

enum { DNS_FLAGS = 2, DNS_QUESTION_COUNT = 4, DNS_PARSED_LEN = 6, DNS_HEADER_LEN = 12 };
enum { DNS_RESPONSE = 0x8000, DNS_RESERVED = 0x40, DNS_RCODE_MASK = 15, DNS_OPCODE_SHIFT = 11 };
enum { TCP_LENGTH_SIZE = 2, MAX_OPCODE = 6 };

/* After this long, a query with the id of a pending one is a new query and no retransmission. */
constexpr uint64_t RETRANSMISSION_NS = 5 * NS_PER_S;

/*
 * Over TCP a length precedes each message. One is taken to start at `offset` in the payload if what
 * follows has the form of a header: a known opcode, a clear reserved bit, and at most one question.
 */
static const uint8_t *find_tcp_message(const struct burst *burst, size_t i, uint32_t offset)
{
	const uint8_t *length = burst_find_transport_bytes(
		burst, i, prediction_get_header_len(burst->prediction[i]) + offset,
		TCP_LENGTH_SIZE + DNS_PARSED_LEN);

	if (!length || burst->segment[i].payload < offset + TCP_LENGTH_SIZE + DNS_HEADER_LEN ||
	    load_be16(length) < DNS_HEADER_LEN)
		return NULL;

	const uint8_t *dns = length + TCP_LENGTH_SIZE;
	const uint16_t flags = load_be16(dns + DNS_FLAGS);

	return (flags & ~DNS_RESPONSE) >> DNS_OPCODE_SHIFT <= MAX_OPCODE &&
			       !(flags & DNS_RESERVED) && load_be16(dns + DNS_QUESTION_COUNT) <= 1
		       ? dns
		       : NULL;
}

static struct dns_header read_header(const uint8_t *dns)
{
	return (struct dns_header){load_be16(dns), load_be16(dns + DNS_FLAGS)};
}

static bool is_response(struct dns_header header)
{
	return header.flags & DNS_RESPONSE;
}

/* The offset in the payload of the message after `dns`, which is at `offset`. */
static uint32_t skip_tcp_message(const uint8_t *dns, uint32_t offset)
{
	return offset + TCP_LENGTH_SIZE + load_be16(dns - TCP_LENGTH_SIZE);
}

/*
 * Records a TCP segment's messages by sequence number, which needs no TCP state. Returns whether it
 * starts with a new one. A burst is inspected again if the plan changes, so `seq` identifies the
 * packet that brought the message.
 */
static bool read_segment(struct trumpet_core *core, size_t i)
{
	struct transaction_table *table = core->plan->transactions;
	struct burst *burst = &core->burst;
	const uint8_t *dns;
	const uint32_t packet_id = core->burst_count * BURST_FRAMES + i;
	bool is_new = false;

	for (uint32_t offset = 0; (dns = find_tcp_message(burst, i, offset));
	     offset = skip_tcp_message(dns, offset)) {
		const uint32_t seq = burst->segment[i].seq + offset;
		const struct transaction_key key = inspect_get_request_key(
			core, i, (seq + UINT64_C(1)) << 24 | load_be16(dns), false);
		const struct transaction earlier = transaction_table_find(table, key);

		if (!earlier.slot)
			transaction_table_store(
				table, key,
				(struct transaction){.seq = packet_id,
						     .state = TRANSACTION_ANSWERED});
		if (!offset) {
			burst->dns_headers[i] = read_header(dns);
			is_new = !earlier.slot || (!earlier.age_ns && earlier.seq == packet_id);
		}
	}
	return is_new;
}

/* The header of a fragmented datagram waits for the last fragment, in a transaction's `seq`. */
static bool read_fragment(struct trumpet_core *core, size_t i, const uint8_t *dns)
{
	const struct packet *packet = &core->burst.packets[i];
	const struct transaction_key key =
		inspect_get_request_key(core, i, UINT64_C(1) << 60 | packet->fragment_id, false);
	const struct transaction first = transaction_table_find(core->plan->transactions, key);

	if (dns)
		transaction_table_store(core->plan->transactions, key,
					(struct transaction){first.slot, .seq = load_be32(dns)});
	if (!packet->is_last_fragment || !first.slot)
		return false;
	core->burst.dns_headers[i] = (struct dns_header){first.seq >> 16, (uint16_t)first.seq};
	transaction_table_store(
		core->plan->transactions, key,
		(struct transaction){first.slot, first.age_ns, first.seq, TRANSACTION_ANSWERED});
	return true;
}

static bool read_datagram(struct trumpet_core *core, size_t i)
{
	struct burst *burst = &core->burst;
	const uint8_t *dns = burst->segment[i].payload >= DNS_HEADER_LEN
				     ? burst_find_transport_bytes(burst, i, UDP_HEADER_LEN,
								  sizeof(struct dns_header))
				     : NULL;

	if (burst_get_field(burst, i, FIELD_PROTOCOL) != IPPROTO_UDP)
		return false;
	if (burst->scalar_mask >> i & 1 && burst->packets[i].is_fragment)
		return read_fragment(core, i, dns);
	if (dns)
		burst->dns_headers[i] = read_header(dns);
	return dns;
}

static struct transaction_key get_query_key(const struct trumpet_core *core, size_t i,
					    struct dns_header header)
{
	return inspect_get_request_key(core, i, header.id, is_response(header));
}

uint64_t inspect_find_dns(struct trumpet_core *core, uint64_t mask)
{
	const struct burst *burst = &core->burst;

	FOR_EACH_BIT (i, mask) {
		if (!(burst->prediction[i] == NOT_TCP ? read_datagram : read_segment)(core, i))
			mask &= ~(UINT64_C(1) << i);
		else if (core->plan->read_mask & VAR_BIT(DNS_LATENCY))
			transaction_table_prefetch(
				core->plan->transactions,
				get_query_key(core, i, burst->dns_headers[i]).hash);
	}
	return mask;
}

int inspect_get_rcode(const struct burst *burst, size_t index)
{
	const struct dns_header header = burst->dns_headers[index];

	return is_response(header) ? header.flags & DNS_RCODE_MASK : -1;
}

/* Returns the query that a response answers; it has no slot if there is none. */
static struct transaction process_message(struct trumpet_core *core, struct flow_class *class,
					  size_t index, struct dns_header header)
{
	struct transaction_table *table = core->plan->transactions;
	const struct transaction_key key = get_query_key(core, index, header);
	struct transaction query = is_response(header) ? inspect_find_request(core, class, key)
						       : transaction_table_find(table, key);

	if (!is_response(header) &&
	    !(transaction_is_pending(query) && query.age_ns < RETRANSMISSION_NS))
		transaction_table_store(table, key, (struct transaction){.slot = query.slot});
	if (!is_response(header) || !transaction_is_pending(query))
		return (struct transaction){0};
	query.state = TRANSACTION_ANSWERED;
	transaction_table_store(table, key, query);
	return query;
}

/* A segment may hold several messages. The packet's variables are those of the first. */
static void process_pipelined(struct trumpet_core *core, struct flow_class *class, size_t index)
{
	const uint8_t *dns;

	for (uint32_t offset = 0; (dns = find_tcp_message(&core->burst, index, offset));
	     offset = skip_tcp_message(dns, offset))
		if (offset)
			process_message(core, class, index, read_header(dns));
}

uint32_t inspect_dns(struct trumpet_core *core, struct flow_class *class, size_t index)
{
	const struct dns_header header = core->burst.dns_headers[index];
	const uint32_t var_mask = is_response(header) ? 0 : VAR_BIT(IS_DNS_QUERY);

	if (!(core->plan->read_mask & VAR_BIT(DNS_LATENCY)))
		return var_mask;

	const struct transaction query = process_message(core, class, index, header);

	if (core->burst.prediction[index] != NOT_TCP)
		process_pipelined(core, class, index);
	core->packets.values[VAR_DNS_LATENCY][index] = (double)query.age_ns;
	return query.slot ? VAR_BIT(DNS_LATENCY) : var_mask;
}
