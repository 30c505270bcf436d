"""A fleet in which hosts stop, restart, are partitioned and join. The hosts replay captures."""

import signal
import time

import pytest

from support.captures import MS, SECOND
from support.frames import build_udp_frame
from support.hooks import define_webhooks
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import TEM, Controller, get_start_ns, parse_json_lines, wait_until
from support.relay import Relay
from support.traffic import wait_for_next_window
from support.web import fetch_http, find_free_address, render_page

ADDRESSES = {"a": "10.0.1.2", "b": "10.0.2.2", "c": "10.0.3.2"}
HEARTBEAT = "event beat show count() every 100ms"


def start_host(controller, name, relay=None):
    """Starts a host that receives a packet of 1,000 bytes every 10 ms."""
    options = controller.get_host_options(name, ADDRESSES[name])
    options[options.index("--controller") + 1] = relay.address if relay else controller.address
    frames = [build_udp_frame(dst=ADDRESSES[name], volume=1000)]
    monitor = start_paced_monitor(
        controller.processes, *options, "--core-memory=16MB", frames=frames
    )
    controller.wait_for_hosts(name)
    return monitor


def wait_for_firings(controller, event, after_ns, is_selected=lambda row: True):
    """Returns the event's selected firings whose windows start after that time."""

    def select_firings():
        rows = controller.process.read_firings(event)
        return [row for row in rows if get_start_ns(row) > after_ns and is_selected(row)]

    return controller.process.wait_until(select_firings, f"a firing of {event}")


def is_complete(firing):
    return "partial" not in firing


def get_blind_incidents(controller, *options):
    return [row for row in controller.query("history", *options) if row["kind"] == "blind"]


def test_stopped_host_suppresses_only_groups_it_could_count(processes):
    controller = Controller(processes, "--json")
    monitors = {name: start_host(controller, name) for name in "abc"}
    controller.add_events("""
        event by_owner when avg(volume) > 500 per dstIP every 100ms
        event by_host when p99(volume) > 500 per host every 100ms
        event average when avg(volume) > 500 every 100ms
        event ratio when count(volume > 500) > 3 * count(volume < 500) every 100ms
        event many when count() > 1 every 100ms
        event few when count() < 1e6 every 100ms
        event few_by_owner when count() < 1e6 per dstIP every 100ms keep 1h""")
    wait_for_firings(controller, "few", 0)
    monitors["c"].stop()
    stopped_ns = time.time_ns()

    for event in ("average", "ratio", "many"):
        wait_for_firings(
            controller,
            event,
            stopped_ns,
            lambda row: (row["hosts"], row.get("missing_hosts")) == (["a", "b"], ["c"]),
        )
    for event in ("by_owner", "by_host", "few_by_owner"):
        for name in "ab":
            wait_for_firings(
                controller,
                event,
                stopped_ns,
                lambda row, name=name: row["hosts"] == [name] and is_complete(row),
            )
    later = [row for row in controller.process.read_firings() if get_start_ns(row) > stopped_ns]
    assert not [row for row in later if row["event"] == "few" or ADDRESSES["c"] in str(row)]
    latest = ("--firings", "--event", "average", "--limit", 1)
    wait_until(
        lambda: (
            [row.get("missing_hosts") for row in controller.query("history", *latest)] == [["c"]]
        )
    )


