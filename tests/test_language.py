"""Named values, lists from files, `every all`, warnings, units in tables, and CSV."""

import csv
import io
import re
import signal

import pytest

from support.captures import MS, SECOND, START_NS, US, write_pcap
from support.frames import build_udp_frame
from support.programs import (
    TEM,
    TPM,
    get_start_ns,
    make_eal_arguments,
    parse_json_lines,
    run_command,
    run_replay,
    run_tem,
    run_tpm,
)

both_replays = pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])
SOURCES = ["10.0.1.1", "10.0.2.7", "10.0.3.1", "192.0.2.9"]


@pytest.fixture
def capture(tmp_path):
    """One packet of 1,000 bytes from each of SOURCES, one second apart."""
    records = [
        (START_NS + 500 * MS + index * SECOND, build_udp_frame(source, volume=1000))
        for index, source in enumerate(SOURCES)
    ]
    return write_pcap(tmp_path / "traffic.pcap", records)


def get_check_error(text, **options):
    return run_tem("check", "-E", text, status=2, **options).stderr


# Named values


def test_named_values_replace_numbers_and_durations(capture):
    events = """
        let limit = 7.9 kbps  let window = 1s  let first = 1  let same-limit = limit
        let service = 2000
        event e where dstPort = service when rate(volume) > same-limit show count() * service as n
          per srcIP top first by count() every window"""
    firings = run_replay(events, capture)
    assert [(f["interval_ms"], f["values"]["n"]) for f in firings] == [(1000, 2000)] * 4
    assert run_replay(events.replace("7.9", "8"), capture) == []


def test_definition_has_the_value_of_a_name(controller):
    text = "let limit = {} let long = 5m event e when rate(volume) > limit hold long"
    controller.add_events(text.format("10Mbps"))
    assert "1 event replaced" in controller.add_events(text.format("20Mbps")).stderr
    [event] = controller.query("list")
    assert event["definition"] == "event e when rate(volume) > 20Mbps hold 5m"


def test_minutes_and_days(capture):
    [firing] = run_replay("event e show count(), 2d / 1s as day_seconds every 5m", capture)
    assert (firing["interval_ms"], firing["values"]["day_seconds"]) == (300_000, 172_800)


@pytest.mark.parametrize("word", ["all", "file", "label", "summary", "m", "d"])
def test_new_keywords_are_still_names(word, capture):
    events = f"""let {word} = {{10.0.2.0/24}}
        event {word} where srcIP in {word} when count() > 0 show count() as {word} every 1h
          then notify {word}"""
    [firing] = run_replay(events, capture)
    assert (firing["event"], firing["values"][word]) == (word, 1)


@pytest.mark.parametrize(
    "text, message",
    [
        ("let a = 5ms event e when count() > a", "`count()` is a count but `a` is a time"),
        ("let a = 5ms event e where port = a show count()", "`a` is 5ms, which is not a value"),
        ("let a = 5ms let a = {1} event e show count() every a", "expected a duration"),
        ("let a = 80..90 event e when count() > a", "unknown name `a`"),
        ("let a = 2 * 5ms", "not an expression"),
        ("event e when count() > 5M", "did you mean `MB`, `Mbps`, `Mpps` or `min`?"),
        ("event e show prev(count()) every all", "does not go with `prev`"),
        ("event e show count() per srcIP every all keep 1s", "does not go with `keep`"),
        ("template t show count() every all", "does not go with `template`"),
        ("let a = file(nets.txt)", "expected a path in quotes"),
        ('let a = file("nets.txt)', "no closing"),
        ('let a = file("missing.txt")', "-E:1:9: cannot open missing.txt"),
        ('let a = file(".")', "is not a regular file"),
    ],
)
def test_error_names_the_cause(text, message, tmp_path):
    assert message in get_check_error(text, cwd=tmp_path)


# Lists from files

LIST_EVENT = 'let nets = file("nets.txt")\nevent e where srcIP in nets show count() per srcIP'


