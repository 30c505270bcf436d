/* The capture reader against libpcap, on files that libpcap or this test wrote. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <archive.h>
#include <archive_entry.h>
#include <cmocka.h>
#include <pcap/pcap.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include "app/capture/capture.h"
#include "util/buffer.h"

enum { MAX_FILES = 9, MAX_SIZE = 262144 };

struct frame_digest {
	uint64_t time_ns;
	uint32_t captured, length;
	uint64_t checksum;
};

typedef VECTOR(struct frame_digest) digest_list;

struct read_result {
	digest_list frames;
	unsigned truncations, corruptions;
};

static void add_digest(digest_list *list, uint64_t time_ns, const void *data, uint32_t captured,
		       uint32_t length)
{
	const struct frame_digest digest = {time_ns, captured, length, crc32(0, data, captured)};

	assert_true(VECTOR_PUSH(list, digest));
}

static void assert_frames_equal(const digest_list *actual, const digest_list *expected,
				size_t count)
{
	assert_int_equal(actual->count, count);
	assert_true(count <= expected->count);
	if (count)
		assert_memory_equal(actual->items, expected->items,
				    count * sizeof(struct frame_digest));
}

struct memory_file {
	int fd;
	char path[32];
};

static struct memory_file create_memory_file(const void *bytes, size_t size)
{
	struct memory_file file = {.fd = memfd_create("capture", 0)};

	assert_int_equal(write(file.fd, bytes, size), size);
	snprintf(file.path, sizeof(file.path), "/proc/self/fd/%d", file.fd);
	return file;
}

static void on_capture_error(const struct capture_fault *error, void *user)
{
	struct read_result *result = user;

	*(error->is_damaged ? &result->corruptions : &result->truncations) += 1;
}

static struct read_result read_all(struct capture_options options)
{
	struct read_result result = {0};
	struct capture_batch batch;
	struct capture *capture;

	options.on_fault = on_capture_error;
	options.user = &result;
	assert_int_equal(capture_open(&options, &capture, NULL), 0);
	while (capture_read(capture, &batch)) {
		assert_true(batch.count);
		for (const struct trumpet_frame *frame = batch.frames; batch.count--; frame++)
			add_digest(&result.frames, frame->time_ns, frame->data, frame->captured,
				   frame->length);
	}
	assert_int_equal(capture_get_progress(capture).frame_count, result.frames.count);
	capture_close(capture);
	return result;
}

static struct read_result read_with_capture(const void *bytes, size_t size, const char *filter)
{
	const struct memory_file file = create_memory_file(bytes, size);
	const char *path = file.path;
	const struct read_result result = read_all(
		(struct capture_options){.paths = &path, .path_count = 1, .filter = filter});

	close(file.fd);
	return result;
}

static struct read_result read_with_libpcap(void *bytes, size_t size, const char *filter)
{
	char error[PCAP_ERRBUF_SIZE];
	pcap_t *pcap = pcap_fopen_offline_with_tstamp_precision(fmemopen(bytes, size, "r"),
								PCAP_TSTAMP_PRECISION_NANO, error);
	struct read_result result = {0};
	struct bpf_program program;
	struct pcap_pkthdr *header;
	const u_char *data;
	int rc;

	assert_non_null(pcap);
	assert_int_equal(pcap_compile(pcap, &program, filter ? filter : "", true, 0), 0);
	assert_int_equal(pcap_setfilter(pcap, &program), 0);
	while ((rc = pcap_next_ex(pcap, &header, &data)) == 1)
		add_digest(&result.frames, header->ts.tv_sec * NS_PER_S + header->ts.tv_usec, data,
			   header->caplen, header->len);
	result.truncations = rc == PCAP_ERROR;
	pcap_freecode(&program);
	pcap_close(pcap);
	return result;
}

/* Writing */

static bool is_big_endian;

static void put_uint(struct buffer *out, uint64_t value, int size)
{
	for (int i = 0; i < size; i++)
		buffer_append(out, &(uint8_t){value >> 8 * (is_big_endian ? size - 1 - i : i)}, 1);
}

static void put_random(struct buffer *out, uint32_t size)
{
	static uint8_t noise[2 * MAX_SIZE];

	for (size_t i = noise[0] ? sizeof(noise) : 0; i < sizeof(noise); i++)
		noise[i] = 1 + lrand48() % 4;
	buffer_append(out, noise + lrand48() % MAX_SIZE, size);
}

static uint32_t pick_frame_size(void)
{
	return lrand48() % (lrand48() % 400 ? 200 : MAX_SIZE + 1);
}

