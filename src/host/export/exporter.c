#include "host/export/exporter.h"

#include <errno.h>
#include <inttypes.h>

#include "datapath/packet_log.h"
#include "host/host_inventory.h"

constexpr uint64_t DEFAULT_ACTIVE_TIMEOUT_NS = 60 * NS_PER_S;
constexpr uint64_t DEFAULT_IDLE_TIMEOUT_NS = 15 * NS_PER_S;
constexpr size_t DEFAULT_FLOW_MEMORY = 256 << 20;

/* The wait after a run that left work, after one that read many entries, and after any other. */
constexpr uint64_t BACKLOG_WAIT_NS = 20 * NS_PER_US;
constexpr uint64_t BUSY_WAIT_NS = NS_PER_MS;

enum {
	REPLAY_LOG_ENTRIES = 512, /* they stay in the cache */
	LOG_MEMORY_DIVISOR = 4,	  /* of a core's memory, for a live log */
	CHUNK_ENTRIES = 512,	  /* from one log, before the earliest is chosen again */
	/* Work is counted in log entries. */
	WORK_PER_RUN = 16384,
	WORK_PER_TIMER = 32,
};

struct log_reader {
	struct packet_log log;
	uint32_t *meters_by_slot, *vectors_by_slot;
	size_t mapped_bytes;
	uint64_t reported_lost_count;
	bool is_closed;
	struct log_reader *next;
};

struct exporter {
	struct exporter_settings settings;
	struct host *host;
	bool is_replay, has_flows;
	struct event_file event_file;
	struct measure selection;
	struct log_reader *readers;
	struct flow_cache flows;
	struct vector_cache vectors;

	uint64_t watermark_ns; /* the logs have every packet before it */
	uint64_t tick_ns;      /* the length of a listing's interval, or else of a timer tick */
	uint64_t tick_end_ns;
	uint64_t reported_lost_count; /* apart from the readers' */
	uint64_t listed_lost_count;   /* flows.lost_count at the last listing */
	struct partial_range partial; /* for a listing */
};

/* Logs */

static void free_reader(struct log_reader *reader)
{
	pages_unmap(reader, reader->mapped_bytes);
}

static void drain_replay_log(void *exporter);

bool exporter_create_log(struct exporter *exporter, struct trumpet_core *core)
{
	const size_t live_count =
		core->settings.memory / LOG_MEMORY_DIVISOR / sizeof(struct log_entry);
	const size_t entry_count = exporter->is_replay
					   ? REPLAY_LOG_ENTRIES
					   : (size_t)1 << (63 - __builtin_clzll(live_count));
	const size_t slot_count = flow_table_count_slots(core->flows.home_count);
	const size_t size = sizeof(struct log_reader) + entry_count * sizeof(struct log_entry) +
			    2 * slot_count * sizeof(uint32_t);
	struct log_reader *reader = pages_map(size, core->settings.paging);

	if (!reader)
		return false;
	reader->log.entries = (struct log_entry *)(reader + 1);
	reader->log.mask = entry_count - 1;
	reader->log.selection = &exporter->selection;
	reader->log.drain = exporter->is_replay ? drain_replay_log : NULL;
	reader->log.owner = exporter;
	reader->meters_by_slot = (uint32_t *)(reader->log.entries + entry_count);
	reader->vectors_by_slot = reader->meters_by_slot + slot_count;
	reader->mapped_bytes = size;
	core->log = &reader->log;
	return true;
}

void exporter_open_log(struct exporter *exporter, struct packet_log *log)
{
	struct log_reader *reader = (struct log_reader *)log;

	reader->next = exporter->readers;
	exporter->readers = reader;
}

void exporter_close_log(struct packet_log *log)
{
	((struct log_reader *)log)->is_closed = true;
}

/* The reader's first unread entry, or NULL. */
static const struct log_entry *peek_entry(const struct log_reader *reader)
{
	const struct packet_log *log = &reader->log;
	const uint64_t tail = counter_get(&log->tail);

	return tail == atomic_load_explicit(&log->head, memory_order_acquire)
		       ? NULL
		       : &log->entries[tail & log->mask];
}

