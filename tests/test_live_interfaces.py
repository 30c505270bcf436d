"""`tpm run --interface` on real kernel paths: each packet counts once, and no gap is silent."""

import json
import re
import signal
import socket
import time
from pathlib import Path

import pytest

from support.frames import UDP, build_ethernet, build_ip, build_udp
from support.interfaces import (
    EVENT,
    PORT,
    add_guest,
    assert_totals,
    count_by_addresses,
    drop_privileges,
    get_family,
    open_tun,
    open_udp,
    require_link_kind,
    run_monitors,
    send_frames,
    send_udp,
    start_monitor,
    sum_values,
    wait_for_forwarding,
)
from support.programs import TPM, get_start_ns, run_tpm, wait_until
from support.traffic import wait_until_delivered

UDP_SEGMENT = 103
PACKET = build_ip("10.9.0.1", "10.9.0.2", UDP, build_udp(1000, PORT, bytes(100)))
FRAME = build_ethernet(PACKET)
REPORT = "event report show count() every 20ms"


def make_nat_host(network, prefix="10.0.{}.", length=24, offloads=False):
    """Returns (guest, host, peer). The guest is on br0, masqueraded to the peer on eth0."""
    inside, outside = prefix.format(7), prefix.format(1)
    host, peer = network.add_host_pair(f"{outside}1/{length}", f"{outside}2/{length}", offloads)
    guest = add_guest(network, host, "vm0", f"{inside}2/{length}", f"{inside}1", offloads)
    host.add_bridge("br0", "vm0", address=f"{inside}1/{length}")
    host.enable_forwarding()
    host.add_nat("postrouting", "oifname eth0 masquerade random")
    wait_for_forwarding(host)
    return guest, host, peer


@pytest.mark.parametrize(("prefix", "length"), [("10.0.{}.", 24), ("fd00:{}::", 64)])
def test_masqueraded_packet_counts_as_it_first_arrived(network, processes, prefix, length):
    guest, host, peer = make_nat_host(network, prefix, length)
    with run_monitors(processes, host, "any", "vm0 eth0", "br0 eth0", "eth0", "eth*") as monitors:
        send_udp(guest, peer.address, peer)
        send_udp(guest, peer.address, peer, count=10, size=4000)  # in three fragments each
    for selection, monitor in monitors.items():
        source = host.address if selection.startswith("eth") else guest.address
        assert sum_values(monitor, "payload_bytes") == 50_000, selection
        assert list(count_by_addresses(monitor)) == [(source, peer.address)]
    assert sum_values(monitors["any"]) == sum_values(monitors["eth0"]) == 130


def test_destination_nat_inside_a_bridge_counts_once(network, processes):
    """With br_netfilter, as on a Kubernetes node, the bridge device sees the translated packet."""
    guest, host, peer = make_nat_host(network)
    sibling = add_guest(network, host, "vm1", "10.0.7.3/24")
    host.run_ip("link set vm1 master br0")
    host.run_shell("sysctl -qew net.bridge.bridge-nf-call-iptables=1")
    for service, backend in ("10.96.0.1", peer), ("10.96.0.2", sibling):
        host.add_nat("prerouting", f"ip daddr {service} dnat ip to {backend.address}")
    wait_for_forwarding(host)
    with run_monitors(processes, host, "any", "vm* eth0", "vm0 br0") as monitors:
        send_udp(guest, "10.96.0.1", peer)
        send_udp(guest, "10.96.0.2", sibling)
    for monitor in monitors.values():
        expected = {(guest.address, "10.96.0.1"): 100, (guest.address, "10.96.0.2"): 100}
        assert count_by_addresses(monitor) == expected


def test_frame_and_its_queued_segments_count_once(network, processes, traffic):
    guest, host, peer = make_nat_host(network, offloads=True)
    host.run_shell("ethtool -K eth0 tso off gso off")
    host.throttle("eth0", "rate 200mbit burst 32k limit 8m")
    with run_monitors(processes, host, "any", "vm0 eth0", "br0 eth0", "eth*") as monitors:
        connection = traffic.connect_tcp(guest, peer, PORT)
        connection.sendall(bytes(4_000_000))
        wait_until_delivered(connection)
        sent_count, retransmitted_count = (
            guest.read_counter("TcpOutSegs"),
            guest.read_counter("TcpRetransSegs"),
        )
    assert_totals(monitors, sent_count + retransmitted_count)
    assert_totals(monitors, retransmitted_count, "lost")
    assert sent_count > 4_000_000 / 1448


