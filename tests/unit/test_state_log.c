/* The state log on real files: truncated, damaged, and while the database is away. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "history/database.h"
#include "server/state_log.h"
#include "server/state_record.h"

enum { RECORD_COUNT = 3, TIMEOUT_MS = 60000, POLL_MS = 10 };

/* The history's thread is not started unless a test does so, which keeps every batch waiting. */
struct testbed {
	struct state_dir state;
	struct history *history;
	struct state_log *log;
	struct buffer entries;
	unsigned loss_count;
};

static void on_log(enum trumpet_log_level, const char *message, void *user)
{
	((struct testbed *)user)->loss_count += strstr(message, "lacks its records") != NULL;
}

static int open_log(struct testbed *bed, uint64_t expected_ns)
{
	const struct history_settings settings = {.keep_ns = NEVER};
	const struct logger logger = {on_log, bed};

	bed->loss_count = 0;
	bed->log = NULL;
	buffer_clear(&bed->entries);
	assert_int_equal(history_open(&bed->state, &settings, logger, &bed->history, NULL), 0);
	return state_log_open(
		&(struct state_log_settings){&bed->state, bed->history, expected_ns, logger},
		&bed->entries, &bed->log, NULL);
}

static void close_log(struct testbed *bed)
{
	history_stop(bed->history);
	state_log_close(bed->log);
	history_free(bed->history);
}

static int set_up(void **state)
{
	struct testbed *bed = *state = calloc(1, sizeof(*bed));
	char path[] = "/tmp/trumpet-XXXXXX";

	return !mkdtemp(path) || state_open_exclusive(&bed->state, path, NULL);
}

static int remove_file(const char *path, const struct stat *, int, struct FTW *)
{
	return remove(path);
}

static int tear_down(void **state)
{
	struct testbed *bed = *state;
	const int rc = nftw(bed->state.path, remove_file, 4, FTW_DEPTH);

	state_close(&bed->state);
	buffer_free(&bed->entries);
	free(bed);
	return rc;
}

/* Commits one row, and `size` bytes of entries. */
static void commit_record(struct testbed *bed, size_t size, bool is_snapshot)
{
	struct buffer entries = {0};

	buffer_put_spaces(&entries, size);
	history_add_gap(bed->history,
			&(struct gap){"web", GAP_DROPS, NS_PER_S, 2 * NS_PER_S, .event_count = 1});
	state_log_commit(bed->log, &entries, is_snapshot);
	buffer_free(&entries);
}

/* Closes the log, once the database has had the queued batches. */
static uint64_t count_stored_rows(struct testbed *bed)
{
	struct database *database;
	uint64_t count;

	assert_int_equal(history_start(bed->history, NULL), 0);
	for (int ms = 0; history_get_status(bed->history).queued_bytes; ms += POLL_MS) {
		assert_true(ms < TIMEOUT_MS);
		usleep(POLL_MS * 1000);
	}
	close_log(bed);
	assert_int_equal(database_open_readonly(&bed->state, &database, NULL), 0);
	assert_int_equal(database_queryf(database, SQL_VISIT(sql_store_u64, &count), NULL,
					 "SELECT count(*) FROM gaps"),
			 0);
	database_close(database);
	return count;
}

static uint64_t get_log_size(const struct testbed *bed)
{
	DIR *directory = opendir(bed->state.path);
	uint64_t size = 0;
	struct stat file;

	assert_non_null(directory);
	for (const struct dirent *entry; directory && (entry = readdir(directory));)
		if (!strncmp(entry->d_name, "log.", 4) &&
		    !fstatat(bed->state.fd, entry->d_name, &file, 0))
			size += file.st_size;
	if (directory)
		closedir(directory);
	return size;
}

