"""Hosts and links made of network namespaces, for tests on real kernel traffic. Needs root."""

import ctypes
import json
import os
import socket
from contextlib import contextmanager

from support.programs import make_unique_name, run_command

CLONE_NEWNET = 0x40000000


def _set_namespace(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespace:
    """A network namespace that models one host. A command preceded by `prefix` runs in it."""

    def __init__(self, ipv6):
        self.name = make_unique_name()
        self.prefix = ("ip", "netns", "exec", self.name)
        self.address = None  # of its first interface
        run_command("ip", "netns", "add", self.name)
        self.run_ip("link set lo up")
        # IPv6 sends unsolicited NDP and MLD packets, which would change exact counts.
        self.set_sysctl("net.ipv6.conf.default.disable_ipv6", int(not ipv6))
        self.set_sysctl("net.ipv6.conf.default.accept_dad", 0)

    def run(self, *command, **options):
        return run_command(*self.prefix, *command, **options)

    def run_ip(self, arguments):
        return run_command("ip", "-n", self.name, *arguments.split())

    def run_shell(self, script):
        return self.run("sh", "-ec", script).stdout

    def enable_forwarding(self):
        self.set_sysctl("net.ipv4.ip_forward", 1)
        self.set_sysctl("net.ipv6.conf.all.forwarding", 1)

    def add_bridge(self, name, *ports, address=None):
        self.run_ip(f"link add {name} up type bridge mcast_snooping 0")
        for port in ports:
            self.run_ip(f"link set {port} master {name}")
        if address:
            self.run_ip(f"address add {address} dev {name}")

    def add_nat(self, hook, rule):
        """`hook` is prerouting or postrouting."""
        chain = f"chain {hook} {{ type nat hook {hook} priority 0; {rule}; }}"
        self.run("nft", "-f", "-", input=f"table inet nat {{ {chain}; }}")

    @contextmanager
    def enter(self):
        """Moves the calling thread into the namespace. Sockets opened meanwhile stay in it."""
        with (
            open("/proc/thread-self/ns/net") as original,
            open(f"/run/netns/{self.name}") as target,
        ):
            _set_namespace(target)
            try:
                yield
            finally:
                _set_namespace(original)

    def open_socket(self, family=socket.AF_INET, socket_type=socket.SOCK_DGRAM, protocol=0):
        with self.enter():
            return socket.socket(family, socket_type, protocol)

    def set_sysctl(self, name, value):
        with self.enter(), open("/proc/sys/" + name.replace(".", "/"), "w") as setting:
            setting.write(str(value))

    def read_counter(self, name):
        """Returns one of the kernel's SNMP counters, such as TcpRetransSegs."""
        return json.loads(self.run("nstat", "-asjz", name).stdout)["kernel"][name]

    def bring_up(self, interface, address=None, offloads=False):
        if not offloads:
            features = [
                argument for name in ("tx", "tso", "gso", "gro") for argument in (name, "off")
            ]
            self.run("ethtool", "-K", interface, *features)
        if address:
            self.run_ip(f"address add {address} dev {interface}")
            self.address = self.address or address.split("/")[0]
        self.run_ip(f"link set {interface} up")

    def throttle(self, interface, tbf="rate 100mbit burst 16k limit 30k"):
        """Installs a token bucket on the egress of `interface`, which drops excess packets."""
        self.run("tc", "qdisc", "replace", "dev", interface, "root", "tbf", *tbf.split())

    def start_capture(self, processes, path, *expression, interface="eth0", snap_length=128):
        """Returns a tcpdump that is already listening. `path` is complete once it has stopped."""
        options = ["-i", interface, "-s", snap_length, "-w", path, "-Z", "root", "-B", 32768, "-nU"]
        timestamp_options = ["--immediate-mode", "--time-stamp-precision=nano"]
        tcpdump = processes.start(
            *self.prefix, "tcpdump", *options, *timestamp_options, *expression
        )
        tcpdump.wait_for_text("listening on")
        return tcpdump


class Network:
    """A context manager that creates namespaces and deletes them on exit."""

    def __init__(self):
        self.namespaces = []

    def add_namespace(self, ipv6=False):
        self.namespaces.append(Namespace(ipv6))
        return self.namespaces[-1]

    def add_link(self, a, a_interface, b, b_interface, addresses=(None, None), offloads=False):
        a.run_ip(f"link add {a_interface} type veth peer name {b_interface} netns {b.name}")
        a.bring_up(a_interface, addresses[0], offloads)
        b.bring_up(b_interface, addresses[1], offloads)

    def add_host_pair(self, a="10.0.0.1/24", b="10.0.0.2/24", offloads=False):
        """Returns two hosts whose eth0 interfaces are a veth pair."""
        hosts = [self.add_namespace(ipv6=":" in address) for address in (a, b)]
        self.add_link(hosts[0], "eth0", hosts[1], "eth0", (a, b), offloads)
        return hosts

    def add_switched_hosts(self, *addresses, offloads=False):
        """Returns a switch, then a host for each address. Host N's eth0 is linked to portN."""
        switch = self.add_namespace()
        switch.run_ip("link add bridge0 up type bridge mcast_snooping 0")
        hosts = [self.add_namespace(ipv6=":" in address) for address in addresses]
        for index, (host, address) in enumerate(zip(hosts, addresses, strict=True)):
            self.add_link(host, "eth0", switch, f"port{index}", (address, None), offloads)
            switch.run_ip(f"link set port{index} master bridge0")
        return switch, *hosts

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for namespace in self.namespaces:
            run_command("ip", "netns", "delete", namespace.name)
