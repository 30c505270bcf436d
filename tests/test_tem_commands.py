"""tem's commands and its state directory, with no host."""

import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import stat
from contextlib import closing

import pytest

from support.captures import US, space_frames, write_pcap
from support.frames import UDP, build_ethernet, build_ip, build_udp_frame, build_vxlan
from support.programs import TEM, Controller, parse_json_lines, run_command, run_replay, run_tem

HEAVY = "event heavy when sum(volume) > 125KB per 5tuple"
SENDERS_TEMPLATE = "template culprit where dstIP = $dstIP when sum(volume) > 1KB per srcIP"
INSTALLING_EVENT = "event crowded when count() > 9 per dstIP then install culprit lasting 1s"


def get_event_names(controller):
    return [event["name"] for event in controller.query("list")]


def query_changes(controller, *arguments):
    return {line["name"]: line["change"] for line in controller.query(*arguments)}


def get_error_line(result):
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    return line


def test_every_command_shows_an_example():
    help_text = run_tem("--help").stdout
    command_names = "serve add remove list hosts watch check explain replay key forget shed"
    for command in command_names.split():
        assert f"\n  {command} " in help_text
        usage = run_tem(command, "--help").stdout
        assert f"  tem {command}" in usage.partition("Example")[2]
        assert "--state" in usage


def test_events_are_added_replaced_and_removed(controller, scratch):
    path = scratch / "two.events"
    path.write_text(f"{HEAVY}\nevent b10 show count()\nevent b9 show count()\n")
    assert query_changes(controller, "add", path) == dict.fromkeys(["heavy", "b10", "b9"], "added")
    assert get_event_names(controller) == ["b9", "b10", "heavy"]

    path.write_bytes(b"\xef\xbb\xbfEVENT heavy # same\r\n\tWHEN sum(volume) > 125KB per 5tuple\r\n")
    edited = query_changes(controller, "add", path, "-E", "event b9 show rate()")
    assert edited == {"heavy": "unchanged", "b9": "replaced"}
    assert "show rate()" in controller.run_tem("list").stdout

    assert query_changes(controller, "remove", "b9", "b9") == {"b9": "removed"}
    assert query_changes(controller, "add", "--prune", path) == {
        "heavy": "unchanged",
        "b10": "removed",
    }
    assert parse_json_lines(
        run_tem("list", "--json", env={"TEM_STATE": str(controller.state_directory)}).stdout
    )
    controller.process.stop()


def test_invalid_command_prints_one_error_line_and_changes_nothing(controller, scratch):
    controller.add_events(f"{HEAVY}\n{SENDERS_TEMPLATE}\n{INSTALLING_EVENT}")
    before = controller.query("list")
    invalid_path = scratch / "wrong.events"
    invalid_path.write_text("event fine show count()\nevent bad when sum(volme) > 1\n")
    for arguments, status, cause in [
        (["add", invalid_path], 2, "wrong.events:2:20: "),
        (["add", scratch / "absent"], 1, "No such file"),
        (["add", scratch], 1, "Is a directory"),
        (["add"], 2, "name a file"),
        (["add", "-E", "event a show count()", "-E", "event a show rate()"], 2, "also defined"),
        (["add", "-E", "event a when count() > 1 then install b lasting 1s"], 2, "no such templ"),
        (["add", "-E", SENDERS_TEMPLATE.replace("$dstIP", "$srcIP")], 2, "must have srcIP"),
        (["add", "--prune", "-E", "# nothing"], 2, "would remove all"),
        (["remove", "heavy", "absent"], 1, "no event `absent`"),
        (["remove", "culprit"], 2, "while `crowded` installs it"),
        (["remove"], 2, "name the events"),
        (["list", "heavy"], 2, "heavy"),
        (["forget", "nobody"], 1, "nobody"),
        (["history", "--since", "2027-02-30"], 2, "the month has no day 30"),
        (["shed", "lots"], 2, "neither auto nor a size"),
        (["key", "two\nlines"], 2, "name"),
    ]:
        assert cause in get_error_line(controller.run_tem(*arguments, status=status))
    assert [row["definition"] for row in controller.query("list")] == [
        row["definition"] for row in before
    ]
    controller.run_tem("remove", "culprit", "crowded")


