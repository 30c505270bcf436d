"""A frame builder for each link layer, capture header and tunnel that the product parses."""

from collections.abc import Callable
from struct import pack
from typing import NamedTuple

from .captures import build_erf_record
from .frames import (
    FRAGMENT,
    GENEVE_PORT,
    GRE,
    IP6IP,
    IPIP,
    TYPE_ETHERNET,
    TYPE_IP,
    UDP,
    build_ethernet,
    build_geneve,
    build_gre,
    build_ip,
    build_udp,
    build_vxlan,
)

NULL, ETHERNET, PPP, RAW, LOOP, SLL, SLL2 = 0, 1, 9, 101, 108, 113, 276
CISCO_HDLC, PPI, ERF, NFLOG, IPOIB, PKTAP = 104, 192, 197, 239, 242, 258
OUTER4, OUTER6 = ("192.0.2.1", "192.0.2.2"), ("2001:db8:ffff::1", "2001:db8:ffff::2")


class Encapsulation(NamedTuple):
    encapsulate: Callable[[bytes], bytes]
    link_type: int = ETHERNET
    vlan: int = 0
    vni: int = 0


def get_ip_version(packet):
    return packet[0] >> 4


def get_ethertype(packet):
    return TYPE_IP[get_ip_version(packet)]


def make_loopback_builder(byte_order, ipv6_family):
    return lambda packet: (
        pack(byte_order + "I", 2 if get_ip_version(packet) == 4 else ipv6_family) + packet
    )


def build_sll(protocol, payload):
    return pack("!HHH8sH", 0, 1, 6, b"", protocol) + payload


def build_tagged(packet, *tags):
    """`tags` are (TPID, TCI) pairs, outermost first."""
    frame = build_ethernet(packet)
    return frame[:12] + b"".join(pack("!HH", *tag) for tag in tags) + frame[12:]


def build_mpls(payload, label_count=1, vlans=()):
    stack = [
        16 + label << 12 | (label == label_count - 1) << 8 | 64 for label in range(label_count)
    ]
    return build_ethernet(pack(f"!{label_count}I", *stack) + payload, vlans, 0x8847)


def build_ppp(packet):
    return pack("!H", 0x21 if get_ip_version(packet) == 4 else 0x57) + packet


def build_pppoe(payload, vlans=()):
    return build_ethernet(pack("!BBHH", 0x11, 0, 1, len(payload)) + payload, vlans, 0x8864)


def build_snap(packet):
    payload = b"\xaa\xaa\x03\0\0\0" + pack("!H", get_ethertype(packet)) + packet
    return build_ethernet(payload, ethertype=len(payload))


def build_outer_frame(protocol, payload, endpoints=OUTER4, vlans=()):
    return build_ethernet(build_ip(*endpoints, protocol, payload, ttl=255, dscp=63), vlans)


def build_gre_frame(flags, protocol, payload):
    return build_outer_frame(GRE, pack("!HH", flags, protocol) + payload)


def build_ip_in_ip(packet, endpoints):
    return build_outer_frame(IPIP if get_ip_version(packet) == 4 else IP6IP, packet, endpoints)


def build_geneve_with_options(packet):
    header = pack("!BBHI", 3, 0, get_ethertype(packet), 9 << 8) + pack("!HBB8x", 0x102, 1, 2)
    return build_outer_frame(UDP, build_udp(1, GENEVE_PORT, header + packet))


def build_vxlan_gpe(packet):
    header = pack("!BHBI", 0x0C, 0, 1 if get_ip_version(packet) == 4 else 2, 9 << 8)
    return build_outer_frame(UDP, build_udp(1, 4790, header + packet))


def build_erspan3(packet, subheader):
    header = pack("!IIIHH", 1, 2 << 28, 0, 0, subheader) + bytes(8 * subheader)
    return build_gre_frame(0x1000, 0x22EB, header + build_ethernet(packet))


def insert_tag(tag_type, tag, frame):
    """Inserts `tag_type` and `tag` after the frame's MAC addresses."""
    return frame[:12] + pack("!H", tag_type) + tag + frame[12:]


def build_nsh(packet):
    return pack("!BBBBI16x", 0x0F, 0xC6, 1, 1 if get_ip_version(packet) == 4 else 2, 0x1FF) + packet


def build_nflog(packet, device=2, hook=1):
    attributes = [(1, pack("!HBx", 0x800, hook)), (10, b"drop\0"), (4, pack("!I", device))]
    parts = [
        pack("<HH", 4 + len(value), attribute_type) + value + bytes(-len(value) % 4)
        for attribute_type, value in [*attributes, (9, packet)]
    ]
    return b"\2\0\0\1" + b"".join(parts)


def build_pktap(frame, name="en0", direction=1):
    return pack("<III24sI68x", 108, 1, ETHERNET, name.encode(), direction) + frame


