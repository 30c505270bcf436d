/*
 * Prometheus's text format, version 0.0.4. Each function appends to a caller's buffer and keeps no
 * state. Metric names get the prefix "trumpet_".
 */
#pragma once

#include "util/buffer.h"

#define PROMETHEUS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* For tables of metrics. */
struct prom_family {
	const char *name, *help;
};

/* Appends HELP and TYPE: a counter if `name` ends in "_total", else a gauge. Its samples must
 * follow. */
void prom_put_family(struct buffer *out, const char *name, const char *help);
/* `labels` comes from prom_add_label, or is "". */
void prom_put_sample(struct buffer *out, const char *name, const char *labels, double value);
/* A family of one sample without labels.  */
void prom_put_scalar(struct buffer *out, const char *name, const char *help, double value);

/* Adds name="value" to a list of labels. The value may be any bytes. */
void prom_add_label(struct buffer *labels, const char *name, const char *value);
void prom_add_firing_labels(struct buffer *labels, const struct trumpet_firing *firing);

/* The counters of one monitor. */
struct counter_source {
	const char *labels;
	const uint64_t *values; /* by enum counter_id */
};

/* Appends monitors' counters. A monitor and its controller use the same metric names. */
void prom_put_counters(struct buffer *out, const struct counter_source *sources,
		       size_t source_count);
void prom_put_lost_lines(struct buffer *out, uint64_t line_count);
