#include "app/export/stream/ipfix.h"

#include <errno.h>
#include <fixbuf/public.h>

enum { DOCUMENTATION_ENTERPRISE = 32473 }; /* RFC 5612 */
enum { OBSERVATION_DOMAIN = 1, LENGTH_OFFSET = 2 };

/* A flow template's id is FIRST_FLOW_TEMPLATE plus the first two of these bits. */
enum { HAS_IPV6 = 1 << 0, HAS_REVERSE = 1 << 1, HAS_IPV4 = 1 << 2 };
enum { FIRST_FLOW_TEMPLATE = 256, FLOW_TEMPLATE_COUNT = 4, LOSS_TEMPLATE = 260 };

/* The top byte of layer2SegmentId, as its registration defines it. */
constexpr uint64_t SEGMENT_TYPE_VXLAN = UINT64_C(1) << 56;

/* The members of these two structs are in the order of their elements, without padding. */
struct ipfix_flow {
	fbVarfield_t attributes;
	uint64_t start_ms, end_ms, segment_id;
	struct {
		uint64_t bytes, packets;
		uint32_t retransmissions, rtt_us;
	} directions[DIRECTION_COUNT];
	uint8_t src_ipv6[16], dst_ipv6[16];
	uint32_t src_ipv4, dst_ipv4;
	uint16_t src_port, dst_port, vlan, tcp_flags[DIRECTION_COUNT];
	uint8_t protocol, end_reason;
};

struct ipfix_losses {
	uint32_t domain, padding;
	uint64_t packet_count, flow_count;
};

static fbInfoElementSpec_t flow_elements[] = {
	{"trumpetAttributes", FB_IE_VARLEN, 0},
	{"flowStartMilliseconds", 8, 0},
	{"flowEndMilliseconds", 8, 0},
	{"layer2SegmentId", 8, 0},
	{"octetDeltaCount", 8, 0},
	{"packetDeltaCount", 8, 0},
	{"trumpetRetransmissions", 4, 0},
	{"trumpetRttMicroseconds", 4, 0},
	{"reverseOctetDeltaCount", 8, HAS_REVERSE},
	{"reversePacketDeltaCount", 8, HAS_REVERSE},
	{"reverseTrumpetRetransmissions", 4, HAS_REVERSE},
	{"reverseTrumpetRttMicroseconds", 4, HAS_REVERSE},
	{"sourceIPv6Address", 16, HAS_IPV6},
	{"destinationIPv6Address", 16, HAS_IPV6},
	{"sourceIPv4Address", 4, HAS_IPV4},
	{"destinationIPv4Address", 4, HAS_IPV4},
	{"sourceTransportPort", 2, 0},
	{"destinationTransportPort", 2, 0},
	{"vlanId", 2, 0},
	{"tcpControlBits", 2, 0},
	{"reverseTcpControlBits", 2, HAS_REVERSE},
	{"protocolIdentifier", 1, 0},
	{"flowEndReason", 1, 0},
	FB_IESPEC_NULL,
};

enum { IS_INTERNAL = 1 };

static fbInfoElementSpec_t loss_elements[] = {
	{"observationDomainId", 4, 0},
	{"paddingOctets", 4, IS_INTERNAL},
	{"ignoredPacketTotalCount", 8, 0},
	{"notSentFlowTotalCount", 8, 0},
	FB_IESPEC_NULL,
};

struct ipfix_encoder {
	struct ipfix_settings settings;
	fbInfoModel_t *model;
	fBuf_t *writer;
	uint16_t template_id;
	bool is_message_open;
	uint32_t flow_count; /* in the open message */
	uint8_t message[];   /* the writer copies each complete one here */
};

