/*
 * Merges the files with a min-heap, ordered by the time of each one's next frame. A regular file
 * stays closed until it reaches the top, so thousands from a rotating capture need the memory and
 * descriptors of one.
 */
#include "app/capture/capture.h"

#include <errno.h>
#include <inttypes.h>

#include "app/capture/filter.h"
#include "app/cli/stop_signal.h"

/* A forwarded packet may wait this long in the queue of its egress interface. */
constexpr uint64_t DEDUP_RETENTION_NS = NS_PER_S;

enum { DEDUP_CAPACITY = 1 << 16 };

struct capture_file {
	size_t index;
	struct capture_reader *reader; /* NULL until the file reaches the top, and after its end */
	uint32_t consumed_count;       /* frames of the reader's batch */
	bool is_started;	       /* the reader's batch has been filtered and deduplicated */
	bool has_filter_error;	       /* the filter does not compile for one of its link types */
	uint64_t next_ns, latest_ns;
	uint64_t bytes_read;
	struct dedup_table *dedup; /* with `mix_files`, all files use that of file 0 */
};

struct capture {
	struct capture_options options;
	struct capture_filter filter;
	struct capture_progress progress;
	struct capture_file *files;
	struct capture_file **heap;
	size_t heap_size;
	struct trumpet_frame mixed_frames[READER_BATCH_SIZE];
};

const char *capture_get_display_name(const char *path)
{
	return strcmp(path, "-") ? path : "standard input";
}

static bool is_before(uint64_t time_ns, size_t file_index, const struct capture_file *other)
{
	return time_ns < other->next_ns || (time_ns == other->next_ns && file_index < other->index);
}

/* Returns the heap index of the earlier child of `parent`, or heap_size if it has none. */
static size_t find_earlier_child(const struct capture *capture, size_t parent)
{
	struct capture_file *const *heap = capture->heap;
	const size_t left = 2 * parent + 1, right = left + 1;

	if (right >= capture->heap_size)
		return min_u64(left, capture->heap_size);
	return is_before(heap[right]->next_ns, heap[right]->index, heap[left]) ? right : left;
}

static void sift_down(struct capture *capture, size_t index)
{
	struct capture_file **heap = capture->heap, *file = heap[index];

	for (size_t child = find_earlier_child(capture, index);
	     child < capture->heap_size && !is_before(file->next_ns, file->index, heap[child]);
	     child = find_earlier_child(capture, index)) {
		heap[index] = heap[child];
		index = child;
	}
	heap[index] = file;
}

/* Closes the file at the top of the heap. A non-NULL `message` is reported to `on_fault`. */
static void remove_top_file(struct capture *capture, const char *message, bool is_damaged)
{
	struct capture_file *file = capture->heap[0];
	const struct capture_fault fault = {file->index, is_damaged, file->latest_ns, message};

	if (message && capture->options.on_fault)
		capture->options.on_fault(&fault, capture->options.user);
	reader_close(file->reader);
	file->reader = NULL;
	if (!capture->options.mix_files) {
		dedup_table_free(file->dedup);
		file->dedup = NULL;
	}
	capture->heap[0] = capture->heap[--capture->heap_size];
	sift_down(capture, 0);
}

/* Removes the top file, whose reader has ended, with a message if it ended early. */
static void finish_top_file(struct capture *capture, const struct capture_reader *reader,
			    const char *name)
{
	struct decompressor *decompressor = reader->input.decompressor;
	const char *offset_suffix = decompressor && decompressor_is_compressed(decompressor)
					    ? " of the decompressed data"
					    : "";
	struct trumpet_error notice;

	if (capture->heap[0]->has_filter_error)
		error_set(&notice, 0, "%s goes on with a link type for which %s", name,
			  reader->cause);
	else if (reader->state == INPUT_DAMAGED)
		error_set(&notice, 0, "%s is damaged at offset %" PRIu64 "%s: %s", name,
			  reader->fault_offset, offset_suffix, reader->cause);
	else if (stop_is_requested())
		error_set(&notice, 0, "%s was not read to its end", name);
	else
		error_set(&notice, 0, "%s is cut off at offset %" PRIu64 "%s", name,
			  reader->fault_offset, offset_suffix);
	remove_top_file(capture, reader->state == INPUT_ENDED ? NULL : notice.message,
			reader->state == INPUT_DAMAGED);
}

