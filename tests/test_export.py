"""--export to files and IPFIX collectors, and `tpm flows`. integration/test_kafka.py has Kafka."""

import csv
import json
import os
import random
import signal
import socket
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from support.captures import MS, SECOND, START_NS, US, space_frames, write_pcap
from support.exports import (
    Flow,
    Packet,
    count_vector_packets,
    decode_vectors,
    split_ipfix_messages,
    sum_flow_records,
)
from support.frames import (
    ACK,
    FIN,
    PSH,
    RST,
    TCP,
    UDP,
    TcpConnection,
    build_ethernet,
    build_ip,
    build_tcp,
    build_udp,
    build_udp_frame,
    build_vxlan,
)
from support.paced_monitor import start_paced_monitor
from support.programs import (
    TIMEOUT_SECONDS,
    TPM,
    find_free_port,
    make_eal_arguments,
    parse_json_lines,
    run_command,
    run_replay,
    run_tem,
    run_tpm,
    wait_until,
)
from support.web import fetch_http, find_free_address

TEMPLATE_SET_IDS = (2, 3)
REFERENCE_EVENT = """event flows per 5tuple every {} show count() as packets, sum(volume) as bytes,
    count(is_lost) as lost, avg(rtt) as rtt, avg(gap) as gap_mean, p99(gap) as gap_p99"""


def build_connection_frames(rng, index):
    client, server = rng.choice([("10.0.0.1", "10.0.1.2"), ("2001:db8::1", "2001:db8:f::2")])
    connection = TcpConnection((client, 30000 + index % 150), (server, rng.choice((80, 50000))))
    frames = connection.build_handshake()
    for _ in range(rng.choice((1, 3, 60))):
        frames.append(connection.server.send(rng.randrange(2, 1400)))
        frames += frames[-1:] * (rng.random() < 0.1)
        frames += [connection.client.send()] * (rng.random() < 0.6)
    if rng.random() < 0.7:
        frames += [connection.client.send(flags=FIN | ACK), connection.server.send(flags=FIN | ACK)]
    return frames


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """Interleaved TCP connections, of which some reuse a 5-tuple, and UDP. It lasts about 40 s."""
    rng, records = random.Random(1), []
    for index in range(200):
        start_ns = START_NS + index * 200 * MS + index
        records += space_frames(build_connection_frames(rng, index), 7 * MS + US, start_ns)
        records.append((start_ns + 1, build_udp_frame(src_port=index + 1, volume=100 + index)))
    return write_pcap(tmp_path_factory.mktemp("export") / "mixed.pcap", sorted(records))


@pytest.fixture(scope="module")
def expected_flows(capture):
    """Each flow's values over the whole capture, by the event engine."""
    firings = run_replay(REFERENCE_EVENT.format("1h"), capture)
    return [{"flow": firing["group"], **firing["values"]} for firing in firings]


def export_flows(capture, *options):
    return parse_json_lines(run_tpm("replay", "--export=flows=file:-", *options, capture).stdout)


def index_rows(rows):
    return {(row.get("time"), *row["flow"].values()): row for row in rows}


# tpm flows


@pytest.mark.parametrize("interval", [None, "250ms"])
@pytest.mark.parametrize("condition", [None, "srcPort = 80", "payload > 700", "rtt > 1ms"])
def test_listing_equals_the_event_engine(capture, interval, condition):
    event = REFERENCE_EVENT.format(interval or "1h") + (f" where {condition}" if condition else "")
    expected = index_rows(
        {"time": interval and firing["time"], "flow": firing["group"], **firing["values"]}
        for firing in run_replay(event, capture)
    )
    options = [f"--every={interval}"] * bool(interval) + [f"--where={condition}"] * bool(condition)
    rows = index_rows(parse_json_lines(run_tpm("flows", "--json", *options, capture).stdout))
    assert rows.keys() == expected.keys() and len(rows) > 50
    for name in ("packets", "bytes", "lost", "rtt", "gap_mean", "gap_p99"):
        values = {key: row[name] for key, row in rows.items()}
        assert values == pytest.approx({key: row[name] for key, row in expected.items()}), name


