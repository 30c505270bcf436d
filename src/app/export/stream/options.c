#include "app/export/stream/options.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TOPIC_SIZE = 249 };
enum { MIN_QUEUE_SIZE = 1 << 20, MIN_FLOW_MEMORY = 64 << 10 };

const char *export_kind_get_name(enum export_kind kind)
{
	static const char *const names[] = {"firings", "incidents", "flows", "vectors"};

	return names[kind];
}

bool export_settings_have_kind(const struct export_settings *settings, enum export_kind kind)
{
	for (size_t i = 0; i < settings->target_count; i++)
		if (settings->targets[i].kind == kind)
			return true;
	return false;
}

static int check_address(const char *text, size_t size, uint16_t default_port,
			 struct trumpet_error *error)
{
	struct endpoint_name name;
	char copy[sizeof(name.host) + sizeof("[]:65535")];

	snprintf(copy, sizeof(copy), "%.*s", (int)min_u64(size, sizeof(copy)), text);
	if (strpbrk(copy, "@/ ") || endpoint_split(copy, NULL, default_port, &name, NULL) ||
	    !name.port)
		return error_set(error, EINVAL, "the URL must have HOST:PORT, such as 10.0.0.1:%u",
				 default_port);
	return 0;
}

/* `text` follows "kafka://". */
static int parse_kafka_url(struct export_target *target, const char *text,
			   struct trumpet_error *error)
{
	static const char TOPIC_CHARACTERS[] =
		"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
	const size_t address_size = strcspn(text, "/");
	const char *topic = text + address_size + !!text[address_size];

	if (memchr(text, '@', address_size))
		return error_set(error, EINVAL,
				 "put Kafka's credentials in the --kafka-config file");
	if (!*topic || topic[strspn(topic, TOPIC_CHARACTERS)] || strlen(topic) > MAX_TOPIC_SIZE)
		return error_set(error, EINVAL,
				 "'%s' must end in /TOPIC, of up to %d letters, digits, '.', '_' "
				 "and '-'",
				 target->url, MAX_TOPIC_SIZE);
	for (size_t offset = 0, size; offset <= address_size; offset += size + 1)
		if (check_address(text + offset, size = strcspn(text + offset, ",/"), KAFKA_PORT,
				  error))
			return -EINVAL;
	target->name = topic;
	target->address = strndup(text, address_size);
	return target->address ? 0 : error_no_memory(error);
}

static int parse_url(struct export_target *target, struct trumpet_error *error)
{
	static const struct {
		const char *prefix;
		enum export_scheme scheme;
		bool is_ipfix;
	} forms[] = {
		{"file:", SCHEME_FILE, false},	    {"kafka://", SCHEME_KAFKA, false},
		{"ipfix+file:", SCHEME_FILE, true}, {"ipfix+udp://", SCHEME_UDP, true},
		{"ipfix+tcp://", SCHEME_TCP, true},
	};
	size_t i = 0;

	while (i < ARRAY_SIZE(forms) &&
	       strncasecmp(target->url, forms[i].prefix, strlen(forms[i].prefix)) != 0)
		i++;
	if (i == ARRAY_SIZE(forms) || (forms[i].is_ipfix && target->kind != EXPORT_FLOWS))
		return error_set(error, EINVAL, "%s go to file:PATH%s kafka://HOST:PORT/TOPIC%s",
				 export_kind_get_name(target->kind),
				 target->kind == EXPORT_FLOWS ? "," : " or",
				 target->kind == EXPORT_FLOWS
					 ? ", ipfix+udp://HOST:PORT, ipfix+tcp://HOST:PORT or "
					   "ipfix+file:PATH"
					 : "");

	const char *rest = target->url + strlen(forms[i].prefix);

	target->scheme = forms[i].scheme;
	target->is_ipfix = forms[i].is_ipfix;
	if (target->scheme == SCHEME_KAFKA)
		return parse_kafka_url(target, rest, error);
	if (target->scheme != SCHEME_FILE)
		return check_address(target->address = rest, strlen(rest), IPFIX_PORT, error);
	target->name = rest;
	return *rest ? 0 : error_set(error, EINVAL, "'%s' needs a path, or -", target->url);
}

static int add_target(void *field, const char *text, struct trumpet_error *error)
{
	struct export_settings *settings = field;
	const size_t kind_size = strcspn(text, "=");
	struct export_target target = {.url = text + kind_size + !!text[kind_size]};

	while (target.kind < EXPORT_KINDS &&
	       (strlen(export_kind_get_name(target.kind)) != kind_size ||
		strncasecmp(text, export_kind_get_name(target.kind), kind_size) != 0))
		target.kind++;
	if (target.kind == EXPORT_KINDS || !text[kind_size])
		return error_set(error, EINVAL,
				 "'%s' is not KIND=URL, where KIND is firings, incidents, flows or "
				 "vectors",
				 text);
	if (settings->target_count == MAX_EXPORT_TARGETS)
		return error_set(error, EINVAL, "at most %d exports can be given",
				 MAX_EXPORT_TARGETS);

	const int rc = parse_url(&target, error);

	if (!rc)
		settings->targets[settings->target_count++] = target;
	return rc;
}