static uint64_t get_entry_time(const struct log_entry *entry)
{
	return min_u64(entry->packet.time_ns, NEVER - 1);
}

/* Returns the reader whose first unread entry is the earliest, or NULL. */
static struct log_reader *find_earliest_reader(const struct exporter *exporter, uint64_t *time_ns)
{
	struct log_reader *earliest = NULL;

	for (struct log_reader *reader = exporter->readers; reader; reader = reader->next) {
		const struct log_entry *entry = peek_entry(reader);

		if (entry && (!earliest || get_entry_time(entry) < *time_ns)) {
			earliest = reader;
			*time_ns = get_entry_time(entry);
		}
	}
	return earliest;
}

/* Reads some consecutive entries of the current tick, and returns their count. */
static size_t read_entries(struct exporter *exporter, struct log_reader *reader)
{
	struct packet_log *log = &reader->log;
	const uint64_t tail = counter_get(&log->tail);
	const struct log_entry *entries = &log->entries[tail & log->mask];
	const size_t max_count =
		min_u64(atomic_load_explicit(&log->head, memory_order_acquire) - tail,
			min_u64(log->mask + 1 - (tail & log->mask), CHUNK_ENTRIES));
	size_t count = 1;

	while (count < max_count && entries[count].packet.time_ns < exporter->tick_end_ns)
		count++;
	if (exporter->settings.on_record)
		exporter->flows.inventory =
			host_get_inventory(exporter->host, get_entry_time(entries));
	if (exporter->has_flows)
		flow_cache_add(&exporter->flows, entries, count, reader->meters_by_slot);
	if (exporter->settings.on_vector)
		vector_cache_add(&exporter->vectors, entries, count, reader->vectors_by_slot);
	atomic_store_explicit(&log->tail, tail + count, memory_order_release);
	return count;
}

/* Ticks */

/* Also frees the logs that are closed and have been read. */
static void report_losses(struct exporter *exporter)
{
	uint64_t counters[COUNTER_COUNT];

	host_get_counters(exporter->host, counters);

	const uint64_t total = counters[COUNTER_MISSED] + counters[COUNTER_SHED] +
			       counters[COUNTER_JOURNAL_FULL] + counters[COUNTER_CLOCK] +
			       exporter->flows.lost_count;
	uint64_t log_lost_count = 0;

	for (struct log_reader **link = &exporter->readers, *reader; (reader = *link);) {
		const uint64_t lost_count = counter_get(&reader->log.lost_count);

		log_lost_count += lost_count - reader->reported_lost_count;
		reader->reported_lost_count = lost_count;
		if (reader->is_closed && !peek_entry(reader)) {
			*link = reader->next;
			free_reader(reader);
		} else {
			link = &reader->next;
		}
	}
	/* A log loses its newest entries, which may be of a later interval. */
	if (log_lost_count)
		partial_range_extend(&exporter->partial, exporter->tick_end_ns - exporter->tick_ns,
				     host_get_time(exporter->host));

	const uint64_t new_count = log_lost_count + total - exporter->reported_lost_count;

	exporter->reported_lost_count = total;
	if (new_count && exporter->settings.on_loss)
		exporter->settings.on_loss(exporter->settings.user, new_count);
}

static void deliver_listing(struct exporter *exporter)
{
	const uint64_t start_ns = exporter->tick_end_ns - exporter->tick_ns;
	struct partial_range *partial = &exporter->partial;
	struct flow_cache *flows = &exporter->flows;

	if (flows->used_count) {
		exporter->settings.on_listing(
			exporter->settings.user, flows, start_ns,
			(partial->first_ns && partial->first_ns < exporter->tick_end_ns &&
			 partial->last_ns >= start_ns) ||
				flows->has_lost_samples ||
				flows->lost_count != exporter->listed_lost_count);
		exporter->listed_lost_count = flows->lost_count;
		flow_cache_clear(flows);
	}
	if (partial->last_ns < exporter->tick_end_ns)
		*partial = (struct partial_range){0};
}

