"""Writes the first inputs for fuzz_observation into a directory."""

import sys
from pathlib import Path

from support.frames import UDP, build_ethernet, build_ip, build_udp_frame, build_vxlan

ICMPV6, NEIGHBOUR_ADVERTISEMENT, TYPE_ARP = 58, 136, 0x0806
ADVERTISEMENT = bytes([NEIGHBOUR_ADVERTISEMENT]) + bytes(7) + bytes(range(0x20, 0x30))
FRAMES = [
    build_udp_frame(),
    build_udp_frame("fd00::1", "fd00::2"),
    build_ethernet(build_ip("10.1.0.1", "10.1.0.2", UDP, build_vxlan(7, build_udp_frame()))),
    build_ethernet(build_ip("fd00::1", "fd00::2", ICMPV6, ADVERTISEMENT, ttl=255)),
    build_ethernet(bytes.fromhex("0001080006040001") + bytes(range(1, 21)), ethertype=TYPE_ARP),
]

for index, frame in enumerate(FRAMES):
    for selector in range(28):
        Path(sys.argv[1], f"seed{index}-{selector}").write_bytes(bytes([selector, index]) + frame)
