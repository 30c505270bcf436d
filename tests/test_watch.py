"""`tem watch` resumes with no gap and no duplicate, and replays the history with --since."""

import signal

from support.paced_monitor import start_paced_host
from support.programs import TEM, get_start_ns, wait_until
from support.remote import RemoteController

BEAT = "event beat show count() per srcIP every 20ms"
# A packet arrives every 10 ms, so most packets open an incident of their own.
BLIP = "event blip when count() > 0 per dstIP every 2ms hold 2ms"


def get_changes(watch):
    return [(row["incident"], row["state"]) for row in watch.read_firings("blip")]


def wait_for_more(watch, count=10):
    line_count = watch.stdout.count("\n")
    watch.wait_until(lambda: watch.stdout.count("\n") >= line_count + count)


def test_watch_resumes_after_the_controller_is_killed(processes, database):
    remote = RemoteController(processes, *database)
    start_paced_host(remote)
    firings = remote.start_remotely("watch", "--json", "beat", user="viewer")
    incidents = remote.start_remotely("watch", "--incidents", "--json", user="viewer")
    table = processes.start(TEM, "watch", "--state", remote.state_directory)
    watches = (firings, incidents, table)
    for watch in watches:
        watch.wait_for_text("watching")
    remote.add_events(f"{BEAT}\n{BLIP}")

    # The clients are suspended, so that they miss results of the next controller.
    for watch in watches:
        wait_for_more(watch)
        watch.popen.send_signal(signal.SIGSTOP)
    remote.process.kill()
    remote.start()
    wait_for_more(remote.start_subscriber("beat"), 30)
    for watch in watches:
        watch.popen.send_signal(signal.SIGCONT)
        watch.wait_until(lambda watch=watch: watch.stderr.count("watching") == 2)
        wait_for_more(watch)
    remote.run_tem("remove", "beat", "blip")
    remote.process.stop()
    remote.start()
    for watch in watches:
        watch.wait_until(lambda watch=watch: watch.stderr.count("watching") == 3)

    stored_firings = remote.query("history", "--firings", "--event=beat", "-n", "100000")
    stored_ids = [
        row["incident"] for row in remote.query("history", "--event=blip", "-n", "100000")
    ]
    expected_changes = [(number, state) for number in stored_ids for state in ("open", "closed")]
    wait_until(lambda: len(firings.read_firings()) >= len(stored_firings))
    wait_until(lambda: len(get_changes(incidents)) >= len(expected_changes))
    wait_until(lambda: table.stdout.count(" blip ") >= len(expected_changes))
    wait_until(lambda: table.stdout.count(" beat ") >= len(stored_firings))
    for watch in watches:
        watch.stop()
    assert [(get_start_ns(row), row["values"]) for row in firings.read_firings()] == [
        (get_start_ns(row), row["values"]) for row in stored_firings
    ]
    assert any("group_text" in row for row in firings.read_firings()), "none was replayed"
    assert get_changes(incidents) == expected_changes
    assert table.stdout.count(" dstIP=10.0.0.2 ") == len(expected_changes)
    assert table.stdout.count(" srcIP=10.0.0.1 ") == len(stored_firings)
    assert table.stdout.count("INCIDENT") == 1


def test_since_replays_the_history_and_continues(controller, processes):
    start_paced_host(controller)
    controller.add_events(BLIP)
    wait_until(lambda: len(controller.query("history", "--event=blip")) > 10)
    stored = controller.query("history", "--event=blip", "-n", "100000")

    watch = controller.start_subscriber("--incidents", "--since", stored[5]["opened"])
    watch.wait_until(lambda: any("group_text" not in row for row in watch.read_firings()))
    wait_for_more(watch)
    changes = [change for change in get_changes(watch) if change[0] >= stored[5]["incident"]]
    assert changes == [
        (stored[5]["incident"] + index // 2, ("open", "closed")[index % 2])
        for index in range(len(changes))
    ]
    assert (stored[4]["incident"], "open") not in get_changes(watch)
    assert "soon" in controller.run_tem("watch", "--since", "soon", status=2).stderr
