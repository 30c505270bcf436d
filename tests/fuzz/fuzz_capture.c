/* Any bytes as a capture file: alone, then filtered and merged with themselves. */
#include "fuzz.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "app/capture/capture.h"
#include "packet/tunnel_settings.h"

enum { MAX_FRAMES = 100000 }; /* a few compressed bytes can hold millions */

static void on_capture_error(const struct capture_fault *error, void *user)
{
	REQUIRE(strlen(error->message) && error->file_index < *(const size_t *)user);
}

/* Returns the number of frames, including those that were filtered or deduplicated. */
static uint64_t read_all(const char *path, size_t path_count, const char *filter)
{
	struct tunnel_settings tunnels;

	REQUIRE(!tunnel_settings_init(&tunnels, &(struct trumpet_options){0}, NULL));

	const struct capture_options options = {.paths = (const char *[]){path, path},
						.path_count = path_count,
						.filter = filter,
						.mix_files = true,
						.tunnels = &tunnels,
						.on_fault = on_capture_error,
						.user = &path_count};
	struct capture_batch batch;
	struct capture *capture;
	uint64_t frame_count = 0;

	if (capture_open(&options, &capture, NULL))
		return 0;
	while (frame_count < MAX_FRAMES && capture_read(capture, &batch)) {
		REQUIRE(batch.count);
		frame_count += batch.count;
		for (const struct trumpet_frame *frame = batch.frames; batch.count--; frame++) {
			const volatile uint8_t *data = frame->data;

			REQUIRE(frame->link <= TRUMPET_LINK_OTHER && frame->time_ns <= INT64_MAX);
			if (frame->captured)
				(void)(data[0] + data[frame->captured - 1]);
		}
	}

	const struct capture_progress progress = capture_get_progress(capture);

	REQUIRE(progress.frame_count == frame_count && progress.first_ns <= progress.last_ns);
	capture_close(capture);
	return frame_count + progress.filtered_count + progress.duplicate_count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const int fd = memfd_create("capture", 0);
	char path[32];

	REQUIRE(write(fd, data, size) == (ssize_t)size);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

	const uint64_t frame_count = read_all(path, 1, NULL);

	if (frame_count && frame_count < MAX_FRAMES / 2)
		REQUIRE(read_all(path, 2, "len > 45") == 2 * frame_count);
	close(fd);
	return 0;
}
