/*
 * Live traffic for a monitor, from Linux interfaces or from DPDK ports.
 *
 * Open the monitor before the source: DPDK pins the thread that starts it, and the monitor's
 * threads would inherit that. A process can open one source, once.
 */
#pragma once

#include "app/cli/stop_signal.h"
#include "linux/options.h"

/* All zeros selects each default. */
struct source_settings {
	struct interface_settings interfaces;
	bool no_promiscuous;

	char **eal_arguments;
	int eal_count;
	uint32_t queue_count, mbuf_count, mtu;
	bool forward, busy_poll, pace;
	struct capture_shift {
		bool is_set;
		int64_t seconds;
	} shift;
};

extern const struct option_spec source_options[];

#define SOURCE_OPTION_GROUPS(at)                                                  \
	{interface_options, (at) + offsetof(struct source_settings, interfaces)}, \
	{                                                                         \
		source_options, (at)                                              \
	}

/* Takes the EAL arguments from after "--" and checks the options. Returns 0 or -EINVAL. */
int source_settings_validate(struct source_settings *settings, const struct cli_operands *operands,
			     struct trumpet_error *error);

/* The counters of one interface or port. */
struct source_port_stats {
	char name[64];
	uint64_t received;
	uint64_t dropped;   /* before the monitor could see them */
	uint64_t unsent;    /* observed, but the peer's transmit queue was full */
	uint64_t overflows; /* times that a receive ring may have been full */
};

struct packet_source {
	const struct source_ops *ops;
	size_t port_count;
	/* The name of the first port that cannot identify this host's own packets, or NULL. */
	const char *undirected_port;
};

struct source_ops {
	int (*open)(const struct source_settings *settings, struct packet_source **source,
		    struct trumpet_error *error);
	/* Passes every packet to `monitor` until SIGINT, SIGTERM, SIGHUP, stop_request or a
	 * failure.
	 */
	int (*run)(struct packet_source *source, struct trumpet *monitor,
		   struct trumpet_error *error);
	/* Any thread may call it. */
	struct source_port_stats (*get_port_stats)(const struct packet_source *source,
						   size_t index);
	void (*close)(struct packet_source *source);
};

extern const struct source_ops interface_source_ops, dpdk_source_ops;

/* The settings must outlive the source. */
int source_open(const struct source_settings *settings, struct packet_source **source,
		struct trumpet_error *error);

/* Prints the message that monitoring has begun. */
void source_announce(const struct packet_source *source, unsigned core_count);
/* Writes each port's own counters to standard error. Any thread may call it. */
void source_print_summary(const struct packet_source *source);
