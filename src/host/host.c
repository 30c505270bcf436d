/* Opens and closes a host's cores, and computes the watermark up to which windows can end. */
#include <errno.h>

#include "host/host_state.h"

/* Windows wait this long, in the other cores' packet time, for a core that has stopped polling. */
constexpr uint64_t STALL_TIMEOUT_NS = 100 * NS_PER_MS;

enum { BUSY_DIVISOR = 64 }; /* a stats ring is busy above 1 / this of its capacity */
enum { DEFAULT_BURST_PACKETS = 4, DEFAULT_BURST_GAP_NS = 100000 };

int host_settings_init(const struct trumpet_options *options, struct host_settings *settings,
		       struct trumpet_error *error)
{
	if (options->core_memory && options->core_memory < MIN_CORE_MEMORY)
		return error_set(error, EINVAL, "a core needs at least 1 MiB of memory");
	if (options->burst_packets > MAX_BURST_PACKETS)
		return error_set(error, EINVAL, "a burst can start at packet %d at the latest",
				 MAX_BURST_PACKETS);
	settings->core_memory = options->core_memory;
	settings->group_memory = options->group_memory;
	settings->burst_packets = options->burst_packets;
	settings->burst_gap_ns = options->burst_gap_ns;
	settings->dedup = options->dedup;
	return tunnel_settings_init(&settings->tunnels, options, error);
}

struct host *host_new(const struct host_settings *settings)
{
	struct host *host = calloc(1, sizeof(*host));

	if (!host)
		return NULL;
	host->settings = *settings;
	host->final_ns = NEVER;
	TAILQ_INIT(&host->triggers);
	if (host_commit(host, 0) == 0)
		return host;
	host_free(host);
	return NULL;
}

void host_set_name(struct host *host, const char *name)
{
	if (!*host->name)
		snprintf(host->name, sizeof(host->name), "%s", name);
}

static void free_reader(struct host *host, struct core_reader *reader)
{
	struct trumpet_core *core = reader->core;

	plan_ref_free(host, reader->plan_ref);
	plan_ref_free(host, (struct plan_ref *)atomic_load(&core->shared.pending_plan));
	core_reader_drop_classes(reader);
	inventory_offer_free(&reader->inventory);
	for (enum accum_kind kind = 0; kind < ACCUM_KINDS; kind++)
		free(reader->fanouts[kind]);
	core_free(core);
	free(reader);
}

void host_free(struct host *host)
{
	if (!host)
		return;
	host->listener_count = 0; /* they are freed first, and the rings may still hold gaps */
	for (size_t i = 0; i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];

		/* The plans that the core has adopted are referenced only from its stats ring. */
		reader->head = stats_ring_get_head(&reader->core->stats);
		while (core_reader_read(host, reader) != NEVER)
			core_reader_read_timed(host, reader);
		free_reader(host, reader);
	}
	VECTOR_FREE(&host->readers);
	for (uint32_t i = 0; i < host->bus.ring_count; i++)
		pages_unmap(host->bus.rings[i], sizeof(struct msg_ring));
	triggers_free(host);
	windows_free(host);
	host_inventory_free(&host->inventory);
	bound_filter_free(&host->filter);
	for (struct hot_page *next; host->hot_pages; host->hot_pages = next) {
		next = host->hot_pages->next;
		free(host->hot_pages);
	}
	transaction_table_free(host->transactions);
	free(host);
}

void host_add_listener(struct host *host, const struct host_listener *listener)
{
	host->listeners[host->listener_count++] = *listener;
	host_set_shed_bytes(host, host->shed_bytes);
}

static void configure_core(const struct host *host, struct core_shared *shared)
{
	bool learns = false;

	for (size_t i = 0; i < host->listener_count; i++)
		learns |= host->listeners[i].on_source_seen != NULL;
	shared->learns_sources = learns;
	shared->shed_bytes = host->shed_bytes;
}

