/* The JSON of exported records, and their Kafka keys. Each function appends, and keeps no state. */
#pragma once

#include "host/export/flow_cache.h"

/* The flow as a group of `per 5tuple`. */
struct trumpet_group flow_get_group(const struct trumpet_flow *flow);
/* "FSPA": a letter of FSRPAUEC for each flag. */
void format_tcp_flags(struct buffer *out, uint8_t tcp_flags);
/* The same text for both directions of a connection. */
void format_connection_key(struct buffer *out, const struct trumpet_flow *flow);

/* {"dst.service":"checkout"}, or nothing if neither end has an attribute. */
void format_flow_attributes_json(struct buffer *out, const struct flow_record *record);
/* `attributes` is a JSON object, or empty. `host_name` may be NULL in each of these. */
void format_flow_record_json(struct buffer *out, const struct flow_record *record,
			     const struct buffer *attributes, const char *host_name);
/* The marker of a gap in a stream of JSON. */
void format_loss_json(struct buffer *out, uint64_t record_count, uint64_t packet_count,
		      const char *host_name);

/*
 * These two also append the key, which is the event and the group. A record's `id` is the same
 * whenever the same result is exported again, also by another process.
 */
void format_exported_firing(struct buffer *out, struct buffer *key,
			    const struct trumpet_firing *firing, const char *host_name);
void format_exported_incident(struct buffer *out, struct buffer *key,
			      const struct trumpet_incident *incident, const char *host_name);
