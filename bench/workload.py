"""Traffic and events like the paper's: the smallest TCP frames, and 8 events a packet."""

from pathlib import Path

from support.captures import SECOND, START_NS, build_pcap
from support.frames import TCP, build_ethernet, build_ip, build_tcp

PAYLOAD_BYTES = 6
GAP_NS = 67.2  # 10 Gb/s
CHUNK_PACKETS = 100_000


def write_paper_capture(path: Path, packet_count: int, flow_count: int) -> Path:
    """Writes flows in round-robin order, from 10.5.0.0/16 to port 2500 in 10.4.0.0/16."""
    template = build_ethernet(
        build_ip("10.5.0.0", "10.4.0.0", TCP, build_tcp(1024, 2500, bytes(PAYLOAD_BYTES), ack=1))
    )
    with path.open("wb") as file:
        file.write(build_pcap([]))
        for first in range(0, packet_count, CHUNK_PACKETS):
            records = []
            for index in range(first, min(first + CHUNK_PACKETS, packet_count)):
                round_index, flow = divmod(index, flow_count)
                frame = bytearray(template)
                frame[28:30] = (flow * 40503 % 65536).to_bytes(2)
                frame[32:34] = (flow * 25171 % 65536).to_bytes(2)
                frame[34:36] = (1024 + flow // 65536).to_bytes(2)
                frame[38:42] = (round_index * PAYLOAD_BYTES).to_bytes(4)
                records.append((START_NS // SECOND * SECOND + int(index * GAP_NS), frame))
            file.write(build_pcap(records)[24:])
    return path


def format_paper_events(count: int) -> str:
    """Returns the text of `count` events, none of which fires."""
    aggregates = ("count()", "sum(volume)", "sum(is_lost)")
    return "".join(
        f"event e{n} where dstIP = 10.4.{n // 16 % 256}.{n // 8 % 2 * 128}/25"
        f" and srcIP = 10.{5 >> n % 8 << n % 8}.0.0/{16 - n % 8} and dstPort = {n // 4096}..2500"
        f" when {aggregates[n % 3]} > 1000000000\n"
        for n in range(count)
    )
