#!/usr/bin/env python3
"""Records the captures in this directory from real kernel traffic between network namespaces.

Usage, as root: traces/make.py [SCENARIO...]
"""

import gzip
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPT_DIRECTORY.parent / "tests"))

from support.network import Namespace, Network  # noqa: E402
from support.programs import ProcessManager  # noqa: E402
from support.traffic import (  # noqa: E402
    Traffic,
    send_datagrams,
    send_within_window,
    wait_until_delivered,
)

WEB1, WEB2, DATABASE, CLIENT = "10.0.128.1/8", "10.0.128.2/8", "10.20.93.1/8", "10.5.0.1/8"
SNAP_LENGTH = 96  # bytes kept of each frame
KB = 1000


@contextmanager
def record_capture(host: Namespace, name: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, ProcessManager(directory, False) as processes:
        path = Path(directory) / "capture.pcap"
        tcpdump = host.start_capture(processes, path, "tcp or udp", snap_length=SNAP_LENGTH)
        yield
        time.sleep(0.2)  # for the last ACKs
        if "\n0 packets dropped by kernel" not in tcpdump.stop().stderr:
            sys.exit(f"tcpdump dropped packets of {name}; try again on a quieter machine")
        (SCRIPT_DIRECTORY / f"{name}.pcap.gz").write_bytes(
            gzip.compress(path.read_bytes(), mtime=0)
        )


def record_calm(network: Network, traffic: Traffic) -> None:
    """Light traffic that matches every example event's filter, and makes none fire."""
    _, web, database, client = network.add_switched_hosts(WEB1, DATABASE, CLIENT)
    with record_capture(web, "calm"):
        connections = [
            traffic.connect_tcp(client, web, 80, mbps=2),
            traffic.connect_tcp(web, database, 5432, 2),
        ]
        for connection in connections:
            connection.sendall(bytes(250 * KB))
        send_datagrams(traffic.connect_udp(web, client, 53), 50, volume=120, mbps=0.05)
        wait_until_delivered(*connections)
        for connection in connections:
            connection.close()


def record_web(network: Network, traffic: Traffic) -> None:
    """Two web servers. One gets a heavy flow, and later both share a spike of small ones."""
    _, client, *servers = network.add_switched_hosts(CLIENT, WEB1, WEB2, offloads=True)
    with record_capture(servers[0], "web1"), record_capture(servers[1], "web2"):
        background = [traffic.connect_tcp(client, server, 80, mbps=0.5) for server in servers]
        for connection in background:
            connection.sendall(bytes(250 * KB))
        upload = traffic.connect_tcp(client, servers[0], 443)
        spike_connections = [traffic.connect_tcp(client, server, 80) for server in servers * 6]

        def send_spike() -> None:
            for connection in spike_connections:
                connection.sendall(bytes(100 * KB))

        time.sleep(1)
        send_within_window(10, lambda: upload.sendall(bytes(400 * KB)))
        time.sleep(2)
        send_within_window(10, send_spike)
        wait_until_delivered(upload, *background, *spike_connections)


def record_burst_loss(network: Network, traffic: Traffic) -> None:
    """A server's bursts overflow a shallow queue on the way to its client."""
    switch, server, client = network.add_switched_hosts(WEB1, CLIENT)
    switch.throttle("port1", "rate 20mbit burst 3k limit 6k")
    with record_capture(server, "burst-loss"):
        for _ in range(3):
            with traffic.connect_tcp(server, client, 8080) as connection:
                connection.sendall(bytes(100 * KB))
                wait_until_delivered(connection)


def record_congestion(network: Network, traffic: Traffic) -> None:
    """A short UDP flow fills a deep queue that a steady TCP flow passes through."""
    switch, sender, udp_sender, receiver = network.add_switched_hosts(WEB1, CLIENT, DATABASE)
    switch.throttle("port2", "rate 20mbit burst 3k limit 250k")
    udp_socket = traffic.connect_udp(udp_sender, receiver, 9000)
    with record_capture(sender, "congestion"):
        connection = traffic.connect_tcp(sender, receiver, 5432, mbps=4)
        connection.sendall(bytes(500 * KB))
        time.sleep(0.4)
        send_datagrams(udp_socket, 512, mbps=100)
        wait_until_delivered(connection)


def record_black_hole(network: Network, traffic: Traffic) -> None:
    """A database drops all packets from a web server that has a pool of connections to it."""
    _, server, database = network.add_switched_hosts(WEB1, DATABASE)
    with record_capture(server, "black-hole"):
        pool = [traffic.connect_tcp(server, database, 5432) for _ in range(250)]
        rule = "table ip hole { chain in { type filter hook input priority 0; policy drop; }; }"
        database.run("nft", rule)
        for connection in pool:
            connection.sendall(bytes(200))
        time.sleep(1)


def record_dependency(network: Network, traffic: Traffic) -> None:
    """A web server copies a lot of data to a database, with segmentation offload."""
    _, server, database = network.add_switched_hosts(WEB1, DATABASE, offloads=True)
    with (
        record_capture(server, "dependency"),
        traffic.connect_tcp(server, database, 5432) as connection,
    ):
        send_within_window(1000, lambda: connection.sendall(bytes(15_000 * KB)))
        wait_until_delivered(connection)


SCENARIOS: dict[str, Callable[[Network, Traffic], None]] = {
    scenario.__name__.removeprefix("record_").replace("_", "-"): scenario
    for scenario in (
        record_calm,
        record_web,
        record_burst_loss,
        record_congestion,
        record_black_hole,
        record_dependency,
    )
}


def main() -> None:
    names = sys.argv[1:] or list(SCENARIOS)
    if not set(names) <= set(SCENARIOS):
        sys.exit(f"{__doc__}Scenarios: {', '.join(SCENARIOS)}")
    for name in names:
        with Network() as network, Traffic() as traffic:
            SCENARIOS[name](network, traffic)


if __name__ == "__main__":
    main()
