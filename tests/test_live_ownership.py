"""Which host counts a packet, with monitors that derive their addresses from the kernel."""

import time
from collections import Counter

import pytest

from support.interfaces import (
    PORT,
    add_guest,
    drop_privileges,
    open_udp,
    send_udp,
    wait_for_forwarding,
)
from support.programs import TPM, get_start_ns
from support.testbed import Testbed
from support.traffic import wait_until_delivered

EVENTS = f"""
event at_destination where dstPort = {PORT} when count() > 0 per host every 100ms
event at_source      where dstPort = {PORT} when count() > 0 per host every 100ms at source
"""
TOTAL_EVENTS = f"""
event total           where dstPort = {PORT} when count() > 0 every 10ms
event total_at_source where dstPort = {PORT} when count() > 0 every 10ms at source
"""


def start_testbed(network, processes, **monitors):
    """Each value is a namespace, and the interfaces to watch there."""
    hosts = {name: host for name, (host, _) in monitors.items()}
    interfaces = {name: selection for name, (_, selection) in monitors.items()}
    testbed = Testbed(network, processes, hosts, interfaces=interfaces)
    testbed.add_events(EVENTS)
    return testbed


def count_packets(testbed, source, address, *receivers):
    """Sends 500 packets. Returns the counts by host, at the destination and `at source`."""
    testbed.wait_for_watermark()
    start = time.time_ns() // 100_000_000 * 100_000_000
    send_udp(source, address, *receivers, count=500)
    testbed.wait_for_watermark(time.time_ns() + 100_000_000)
    results = []
    for event in "at_destination", "at_source":
        counts = Counter()
        for firing in testbed.read_firings(event):
            if get_start_ns(firing) >= start:
                counts[firing["group"]["host"]] += firing["values"]["count()"]
        results.append(dict(counts))
    return tuple(results)


def make_expected_counts(destination, source):
    return {destination: 500}, {source: 500}


def assert_exact_or_partial(testbed, packet_count):
    """Each of TOTAL_EVENTS has counted every packet, and none twice outside partial windows."""
    for event in "total", "total_at_source":
        firings = testbed.read_firings(event)
        counts = Counter()
        for firing in firings:
            counts["partial" in firing] += firing["values"]["count()"]
        # A partial window counts a packet at most twice.
        assert counts[False] + counts[True] / 2 <= packet_count <= counts.total(), firings


def make_star(network, host_count, port_name="eth{}"):
    """Returns a router, then the hosts. Host N is 10.N.0.2, on the router's port N."""
    router, hosts = network.add_namespace(), []
    router.enable_forwarding()
    for index in range(1, host_count + 1):
        port = port_name.format(index)
        hosts.append(add_guest(network, router, port, f"10.{index}.0.2/24", f"10.{index}.0.1"))
        router.run_ip(f"address add 10.{index}.0.1/24 dev {port}")
    return router, *hosts


def add_container(network, router, host, address, port="veth0"):
    """Returns a container in 10.9.0.0/24, whose gateway is `host` at 10.9.0.1."""
    container = add_guest(network, host, port, f"{address}/24", "10.9.0.1")
    host.run_ip(f"address add 10.9.0.1/24 dev {port}")
    host.enable_forwarding()
    router.run_ip(f"route replace 10.9.0.0/24 via {host.address}")
    return container


def test_gateway_owns_only_its_own_addresses(network, processes):
    router, a, b, unmonitored = make_star(network, 3)
    testbed = start_testbed(
        network, processes, a=(a, "eth0"), b=(b, "eth0"), router=(router, "eth*")
    )
    for host in b, unmonitored:
        send_udp(host, a.address, a, count=1)
    testbed.wait_for_owners(a="10.1.0.2", b="10.2.0.2", router="10.1.0.1 10.2.0.1 10.3.0.1")
    assert count_packets(testbed, a, b.address, b) == make_expected_counts("b", "a")
    assert count_packets(testbed, b, a.address, a) == make_expected_counts("a", "b")
    assert count_packets(testbed, a, unmonitored.address, unmonitored) == make_expected_counts(
        "a", "a"
    )