def build_ppi(link_type, frame):
    return pack("<BBHI8x", 0, 0, 16, link_type) + frame


def build_wifi(packet):
    """Builds an 802.11 QoS data frame."""
    return (
        b"\x88\x01" + bytes(24) + b"\xaa\xaa\x03\0\0\0" + pack("!H", get_ethertype(packet)) + packet
    )


def build_gtp_u(packet, extension_count=0):
    optional_fields = (
        b"\0\0\0" + b"\x85\1\0\x09" * extension_count + b"\0" if extension_count else b""
    )
    header = pack("!BBHI", 0x34 if optional_fields else 0x30, 255, len(optional_fields + packet), 7)
    return build_outer_frame(UDP, build_udp(2152, 2152, header + optional_fields + packet))


def build_srv6(frame):
    return build_outer_frame(43, pack("!BBBBI16x", 143, 2, 4, 0, 0) + frame, OUTER6)


LINK_LAYERS = {
    "ethernet": Encapsulation(build_ethernet),
    "padding_and_checksum": Encapsulation(lambda p: build_ethernet(p) + b"\xff" * 22),
    "vlan": Encapsulation(lambda p: build_tagged(p, (0x8100, 0xF000 | 4094)), vlan=4094),
    "priority_tag": Encapsulation(lambda p: build_tagged(p, (0x8100, 0xE000))),
    "qinq": Encapsulation(lambda p: build_tagged(p, (0x88A8, 1), (0x8100, 2)), vlan=2),
    "three_tags": Encapsulation(
        lambda p: build_tagged(p, (0x9100, 1), (0x8100, 2), (0x8100, 3)), vlan=3
    ),
    "llc_snap": Encapsulation(build_snap),
    "mpls": Encapsulation(build_mpls),
    "mpls_stack_in_vlan": Encapsulation(lambda p: build_mpls(p, 4, [5]), vlan=5),
    "mpls_pseudowire": Encapsulation(
        lambda p: build_mpls(bytes(4) + build_ethernet(p, [6]), 2), vlan=6
    ),
    "pppoe": Encapsulation(lambda p: build_pppoe(build_ppp(p))),
    "pppoe_compressed_in_qinq": Encapsulation(
        lambda p: build_pppoe(build_ppp(p)[1:], [1, 2]), vlan=2
    ),
    "ppp": Encapsulation(lambda p: b"\xff\x03" + build_ppp(p), PPP),
    "raw": Encapsulation(bytes, RAW),
    "raw_12": Encapsulation(bytes, 12),
    "raw_14": Encapsulation(bytes, 14),
    "null_darwin": Encapsulation(make_loopback_builder("<", 30), NULL),
    "null_freebsd_big_endian": Encapsulation(make_loopback_builder(">", 28), NULL),
    "loop": Encapsulation(make_loopback_builder(">", 24), LOOP),
    "sll": Encapsulation(lambda p: build_sll(get_ethertype(p), p), SLL),
    "sll_vlan": Encapsulation(
        lambda p: build_sll(0x8100, pack("!HH", 7, get_ethertype(p)) + p), SLL, vlan=7
    ),
    "sll2": Encapsulation(lambda p: pack("!HHIHBB8x", get_ethertype(p), 0, 2, 1, 0, 6) + p, SLL2),
    "cisco_hdlc": Encapsulation(lambda p: pack("!HH", 0x0F00, get_ethertype(p)) + p, CISCO_HDLC),
    "vn_tag": Encapsulation(lambda p: insert_tag(0x8926, bytes(4), build_ethernet(p, [8])), vlan=8),
    "fabricpath": Encapsulation(
        lambda p: build_ethernet(b"\0\x40" + build_ethernet(p, [8]), (), 0x8903), vlan=8
    ),
    "pbb": Encapsulation(
        lambda p: build_ethernet(bytes(4) + build_ethernet(p, [8]), [3], 0x88E7), vlan=8
    ),
    "nsh": Encapsulation(lambda p: build_ethernet(build_nsh(p), ethertype=0x894F)),
    "macsec": Encapsulation(lambda p: insert_tag(0x88E5, bytes(6), build_ethernet(p)) + bytes(16)),
    "macsec_with_channel": Encapsulation(
        lambda p: insert_tag(0x88E5, b"\x20" + bytes(13), build_ethernet(p))
    ),
}