def write_list_event(directory, content, event=LIST_EVENT):
    directory.mkdir(exist_ok=True)
    (directory / "nets.txt").write_bytes(content)
    (directory / "list.events").write_text(event)
    return directory / "list.events"


def replay_sources(event_path, capture, program=TPM):
    output = run_command(program, "replay", "--json", "-e", event_path, capture).stdout
    return [firing["group"]["srcIP"] for firing in parse_json_lines(output)]


@pytest.mark.parametrize(
    "content",
    [
        b"10.0.1.0/24\n10.0.2.7\n",
        b"\xef\xbb\xbf10.0.1.0/24\r\n\r\n10.0.2.7",
        b"10.0.1.0/24\r10.0.2.7\r",
        b"# racks\n  10.0.1.0/24 # caf\xe9\n\t10.0.2.5..10.0.2.9\n2001:db8::/32\n",
        b"10.0.1.0/24, 10.0.2.7,\n,,\n",
        b'"10.0.1.0/24";""\r\n" 10.0.2.7 ";\r\n',
        b"10.0.1.0/24\xc2\xa0\n10.0.2.7 10.0.2.7\n",
    ],
    ids=["plain", "windows", "cr", "comments", "commas", "spreadsheet", "pasted"],
)
def test_list_file_is_read_as_people_save_it(content, capture, tmp_path):
    assert replay_sources(write_list_event(tmp_path / "events", content), capture) == SOURCES[:2]


@both_replays
def test_file_in_a_filter(program, capture, tmp_path):
    event = 'event e where srcIP not in FILE ("nets.txt") and port > 1 show count() per srcIP'
    path = write_list_event(tmp_path / "events", b'"10.0.1.0/24"\n10.0.2.7', event)
    assert replay_sources(path, capture, program) == SOURCES[2:]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"prefix\n10.0.0.0/8", "nets.txt:1:1: expected a value, found `prefix`; start a heading"),
        (b"10.0.0.0/8\n\n10.0.1.300", "nets.txt:3:1: `10.0.1.300` is not an IP address"),
        (b"10.0.0.0/8\n80", "nets.txt:2:1: `80` is not an address or a prefix"),
        (b'10.0.0.0/8\n"10.1.0.0/16 lab"', "nets.txt:2:14: expected one value between the quotes"),
        (b"10.0.0.0/8}\nevent x show count()", "nets.txt:1:11: expected a comma, a space or"),
        ("10.0.0.0/8".encode("utf-16"), "nets.txt:1:1: the file is in UTF-16"),
    ],
)
def test_error_in_a_list_file_names_its_line(content, message, tmp_path):
    assert message in run_tem("check", write_list_event(tmp_path, content), status=2).stderr


def test_empty_list_file_warns(tmp_path):
    result = run_tem("check", write_list_event(tmp_path, b"# none\n"))
    assert "nets.txt has no values" in result.stderr


def test_controller_stores_the_values_of_a_list_file(controller, tmp_path):
    path = write_list_event(tmp_path, b"10.0.1.0/24")
    controller.run_tem("add", path)
    controller.process.stop()
    (tmp_path / "nets.txt").unlink()
    controller.start()
    inline_event = LIST_EVENT.replace('file("nets.txt")', "{10.0.1.0/24}")
    assert "1 event unchanged" in controller.add_events(inline_event).stderr
    write_list_event(tmp_path, b"10.0.1.0/24 10.0.9.0/24")
    assert "1 event replaced" in controller.run_tem("add", path).stderr


def test_reload_reads_a_list_file_again(processes, tmp_path):
    event = 'event e where srcIP in file("nets.txt") show count() every 100ms'
    path = write_list_event(tmp_path, b"10.0.1.0/24", event)
    monitor = processes.start(
        TPM, "run", "-e", path, "--json", "--", *make_eal_arguments("net_null0")
    )
    monitor.wait_until(monitor.read_firings, "the first report")
    write_list_event(tmp_path, b"10.0.1.0/33", event)
    monitor.popen.send_signal(signal.SIGHUP)
    monitor.wait_for_text("nets.txt:1:1: the prefix length in `10.0.1.0/33`")


