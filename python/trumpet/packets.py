"""Operations on the arrays that read_vectors yields."""

import ipaddress
from collections import defaultdict
from collections.abc import Generator, Iterable

import numpy as np
from numpy.typing import NDArray

from trumpet.decoder import PACKET_DTYPE, Packets

# A vector spans up to a second, and the monitor's cores deliver theirs independently.
MAX_DISORDER_NS = 3 * 10**9

_FLOW_KEY_DTYPE = np.dtype(
    {"names": ["flow"], "formats": ["V44"], "offsets": [32], "itemsize": PACKET_DTYPE.itemsize}
)
# NumPy copies opaque rows several times as fast as rows with fields.
_OPAQUE_DTYPE = np.dtype((np.void, PACKET_DTYPE.itemsize))


def find_group_starts(keys: NDArray[np.generic]) -> NDArray[np.intp]:
    """Returns the index of the first element of each run of equal `keys`."""
    is_start = np.ones(len(keys), bool)
    is_start[1:] = keys[1:] != keys[:-1]
    return np.flatnonzero(is_start)


def find_vector_starts(packets: Packets) -> NDArray[np.intp]:
    """Returns the index of each vector's first row, in an array from read_vectors."""
    return find_group_starts(packets["vector"])


def get_flow_keys(packets: Packets) -> NDArray[np.void]:
    """Returns a view of the fields from `src_ip` to `ip_version` as one value of 44 bytes."""
    return packets.view(_FLOW_KEY_DTYPE)["flow"]


def format_address(address: bytes | np.void, ip_version: int) -> str:
    """Returns the text of a `src_ip` or `dst_ip`."""
    return str(ipaddress.ip_address(bytes(address)[: 4 if ip_version == 4 else 16]))


def sort_by_time(batches: Iterable[Packets]) -> Packets:
    """Returns the rows of all `batches` in order of time. Their `vector` is then meaningless."""
    rows = [np.empty(0, _OPAQUE_DTYPE), *(batch.view(_OPAQUE_DTYPE) for batch in batches)]
    packets = np.concatenate(rows).view(PACKET_DTYPE)
    return packets.take(np.argsort(packets["time_ns"], kind="stable"))


def split_intervals(
    batches: Iterable[Packets], interval_ns: int, max_disorder_ns: int = MAX_DISORDER_NS
) -> Generator[tuple[int, Packets]]:
    """Yields the start of each interval that has packets, and those packets in order of time.

    An interval is yielded once the stream is `max_disorder_ns` past its end. Packets that arrive
    later still, as from a Kafka partition that lags, are yielded as that interval again.
    """
    if interval_ns <= 0:
        raise ValueError(f"interval_ns is {interval_ns}, but must be positive")
    pending: defaultdict[int, list[Packets]] = defaultdict(list)
    for packets in batches:
        intervals = packets["time_ns"] // interval_ns
        order = np.argsort(intervals, kind="stable")
        for indexes in np.split(order, find_group_starts(intervals[order]))[1:]:
            pending[int(intervals[indexes[0]]) * interval_ns].append(packets.take(indexes))
        latest_start_ns = int(packets["time_ns"].max(initial=0)) - max_disorder_ns - interval_ns
        for start_ns in sorted(start for start in pending if start <= latest_start_ns):
            yield start_ns, sort_by_time(pending.pop(start_ns))
    for start_ns in sorted(pending):
        yield start_ns, sort_by_time(pending.pop(start_ns))


def hash_fields(packets: Packets, *names: str) -> NDArray[np.uint64]:
    """Returns a 64-bit hash of the named fields of each row, which sorts faster than they do."""
    hashes = np.zeros(len(packets), np.uint64)
    for name in names:
        field = packets[name]
        is_address = field.dtype.kind == "V"
        for words in field[:, None].view(np.uint64).T if is_address else [field]:
            hashes += words
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> 32
    return hashes