def test_host_with_a_monitor_is_not_also_its_neighbours_guest(network, processes):
    router, a, b = make_star(network, 2, "veth{}")
    testbed = start_testbed(
        network, processes, a=(a, "eth0"), b=(b, "eth0"), router=(router, "veth*")
    )
    send_udp(a, b.address, b, count=1)
    testbed.wait_for_owners(a="10.1.0.2", b="10.2.0.2")
    assert count_packets(testbed, a, b.address, b) == make_expected_counts("b", "a")


@pytest.mark.parametrize(
    ("selection", "host_address"), [("veth0", "10.9.0.1"), ("eth0", "10.1.0.2")]
)
def test_container_is_owned_until_its_address_is_removed(
    network, processes, selection, host_address
):
    router, a, b, unmonitored = make_star(network, 3)
    container = add_container(network, router, a, "10.9.0.2")
    testbed = start_testbed(network, processes, a=(a, selection), b=(b, "eth0"))
    send_udp(container, b.address, b, count=1)
    testbed.wait_for_owners(a=f"{host_address} 10.9.0.2", b="10.2.0.2")
    assert count_packets(testbed, b, container.address, container) == make_expected_counts("a", "b")
    assert count_packets(testbed, container, b.address, b) == make_expected_counts("b", "a")

    container.run_ip("address delete 10.9.0.2/24 dev eth0")
    unmonitored.run_ip("address add 10.9.0.2/32 dev eth0")
    router.run_ip(f"route add 10.9.0.2 via {unmonitored.address}")
    testbed.wait_for_owners(a=host_address)
    assert count_packets(testbed, b, "10.9.0.2", unmonitored) == make_expected_counts("b", "b")


def test_host_owns_the_addresses_whose_traffic_it_sees_until_they_are_removed(network, processes):
    router, a, b = make_star(network, 2)
    network.add_link(a, "eth1", router, "eth9", ("10.8.0.2/24", "10.8.0.1/24"))
    a.run_shell("""ip address add 10.7.0.1/32 dev lo
        ip link add upper0 link eth0 up type macvlan; ip address add 10.7.0.2/32 dev upper0
        ip link add upper1 link eth1 up type macvlan; ip address add 10.7.0.3/32 dev upper1""")
    testbed = start_testbed(network, processes, a=(a, "eth0"), b=(b, "eth0"))
    testbed.wait_for_owners(a="10.1.0.2 10.7.0.1 10.7.0.2")
    b.run_ip("route add 10.8.0.2 via 10.2.0.1")
    assert count_packets(testbed, b, "10.8.0.2", a) == make_expected_counts("b", "b")

    a.run_shell("ip address delete 10.7.0.1/32 dev lo; ip link set upper0 down")
    testbed.wait_for_owners(a="10.1.0.2")
    a.run_ip("address add 10.7.0.4/32 dev lo")
    testbed.wait_for_owners(a="10.1.0.2 10.7.0.4")
    a.run_ip("route add default via 10.8.0.1 metric 5")  # packets for lo can now bypass eth0
    testbed.wait_for_owners(a="10.1.0.2")


