/*
 * The state directory, which holds the databases, the command socket and the key. One server at a
 * time locks it, and only its owner may connect. Threads may share it, if they write different
 * files.
 */
#pragma once

#include <limits.h>

#include "app/cli/command.h"
#include "protocol/auth_key.h"
#include "util/buffer.h"

#define STATE_KEY_FILE "key"

#define STATE_OPTION(offset)                                                           \
	{"state",                                                                      \
	 0,                                                                            \
	 "DIR",                                                                        \
	 "the controller's directory (default: $TEM_STATE, else /var/lib/trumpet for " \
	 "root and "                                                                   \
	 "~/.local/state/trumpet for others)",                                         \
	 option_set_string,                                                            \
	 offset}

/* Returns NULL for a variable that is unset or empty. */
const char *getenv_nonempty(const char *name);

struct state_dir {
	char path[PATH_MAX - NAME_MAX];
	int fd;
};

/* `option` is the value of --state, or NULL. The directory must exist. */
int state_open(struct state_dir *state, const char *option, struct trumpet_error *error);
/* Creates the directory if needed, and locks it until state_close or process exit. */
int state_open_exclusive(struct state_dir *state, const char *option, struct trumpet_error *error);
void state_close(struct state_dir *state);

/* Writes the path of the file `name` to `path`, and returns it. */
const char *state_get_path(const struct state_dir *state, const char *name, char path[PATH_MAX]);

/* Reads the shared key. Fails with -ENOENT if there is no such file. */
int state_read_key(const struct state_dir *state, struct auth_key *key,
		   struct trumpet_error *error);

/* Appends the file `name` to `bytes`. A missing file reads as empty. */
int state_read(const struct state_dir *state, const char *name, struct buffer *bytes,
	       struct trumpet_error *error);
/* Replaces the file `name` atomically, without fsync. */
int state_write(const struct state_dir *state, const char *name, const void *bytes, size_t size,
		struct trumpet_error *error);

/* Sets the error for stored data, such as a file, whose format is too new. Returns -EPROTO. */
int state_set_version_error(struct trumpet_error *error, const char *subject, uint64_t version,
			    int max_version);

/* Each returns a descriptor of the command socket, or a negative errno. */
int state_listen(const struct state_dir *state, struct trumpet_error *error);
int state_connect(const struct state_dir *state, struct trumpet_error *error);
void state_unlisten(const struct state_dir *state, int listener);
