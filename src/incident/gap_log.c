#include "incident/incidents_state.h"

/* Gaps that are closer than this are merged, and a gap that is not extended for this long ends. */
constexpr uint64_t MERGE_INTERVAL_NS = NS_PER_S;

void gap_log_init(struct gap_log *log)
{
	*log = (struct gap_log){.due_ns = NEVER};
	TAILQ_INIT(&log->list);
}

static uint64_t hash_key(const char *host, enum gap_cause cause)
{
	return hash_string(host) + cause;
}

static bool has_key(const void *item, const void *key)
{
	const struct open_gap *open = item;
	const struct gap *gap = key;

	return open->cause == gap->cause && !strcmp(open->host, gap->host);
}

static struct checkpoint_key get_checkpoint_key(const struct open_gap *open)
{
	return (struct checkpoint_key){CHECKPOINT_GAP, open->host, open->cause};
}

/* Returns NULL when memory runs out. */
static struct open_gap *create_gap(struct gap_log *log, const char *host, enum gap_cause cause,
				   uint64_t from_ns)
{
	struct open_gap *open = calloc(1, sizeof(*open) + strlen(host) + 1);

	if (!open || !map_add(&log->by_key, hash_key(host, cause), open)) {
		free(open);
		return NULL;
	}
	memcpy(open->host, host, strlen(host) + 1);
	open->cause = cause;
	open->hosts[0] = open->host;
	open->latest = (struct trumpet_firing){.event = open->event,
					       .partial = true,
					       .host_count = *host != 0,
					       .hosts = open->hosts,
					       .missing_host_count = *host != 0,
					       .missing_hosts = open->hosts};
	open->incident = (struct trumpet_incident){.blind = true,
						   .partial = true,
						   .start_ns = from_ns,
						   .latest = &open->latest,
						   .cause = gap_cause_name(cause),
						   .host = open->host};
	TAILQ_INSERT_TAIL(&log->list, open, link);
	return open;
}

static void end_gap(struct incident_table *incidents, struct open_gap *open)
{
	const struct incident_settings *settings = &incidents->settings;

	if (open->incident.open) {
		open->incident.open = false;
		open->incident.closed_ns = open->until_ns;
		incidents_notify(incidents, NULL, NULL, &open->incident);
	} else if (settings->on_short_gap) {
		settings->on_short_gap(settings->user,
				       &(struct gap){open->host, open->cause,
						     open->incident.start_ns, open->until_ns,
						     *open->event ? open->event : NULL,
						     .event_count = open->incident.event_count});
	}
	if (settings->checkpoint_log)
		checkpoint_put(settings->checkpoint_log, get_checkpoint_key(open), NULL, 0);
	TAILQ_REMOVE(&incidents->gaps.list, open, link);
	map_remove(&incidents->gaps.by_key, hash_key(open->host, open->cause), open);
	map_free(&open->event_hashes);
	free(open);
}

static bool is_any_item(const void *, const void *)
{
	return true;
}

static void count_events(struct open_gap *open, const struct gap *gap)
{
	const uint64_t hash = gap->event ? hash_string(gap->event) : 0;
	const bool is_first = !open->incident.event_count;
	uint32_t *source_count = &open->source_counts[gap->source_index];
	uint64_t total_count = 0;

	*source_count = max_u64(*source_count, gap->event_count);
	for (size_t i = 0; i < MAX_GAP_SOURCES; i++)
		total_count += open->source_counts[i];
	if (gap->event && !map_find(&open->event_hashes, hash, is_any_item, NULL))
		map_add(&open->event_hashes, hash, open);
	open->incident.event_count =
		max_u64(open->incident.event_count, max_u64(total_count, open->event_hashes.count));
	if (is_first && gap->event)
		snprintf(open->event, sizeof(open->event), "%s", gap->event);
	else if (!gap->event || strcmp(open->event, gap->event) != 0)
		open->event[0] = '\0';
}

static void set_expiry(struct gap_log *log, struct open_gap *open, uint64_t expires_ns)
{
	open->expires_ns = max_u64(open->expires_ns, expires_ns);
	log->due_ns = min_u64(log->due_ns, open->expires_ns);
}

