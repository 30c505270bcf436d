#include "app/run/monitor_options.h"

#include <errno.h>

#include "packet/tunnel_settings.h"

static int set_tunnels(void *field, const char *text, struct trumpet_error *error)
{
	struct trumpet_options *options = field;
	uint32_t levels = !strcasecmp(text, "on");

	if (!levels && strcasecmp(text, "off") != 0 && strcmp(text, "0") != 0 &&
	    (option_set_count(&levels, text, NULL) || levels > TRUMPET_MAX_TUNNEL_LEVELS))
		return error_set(error, EINVAL, "'%s' is not on, off or a number from 0 to %d",
				 text, TRUMPET_MAX_TUNNEL_LEVELS);
	options->tunnels_off = !levels;
	options->tunnel_levels = levels;
	return 0;
}

/* Returns the trumpet_tunnel named by the first `size` bytes of `text`, or 0. */
static uint16_t find_tunnel_type(const char *text, size_t size)
{
	const char *name;

	for (uint16_t type = 1; (name = tunnel_get_type_name(type)); type++)
		if (strlen(name) == size && !strncasecmp(text, name, size))
			return type;
	return 0;
}

static int add_tunnel_port(void *field, const char *text, struct trumpet_error *error)
{
	struct trumpet_options *options = field;
	const size_t name_size = strcspn(text, "=");
	const uint16_t type = find_tunnel_type(text, name_size);
	uint32_t port = 0;

	if (!type || !text[name_size])
		return error_set(error, EINVAL,
				 "'%s' is not TYPE=PORT, where TYPE is vxlan, vxlan-gpe, geneve, "
				 "gtp-u, mpls or tzsp",
				 text);
	if (option_set_count(&port, text + name_size + 1, NULL) || port > UINT16_MAX)
		return error_set(error, EINVAL, "'%s' is not a port from 1 to 65535",
				 text + name_size + 1);
	for (size_t i = 0; i < TRUMPET_MAX_TUNNEL_PORTS; i++) {
		if (options->tunnel_ports[i].port)
			continue;
		options->tunnel_ports[i] = (struct trumpet_tunnel_port){(uint16_t)port, type};
		return 0;
	}
	return error_set(error, EINVAL, "at most %d ports can be added", TRUMPET_MAX_TUNNEL_PORTS);
}

static int set_burst_gap(void *field, const char *text, struct trumpet_error *error)
{
	uint64_t gap_ns;
	const int rc = option_set_duration(&gap_ns, text, error);

	if (rc)
		return rc;
	if (!gap_ns || gap_ns > NS_PER_S)
		return error_set(error, EINVAL, "'%s' is not from 1ns to 1s", text);
	*(uint32_t *)field = (uint32_t)gap_ns;
	return 0;
}

#define AT(member) offsetof(struct trumpet_options, member)
const struct option_spec measure_options[] = {
	{"tunnels", 0, "N|on|off", "open up to N levels of tunnel (default on, which is 1)",
	 set_tunnels, 0},
	{"tunnel-port", 0, "TYPE=PORT",
	 "also open vxlan, vxlan-gpe, geneve, gtp-u, mpls or\ntzsp on this UDP port; may be "
	 "repeated",
	 add_tunnel_port, 0},
	{"dedup", 0, NULL, "drop the duplicates that a mirror port delivers", option_set_flag,
	 AT(dedup)},
	{"burst-packets", 0, "N", "is_burst starts at this packet of a run (default 4)",
	 option_set_count, AT(burst_packets)},
	{"burst-gap", 0, "TIME", "the longest pause within a run (default 100us)", set_burst_gap,
	 AT(burst_gap_ns)},
	{"core-memory", 0, "SIZE", "memory for each core's flows; the default holds\na million",
	 option_set_size, AT(core_memory)},
	{"group-memory", 0, "SIZE", "memory for the groups of one event's window", option_set_size,
	 AT(group_memory)},
	{0},
};
