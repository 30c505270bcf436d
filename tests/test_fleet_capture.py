"""`tem capture`, `tem packets` and `tem show --by` on real traffic, checked with tshark."""

import signal
from collections import Counter

from support.programs import TEM, run_command, wait_until
from support.testbed import Testbed
from support.traffic import send_datagrams, wait_until_delivered

TCP_FAULTS = (
    "tcp.analysis.retransmission or tcp.analysis.out_of_order or tcp.analysis.duplicate_ack"
    " or tcp.analysis.lost_segment or tcp.analysis.ack_lost_segment"
)


def dissect(capture, fields, display_filter=""):
    columns = [argument for field in fields.split() for argument in ("-e", field)]
    result = run_command("tshark", "-nr", capture, "-Y", display_filter, "-T", "fields", *columns)
    return [tuple(line.split("\t")) for line in result.stdout.splitlines()]


def start_capture(controller, path, *arguments):
    process = controller.processes.start(
        TEM, "capture", "--state", controller.state_directory, "-w", path, *arguments
    )
    process.wait_for_text("capturing on")
    return process


def test_capture_equals_tcpdump_at_the_sender(network, processes, traffic, scratch):
    client, server = network.add_host_pair()
    testbed = Testbed(network, processes, {"client": client, "server": server})
    controller = testbed.controller
    unrelated = traffic.connect_udp(client, server, 9)
    tcpdump = client.start_capture(processes, scratch / "reference.pcap", "tcp")
    captures = {
        name: start_capture(controller, scratch / name, "--for", "1h", *arguments)
        for name, arguments in {
            "once": ["port = 5001"],
            "copies": ["--all-copies", "where port = 5001"],
            "syn": ["syn or synack"],
            "one_way": ["dstPort", "=", "5001"],
        }.items()
    }
    connection = traffic.connect_tcp(client, server, 5001, mbps=20)
    connection.sendall(b"SECRET" * 50_000)
    send_datagrams(unrelated, 20)
    wait_until_delivered(connection)
    for _ in range(3):  # a host holds its packets for up to 100 ms
        testbed.wait_for_watermark()
    tcpdump.stop()
    for process in captures.values():
        assert "ended early on client, server" in process.stop(signal.SIGINT).stderr
    wait_until(lambda: [host["events"] for host in controller.query("hosts")] == [1, 1])

    fields = "ip.src ip.id ip.len tcp.seq_raw tcp.ack_raw tcp.flags tcp.window_size_value"
    expected = dissect(scratch / "reference.pcap", fields)
    assert len(expected) > 200
    assert Counter(dissect(scratch / "once", fields)) == Counter(expected)
    assert Counter(dissect(scratch / "copies", fields)) == Counter(expected * 2)
    assert dissect(scratch / "syn", fields) == expected[:2]
    assert Counter(dissect(scratch / "one_way", fields)) == Counter(
        row for row in expected if row[0] == client.address
    )
    assert len(dissect(scratch / "once", "ip.id", TCP_FAULTS)) == len(
        dissect(scratch / "reference.pcap", "ip.id", TCP_FAULTS)
    )
    assert len(dissect(scratch / "copies", "ip.id", TCP_FAULTS)) > 200
    assert b"SECRET" not in (scratch / "once").read_bytes()


def test_timed_capture_ends_and_names_a_missing_host(network, processes, traffic, scratch):
    client, server = network.add_host_pair()
    testbed = Testbed(network, processes, {"client": client, "server": server})
    sender = traffic.connect_udp(client, server, 9)

    def capture_datagrams():
        process = start_capture(testbed.controller, scratch / "out", "--for", "1s", "port = 9")
        send_datagrams(sender, 500)
        return process.wait().stderr

    wait_until(lambda: capture_datagrams().endswith("captured 500 packets\n"))
    assert dissect(scratch / "out", "udp.dstport ip.len") == [("9", "1000")] * 500
    testbed.monitors["client"].stop()
    wait_until(lambda: "500 packets; the capture is partial" in capture_datagrams())
    assert dissect(scratch / "out", "frame.interface_name") == [("server",)] * 500


FLOOD = """
event flood where dstIP = 10.0.0.1 when count(protocol = udp) >= 150 per dstIP every 500ms
  then record
"""


def test_recording_of_a_reflection_flood(network, processes, traffic, scratch):
    addresses = [f"10.0.0.{n}" for n in range(1, 5)]
    _, victim, client, *reflectors = network.add_switched_hosts(*(f"{a}/24" for a in addresses))
    connection = traffic.connect_tcp(client, victim, 5001, mbps=20)
    traffic.connect_udp(client, victim, 7000)
    sockets = [traffic.sockets.enter_context(host.open_socket()) for host in reflectors]
    for reflector in sockets:
        reflector.bind(("", 123))
        reflector.connect((victim.address, 7000))
    testbed = Testbed(network, processes, {"victim": victim, "client": client})
    testbed.add_events(FLOOD)
    controller = testbed.controller

    def trigger_flood():
        connection.sendall(bytes(30_000))
        wait_until_delivered(connection)
        for reflector in sockets:
            send_datagrams(reflector, 100, volume=1400)
        testbed.wait_for_watermark()
        return controller.query("history", "--event", "flood")

    incident = wait_until(trigger_flood, "an incident")[0]["incident"]

    def read_recording(*options):
        return controller.query("show", incident, *options)[0]["recording"]

    wait_until(lambda: not read_recording()["partial"])

    def write_packets(name, *options):
        controller.run_tem("packets", incident, "-w", scratch / name, *options)
        return scratch / name

    once, copies = write_packets("once"), write_packets("copies", "--all-copies")
    fields = "ip.src ip.id tcp.seq_raw tcp.ack_raw"
    packets = dissect(once, fields, "tcp")
    assert {source for source, *_ in packets} == {victim.address, client.address}
    assert len(packets) == len(set(packets))
    assert set(packets) <= set(dissect(copies, fields, "tcp"))
    assert len(dissect(once, "ip.id", TCP_FAULTS)) < 5 < len(dissect(copies, "ip.id", TCP_FAULTS))
    of_client = dissect(write_packets("client", "--host", "client"), "frame.interface_name ip.src")
    assert set(of_client) == {("client", victim.address), ("client", client.address)}
    assert "no packets from the host db" in (
        controller.run_tem("packets", incident, "--host", "db", status=1).stderr
    )

    flood_sizes = [int(size) for (size,) in dissect(once, "ip.len", "udp.srcport == 123")]
    by_port = read_recording("--by", "srcPort, protocol")
    top = by_port["flows"][0]
    assert top["group"] == {"srcPort": 123, "protocol": 17}
    assert (top["packets"], top["flow_count"]) == (len(flood_sizes), 2)
    assert top["bytes"] == sum(top["timeline"]) == sum(flood_sizes)
    assert sum(group["bytes"] for group in by_port["flows"]) == read_recording()["bytes"]
    (subnet,) = read_recording("--by", "srcIP/24")["flows"]
    assert subnet["group"] == {"srcIP": "10.0.0.0/24"}
    by_host = read_recording("--by", "host")["flows"]
    assert {(group["group"]["host"],): group["packets"] for group in by_host} == Counter(
        dissect(copies, "frame.interface_name")
    )
    assert "  1  srcPort=123 " in controller.run_tem("show", incident, "--by", "srcPort").stdout
    assert "--by:1:1: " in controller.run_tem("show", incident, "--by", "sport", status=2).stderr
