"""A restart of the controller changes no result, for any signal and at any time."""

import fcntl
import random
import signal
import time
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from support.captures import MS
from support.disk import fill_disk, mount_disk
from support.frames import build_udp_frame
from support.history import read_history
from support.hooks import define_webhooks
from support.paced_monitor import start_paced_host
from support.programs import Controller, get_start_ns, wait_until

WINDOW_NS = 50 * MS
HEARTBEAT = "event beat show count() every 50ms"
FLOOD = "event flood when sum(volume) > 0 per dstIP every 50ms hold 1h"
# Each source sends once in 400 ms, so that incidents keep opening and closing.
FLAP = "event flap when count() > 0 per srcIP every 50ms hold 50ms"
FRAMES = [build_udp_frame(f"10.1.0.{n}", volume=100 + 29 * n) for n in range(40)]
LONG_DEADLINE = ("--deadline", "30s")


def get_incidents(controller, event):
    return controller.query("history", "--event", event, "--limit", 1_000_000)


def get_gaps(controller, cause):
    return controller.query("sql", f"SELECT * FROM gaps WHERE cause = '{cause}'")


def wait_until_stored(controller, time_ns=None):
    """Waits until the history has a `beat` window that starts after `time_ns`, or now."""
    sql = f"SELECT 1 FROM firings WHERE time_ms > {(time_ns or time.time_ns()) // MS}"
    wait_until(lambda: controller.query("sql", f"{sql} AND event = 'beat' LIMIT 1"))


def wait_until_printed(controller):
    """Waits until `tem serve --json` has printed a `beat` window that starts after now."""
    process, now_ns = controller.process, time.time_ns()
    process.wait_until(
        lambda: any(get_start_ns(row) > now_ns for row in process.read_firings("beat"))
    )


def assert_history_is_consistent(controller):
    """Stops the controller. No window is missing or repeated, and incidents match their firings."""
    controller.process.stop()
    history = read_history(controller.state_directory)
    starts = [get_start_ns(row) for row in history["firings"] if row["event"] == "beat"]
    assert starts == list(range(starts[0], starts[-1] + 1, WINDOW_NS))
    keys = Counter((row["event"], row["time"], row["group_text"]) for row in history["firings"])
    assert max(keys.values()) == 1

    firings = defaultdict(list)
    for row in history["firings"]:
        firings[row["incident"]].append(row)
    incidents = [row for row in history["incidents"] if row["kind"] == "firing"]
    assert sorted(row["incident"] for row in incidents) == sorted(firings.keys() - {None})
    for incident in incidents:
        rows = firings[incident["incident"]]
        peak = max(rows, key=lambda row: list(row["values"].values()))
        assert {(row["event"], row["group_text"]) for row in rows} == {
            (incident["event"], incident["group_text"])
        }
        assert incident["firings"] == len(rows)
        assert [
            (incident["time"], incident["first_values"]),
            (incident["peak"], incident["peak_values"]),
            (incident["last"], incident["values"]),
        ] == [(row["time"], row["values"]) for row in (rows[0], peak, rows[-1])]
    return incidents


def test_kill_at_random_moments_loses_and_repeats_nothing(processes, database, webhook):
    hooks = define_webhooks(webhook, "page", "block", "unblock")
    controller = Controller(processes, *LONG_DEADLINE, *database, *hooks)
    start_paced_host(controller, frames=FRAMES)
    controller.add_events(
        f"{HEARTBEAT}\n{FLOOD} then notify page\n{FLAP} then notify block on close notify unblock"
    )
    wait_until(lambda: webhook.get_bodies("/page"))
    rng = random.Random(1)
    for _ in range(6):
        wait_until_stored(controller)
        for _ in range(rng.randint(1, 2)):  # a second kill falls into the recovery
            time.sleep(rng.uniform(0, 0.3))
            controller.process.kill()
            controller.start()
    wait_until_stored(controller)
    controller.run_tem("remove", "flap")
    flap_count = wait_until(
        lambda: (
            (rows := get_incidents(controller, "flap"))
            and all(row["state"] == "closed" for row in rows)
            and len(rows)
        )
    )
    wait_until(
        lambda: len({body["incident"] for body in webhook.get_bodies("/unblock")}) >= flap_count
    )

    incidents = assert_history_is_consistent(controller)
    [flood] = [row for row in incidents if row["event"] == "flood"]
    assert (flood["state"], len(webhook.get_bodies("/page"))) == ("open", 1)
    expected = {(row["incident"], row["group"]["srcIP"]) for row in incidents if row != flood}
    for path in ("/block", "/unblock"):
        notified = {(body["incident"], body["group"]["srcIP"]) for body in webhook.get_bodies(path)}
        assert notified == expected