@pytest.fixture
def short_capture(tmp_path):
    """A connection to a high port, with a frame every 10 ms, and then one datagram."""
    connection = TcpConnection(("10.0.0.1", 1000), ("10.0.0.2", 9000))
    frames = [*connection.build_handshake(), *[connection.server.send(500, PSH | ACK)] * 2]
    frames += [connection.client.send(flags=FIN | ACK), connection.server.send(flags=FIN | ACK)]
    return write_pcap(tmp_path / "short.pcap", space_frames([*frames, build_udp_frame()], 10 * MS))


def test_listing_has_start_duration_and_flags(short_capture):
    lines = run_tpm("flows", "--csv", "--sort=start", short_capture).stdout.splitlines()
    assert lines[0].endswith(",gap_p99,partial,start,duration,flags")
    assert [(row["start"], row["duration"], row["flags"]) for row in csv.DictReader(lines)] == [
        ("2023-11-14T22:13:20.000Z", "0.05", "FSA"),
        ("2023-11-14T22:13:20.010Z", "0.05", "FSPA"),
        ("2023-11-14T22:13:20.070Z", "0", ""),
    ]
    table = run_tpm("flows", "--top=1", short_capture).stdout.splitlines()
    assert table[0].split()[-3:] == ["START", "DURATION", "FLAGS"]
    assert table[1].split()[-3:] == ["2023-11-14T22:13:20.010Z", "50ms", "FSPA"]


def test_conversation_goes_from_the_client_and_sums_both_directions(short_capture):
    tcp, udp = parse_json_lines(run_tpm("flows", "--json", "--conversations", short_capture).stdout)
    assert list(tcp.pop("flow").values()) == ["10.0.0.1", "10.0.0.2", 1000, 9000, TCP]
    assert tcp == pytest.approx(
        {"packets": 7, "bytes": 1280, "rate": 1280 / 0.06, "lost": 1, "rtt": 0.02, "flags": "FSPA"}
        | {"reverse_packets": 4, "reverse_bytes": 1160}
        | {"start": "2023-11-14T22:13:20.000Z", "duration": 0.06}
    )
    assert (udp["flow"]["srcPort"], udp["reverse_packets"], udp["rate"]) == (1000, 0, None)


def test_listing_is_partial_when_its_memory_is_full(capture):
    rows = parse_json_lines(run_tpm("flows", "--json", "--group-memory=16KiB", capture).stdout)
    assert 0 < len(rows) < 100 and all(row["partial"] for row in rows)


# Flow records


@pytest.mark.parametrize(
    "options, reasons",
    [
        ([], {"closed", "idle", "shutdown"}),
        (["--active-timeout=100ms", "--idle-timeout=200ms"], {"active"}),
        (["--flow-memory=64KiB", "--idle-timeout=1h"], {"evicted"}),
    ],
)
def test_flow_records_add_up_to_the_capture(capture, expected_flows, options, reasons):
    records = export_flows(capture, *options)
    for member in ("packets", "bytes", "lost"):
        assert sum_flow_records(records, member) == sum_flow_records(expected_flows, member)
    assert reasons <= {record["end_reason"] for record in records}


def test_flow_record_has_both_directions(short_capture):
    assert export_flows(short_capture, "--export-where=protocol = tcp") == [
        {
            "flow": {"srcIP": "10.0.0.1", "dstIP": "10.0.0.2", "srcPort": 1000, "dstPort": 9000}
            | {"protocol": TCP},
            **{"start": "2023-11-14T22:13:20.000Z", "duration": 0.06, "end_reason": "closed"},
            **{"packets": 3, "bytes": 120, "lost": 0, "rtt": 0.01, "flags": "FSA"},
            "reverse": {"packets": 4, "bytes": 1160, "lost": 1, "rtt": 0.01, "flags": "FSPA"},
        }
    ]


def test_timeouts_split_a_flow(tmp_path):
    seconds = [*range(0, 70, 7), 85, 101, 86400 * 365]
    records = [(START_NS + second * SECOND, build_udp_frame()) for second in seconds]
    assert [
        (record["packets"], record["duration"], record["end_reason"])
        for record in export_flows(write_pcap(tmp_path / "slow.pcap", records))
    ] == [(9, 56, "active"), (1, 0, "idle"), (1, 0, "idle"), (1, 0, "idle"), (1, 0, "shutdown")]


