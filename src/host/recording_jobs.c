#include "host/recording_jobs.h"

#include <errno.h>

#include "datapath/recorder.h"
#include "host/host_inventory.h"
#include "language/evaluate.h"
#include "language/keywords.h"
#include "util/map.h"

constexpr uint64_t CAPTURE_PART_NS = 100 * NS_PER_MS;

/* The variables that passes_guard derives from a packet's record. */
constexpr uint64_t RECORDED_VARIABLES = 1 << VAR_VOLUME | 1 << VAR_PAYLOAD | 1 << VAR_TTL |
					1 << VAR_DSCP | 1 << VAR_ECN | 1 << VAR_SYN |
					1 << VAR_SYNACK | 1 << VAR_FIN | 1 << VAR_RST;

struct recorded_flow {
	struct flow_key key;
	VECTOR(struct trumpet_packet) packets;
};

/* How far a core's ring has been read. */
struct recorder_cursor {
	const struct recorder *recorder;
	uint64_t next;
};

struct recording_job {
	struct recording_request request;
	struct flow_key masks[FAMILIES];
	const struct host *host;
	const struct inventory *inventory; /* of the packet that is being tested */
	uint64_t from_ns, until_ns;
	uint64_t part_due_ns; /* of a capture */
	VECTOR(struct recorder_cursor) cursors;
	VECTOR(struct recorded_flow *) flows; /* in order of arrival */
	struct map by_key;
	size_t packet_count;
	bool partial;
};

static struct flow_key unpack_packet(const struct recorded_packet *recorded,
				     struct trumpet_packet *record)
{
	*record = recorded_packet_get_headers(recorded);
	return recorded_packet_get_key(recorded);
}

/*
 * A record has no role, so this takes the greater result of both. It is undefined if it depends on
 * a field that is not recorded. The core has applied the filter with all fields.
 */
static double evaluate_recorded(const struct recording_job *job, const struct expr *expr,
				const struct flow_key *key, const double *variables)
{
	const uint64_t dscp = variables ? (uint64_t)variables[VAR_DSCP] + 1 : 0;
	struct packet_fields fields = {.packed = dscp << PACKED_DSCP};
	const struct field_source source = {key, &fields,
					    .find_attribute = inventory_find_attribute,
					    .attribute_context = job->inventory};
	const double as_client = expr_evaluate_fields(expr, &source, variables);

	fields.packed |= UINT64_C(1) << PACKED_FROM_SERVER;
	return expr->fields & (ROLE_FIELDS | ATTRIBUTE_FIELDS)
		       ? expr_apply(EXPR_OR, as_client,
				    expr_evaluate_fields(expr, &source, variables))
		       : as_client;
}

/* It takes the source as the client. */
static bool has_group_attributes(const struct recording_job *job, const struct flow_key *key)
{
	const struct event_def *event = job->request.event;
	const uint64_t *expected = job->request.attribute_keys;

	FOR_EACH_FIELD (field, event->per.fields & ATTRIBUTE_FIELDS) {
		const struct symbol *value;

		inventory_lookup(job->inventory, key, false,
				 &event->local_keys[field - FIELD_ATTRIBUTE].attribute, 1, &value);
		if (*expected++ != (value ? value->id : 0))
			return false;
	}
	return true;
}

static bool is_in_group(const struct recording_job *job, const struct flow_key *key)
{
	const struct flow_key group = key_masked(key, &job->masks[key->family]);
	const struct expr *filter = job->request.event->filter;

	return !memcmp(&group, &job->request.group, offsetof(struct flow_key, host)) &&
	       (!filter || evaluate_recorded(job, filter, key, NULL) != 0) &&
	       has_group_attributes(job, key);
}

static bool passes_guard(const struct recording_job *job, const struct expr *guard,
			 const struct flow_key *key, const struct trumpet_packet *record)
{
	const uint8_t handshake = record->tcp_flags & (TCP_SYN | TCP_ACK);
	const double variables[VARIABLE_COUNT] = {
		[VAR_VOLUME] = record->volume,
		[VAR_PAYLOAD] = record->payload,
		[VAR_TTL] = record->ttl,
		[VAR_DSCP] = record->traffic_class >> DSCP_SHIFT,
		[VAR_ECN] = (record->traffic_class & ECN_CONGESTED) == ECN_CONGESTED,
		[VAR_SYN] = handshake == TCP_SYN,
		[VAR_SYNACK] = handshake == (TCP_SYN | TCP_ACK),
		[VAR_FIN] = !!(record->tcp_flags & TCP_FIN),
		[VAR_RST] = !!(record->tcp_flags & TCP_RST),
	};

	return !guard || value_is_true(evaluate_recorded(job, guard, key, variables));
}

