#include "app/output/format.h"

#include <errno.h>
#include <netinet/in.h>

#include "app/output/incident_labels.h"
#include "packet/key.h"
#include "util/gap.h"

enum { MAX_SHOWN_HOSTS = 3 };

/*
 * If `field` is in `*fields`, removes it, appends its name and returns true. Inlining with a
 * constant `field` makes the name's length a constant.
 */
static ALWAYS_INLINE bool add_field_name(struct buffer *out, uint32_t *fields, enum field field,
					 bool json)
{
	static const char *const names[] = {"srcIP",	"dstIP", "srcPort", "dstPort",
					    "protocol", "vlan",	 "vni",	    "host"};

	if (!(*fields & 1u << field))
		return false;
	*fields &= ~(1u << field);
	buffer_puts(out, json ? "\"" : "");
	buffer_puts(out, names[field]);
	buffer_puts(out, json ? "\":" : "=");
	return true;
}

static ALWAYS_INLINE void add_field_value(struct buffer *out, const struct trumpet_group *group,
					  enum field field, bool json)
{
	const uint32_t numbers[PACKET_FIELDS] = {[FIELD_SRC_PORT] = group->src_port,
						 [FIELD_DST_PORT] = group->dst_port,
						 [FIELD_PROTOCOL] = group->protocol,
						 [FIELD_VLAN] = group->vlan,
						 [FIELD_VNI] = group->vni};
	const bool is_source = field == FIELD_SRC_IP;

	if (is_address_field(field)) {
		buffer_puts(out, json ? "\"" : "");
		buffer_put_prefix(out, group->ip_version, is_source ? group->src_ip : group->dst_ip,
				  is_source ? group->src_length : group->dst_length);
		buffer_puts(out, json ? "\"" : "");
	} else if (field == FIELD_HOST) {
		(json ? buffer_put_json : buffer_put_escaped)(out, group->host ? group->host : "");
	} else {
		buffer_put_uint(out, numbers[field]);
	}
}

static ALWAYS_INLINE void add_fields(struct buffer *out, const struct trumpet_group *group,
				     uint32_t fields, bool json)
{
#pragma GCC unroll 8
	for (enum field field = 0; field <= FIELD_HOST; field++) {
		if (!add_field_name(out, &fields, field, json))
			continue;
		add_field_value(out, group, field, json);
		if (fields)
			buffer_puts(out, json ? "," : " ");
	}
}

/* JSON */

void format_group_json(struct buffer *out, const struct trumpet_group *group)
{
	buffer_puts(out, "{");
	add_fields(out, group, group->fields, true);
	buffer_puts(out, "}");
}

void format_firing_group_json(struct buffer *out, const struct trumpet_firing *firing)
{
	buffer_puts(out, "{");
	add_fields(out, &firing->group, firing->group.fields, true);
	for (const struct trumpet_key *key = firing->keys; key < firing->keys + firing->key_count;
	     key++) {
		jsonw_put_name(out, key->name);
		if (key->number >= 0)
			buffer_put_uint(out, key->number);
		else if (key->text)
			buffer_put_json(out, key->text);
		else
			buffer_puts(out, "null");
	}
	buffer_puts(out, "}");
}

void format_group_text_member(struct buffer *out, const struct trumpet_firing *firing)
{
	SCOPED_BUFFER text = {0};

	format_firing_group(&text, firing);
	jsonw_put_string(out, "group_text", buffer_cstr(&text));
	out->failed |= text.failed;
}

void format_values_json(struct buffer *out, const struct trumpet_firing *firing,
			const double *values)
{
	buffer_puts(out, "{");
	for (uint32_t i = 0; i < firing->value_count; i++) {
		jsonw_put_string(out, NULL, firing->value_names[i]);
		buffer_puts(out, ":");
		buffer_put_double(out, values[i]);
	}
	buffer_puts(out, "}");
}

void format_names_json(struct buffer *out, const char *const *names, uint32_t count)
{
	buffer_puts(out, "[");
	for (uint32_t i = 0; i < count; i++)
		jsonw_put_string(out, NULL, names[i]);
	buffer_puts(out, "]");
}

void format_attributes_json(struct buffer *out, const struct trumpet_attribute *attributes,
			    uint32_t count)
{
	buffer_puts(out, "{");
	for (uint32_t i = 0; i < count; i++) {
		/* An end and a name have no character that JSON escapes. */
		jsonw_put_raw(out, NULL, "\"");
		buffer_puts(out, attributes[i].end);
		buffer_puts(out, ".");
		buffer_puts(out, attributes[i].name);
		buffer_puts(out, "\":");
		buffer_put_json(out, attributes[i].value);
	}
	buffer_puts(out, "}");
}