static int set_timeout(void *field, const char *text, struct trumpet_error *error)
{
	constexpr uint64_t MIN_TIMEOUT_NS = 100 * NS_PER_MS;
	constexpr uint64_t MAX_TIMEOUT_NS = 86400 * NS_PER_S;
	const uint64_t *timeout_ns = field;
	const int rc = option_set_duration(field, text, error);

	if (!rc && (*timeout_ns < MIN_TIMEOUT_NS || *timeout_ns > MAX_TIMEOUT_NS))
		return error_set(error, EINVAL, "'%s' is not from 100ms to 1d", text);
	return rc;
}

#define AT(member) offsetof(struct export_settings, member)
const struct option_spec export_options[] = {
	{"export", 0, "KIND=URL",
	 "send firings, incidents, or (from tpm) flows or\nvectors to file:PATH or "
	 "kafka://HOST:PORT/TOPIC;\nflows also to ipfix+udp://HOST:PORT, ipfix+tcp://\nHOST:PORT "
	 "or "
	 "ipfix+file:PATH; may be repeated",
	 add_target, 0},
	{"export-buffer", 0, "SIZE",
	 "data that may wait for each export's receiver\n(default 64MiB)", option_set_size,
	 AT(queue_size)},
	{"kafka-config", 0, "FILE",
	 "librdkafka's settings, such as TLS and SASL, as\nNAME=VALUE lines", option_set_string,
	 AT(kafka_config_path)},
	{0},
};

const struct option_spec packet_export_options[] = {
	{"export-where", 0, "FILTER", "export flows and vectors of only these packets",
	 option_set_string, AT(filter)},
	{"active-timeout", 0, "TIME", "end a flow record at this age (default 1min)", set_timeout,
	 AT(active_timeout_ns)},
	{"idle-timeout", 0, "TIME", "end a flow record after this pause (default 15s)", set_timeout,
	 AT(idle_timeout_ns)},
	{"flow-memory", 0, "SIZE", "memory for open flow records; the default holds\na million",
	 option_set_size, AT(flow_memory)},
	{"ipfix-refresh", 0, "TIME", "repeat IPFIX's templates over UDP this often\n(default 10s)",
	 set_timeout, AT(template_refresh_ns)},
	{"ipfix-enterprise", 0, "N",
	 "the enterprise number of IPFIX's RTT,\nretransmissions and attributes (default 32473)",
	 option_set_count, AT(enterprise_number)},
	{0},
};

static int validate_file(const struct export_settings *settings, size_t index, bool prints_results,
			 struct trumpet_error *error)
{
	const struct export_target *target = &settings->targets[index];

	for (const struct export_target *other = settings->targets; other < target; other++)
		if (other->scheme == SCHEME_FILE && !strcmp(other->name, target->name))
			return error_set(error, EINVAL, "two exports go to the file '%s'",
					 target->name);
	if (strcmp(target->name, "-") != 0)
		return 0;
	if (prints_results)
		return error_set(error, EINVAL,
				 "standard output cannot hold both the results of events and the "
				 "export of %s",
				 export_kind_get_name(target->kind));
	if ((target->is_ipfix || target->kind == EXPORT_VECTORS) && isatty(STDOUT_FILENO))
		return error_set(error, EINVAL,
				 "%s=%s is binary, and standard output is a terminal",
				 export_kind_get_name(target->kind), target->url);
	return 0;
}

int export_settings_validate(const struct export_settings *settings, bool prints_results,
			     struct trumpet_error *error)
{
	if (settings->filter && !export_settings_have_packets(settings))
		return error_set(error, EINVAL,
				 "--export-where needs --export flows=URL or vectors=URL");
	if (settings->queue_size && settings->queue_size < MIN_QUEUE_SIZE)
		return error_set(error, EINVAL, "--export-buffer must be at least 1MiB");
	if (settings->flow_memory && settings->flow_memory < MIN_FLOW_MEMORY)
		return error_set(error, EINVAL, "--flow-memory must be at least 64KiB");
	for (size_t i = 0; i < settings->target_count; i++)
		if (settings->targets[i].scheme == SCHEME_FILE &&
		    validate_file(settings, i, prints_results, error))
			return -EINVAL;
	return 0;
}