def test_reused_5tuple_starts_a_new_record(tmp_path):
    frames = []
    for seqs in ((1, 2), (7000, 8000)):
        connection = TcpConnection(seqs=seqs)
        frames += [*connection.build_handshake(), connection.client.send(flags=RST)]
    records = export_flows(write_pcap(tmp_path / "reuse.pcap", space_frames(frames)))
    assert [(record["packets"], record["flags"]) for record in records] == [(3, "SRA")] * 2


def test_flow_record_has_the_inventorys_attributes(short_capture, tmp_path):
    inventory, path = tmp_path / "inventory.csv", tmp_path / "flows.ipfix"
    inventory.write_text("prefix,service,tenant\n10.0.0.0/24,,acme\n10.0.0.2,checkout,\n")
    options = ["--inventory", inventory, f"--export=flows=ipfix+file:{path}"]
    expected = {"src.tenant": "acme", "dst.service": "checkout", "dst.tenant": "acme"}
    records = export_flows(short_capture, *options)
    assert [record["attributes"] for record in records] == [expected] * 2
    assert path.read_bytes().count(json.dumps(expected, separators=(",", ":")).encode()) == 2
    assert read_ipfix_fields(path, "packets")["packets"] == ["3", "4", "1"]


# IPFIX


def read_ipfix_fields(path, *fields):
    """Returns, for each field, its values in all records, as tshark decodes them."""
    arguments = [f"-ecflow.{field}" for field in fields] + ["-e_ws.expert.message"]
    values = defaultdict(list)
    for line in run_command("tshark", "-r", path, "-Tjson", *arguments).stdout.split("\0"):
        for frame in json.loads(line):
            for name, items in frame["_source"]["layers"].items():
                values[name.removeprefix("cflow.")] += items
    assert "_ws.expert.message" not in values
    return values


def test_tshark_decodes_an_ipfix_file(capture, expected_flows, tmp_path):
    path = tmp_path / "flows.ipfix"
    record_count = len(export_flows(capture, f"--export=flows=ipfix+file:{path}"))
    values = read_ipfix_fields(path, "packets", "octets", "protocol")
    assert len(values["protocol"]) == record_count
    assert sum(map(int, values["packets"])) == sum(flow["packets"] for flow in expected_flows)
    assert sum(map(int, values["octets"])) == sum(flow["bytes"] for flow in expected_flows)


def test_ipfix_has_the_vlan_and_the_vni(tmp_path):
    inner = build_udp_frame(volume=200)
    frames = [build_ethernet(build_ip("10.9.0.1", "10.9.0.2", UDP, build_vxlan(77, inner)))]
    capture = write_pcap(
        tmp_path / "tags.pcap", space_frames([*frames, build_udp_frame(vlans=[5])])
    )
    path = tmp_path / "flows.ipfix"
    records = export_flows(capture, f"--export=flows=ipfix+file:{path}")
    assert [(r["flow"].get("vni"), r["flow"].get("vlan")) for r in records] == [
        (77, None),
        (None, 5),
    ]
    values = read_ipfix_fields(path, "vlanid", "layer2_segment_id")
    assert values["vlanid"] == ["0", "5"]
    assert [int(value, 0) for value in values["layer2_segment_id"]] == [1 << 56 | 77, 0]


def get_udp_backlog(port):
    """Returns the bytes that wait in the loopback socket on `port`, or None if there is none."""
    for fields in map(str.split, Path("/proc/net/udp").read_text().splitlines()):
        if fields[1] == f"0100007F:{port:04X}":
            return int(fields[4].split(":")[1], 16)
    return None


def test_nfcapd_totals_equal_the_captures(processes, scratch, capture, expected_flows):
    port, directory = find_free_port(), scratch / "nfcapd"
    directory.mkdir()
    collector = processes.start(
        "nfcapd", "-4", "-b", "127.0.0.1", "-p", port, "-B", 4 << 20, "-w", directory
    )
    collector.wait_until(lambda: get_udp_backlog(port) is not None, "nfcapd to bind")
    run_tpm("replay", f"--export=flows=ipfix+udp://127.0.0.1:{port}", capture)
    collector.wait_until(lambda: get_udp_backlog(port) == 0, "nfcapd to read every datagram")
    collector.stop(signal.SIGINT)
    assert "Sequence Errors: 0, Bad Packets: 0" in collector.stdout + collector.stderr

    columns = "fmt:%sa %sp %da %dp %ipkt %ibyt %opkt %obyt"
    packets, octets = Counter(), Counter()
    output = run_command("nfdump", "-R", directory, "-qN6", "-o", columns).stdout
    for src, src_port, dst, dst_port, *counts in map(str.split, output.splitlines()):
        source, destination = (src, int(src_port)), (dst, int(dst_port))
        for totals, (forward, reverse) in ((packets, counts[::2]), (octets, counts[1::2])):
            totals[*source, *destination] += int(forward)
            totals[*destination, *source] += int(reverse)
    assert +packets == sum_flow_records(expected_flows)
    assert +octets == sum_flow_records(expected_flows, "bytes")


