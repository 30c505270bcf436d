"""Frame parsing in `tpm replay`: encapsulations, fragments, offloads and truncation."""

import re
from struct import pack

import pytest

from support.captures import MS, SECOND, START_NS, build_pcap, build_pcapng, space_frames
from support.encapsulations import (
    ENCAPSULATIONS,
    OUTER4,
    TUNNELS,
    build_fragments,
    build_mpls,
    build_outer_frame,
    build_pppoe,
)
from support.frames import (
    FRAGMENT,
    GRE,
    ICMP,
    ICMP6,
    SCTP,
    SYN,
    TCP,
    UDP,
    VXLAN_PORT,
    build_ethernet,
    build_geneve,
    build_gre,
    build_ip,
    build_tcp,
    build_udp,
    build_vxlan,
)
from support.programs import parse_json_lines, run_tpm

V4, V6 = ("10.0.0.1", "10.0.0.2"), ("2001:db8::1", "2001:db8::2")
FLOWS = "event flow show count() as n, sum(volume) as volume, sum(payload) as payload per 5tuple"
both_versions = pytest.mark.parametrize("endpoints", [V4, V6], ids=["ipv4", "ipv6"])


def replay_capture(capture, events=FLOWS + " every 1h", *options):
    return run_tpm("replay", "--json", "-E", events, *options, "-", input=capture)


def measure_packets(packets, *options, encapsulate=build_ethernet, **file_options):
    return measure_capture(
        build_pcap(space_frames(map(encapsulate, packets)), **file_options), *options
    )


def measure_capture(capture, *options):
    """{(srcIP, dstIP, srcPort, dstPort, protocol, and vlan or vni): (packets, volume, payload)}"""
    firings = parse_json_lines(replay_capture(capture, FLOWS + " every 1h", *options).stdout)
    return {tuple(firing["group"].values()): tuple(firing["values"].values()) for firing in firings}


def get_ip_header_size(endpoints):
    return 20 if endpoints == V4 else 40


def set_ip_length(packet, length):
    offset = 2 if packet[0] >> 4 == 4 else 4
    return packet[:offset] + pack("!H", length) + packet[offset + 2 :]


def build_capture_of_encapsulations(encapsulations, build_packet):
    """Returns a capture with one frame for each encapsulation. The source port is its index."""
    records = [
        (START_NS + index, encapsulation.encapsulate(build_packet(index)), index)
        for index, encapsulation in enumerate(encapsulations.values())
    ]
    return build_pcapng(
        records, link_types=[encapsulation.link_type for encapsulation in encapsulations.values()]
    )


@both_versions
def test_every_encapsulation_yields_the_inner_packet(endpoints):
    def build_packet(port):
        return build_ip(
            *endpoints,
            TCP,
            build_tcp(port, 80, bytes(33), flags=SYN, scale=7),
            ttl=9,
            dscp=46,
            ecn=3,
        )

    events = """event e per 5tuple show count(syn), sum(volume), sum(payload),
                max(ttl), max(dscp), count(ecn)"""
    firings = parse_json_lines(
        replay_capture(build_capture_of_encapsulations(ENCAPSULATIONS, build_packet), events).stdout
    )
    names = list(ENCAPSULATIONS)
    firings_by_name = {names[firing["group"].pop("srcPort")]: firing for firing in firings}
    assert firings_by_name.keys() == ENCAPSULATIONS.keys()
    for name, encapsulation in ENCAPSULATIONS.items():
        tags = {
            key: getattr(encapsulation, key)
            for key in ("vlan", "vni")
            if getattr(encapsulation, key)
        }
        key = {"srcIP": endpoints[0], "dstIP": endpoints[1], "dstPort": 80, "protocol": TCP}
        assert firings_by_name[name]["group"] == key | tags, name
        assert list(firings_by_name[name]["values"].values()) == [
            1,
            len(build_packet(0)),
            33,
            9,
            46,
            1,
        ], name


