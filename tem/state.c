#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "socket"

const char *getenv_nonempty(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

static int resolve_path(struct state_dir *state, const char *option, struct trumpet_error *error)
{
	const char *base = option ? option : getenv_nonempty("TEM_STATE"), *suffix = "";

	state->fd = -1;
	if (!base && geteuid() == 0)
		base = "/var/lib/trumpet";
	if (!base && (base = getenv_nonempty("XDG_STATE_HOME")))
		suffix = "/trumpet";
	if (!base && (base = getenv_nonempty("HOME")))
		suffix = "/.local/state/trumpet";
	if (!base || !*base)
		return error_set(error, EINVAL, "name the controller's directory with --state");
	if ((size_t)snprintf(state->path, sizeof(state->path), "%s%s", base, suffix) >=
	    sizeof(state->path))
		return error_set(error, EINVAL, "the path of the state directory is too long: %s",
				 base);
	return 0;
}

static int set_access_error(const struct state_dir *state, int code, struct trumpet_error *error)
{
	if (code == ENOENT || code == ECONNREFUSED)
		return error_set(error, code,
				 "no controller is running on %s; start one with `tem serve`",
				 state->path);
	if (code == EACCES)
		return error_set(error, code, "only the owner of %s may use its controller",
				 state->path);
	return error_set(error, code, "cannot use the state directory %s: %s", state->path,
			 strerror(code));
}

static int open_directory(struct state_dir *state, struct trumpet_error *error)
{
	state->fd = open(state->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return state->fd < 0 ? set_access_error(state, errno, error) : 0;
}

int state_open(struct state_dir *state, const char *option, struct trumpet_error *error)
{
	return resolve_path(state, option, error) ?: open_directory(state, error);
}

static int create_directories(struct state_dir *state, struct trumpet_error *error)
{
	char *end = state->path;

	do {
		end = strchrnul(end + 1, '/');
		const char separator = *end;
		*end = '\0';
		const bool has_failed = mkdir(state->path, 0700) && errno != EEXIST;
		*end = separator;
		if (has_failed)
			return error_set(error, EIO, "cannot make the state directory %s: %m",
					 state->path);
	} while (*end);
	return 0;
}

int state_open_exclusive(struct state_dir *state, const char *option, struct trumpet_error *error)
{
	struct stat status;
	int rc;

	if ((rc = resolve_path(state, option, error)) || (rc = create_directories(state, error)) ||
	    (rc = open_directory(state, error)))
		return rc;
	/* Anyone with write access could substitute a key or a database. */
	if (fstat(state->fd, &status) || status.st_mode & S_IWOTH)
		return error_set(error, EPERM,
				 "anyone may write to %s, so it cannot hold the key; "
				 "give --state a directory of your own",
				 state->path);
	if (flock(state->fd, LOCK_EX | LOCK_NB) == 0)
		return 0;
	if (errno == EWOULDBLOCK)
		return error_set(error, EBUSY, "a controller is already running on %s",
				 state->path);
	return set_access_error(state, errno, error);
}

void state_close(struct state_dir *state)
{
	if (state->fd >= 0)
		close(state->fd);
	state->fd = -1;
}

const char *state_get_path(const struct state_dir *state, const char *name, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/%s", state->path, name);
	return path;
}

int state_read_key(const struct state_dir *state, struct auth_key *key, struct trumpet_error *error)
{
	char path[PATH_MAX];
	const int rc = auth_key_read(state_get_path(state, STATE_KEY_FILE, path), key, error);

	if (!rc && *key->host)
		return error_set(error, EIO, "%s is the key of host %s, and not a shared key", path,
				 key->host);
	return rc;
}

int state_read(const struct state_dir *state, const char *name, struct buffer *bytes,
	       struct trumpet_error *error)
{
	char path[PATH_MAX];
	const int rc = buffer_read_file(bytes, state_get_path(state, name, path), SIZE_MAX, error);

	return rc == -ENOENT ? 0 : rc;
}

int state_write(const struct state_dir *state, const char *name, const void *bytes, size_t size,
		struct trumpet_error *error)
{
	char temporary_name[NAME_MAX + 1];

	/* The temporary name is per file, since threads may write different files concurrently. */
	snprintf(temporary_name, sizeof(temporary_name), "%s.draft", name);

	const int fd =
		openat(state->fd, temporary_name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	const struct buffer content = {.bytes = {(char *)bytes, .count = size}};
	const bool ok = fd >= 0 && !buffer_write(&content, fd) &&
			!renameat(state->fd, temporary_name, state->fd, name);
	const int rc = ok ? 0 : error_set(error, EIO, "cannot write %s/%s: %m", state->path, name);

	if (fd >= 0)
		close(fd);
	return rc;
}

int state_set_version_error(struct trumpet_error *error, const char *subject, uint64_t version,
			    int max_version)
{
	return error_set(error, EPROTO,
			 "cannot open %s: a newer tem wrote it in format %" PRIu64
			 ", and this one supports %d",
			 subject, version, max_version);
}

/* sun_path holds only 107 bytes, so the path goes through the directory's descriptor. */
static struct sockaddr_un get_socket_address(const struct state_dir *state)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/" SOCKET_NAME,
		 state->fd);
	return address;
}

int state_listen(const struct state_dir *state, struct trumpet_error *error)
{
	const struct sockaddr_un address = get_socket_address(state);
	const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	/* An existing socket is stale, since this process holds the directory's lock. */
	unlinkat(state->fd, SOCKET_NAME, 0);
	/* No client can connect before listen(), so chmod after bind() has no race. */
	if (fd >= 0 && bind(fd, (const struct sockaddr *)&address, sizeof(address)) == 0 &&
	    fchmodat(state->fd, SOCKET_NAME, 0600, 0) == 0 && listen(fd, SOMAXCONN) == 0)
		return fd;
	error_set(error, EIO, "cannot make the command socket in %s: %m", state->path);
	if (fd >= 0)
		close(fd);
	return -EIO;
}

void state_unlisten(const struct state_dir *state, int listener)
{
	unlinkat(state->fd, SOCKET_NAME, 0);
	close(listener);
}

int state_connect(const struct state_dir *state, struct trumpet_error *error)
{
	const struct sockaddr_un address = get_socket_address(state);
	const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd >= 0 && connect(fd, (const struct sockaddr *)&address, sizeof(address)) == 0)
		return fd;
	const int rc = set_access_error(state, errno, error);
	if (fd >= 0)
		close(fd);
	return rc;
}