def test_outage_is_one_blind_incident_in_every_output(processes, scratch, webhook):
    address = find_free_address()
    options = [*define_webhooks(webhook, "block", "ops"), "--blind-hook=ops", "--http", address]
    options.append(f"--hook=am=alertmanager:{webhook.url}")
    controller = Controller(processes, *options, "--blind-hook=am", "--deadline=1s")
    monitor = start_host(controller, "b")
    controller.add_events(
        "\n".join(f"event e{n} when count() > 1e6 then notify block" for n in range(20))
    )
    subscriber = processes.start(TEM, "watch", "--state", controller.state_directory, "e7")
    monitor.kill()

    [opened] = wait_until(lambda: webhook.get_bodies("/ops"))
    subject = {"kind": "blind", "event": "", "host": "b", "cause": "down", "events": 20}
    assert opened.items() >= (subject | {"missing_hosts": ["b"]}).items()
    assert get_start_ns({"time": opened["opened"]}) - get_start_ns(opened) >= 5 * SECOND
    [[alert], *_] = wait_until(lambda: webhook.get_bodies("/api/v2/alerts"))
    labels = {"alertname": "TrumpetBlind", "kind": "blind", "host": "b", "cause": "down"}
    assert (alert["labels"], alert["annotations"]["events"]) == (labels, "20")
    description = "b is down or behind; 20 events may fail to fire"
    subscriber.wait_for_text(description)
    incident_id = opened["incident"]

    # Neither a stall nor a restart of the controller makes it a second incident.
    controller.process.popen.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    controller.process.popen.send_signal(signal.SIGCONT)
    assert description in controller.run_tem("top").stdout
    page = render_page(address, incident_id, scratch)
    assert "Blind (b, down): 20 events could fail to fire" in page and "then record" not in page
    controller.process.kill()
    controller.start()
    assert 'trumpet_blind{host="b",cause="down"} 20\n' in fetch_http(address, "/metrics")[1]
    [listed] = parse_json_lines(fetch_http(address, "/api/open")[1])
    assert listed.items() >= (subject | {"incident": incident_id}).items()

    start_host(controller, "b")
    closed = wait_until(lambda: webhook.get_bodies("/ops")[1:])[0]
    assert (closed["incident"], closed["state"]) == (incident_id, "closed")
    wait_until(lambda: get_blind_incidents(controller)[0]["state"] == "closed")
    [stored] = get_blind_incidents(controller)
    assert stored.items() <= (closed | {"group_text": ""}).items()
    assert get_blind_incidents(controller, "--host", "b") == [stored]
    assert controller.query("history", "--host", "a") == []
    assert controller.query("history", "--event", "e") == []
    shown = controller.run_tem("show", incident_id).stdout
    assert "cause=down events=20" in shown and "then record" not in shown
    assert "trumpet_blind{" not in fetch_http(address, "/metrics")[1]
    assert webhook.get_bodies("/block") == []


def test_full_table_is_a_blind_incident_of_its_event(processes):
    controller = Controller(processes, "--group-memory=4KB")
    start_paced_host(
        controller, frames=[build_udp_frame(f"10.1.{n >> 8}.{n & 255}") for n in range(600)]
    )
    controller.add_events(f"{HEARTBEAT}\nevent wide show count() per srcIP every 3s")
    [blind] = wait_until(lambda: get_blind_incidents(controller, "--event", "wide"))
    assert (blind["cause"], blind["host"], blind["events"]) == ("group_memory", "", 1)
    assert get_blind_incidents(controller, "--event", "beat") == []
    assert "the controller has used up --group-memory; 1 event" in controller.process.stdout


def test_short_outage_is_a_gap_and_no_incident(processes):
    controller = Controller(processes, "--json")
    monitor = start_host(controller, "a")
    controller.add_events(f"{HEARTBEAT}\nevent hourly when count() > 1e9 every 1h")
    wait_for_firings(controller, "beat", 0, is_complete)
    before_ms = time.time_ns() // MS
    monitor.stop()
    stopped_ms = time.time_ns() // MS
    start_host(controller, "a")
    sql = f"SELECT * FROM gaps WHERE cause = 'down' AND end_ms > {before_ms}"
    if time.time_ns() // MS - before_ms > 4000:
        pytest.skip("the monitor took too long to restart for a short gap")
    [gap] = wait_until(lambda: controller.query("sql", sql))
    assert (gap["host"], gap["events"], gap["event"]) == ("a", 2, None)
    assert gap["time_ms"] <= stopped_ms < gap["end_ms"]
    assert get_blind_incidents(controller) == []

    controller.process.stop()
    controller.options += ("--history-age=1s",)
    controller.start()
    wait_until(lambda: not controller.query("sql", f"{sql} AND time_ms = {gap['time_ms']}"))


