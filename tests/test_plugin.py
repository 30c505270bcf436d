"""The plugin in unmodified DPDK programs, and the example switch on the library."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from support.captures import space_frames, write_pcap
from support.frames import build_udp_frame
from support.ovs import Switch, provide_loadable_plugin
from support.programs import (
    OPTIMISED_BUILD,
    Controller,
    get_start_ns,
    make_eal_arguments,
    wait_until,
)
from support.traffic import send_datagrams, wait_until_delivered

pytestmark = pytest.mark.xdist_group("polling")  # each keeps both processors busy

MEMORY_OPTIONS = ["--core-memory", "16MB"]
MBUF_COUNT = 8192
COUNT = "event all show count() every 100ms"


@pytest.fixture
def plugin():
    with provide_loadable_plugin() as path:
        yield path


def sum_values(process, event="all", value="count()"):
    return sum(firing["values"][value] for firing in process.read_firings(event))


def count_packets(path):
    return sum(map(int, re.findall(r'"count\(\)":(\d+)', path.read_text())))


def start_testpmd(processes, devices, *options, eal=(), prefix=(), **process_options):
    """Returns a dpdk-testpmd that reads commands from standard input."""
    command = [
        *prefix,
        "nice",
        "stdbuf",
        "-oL",
        "dpdk-testpmd",
        *make_eal_arguments(*devices, lcores="0-1"),
        *eal,
    ]
    options = ["--", "-i", f"--total-num-mbufs={MBUF_COUNT}", "--no-flush-rx", *options]
    testpmd = processes.start(
        *command, *options, stdin=subprocess.PIPE, bufsize=0, **process_options
    )
    testpmd.wait_for_text("testpmd>")
    return testpmd


def stop_testpmd(testpmd):
    """Returns the number of packets that `testpmd` received."""
    testpmd.popen.stdin.write(b"stop\nquit\n")
    return int(re.findall(r"RX-packets: (\d+)", testpmd.wait().stdout)[-1])


@pytest.fixture
def capture(scratch):
    return write_pcap(
        scratch / "in.pcap", space_frames([build_udp_frame(src_port=n) for n in range(200)])
    )


def test_testpmd_counts_a_forwarded_packet_once(processes, scratch, plugin, capture):
    ports = [f"net_pcap{n},rx_pcap={capture},tx_pcap={scratch}/out{n}.pcap" for n in range(2)]
    arguments = {
        "TRUMPET_ARGS": f"--json -o {scratch}/firings {' '.join(MEMORY_OPTIONS)} -E '{COUNT}'"
    }
    testpmd = start_testpmd(processes, ports, eal=["-d", plugin], env=arguments)
    time.sleep(0.1)  # for the plugin to find the ports
    testpmd.popen.stdin.write(b"start\n")
    testpmd.wait_until(lambda: count_packets(scratch / "firings") >= 400)
    assert stop_testpmd(testpmd) == count_packets(scratch / "firings") == 400


def test_plugin_exports_flows_without_an_event(processes, scratch, plugin, capture):
    path, port = scratch / "flows", f"net_pcap0,rx_pcap={capture},tx_pcap={scratch}/out.pcap"
    options = [f"--export=flows=file:{path}", "--idle-timeout=100ms", *MEMORY_OPTIONS]
    arguments = {"TRUMPET_ARGS": " ".join(options)}
    testpmd = start_testpmd(processes, [port], eal=["-d", plugin], env=arguments)
    time.sleep(0.1)  # for the plugin to find the port
    testpmd.popen.stdin.write(b"start\n")
    testpmd.wait_until(lambda: path.read_text().count('"end_reason":"idle"') == 200)
    assert stop_testpmd(testpmd) == 200


def test_invalid_setting_leaves_the_program_forwarding(processes, scratch, plugin, capture):
    port = f"net_pcap0,rx_pcap={capture},tx_pcap={scratch}/out.pcap"
    arguments = {"TRUMPET_ARGS": "-E 'event e when sum(volme) > 1'"}
    testpmd = start_testpmd(processes, [port], "--auto-start", eal=["-d", plugin], env=arguments)
    wait_until(lambda: (scratch / "out.pcap").stat().st_size == capture.stat().st_size)
    assert stop_testpmd(testpmd) == 200
    assert "volme" in testpmd.stderr + testpmd.stdout


def start_vm_sender(processes, socket_path, capture):
    """Starts a virtio-user peer that sends `capture`. It is ready when its link is up."""
    ports = [f"net_virtio_user0,path={socket_path}", f"net_pcap0,rx_pcap={capture}"]
    return start_testpmd(processes, ports, "--burst=8")


def test_vectorised_virtio_counts_reused_mbufs(processes, scratch, plugin):
    """The vectorised virtio receive function never writes ol_flags."""
    vhost = [f"net_vhost0,iface={scratch}/vm.sock"]
    sender = start_testpmd(processes, vhost, "--forward-mode=txonly")
    virtio = f"net_virtio_user0,path={scratch}/vm.sock,vectorized=1,mrg_rxbuf=0,in_order=0"
    eal = ["-d", plugin, "--log-level=pmd.net.virtio.init:info"]
    arguments = {
        "TRUMPET_ARGS": f"--json -o {scratch}/firings {' '.join(MEMORY_OPTIONS)} -E '{COUNT}'"
    }
    receiver = start_testpmd(processes, [virtio], "--forward-mode=rxonly", eal=eal, env=arguments)
    receiver.wait_for_text("using vectorized Rx path")
    for testpmd in (receiver, sender):
        testpmd.popen.stdin.write(b"start\n")
    receiver.wait_until(lambda: count_packets(scratch / "firings") > MBUF_COUNT)
    assert stop_testpmd(receiver) >= count_packets(scratch / "firings")


def test_one_polling_thread_uses_the_memory_of_one_core(processes, scratch, plugin, capture):
    def measure_resident_bytes(testpmd):
        status = Path(f"/proc/{testpmd.pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])

    arguments = {"TRUMPET_ARGS": f"--json -o {scratch}/firings -E '{COUNT}'"}
    port = f"net_pcap0,rx_pcap={capture}"
    testpmd = start_testpmd(processes, [port], "--auto-start", eal=["-d", plugin], env=arguments)
    testpmd.wait_until(lambda: (scratch / "firings").read_text().count("\n") > 5)
    testpmd.wait_until(
        lambda: measure_resident_bytes(testpmd) < 450e6, "spare cores to be released"
    )
    assert measure_resident_bytes(testpmd) > 250e6


def test_controller_name_that_does_not_resolve_yet(network, processes, scratch, plugin):
    namespace = network.add_namespace()
    controller = Controller(processes, prefix=namespace.prefix)
    hosts = scratch / "hosts"
    hosts.touch()
    script = f'mount --bind {hosts} /etc/hosts && exec "$@"'
    prefix = [*namespace.prefix, "sh", "-c", script, "sh"]  # `ip netns exec` unshares the mounts
    options = " ".join(map(str, [*controller.get_host_options("switch", "none"), *MEMORY_OPTIONS]))
    arguments = {"TRUMPET_ARGS": options.replace("127.0.0.1", "controller.test")}
    port = f"net_pcap0,tx_pcap={scratch}/out.pcap"
    testpmd = start_testpmd(
        processes, [port], "--auto-start", eal=["-d", plugin], prefix=prefix, env=arguments
    )
    testpmd.wait_for_text("keeps trying")
    hosts.write_text("127.0.0.1 controller.test\n")
    controller.wait_for_hosts("switch")


def test_example_switch_counts_vm_traffic(processes, scratch, capture):
    ports = [f"net_vhost0,iface={scratch}/vm.sock", f"net_pcap0,tx_pcap={scratch}/uplink.pcap"]
    example = OPTIMISED_BUILD / "examples/vhost-switch"
    switch = processes.start("nice", example, *make_eal_arguments(*ports), "--", COUNT)
    switch.wait_until((scratch / "vm.sock").exists)
    vm = start_vm_sender(processes, scratch / "vm.sock", capture)
    switch.wait_for_text("ready for processing")
    vm.popen.stdin.write(b"start\n")
    switch.wait_until(lambda: sum(map(int, re.findall(r"count\(\) = (\d+)", switch.stdout))) == 200)
    stop_testpmd(vm)
    switch.stop()
    assert (scratch / "uplink.pcap").stat().st_size == capture.stat().st_size


TCP_EVENTS = """
event timing where dstPort = 5001 when count(rtt) > 0 show max(rtt) every 100ms
event congestion where dstPort = 5001 per 5tuple every 50ms
  when 1 - (ack - prev(ack) + dup) / (prev(seq) - prev(ack)) > 0.5 and prev(seq) - prev(ack) > 3KB