/* Times come from a small set, so that they tie and step back. */
static void make_pcap(struct buffer *out, int packets)
{
	put_uint(out, lrand48() % 2 ? 0xa1b2c3d4 : 0xa1b23c4d, 4);
	put_uint(out, 2, 2);
	put_uint(out, 4, 2);
	put_uint(out, 0, 8);
	put_uint(out, MAX_SIZE, 4);
	put_uint(out, DLT_EN10MB, 4);
	for (uint32_t second = 1700000000 + lrand48() % 20; packets--;
	     second += lrand48() % 9 / 8) {
		const uint32_t size = pick_frame_size();

		put_uint(out, second, 4);
		put_uint(out, lrand48() % 3 * 499999, 4);
		put_uint(out, size, 4);
		put_uint(out, size + lrand48() % 2 * 1000, 4);
		put_random(out, size);
	}
}

static void put_block(struct buffer *out, uint32_t type, struct buffer *body)
{
	put_uint(body, 0, (int)(-body->bytes.count % 4));
	put_uint(out, type, 4);
	put_uint(out, body->bytes.count + 12, 4);
	buffer_append(out, buffer_cstr(body), body->bytes.count);
	put_uint(out, body->bytes.count + 12, 4);
	buffer_free(body);
}

static void put_section(struct buffer *out, int interfaces)
{
	static const uint8_t resolutions[] = {3, 6, 9, 10, 0x80 | 10, 0x80 | 30};
	struct buffer body = {0};

	put_uint(&body, 0x1a2b3c4d, 4);
	put_uint(&body, 1, 2);
	put_uint(&body, 0, 2);
	put_uint(&body, UINT64_MAX, 8);
	put_block(out, 0x0a0d0d0a, &body);
	while (interfaces--) {
		put_uint(&body, DLT_EN10MB, 2);
		put_uint(&body, 0, 2);
		put_uint(&body, MAX_SIZE, 4);
		put_uint(&body, 14, 2);
		put_uint(&body, 8, 2);
		put_uint(&body, lrand48() % 2 * 1000, 8);
		put_uint(&body, 9, 2);
		put_uint(&body, 1, 2);
		put_uint(&body, resolutions[lrand48() % sizeof(resolutions)], 1);
		put_block(out, 1, &body);
	}
}

static void make_pcapng(struct buffer *out, int packets)
{
	const int interfaces = 3;
	struct buffer body = {0};

	put_section(out, interfaces);
	while (packets--) {
		const uint32_t size = pick_frame_size();
		const bool is_obsolete = lrand48() % 20 == 0;

		put_uint(&body, lrand48() % interfaces, is_obsolete ? 2 : 4);
		put_uint(&body, 0, is_obsolete ? 2 : 0);
		put_uint(&body, lrand48() % 100, 4);
		put_uint(&body, mrand48(), 4);
		put_uint(&body, size, 4);
		put_uint(&body, size + lrand48() % 2 * 1000, 4);
		put_random(&body, size);
		put_block(out, is_obsolete ? 2 : 6, &body);
		if (lrand48() % 50 == 0) {
			put_random(&body, pick_frame_size());
			put_random(&body, lrand48() % 8 ? 0 : MAX_SIZE);
			put_block(out, 0xbad, &body);
		}
		if (lrand48() % 300 == 0)
			put_section(out, interfaces);
	}
}

static struct buffer make_capture(int round)
{
	struct buffer out = {0};

	srand48(round);
	is_big_endian = round & 1;
	(round & 2 ? make_pcapng : make_pcap)(&out, 1 + (int)(lrand48() % 1500));
	return out;
}

/* Tests */

static void test_reader_matches_libpcap_when_truncated_or_filtered(void **)
{
	const size_t headers = 200;

	for (int round = 0; round < 48; round++) {
		struct buffer file = make_capture(round);
		const char *filter = round & 4 ? "ether[3] < 3 and len > 30" : NULL;
		size_t size = file.bytes.count;

		if (round & 8 && size > headers)
			size = headers + lrand48() % (size - headers);

		struct read_result actual = read_with_capture(file.bytes.items, size, filter);
		struct read_result expected = read_with_libpcap(file.bytes.items, size, filter);

		assert_frames_equal(&actual.frames, &expected.frames, expected.frames.count);
		assert_int_equal(actual.truncations, expected.truncations);
		assert_int_equal(actual.corruptions, 0);
		VECTOR_FREE(&actual.frames);
		VECTOR_FREE(&expected.frames);
		buffer_free(&file);
	}
}

static la_ssize_t on_write(struct archive *, void *out, const void *bytes, size_t size)
{
	buffer_append(out, bytes, size);
	return (la_ssize_t)size;
}