void host_set_shed_bytes(struct host *host, uint32_t bytes)
{
	host->shed_bytes = bytes;
	for (size_t i = 0; i < host->readers.count; i++)
		configure_core(host, &host->readers.items[i]->core->shared);
}

/* Cores */

static void gather_for_core(void *host)
{
	host_gather(host);
}

static enum paging get_paging(const struct host_settings *settings)
{
	return settings->lazy_paging ? PAGES_SMALL : settings->replay ? PAGES_HUGE : PAGES_RESIDENT;
}

struct trumpet_core *host_create_core(struct host *host)
{
	const struct host_settings *settings = &host->settings;

	return core_new(&(struct core_settings){
		.memory = settings->core_memory ?: DEFAULT_CORE_MEMORY,
		.paging = get_paging(settings),
		.burst_rule = {settings->burst_packets ?: DEFAULT_BURST_PACKETS,
			       (settings->burst_gap_ns ?: DEFAULT_BURST_GAP_NS) + UINT64_C(1)},
		.tunnels = settings->tunnels,
		.dedup = settings->dedup,
		.read_clock_ns = settings->read_clock_ns,
		.gather = settings->replay ? gather_for_core : NULL,
		.owner = host,
	});
}

void *host_get_core_user(const struct trumpet_core *core)
{
	return ((const struct host *)core->settings.owner)->settings.user;
}

static struct msg_ring *get_unused_ring(struct host *host)
{
	struct msg_bus *bus = &host->bus;
	const uint32_t count = bus->ring_count;

	for (uint32_t i = 0; i < count; i++)
		if (!bus->rings[i]->in_use)
			return bus->rings[i];
	bus->rings[count] = pages_map(sizeof(struct msg_ring), get_paging(&host->settings));
	bus->ring_count = count + (bus->rings[count] != NULL);
	return bus->rings[count];
}

int host_open_core(struct host *host, struct trumpet_core *core, struct trumpet_error *error)
{
	const uint32_t max_cores = host->settings.replay ? 1 : MAX_CORES;

	if (host->bus.core_count == max_cores) {
		core_free(core);
		return error_set(error, ENOSPC, "this monitor can have at most %u core%s",
				 max_cores, max_cores == 1 ? "" : "s");
	}

	struct core_reader *reader = calloc(1, sizeof(*reader));
	if (!reader) {
		core_free(core);
		return error_no_memory(error);
	}
	*reader = (struct core_reader){.core = core,
				       .head = stats_ring_get_head(&core->stats),
				       .tail = stats_ring_get_head(&core->stats),
				       .now_ns = host->now_ns};
	core->endpoint.bus = &host->bus;
	core->endpoint.own_ring = get_unused_ring(host);

	bool ok = core->endpoint.own_ring;

	for (enum accum_kind kind = 0; ok && kind < ACCUM_KINDS; kind++)
		ok = (reader->fanouts[kind] = aligned_alloc(
			      CACHE_LINE, core->classes.capacity * sizeof(struct fanout)));
	if (!ok || !core_reader_offer_plan(host, reader) ||
	    !core_reader_offer_inventory(host, reader) || !VECTOR_PUSH(&host->readers, reader)) {
		free_reader(host, reader);
		return error_no_memory(error);
	}
	msg_bus_skip(&core->endpoint);
	configure_core(host, &core->shared);
	core->endpoint.own_ring->in_use = true;
	host->bus.core_count++;
	return 0;
}

static void close_reader(struct host *host, struct core_reader *reader)
{
	uint64_t values[COUNTER_COUNT] = {0};

	trumpet_core_pause(reader->core);
	core_sum_counters(reader->core, values);
	for (enum counter_id counter = 0; counter < COUNTER_COUNT; counter++)
		host->counters[counter] += counter_describe(counter).gauge ? 0 : values[counter];
	reader->core->endpoint.own_ring->in_use = false;
	reader->closed = true;
	host->closed_core_version = host->version_count;
	host->bus.core_count--;
}