def test_tunnels_off_measures_the_outer_packet():
    capture = build_capture_of_encapsulations(
        TUNNELS, lambda port: build_ip(*V4, UDP, build_udp(port, 53))
    )
    events = "event e show count(), count(ttl = 255), sum(volume) per vni"
    (firing,) = parse_json_lines(replay_capture(capture, events, "--tunnels", "off").stdout)
    frames = [
        encapsulation.encapsulate(build_ip(*V4, UDP, build_udp(0, 53)))
        for encapsulation in TUNNELS.values()
    ]
    volume = sum(len(frame) - (18 if frame[12] == 0x81 else 14) for frame in frames)
    assert firing["group"] == {"vni": 0}
    assert list(firing["values"].values()) == [len(TUNNELS), len(TUNNELS), volume]


def test_one_tunnel_level_is_decapsulated_by_default():
    middle_packet = build_ip(*V4, GRE, build_gre(build_ip(*V6, UDP, build_udp(1, 2))))
    assert measure_packets(
        [build_outer_frame(GRE, build_gre(middle_packet))], encapsulate=bytes
    ) == {(*V4, 0, 0, GRE): (1, 72, 52)}


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ("0", (*OUTER4, 49152, VXLAN_PORT, UDP)),
        ("on", (*V6, 49152, 6081, UDP, 5)),
        ("2", (*OUTER4, 0, 0, GRE, 6)),
        ("3", (*V4, 1, 2, UDP, 6)),
        ("8", (*V4, 1, 2, UDP, 6)),
    ],
)
def test_nested_tunnels_are_decapsulated_up_to_the_limit(levels, expected):
    inner = build_outer_frame(GRE, build_gre(build_ip(*V4, UDP, build_udp(1, 2))))
    frame = build_outer_frame(
        UDP, build_vxlan(5, build_outer_frame(UDP, build_geneve(6, inner), V6))
    )
    flows = measure_packets([frame] * 100, "--tunnels", levels, encapsulate=bytes)
    assert {flow: values[0] for flow, values in flows.items()} == {expected: 100}


def test_tunnel_ports_are_added_to_the_defaults():
    """Other datagrams are interleaved to use the vector parser. Two ports share their low byte."""
    ports = [VXLAN_PORT, VXLAN_PORT + 256, *range(4800, 4815)]
    body = build_vxlan(9, build_ethernet(build_ip(*V4, UDP, build_udp(1, 2))))[8:]
    frames = [
        build_outer_frame(UDP, build_udp(1, dst_port, body))
        for port in ports
        for dst_port in (port, 53, 53, 53)
    ]
    options = [f"--tunnel-port=vxlan={port}" for port in ports[1:]]
    assert measure_packets(frames, *options, encapsulate=bytes)[*V4, 1, 2, UDP, 9][0] == len(ports)
    assert measure_packets(frames, encapsulate=bytes)[*V4, 1, 2, UDP, 9][0] == 1


def test_tunnel_without_inner_ip_counts_as_the_outer_packet():
    arp = build_ethernet(bytes(28), [5], 0x0806)
    bodies = [build_vxlan(9, arp), build_udp(49152, VXLAN_PORT, bytes(54))]
    assert measure_packets(
        [build_outer_frame(UDP, body) for body in bodies], encapsulate=bytes
    ) == {(*OUTER4, 49152, VXLAN_PORT, UDP): (2, 2 * 82, 2 * 54)}


def test_vlans_and_vnis_separate_flows():
    segment = build_ip(*V4, TCP, build_tcp(1, 2, bytes(10)))
    frames = [build_ethernet(segment), build_ethernet(segment, [1]), build_ethernet(segment, [2])]
    frames += [
        build_outer_frame(UDP, build_vxlan(vni, build_ethernet(segment))) for vni in (1, 2, 2)
    ]
    events = "event e show count(is_lost) per vlan, vni event f where vni = 2 show count()"
    firings = parse_json_lines(replay_capture(build_pcap(space_frames(frames)), events).stdout)
    assert {(*firing["group"].values(), *firing["values"].values()) for firing in firings} == {
        (0, 0, 0),
        (1, 0, 0),
        (2, 0, 0),
        (0, 1, 0),
        (0, 2, 1),
        (2,),
    }


