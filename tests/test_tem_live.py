"""`tem serve` with live monitors."""

import signal
import subprocess

from support.captures import MS
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import TEM, Controller, get_start_ns, wait_until

HEARTBEAT = "event beat show count() as packets every 100ms"
# Each firing is a line of some 30 KB.
FLOOD = "event flood every 1ms show " + ", ".join(
    f"count() as v{n}_{'x' * 100}" for n in range(250)
)


def wait_for_complete_firings(subscriber, event, after_ns=0):
    def select_complete():
        firings = subscriber.read_firings(event)
        return [
            firing
            for firing in firings
            if get_start_ns(firing) > after_ns and not firing.get("partial")
        ]

    return subscriber.wait_until(select_complete, f"a complete window of {event}")


def test_hosts_shows_state_load_and_settings(controller):
    monitor = start_paced_host(controller, 'web "1"', "10.0.0.2,2001:db8::/32")
    controller.add_events(HEARTBEAT)
    controller.run_tem("shed", "70")

    def get_measured_host():
        [host] = controller.query("hosts")
        ready = host["packets_per_second"] and host["counters"]["shed_threshold_bytes"] == 70
        return ready and host["clock_error_s"] is not None and host

    host = monitor.wait_until(get_measured_host)
    assert (host["name"], host["state"], host["events"]) == ('web "1"', "up", 1)
    assert host["owns"] == ["10.0.0.2", "2001:db8::/32"]
    assert abs(host["clock_error_s"]) <= host["round_trip_s"] + 0.001  # it is the same clock
    assert controller.run_tem("hosts").stdout.splitlines()[1].startswith('web "1"  up')

    controller.run_tem("forget", host["name"], status=1)
    monitor.stop()
    controller.process.wait_until(lambda: controller.query("hosts")[0]["state"] == "stopped")
    controller.run_tem("forget", host["name"])
    assert controller.query("hosts") == []


def test_host_key_authenticates_that_host_only(controller, processes, scratch):
    key = scratch / "web.key"
    key.write_text(controller.run_tem("key", "web").stdout)
    key.chmod(0o600)
    options = ["--controller", controller.address, "--key", key, "--local", "none", "--name"]
    start_paced_monitor(processes, *options, "web")
    other = start_paced_monitor(processes, *options, "db")
    controller.wait_for_hosts("web")
    assert "web" in other.wait(status=None).stderr
    assert [host["name"] for host in controller.query("hosts")] == ["web"]


def test_unchanged_event_keeps_its_state(controller):
    event = "event smooth show ewma(count(), 0.5) as average every 100ms"
    start_paced_host(controller)
    subscriber = controller.start_subscriber()
    controller.add_events(event)
    subscriber.wait_until(
        lambda: any(firing["values"]["average"] for firing in subscriber.read_firings("smooth"))
    )
    seen_count = len(subscriber.read_firings("smooth"))

    controller.add_events(f"{event}  # applied again\n{HEARTBEAT}")
    wait_for_complete_firings(
        subscriber,
        "smooth",
        after_ns=get_start_ns(wait_for_complete_firings(subscriber, "beat")[0]),
    )

    later = subscriber.read_firings("smooth")[seen_count - 1 :]
    assert all(firing["values"]["average"] is not None for firing in later)
    starts = [get_start_ns(firing) for firing in later]
    assert starts == list(range(starts[0], starts[-1] + 1, 100 * MS))


def test_no_window_is_printed_twice_across_sigkill(processes):
    controller = Controller(processes, "--json")
    start_paced_host(controller)
    controller.add_events(HEARTBEAT)
    first = controller.process
    wait_for_complete_firings(first, "beat")
    first.kill()
    controller.start()
    wait_for_complete_firings(
        controller.process, "beat", after_ns=get_start_ns(first.read_firings()[-1]) + 500 * MS
    )

    starts = [
        get_start_ns(firing) for firing in first.read_firings() + controller.process.read_firings()
    ]
    assert starts == sorted(set(starts))


def test_blocked_subscriber_delays_no_other(processes, scratch):
    state_directory = scratch / "state"
    controller = Controller(processes, state_directory=state_directory)
    controller.process.stop()
    serve_command = [
        TEM,
        "serve",
        "--json",
        "--state",
        state_directory,
        "--listen",
        controller.address,
    ]
    with subprocess.Popen(serve_command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            start_paced_monitor(processes, *controller.get_host_options("web", "10.0.0.2"))
            wait_until(lambda: any(host["up"] for host in controller.query("hosts")))
            suspended, healthy = controller.start_subscriber(), controller.start_subscriber("beat")
            suspended.popen.send_signal(signal.SIGSTOP)
            controller.add_events(f"{HEARTBEAT}\n{FLOOD}")

            assert any(b"being left out" in line for line in server.stderr)
            seen_count = len(healthy.read_firings())
            healthy.wait_until(lambda: len(healthy.read_firings()) > seen_count + 5)
            controller.run_tem("remove", "flood")
            assert {firing["event"] for firing in healthy.read_firings()} == {"beat"}
            suspended.popen.send_signal(signal.SIGCONT)
            suspended.wait_until(lambda: "lines were left out here" in suspended.stderr)
            server.terminate()
            assert server.wait() == 0
        finally:
            server.kill()
