"""Prints a histogram of flowlet sizes. A flowlet is a flow's packets between two idle gaps."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from trumpet import Packets, find_vector_starts, get_flow_keys
from trumpet.applications import command

MAX_OPEN_FLOWLETS = 1 << 20


class FlowletHistogram:
    """`counts[n]` is the number of finished flowlets of 2**n to 2**(n + 1) - 1 bytes."""

    def __init__(self, gap_ns: int) -> None:
        self.gap_ns = gap_ns
        self.counts = np.zeros(64, np.int64)
        # By flow key, the least recent first: the time of the last packet, and the size so far.
        self.open_flowlets: dict[bytes, tuple[int, int]] = {}

    def count_sizes(self, sizes: ArrayLike) -> None:
        self.counts += np.bincount(np.frexp(np.maximum(sizes, 1))[1] - 1, minlength=64)

    def add_packets(self, packets: Packets) -> None:
        """Sums the flowlets within each vector, so that only its two ends need its flow's state."""
        if not len(packets):
            return
        times_ns = packets["time_ns"].astype(np.int64)
        vector_starts = find_vector_starts(packets)
        is_start = np.diff(times_ns, prepend=times_ns[0]) > self.gap_ns
        is_start[vector_starts] = True
        starts = np.flatnonzero(is_start)
        sizes = np.add.reduceat(packets["volume"], starts, dtype=np.int64)
        heads = np.searchsorted(starts, vector_starts)
        tails = np.append(heads[1:], len(starts)) - 1
        finished_sizes = []
        for key, first_ns, last_ns, head_size, tail_size, has_gap in zip(
            get_flow_keys(packets)[vector_starts].tolist(),
            times_ns[vector_starts].tolist(),
            times_ns[np.append(vector_starts[1:], len(packets)) - 1].tolist(),
            sizes[heads].tolist(),
            sizes[tails].tolist(),
            (heads != tails).tolist(),
            strict=True,
        ):
            previous_ns, previous_size = self.open_flowlets.pop(key, (first_ns, 0))
            if abs(first_ns - previous_ns) > self.gap_ns:
                finished_sizes.append(previous_size)
            else:
                head_size += previous_size
            if has_gap:
                finished_sizes.append(head_size)
            self.open_flowlets[key] = last_ns, tail_size if has_gap else head_size
        self.count_sizes(finished_sizes)
        self.count_sizes(np.delete(sizes, np.concatenate([heads, tails])))
        if len(self.open_flowlets) > MAX_OPEN_FLOWLETS:
            self.finish_flowlets(MAX_OPEN_FLOWLETS // 2)

    def finish_flowlets(self, count: int | None = None) -> None:
        """Counts the `count` least recent open flowlets, or all of them."""
        keys = list(islice(self.open_flowlets, count))
        self.count_sizes([self.open_flowlets.pop(key)[1] for key in keys])


def compute_histogram(batches: Iterable[Packets], gap_ns: int) -> dict[int, int]:
    """Returns the number of flowlets by their size in bytes, rounded down to a power of two."""
    histogram = FlowletHistogram(gap_ns)
    with suppress(KeyboardInterrupt):  # ends a live stream
        for packets in batches:
            histogram.add_packets(packets)
    histogram.finish_flowlets()
    return {1 << n: count for n, count in enumerate(histogram.counts.tolist()) if count}


def main() -> None:
    parser = command.create_parser(__doc__)
    parser.add_argument(
        "--gap",
        type=command.parse_positive_number,
        default=0.0005,
        help="the idle time that ends a flowlet, in seconds (default 0.0005)",
    )
    options = parser.parse_args()
    batches = command.read_url(options.url, options, options.follow)
    histogram = compute_histogram(batches, round(options.gap * 1e9))
    print(f"{'MIN_BYTES':>12} {'MAX_BYTES':>12} {'FLOWLETS':>12}")
    for size, count in histogram.items():
        print(f"{size:12} {2 * size - 1:12} {count:12}")


if __name__ == "__main__":
    command.run_command(main)
