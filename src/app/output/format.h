/*
 * Formats firings, incidents and log messages, as JSON or as human-readable text. Each function
 * appends to `out` and keeps no state. Only format_log_line appends a newline.
 */
#pragma once

#include "app/output/json_writer.h"
#include "app/output/quantity_text.h"
#include "packet/key.h"

/* How a firing or an incident that was read from the history differs from a live one. */
struct stored_fields {
	const char *group_json, *group_text; /* replace the firing's `group` */
	const char *labels_json, *summary;   /* of an incident; NULL if it has none */
	bool is_schema_1; /* no missing hosts, cause, first or peak values, or last firing time */
};

/*
 * Append the members of a firing or an incident to an open JSON object. `stored` is NULL for a live
 * one. docs/incidents.md describes the members.
 */
void format_firing_members(struct buffer *out, const struct trumpet_firing *firing,
			   const struct stored_fields *stored);
void format_incident_members(struct buffer *out, const struct trumpet_incident *incident,
			     const struct stored_fields *stored);
/* The same for a live one, as a complete object. */
void format_firing_json(struct buffer *out, const struct trumpet_firing *firing);
void format_incident_json(struct buffer *out, const struct trumpet_incident *incident);
/* {"srcIP":"10.0.0.0/24","dstPort":80} */
void format_group_json(struct buffer *out, const struct trumpet_group *group);
/* Appends format_group's text as the member "group_text". */
void format_group_text_member(struct buffer *out, const struct trumpet_firing *firing);
/* {"sum(volume)":130500}, with the firing's names for `values` */
void format_values_json(struct buffer *out, const struct trumpet_firing *firing,
			const double *values);
/* {"dst.service":"checkout"} */
void format_attributes_json(struct buffer *out, const struct trumpet_attribute *attributes,
			    uint32_t count);
/* "dst.service=checkout dst.tenant=acme", or nothing without attributes. */
void format_attributes(struct buffer *out, const struct trumpet_firing *firing);
/* ["web1","web2"] */
void format_names_json(struct buffer *out, const char *const *names, uint32_t count);

/* "tcp 10.5.0.1:40312 > 10.0.128.7:80", "srcIP=10.0.0.0/24", or nothing without fields. */
void format_group(struct buffer *out, const struct trumpet_group *group);
/* As format_group and format_group_json, followed by the firing's `keys`. */
void format_firing_group(struct buffer *out, const struct trumpet_firing *firing);
void format_firing_group_json(struct buffer *out, const struct trumpet_firing *firing);

static inline bool firing_has_group(const struct trumpet_firing *firing)
{
	return firing->group.fields || firing->key_count;
}
/* The value of one field of the group, as format_group shows it. */
void format_group_field(struct buffer *out, const struct trumpet_group *group, enum field field);
/* "sum(volume)=131KB  avg(rtt)=213us" */
void format_values(struct buffer *out, const struct trumpet_firing *firing);
/* "web1,web2", escaped, with `separator` between the names. */
void format_names(struct buffer *out, const char *const *names, uint32_t count,
		  const char *separator);

/* Returns the width of the longest text of a group like this one, with the same IPv6 addresses. */
size_t get_group_width(const struct trumpet_firing *firing);

enum row_layout {
	ROW_LINE,  /* fields two spaces apart */
	ROW_CELLS, /* cells for a struct table, with placeholders for an empty event or group */
};

/* The time, `label` unless it is NULL, the event, the group, and the values with their hosts. */
void format_firing_row(struct buffer *out, const struct trumpet_firing *firing, const char *label,
		       enum row_layout layout);
/*
 * `time_ns`, the id and state, the event, the group, and then the latest firing of an open incident
 * or the duration of a closed one, with the peak values.
 */
void format_incident_row(struct buffer *out, const struct trumpet_incident *incident,
			 uint64_t time_ns, enum row_layout layout);

/* The group and the details of format_incident_row, without padding. */
void format_incident_description(struct buffer *out, const struct trumpet_incident *incident);

/* Returns the time at which a stream of results lists the incident's opening or closing. */
static inline uint64_t get_incident_change_ns(const struct trumpet_incident *incident)
{
	return incident->open ? incident->latest->start_ns : incident->closed_ns;
}

/* "PROGRAM: warning: MESSAGE", escaped, and a newline. */
void format_log_line(struct buffer *out, enum trumpet_log_level level, const char *message);