def test_forgotten_host_releases_its_addresses(processes):
    controller = Controller(processes, "--json", "--deadline=500ms", "--forget-after=2s")
    monitor = start_host(controller, "b")
    # This host sends to the other, so its packets count only once that address has no owner.
    start_paced_host(controller, "a", "10.0.0.1", frames=[build_udp_frame(dst=ADDRESSES["b"])])
    controller.add_events("event few when count() < 1e6 per dstIP every 100ms")
    wait_for_firings(controller, "few", 0, lambda row: row["hosts"] == ["b"])
    monitor.kill()
    killed_ns = time.time_ns()
    controller.process.wait_for_text("host b has been down for --forget-after")
    assert [host["name"] for host in controller.query("hosts")] == ["a"]
    first = wait_for_firings(controller, "few", killed_ns)[0]
    assert first["hosts"] == ["a"] and is_complete(first)
    assert get_start_ns(first) > killed_ns + SECOND
    controller.process.kill()
    controller.start()
    assert [host["name"] for host in controller.query("hosts")] == ["a"]


def test_late_firings_arrive_once_while_another_group_fires(processes):
    controller = Controller(processes, "--json", "--deadline=500ms")
    with Relay(controller.address) as relay:
        start_host(controller, "a")
        start_host(controller, "b", relay)
        controller.add_events("event flood when count() > 0 per dstIP every 500ms")
        wait_for_firings(controller, "flood", 0, lambda row: row["hosts"] == ["b"])
        relay.is_dropping, outage_ns = True, time.time_ns()
        wait_for_firings(controller, "flood", outage_ns + SECOND, lambda row: row["hosts"] == ["a"])
        relay.is_dropping, restored_ns = False, time.time_ns()
        wait_for_firings(controller, "flood", restored_ns, lambda row: row["hosts"] == ["b"])

    firings = [row for row in controller.process.read_firings() if row["hosts"] == ["b"]]
    starts = sorted(map(get_start_ns, firings))
    assert starts == list(range(starts[0], starts[-1] + 1, 500 * MS))
    late = [row for row in firings if outage_ns < get_start_ns(row) <= outage_ns + SECOND]
    assert [row.get("partial") for row in late] == [True, True]


def test_control_loss_during_an_address_change_keeps_the_window(processes):
    controller = Controller(processes, "--json", "--deadline=30s")
    with Relay(controller.address) as relay:
        start_host(controller, "b", relay)
        controller.add_events(f"{HEARTBEAT}\nevent bill show count() as n per dstIP every 2s")
        wait_for_firings(controller, "beat", 0, lambda row: row["hosts"])
        window_ns = wait_for_next_window(2000)
        relay.is_dropping = True
        start_host(controller, "a")
        relay.is_dropping, restored_ns = False, time.time_ns()
        wait_for_firings(
            controller, "bill", restored_ns - 2 * SECOND, lambda row: "b" in row["hosts"]
        )

    rows = [row for row in controller.process.read_firings("bill") if row["hosts"] == ["b"]]
    rows = [row for row in rows if get_start_ns(row) >= window_ns]
    assert get_start_ns(rows[0]) == window_ns
    assert all(row["values"]["n"] > 150 for row in rows)  # 200, less any late packets
    assert controller.query("sql", "SELECT * FROM gaps WHERE cause <> 'drops'") == []


def test_second_host_with_the_same_name_is_refused_and_reported(processes):
    controller = Controller(processes)
    first = start_host(controller, "a")
    second = start_paced_monitor(processes, *controller.get_host_options("a", ADDRESSES["b"]))
    controller.process.wait_for_text("are both named 'a'; the second is refused")
    second.wait_for_text("another running host has that name")
    assert [host["owns"] for host in controller.query("hosts")] == [[ADDRESSES["a"]]]

    first.kill()
    wait_until(lambda: controller.query("hosts")[0]["owns"] == [ADDRESSES["b"]])


def test_adding_many_events_opens_no_incident(processes, scratch):
    controller = Controller(processes, "--json")
    start_host(controller, "a")
    start_host(controller, "b")
    events = (
        f"event e{n} where dstIP = 10.9.{n >> 8}.{n & 255} when count() > 9" for n in range(5000)
    )
    (scratch / "many.events").write_text("\n".join([HEARTBEAT, *events]))
    controller.run_tem("add", scratch / "many.events")
    wait_for_firings(controller, "beat", time.time_ns(), is_complete)
    controller.process.stop()
    assert controller.query("history") == []
