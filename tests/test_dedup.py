"""Captures with duplicate packets or a clock step, in both replays and `tpm flows`."""

from struct import pack

import pytest

from support.captures import MS, SECOND, START_NS, US, build_pcap, build_pcapng, space_frames
from support.encapsulations import (
    NFLOG,
    PKTAP,
    SLL,
    SLL2,
    build_fragments,
    build_nflog,
    build_outer_frame,
    build_pktap,
)
from support.frames import (
    TCP,
    UDP,
    TcpConnection,
    build_ethernet,
    build_ip,
    build_tcp,
    build_udp,
    build_udp_frame,
    build_vxlan,
)
from support.programs import TEM, TPM, get_start_ns, parse_json_lines, run_command

TOTALS = "event e show count(), sum(payload), count(is_lost or is_reordered) per srcIP every 1h"
INGRESS, EGRESS = 1, 2  # as in pcapng and PKTAP
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"
both_programs = pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])


def replay_capture(capture, events, *options, program=TPM):
    result = run_command(program, "replay", "--json", "-E", events, *options, "-", input=capture)
    return parse_json_lines(result.stdout)


def get_totals(capture, *options, program=TPM):
    """Returns {source address: [packets, payload bytes, lost or reordered segments]}."""
    firings = replay_capture(capture, TOTALS, *options, program=program)
    return {firing["group"]["srcIP"]: [*firing["values"].values()] for firing in firings}


def build_segment(index, size=1000, source=CLIENT, **fields):
    fields = {"ident": index + 1} | fields
    return build_ip(
        source, SERVER, TCP, build_tcp(5000, 80, bytes(size), seq=index * 1000), **fields
    )


def build_capture(capture_format, observations):
    """Each observation is (time in microseconds, interface index, direction, packet)."""
    if capture_format == "pcapng":
        records = [
            (START_NS + t * US, build_ethernet(p), i, direction)
            for t, i, direction, p in observations
        ]
        return build_pcapng(records, link_types=[1] * 4)
    link_type, encapsulate = {
        "sll": (SLL, lambda _, direction, p: pack("!HHH8xH", 4 * (direction - 1), 1, 6, 0x800) + p),
        "sll2": (
            SLL2,
            lambda i, direction, p: pack("!H2xIHBB8x", 0x800, i, 1, 4 * (direction - 1), 6) + p,
        ),
        "pktap": (
            PKTAP,
            lambda i, direction, p: build_pktap(build_ethernet(p), f"en{i}", direction),
        ),
        "nflog": (
            NFLOG,
            lambda i, direction, p: build_nflog(p, device=i, hook=4 * (direction - 1)),
        ),
    }[capture_format]
    return build_pcap(
        [(START_NS + time * US, encapsulate(*fields)) for time, *fields in observations],
        link_type=link_type,
    )


@pytest.mark.parametrize("capture_format", ["pcapng", "sll", "sll2", "pktap", "nflog"])
def test_packet_counts_once_through_nat_segmentation_and_tunnel(capture_format):
    observations = []
    for index in range(0, 60, 3):
        time = index * 1000
        translated = {"source": "192.0.2.9", "ttl": 63}
        observations += [
            (time, 0, INGRESS, build_segment(index, 3000)),
            (time + 2, 1, INGRESS, build_segment(index, 3000)),
            (time + 900, 2, EGRESS, build_segment(index, 3000, **translated)),
        ]
        for part in range(3):
            frame = build_ethernet(build_segment(index + part, **translated))
            observations.append(
                (time + 910 + part, 3, EGRESS, build_outer_frame(UDP, build_vxlan(7, frame))[14:])
            )
    capture = build_capture(capture_format, observations)
    assert get_totals(capture) == get_totals(capture, program=TEM) == {CLIENT: [20, 60000, 0]}
    flows = run_command(TPM, "flows", "--json", "-", input=capture)
    assert [flow["packets"] for flow in parse_json_lines(flows.stdout)] == [20]
    assert "Left out 100 copies" in flows.stderr


def test_sll_shows_forwarded_packets_without_an_id_once():
    """SLL gives a port and its bridge the same header."""
    received, sent = (build_segment(0, 0, ident=0, ttl=ttl) for ttl in (64, 63))
    hops = [(0, INGRESS, received), (0, INGRESS, received), (9, EGRESS, sent), (700, EGRESS, sent)]
    observations = [
        (1000 * n + time, 0, direction, p) for n in range(10) for time, direction, p in hops
    ]
    assert get_totals(build_capture("sll", observations)) == {CLIENT: [10, 0, 0]}


