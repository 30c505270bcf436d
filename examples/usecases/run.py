#!/usr/bin/env python3
"""Runs a use case on real kernel traffic between network namespaces. Needs root and ./dev build."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPT_DIRECTORY.parents[1] / "tests"))

from support.captures import MS  # noqa: E402
from support.network import Network  # noqa: E402
from support.programs import ProcessManager, get_start_ns, wait_until  # noqa: E402
from support.testbed import Testbed  # noqa: E402
from support.traffic import (  # noqa: E402
    Traffic,
    send_datagrams,
    send_within_window,
    wait_until_delivered,
)

Firing = dict[str, Any]


@dataclass
class PacingResult:
    """Retransmissions for the same responses, by the server's kernel."""

    lost_in_bursts: int
    lost_when_paced: int
    firing: Firing


def run_pacing(network: Network, processes: ProcessManager, traffic: Traffic) -> PacingResult:
    """Bursts overflow a shallow queue, and a hook turns on pacing."""
    switch, server, client = network.add_switched_hosts("10.0.128.1/8", "10.5.0.1/8")
    switch.throttle("port1", "rate 20mbit burst 3k limit 9k")

    def count_retransmissions() -> int:
        before = server.read_counter("TcpRetransSegs")
        for _ in range(5):
            with traffic.connect_tcp(server, client, 8080) as connection:
                connection.sendall(bytes(100_000))
                wait_until_delivered(connection)
        return int(server.read_counter("TcpRetransSegs") - before)

    def is_paced() -> bool:
        return "tbf" in server.run("tc", "qdisc", "show", "dev", "eth0").stdout

    server.run_ip("route change 10.0.0.0/8 dev eth0 initcwnd 32")
    hook = ("--hook", f"pace={SCRIPT_DIRECTORY / 'pace.sh'}")
    testbed = Testbed(network, processes, {"server": server}, *hook, SERVER_NAMESPACE=server.name)
    in_bursts = count_retransmissions()
    testbed.add_events((SCRIPT_DIRECTORY / "pacing.events").read_text())
    wait_until(lambda: count_retransmissions() >= 0 and is_paced(), "the hook to turn on pacing")
    when_paced = count_retransmissions()
    testbed.stop()
    return PacingResult(in_bursts, when_paced, testbed.read_firings("burst_loss")[0])


@dataclass
class CongestionResult:
    """The first firing of each event since the UDP flow began."""

    udp_port: int
    congestion: Firing
    reactive: Firing
    proactive: Firing


def run_congestion(
    network: Network, processes: ProcessManager, traffic: Traffic
) -> CongestionResult:
    """A short UDP flow delays two TCP flows, and is identified as the cause."""
    switch, tcp_sender, udp_sender, receiver = network.add_switched_hosts(
        "10.0.0.1/8", "10.0.0.2/8", "10.0.0.3/8"
    )
    switch.throttle("port2", "rate 20mbit burst 3k limit 250k")
    testbed = Testbed(
        network, processes, {"steady": tcp_sender, "blaster": udp_sender, "receiver": receiver}
    )
    testbed.add_events((SCRIPT_DIRECTORY / "congestion.events").read_text())
    for _ in range(2):
        traffic.connect_tcp(tcp_sender, receiver, 5001, mbps=2).sendall(bytes(15_000_000))

    def send_udp_burst() -> CongestionResult | None:
        time.sleep(2)  # for TCP to recover, and an earlier attempt's incidents to close
        sender, start_time_ns = (
            traffic.connect_udp(udp_sender, receiver, 9000),
            time.time_ns() - 10 * MS,
        )
        send_datagrams(sender, 1000, mbps=40)
        testbed.wait_for_watermark()
        recent_firings = [
            firing
            for firing in testbed.subscriber.read_firings()
            if get_start_ns(firing) >= start_time_ns
        ]
        first_firings = []
        for event in ("congestion", "culprit", "heavy_hitter"):
            event_firings = [
                firing for firing in recent_firings if firing["event"].startswith(event)
            ]
            # The TCP flows may be heavy too, as they catch up.
            first_firings += [
                f for f in event_firings if event == "congestion" or f["group"]["protocol"] == 17
            ][:1]
        # On a busy machine the flow may be over before the template is installed.
        return (
            CongestionResult(sender.getsockname()[1], *first_firings)
            if len(first_firings) == 3
            else None
        )

    result: CongestionResult = wait_until(send_udp_burst, "the UDP flow to be named")
    testbed.stop()
    return result


@dataclass
class ServiceTotalResult:
    """The firings in a window with 90 KB for one server, and in one with 40 KB each for three."""

    one_server: list[Firing]
    three_servers: list[Firing]


def run_service_total(
    network: Network, processes: ProcessManager, traffic: Traffic
) -> ServiceTotalResult:
    """A service's total crosses a threshold in one 10 ms window, though no server's does."""
    addresses = [f"10.0.128.{index}/8" for index in (1, 2, 3)]
    _, client, *servers = network.add_switched_hosts("10.5.0.1/8", *addresses)
    senders = [traffic.connect_udp(client, server, 9000) for server in servers]
    testbed = Testbed(
        network, processes, {f"web{n}": server for n, server in enumerate(servers, 1)}
    )
    testbed.add_events((SCRIPT_DIRECTORY / "service_total.events").read_text())

    def send_and_get_firings(*kilobytes: int) -> list[Firing]:
        def send() -> None:
            for sender, count in zip(senders, kilobytes, strict=True):
                send_datagrams(sender, count)

        start = send_within_window(10, send)
        testbed.wait_for_watermark()
        return list(testbed.read_firings("service_spike", start))

    result = ServiceTotalResult(send_and_get_firings(90, 0, 0), send_and_get_firings(40, 40, 40))
    testbed.stop()
    return result


CASES: dict[str, Callable[[Network, ProcessManager, Traffic], object]] = {
    case.__name__.removeprefix("run_"): case
    for case in (run_pacing, run_congestion, run_service_total)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = CASES[parser.parse_args().case]
    if os.geteuid() != 0:
        sys.exit("Making network namespaces needs root.")
    print(case.__doc__, flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        Network() as network,
        ProcessManager(directory, show_logs=False) as processes,
        Traffic() as traffic,
    ):
        result = case(network, processes, traffic)
    print(result.__doc__)
    for name, value in vars(result).items():
        print(f"  {name}: {value}")


if __name__ == "__main__":
    main()
