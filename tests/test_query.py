"""`tem query` and `tem tune` on live monitors."""

import signal
import time

import pytest

from support.frames import build_udp_frame
from support.paced_monitor import start_paced_host
from support.programs import TEM, Controller, get_start_ns, parse_json_lines, wait_until
from support.web import fetch_http, find_free_address

BY_SOURCE = "show count() as packets, sum(volume) per srcIP every 200ms"


def start_hosts(controller):
    """In every 200 ms, each of two hosts gets 10 packets from each of two sources."""
    for index in (1, 2):
        address = f"10.0.0.{index}"
        frames = [build_udp_frame(f"10.1.0.{n}", address, volume=100 * n) for n in (1, 2)]
        start_paced_host(controller, f"web{index}", address, frames)
    wait_until(
        lambda: all(host["counters"]["flows"] == 2 for host in controller.query("hosts")), "traffic"
    )


def start_command(controller, command, *arguments):
    """Returns the process once it has reported that the hosts have its event."""
    process = controller.processes.start(
        TEM, command, "--state", controller.state_directory, *arguments
    )
    process.wait_for_text(" host")
    return process


def count_host_events(controller):
    return [host["events"] for host in controller.query("hosts")]


def test_query_streams_the_rows_of_an_equal_event(controller):
    start_hosts(controller)
    controller.add_events(f"event stored {BY_SOURCE}")
    subscriber = controller.start_subscriber()
    query = start_command(controller, "query", "--json", BY_SOURCE)
    assert "querying on 2 hosts; stop with Ctrl-C" in query.stderr

    def read_complete_rows():
        rows = [row for row in query.read_firings() if not row.get("partial")]
        return rows if len(rows) >= 6 else None

    rows = query.wait_until(read_complete_rows, "three complete windows")
    query.stop(signal.SIGINT)
    assert query.read_firings()[0]["partial"]
    assert {row["event"] for row in rows} == {"query"}
    assert any(row["hosts"] == ["web1", "web2"] for row in rows)
    subscriber.wait_until(
        lambda: all(row | {"event": "stored"} in subscriber.read_firings() for row in rows)
    )
    assert {row["event"] for row in subscriber.read_firings()} == {"stored"}


def test_query_ends_after_its_duration_and_prints_a_table(controller):
    start_hosts(controller)
    before_ns = time.time_ns()
    rows = controller.query("query", "show count() every 100ms", "--for", "500ms")
    starts = [get_start_ns(row) for row in rows]
    assert starts == list(range(starts[0], starts[-1] + 1, 100_000_000))
    assert starts[0] > before_ns - 100_000_000
    assert starts[-1] - starts[0] >= 400_000_000

    clauses = "where srcIP = 10.1.0.2 show max(volume) per dstIP every 100ms"
    heading, *lines = controller.run_tem(
        "query", *clauses.split(), "--for=300ms"
    ).stdout.splitlines()
    assert heading.split()[0] == "TIME"
    assert any("dstIP=10.0.0.2" in line and "max(volume)=200B" in line for line in lines)


def test_killed_query_leaves_nothing_behind(processes):
    address = find_free_address()
    controller = Controller(processes, "--http", address)
    start_hosts(controller)
    clauses = "when count() > 0 and prev(count()) > 0 show count() as packets per srcIP every 50ms"
    query = start_command(controller, "query", "--json", clauses)
    query.wait_until(query.read_firings, "a row")
    assert count_host_events(controller) == [1, 1]
    query.kill()
    wait_until(lambda: count_host_events(controller) == [0, 0], "the query's removal")

    assert controller.query("list") == []
    assert "query" not in fetch_http(address, "/metrics")[1]
    controller.process.stop()
    assert controller.process.stdout == ""
    assert controller.query("history") == controller.query("history", "--firings") == []
    for path in controller.state_directory.iterdir():
        assert not path.is_file() or b"_query_" not in path.read_bytes(), path


@pytest.mark.parametrize(("stop_signal", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, None)])
def test_query_fails_and_is_gone_when_the_controller_restarts(controller, stop_signal, status):
    start_paced_host(controller)
    query = start_command(controller, "query", BY_SOURCE)
    controller.process.stop(stop_signal, status)
    assert "has stopped" in query.wait(status=1).stderr
    controller.start()
    controller.wait_for_hosts("web")
    assert count_host_events(controller) == [0]


def test_invalid_requests_name_their_cause(controller):
    controller.add_events("template culprit where dstIP = $dstIP when count() > 1")
    for arguments, status, message in [
        (["query", "show count() per srcIPP"], 2, "query:1:18: "),
        (["query", "show count()\n  every 0"], 2, "query:2:9: "),
        (["query", "per srcIP"], 2, "needs `when`"),
        (["query", "event e show count()"], 2, "without `event NAME`"),
        (["query", "show count() event e show count()"], 2, "without `event NAME`"),
        (["query", "when count() > 1 then notify page"], 2, "`then` is not allowed here"),
        (["query", "show count() every all"], 2, "only for a replay"),
        (["query", "show count()", "--for", "0"], 2, "--for: "),
        (["query", "show count()", "--for", "soon"], 2, "--for: "),
        (["query"], 2, "give the clauses"),
        (["tune", "missing"], 1, "there is no event `missing`"),
        (["tune", "culprit"], 2, "is a template"),
        (["capture", "prot = 80"], 2, "filter:1:1: "),
        (["capture", "port = 80 per srcIP"], 2, "`per` is not allowed here"),
        (["capture", "is_lost"], 2, "cannot filter by `is_lost`"),
        (["capture", "-w", "/nonexistent/out.pcapng"], 1, "cannot write /nonexistent"),
        (["capture"], 1, "no host captured packets"),
    ]:
        assert message in controller.run_tem(*arguments, status=status).stderr, arguments


def test_query_without_hosts_says_so_and_ends(controller):
    result = controller.run_tem("query", "when p99(rtt) > 50", "--for", "50ms")
    assert "on 0 hosts" in result.stderr
    assert "has no unit" in result.stderr
    assert result.stdout == ""


def test_tune_shows_values_below_the_threshold(controller):
    start_hosts(controller)
    controller.add_events("event big when max(volume) > 1KB per srcIP every 100ms hold 1h")
    (report,) = controller.query("tune", "big", "--for", "1s")
    assert (report["value"], report["operator"], report["threshold"]) == ("max(volume)", ">", 1000)
    assert (report["quantiles"]["min"], report["quantiles"]["max"]) == (100, 200)
    assert 0 < report["samples"] <= 20
    candidates = {candidate.pop("threshold"): candidate for candidate in report["candidates"]}
    assert candidates[1000] == candidates[200] == {"firings": 0, "groups": 0, "incidents": 0}
    assert candidates[100] == {
        "firings": report["histogram"][-1]["count"],
        "groups": 1,
        "incidents": 1,
    }
    assert count_host_events(controller) == [1, 1]
    assert controller.query("history", "--event", "big") == []

    interrupted = start_command(controller, "tune", "--json", "big", "--for", "1h")
    (report,) = parse_json_lines(interrupted.stop(signal.SIGINT).stdout)
    assert report["event"] == "big"
