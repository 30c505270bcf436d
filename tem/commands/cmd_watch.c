/* `tem watch`, which reconnects and resumes. server/watch.h describes the stream. */
#include "commands/commands.h"

#include <errno.h>
#include <poll.h>

#include "commands/client.h"
#include "server/watch.h"
#include "util/map.h"

enum { MIN_RETRY_DELAY_MS = 50, MAX_RETRY_DELAY_MS = 2000, MAX_SEEN_RECORDS = 1 << 21 };

struct watch_client {
	struct client_settings client;
	struct watch_settings request;

	bool is_subscribed; /* on this connection */
	bool has_resume_time;
	uint64_t resume_ms;
	/* The records that were printed and that a resumed stream may repeat, oldest first. */
	VECTOR(struct record_id) seen;
	size_t first_seen_index;
	struct map seen_hashes; /* an item is the hash itself, which is made non-zero */
	struct record_id next_id;
	bool has_next_id;
};

static void *make_item(uint64_t hash)
{
	return (void *)(uintptr_t)(hash ?: 2); /* NOLINT(performance-no-int-to-ptr) */
}

static bool is_same_item(const void *item, const void *key)
{
	return item == key;
}

static uint64_t get_slot_hash(uint64_t hash)
{
	return hash >> 1; /* the lowest bit is constant */
}

/* Forgetting a record raises the resume time past it, so that it is not replayed. */
static void expire_records(struct watch_client *watch)
{
	for (; watch->first_seen_index < watch->seen.count; watch->first_seen_index++) {
		const struct record_id id = watch->seen.items[watch->first_seen_index];

		if (id.time_ms >= watch->resume_ms && watch->seen_hashes.count <= MAX_SEEN_RECORDS)
			break;
		watch->resume_ms = max_u64(watch->resume_ms, id.time_ms + 1);
		map_remove(&watch->seen_hashes, get_slot_hash(id.hash), make_item(id.hash));
	}
	if (watch->first_seen_index > watch->seen.count / 2) {
		watch->seen.count -= watch->first_seen_index;
		memmove(watch->seen.items, watch->seen.items + watch->first_seen_index,
			watch->seen.count * sizeof(*watch->seen.items));
		watch->first_seen_index = 0;
	}
}

/* Returns false for a duplicate. If memory runs out, a later duplicate is printed. */
static bool remember_record(struct watch_client *watch, struct record_id id)
{
	const uint64_t slot_hash = get_slot_hash(id.hash);

	if (map_find(&watch->seen_hashes, slot_hash, is_same_item, make_item(id.hash)))
		return false;
	if (VECTOR_PUSH(&watch->seen, id) &&
	    !map_add(&watch->seen_hashes, slot_hash, make_item(id.hash)))
		watch->seen.count--;
	expire_records(watch);
	return true;
}

static bool filter_message(void *user, enum message_kind kind, const char *bytes, size_t size)
{
	struct watch_client *watch = user;
	uint64_t resume_ms;

	if (kind == MESSAGE_RESUME_TIME && size == sizeof(resume_ms)) {
		memcpy(&resume_ms, bytes, size);
		watch->resume_ms = max_u64(watch->resume_ms, resume_ms);
		watch->has_resume_time = watch->is_subscribed = true;
		expire_records(watch);
	} else if (kind == MESSAGE_RECORD_ID && size == sizeof(watch->next_id)) {
		memcpy(&watch->next_id, bytes, size);
		watch->has_next_id = true;
	} else if (kind == MESSAGE_OUTPUT && watch->has_next_id) {
		watch->has_next_id = false;
		return remember_record(watch, watch->next_id);
	}
	return true;
}

static int follow_stream(struct watch_client *watch, const struct cli_operands *events,
			 struct trumpet_error *error)
{
	SCOPED_BUFFER since = {0};

	buffer_printf(&since, "since=%s", TIME_TEXT(watch->resume_ms * NS_PER_MS));

	const struct client_request request = {
		(const char *const *)events->items,
		(size_t)events->count,
		.is_streaming = true,
		.options = watch_options,
		.last_option = watch->has_resume_time ? buffer_cstr(&since) : NULL,
		.filter = filter_message,
		.user = watch};

	watch->is_subscribed = watch->has_next_id = false;
	return client_exchange(&watch->client, &request, error);
}

static int run_watch(void *user, const struct cli_operands *events)
{
	struct watch_client *watch = user;
	struct trumpet_error error, previous_error = {""};
	int rc, delay_ms = MIN_RETRY_DELAY_MS;

	/* A first attempt that fails is an error, and so is a request that is refused. */
	while ((rc = follow_stream(watch, events, &error)) && watch->has_resume_time &&
	       rc != -EINVAL && rc != -EACCES) {
		if (watch->is_subscribed || strcmp(error.message, previous_error.message) != 0)
			cli_print_message("%s; reconnecting", error.message);
		previous_error = error;
		delay_ms = watch->is_subscribed
				   ? MIN_RETRY_DELAY_MS
				   : (int)min_u64(2 * (uint64_t)delay_ms, MAX_RETRY_DELAY_MS);
		poll(NULL, 0, delay_ms); /* a stop signal ends it, and the next attempt returns 0 */
	}
	return cli_report_error(rc, &error);
}

const struct cli_command watch_command = {
	.name = "watch",
	.usage = "[OPTION]... [NAME]...",
	.summary = "Show incidents as they happen, or with --json every firing",
	.details = "With names, it shows only those events. If it loses the controller, it\n"
		   "reconnects and shows what it missed, from the history.",
	.example = "tem watch\ntem watch --json heavy_flow | jq .values\n"
		   "tem watch --incidents --json --since 1h",
	.options = {{watch_options, offsetof(struct watch_client, request)},
		    {client_options, offsetof(struct watch_client, client)}},
	.settings = &(struct watch_client){},
	.max_operands = INT_MAX,
	.run = run_watch,
};
