/* Loads the simulations' input files. Each function ends the program if it fails. */
#pragma once

#include "language/event.h"
#include "util/arena.h"
#include "util/vector.h"

struct host_frame {
	struct trumpet_frame frame;
	uint32_t host_index; /* the index of its capture */
};

typedef VECTOR(struct host_frame) frame_list;

void load_events(const char *path, struct event_file *events);
/* Merges the captures in order of time. The frames' bytes are in `arena`. */
void load_frames(char *const *paths, size_t path_count, struct arena *arena, frame_list *frames);
