"""Hosts that suppress rows must give the firings of one monitor that sees every packet."""

import random
from collections import Counter, defaultdict

import pytest

from reference.packets import Flow, Packet
from support.captures import MS, START_NS, write_pcap
from support.frames import UDP
from support.programs import TEM, run_replay

HOST_COUNT = 3
DURATION_NS = 1500 * MS
CONDITIONS = (
    "count() >= 3 show distinct(srcPort)",
    "distinct(srcPort) > 2 and min(ttl) < 64",
    "max(sum(volume) per srcPort) > 1500",
    "max(ttl) = 63 show count()",
    "avg(volume) > 900 or p50(ttl) < 63",
    "stddev(volume) > 300",
    "max(payload) <= 0",
    "min(payload) > 60 or count(ttl = 62) > 0",
    "avg(payload) >= 750",
    "count() = 0 and prev(count()) > 1",
    "count() = 0 and prev(max(ttl)) = 62 show prev(sum(volume))",
    "count(ttl = 62) > 0 and count(ttl = 62) + prev(count(ttl = 62)) >= 2 and count(ttl = 64) = 0",
    "sum(volume) < prev(sum(volume)) / 4",
)
# The last two have too many groups for a poll to list.
GROUPINGS = ("dstIP", "srcIP, dstIP", "dstIP/30", "dstPort", "dstIP, dstPort")


def make_packets(rng, tunnel_ratio):
    """Yields each packet and its host. A tunnelled one can be in a group of another host."""
    addresses = [f"10.0.{host}.{suffix}" for host in range(HOST_COUNT) for suffix in range(1, 7)]
    for time in sorted(START_NS + rng.randrange(DURATION_NS) for _ in range(3000)):
        source, destination = rng.sample([*addresses, "192.0.2.1", "192.0.2.2"], 2)
        owned = [end for end in (destination, source) if end in addresses]
        is_tunnelled = not owned or rng.random() < tunnel_ratio
        host = rng.randrange(HOST_COUNT) if is_tunnelled else int(owned[0].split(".")[2])
        ports = rng.randrange(1024, 1028), rng.randrange(1, 80)
        flow = Flow(source, destination, *ports, UDP, vni=int(is_tunnelled))
        tunnel = ("192.0.2.9", f"10.0.{host}.1") if is_tunnelled else ()
        payload, ttl = rng.choice((0, 60, 500, 1000)), rng.choice((62, 63, 64))
        yield Packet(time, flow, payload, ttl, tunnel=tunnel), host


def get_results(firings):
    return {
        (row["event"], row["time"], frozenset(row["group"].items())): row["values"]
        for row in firings
    }


@pytest.mark.parametrize("tunnel_ratio", [0, 0.1, 0.6])
def test_fleet_fires_as_one_monitor(tunnel_ratio, tmp_path):
    events = "\n".join(
        f"event e{i}_{j}_{every_ms} when {condition} per {keys} every {every_ms}ms"
        for i, condition in enumerate(CONDITIONS)
        for j, keys in enumerate(GROUPINGS)
        for every_ms in (10, 100)
    )
    records = defaultdict(list)
    for packet, host in make_packets(random.Random(1), tunnel_ratio):
        for name in ("all", host):
            records[name].append((packet.time, packet.build_frame()))
    captures = {name: write_pcap(tmp_path / f"{name}.pcap", records[name]) for name in records}
    hosts = [f"{captures[host]}@10.0.{host}.0/24" for host in range(HOST_COUNT)]

    expected = get_results(run_replay(events, captures["all"]))
    assert get_results(run_replay(events, *hosts, program=TEM)) == expected
    firing_counts = Counter(event.split("_")[0] for event, _, _ in expected)
    assert all(firing_counts[f"e{i}"] > 20 for i in range(len(CONDITIONS))), firing_counts