@pytest.mark.parametrize("addresses", [("10.0.0.1/24", "10.0.0.2/24"), ("fd::1/64", "fd::2/64")])
def test_offloaded_datagrams_count_as_their_segments(network, processes, traffic, addresses):
    host, peer = network.add_host_pair(*addresses, offloads=True)
    host.run_ip(f"address delete {addresses[0]} dev eth0")
    host.add_bridge("br0", "eth0", address=addresses[0])
    host.run_shell("ethtool -K eth0 tx-udp-segmentation off")
    wait_for_forwarding(host)
    send_udp(host, peer.address, peer, count=1)
    sender = traffic.connect_routed_udp(host, peer.address, PORT, peer)
    sender.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, 1000)
    with run_monitors(processes, host, "any", "br0", "eth0") as monitors:
        for _ in range(10):
            sender.send(bytes(20_500))
    assert_totals(monitors, 210)
    assert_totals(monitors, 205_000, "payload_bytes")


TUNNELS = {
    "vxlan": "vxlan id 7 dstport 4789 remote {}",
    "vxlan on another port": "vxlan id 7 dstport 4999 remote {}",
    "geneve": "geneve id 7 remote {}",
    "gretap": "gretap key 7 remote {}",
}


def make_overlay(network, tunnel):
    """Returns two hosts and their guests. Each host bridges vm0 to tunnel0, which uses eth0."""
    hosts, guests = network.add_host_pair(), []
    require_link_kind(hosts[0], tunnel.split()[0])
    for index, (host, remote) in enumerate((hosts, hosts[::-1]), 1):
        guests.append(add_guest(network, host, "vm0", f"10.5.0.{index}/24"))
        host.run_ip(f"link add tunnel0 up type {TUNNELS[tunnel].format(remote.address)}")
        host.add_bridge("br0", "vm0", "tunnel0")
        wait_for_forwarding(host)
    return hosts, guests


@pytest.mark.parametrize("tunnel", TUNNELS)
def test_encapsulated_packet_counts_once(network, processes, tunnel):
    hosts, guests = make_overlay(network, tunnel)
    hosts[0].throttle("eth0", "rate 10mbit burst 2k limit 1m")
    options = ["--tunnel-port", "vxlan=4999"]
    selections = "any", "vm0 eth0", "tunnel0 eth0", "vm0 tunnel0", "eth0", "vm*"
    monitors = {name: start_monitor(processes, hosts[0], name, *options) for name in selections}
    send_udp(guests[0], guests[1].address, guests[1])
    send_udp(guests[1], guests[0].address, guests[0], count=50)
    for selection, monitor in monitors.items():
        expected = {("10.5.0.1", "10.5.0.2"): 100, ("10.5.0.2", "10.5.0.1"): 50}
        assert count_by_addresses(monitor.stop()) == expected, selection


ACK_EVENT = """event acks where protocol = tcp when count(rtt) > 0 per srcIP, vni every 100ms
  show count(rtt) as samples, min(rwnd) as window"""


@pytest.mark.parametrize("path", ["NAT", "NAT for IPv6", "vxlan"])
def test_acks_match_their_segments_across_a_rewrite(network, processes, path):
    if path in TUNNELS:
        (host, _), (guest, peer) = make_overlay(network, path)
    else:
        guest, host, peer = make_nat_host(network, *(("fd00:{}::", 64) if "IPv6" in path else ()))
    send_udp(guest, peer.address, peer, count=1)  # resolves the neighbours
    monitors = {
        selection: start_monitor(processes, host, selection, "--threads=1", events=ACK_EVENT)
        for selection in ("vm0", "vm0 eth0", "any")
    }
    family = get_family(peer.address)
    with (
        peer.open_socket(family, socket.SOCK_STREAM) as listener,
        guest.open_socket(family, socket.SOCK_STREAM) as client,
    ):
        listener.bind(("", PORT))
        listener.listen()
        client.connect((peer.address, PORT))
        with listener.accept()[0] as server:
            for sender, receiver in [(client, server), (server, client)] * 50:
                sender.sendall(b"x")
                assert receiver.recv(1) == b"x"

    def summarize(monitor):
        """Returns each direction's sample count and smallest window."""
        rows = {True: [], False: []}
        for firing in monitor.stop().read_firings():
            rows[firing["group"]["srcIP"] == guest.address].append(firing["values"])
        return [
            (sum(row["samples"] for row in side), min((row["window"] for row in side), default=0))
            for side in rows.values()
        ]

    expected = summarize(monitors.pop("vm0"))
    assert all(sample_count >= 50 and window > 0 for sample_count, window in expected)
    for selection, monitor in monitors.items():
        assert summarize(monitor) == expected, selection


