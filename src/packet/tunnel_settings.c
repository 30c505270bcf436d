#include "packet/tunnel_settings.h"

#include <errno.h>

/* IANA's assignments, and the ports that Linux uses for VXLAN and that TZSP's senders use. */
static const struct trumpet_tunnel_port default_ports[DEFAULT_TUNNEL_PORT_COUNT] = {
	{PORT_VXLAN, TRUMPET_TUNNEL_VXLAN}, {PORT_GENEVE, TRUMPET_TUNNEL_GENEVE},
	{8472, TRUMPET_TUNNEL_VXLAN},	    {4790, TRUMPET_TUNNEL_VXLAN_GPE},
	{2152, TRUMPET_TUNNEL_GTP_U},	    {6635, TRUMPET_TUNNEL_MPLS},
	{37008, TRUMPET_TUNNEL_TZSP},
};

const char *tunnel_get_type_name(unsigned type)
{
	static const char *const names[] = {
		[TRUMPET_TUNNEL_VXLAN] = "vxlan",   [TRUMPET_TUNNEL_VXLAN_GPE] = "vxlan-gpe",
		[TRUMPET_TUNNEL_GENEVE] = "geneve", [TRUMPET_TUNNEL_GTP_U] = "gtp-u",
		[TRUMPET_TUNNEL_MPLS] = "mpls",	    [TRUMPET_TUNNEL_TZSP] = "tzsp",
	};

	return type < ARRAY_SIZE(names) ? names[type] : NULL;
}

static int add_ports(struct tunnel_settings *settings, const struct trumpet_tunnel_port *ports,
		     size_t count, struct trumpet_error *error)
{
	for (const struct trumpet_tunnel_port *entry = ports; entry < ports + count; entry++) {
		if (!entry->port)
			continue;

		const uint8_t low_byte = (uint8_t)entry->port;
		const char *name = tunnel_get_type_name(entry->type);
		const uint8_t existing = tunnel_settings_get_type(settings, entry->port);

		if (!name)
			return error_set(error, EINVAL, "tunnel port %u has the unknown type %u",
					 entry->port, entry->type);
		if (existing && existing != entry->type)
			return error_set(error, EINVAL, "UDP port %u cannot carry both %s and %s",
					 entry->port, tunnel_get_type_name(existing), name);
		if (existing)
			continue;
		settings->types[settings->port_count] = (uint8_t)entry->type;
		settings->ports[settings->port_count] = entry->port;
		settings->same_low_byte[settings->port_count] = settings->by_low_byte[low_byte];
		settings->by_low_byte[low_byte] = ++settings->port_count;
	}
	return 0;
}

int tunnel_settings_init(struct tunnel_settings *settings, const struct trumpet_options *options,
			 struct trumpet_error *error)
{
	if (options->tunnel_levels > TRUMPET_MAX_TUNNEL_LEVELS)
		return error_set(error, EINVAL, "tunnel_levels is %u, and the maximum is %d",
				 options->tunnel_levels, TRUMPET_MAX_TUNNEL_LEVELS);
	*settings = (struct tunnel_settings){
		.max_levels = options->tunnels_off ? 0 : max_u64(options->tunnel_levels, 1),
		.port_words = {0}};
	add_ports(settings, default_ports, ARRAY_SIZE(default_ports), NULL);
	return add_ports(settings, options->tunnel_ports, TRUMPET_MAX_TUNNEL_PORTS, error);
}
