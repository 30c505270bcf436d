"""Durations as subgroup keys. test_agreement.py compares random uses with the reference."""

import time

import pytest

from support.captures import MS, SECOND, START_NS, US, write_pcap
from support.frames import build_udp_frame
from support.programs import ROOT, TEM, TPM, run_replay, run_tem
from support.testbed import Testbed
from support.traffic import send_within_window

both_replays = pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])


def write_packets(path, times_ns, **fields):
    """Writes a packet of 1,000 bytes for each offset from START_NS, in the given order."""
    frame = build_udp_frame(volume=1000, **fields)
    return write_pcap(path, [(START_NS + offset_ns, frame) for offset_ns in times_ns])


@both_replays
@pytest.mark.parametrize(
    "value, expected",
    [
        ("max(rate(volume) per 100us)", 30e6),
        ("min(count() per 100us)", 0),
        ("avg(count() per 100us)", 0.5),
        ("stddev(count() per 500us)", 1.5),
        ("count(count() = 0 per 100us)", 7),
        ("p70(count() per 100us)", 0),
        ("p71(count() per 100us)", 1),
        ("p100(count() per 100us)", 3),
        ("distinct(100us)", 3),
        ("avg(max(volume) per 100us)", 1000),
        ("entropy(count() + 4 per 500us)", 0.9612366),
        ("avg(count() per srcIP, 10us)", 0.05),
        ("min(max(count() + 1 per 10us) per 100us)", 1),
        ("sum(count(count() = 0 per 50us) per 100us)", 16),
    ],
)
def test_empty_slices_count_as_zero(program, value, expected, tmp_path):
    capture = write_packets(tmp_path / "a.pcap", [0, 1, 100 * US - 1, 100 * US, 999 * US])
    [firing] = run_replay(f"event e show {value} as v every 1ms", capture, program=program)
    assert firing["values"]["v"] == pytest.approx(expected)


def test_slices_add_up_across_hosts(tmp_path):
    """Each host stays below the threshold, and their peaks coincide only in the second window."""
    first = write_packets(tmp_path / "a.pcap", [0, 1, 10 * MS, 10 * MS + 1], dst="10.0.1.1")
    second = write_packets(tmp_path / "b.pcap", [MS, MS + 1, 10 * MS + 99 * US], dst="10.0.2.1")
    captures = [f"{first}@10.0.1.0/24", f"{second}@10.0.2.0/24"]
    [firing] = run_replay("event e when max(count() per 100us) > 2", *captures, program=TEM)
    assert (firing["values"], firing["hosts"]) == ({"max(count() per 100us)": 3}, ["a", "b"])


@both_replays
def test_packet_out_of_order_counts_in_its_own_slice(program, tmp_path):
    times_us = [0, 5000, 100, 5001, 4950, 2100, 2300, 5002, 5100]
    capture = write_packets(tmp_path / "a.pcap", [offset * US for offset in times_us])
    events = "event e show distinct(100us) as slices, max(count() per 100us) as peak"
    [firing] = run_replay(events, capture, program=program)
    assert (firing["values"], "partial" in firing) == ({"slices": 7, "peak": 3}, False)


@both_replays
def test_slices_of_every_all_cover_the_capture(program, tmp_path):
    capture = write_packets(tmp_path / "a.pcap", [900 * MS, 950 * MS, 3600 * SECOND])
    events = """event e every all show max(rate(volume) per 1s) as peak,
        count(count() = 0 per 1s) as idle, p99(count() per 10us) as fine"""
    [firing] = run_replay(events, capture, program=program)
    assert firing["values"] == {"peak": 2000, "idle": 3599, "fine": 0}


def test_previous_window_of_a_new_group_has_empty_slices(tmp_path):
    capture = write_packets(tmp_path / "a.pcap", [0])
    events = "event e show prev(count(count() = 0 per 1ms)) as idle per srcIP"
    assert run_replay(events, capture)[0]["values"] == {"idle": 10}


def test_replay_with_little_memory_loses_no_slice(tmp_path):
    records = [(START_NS + n * 100, build_udp_frame(src_port=n % 100)) for n in range(10000)]
    capture = write_pcap(tmp_path / "a.pcap", records)
    events = "event e show sum(count() per srcPort, 10us) as n"
    [firing] = run_replay(events, "--core-memory", "1MiB", capture)
    assert (firing["values"]["n"], "partial" in firing) == (10000, False)


@pytest.mark.parametrize(
    "clauses, message",
    [
        ("show max(count() per 9us)", "from 10us up"),
        ("show max(count() per 10.5us)", "whole number of microseconds"),
        ("show max(count() per 100)", "needs a unit of time"),
        ("show max(count() per 3ms)", "`3ms` does not divide the window of 10ms"),
        ("show max(count() per 1s)", "`1s` does not divide the window of 10ms"),
        ("show count() per 1ms", "write `every 1ms`"),
        ("show max(count() per 1ms, 2ms)", "one duration"),
        ("show max(max(count() per 1ms) per 100us)", "does not divide the slices of 100us"),
        ("show max(prev(count()) per 1ms)", "`prev` has no value for a time slice"),
        ("show max(count() / overall(count()) per 1ms)", "`overall` has no value for a time"),
        ("show seq, max(count() per 1ms) per 5tuple", "cannot also have time slices"),
        ("show distinct(1ms), distinct(2ms), distinct(5ms), distinct(10us)", "at most 3"),
    ],
)
def test_error_names_the_cause(clauses, message):
    assert message in run_tem("check", "-E", f"event e {clauses}", status=2).stderr


def test_microburst_fires_on_a_real_burst_and_not_on_paced_traffic(network, processes, traffic):
    """Both send 240 KB, which even within one millisecond is a quarter of the threshold."""
    sender_host, receiver_host = network.add_host_pair()
    for host in (sender_host, receiver_host):
        host.run_ip("link set eth0 mtu 65000")
    sender = traffic.connect_udp(sender_host, receiver_host, 9000)
    testbed = Testbed(network, processes, {"a": sender_host, "b": receiver_host})
    testbed.add_events(
        (ROOT / "events/microburst.events").read_text()
        + "event total show sum(max(count() per 100us) per dstIP) as peak, count() every 200ms"
    )

    def send_datagrams(pause_seconds):
        for _ in range(4):
            sender.send(bytes(60000))
            if pause_seconds:
                time.sleep(pause_seconds)

    def replay_window(pause_seconds):
        start = send_within_window(200, lambda: send_datagrams(pause_seconds))
        testbed.wait_for_watermark(start + 200 * MS)
        return testbed.subscriber.wait_until(lambda: testbed.read_firings("total", start))[0]

    assert replay_window(0.002)["values"] == {"peak": 1, "count()": 4}
    assert testbed.subscriber.read_firings("microburst") == []
    # On a busy machine, a burst may take several attempts.
    testbed.subscriber.wait_until(lambda: replay_window(0)["values"]["peak"] > 1, "a burst")
    firing = testbed.subscriber.wait_until(lambda: testbed.subscriber.read_firings("microburst"))[0]
    assert (firing["group"], firing["hosts"]) == ({"dstIP": "10.0.0.2"}, ["b"])
    assert firing["values"]["max(rate(volume) per 100us)"] in [n * 60028e4 for n in (2, 3, 4)]
    assert firing["values"]["average_rate"] <= 4 * 60028 * 100
