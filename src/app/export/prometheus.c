#include "app/export/prometheus.h"

#include <ctype.h>

#include <math.h>
#include <stdio.h>

#include "app/output/format.h"
#include "util/counter_ids.h"

static bool has_suffix(const char *string, const char *suffix)
{
	const size_t size = strlen(string), suffix_size = strlen(suffix);

	return size >= suffix_size && strcmp(string + size - suffix_size, suffix) == 0;
}

void prom_put_family(struct buffer *out, const char *name, const char *help)
{
	buffer_printf(out, "# HELP trumpet_%1$s %2$s\n# TYPE trumpet_%1$s %3$s\n", name, help,
		      has_suffix(name, "_total") ? "counter" : "gauge");
}

void prom_put_sample(struct buffer *out, const char *name, const char *labels, double value)
{
	buffer_puts(out, "trumpet_");
	buffer_puts(out, name);
	if (*labels) {
		buffer_puts(out, "{");
		buffer_puts(out, labels);
		buffer_puts(out, "}");
	}
	buffer_puts(out, " ");
	if (isfinite(value))
		buffer_put_double(out, value);
	else
		buffer_puts(out, "NaN");
	buffer_puts(out, "\n");
}

void prom_put_scalar(struct buffer *out, const char *name, const char *help, double value)
{
	prom_put_family(out, name, help);
	prom_put_sample(out, name, "", value);
}

static void begin_label(struct buffer *labels, const char *name)
{
	buffer_puts(labels, labels->bytes.count ? "," : "");
	buffer_puts(labels, name);
	buffer_puts(labels, "=\"");
}

void prom_add_label(struct buffer *labels, const char *name, const char *value)
{
	begin_label(labels, name);
	const size_t start = labels->bytes.count;

	/* The format requires UTF-8, and has no escape for most control characters. */
	buffer_put_escaped(labels, value);
	for (size_t i = labels->bytes.count; i-- > start;) {
		if (!strchr("\"\\", labels->bytes.items[i]) || !buffer_reserve(labels, 1))
			continue;
		memmove(labels->bytes.items + i + 1, labels->bytes.items + i,
			labels->bytes.count++ - i);
		labels->bytes.items[i] = '\\';
	}
	buffer_puts(labels, "\"");
}

/* Writes `outerSrcIP` as "outer_src_ip", and any character that a label cannot have as "_". */
static void add_key_label(struct buffer *labels, const struct trumpet_key *key)
{
	const char *dot = strchr(key->name, '.');
	SCOPED_BUFFER name = {0};

	for (const char *c = key->name; *c; c++) {
		if (c > key->name && isupper((unsigned char)*c) && islower((unsigned char)c[-1]))
			buffer_puts(&name, "_");
		buffer_printf(&name, "%c",
			      isalnum((unsigned char)*c) ? tolower((unsigned char)*c) : '_');
	}
	/* Otherwise the attribute `src.ip` would have the label of `srcIP`. */
	if (dot && (!strcmp(dot, ".ip") || !strcmp(dot, ".port") || !strcmp(dot, ".mac")))
		buffer_puts(&name, "_attribute");
	prom_add_label(labels, buffer_cstr(&name), key->text ?: "");
	labels->failed |= name.failed;
}

/* Leaves out an attribute that is also a key. */
static void add_attribute_label(struct buffer *labels, const struct trumpet_firing *firing,
				const struct trumpet_attribute *attribute)
{
	char name[128];

	snprintf(name, sizeof(name), "%s.%s", attribute->end, attribute->name);
	for (uint32_t i = 0; i < firing->key_count; i++)
		if (!strcmp(firing->keys[i].name, name))
			return;
	add_key_label(labels, &(struct trumpet_key){name, attribute->value, -1});
}

void prom_add_firing_labels(struct buffer *labels, const struct trumpet_firing *firing)
{
	const struct trumpet_group *group = &firing->group;
	static const char *const names[PACKET_FIELDS] = {
		"src_ip", "dst_ip", "src_port", "dst_port", "protocol", "vlan", "vni"};

	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		if (!(group->fields & 1U << field))
			continue;
		begin_label(labels, names[field]);
		format_group_field(labels, group, field);
		buffer_puts(labels, "\"");
	}
	if (group->fields & TRUMPET_HOST)
		prom_add_label(labels, "host", group->host);
	for (uint32_t i = 0; i < firing->key_count; i++)
		add_key_label(labels, &firing->keys[i]);
	for (uint32_t i = 0; i < firing->attribute_count; i++)
		add_attribute_label(labels, firing, &firing->attributes[i]);
}

/* By Prometheus's conventions, times are in seconds and a counter's name ends in "_total". */
static void put_counter(struct buffer *out, enum counter_id id,
			const struct counter_source *sources, size_t source_count)
{
	const struct trumpet_counter counter = counter_describe(id);
	const bool is_time = has_suffix(counter.name, "_ns");
	char name[128];

	snprintf(name, sizeof(name), "%.*s%s%s",
		 (int)(strlen(counter.name) - (is_time ? strlen("ns") : 0)), counter.name,
		 is_time ? "seconds" : "", counter.gauge ? "" : "_total");
	prom_put_family(out, name, counter.help);
	for (size_t i = 0; i < source_count; i++)
		prom_put_sample(out, name, sources[i].labels,
				(double)sources[i].values[id] / (is_time ? NS_PER_S : 1));
}

void prom_put_counters(struct buffer *out, const struct counter_source *sources,
		       size_t source_count)
{
	static const char skipped[] = "skipped_packets_total";
	SCOPED_BUFFER labels = {0};

	for (enum counter_id id = 0; id < COUNTER_COUNT; id++)
		if (!counter_describe(id).unmeasured)
			put_counter(out, id, sources, source_count);
	prom_put_family(out, skipped, "packets that no event saw, by reason");
	for (enum counter_id id = 0; id < COUNTER_COUNT; id++) {
		const struct trumpet_counter counter = counter_describe(id);

		for (size_t i = 0; counter.unmeasured && i < source_count; i++) {
			buffer_clear(&labels);
			buffer_puts(&labels, sources[i].labels);
			prom_add_label(&labels, "reason", counter.name + strlen("skipped_"));
			prom_put_sample(out, skipped, buffer_cstr(&labels),
					(double)sources[i].values[id]);
		}
	}
}

void prom_put_lost_lines(struct buffer *out, uint64_t line_count)
{
	prom_put_scalar(out, "lost_lines_total", "lines left out because their reader was too slow",
			(double)line_count);
}
