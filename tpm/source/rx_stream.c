#include "rx_stream.h"

constexpr uint64_t MAX_REORDER_NS = 10 * NS_PER_MS;

bool stream_merger_needs_refill(const struct stream_merger *merger)
{
	for (size_t i = 0; i < merger->stream_count; i++)
		if (rx_stream_is_empty(&merger->streams[i]) && merger->streams[i].has_more)
			return true;
	return false;
}

bool stream_merger_pop(struct stream_merger *merger, uint64_t horizon,
		       struct rx_stream_range *range)
{
	uint64_t earliest_ns = UINT64_MAX, limit_ns = horizon;

	if (stream_merger_needs_refill(merger))
		return false;
	for (size_t i = 0; i < merger->stream_count; i++) {
		const struct rx_stream *stream = &merger->streams[i];
		const uint64_t time_ns =
			rx_stream_is_empty(stream) ? UINT64_MAX : stream->times_ns[stream->next];

		limit_ns = min_u64(limit_ns, max_u64(time_ns, earliest_ns));
		if (time_ns < earliest_ns) {
			earliest_ns = time_ns;
			range->stream_index = i;
		}
	}
	if (earliest_ns > horizon)
		return false;

	struct rx_stream *stream = &merger->streams[range->stream_index];

	range->first = stream->next;
	for (; !rx_stream_is_empty(stream) && stream->times_ns[stream->next] <= limit_ns;
	     stream->next++) {
		merger->latest_ns = max_u64(merger->latest_ns, stream->times_ns[stream->next]);
		/* A slightly reordered packet keeps its own time, for its RTT sample. */
		if (stream->times_ns[stream->next] + MAX_REORDER_NS < merger->latest_ns)
			stream->times_ns[stream->next] = merger->latest_ns;
	}
	range->count = stream->next - range->first;
	return true;
}