# every all


@both_replays
def test_every_all_is_one_window_over_the_capture(program, capture):
    events = """event total show count(), rate(volume) every all
        event above when rate(volume) > 2.6kbps per srcIP every all
        event below when rate(volume) > 2.7kbps per srcIP every all
        event absent where port = 1 when count() = 0 every all"""
    firings = run_replay(events, capture, program=program)
    assert [f["event"] for f in firings] == ["total", *["above"] * 4, "absent"]
    assert {(get_start_ns(f), f["interval_ms"], "partial" in f) for f in firings} == {
        (START_NS + 500 * MS, 3001, False)
    }
    assert firings[0]["values"] == {"count()": 4, "rate(volume)": pytest.approx(4000 / 3.001)}


@both_replays
def test_incident_of_every_all_closes_with_the_capture(program, capture):
    output = run_command(program, "replay", "-E", "event e when count() > 3 every all", capture)
    _, opening, closing = output.stdout.splitlines()
    assert re.match(r"2023-11-14T22:13:20.500Z +#1 open", opening)
    assert re.match(r"2023-11-14T22:13:23.501Z +#1 closed .* 1 firing in 3s", closing)


@both_replays
def test_rate_of_every_all_excludes_no_group_early(program, tmp_path):
    records = [(START_NS + port * US, build_udp_frame(src_port=port)) for port in range(2000)]
    capture = write_pcap(tmp_path / "traffic.pcap", records)
    events = "event e when rate() > 1kpps and distinct(srcPort) > 0 per dstIP every all"
    [firing] = run_replay(events, capture, program=program)
    assert firing["values"] == {"rate()": 1e6, "distinct(srcPort)": 2000}


def test_every_all_is_refused_live(controller):
    text, message = "event e show count() every all", "`every all`, which is only for a replay"
    assert message in controller.run_tem("add", "-E", text, status=2).stderr
    assert controller.query("list") == []
    assert (
        message
        in run_tpm("run", "-E", text, "--", *make_eal_arguments("net_null0"), status=2).stderr
    )


# Warnings


def test_time_compared_with_a_bare_number_warns(controller, capture):
    text = "event e when p99(rtt) > 50"
    expected = (
        "warning: -E:1:25: `p99(rtt)` is a time and `50` has no unit, so it means 50 seconds; "
        "write `50ms` or `50s`"
    )
    for result in (
        run_tem("check", "-E", text),
        controller.add_events(text),
        run_tpm("replay", "-E", text, capture),
        run_tem("replay", "-E", text, capture),
    ):
        assert result.stderr.count(expected) == 1
    assert (
        "write `50ms` or `0.05s`" in run_tem("check", "-E", "event e show count(0.05 < iat)").stderr
    )


def test_unambiguous_times_do_not_warn():
    text = "event e when p99(rtt) > 50ms and min(iat) > 0 and max(rtt) > 2 * avg(rtt)"
    assert "warning" not in run_tem("check", "-E", text).stderr


# Tables


@pytest.mark.parametrize(
    "value, expected",
    [
        ("max(iat)", "6.1ms"),
        ("sum(iat) + 993.7ms", "1s"),
        ("sum(iat) + 90s", "1.5min"),
        ("min(iat) - 7ms", "-900us"),
        ("max(rtt)", "null"),
        ("sum(volume)", "1.5KB"),
        ("sum(volume) + 998.1KB", "1MB"),
        ("rate(volume)", "1.2Mbps"),
        ("rate()", "200pps"),
        ("rate(syn)", "0pps"),
        ("avg(volume > 200)", "50%"),
        ("sum(volume * (volume < 200)) / overall(sum(volume))", "10.9%"),
        ("count() / distinct(srcIP)", "2"),
        ("8 * rate(volume)", "1200000"),
        ("count() + 1234565", "1234567"),
    ],
)
def test_table_shows_units(value, expected, tmp_path):
    records = [
        (START_NS, build_udp_frame(volume=164)),
        (START_NS + 6100 * US, build_udp_frame(volume=1336)),
    ]
    capture = write_pcap(tmp_path / "traffic.pcap", records)
    output = run_tpm("replay", "-E", f"event e show {value} as v", capture).stdout
    assert output.splitlines()[1].endswith(f"  v={expected}")