def test_datagram_fragmented_between_interfaces_counts_once():
    body = build_udp(1, 2, bytes(range(250)) * 8)
    observations = [(0, 0, INGRESS, build_ip(CLIENT, SERVER, UDP, body, ident=1))]
    observations += [
        (5, 1, EGRESS, part) for part in build_fragments(CLIENT, SERVER, UDP, body, 800)
    ]
    assert get_totals(build_capture("sll2", observations)) == {CLIENT: [1, 2000, 0]}


def test_retransmission_on_another_interface_is_not_deduplicated():
    observations = [(0, 0, EGRESS, build_segment(0)), (5, 1, EGRESS, build_segment(0, ident=9))]
    assert get_totals(build_capture("pcapng", observations)) == {CLIENT: [2, 2000, 1]}


def test_identical_ipv6_datagrams_that_change_interface_all_count():
    packet = build_ip("2001:db8::1", "2001:db8::2", UDP, build_udp(1, 2, bytes(10)))
    records = [(START_NS + index * MS, build_ethernet(packet), index // 50) for index in range(100)]
    assert get_totals(build_pcapng(records, link_types=[1, 1])) == {"2001:db8::1": [100, 1000, 0]}


@both_programs
@pytest.mark.parametrize(
    ("delay", "change", "is_duplicate"),
    [
        (0, {}, True),
        (MS, {}, True),
        (MS + 1, {}, False),
        (5 * US, {"ident": 999}, False),
        (5 * US, {"ttl": 63}, False),
    ],
)
def test_mirror_duplicate_counts_but_is_not_a_retransmission(program, delay, change, is_duplicate):
    records = []
    for index in range(50):
        time = START_NS + index * 2 * MS
        records.append((time, build_ethernet(build_segment(index))))
        records.append((time + delay, build_ethernet(build_segment(index, **change))))
    capture, retransmission_count = build_pcap(records), 0 if is_duplicate else 50
    assert get_totals(capture, program=program) == {CLIENT: [100, 100000, retransmission_count]}
    kept_count = 50 + retransmission_count
    assert get_totals(capture, "--dedup", program=program) == {
        CLIENT: [kept_count, kept_count * 1000, retransmission_count]
    }


def test_dedup_keeps_packets_without_an_id_or_with_other_payload():
    packets = [build_ip(CLIENT, SERVER, UDP, build_udp(1, 2, b"a"))] * 2
    packets += [
        build_ip(CLIENT, SERVER, UDP, build_udp(1, 2, data), ident=1) for data in (b"a", b"b", b"b")
    ]
    result = run_command(
        TPM,
        "flows",
        "--dedup",
        "-",
        input=build_pcap(space_frames(map(build_ethernet, packets), US)),
    )
    assert "Measured 4 of 5 packets.\nNot measured:\n  1 dropped as duplicates" in result.stderr


def test_mirror_duplicates_leave_rtt_and_dup_unchanged():
    connection = TcpConnection()
    frames = [
        *connection.build_handshake(),
        connection.client.send(100),
        connection.client.send(100),
    ]
    frames.append(connection.server.send(ack=connection.client.seq - 100))
    records = [
        (START_NS + index * MS + delay, frame[:18] + pack("!H", index + 1) + frame[20:])
        for index, frame in enumerate(frames)
        for delay in (0, 5 * US)
    ]
    events = "event e where dstPort = 80 show count(rtt), max(rtt), dup per 5tuple every 1h"
    (firing,) = replay_capture(build_pcap(records), events)
    assert [*firing["values"].values()] == [2, 0.002, 0]


def build_stepped_capture():
    """100 packets a second for 20 seconds. After 10 seconds the clock steps back by 5."""
    times = (index * 10 * MS - (index >= 1000) * 5 * SECOND for index in range(2000))
    return build_pcap([(START_NS + time, build_udp_frame()) for time in times])


@both_programs
@pytest.mark.parametrize("keys", ["", "per dstIP keep 1min"])
def test_clock_step_causes_no_firing_and_loses_no_packet(program, keys):
    events = f"""event flood when count() > 101 {keys} every 1s
                 event change when count() < 0.9 * prev(count()) {keys} every 1s
                 event busy when count() > 99 {keys} every 1s
                 event report show count() {keys} every 1s
                 event hour when count() > 0 {keys} every 1h"""
    windows_by_event = {}
    for firing in replay_capture(build_stepped_capture(), events, program=program):
        second = (get_start_ns(firing) - START_NS) // SECOND
        row = (firing["values"]["count()"], *["partial"] * ("partial" in firing))
        windows_by_event.setdefault(firing["event"], {})[second] = row
    complete_windows = dict.fromkeys(range(15), (100,))
    assert windows_by_event.pop("report") == complete_windows | {9: (600, "partial")}
    assert windows_by_event.pop("busy") == complete_windows | {9: (101, "partial")}
    assert [*windows_by_event.pop("hour").values()] == [(2000,)]
    assert not windows_by_event
