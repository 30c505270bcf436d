/*
 * Which hosts run each event (placement.c), and each one's share of its threshold (shares.c). An
 * event owns its placements, on the controller's thread. An update is linear in the event's hosts.
 */
#pragma once

#include "controller/host_table.h"

struct global_event;

/* The assignment of an event to a host. */
struct placement {
	uint64_t from_ns;      /* the host can count the event's packets from this fleet time on */
	uint64_t installed_ns; /* from MESSAGE_STARTED; NEVER until that arrives in this session */
	uint32_t host_index;
	uint32_t share, load;
	bool is_sent;
	bool is_standby; /* a passive placement that exists only in case the host sees a tunnel */
	/* created in this session because the host saw its first tunnelled packet */
	bool is_for_tunnels;
};

typedef VECTOR(struct placement) placement_list; /* sorted by `host_index` */

struct placement *placement_find(const struct global_event *event, uint32_t host_index);
/* Also searches the passive placements. */
struct placement *placement_find_any(const struct global_event *event, uint32_t host_index);
void placement_update(struct controller *controller, struct global_event *event, uint64_t from_ns);
/* Removes the event from every host, and requests `barrier` from those that were sent it. */
void placement_withdraw(struct controller *controller, struct global_event *event,
			uint64_t barrier);
void placement_update_all(struct controller *controller, uint64_t from_ns);
void placement_add_tunnel_host(struct controller *controller, struct remote_host *host);
void placement_sync_host(struct controller *controller, struct remote_host *host);
void placement_remove_host(struct controller *controller, const struct remote_host *host);
void placement_send_queued(struct controller *controller, struct remote_host *host);

/* shares.c */
void shares_init(struct global_event *event);
void shares_send(struct controller *controller, const struct global_event *event,
		 const struct placement *placement, uint64_t from_ns);
void shares_rebalance(struct controller *controller, struct global_event *event);
