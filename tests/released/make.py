"""Records a state directory on each database, and what the build that wrote it prints about it.

As root: TRUMPET_BUILD=OLD-BUILD PYTHONPATH=tests python3 tests/released/make.py
"""

import gzip
import hashlib
import json
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from support.burst_monitor import start_burst_monitor
from support.frames import build_udp_frame
from support.history import read_history
from support.network import Network
from support.postgres import Postgres
from support.programs import TPM, Controller, ProcessManager, run_command, wait_until

FIRST_EVENTS = """
let servers = {10.0.0.2, 2001:db8::/32}
event big where dstIP in servers when max(volume) > 1000 per dstIP hold 20ms
  then record, install senders lasting 250ms
template senders where dstIP = $dstIP show count() per srcIP every 250ms
event traffic show sum(volume) as bytes, avg(volume) / 7 per srcIP/24 every 500ms
event replaced when count() > 1e6 every 1h
event removed when count() > 1e6 every 1h
"""
LATER_EVENTS = """
event busy where dstIP = 10.0.0.2 when count() > 0 per 5tuple every 250ms hold 1h
event replaced when count() > 5 * prev(count()) + 1000 per dstIP every 1h keep 2h
"""
FRAMES = [build_udp_frame(volume=1200), build_udp_frame("2001:db8::1", "2001:db8::2", volume=1300)]


def has_blind_incident(controller: Controller, state: str) -> bool:
    rows = controller.query("history", "--event", "big")
    return any((row["kind"], row["state"]) == ("blind", state) for row in rows)


def run_scenario(processes: ProcessManager, *options: str) -> tuple[Controller, dict[str, object]]:
    """Returns the killed controller, and what it listed last."""
    controller = Controller(processes, "--deadline=300ms", *options)
    controller.add_events(FIRST_EVENTS)
    controller.add_events(LATER_EVENTS)
    controller.run_tem("remove", "removed")
    controller.run_tem("shed", "70")
    web_options = controller.get_host_options('web "1"', "10.0.0.2,2001:db8::/32")
    web = start_burst_monitor(processes, FRAMES, *web_options)
    learner = processes.start(
        TPM, "run", "--interface=eth0", *controller.get_host_options("learner")
    )
    controller.wait_for_hosts('web "1"', "learner")
    wait_until(lambda: len(controller.query("sql", "SELECT 1 FROM vectors")) > 2)
    web.kill()
    wait_until(lambda: has_blind_incident(controller, "open"))
    web = start_burst_monitor(processes, FRAMES, *web_options)
    wait_until(lambda: not has_blind_incident(controller, "open"))
    learner.stop()
    web.kill()
    wait_until(lambda: has_blind_incident(controller, "open"))
    listings: dict[str, object] = {name: controller.query(name) for name in ("list", "shed")}
    listings["hosts"] = [
        {member: host[member] for member in ("name", "owns", "learns")}
        for host in controller.query("hosts")
    ]
    listings["host_key"] = hashlib.sha256(
        controller.run_tem("key", "web").stdout.encode()
    ).hexdigest()
    controller.process.kill()
    return controller, listings


def dump_sqlite(path: Path) -> str:
    with closing(sqlite3.connect(path)) as database:
        pragmas = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("journal_mode", "user_version")
        ]
        return "\n".join([*pragmas, *database.iterdump(), ""])


def dump_postgres(server: Postgres) -> str:
    dump: str = run_command(server.bin_directory / "pg_dump", "--no-owner", server.uri).stdout
    return re.sub(r"^(--.*|\\(un)?restrict .*)?\n", "", dump, flags=re.M)


def record_state(
    output_directory: Path, processes: ProcessManager, server: Postgres | None
) -> None:
    controller, listings = run_scenario(processes, *(["--database", server.uri] if server else []))
    state_directory = controller.state_directory
    output_directory.mkdir(exist_ok=True)
    for name in ("key", "hosts", "last_incident"):
        shutil.copyfile(state_directory / name, output_directory / name)
    bookmarks = gzip.compress((state_directory / "bookmarks").read_bytes(), mtime=0)
    (output_directory / "bookmarks.gz").write_bytes(bookmarks)
    expected = listings | read_history(state_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
    (output_directory / "events.sql").write_text(dump_sqlite(state_directory / "events.db"))
    history = dump_postgres(server) if server else dump_sqlite(state_directory / "history.db")
    (output_directory / "history.sql").write_text(history)


def main() -> None:
    with Network() as network, tempfile.TemporaryDirectory() as scratch:
        host, _ = network.add_host_pair("10.1.0.1/24", "10.1.0.2/24")
        with host.enter(), ProcessManager(scratch) as processes:
            record_state(Path(__file__).with_name("sqlite"), processes, None)
            with Postgres(processes) as server:
                record_state(Path(__file__).with_name("postgres"), processes, server)


if __name__ == "__main__":
    main()
