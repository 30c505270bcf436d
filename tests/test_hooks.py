"""Delivery to programs, webhooks and Alertmanager."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from support.captures import SECOND, space_frames, write_pcap
from support.frames import build_udp_frame
from support.hooks import (
    Alertmanager,
    define_webhooks,
    get_hook_metric,
    read_log,
    wait_for_log,
    write_script,
)
from support.interfaces import drop_privileges
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import (
    TEM,
    TIMEOUT_SECONDS,
    TPM,
    Controller,
    make_eal_arguments,
    run_command,
    wait_until,
)
from support.web import find_free_address

BUSY = "event busy when count() > 0 per srcIP every 50ms"
FLOOD = "event flood when count() > 0 per srcIP every 100ms hold 1h"
BLOCK = "then notify block on close notify unblock"


@pytest.fixture(autouse=True)
def disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def start_flood(processes, source_count, *options):
    """Starts a monitor that receives a packet from each of `source_count` sources every 2 s."""
    frames = [build_udp_frame(f"10.1.{n >> 8}.{n & 255}") for n in range(source_count)]
    records = space_frames(frames * (TIMEOUT_SECONDS // 2), 2 * SECOND // source_count)
    path = write_pcap(processes.directory / "flood.pcap", records)
    port = make_eal_arguments(f"net_pcap0,rx_pcap={path}")
    return processes.start(TPM, "run", "--pace", "--core-memory", "16MB", *options, "--", *port)


def get_incident_ids(bodies):
    return sorted(body["incident"] for body in bodies)


def test_standalone_monitor_runs_a_program_once(processes, scratch):
    hook = write_script(scratch / "hook", 'cat >>"$1"')
    log_path = scratch / "a log; $x"
    options = ["--hook", f"log={hook} '{log_path}'", "-E", f"{BUSY} then notify log"]
    monitor = start_paced_monitor(processes, "--json", *options)
    monitor.wait_until(lambda: len(monitor.read_firings()) > 5)
    monitor.stop()
    [incident] = read_log(log_path)
    assert (incident["state"], incident["event"]) == ("open", "busy")
    assert incident["group"] == {"srcIP": "10.0.0.1"}


def test_program_does_not_inherit_ambient_capabilities(network, processes, scratch):
    hook = write_script(scratch / "hook", 'grep ^Cap /proc/self/status >"$1.new"; mv "$1.new" "$1"')
    status_path = scratch / "status"
    event = "event idle when count() = 0 every 50ms then notify log"
    prefix = [*network.add_namespace().prefix, *drop_privileges("net_raw", "bpf")]
    options = ["--hook", f"log={hook} {status_path}", "-E", event, "-i", "lo"]
    monitor = processes.start(*prefix, TPM, "run", *options)
    monitor.wait_until(status_path.exists)
    masks = dict(line.split(":") for line in status_path.read_text().splitlines())
    assert [int(masks[name], 16) for name in ("CapPrm", "CapEff", "CapAmb")] == [0, 0, 0]


def test_invalid_hook_options_are_errors(tmp_path):
    serve_command = [TEM, "serve", "--state", tmp_path / "state", "--listen", "127.0.0.1:0"]
    assert (
        f"cannot read {tmp_path}: Is a directory"
        in run_command(*serve_command, "--hooks", tmp_path, status=1).stderr
    )
    assert (
        "names `absent`" in run_command(*serve_command, "--blind-hook", "absent", status=2).stderr
    )


def test_event_can_only_name_a_hook(controller):
    for action in ("notify absent", "notify /bin/true", 'notify "http://127.0.0.1:1"'):
        for clause in ("then", "on close"):
            controller.run_tem("add", "-E", f"{BUSY} {clause} {action}", status=2)
    assert controller.query("list") == []


def test_hanging_hook_delays_nothing_and_is_killed(processes, scratch):
    hooks = [
        *("--hook", f"hang={write_script(scratch / 'hang', 'exec sleep 600')}"),
        *("--hook", f"log={write_script(scratch / 'hook', 'cat >>$0.log')}"),
    ]
    controller = Controller(processes, "--json", "--hook-timeout", "1s", *hooks)
    start_paced_host(controller)
    controller.add_events(f"{BUSY} then notify hang, notify log")
    assert wait_for_log(scratch / "hook.log")[0]["hosts"] == ["web"]
    controller.process.wait_for_text("hook hang failed: the program did not exit within 1000 ms")
    controller.process.wait_until(lambda: len(controller.process.read_firings()) > 10)
    controller.process.stop()


def test_failure_is_detected_while_sigchld_is_ignored(processes, scratch):
    address = find_free_address()
    hook = write_script(scratch / "hook", 'test -e "$0.up" || exit 3')
    options = ["--http", address, "--hook", f"page={hook}", "-E", f"{BUSY} then notify page"]
    monitor = start_paced_monitor(
        processes, *options, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    )
    monitor.wait_for_text("hook page failed: its exit status was 3")
    wait_until(lambda: get_hook_metric(address, "failures_total", "page"))
    assert get_hook_metric(address, "queue_length", "page") == 1
    assert get_hook_metric(address, "deliveries_total", "page") == 0
    (scratch / "hook.up").touch()
    wait_until(lambda: get_hook_metric(address, "deliveries_total", "page") == 1)
    assert get_hook_metric(address, "queue_length", "page") == 0


def test_close_waits_for_its_open_on_another_hook(processes, scratch):
    address, log_path = find_free_address(), scratch / "log"
    block = write_script(scratch / "block", f'test -e "$0.up" && cat >>{log_path}')
    unblock = write_script(scratch / "unblock", f"cat >>{log_path}")
    hooks = [f"--hook=block={block}", f"--hook=unblock={unblock}"]
    controller = Controller(processes, "--http", address, *hooks)
    start_paced_host(controller)
    controller.add_events(f"{BUSY} {BLOCK}")
    wait_until(lambda: get_hook_metric(address, "failures_total", "block"))
    controller.run_tem("remove", "busy")
    failure_count = get_hook_metric(address, "failures_total", "block")
    wait_until(lambda: get_hook_metric(address, "failures_total", "block") > failure_count)
    assert get_hook_metric(address, "queue_length", "unblock") == 1
    (scratch / "block.up").touch()
    assert [call["state"] for call in wait_for_log(log_path, 2)] == ["open", "closed"]


def test_standalone_monitor_delivers_every_close_before_it_exits(processes, webhook):
    hooks = define_webhooks(webhook, "block", "unblock")
    monitor = start_flood(processes, 5000, *hooks, "-E", f"{FLOOD} {BLOCK}")
    monitor.wait_until(lambda: len(webhook.accepted) == 5000)
    monitor.stop()
    blocked_ids = get_incident_ids(webhook.get_bodies("/block"))
    assert get_incident_ids(webhook.get_bodies("/unblock")) == blocked_ids


def test_failing_hook_does_not_block_closes_at_exit(processes, webhook):
    hooks = [*define_webhooks(webhook, "block", "unblock"), "--hook=page=/bin/false"]
    event = f"{BUSY} then notify block, notify page on close notify unblock"
    monitor = start_paced_monitor(processes, *hooks, "-E", event)
    monitor.wait_until(lambda: webhook.accepted)
    assert "dropped the opens of 1 incidents" in monitor.stop().stderr
    assert [path for path, _ in webhook.accepted] == ["/block", "/unblock"]


def test_full_hook_queue_drops_opens_and_keeps_closes(processes, webhook):
    address = find_free_address()
    options = ["--http", address, "--hook-memory", "64KB", "-E", f"{FLOOD} {BLOCK}"]
    monitor = start_flood(processes, 500, *define_webhooks(webhook, "block", "unblock"), *options)

    def count_opens():
        return sum(
            get_hook_metric(address, name, "block") or 0
            for name in ("deliveries_total", "drops_total")
        )

    wait_until(lambda: count_opens() == 500)
    assert "has reached --hook-memory" in monitor.stop().stderr
    blocked_ids = get_incident_ids(webhook.get_bodies("/block"))
    assert 50 < len(blocked_ids) < 200
    assert get_incident_ids(webhook.get_bodies("/unblock")) == blocked_ids


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_undelivered_notifications_survive_a_restart(processes, webhook, stop_signal):
    address, webhook.status = find_free_address(), 503
    controller = Controller(
        processes, "--http", address, *define_webhooks(webhook, "block", "unblock")
    )
    controller.add_events(f"{FLOOD} {BLOCK}")
    start_paced_host(controller, frames=[build_udp_frame(f"10.1.0.{n}") for n in range(50)])
    wait_until(lambda: get_hook_metric(address, "queue_length", "block") == 50)
    wait_until(lambda: len({body["incident"] for _, body in list(webhook.rejected)}) == 50)
    controller.run_tem("remove", "flood")
    controller.process.stop(stop_signal, status=None)

    webhook.status = 204
    controller.start()
    wait_until(lambda: len(webhook.accepted) == 100)
    calls = {}
    for path, body in webhook.accepted:
        calls.setdefault(body["incident"], []).append((path, body["state"]))
    assert list(calls.values()) == [[("/block", "open"), ("/unblock", "closed")]] * 50
    controller.process.stop()
    with closing(sqlite3.connect(controller.state_directory / "notifications.db")) as database:
        assert database.execute("SELECT * FROM notifications").fetchall() == []
        database.execute("PRAGMA user_version = 99")
    serve_command = ["serve", "--state", controller.state_directory, "--listen", controller.address]
    assert "newer tem" in run_command(TEM, *serve_command, status=1).stderr


def test_close_survives_a_crash_at_the_moment_of_its_open(processes, scratch):
    block = write_script(scratch / "block", 'mkdir "$0.once" && kill -9 "$(cat "$0.pid")"; true')
    unblock = write_script(scratch / "unblock", "cat >>$0.log")
    controller = Controller(processes, f"--hook=block={block}", f"--hook=unblock={unblock}")
    (scratch / "block.pid").write_text(str(controller.process.pid))
    controller.add_events(f"{BUSY} {BLOCK}")
    monitor = start_paced_monitor(processes, *controller.get_host_options("web", "10.0.0.2"))
    controller.process.wait(status=-signal.SIGKILL)
    monitor.kill()
    controller.start()
    controller.run_tem("remove", "busy")
    call = wait_for_log(scratch / "unblock.log")[0]
    assert (call["state"], call["group"]) == ("closed", {"srcIP": "10.0.0.1"})
    assert call["closed"] >= call["time"]


@pytest.mark.root
def test_full_disk_delays_no_delivery_and_the_outbox_recovers(processes, scratch, webhook):
    disk = scratch / "disk"
    disk.mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", disk)
    try:
        controller = Controller(
            processes, *define_webhooks(webhook, "block", "unblock"), state_directory=disk
        )
        controller.add_events(f"{BUSY} {BLOCK}")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
        start_paced_host(controller)
        wait_until(lambda: webhook.get_bodies("/block"))
        controller.process.wait_for_text("a restart would lose undelivered notifications")
        (disk / "filler").unlink()
        webhook.status = 503
        controller.run_tem("remove", "busy")
        controller.process.stop()

        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 256 * 1024))
        webhook.status = 204
        controller.start()
        wait_until(lambda: webhook.get_bodies("/unblock"))
    finally:
        run_command("umount", "--lazy", disk)


def test_blind_incident_goes_only_to_blind_hooks(processes, webhook):
    alertmanager = Alertmanager(processes)
    options = define_webhooks(webhook, "block", "unblock", "ops")
    options += ["--deadline=300ms", "--min-alert-duration=1ms"]
    controllers = [
        Controller(processes, *options, f"--hook=am={alertmanager.target}"),
        Controller(
            processes, *options, f"--hook=am=alertmanager:{webhook.url}", "--blind-hook=ops"
        ),
    ]
    for controller in controllers:
        controller.add_events(f"event loud when count() > 9999 every 100ms {BLOCK}")
        monitor = start_paced_host(controller)
        monitor.wait_until(lambda c=controller: c.query("hosts")[0]["counters"]["packets"])
        monitor.kill()

    wait_until(lambda: webhook.accepted)
    labels = wait_until(lambda: alertmanager.get_firing_labels("blind"))
    assert labels[0]["alertname"] == "TrumpetBlind"
    for controller in controllers:
        start_paced_host(controller)
    wait_until(lambda: not alertmanager.get_firing_labels("blind"))
    wait_until(lambda: webhook.accepted[-1][1]["state"] == "closed")
    assert webhook.accepted[0][1]["state"] == "open"
    assert {(path, body["kind"]) for path, body in webhook.accepted} == {("/ops", "blind")}


def test_alertmanager_resolves_5000_alerts_that_close_together(processes):
    alertmanager, address = Alertmanager(processes), find_free_address()
    options = ["--http", address, "--quiet", "--min-alert-duration=1ms"]
    controller = Controller(processes, *options, f"--hook=am={alertmanager.target}")
    controller.add_events(f"{FLOOD.replace('per srcIP', 'per srcIP, dstPort')} then notify am")
    monitor = start_flood(processes, 5000, *controller.get_host_options("web", "10.0.0.2"))
    wait_until(lambda: get_hook_metric(address, "deliveries_total", "am") >= 5000)
    wait_until(lambda: len(alertmanager.get_firing_labels()) == 5000)
    labels = alertmanager.get_firing_labels()
    assert {
        "alertname": "flood",
        "kind": "firing",
        "srcIP": "10.1.0.7",
        "dstPort": "2000",
    } in labels
    controller.run_tem("remove", "flood")
    wait_until(lambda: get_hook_metric(address, "deliveries_total", "am") >= 10000)
    wait_until(lambda: not alertmanager.get_firing_labels())
    monitor.stop()


def test_standalone_monitors_keep_separate_alerts(processes):
    alertmanager = Alertmanager(processes)
    options = [
        f"--hook=am={alertmanager.target}",
        "--min-alert-duration=1ms",
        "-E",
        f"{BUSY} then notify am",
    ]
    monitors = [
        start_paced_monitor(processes, *options, *name) for name in ([], [], ["--name=web"])
    ]
    wait_until(lambda: len(alertmanager.get_firing_labels()) == 3)
    monitors[0].stop()
    instances = {labels["instance"].split(":")[-1] for labels in alertmanager.get_firing_labels()}
    assert instances == {str(monitors[1].pid), "web"}


def test_incident_shorter_than_group_wait_reaches_the_receiver(processes, webhook):
    alertmanager = Alertmanager(processes, f"{webhook.url}/receiver")
    controller = Controller(processes, f"--hook=am={alertmanager.target}")
    monitor = start_paced_host(controller)
    controller.add_events(f"{BUSY} then notify am")
    wait_until(alertmanager.get_firing_labels)
    controller.run_tem("remove", "busy")
    monitor.stop()
    controller.process.kill()
    controller.start()

    [notification] = wait_until(lambda: webhook.get_bodies("/receiver"))
    alerts = [(alert["labels"]["alertname"], alert["status"]) for alert in notification["alerts"]]
    assert ("busy", "firing") in alerts
    wait_until(lambda: not alertmanager.get_firing_labels())
