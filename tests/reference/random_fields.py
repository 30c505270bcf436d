"""Seeded random events and traffic for the extended fields, and for the variables of fields.py."""

import random
from dataclasses import replace
from struct import pack

from reference import random_events, random_traffic
from reference.fields import DNS_PORT, INSPECTED_FLAGS, ROCE_PORT
from reference.random_traffic import GAPS_NS, NetworkPath
from reference.syntax import FLOW_STATE, Binary, Call, Match
from support.captures import MS
from support.frames import ACK, ICMP, ICMP6, RST, SYN, TCP, UDP

MACS = ("02:00:00:00:00:01", "02:00:00:00:00:02", "00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff")
ICMP_MESSAGES = ((0, 0), (2, 0), (3, 3), (3, 4), (8, 0), (255, 255))
ADDRESS_FIELDS = ("clientIP", "serverIP", "outerSrcIP", "outerDstIP")
ITEMS = {
    **dict.fromkeys(ADDRESS_FIELDS, random_events.ADDRESS_ITEMS),
    **dict.fromkeys(("srcMAC", "dstMAC"), MACS),
    "serverPort": (*random_events.PORT_ITEMS, str(ROCE_PORT)),
    "dscp": ("0", "10", "46", "1..63"),
    "icmpType": ("0", "2", "3", "8", "1..255"),
    "icmpCode": ("0", "3", "4", "0..4"),
    "dnsRcode": ("0", "2", "3", "15", "1..5"),
    "direction": ("ingress", "egress"),
    "interface": ('"eth0"', '"tap*"', '"*1"', '"???0"'),
    "host": ('"h0"', '"h?"', '"*1"', '"*"'),
}
KEYS = {name: (name,) for name in ITEMS} | {
    name: (name, name, f"{name}/24", f"{name}/16/48") for name in ADDRESS_FIELDS
}
TIMES = ("handshake_time", "dns_latency")


class FieldEventGenerator(random_events.EventGenerator):
    """Mixes `fields` and the inspected variables into the other generator's events."""

    def __init__(self, rng, name, variables, fields):
        super().__init__(rng, name, variables)
        self.fields = fields

    def generate_match(self):
        if not self.fields or self.draw_bool(0.3):
            return super().generate_match()
        field = self.choose(*self.fields)
        if field != "dscp" and self.draw_bool(0.6):
            return Match(field, self.choose("=", "=", "!="), (self.choose(*ITEMS[field]),))
        return Match(field, "in", tuple(self.rng.sample(ITEMS[field], self.choose(1, 2))))

    def generate_keys(self, has_flow_key=()):
        keys = super().generate_keys(has_flow_key) if self.draw_bool(0.5) else ()
        names = self.rng.sample(self.fields, min(len(self.fields), self.choose(1, 1, 2, 4)))
        added = tuple(self.choose(*KEYS[name]) for name in names if name not in keys)
        return keys + added or super().generate_keys(has_flow_key)

    def generate_packet_condition(self):
        flags, times = self.filter_variables(INSPECTED_FLAGS), self.filter_variables(TIMES)
        if flags and self.draw_bool(0.3):
            return self.choose(*flags)
        if times and self.draw_bool(0.2):
            return Binary(
                self.choose(*times), self.choose("<", ">"), self.generate_constant("time")
            )
        return self.generate_match() if self.draw_bool(0.4) else super().generate_packet_condition()

    def generate_any_group_value(self, keys):
        times = self.filter_variables(TIMES)
        if times and self.draw_bool(0.3):
            return Call(self.choose("count", "sum", "min", "avg", "p50"), self.choose(*times))
        if self.draw_bool(0.3):
            return Call(self.choose("count", "avg"), self.generate_packet_condition())
        return super().generate_any_group_value(keys)


