"""A controller and live monitors on hosts made of namespaces. Needs root."""

import time
from ipaddress import ip_address, ip_network

from support.programs import TPM, Controller, get_start_ns, wait_until

MAP_LEAD_NS = 300_000_000  # hosts switch to a new address map within this time
HEARTBEAT = "event heartbeat show count() every 100ms"


def expand_range(text):
    """Returns the addresses of a prefix, or of a range FIRST..LAST."""
    if ".." not in text:
        return set(map(str, ip_network(text)))
    first, last = map(ip_address, text.split(".."))
    return {str(first + offset) for offset in range(int(last) - int(first) + 1)}


class Testbed:
    """The control traffic uses separate links, so the monitors on eth0 never see it."""

    __test__ = False  # pytest would collect the class by its name

    def __init__(self, network, processes, hosts, *serve_options, interfaces=None, **environment):
        """`hosts` maps names to namespaces. Each monitors eth0 and owns its first address.

        With `interfaces`, each monitors interfaces[name] and derives its addresses from the kernel.
        """
        self.control_namespace = control_namespace = network.add_namespace()
        control_namespace.run_ip("address add 192.168.0.1/32 dev lo")
        prefix = (
            *control_namespace.prefix,
            "env",
            *(f"{name}={value}" for name, value in environment.items()),
        )
        self.controller = Controller(
            processes, *serve_options, address="192.168.0.1", prefix=prefix
        )
        self.monitors = {}
        for index, (name, host) in enumerate(hosts.items(), 1):
            link_addresses = (f"192.168.{index}.1/24", f"192.168.{index}.2/24")
            network.add_link(control_namespace, f"control{index}", host, "control", link_addresses)
            host.run_ip(f"route add 192.168.0.1 via 192.168.{index}.1")
            options = [
                *(
                    f"--interface={pattern}"
                    for pattern in (interfaces or {}).get(name, "eth0").split()
                ),
                *self.controller.get_host_options(name, None if interfaces else host.address),
                "--core-memory=16MB",
            ]
            self.monitors[name] = processes.start(*host.prefix, TPM, "run", *options)
        self.controller.wait_for_hosts(*hosts)
        self.subscriber = self.controller.start_subscriber()
        self.controller.add_events(HEARTBEAT)

    def add_events(self, events):
        """Adds `events`, and returns once all windows that start later are complete."""
        self.controller.add_events(events)
        self.wait_for_watermark()

    def wait_for_watermark(self, until_ns=None):
        """Waits for a complete heartbeat window that starts at or after `until_ns`, or now."""
        until_ns = until_ns or time.time_ns()

        def has_complete_window():
            heartbeats = self.subscriber.read_firings("heartbeat")
            return any(
                get_start_ns(heartbeat) >= until_ns and not heartbeat.get("partial")
                for heartbeat in heartbeats
            )

        self.subscriber.wait_until(has_complete_window, "a complete window from all hosts")

    def get_owned_addresses(self):
        hosts = self.controller.query("hosts")
        return {host["name"]: set().union(*map(expand_range, host["owns"])) for host in hosts}

    def wait_for_owners(self, **expected):
        """Waits until each named host owns exactly its addresses, and that map is in effect."""
        expected = {name: set(addresses.split()) for name, addresses in expected.items()}
        try:
            wait_until(lambda: expected.items() <= self.get_owned_addresses().items(), timeout=20)
        finally:
            print("owned addresses:", self.get_owned_addresses())
        self.wait_for_watermark(time.time_ns() + MAP_LEAD_NS)

    def read_firings(self, event, start=None):
        """Returns the firings of `event` so far, or only those of the window at `start` ns."""
        return [
            firing
            for firing in self.subscriber.read_firings(event)
            if start in (None, get_start_ns(firing))
        ]

    def stop(self):
        for process in (*self.monitors.values(), self.subscriber, self.controller.process):
            process.stop()
