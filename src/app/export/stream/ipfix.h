/*
 * Encodes flow records as IPFIX messages (RFC 7011) with libfixbuf. A record with packets in both
 * directions is a biflow (RFC 5103). docs/export.md lists the elements. For one thread at a time.
 */
#pragma once

#include "host/export/flow_cache.h"

/* Attributes are left out if their JSON is longer, so that a record always fits a datagram. */
enum { IPFIX_MAX_ATTRIBUTES_BYTES = 1000 };

struct ipfix_encoder;

struct ipfix_settings {
	uint16_t max_message_size;
	uint32_t enterprise_number; /* 0 selects the default */
	/* Sequence numbers count the records of every message, so a dropped one shows as a gap. */
	void (*on_message)(void *user, const struct buffer *message, uint32_t flow_count);
	void *user;
};

/* Its first message, which it gives at once, has the templates. */
int ipfix_encoder_new(const struct ipfix_settings *settings, struct ipfix_encoder **created,
		      struct trumpet_error *error);
/* Accepts NULL. */
void ipfix_encoder_free(struct ipfix_encoder *encoder);

/* `attributes` is a JSON object, or empty. */
void ipfix_add_flow(struct ipfix_encoder *encoder, const struct flow_record *record,
		    const struct buffer *attributes);
/* Adds an options record with the totals so far (RFC 7011, sections 4.2 and 4.3). */
void ipfix_add_losses(struct ipfix_encoder *encoder, uint64_t packet_count, uint64_t flow_count);
/* Ends the open message, and gives one with the templates. */
void ipfix_send_templates(struct ipfix_encoder *encoder);
/* Ends the open message, if there is one. */
void ipfix_flush(struct ipfix_encoder *encoder);