def test_udp_repeats_the_templates_and_never_fragments(capture):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as collector:
        collector.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        collector.bind(("127.0.0.1", 0))
        url = f"ipfix+udp://127.0.0.1:{collector.getsockname()[1]}"
        options = ["--ipfix-refresh=5s", "--export-where=dstPort = 2000", "--idle-timeout=1h"]
        run_tpm("replay", f"--export=flows={url}", *options, "--active-timeout=20s", capture)
        collector.setblocking(False)
        datagrams = []
        with pytest.raises(BlockingIOError):
            while True:
                datagrams.append(collector.recv(65535))
    set_ids = [split_ipfix_messages(datagram)[0][1] for datagram in datagrams]
    assert set_ids[0] in TEMPLATE_SET_IDS and sum(i in TEMPLATE_SET_IDS for i in set_ids) >= 4
    assert 1100 < max(map(len, datagrams)) <= 1232


def test_tcp_starts_a_new_session_after_the_collector_restarts(processes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_SECONDS)
        url = f"ipfix+tcp://127.0.0.1:{listener.getsockname()[1]}"
        start_paced_monitor(processes, f"--export=flows={url}", "--active-timeout=100ms")
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.settimeout(TIMEOUT_SECONDS)
                data = b""
                while len(messages := split_ipfix_messages(data)) < 4:
                    data += connection.recv(65535)
            assert messages[0][1] in TEMPLATE_SET_IDS and messages[0][0] == messages[1][0] == 0
            path = tmp_path / "session.ipfix"
            path.write_bytes(b"".join(message for *_, message in messages[:3]))
            assert len(read_ipfix_fields(path, "protocol")["protocol"]) == messages[3][0]


@pytest.mark.parametrize("scheme", ["udp", "tcp"])
def test_replay_fails_without_a_collector(capture, scheme):
    socket_type = socket.SOCK_DGRAM if scheme == "udp" else socket.SOCK_STREAM
    with socket.socket(socket.AF_INET, socket_type) as reserved:
        reserved.bind(("127.0.0.1", 0))
        if scheme == "udp":  # it then takes datagrams only from itself
            reserved.connect(reserved.getsockname())
        url = f"ipfix+{scheme}://127.0.0.1:{reserved.getsockname()[1]}"
        result = run_tpm("replay", f"--export=flows={url}", capture, status=1)
    assert f"cannot export flows to {url}: Connection refused" in result.stderr


# Vectors


@pytest.mark.parametrize("seed", range(3))
def test_vectors_have_every_packets_fields_in_order(tmp_path, seed):
    rng, records, expected, time_ns = random.Random(seed), [], defaultdict(list), START_NS
    for _ in range(3000):
        src, dst = rng.choice([("10.0.0.1", "255.0.0.2"), ("2001:db8::1", "ff02::ffff:2")])
        flow = Flow(src, dst, rng.randrange(3), 65535, *rng.choice([(TCP, 0), (UDP, 4095)]), 0)
        is_ipv4, has_tcp, data = "." in src, flow.protocol == TCP, bytes(rng.choice((0, 9, 1400)))
        seq, ack, window, ip_id, flags, ttl, traffic_class = (
            rng.choice((0, 1, 2**bits - 1, rng.getrandbits(bits)))
            for bits in (32, 32, 16, 16, 8, 8, 8)
        )
        ports = flow.src_port, flow.dst_port
        body = (
            build_tcp(*ports, data, seq, ack, flags, window) if has_tcp else build_udp(*ports, data)
        )
        options = bytes(4 * rng.randrange(2))  # a header with options takes the scalar parser
        packet = build_ip(
            src, dst, flow.protocol, body, ttl, *divmod(traffic_class, 4), options, ip_id
        )
        time_ns += rng.choice((0, 1, 200, 3 * MS, -US if seed == 2 else 0))
        records.append((time_ns, build_ethernet(packet, [flow.vlan] * bool(flow.vlan))))
        expected[flow].append(
            Packet(
                *(time_ns, len(packet), seq * has_tcp, ack * has_tcp, window * has_tcp),
                *(ip_id * is_ipv4, flags * has_tcp, len(packet) - len(data)),
                *(ttl, traffic_class, has_tcp),
            )
        )
    path = tmp_path / "vectors"
    run_tpm("replay", f"--export=vectors=file:{path}", write_pcap(tmp_path / "in.pcap", records))
    vectors, lost_count = decode_vectors(path.read_bytes())
    actual = defaultdict(list)
    for flow, packets in vectors:
        actual[flow] += packets
        assert packets[-1].time_ns - packets[0].time_ns <= 1100 * MS
    assert (actual, lost_count) == (expected, 0)


