#include "server/watermarks.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WATERMARKS_VERSION = 1 };

/* Allocates the blocks now, since a store to an unbacked page on a full disk raises SIGBUS. */
static bool preallocate_file(int fd)
{
	int flags;

	/* With copy-on-write, preallocated blocks would cover only the first write. */
	if (ioctl(fd, FS_IOC_GETFLAGS, &flags) == 0) {
		flags |= FS_NOCOW_FL;
		ioctl(fd, FS_IOC_SETFLAGS, &flags);
	}
	errno = posix_fallocate(fd, 0, sizeof(struct watermark_file));
	return !errno;
}

int watermarks_open(const struct state_dir *state, struct watermark_file **watermarks,
		    struct trumpet_error *error)
{
	char path[PATH_MAX];
	const int fd =
		open(state_get_path(state, "bookmarks", path), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	struct watermark_file *mapped = MAP_FAILED;

	if (fd >= 0 && preallocate_file(fd))
		mapped = mmap(NULL, sizeof(*mapped), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	const int saved_errno = errno;
	if (fd >= 0)
		close(fd);
	if (mapped == MAP_FAILED)
		return error_set(error, EIO, "cannot write %s: %s", path, strerror(saved_errno));
	if (mapped->version > WATERMARKS_VERSION)
		return state_set_version_error(error, path, mapped->version, WATERMARKS_VERSION);
	mapped->version = WATERMARKS_VERSION;
	*watermarks = mapped;
	return 0;
}
