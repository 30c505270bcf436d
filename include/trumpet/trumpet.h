/*
 * libtrumpet: checks every packet that a program shows it against a set of events.
 *
 * Threads. A monitor has one control thread, which merges the cores' counts, tests the events,
 * talks to the controller and makes every callback, one call at a time. A core belongs to one
 * thread at a time. Calls that take a core never allocate, lock, log or enter the kernel, except
 * trumpet_core_close. Calls that take a monitor may block, may come from any thread, and must
 * not come from a callback.
 *
 * Ownership. The library copies what it keeps of its arguments and only reads packets. What a
 * callback receives is valid until it returns.
 *
 * Errors. A function that can fail returns 0 or a negative errno and describes the cause in
 * `error`, which may be NULL. The library never exits, prints or installs a signal handler.
 *
 * Time. Every time is Unix time in nanoseconds, and comes from the caller.
 */
#ifndef TRUMPET_TRUMPET_H
#define TRUMPET_TRUMPET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRUMPET_API __attribute__((visibility("default")))

struct rte_mbuf;
struct trumpet;
struct trumpet_core;

struct trumpet_error {
	char message[1024];
};

/* Firings */

enum trumpet_field {
	TRUMPET_SRC_IP = 1 << 0,
	TRUMPET_DST_IP = 1 << 1,
	TRUMPET_SRC_PORT = 1 << 2,
	TRUMPET_DST_PORT = 1 << 3,
	TRUMPET_PROTOCOL = 1 << 4,
	TRUMPET_VLAN = 1 << 5,
	TRUMPET_VNI = 1 << 6,
	TRUMPET_HOST = 1 << 7,
};

/* The values of those of an event's `per` keys that are in enum trumpet_field. */
struct trumpet_group {
	uint32_t fields;		/* the trumpet_field bits of the members that are set */
	uint8_t ip_version;		/* 4 or 6; 0 without an address */
	uint8_t src_length, dst_length; /* prefix lengths: 32 or 128 for a whole address */
	uint8_t protocol;
	uint8_t src_ip[16], dst_ip[16]; /* network byte order; IPv4 uses the first four bytes */
	uint16_t src_port, dst_port, vlan;
	uint32_t vni;
	const char *host;
};

/* What the inventory says about an address, such as {"dst", "service", "checkout"}. */
struct trumpet_attribute {
	const char *end; /* "src", "dst", "client" or "server" */
	const char *name, *value;
};

/* What a value measures. Values are always in these base units. */
enum trumpet_unit {
	TRUMPET_UNIT_NONE, /* a count, or another plain number */
	TRUMPET_UNIT_FRACTION,
	TRUMPET_UNIT_SECONDS,
	TRUMPET_UNIT_BYTES,
	TRUMPET_UNIT_BYTES_PER_SECOND,
	TRUMPET_UNIT_PACKETS_PER_SECOND,
};

/* The value of any other key, such as `serverPort` or `srcMAC`. */
struct trumpet_key {
	const char *name;
	const char *text; /* NULL where it is undefined */
	int64_t number;	  /* -1 unless the value is a number */
};

struct trumpet_firing {
	const char *event;
	uint64_t start_ns;
	uint32_t interval_ms;
	bool partial; /* some of the window's packets may be missing */
	struct trumpet_group group;
	uint32_t value_count;
	const char *const *value_names;
	const double *values; /* bytes, seconds and fractions; NaN where undefined */
	uint32_t host_count;  /* 0 except at a controller */
	const char *const *hosts;
	bool periodic;		     /* a row of a report: the event has no `when` */
	uint32_t missing_host_count; /* the hosts that make it partial; 0 except at a controller */
	const char *const *missing_hosts;
	uint32_t attribute_count; /* of the group's addresses; 0 without an inventory */
	const struct trumpet_attribute *attributes;
	const uint8_t *value_units; /* a trumpet_unit for each value */
	uint32_t key_count;	    /* the keys that `group` does not hold */
	const struct trumpet_key *keys;
};

