"""The example events fire on real traffic that has their fault, and not on baseline traffic."""

import re
import sys

import pytest

from support.programs import ROOT, TEM, run_command, run_replay

TRACES = ROOT / "traces"
EVENTS = (TRACES / "paper.events").read_text()
WEB_SERVERS = {"web1": "10.0.128.1", "web2": "10.0.128.2"}


def get_capture_path(name):
    return TRACES / f"{name}.pcap.gz"


def replay_event(event, *captures, **options):
    return [
        firing for firing in run_replay(EVENTS, *captures, **options) if firing["event"] == event
    ]


@pytest.mark.parametrize(
    "event, name, group",
    [
        ("heavy_flow", "web1", {"dstIP": "10.0.128.1", "dstPort": 443}),
        ("burst_loss", "burst-loss", {"srcIP": "10.0.128.1", "dstPort": 8080}),
        ("congestion", "congestion", {"srcIP": "10.0.128.1", "dstPort": 5432}),
        ("reachability_loss", "black-hole", {"srcIP": "10.0.128.1", "dstIP": "10.20.93.1"}),
        ("popular_dependency", "dependency", {"srcIP": "10.0.128.0/24", "dstIP": "10.20.93.0/24"}),
    ],
)
def test_event_identifies_the_faulty_traffic(event, name, group):
    firings = replay_event(event, get_capture_path(name))
    assert firings
    assert all(group.items() <= firing["group"].items() for firing in firings)


def test_load_spike_fires_only_on_both_servers_combined():
    hosts = [f"{get_capture_path(name)}@{address}" for name, address in WEB_SERVERS.items()]
    [firing] = replay_event("load_spike", *hosts, program=TEM)
    assert firing["group"] == {"dstIP": "10.0.128.0/24"}
    assert firing["values"]["sum(volume)"] > 12 * 100_000
    assert sorted(firing["hosts"]) == sorted(WEB_SERVERS)
    for name in WEB_SERVERS:
        assert not replay_event("load_spike", get_capture_path(name))


def test_every_event_matches_baseline_traffic_without_firing():
    assert run_replay(EVENTS, get_capture_path("calm")) == []
    counting_events = re.sub(
        r"^  when .*(\n {8}.*)*", "  when count() > 0", EVENTS, flags=re.MULTILINE
    )
    assert (
        len({firing["event"] for firing in run_replay(counting_events, get_capture_path("calm"))})
        == 6
    )


def test_demo_shows_a_flow_event_and_a_network_wide_one():
    output = run_command(sys.executable, TRACES / "demo.py", timeout=300).stdout
    watch_output = output.partition("== tem watch")[2].partition("==")[0]
    assert re.search(r"heavy_flow.*10\.0\.128\.1:443", watch_output)
    assert re.search(r"load_spike.*10\.0\.128\.0/24", watch_output)
    peaks = [int(peak) for peak in re.findall(r"saw at most (\d+)", output)]
    assert max(peaks) < 1_000_000 < sum(peaks)
