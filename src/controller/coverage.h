/*
 * Finds the hosts that are missing from a window of one event, and the groups that are partial as a
 * result.
 *
 * A host is missing from a window if it did not deliver it, dropped packets in it, or did not have
 * the event for all of it. A group is partial only if a missing host could count its packets, or if
 * an address of its packets was moving. docs/language.md has the rules.
 *
 * A coverage belongs to the controller and its thread. Building one is linear in the event's hosts.
 * Classifying a group takes a few searches of the address map.
 */
#pragma once

#include "aggregate/evaluator.h"
#include "controller/address_map.h"

struct controller;
struct global_event;

struct missing_host {
	uint32_t id;
	bool affects_any_group; /* it saw tunnelled packets before it had the event */
	bool has_changed;	/* it joined or was forgotten */
};

struct coverage {
	uint64_t start_ns, end_ns;
	VECTOR(struct missing_host) missing; /* sorted by host index */
	address_change_list address_gaps;
	struct value_set gap_addresses;
	struct value_set changed_addresses; /* their owners during the window are unknown */
	uint64_t map_effective_ns;	    /* of the version that those changes lead up to */
	struct arena arena;

	bool is_unknown; /* Every group is partial: no host has the event, or memory ran out. */
	bool is_every_host_missing, has_changed_host, has_host_for_any_group;
	bool expects_late_rows;

	/* Cached result for keys without an address or a host, which is the same for all groups. */
	bool has_unkeyed_flags;
	uint8_t unkeyed_flags;
};

/* Fills the zeroed `coverage`. Returns whether any group can be partial. */
bool coverage_build(struct coverage *coverage, struct controller *controller,
		    const struct global_event *event, uint64_t start_ns, uint64_t end_ns);
/* For late rows: every host that the current pass has not visited is missing. */
void coverage_build_for_late_rows(struct coverage *coverage, const struct controller *controller,
				  const struct global_event *event, uint64_t end_ns);
/* Call before classifying by an earlier window's coverage, since the map may have changed since. */
void coverage_add_later_changes(struct coverage *coverage, const struct address_map *map);
/* Leaves `coverage` zeroed. */
void coverage_free(struct coverage *coverage);

/* Returns group_gap_flag bits. `key` is masked by `keys`. */
uint8_t coverage_classify(struct coverage *coverage, struct controller *controller,
			  const struct global_event *event, const struct key_set *keys,
			  const struct flow_key *key);
/*
 * Returns whether the group is partial. Appends the responsible hosts to the controller's
 * `missing_names`, except those that the current pass has visited.
 */
bool coverage_list_missing_hosts(const struct coverage *coverage, struct controller *controller,
				 const struct global_event *event, const struct key_set *keys,
				 const struct flow_key *key);
/* Whether miscounting packets with `addresses` at either end can affect the group `key`. */
bool coverage_is_group_affected(const struct controller *controller,
				const struct global_event *event, const struct flow_key *key,
				const struct value_set *addresses);

void coverage_save(const struct coverage *coverage, struct buffer *out);
void coverage_restore(struct coverage *coverage, struct wire_reader *in);
