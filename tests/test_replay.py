"""`tpm replay` on each capture format, and its errors for invalid input."""

import bz2
import gzip
import lzma
import os
import pty
import resource
import signal
import subprocess
from pathlib import Path
from struct import pack

import pytest

from support.captures import (
    MS,
    SECOND,
    START_NS,
    build_erf,
    build_erf_record,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
    space_frames,
)
from support.encapsulations import ENCAPSULATIONS, NULL, RAW
from support.frames import UDP, build_ethernet, build_ip, build_udp, build_udp_frame
from support.programs import (
    TEM,
    TPM,
    get_start_ns,
    parse_json_lines,
    run_command,
    run_replay,
    run_tpm,
)

COUNT = "event e show count() as n"
RECORDS = space_frames([build_udp_frame(dst_port=port) for port in range(6)], 4 * MS)
WINDOWS = [(0, 3), (10, 2), (20, 1)]
RECORD_SIZE = 16 + len(RECORDS[0][1])


def compress_zstd(data):
    return subprocess.check_output(["zstd"], input=data)


def summarize_windows(firings):
    """Returns (ms from START_NS, count) for each firing, followed by "partial" if it is."""
    return [
        (
            (get_start_ns(firing) - START_NS) // MS,
            firing["values"]["n"],
            *["partial"] * ("partial" in firing),
        )
        for firing in firings
    ]


@pytest.fixture
def write_file(tmp_path):
    def write(data, name=None):
        path = tmp_path / (name or f"{len(os.listdir(tmp_path))}.cap")
        path.write_bytes(data)
        return path

    return write


def replay_counts(*arguments, **options):
    result = run_tpm("replay", "--json", "-E", COUNT, *arguments, **options)
    return summarize_windows(parse_json_lines(result.stdout)), result.stderr


