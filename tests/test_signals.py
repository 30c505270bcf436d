"""SIGHUP reloads the configuration, and SIGTERM ends a process whose output is blocked."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.captures import MS, space_frames, write_pcap
from support.frames import build_udp_frame
from support.hooks import read_log, wait_for_log, write_script
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import TEM, TIMEOUT_SECONDS, TPM, Controller, make_eal_arguments, wait_until

BUSY = "when count() > 0 every 50ms"
RELOADED, FAILED = "reloaded the configuration", "the reload failed and changed nothing"


def reload_process(process, outcome=RELOADED):
    """Returns the line that reports the outcome."""

    def get_outcomes():
        return [line for line in process.stderr.splitlines() if RELOADED in line or FAILED in line]

    count = len(get_outcomes())
    process.popen.send_signal(signal.SIGHUP)
    [line] = process.wait_until(lambda: get_outcomes()[count:], "the reload")
    assert outcome in line
    return line


def define_logging_hooks(scratch, **log_names):
    script = write_script(scratch / "hook", 'cat >>"$1"')
    return "".join(f"{hook}={script} {scratch / name}\n" for hook, name in log_names.items())


def get_calls(path, count):
    return sorted((call["event"], call["state"]) for call in wait_for_log(path, count))


def test_monitor_reloads_events_and_hooks(processes, scratch):
    events, templates, hooks = (scratch / name for name in ("events", "templates", "hooks"))
    kept = f"event kept {BUSY} hold 1h then notify log on close notify log\n"
    edited = f"event edited {BUSY} then notify log\n"
    events.write_text(f"{kept}{edited}event removed {BUSY} then notify log on close notify old")
    templates.write_text("")
    hooks.write_text(define_logging_hooks(scratch, log="first.log", old="old.log"))
    options = [
        "--json",
        "-e",
        events,
        "-e",
        templates,
        "-E",
        f"event text {BUSY}",
        "-e",
        "/dev/stdin",
    ]
    monitor = start_paced_monitor(processes, *options, "--hooks", hooks, stdin=subprocess.PIPE)
    monitor.popen.stdin.write(f"event piped {BUSY}".encode())
    monitor.popen.stdin.close()
    wait_for_log(scratch / "first.log", 3)

    added = f"event added {BUSY} then notify new, install detail lasting 1h"
    events.write_text(kept + edited.replace("> 0", "> 1") + added)
    templates.write_text(f"template detail {BUSY}")
    hooks.write_text(define_logging_hooks(scratch, log="second.log", new="second.log"))
    reload_process(monitor)
    assert get_calls(scratch / "old.log", 1) == [("removed", "closed")]
    assert get_calls(scratch / "second.log", 1) == [("added", "open")]

    reload_process(monitor)
    seen_count = len(monitor.read_firings())
    monitor.wait_until(lambda: len(monitor.read_firings()) > seen_count + 50)
    names = {firing["event"].split(".")[0] for firing in monitor.read_firings()[-30:]}
    assert names == {"kept", "edited", "added", "detail", "text", "piped"}
    monitor.stop()
    calls = read_log(scratch / "first.log") + read_log(scratch / "second.log")
    opened, closed = [call for call in calls if call["event"] == "kept"]
    assert (opened["incident"], closed["state"]) == (closed["incident"], "closed")


def test_invalid_file_changes_nothing_in_a_monitor(processes, controller, scratch):
    events, hooks, key = (scratch / name for name in ("events", "hooks", "web.key"))
    controller.run_tem("key", "web", "-o", key)
    events.write_text(f"event old {BUSY} hold 1h on close notify log")
    hooks.write_text(define_logging_hooks(scratch, log="old.log"))
    options = ["--json", "-e", events, "-E", "event text show count() every 1h", "--hooks", hooks]
    monitor = start_paced_monitor(
        processes, *options, "--controller", controller.address, "--key", key, "--local", "none"
    )
    monitor.wait_until(monitor.read_firings)

    valid = {
        events: f"event new {BUSY}",
        hooks: define_logging_hooks(scratch, log="new.log"),
        key: key.read_text(),
    }
    for path, text, cause in [
        (events, "event new when sum(volme) > 1", "events:1:20"),
        (events, f"event new {BUSY} then notify absent", "no --hook has that name"),
        (events, f"event new {BUSY} then install absent lasting 1s", "no such template"),
        (events, f"event text {BUSY}", "text"),
        (events, None, "No such file"),
        (hooks, "log=/absent", "cannot run /absent"),
        (hooks, None, "No such file"),
        (key, "garbage", "is not a key"),
        (key, controller.run_tem("key", "db").stdout, "is for the host 'db'"),
    ]:
        for valid_path, valid_text in valid.items():
            valid_path.write_text(valid_text)
        path.unlink()
        if text:
            path.write_text(text)
        assert cause in reload_process(monitor, FAILED)
    monitor.stop()
    assert monitor.read_firings("new") == [] and monitor.stderr.count("connected to") == 1
    assert get_calls(scratch / "old.log", 1) == [("old", "closed")]
    assert not (scratch / "new.log").exists()


def test_controller_reloads_hooks(processes, scratch):
    hooks = scratch / "hooks"
    hooks.write_text("log=/bin/false\n")
    controller = Controller(processes, "--hooks", hooks)
    monitor = start_paced_host(controller)
    controller.add_events(f"event busy {BUSY} hold 1h then notify log")
    controller.process.wait_for_text("hook log failed")

    hooks.write_text(define_logging_hooks(scratch, other="other.log"))
    assert "`busy` notifies `log`" in reload_process(controller.process, FAILED)
    controller.run_tem("add", "-E", f"event more {BUSY} then notify other", status=2)

    hooks.write_text(define_logging_hooks(scratch, log="log", other="other.log"))
    reload_process(controller.process)
    controller.add_events(f"event more {BUSY} then notify other")
    assert get_calls(scratch / "log", 1) == [("busy", "open")]
    assert get_calls(scratch / "other.log", 1) == [("more", "open")]
    assert monitor.stderr.count("connected to") == 1


def test_new_key_ends_sessions_until_the_host_has_it(processes, controller, scratch):
    host_key = scratch / "web.key"
    controller.run_tem("key", "web", "-o", host_key)
    monitor = start_paced_monitor(
        processes, "--controller", controller.address, "--key", host_key, "--local", "none"
    )
    controller.wait_for_hosts("web")

    controller.key_path.write_text("garbage")
    assert "is not a key" in reload_process(controller.process, FAILED)
    controller.key_path.unlink()
    assert "No such file" in reload_process(controller.process, FAILED)
    assert controller.query("hosts")[0]["up"]

    controller.key_path.write_text(f"trumpet-key-1 {os.urandom(32).hex()}\n")
    reload_process(controller.process)
    monitor.wait_for_text("refused 'web'")
    assert not controller.query("hosts")[0]["up"]
    previous_key = host_key.read_text()
    host_key.write_text(controller.run_tem("key", "web").stdout)
    reload_process(monitor)
    controller.wait_for_hosts("web")

    host_key.write_text(previous_key)
    reload_process(monitor)
    wait_until(lambda: not controller.query("hosts")[0]["up"])


def fill_pipe(descriptor):
    os.set_blocking(descriptor, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, bytes(4096))
    os.set_blocking(descriptor, True)


@contextlib.contextmanager
def start_with_blocked_output(*command):
    """Runs the command with standard output and standard error on a pipe that is full."""
    reader, writer = os.pipe()
    fill_pipe(writer)
    process = subprocess.Popen(
        [str(argument) for argument in command], stdout=writer, stderr=writer
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        os.close(reader)
        os.close(writer)


def test_sigterm_ends_a_controller_with_blocked_output(processes, controller):
    controller.add_events(f"event busy {BUSY}")
    controller.process.stop()
    serve_command = [
        TEM,
        "serve",
        "--json",
        "--state",
        controller.state_directory,
        "--listen",
        controller.address,
    ]
    with start_with_blocked_output(*serve_command) as server:
        start_paced_monitor(processes, *controller.get_host_options("web", "10.0.0.2"))
        wait_until(lambda: controller.query("history"))
        server.terminate()
        assert server.wait(TIMEOUT_SECONDS) == 0


def test_sigterm_ends_a_monitor_with_blocked_output(scratch):
    path = write_pcap(
        scratch / "a.pcap", space_frames([build_udp_frame()] * 100 * TIMEOUT_SECONDS, 10 * MS)
    )
    options = ["--json", "--pace", "-E", f"event busy {BUSY}"]
    port = make_eal_arguments(f"net_pcap0,rx_pcap={path}")
    with start_with_blocked_output(TPM, "run", *options, "--", *port) as monitor:
        wchan = Path(f"/proc/{monitor.pid}/wchan")
        wait_until(lambda: "pipe_w" in wchan.read_text(), "the main thread to block")
        monitor.terminate()
        assert monitor.wait(TIMEOUT_SECONDS) in (0, 1)  # 1 if it had a firing to print


def terminate_once_blocked(process):
    """Returns the exit status after a SIGTERM that comes while a thread writes to the pipe."""

    def is_blocked():
        assert process.poll() is None
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            return any("pipe_w" in (thread / "wchan").read_text() for thread in threads)

    wait_until(is_blocked, "a write to block")
    process.terminate()
    return process.wait(TIMEOUT_SECONDS)


def test_sigterm_ends_tem_watch_with_blocked_output(controller):
    with start_with_blocked_output(
        TEM, "watch", "--state", controller.state_directory
    ) as subscriber:
        assert terminate_once_blocked(subscriber) == 0


def test_sigterm_ends_replays_with_blocked_output(scratch):
    """The output blocks during the replay with many firings, and only after it with few."""
    frames = [build_udp_frame(f"10.1.{n >> 8}.{n & 255}") for n in range(5000)]
    replay_arguments = ["replay", "--json", "-E", "event e show count() per srcIP"]
    commands = [
        [*command, write_pcap(scratch / f"{count}.pcap", space_frames(frames[:count]))]
        for command in ([TPM, *replay_arguments], [TEM, *replay_arguments], [TPM, "flows"])
        for count in (1, len(frames))
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(commands)) as pool:
        started = [
            stack.enter_context(start_with_blocked_output(*arguments)) for arguments in commands
        ]
        # The status is 1 if the write failed before the signal killed the process.
        assert set(pool.map(terminate_once_blocked, started)) <= {1, -signal.SIGTERM}


def test_monitor_with_blocked_output_delivers_closes_and_reports_the_loss(processes, scratch):
    os.mkfifo(scratch / "output")
    (scratch / "hooks").write_text(define_logging_hooks(scratch, log="log"))
    event = f"event busy {BUSY} hold 1h then notify log on close notify log"
    options = ["--json", "--output", scratch / "output", "--hooks", scratch / "hooks", "-E", event]
    with open(scratch / "output", "r+b", buffering=0) as pipe:
        fill_pipe(pipe.fileno())
        monitor = start_paced_monitor(processes, *options)
        wait_for_log(scratch / "log")
        assert "their reader is not taking them" in monitor.stop(status=1).stderr
    assert [call["state"] for call in read_log(scratch / "log")] == ["open", "closed"]
