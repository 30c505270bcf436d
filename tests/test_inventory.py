"""The inventory's file, and attributes in firings, filters, keys, the history and metrics."""

import json
import signal
import time

import pytest

from support.captures import space_frames, write_pcap
from support.frames import (
    ACK,
    SYN,
    TCP,
    UDP,
    build_ethernet,
    build_ip,
    build_tcp,
    build_udp_frame,
    build_vxlan,
)
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import TEM, TIMEOUT_SECONDS, TPM, Controller, run_replay, run_tem, run_tpm
from support.web import fetch_http, find_free_address

BOTH_REPLAYS = pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])
CLEAN_FILE = """prefix,service,tenant
10.0.0.0/8,,acme
10.0.0.0/24,checkout,
10.0.0.1,"web, ""blue\"\"",zoë
"""
EXPECTED_ATTRIBUTES = {
    "src.service": 'web, "blue"',
    "src.tenant": "zoë",
    "dst.service": "checkout",
    "dst.tenant": "acme",
}


def write_inventory(directory, contents):
    """Replaces the file atomically, so that a reload never reads half of it."""
    temporary_path = directory / "inventory.tmp"
    temporary_path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return temporary_path.rename(directory / "inventory.csv")


def write_capture(directory, frames):
    return write_pcap(directory / "web.pcap", space_frames(frames))


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN_FILE,
        "\ufeff" + CLEAN_FILE.replace("\n", "\r\n"),
        CLEAN_FILE.replace("\n", "\r").rstrip(),
        "Networks, 2027\n\n" + CLEAN_FILE.replace("\n", ",,\n") + ",,,,\n",
        CLEAN_FILE + '# a "comment\n\ufeff' + CLEAN_FILE,
        'sep=;\nTenant ; "PREFIX";Service\nacme;10.0.0.0/8\n; 10.0.0.0/24\xa0;checkout\n'
        'zoë;10.0.0.1/32;\n;10.0.0.1;"web, ""blue"""\n',
        "prefix\tservice\ttenant\n10.0.0.0/8\t\tacme\n10.0.0.0/24\tcheckout\t\n"
        '10.0.0.1\t"web, ""blue"""\tzoë\n',
    ],
    ids=["clean", "bom_crlf", "cr", "title", "concatenated", "semicolons", "tabs"],
)
def test_file_is_read_as_spreadsheets_save_it(scratch, contents):
    capture = write_capture(scratch, [build_udp_frame()])
    inventory = write_inventory(scratch, contents)
    [firing] = run_replay("event e show count() per 5tuple", "--inventory", inventory, capture)
    assert firing["attributes"] == EXPECTED_ATTRIBUTES


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        ("", ":1: no header has a column named `prefix`"),
        ("prefix,a,A\n", ":1: two columns are named `a`"),
        ("prefix,Größe\n", ":1: the column name `Größe`"),
        ("prefix," + ",".join(f"a{i}" for i in range(33)), ":1: an inventory has at most 32"),
        ('prefix,a\r\n\r\n::1,"x\r\ny"\r\n10.0.0.300,b\r\n', ":5: `10.0.0.300` is not an IP"),
        ("prefix,a\n10.0.0.1/24,b\n", ":2: `10.0.0.1/24` has bits set beyond its prefix"),
        ("prefix,a\ntcp,b\n", ":2: `tcp` is not an address or a prefix"),
        ("prefix,a\n,b\n", ":2: the row has no prefix"),
        ("prefix,a\n::1,b,c\n", ":2: `c` is in column 3, which has no name"),
        ("prefix,a\n::1,b\n::1/128,c\n", ":3: the a of ::1/128 is `c` here and `b`"),
        ("prefix,vni\n::1,16777216\n", ":2: the vni `16777216`"),
        ('prefix,a\n::1,"b\n::2,c\n', ":2: a quotation mark is not closed"),
        ("prefix,a\n::1," + "x" * 1001, ":2: the a `xxx"),
        ("prefix,a\n::1,zoë\n".encode("latin-1"), ":2: the a `zo\\xeb` is not UTF-8"),
        ("prefix,a\n".encode("utf-16"), " is UTF-16"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_wrong_row_names_its_line(scratch, contents, expected_message):
    capture = write_capture(scratch, [build_udp_frame()])
    inventory = write_inventory(scratch, contents)
    options = ["--inventory", inventory, "-E", "event e show count()", capture]
    assert f"{inventory}{expected_message}" in run_tpm("replay", *options, status=2).stderr


@BOTH_REPLAYS
def test_firing_has_the_attributes_of_its_group(scratch, program):
    capture = write_capture(scratch, [build_udp_frame()])
    inventory = write_inventory(scratch, CLEAN_FILE)
    events = """event address show count() per dstIP
                event subnet show count() per srcIP/16
                event no_address show count() per dstPort"""
    firings = run_replay(events, "--inventory", inventory, capture, program=program)
    assert [firing.get("attributes") for firing in firings] == [
        {"dst.service": "checkout", "dst.tenant": "acme"},
        {"src.tenant": "acme"},
        None,
    ]


def test_wrong_row_in_a_reload_changes_nothing(processes, scratch):
    inventory = write_inventory(scratch, "prefix,service\n10.0.0.2,old\n")
    event = "event e show count() per dstIP every 100ms"
    monitor = start_paced_monitor(processes, "--json", "--inventory", inventory, "-E", event)

    def read_services():
        return [firing["attributes"]["dst.service"] for firing in monitor.read_firings()]

    monitor.wait_until(read_services)
    write_inventory(scratch, "prefix,service\n10.0.0.2,wrong\n10.0.0.3/8,wrong\n")
    monitor.popen.send_signal(signal.SIGHUP)
    monitor.wait_for_text("inventory.csv:3: ")
    firing_count = len(read_services())
    monitor.wait_until(lambda: len(read_services()) > firing_count + 3)
    write_inventory(scratch, "prefix,service\n10.0.0.2,new\n")
    monitor.popen.send_signal(signal.SIGHUP)
    monitor.wait_until(lambda: "new" in read_services())
    monitor.stop()
    assert set(read_services()) == {"old", "new"}


def test_attributes_reach_the_history_and_outlive_a_restart(processes, scratch, database):
    inventory = write_inventory(scratch, CLEAN_FILE)
    controller = Controller(processes, "--inventory", inventory, *database)
    monitor = start_paced_host(controller)
    controller.add_events("event e when count() > 0 per 5tuple every 100ms hold 1h")
    [incident] = monitor.wait_until(
        lambda: [row for row in controller.query("history") if row["kind"] == "firing"]
    )
    assert incident["attributes"] == EXPECTED_ATTRIBUTES
    assert "dst.service=checkout" in controller.run_tem("show", incident["incident"]).stdout

    monitor.stop()
    controller.process.stop()
    controller.start()
    controller.run_tem("remove", "e")
    sql = "SELECT attributes_json FROM incidents WHERE blind = 0 AND closed_ms IS NOT NULL"
    [row] = controller.process.wait_until(lambda: controller.query("sql", sql))
    assert json.loads(row["attributes_json"]) == EXPECTED_ATTRIBUTES


def get_counts(firings, event):
    return [
        (*firing["group"].values(), *firing["values"].values())
        for firing in firings
        if firing["event"] == event
    ]


@BOTH_REPLAYS
def test_attributes_filter_and_group_packets(scratch, program):
    tunnelled = build_vxlan(7, build_udp_frame(dst="10.0.0.2"))
    frames = [build_udp_frame(dst=dst) for dst in ("10.0.0.2", "10.0.0.3", "10.1.0.1", "11.0.0.1")]
    frames.append(build_ethernet(build_ip("192.0.2.1", "192.0.2.2", UDP, tunnelled)))
    inventory = write_inventory(
        scratch,
        """prefix,vni,Service,Cost Center
        10.0.0.0/8,,,sales
        10.0.0.0/24,,web,
        10.0.0.0/24,7.0,guest,
        10.0.0.3,,api,""",
    )
    events = """event groups show count() per DST.Service, dst.cost_center
                event pattern where dst.service in {"w?b", "a*"} show count()
                event negated where dst.service != "web" show count()
                event unnamed where dst.service = null show count() per dstIP
                event measures show count(dst.service = "web" and src.service = "web"),
                                    distinct(dst.service)"""
    capture = write_capture(scratch, frames)
    firings = run_replay(events, "--inventory", inventory, capture, program=program)
    assert list(firings[0]["group"]) == ["dst.service", "dst.cost_center"]
    assert get_counts(firings, "groups") == [
        (None, None, 1),
        (None, "sales", 1),
        ("api", "sales", 1),
        ("guest", "sales", 1),
        ("web", "sales", 1),
    ]
    assert get_counts(firings, "pattern") == get_counts(firings, "negated") == [(2,)]
    assert get_counts(firings, "unnamed") == [("10.1.0.1", 1), ("11.0.0.1", 1)]
    assert get_counts(firings, "measures") == [(1, 4)]


@BOTH_REPLAYS
def test_client_and_server_follow_the_handshake(scratch, program):
    """The client has the lower port here."""
    frames = [
        build_ethernet(build_ip("10.0.0.1", "10.0.0.2", TCP, build_tcp(80, 9000, flags=SYN))),
        build_ethernet(
            build_ip("10.0.0.2", "10.0.0.1", TCP, build_tcp(9000, 80, ack=1, flags=SYN | ACK))
        ),
    ]
    inventory = write_inventory(scratch, CLEAN_FILE)
    events = """event named where server.tenant = "acme"
                  show count(), max(handshake_time) per client.tenant, server.service
                event addressed show count() per serverIP"""
    capture = write_capture(scratch, frames)
    firings = run_replay(events, "--inventory", inventory, capture, program=program)
    assert get_counts(firings, "named") == [("zoë", "checkout", 2, 0.001)]
    assert firings[1]["attributes"] == {"server.service": "checkout", "server.tenant": "acme"}


@BOTH_REPLAYS
def test_template_takes_an_attribute(scratch, program):
    frames = [build_udp_frame(src=src) for src in ("10.0.0.1", "10.0.0.1", "10.0.0.9")] * 10
    events = """event busy when count() > 5 per src.service then install detail lasting 1s
                template detail where src.service = $src.service show count() per srcIP"""
    inventory = write_inventory(scratch, CLEAN_FILE)
    capture = write_capture(scratch, frames)
    firings = run_replay(events, "--inventory", inventory, capture, program=program)
    details = [firing for firing in firings if firing["event"].startswith("detail")]
    assert {firing["group"]["srcIP"] for firing in details} == {"10.0.0.1"}


@pytest.mark.parametrize(
    ("events", "expected_message"),
    [
        ("event e show count() per dst.cost-center", "`dst.cost-center` is no attribute"),
        ("event e where dst.service = web show count()", 'as in dst.service = "web"'),
        ("event e show count() per " + ",".join(f"src.a{i}" for i in range(9)), "at most 8"),
        (
            "event e when count() > 1 per src.a then install t lasting 1s "
            "template t where src.a = $src.b show count()",
            "`e` must have src.b in its `per`",
        ),
    ],
    ids=["name", "quotes", "key_count", "parameter"],
)
def test_wrong_use_of_an_attribute_is_refused(events, expected_message):
    assert expected_message in run_tem("check", "-E", events, status=2).stderr


def test_recording_has_only_the_flows_of_its_attribute(scratch):
    destinations = ["10.0.0.2", "10.0.0.3", "10.0.0.2", "10.0.0.4", "10.0.0.1", "11.0.0.1"]
    frames = [build_udp_frame("192.0.2.1", dst) for dst in destinations]
    inventory = write_inventory(scratch, CLEAN_FILE)
    event = "event e when count() > 3 per dst.service then record"
    run_replay(
        event, "--inventory", inventory, "--recordings", scratch, write_capture(scratch, frames)
    )
    [recording] = scratch.glob("*.pcapng")
    firings = run_replay("event e show count() per dstIP", recording)
    assert get_counts(firings, "e") == [("10.0.0.2", 2), ("10.0.0.3", 1), ("10.0.0.4", 1)]


def test_unknown_attribute_is_warned_of(processes, scratch):
    inventory = write_inventory(scratch, CLEAN_FILE)
    event = "event e show count() per src.tenant, dst.servcie"
    warning = "`e` reads dst.servcie, which is null for every address"
    capture = write_capture(scratch, [build_udp_frame()])
    for run_program in (run_tpm, run_tem):
        assert (
            warning in run_program("replay", "--inventory", inventory, "-E", event, capture).stderr
        )
    controller = Controller(processes, "--inventory", inventory)
    assert warning in controller.add_events(event).stderr
    assert "null" not in controller.add_events(event.replace("servcie", "service")).stderr


def test_attributes_label_metrics(processes, scratch):
    inventory = write_inventory(scratch, 'prefix,service,ip\n10.0.0.2,"a""b",c\n')
    address = find_free_address()
    event = "event e show count() as packets per dstIP, dst.service every 100ms"
    monitor = start_paced_monitor(
        processes, "--inventory", inventory, "--http", address, "-E", event
    )
    labels = 'dst_ip="10.0.0.2",dst_service="a\\"b",dst_ip_attribute="c"}'
    monitor.wait_until(lambda: "dst_service" in fetch_http(address, "/metrics")[1])
    assert labels in fetch_http(address, "/metrics")[1]


def test_fleet_miscounts_no_packet_while_the_file_changes(processes, scratch):
    inventory = write_inventory(scratch, "prefix,generation\n10.0.0.0/8,0\n")
    controller = Controller(processes, "--inventory", inventory)
    for index in (1, 2):
        address = f"10.0.{index}.1"
        start_paced_host(controller, f"h{index}", address, [build_udp_frame(dst=address)])
    subscriber = controller.start_subscriber()
    controller.add_events(
        """event named show count() per dst.generation every 200ms
           event total show count() every 200ms"""
    )

    def read_complete(event):
        return [firing for firing in subscriber.read_firings(event) if not firing.get("partial")]

    generation = 0
    while len({firing["group"]["dst.generation"] for firing in read_complete("named")}) < 4:
        assert generation < 100 * TIMEOUT_SECONDS
        generation += 1
        write_inventory(scratch, f"prefix,generation\n10.0.0.0/8,{generation}\n")
        controller.process.popen.send_signal(signal.SIGHUP)
        time.sleep(0.01)
    subscriber.wait_until(
        lambda: read_complete("named")[-1]["group"]["dst.generation"] == str(generation)
    )

    named = read_complete("named")
    assert len({firing["time"] for firing in named}) == len(named)
    subscriber.wait_until(lambda: read_complete("total")[-1]["time"] >= named[-1]["time"])
    totals = {firing["time"]: firing["values"] for firing in read_complete("total")}
    compared = [firing for firing in named if firing["time"] in totals]
    assert compared and all(firing["values"] == totals[firing["time"]] for firing in compared)