def build_extended_pcap(records):
    header = pack("<IHHIIII", 0xA1B2CD34, 2, 4, 0, 0, 65535, 1)
    return header + b"".join(
        pack("<IIII8x", time // SECOND, time % SECOND // 1000, len(frame), len(frame)) + frame
        for time, frame in records
    )


FORMATS = {
    "microseconds": build_pcap(RECORDS, nanoseconds=False),
    "big_endian": build_pcap(RECORDS, byte_order=">"),
    "extended": build_extended_pcap(RECORDS),
    "checksum_bits_in_link_type": build_pcap(RECORDS, link_type=0x24000001),
    "sections_in_two_orders": build_pcapng(RECORDS[:2], byte_order=">") + build_pcapng(RECORDS[2:]),
    "joined_by_cat": build_pcap(RECORDS[:1])
    + build_pcap(RECORDS[1:2], byte_order=">", nanoseconds=False)
    + build_pcapng(RECORDS[2:4])
    + build_pcap(RECORDS[4:]),
    "gzip_with_padding": gzip.compress(build_pcap(RECORDS)) + bytes(512),
    "zstd_after_skippable_frame": pack("<III", 0x184D2A50, 4, 0)
    + compress_zstd(build_pcapng(RECORDS)),
    "xz": lzma.compress(build_pcap(RECORDS)),
    "bzip2": bz2.compress(build_pcapng(RECORDS)),
    "erf_with_metadata": build_erf_record(bytes(8), START_NS, record_type=27) + build_erf(RECORDS),
    "erf_in_gzip": gzip.compress(build_erf(RECORDS)),
}


@pytest.mark.parametrize("capture_format", FORMATS)
def test_every_format_reads_the_same_from_a_file_and_a_pipe(capture_format, write_file):
    assert replay_counts(write_file(FORMATS[capture_format]))[0] == WINDOWS
    piped, stderr = replay_counts("-q", "-", input=FORMATS[capture_format])
    assert (piped, stderr) == (WINDOWS, "")


def test_json_output_and_summary(write_file):
    frame = build_udp_frame("10.5.0.1", "10.0.128.7", 40312, 80, volume=1305)
    capture = write_file(build_pcap(space_frames([frame] * 100, 1000, START_NS + 10 * MS)))
    result = run_tpm(
        "replay", "--json", "-E", "event heavy when sum(volume) > 125KB per 5tuple", capture
    )
    assert result.stdout == (
        '{"event":"heavy","time":"2023-11-14T22:13:20.010Z","interval_ms":10,"group":'
        '{"srcIP":"10.5.0.1","dstIP":"10.0.128.7","srcPort":40312,"dstPort":80,"protocol":17},'
        '"values":{"sum(volume)":130500}}\n'
    )
    assert result.stderr == (
        "Replayed 99us of traffic from 2023-11-14T22:13:20.010Z.\n"
        "Measured 100 of 100 packets.\n1 firing.\n"
    )


def test_table_output(write_file):
    events = "event size show sum(volume) per 5tuple"
    lines = run_tpm("replay", "-E", events, write_file(build_pcap(RECORDS[:1]))).stdout.splitlines()
    assert lines[0].startswith("TIME") and len(lines) == 2
    assert lines[1].index("udp 10.0.0.1:1000 > 10.0.0.2") == lines[0].index("GROUP")
    assert "sum(volume)=100" in lines[1]


def test_capture_without_packets(write_file):
    windows, stderr = replay_counts(write_file(build_pcap([])))
    assert windows == [] and "Measured 0 of 0 packets." in stderr


@pytest.mark.parametrize(
    "command", [(TPM, "replay", "-qE", COUNT), (TEM, "replay", "-qE", COUNT), (TPM, "flows")]
)
def test_capture_without_a_measurable_frame_fails_with_the_reason(command):
    arp, encrypted = (
        build_ethernet(bytes(28), (), 0x0806),
        build_ethernet(b"\x0c" + bytes(50), (), 0x88E5),
    )
    captures = {
        "6 of an unknown link type (127)": build_pcap(RECORDS, link_type=127),
        "6 cut off before the end of the IP header": build_pcap(RECORDS, snap_length=20),
        "2 not IP": build_pcap(space_frames([arp, encrypted])),
    }
    for reason, capture in captures.items():
        stderr = run_command(*command, "-", input=capture, status=1).stderr
        assert stderr.endswith(f"no frame could be measured: {reason}\n")
    run_command(*command, "-", input=build_pcap(space_frames([arp])))


def test_simple_packet_block_uses_the_adjacent_timestamp():
    simple = build_pcapng_block(3, pack("<I", len(RECORDS[0][1])) + RECORDS[0][1])
    header = build_pcapng([])
    capture = header + simple + build_pcapng(RECORDS).removeprefix(header) + simple
    assert replay_counts("-", input=capture)[0] == [(0, 4), (10, 2), (20, 2)]


def test_files_are_merged_by_time(write_file):
    files = [
        write_file(gzip.compress(build_pcapng(RECORDS[2::3]))),
        "-",
        write_file(build_pcap([])),
        write_file(build_pcap(RECORDS[::3])),
    ]
    windows, stderr = replay_counts(*files, input=build_pcap(RECORDS[1::3]))
    assert windows == WINDOWS and "later than" not in stderr


def test_more_rotated_files_than_descriptors(write_file):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    files = [
        write_file(build_pcap([record]))
        for record in space_frames([build_udp_frame()] * 200, MS // 10)
    ]
    assert replay_counts(*reversed(files), preexec_fn=limit_descriptors)[0] == [(0, 100), (10, 100)]


def test_time_that_steps_back_loses_no_packet(write_file):
    times = [0, 25 * MS, 3 * MS, -3600 * SECOND, 31 * MS]
    windows, stderr = replay_counts(
        write_file(build_pcap([(START_NS + time, build_udp_frame()) for time in times]))
    )
    assert windows == [(0, 1), (10, 0), (20, 3, "partial"), (30, 1)]
    assert "2 counted later than their timestamps" in stderr


def test_empty_windows_are_skipped_unless_an_event_tests_them(write_file):
    long_gap_capture = write_file(build_pcap(space_frames([build_udp_frame()] * 2, 10**9 * SECOND)))
    events = """event a when count() > 0 every 1ms
                event b when count() > prev(count()) per 5tuple keep 1s every 1ms"""
    assert [firing["event"] for firing in run_replay(events, long_gap_capture)] == ["a", "b"] * 2
    day_gap_capture = write_file(build_pcap(space_frames([build_udp_frame()] * 2, 86400 * SECOND)))
    assert len(run_replay("event silent when count() = 0 every 1h", day_gap_capture)) == 23


@pytest.mark.parametrize("build_capture", [build_pcap, build_pcapng])
@pytest.mark.parametrize("missing_bytes", [1, RECORD_SIZE - 3])
def test_truncated_file_ends_in_a_partial_window_and_a_warning(
    build_capture, missing_bytes, write_file
):
    path = write_file(build_capture(RECORDS[:5])[:-missing_bytes])
    windows, stderr = replay_counts(path)
    assert windows == [(0, 3), (10, 1, "partial")]
    assert f"warning: {path} is cut off at offset {len(build_capture(RECORDS[:4]))};" in stderr


def test_other_files_continue_after_a_truncated_one(write_file):
    windows, _ = replay_counts(
        write_file(build_pcap(RECORDS[:2])[:-1]), write_file(build_pcap(RECORDS))
    )
    assert windows == [(0, 4, "partial"), *WINDOWS[1:]]


CORRUPTIONS = {
    "claims to hold 2000000000 bytes": (build_pcap, pack("<IIII", 1, 1, 2 * 10**9, 60)),
    "zeros stand in place of a packet": (build_pcap, bytes(4096)),
    "impossible timestamp": (build_pcap, pack("<IIII4x", 2**32 - 1, 2**32 - 1, 4, 4)),
    "claims to be of 13 bytes": (build_pcapng, pack("<III", 6, 13, 0)),
    "two sizes differ": (build_pcapng, pack("<II20xI", 6, 32, 36)),
    "interface 3, which was not described": (build_pcapng, build_pcapng_block(6, pack("<I16x", 3))),
    "overruns its block": (build_pcapng, build_pcapng_block(6, pack("<12xII", 9, 9))),
    "after 2262": (build_pcapng, build_pcapng_block(6, pack("<4xI12x", 2**32 - 1))),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_file_reports_earlier_results_then_offset_and_cause(cause, write_file):
    build_capture, corruption = CORRUPTIONS[cause]
    valid_prefix = build_capture(RECORDS[:4])
    path = write_file(valid_prefix + corruption + build_capture(RECORDS[4:])[24:])
    windows, stderr = replay_counts(path, status=1)
    assert windows == [(0, 3), (10, 1, "partial")]
    assert f"{path} is damaged at offset {len(valid_prefix)}: " in stderr.splitlines()[-1]
    assert cause in stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"event e show count()\n", "is not a pcap, pcapng or ERF capture"),
        (gzip.compress(b"some text"), "is not a pcap, pcapng or ERF capture"),
        (b"12345678\n" * 9000, "is not a pcap, pcapng or ERF capture"),
        (lzma.compress(build_pcap(RECORDS))[:-40], "is cut off before any of it can be read"),
    ],
    ids=["empty", "text", "gzipped_text", "long_text", "cut_xz"],
)
def test_invalid_capture_stops_the_replay_before_any_result(content, message, write_file):
    path = write_file(content)
    assert replay_counts(write_file(build_pcap(RECORDS)), path, status=1) == (
        [],
        f"tpm: {path} {message}\n",
    )


