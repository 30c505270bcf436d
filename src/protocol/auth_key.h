/*
 * Authentication keys and their files. The controller holds the shared key, and each host's key is
 * derived from that and the host's name. So the shared key can authenticate any host, and a host's
 * key only that host. Keys are plain values, and any thread may call these functions.
 */
#pragma once

#include "util/util.h"

enum {
	KEY_BYTES = 32,
	MAX_HOST_NAME_BYTES = 64,
	KEY_TEXT_BYTES = 192,
	MAX_DATAGRAM_BYTES = 1400,
};

struct auth_key {
	uint8_t bytes[KEY_BYTES];
	char host[MAX_HOST_NAME_BYTES + 1]; /* empty in the shared key */
};

/* Makes a new shared key. */
int auth_key_generate(struct auth_key *key, struct trumpet_error *error);
/* Derives the key of host `name`. -EINVAL if `name` is invalid or `key` is another host's. */
int auth_key_derive(const struct auth_key *key, const char *name, struct auth_key *host_key,
		    struct trumpet_error *error);

/* The content of a key file: one line, with its newline. */
void auth_key_format(const struct auth_key *key, char text[KEY_TEXT_BYTES]);
/* Fails with -ENOENT if there is no such file. */
int auth_key_read(const char *path, struct auth_key *key, struct trumpet_error *error);
/* Creates the file atomically with mode 0600, and never replaces one (-EEXIST). */
int auth_key_write(const char *path, const struct auth_key *key, struct trumpet_error *error);

/* 1 to MAX_HOST_NAME_BYTES bytes with no control character. */
bool host_name_is_valid(const char *name);
