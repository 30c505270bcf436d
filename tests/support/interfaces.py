"""Standalone monitors on the interfaces of a namespace, and traffic for them."""

import fcntl
import socket
import struct
from collections import Counter
from contextlib import contextmanager

import pytest

from support.programs import TPM, wait_until

PORT = 9000
EVENT = f"""event total where dstPort = {PORT} when count() > 0 per srcIP, dstIP every 100ms
  show count() as packets, sum(payload) as payload_bytes, count(is_lost) as lost"""
SO_RCVBUFFORCE = 33
TUNSETIFF, IFF_TUN, IFF_TAP, IFF_NO_PI = 0x400454CA, 1, 2, 0x1000


def start_monitor(processes, host, interfaces, *options, events=EVENT, prefix=()):
    """`interfaces` are separated by spaces. Returns once the monitor sees every packet."""
    options = [*(f"--interface={name}" for name in interfaces.split()), *options]
    command = [TPM, "run", "--json", "--core-memory", "16MB", "-E", events, *options]
    monitor = processes.start(*host.prefix, *prefix, *command)
    monitor.wait_for_text("watching")
    return monitor


def drop_privileges(*capabilities):
    names = ",".join(f"+{name}" for name in capabilities)
    return ["setpriv", "--securebits=+noroot", f"--inh-caps={names}", f"--ambient-caps={names}"]


def sum_values(monitor, name="packets"):
    return sum(firing["values"][name] for firing in monitor.read_firings("total"))


def count_by_addresses(monitor):
    counts = Counter()
    for firing in monitor.read_firings("total"):
        counts[firing["group"]["srcIP"], firing["group"]["dstIP"]] += firing["values"]["packets"]
    return dict(counts)


@contextmanager
def run_monitors(processes, host, *selections):
    """Runs one monitor for each interface selection concurrently, and stops them all on exit."""
    monitors = {selection: start_monitor(processes, host, selection) for selection in selections}
    yield monitors
    for monitor in monitors.values():
        monitor.popen.terminate()
    for monitor in monitors.values():
        monitor.wait()


def assert_totals(monitors, expected, name="packets"):
    totals = {selection: sum_values(monitor, name) for selection, monitor in monitors.items()}
    assert totals == dict.fromkeys(monitors, expected)


def require_link_kind(host, *kinds):
    for kind in kinds:
        result = host.run("ip", "link", "add", "probe", "type", kind, status=None)
        if "Unknown device type" in result.stderr:
            pytest.skip(f"this kernel has no {kind} devices")
        host.run("ip", "link", "delete", "probe", status=None)


def add_guest(network, host, port, address, gateway=None, offloads=False):
    guest = network.add_namespace(ipv6=":" in address)
    network.add_link(guest, "eth0", host, port, (address, None), offloads)
    if gateway:
        guest.run_ip(f"route add default via {gateway}")
    return guest


def get_family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@contextmanager
def open_udp(source, address, *receivers):
    """Yields send(count, size), which returns once every receiver has those datagrams."""
    family = get_family(address)
    sockets = [host.open_socket(family) for host in (source, *receivers)]
    sender, *servers = sockets
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    for server in servers:
        server.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
        server.settimeout(20)
        server.bind(("", PORT))

    def send(count, size=100):
        # The first datagram goes alone, since the neighbour-resolution queue is short.
        for batch_size in (1, count - 1):
            for _ in range(batch_size):
                sender.sendto(bytes(size), (address, PORT))
            for server in servers:
                for _ in range(batch_size):
                    server.recv(1)

    try:
        yield send
    finally:
        for open_socket in sockets:
            open_socket.close()


def send_udp(source, address, *receivers, count=100, size=100):
    with open_udp(source, address, *receivers) as send:
        send(count, size)


def send_frames(host, interface, frames):
    with host.open_socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        for frame in frames:
            sender.sendto(frame, (interface, 0))


@contextmanager
def open_tun(host, name, is_tap=True):
    """Yields the file through which a VM or a VPN would send. Closing it deletes the device."""
    with host.enter():
        device = open("/dev/net/tun", "r+b", buffering=0)  # noqa: SIM115
    with device:
        flags = (IFF_TAP if is_tap else IFF_TUN) | IFF_NO_PI
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
        host.run_ip(f"link set {name} up")
        yield device


def wait_for_forwarding(host):
    """A bridge enables a port some time after the port has its carrier."""

    def is_forwarding():
        ports = host.run("bridge", "link").stdout.splitlines()
        return all("state forwarding" in port for port in ports if " state " in port)

    wait_until(is_forwarding, "the bridge ports to forward")