static void remove_duplicates(struct capture *capture, struct capture_file *file)
{
	struct dedup_table **dedup = &(capture->options.mix_files ? capture->files : file)->dedup;
	struct capture_reader *reader = file->reader;
	const uint32_t count = reader->count;

	reader->count = 0;
	if (!*dedup) {
		*dedup = dedup_table_new(DEDUP_CAPACITY, DEDUP_RETENTION_NS);
		if (!*dedup) {
			reader_set_damaged(reader, "out of memory");
			return;
		}
		dedup_table_set_tunnel_ports(*dedup, capture->options.tunnels);
	}
	for (uint32_t i = 0; i < count; i++)
		if (!dedup_table_observe(*dedup, &reader->frames[i], reader->points[i]))
			reader_keep_frame(reader, i);
	capture->progress.duplicate_count += count - reader->count;
}

/* Reads and filters the next batch of the top file, or removes that file if it has ended. */
static void refill_top_file(struct capture *capture)
{
	struct capture_file *file = capture->heap[0];
	const char *path = capture->options.paths[file->index];
	struct trumpet_error error;

	if (!file->reader && reader_open(path, &capture->options, &file->reader, &error)) {
		remove_top_file(capture, error.message, true);
		return;
	}

	struct capture_reader *reader = file->reader;

	if (stop_is_requested() && reader->state == INPUT_OPEN)
		reader->state = INPUT_TRUNCATED;

	const bool has_batch = file->consumed_count < reader->count || reader_read_batch(reader);

	capture->progress.bytes_read += reader->input.file_bytes_read - file->bytes_read;
	file->bytes_read = reader->input.file_bytes_read;
	if (!has_batch) {
		finish_top_file(capture, reader, capture_get_display_name(path));
		return;
	}
	if (capture->filter.expression &&
	    capture_filter_apply(&capture->filter, reader, &capture->progress.filtered_count,
				 &error)) {
		file->has_filter_error = true;
		reader_set_damaged(reader, "%s", error.message);
	}
	if (reader->has_points && capture->options.tunnels)
		remove_duplicates(capture, file);
	if (reader->count && reader->frames[0].link == TRUMPET_LINK_OTHER)
		capture->progress.unknown_link_type = reader->types[0].number;
	file->consumed_count = 0;
	file->is_started = true;
	if (reader->count) {
		file->next_ns = reader->frames[0].time_ns;
		sift_down(capture, 0);
	}
}

static bool has_frames(const struct capture_file *file)
{
	return file->is_started && file->consumed_count < file->reader->count;
}

/* Consumes up to `limit` frames of the top file that precede every other file's next frame. */
static struct capture_batch pop_frames(struct capture *capture, uint32_t limit)
{
	struct capture_file *file = capture->heap[0];
	const struct trumpet_frame *frames = file->reader->frames + file->consumed_count;
	const uint32_t remaining = file->reader->count - file->consumed_count;
	const size_t next_index = find_earlier_child(capture, 0);
	uint32_t count = (uint32_t)min_u64(remaining, limit);
	uint64_t first_ns = capture->progress.first_ns, latest_ns = file->latest_ns;

	for (uint32_t i = 0; i < count; i++) {
		if (next_index < capture->heap_size &&
		    !is_before(frames[i].time_ns, file->index, capture->heap[next_index])) {
			count = i;
			break;
		}
		first_ns = min_u64(first_ns, frames[i].time_ns);
		latest_ns = max_u64(latest_ns, frames[i].time_ns);
	}
	capture->progress.frame_count += count;
	capture->progress.first_ns = first_ns;
	capture->progress.last_ns = max_u64(capture->progress.last_ns, latest_ns);
	file->latest_ns = latest_ns;
	file->consumed_count += count;
	/* An exhausted file stays on top, so that it is refilled before any other is read. */
	if (count < remaining) {
		file->next_ns = frames[count].time_ns;
		sift_down(capture, 0);
	}
	return (struct capture_batch){frames, count, file->index};
}

