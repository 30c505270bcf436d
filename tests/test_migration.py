"""State directories and histories of the released version open without loss.

See released/README.md.
"""

import gzip
import hashlib
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from support.burst_monitor import start_burst_monitor
from support.frames import build_udp_frame
from support.history import read_history
from support.programs import ROOT, Controller, run_command, wait_until

NO_RETENTION_OPTIONS = ("--history-age", "36500d")
WAL_HEADER_BYTES, WAL_FRAME_HEADER_BYTES = 32, 24


def execute_script(path, sql):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(sql)


class ReleasedState:
    """A copy of the stored data, on SQLite or in the PostgreSQL `server`."""

    def __init__(self, state_directory, server=None):
        source = ROOT / "tests/released" / ("postgres" if server else "sqlite")
        self.state_directory, self.server = state_directory, server
        self.options = [*NO_RETENTION_OPTIONS, *(["--database", server.uri] if server else [])]
        self.expected = json.loads((source / "expected.json").read_text())
        state_directory.mkdir(mode=0o700)
        for name in ("key", "hosts", "last_incident"):
            shutil.copyfile(source / name, state_directory / name)
        (state_directory / "key").chmod(0o600)
        (state_directory / "bookmarks").write_bytes(
            gzip.decompress((source / "bookmarks.gz").read_bytes())
        )
        (state_directory / "database").write_text(server.uri if server else "")
        execute_script(state_directory / "events.db", (source / "events.sql").read_text())
        if server:
            load_options = ["-Xqv", "ON_ERROR_STOP=1", "-f", source / "history.sql", server.uri]
            run_command(server.bin_directory / "psql", *load_options)
        else:
            execute_script(state_directory / "history.db", (source / "history.sql").read_text())

    def start_controller(self, processes):
        return Controller(processes, *self.options, state_directory=self.state_directory)

    def assert_unchanged(self):
        history = read_history(self.state_directory)
        assert history == {name: self.expected[name] for name in history}

    def assert_migrated(self, controller):
        """Waits for the migration. The incidents that were open end with their last firings."""
        last_id = max(row["incident"] for row in self.expected["incidents"])
        open_sql = f"SELECT 1 FROM incidents WHERE closed_ms IS NULL AND incident <= {last_id}"
        wait_until(lambda: not controller.query("sql", open_sql))
        assert controller.query("sql", "SELECT version FROM trumpet_schema") == [{"version": 2}]
        history = read_history(self.state_directory)
        incidents = [row for row in history["incidents"] if row["incident"] <= last_id]
        assert incidents == [self.close_incident(row) for row in self.expected["incidents"]]
        assert history["firings"][: len(self.expected["firings"])] == self.expected["firings"]
        assert history["recordings"] == self.expected["recordings"]

    def close_incident(self, incident):
        if incident["state"] == "closed":
            return incident
        closed = incident | {"state": "closed", "partial": True, "closed": incident["opened"]}
        rows = [row for row in self.expected["firings"] if row["incident"] == incident["incident"]]
        if not rows:
            return closed
        interval = timedelta(milliseconds=rows[-1]["interval_ms"])
        end = datetime.fromisoformat(rows[-1]["time"]) + interval
        end_text = end.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return closed | {"firings": len(rows), "closed": end_text}


@pytest.fixture(params=["sqlite", "postgres"])
def released(request, scratch):
    server = request.getfixturevalue("postgres") if request.param == "postgres" else None
    return ReleasedState(scratch / "state", server)


def select_members(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


def test_released_state_opens_without_loss(processes, released):
    expected = released.expected
    assert {(row["kind"], row["state"]) for row in expected["incidents"]} == {
        (kind, state) for kind in ("firing", "blind") for state in ("open", "closed")
    }
    released.assert_unchanged()

    for _ in range(2):  # the second start reads the files that the first has rewritten
        controller = released.start_controller(processes)
        members = ("name", "template", "definition")
        events = select_members(controller.query("list"), *members)
        assert events == select_members(expected["list"], *members)
        hosts = select_members(controller.query("hosts"), "name", "owns", "learns")
        assert hosts == expected["hosts"]
        assert controller.query("shed") == expected["shed"]
        host_key = controller.run_tem("key", "web").stdout
        assert hashlib.sha256(host_key.encode()).hexdigest() == expected["host_key"]
        released.assert_migrated(controller)
        assert "warning" not in controller.process.stop().stderr
    for incident in expected["incidents"][::3]:
        assert (
            f"#{incident['incident']} " in controller.run_tem("show", incident["incident"]).stdout
        )

    controller.start()
    start_burst_monitor(
        processes,
        [build_udp_frame(volume=1200)],
        *controller.get_host_options('web "1"', "10.0.0.2"),
    )
    sql = "SELECT incident FROM incidents WHERE event = 'big' AND peak = 1200"
    [new, *_] = wait_until(lambda: controller.query("sql", sql))
    assert new["incident"] > max(row["incident"] for row in expected["incidents"])


def test_sqlite_migration_survives_a_kill_at_any_page(processes, scratch):
    """A kill leaves a prefix of the write-ahead log, so this truncates the migration's log."""
    released = ReleasedState(scratch / "state")
    path, log_path = (
        released.state_directory / "history.db",
        released.state_directory / "history.db-wal",
    )
    unmigrated = path.read_bytes()
    released.start_controller(processes).process.kill()
    log = log_path.read_bytes()
    frame_size = WAL_FRAME_HEADER_BYTES + int.from_bytes(log[8:12])
    frame_offsets = range(WAL_HEADER_BYTES, len(log), frame_size)
    commit_offset = next(offset for offset in frame_offsets if any(log[offset + 4 : offset + 8]))
    assert path.read_bytes() == unmigrated and commit_offset > frame_offsets[1]

    for size in (frame_offsets[1], commit_offset + frame_size - 1, commit_offset + frame_size):
        released = ReleasedState(scratch / f"cut{size}")
        (released.state_directory / "history.db").write_bytes(unmigrated)
        (released.state_directory / "history.db-wal").write_bytes(log[:size])
        released.assert_unchanged()
        released.assert_migrated(released.start_controller(processes))


def test_postgres_migration_survives_a_lost_session(processes, scratch, postgres):
    released = ReleasedState(scratch / "state", postgres)
    postgres.execute("""
        CREATE FUNCTION end_session() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END';
        CREATE TRIGGER last_step BEFORE INSERT ON trumpet_schema EXECUTE FUNCTION end_session()""")
    controller = released.start_controller(processes)
    controller.process.wait_for_text("the history waits for its database")
    controller.process.kill()
    released.assert_unchanged()
    postgres.execute("DROP TRIGGER last_step ON trumpet_schema")
    controller.start()
    released.assert_migrated(controller)


def test_long_query_delays_the_migration_but_not_the_controller(processes, scratch, postgres):
    released = ReleasedState(scratch / "state", postgres)
    reader = processes.start(
        postgres.bin_directory / "psql", "-X", postgres.uri, stdin=subprocess.PIPE
    )
    reader.popen.stdin.write(b"BEGIN; SELECT count(*) FROM firings;\n")
    reader.popen.stdin.flush()
    reader.wait_for_text("(1 row)")
    controller = released.start_controller(processes)
    controller.process.wait_for_text("lock timeout")
    reader.popen.stdin.close()
    released.assert_migrated(controller)
