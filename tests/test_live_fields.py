"""Connection, DNS and ICMP events on real kernel traffic, with each fault and without it."""

import signal
import socket
import time
from collections import Counter
from struct import pack

import pytest

from support.captures import SECOND
from support.programs import ROOT, TPM, get_start_ns, run_command, wait_until
from support.testbed import Testbed
from support.traffic import wait_for_next_window, wait_until_delivered

HEARTBEAT = "event heartbeat show count() every 100ms"
SERVER = "10.0.0.2"


class Monitor:
    """`tpm run` on a host's eth0."""

    def __init__(self, processes, host, *bundled_names, events=""):
        files = [f"--events={ROOT}/events/{name}.events" for name in bundled_names]
        options = ["--interface=eth0", "--json", "--core-memory=16MB", "-E", HEARTBEAT + events]
        self.process = processes.start(*host.prefix, TPM, "run", *options, *files)
        self.wait_for_windows(100)

    def wait_for_windows(self, every_ms):
        """Waits until the current window of `every_ms` has been printed."""
        every_ns = every_ms * SECOND // 1000
        end_ns = (time.time_ns() // every_ns + 1) * every_ns
        self.process.wait_until(
            lambda: any(get_start_ns(f) >= end_ns for f in self.process.read_firings("heartbeat"))
        )

    def get_groups(self, *events):
        return [(e, firing["group"]) for e in events for firing in self.process.read_firings(e)]

    def repeat_until_fired(self, event, send):
        """On a busy machine one call of send() may not fit in a window. Returns the first group."""

        def has_fired():
            send()
            self.wait_for_windows(100)
            return self.get_groups(event)

        return wait_until(has_fired, f"{event} to fire")[0][1]


def add_drop_rule(host, condition):
    chain = f"chain c {{ type filter hook input priority 0; {condition} drop; }}"
    host.run("nft", "-f", "-", input=f"table inet t {{ {chain}; }}")


def start_connections(traffic, client, port, count=6):
    for _ in range(count):
        connection = traffic.sockets.enter_context(
            client.open_socket(socket_type=socket.SOCK_STREAM)
        )
        connection.setblocking(False)
        connection.connect_ex((SERVER, port))


def test_refused_unanswered_and_slow_connections(network, processes, traffic):
    client, server = network.add_host_pair()
    names = ("refused_connections", "unanswered_connections", "slow_handshakes")
    monitor = Monitor(processes, client, *names)
    for _ in range(10):  # An abortive close sends a RST, which refuses nothing.
        connection = traffic.connect_tcp(client, server, 60000)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, pack("ii", 1, 0))
        connection.close()
    monitor.wait_for_windows(1000)
    assert monitor.get_groups(*names) == []

    # The servers' ports are above the clients', so only the SYN identifies the client.
    group = monitor.repeat_until_fired(names[0], lambda: start_connections(traffic, client, 65001))
    assert group == {"serverIP": SERVER, "serverPort": 65001}
    add_drop_rule(server, "tcp dport 60000")
    start_connections(traffic, client, 60000)
    group = monitor.repeat_until_fired(names[1], lambda: None)
    assert group == {"serverIP": SERVER, "serverPort": 60000}
    assert monitor.get_groups(names[2]) == []
    server.run("nft", "flush", "ruleset")
    assert monitor.repeat_until_fired(names[2], lambda: None) == group


