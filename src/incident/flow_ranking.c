#include "incident/flow_ranking.h"

#include <errno.h>

static int compare_keys(const struct flow_key *a, const struct flow_key *b)
{
	int order = COMPARE(a->family, b->family);

	for (enum field field = 0; !order && field < PACKET_FIELDS; field++)
		order = COMPARE(key_get_field(a, field), key_get_field(b, field));
	return order;
}

static int compare_vectors(const void *left, const void *right)
{
	const struct packet_vector *const *a = left, *const *b = right;
	const int order = compare_keys(&(*a)->key, &(*b)->key);

	return order ? order : strcmp((*a)->host, (*b)->host);
}

static int compare_flows(const void *left, const void *right)
{
	const struct ranked_flow *a = left, *b = right;

	return a->bytes != b->bytes ? COMPARE(b->bytes, a->bytes) : COMPARE(a->vectors, b->vectors);
}

/* Extends the flow's vectors by the next element of their array. */
static void add_next_vector(struct ranked_flow *flow)
{
	const struct packet_vector *vector = flow->vectors[flow->vector_count++];

	flow->packets += vector->count;
	flow->first_ns = min_u64(flow->first_ns, vector->packets[0].time_ns);
	flow->last_ns = max_u64(flow->last_ns, vector->packets[vector->count - 1].time_ns);
	for (size_t i = 0; i < vector->count; i++)
		flow->bytes += vector->packets[i].volume;
}

/* Sums the leading vectors of `first` that have the same flow key and host. */
static struct ranked_flow summarize_flow(const struct packet_vector *const *first, size_t count)
{
	struct ranked_flow flow = {
		.host = (*first)->host, .flow_count = 1, .vectors = first, .first_ns = UINT64_MAX};

	while (flow.vector_count < count && !compare_vectors(first, first + flow.vector_count))
		add_next_vector(&flow);
	key_set_describe(&FIVE_TUPLE, &(*first)->key, &flow.group);
	return flow;
}

bool flow_ranking_build(const struct recording *recording, struct flow_ranking *ranking)
{
	const size_t count = recording->vectors.count;
	const struct packet_vector **sorted = calloc(count + 1, sizeof(*sorted));
	struct ranked_flow *flows = calloc(count + 1, sizeof(*flows));

	*ranking = (struct flow_ranking){.flows = flows, .sorted_vectors = sorted};
	if (!sorted || !flows) {
		flow_ranking_free(ranking);
		return false;
	}
	for (size_t i = 0; i < count; i++)
		sorted[i] = &recording->vectors.items[i];
	qsort(sorted, count, sizeof(*sorted), compare_vectors);

	for (size_t i = 0; i < count;) {
		const struct ranked_flow flow = summarize_flow(sorted + i, count - i);
		if (!i || compare_keys(&sorted[i - 1]->key, &sorted[i]->key))
			flows[ranking->count++] = flow;
		else if (flow.bytes > flows[ranking->count - 1].bytes)
			flows[ranking->count - 1] = flow;
		i += flow.vector_count;
	}
	qsort(flows, ranking->count, sizeof(*flows), compare_flows);
	ranking->flow_count = ranking->count;

	for (size_t i = 0; i < ranking->count; i++) {
		ranking->packets += flows[i].packets;
		ranking->bytes += flows[i].bytes;
		ranking->first_ns = min_u64(i ? ranking->first_ns : UINT64_MAX, flows[i].first_ns);
		ranking->last_ns = max_u64(ranking->last_ns, flows[i].last_ns);
	}
	return true;
}

/* Regrouping */

int flow_ranking_check_keys(const struct key_set *keys, struct trumpet_error *error)
{
	return keys->fields >> (FIELD_HOST + 1)
		       ? error_set(error, EINVAL,
				   "a recording has only the keys srcIP, dstIP, srcPort, dstPort, "
				   "protocol, vlan, vni and host")
		       : 0;
}

struct grouping {
	struct flow_key masks[FAMILIES];
	bool has_host;
};

static struct flow_key get_group_key(const struct grouping *grouping,
				     const struct packet_vector *vector)
{
	return key_masked(&vector->key, &grouping->masks[vector->key.family]);
}

static int compare_groups(const struct grouping *grouping, const struct packet_vector *a,
			  const struct packet_vector *b)
{
	const struct flow_key keys[] = {get_group_key(grouping, a), get_group_key(grouping, b)};

	return compare_keys(&keys[0], &keys[1])
		       ?: grouping->has_host ? strcmp(a->host, b->host)
					     : 0;
}

static int compare_grouped_vectors(const void *a, const void *b, void *grouping)
{
	return compare_groups(grouping, *(void *const *)a, *(void *const *)b)
		       ?: compare_vectors(a, b);
}

bool flow_ranking_regroup(struct flow_ranking *ranking, const struct recording *recording,
			  const struct key_set *keys)
{
	struct grouping grouping = {{key_set_mask(keys, IPV4), key_set_mask(keys, IPV6)},
				    keys->fields & TRUMPET_HOST};
	const struct packet_vector **sorted = calloc(recording->vectors.count + 1, sizeof(*sorted));
	struct ranked_flow *group = NULL;
	size_t count = 0;

	if (!sorted)
		return false;
	for (; grouping.has_host && count < recording->vectors.count; count++)
		sorted[count] = &recording->vectors.items[count];
	for (size_t i = 0; !grouping.has_host && i < ranking->count; i++)
		for (size_t j = 0; j < ranking->flows[i].vector_count; j++)
			sorted[count++] = ranking->flows[i].vectors[j];
	qsort_r(sorted, count, sizeof(*sorted), compare_grouped_vectors, &grouping);
	free(ranking->sorted_vectors);
	ranking->sorted_vectors = sorted;
	ranking->count = 0;
	for (size_t i = 0; i < count; i++) {
		if (!group || compare_groups(&grouping, sorted[i - 1], sorted[i])) {
			const struct flow_key key = get_group_key(&grouping, sorted[i]);

			group = &ranking->flows[ranking->count++];
			*group =
				(struct ranked_flow){.vectors = sorted + i, .first_ns = UINT64_MAX};
			key_set_describe(keys, &key, &group->group);
			group->group.host = grouping.has_host ? sorted[i]->host : NULL;
		}
		group->flow_count +=
			!group->vector_count || compare_keys(&sorted[i - 1]->key, &sorted[i]->key);
		add_next_vector(group);
	}
	qsort(ranking->flows, ranking->count, sizeof(*ranking->flows), compare_flows);
	return true;
}

void flow_ranking_free(struct flow_ranking *ranking)
{
	free(ranking->flows);
	free(ranking->sorted_vectors);
	*ranking = (struct flow_ranking){0};
}

void ranked_flow_add_timeline(const struct ranked_flow *flow, uint64_t from_ns, uint64_t step_ns,
			      uint64_t *bytes, size_t step_count)
{
	for (size_t i = 0; i < flow->vector_count; i++) {
		const struct packet_vector *vector = flow->vectors[i];
		for (size_t j = 0; j < vector->count; j++) {
			const struct trumpet_packet *packet = &vector->packets[j];
			if (packet->time_ns >= from_ns &&
			    (packet->time_ns - from_ns) / step_ns < step_count)
				bytes[(packet->time_ns - from_ns) / step_ns] += packet->volume;
		}
	}
}
