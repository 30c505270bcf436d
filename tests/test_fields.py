"""The extended fields, in the cases that the reference evaluator does not generate."""

import json
import re
from struct import pack

import pytest

from support.captures import MS, SECOND, START_NS, build_pcapng, space_frames, write_pcap
from support.frames import (
    ACK,
    FRAGMENT,
    GRE,
    ICMP,
    RST,
    SYN,
    TCP,
    UDP,
    TcpConnection,
    build_dns,
    build_ethernet,
    build_gre,
    build_icmp,
    build_ip,
    build_tcp,
    build_udp,
    build_udp_frame,
)
from support.paced_monitor import start_paced_host
from support.programs import Controller, run_replay, run_tem, run_tpm, wait_until

CLIENT, SERVER = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def replay(tmp_path):
    """Replays frames 1 ms apart, or records, and returns each row as its keys and its values."""

    def run(clauses, frames):
        records = frames if isinstance(frames[0], tuple) else space_frames(frames)
        return read_rows(clauses, write_pcap(tmp_path / "in.pcap", records))

    return run


def read_rows(clauses, capture):
    firings = run_replay(f"event e every 1h {clauses}", capture)
    return [(*firing["group"].values(), *firing["values"].values()) for firing in firings]


def build_dns_frame(message, protocol=UDP, seq=0):
    is_response = message[2 + 2 * (protocol == TCP)] >= 0x80
    ends, ports = ((SERVER, CLIENT), (53, 4000)) if is_response else ((CLIENT, SERVER), (4000, 53))
    body = build_udp(*ports, message) if protocol == UDP else build_tcp(*ports, message, seq)
    return build_ethernet(build_ip(*ends, protocol, body))


def refuse_connection(port, client=CLIENT):
    connection = TcpConnection((client, 1000), (SERVER, port))
    return [connection.client.send(flags=SYN), connection.server.send(flags=RST | ACK)]


def test_pipelined_and_retransmitted_dns_over_tcp(replay):
    def frame_messages(*messages):
        return b"".join(pack("!H", len(message)) + message for message in messages)

    queries = build_dns_frame(frame_messages(build_dns(1), build_dns(2)), TCP)
    second, first = (
        build_dns_frame(frame_messages(build_dns(ident, rcode)), TCP, seq)
        for ident, rcode, seq in ((2, 3, 0), (1, 2, 14))
    )
    continuation = build_dns_frame(b"\xff" * 40, TCP, 28)
    frames = [queries, second, second, first, continuation]
    assert replay("show count(), max(dns_latency) per dnsRcode", frames) == [
        (None, 3, None),
        (2, 1, 0.003),
        (3, 1, 0.001),
    ]


def test_dns_retransmission_with_the_same_timestamp_is_no_response(replay):
    message = build_dns(1, 3)
    response = build_dns_frame(pack("!H", len(message)) + message, TCP)
    records = [(START_NS, response)] * 2
    assert replay("show count() per dnsRcode", records) == [(None, 1), (3, 1)]


@pytest.mark.parametrize(("retry_seconds", "expected"), [(1, 1.5), (6, 0.5)])
def test_repeated_dns_query_keeps_its_time_for_five_seconds(replay, retry_seconds, expected):
    query, response = build_dns_frame(build_dns(1)), build_dns_frame(build_dns(1, 0))
    retry_ns = START_NS + retry_seconds * SECOND
    records = [(START_NS, query), (retry_ns, query), *[(retry_ns + 500 * MS, response)] * 2]
    assert replay("show count(dns_latency), max(dns_latency)", records) == [(1, expected)]