/* Call after each call of the writer, which ends a message whenever one is full. */
static void take_message(struct ipfix_encoder *encoder)
{
	const size_t size = load_be16(encoder->message + LENGTH_OFFSET);
	const uint32_t flow_count = encoder->flow_count;

	if (!size)
		return;
	encoder->flow_count = 0;
	encoder->settings.on_message(
		encoder->settings.user,
		&(struct buffer){.bytes = {(char *)encoder->message, .count = size}}, flow_count);
	memset(encoder->message + LENGTH_OFFSET, 0, sizeof(uint16_t));
}

/* Writing to memory fails only for a record that is longer than a message, and none is. */
static void add_record(struct ipfix_encoder *encoder, uint16_t template_id, void *record,
		       size_t size)
{
	GError *cause = NULL;

	if (template_id != encoder->template_id) {
		fBufSetInternalTemplate(
			encoder->writer,
			template_id == LOSS_TEMPLATE ? LOSS_TEMPLATE : FIRST_FLOW_TEMPLATE, NULL);
		fBufSetExportTemplate(encoder->writer, template_id, NULL);
		encoder->template_id = template_id;
	}
	encoder->is_message_open |= fBufAppend(encoder->writer, record, size, &cause);
	g_clear_error(&cause);
	take_message(encoder);
}

void ipfix_add_flow(struct ipfix_encoder *encoder, const struct flow_record *record,
		    const struct buffer *attributes)
{
	const struct trumpet_flow *flow = &record->flow;
	const struct flow_record_times times = flow_record_get_times(record);
	struct ipfix_flow out = {
		.attributes = {attributes->bytes.count > IPFIX_MAX_ATTRIBUTES_BYTES
				       ? 0
				       : attributes->bytes.count,
			       (uint8_t *)attributes->bytes.items},
		.start_ms = times.first_ns / NS_PER_MS,
		.end_ms = times.last_ns / NS_PER_MS,
		.segment_id = flow->vni ? SEGMENT_TYPE_VXLAN | flow->vni : 0,
		.src_ipv4 = load_be32(flow->src_ip),
		.dst_ipv4 = load_be32(flow->dst_ip),
		.src_port = flow->src_port,
		.dst_port = flow->dst_port,
		.vlan = flow->vlan,
		.protocol = flow->protocol,
		.end_reason = record->end_reason,
	};

	memcpy(out.src_ipv6, flow->src_ip, sizeof(out.src_ipv6));
	memcpy(out.dst_ipv6, flow->dst_ip, sizeof(out.dst_ipv6));
	for (size_t i = 0; i < DIRECTION_COUNT; i++) {
		const struct flow_meter *meter = record->meters[i];

		out.directions[i].bytes = meter->bytes;
		out.directions[i].packets = meter->packets;
		out.directions[i].retransmissions = meter->retransmissions;
		out.tcp_flags[i] = meter->tcp_flags;
		/* 0 stands for no sample. */
		if (meter->rtt_count)
			out.directions[i].rtt_us = min_u64(
				(meter->rtt_sum_ns / meter->rtt_count + NS_PER_US / 2) / NS_PER_US
					?: 1,
				UINT32_MAX);
	}
	add_record(encoder,
		   FIRST_FLOW_TEMPLATE + (flow->ip_version == 6 ? HAS_IPV6 : 0) +
			   (record->meters[REVERSE]->packets ? HAS_REVERSE : 0),
		   &out, sizeof(out));
	encoder->flow_count++;
}

void ipfix_add_losses(struct ipfix_encoder *encoder, uint64_t packet_count, uint64_t flow_count)
{
	struct ipfix_losses losses = {OBSERVATION_DOMAIN, 0, packet_count, flow_count};

	add_record(encoder, LOSS_TEMPLATE, &losses, sizeof(losses));
}

void ipfix_flush(struct ipfix_encoder *encoder)
{
	if (encoder->is_message_open)
		fBufEmit(encoder->writer, NULL);
	encoder->is_message_open = false;
	encoder->template_id = 0;
	take_message(encoder);
}

