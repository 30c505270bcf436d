/*
 * Which tunnels a parser opens: how many levels, and on which UDP ports.
 *
 * The settings are a plain value, built once and then only read, by any thread. All zeros opens no
 * tunnel. Ruling out a port costs one load.
 */
#pragma once

#include "util/util.h"

enum { DEFAULT_TUNNEL_PORT_COUNT = 7, PORT_VXLAN = 4789, PORT_GENEVE = 6081 };
enum { MAX_TUNNEL_PORT_COUNT = DEFAULT_TUNNEL_PORT_COUNT + TRUMPET_MAX_TUNNEL_PORTS };
enum { PORTS_PER_WORD = sizeof(uint64_t) / sizeof(uint16_t) };

struct tunnel_settings {
	uint8_t max_levels;
	uint8_t port_count;
	uint8_t types[MAX_TUNNEL_PORT_COUNT]; /* the trumpet_tunnel of each port */
	union {
		uint16_t ports[MAX_TUNNEL_PORT_COUNT];
		/* For vector comparisons. The last word is padded with port 0. */
		uint64_t port_words[(MAX_TUNNEL_PORT_COUNT + PORTS_PER_WORD - 1) / PORTS_PER_WORD];
	};
	/* For each low byte: the number, from 1, of the last port that has it; or 0. */
	uint8_t by_low_byte[UINT8_MAX + 1];
	uint8_t same_low_byte[MAX_TUNNEL_PORT_COUNT]; /* for each port, the previous such number */
};

/* Reads tunnels_off, tunnel_levels and tunnel_ports. Returns 0 or -EINVAL. */
int tunnel_settings_init(struct tunnel_settings *settings, const struct trumpet_options *options,
			 struct trumpet_error *error);

/* The name that --tunnel-port gives a trumpet_tunnel, or NULL if `type` is none. */
const char *tunnel_get_type_name(unsigned type);

/* False if `port` has no tunnel type. It is also true for about 3% of the other ports. */
static ALWAYS_INLINE bool is_tunnel_port_candidate(const struct tunnel_settings *settings,
						   uint16_t port)
{
	return settings->by_low_byte[(uint8_t)port];
}

/* The trumpet_tunnel on a UDP destination port, or 0. */
static ALWAYS_INLINE uint8_t tunnel_settings_get_type(const struct tunnel_settings *settings,
						      uint16_t port)
{
	for (size_t number = settings->by_low_byte[(uint8_t)port]; number;
	     number = settings->same_low_byte[number - 1])
		if (LIKELY(settings->ports[number - 1] == port))
			return settings->types[number - 1];
	return 0;
}