void format_attributes(struct buffer *out, const struct trumpet_firing *firing)
{
	for (uint32_t i = 0; i < firing->attribute_count; i++) {
		buffer_puts(out, i ? " " : "");
		buffer_put_escaped(out, firing->attributes[i].end);
		buffer_puts(out, ".");
		buffer_put_escaped(out, firing->attributes[i].name);
		buffer_puts(out, "=");
		buffer_put_escaped(out, firing->attributes[i].value);
	}
}

void format_firing_members(struct buffer *out, const struct trumpet_firing *firing,
			   const struct stored_fields *stored)
{
	jsonw_put_string(out, "event", firing->event);
	jsonw_put_time(out, "time", firing->start_ns);
	/* The history does not store an incident's interval. */
	if (!stored || firing->interval_ms)
		jsonw_put_uint(out, "interval_ms", firing->interval_ms);
	jsonw_put_name(out, "group");
	if (stored)
		buffer_puts(out, stored->group_json);
	else
		format_firing_group_json(out, firing);
	if (firing->attribute_count) {
		jsonw_put_name(out, "attributes");
		format_attributes_json(out, firing->attributes, firing->attribute_count);
	}
	jsonw_put_name(out, "values");
	format_values_json(out, firing, firing->values);
	if (firing->hosts) {
		jsonw_put_name(out, "hosts");
		format_names_json(out, firing->hosts, firing->host_count);
	}
	if (stored)
		jsonw_put_string(out, "group_text", stored->group_text);
	if (firing->partial)
		jsonw_put_bool(out, "partial", true);
	if (firing->partial && firing->hosts && !(stored && stored->is_schema_1)) {
		jsonw_put_name(out, "missing_hosts");
		format_names_json(out, firing->missing_hosts, firing->missing_host_count);
	}
}

void format_firing_json(struct buffer *out, const struct trumpet_firing *firing)
{
	buffer_puts(out, "{");
	format_firing_members(out, firing, NULL);
	buffer_puts(out, "}");
}

static void put_state_members(struct buffer *out, const struct trumpet_incident *incident)
{
	jsonw_put_string(out, "state", incident->open ? "open" : "closed");
	jsonw_put_string(out, "kind", incident->blind ? "blind" : "firing");
}

static void put_label_members(struct buffer *out, const struct trumpet_incident *incident,
			      const struct stored_fields *stored)
{
	SCOPED_BUFFER summary = {0};

	if (stored && stored->labels_json)
		jsonw_put_raw(out, "labels", stored->labels_json);
	if (stored && stored->summary)
		jsonw_put_string(out, "summary", stored->summary);
	if (incident->label_count) {
		jsonw_put_name(out, "labels");
		format_labels_json(out, incident);
	}
	if (!incident->summary_template)
		return;
	format_summary(&summary, incident);
	jsonw_put_string(out, "summary", buffer_cstr(&summary));
	out->failed |= summary.failed;
}

void format_incident_members(struct buffer *out, const struct trumpet_incident *incident,
			     const struct stored_fields *stored)
{
	const bool has_details = !stored || !stored->is_schema_1;
	struct trumpet_firing summary = *incident->latest;

	summary.start_ns = incident->start_ns;
	summary.partial = incident->partial;
	jsonw_put_uint(out, "incident", incident->id);
	if (!stored)
		put_state_members(out, incident);
	format_firing_members(out, &summary, stored);
	if (has_details && incident->blind) {
		jsonw_put_string(out, "host", incident->host);
		jsonw_put_string(out, "cause", incident->cause);
		jsonw_put_uint(out, "events", incident->event_count);
	} else if (has_details) {
		jsonw_put_name(out, "first_values");
		format_values_json(out, &summary, incident->first_values);
		jsonw_put_name(out, "peak_values");
		format_values_json(out, &summary, incident->peak_values);
		jsonw_put_time(out, "peak", incident->peak_ns);
	}
	/* The released order of the members differs between hooks and the history. */
	if (stored)
		put_state_members(out, incident);
	jsonw_put_uint(out, "firings", incident->firings);
	jsonw_put_time(out, "opened", incident->opened_ns);
	if (has_details)
		jsonw_put_time(out, "last", incident->latest->start_ns);
	if (!incident->open)
		jsonw_put_time(out, "closed", incident->closed_ns);
	put_label_members(out, incident, stored);
}

void format_incident_json(struct buffer *out, const struct trumpet_incident *incident)
{
	buffer_puts(out, "{");
	format_incident_members(out, incident, NULL);
	buffer_puts(out, "}");
}

/* Text */

void format_group_field(struct buffer *out, const struct trumpet_group *group, enum field field)
{
	add_field_value(out, group, field, false);
}