def test_flooded_packet_counts_once(network, processes):
    switch, sender, *receivers = network.add_switched_hosts(
        *(f"10.0.0.{n}/24" for n in range(1, 5))
    )
    switch.run_ip("address add 10.0.0.9/24 dev bridge0")
    switch.throttle("port2", "rate 10mbit burst 2k limit 1m")
    wait_for_forwarding(switch)
    selections = "any", "port*", "port1 port2 port3", "port2 bridge0", "port2"
    with run_monitors(processes, switch, *selections) as monitors:
        send_udp(sender, "10.0.0.255", switch, *receivers)
        send_udp(switch, "10.0.0.255", *receivers)
    assert_totals(monitors, 200)


def test_identical_datagrams_that_move_between_links_all_count(network, processes):
    host, peer = network.add_host_pair("fd00:1::1/64", "fd00:1::2/64")
    network.add_link(host, "eth1", peer, "eth1", ("fd00:2::1/64", "fd00:2::2/64"))
    guest = add_guest(network, host, "vm0", "fd00:7::2/64", "fd00:7::1")
    host.run_ip("address add fd00:7::1/64 dev vm0")
    host.enable_forwarding()
    peer.run_ip("address add fd00:9::9/128 dev lo")
    selections = "any", "eth0 eth1"
    host.run_ip("route add fd00:9::9 via fd00:1::2")
    with (
        run_monitors(processes, host, *selections) as senders,
        run_monitors(processes, peer, *selections) as receivers,
        open_udp(guest, "fd00:9::9", peer) as send,
    ):
        for link in 1, 2, 1:
            host.run_ip(f"route replace fd00:9::9 via fd00:{link}::2")
            send(50)
    assert_totals(senders, 150)
    assert_totals(receivers, 150)


def test_identical_frames_from_two_guests_are_two_packets(network, processes):
    host = network.add_namespace()
    with open_tun(host, "tap0") as first, open_tun(host, "tap1") as second:
        host.add_bridge("br0", "tap0", "tap1")
        wait_for_forwarding(host)
        with run_monitors(processes, host, "any", "tap*") as monitors:
            for device in [first, second] * 50:
                device.write(FRAME)
    assert_totals(monitors, 100)


def test_packet_that_leaves_by_its_ingress_interface_counts_once(network, processes):
    switch, sender, router, receiver = network.add_switched_hosts(
        "10.1.0.2/24", "10.1.0.1/24", "10.2.0.2/24"
    )
    router.run_ip("address add 10.2.0.1/24 dev eth0")
    router.enable_forwarding()
    sender.run_ip("route add default via 10.1.0.1")
    sender.run_shell(
        "sysctl -qw net.ipv4.conf.all.accept_redirects=0 net.ipv4.conf.eth0.accept_redirects=0"
    )
    wait_for_forwarding(switch)
    with run_monitors(processes, router, "any", "eth0") as monitors:
        send_udp(sender, receiver.address, receiver)
    assert_totals(monitors, 100)


