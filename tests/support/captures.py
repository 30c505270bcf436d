"""Writes capture files from records, which are pairs of a time in nanoseconds and a frame."""

from itertools import zip_longest
from struct import pack

US, MS, SECOND = 10**3, 10**6, 10**9
START_NS = 1_700_000_000 * SECOND  # 2023-11-14T22:13:20Z
LINK_ETHERNET = 1


def space_frames(frames, gap=MS, start=START_NS):
    return [(start + index * gap, frame) for index, frame in enumerate(frames)]


def build_pcap(
    records, link_type=LINK_ETHERNET, snap_length=262144, byte_order="<", nanoseconds=True
):
    magic, tick_ns = (0xA1B23C4D, 1) if nanoseconds else (0xA1B2C3D4, US)
    parts = [pack(byte_order + "IHHIIII", magic, 2, 4, 0, 0, snap_length, link_type)]
    for time, frame in records:
        captured, (seconds, fraction_ns) = frame[:snap_length], divmod(time, SECOND)
        parts += [
            pack(byte_order + "IIII", seconds, fraction_ns // tick_ns, len(captured), len(frame)),
            captured,
        ]
    return b"".join(parts)


def build_pcapng_block(block_type, body, byte_order="<"):
    body += bytes(-len(body) % 4)
    size = pack(byte_order + "I", len(body) + 12)
    return pack(byte_order + "I", block_type) + size + body + size


def build_pcapng(records, link_types=(LINK_ETHERNET,), byte_order="<", names=()):
    """Builds one section, with an interface for each of `link_types`, named by `names`.

    A record's optional third item is the interface index, and its fourth is the direction: 1 for
    inbound and 2 for outbound.
    """
    blocks = [(0x0A0D0D0A, pack(byte_order + "IHHq", 0x1A2B3C4D, 1, 0, -1))]
    resolution_option = pack(byte_order + "HHB3xI", 9, 1, 9, 0)
    for link_type, name in zip_longest(link_types, names):
        name_option = pack(byte_order + "HH", 2, len(name)) + name.encode() if name else b""
        name_option += bytes(-len(name_option) % 4)
        fixed_part = pack(byte_order + "HHI", link_type, 0, 0)
        blocks.append((1, fixed_part + name_option + resolution_option))
    for time, frame, *capture_point in records:
        fields = (*(capture_point[:1] or [0]), *divmod(time, 2**32), len(frame), len(frame))
        flags = b"".join(
            pack(byte_order + "HHI4x", 2, 4, direction) for direction in capture_point[1:]
        )
        blocks.append(
            (6, pack(byte_order + "5I", *fields) + frame + bytes(-len(frame) % 4) + flags)
        )
    return b"".join(build_pcapng_block(block_type, body, byte_order) for block_type, body in blocks)


def build_erf_record(frame, time=0, record_type=2, extension_count=0):
    """The default `record_type` is Ethernet. Pads the record to 8 bytes, like a capture card."""
    extensions = [
        bytes([0x80 * (n + 1 < extension_count)]) + bytes(7) for n in range(extension_count)
    ]
    body = b"".join(extensions) + bytes(2 * (record_type == 2)) + frame
    body += bytes(-len(body) % 8)
    fields = (record_type | 0x80 * bool(extensions), 0, 16 + len(body), 0, len(frame))
    return pack("<Q", -(-(time << 32) // SECOND)) + pack("!BBHHH", *fields) + body


def build_erf(records):
    return b"".join(build_erf_record(frame, time) for time, frame in records)


def write_pcap(path, records, **options):
    path.write_bytes(build_pcap(records, **options))
    return path