static void test_invalid_record_ends_the_log(void **state)
{
	struct testbed *bed = *state;
	uint64_t ends[RECORD_COUNT + 1] = {0}, times_ns[RECORD_COUNT + 1] = {0};
	struct buffer file = {0};

	assert_int_equal(open_log(bed, 0), 0);
	for (size_t i = 1; i <= RECORD_COUNT; i++) {
		commit_record(bed, 1, i == 1);
		ends[i] = get_log_size(bed);
		times_ns[i] = state_log_get_time(bed->log);
	}
	close_log(bed);
	assert_int_equal(state_read(&bed->state, "log.1", &file, NULL), 0);

	for (size_t offset = 0, valid_count = 0; offset < file.bytes.count; offset++) {
		valid_count += offset == ends[valid_count + 1];
		/* A kill truncates a record that was not committed, while damage hits one that was.
		 */
		for (int is_damaged = 0; is_damaged < 2; is_damaged++) {
			file.bytes.items[offset] ^= (char)(is_damaged << offset % 8);
			assert_int_equal(state_write(&bed->state, "log.1", file.bytes.items,
						     is_damaged ? file.bytes.count : offset, NULL),
					 0);
			file.bytes.items[offset] ^= (char)(is_damaged << offset % 8);
			assert_int_equal(
				open_log(bed, times_ns[is_damaged ? RECORD_COUNT : valid_count]),
				0);
			assert_int_equal(bed->entries.bytes.count, valid_count);
			assert_int_equal(bed->loss_count, is_damaged);
			assert_int_equal(get_log_size(bed), ends[valid_count]);
			close_log(bed);
		}
	}
	buffer_free(&file);
}

static void test_damage_in_an_older_file_is_reported_once(void **state)
{
	struct testbed *bed = *state;
	char path[PATH_MAX];

	assert_int_equal(open_log(bed, 0), 0);
	commit_record(bed, 1, true);
	commit_record(bed, 1, false);

	const uint64_t size = get_log_size(bed);

	commit_record(bed, 7, true);
	close_log(bed);
	assert_int_equal(truncate(state_get_path(&bed->state, "log.1", path), (off_t)size - 1), 0);
	assert_int_equal(open_log(bed, 0), 0);
	assert_true(bed->loss_count == 1 && bed->entries.bytes.count == 7);
	close_log(bed);
	assert_int_equal(open_log(bed, 0), 0);
	assert_int_equal(bed->loss_count, 0);
	assert_int_equal(count_stored_rows(bed), 2);
}

static void test_waiting_batches_do_not_retain_old_checkpoints(void **state)
{
	enum { FILE_COUNT = 8, SNAPSHOT_BYTES = 100000 };
	struct testbed *bed = *state;

	assert_int_equal(open_log(bed, 0), 0);
	for (size_t i = 0; i < FILE_COUNT; i++)
		commit_record(bed, SNAPSHOT_BYTES, true);
	for (int ms = 0; get_log_size(bed) > 2 * SNAPSHOT_BYTES; ms += POLL_MS) {
		assert_true(ms < TIMEOUT_MS);
		usleep(POLL_MS * 1000);
	}
	close_log(bed);
	for (int start_count = 0; start_count < 2; start_count++) {
		assert_int_equal(open_log(bed, 0), 0);
		assert_true(!bed->loss_count && bed->entries.bytes.count == SNAPSHOT_BYTES);
		assert_int_equal(count_stored_rows(bed), FILE_COUNT);
	}
}

static void test_newer_version_is_refused_untouched(void **state)
{
	enum { VERSION_OFFSET = 16 };
	struct testbed *bed = *state;
	struct buffer record = {0};

	state_record_begin(&record, 1, wire_reader_init("", 0));
	record.bytes.items[VERSION_OFFSET]++;
	state_record_end(&record, 0);
	assert_int_equal(
		state_write(&bed->state, "log.1", record.bytes.items, record.bytes.count, NULL), 0);
	assert_int_equal(open_log(bed, 0), -EPROTO);
	close_log(bed);
	assert_int_equal(get_log_size(bed), record.bytes.count);
	buffer_free(&record);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
	const struct CMUnitTest tests[] = {
		TEST(test_invalid_record_ends_the_log),
		TEST(test_damage_in_an_older_file_is_reported_once),
		TEST(test_waiting_batches_do_not_retain_old_checkpoints),
		TEST(test_newer_version_is_refused_untouched),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