static void add_endpoint(struct buffer *out, const struct trumpet_group *group, enum field address,
			 uint16_t port)
{
	const bool has_brackets = port && group->ip_version == 6;

	buffer_puts(out, has_brackets ? "[" : "");
	add_field_value(out, group, address, false);
	buffer_puts(out, has_brackets ? "]" : "");
	if (port) {
		buffer_puts(out, ":");
		buffer_put_uint(out, port);
	}
}

static void add_protocol(struct buffer *out, uint8_t protocol)
{
	static const char *const names[256] = {[IPPROTO_ICMP] = "icmp",	   [IPPROTO_IGMP] = "igmp",
					       [IPPROTO_TCP] = "tcp",	   [IPPROTO_UDP] = "udp",
					       [IPPROTO_GRE] = "gre",	   [IPPROTO_ESP] = "esp",
					       [IPPROTO_ICMPV6] = "icmp6", [IPPROTO_SCTP] = "sctp"};

	if (names[protocol]) {
		buffer_puts(out, names[protocol]);
	} else {
		buffer_puts(out, "proto");
		buffer_put_uint(out, protocol);
	}
}

void format_group(struct buffer *out, const struct trumpet_group *group)
{
	const uint32_t five_tuple = TRUMPET_SRC_IP | TRUMPET_DST_IP | TRUMPET_SRC_PORT |
				    TRUMPET_DST_PORT | TRUMPET_PROTOCOL;
	uint32_t fields = group->fields;

	if ((fields & five_tuple) == five_tuple) {
		add_protocol(out, group->protocol);
		buffer_puts(out, " ");
		add_endpoint(out, group, FIELD_SRC_IP, group->src_port);
		buffer_puts(out, " > ");
		add_endpoint(out, group, FIELD_DST_IP, group->dst_port);
		fields &= ~five_tuple;
		buffer_puts(out, fields ? " " : "");
	}
	add_fields(out, group, fields, false);
}

void format_firing_group(struct buffer *out, const struct trumpet_firing *firing)
{
	format_group(out, &firing->group);
	for (uint32_t i = 0; i < firing->key_count; i++) {
		buffer_puts(out, i || firing->group.fields ? " " : "");
		buffer_put_escaped(out, firing->keys[i].name);
		buffer_puts(out, "=");
		buffer_put_escaped(out, firing->keys[i].text ?: "null");
	}
}

/* The width of the key's widest value of the same kind, or for free text of this one. */
static size_t get_key_width(const struct trumpet_key *key)
{
	if (!strcmp(key->name, "dnsRcode"))
		return strlen("SERVFAIL");
	if (strstr(key->name, "IP"))
		return strlen("255.255.255.255") + strlen(strchrnul(key->text ?: "", '/'));
	return max_u64(strlen(key->text ?: ""),
		       strstr(key->name, "MAC") ? strlen("ff:ff:ff:ff:ff:ff") : strlen("ingress"));
}

size_t get_group_width(const struct trumpet_firing *firing)
{
	const struct trumpet_group *group = &firing->group;
	struct trumpet_group widest = *group;
	SCOPED_BUFFER text = {0};

	widest.src_port = widest.dst_port = UINT16_MAX;
	widest.protocol = IPPROTO_SCTP; /* four letters, or three digits */
	widest.vlan = 4095;
	widest.vni = (1 << 24) - 1;
	if (group->ip_version == 4) {
		memset(widest.src_ip, UINT8_MAX, sizeof(uint32_t));
		memset(widest.dst_ip, UINT8_MAX, sizeof(uint32_t));
	}
	format_group(&text, &widest);

	size_t width = text.bytes.count;

	for (const struct trumpet_key *key = firing->keys; key < firing->keys + firing->key_count;
	     key++)
		width += (width != 0) + strlen(key->name) + strlen("=") + get_key_width(key);
	return width;
}

/*
 * With `is_aligned`, pads each value but the last to the width of its unit. Returns the padding of
 * the last, for a caller that appends more.
 */
static size_t add_values(struct buffer *out, const struct trumpet_firing *firing, bool is_aligned)
{
	size_t padding = 0;

	for (uint32_t i = 0; i < firing->value_count; i++) {
		const enum trumpet_unit unit =
			firing->value_units ? firing->value_units[i] : TRUMPET_UNIT_NONE;

		buffer_put_spaces(out, i ? padding + 2 : 0);
		buffer_put_escaped(out, firing->value_names[i]);
		buffer_puts(out, "=");

		const size_t end = out->bytes.count + get_quantity_width(unit);

		format_quantity(out, firing->values[i], unit);
		padding = is_aligned ? sub_saturate_u64(end, out->bytes.count) : 0;
	}
	return padding;
}

void format_values(struct buffer *out, const struct trumpet_firing *firing)
{
	add_values(out, firing, false);
}

void format_names(struct buffer *out, const char *const *names, uint32_t count,
		  const char *separator)
{
	for (uint32_t i = 0; i < count; i++) {
		buffer_puts(out, i ? separator : "");
		buffer_put_escaped(out, names[i]);
	}
}