int recording_check_capture(const struct event_def *event, struct trumpet_error *error)
{
	const uint64_t missing = event->guard ? event->guard->variables & ~RECORDED_VARIABLES : 0;
	const uint32_t fields =
		(event->filter ? event->filter->fields & VARYING_FIELDS : 0) |
		(event->guard ? event->guard->fields & (VARYING_FIELDS | FIELD_BIT(HOST)) : 0);
	const uint32_t missing_fields = fields & ~FIELD_BIT(DSCP);

	return missing || missing_fields
		       ? error_set(error, EINVAL,
				   "a capture cannot filter by `%s`, which is not in the recorded "
				   "headers; find the flows with `tem query`, and capture those",
				   missing ? word_get_spelling(WORD_VARIABLE,
							       __builtin_ctzll(missing))
					   : word_get_spelling(WORD_FIELD,
							       __builtin_ctz(missing_fields)))
		       : 0;
}

static bool is_capture(const struct recording_job *job)
{
	return job->request.capture.until_ns;
}

/* An incident's recording has both directions of its group's flows. */
static bool is_selected(const struct recording_job *job, const struct flow_key *key,
			const struct trumpet_packet *record)
{
	const struct flow_key reversed = key_reversed(key);
	const struct expr *filter = job->request.event->filter;
	const bool is_dscp_filter =
		filter && filter->fields & FIELD_BIT(DSCP) && !(filter->fields & TEXT_FIELDS);

	return is_capture(job)
		       ? is_in_group(job, key) &&
				 passes_guard(job, job->request.event->guard, key, record) &&
				 (!is_dscp_filter || passes_guard(job, filter, key, record))
		       : is_in_group(job, key) || is_in_group(job, &reversed);
}

static bool has_key(const void *flow, const void *key)
{
	return keys_equal(&((const struct recorded_flow *)flow)->key, key);
}

static bool add_packet(struct recording_job *job, const struct flow_key *key,
		       const struct trumpet_packet *record)
{
	const uint64_t hash = key_hash(key, 0);
	struct recorded_flow *flow = map_find(&job->by_key, hash, has_key, key);

	if (!flow) {
		if (!VECTOR_RESERVE(&job->flows, job->flows.count + 1) ||
		    !(flow = calloc(1, sizeof(*flow))))
			return false;
		flow->key = *key;
		job->flows.items[job->flows.count++] = flow;
		if (!map_add(&job->by_key, hash, flow))
			return false;
	}
	job->packet_count++;
	return VECTOR_PUSH(&flow->packets, *record);
}

/* Returns the position of the job's first packet that is still in the ring. */
static uint64_t find_start(struct recording_job *job, struct recorder *recorder, uint64_t written)
{
	uint64_t low = 0, high = written;
	bool is_overwritten = false; /* the packet before `low` */

	while (low < high) {
		const uint64_t middle = low + (high - low) / 2;
		struct recorded_packet packet;
		const bool is_present = recorder_read(recorder, middle, &packet);

		if (is_present && packet.time_ns >= job->from_ns) {
			high = middle;
		} else {
			low = middle + 1;
			is_overwritten = !is_present;
		}
	}
	job->partial |= is_overwritten;
	return low;
}

static struct recorder_cursor *get_cursor(struct recording_job *job, struct recorder *recorder,
					  uint64_t written)
{
	for (size_t i = 0; i < job->cursors.count; i++)
		/* A new core may have the address of one that has closed. */
		if (job->cursors.items[i].recorder == recorder &&
		    job->cursors.items[i].next <= written)
			return &job->cursors.items[i];
	return VECTOR_PUSH(&job->cursors,
			   (struct recorder_cursor){recorder, find_start(job, recorder, written)})
		       ? &job->cursors.items[job->cursors.count - 1]
		       : NULL;
}

static void read_ring(void *user, struct recorder *recorder)
{
	struct recording_job *job = user;
	const uint64_t written = atomic_load_explicit(&recorder->write_count, memory_order_acquire);
	struct recorder_cursor *cursor = get_cursor(job, recorder, written);

	job->partial |= !cursor;
	for (; cursor && cursor->next < written; cursor->next++) {
		struct trumpet_packet record;
		struct recorded_packet packet;

		if (!recorder_read(recorder, cursor->next, &packet)) {
			job->partial = true;
			cursor->next = max_u64(cursor->next,
					       sub_saturate_u64(written, recorder->capacity));
			continue;
		}
		if (packet.time_ns >= job->until_ns)
			break;

		const struct flow_key key = unpack_packet(&packet, &record);

		job->inventory = host_get_inventory(job->host, packet.time_ns);
		if (is_selected(job, &key, &record) &&
		    (job->packet_count == MAX_RECORDING_PACKETS || !add_packet(job, &key, &record)))
			job->partial = true;
	}
}

