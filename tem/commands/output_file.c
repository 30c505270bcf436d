#include "commands/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static bool is_file_path(const char *path)
{
	return path && strcmp(path, "-") != 0;
}

int output_file_check(const char *path, struct trumpet_error *error)
{
	if (!is_file_path(path))
		return 0;

	const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd >= 0) {
		close(fd);
		unlink(path);
	} else if (errno != EEXIST || access(path, W_OK)) {
		return error_set(error, EIO, "cannot write %s: %m", path);
	}
	return 0;
}

int output_file_write(const char *path, const struct buffer *content, struct trumpet_error *error)
{
	if (content->failed)
		return error_no_memory(error);

	FILE *file = is_file_path(path) ? fopen(path, "we") : stdout;

	if (file && content->bytes.count)
		fwrite(content->bytes.items, 1, content->bytes.count, file);
	if (file == stdout || (file && !(ferror(file) | fclose(file))))
		return 0;
	return error_set(error, EIO, "cannot write %s: %m", path);
}