def test_ipv4_options_and_ipv6_extension_headers():
    hop_by_hop, routing, authentication, destination = 0, 43, 51, 60
    chain = pack("!BB6x", routing, 0) + pack("!BB22x", FRAGMENT, 2)
    chain += pack("!BxHI", authentication, 0, 1) + pack("!BB22x", destination, 4)
    chain += pack("!BB6x", TCP, 0)
    segment = build_tcp(1, 2, bytes(5))
    assert measure_packets(
        [
            build_ip(*V4, TCP, segment, options=b"\1" * 40),
            build_ip(*V6, hop_by_hop, chain + segment),
        ]
    ) == {
        (*V4, 1, 2, TCP): (1, 85, 5),
        (*V6, 1, 2, TCP): (1, 137, 5),
    }


@both_versions
def test_later_fragments_count_in_the_flow_of_the_first(endpoints):
    first_fragments = build_fragments(*endpoints, UDP, build_udp(1, 2, b"\7" * 100), 48, ident=1)
    second_fragments = build_fragments(*endpoints, UDP, build_udp(3, 4, b"\7" * 60), 48, ident=2)
    orphan = build_fragments(*endpoints, UDP, build_udp(5, 6, b"\7" * 60), 48, ident=3)[1]
    assert measure_packets(
        [
            first_fragments[0],
            second_fragments[0],
            first_fragments[2],
            orphan,
            second_fragments[1],
            first_fragments[1],
        ]
    ) == {
        (*endpoints, 1, 2, UDP): (3, sum(map(len, first_fragments)), 100),
        (*endpoints, 3, 4, UDP): (2, sum(map(len, second_fragments)), 60),
        (*endpoints, 0, 0, UDP): (1, len(orphan), 20),
    }


def test_fragment_does_not_match_an_expired_datagram_id():
    first, later = map(build_ethernet, build_fragments(*V4, UDP, build_udp(1, 2, bytes(60)), 48))
    flows = measure_capture(build_pcap([(START_NS, first), (START_NS + 100 * SECOND, later)]))
    assert flows.keys() == {(*V4, 1, 2, UDP), (*V4, 0, 0, UDP)}


def test_tunnel_fragments_sum_to_the_inner_packet():
    inner = build_ip(*V4, TCP, build_tcp(1, 2, bytes(1460)))
    fragments = build_fragments(*OUTER4, UDP, build_vxlan(9, build_ethernet(inner)), 1480)
    assert measure_packets(fragments) == {(*V4, 1, 2, TCP, 9): (2, 1500, 1460)}


def test_packet_quoted_in_an_icmp_error_is_payload():
    unreachable = pack("!BB6x", 3, 3)
    errors = [
        build_ip(
            *endpoints, protocol, unreachable + build_ip(*endpoints[::-1], UDP, build_udp(1, 2))
        )
        for endpoints, protocol in [(V4, ICMP), (V6, ICMP6)]
    ]
    assert measure_packets(errors) == {
        (*V4, 0, 0, ICMP): (1, 56, 28),
        (*V6, 0, 0, ICMP6): (1, 96, 48),
    }


def test_sctp_has_ports_and_esp_has_none():
    body = pack("!HH", 1, 2) + bytes(26)
    assert measure_packets([build_ip(*V4, SCTP, body), build_ip(*V4, 50, body)]) == {
        (*V4, 1, 2, SCTP): (1, 50, 18),
        (*V4, 0, 0, 50): (1, 50, 30),
    }


