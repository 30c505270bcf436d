#include "app/capture/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "app/cli/stop_signal.h"

enum { BUFFER_SIZE = 128 << 10, PIPE_SIZE = 1 << 20, STOP_CHECK_MS = 200 };

static void set_damaged(struct capture_input *input, const char *operation, const char *detail)
{
	input->state = INPUT_DAMAGED;
	snprintf(input->cause, sizeof(input->cause), "%s (%s)", operation, detail);
}

static bool wait_for_pipe(struct capture_input *input)
{
	const struct capture_options *options = input->options;
	struct pollfd pipe = {.fd = input->fd, .events = POLLIN};

	if (poll(&pipe, 1, 0) > 0)
		return true;
	if (options->on_wait)
		options->on_wait(options->user);
	while (!stop_is_requested())
		if (poll(&pipe, 1, STOP_CHECK_MS) > 0)
			return true;
	return false;
}

/* A raw_read_fn. It returns 0 only after it has changed `file_state`. */
static size_t read_raw(void *user, uint8_t *buffer, size_t capacity)
{
	struct capture_input *input = user;

	while (input->file_state == INPUT_OPEN) {
		if (!input->file_size && !wait_for_pipe(input)) {
			input->file_state = INPUT_TRUNCATED;
			break;
		}

		const ssize_t size = read(input->fd, buffer, capacity);

		if (size > 0) {
			input->file_bytes_read += (uint64_t)size;
			return (size_t)size;
		}
		if (size == 0) {
			input->file_state = INPUT_ENDED;
		} else if (errno != EINTR && errno != EAGAIN) {
			set_damaged(input, "it cannot be read", strerror(errno));
			input->file_state = INPUT_DAMAGED;
		}
	}
	return 0;
}

/* Appends bytes to the window, or changes the state. */
static void fill_window(struct capture_input *input)
{
	uint8_t *end = input->window.end;
	const size_t capacity = (size_t)(input->buffer + input->capacity - end);
	const ssize_t size = input->decompressor
				     ? decompressor_read(input->decompressor, end, capacity)
				     : (ssize_t)read_raw(input, end, capacity);

	if (size > 0)
		input->window.end += size;
	else if (input->file_state > INPUT_ENDED)
		input->state = input->file_state;
	else if (size == 0)
		input->state = INPUT_ENDED;
	else if (decompressor_is_truncated(input->decompressor))
		input->state = INPUT_TRUNCATED;
	else
		set_damaged(input, "it cannot be decompressed",
			    decompressor_get_error(input->decompressor));
}

/* Moves the window to the start of a buffer that holds `size` bytes. */
static bool compact_buffer(struct capture_input *input, size_t size)
{
	const size_t unread_size = window_size(input->window);

	input->buffer_offset = input_get_offset(input);
	memmove(input->buffer, input->window.start, unread_size);
	if (size > input->capacity) {
		uint8_t *larger = realloc(input->buffer, size);

		if (larger) {
			input->buffer = larger;
			input->capacity = size;
		} else {
			set_damaged(input, "it cannot be read", strerror(ENOMEM));
		}
	}
	input->window = (struct byte_window){input->buffer, input->buffer + unread_size};
	return size <= input->capacity;
}

bool input_ensure(struct capture_input *input, size_t size)
{
	if (window_size(input->window) >= size)
		return true;
	if (input->state != INPUT_OPEN || !compact_buffer(input, size))
		return false;
	while (window_size(input->window) < size && input->state == INPUT_OPEN)
		fill_window(input);
	return window_size(input->window) >= size;
}

bool input_skip(struct capture_input *input, uint64_t size)
{
	while (size && input_ensure(input, 1)) {
		const size_t step = min_u64(size, window_size(input->window));

		input->window.start += step;
		size -= step;
	}
	return !size;
}

uint64_t input_get_offset(const struct capture_input *input)
{
	return input->buffer_offset + (uint64_t)(input->window.start - input->buffer);
}

int input_start_decompressing(struct capture_input *input, struct trumpet_error *error)
{
	input->decompressor =
		decompressor_new(input->window.start, window_size(input->window), read_raw, input);
	input->window.end = input->window.start;
	return input->decompressor ? 0 : error_no_memory(error);
}

int input_open(struct capture_input *input, const char *path, const struct capture_options *options,
	       struct trumpet_error *error)
{
	const bool is_stdin = !strcmp(path, "-");
	struct stat status;

	*input = (struct capture_input){.options = options, .capacity = BUFFER_SIZE};
	input->fd = is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
			     : open(path, O_RDONLY | O_CLOEXEC);
	if (input->fd < 0 || fstat(input->fd, &status))
		return error_set(error, EIO, "cannot open %s: %m", capture_get_display_name(path));
	if (S_ISDIR(status.st_mode))
		return error_set(error, EISDIR, "%s is a directory; name the captures in it", path);
	if (isatty(input->fd))
		return error_set(error, EINVAL, "%s is a terminal; pipe a capture into it",
				 capture_get_display_name(path));
	if (S_ISREG(status.st_mode)) {
		input->can_reopen = !is_stdin;
		input->file_size = (uint64_t)status.st_size;
		posix_fadvise(input->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
	} else if (S_ISFIFO(status.st_mode)) {
		fcntl(input->fd, F_SETPIPE_SZ, PIPE_SIZE); /* fewer context switches */
	}
	input->buffer = malloc(BUFFER_SIZE);
	input->window = (struct byte_window){input->buffer, input->buffer};
	return input->buffer ? 0 : error_no_memory(error);
}

void input_close(struct capture_input *input)
{
	if (input->fd >= 0)
		close(input->fd);
	decompressor_free(input->decompressor);
	free(input->buffer);
}
