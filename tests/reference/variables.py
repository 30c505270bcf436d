"""Computes every packet variable at one host, by searching all of a flow's earlier packets."""

from collections import defaultdict
from dataclasses import dataclass, field

from reference.fields import INSPECTED_FLAGS, Connection
from reference.packets import Flow, Packet
from support.captures import MS, SECOND, US
from support.frames import ACK, FIN, RST, SYN, TCP

BURST_PACKETS, BURST_GAP = 4, 100 * US
DEFAULT_RTT_NS = 3 * MS
DUPLICATE_WINDOW = 1 * MS
DUPLICATE_ACK_BYTES = 1460
SEGMENT_VARIABLES = "volume payload ttl dscp ecn syn synack fin rst is_lost is_reordered is_burst"


@dataclass
class Sample:
    """A packet of `flow`, or an ACK for it. A variable that is missing or None is undefined."""

    time: int
    host: str
    flow: Flow
    outer_addresses: tuple
    is_ack: bool
    variables: dict
    fields: tuple = ()  # the values of EXTENDED_FIELDS


@dataclass
class SentPacket:
    packet: Packet
    position: int  # among all the host's packets
    is_probe: bool
    is_duplicate: bool
    variables: dict


@dataclass
class FlowHistory:
    """One direction of one connection."""

    sent: list = field(default_factory=list)
    acks: list = field(default_factory=list)  # packets of the other direction
    rtts: list = field(default_factory=list)
    retransmitted_ends: set = field(default_factory=set)  # of bytes resent as keep-alives
    rwnd: int | None = None
    dup: int = 0

    def find_syn(self):
        return next((earlier.packet for earlier in self.sent if earlier.packet.flags & SYN), None)

    def get_sequenced(self):
        """Returns the packets that can advance the highest end: no duplicate, probe or RST."""
        originals = [earlier for earlier in self.sent if not earlier.is_duplicate]
        return [
            earlier
            for earlier in originals
            if not earlier.is_probe and not earlier.packet.flags & RST
        ]

    def get_segments(self):
        return [
            earlier for earlier in self.get_sequenced() if earlier.packet.end > earlier.packet.seq
        ]

    def get_highest_end(self):
        return max((earlier.packet.end for earlier in self.get_sequenced()), default=None)

    def get_state(self):
        if not (packets := [earlier.packet for earlier in self.get_sequenced()]):
            return {}
        first = packets[0].seq + bool(packets[0].flags & SYN)
        data_ends = [p.end - bool(p.flags & FIN) for p in packets]
        fins = [p.end - 1 for p in packets if p.flags & FIN]
        sent = min(fins + [max(data_ends)])  # neither SYN nor FIN is a byte
        acknowledged = min(fins + [max([first] + [packet.ack for packet in self.acks])])
        return {"seq": sent - first, "ack": acknowledged - first, "dup": self.dup}


def is_probe(packet, history):
    """Whether `packet` is a keep-alive or a zero-window probe."""
    if packet.payload > 1 or packet.flags & (SYN | FIN | RST):
        return False
    if history.rwnd == 0 and packet.payload == 1 and packet.seq == history.get_highest_end():
        return True
    return packet.seq + 1 == history.get_highest_end()


def is_mirror_duplicate(packet, originals):
    if not packet.ident or ":" in packet.flow.srcIP:
        return False
    recent = (earlier for earlier in originals if packet.time - earlier.time <= DUPLICATE_WINDOW)
    return any(earlier._replace(time=packet.time) == packet for earlier in recent)


def is_below_highest_end(packet, history):
    """Whether `packet` starts below the highest end, and so is either lost or reordered."""
    if packet.end == packet.seq or not history.get_sequenced() or is_probe(packet, history):
        return False
    return packet.seq < history.get_highest_end()


def find_first_transmission(packet, history):
    covering = (
        earlier
        for earlier in history.get_segments()
        if earlier.packet.seq <= packet.seq < earlier.packet.end
    )
    return next(covering, None)


def fills_gap_within_rtt(packet, history):
    if (
        find_first_transmission(packet, history)
        or packet.seq < history.get_sequenced()[0].packet.seq
    ):
        return False
    gap_start_ns = min(
        earlier.packet.time
        for earlier in history.get_sequenced()
        if earlier.packet.end > packet.seq
    )
    return packet.time - gap_start_ns <= min(history.rtts, default=DEFAULT_RTT_NS)


def completes_burst(packet, history):
    times = [earlier.packet.time for earlier in history.sent[1 - BURST_PACKETS :]] + [packet.time]
    is_short_gap = [b - a <= BURST_GAP for a, b in zip(times, times[1:], strict=False)]
    return len(times) == BURST_PACKETS and all(is_short_gap)


def was_first_sent_in_burst(packet, history):
    first = find_first_transmission(packet, history)
    return first is not None and first.variables["is_burst"]


