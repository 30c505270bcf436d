"""Reads the packet vectors that `tpm --export vectors=URL` writes, as NumPy structured arrays."""

from trumpet.decoder import PACKET_DTYPE, Packets
from trumpet.packets import find_vector_starts, format_address, get_flow_keys, split_intervals
from trumpet.reader import PacketLossWarning, read_vectors

__all__ = [
    "PACKET_DTYPE",
    "PacketLossWarning",
    "Packets",
    "find_vector_starts",
    "format_address",
    "get_flow_keys",
    "read_vectors",
    "split_intervals",
]