void host_close_core(struct host *host, struct trumpet_core *core)
{
	for (size_t i = 0; i < host->readers.count; i++)
		if (host->readers.items[i]->core == core)
			close_reader(host, host->readers.items[i]);
}

void host_get_counters(const struct host *host, uint64_t values[COUNTER_COUNT])
{
	uint64_t shed_bytes = 0;

	memcpy(values, host->counters, sizeof(host->counters));
	for (size_t i = 0; i < host->readers.count; i++) {
		const struct core_reader *reader = host->readers.items[i];

		if (reader->closed)
			continue;
		core_sum_counters(reader->core, values);
		shed_bytes = max_u64(shed_bytes,
				     counter_get(&reader->core->counters[COUNTER_SHED_BYTES]));
	}
	values[COUNTER_SHED_BYTES] = shed_bytes;
	values[COUNTER_CORES] = host->bus.core_count;
}

bool host_has_seen_range(const struct host *host, struct value_range range, uint16_t first_version)
{
	enum { MAX_TESTED_ADDRESSES = 256 };

	if (range.high - range.low >= MAX_TESTED_ADDRESSES ||
	    (uint16_t)(host->version_count - first_version) >=
		    host->version_count - host->closed_core_version)
		return true;
	for (size_t i = 0; i < host->readers.count; i++)
		for (u128 offset = 0; offset <= range.high - range.low; offset++)
			if (core_has_seen_address(host->readers.items[i]->core, range.low + offset,
						  first_version, host_get_plan_version(host)))
				return true;
	return false;
}

void host_for_each_recorder(struct host *host, void (*visit)(void *user, struct recorder *recorder),
			    void *user)
{
	for (size_t i = 0; i < host->readers.count; i++)
		visit(user, &host->readers.items[i]->core->recorder);
}

/* Gathering */

static uint64_t load_acquire(const _Atomic uint64_t *value)
{
	return atomic_load_explicit(value, memory_order_acquire);
}

uint64_t host_get_time(const struct host *host)
{
	uint64_t now_ns = host->now_ns;

	for (size_t i = 0; i < host->readers.count; i++)
		now_ns = max_u64(now_ns,
				 load_acquire(&host->readers.items[i]->core->shared.stats.now_ns));
	return now_ns;
}

uint64_t host_get_first_time(const struct host *host)
{
	return host->first_ns;
}

static bool is_stalled(const struct host *host, const struct core_reader *reader)
{
	return reader->now_ns + STALL_TIMEOUT_NS < host->now_ns;
}

bool host_is_plan_adopted(const struct host *host)
{
	for (size_t i = 0; i < host->readers.count; i++) {
		const struct core_reader *reader = host->readers.items[i];
		const struct core_shared *shared = &reader->core->shared;

		if (atomic_load(&shared->pending_plan) && load_acquire(&shared->stats.now_ns) &&
		    !atomic_load(&shared->paused) && !is_stalled(host, reader))
			return false;
	}
	return true;
}

/*
 * Samples the cores' times. One that has not run yet gets the time at which it was opened, or else
 * the first time of any core.
 */
static void read_times(struct host *host)
{
	uint64_t first_ns = NEVER;

	for (size_t i = 0; i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];
		const struct core_shared *shared = &reader->core->shared;

		reader->paused = atomic_load_explicit(&shared->paused, memory_order_acquire);
		reader->now_ns = load_acquire(&shared->stats.now_ns) ?: reader->now_ns;
		host->now_ns = max_u64(host->now_ns, reader->now_ns);
		first_ns = min_u64(first_ns, load_acquire(&shared->first_ns) ?: NEVER);
	}
	if (host->delivered_ns || !host->now_ns)
		return;
	windows_start(host, first_ns);
	for (size_t i = 0; i < host->readers.count; i++)
		host->readers.items[i]->now_ns = host->readers.items[i]->now_ns ?: first_ns;
}