bool capture_read(struct capture *capture, struct capture_batch *batch)
{
	while (capture->heap_size && !has_frames(capture->heap[0]))
		refill_top_file(capture);
	if (!capture->heap_size)
		return false;
	*batch = pop_frames(capture, READER_BATCH_SIZE);
	if (!capture->options.mix_files || !has_frames(capture->heap[0]))
		return true;

	uint32_t count = 0;

	for (;; *batch = pop_frames(capture, READER_BATCH_SIZE - count)) {
		for (uint32_t i = 0; i < batch->count; i++)
			capture->mixed_frames[count++] = batch->frames[i];
		if (count == READER_BATCH_SIZE || !has_frames(capture->heap[0]))
			break;
	}
	batch->frames = capture->mixed_frames;
	batch->count = count;
	return true;
}

struct capture_progress capture_get_progress(const struct capture *capture)
{
	struct capture_progress progress = capture->progress;

	progress.first_ns = min_u64(progress.first_ns, progress.last_ns);
	return progress;
}

/* Compiles the filter for the first supported link type, so that an error is reported at once. */
static int check_filter(struct capture_filter *filter, const struct capture_reader *reader,
			struct trumpet_error *error)
{
	const struct link_type ethernet = {.number = 1};

	for (uint32_t i = 0; i < reader->count; i++)
		if (reader->frames[i].link != TRUMPET_LINK_OTHER)
			return capture_filter_check(filter, reader->types[i], error);
	if (reader->interfaces.count &&
	    !capture_filter_check(filter, reader->interfaces.items[0].type, NULL))
		return 0;
	return capture_filter_check(filter, ethernet, error);
}

/* Opens a file to check its format and to read the time of its first frame. */
static int add_file(struct capture *capture, size_t file_index, bool *is_size_unknown,
		    struct trumpet_error *error)
{
	struct capture_file *file = &capture->files[file_index];
	int rc = reader_open(capture->options.paths[file_index], &capture->options, &file->reader,
			     error);

	if (rc)
		return rc;
	file->index = file_index;
	if (reader_read_batch(file->reader))
		file->next_ns = file->reader->frames[0].time_ns;
	if (capture->filter.expression)
		rc = check_filter(&capture->filter, file->reader, error);
	capture->heap[capture->heap_size++] = file;
	capture->progress.bytes_total += file->reader->input.file_size;
	*is_size_unknown |= !file->reader->input.file_size;
	if (file_index && file->reader->input.can_reopen) {
		reader_close(file->reader);
		file->reader = NULL;
	}
	return rc;
}

static int add_files(struct capture *capture, struct trumpet_error *error)
{
	const size_t count = capture->options.path_count;
	bool is_size_unknown = false;
	size_t stdin_count = 0;

	for (size_t i = 0; i < count; i++)
		stdin_count += !strcmp(capture->options.paths[i], "-");
	if (stdin_count > 1)
		return error_set(error, EINVAL, "standard input can be read only once");
	capture->files = calloc(count + 1, sizeof(*capture->files));
	capture->heap = calloc(count + 1, sizeof(*capture->heap));
	if (!capture->files || !capture->heap)
		return error_no_memory(error);
	for (size_t i = 0; i < count; i++) {
		const int rc = add_file(capture, i, &is_size_unknown, error);

		if (rc)
			return rc;
	}
	if (is_size_unknown)
		capture->progress.bytes_total = 0;
	for (size_t i = count / 2; i--;)
		sift_down(capture, i);
	return 0;
}

int capture_open(const struct capture_options *options, struct capture **opened,
		 struct trumpet_error *error)
{
	struct capture *capture = calloc(1, sizeof(*capture));

	if (!capture)
		return error_no_memory(error);
	capture->options = *options;
	capture->filter.expression = options->filter;
	capture->progress.first_ns = UINT64_MAX;

	const int rc = add_files(capture, error);

	if (rc)
		capture_close(capture);
	else
		*opened = capture;
	return rc;
}

void capture_close(struct capture *capture)
{
	if (!capture)
		return;
	for (size_t i = 0; i < capture->heap_size; i++)
		reader_close(capture->heap[i]->reader);
	for (size_t i = 0; capture->files && i < capture->options.path_count; i++)
		dedup_table_free(capture->files[i].dedup);
	capture_filter_free(&capture->filter);
	free(capture->files);
	free(capture->heap);
	free(capture);
}