def compute_packet_variables(packet, position, history, is_duplicate):
    is_out_of_order = (
        packet.flow.protocol == TCP and not is_duplicate and is_below_highest_end(packet, history)
    )
    is_reordered = is_out_of_order and fills_gap_within_rtt(packet, history)
    is_lost = is_out_of_order and not is_reordered
    variables = {
        "volume": len(packet.build_ip_packet()),
        "payload": packet.payload,
        "ttl": packet.ttl,
        "dscp": packet.dscp,
        "ecn": packet.ecn == 3,
        "syn": packet.flags & (SYN | ACK) == SYN,
        "synack": packet.flags & (SYN | ACK) == SYN | ACK,
        "fin": bool(packet.flags & FIN),
        "rst": bool(packet.flags & RST),
        "is_lost": is_lost,
        "is_reordered": is_reordered,
        "is_burst": (was_first_sent_in_burst if is_lost else completes_burst)(packet, history),
        "rwnd": history.rwnd,
    }
    if history.sent:
        variables["iat"] = (packet.time - history.sent[-1].packet.time) / SECOND
        variables["gap"] = position - history.sent[-1].position - 1
    return variables


def compute_rwnd(packet, sender_history, receiver_history):
    if packet.flags & SYN or packet.window == 0:
        return packet.window
    if not sender_history.find_syn() or not receiver_history.find_syn():
        return None
    both_scale = (
        sender_history.find_syn().scale is not None
        and receiver_history.find_syn().scale is not None
    )
    return packet.window << sender_history.find_syn().scale if both_scale else packet.window


def find_timed_segment(packet, history):
    previous_ack = max((earlier.ack for earlier in history.acks), default=0)
    newly_covered = [s for s in history.get_segments() if previous_ack < s.packet.end <= packet.ack]
    if any(
        s.variables["is_lost"] or s.packet.end in history.retransmitted_ends for s in newly_covered
    ):
        return None  # Karn's rule: the ACK may answer either transmission
    return next((earlier for earlier in newly_covered if earlier.packet.end == packet.ack), None)


def compute_dup(packet, history):
    if not history.acks or not history.get_sequenced():
        return history.dup
    highest = max(earlier.ack for earlier in history.acks)
    if packet.ack > highest:
        return max(0, history.dup - (packet.ack - highest))
    window = next(earlier.window for earlier in reversed(history.acks) if earlier.ack == highest)
    is_pure_duplicate = packet.end == packet.seq and packet.window == window
    if is_pure_duplicate and packet.ack == highest < history.get_highest_end():
        return history.dup + DUPLICATE_ACK_BYTES
    return history.dup


def process_ack(packet, sender_history, history):
    """Adds an ACK to the history of the flow that it is for, and returns its variables."""
    if all(packet.ack >= earlier.ack for earlier in history.acks):
        history.rwnd = compute_rwnd(packet, sender_history, history)
    variables = {"rwnd": history.rwnd}
    if segment := find_timed_segment(packet, history):
        history.rtts.append(packet.time - segment.packet.time)
        variables["rtt"] = history.rtts[-1] / SECOND
        variables |= {name: segment.variables[name] for name in SEGMENT_VARIABLES.split()}
        variables |= dict.fromkeys(INSPECTED_FLAGS, False)
    history.dup = compute_dup(packet, history)
    history.acks.append(packet)
    return variables | history.get_state()


def starts_connection(packet, history):
    if not packet.flags & SYN or not history.sent:
        return False
    has_ended = any(earlier.packet.flags & (FIN | RST) for earlier in history.sent)
    return has_ended or not history.find_syn() or history.find_syn().seq != packet.seq


def compute_samples(host):
    histories, originals, samples = defaultdict(FlowHistory), defaultdict(list), []
    connections = defaultdict(Connection)
    for position, packet in enumerate(host.packets):
        flow, reverse_flow, endpoints = packet.flow, packet.flow.reverse(), packet.outer_addresses
        is_duplicate = is_mirror_duplicate(packet, originals[flow])
        originals[flow] += [] if is_duplicate else [packet]
        if not is_duplicate and starts_connection(packet, histories[flow]):
            histories[flow] = FlowHistory()
            if not packet.flags & ACK:
                histories[reverse_flow] = FlowHistory()
        sender_history = histories[flow]
        variables = compute_packet_variables(packet, position, sender_history, is_duplicate)
        connection = connections[frozenset((flow, reverse_flow))]
        variables |= connection.add_packet(packet, is_duplicate)
        probe = not is_duplicate and is_probe(packet, sender_history)
        if probe and packet.payload and packet.end == sender_history.get_highest_end():
            sender_history.retransmitted_ends.add(packet.end)
        sender_history.sent.append(SentPacket(packet, position, probe, is_duplicate, variables))
        state = sender_history.get_state() if flow.protocol == TCP else {}
        samples.append(
            Sample(
                packet.time,
                host.name,
                flow,
                endpoints,
                False,
                variables | state,
                connection.get_fields(flow),
            )
        )
        if packet.flags & (ACK | RST) == ACK and not is_duplicate and histories[reverse_flow].sent:
            variables = process_ack(packet, sender_history, histories[reverse_flow])
            samples.append(
                Sample(
                    packet.time,
                    host.name,
                    reverse_flow,
                    endpoints[::-1],
                    True,
                    variables,
                    connection.get_fields(reverse_flow),
                )
            )
    return samples
