"""The history, on SQLite and on a real PostgreSQL server."""

import sqlite3
from contextlib import closing

import pytest

from support.burst_monitor import start_burst_monitor
from support.frames import build_udp_frame
from support.programs import TEM, Controller, run_command, wait_until

EVENTS = """
event big when max(volume) > 1000 per dstIP hold 20ms then record
event traffic show sum(volume) as bytes per srcIP/24 every 250ms
"""
FRAMES = [
    build_udp_frame(volume=1200),
    build_udp_frame("2001:db8::1", "2001:db8::2", volume=1300),
    build_udp_frame("10.7.0.1"),
]
HOST = '=o\'h, "x"'


def start_controller_and_monitor(processes, *options, events=EVENTS, frames=FRAMES):
    controller = Controller(processes, *options)
    controller.add_events(events)
    controller.monitor = start_burst_monitor(
        processes, frames, *controller.get_host_options(HOST, "none")
    )
    return controller


def query_scalar(controller, sql):
    (row,) = controller.query("sql", sql)
    (value,) = row.values()
    return value


def test_history_is_queryable_by_filter_and_sql(processes, database):
    controller = start_controller_and_monitor(processes, *database)
    wait_until(
        lambda: (
            query_scalar(controller, "SELECT count(*) FROM recordings WHERE state = 'whole'") >= 6
        )
    )
    controller.monitor.stop()
    controller.process.stop()  # queries need no running controller

    def query_history(*options):
        return [row for row in controller.query("history", *options) if row.get("kind") != "blind"]

    incidents = query_history()
    assert {row["group"]["dstIP"] for row in incidents} == {"10.0.0.2", "2001:db8::2"}
    assert "closed" in {row["state"] for row in incidents}
    assert (
        query_history("--host", HOST)
        == query_history("--event", "big")
        == query_history("--since", "1h")
        == incidents
    )
    assert (
        query_history("--host", "o")
        == query_history("--event", "bi")
        == query_history("--until", "1h")
        == []
    )
    assert {row["values"]["max(volume)"] for row in query_history("--prefix", "2001:db8::/32")} == {
        1300
    }
    assert query_history("--since", incidents[-1]["opened"])[-1] == incidents[-1]
    assert query_history("--until", incidents[0]["time"]) == []
    reports = query_history("--firings", "--prefix", "10.7.0.9")
    assert {(row["incident"], row["group"]["srcIP"]) for row in reports} == {(None, "10.7.0.0/24")}
    assert "dstIP=10.0.0.2" in controller.run_tem("history").stdout

    first_id = next(row["incident"] for row in incidents if row["group"]["dstIP"] == "10.0.0.2")
    assert query_history("--firings", "--incident", first_id)[0]["values"] == {"max(volume)": 1200}
    assert (
        controller.query("show", first_id)[0]["recording"]["flows"][0]["group"]["srcIP"]
        == "10.0.0.1"
    )
    assert (
        query_scalar(
            controller,
            "SELECT sum(bytes) / sum(packets) FROM vectors WHERE in_prefix(src, '10.0.0.0/16')",
        )
        == 1200
    )
    csv = controller.run_tem("sql", "--csv", "SELECT DISTINCT host, -1 AS n FROM vectors").stdout
    assert csv == 'host,n\n"\'=o\'h, ""x""",-1\n'

    for statement in (
        "DELETE FROM firings",
        "SELECT 1; DROP TABLE firings",
        "CREATE TABLE t (a int)",
        "VACUUM INTO 'x'",
    ):
        controller.run_tem("sql", statement, status=1, cwd=processes.directory)
    assert query_history("--firings", "--prefix", "10.7.0.9") == reports
    assert "no incident 99999" in controller.run_tem("show", 99999, status=1).stderr
    assert query_history("--since", "2020-01-01T09:00:00+09:00") == incidents
    for invalid_options in (
        ["--since", "yesterday"],
        ["--since", "2027-02-30"],
        ["--prefix", "10.0.0/8"],
        ["--incident", "1 OR 1=1"],
    ):
        assert (
            invalid_options[1] in controller.run_tem("history", *invalid_options, status=2).stderr
        )


@pytest.mark.parametrize("limit", [["--history-age", "1s"], ["--history-size", "3KB"]])
def test_retention_deletes_the_oldest_rows(processes, database, limit):
    controller = start_controller_and_monitor(processes, *database, *limit)
    oldest_ms = wait_until(lambda: query_scalar(controller, "SELECT min(time_ms) FROM vectors"))
    wait_until(
        lambda: (query_scalar(controller, "SELECT min(time_ms) FROM vectors") or 0) > oldest_ms
    )


def test_incident_retention_counts_from_its_close(processes, database):
    events = "event big when max(volume) > 1000 hold 1h"
    controller = start_controller_and_monitor(
        processes, *database, "--history-age", "1s", events=events
    )
    start_ms = wait_until(lambda: query_scalar(controller, "SELECT min(time_ms) FROM incidents"))
    wait_until(
        lambda: (query_scalar(controller, "SELECT min(time_ms) FROM firings") or 0) > start_ms
    )
    assert query_scalar(controller, "SELECT min(time_ms) FROM incidents") == start_ms
    controller.run_tem("remove", "big")
    wait_until(lambda: not query_scalar(controller, "SELECT count(*) FROM incident_changes"))


def test_detection_continues_while_the_database_is_down(processes, postgres):
    postgres.stop()
    controller = start_controller_and_monitor(
        processes, "--database", postgres.uri, "--history-queue", "4KB"
    )
    subscriber = controller.start_subscriber()
    subscriber.wait_until(lambda: len(subscriber.read_firings()) > 40)
    assert "the history waits for its database" in controller.process.stderr
    postgres.start()
    controller.process.wait_for_text("were lost while its queue was full")
    assert int(postgres.execute("SELECT count(*) FROM firings WHERE src << '10.0.0.0/8'")) > 0


def test_newer_schema_is_rejected_unmodified(processes, postgres):
    for options in ([], ["--database", postgres.uri]):
        controller = Controller(processes, *options)
        controller.process.stop()
        path = controller.state_directory / "history.db"
        if options:
            postgres.execute("UPDATE trumpet_schema SET version = version + 1")
        else:
            with closing(sqlite3.connect(path, isolation_level=None)) as connection:
                connection.execute("UPDATE trumpet_schema SET version = version + 1")
            before = path.read_bytes()
        serve_command = [
            TEM,
            "serve",
            "--state",
            controller.state_directory,
            "--listen",
            controller.address,
            *options,
        ]
        assert "newer tem" in run_command(*serve_command, status=1).stderr
        assert "newer tem" in controller.run_tem("history", status=1).stderr
        assert options or path.read_bytes() == before
