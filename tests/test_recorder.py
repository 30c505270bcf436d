"""`then record`, from the packets on the wire to a capture that tshark reads."""

import json
import random

from support.captures import MS, START_NS, US, write_pcap
from support.frames import ACK, TCP, build_ethernet, build_ip, build_tcp, build_udp_frame
from support.programs import run_command, run_tpm
from support.testbed import Testbed
from support.traffic import wait_until_delivered

FIELDS = "frame.time_epoch vlan.id ip.src ip.dst ipv6.src ipv6.dst ip.len ipv6.plen ip.ttl ip.id"
FIELDS += (
    " ip.dsfield tcp.srcport tcp.seq_raw tcp.ack_raw tcp.flags tcp.window_size_value udp.srcport"
)


def dissect_capture(capture, fields=FIELDS, display_filter=""):
    columns = [argument for field in fields.split() for argument in ("-e", field)]
    return run_command(
        "tshark", "-nr", capture, "-Y", display_filter, "-T", "fields", *columns
    ).stdout.splitlines()


def replay_with_recording(directory, records, events, *options):
    capture = write_pcap(directory / "in.pcap", records)
    result = run_tpm("replay", "-E", events, "--recordings", directory, *options, capture)
    return capture, sorted(directory.glob("*.pcapng")), result.stderr


def test_replay_records_the_groups_headers_around_the_incident(tmp_path):
    rng = random.Random(1)

    def build_frame(dst):
        src = "2001:db8::9" if ":" in dst else f"10.1.0.{rng.randrange(3)}"
        header_fields = {
            "seq": rng.getrandbits(32),
            "ack": rng.getrandbits(32),
            "window": rng.getrandbits(16),
        }
        segment = build_tcp(
            rng.randrange(1, 4), 80, b"SECRET" * rng.randrange(9), flags=ACK, **header_fields
        )
        packet = build_ip(src, dst, TCP, segment, ttl=rng.randrange(1, 256), dscp=rng.randrange(64))
        return build_ethernet(packet, vlans=rng.choice([(), (7,)]))

    targets = ["10.0.0.1", "10.0.0.2", "2001:db8::1"]
    records = [(START_NS + n * 100 * US, build_frame(rng.choice(targets))) for n in range(3000)]
    records += [(START_NS + 155 * MS + 1, build_udp_frame(dst="10.0.0.1", volume=1400))]
    records += [
        (START_NS + 295 * MS + 1, build_udp_frame("2001:db8::9", "2001:db8::1", volume=1400))
    ]
    events = "event big when max(volume) > 1000 per dstIP then record"
    capture, (first, last), _ = replay_with_recording(tmp_path, sorted(records), events)

    def dissect_interval(address, from_ms, until_ms):
        span = (
            f"frame.time_relative >= {from_ms / 1000} and frame.time_relative < {until_ms / 1000}"
        )
        return dissect_capture(capture, display_filter=f"{address} and {span}")

    assert dissect_capture(first) == dissect_interval("ip.dst == 10.0.0.1", 100, 210)
    assert dissect_capture(last) == dissect_interval("ipv6.dst == 2001:db8::1", 240, 350)
    assert len(dissect_capture(first)) > 300
    assert b"SECRET" not in first.read_bytes() + last.read_bytes()


def test_recording_is_partial_when_the_ring_is_too_small(tmp_path):
    records = [(START_NS + n * 100, build_udp_frame()) for n in range(20_000)]
    events = "event e when count() > 1 then record"
    assert "saved 20000 packets in" in replay_with_recording(tmp_path, records, events)[2]
    assert (
        "packets (partial) in"
        in replay_with_recording(tmp_path, records, events, "--core-memory", "16MB")[2]
    )


INCAST = """
event incast where dstIP = 10.0.0.1 and dstPort = 5001 per dstIP every 200ms then record
  when count(sum(volume) > 20KB per srcIP) >= 3
"""


def test_recording_of_a_real_incast_identifies_its_flows(network, processes, traffic, scratch):
    addresses = [f"10.0.0.{n}" for n in range(1, 6)]
    switch, receiver, *senders = network.add_switched_hosts(
        *(f"{address}/24" for address in addresses)
    )
    switch.throttle("port0", "rate 200mbit burst 16k limit 60k")
    connections = [traffic.connect_tcp(sender, receiver, 5001) for sender in senders]
    testbed = Testbed(network, processes, {"victim": receiver, "sender": senders[0]})
    testbed.add_events(INCAST)
    controller = testbed.controller
    (listed,) = (row for row in controller.query("list") if row["name"] == "incast")
    assert listed["hosts"] == 1  # the sender only records

    def trigger_incast():
        connections[-1].sendall(bytes(100))
        for connection in connections[:-1]:
            connection.sendall(bytes(60_000))
        wait_until_delivered(*connections)
        testbed.wait_for_watermark()
        return [
            row
            for row in controller.query("history", "--event", "incast")
            if row["kind"] == "firing"
        ]

    incident_id = testbed.subscriber.wait_until(trigger_incast, "an incident")[0]["incident"]
    testbed.subscriber.wait_until(
        lambda: not controller.query("show", incident_id)[0]["recording"]["partial"]
    )

    (report,) = controller.query("show", incident_id)
    flows = report["recording"]["flows"]
    incast_sources = set(addresses[1:4])
    assert {flow["group"]["srcIP"] for flow in flows[:3]} == incast_sources
    assert report["recording"]["step_us"] == 100
    assert all(sum(flow["timeline"]) == flow["bytes"] for flow in flows)
    shown = controller.run_tem("show", incident_id).stdout
    assert all(f"tcp {address}:" in shown for address in incast_sources)
    assert "█" in shown

    query = f"""SELECT src, sum(bytes) AS bytes FROM vectors WHERE incident = {incident_id}
        AND host = 'victim' AND dst = '{addresses[0]}' GROUP BY src HAVING sum(bytes) > 20000"""
    bytes_by_source = {row["src"]: row["bytes"] for row in controller.query("sql", query)}
    assert set(bytes_by_source) == incast_sources

    controller.run_tem("packets", incident_id, "-w", scratch / "out.pcapng", "--all-copies")
    rows = [
        line.split("\t")
        for line in dissect_capture(scratch / "out.pcapng", "frame.interface_name ip.src ip.len")
    ]
    assert {src for host, src, _ in rows if host == "sender"} == set(addresses[:2])
    for address, total in bytes_by_source.items():
        assert sum(int(size) for *labels, size in rows if labels == ["victim", address]) == total
    assert json.loads(controller.run_tem("history", "--json", "--incident", incident_id).stdout)[
        "group"
    ] == {"dstIP": addresses[0]}
    testbed.stop()