@pytest.mark.parametrize("selection", ["eth0", "br0", "eth0 vm*"])
def test_bridged_guest_is_owned_by_the_host_that_it_is_on(network, processes, selection):
    a, b = network.add_namespace(), network.add_namespace()
    network.add_link(a, "eth0", b, "eth0")
    for index, host in enumerate((a, b), 1):
        host.add_bridge("br0", "eth0", address=f"10.0.0.{index}/24")

    def start_guest(host, index):
        guest = add_guest(network, host, f"vm{index}", f"10.0.0.{index}/24")
        host.run_ip(f"link set vm{index} master br0")
        wait_for_forwarding(host)
        return guest

    testbed = start_testbed(network, processes, a=(a, selection), b=(b, selection))
    first, second = start_guest(a, 11), start_guest(b, 12)
    send_udp(first, second.address, second, count=1)
    testbed.wait_for_owners(a="10.0.0.1 10.0.0.11", b="10.0.0.2 10.0.0.12")
    assert count_packets(testbed, first, second.address, second) == make_expected_counts("b", "a")

    b.run_ip("link delete vm12")
    testbed.wait_for_owners(b="10.0.0.2")
    second = start_guest(a, 12)
    send_udp(second, "10.0.0.2", b, count=1)
    testbed.wait_for_owners(a="10.0.0.1 10.0.0.11 10.0.0.12", b="10.0.0.2")
    b.run_ip("neighbour flush all")
    assert count_packets(testbed, b, second.address, second) == make_expected_counts("a", "b")


def test_macvlan_guest_is_owned_until_it_leaves(network, processes):
    a, b = network.add_host_pair()
    guest = network.add_namespace()
    a.run_shell(f"ip link add mv0 link eth0 type macvlan; ip link set mv0 netns {guest.name}")
    guest.bring_up("mv0", "10.0.0.3/24", offloads=True)
    testbed = start_testbed(network, processes, a=(a, "eth0"), b=(b, "eth0"))
    send_udp(guest, b.address, b, count=1)
    testbed.wait_for_owners(a="10.0.0.1 10.0.0.3", b="10.0.0.2")
    assert count_packets(testbed, b, guest.address, guest) == make_expected_counts("a", "b")
    guest.run_ip("link delete mv0")
    testbed.wait_for_owners(a="10.0.0.1")


def test_preexisting_guest_is_owned_without_sending(network, processes):
    _, a = make_star(network, 1)
    guest = add_guest(network, a, "vm0", "10.9.0.2/24")
    a.add_bridge("br0", "vm0", address="10.9.0.1/24")
    wait_for_forwarding(a)
    send_udp(a, guest.address, guest, count=1)
    guest.set_sysctl("net.ipv4.neigh.eth0.delay_first_probe_time", 3600)
    guest.run_ip("neighbour flush all")
    start_testbed(network, processes, a=(a, "vm0")).wait_for_owners(a="10.9.0.1 10.9.0.2")


def test_two_hosts_have_a_masqueraded_guest_at_one_address(network, processes):
    _, *hosts = make_star(network, 3)
    a, b, server = hosts
    guests = []
    for host in a, b:
        guests.append(add_guest(network, host, "vm0", "192.168.122.2/24", "192.168.122.1"))
        host.add_bridge("virbr0", "vm0", address="192.168.122.1/24")
        host.enable_forwarding()
        host.add_nat("postrouting", "oifname eth0 masquerade")
        wait_for_forwarding(host)
    b.add_nat("prerouting", "iifname eth0 dnat ip to 192.168.122.2")
    selection = "eth0 vm*"
    testbed = start_testbed(
        network, processes, a=(a, selection), b=(b, selection), c=(server, "eth0")
    )
    for guest in guests:
        send_udp(guest, server.address, server, count=1)
    shared = "192.168.122.1 192.168.122.2"
    testbed.wait_for_owners(a=f"10.1.0.2 {shared}", b=f"10.2.0.2 {shared}", c="10.3.0.2")
    assert count_packets(testbed, guests[0], server.address, server) == make_expected_counts(
        "c", "a"
    )
    assert count_packets(testbed, guests[1], server.address, server) == make_expected_counts(
        "c", "b"
    )
    assert count_packets(testbed, guests[0], b.address, guests[1]) == make_expected_counts("b", "a")