def test_missing_file_and_directory_are_errors(tmp_path):
    assert "No such file" in replay_counts(tmp_path / "absent", status=1)[1]
    assert "is a directory" in replay_counts(tmp_path, status=1)[1]
    assert "No such file" in run_tpm("replay", "-e", tmp_path / "absent", "-", status=1).stderr
    assert "\x1b" not in replay_counts(tmp_path / "\x1b[2J", status=1)[1]


def test_filter_applies_to_each_link_type():
    encapsulations = [
        ENCAPSULATIONS[name] for name in ("ethernet", "raw", "null_darwin", "sll2", "nflog", "erf")
    ]
    records = [
        (
            START_NS,
            encapsulation.encapsulate(
                build_ip("2001:db8::1", "2001:db8::2", UDP, build_udp(index, port))
            ),
            index,
        )
        for index, encapsulation in enumerate(encapsulations)
        for port in (53, 54, 55)
    ]
    capture = build_pcapng(
        records, link_types=[encapsulation.link_type for encapsulation in encapsulations]
    )
    windows, stderr = replay_counts("--filter", "udp port 53", "-", input=capture)
    assert windows == [(0, 6)] and "passed 6 and left out 12" in stderr


def test_invalid_or_incompatible_filter_is_an_error():
    packet = build_udp_frame()[14:]
    assert (
        "syntax error"
        in replay_counts("--filter", "port and", "-", input=build_pcap([]), status=2)[1]
    )
    loopback = build_pcap([(START_NS, pack("<I", 2) + packet)], link_type=NULL)
    assert "is wrong" in replay_counts("--filter", "vlan 5", "-", input=loopback, status=2)[1]
    mixed = build_pcapng([RECORDS[1], (START_NS + 4 * MS, packet, 1)], link_types=(1, RAW))
    windows, stderr = replay_counts("--filter", "not vlan", "-", input=mixed, status=1)
    assert windows == [(0, 1, "partial")] and "goes on with a link type" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.pcap"], "give events with -e FILE or -E TEXT"),
        (["-E", COUNT], "name a capture"),
        (["-E", COUNT, "-", "-"], "only once"),
        (["-E", COUNT, "--jsno", "-"], "unknown option '--jsno'"),
        (["-E", COUNT, "--tunnels", "maybe", "-"], "not on, off or a number"),
        (["-E", COUNT, "--tunnels", "9", "-"], "a number from 0 to 8"),
        (["-E", COUNT, "--tunnel-port", "4800", "-"], "is not TYPE=PORT"),
        (["-E", COUNT, "--tunnel-port", "vxlan=65536", "-"], "not a port from 1 to 65535"),
        (["-E", COUNT, "--tunnel-port", "geneve=4789", "-"], "cannot carry both vxlan and geneve"),
        (["-E", COUNT, "--burst-packets", "-1", "-"], "not a whole number"),
        (["-", "-E"], "-E needs a value"),
        (["-E", COUNT, "-E", COUNT, "-"], "-E#2: 'e' is already defined in -E"),
        (["-E", "event e show sum(volme)", "-"], "-E:1:18: "),
    ],
)
def test_usage_error(arguments, message):
    result = run_tpm("replay", *arguments, status=2)
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_events_come_from_files_texts_and_standard_input(write_file):
    event_path = write_file(b"\xef\xbb\xbfEVENT a\r\n\tSHOW count()\r\n\tEVERY 1 s\r\n")
    capture = write_file(build_pcap(RECORDS[:1]))
    arguments = ["-e", event_path, "-e", "-", "-E", "event c show count()", "--json", capture]
    result = run_tpm("replay", *arguments, input="event b show count()")
    assert sorted(firing["event"] for firing in parse_json_lines(result.stdout)) == ["a", "b", "c"]
    assert "is not UTF-8 text" in run_tpm("replay", "-e", capture, event_path, status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_event_file_error_names_the_encoding(encoding, write_file):
    assert (
        "is in UTF-16"
        in run_tpm("replay", "-e", write_file(COUNT.encode(encoding)), "-", status=2).stderr
    )


@pytest.mark.parametrize("program", [TPM, TEM])
def test_template_may_be_in_any_file(program, write_file):
    event = write_file(b"event big when count() > 0 per dstIP then install senders lasting 1s")
    template = write_file(b"template senders where dstIP = $dstIP when count() > 0 per srcIP")
    for first, second in ((event, template), (template, event)):
        arguments = ["replay", "--json", "-e", first, "-e", second, "-"]
        firings = parse_json_lines(
            run_command(program, *arguments, input=build_pcap(RECORDS)).stdout
        )
        assert any(firing["event"].startswith("senders") for firing in firings)


def test_host_prefixes_may_be_separated_by_newlines(write_file):
    owner, other = (
        write_file(build_pcap(RECORDS), "a.pcap"),
        write_file(build_pcap(RECORDS), "b.pcap"),
    )
    operand = f"{owner}@::1\r\n\r\n10.0.0.2\r\n"
    result = run_command(TEM, "replay", "--json", "-E", COUNT, operand, other)
    assert summarize_windows(parse_json_lines(result.stdout)) == WINDOWS


def test_every_command_has_help_with_an_example():
    listing = run_tpm("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    for command in (line.split()[0] for line in listing.splitlines()):
        assert f"tpm {command}" in run_tpm(command, "--help").stdout.split("Example:")[1]
    assert "unknown command 'replya'" in run_tpm("replya", status=2).stderr


def test_full_disk_is_an_error_and_a_closed_pipe_is_not(write_file):
    long_gap_capture = write_file(build_pcap(space_frames([build_udp_frame()] * 2, 10**9 * SECOND)))
    command = ["-o", "pipefail", "-c"]
    arguments = [TPM, "replay", "--json", "-E", COUNT, long_gap_capture]
    assert (
        "No space left"
        in run_command("bash", *command, '"$@" >/dev/full', "-", *arguments, status=1).stderr
    )
    result = run_command("bash", *command, '"$@" | head -n 1', "-", *arguments)
    assert (len(parse_json_lines(result.stdout)), result.stderr) == (1, "")


def test_pipe_input_streams_results_and_sigint_flushes_the_rest(processes):
    process = processes.start(TPM, "replay", "--json", "-E", COUNT, "-", stdin=subprocess.PIPE)
    process.popen.stdin.write(build_pcap(RECORDS))
    process.popen.stdin.flush()
    process.wait_until(lambda: len(process.read_firings()) == 2)
    process.stop(signal.SIGINT, status=-signal.SIGINT)
    assert summarize_windows(process.read_firings()) == [*WINDOWS[:2], (20, 1, "partial")]
    assert "Measured 6 of 6" in process.stderr


def test_memory_does_not_grow_with_the_capture(processes):
    process = processes.start(TPM, "replay", "--json", "-E", COUNT, "-", stdin=subprocess.PIPE)

    def measure_peak_rss(first, second_count):
        for second in range(first, first + second_count):
            frames = [build_udp_frame(volume=1500)] * 1000
            process.popen.stdin.write(
                build_pcap(space_frames(frames, start=START_NS + second * SECOND))
            )
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    initial_peak = measure_peak_rss(0, 5)
    assert measure_peak_rss(5, 100) - initial_peak < 30e6  # of 150 MB read
    process.popen.stdin.close()
    assert "Measured 105,000 of 105,000" in process.wait().stderr


def test_long_replay_shows_progress_only_on_a_terminal(write_file):
    block = build_pcap([(START_NS, build_udp_frame(volume=60000))] * 20)
    capture = write_file(block + block[24:] * 99)
    master_fd, slave_fd = pty.openpty()
    subprocess.run([TPM, "replay", "--json", "-E", COUNT, capture], stderr=slave_fd, check=True)
    shown = os.read(master_fd, 4096).decode()
    os.close(master_fd)
    os.close(slave_fd)
    assert "\r[" in shown and "%" in shown and "\r\x1b[K" in shown
    assert "\r" not in replay_counts(capture)[1]


@pytest.mark.parametrize("link_type", [12, 14, 101, 228])
def test_filter_works_for_every_raw_ip_link_type(link_type, write_file):
    records = [(time, frame[14:]) for time, frame in RECORDS]
    result = run_tpm(
        "replay",
        "-E",
        COUNT,
        "--filter",
        "dst port 3",
        write_file(build_pcap(records, link_type=link_type)),
    )
    assert "Measured 1 of " in result.stderr


def test_events_that_share_their_rows_fire_as_each_does_alone(write_file):
    clauses = [
        "when sum(volume) > 50 per dstPort",
        "when sum(volume) > 80 per dstPort",
        "show prev(sum(volume)) per dstPort",
        "when sum(volume) > 50 per dstPort every 20ms",
        "when sum(volume) > 50 per srcPort",
        "where dstPort = 1..2 when sum(volume) > 50 per dstPort",
        "when max(volume) > 20 per dstPort",
    ]
    events = [f"event e{n} {text}\n" for n, text in enumerate(clauses)]
    capture = write_file(
        build_pcap(space_frames([build_udp_frame(dst_port=n * n % 5) for n in range(100)], MS))
    )

    def replay_events(text):
        return parse_json_lines(run_tpm("replay", "--json", "-E", text, capture).stdout)

    combined_firings = replay_events("".join(events))
    for n, event in enumerate(events):
        assert (
            [firing for firing in combined_firings if firing["event"] == f"e{n}"]
            == replay_events(event)
            != []
        )
