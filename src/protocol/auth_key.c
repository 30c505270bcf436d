#include "protocol/auth_key.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/byte_order_mark.h"

#define KEY_TAG "trumpet-key-1"
#define WHITESPACE " \t\r\n"

static int init_sodium(struct trumpet_error *error)
{
	return sodium_init() < 0 ? error_set(error, EIO, "libsodium could not start") : 0;
}

int auth_key_generate(struct auth_key *key, struct trumpet_error *error)
{
	const int rc = init_sodium(error);

	*key = (struct auth_key){0};
	if (rc == 0)
		randombytes_buf(key->bytes, KEY_BYTES);
	return rc;
}

bool host_name_is_valid(const char *name)
{
	const size_t size = strnlen(name, MAX_HOST_NAME_BYTES + 1);

	for (size_t i = 0; i < size; i++)
		if ((unsigned char)name[i] < ' ' || name[i] == 0x7f)
			return false;
	return size >= 1 && size <= MAX_HOST_NAME_BYTES;
}

int auth_key_derive(const struct auth_key *key, const char *name, struct auth_key *host_key,
		    struct trumpet_error *error)
{
	struct auth_key derived = {0};

	if (!host_name_is_valid(name))
		return error_set(error, EINVAL,
				 "a host's name needs 1 to %d bytes and no control character",
				 MAX_HOST_NAME_BYTES);
	if (key->host[0]) {
		if (strcmp(key->host, name) != 0)
			return error_set(error, EINVAL, "the key is for the host '%s', not '%s'",
					 key->host, name);
		*host_key = *key;
		return 0;
	}
	memcpy(derived.host, name, strlen(name) + 1);
	crypto_generichash(derived.bytes, KEY_BYTES, (const uint8_t *)name, strlen(name),
			   key->bytes, KEY_BYTES);
	*host_key = derived;
	return 0;
}

void auth_key_format(const struct auth_key *key, char text[KEY_TEXT_BYTES])
{
	char hex[2 * KEY_BYTES + 1];

	sodium_bin2hex(hex, sizeof(hex), key->bytes, KEY_BYTES);
	snprintf(text, KEY_TEXT_BYTES, KEY_TAG " %s%s%s\n", hex, key->host[0] ? " " : "",
		 key->host);
}

/* Keys get pasted, so whitespace and a byte-order mark around one are allowed. */
static bool parse_key(char *text, struct auth_key *key)
{
	const char *rest;
	size_t size = strlen(text);

	while (size && strchr(WHITESPACE, text[size - 1]))
		text[--size] = '\0';
	text += count_leading_blanks(text, WHITESPACE);
	if (strncmp(text, KEY_TAG " ", sizeof(KEY_TAG)) != 0)
		return false;
	text += sizeof(KEY_TAG);
	*key = (struct auth_key){0};
	if (sodium_hex2bin(key->bytes, KEY_BYTES, text, strlen(text), NULL, &size, &rest) < 0 ||
	    size != KEY_BYTES)
		return false;
	if (!*rest)
		return true;
	if (*rest++ != ' ' || !host_name_is_valid(rest))
		return false;
	memcpy(key->host, rest, strlen(rest) + 1);
	return true;
}

int auth_key_read(const char *path, struct auth_key *key, struct trumpet_error *error)
{
	char text[2 * KEY_TEXT_BYTES] = "";
	FILE *file = fopen(path, "re");
	int error_number = file ? 0 : errno;

	if (file) {
		if (fread(text, 1, sizeof(text) - 1, file) == 0 && ferror(file))
			error_number = errno;
		fclose(file);
	}
	if (error_number)
		return error_set(error, error_number, "cannot read the key %s: %s", path,
				 strerror(error_number));
	if (!parse_key(text, key))
		return error_set(
			error, EINVAL,
			"%s is not a key: use `key` from the controller's state folder, or "
			"what `tem key HOST` gives",
			path);
	return init_sodium(error);
}

int auth_key_write(const char *path, const struct auth_key *key, struct trumpet_error *error)
{
	char text[KEY_TEXT_BYTES], temporary_path[PATH_MAX];
	int fd, error_number = 0;

	auth_key_format(key, text);
	snprintf(temporary_path, sizeof(temporary_path), "%s.XXXXXX", path);
	fd = mkostemp(temporary_path, O_CLOEXEC);
	if (fd < 0 || dprintf(fd, "%s", text) < 0 || fsync(fd) < 0 ||
	    link(temporary_path, path) < 0)
		error_number = errno;
	if (fd >= 0) {
		close(fd);
		unlink(temporary_path);
	}
	if (error_number)
		return error_set(error, error_number, "cannot write the key %s: %s", path,
				 strerror(error_number));
	return 0;
}
