#include "datapath/msg_bus.h"

/* Each word is a release store, so a reader that sees it also sees write_count at `position`. */
void msg_bus_send(struct msg_endpoint *endpoint, const struct core_msg *msg)
{
	const uint64_t position = counter_get(&endpoint->own_ring->write_count);
	uint64_t words[CORE_MSG_WORDS];

	memcpy(words, msg, sizeof(words));
	for (size_t i = 0; i < CORE_MSG_WORDS; i++)
		atomic_store_explicit(&endpoint->own_ring->slots[position % MSG_RING_SIZE][i],
				      words[i], memory_order_release);
	atomic_store_explicit(&endpoint->own_ring->write_count, position + 1, memory_order_release);
}

static uint32_t load_ring_count(const struct msg_endpoint *endpoint)
{
	return atomic_load_explicit(&endpoint->bus->ring_count, memory_order_acquire);
}

static uint64_t load_write_count(struct msg_ring *ring)
{
	return atomic_load_explicit(&ring->write_count, memory_order_acquire);
}

void msg_bus_skip(struct msg_endpoint *endpoint)
{
	for (uint32_t i = 0, count = load_ring_count(endpoint); i < count; i++)
		endpoint->read_counts[i] = load_write_count(endpoint->bus->rings[i]);
}

static uint32_t read_ring(struct msg_endpoint *endpoint, uint32_t index, uint64_t until_ns,
			  struct core_msg *msgs, uint32_t capacity)
{
	struct msg_ring *ring = endpoint->bus->rings[index];
	const uint64_t first = endpoint->read_counts[index],
		       pending = min_u64(load_write_count(ring) - first, capacity);
	uint32_t count = 0;

	for (; count < pending; count++) {
		uint64_t words[CORE_MSG_WORDS];

		for (size_t i = 0; i < CORE_MSG_WORDS; i++)
			words[i] = atomic_load_explicit(
				&ring->slots[(first + count) % MSG_RING_SIZE][i],
				memory_order_acquire);
		memcpy(&msgs[count], words, sizeof(words));
		if (msgs[count].time_ns > until_ns)
			break;
	}
	if (pending && load_write_count(ring) - first >= MSG_RING_SIZE) {
		endpoint->overrun = true;
		endpoint->read_counts[index] = load_write_count(ring);
		return 0;
	}
	endpoint->read_counts[index] += count;
	return count;
}

uint32_t msg_bus_receive(struct msg_endpoint *endpoint, uint64_t until_ns, struct core_msg *msgs,
			 uint32_t capacity)
{
	uint32_t count = 0;

	for (uint32_t i = 0, ring_count = load_ring_count(endpoint);
	     i < ring_count && count < capacity; i++)
		if (endpoint->bus->rings[i] != endpoint->own_ring)
			count += read_ring(endpoint, i, until_ns, msgs + count, capacity - count);
	return count;
}
