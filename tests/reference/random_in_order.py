"""Seeded cases for the datapath's fast paths: simple measures on mostly in-order TCP."""

from reference.evaluator import FLAGS
from reference.packets import Flow, Host, Packet
from reference.random_events import VARIABLES, EventGenerator
from reference.random_traffic import ADDRESSES, DSCPS, PAYLOADS, PORTS, TTLS
from reference.syntax import FLOW_STATE, Binary
from support.captures import MS, START_NS, US
from support.frames import ACK, FIN, SYN, TCP, UDP

STATEFUL = ("is_lost", "is_reordered", "is_burst", "rtt", "rwnd", "iat", "gap", *FLOW_STATE)


class SimpleEventGenerator(EventGenerator):
    """Generates aggregates of single variables, guarded only by flags."""

    def generate_packet_value(self, unit):
        return self.choose(*self.filter_variables(VARIABLES[unit]))

    def generate_packet_condition(self):
        flag = self.choose(*self.filter_variables(FLAGS))
        return (
            Binary(flag, "and", self.choose(*self.filter_variables(FLAGS)))
            if self.draw_bool(0.2)
            else flag
        )

    def generate_boolean(self, generate_operand, depth):
        return (
            generate_operand()
            if generate_operand == self.generate_packet_condition
            else super().generate_boolean(generate_operand, depth)
        )

    def generate_filter(self):
        if self.draw_bool(0.03):
            return self.generate_packet_condition()
        return self.generate_match() if self.draw_bool(0.4) else None

    def generate_keys(self, has_flow_key=()):
        return (
            ("5tuple",)
            if self.draw_bool(0.5) and not has_flow_key
            else super().generate_keys(has_flow_key)
        )


def generate_simple_events(rng):
    variables = {"volume", "payload", "ttl", "dscp", "ecn", "syn", "fin"}
    variables |= set(rng.sample(STATEFUL, rng.choice((1, 3, len(STATEFUL), len(STATEFUL)))))
    windows = rng.sample((1, 2, 5, 1000), 2)
    return [
        SimpleEventGenerator(rng, f"e{n}", variables).generate_event(windows)
        for n in range(rng.choice((2, 8)))
    ]


class InOrderConnection:
    """Both directions of a TCP connection, as one host sees them.

    `anomaly_rate` is the probability that send_next() injects a retransmission, a window update, a
    duplicate ACK or an early ACK.
    """

    def __init__(self, rng, flow, anomaly_rate):
        self.rng, self.flows, self.anomaly_rate = rng, (flow, flow.reverse()), anomaly_rate
        self.segment_ends = [[rng.choice((10**6, 2**32 - rng.randrange(9000)))] for _ in "ab"]
        self.acked, self.windows = [0, 0], [500, 65535]  # `acked` indexes `segment_ends`
        self.sizes = [rng.choice(PAYLOADS) for _ in "ab"]  # of each side's next segment

    def build_packet(self, time, side, ack_offset=0, **fields):
        ack = self.segment_ends[not side][self.acked[not side]] + ack_offset
        defaults = {
            "flags": ACK,
            "seq": self.segment_ends[side][-1],
            "ack": ack,
            "window": self.windows[side],
        }
        ip_fields = {"ttl": self.rng.choice(TTLS), "dscp": self.rng.choice(DSCPS)}
        return Packet(
            time, self.flows[side], ecn=self.rng.randrange(4), **ip_fields, **defaults | fields
        )

    def open(self, time):
        if self.rng.random() < 0.3:
            return [self.build_packet(time, side) for side in (0, 1, 0)]
        return [
            self.build_packet(
                time, side, flags=flags, seq=self.segment_ends[side][0] - 1, scale=scale
            )
            for side, flags, scale in ((0, SYN, 7), (1, SYN | ACK, self.rng.choice((None, 2))))
        ] + [self.build_packet(time, 0)]

    def send_data(self, time, side):
        packet = self.build_packet(time, side, payload=self.sizes[side])
        self.segment_ends[side].append(packet.end)
        self.sizes[side] = self.rng.choice(PAYLOADS)
        return packet

    def inject_anomaly(self, time, side):
        kind, segment_ends = (
            self.rng.choice(("repeat", "window", "duplicate", "early")),
            self.segment_ends[side],
        )
        if kind == "repeat" and len(segment_ends) > 1:
            index = self.rng.randrange(max(0, len(segment_ends) - 5), len(segment_ends) - 1)
            return [
                self.build_packet(
                    time,
                    side,
                    seq=segment_ends[index],
                    payload=segment_ends[index + 1] - segment_ends[index],
                )
            ]
        if kind == "early":  # a mirror port can show an ACK before its data
            self.acked[not side] = len(self.segment_ends[not side]) - 1
            packets = [
                self.build_packet(time, side, self.sizes[not side]),
                self.send_data(time, not side),
            ]
            self.acked[not side] += 1
            return packets
        if kind == "window":
            self.windows[side] = self.rng.choice((0, 100, 65535))
        return [self.build_packet(time, side)]

    def send_next(self, time):
        side = self.rng.random() < 0.3
        if self.rng.random() < self.anomaly_rate:
            return self.inject_anomaly(time, side)
        last_index = len(self.segment_ends[not side]) - 1
        if self.acked[not side] < last_index and self.rng.random() < 0.7:
            self.acked[not side] = self.rng.choice((last_index, self.acked[not side] + 1))
            if self.rng.random() < 0.7:
                return [self.build_packet(time, side)]
        return [self.send_data(time, side)]


def generate_in_order_host(rng, name):
    family, anomaly_rate = rng.choice(ADDRESSES), rng.choice((0, 0.03, 0.1))
    flows = [
        Flow(*rng.sample(family, 2), 2000 + index, rng.choice(PORTS), TCP)
        for index in range(rng.choice((1, 3, 8)))
    ]
    connections, time = (
        [InOrderConnection(rng, flow, anomaly_rate) for flow in flows],
        START_NS + rng.randrange(1000) * MS,
    )
    packets = [packet for connection in connections for packet in connection.open(time)]
    for _ in range(500):
        time += rng.choice((0, 1, 3 * US, 10 * US, 40 * US, 101 * US * (rng.random() < 0.2)))
        if rng.random() < 0.1:
            packets.append(Packet(time, flows[0]._replace(protocol=UDP), rng.choice(PAYLOADS)))
        else:
            packets += rng.choice(connections).send_next(time)
    packets += [connection.build_packet(time, 0, flags=FIN | ACK) for connection in connections]
    return Host(name, (), tuple(packets))
