/*
 * A host's side of the control protocol. It installs the events that the controller sends, reports
 * the rows that exceed this host's share of a threshold, and keeps each window until the controller
 * has evaluated it: to answer polls, and to resend to a controller that has restarted. With a
 * cluster it does so for each instance.
 *
 * It reads no clock and opens no socket, and belongs to the thread that calls host_gather. `now_ns`
 * is the system's Unix time and may step.
 */
#pragma once

#include "host/host.h"
#include "protocol/auth_key.h"
#include "protocol/cluster_view.h"
#include "util/log.h"

struct uplink;

/* Windows that the controller has not evaluated are kept up to this size, for each instance. */
enum { UPLINK_DEFAULT_MEMORY = 256 << 20 };

constexpr uint32_t NO_SEED = UINT32_MAX;

/* A seed is a controller address that the caller knows. The cluster advertises the others. */
struct uplink_destination {
	uint32_t seed_index;
	struct endpoint address; /* valid with NO_SEED */
};

struct uplink_settings {
	struct auth_key key;	       /* this host's, which has its name */
	const struct value_set *local; /* copied; NULL: learn the addresses */
	const char *controller;	       /* its name in log messages; must outlive the uplink */
	/* With several seeds, these replace `controller`. They must outlive the uplink. */
	const char *const *seed_names;
	size_t seed_count;
	size_t memory; /* 0 is the default */
	bool replay;   /* as in host_settings; nothing is ever late or lost */

	/* A datagram that cannot be sent may be dropped. */
	void (*send)(void *user, const struct uplink_destination *to, const uint8_t *datagram,
		     size_t size);
	void *user;
	struct logger logger;
};

/* Takes one of the host's listeners. NULL when memory runs out. */
struct uplink *uplink_new(struct host *host, const struct uplink_settings *settings);
/* The host must still exist, and must not gather again. */
void uplink_free(struct uplink *uplink);

/* Replaces this host's key by another of the same name. If it differs, the session ends. */
void uplink_set_key(struct uplink *uplink, const struct auth_key *key);

/* `datagram` is untrusted. Call uplink_run after the last of a batch. */
void uplink_receive(struct uplink *uplink, const uint8_t *datagram, size_t size, uint64_t now_ns);
/* Call after each host_gather. Returns the ns until it is next due. */
uint64_t uplink_run(struct uplink *uplink, uint64_t now_ns);

/* As trumpet_set_addresses. */
int uplink_set_addresses(struct uplink *uplink, const struct trumpet_address *addresses,
			 size_t count, uint64_t now_ns, struct trumpet_error *error);

/* Call after host_finish, and keep running the uplink until it has nothing left to deliver. */
void uplink_finish(struct uplink *uplink);
bool uplink_is_delivering(const struct uplink *uplink);