def test_export_where_narrows_vectors_by_a_packets_variables(capture, expected_flows, tmp_path):
    path = tmp_path / "vectors"
    run_tpm("replay", f"--export=vectors=file:{path}", "--export-where=is_lost", capture)
    assert count_vector_packets(path.read_bytes()) == sum(f["lost"] for f in expected_flows) > 0


def test_replay_ends_quietly_when_its_pipe_closes(capture):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [TPM, "replay", "-q", "--export=vectors=file:-", capture]
    result = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (0, b"")


# Live traffic


def test_two_cores_export_one_record_for_a_connection(processes, scratch):
    connection = TcpConnection()
    frames = [[connection.client.send(100) for _ in range(300)], [connection.server.send()] * 200]
    devices = [
        f"net_pcap{index},rx_pcap={write_pcap(scratch / f'{index}.pcap', space_frames(part))}"
        for index, part in enumerate(frames)
    ]
    address, vectors = find_free_address(), scratch / "vectors"
    monitor = processes.start(
        *(TPM, "run", "--export=flows=file:-", f"--export=vectors=file:{vectors}", "--name=web1"),
        *("--core-memory=16MB", "--idle-timeout=1h", "--active-timeout=1h", "--http", address),
        *("--", *make_eal_arguments(*devices, lcores="0-1")),
    )
    sample = f'trumpet_export_records_total{{kind="vectors",url="file:{vectors}"}} 500\n'
    monitor.wait_until(lambda: sample in fetch_http(address, "/metrics")[1], "all vectors")
    [record] = monitor.stop().read_firings()
    assert (record["packets"], record["reverse"]["packets"], record["monitor"]) == (
        300,
        200,
        "web1",
    )
    assert count_vector_packets(vectors.read_bytes()) == 500


def test_blocked_reader_delays_no_firing_and_the_loss_is_marked(processes, scratch):
    frames = [build_udp_frame(src_port=port) for port in range(2000)]
    device = f"net_pcap0,rx_pcap={write_pcap(scratch / 'in.pcap', space_frames(frames))}"
    os.mkfifo(path := scratch / "fifo")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        monitor = processes.start(
            *(TPM, "run", "--json", "-E", "event all show count() every 100ms"),
            *(f"--export=flows=file:{path}", "--export-buffer=1MiB", "--active-timeout=100ms"),
            *("--core-memory=16MB", "--", *make_eal_arguments(device + ",infinite_rx=1")),
        )
        monitor.wait_for_text("records are being lost")
        firing_count = len(monitor.read_firings())
        monitor.wait_until(lambda: len(monitor.read_firings()) > firing_count + 1, "more firings")
        data = bytearray()
        monitor.popen.send_signal(signal.SIGTERM)
        os.set_blocking(reader.fileno(), True)
        data += reader.readall()
    monitor.wait(status=1)
    records = parse_json_lines(data.decode())
    lost_count = sum(record.get("lost_records", 0) for record in records)
    total_count = lost_count + sum("flow" in record for record in records)
    assert f"{lost_count:,} of {total_count:,} records were lost" in monitor.stderr