static void put_compressed(struct buffer *out, const char *format, const char *bytes, size_t size)
{
	struct archive *archive = archive_write_new();
	struct archive_entry *entry = archive_entry_new();

	assert_int_equal(archive_write_add_filter_by_name(archive, format), ARCHIVE_OK);
	archive_write_set_filter_option(archive, format, "compression-level", "1");
	archive_write_set_format_raw(archive);
	archive_write_set_bytes_per_block(archive, 0);
	archive_write_open(archive, out, NULL, on_write, NULL);
	archive_entry_set_filetype(entry, AE_IFREG);
	archive_write_header(archive, entry);
	assert_int_equal(archive_write_data(archive, bytes, size), size);
	archive_entry_free(entry);
	archive_write_free(archive);
}

/* A truncated file must yield a non-empty prefix of `frames`, and any other file all of them. */
static void assert_read_result(const struct buffer *compressed, size_t size,
			       const digest_list *frames, unsigned truncations,
			       unsigned corruptions)
{
	struct read_result actual = read_with_capture(compressed->bytes.items, size, NULL);

	assert_true(actual.frames.count);
	assert_frames_equal(&actual.frames, frames,
			    truncations ? actual.frames.count : frames->count);
	assert_int_equal(actual.truncations, truncations);
	assert_int_equal(actual.corruptions, corruptions);
	VECTOR_FREE(&actual.frames);
}

static void test_compressed_file_is_exact_or_reports_its_end(void **)
{
	static const char *const formats[] = {"gzip", "zstd", "xz", "bzip2", "lz4"};
	struct buffer file = {0};

	srand48(1);
	make_pcap(&file, 3000);

	struct read_result plain = read_with_libpcap(file.bytes.items, file.bytes.count, NULL);
	const size_t split = file.bytes.count / 4 * 3;

	for (size_t i = 0; i < ARRAY_SIZE(formats); i++) {
		struct buffer compressed = {0};

		put_compressed(&compressed, formats[i], file.bytes.items, split);
		put_compressed(&compressed, formats[i], file.bytes.items + split,
			       file.bytes.count - split);
		assert_read_result(&compressed, compressed.bytes.count, &plain.frames, 0, 0);
		assert_read_result(&compressed, compressed.bytes.count - 100, &plain.frames, 1, 0);
		buffer_free(&compressed);
	}

	struct buffer compressed = {0};

	put_compressed(&compressed, "gzip", file.bytes.items, file.bytes.count);
	buffer_puts(&compressed, "trailing");
	assert_read_result(&compressed, compressed.bytes.count - 8, &plain.frames, 0, 0);
	assert_read_result(&compressed, compressed.bytes.count, &plain.frames, 0, 1);
	compressed.bytes.items[compressed.bytes.count - 16] ^= 1; /* in the checksum */
	assert_read_result(&compressed, compressed.bytes.count - 8, &plain.frames, 0, 1);
	buffer_free(&compressed);
	VECTOR_FREE(&plain.frames);
	buffer_free(&file);
}

static digest_list merge_reference(const struct read_result *parts, size_t count)
{
	size_t positions[MAX_FILES] = {0};
	digest_list merged = {0};

	for (;;) {
		const struct frame_digest *earliest = NULL;
		size_t best_part = 0;

		for (size_t i = 0; i < count; i++) {
			if (positions[i] < parts[i].frames.count &&
			    (!earliest ||
			     parts[i].frames.items[positions[i]].time_ns < earliest->time_ns)) {
				earliest = &parts[i].frames.items[positions[i]];
				best_part = i;
			}
		}
		if (!earliest)
			return merged;
		assert_true(VECTOR_PUSH(&merged, *earliest));
		positions[best_part]++;
	}
}

static void test_merge_matches_reference(void **)
{
	for (int round = 0; round < 2 * MAX_FILES; round++) {
		const size_t count = 1 + round / 2;
		struct read_result parts[MAX_FILES];
		struct memory_file files[MAX_FILES];
		const char *paths[MAX_FILES];

		srand48(round);
		for (size_t i = 0; i < count; i++) {
			struct buffer bytes = {0};

			make_pcap(&bytes, lrand48() % 5 ? (int)(lrand48() % 700) : 0);
			parts[i] = read_with_libpcap(bytes.bytes.items, bytes.bytes.count, NULL);
			files[i] = create_memory_file(bytes.bytes.items, bytes.bytes.count);
			paths[i] = files[i].path;
			buffer_free(&bytes);
		}

		digest_list expected = merge_reference(parts, count);
		struct read_result actual = read_all((struct capture_options){
			.paths = paths, .path_count = count, .mix_files = round & 1});

		assert_frames_equal(&actual.frames, &expected, expected.count);
		VECTOR_FREE(&actual.frames);
		VECTOR_FREE(&expected);
		for (size_t i = 0; i < count; i++) {
			VECTOR_FREE(&parts[i].frames);
			close(files[i].fd);
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_reader_matches_libpcap_when_truncated_or_filtered),
		cmocka_unit_test(test_compressed_file_is_exact_or_reports_its_end),
		cmocka_unit_test(test_merge_matches_reference),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