def test_acknowledged_changes_survive_sigkill(controller):
    controller.add_events(
        "let near = {10.0.0.0/8}\nevent a where ip in near show count()\n" + HEAVY
    )
    controller.add_events(
        "let near = {10.1.0.0/16}\nevent b where ip in near show count()\n" + SENDERS_TEMPLATE
    )
    controller.add_events(HEAVY.replace("125KB", "1MB") + "\nevent gone show count()")
    controller.run_tem("remove", "gone")
    controller.run_tem("shed", "2KB")
    before, key = controller.query("list"), controller.key_path.read_bytes()

    controller.process.kill()
    assert "no controller is running" in get_error_line(controller.run_tem("list", status=1))
    controller.start()

    assert controller.query("list") == before
    assert controller.key_path.read_bytes() == key
    assert controller.query("shed") == [{"shed_bytes": 2000}]
    events = "let near = {10.0.0.0/8}\nevent a where ip in near show count()\n"
    events += "event b where ip in near show count()"
    assert query_changes(controller, "add", "-E", events) == {"a": "unchanged", "b": "replaced"}


def test_many_events_share_their_list_on_the_disk(controller, scratch):
    addresses = ", ".join(f"10.{n // 128}.{n % 128 * 2}.1" for n in range(2000))
    events = [f"event e{n} where srcIP in all and dstPort = {n} show count()" for n in range(2000)]
    path = scratch / "many.events"
    path.write_text("\n".join([f"let all = {{{addresses}}}", *events]))
    controller.run_tem("add", path)
    controller.process.stop()
    controller.start()
    assert len(get_event_names(controller)) == len(events)
    assert (controller.state_directory / "events.db").stat().st_size < 3 * path.stat().st_size


@pytest.mark.root
def test_full_disk_rejects_the_change_and_loses_nothing(processes, scratch):
    disk = scratch / "disk"
    disk.mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=6m,mode=700", "tmpfs", disk)
    try:
        controller = Controller(processes, state_directory=disk)
        controller.add_events(HEAVY)
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
        message = get_error_line(controller.run_tem("add", "-E", "event b show count()", status=1))
        assert "the disk is full" in message
        controller.process.kill()
        controller.start()
        assert get_event_names(controller) == ["heavy"]

        (disk / "filler").unlink()
        controller.add_events("event b show count()")
        assert get_event_names(controller) == ["b", "heavy"]
    finally:
        run_command("umount", "--lazy", disk)


def test_state_files_are_accessible_to_their_owner_only(processes, scratch):
    mask = os.umask(0)
    try:
        controller = Controller(processes, state_directory=scratch / ("deep" * 30) / "state")
        controller.run_tem("key", "web1", "-o", controller.state_directory / "web1.key")
    finally:
        os.umask(mask)
    paths = [controller.state_directory, *controller.state_directory.iterdir()]
    assert {"key", "socket", "events.db", "web1.key"} <= {path.name for path in paths}
    assert not [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_serve_reports_why_it_cannot_start(controller, scratch):
    def get_start_error(state_directory, listen="127.0.0.1:0", status=1):
        return get_error_line(
            run_tem("serve", "--state", state_directory, "--listen", listen, status=status)
        )

    assert "already running" in get_start_error(controller.state_directory)
    assert "Address already in use" in get_start_error(scratch / "other", controller.address)
    assert "not ADDR:PORT" in get_start_error(scratch / "other", "127.0.0.1:99999", status=2)
    assert "Not a directory" in get_start_error(controller.key_path)
    (scratch / "other").chmod(0o777)
    assert "anyone may write" in get_start_error(scratch / "other")

    controller.process.stop()
    database = controller.state_directory / "events.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 99")
    newer = database.read_bytes()
    assert "newer tem" in get_start_error(controller.state_directory)
    assert database.read_bytes() == newer
    database.write_text("not a database" * 100)
    assert "not a database" in get_start_error(controller.state_directory)