def test_columns_do_not_shift(tmp_path):
    """The widest event, group and values come last, after the output has been flushed."""
    records = [(START_NS + index * MS, build_udp_frame(src_port=1)) for index in range(1500)]
    wide_frame = build_udp_frame("192.168.100.200", "192.168.100.201", 50000, 50001, volume=1234)
    records += [(START_NS + 2 * SECOND, wide_frame)] * 200
    events = """event a show rate(volume), count(), sum(volume) per 5tuple every 1ms
        event long_event_name where port = 50000 when count() > 0"""
    capture = write_pcap(tmp_path / "traffic.pcap", records)
    lines = run_tem("replay", "-E", events, capture).stdout.splitlines()
    assert len(lines) == 1 + 1501 + 2
    words = ("udp", "rate(", "count(", "sum(", " on ")
    assert len({tuple(map(line.index, words)) for line in lines if " report " in line}) == 1


# CSV


def replay_csv(events, *arguments, program=TPM):
    output = run_command(program, "replay", "--csv", "-E", events, *arguments).stdout
    return list(csv.DictReader(io.StringIO(output, newline="")))


@both_replays
def test_csv_has_the_firings_of_json(program, capture):
    events = """event flows show count() as n, avg(iat), count(port in {1, 2}) per 5tuple every 1s
        event big when rate(volume) / 3 > 0 show count() as n per srcIP/24, dscp, srcMAC every 2s
        event total show sum(volume) every all"""
    firings = run_replay(events, capture, program=program)
    rows = replay_csv(events, capture, program=program)
    assert len(rows) == len(firings) == 4 + 4 + 1
    for row, firing in zip(rows, firings, strict=True):
        expected = {name: firing[name] for name in ("time", "interval_ms", "event")}
        expected |= {"vlan": 0, "vni": 0} if firing["event"] == "flows" else {}
        expected |= firing["group"] | firing["values"] | {"partial": "false"}
        expected |= {"hosts": "traffic"} if program == TEM else {}
        assert {name: cell for name, cell in row.items() if cell} == {
            name: str(value) for name, value in expected.items() if value is not None
        }


def test_csv_has_a_header_without_firings(capture):
    output = run_tpm("replay", "--csv", "-E", "event e when count() > 9 per dstIP", capture).stdout
    assert output == "time,interval_ms,event,dstIP,count(),partial\n"


def test_csv_column_names_are_distinct_and_no_formulas(capture):
    events = "event e show -count(), count() as time, count() as srcIP per srcIP every all"
    row = replay_csv(events, capture)[0]
    assert (row["'-count()"], row["values.time"], row["values.srcIP"]) == ("-1", "1", "1")


def test_csv_puts_a_template_instance_in_the_columns_of_its_template(capture):
    events = """event e when count() > 0 per dstIP every 1s hold 9s then install t lasting 9s
        template t show count(dstIP = $dstIP) per srcIP every 1s"""
    rows = [row for row in replay_csv(events, capture) if row["event"] == "t.1"]
    assert [(row["srcIP"], row["count(dstIP = $dstIP)"]) for row in rows] == [
        (source, "1") for source in SOURCES[1:]
    ]


def test_csv_keeps_an_attribute_as_text(capture, tmp_path):
    inventory = tmp_path / "inventory.csv"
    inventory.write_text('prefix,team\n10.0.1.0/24,"=1+1"\n10.0.2.0/24,"a,""b"""\n')
    rows = replay_csv(
        "event e show count() per src.team every all", capture, "--inventory", inventory
    )
    assert [row["src.team"] for row in rows] == ["", "'=1+1", 'a,"b"']