def test_kill_before_the_outbox_is_written_loses_no_notification(processes, webhook):
    controller = Controller(processes, *LONG_DEADLINE, *define_webhooks(webhook, "page"))
    start_paced_host(controller)
    webhook.status = 503
    with (controller.state_directory / "notifications.db").open("w") as outbox:
        # The lease blocks the controller's open(), as a slow disk would. SIGURG is ignored.
        fcntl.fcntl(outbox, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(outbox, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        controller.add_events(f"{HEARTBEAT}\n{FLOOD} then notify page")
        [flood] = wait_until(lambda: get_incidents(controller, "flood"))
        controller.process.kill()
    webhook.status = 204
    for _ in range(2):
        controller.start()
        wait_until(lambda: webhook.accepted)
        wait_until_stored(controller)
        controller.process.stop()
    assert [body["incident"] for body in webhook.get_bodies("/page")] == [flood["incident"]]


def test_rows_wait_for_the_database_across_restarts(processes, postgres):
    controller = Controller(processes, "--json", *LONG_DEADLINE, "--database", postgres.uri)
    start_paced_host(controller, frames=FRAMES)
    controller.add_events(f"{HEARTBEAT}\n{FLOOD}\n{FLAP}")
    wait_until_stored(controller)
    postgres.stop()
    for stop_signal in (signal.SIGKILL, signal.SIGTERM):
        wait_until_printed(controller)
        controller.process.stop(stop_signal, status=None)
        controller.start()
    wait_until_printed(controller)
    postgres.start()
    wait_until_stored(controller)
    incidents = assert_history_is_consistent(controller)
    assert [row["state"] for row in incidents if row["event"] == "flood"] == ["open"]
    assert len(list(controller.state_directory.glob("log.*"))) == 1


def test_commit_of_a_killed_controller_is_not_repeated(processes, postgres):
    controller = Controller(processes, *LONG_DEADLINE, "--database", postgres.uri)
    start_paced_host(controller, frames=FRAMES)
    controller.add_events(f"{HEARTBEAT}\n{FLOOD}")
    wait_until_stored(controller)
    postgres.execute("""
        CREATE SEQUENCE commits;
        CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS
            $$BEGIN PERFORM pg_sleep(2) WHERE nextval('commits') = 1; RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON last_batches INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION delay()""")
    sleep_query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    wait_until(lambda: postgres.execute(sleep_query))
    controller.process.kill()
    controller.start()
    wait_until(lambda: not postgres.execute(sleep_query))
    wait_until_stored(controller)
    assert_history_is_consistent(controller)


def assert_loss_is_recorded(controller, flood):
    """Checks that `flood` continues as partial and no incident repeats. Returns the gap row."""
    controller.process.wait_for_text("lacks its records")
    [gap] = wait_until(lambda: get_gaps(controller, "state_log"))
    wait_until_stored(controller)
    [resumed] = wait_until(
        lambda: [row for row in get_incidents(controller, "flood") if "partial" in row]
    )
    assert (resumed["incident"], resumed["state"]) == (flood["incident"], "open")
    assert len(get_incidents(controller, "flood")) == 1
    ids = [row["incident"] for row in get_incidents(controller, "flap")]
    assert len(ids) == len(set(ids))
    reused_ids_query = (
        "SELECT incident FROM firings GROUP BY 1 HAVING count(DISTINCT event || group_text) > 1"
    )
    assert controller.query("sql", reused_ids_query) == []
    return gap


def test_corrupt_log_is_reported_and_closes_no_incident_twice(processes):
    controller = Controller(processes, *LONG_DEADLINE)
    start_paced_host(controller, frames=FRAMES)
    controller.add_events(f"{HEARTBEAT}\n{FLOOD}\n{FLAP}")
    [flood] = wait_until(lambda: get_incidents(controller, "flood"))
    [path] = controller.state_directory.glob("log.*")
    offset = path.stat().st_size
    wait_until_stored(controller, time.time_ns() + 500 * MS)
    controller.process.kill()
    log = bytearray(path.read_bytes())
    log[offset + 20] ^= 1
    path.write_bytes(log)
    controller.start()
    assert_loss_is_recorded(controller, flood)


@pytest.mark.root
def test_kill_on_a_full_disk_leaves_no_unrecorded_gap(processes, scratch, database):
    with mount_disk(scratch / "disk", "32m") as disk:
        controller = Controller(
            processes, "--json", *LONG_DEADLINE, *database, state_directory=disk
        )
        start_paced_host(controller, frames=FRAMES)
        controller.add_events(f"{HEARTBEAT}\n{FLOOD}\n{FLAP}")
        [flood] = wait_until(lambda: get_incidents(controller, "flood"))
        filler = fill_disk(disk)
        controller.process.wait_for_text("cannot write the log")
        lost_ns = time.time_ns()
        # SQLite frees its write-ahead log as it fails, so the disk has to be filled again.
        controller.process.wait_until(
            lambda: (
                fill_disk(disk)
                and get_start_ns(controller.process.read_firings()[-1]) > lost_ns + 500 * MS
            )
        )
        controller.process.kill()
        filler.unlink()
        controller.start()
        gap = assert_loss_is_recorded(controller, flood)
        stored = {
            get_start_ns(row) for row in read_history(disk)["firings"] if row["event"] == "beat"
        }
        missing_windows = set(range(min(stored), max(stored), WINDOW_NS)) - stored
        assert database or len(missing_windows) > 5
        assert gap["time_ms"] * MS < lost_ns and all(
            start < gap["end_ms"] * MS for start in missing_windows
        )


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_event_state_and_templates_survive_a_restart(processes, stop_signal):
    controller = Controller(processes, "--json", *LONG_DEADLINE)
    frames = [build_udp_frame()] * 9 + [build_udp_frame("10.9.9.9")]
    start_paced_host(controller, frames=frames)
    controller.add_events(f"""{HEARTBEAT}
        event past show count() as n, prev(count()) as before, ewma(count(), 0.01) as average
          per dstIP every 200ms
        event surge when count() > 5 * prev(count()) + 1 per dstIP every 200ms
        event total_surge when count() > 5 * prev(count()) + 1 every 200ms
        event kept where srcIP = 10.7.7.7 when count() = 0 per srcIP every 200ms keep 1h
        {FLOOD} then install detail lasting 1h
        template detail where dstIP = $dstIP and not srcIP in {{10.9.9.9}} show count() per srcIP
          every 100ms""")
    # This host's source 10.7.7.7 sends only during the first 2 s.
    db_frames = [build_udp_frame("10.7.7.7", "10.0.0.3")] * 200 + [
        build_udp_frame(dst="10.0.0.3")
    ] * 11800
    start_paced_host(controller, "db", "10.0.0.3", frames=db_frames)
    first = controller.process
    first.wait_until(lambda: len(first.read_firings("kept")) > 6)
    first.stop(stop_signal, status=None)
    controller.start()
    second = controller.process
    wait_until_printed(controller)
    second.wait_until(lambda: len(second.read_firings("kept")) > 2)

    assert second.read_firings("surge") == second.read_firings("total_surge") == []
    before, after = (
        [row for row in server.read_firings("past") if row["group"]["dstIP"] == "10.0.0.2"]
        for server in (first, second)
    )
    if stop_signal == signal.SIGTERM:
        assert get_start_ns(after[0]) == get_start_ns(before[-1]) + 200 * MS
        assert after[0]["values"]["before"] == before[-1]["values"]["n"]
        assert after[0]["values"]["average"] is not None
    assert after[0]["values"]["before"] != 0
    assert after[0]["values"]["average"] in (
        None,
        pytest.approx(before[-1]["values"]["average"], rel=0.3),
    )
    # An average that was lost starts again from the next complete window.
    for row, next_row in pairwise(after):
        if row["values"]["average"] is None and not any("partial" in r for r in (row, next_row)):
            assert next_row["values"]["average"] == row["values"]["n"]

    controller.process.stop()
    installed = controller.query("history", "--firings", "--event", "detail", "--limit", 9999)
    installed = [row for row in installed if row["group"] == {"srcIP": "10.0.0.1"}]
    names = {row["event"] for row in installed}
    shown = [{row["event"] for row in server.read_firings()} for server in (first, second)]
    assert len(names) == 2 and names <= shown[0] & shown[1]
    assert max(Counter((row["event"], row["time"]) for row in installed).values()) == 1


def test_template_ends_on_time_after_a_restart(processes):
    controller = Controller(processes, *LONG_DEADLINE)
    start_paced_host(controller)
    controller.add_events(f"""{HEARTBEAT}
        {FLOOD} then install detail lasting 2s
        template detail where dstIP = $dstIP show count() every 50ms""")
    wait_until(lambda: controller.query("history", "--firings", "--event", "detail"))
    controller.process.kill()
    controller.start()
    [flood] = get_incidents(controller, "flood")
    opened_ns = get_start_ns({"time": flood["opened"]})
    wait_until_stored(controller, opened_ns + 2500 * MS)
    starts = [
        get_start_ns(row) for row in controller.query("history", "--firings", "--event", "detail")
    ]
    assert starts == list(range(starts[0], opened_ns + 2000 * MS, WINDOW_NS))


def test_editing_a_threshold_keeps_open_incidents(processes, webhook):
    controller = Controller(processes, *define_webhooks(webhook, "page"))
    start_paced_host(controller)
    event = "event flood when sum(volume) > {} per {} every 200ms hold 600ms then notify page"
    controller.add_events(f"{HEARTBEAT}\n{event.format(1, 'dstIP')}")
    [opened] = wait_until(lambda: get_incidents(controller, "flood"))
    controller.add_events(event.format(2, "dstIP"))
    wait_until_stored(controller, time.time_ns() + 1400 * MS)
    [kept] = get_incidents(controller, "flood")
    assert (kept["incident"], kept["state"]) == (opened["incident"], "open")
    assert kept["firings"] > opened["firings"] and len(webhook.accepted) == 1

    controller.add_events(event.format(2, "srcIP"))
    wait_until(lambda: len(webhook.accepted) == 2)
    controller.add_events(event.format("1GB", "srcIP"))
    wait_until(
        lambda: [row["state"] for row in get_incidents(controller, "flood")] == ["closed"] * 2
    )