static void clear_flows(struct recording_job *job)
{
	for (size_t i = 0; i < job->flows.count; i++) {
		VECTOR_FREE(&job->flows.items[i]->packets);
		free(job->flows.items[i]);
	}
	VECTOR_FREE(&job->flows);
	map_free(&job->by_key);
	job->packet_count = 0;
}

static void free_job(struct recording_job *job)
{
	clear_flows(job);
	VECTOR_FREE(&job->cursors);
	event_unref(job->request.event);
	free(job);
}

/* A flow that moved between cores has a vector for each run that is in order of time. */
static void add_vectors(struct recording *recording, const struct recorded_flow *flow)
{
	const struct trumpet_packet *packets = flow->packets.items;

	for (size_t first = 0, end = 1; end <= flow->packets.count; end++) {
		if (end < flow->packets.count && packets[end].time_ns >= packets[end - 1].time_ns)
			continue;
		if (VECTOR_PUSH(
			    &recording->vectors,
			    (struct packet_vector){flow->key, "", packets + first, end - first}))
			recording->packet_count += end - first;
		else
			recording->partial = true;
		first = end;
	}
}

static void deliver_packets(struct recording_jobs *jobs, struct recording_job *job)
{
	struct recording recording = {.partial = job->partial};

	for (size_t i = 0; i < job->flows.count; i++)
		add_vectors(&recording, job->flows.items[i]);
	jobs->on_done(jobs->user, &job->request, &recording);
	recording_free(&recording);
	clear_flows(job);
}

void recording_jobs_start(struct recording_jobs *jobs, const struct recording_request *request)
{
	const struct event_def *event = request->event;
	struct recording_job *job =
		event && jobs->active.count < MAX_RECORDING_JOBS ? malloc(sizeof(*job)) : NULL;

	if (!job || !VECTOR_PUSH(&jobs->active, job)) {
		free(job);
		return jobs->on_done(jobs->user, request, &(struct recording){.partial = true});
	}

	const struct key_set keys = key_set_to_flow_fields(&event->per);

	*job = (struct recording_job){
		.request = *request,
		.host = jobs->host,
		.masks = {key_set_mask(&keys, IPV4), key_set_mask(&keys, IPV6)},
		.from_ns =
			sub_saturate_u64(request->opened_ns, event->every_ns + RECORDING_MARGIN_NS),
		.until_ns = request->opened_ns + RECORDING_MARGIN_NS,
	};
	if (is_capture(job)) {
		job->from_ns = request->capture.from_ns;
		job->until_ns = request->capture.until_ns;
	}
	event_ref(event);
	host_for_each_recorder(jobs->host, read_ring, job);
}

void recording_jobs_advance(struct recording_jobs *jobs, uint64_t watermark_ns)
{
	size_t kept = 0;

	for (size_t i = 0; i < jobs->active.count; i++) {
		struct recording_job *job = jobs->active.items[i];

		host_for_each_recorder(jobs->host, read_ring, job);

		const bool is_done = job->until_ns <= watermark_ns;

		if (is_done || (is_capture(job) && job->packet_count &&
				(job->part_due_ns <= watermark_ns ||
				 job->packet_count >= MAX_RECORDING_PACKETS / 2))) {
			job->request.capture.is_last_part = is_done;
			job->part_due_ns = watermark_ns + CAPTURE_PART_NS;
			deliver_packets(jobs, job);
		}
		if (is_done)
			free_job(job);
		else
			jobs->active.items[kept++] = job;
	}
	jobs->active.count = kept;
}

size_t recording_jobs_cancel_captures(struct recording_jobs *jobs,
				      bool (*is_obsolete)(void *user,
							  const struct recording_request *request))
{
	size_t kept = 0, capture_count = 0;

	for (size_t i = 0; i < jobs->active.count; i++) {
		struct recording_job *job = jobs->active.items[i];

		if (is_capture(job) && is_obsolete(jobs->user, &job->request)) {
			free_job(job);
			continue;
		}
		capture_count += is_capture(job);
		jobs->active.items[kept++] = job;
	}
	jobs->active.count = kept;
	return capture_count;
}

void recording_jobs_free(struct recording_jobs *jobs)
{
	for (size_t i = 0; i < jobs->active.count; i++)
		free_job(jobs->active.items[i]);
	VECTOR_FREE(&jobs->active);
}
