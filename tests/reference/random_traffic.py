"""Seeded traffic among a few hosts. Fields come from small sets, so that filters overlap."""

from reference.packets import Flow, Host, Packet
from support.captures import MS, START_NS, US
from support.frames import ACK, FIN, ICMP, ICMP6, RST, SYN, TCP, UDP

ADDRESSES = (
    ("10.0.0.1", "10.0.0.2", "10.0.0.130", "10.0.1.1", "10.0.1.2", "10.1.0.1", "192.0.2.255"),
    # The last has the same low bits as 10.0.0.1.
    ("2001:db8::1", "2001:db8::2", "2001:db8:0:1::1", "2001:db8:1::1", "fd00::a00:1"),
)
PREFIXES = (
    *("10.0.0.0/24", "10.0.0.0/25", "10.0.1.0/24", "10.0.0.0/16", "10.1.0.0/16", "192.0.2.0/24"),
    *("2001:db8::/64", "2001:db8::/48", "2001:db8:1::/48", "2001:db8::/127", "fd00::/8"),
)
PORTS = (53, 80, 443, 1023, 1024, 40000, 65535)
VLANS, VNIS = (0, 7, 4094), (0, 5, 2**24 - 1)
TTLS, DSCPS = (1, 63, 64, 255), (0, 10, 46)
PAYLOADS = (2, 60, 61, 500, 1000, 1460)
# Gaps around the is_burst threshold, and multiples of 1 ms, which keep a packet on a window
# boundary.
GAPS_NS = (0, 1, 20 * US, 20 * US, 50 * US, 100 * US, 100 * US + 1, 700 * US, MS, 4 * MS)
SPAN_MS = 60


class NetworkPath:
    """The path between two addresses, and the hosts that observe packets on it."""

    def __init__(self, rng, hosts, protocol):
        family = ADDRESSES[protocol == ICMP6 or protocol != ICMP and rng.random() < 0.3]
        ports = rng.choices(PORTS, k=2) if protocol in (TCP, UDP) else (0, 0)
        tags = rng.choices(VLANS, (6, 2, 1)) + rng.choices(VNIS, (10, 1, 1))
        self.flow = Flow(*rng.sample(family, 2), *ports, protocol, *tags)
        self.tunnel = tuple(rng.sample(rng.choice(ADDRESSES), 2)) if self.flow.vni else ()
        self.delay = rng.choice((10 * US, 250 * US, MS, 3 * MS))
        self.rng, self.observations = rng, []
        self.mirror_delays = rng.choice(((), (), (0, 5 * US, MS)))
        self.endpoint_hosts = [
            [host.name for host in hosts if host.owns(endpoint)]
            for endpoint in self.tunnel or self.flow[:2]
        ]
        transit_host = rng.choice(hosts).name
        if transit_host not in sum(self.endpoint_hosts, []) and (
            not any(self.endpoint_hosts) or rng.random() < 0.2
        ):
            rng.choice(self.endpoint_hosts).append(transit_host)

    def send(self, time, is_reverse=False, is_dropped=False, extra_delay=0, **fields):
        """Records the packet at the hosts on each side, and returns its arrival time."""
        flow, tunnel = self.flow, self.tunnel
        if is_reverse:
            flow, tunnel = flow.reverse(), tunnel[::-1]
        ip_fields = {"dscp": self.rng.choice(DSCPS), "ecn": self.rng.randrange(4)}
        ip_fields["ident"] = len(self.observations) + 1 if self.mirror_delays else 0
        packet = Packet(time, flow, ttl=self.rng.choice(TTLS), tunnel=tunnel, **ip_fields, **fields)
        arrival = time + self.delay + extra_delay
        self.observations += [(name, packet) for name in self.endpoint_hosts[is_reverse]]
        if self.mirror_delays and ":" not in flow.srcIP and self.rng.random() < 0.3:
            duplicate = packet._replace(time=time + self.rng.choice(self.mirror_delays))
            self.observations += [(name, duplicate) for name in self.endpoint_hosts[is_reverse]]
        if not is_dropped:
            remote_hosts = [
                name
                for name in self.endpoint_hosts[not is_reverse]
                if name not in self.endpoint_hosts[is_reverse]
            ]
            self.observations += [(name, packet._replace(time=arrival)) for name in remote_hosts]
        return arrival


def generate_datagrams(rng, path, time):
    for _ in range(rng.choice((1, 3, 10, 25))):
        path.send(time, rng.random() < 0.2, rng.random() < 0.05, payload=rng.choice((0, *PAYLOADS)))
        time += rng.choice((*GAPS_NS, 15 * MS))


