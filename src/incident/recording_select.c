#include "incident/recording_select.h"

/* SYN, FIN, RST and ACK. Offloads may move the other flags between segments. */
enum { STABLE_TCP_FLAGS = 0x17 };

/* One host's copy of a packet. */
struct packet_copy {
	const struct trumpet_packet *packet;
	struct packet_vector *vector;
	uint32_t sequence;  /* its index among the packets of its connection's vectors */
	uint32_t host_rank; /* 0 for the host that saw most of the connection */
	bool is_reverse, is_removed;
};

typedef VECTOR(struct packet_copy) copy_list;

/* Connections */

static bool is_reverse(const struct flow_key *key)
{
	return key->src != key->dst ? key->src > key->dst : key->src_port > key->dst_port;
}

/* Ignores the direction, and the VLAN and VNI, which change along a packet's path. */
static int compare_connections(const struct flow_key *left, const struct flow_key *right)
{
	const struct flow_key a = is_reverse(left) ? key_reversed(left) : *left;
	const struct flow_key b = is_reverse(right) ? key_reversed(right) : *right;
	int order = COMPARE(a.family, b.family);

	for (enum field field = FIELD_SRC_IP; !order && field <= FIELD_PROTOCOL; field++)
		order = COMPARE(key_get_field(&a, field), key_get_field(&b, field));
	return order;
}

static int compare_vectors(const void *left, const void *right)
{
	const struct packet_vector *a = *(void *const *)left, *b = *(void *const *)right;

	return compare_connections(&a->key, &b->key) ?: strcmp(a->host, b->host) ?: COMPARE(a, b);
}

/* Copies */

/* Equal for the hosts' copies of one packet. An offload may renumber a TCP segment's IP id. */
static int compare_headers(const struct packet_copy *left, const struct packet_copy *right)
{
	const struct trumpet_packet *a = left->packet, *b = right->packet;

	return COMPARE(left->is_reverse, right->is_reverse)
		       ?: COMPARE(a->has_tcp, b->has_tcp)
		       ?: COMPARE(a->seq, b->seq)
		       ?: COMPARE(a->ack, b->ack)
		       ?: COMPARE(a->payload, b->payload)
		       ?: COMPARE(a->tcp_flags & STABLE_TCP_FLAGS, b->tcp_flags & STABLE_TCP_FLAGS)
		       ?: a->has_tcp && a->payload ? 0
						   : COMPARE(a->ip_id, b->ip_id);
}

static int compare_by_host(const void *left, const void *right)
{
	const struct packet_copy *a = left, *b = right;

	return COMPARE(a->is_reverse, b->is_reverse)
		       ?: COMPARE(a->host_rank, b->host_rank)
		       ?: COMPARE(a->packet->time_ns, b->packet->time_ns)
		       ?: COMPARE(a->sequence, b->sequence);
}

static int compare_by_headers(const void *a, const void *b)
{
	return compare_headers(a, b) ?: compare_by_host(a, b);
}

static int compare_by_sequence(const void *a, const void *b)
{
	return COMPARE(((const struct packet_copy *)a)->sequence,
		       ((const struct packet_copy *)b)->sequence);
}

/* Lists the packets of one connection's vectors, which are sorted by host. */
static bool list_copies(struct packet_vector *const *vectors, size_t count, copy_list *copies)
{
	size_t host_start = 0, best_start = 0, best_count = 0;

	copies->count = 0;
	for (size_t i = 0; i < count; i++) {
		struct packet_vector *vector = vectors[i];

		if (!VECTOR_RESERVE(copies, copies->count + vector->count))
			return false;
		if (i && strcmp(vectors[i - 1]->host, vector->host) != 0)
			host_start = copies->count;
		for (size_t j = 0; j < vector->count; j++, copies->count++)
			copies->items[copies->count] = (struct packet_copy){
				&vector->packets[j], vector, copies->count, host_start + 1,
				.is_reverse = is_reverse(&vector->key)};
		if (copies->count - host_start > best_count) {
			best_start = host_start;
			best_count = copies->count - host_start;
		}
	}
	for (size_t i = 0; i < best_count; i++)
		copies->items[best_start + i].host_rank = 0;
	return true;
}

/* Of the copies with equal headers, keeps as many as the host that saw the most of them. */
static void mark_duplicates(struct packet_copy *copies, size_t count)
{
	size_t kept_count = 0, host_count = 0;

	qsort(copies, count, sizeof(*copies), compare_by_headers);
	for (size_t i = 0; i < count; i++) {
		if (i && compare_headers(&copies[i - 1], &copies[i]))
			kept_count = host_count = 0;
		else if (i && copies[i - 1].host_rank != copies[i].host_rank)
			host_count = 0;
		copies[i].is_removed = ++host_count <= kept_count;
		kept_count = max_u64(kept_count, host_count);
	}
}

