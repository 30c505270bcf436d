/*
 * The ids of the interfaces that one capture file names, for the field `interface`. The table
 * holds a reference to each until it is freed. One thread at a time; all zeros is empty.
 */
#pragma once

#include "packet/fields.h"
#include "util/map.h"

struct interface_names {
	struct map ids;
};

/* `name` need not be NUL-terminated. Returns 0 if it is empty, or if no id or memory is left. */
uint16_t interface_names_get_id(struct interface_names *names, const void *name, size_t size);
/* For a file that records only an ifindex, whose digits are then the name. */
uint16_t interface_names_get_index_id(struct interface_names *names, uint32_t ifindex);
void interface_names_free(struct interface_names *names);

/* An unknown direction leaves the frame's as it is. */
static inline void frame_set_direction(struct trumpet_frame *frame, enum packet_direction direction)
{
	if (direction != DIRECTION_UNKNOWN)
		frame->flags = (frame->flags & ~(TRUMPET_INGRESS | TRUMPET_EGRESS)) |
			       (direction == DIRECTION_INGRESS ? TRUMPET_INGRESS : TRUMPET_EGRESS);
}