class Connection:
    """Simplified TCP: the sides alternately send a flight of segments, and retransmit drops."""

    def __init__(self, rng, path, time):
        self.rng, self.path, self.time = rng, path, time
        self.next_seq = [
            rng.choice((rng.randrange(2**32), 2**32 - rng.randrange(3000))) for _ in "ab"
        ]
        self.received = list(self.next_seq)  # per sender, the cumulative ACK of its peer
        self.reorder_rate = rng.choice((0, 0.1, 0.4))
        self.ack_delay = rng.choice((5 * US, 400 * US, 2 * MS))
        self.windows = [rng.choice((500, 65535)) for _ in "ab"]

    def send(self, side, time, seq=None, flags=ACK, **fields):
        seq = self.next_seq[side] if seq is None else seq
        header_fields = {"seq": seq, "ack": self.received[not side], "window": self.windows[side]}
        return self.path.send(time, side, flags=flags, **header_fields, **fields)

    def send_control_segment(self, side, flags, **fields):
        """Sends a SYN or FIN, which uses one sequence number and may be retransmitted once."""
        if self.rng.random() < 0.15:
            self.send(side, self.time, flags=flags, is_dropped=True, **fields)
            self.time += 5 * MS
        self.time = self.send(side, self.time, flags=flags, **fields) + self.ack_delay
        self.next_seq[side] += 1
        self.received[side] += 1

    def open(self):
        self.send_control_segment(0, SYN, scale=self.rng.choice((None, 0, 7, 7)))
        self.send_control_segment(1, SYN | ACK, scale=self.rng.choice((None, 2, 14)))
        self.time = self.send(0, self.time)

    def should_reorder(self):
        return self.rng.random() < self.reorder_rate

    def transmit(self, side, segments, loss_rate):
        """Returns (arrival time, seq, size) for each of `segments` that is not dropped."""
        arrivals, gap_ns = [], self.rng.choice(GAPS_NS[:-1])
        for seq, size in segments:
            self.time += gap_ns if self.rng.random() < 0.8 else self.rng.choice(GAPS_NS)
            is_dropped = self.rng.random() < loss_rate
            extra_delay = (
                self.rng.choice((30 * US, 120 * US, 400 * US, 4 * MS)) * self.should_reorder()
            )
            arrival = self.send(
                side, self.time, seq, payload=size, is_dropped=is_dropped, extra_delay=extra_delay
            )
            arrivals += [] if is_dropped else [(arrival, seq, size)]
        return sorted(arrivals)

    def send_flight(self, side):
        missing, arrived = [], {}
        for _ in range(self.rng.choice((1, 2, 5, 8))):
            missing.append((self.next_seq[side], self.rng.choice(PAYLOADS)))
            self.next_seq[side] += missing[-1][1]
        for loss_rate in (self.rng.choice((0, 0.2)), 0.2, 0):
            for time, seq, size in self.transmit(side, missing, loss_rate):
                arrived[seq] = size
                while self.received[side] in arrived:
                    self.received[side] += arrived[self.received[side]]
                if self.rng.random() < 0.8:
                    self.windows[not side] -= self.windows[not side] > 1 and self.rng.random() < 0.3
                    extra_delay = self.rng.choice((30 * US, 400 * US)) * self.should_reorder()
                    is_dropped = self.rng.random() < 0.1
                    time = self.send(
                        not side,
                        time + self.ack_delay,
                        is_dropped=is_dropped,
                        extra_delay=extra_delay,
                    )
                self.time = max(self.time, time)
            is_spurious = self.rng.random() < 0.1
            missing = [(seq, size) for seq, size in missing if seq not in arrived or is_spurious]
            self.time += self.rng.choice((10 * US, MS, 4 * MS)) * bool(missing)

    def send_keep_alive(self, side):
        self.time = self.send(
            side, self.time, self.next_seq[side] - 1, payload=self.rng.randrange(2)
        )
        self.time = self.send(not side, self.time)

    def change_window(self, side):
        self.windows[side] = self.rng.choice((0, 100, 500, 65535))
        self.time = self.send(side, self.time)
        for _ in range(0 if self.windows[side] else self.rng.randrange(3)):
            self.time = self.send(side, self.send(not side, self.time + MS, payload=1))  # a probe

    def run(self, with_handshake):
        if with_handshake:
            self.open()
        else:
            self.time = self.send(1, self.send(0, self.time))
        for _ in range(self.rng.randint(1, 5)):
            steps = (self.send_flight, self.send_keep_alive, self.change_window)
            self.rng.choices(steps, (6, 1, 2))[0](self.rng.random() < 0.25)
            self.time += self.rng.choice((*GAPS_NS, 12 * MS))
        closing_flag = self.rng.choice((None, FIN, RST))
        if closing_flag == FIN:
            self.send_control_segment(0, FIN | ACK)
            self.send_control_segment(1, FIN | ACK)
            self.send(0, self.time)
        elif closing_flag == RST:
            self.send(self.rng.randrange(2), self.time, flags=RST)
        return self.time + 8 * MS


def generate_connections(rng, path, time):
    time = Connection(rng, path, time).run(with_handshake=rng.random() < 0.7)
    if rng.random() < 0.15:
        Connection(rng, path, time).run(with_handshake=True)  # on the same ports


def generate_owners(rng, host_count):
    """Returns hosts with prefixes. Most addresses have one owner, and some have two or none."""
    choices = sum(ADDRESSES, ()) + PREFIXES[: rng.choice((0, len(PREFIXES)))]
    prefixes = rng.sample(choices, rng.randint(host_count, min(len(choices), 3 * host_count)))
    return [
        Host(f"h{index}", tuple(prefixes[index::host_count]), ()) for index in range(host_count)
    ]


def generate_hosts(rng, host_count, with_owners=True):
    hosts = generate_owners(rng, host_count) if with_owners else [Host("h0", (), ())]
    start, paths = START_NS + rng.randrange(1000) * MS, {}
    for _ in range(rng.choice((3, 10, 20))):
        path = NetworkPath(rng, hosts, rng.choices((TCP, UDP, ICMP, ICMP6), (10, 8, 1, 1))[0])
        if paths.setdefault(frozenset((path.flow, path.flow.reverse())), path) is path:
            generate = generate_connections if path.flow.protocol == TCP else generate_datagrams
            generate(rng, path, start + rng.randrange(SPAN_MS) * MS)
    observations = sorted(
        (pair for path in paths.values() for pair in path.observations), key=lambda p: p[1].time
    )
    return [
        Host(
            host.name,
            host.prefixes,
            tuple(packet for name, packet in observations if name == host.name),
        )
        for host in hosts
    ]