STACKS = {
    "macvlan": "ip link add upper0 link eth0 up type macvlan mode bridge",
    "veth": """ip link add upper0 up type veth peer name inner0; ip link set inner0 up
        ip link add br0 up type bridge
        ip link set eth0 master br0; ip link set inner0 master br0""",
    "ifb": """ip link add upper0 link eth0 up type macvlan; ip link add ifb0 up type ifb
        tc qdisc add dev eth0 clsact
        for hook in ingress egress; do
            tc filter add dev eth0 $hook u32 match u32 0 0 action mirred egress redirect dev ifb0
        done""",
    "vlan": "ip link add upper0 link eth0 up type vlan id 7",
    "bond": """ip link add upper0 up type bond mode active-backup
        ip link set eth0 down; ip link set eth0 master upper0""",
    "vrf": """ip link add upper0 link eth0 up type macvlan; ip link add vrf0 up type vrf table 7
        ip link set upper0 master vrf0; ip route add 10.3.0.0/24 dev vrf0""",
}


@pytest.mark.parametrize("kind", STACKS)
def test_stacked_devices_count_once(network, processes, kind):
    hosts = network.add_host_pair()
    require_link_kind(hosts[0], kind)
    for index, host in enumerate(hosts, 1):
        host.run_shell(f"{STACKS[kind]}\nip address add 10.3.0.{index}/24 dev upper0")
        host.run_shell("sysctl -qew net.ipv4.udp_l3mdev_accept=1")
        wait_for_forwarding(host)
    with run_monitors(processes, hosts[0], "any", "upper0 eth0", "upper0", "eth0") as monitors:
        send_udp(hosts[0], "10.3.0.2", hosts[1])
        send_udp(hosts[1], "10.3.0.1", hosts[0], count=50)
    assert_totals(monitors, 150)


def test_packet_that_a_guest_routes_counts_once(network, processes):
    host, router = network.add_namespace(), network.add_namespace()
    endpoints = []
    for side in 1, 2:
        endpoints.append(
            add_guest(network, host, f"vm{side}", f"10.{side}.0.2/24", f"10.{side}.0.1")
        )
        network.add_link(router, f"eth{side}", host, f"qr{side}", (f"10.{side}.0.1/24", None))
        host.add_bridge(f"br{side}", f"vm{side}", f"qr{side}")
    router.enable_forwarding()
    router.add_nat("postrouting", "masquerade")
    wait_for_forwarding(host)
    with run_monitors(processes, host, "any", "vm*") as monitors:
        send_udp(endpoints[0], endpoints[1].address, endpoints[1])
    assert_totals(monitors, 100)


def test_packet_that_a_user_space_switch_relays_counts_once(network, processes):
    host, _ = network.add_host_pair()
    with open_tun(host, "tap0") as guest, run_monitors(processes, host, "any") as monitors:
        for _ in range(100):
            guest.write(FRAME)
            send_frames(host, "eth0", [FRAME])
    assert_totals(monitors, 100)


def test_loopback_and_links_without_ethernet_count_once(network, processes):
    host = network.add_namespace()
    with (
        open_tun(host, "tun0", is_tap=False) as vpn,
        run_monitors(processes, host, "any", "lo tun0") as monitors,
    ):
        send_udp(host, "127.0.0.1", host)
        for _ in range(50):
            vpn.write(PACKET)
    assert_totals(monitors, 150)


def test_pattern_follows_interfaces_from_their_first_packet(network, processes):
    host = network.add_namespace()
    monitor = start_monitor(processes, host, "tap*", "-E", REPORT)
    monitor.wait_until(lambda: len(monitor.read_firings("report")) > 1, "a complete window")
    start = time.time_ns()
    for name in "tap0", "other0", "tap1", "tap0":
        with open_tun(host, name) as device:
            for _ in range(10):
                device.write(FRAME)
    with open_tun(host, "other1") as device:
        device.write(FRAME)
        for name in "tap2", "other2":
            host.run_ip(f"link set {get_tun_name(host)} down")
            wait_for_next_report(monitor)
            host.run_ip(f"link set {get_tun_name(host)} name {name} up")
            device.write(FRAME)
    wait_for_next_report(monitor)
    assert not [
        f for f in monitor.read_firings("report") if f.get("partial") and get_start_ns(f) > start
    ]
    assert sum_values(monitor.stop()) == 31


def get_tun_name(host):
    [device] = json.loads(host.run_ip("-json link show type tun").stdout)
    return device["ifname"]


def wait_for_next_report(monitor):
    now = time.time_ns()
    monitor.wait_until(
        lambda: get_start_ns(monitor.read_firings("report")[-1]) > now, "a later window"
    )