def test_idle_or_malformed_client_blocks_no_other(controller):
    with (
        socket.socket(socket.AF_UNIX) as idle_client,
        socket.socket(socket.AF_UNIX) as malformed_client,
    ):
        for client in (idle_client, malformed_client):
            client.connect(str(controller.state_directory / "socket"))
        malformed_client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        controller.add_events(HEAVY)
        controller.process.stop()


def test_watch_exits_on_sigint_also_while_it_reconnects(controller):
    connected, disconnected = controller.start_subscriber(), controller.start_subscriber()
    connected.stop(signal.SIGINT)
    controller.process.stop()
    disconnected.wait_for_text("has stopped; reconnecting")
    disconnected.stop(signal.SIGINT)
    assert "no controller is running" in controller.run_tem("watch", status=1).stderr


def test_check_and_explain_need_no_server(scratch):
    environment = {"TEM_STATE": str(scratch / "absent")}
    assert (
        "2 events"
        in run_tem("check", "-E", SENDERS_TEMPLATE, "-E", INSTALLING_EVENT, env=environment).stderr
    )
    result = run_tem("check", "-", input="event a when sum(volme) > 1", env=environment, status=2)
    assert "standard input:1:18:" in get_error_line(result)
    assert "did you mean `volume`?" in result.stderr

    events = "event total when sum(volume) > 1GB\nevent low when count() < 10"
    plans = parse_json_lines(run_tem("explain", "--json", "-E", events, env=environment).stdout)
    assert [plan["plan"] for plan in plans] == ["split", "every window"]
    assert "total: split\n  " in run_tem("explain", "-E", events).stdout


@pytest.mark.parametrize("value", ["count()", "count(payload > 0)", "sum(ttl) / 64"])
@pytest.mark.parametrize("vni", [0, 7])
def test_ownership_follows_each_packets_outer_addresses(scratch, vni, value):
    inner, rng = build_udp_frame("10.9.0.1", "10.0.1.1"), random.Random(1)
    local_frame, remote_frame = (
        build_ethernet(build_ip("192.0.2.1", endpoint, UDP, build_vxlan(vni, inner)))
        for endpoint in ("10.0.1.1", "10.0.2.1")
    )
    bursts = [
        [rng.choice((inner, local_frame, remote_frame))] * rng.choice((1, 9, 70)) for _ in range(99)
    ]
    frames = [frame for burst in bursts for frame in burst]
    web = write_pcap(scratch / "web.pcap", space_frames(frames, US))
    db = write_pcap(scratch / "db.pcap", space_frames([build_udp_frame(dst="10.0.1.2")]))
    event = f"event e show {value} as n every 1s"

    [firing] = run_replay(event, f"{web}@10.0.1.0/24", f"{db}@10.0.2.1", program=TEM)
    assert firing["values"]["n"] == len(frames) - frames.count(remote_frame)


def test_replay_names_hosts_and_counts_a_shared_packet_once(scratch):
    shared, local_frame = (
        build_udp_frame("10.0.1.1", "10.0.2.1"),
        build_udp_frame("192.0.2.1", "10.0.1.1", volume=50),
    )
    (scratch / "x@y").mkdir()
    web = write_pcap(scratch / "web.pcap", space_frames([shared, local_frame]))
    db = write_pcap(scratch / "db.pcap", space_frames([shared]))
    same_name_capture = write_pcap(
        scratch / "x@y/db.pcap", space_frames([build_udp_frame("192.0.2.1", "192.0.2.2")])
    )
    event = "event all show sum(volume) as bytes"

    [firing] = run_replay(
        event, f"{web}@10.0.1.0/24", f"{db}@10.0.2.1,10.0.2.2", same_name_capture, program=TEM
    )
    assert firing["values"] == {"bytes": 250}
    assert sorted(firing["hosts"]) == ["db", "host3", "web"]
    assert not run_tem("replay", "--quiet", "-E", event, web).stderr

    assert "10.0.1" in get_error_line(run_tem("replay", "-E", event, f"{web}@10.0.1", status=2))
    assert "No such file" in get_error_line(
        run_tem("replay", "-E", event, f"{web}x@10.0.1.1", status=1)
    )
    piped = run_tem("replay", "--json", "-E", event, "--", "-@10.0.1.1", input=web.read_bytes())
    assert json.loads(piped.stdout)["hosts"] == ["stdin"]
