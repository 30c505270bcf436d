#include "input.h"

#include "app/capture/capture.h"
#include "app/run/event_sources.h"
#include "simulation.h"

static struct trumpet_error error;

static void exit_on_error(int rc)
{
	if (!rc)
		return;
	fprintf(stderr, "%s\n", error.message);
	exit(EXIT_USAGE);
}

void load_events(const char *path, struct event_file *events)
{
	static struct event_sources sources;
	const size_t index = sources.list.count;

	exit_on_error(event_sources_add_file(&sources, path, &error));
	exit_on_error(event_file_parse(sources.list.items[index].text,
				       sources.list.items[index].size, path, events, &error));
}

void load_frames(char *const *paths, size_t path_count, struct arena *arena, frame_list *frames)
{
	const struct capture_options options = {.paths = (const char *const *)paths,
						.path_count = path_count};
	struct capture *capture;
	struct capture_batch batch;

	exit_on_error(capture_open(&options, &capture, &error));
	while (capture_read(capture, &batch))
		for (uint32_t i = 0; i < batch.count; i++) {
			struct host_frame item = {batch.frames[i], batch.file_index};

			item.frame.data = arena_copy(arena, item.frame.data, item.frame.captured);
			MUST(item.frame.data && VECTOR_PUSH(frames, item));
		}
	capture_close(capture);
	MUST(frames->count);
}