def test_interface_that_is_renamed_into_a_pattern_unnoticed_is_partial(network, processes):
    host = network.add_namespace()
    with open_tun(host, "other0") as device:
        monitor = start_monitor(processes, host, "tap*", "-E", REPORT)
        monitor.wait_until(lambda: len(monitor.read_firings("report")) > 1, "a complete window")
        suspend_process(monitor)
        host.run_shell("ip link set other0 down; ip link set other0 name tap0 up")
        before_ns = time.time_ns()
        device.write(FRAME)
        after_ns = time.time_ns()
        monitor.popen.send_signal(signal.SIGCONT)
        wait_for_next_report(monitor)
    windows = [
        f for f in monitor.read_firings("report") if before_ns - 20e6 < get_start_ns(f) <= after_ns
    ]
    assert windows
    assert all(window.get("partial") for window in windows)


def suspend_process(process):
    process.popen.send_signal(signal.SIGSTOP)
    threads = list(Path(f"/proc/{process.pid}/task").glob("*/status"))
    wait_until(lambda: all("T (stopped)" in thread.read_text() for thread in threads))


def test_named_interface_may_be_down_and_may_return(network, processes):
    host = network.add_namespace()
    host.run_ip("tuntap add tap0 mode tap")
    with run_monitors(processes, host, "tap0") as monitors:
        for _ in range(2):
            with open_tun(host, "tap0") as device:
                device.write(FRAME)
            host.run("ip", "link", "delete", "tap0", status=None)
    assert_totals(monitors, 2)


def test_full_ring_makes_the_window_partial_and_drops_no_packet_of_the_host(network, processes):
    sender, receiver = network.add_host_pair()
    send_udp(sender, receiver.address, receiver, count=1)
    monitor = start_monitor(processes, receiver, "eth0", "--buffer", "64KiB", "-E", REPORT)
    monitor.wait_until(lambda: len(monitor.read_firings("report")) > 6, "a complete window")
    suspend_process(monitor)
    send_udp(sender, receiver.address, receiver, count=5000)
    monitor.popen.send_signal(signal.SIGCONT)
    wait_for_next_report(monitor)
    [dropped] = re.findall(r"eth0: [\d,]+ received, ([\d,]+) dropped", monitor.stop().stderr)
    assert 0 < sum_values(monitor) < 5000 <= sum_values(monitor) + int(dropped.replace(",", ""))
    assert all(firing.get("partial") for firing in monitor.read_firings("total"))


def test_threads_give_the_same_results_as_one(network, processes, traffic):
    switch, sender, receiver = network.add_switched_hosts("10.0.0.1/24", "10.0.0.2/24")
    switch.throttle("port1")
    wait_for_forwarding(switch)
    events = EVENT + ", count(rtt) as samples"
    monitors = [
        start_monitor(processes, sender, "eth0", "--threads", count, events=events)
        for count in (1, 3)
    ]
    connections = [traffic.connect_tcp(sender, receiver, PORT) for _ in range(12)]
    for connection in connections:
        connection.sendall(bytes(200_000))
    wait_until_delivered(*connections)
    assert "on 3 cores" in monitors[1].stderr
    for monitor in monitors:
        monitor.stop()
    for name in "packets", "payload_bytes", "lost":
        assert sum_values(monitors[0], name) == sum_values(monitors[1], name) > 0
    assert sum_values(monitors[1], "lost") == sender.read_counter("TcpRetransSegs")
    assert sum_values(monitors[1], "samples") > sum_values(monitors[0], "samples") / 2