def build_query(ident, name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return pack("!HHH6x", ident, 0x0100, 1) + labels + pack("!xHH", 1, 1)


def resolve(client, name, count, while_pending=lambda: None):
    with client.open_socket() as resolver:
        resolver.settimeout(30)
        resolver.connect((SERVER, 53))
        for ident in range(count):
            resolver.send(build_query(ident, name))
        while_pending()
        return [resolver.recv(512)[3] & 15 for _ in range(count)]


def resolve_over_tcp(client, name):
    with client.open_socket(socket_type=socket.SOCK_STREAM) as resolver:
        resolver.connect((SERVER, 53))
        query = build_query(7, name)
        resolver.send(pack("!H", len(query)) + query)
        return resolver.recv(512)[5] & 15


def read_tshark_fields(path, display_filter, *fields):
    options = [f"-e{field}" for field in fields]
    output = run_command("tshark", "-nr", path, "-Y", display_filter, "-Tfields", *options).stdout
    return [line.split("\t") for line in output.splitlines()]


def test_dns_with_a_real_server_agrees_with_tshark(network, processes, tmp_path):
    client, server = network.add_host_pair()
    zone = ["--host-record=web.test,10.0.0.9", "--local=/test/", "--no-resolv", "--no-hosts"]
    options = ["--no-daemon", "--conf-file=/dev/null", f"--listen-address={SERVER}"]
    dnsmasq = processes.start(*server.prefix, "dnsmasq", *options, *zone)
    dnsmasq.wait_for_text("started")
    report = (
        " event codes where dnsRcode >= 0 show count(), sum(dns_latency) per dnsRcode every 100ms"
    )
    monitor = Monitor(processes, client, "dns_errors", "slow_dns", events=report)
    tcpdump = client.start_capture(processes, tmp_path / "dns.pcap", snap_length=1500)

    rcodes = resolve(client, "web.test", 20) + resolve(client, "absent.test", 10)
    rcodes.append(resolve_over_tcp(client, "absent.test"))
    monitor.wait_for_windows(1000)
    assert monitor.get_groups("dns_errors") == []
    slow_count = len(monitor.get_groups("slow_dns"))  # not 0 only if dnsmasq was starved of CPU
    group = monitor.repeat_until_fired(
        "dns_errors", lambda: rcodes.extend(resolve(client, "no.upstream.example", 10))
    )
    assert group == {"srcIP": SERVER}

    def resume_later():
        time.sleep(0.4)
        dnsmasq.popen.send_signal(signal.SIGCONT)

    dnsmasq.popen.send_signal(signal.SIGSTOP)
    rcodes += resolve(client, "web.test", 10, resume_later)
    monitor.wait_for_windows(1000)
    assert monitor.get_groups("slow_dns")[slow_count:][:1] == [("slow_dns", {"srcIP": SERVER})]

    tcpdump.stop()
    rows = read_tshark_fields(
        tmp_path / "dns.pcap", "dns.flags.response == 1", "dns.flags.rcode", "dns.time"
    )
    counts, latency = Counter(), 0
    for firing in monitor.process.read_firings("codes"):
        counts[firing["group"]["dnsRcode"]] += firing["values"]["count()"]
        latency += firing["values"]["sum(dns_latency)"]
    assert counts == Counter(int(rcode) for rcode, _ in rows) == Counter(rcodes)
    assert counts.keys() == {0, 3, 5}
    # tcpdump and the monitor each read the clock for themselves.
    assert latency == pytest.approx(sum(float(seconds) for _, seconds in rows), rel=0.05)
    assert bool(slow_count) <= any(float(seconds) > 0.2 for _, seconds in rows[:31])


def test_unreachables_and_roce_congestion(network, processes, traffic):
    client, server = network.add_host_pair()
    monitor = Monitor(processes, client, "unreachables", "roce_congestion")
    roce = traffic.connect_udp(server, client, 4791)
    pinger = traffic.sockets.enter_context(client.open_socket(socket.AF_INET, socket.SOCK_RAW, 1))

    def send_roce(opcode):
        wait_for_next_window(100)
        for _ in range(200):
            roce.send(bytes([opcode]) + bytes(31))

    for _ in range(10):
        pinger.sendto(bytes.fromhex("0800f7ff00000000"), (SERVER, 0))
    send_roce(0x04)
    monitor.wait_for_windows(5000)
    assert monitor.get_groups("unreachables", "roce_congestion") == []

    sender = traffic.sockets.enter_context(client.open_socket())
    group = monitor.repeat_until_fired(
        "unreachables", lambda: [sender.sendto(b"x", (SERVER, 9)) for _ in range(6)]
    )
    assert group == {"srcIP": SERVER, "icmpCode": 3}
    assert monitor.repeat_until_fired("roce_congestion", lambda: send_roce(0x81)) == {
        "srcIP": SERVER
    }


def test_path_mtu_black_hole_and_short_stall(network, processes, traffic):
    client, server = network.add_host_pair()
    monitor = Monitor(processes, client, "black_hole", "zero_window")
    bulk, interactive = (traffic.connect_tcp(client, server, port) for port in (80, 22))
    bulk.sendall(bytes(20_000))
    interactive.sendall(bytes(50))
    wait_until_delivered(bulk, interactive)
    monitor.wait_for_windows(2000)
    assert monitor.get_groups("black_hole", "zero_window") == []

    def send_small_segment():
        interactive.sendall(bytes(50))
        wait_until_delivered(interactive)

    add_drop_rule(server, "meta length > 1400")
    bulk.sendall(bytes(5000))
    group = monitor.repeat_until_fired("black_hole", send_small_segment)
    assert group == {"srcIP": client.address, "dstIP": SERVER}
    server.run("nft", "flush", "ruleset")

    with (
        server.open_socket(socket_type=socket.SOCK_STREAM) as listener,
        client.open_socket(socket_type=socket.SOCK_STREAM) as sender,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        listener.bind((SERVER, 81))
        listener.listen()
        sender.connect((SERVER, 81))
        with listener.accept()[0] as receiver:

            def stall_briefly():
                size = sender.send(bytes(20_000), socket.MSG_DONTWAIT)
                time.sleep(0.06)
                receiver.recv(size, socket.MSG_WAITALL)

            assert monitor.repeat_until_fired("zero_window", stall_briefly)["dstPort"] == 81


def test_interface_direction_and_host_across_a_fleet(network, processes, traffic):
    _, a, b, c = network.add_switched_hosts("10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
    senders = [traffic.connect_udp(a, receiver, 9000) for receiver in (b, c)]
    testbed = Testbed(network, processes, {"sender": a, "canary-1": b, "web-1": c})
    clauses = "show count() per interface, direction, dstMAC, host every 100ms"
    testbed.add_events(
        f'event received where dstPort = 9000 and host = "canary-*" {clauses}\n'
        f'event sent where dstPort = 9000 and interface = "eth?" at source {clauses}'
    )
    for sender in senders:
        sender.send(b"x")
    testbed.wait_for_watermark()

    def get_groups(event):
        return sorted(tuple(firing["group"].values()) for firing in testbed.read_firings(event))

    macs = [host.run("cat", "/sys/class/net/eth0/address").stdout.strip() for host in (b, c)]
    assert get_groups("received") == [("canary-1", macs[0], "eth0", "ingress")]
    assert get_groups("sent") == [("sender", mac, "eth0", "egress") for mac in sorted(macs)]
