/*
 * Captures the frames of every interface in the network namespace, through one packet socket whose
 * eBPF filter writes to ring buffers. An interface is captured from its first frame unless a policy
 * excludes it. Every kernel object belongs to a file descriptor, so none outlives the process.
 *
 * One thread at a time may read: iface_capture_begin_read, iface_capture_read_records and the
 * functions for positions and drops, none of which enters the kernel. Another may set policies
 * meanwhile. Records are read in place. Memory is the rings', and does not depend on the
 * interfaces.
 */
#pragma once

#include "capture_abi.h"
#include "util/util.h"

struct iface_capture;

/* A read position in each ring. */
struct capture_positions {
	uint64_t offsets[CAPTURE_MAX_RINGS];
};

/* `ring_size` is rounded up to a power of two. */
int iface_capture_open(size_t ring_size, struct iface_capture **opened,
		       struct trumpet_error *error);
int iface_capture_start(struct iface_capture *capture, struct trumpet_error *error);
void iface_capture_close(struct iface_capture *capture);

/* `skipped_classes` holds capture_class bits. */
void iface_capture_set_policy(struct iface_capture *capture, uint32_t ifindex,
			      uint32_t skipped_classes);
/* Returns 0 or a negative errno. The kernel counts requests, so other captures are unaffected. */
int iface_capture_set_promiscuous(struct iface_capture *capture, uint32_t ifindex, bool is_enabled);

/* Starts a pass over the records up to `limit_ns`, which must not be in the future. */
void iface_capture_begin_read(struct iface_capture *capture, uint64_t limit_ns);
/*
 * Gives up to `capacity` of the next records in order of time, and returns their number. A packet's
 * records are in the order in which it crossed the interfaces. A record stays valid until a later
 * position is released.
 */
size_t iface_capture_read_records(struct iface_capture *capture,
				  const struct capture_record **records, size_t capacity);
/* Puts back the last `count` records that were read, and ends the pass. */
void iface_capture_unread_records(struct iface_capture *capture,
				  const struct capture_record *const *records, size_t count);
/* Whether the pass has returned every record up to its limit. */
bool iface_capture_is_drained(const struct iface_capture *capture);

struct capture_positions iface_capture_get_positions(const struct iface_capture *capture);
void iface_capture_release(struct iface_capture *capture,
			   const struct capture_positions *positions);

/* The frames that have found their ring full, since the start. */
uint64_t iface_capture_get_drop_count(const struct iface_capture *capture);
/* Those of one interface, since the last call for it. */
uint64_t iface_capture_reset_drop_count(struct iface_capture *capture, uint32_t ifindex);