static void add_firing_details(struct buffer *out, const struct trumpet_firing *firing,
			       bool is_aligned)
{
	const uint32_t missing_count = firing->missing_host_count;
	const size_t padding = add_values(out, firing, is_aligned);

	buffer_put_spaces(out, firing->host_count || firing->partial || firing->attribute_count
				       ? padding
				       : 0);
	buffer_puts(out, firing->attribute_count ? "  " : "");
	format_attributes(out, firing);
	buffer_puts(out, firing->host_count ? "  on " : "");
	format_names(out, firing->hosts, firing->host_count, ",");
	if (!firing->partial)
		return;
	buffer_puts(out, missing_count ? "  (partial: without " : "  (partial");
	format_names(out, firing->missing_hosts, min_u64(missing_count, MAX_SHOWN_HOSTS), ",");
	if (missing_count > MAX_SHOWN_HOSTS)
		buffer_printf(out, " and %u more", missing_count - MAX_SHOWN_HOSTS);
	buffer_puts(out, ")");
}

static void add_incident_details(struct buffer *out, const struct trumpet_incident *incident,
				 bool is_aligned)
{
	const struct trumpet_firing *latest = incident->latest;
	struct trumpet_firing peak = *latest;

	if (incident->open && incident->blind) {
		gap_describe(out, incident->cause, incident->host, incident->event_count);
	} else if (incident->open) {
		add_firing_details(out, latest, is_aligned);
	} else {
		if (incident->blind) {
			buffer_put_escaped(out,
					   *incident->host ? incident->host : "the controller");
			buffer_printf(out, " was blind (%s) for ", incident->cause);
		} else {
			buffer_printf(out, "%s firing%s in ", COUNT_TEXT(incident->firings),
				      PLURAL_SUFFIX(incident->firings));
		}
		buffer_put_duration(out,
				    round_down(latest->start_ns + latest->interval_ms * NS_PER_MS -
						       incident->start_ns,
					       NS_PER_MS));
		buffer_puts(out, incident->partial && !incident->blind ? "  (partial)" : "");
	}
	if (incident->firings < 2 || !latest->value_count)
		return;
	peak.values = incident->peak_values;
	buffer_puts(out, "  peak ");
	format_values(out, &peak);
}

static ALWAYS_INLINE void end_field(struct buffer *out, enum row_layout layout)
{
	layout == ROW_CELLS ? buffer_puts(out, "\t") : buffer_puts(out, "  ");
}

static void add_event_and_group(struct buffer *out, const struct trumpet_firing *firing,
				enum row_layout layout)
{
	buffer_put_escaped(out, *firing->event || layout == ROW_LINE ? firing->event : "-");
	end_field(out, layout);
	if (firing_has_group(firing)) {
		const size_t end = out->bytes.count + get_group_width(firing);

		format_firing_group(out, firing);
		buffer_put_spaces(out, sub_saturate_u64(end, out->bytes.count));
		end_field(out, layout);
	} else if (layout == ROW_CELLS) {
		buffer_puts(out, "all\t");
	}
}

void format_firing_row(struct buffer *out, const struct trumpet_firing *firing, const char *label,
		       enum row_layout layout)
{
	buffer_put_time(out, firing->start_ns);
	end_field(out, layout);
	if (label) {
		buffer_puts(out, label);
		end_field(out, layout);
	}
	add_event_and_group(out, firing, layout);
	add_firing_details(out, firing, true);
	buffer_puts(out, layout == ROW_CELLS ? "\t" : "");
}

void format_incident_row(struct buffer *out, const struct trumpet_incident *incident,
			 uint64_t time_ns, enum row_layout layout)
{
	buffer_put_time(out, time_ns);
	end_field(out, layout);
	buffer_puts(out, "#");
	buffer_put_uint(out, incident->id);
	buffer_puts(out, !incident->open ? " closed" : incident->blind ? " blind" : " open");
	end_field(out, layout);
	add_event_and_group(out, incident->latest, layout);
	add_incident_details(out, incident, true);
	buffer_puts(out, layout == ROW_CELLS ? "\t" : "");
}

void format_incident_description(struct buffer *out, const struct trumpet_incident *incident)
{
	format_firing_group(out, incident->latest);
	buffer_puts(out, firing_has_group(incident->latest) ? "  " : "");
	add_incident_details(out, incident, false);
}

void format_log_line(struct buffer *out, enum trumpet_log_level level, const char *message)
{
	buffer_printf(out, "%s: %s", program_invocation_short_name,
		      level == TRUMPET_LOG_WARNING ? "warning: " : "");
	buffer_put_escaped(out, message);
	buffer_puts(out, "\n");
}
