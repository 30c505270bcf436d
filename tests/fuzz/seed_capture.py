"""Seeds for fuzz_capture: one small capture in each format, byte order and compression."""

import bz2
import gzip
import lzma
import subprocess
import sys
from pathlib import Path
from struct import pack

from support.captures import build_erf, build_pcap, build_pcapng, build_pcapng_block, space_frames
from support.encapsulations import CAPTURE_HEADERS, ENCAPSULATIONS
from support.frames import TCP, build_ip, build_tcp, build_udp_frame

records = space_frames([build_udp_frame(volume=28), build_udp_frame(volume=40)])
simple_packet = build_pcapng_block(3, pack("<I", 42) + records[0][1])
uncompressed = [
    build_capture(records, byte_order=byte_order)
    for build_capture in (build_pcap, build_pcapng)
    for byte_order in "<>"
]
uncompressed += [
    build_pcapng(records, link_types=(1, 101))
    + simple_packet
    + build_pcap(records, nanoseconds=False)
]
uncompressed.append(build_erf(records * 2))
segment = build_ip("10.0.0.1", "10.0.0.2", TCP, build_tcp(1, 2, b"data"), ident=1)
for name in [*CAPTURE_HEADERS, "sll", "sll2"]:
    link_type, frame = ENCAPSULATIONS[name].link_type, ENCAPSULATIONS[name].encapsulate(segment)
    uncompressed.append(
        build_pcapng(
            [(10**9, frame, 0, 1), (10**9, frame, 1, 2)], link_types=(link_type, link_type)
        )
    )
compressed = [
    gzip.compress(uncompressed[0]),
    subprocess.check_output(["zstd"], input=uncompressed[2]),
]
compressed += [bz2.compress(uncompressed[0]), lzma.compress(uncompressed[0], preset=0)]
for index, seed in enumerate(uncompressed + compressed):
    Path(sys.argv[1], f"seed{index}").write_bytes(seed)
