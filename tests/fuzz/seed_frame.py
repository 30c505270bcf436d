"""Seeds for fuzz_frame: each encapsulation, fragments, and TCP with loss and reordering."""

import sys
from pathlib import Path

from support.encapsulations import (
    CISCO_HDLC,
    ETHERNET,
    LINK_LAYERS,
    LOOP,
    NULL,
    PPP,
    SLL,
    SLL2,
    TUNNELS,
    build_fragments,
)
from support.frames import (
    SYN,
    TCP,
    UDP,
    TcpConnection,
    build_ethernet,
    build_ip,
    build_tcp,
    build_vxlan,
)

TRUMPET_LINKS = {ETHERNET: 0, NULL: 2, LOOP: 2, SLL: 3, SLL2: 4, PPP: 5, CISCO_HDLC: 5}
RAW = 1
ENDPOINTS = [("10.0.0.1", "10.0.0.2"), ("2001:db8::1", "2001:db8::2")]


def write_seeds(name, frames, link_type=ETHERNET):
    records = (
        bytes([TRUMPET_LINKS.get(link_type, RAW), len(frame), 0, 3]) + frame for frame in frames
    )
    body = b"".join(records)
    Path(sys.argv[1], name).write_bytes(b"\0" + body)
    Path(sys.argv[1], f"{name} in bursts").write_bytes(b"\2" + body * 2)
    Path(sys.argv[1], f"{name} gathered").write_bytes(b"\4" + body * 2)
    Path(sys.argv[1], f"{name} with every option").write_bytes(b"\x3c" + body * 2)


packets = [
    build_ip(*endpoints, TCP, build_tcp(1, 2, b"data", flags=SYN, scale=7))
    for endpoints in ENDPOINTS
]
for name, encapsulation in (LINK_LAYERS | TUNNELS).items():
    write_seeds(name, map(encapsulation.encapsulate, packets), encapsulation.link_type)
data = [build_ip(*endpoints, TCP, build_tcp(1, 2, bytes(60)), ident=1) for endpoints in ENDPOINTS]
write_seeds("offloaded", map(build_ethernet, data))
nested = [
    TUNNELS["geneve"].encapsulate(TUNNELS["gtp_u"].encapsulate(packet)[14:]) for packet in data
]
write_seeds("nested", nested)
for endpoints in ENDPOINTS:
    write_seeds(
        endpoints[0],
        map(
            build_ethernet,
            build_fragments(*endpoints, UDP, build_vxlan(9, build_ethernet(packets[0])), 72),
        ),
    )

connection = TcpConnection()
handshake = connection.build_handshake(scale=2)
one, two, three = (connection.client.send(4) for _ in range(3))
duplicate = connection.server.send(ack=connection.client.seq - 8)
write_seeds(
    "conversation",
    [*handshake, one, three, duplicate, duplicate, two, two, connection.server.send()],
)
send_functions = [connection.client.send, connection.client.send, connection.server.send] * 20
write_seeds(
    "in order",
    handshake + [send(4 * (n % 3 < 2 or n % 4 < 1)) for n, send in enumerate(send_functions)],
)