def test_memory_is_bounded_with_500_interfaces(network, processes):
    def read_resident_bytes():
        status = Path(f"/proc/{monitor.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])

    host, peer = network.add_namespace(), network.add_namespace()
    # AddressSanitizer would otherwise keep every table that has been freed.
    prefix = "env", "ASAN_OPTIONS=quarantine_size_mb=1"
    monitor = start_monitor(processes, host, "port*", "-E", REPORT, prefix=prefix)
    initial_bytes = read_resident_bytes()
    indexes = range(500)
    add_commands = (
        f"link add port{n} up type veth peer name end{n} netns {peer.name}\n" for n in indexes
    )
    host.run("ip", "-batch", "-", input="".join(add_commands))
    peer.run("ip", "-batch", "-", input="".join(f"link set end{n} up\n" for n in indexes))
    with peer.open_socket(socket.AF_PACKET, socket.SOCK_RAW) as sender, peer.enter():
        for index in indexes:
            sender.sendto(FRAME, (f"end{index}", 0))
    monitor.wait_until(lambda: sum_values(monitor) == 500, "a packet from each interface")
    assert read_resident_bytes() - initial_bytes < 64 << 20


def test_other_namespaces_are_not_seen(network, processes):
    host, _ = network.add_host_pair()
    sender, receiver = network.add_host_pair()
    with run_monitors(processes, host, "any") as monitors:
        send_udp(sender, receiver.address, receiver)
        send_udp(host, "127.0.0.1", host, count=1)
    assert_totals(monitors, 1)


def test_sigkill_leaves_no_kernel_state(network, processes):
    def read_kernel_state():
        [bridge] = json.loads(host.run_ip("-json -details link show br0").stdout)
        return bridge["promiscuity"], host.run_shell("cat /proc/net/packet; tc qdisc")

    host = network.add_namespace()
    host.add_bridge("br0")
    initial_state = read_kernel_state()
    monitor = start_monitor(processes, host, "br0")
    assert read_kernel_state()[0] == 1
    monitor.kill()
    assert read_kernel_state() == initial_state
    start_monitor(processes, host, "br0", "--no-promiscuous")
    assert read_kernel_state()[0] == 0


def test_two_capabilities_suffice_and_one_gets_a_clear_error(network, processes, traffic):
    sender, receiver = network.add_host_pair()
    monitor = start_monitor(processes, receiver, "eth0", prefix=drop_privileges("net_raw", "bpf"))
    connection = traffic.connect_tcp(sender, receiver, PORT)
    connection.sendall(bytes(1000))
    wait_until_delivered(connection)
    assert sum_values(monitor.stop(), "payload_bytes") == 1000
    for capability in "net_raw", "bpf":
        command = [*drop_privileges(capability), TPM, "run", "-E", EVENT, "-i", "eth0"]
        assert "CAP_NET_RAW and CAP_BPF" in receiver.run(*command, status=1).stderr


def test_timestamps_are_correct_in_a_time_namespace(network, processes):
    host = network.add_namespace()
    monitor = start_monitor(processes, host, "lo", prefix=["unshare", "--time", "--monotonic=-3"])
    before_ns = time.time_ns()
    send_udp(host, "127.0.0.1", host, count=1)
    after_ns = time.time_ns()
    [firing] = monitor.wait_until(monitor.read_firings)
    assert before_ns - 100e6 < get_start_ns(firing) <= after_ns


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-i", "lo", "--threads", "65"], "--threads is 65"),
        (["-i", "lo", "--buffer", "1KiB"], "from 64KiB to 1GiB"),
        (["--threads", "2", "--", "--no-pci"], "--threads is for --interface"),
    ],
)
def test_invalid_option_is_rejected(arguments, cause):
    assert cause in run_tpm("run", "-E", EVENT, *arguments, status=2).stderr


def test_lost_netlink_notifications_lose_no_packet_silently(network, processes):
    host = network.add_namespace()
    monitor = start_monitor(processes, host, "tap*", "-E", REPORT)
    monitor.wait_until(lambda: len(monitor.read_firings("report")) > 1, "a complete window")
    suspend_process(monitor)
    # More than any socket buffer that the monitor can get.
    changes = (f"link set lo mtu {2000 + index}\n" for index in range(5000))
    host.run("ip", "-batch", "-", input="".join(changes))
    with open_tun(host, "tap0") as unannounced:
        before_ns = time.time_ns()
        unannounced.write(FRAME)
        after_ns = time.time_ns()
    with open_tun(host, "tap1") as device:
        device.write(FRAME)
        monitor.popen.send_signal(signal.SIGCONT)
        wait_for_next_report(monitor)
    assert sum_values(monitor.stop()) == 1
    assert any(
        window.get("partial")
        for window in monitor.read_firings("report")
        if before_ns - 20e6 < get_start_ns(window) <= after_ns
    )
