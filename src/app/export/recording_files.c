#include "app/export/recording_files.h"

#include <inttypes.h>
#include <stdio.h>

#include "util/buffer.h"

const struct option_spec recording_options[] = {
	{"recordings", 0, "DIR", "where `then record` saves captures (default: here)",
	 option_set_string, offsetof(struct recording_files, directory)},
	{0},
};

static bool write_file(const char *path, const struct trumpet_recording *recording)
{
	FILE *file = fopen(path, "we");
	const bool written = file && fwrite(recording->pcapng, recording->size, 1, file);

	return file && !fclose(file) && written;
}

void recording_files_save(struct recording_files *files, const struct trumpet_recording *recording,
			  struct logger logger)
{
	SCOPED_BUFFER path = {0};

	if (files->count > MAX_RECORDING_FILES)
		return;
	buffer_printf(&path, "%s/%s-%" PRIu64 "-%" PRIu64 ".pcapng", files->directory ?: ".",
		      recording->event, recording->opened_ns / NS_PER_MS, recording->incident);
	const char *name = buffer_cstr(&path);

	if (files->count++ == MAX_RECORDING_FILES)
		logger_printf(logger, TRUMPET_LOG_WARNING, "after %d recordings, no more are saved",
			      MAX_RECORDING_FILES);
	else if (!write_file(name, recording))
		logger_printf(logger, TRUMPET_LOG_WARNING, "cannot write %s: %m", name);
	else
		logger_printf(logger, TRUMPET_LOG_INFO, "saved %zu packets%s in %s",
			      recording->packets, recording->partial ? " (partial)" : "", name);
}
