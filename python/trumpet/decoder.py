"""The binding of the C decoder in trumpet/vectors.h. Its calls release the GIL."""

import ctypes
from collections.abc import Buffer
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Packets = NDArray[np.void]

# struct trumpet_packet_row
PACKET_DTYPE = np.dtype(
    [
        ("time_ns", "u8"),
        ("volume", "u4"),
        ("payload", "u4"),
        ("seq", "u4"),
        ("ack", "u4"),
        ("window", "u2"),
        ("ip_id", "u2"),
        ("ttl", "u1"),
        ("traffic_class", "u1"),
        ("tcp_flags", "u1"),
        ("has_tcp", "?"),
        ("src_ip", "V16"),
        ("dst_ip", "V16"),
        ("vni", "u4"),
        ("src_port", "u2"),
        ("dst_port", "u2"),
        ("vlan", "u2"),
        ("protocol", "u1"),
        ("ip_version", "u1"),
        ("vector", "u4"),
    ]
)
ERROR_BYTES = 1024  # struct trumpet_error

_library = ctypes.CDLL(Path(__file__).with_name("libdecoder.so"))
_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_library.trumpet_vectors_scan.argtypes = [_pointer, _size, _pointer, _pointer]
_library.trumpet_vectors_decode_rows.argtypes = [_pointer, _size, _pointer, _size, _pointer]

# Freeing a large block raises glibc's dynamic thresholds (see M_MMAP_THRESHOLD in mallopt(3)).
# Otherwise it returns each freed array to the kernel, and the next one faults its pages in again.
np.empty(16 << 20, np.uint8)


class DecodedBlocks(NamedTuple):
    packets: Packets
    byte_count: int
    lost_packet_count: int


def decode_blocks(data: Buffer) -> DecodedBlocks:
    """Decodes the complete blocks at the start of `data`, up to the first with an invalid header.

    Raises ValueError if that is the first block, or if a block's body is corrupt.
    """
    encoded = np.frombuffer(data, np.uint8)
    address = encoded.ctypes.data
    totals = (ctypes.c_uint64 * 4)()  # struct trumpet_vector_totals
    error = ctypes.create_string_buffer(ERROR_BYTES)
    if _library.trumpet_vectors_scan(address, len(encoded), totals, error) and not totals[0]:
        raise ValueError(error.value.decode())
    byte_count, _, packet_count, lost_packet_count = totals
    packets = np.empty(packet_count, PACKET_DTYPE)
    if _library.trumpet_vectors_decode_rows(
        address, byte_count, packets.ctypes.data, packet_count, error
    ):
        raise ValueError(error.value.decode())
    return DecodedBlocks(packets, byte_count, lost_packet_count)
