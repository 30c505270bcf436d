"""Seeded hosts with guests, a gateway, tunnels, and addresses that move or are reused."""

from collections import defaultdict

from reference.completeness import AddressKind, Lease
from reference.packets import Flow, Host, Packet
from support.captures import MS, START_NS
from support.frames import UDP

EXTERNAL_ADDRESSES = ("192.0.2.1", "192.0.2.2")
OVERLAY_ADDRESSES = ("172.16.0.1", "172.16.0.2", "172.16.0.3")
REUSED_ADDRESS = "192.168.122.2"
TEMPORARY_PREFIX = "10.0.100.0/24"
MOVED_ADDRESS, REMOVED_ADDRESS = "10.0.100.1", "10.0.100.2"
FEATURES = ("gateway", "tunnels", "reuse", "moves")
NEW_ADDRESSES, EXPOSED_ADDRESS = ("10.0.100.3", "10.0.100.4"), "10.0.100.5"
PACKETS_PER_MS = 0.375
GUEST = AddressKind.GUEST


class Fleet:
    """Addresses change, and tunnels appear, in the first half of `duration_ns`."""

    def __init__(self, rng, duration_ns, features):
        self.rng, self.features = rng, features
        self.host_names = [f"h{index}" for index in range(rng.randint(2, 4))]
        self.gateway = f"h{len(self.host_names)}" if "gateway" in features else None
        self.leases = [
            Lease(name, f"10.0.{name[1:]}.{suffix}", GUEST if suffix == 2 else AddressKind.ASSIGNED)
            for name in self.host_names
            for suffix in (1, 2)
        ]
        self.addresses = [lease.address for lease in self.leases]
        self.tunnels_from_ns, moved_ns, removed_ns = (
            START_NS + rng.randrange(duration_ns // 2 // MS) * MS for _ in range(3)
        )
        if self.gateway:
            self.leases.append(Lease(self.gateway, "10.0.9.1"))
        if "reuse" in features:
            self.leases += [Lease(name, REUSED_ADDRESS, GUEST) for name in ("h0", "h1")]
        if "moves" in features:
            self.leases += [
                Lease("h0", MOVED_ADDRESS, GUEST, until_ns=moved_ns),
                Lease("h1", MOVED_ADDRESS, GUEST, from_ns=moved_ns),
                Lease("h1", REMOVED_ADDRESS, until_ns=removed_ns),
            ]
        packets = defaultdict(list)
        count = int(PACKETS_PER_MS * duration_ns / MS)
        for time in sorted(START_NS + rng.randrange(duration_ns) for _ in range(count)):
            packet, observers = self.generate_packet(time)
            for name in observers:
                packets[name].append(packet)
        # From this time on, these hosts have addresses whose first packets may count twice.
        self.overcount_from_ns, self.overcounting_hosts = moved_ns, set()
        if "new_guests" in features:
            self.add_new_guests(packets, START_NS + duration_ns)
        if "exposed_guest" in features:
            self.add_exposed_guest(packets, START_NS + duration_ns)
        for host_packets in packets.values():
            host_packets.sort(key=lambda packet: packet.time)
        names = filter(None, [*self.host_names, self.gateway])
        self.hosts = [Host(name, (), tuple(packets[name])) for name in names]

    def generate_conversation(self, addresses, until_ns):
        """Yields packets in both directions, from `overcount_from_ns` on."""
        for time in range(self.overcount_from_ns + 1, until_ns, 17 * MS):
            yield Packet(time, Flow(*self.rng.sample(addresses, 2), 1024, 80, UDP), 500)

    def add_new_guests(self, packets, until_ns):
        """Two guests start on two hosts, and at once send to each other."""
        for name, address in zip(("h0", "h1"), NEW_ADDRESSES, strict=True):
            self.leases.append(Lease(name, address, GUEST, self.overcount_from_ns))
            self.overcounting_hosts.add(name)
        for packet in self.generate_conversation(NEW_ADDRESSES, until_ns):
            packets["h0"].append(packet)
            packets["h1"].append(packet)

    def add_exposed_guest(self, packets, until_ns):
        """The gateway starts to connect h0 to an overlay guest of h1."""
        self.leases += [
            Lease("h1", EXPOSED_ADDRESS, AddressKind.OVERLAY),
            Lease(self.gateway, EXPOSED_ADDRESS, AddressKind.EXPOSED, self.overcount_from_ns),
        ]
        self.overcounting_hosts |= {"h1", self.gateway}
        for packet in self.generate_conversation(("10.0.0.1", EXPOSED_ADDRESS), until_ns):
            tunnel = ("10.0.9.1", "10.0.1.1")[:: 1 if packet.flow.srcIP == "10.0.0.1" else -1]
            packets["h0"].append(packet)
            packets[self.gateway].append(packet)
            packets["h1"].append(packet._replace(tunnel=tunnel, flow=packet.flow._replace(vni=1)))

    def find_owners(self, addresses, time):
        return {
            lease.host
            for lease in self.leases
            if lease.address in addresses and lease.from_ns <= time < lease.until_ns
        }

    def generate_packet(self, time):
        """Returns a packet, and the hosts that see it."""
        rng, kind, tunnel, observers = (
            self.rng,
            self.rng.choice(FEATURES * 2 + (None,) * 8),
            (),
            None,
        )
        if kind not in self.features or kind == "tunnels" and time < self.tunnels_from_ns:
            endpoints = rng.sample([*self.addresses, EXTERNAL_ADDRESSES[0]], 2)
        elif kind == "gateway":
            endpoints = rng.sample(EXTERNAL_ADDRESSES, 2)
        elif kind == "tunnels":
            endpoints, tunnel = (
                rng.sample(OVERLAY_ADDRESSES, 2),
                tuple(rng.sample(self.addresses[::2], 2)),
            )
        elif kind == "reuse":
            index = rng.randrange(2)
            endpoints, observers = rng.sample([REUSED_ADDRESS, f"10.0.{index}.1"], 2), {f"h{index}"}
        else:
            temporary = rng.choice((MOVED_ADDRESS, REMOVED_ADDRESS))
            endpoints = [rng.choice(self.addresses), temporary]
            endpoints = (
                rng.sample(endpoints, 2) if self.find_owners([temporary], time) else endpoints
            )
        observers = observers or self.find_owners(tunnel or endpoints, time)
        # The gateway joins h0's subnet to the others, and all of them to the outside.
        is_external = any(end in EXTERNAL_ADDRESSES for end in endpoints)
        is_routed = "h0" in observers and len(observers) > 1 and kind != "moves"
        if self.gateway and (is_external or is_routed):
            observers.add(self.gateway)
        ports = rng.choice((53, 1024)), rng.choice((80, 443))
        flow = Flow(*endpoints, *ports, UDP, vni=rng.choice((1, 2)) if tunnel else 0)
        return Packet(time, flow, rng.choice((0, 60, 500, 1000)), tunnel=tunnel), observers
