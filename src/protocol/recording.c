#include "protocol/recording.h"

#include <errno.h>

#include "protocol/packet_vector.h"

void packet_vector_encode(struct buffer *out, const struct packet_vector *vector)
{
	const struct trumpet_flow flow = flow_from_key(&vector->key);
	struct vector_state state = {0};
	uint8_t *end = (uint8_t *)buffer_reserve(out, MAX_VECTOR_HEADER_BYTES);

	if (end)
		out->bytes.count += vector_store_header(end, &flow, vector->count) - end;
	for (size_t i = 0;
	     i < vector->count && (end = (uint8_t *)buffer_reserve(out, MAX_VECTOR_PACKET_BYTES));
	     i++)
		out->bytes.count += vector_store_packet(end, &state, &vector->packets[i]) - end;
}

/* The vector's packets are in the arena already. */
static bool add_vector(struct recording *recording, struct packet_vector vector)
{
	const size_t count = recording->vectors.count;

	if (count && !strcmp(recording->vectors.items[count - 1].host, vector.host))
		vector.host = recording->vectors.items[count - 1].host;
	else
		vector.host = arena_copy(&recording->arena, vector.host, strlen(vector.host) + 1);
	if (!vector.packets || !vector.host || !VECTOR_PUSH(&recording->vectors, vector))
		return false;
	recording->packet_count += vector.count;
	return true;
}

int recording_decode(struct recording *recording, const char *host, const uint8_t *bytes,
		     size_t size)
{
	struct wire_reader in = wire_reader_init(bytes, size);

	while (wire_remaining(&in)) {
		struct trumpet_flow flow;
		const size_t count = vector_read_header(&in, &flow);
		if (in.failed)
			return -EINVAL;

		struct trumpet_packet *packets =
			ARENA_NEW(&recording->arena, struct trumpet_packet, count);
		if (!packets)
			return -ENOMEM;
		vector_read_packets(&in, packets, count);
		if (in.failed)
			return -EINVAL;
		if (!add_vector(recording,
				(struct packet_vector){flow_to_key(&flow), host, packets, count}))
			return -ENOMEM;
	}
	return 0;
}

void recording_free(struct recording *recording)
{
	VECTOR_FREE(&recording->vectors);
	arena_free(&recording->arena);
	*recording = (struct recording){0};
}