def generate_field_events(rng, count):
    """The datapath reads only what some event does, so some sets read little."""

    def sample_some(names):
        return rng.sample(names, rng.choice((0, 1, 2, 4, len(names), len(names))))

    stateless = {"volume", "payload", "ttl", "dscp", "ecn", "syn", "synack", "fin", "rst"}
    stateful = sample_some(["is_lost", "is_burst", "rtt", "rwnd", "iat", "gap", *FLOW_STATE])
    variables = stateless | {*stateful, *sample_some([*INSPECTED_FLAGS, *TIMES])}
    fields, windows = sample_some([*ITEMS]), rng.sample(random_events.WINDOWS_MS, 2)
    return [
        FieldEventGenerator(rng, f"e{index}", variables, fields).generate_event(windows)
        for index in range(count)
    ]


def generate_failed_handshakes(rng, path, time):
    for _ in range(rng.randint(1, 3)):
        seq = rng.choice((rng.randrange(2**32), 2**32 - 1))
        for _ in range(rng.randint(1, 4)):
            is_dropped = rng.random() < 0.4
            time = path.send(time, is_dropped=is_dropped, flags=SYN, seq=seq)
            if not is_dropped and rng.random() < 0.7:
                ack = seq + rng.choice((1, 1, 1, 70000))
                time = path.send(time, True, flags=rng.choice((RST, RST | ACK, RST | ACK)), ack=ack)
            time += rng.choice((2 * MS, 7 * MS))


def generate_messages(rng, path, time):
    """Sends what add_headers makes into DNS, RoCE or ICMP messages."""
    for _ in range(rng.choice((3, 10, 25))):
        path.send(time, rng.random() < 0.4, rng.random() < 0.1, payload=rng.choice((11, 12, 60)))
        time += rng.choice(GAPS_NS)


def add_headers(packet, interface, seed):
    """A packet and its mirror's duplicate get the same headers. Most packets of a flow do too."""
    flow, rng = packet.flow, random.Random(f"{seed} {packet._replace(time=0)}")
    flow_rng = random.Random(f"{seed} {flow}") if rng.random() < 0.9 else rng
    dns = pack("!HHH", rng.randrange(3), rng.choice((0x0100, 0x8180, 0x8182, 0x8183, 0x800F)), 1)
    return packet._replace(
        macs=(flow_rng.choice(MACS), flow_rng.choice(MACS)),
        dscp=flow_rng.choice(random_traffic.DSCPS),
        direction=flow_rng.choice(("ingress", "egress", None)),
        interface=interface,
        icmp=rng.choice(ICMP_MESSAGES),
        is_fragment=":" not in flow.srcIP and rng.random() < 0.1,
        data=rng.choice((b"\x81", b"\x04"))
        if ROCE_PORT in flow[2:4]
        else pack("!H", 40) * (flow.protocol == TCP) + dns,
    )


def generate_field_hosts(rng, host_count, with_owners):
    hosts = random_traffic.generate_hosts(rng, host_count, with_owners)
    start = min(packet.time for host in hosts for packet in host.packets)
    observations, seed = [], rng.random()
    for index in range(12):
        protocol = rng.choice((TCP, TCP, UDP, UDP, UDP, ICMP, ICMP6))
        path = NetworkPath(rng, hosts, protocol)
        if protocol in (TCP, UDP):
            ports = (rng.choice((20, 50000)) + index, rng.choice((DNS_PORT, DNS_PORT, ROCE_PORT)))
            path.flow = path.flow._replace(srcPort=ports[0], dstPort=ports[1])
        generate = generate_failed_handshakes if protocol == TCP else generate_messages
        generate(rng, path, start + rng.randrange(random_traffic.SPAN_MS) * MS)
        observations += path.observations

    def complete_host(host):
        packets = [*host.packets, *(packet for name, packet in observations if name == host.name)]
        interface = rng.choice(("eth0", "eth0", "tap1", None))
        packets.sort(key=lambda packet: packet.time)
        return replace(host, packets=tuple(add_headers(p, interface, seed) for p in packets))

    return [complete_host(host) for host in hosts]