# The capture reader removes these headers, so the library never sees them.
CAPTURE_HEADERS = {
    "nflog": Encapsulation(build_nflog, NFLOG),
    "pktap": Encapsulation(lambda p: build_pktap(build_ethernet(p)), PKTAP),
    "pktap_as_user2": Encapsulation(lambda p: build_pktap(build_ethernet(p)), 149),
    "ppi": Encapsulation(lambda p: build_ppi(ETHERNET, build_ethernet(p)), PPI),
    "ppi_with_wifi": Encapsulation(lambda p: build_ppi(105, build_wifi(p)), PPI),
    "ipoib": Encapsulation(lambda p: pack("!40xH2x", get_ethertype(p)) + p, IPOIB),
    "erf": Encapsulation(lambda p: build_erf_record(build_ethernet(p), extension_count=2), ERF),
    "erf_with_ppp": Encapsulation(
        lambda p: build_erf_record(b"\xff\x03" + build_ppp(p), record_type=1), ERF
    ),
}

TUNNELS = {
    "vxlan": Encapsulation(
        lambda p: build_outer_frame(UDP, build_vxlan(2**24 - 1, build_ethernet(p))), vni=2**24 - 1
    ),
    "vxlan_over_ipv6": Encapsulation(
        lambda p: build_outer_frame(UDP, build_vxlan(9, build_ethernet(p)), OUTER6), vni=9
    ),
    "vxlan_with_two_vlans": Encapsulation(
        lambda p: build_outer_frame(UDP, build_vxlan(9, build_ethernet(p, [2])), vlans=[1]),
        vlan=2,
        vni=9,
    ),
    "vxlan_gpe": Encapsulation(build_vxlan_gpe, vni=9),
    "geneve": Encapsulation(
        lambda p: build_outer_frame(UDP, build_geneve(9, build_ethernet(p))), vni=9
    ),
    "geneve_with_options": Encapsulation(build_geneve_with_options, vni=9),
    "gre": Encapsulation(lambda p: build_outer_frame(GRE, build_gre(p))),
    "gre_over_ipv6": Encapsulation(lambda p: build_outer_frame(GRE, build_gre(p), OUTER6)),
    "gre_with_all_fields": Encapsulation(
        lambda p: build_gre_frame(0xB000, get_ethertype(p), pack("!III", 0, 9, 1) + p), vni=9
    ),
    "nvgre": Encapsulation(
        lambda p: build_gre_frame(
            0x2000, TYPE_ETHERNET, pack("!I", 9 << 8 | 1) + build_ethernet(p)
        ),
        vni=9,
    ),
    "pptp": Encapsulation(
        lambda p: build_gre_frame(0x3081, 0x880B, pack("!HHII", 2, 1, 1, 1) + build_ppp(p))
    ),
    "erspan_1": Encapsulation(lambda p: build_gre_frame(0, 0x88BE, build_ethernet(p))),
    "erspan_2": Encapsulation(
        lambda p: build_gre_frame(0x1000, 0x88BE, pack("!III", 1, 1 << 28, 0) + build_ethernet(p))
    ),
    "erspan_3": Encapsulation(lambda p: build_erspan3(p, False)),
    "erspan_3_with_subheader": Encapsulation(lambda p: build_erspan3(p, True)),
    "ip_in_ipv4": Encapsulation(lambda p: build_ip_in_ip(p, OUTER4)),
    "ip_in_ipv6": Encapsulation(lambda p: build_ip_in_ip(p, OUTER6)),
    "gtp_u": Encapsulation(build_gtp_u),
    "gtp_u_with_extensions": Encapsulation(lambda p: build_gtp_u(p, 2)),
    "tzsp": Encapsulation(
        lambda p: build_outer_frame(
            UDP, build_udp(1, 37008, b"\1\0\0\1\0\x29\2ab\1" + build_ethernet(p))
        )
    ),
    "mpls_in_udp": Encapsulation(
        lambda p: build_outer_frame(UDP, build_udp(1, 6635, build_mpls(p, 2)[14:]))
    ),
    "mpls_in_ip": Encapsulation(lambda p: build_outer_frame(137, build_mpls(p)[14:])),
    "nsh_in_vxlan_gpe": Encapsulation(
        lambda p: build_outer_frame(
            UDP, build_udp(1, 4790, pack("!II", 0x0C000004, 9 << 8) + build_nsh(p))
        ),
        vni=9,
    ),
    "ethernet_in_srv6": Encapsulation(lambda p: build_srv6(build_ethernet(p))),
}

ENCAPSULATIONS = LINK_LAYERS | CAPTURE_HEADERS | TUNNELS


def build_fragments(src, dst, protocol, payload, size, ident=1):
    """Returns IP fragments that carry `size` bytes of `payload` each. 8 must divide `size`."""
    packets = []
    for offset in range(0, len(payload), size):
        data, has_more = payload[offset : offset + size], offset + size < len(payload)
        if ":" in src:
            header = pack("!BxHI", protocol, offset | has_more, ident)
            packets.append(build_ip(src, dst, FRAGMENT, header + data))
        else:
            packets.append(
                build_ip(
                    src, dst, protocol, data, ident=ident, fragment=has_more << 13 | offset // 8
                )
            )
    return packets