def test_rtt_of_a_masqueraded_guest_counts_at_the_source(network, processes, traffic):
    router, a, b = make_star(network, 2)
    container = add_container(network, router, a, "10.9.0.2")
    a.add_nat("postrouting", "oifname eth0 masquerade")
    testbed = start_testbed(network, processes, a=(a, "eth0 veth0"), b=(b, "eth0"))
    send_udp(container, b.address, b, count=1)
    testbed.wait_for_owners(a="10.1.0.2 10.9.0.1 10.9.0.2", b="10.2.0.2")
    testbed.add_events(
        f"event rtt where dstPort = {PORT} when count(rtt) > 0 per host every 100ms at source"
    )
    connection = traffic.connect_tcp(container, b, PORT)
    for _ in range(5):
        connection.sendall(bytes(100))
        wait_until_delivered(connection)
    testbed.wait_for_watermark(time.time_ns() + 100_000_000)
    counts = Counter()
    for firing in testbed.read_firings("rtt"):
        counts[firing["group"]["host"]] += firing["values"]["count(rtt)"]
    assert counts == {"a": 6}  # with the SYN's


def test_destination_nat_counts_at_the_host_that_delivers(network, processes):
    router, a, b, client = make_star(network, 3)
    pod = add_container(network, router, a, "10.9.0.2")
    a.add_nat(
        "prerouting",
        f"ip daddr {{ 10.96.0.1, {a.address} }} udp dport {PORT} dnat ip to {b.address}",
    )
    a.add_nat("postrouting", f"ip saddr {client.address} masquerade")
    testbed = start_testbed(
        network, processes, a=(a, "eth0 veth0"), b=(b, "eth0"), c=(client, "eth0")
    )
    send_udp(pod, b.address, b, count=1)
    testbed.wait_for_owners(a="10.1.0.2 10.9.0.1 10.9.0.2", b="10.2.0.2", c="10.3.0.2")
    assert count_packets(testbed, pod, "10.96.0.1", b) == make_expected_counts(
        "b", "a"
    )  # a service address
    assert count_packets(testbed, client, a.address, b) == make_expected_counts(
        "b", "c"
    )  # a node port


def add_tenant(network, host, vni, remote, address):
    guest = add_guest(network, host, f"vm{vni}", f"{address}/24")
    host.run_ip(f"link add vxlan{vni} up type vxlan id {vni} dstport 4789 remote {remote.address}")
    host.add_bridge(f"br{vni}", f"vm{vni}", f"vxlan{vni}")
    wait_for_forwarding(host)
    return guest


def add_bridged_guest(network, host, port, bridge, address):
    guest = add_guest(network, host, port, f"{address}/24")
    host.run_ip(f"link set {port} master {bridge}")
    wait_for_forwarding(host)
    return guest


@pytest.mark.parametrize("selection", ["eth0 vm*", "eth0"])
def test_one_guest_address_in_two_vnis(network, processes, selection):
    _, a, b = make_star(network, 2)
    addresses = "10.5.0.1", "10.5.0.2"
    on_a = [add_tenant(network, a, 10 + n, b, addresses[n]) for n in (0, 1)]
    on_b = [add_tenant(network, b, 10 + n, a, addresses[1 - n]) for n in (0, 1)]
    testbed = start_testbed(network, processes, a=(a, selection), b=(b, selection))
    for sender, receiver in zip(on_a, on_b, strict=True):
        send_udp(sender, receiver.address, receiver, count=1)
    testbed.wait_for_watermark(time.time_ns() + 500_000_000)
    for local, remote in zip(on_a, on_b, strict=True):
        assert count_packets(testbed, local, remote.address, remote) == make_expected_counts(
            "b", "a"
        )
    assert count_packets(testbed, on_b[0], on_a[0].address, on_a[0]) == make_expected_counts(
        "a", "b"
    )


def test_overlay_guests_are_owned_where_only_their_ports_are_watched(network, processes):
    _, a, b = make_star(network, 2)
    first, second = (
        add_tenant(network, a, 10, b, "10.5.0.1"),
        add_tenant(network, b, 10, a, "10.5.0.2"),
    )
    testbed = start_testbed(network, processes, a=(a, "vm*"), b=(b, "vm*"))
    send_udp(first, second.address, second, count=1)
    testbed.wait_for_owners(a="10.5.0.1", b="10.5.0.2")
    assert count_packets(testbed, first, second.address, second) == make_expected_counts("b", "a")


