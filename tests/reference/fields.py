"""The fields and variables that come from a packet's other headers, or from its connection."""

from itertools import takewhile

from reference.packets import parse_address
from support.captures import SECOND
from support.frames import ACK, ICMP, ICMP6, RST, SYN, TCP, UDP

ROLE_FIELDS = ("clientIP", "serverIP", "serverPort")
ATTRIBUTE_ENDS = {"src": "srcIP", "dst": "dstIP", "client": "clientIP", "server": "serverIP"}
ATTRIBUTE_NAMES = ("service", "tenant")
ATTRIBUTE_FIELDS = tuple(f"{end}.{name}" for end in ATTRIBUTE_ENDS for name in ATTRIBUTE_NAMES)
EXTENDED_FIELDS = (
    *ROLE_FIELDS,
    *("outerSrcIP", "outerDstIP", "srcMAC", "dstMAC", "interface", "direction", "dscp"),
    *("icmpType", "icmpCode", "dnsRcode"),
    *ATTRIBUTE_FIELDS,
)
INSPECTED_FLAGS = (
    *("is_refused", "is_unanswered", "is_dns_query"),
    *("is_fragment", "is_too_big", "is_cnp"),
)
DNS_PORT, ROCE_PORT = 53, 4791


def parse_dns(packet):
    """Returns the id, whether it is a response, and the rcode; or None if it is not DNS."""
    data = packet.get_data()
    if packet.flow.protocol == TCP:
        data = data[2:] if any(data[:2]) else b""
    elif packet.is_fragment:
        return None  # a datagram counts at its last fragment
    if DNS_PORT not in packet.flow[2:4] or len(data) < 12:
        return None
    return data[:2], data[2] >= 0x80, data[3] & 15


def compute_header_fields(packet):
    dns = parse_dns(packet)
    fields = {"dscp": packet.dscp, "interface": packet.interface, "direction": packet.direction}
    fields |= zip(("outerSrcIP", "outerDstIP"), packet.tunnel, strict=False)
    fields |= zip(("srcMAC", "dstMAC"), packet.macs, strict=True)
    fields |= zip(("icmpType", "icmpCode"), packet.get_icmp(), strict=False)
    return fields | {"dnsRcode": dns[2] if dns and dns[1] else None}


def is_syn(packet):
    return packet.flags & (SYN | ACK | RST) == SYN


def is_answer(packet, syn):
    if packet.flow != syn.flow.reverse() or not packet.flags & RST and is_syn(packet):
        return False
    acknowledges = not packet.flags & ACK or (packet.ack - 1 - syn.seq) % 2**32 < 2**16
    return bool(packet.flags & (SYN | RST)) and acknowledges


def compute_handshake_variables(packet, earlier):
    """`earlier` has the connection's previous packets, in both directions, without duplicates."""
    client_flow = packet.flow if is_syn(packet) else packet.flow.reverse()
    syn_indexes = [i for i, p in enumerate(earlier) if is_syn(p) and p.flow == client_flow]
    if not syn_indexes:
        return {}
    seq = earlier[syn_indexes[-1]].seq
    # A SYN with another sequence number starts a new connection.
    syn_indexes = [*takewhile(lambda index: earlier[index].seq == seq, reversed(syn_indexes))][::-1]
    syn = earlier[syn_indexes[0]]
    answers = [p for p in earlier[syn_indexes[0] :] if is_answer(p, syn)]
    if is_syn(packet):
        return {"is_unanswered": packet.seq == seq and len(syn_indexes) == 1 and not answers}
    was_accepted = any(not answer.flags & RST for answer in answers)
    if was_accepted or any(is_answer(p, syn) for p in earlier[syn_indexes[-1] :]):
        return {}
    if not is_answer(packet, syn):
        return {}
    if packet.flags & RST:
        return {"is_refused": True}
    return {"handshake_time": (packet.time - syn.time) / SECOND}


def compute_dns_latency(response, earlier):
    """The time since the first of the queries that no earlier response has answered."""
    latency = None
    for packet in reversed(earlier):
        dns = parse_dns(packet)
        if not dns or dns[0] != parse_dns(response)[0] or dns[1] != (packet.flow == response.flow):
            continue
        if dns[1]:
            break
        latency = (response.time - packet.time) / SECOND
    return latency


class Connection:
    """Both directions of one 5-tuple at one host."""

    def __init__(self):
        self.packets, self.originals = [], []

    def hide_retransmitted_dns(self, packet):
        """A TCP segment that repeats a DNS message is no further message."""
        is_repeated = packet.flow.protocol == TCP and any(
            (p.flow, p.seq, p.get_data()[2:4]) == (packet.flow, packet.seq, packet.get_data()[2:4])
            and parse_dns(p)
            for p in self.packets
        )
        return packet._replace(data=b"") if is_repeated else packet

    def add_packet(self, packet, is_duplicate):
        """Returns the packet's variables."""
        packet = self.hide_retransmitted_dns(packet)
        flow, dns = packet.flow, parse_dns(packet)
        variables = dict.fromkeys(INSPECTED_FLAGS, False) | {
            "is_dns_query": bool(dns) and not dns[1],
            "dns_latency": compute_dns_latency(packet, self.packets) if dns and dns[1] else None,
            "is_fragment": packet.is_fragment,
            "is_too_big": (flow.protocol, *packet.get_icmp()) == (ICMP, 3, 4)
            or (flow.protocol, *packet.get_icmp()[:1]) == (ICMP6, 2),
            "is_cnp": flow[3:5] == (ROCE_PORT, UDP) and packet.get_data()[:1] == b"\x81",
        }
        if packet.flags & (SYN | RST) and not is_duplicate:
            variables |= compute_handshake_variables(packet, self.originals)
        self.packets.append(packet)
        self.originals += [] if is_duplicate else [packet]
        return variables

    def is_from_server(self, flow):
        if syn := next((p for p in reversed(self.packets) if p.flags & SYN), None):
            return (syn.flow == flow) == bool(syn.flags & ACK)
        return (flow.srcPort, parse_address(flow.srcIP)) < (flow.dstPort, parse_address(flow.dstIP))

    def get_fields(self, flow):
        """The extended fields of the latest packet of `flow`."""
        latest = next(packet for packet in reversed(self.packets) if packet.flow == flow)
        request = flow.reverse() if self.is_from_server(flow) else flow
        role_values = (request.srcIP, request.dstIP, request.dstPort)
        fields = compute_header_fields(latest) | dict(zip(ROLE_FIELDS, role_values, strict=True))
        return tuple(fields.get(name) for name in EXTENDED_FIELDS)
