"""`--tune` in the replays, against replays of the event with each candidate threshold."""

import math
import random
import re

import pytest

from support.captures import MS, START_NS, write_pcap
from support.frames import ACK, FIN, SYN, TCP, build_ethernet, build_ip, build_tcp, build_udp_frame
from support.programs import ROOT, parse_json_lines, run_replay, run_tem, run_tpm


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """Three seconds in which eight sources switch between silence and various rates."""
    rng = random.Random(1)
    records = []
    for source in range(1, 9):
        for start_ms in range(0, 3000, 50):
            for _ in range(rng.choice([0, 0, 3, 10, 10 * source])):
                flags = rng.choice([ACK, ACK, SYN, SYN, FIN | ACK])
                segment = build_tcp(
                    1000, rng.choice([80, 443]), bytes(rng.randrange(1400)), flags=flags
                )
                frame = build_ethernet(build_ip(f"10.1.0.{source}", "10.0.0.1", TCP, segment))
                records.append((START_NS + start_ms * MS + rng.randrange(50 * MS), frame))
    return write_pcap(tmp_path_factory.mktemp("tune") / "in.pcap", sorted(records))


def run_tune(events, *arguments, name="e"):
    return run_replay(events, "--tune", name, *arguments)


@pytest.mark.parametrize(
    ("clauses", "threshold", "index", "value", "operator"),
    [
        ("when sum(volume) > {} per srcIP for 30ms hold 75ms", 9000, 0, "sum(volume)", ">"),
        ("when {} <= count() per srcIP, dstPort hold 0", 5, 0, "count()", ">="),
        ("when count() < {} per srcIP keep 40ms hold 20ms", 2, 0, "count()", "<"),
        ("where dstPort in web when rate(volume) > {} hold 30ms", 1e6, 0, "rate(volume)", ">"),
        ("when count(syn) > {} * count(fin) per srcIP", 4, 0, "count(syn) / count(fin)", ">"),
        ("when avg(syn) > 40% and count() >= {} per srcIP hold 0", 6, 1, "count()", ">="),
        ("when max(volume) > {} or count() > 15 per srcIP", 1400, 0, "max(volume)", ">"),
        ("when count() > prev(count()) + {} per srcIP", 4, 0, "count() - prev(count())", ">"),
        (
            "when count() < prev(count()) - {} per srcIP hold 50ms",
            4,
            0,
            "prev(count()) - count()",
            ">",
        ),
        ("when count() < {} show prev(count()) as old per srcIP", 2, 0, "count()", "<"),
        ("when count() > {} per srcIP top 2 by sum(volume) hold 50ms", 3, 0, "count()", ">"),
    ],
)
def test_each_candidate_counts_what_the_event_would_do(
    capture, clauses, threshold, index, value, operator
):
    def make_event(name, bound):
        return f"event {name} {clauses.format(bound)}\n"

    lists = "let web = {80, 8080}\n"
    report = run_tune(lists + make_event("e", threshold), capture)[index]
    assert (report["value"], report["operator"]) == (value, operator)
    assert report["threshold"] == threshold
    # The parser refuses thresholds such as `count() < 0`.
    candidates = [candidate for candidate in report["candidates"] if candidate["threshold"] > 0]
    assert len({candidate["firings"] for candidate in candidates}) >= 3

    events = lists + "".join(
        make_event(f"e{n}", candidate["threshold"]) for n, candidate in enumerate(candidates)
    )
    firings = run_replay(events, capture)
    opened = re.findall(r"#\d+ open +(\w+)", run_tpm("replay", "-E", events, capture).stdout)
    for n, candidate in enumerate(candidates):
        groups = [str(firing["group"]) for firing in firings if firing["event"] == f"e{n}"]
        assert candidate == {
            "threshold": candidate["threshold"],
            "firings": len(groups),
            "groups": len(set(groups)),
            "incidents": opened.count(f"e{n}"),
        }


def test_distribution_has_every_group_and_window(capture):
    clauses = "per srcIP every 50ms"
    rows = run_replay(f"event e show sum(volume) as size {clauses}", capture)
    values = sorted(row["values"]["size"] for row in rows)
    (report,) = run_tune(f"event e when sum(volume) > 1GB {clauses}", capture)
    assert report["samples"] == len(values) == sum(b["count"] for b in report["histogram"])
    quantiles = dict(report["quantiles"])
    assert (quantiles.pop("min"), quantiles.pop("max")) == (values[0], values[-1])
    for name, quantile in quantiles.items():
        rank = math.ceil(float(name[1:]) / 100 * len(values))
        assert quantile == pytest.approx(values[rank - 1], rel=0.008)
    for bucket in report["histogram"]:
        inner = sum(bucket["from"] * 1.02 <= value < bucket["to"] / 1.02 for value in values)
        outer = sum(bucket["from"] / 1.02 <= value < bucket["to"] * 1.02 for value in values)
        assert inner <= bucket["count"] <= outer

    (of_report,) = run_tune(f"event e show sum(volume) as size {clauses}", capture)
    assert (of_report["value"], of_report["threshold"]) == ("size", None)
    assert of_report["quantiles"] == report["quantiles"]


def test_text_and_both_replays(capture):
    arguments = ["replay", "--tune", "e", "-E", "event e when rate(volume) > 100Mbps", capture]
    text = run_tpm(*arguments).stdout
    assert text.startswith("e: rate(volume) > 100Mbps\n")
    assert re.search(r"^> 100Mbps +0 +0 +0 +as written$", text, re.MULTILINE)
    assert run_tem(*arguments).stdout == text
    arguments[2] = "other"
    assert "no event `other`" in run_tpm(*arguments, status=2).stderr


def test_counts_stay_exact_past_the_sample_limit(tmp_path):
    """The 1,500,000 values are 0, except that source N has 3 packets in window N."""
    records = [(START_NS, build_udp_frame(f"10.1.{n // 250}.{n % 250}")) for n in range(1000)]
    for n in range(1, 1500):
        records += [(START_NS + n * MS, build_udp_frame(f"10.1.0.{n % 250}"))] * 3
    path = write_pcap(tmp_path / "in.pcap", records)
    (report,) = run_tune("event e when count() >= 2 per srcIP every 1ms keep 1h hold 0", path)
    assert report["samples"] == 1_500_000
    candidates = {candidate.pop("threshold"): candidate for candidate in report["candidates"]}
    assert candidates[2] == {"firings": 1499, "groups": 250, "incidents": 1499}
    assert candidates[0] == {"firings": None, "groups": None, "incidents": None}


def test_every_bundled_event_can_be_tuned():
    for path in sorted((ROOT / "events").glob("*.events")):
        for name in re.findall(r"^event (\w+)", path.read_text(), re.MULTILINE):
            arguments = ["--json", "--tune", name, "-e", path, "--core-memory=16MB"]
            result = run_tpm("replay", *arguments, ROOT / "traces/web1.pcap.gz")
            reports = parse_json_lines(result.stdout)
            assert {report["event"] for report in reports} == {name}
