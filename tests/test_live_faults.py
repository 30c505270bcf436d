"""The controller and its hosts on a real network that loses datagrams, and that moves VMs."""

import time

from support.programs import TPM, Controller, get_start_ns, wait_until
from support.testbed import Testbed
from support.traffic import send_datagrams, send_within_window

LOSS_RULES = """table inet lossy {
    chain in { type filter hook input priority 0; meta l4proto udp numgen random mod 5 == 0 drop; }
    chain out {
        type filter hook output priority 0; meta l4proto udp numgen random mod 5 == 0 drop
    }
}"""


def test_each_firing_arrives_once_despite_loss_and_sigkill(network, processes, traffic):
    _, a, b, c = network.add_switched_hosts("10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
    senders = [traffic.connect_udp(a, receiver, 9000) for receiver in (b, c)]
    testbed = Testbed(network, processes, {"a": a, "b": b, "c": c}, "--json", "--deadline", "20s")
    testbed.control_namespace.run("nft", "-f", "-", input=LOSS_RULES)
    testbed.add_events("event total when sum(volume) > 50KB every 200ms")
    servers, expected = [testbed.controller.process], {}

    for index in range(12):
        if index == 4:
            testbed.wait_for_watermark()
            servers[0].kill()
        if index == 8:
            testbed.controller.start()
            servers.append(testbed.controller.process)
        counts = (5 + 5 * (index % 2), 45 + index - 5 * (index % 2) * (index < 6))

        def send(counts=counts):
            for sender, count in zip(senders, counts, strict=True):
                send_datagrams(sender, count)

        expected[send_within_window(200, send)] = 1000 * sum(counts)

    def get_firings():
        firings = [firing for server in servers for firing in server.read_firings("total")]
        return [firing for firing in firings if get_start_ns(firing) in expected]

    servers[1].wait_until(
        lambda: any(get_start_ns(firing) == max(expected) for firing in get_firings())
    )
    assert not any(firing.get("partial") for firing in get_firings())
    totals = [(get_start_ns(firing), firing["values"]["sum(volume)"]) for firing in get_firings()]
    assert totals == [(start, total) for start, total in expected.items() if total > 50_000]


def test_traffic_between_vms_counts_once_also_after_one_moves(network, processes, traffic):
    hosts = dict(zip("ab", (network.add_namespace(), network.add_namespace()), strict=True))
    network.add_link(hosts["a"], "eth0", hosts["b"], "eth0")
    control_namespace = network.add_namespace()
    control_namespace.run_ip("address add 192.168.0.1/32 dev lo")
    controller = Controller(processes, address="192.168.0.1", prefix=control_namespace.prefix)
    for index, (name, host) in enumerate(hosts.items(), 1):
        host.run_ip("link add bridge0 up type bridge mcast_snooping 0")
        host.run_ip("link set eth0 master bridge0")
        network.add_link(
            control_namespace,
            f"c{index}",
            host,
            "control",
            (f"192.168.{index}.1/24", f"192.168.{index}.2/24"),
        )
        host.run_ip(f"route add 192.168.0.1 via 192.168.{index}.1")
        processes.start(
            *host.prefix, TPM, "run", "--interface", "eth0", *controller.get_host_options(name)
        )
    vms = [network.add_namespace(), network.add_namespace()]

    def attach_vm(index, host):
        network.add_link(vms[index], "eth0", host, f"vm{index}", (f"10.0.0.{index + 1}/24", None))
        host.run_ip(f"link set vm{index} master bridge0")

    def get_owners():
        owned = {host["name"]: host["owns"] for host in controller.query("hosts")}
        return ["".join(name for name in owned if vm.address in owned[name]) for vm in vms]

    def find_counting_hosts(expected_owners):
        probe_sockets = [
            traffic.connect_udp(vms[0], vms[1], 9001),
            traffic.connect_udp(vms[1], vms[0], 9001),
        ]
        wait_until(
            lambda: all(s.send(b"x") for s in probe_sockets) and get_owners() == expected_owners
        )
        time.sleep(0.5)  # for the hosts to switch to the new map
        senders = [
            traffic.connect_udp(vms[0], vms[1], 9000),
            traffic.connect_udp(vms[1], vms[0], 9000),
        ]
        start = send_within_window(200, lambda: [send_datagrams(sender, 50) for sender in senders])
        subscriber.wait_until(
            lambda: any(get_start_ns(firing) > start for firing in subscriber.read_firings("beat"))
        )
        firings = [
            firing for firing in subscriber.read_firings("flow") if get_start_ns(firing) == start
        ]
        assert [firing["values"]["count()"] for firing in firings] == [50, 50]
        return [firing["hosts"] for firing in firings]

    attach_vm(0, hosts["a"])
    attach_vm(1, hosts["b"])
    controller.wait_for_hosts("a", "b")
    subscriber = controller.start_subscriber()
    controller.add_events(
        "event flow where dstPort = 9000 show count() per dstIP every 200ms\n"
        "event beat show count() every 200ms"
    )
    assert find_counting_hosts(["a", "b"]) == [["a"], ["b"]]
    for vm in vms:
        vm.run_ip("link delete eth0")
    attach_vm(0, hosts["b"])
    attach_vm(1, hosts["a"])
    assert find_counting_hosts(["b", "a"]) == [["b"], ["a"]]
