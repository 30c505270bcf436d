"""Each event in events/ fires on traffic that has its fault, and not on traffic that lacks it."""

import pytest

from support.captures import START_NS, write_pcap
from support.fault_traffic import FAULT_GENERATORS
from support.frames import build_udp_frame
from support.programs import ROOT, parse_json_lines, run_tpm


def replay_event(name, records, tmp_path):
    records = sorted(((START_NS + time, frame) for time, frame in records), key=lambda r: r[0])
    capture = write_pcap(tmp_path / "traffic.pcap", records, snap_length=96)
    return parse_json_lines(
        run_tpm("replay", "--json", "-e", ROOT / f"events/{name}.events", capture).stdout
    )


@pytest.mark.parametrize("name", FAULT_GENERATORS)
def test_event_fires_only_on_its_fault(name, tmp_path):
    assert {
        firing["event"] for firing in replay_event(name, FAULT_GENERATORS[name](True), tmp_path)
    } == {name}
    assert replay_event(name, FAULT_GENERATORS[name](False), tmp_path) == []


SKEWED_RECORDS = [(n, build_udp_frame(f"10.1.0.{n}", volume=1000 * n)) for n in range(1, 13)]


def test_top_talkers_are_in_descending_order(tmp_path):
    firings = replay_event("top_talkers", SKEWED_RECORDS, tmp_path)
    assert [row["values"]["bytes_per_second"] for row in firings] == list(range(12000, 2000, -1000))


def test_each_accounting_event_sums_to_the_total(tmp_path):
    firings = replay_event("accounting", SKEWED_RECORDS, tmp_path)
    events = {row["event"] for row in firings}
    totals = {sum(row["values"]["bytes"] for row in firings if row["event"] == e) for e in events}
    assert (len(events), totals) == (8, {78000})


def test_flow_sizes(tmp_path):
    [row] = replay_event("flow_sizes", SKEWED_RECORDS, tmp_path)
    expected = {"flows": 12, "median_bytes": 6000, "p99_bytes": 12000, "largest_bytes": 12000}
    assert row["values"] == pytest.approx(expected | {"mice": 9, "elephants": 0}, rel=0.01)


def test_every_file_has_a_test():
    reports = {"top_talkers", "accounting", "flow_sizes"}
    assert {path.stem for path in (ROOT / "events").iterdir()} == FAULT_GENERATORS.keys() | reports