@both_versions
@pytest.mark.parametrize("snap_length", [96, 262144])
def test_offloaded_and_jumbo_frames(endpoints, snap_length):
    def build_segment(port):
        return build_ip(*endpoints, TCP, build_tcp(port, 80))

    packets = [
        build_ip(*endpoints, TCP, build_tcp(1, 80, bytes(8900))),
        set_ip_length(build_segment(2), 0) + bytes(90000),
    ]
    assert measure_packets(packets, snap_length=snap_length) == {
        (*endpoints, 1, 80, TCP): (1, get_ip_header_size(endpoints) + 8920, 8900),
        (*endpoints, 2, 80, TCP): (1, get_ip_header_size(endpoints) + 90020, 90000),
    }


def test_ipv6_jumbogram_has_its_length_in_an_option():
    packet = set_ip_length(
        build_ip(*V6, 0, pack("!BBBBI", TCP, 0, 0xC2, 4, 70028) + build_tcp(1, 2)), 0
    )
    assert measure_packets([packet]) == {(*V6, 1, 2, TCP): (1, 70068, 70000)}


def test_ip_length_is_trusted_over_an_anonymised_frame():
    assert measure_packets([build_ip(*V4, TCP, build_tcp(1, 2, bytes(1460)))[:40]]) == {
        (*V4, 1, 2, TCP): (1, 1500, 1460)
    }


@pytest.mark.parametrize(("snap_length", "ports"), [(34, (0, 0)), (38, (1, 2)), (50, (1, 2))])
def test_short_snap_length_keeps_the_captured_fields(snap_length, ports):
    flows = measure_packets(
        [build_ip(*V4, TCP, build_tcp(1, 2, bytes(100)))], snap_length=snap_length
    )
    assert flows == {(*V4, *ports, TCP): (1, 140, 100)}


def test_skipped_packets_are_counted_by_reason():
    valid = build_ip(*V4, UDP, build_udp(1, 2))
    not_ip = [
        build_ethernet(bytes(28), ethertype=0x0806),
        build_pppoe(b"\xc0\x21echo"),
        build_mpls(b"\x10" * 30),
    ]
    truncated = [
        b"",
        build_ethernet(valid)[:13],
        build_ethernet(valid, [1])[:16],
        build_ethernet(valid)[:33],
    ]
    malformed = [build_ethernet(b"\x44" + valid[1:]), build_ethernet(set_ip_length(valid, 19))]
    records = space_frames([*not_ip, *truncated, *malformed, build_ethernet(valid)]) + [
        (START_NS + 20 * MS, valid, 1)
    ]
    summary = replay_capture(build_pcapng(records, link_types=(1, 147))).stderr
    assert "Measured 1 of 11 packets." in summary
    assert re.findall(r"^  (\d+ .*)", summary, re.MULTILINE) == [
        "3 not IP",
        "1 of an unknown link type",
        "4 cut off before the end of the IP header",
        "2 with a malformed IP header",
    ]


def test_every_truncation_of_every_frame_is_measured_or_skipped():
    packets = [
        build_ip(*endpoints, TCP, build_tcp(1, 2, flags=SYN, scale=7)) for endpoints in (V4, V6)
    ]
    records = [
        (START_NS + index * 2 * SECOND + size * MS, frame[:size], index)
        for index, encapsulation in enumerate(ENCAPSULATIONS.values())
        for frame in map(encapsulation.encapsulate, packets)
        for size in range(len(frame))
    ]
    capture = build_pcapng(
        records, link_types=[encapsulation.link_type for encapsulation in ENCAPSULATIONS.values()]
    )
    events = "event e at source show count(), count(is_lost), max(rtt), max(rwnd) every 1h"
    result = replay_capture(capture, events)
    (firing,) = parse_json_lines(result.stdout)
    measured = firing["values"]["count()"]
    assert f"Measured {measured:,} of {len(records):,} packets." in result.stderr
    assert 0 < measured < len(records)
