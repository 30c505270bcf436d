/* --export and the options that go with it. Strings point into argv, or last as long. */
#pragma once

#include "app/cli/command.h"
#include "util/endpoint.h"

enum export_kind { EXPORT_FIRINGS, EXPORT_INCIDENTS, EXPORT_FLOWS, EXPORT_VECTORS, EXPORT_KINDS };
enum export_scheme { SCHEME_FILE, SCHEME_KAFKA, SCHEME_UDP, SCHEME_TCP };

/* One --export KIND=URL. */
struct export_target {
	enum export_kind kind;
	enum export_scheme scheme;
	bool is_ipfix;
	const char *url;
	const char *address; /* HOST:PORT; for Kafka, several with commas. NULL for a file */
	const char *name;    /* the topic or the path */
};

enum { MAX_EXPORT_TARGETS = 16, KAFKA_PORT = 9092, IPFIX_PORT = 4739 };

/* All zeros selects each default. */
struct export_settings {
	struct export_target targets[MAX_EXPORT_TARGETS];
	size_t target_count;
	const char *kafka_config_path;
	size_t queue_size;

	const char *filter;
	size_t flow_memory;
	uint64_t active_timeout_ns, idle_timeout_ns, template_refresh_ns;
	uint32_t enterprise_number;
};

/* Both are for a struct export_settings. The second has the options of flows and vectors. */
extern const struct option_spec export_options[], packet_export_options[];

const char *export_kind_get_name(enum export_kind kind);

static inline bool export_kind_is_result(enum export_kind kind)
{
	return kind <= EXPORT_INCIDENTS;
}

bool export_settings_have_kind(const struct export_settings *settings, enum export_kind kind);

static inline bool export_settings_have_packets(const struct export_settings *settings)
{
	return export_settings_have_kind(settings, EXPORT_FLOWS) ||
	       export_settings_have_kind(settings, EXPORT_VECTORS);
}

/* `prints_results` if the command itself writes to standard output. Returns 0 or -EINVAL. */
int export_settings_validate(const struct export_settings *settings, bool prints_results,
			     struct trumpet_error *error);