/* One item of an event's `label` clause. */
struct trumpet_label {
	const char *name, *value;
};

/* A run of firings of one event and group, told once as it opens and once as it closes. */
struct trumpet_incident {
	uint64_t id;
	bool open;
	/*
	 * It stands for packets that are missing, and not for firings. `latest` has no group or
	 * values, and its `event` is "" unless just one event is affected.
	 */
	bool blind;
	bool partial;	    /* a window of the run, or of the silence that closed it, was */
	uint64_t start_ns;  /* of its first window */
	uint64_t opened_ns; /* the end of the window that opened it */
	uint64_t closed_ns; /* 0 while it is open */
	uint64_t firings;
	const struct trumpet_firing *latest;
	uint32_t hook_count; /* the names that the event has after `notify` */
	const char *const *hooks;
	uint32_t close_hook_count; /* the names that it has after `on close notify` */
	const char *const *close_hooks;
	uint32_t label_count;
	const struct trumpet_label *labels;
	const char *summary_template; /* the event's `summary` with its $names, or NULL */
	/* As `latest->values`: of the first firing, and of the one with the most extreme first
	 * value. */
	const double *first_values, *peak_values;
	uint64_t peak_ns; /* the start of that window */
	/* Only for a blind incident: why, such as "drops"; where, or "" for a controller. */
	const char *cause, *host;
	uint32_t event_count; /* how many events it affects */
};

/* The headers of a group's packets around the opening of an incident, for `then record`. */
struct trumpet_recording {
	const char *event;
	uint64_t incident, opened_ns;
	size_t packets;
	bool partial;	    /* some are missing */
	const void *pcapng; /* a whole file of `size` bytes */
	size_t size;
};

/* The monitor */

enum trumpet_log_level { TRUMPET_LOG_ERROR, TRUMPET_LOG_WARNING, TRUMPET_LOG_INFO };

enum trumpet_tunnel {
	TRUMPET_TUNNEL_VXLAN = 1,
	TRUMPET_TUNNEL_VXLAN_GPE,
	TRUMPET_TUNNEL_GENEVE,
	TRUMPET_TUNNEL_GTP_U,
	TRUMPET_TUNNEL_MPLS,
	TRUMPET_TUNNEL_TZSP,
};

struct trumpet_tunnel_port {
	uint16_t port; /* a UDP destination port; 0 in an unused entry */
	uint16_t type; /* a trumpet_tunnel */
};

enum { TRUMPET_MAX_TUNNEL_LEVELS = 8, TRUMPET_MAX_TUNNEL_PORTS = 16 };

/* Zero or NULL selects each default. */
struct trumpet_options {
	size_t size; /* sizeof(struct trumpet_options) */

	const char *events;	   /* event definitions, evaluated on this host */
	const char *events_origin; /* what error messages call that text, such as a file name */
	void (*on_firing)(const struct trumpet_firing *firing, void *user);
	void (*on_log)(enum trumpet_log_level level, const char *message, void *user);
	void *user;

	const char *controller; /* ADDR:PORT of a `tem serve`; for a cluster, some with commas */
	const char *key_file;
	const char *name;  /* this host's name; default: the system's host name */
	const char *local; /* "PREFIX,..." that this host owns, or "none"; default: learned */

	size_t core_memory;	/* bytes for each core; the default tracks a million flows */
	size_t group_memory;	/* bytes for the groups of one event's window */
	uint32_t burst_packets; /* is_burst starts at this packet of a run; default 4 */
	uint32_t burst_gap_ns;	/* the longest pause within a run; default 100 us */
	bool tunnels_off;	/* measure a tunnel's outer packet */

	/*
	 * The packets are a recording of all the traffic there was. The monitor then has one core
	 * and no control thread: the core's calls do that thread's work and make the callbacks, so
	 * nothing is ever dropped for lack of time and every run gives the same firings.
	 */
	bool replay;