void incidents_add_gap(struct incident_table *incidents, const struct gap *gap)
{
	struct gap_log *log = &incidents->gaps;
	/* Consecutive address changes are not merged, since each is brief on its own. */
	const uint64_t merge_ns = gap->cause == GAP_ADDRESS_CHANGE ? 0 : MERGE_INTERVAL_NS;
	struct open_gap *open =
		map_find(&log->by_key, hash_key(gap->host, gap->cause), has_key, gap);

	if (incidents->settings.forward_gap)
		return incidents->settings.forward_gap(incidents->settings.user, gap);
	if (open && (gap->from_ns > open->until_ns + merge_ns ||
		     gap->until_ns + merge_ns < open->incident.start_ns)) {
		end_gap(incidents, open);
		open = NULL;
	}
	if (!open && !(open = create_gap(log, gap->host, gap->cause, gap->from_ns)))
		return;
	if (!open->incident.open)
		open->incident.start_ns = min_u64(open->incident.start_ns, gap->from_ns);
	open->latest.start_ns = open->until_ns = max_u64(open->until_ns, gap->until_ns);
	open->is_unsaved = log->has_unsaved = true;
	count_events(open, gap);
	/* An event's next gap is known only when its next window ends. */
	set_expiry(log, open,
		   max_u64(log->now_ns, gap->until_ns) + gap->every_ns + MERGE_INTERVAL_NS);
	if (open->incident.open || open->until_ns - open->incident.start_ns < BLIND_AFTER_NS)
		return;
	open->incident.open = true;
	open->incident.id = incidents->next_id++;
	open->incident.opened_ns = open->until_ns;
	incidents_notify(incidents, NULL, NULL, &open->incident);
}

void incidents_expire_gaps(struct incident_table *incidents, uint64_t now_ns)
{
	struct gap_log *log = &incidents->gaps;

	log->now_ns = now_ns;
	if (now_ns < log->due_ns)
		return;
	log->due_ns = NEVER;
	for (struct open_gap *next, *open = TAILQ_FIRST(&log->list); open; open = next) {
		next = TAILQ_NEXT(open, link);
		if (open->expires_ns <= now_ns)
			end_gap(incidents, open);
		else
			log->due_ns = min_u64(log->due_ns, open->expires_ns);
	}
}

void incidents_postpone_gaps(struct incident_table *incidents, uint64_t until_ns)
{
	struct open_gap *open;

	TAILQ_FOREACH (open, &incidents->gaps.list, link)
		set_expiry(&incidents->gaps, open, until_ns);
}

void gap_log_close_all(struct incident_table *incidents)
{
	incidents->gaps.due_ns = 0;
	incidents_expire_gaps(incidents, UINT64_MAX);
	map_free(&incidents->gaps.by_key);
}

void gap_log_save(struct incident_table *incidents, bool is_full)
{
	SCOPED_BUFFER value = {0};
	struct open_gap *open;

	if (!is_full && !incidents->gaps.has_unsaved)
		return;
	TAILQ_FOREACH (open, &incidents->gaps.list, link) {
		if (!is_full && !open->is_unsaved)
			continue;
		wire_put_varint(&value, open->incident.start_ns);
		wire_put_varint(&value, open->until_ns);
		wire_put_varint(&value, open->incident.id);
		wire_put_varint(&value, open->incident.opened_ns);
		wire_put_varint(&value, open->incident.event_count);
		wire_put_string(&value, open->event);
		wire_put_varint(&value, sub_saturate_u64(open->expires_ns, incidents->gaps.now_ns));
		checkpoint_put_buffer(incidents->settings.checkpoint_log, get_checkpoint_key(open),
				      &value);
		open->is_unsaved = false;
	}
	incidents->gaps.has_unsaved = false;
}

void gap_log_restore(struct incident_table *incidents, struct checkpoint_entry entry,
		     const struct checkpoint_loss *loss, uint64_t expires_ns)
{
	struct wire_reader *in = &entry.value;
	const uint64_t from_ns = wire_get_time(in), until_ns = wire_get_time(in),
		       id = wire_get_time(in);

	if (entry.key.number >= GAP_CAUSE_COUNT || (id && checkpoint_loss_has_closed(loss, id)))
		return;

	struct open_gap *open =
		create_gap(&incidents->gaps, entry.key.name, entry.key.number, from_ns);

	if (!open)
		return;
	open->latest.start_ns = open->until_ns = until_ns;
	open->incident.id = id;
	open->incident.open = open->incident.id;
	open->incident.opened_ns = wire_get_time(in);
	open->incident.event_count = wire_get_bounded(in, UINT32_MAX);
	snprintf(open->event, sizeof(open->event), "%s", wire_get_string(in));
	set_expiry(&incidents->gaps, open, expires_ns + wire_get_time(in));
	incidents->counts.open += open->incident.open;
	incidents->counts.blind += open->incident.open;
}
