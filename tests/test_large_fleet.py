"""The bundled events on a simulated fleet with 1% of its hosts down and a restart every 10 s.

TRUMPET_FLEET_HOSTS=2000 TRUMPET_FLEET_SECONDS=3600 runs it at full size.
"""

import os
from collections import defaultdict

from support.captures import SECOND, START_NS, write_pcap
from support.fault_traffic import FAULT_GENERATORS
from support.programs import (
    OPTIMISED_BUILD,
    ROOT,
    get_start_ns,
    parse_json_lines,
    run_command,
    run_tpm,
)

HOST_COUNT = int(os.environ.get("TRUMPET_FLEET_HOSTS", "200"))
DURATION_SECONDS = int(os.environ.get("TRUMPET_FLEET_SECONDS", "170"))
SOURCE_OFFSET, DESTINATION_OFFSET = 26, 30  # in a frame
# These compare a group with all traffic, of which the fleet has more than the captures do.
FLEET_WIDE_EVENTS = {"heavy_share", "load_outlier"}


def make_records(name, index):
    """Yields the traffic of the fault `name`, in the time slot and subnets numbered `index`."""
    slot_seconds = (DURATION_SECONDS - 60) // len(FAULT_GENERATORS) // 2 * 2
    offset = START_NS + (20 + index * slot_seconds) * SECOND
    for time, frame in FAULT_GENERATORS[name](True) * (4 if name == "heavy_share" else 1):
        header = bytearray(frame[:96])
        header[SOURCE_OFFSET + 2] = header[DESTINATION_OFFSET + 2] = index
        yield offset + time, bytes(header) + frame[96:]


def find_owner(address):
    return f"10.1.{address[2]}.0/24" if address[1] else f"10.0.{address[2]}.{address[3]}"


def write_sorted(path, records):
    return write_pcap(path, sorted(records, key=lambda record: record[0]), snap_length=96)


def get_firing_key(firing):
    return firing["event"], get_start_ns(firing), frozenset(firing["group"].items())


def test_each_bundled_event_detects_its_fault_and_none_fires_falsely(tmp_path):
    records = [
        record
        for index, name in enumerate(FAULT_GENERATORS)
        for record in make_records(name, index)
    ]
    by_owner = defaultdict(list)
    for time, frame in records:
        for offset in (SOURCE_OFFSET, DESTINATION_OFFSET):
            by_owner[find_owner(frame[offset : offset + 4])].append((time, frame))
    hosts = []
    for index, (prefix, host_records) in enumerate(by_owner.items()):
        hosts += [prefix, write_sorted(tmp_path / f"{index}.pcap", host_records)]
    events = tmp_path / "events"
    events.write_text("".join(path.read_text() for path in sorted((ROOT / "events").iterdir())))

    program = OPTIMISED_BUILD / "tests/simulation/fleet"
    rows = parse_json_lines(
        run_command(program, HOST_COUNT, DURATION_SECONDS, events, *hosts, timeout=None).stdout
    )
    [totals] = [row for row in rows if "reports" in row]
    firings = [row for row in rows if "event" in row and "incident" not in row]
    print(totals)

    for index, name in enumerate(FAULT_GENERATORS):
        subnets = (f"10.0.{index}.", f"10.1.{index}.")
        groups = [row["group"] for row in firings if row["event"] == name]
        assert any(str(v).startswith(subnets) for group in groups for v in group.values()), name
    for firing in firings:
        addresses = [firing["group"][key] for key in ("srcIP", "dstIP") if key in firing["group"]]
        assert all(address.startswith(("10.0.", "10.1.")) for address in addresses), firing

    # The firings must equal those of one monitor that sees only the faults' traffic, without gaps.
    last_record = (START_NS + (DURATION_SECONDS - 5) * SECOND, records[0][1])
    capture = write_sorted(tmp_path / "all.pcap", [*records, last_record])
    compared = FAULT_GENERATORS.keys() - FLEET_WIDE_EVENTS
    expected = parse_json_lines(run_tpm("replay", "--json", "-e", events, capture).stdout)
    assert {get_firing_key(row) for row in firings if row["event"] in compared} == {
        get_firing_key(row) for row in expected if row["event"] in compared
    }

    blind = [row for row in rows if row.get("kind") == "blind" and row["state"] == "open"]
    outage_count = (DURATION_SECONDS + 299) // 300 * ((HOST_COUNT + 99) // 100)
    assert [row["cause"] for row in blind] == ["down"] * outage_count
    assert totals["reports"] > 10 * DURATION_SECONDS