def test_dns_counts_at_the_last_fragment_and_icmp_at_the_first(replay):
    def build_ipv6_fragment(offset_and_flags, data):
        header = pack("!BBHI", UDP, 0, offset_and_flags, 1)
        return build_ethernet(build_ip("fd00::2", "fd00::1", FRAGMENT, header + data))

    message, too_big = build_udp(53, 4000, build_dns(1, 3)), build_icmp(3, 4)
    frames = [build_ipv6_fragment(1, message), build_ipv6_fragment(24, bytes(50))]
    frames += [build_ethernet(build_ip(CLIENT, SERVER, ICMP, too_big, fragment=f)) for f in (0, 1)]
    assert replay(
        "show count(is_fragment), count(is_too_big), max(payload) per icmpType, dnsRcode", frames
    ) == [
        (None, None, 2, 0, 12),
        (None, 3, 1, 0, 50),
        (3, None, 0, 1, 0),
    ]


def test_tunnel_without_ethernet_has_the_outer_macs(replay):
    inner = build_ip(CLIENT, SERVER, UDP, build_udp(1, 2))
    macs = ("52:54:00:ab:cd:ef", "02:00:00:00:00:09")
    frames = [build_ethernet(build_ip("fd00::1", "fd00::2", GRE, build_gre(inner)), macs=macs)]
    for value in ("52:54:00:00:00:00/24", "52-54-00-AB-CD-EF", "5254.00ab.cdef"):
        rows = replay(f"where srcMAC = {value} show count() per srcIP, outerDstIP, dstMAC", frames)
        assert rows == [(CLIENT, "fd00::2", macs[1], 1)]


def test_captures_give_the_interface_and_direction_that_they_recorded(tmp_path):
    clauses = "show count() per interface, direction"
    frames = [build_udp_frame(dst_port=port, volume=100 + port) for port in range(3)]
    points = [(0, 1), (1, 2), (2,)]
    records = [(START_NS + n * MS, frames[n], *points[n]) for n in range(3)]
    (tmp_path / "a.pcapng").write_bytes(build_pcapng(records, (1, 1, 1), names=["eth0", 'tap"1']))
    assert read_rows(clauses, tmp_path / "a.pcapng") == [
        (None, None, 1),
        ("eth0", "ingress", 1),
        ('tap"1', "egress", 1),
    ]
    sll2_frame = pack("!HHIHBB8x", 0x0800, 0, 7, 1, 4, 6) + frames[0][14:]
    capture = write_pcap(tmp_path / "b.pcap", [(START_NS, sll2_frame)], link_type=276)
    assert read_rows(clauses, capture) == [("7", "egress", 1)]


def test_template_takes_extended_keys(tmp_path):
    events = """
        event refused where is_refused when count() > 0 per serverIP, serverPort, dstMAC, dscp, host
          every 10ms then install detail lasting 1s
        template detail
          where serverIP = $serverIP/24 and serverPort = $serverPort and srcMAC != $dstMAC
            or dscp = $dscp and host != $host
          show count() per serverPort every 100ms"""
    frames = refuse_connection(8080) + refuse_connection(8081)
    syn = TcpConnection((CLIENT, 1001), ("10.0.0.77", 8081)).client.send(flags=SYN)
    others = [syn[:6] * 2 + syn[12:], syn, build_udp_frame()]
    records = space_frames(frames) + space_frames(others, start=START_NS + 250 * MS)
    firings = run_replay(events, write_pcap(tmp_path / "in.pcap", records))
    rows = [(f["event"], f["group"], f["values"]) for f in firings if f["event"] != "refused"]
    assert rows == [("detail.2", {"serverPort": 8081}, {"count()": 1})]


def test_recording_selects_by_server(tmp_path):
    frames = refuse_connection(8080) + refuse_connection(8080, "10.0.0.9") + refuse_connection(9)
    capture = write_pcap(tmp_path / "in.pcap", space_frames(frames))
    event = "event e when count(is_refused) > 1 per serverIP, serverPort then record"
    run_tpm("replay", "-E", event, "--recordings", tmp_path, capture)
    [recording] = tmp_path.glob("*.pcapng")
    assert read_rows("show count() per serverPort", recording) == [(8080, 4)]