def test_overlay_guest_may_reuse_the_address_of_another_host(network, processes):
    _, a, b, c = make_star(network, 3)
    first = add_tenant(network, a, 10, b, "10.3.0.2")
    second = add_tenant(network, b, 10, a, "10.3.0.9")
    monitors = {"a": (a, "eth0 vm*"), "b": (b, "eth0 vm*"), "c": (c, "eth0")}
    testbed = start_testbed(network, processes, **monitors)
    send_udp(first, second.address, second, count=1)
    testbed.wait_for_owners(c="10.3.0.2")
    assert count_packets(testbed, first, second.address, second) == make_expected_counts("b", "a")
    assert count_packets(testbed, second, first.address, first) == make_expected_counts("a", "b")


def add_vxlan_gateway(network, gateway, remote, is_routed=False):
    """Returns a server outside the overlay, which `gateway` connects to VNI 10 at `remote`."""
    gateway.run_ip(f"link add vxlan10 up type vxlan id 10 dstport 4789 remote {remote.address}")
    if is_routed:
        gateway.enable_forwarding()
        server = add_guest(network, gateway, "eth1", "10.6.0.2/24", "10.6.0.1")
        gateway.run_ip("address add 10.6.0.1/24 dev eth1")
        gateway.run_ip("address add 10.5.0.254/24 dev vxlan10")
    else:
        server = add_guest(network, gateway, "eth1", "10.5.0.2/24")
        gateway.add_bridge("br10", "eth1", "vxlan10")
        wait_for_forwarding(gateway)
    return server


@pytest.mark.parametrize(
    ("is_routed", "gateway_addresses"),
    [(False, "10.2.0.2"), (True, "10.2.0.2 10.5.0.254 10.6.0.1")],
)
def test_packet_through_a_vxlan_gateway_counts_once(
    network, processes, is_routed, gateway_addresses
):
    _, a, gateway = make_star(network, 2)
    guest = add_tenant(network, a, 10, gateway, "10.5.0.1")
    guest.run_ip("route add default via 10.5.0.254")
    server = add_vxlan_gateway(network, gateway, a, is_routed)
    monitors = {"a": (a, "eth0 vm*"), "gateway": (gateway, "eth*"), "server": (server, "eth0")}
    testbed = start_testbed(network, processes, **monitors)
    testbed.wait_for_owners(a="10.1.0.2", gateway=gateway_addresses, server=server.address)
    testbed.add_events(TOTAL_EVENTS)
    # Either direction alone exposes the guest.
    source, destination = (guest, server) if is_routed else (server, guest)
    send_udp(source, destination.address, destination, count=50)
    testbed.wait_for_owners(a="10.1.0.2 10.5.0.1", gateway=gateway_addresses)
    assert_exact_or_partial(testbed, 50)
    assert count_packets(testbed, guest, server.address, server) == make_expected_counts(
        "server", "a"
    )
    assert count_packets(testbed, server, guest.address, guest) == make_expected_counts(
        "a", "server"
    )


def test_exposed_guest_counts_once_on_each_path_from_and_to_its_host(network, processes):
    router, a, gateway = make_star(network, 2)
    guest = add_tenant(network, a, 10, gateway, "10.5.0.1")
    neighbour = add_bridged_guest(network, a, "vm3", "br10", "10.5.0.3")
    guest.run_ip("route add default via 10.5.0.254")
    add_vxlan_gateway(network, gateway, a, is_routed=True)
    router.run_ip(f"route add 10.5.0.0/24 via {gateway.address}")
    testbed = start_testbed(network, processes, a=(a, "eth0 vm*"), gateway=(gateway, "eth*"))
    send_udp(a, guest.address, guest, count=1)
    testbed.wait_for_owners(a="10.1.0.2 10.5.0.1")
    # It leaves the host without a tunnel, and returns in one.
    assert count_packets(testbed, a, guest.address, guest) == make_expected_counts("a", "a")
    for sender, receiver in (guest, neighbour), (neighbour, guest):
        assert count_packets(testbed, sender, receiver.address, receiver) == make_expected_counts(
            "a", "a"
        )


