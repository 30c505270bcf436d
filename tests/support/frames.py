"""Builds frames as bytes, one header per function, each around its payload.

Checksums are 0, as checksum offload leaves them in a sender's capture.
"""

from ipaddress import ip_address
from struct import pack

ICMP, IPIP, TCP, UDP, IP6IP, FRAGMENT, GRE, ICMP6, SCTP = 1, 4, 6, 17, 41, 44, 47, 58, 132
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
TYPE_IP = {4: 0x0800, 6: 0x86DD}
TYPE_ETHERNET = 0x6558
VXLAN_PORT, GENEVE_PORT = 4789, 6081
DEFAULT_MACS = ("02:00:00:00:00:01", "02:00:00:00:00:02")  # source and destination
MORE_FRAGMENTS = 0x2000


def build_ethernet(packet, vlans=(), ethertype=None, macs=DEFAULT_MACS):
    """`vlans` is outermost first. `ethertype` defaults to that of the packet's IP version."""
    tags = b"".join(pack("!HH", 0x8100, vlan) for vlan in vlans)
    addresses = bytes.fromhex((macs[1] + macs[0]).replace(":", ""))
    return addresses + tags + pack("!H", ethertype or TYPE_IP[packet[0] >> 4]) + packet


def build_ip(src, dst, protocol, payload, ttl=64, dscp=0, ecn=0, options=b"", ident=0, fragment=0):
    """Builds IPv4 or IPv6, depending on `src`.

    `options`, `ident` and `fragment` (flags and offset) apply only to IPv4.
    """
    src, dst, tos = ip_address(src), ip_address(dst), dscp << 2 | ecn
    if src.version == 6:
        header = pack("!IHBB", 6 << 28 | tos << 20, len(payload), protocol, ttl)
        return header + src.packed + dst.packed + payload
    header_size = 20 + len(options)
    version_and_length = 0x40 | header_size // 4
    header = pack(
        "!BBHHHBBH",
        version_and_length,
        tos,
        header_size + len(payload),
        ident,
        fragment,
        ttl,
        protocol,
        0,
    )
    return header + src.packed + dst.packed + options + payload


def build_udp(src_port, dst_port, data=b""):
    return pack("!HHHH", src_port, dst_port, 8 + len(data), 0) + data


def build_tcp(src_port, dst_port, data=b"", seq=0, ack=0, flags=ACK, window=65535, scale=None):
    options = b"" if scale is None else bytes([1, 3, 3, scale])
    ports_and_seqs = pack("!HHII", src_port, dst_port, seq % 2**32, ack % 2**32)
    return (
        ports_and_seqs
        + pack("!BBHI", (5 + len(options) // 4) << 4, flags, window, 0)
        + options
        + data
    )


def build_dns(ident, rcode=None):
    """Builds the header of a query, or with `rcode` of a response."""
    return pack("!HHH6x", ident, 0x0100 if rcode is None else 0x8180 | rcode, 1)


def build_icmp(icmp_type, code=0, data=b""):
    return pack("!BB6x", icmp_type, code) + data


def build_vxlan(vni, frame):
    return build_udp(49152, VXLAN_PORT, pack("!II", 1 << 27, vni << 8) + frame)


def build_geneve(vni, frame):
    return build_udp(49152, GENEVE_PORT, pack("!HHI", 0, TYPE_ETHERNET, vni << 8) + frame)


def build_gre(packet):
    return pack("!HH", 0, TYPE_IP[packet[0] >> 4]) + packet


def build_udp_frame(
    src="10.0.0.1", dst="10.0.0.2", src_port=1000, dst_port=2000, volume=100, vlans=()
):
    """Builds an Ethernet frame whose IP length is `volume`."""
    header_size = len(build_ip(src, dst, UDP, build_udp(0, 0)))
    return build_ethernet(
        build_ip(src, dst, UDP, build_udp(src_port, dst_port, bytes(volume - header_size))), vlans
    )


class TcpConnection:
    """Builds the frames of a TCP connection, and tracks its sequence numbers.

    To simulate loss, retransmission or reordering, omit, repeat or move a segment's frame.
    """

    class Endpoint:
        def __init__(self, address, port, seq):
            self.address, self.port, self.seq, self.peer = address, port, seq, None

        def send(self, size=0, flags=ACK, ack=None, **fields):
            """Returns the next frame. `ack` defaults to the peer's next sequence number."""
            ack = (self.peer.seq if ack is None else ack) if flags & ACK else 0
            segment = build_tcp(
                self.port, self.peer.port, bytes(size), self.seq, ack, flags, **fields
            )
            self.seq += size + bool(flags & SYN) + bool(flags & FIN)
            return build_ethernet(build_ip(self.address, self.peer.address, TCP, segment))

    def __init__(self, client=("10.0.0.1", 40000), server=("10.0.0.2", 80), seqs=(1000, 5000)):
        self.client, self.server = self.Endpoint(*client, seqs[0]), self.Endpoint(*server, seqs[1])
        self.client.peer, self.server.peer = self.server, self.client

    def build_handshake(self, scale=None):
        return [
            self.client.send(flags=SYN, scale=scale),
            self.server.send(flags=SYN | ACK, scale=scale),
            self.client.send(),
        ]