def test_incident_keeps_its_keys_in_the_history_and_across_a_restart(processes):
    controller = Controller(processes, "--deadline", "30s")
    start_paced_host(controller)
    clauses = "when count() > 0 and prev(count()) > 0 every 50ms hold 1h"
    controller.add_events(f"event e per serverIP, interface, direction, icmpType {clauses}")

    def get_incidents():
        return controller.query("history", "--event", "e")

    [incident] = wait_until(get_incidents)
    assert incident["group"] == {
        "serverIP": CLIENT,
        "interface": "net_pcap0",
        "direction": "ingress",
        "icmpType": None,
    }
    controller.process.stop()
    firing_count = json.loads(
        run_tem("history", "--json", "--state", controller.state_directory).stdout.splitlines()[0]
    )["firings"]
    controller.start()
    wait_until(lambda: sum(row["firings"] for row in get_incidents()) > firing_count + 2)
    assert [(row["incident"], row["group"]) for row in get_incidents()] == [
        (incident["incident"], incident["group"])
    ]


def test_host_that_the_filter_excludes_is_never_missing(processes):
    controller = Controller(processes)
    start_paced_host(controller, "canary-1", SERVER)
    other = start_paced_host(controller, "web-1", "10.0.0.3")
    subscriber = controller.start_subscriber()
    controller.add_events(
        'event canary where host = "canary-*" show count() every 50ms\n'
        "event all show count() every 50ms"
    )
    other.kill()

    def is_only_unfiltered_event_partial():
        times = {f["time"] for f in subscriber.read_firings("canary") if not f.get("partial")}
        missing = [f for f in subscriber.read_firings("all") if f.get("missing_hosts") == ["web-1"]]
        return any(firing["time"] in times for firing in missing)

    subscriber.wait_until(is_only_unfiltered_event_partial)


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ("where protocol = udp when p99(rtt) > 5ms", "`rtt` needs TCP.*`dns_latency`"),
        ("where protocol != tcp when count(is_refused) / count() > 1%", "`is_refused` needs TCP"),
        (
            "where dstPort = 80 and protocol = icmp show count()",
            "`dstPort` needs ports.*`icmpType`",
        ),
        ("where protocol = tcp and icmpType = 3 show count()", "`icmpType` needs ICMP"),
        ("where is_too_big when max(rwnd) = 0", "`rwnd` needs TCP"),
        ("where protocol = icmp when count(dnsRcode = 2) > 0", "`dnsRcode` needs DNS"),
        ("where protocol = tcp and is_cnp show count()", "`is_cnp` needs UDP"),
        ("where dnsRcode = NXDOMIAN show count()", "did you mean `NXDOMAIN`"),
        ("where srcMAC = 52:54:00 show count()", "is not a MAC address"),
        ("where direction = inbound show count()", "`ingress` or `egress`"),
        ("where host = web1 show count()", 'host = "web1"'),
        ("where host = 10.0.0.1 show count()", "use `ip`"),
        ("where icmpType = 256 show count()", "from 0 to 255"),
    ],
)
def test_error_points_to_what_works(clauses, expected):
    assert re.search(expected, run_tem("check", "-E", f"event e {clauses}", status=2).stderr)


def test_events_that_can_fire_and_older_names_are_accepted():
    events = """
        let interface = {80}  let handshake_time = {443}  let refused = {SERVFAIL, 5}
        let macs = {52:54:00:00:00:00/24}
        event is_refused where dstPort in {interface, handshake_time} show count() as direction
        event b where protocol = udp when count(rtt) = 0 or p99(rtt) > 5ms
        event c where protocol = icmp and dstPort != 80 and port in {0..10} show count()
        event d where protocol = icmp or dstPort = 80 when count(syn) > 0 and count(is_too_big) > 0
        event e where dnsRcode in refused and srcMAC not in macs and dscp not in {0} show count()"""
    assert "warning: " in run_tem("check", "-E", events).stderr