static void flush_output(const struct exporter *exporter, uint64_t now_ns)
{
	if (exporter->settings.on_flush)
		exporter->settings.on_flush(exporter->settings.user, now_ns);
}

/* Works toward the tick of `time_ns`, and returns the work done. It is there if that is less. */
static size_t advance_tick(struct exporter *exporter, uint64_t time_ns, size_t max_work)
{
	const size_t max_count = max_work / WORK_PER_TIMER + 1;
	size_t count = 0;

	if (exporter->settings.on_record)
		count += flow_cache_expire(&exporter->flows, time_ns, max_count);
	if (exporter->settings.on_vector)
		count += vector_cache_expire(&exporter->vectors, time_ns, max_count - count);
	if (count == max_count)
		return max_work;
	report_losses(exporter);
	if (exporter->settings.on_listing)
		deliver_listing(exporter);
	flush_output(exporter, time_ns);
	exporter->tick_end_ns = next_multiple(time_ns, exporter->tick_ns);
	return count * WORK_PER_TIMER;
}

/* Reads the logs in order of time, and returns the work done. */
static size_t read_logs(struct exporter *exporter, size_t max_work)
{
	size_t work = 0;

	while (work < max_work) {
		uint64_t time_ns = exporter->watermark_ns;
		struct log_reader *reader = find_earliest_reader(exporter, &time_ns);

		/* Another core may yet log packets of a listing's interval. */
		if (time_ns >= exporter->tick_end_ns && exporter->settings.on_listing &&
		    !exporter->is_replay &&
		    (time_ns = min_u64(time_ns, exporter->watermark_ns)) < exporter->tick_end_ns)
			break;
		if (time_ns >= exporter->tick_end_ns)
			work += advance_tick(exporter, time_ns, max_work - work);
		else if (reader)
			work += read_entries(exporter, reader);
		else
			break;
	}
	return work;
}

static void drain_replay_log(void *exporter)
{
	read_logs(exporter, NEVER);
}

uint64_t exporter_run(struct exporter *exporter)
{
	const size_t work = read_logs(exporter, WORK_PER_RUN);

	return work >= WORK_PER_RUN	   ? BACKLOG_WAIT_NS
	       : work >= WORK_PER_RUN / 32 ? BUSY_WAIT_NS
					   : NEVER;
}

void exporter_finish(struct exporter *exporter)
{
	exporter->is_replay = true; /* no core is left to wait for */
	read_logs(exporter, NEVER);
	report_losses(exporter);
	if (exporter->settings.on_listing)
		deliver_listing(exporter);
	if (exporter->settings.on_record)
		flow_cache_finish(&exporter->flows);
	if (exporter->settings.on_vector)
		vector_cache_expire(&exporter->vectors, UINT64_MAX, SIZE_MAX);
	flush_output(exporter, exporter->watermark_ns);
}

/* The host's callbacks */

static bool on_window(void *user, const struct window *window)
{
	if (window->partial)
		partial_range_extend(&((struct exporter *)user)->partial, window->start_ns,
				     window->end_ns - 1);
	return false;
}

static void on_watermark(void *user, uint64_t watermark_ns)
{
	struct exporter *exporter = user;

	exporter->watermark_ns = watermark_ns;
	if (exporter->is_replay)
		read_logs(exporter, NEVER);
}

/* The trigger's windows and the host's counters show the gaps. */
static void on_gap(void *, enum gap_cause, uint64_t, uint64_t)
{
}

/* Opening and closing */