	/* For the events that are evaluated on this host. It is the caller who runs the hooks. */
	void (*on_incident)(const struct trumpet_incident *incident, void *user);
	bool only_actions; /* follow incidents only for events that have `then`, which is cheaper */
	void (*on_recording)(const struct trumpet_recording *recording, void *user);

	uint32_t tunnel_levels; /* how many nested tunnels to open, unless tunnels_off; default 1 */
	struct trumpet_tunnel_port tunnel_ports[TRUMPET_MAX_TUNNEL_PORTS]; /* beside the defaults */
	bool dedup; /* drop an IPv4 packet that is repeated within 1 ms with the same non-zero id */
};

TRUMPET_API int trumpet_open(const struct trumpet_options *options, struct trumpet **monitor,
			     struct trumpet_error *error);

/* Closes the remaining cores, ends the open windows and delivers their firings. */
TRUMPET_API void trumpet_close(struct trumpet *monitor);

/* Adds events, replacing those of the same name that differ. An error changes nothing. */
TRUMPET_API int trumpet_add_events(struct trumpet *monitor, const char *text, const char *origin,
				   struct trumpet_error *error);
TRUMPET_API int trumpet_remove_event(struct trumpet *monitor, const char *name,
				     struct trumpet_error *error);

/* Addresses. With a controller, a packet counts at the host that owns its destination. */

enum trumpet_address_kind {
	TRUMPET_ADDRESS_ASSIGNED, /* to one of this host's own interfaces */
	/* A guest's. It yields to another host that has it assigned with the same `mac`. */
	TRUMPET_ADDRESS_GUEST,
	/* Only seen as a guest's source address. It yields to any host that has it assigned. */
	TRUMPET_ADDRESS_LEARNED,
	/*
	 * A guest's that is reached only through a tunnel. It determines which groups are
	 * partial while this host is down, and decides which host counts a packet only if exposed.
	 */
	TRUMPET_ADDRESS_OVERLAY,
	/*
	 * One that this host, as a gateway, forwards between a tunnel and the network outside it.
	 * It confers no ownership. Hosts outside leave its packets to the overlay guest's host.
	 */
	TRUMPET_ADDRESS_EXPOSED,
};

enum { TRUMPET_MAX_ADDRESSES = 65536 };

struct trumpet_address {
	uint8_t ip[16];	       /* network byte order; IPv4 uses the first four bytes */
	uint8_t ip_version;    /* 4 or 6 */
	uint8_t prefix_length; /* 0 for the whole address */
	uint8_t kind;	       /* a trumpet_address_kind */
	uint8_t mac[6];	       /* zeros if unknown */
};

/*
 * Replaces the list of up to 65,536 addresses that this host delivers packets to, which by default
 * has those of the machine's interfaces. List only addresses whose packets the monitor sees. Call
 * it before the first core opens, and again on each change. Addresses are still learned from
 * TRUMPET_SENT_HERE packets. It has no effect with the option `local`, or without a controller.
 */
TRUMPET_API int trumpet_set_addresses(struct trumpet *monitor,
				      const struct trumpet_address *addresses, size_t count,
				      struct trumpet_error *error);

/* Cores */

TRUMPET_API int trumpet_core_open(struct trumpet *monitor, struct trumpet_core **core,
				  struct trumpet_error *error);
TRUMPET_API void trumpet_core_close(struct trumpet_core *core);

/* Hands over the core's counts and lets windows end without it, until it is next used. */
TRUMPET_API void trumpet_core_pause(struct trumpet_core *core);

/* Says that `packets` (0 if unknown) went unseen between two times, which makes them partial. */
TRUMPET_API void trumpet_core_missed(struct trumpet_core *core, uint64_t packets, uint64_t from_ns,
				     uint64_t to_ns);

/*
 * Measures a burst of Ethernet frames. Show each packet once. An mbuf that has `tso_segsz` and
 * TX_TCP_SEG, TX_UDP_SEG or RX_LRO counts as its segments.
 */