/*
 * `copies` are another host's packets of one direction, in time order. Those before its first
 * duplicate and after its last were in flight when the recording began or ended. Between
 * `first_ns` and `last_ns`, the span of the best host's, they would appear to be reordered.
 */
static void mark_in_flight(struct packet_copy *copies, size_t count, uint64_t first_ns,
			   uint64_t last_ns)
{
	size_t first = 0, end = count;

	while (first < count && !copies[first].is_removed)
		first++;
	if (first == count)
		return; /* the hosts are on different paths */
	while (!copies[end - 1].is_removed)
		end--;
	for (size_t i = 0; i < count; i++)
		if (copies[i].packet->has_tcp && (i < first || i >= end))
			copies[i].is_removed = copies[i].packet->time_ns >= first_ns &&
					       copies[i].packet->time_ns <= last_ns;
}

static void mark_all_in_flight(struct packet_copy *copies, size_t count)
{
	const struct packet_copy *best_first = NULL, *best_last = NULL;

	qsort(copies, count, sizeof(*copies), compare_by_host);
	for (size_t first = 0, end = 1; end <= count; end++) {
		if (end < count && copies[end].is_reverse == copies[first].is_reverse &&
		    copies[end].host_rank == copies[first].host_rank)
			continue;
		if (!copies[first].host_rank) {
			best_first = &copies[first];
			best_last = &copies[end - 1];
		} else if (best_first && best_first->is_reverse == copies[first].is_reverse) {
			mark_in_flight(copies + first, end - first, best_first->packet->time_ns,
				       best_last->packet->time_ns);
		}
		first = end;
	}
}

/* Points each vector to a new array of its remaining packets, which may be empty. */
static bool remove_marked(struct recording *recording, struct packet_copy *copies, size_t count)
{
	struct trumpet_packet *kept = ARENA_NEW(&recording->arena, struct trumpet_packet, count);

	if (!kept)
		return false;
	qsort(copies, count, sizeof(*copies), compare_by_sequence);
	for (size_t i = 0; i < count; i++) {
		struct packet_vector *vector = copies[i].vector;

		if (!i || copies[i - 1].vector != vector) {
			vector->packets = kept;
			vector->count = 0;
		}
		if (!copies[i].is_removed) {
			*kept++ = *copies[i].packet;
			vector->count++;
		}
	}
	return true;
}

static bool remove_copies(struct recording *recording)
{
	const size_t count = recording->vectors.count;
	struct packet_vector **sorted = calloc(count + 1, sizeof(*sorted));
	copy_list copies = {0};
	bool ok = true;

	if (!sorted)
		return false;
	for (size_t i = 0; i < count; i++)
		sorted[i] = &recording->vectors.items[i];
	qsort(sorted, count, sizeof(*sorted), compare_vectors);
	for (size_t first = 0, end = 1; ok && end <= count; end++) {
		if (end < count && !compare_connections(&sorted[first]->key, &sorted[end]->key))
			continue;
		if (strcmp(sorted[first]->host, sorted[end - 1]->host) != 0 &&
		    (ok = list_copies(sorted + first, end - first, &copies)) && copies.count) {
			mark_duplicates(copies.items, copies.count);
			mark_all_in_flight(copies.items, copies.count);
			ok = remove_marked(recording, copies.items, copies.count);
		}
		first = end;
	}
	VECTOR_FREE(&copies);
	free(sorted);
	return ok;
}

static bool is_selected_host(const struct packet_selection *selection, const char *host)
{
	for (size_t i = 0; i < selection->host_count; i++)
		if (!strcmp(selection->hosts[i], host))
			return true;
	return !selection->host_count;
}

/* Keeps the selected hosts' vectors that have packets. */
static void retain_vectors(struct recording *recording, const struct packet_selection *selection)
{
	size_t kept_count = 0;

	recording->packet_count = 0;
	VECTOR_FOR_EACH (vector, &recording->vectors) {
		if (!vector->count || !is_selected_host(selection, vector->host))
			continue;
		recording->packet_count += vector->count;
		recording->vectors.items[kept_count++] = *vector;
	}
	recording->vectors.count = kept_count;
}

bool recording_select(struct recording *recording, const struct packet_selection *selection)
{
	retain_vectors(recording, selection);

	const bool ok = selection->has_all_copies || remove_copies(recording);

	retain_vectors(recording, selection);
	return ok;
}
