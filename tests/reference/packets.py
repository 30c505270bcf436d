"""Packets as header fields, the hosts that saw them, and their encoding as frames."""

from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from support import frames
from support.frames import ACK, FIN, ICMP, ICMP6, SYN, TCP, UDP

parse_address = cache(ip_address)
parse_network = cache(ip_network)


class Flow(NamedTuple):
    srcIP: str
    dstIP: str
    srcPort: int
    dstPort: int
    protocol: int
    vlan: int = 0
    vni: int = 0

    def reverse(self):
        return Flow(self.dstIP, self.srcIP, self.dstPort, self.srcPort, *self[4:])


class Packet(NamedTuple):
    time: int
    flow: Flow
    payload: int = 0
    ttl: int = 64
    dscp: int = 0
    ecn: int = 0  # the two-bit codepoint
    tunnel: tuple = ()  # the outer source and destination, where the flow has a VNI
    flags: int = 0
    seq: int = 0  # seq and ack wrap at 2**32 only in the frame
    ack: int = 0
    window: int = 0
    scale: int | None = None
    ident: int = 0  # the IPv4 identification
    macs: tuple = frames.DEFAULT_MACS
    interface: str | None = None
    direction: str | None = None
    icmp: tuple = ()  # the type and code, if the protocol is ICMP; the default is an echo request
    is_fragment: bool = False  # the first of an IPv4 datagram
    data: bytes = b""  # the start of the payload, which is otherwise zeros

    @property
    def end(self):
        return self.seq + self.payload + bool(self.flags & SYN) + bool(self.flags & FIN)

    @property
    def outer_addresses(self):
        return self.tunnel or self.flow[:2]

    def get_data(self):
        return self.data[: self.payload].ljust(self.payload, b"\0")

    def get_icmp(self):
        echo_type = {ICMP: 8, ICMP6: 128}.get(self.flow.protocol)
        return (self.icmp or (echo_type, 0)) if echo_type else ()

    def build_ip_packet(self):
        flow, data = self.flow, self.get_data()
        if flow.protocol == TCP:
            ack = self.ack if self.flags & ACK else 0
            body = frames.build_tcp(
                *flow[2:4], data, self.seq, ack, self.flags, self.window, self.scale
            )
        elif flow.protocol == UDP:
            body = frames.build_udp(*flow[2:4], data)
        else:
            body = frames.build_icmp(*self.get_icmp(), data)
        return frames.build_ip(
            *flow[:2],
            flow.protocol,
            body,
            self.ttl,
            self.dscp,
            self.ecn,
            ident=self.ident,
            fragment=frames.MORE_FRAGMENTS * self.is_fragment,
        )

    def build_frame(self):
        # Some packets of a VLAN get an outer tag too, which must not split their flow.
        tags = [999] * (self.payload % 2) + [self.flow.vlan] if self.flow.vlan else []
        frame = frames.build_ethernet(self.build_ip_packet(), tags, macs=self.macs)
        if not self.tunnel:
            return frame
        return frames.build_ethernet(
            frames.build_ip(*self.tunnel, UDP, frames.build_vxlan(self.flow.vni, frame))
        )


@dataclass(frozen=True)
class Host:
    name: str
    prefixes: tuple
    packets: tuple  # in order of time

    def owns(self, text):
        return any(parse_address(text) in parse_network(prefix) for prefix in self.prefixes)