TRUMPET_API void trumpet_observe(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
				 uint16_t count, uint64_t now_ns);

enum trumpet_flag {
	/* This host or one of its guests sent the packet, so its source address is local. */
	TRUMPET_SENT_HERE = 1 << 0,
	/*
	 * For a trumpet_frame: TSO, GSO, GRO or LRO made it of several TCP segments or UDP
	 * datagrams, and it counts as those. Only its headers need to be captured.
	 */
	TRUMPET_OFFLOADED = 1 << 1,
	/* The packet's `direction` at its interface. Without either, that is undefined. */
	TRUMPET_INGRESS = 1 << 2,
	TRUMPET_EGRESS = 1 << 3,
	TRUMPET_HAS_INTERFACE = 1 << 4, /* for a trumpet_frame: its `interface` is set */
};

/*
 * Returns the id of the interface or port `name`, of which the first 63 bytes count, for the
 * field `interface`. Ids belong to the process. Returns 0, which leaves the field undefined, if
 * 65,535 are open or memory runs out. Both functions may block, and may come from any thread.
 */
TRUMPET_API uint16_t trumpet_interface_open(const char *name);
TRUMPET_API void trumpet_interface_close(uint16_t id);

/* In the `flags` of trumpet_observe_mbufs: the interface of all its packets. */
#define TRUMPET_INTERFACE(id) ((uint32_t)(id) << 16)

/* As trumpet_observe, with each packet's own time (or NULL) and trumpet_flag bits. */
TRUMPET_API void trumpet_observe_mbufs(struct trumpet_core *core, struct rte_mbuf *const *mbufs,
				       const uint64_t *times_ns, uint16_t count, uint64_t now_ns,
				       uint32_t flags);

enum trumpet_link {
	TRUMPET_LINK_ETHERNET,
	TRUMPET_LINK_RAW,      /* starts at an IPv4 or IPv6 header */
	TRUMPET_LINK_LOOPBACK, /* BSD loopback, in either byte order */
	TRUMPET_LINK_SLL,      /* Linux cooked */
	TRUMPET_LINK_SLL2,     /* Linux cooked, version 2 */
	TRUMPET_LINK_PPP,      /* PPP, with or without HDLC's address and control; or Cisco HDLC */
	TRUMPET_LINK_OTHER,    /* counted as not measured */
};

struct trumpet_frame {
	const void *data;
	uint64_t time_ns;
	uint32_t captured; /* bytes at `data` */
	uint32_t length;   /* bytes on the wire */
	uint16_t vlan;	   /* a tag that was stripped from the frame, or 0 */
	uint8_t link;	   /* a trumpet_link */
	uint8_t flags;	   /* trumpet_flag bits */
	/* Read only with TRUMPET_OFFLOADED: the TCP or UDP payload bytes of each full segment. */
	uint16_t segment_size;
	uint16_t interface; /* read only with TRUMPET_HAS_INTERFACE */
};

/* Measures frames that are not in mbufs. */
TRUMPET_API void trumpet_observe_frames(struct trumpet_core *core,
					const struct trumpet_frame *frames, uint32_t count);

/*
 * Tells the core the time and does about budget_ns of deferred work; returns whether more is
 * waiting. Call it whenever the receive queue is short, and so also on a silent link.
 */
TRUMPET_API bool trumpet_sweep(struct trumpet_core *core, uint64_t now_ns, uint64_t budget_ns);

/* Counters */

struct trumpet_counter {
	const char *name; /* such as "packets" or "skipped_not_ip" */
	const char *help; /* a phrase for people, such as "not IP" */
	uint64_t value;
	bool gauge;	 /* the value can fall */
	bool unmeasured; /* counts packets that no event saw */
};

/* Fills up to `room` counters, summed over all cores past and present; returns how many exist. */
TRUMPET_API size_t trumpet_counters(struct trumpet *monitor, struct trumpet_counter *counters,
				    size_t room);

#ifdef __cplusplus
}
#endif

#endif