/* Whether the unread records of any core exceed 1 / `divisor` of its ring. */
static bool is_fuller_than(const struct host *host, unsigned divisor)
{
	for (size_t i = 0; i < host->readers.count; i++) {
		const struct core_reader *reader = host->readers.items[i];

		if (reader->head - reader->tail > reader->core->shared.stats.buffer.mask / divisor)
			return true;
	}
	return false;
}

/*
 * Returns the time up to which every running core has published its counts. A core that lags by
 * more than the timeout is left out, and its unpublished counts become a gap.
 */
static uint64_t find_watermark(struct host *host)
{
	/* A stats ring may overflow while it waits for another core. */
	const uint64_t timeout_ns = is_fuller_than(host, 2) ? NS_PER_MS : STALL_TIMEOUT_NS;
	uint64_t watermark_ns = host->now_ns;

	for (size_t i = 0; i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];
		const struct core_shared *shared = &reader->core->shared;
		const uint64_t unreported_ns = load_acquire(&shared->stats.unreported_ns),
			       open_ns = load_acquire(&shared->long_stats.open_ns)
						 ?: load_acquire(&shared->stats.open_ns);

		reader->head = load_acquire(&shared->stats.head);
		if (unreported_ns)
			windows_add_gap(host, GAP_DROPS, unreported_ns, reader->now_ns + NS_PER_MS);
		if (reader->paused)
			continue;
		if (reader->now_ns + timeout_ns >= host->now_ns) {
			watermark_ns = min_u64(watermark_ns, reader->now_ns);
		} else if (open_ns) {
			reader->timed_out_ns = max_u64(open_ns, reader->now_ns);
			windows_add_gap(host, GAP_DROPS, open_ns, reader->timed_out_ns);
		}
	}
	return watermark_ns;
}

/* Merges the cores' epochs in time order, and ends the windows between them. */
static void merge_until(struct host *host, uint64_t watermark_ns)
{
	for (;;) {
		struct core_reader *earliest = NULL;
		uint64_t earliest_ns = watermark_ns + 1;

		for (size_t i = 0; i < host->readers.count; i++) {
			const uint64_t time_ns = core_reader_read(host, host->readers.items[i]);

			if (time_ns < earliest_ns) {
				earliest = host->readers.items[i];
				earliest_ns = time_ns;
			}
		}
		if (!earliest)
			return;
		windows_advance(host, earliest_ns);
		core_reader_read_timed(host, earliest);
	}
}

static void free_closed_readers(struct host *host)
{
	size_t kept_count = 0;

	for (size_t i = 0; i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];

		if (reader->closed && !host->finishing &&
		    reader->tail == stats_ring_get_head(&reader->core->stats))
			free_reader(host, reader);
		else
			host->readers.items[kept_count++] = reader;
	}
	host->readers.count = kept_count;
}

bool host_gather(struct host *host)
{
	read_times(host);
	/* A replay's core rewinds its stats ring. */
	for (size_t i = 0; host->settings.replay && i < host->readers.count; i++) {
		struct core_reader *reader = host->readers.items[i];

		reader->head = reader->tail = counter_get(&reader->core->shared.stats.tail);
	}

	const uint64_t watermark_ns = find_watermark(host);
	const bool is_busy = is_fuller_than(host, BUSY_DIVISOR);

	merge_until(host, watermark_ns);
	windows_advance(host, watermark_ns);
	free_closed_readers(host);
	host_inventory_expire(host);
	return is_busy;
}

void host_finish(struct host *host)
{
	host->finishing = true;
	for (size_t i = 0; i < host->readers.count; i++)
		if (!host->readers.items[i]->closed)
			close_reader(host, host->readers.items[i]);
	host_gather(host);
	if (!host->settings.replay)
		windows_add_gap(host, GAP_START, host->now_ns, host->now_ns);
	host->final_ns = host->now_ns;
	windows_advance(host, NEVER - 1);
}
