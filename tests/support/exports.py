"""Reads what --export writes. The vector decoder follows docs/export.md, and shares no code."""

import struct
from collections import Counter, namedtuple
from ipaddress import IPv4Address, IPv6Address

Flow = namedtuple("Flow", "src dst src_port dst_port protocol vlan vni")
Packet = namedtuple(
    "Packet", "time_ns volume seq ack window ip_id tcp_flags headers ttl traffic_class has_tcp"
)
BLOCK_HEADER = struct.Struct("<3sBIIIQ")
IPFIX_HEADER = struct.Struct("!HHIII")


def iterate_varints(data):
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0


def decode_vector(varints):
    def read_address():
        if next(varints) == 0:
            return str(IPv4Address(next(varints)))
        return str(IPv6Address(next(varints) << 64 | next(varints)))

    assert next(varints) == 1
    flow = Flow(read_address(), read_address(), *[next(varints) for _ in range(5)])
    packets, time_ns, features = [], 0, [0] * 10
    for _ in range(next(varints)):
        mask = next(varints)
        time_ns += next(varints)
        for index in range(10):
            if mask >> index & 1:
                zigzag = next(varints)
                features[index] = (features[index] + (zigzag >> 1 ^ -(zigzag & 1))) % 2**32
        packets.append(packet := Packet(time_ns, *features))
        features[1] = (packet.seq + packet.has_tcp * (packet.volume - packet.headers)) % 2**32
        features[4] += packet.ip_id != 0
    return flow, packets


def decode_vectors(data):
    """Returns the complete blocks' vectors, as (flow, packets), and their count of lost packets."""
    vectors, lost_total, offset = [], 0, 0
    while offset + BLOCK_HEADER.size <= len(data):
        magic, version, size, vector_count, packet_count, lost_count = BLOCK_HEADER.unpack_from(
            data, offset
        )
        offset += BLOCK_HEADER.size + size
        if offset > len(data):
            break
        varints = iterate_varints(data[offset - size : offset])
        block = [decode_vector(varints) for _ in range(vector_count)]
        assert (magic, version, next(varints, None)) == (b"TPV", 1, None)
        assert sum(len(packets) for _, packets in block) == packet_count
        vectors += block
        lost_total += lost_count
    return vectors, lost_total


def count_vector_packets(data):
    return sum(len(packets) for _, packets in decode_vectors(data)[0])


def split_ipfix_messages(data):
    """Returns each complete message as (sequence number, id of its first set, bytes)."""
    messages = []
    while len(data) >= IPFIX_HEADER.size:
        version, size, _, sequence, _ = IPFIX_HEADER.unpack_from(data)
        assert version == 10
        if size > len(data):
            break
        messages.append((sequence, int.from_bytes(data[16:18]), bytes(data[:size])))
        data = data[size:]
    return messages


def sum_flow_records(records, member="packets"):
    """Returns the total of `member` for each direction, by (srcIP, srcPort, dstIP, dstPort)."""
    totals = Counter()
    for record in records:
        if flow := record.get("flow"):
            source, destination = (flow["srcIP"], flow["srcPort"]), (flow["dstIP"], flow["dstPort"])
            totals[*source, *destination] += record[member]
            totals[*destination, *source] += record.get("reverse", {}).get(member, 0)
    return +totals