"""


def test_open_vswitch_between_namespaces(network, processes, traffic, plugin):
    namespace, hosts = network.add_namespace(), [network.add_namespace() for _ in range(3)]
    controller = Controller(processes, "--deadline", "20s", prefix=namespace.prefix)
    switch = Switch(
        namespace, processes, plugin, [*controller.get_host_options("ovs", "none"), *MEMORY_OPTIONS]
    )

    def attach_host(index):
        network.add_link(
            hosts[index], "eth0", namespace, f"v{index}", (f"10.0.0.{index + 1}/24", None)
        )
        switch.add_port(f"p{index}", f"net_af_packet{index},iface=v{index}")

    attach_host(0)
    attach_host(1)
    controller.wait_for_hosts("ovs")
    subscriber = controller.start_subscriber()
    controller.add_events(COUNT + TCP_EVENTS)
    assert switch.query_telemetry("/trumpet/status")["threads"] >= 2

    def count_ip_packets(counters):
        return counters["packets"] - counters["skipped_not_ip"]

    # A new net_af_packet port briefly receives from other interfaces, before the event exists.
    baseline = count_ip_packets(switch.query_telemetry("/trumpet/counters"))

    # The two directions arrive on different ports, and so on different threads.
    connection = traffic.connect_tcp(hosts[0], hosts[1], 5001, mbps=4)
    connection.sendall(bytes(2_000_000))
    subscriber.wait_until(
        lambda: sum_values(subscriber, "timing", "count(rtt)") > 50, "RTT samples"
    )
    attach_host(2)  # which floods some packets to two ports
    send_datagrams(traffic.connect_udp(hosts[2], hosts[1], 9000), 100, mbps=4)
    start_time_ns = time.time_ns()
    hosts[1].throttle("eth0", "rate 8kbit burst 200 limit 100k")
    subscriber.wait_until(
        lambda: any(get_start_ns(f) > start_time_ns for f in subscriber.read_firings("congestion"))
    )
    hosts[1].run("tc", "qdisc", "del", "dev", "eth0", "root")
    wait_until_delivered(connection)

    def do_counts_match():
        counters = switch.query_telemetry("/trumpet/counters")
        received = switch.count_received("p0", "p1", "p2")
        print(received, sum_values(subscriber), counters)
        # A starved thread publishes late, and its packets count only if their window is still open.
        uncounted = count_ip_packets(counters) - baseline - sum_values(subscriber)
        return counters["packets"] == received and 0 <= uncounted <= counters["late"]

    subscriber.wait_until(do_counts_match, "the counts to equal those of Open vSwitch")

    connection.sendall(bytes(1_000_000))
    switch.run_vsctl("set", "Interface", "p1", "options:n_rxq_desc=1024")
    switch.run_vsctl("del-port", "p2")
    initial_total = sum_values(subscriber)
    wait_until_delivered(connection)
    subscriber.wait_until(
        lambda: sum_values(subscriber) > initial_total + 100, "packets on the reconfigured port"
    )
    assert switch.query_telemetry("/trumpet/status")["ports"] == 2
    switch.process.stop(status=None)


def test_open_vswitch_between_two_vms(network, processes, scratch, plugin, capture):
    switch = Switch(
        network.add_namespace(), processes, plugin, ["--json", *MEMORY_OPTIONS, "-E", f"'{COUNT}'"]
    )
    vms = []
    for index in range(2):
        switch.add_port(f"vm{index}", f"net_vhost{index},iface={scratch}/vm{index}.sock")
        vms.append(start_vm_sender(processes, scratch / f"vm{index}.sock", capture))
    wait_until(
        lambda: (
            switch.run_vsctl("list", "Interface", "vm0", "vm1").count("link_state          : up")
            == 2
        )
    )
    vms[0].popen.stdin.write(b"start\n")
    switch.process.wait_until(
        lambda: sum_values(switch.process) == switch.count_received("vm0") == 200
    )
    assert "tx_packets=200" in switch.run_vsctl("get", "Interface", "vm1", "statistics")
