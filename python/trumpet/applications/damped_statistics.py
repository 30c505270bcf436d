"""Kitsune's features: for each packet, damped statistics of the streams that it belongs to."""

import numpy as np
from numpy.typing import NDArray

from trumpet import Packets
from trumpet.packets import find_group_starts, hash_fields

type Floats = NDArray[np.float64]

# A sample's weight halves this many times a second.
DECAY_RATES = np.array([5, 3, 1, 0.1, 0.01])[:, None]
# A chunk's arrays fit in the cache, and its weights differ little enough to sum precisely.
MAX_CHUNK_PACKETS, MAX_CHUNK_SECONDS = 1024, 1
SLOT_COUNT = 1 << 19
STREAM_TYPE_COUNT = 5
FEATURE_COUNT = 3 * len(DECAY_RATES) * STREAM_TYPE_COUNT


def hash_streams(packets: Packets) -> NDArray[np.uint64]:
    """Returns the keys of each packet's source, destination, flow and address pair, in four runs.

    Those streams' samples are sizes. A fifth run has the address pair again, for its gaps.
    """
    source, destination = (hash_fields(packets, "vni", name) for name in ("src_ip", "dst_ip"))
    pair = 3 * source + destination
    flow = pair + hash_fields(packets, "src_port", "dst_port", "protocol")
    keys = np.array([source, destination, flow, pair, pair])
    return (keys + np.arange(1, STREAM_TYPE_COUNT + 1, dtype=np.uint64)[:, None]).ravel()


class FeatureExtractor:
    """Keeps the damped sums of each stream's samples to the powers 0, 1 and 2.

    Its table is direct-mapped, so its size is fixed, and a stream that was evicted starts again.
    """

    def __init__(self) -> None:
        self.keys = np.zeros(SLOT_COUNT, np.uint64)
        self.times = np.zeros(SLOT_COUNT)  # of each stream's last packet, from `origin_ns`
        self.ages = np.zeros(SLOT_COUNT)  # in which a long gap counts as a second
        self.sums = np.zeros((SLOT_COUNT, 3, len(DECAY_RATES)))
        self.origin_ns: int | None = None
        self.latest_time = 0.0

    def extract_features(self, packets: Packets) -> NDArray[np.float32]:
        """Returns a row of FEATURE_COUNT logarithms for each packet of a chunk, sorted by time.

        They are the weight, mean and deviation; each for every decay rate, and that for every
        stream. Gaps are in ms. The weight of an older stream is scaled to that of its first second.
        """
        if self.origin_ns is None:
            self.origin_ns = int(packets["time_ns"][0])
        times = (packets["time_ns"].astype(np.int64) - self.origin_ns) / 1e9
        times = np.maximum(times, self.latest_time)  # a late packet counts as a current one
        self.latest_time = times[-1]
        statistics = self.add_samples(hash_streams(packets), times, packets["volume"])
        return np.log1p(statistics).reshape(FEATURE_COUNT, -1).T

    def add_samples(
        self, keys: NDArray[np.uint64], times: Floats, sizes: NDArray[np.uint32]
    ) -> NDArray[np.float32]:
        order = np.argsort(keys, kind="stable")
        stream_types, packet_indexes = np.divmod(order, len(times))
        # Scaling each sample up, instead of decaying all earlier ones, makes this a prefix sum.
        origin = times[0]
        scales = np.exp2(DECAY_RATES * (times - origin)).take(packet_indexes, axis=1)
        keys, times = keys[order], times[packet_indexes]
        starts = find_group_starts(keys)
        ends = np.append(starts[1:], len(keys)) - 1
        counts, slots = ends + 1 - starts, keys[starts] % SLOT_COUNT
        is_known = self.keys[slots] == keys[starts]
        previous_times = np.where(is_known, self.times[slots], times[starts])
        gaps = times - np.roll(times, 1)
        gaps[starts] = times[starts] - previous_times
        first_ages = self.ages[slots] * is_known + np.minimum(gaps[starts], 1)
        ages = times + np.repeat(first_ages - times[starts], counts)
        samples = np.where(
            stream_types == STREAM_TYPE_COUNT - 1, 1000 * gaps, sizes[packet_indexes]
        )

        sums = np.stack([np.ones_like(samples), samples, samples**2])[:, None] * scales
        carried = self.sums[slots].transpose(1, 2, 0)
        carried = carried * (is_known * np.exp2(DECAY_RATES * (previous_times - origin)))
        totals = np.add.reduceat(sums, starts, axis=2) + carried
        # Each stream's first term also cancels the total of the stream before it.
        carried[..., 1:] -= totals[..., :-1]
        sums[..., starts] += carried
        np.cumsum(sums, axis=2, out=sums)

        self.keys[slots], self.times[slots], self.ages[slots] = (
            keys[starts],
            times[ends],
            ages[ends],
        )
        self.sums[slots] = (totals / scales[:, ends]).transpose(2, 0, 1)
        sums[1:] /= sums[0]
        sums[0] /= scales
        sums[2] -= sums[1] ** 2
        statistics = sums.astype(np.float32)
        statistics[2] = np.sqrt(np.maximum(statistics[2], 0))
        # A steady stream's weight would grow for minutes, beyond what a short training has seen.
        exponents = (-np.log(2) * DECAY_RATES).astype(np.float32)
        statistics[0] *= np.expm1(exponents) / np.expm1(exponents * np.maximum(ages, 1, dtype="f4"))
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return statistics.take(ranks, axis=2)