/* The event's values serve only to make the cores track the variables that the log has. */
static int parse_event(struct exporter *exporter, struct trumpet_error *error)
{
	const struct exporter_settings *settings = &exporter->settings;
	SCOPED_BUFFER text = {0};

	buffer_printf(&text, "event export at source every %" PRIu64 "ms show count()%s%s",
		      (settings->interval_ns ?: NS_PER_S) / NS_PER_MS,
		      exporter->has_flows ? ", count(is_lost), count(rtt)" : "",
		      settings->on_listing ? ", count(gap), sum(volume)" : "");
	if (settings->filter)
		buffer_printf(&text, "\nwhere %s", settings->filter);
	if (text.failed)
		return error_no_memory(error);

	const int rc = event_file_parse(text.bytes.items, text.bytes.count, "the built-in event",
					&exporter->event_file, error);

	if (rc)
		return rc;

	const struct event_def *event = exporter->event_file.events[0];

	if (exporter->event_file.count > 1 || event->when || event->per.fields ||
	    event->action_count)
		return error_set(error, EINVAL,
				 "'%s' is more than a filter; give only what follows `where`",
				 settings->filter);
	return 0;
}

static int add_trigger(struct exporter *exporter, bool by_owner, struct trumpet_error *error)
{
	const struct window_handler handler = {on_window, exporter, .by_owner = by_owner,
					       .logs_packets = true};
	struct trigger *trigger =
		host_add_trigger(exporter->host, exporter->event_file.events[0], &handler);

	if (!trigger)
		return error_no_memory(error);
	/* The first measure of any event counts its packets. */
	exporter->selection = trigger_get_schema(trigger)->measures[0];

	int rc = 0;

	if (exporter->selection.sources == FROM_ACK && !exporter->settings.on_listing)
		rc = error_set(error, EINVAL,
			       "the filter '%s' cannot select packets to export: rtt and rwnd are "
			       "known only at a later ACK",
			       exporter->settings.filter);
	else if (host_commit(exporter->host, 0))
		rc = error_no_memory(error);
	if (rc)
		host_remove_trigger(exporter->host, trigger);
	return rc;
}

static void free_memory(struct exporter *exporter)
{
	for (struct log_reader *next; exporter->readers; exporter->readers = next) {
		next = exporter->readers->next;
		free_reader(exporter->readers);
	}
	flow_cache_free(&exporter->flows);
	vector_cache_free(&exporter->vectors);
	event_file_free(&exporter->event_file);
	free(exporter);
}

int exporter_new(struct host *host, const struct trumpet_options *options,
		 const struct exporter_settings *settings, struct exporter **created,
		 struct trumpet_error *error)
{
	const struct flow_cache_settings flow_settings = {
		settings->flow_memory ?: DEFAULT_FLOW_MEMORY,
		settings->active_timeout_ns ?: DEFAULT_ACTIVE_TIMEOUT_NS,
		settings->idle_timeout_ns ?: DEFAULT_IDLE_TIMEOUT_NS, settings->on_record,
		settings->user};
	struct exporter *exporter = malloc(sizeof(*exporter));

	if (!exporter)
		return error_no_memory(error);
	*exporter = (struct exporter){
		*settings,
		host,
		.is_replay = options->replay,
		.has_flows = settings->on_record || settings->on_listing,
		.tick_ns =
			settings->on_listing ? settings->interval_ns ?: NEVER : FLOW_TIMER_TICK_NS,
	};
	exporter->tick_end_ns = exporter->tick_ns;

	int rc = parse_event(exporter, error);

	if (!rc && ((exporter->has_flows && !flow_cache_init(&exporter->flows, &flow_settings)) ||
		    (settings->on_vector &&
		     !vector_cache_init(&exporter->vectors, settings->on_vector, settings->user))))
		rc = error_no_memory(error);
	if (rc || (rc = add_trigger(exporter, options->controller != NULL, error))) {
		free_memory(exporter);
		return rc;
	}
	host_add_listener(host, &(struct host_listener){.on_watermark = on_watermark,
							.on_gap = on_gap,
							.user = exporter});
	*created = exporter;
	return 0;
}

void exporter_free(struct exporter *exporter)
{
	if (!exporter)
		return;
	if (exporter->settings.free_user)
		exporter->settings.free_user(exporter->settings.user);
	free_memory(exporter);
}