void ipfix_send_templates(struct ipfix_encoder *encoder)
{
	GError *cause = NULL;

	ipfix_flush(encoder);
	encoder->is_message_open =
		fbSessionExportTemplates(fBufGetSession(encoder->writer), &cause);
	g_clear_error(&cause);
	ipfix_flush(encoder);
}

static bool add_template(fbSession_t *session, bool is_internal, uint16_t id, uint32_t flags,
			 GError **cause)
{
	fbTemplate_t *template = fbTemplateAlloc(fbSessionGetInfoModel(session));

	if (fbTemplateAppendSpecArray(template, id == LOSS_TEMPLATE ? loss_elements : flow_elements,
				      flags, cause)) {
		if (id == LOSS_TEMPLATE)
			fbTemplateSetOptionsScope(template, 1);
		if (fbSessionAddTemplate(session, is_internal, id, template, cause))
			return true;
	}
	fbTemplateFreeUnused(template);
	return false;
}

static bool add_templates(fbSession_t *session, GError **cause)
{
	bool ok = add_template(session, true, FIRST_FLOW_TEMPLATE, UINT32_MAX, cause) &&
		  add_template(session, true, LOSS_TEMPLATE, IS_INTERNAL, cause) &&
		  add_template(session, false, LOSS_TEMPLATE, 0, cause);

	for (uint32_t flags = 0; ok && flags < FLOW_TEMPLATE_COUNT; flags++)
		ok = add_template(session, false, FIRST_FLOW_TEMPLATE + flags,
				  flags & HAS_IPV6 ? flags : flags | HAS_IPV4, cause);
	return ok;
}

/* libfixbuf numbers the reverse of such an element with bit 0x4000, as RFC 5103 suggests. */
static void add_enterprise_elements(fbInfoModel_t *model, uint32_t enterprise)
{
	enum { NUMBER_FLAGS = FB_IE_F_ENDIAN | FB_IE_F_REVERSIBLE };
	fbInfoElement_t elements[] = {
		FB_IE_INIT_FULL("trumpetRetransmissions", enterprise, 1, 4, NUMBER_FLAGS, 0, 0,
				FB_UINT_32, NULL),
		FB_IE_INIT_FULL("trumpetRttMicroseconds", enterprise, 2, 4, NUMBER_FLAGS, 0, 0,
				FB_UINT_32, NULL),
		FB_IE_INIT_FULL("trumpetAttributes", enterprise, 3, FB_IE_VARLEN, 0, 0, 0,
				FB_STRING, NULL),
		FB_IE_NULL,
	};

	fbInfoModelAddElementArray(model, elements);
}

int ipfix_encoder_new(const struct ipfix_settings *settings, struct ipfix_encoder **created,
		      struct trumpet_error *error)
{
	struct ipfix_encoder *encoder = calloc(1, sizeof(*encoder) + settings->max_message_size);
	GError *cause = NULL;

	if (!encoder)
		return error_no_memory(error);
	encoder->settings = *settings;
	encoder->model = fbInfoModelAlloc();
	add_enterprise_elements(encoder->model,
				settings->enterprise_number ?: DOCUMENTATION_ENTERPRISE);

	fbSession_t *session = fbSessionAlloc(encoder->model);

	fbSessionSetDomain(session, OBSERVATION_DOMAIN);

	const bool ok = add_templates(session, &cause);

	encoder->writer = fBufAllocForExport(
		session, fbExporterAllocBuffer(encoder->message, settings->max_message_size));
	if (!ok) {
		error_set(error, EINVAL, "cannot make the IPFIX templates: %s", cause->message);
		g_clear_error(&cause);
		ipfix_encoder_free(encoder);
		return -EINVAL;
	}
	ipfix_send_templates(encoder);
	*created = encoder;
	return 0;
}

void ipfix_encoder_free(struct ipfix_encoder *encoder)
{
	if (!encoder)
		return;
	fBufFree(encoder->writer);
	fbInfoModelFree(encoder->model);
	free(encoder);
}