def test_overlay_guest_does_not_own_an_unmonitored_machines_address(network, processes):
    _, a, b, unmonitored = make_star(network, 3)
    first = add_tenant(network, a, 10, b, unmonitored.address)
    second = add_tenant(network, b, 10, a, "10.3.0.9")
    testbed = start_testbed(network, processes, a=(a, "eth0 vm*"), b=(b, "eth0 vm*"))
    send_udp(first, second.address, second, count=1)
    testbed.wait_for_watermark(time.time_ns() + 500_000_000)
    assert count_packets(testbed, b, unmonitored.address, unmonitored) == make_expected_counts(
        "b", "b"
    )


def test_local_packets_of_an_overlay_guest_with_another_hosts_address(network, processes):
    _, a, b, c = make_star(network, 3)
    first = add_tenant(network, a, 10, b, c.address)
    second = add_bridged_guest(network, a, "vm3", "br10", "10.3.0.9")
    testbed = start_testbed(network, processes, a=(a, "eth0 vm*"), c=(c, "eth0"))
    send_udp(first, second.address, second, count=1)
    testbed.wait_for_owners(a="10.1.0.2", c=c.address)
    expected = make_expected_counts("a", "a")
    assert count_packets(testbed, first, second.address, second) == expected
    assert count_packets(testbed, second, first.address, first) == expected
    assert count_packets(testbed, a, c.address, c) == make_expected_counts("c", "a")

    a.run_ip("address add 10.3.0.254/24 dev br10")
    testbed.wait_for_owners(a="10.1.0.2 10.3.0.254")
    assert count_packets(testbed, a, first.address, first) == expected
    assert count_packets(testbed, first, "10.3.0.254", a) == expected


def test_first_packets_between_new_guests_are_exact_or_partial(network, processes):
    router, a, b = make_star(network, 2)
    guests = []
    for index, host in enumerate((a, b), 8):
        host.enable_forwarding()
        guests.append(add_guest(network, host, "vm0", f"10.{index}.0.2/24", f"10.{index}.0.1"))
        host.run_ip(f"address add 10.{index}.0.1/24 dev vm0")
        router.run_ip(f"route add 10.{index}.0.0/24 via {host.address}")
    testbed = start_testbed(network, processes, a=(a, "eth0 vm*"), b=(b, "eth0 vm*"))
    testbed.wait_for_owners(a="10.1.0.2 10.8.0.1", b="10.2.0.2 10.9.0.1")
    testbed.add_events(TOTAL_EVENTS)
    send_udp(guests[0], guests[1].address, guests[1], count=50)
    testbed.wait_for_owners(a="10.1.0.2 10.8.0.1 10.8.0.2", b="10.2.0.2 10.9.0.1 10.9.0.2")
    assert_exact_or_partial(testbed, 50)


def test_service_capabilities_suffice_with_a_controller(network, processes):
    router, a, b = make_star(network, 2)
    container = add_container(network, router, a, "10.9.0.2")
    testbed = Testbed(network, processes, {"a": a}, interfaces={"a": "eth0"})
    testbed.monitors["a"].stop()
    options = ["-i", "veth0", "--core-memory=16MB", *testbed.controller.get_host_options("a")]
    prefix = drop_privileges("net_raw", "bpf", "net_broadcast")
    processes.start(*a.prefix, *prefix, TPM, "run", *options).wait_for_text("watching")
    with open_udp(container, b.address, b) as send:
        send(1)
    testbed.wait_for_owners(a="10.9.0.1 10.9.0.2")
    container.run_ip("address flush dev eth0")
    testbed.wait_for_owners(a="10.9.0.1")
