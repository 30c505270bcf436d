/*
 * Saves the recordings of a monitor's own events (`then record`) as pcapng files. One thread at a
 * time; saving blocks on the file system.
 */
#pragma once

#include "app/cli/command.h"
#include "util/log.h"

enum { MAX_RECORDING_FILES = 1000 };

struct recording_files {
	const char *directory; /* NULL: the current one */
	uint32_t count;
};

/* --recordings, for a struct recording_files. */
extern const struct option_spec recording_options[];

/* Logs the file's path, or the reason that it was not saved. */
void recording_files_save(struct recording_files *files, const struct trumpet_recording *recording,
			  struct logger logger);
