#include "app/capture/decompress.h"

#include <archive.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* Each chunk follows the last bytes of the one before, which libarchive may have read ahead. */
enum { CHUNK_SIZE = 128 << 10, HISTORY_SIZE = 64 };

struct decompressor {
	struct archive *archive;
	bool is_open;
	const char *error;    /* NULL for one of libarchive's */
	const uint8_t *block; /* output that has not been returned yet */
	size_t block_size;
	uint64_t output_size;
	uint32_t output_crc; /* only for gzip */

	raw_read_fn *read_raw;
	void *user;
	uint64_t input_size; /* given to libarchive so far */
	size_t chunk_size;
	uint8_t buffer[]; /* HISTORY_SIZE bytes, then the chunk */
};

static la_ssize_t on_read(struct archive *, void *user, const void **chunk)
{
	struct decompressor *decompressor = user;

	if (decompressor->input_size) {
		memmove(decompressor->buffer, decompressor->buffer + decompressor->chunk_size,
			HISTORY_SIZE);
		decompressor->chunk_size = decompressor->read_raw(
			decompressor->user, decompressor->buffer + HISTORY_SIZE, CHUNK_SIZE);
	}
	decompressor->input_size += decompressor->chunk_size;
	*chunk = decompressor->buffer + HISTORY_SIZE;
	return (la_ssize_t)decompressor->chunk_size;
}

struct decompressor *decompressor_new(const uint8_t *head, size_t head_size, raw_read_fn *read_raw,
				      void *user)
{
	struct decompressor *decompressor =
		calloc(1, sizeof(*decompressor) + HISTORY_SIZE + max_u64(head_size, CHUNK_SIZE));

	if (!decompressor || !(decompressor->archive = archive_read_new())) {
		free(decompressor);
		return NULL;
	}
	decompressor->read_raw = read_raw;
	decompressor->user = user;
	decompressor->chunk_size = head_size;
	memcpy(decompressor->buffer + HISTORY_SIZE, head, head_size);
	/* Not archive_read_support_filter_all, some of whose filters run other programs. */
	archive_read_support_filter_gzip(decompressor->archive);
	archive_read_support_filter_zstd(decompressor->archive);
	archive_read_support_filter_xz(decompressor->archive);
	archive_read_support_filter_bzip2(decompressor->archive);
	archive_read_support_filter_lz4(decompressor->archive);
	archive_read_support_format_raw(decompressor->archive);
	archive_read_support_format_empty(decompressor->archive);
	return decompressor;
}

void decompressor_free(struct decompressor *decompressor)
{
	if (decompressor)
		archive_read_free(decompressor->archive);
	free(decompressor);
}

static bool is_gzip(struct decompressor *decompressor)
{
	return archive_filter_count(decompressor->archive) == 2 &&
	       archive_filter_code(decompressor->archive, 0) == ARCHIVE_FILTER_GZIP;
}

/*
 * libarchive ignores both gzip's checksum (RFC 1952) and whatever follows the last member, and a
 * capture has no checksum of its own. Returns an error message, or NULL.
 */
static const char *check_gzip_end(const struct decompressor *decompressor)
{
	const uint64_t unread_size =
		decompressor->input_size - archive_filter_bytes(decompressor->archive, -1);
	const uint8_t *end = decompressor->buffer + HISTORY_SIZE + decompressor->chunk_size;
	struct {
		uint32_t crc, size;
	} trailer;

	if (unread_size + sizeof(trailer) > HISTORY_SIZE + decompressor->chunk_size)
		return "a gzip member has an invalid header";
	memcpy(&trailer, end - unread_size - sizeof(trailer), sizeof(trailer));
	/* With several members, the trailer covers only the last. */
	if (le32toh(trailer.size) == (uint32_t)decompressor->output_size &&
	    le32toh(trailer.crc) != decompressor->output_crc)
		return "the gzip checksum is wrong";
	/* Tapes and block devices pad a file with zeros, which gzip itself accepts. */
	for (const uint8_t *byte = end - unread_size; byte < end; byte++)
		if (*byte)
			return "other data follows the last gzip member";
	return NULL;
}

ssize_t decompressor_read(struct decompressor *decompressor, uint8_t *buffer, size_t size)
{
	if (!decompressor->is_open) {
		struct archive_entry *entry;
		const int status =
			archive_read_open(decompressor->archive, decompressor, NULL, on_read, NULL)
				?: archive_read_next_header(decompressor->archive, &entry);

		if (status != ARCHIVE_OK)
			return status == ARCHIVE_EOF ? 0 : -1;
		decompressor->is_open = true;
	}
	if (!decompressor->block_size) {
		la_int64_t offset;
		const int status = archive_read_data_block(decompressor->archive,
							   (const void **)&decompressor->block,
							   &decompressor->block_size, &offset);

		if (status == ARCHIVE_EOF && is_gzip(decompressor))
			decompressor->error = check_gzip_end(decompressor);
		if (status != ARCHIVE_OK)
			return status == ARCHIVE_EOF && !decompressor->error ? 0 : -1;
	}
	size = min_u64(size, decompressor->block_size);
	memcpy(buffer, decompressor->block, size);
	decompressor->block += size;
	decompressor->block_size -= size;
	decompressor->output_size += size;
	if (is_gzip(decompressor))
		decompressor->output_crc = crc32_z(decompressor->output_crc, buffer, size);
	return (ssize_t)size;
}

bool decompressor_is_truncated(const struct decompressor *decompressor)
{
	return !decompressor->error && !decompressor->chunk_size;
}

const char *decompressor_get_error(struct decompressor *decompressor)
{
	return decompressor->error ?: archive_error_string(decompressor->archive) ?: "unknown error";
}

bool decompressor_is_compressed(struct decompressor *decompressor)
{
	return archive_filter_count(decompressor->archive) > 1;
}