def test_packet_that_two_hosts_see_is_exported_once(controller, processes, scratch):
    paths = {name: scratch / f"{name}.jsonl" for name in ("web", "db")}
    frames = [build_udp_frame(), build_udp_frame("10.0.0.2", "10.0.0.1", 2000, 1000)]
    for (name, path), address in zip(paths.items(), ("10.0.0.1", "10.0.0.2"), strict=True):
        options = [f"--export=flows=file:{path}", "--active-timeout=100ms", "--core-memory=16MB"]
        options += controller.get_host_options(name, address)
        start_paced_monitor(processes, *options, frames=frames)
    controller.wait_for_hosts(*paths)

    def get_recent_senders(path):
        records = [record for record in parse_json_lines(path.read_text()) if "flow" in record]
        return len(records) >= 3 and {key[0] for key in sum_flow_records(records[-3:])}

    expected = [{"10.0.0.1"}, {"10.0.0.2"}]
    wait_until(lambda: list(map(get_recent_senders, paths.values())) == expected, "one sender each")


# Firings and incidents


def test_results_have_ids_that_a_second_run_repeats(capture, tmp_path):
    event, runs = "event big when sum(volume) > 5KB per dstIP every 100ms", []
    for _ in range(2):
        paths = {kind: tmp_path / kind for kind in ("firings", "incidents")}
        options = [f"--export={kind}=file:{path}" for kind, path in paths.items()]
        printed = run_replay(event, *options, capture)
        runs.append([parse_json_lines(path.read_text()) for path in paths.values()])
    assert runs[0] == runs[1]
    firings, incidents = runs[0]
    assert len({record.pop("id") for record in firings + incidents}) == len(firings + incidents)
    assert firings == printed
    states = Counter(incident["state"] for incident in incidents)
    assert states["open"] == states["closed"] > 1


# Usage


@pytest.mark.parametrize(
    "options, message",
    [
        (["--export=packets=file:x"], "KIND is firings, incidents, flows or vectors"),
        (["--export=vectors=ipfix+file:x"], "vectors go to file:PATH or kafka://"),
        (["--export=flows=x.json"], "flows go to file:PATH, kafka://"),
        (["--export=flows=kafka://127.0.0.1:1"], "must end in /TOPIC"),
        (["--export=flows=kafka://user:secret@127.0.0.1/t"], "credentials in the --kafka-config"),
        (["--export=flows=ipfix+udp://:70000"], "must have HOST:PORT"),
        (["--export=flows=file:x", "--export=vectors=file:x"], "two exports go to the file 'x'"),
        (["--export=flows=file:-", "-E", "event e show count()"], "cannot hold both"),
        (["--export=flows=file:short.pcap"], "would replace the capture"),
        (["--export=flows=file:x", "--export-where=port = "], "--export-where"),
        (["--export=flows=file:x", "--export-where=port = 1 per srcIP"], "more than a filter"),
        (["--export=flows=file:x", "--export-where=rtt > 1ms"], "only at a later ACK"),
        (["--export=flows=file:x", "--idle-timeout=1ms"], "not from 100ms to 1d"),
        (["--export=firings=file:x"], "give events"),
    ],
)
def test_invalid_export_is_refused_and_changes_no_file(short_capture, tmp_path, options, message):
    (tmp_path / "x").write_text("earlier")
    assert message in run_tpm("replay", *options, short_capture, status=2, cwd=tmp_path).stderr
    assert (tmp_path / "x").read_text() == "earlier" and short_capture.stat().st_size


def test_kafka_config_error_names_its_line_and_not_its_secret(short_capture, tmp_path):
    path = tmp_path / "kafka.conf"
    options = ["--export=flows=kafka://127.0.0.1:1/flows", "--kafka-config", path, short_capture]
    path.write_bytes(b"\xef\xbb\xbf# TLS\r\n\r\n linger.ms = 5 \r\nsasl.pasword=secret\r\n")
    message = run_tpm("replay", *options, status=2).stderr
    assert f'{path}:4: No such configuration property: "sasl.pasword"' in message
    path.write_text("sasl.password secret")
    message += run_tpm("replay", *options, status=2).stderr
    assert f"{path}:1: expected NAME=VALUE" in message and "secret" not in message


def test_controller_refuses_to_export_packets(scratch):
    options = ["--state", scratch / "state", "--listen", f"127.0.0.1:{find_free_port()}"]
    assert "each tpm" in run_tem("serve", *options, "--export=flows=file:-", status=2).stderr
