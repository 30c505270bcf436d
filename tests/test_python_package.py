"""The package in python/ and its applications, on traffic between namespaces."""

import io
import socket
import statistics
import struct
import subprocess
from collections import Counter, defaultdict
from importlib import import_module
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from support.captures import MS, SECOND, START_NS, write_pcap
from support.frames import SYN, TCP, build_ethernet, build_ip, build_tcp, build_udp_frame
from support.network import Network
from support.programs import TPM, ProcessManager, parse_json_lines, run_command
from support.python_package import export_vectors, install_package, run_application
from support.workloads import LABELS, capture_workloads, classify_phases

pytestmark = pytest.mark.xdist_group("python")  # the fixtures are slow, so one worker makes them

ROUND_COUNT = 50


class Packet(NamedTuple):
    time_ns: int
    src_ip: str
    dst_ip: str
    protocol: int
    src_port: int
    dst_port: int
    volume: int
    tcp_flags: int
    seq: int

    @property
    def flow(self):
        return self[1:6]


@pytest.fixture(scope="module")
def trumpet():
    install_package()
    return import_module("trumpet")


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    with Network() as network, ProcessManager(tmp_path_factory.mktemp("python")) as processes:
        return capture_workloads(network, processes, ROUND_COUNT)


@pytest.fixture(scope="module")
def calm_vectors(captures):
    return export_vectors(captures[0])


@pytest.fixture(scope="module")
def attack_vectors(captures):
    return export_vectors(captures[1])


@pytest.fixture(scope="module")
def calm_packets(captures):
    """The calm capture's packets in order of time, as tshark decodes them."""
    fields = "frame.time_epoch ip.src ip.dst ip.proto tcp.srcport tcp.dstport udp.srcport"
    fields += " udp.dstport ip.len tcp.flags tcp.seq_raw"
    options = [
        "-Y",
        "ip",
        "-T",
        "fields",
        "-E",
        "occurrence=f",
        *(f"-e{f}" for f in fields.split()),
    ]
    packets = []
    for line in run_command("tshark", "-nr", captures[0], *options).stdout.splitlines():
        time, source, destination, *numbers = line.split("\t")
        protocol, *ports, volume, flags, seq = (int(text or "0", 0) for text in numbers)
        ports = {socket.IPPROTO_TCP: ports[:2], socket.IPPROTO_UDP: ports[2:]}.get(protocol)
        if ports:
            time_ns = int(time.replace(".", ""))
            packets.append(
                Packet(time_ns, source, destination, protocol, *ports, volume, flags, seq)
            )
    return sorted(packets, key=lambda packet: packet.time_ns)


def import_application(name):
    install_package()
    return import_module(f"trumpet.applications.{name}")


def drop_icmp(batches):
    """Leaves out the server's answer to a capture's last datagram, which the reference lacks."""
    return [batch[batch["protocol"] != socket.IPPROTO_ICMP] for batch in batches]


def list_packets(trumpet, batches):
    return [
        Packet(
            int(row["time_ns"]),
            *(trumpet.format_address(row[name], row["ip_version"]) for name in Packet._fields[1:3]),
            *(int(row[name]) for name in Packet._fields[3:]),
        )
        for batch in batches
        for row in batch
    ]


def group_by(packets, get_key):
    groups = defaultdict(list)
    for packet in packets:
        groups[get_key(packet)].append(packet)
    return groups


def export_frames(directory, records):
    return export_vectors(write_pcap(directory / "frames.pcap", records, nanoseconds=True))


# The reader


@pytest.mark.root
def test_rows_equal_tshark_fields(trumpet, calm_vectors, calm_packets):
    packets = list_packets(trumpet, drop_icmp(trumpet.read_vectors(f"file:{calm_vectors}")))
    assert len(packets) > 2000 and sorted(packets) == sorted(calm_packets)
    for flow_packets in group_by(packets, lambda packet: packet.flow).values():
        assert all(a.time_ns <= b.time_ns for a, b in pairwise(flow_packets))


def test_every_field_of_an_ipv6_packet(trumpet, tmp_path):
    segment = build_tcp(1024, 443, bytes(7), seq=2**32 - 1, ack=5, flags=SYN, window=321)
    frame = build_ethernet(build_ip("2001:db8::1", "2001:db8::", TCP, segment, 9, dscp=46), (12,))
    [[row]] = trumpet.read_vectors(export_frames(tmp_path, [(START_NS + 1, frame)]))
    addresses = [trumpet.format_address(row[name], 6) for name in ("src_ip", "dst_ip")]
    assert addresses == ["2001:db8::1", "2001:db8::"]
    assert {name: row[name] for name in row.dtype.names if not name.endswith("_ip")} == {
        **{"time_ns": START_NS + 1, "volume": 67, "payload": 7, "seq": 2**32 - 1, "ack": 5},
        **{"window": 321, "ip_id": 0, "ttl": 9, "traffic_class": 46 << 2, "tcp_flags": SYN},
        **{"has_tcp": True, "vni": 0, "src_port": 1024, "dst_port": 443, "vlan": 12},
        **{"protocol": TCP, "ip_version": 6, "vector": 0},
    }


@pytest.mark.root
def test_live_pipe_yields_packets_before_it_closes(trumpet, network):
    sender_host, receiver_host = network.add_host_pair()
    options = ["-i", "eth0", "--core-memory=16MB", "--export-where", "dstPort = 9000"]
    command = [*receiver_host.prefix, TPM, "run", *options, "--export", "vectors=file:-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as monitor:
        try:
            assert any(b"watching" in line for line in monitor.stderr)
            with sender_host.open_socket() as sender:
                for size in range(20):
                    sender.sendto(bytes(size), (receiver_host.address, 9000))
            sizes, batches = [], trumpet.read_vectors(monitor.stdout, on_loss=lambda _: None)
            while len(sizes) < 20:
                sizes += next(batches)["payload"].tolist()
        finally:
            monitor.terminate()
    assert sizes == list(range(20))


@pytest.fixture(scope="module")
def small_stream(tmp_path_factory):
    records = [(START_NS + index * MS, build_udp_frame(volume=100 + index)) for index in range(600)]
    return export_frames(tmp_path_factory.mktemp("small"), records).read_bytes()


class ShortReads(io.RawIOBase):
    def __init__(self, data):
        self.stream = io.BytesIO(data)

    def readinto(self, buffer):
        return self.stream.readinto(memoryview(buffer)[:7])


def test_blocks_may_be_concatenated_and_split_across_reads(trumpet, small_stream):
    batches = list(trumpet.read_vectors(ShortReads(3 * small_stream)))
    assert np.concatenate(batches)["volume"].tolist() == 3 * list(range(100, 700))
    assert list(trumpet.read_vectors(io.BytesIO())) == []


def test_lost_packets_are_reported(trumpet, small_stream):
    stream = small_stream[:16] + struct.pack("<Q", 42) + small_stream[24:]
    with pytest.warns(trumpet.PacketLossWarning, match="42 packets"):
        assert sum(map(len, trumpet.read_vectors(io.BytesIO(stream)))) == 600
    losses = []
    list(trumpet.read_vectors(io.BytesIO(stream), on_loss=losses.append))
    assert losses == [42]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stream: stream[:-1], "truncated"),
        (lambda stream: b"\xd4\xc3\xb2\xa1" + stream, "not a stream of packet vectors"),
        (lambda stream: stream[:3] + b"\x09" + stream[4:], "version 9"),
        (lambda stream: stream[:12] + b"\xff" * 4 + stream[16:], "header is corrupt"),
    ],
)
def test_invalid_block_raises_after_the_valid_ones(trumpet, small_stream, damage, message):
    batches = []
    with pytest.raises(ValueError, match=message):
        for batch in trumpet.read_vectors(io.BytesIO(small_stream + damage(small_stream))):
            batches.append(batch)
    assert sum(map(len, batches)) >= 600


def test_corrupt_body_raises(trumpet, small_stream):
    with pytest.raises(ValueError, match="is corrupt"):
        list(trumpet.read_vectors(io.BytesIO(small_stream[:24] + b"\xff" + small_stream[25:])))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ipfix+udp://127.0.0.1:4739", "unknown URL"),
        ("kafka://127.0.0.1:9092", "expected kafka://HOST:PORT/TOPIC"),
        ("file:/nonexistent/vectors", "No such file"),
    ],
)
def test_invalid_url_is_one_line_of_error(url, message):
    [line] = run_application("flowlets", url, status=1).stderr.splitlines()
    assert message in line


def test_intervals_are_whole_and_yielded_before_the_stream_ends(trumpet, tmp_path):
    records = [
        (START_NS + index * 10 * MS, build_udp_frame(f"10.0.1.{index % 7}")) for index in range(900)
    ]
    packets = np.concatenate(list(trumpet.read_vectors(export_frames(tmp_path, records))))
    batches = iter(np.array_split(packets, 90))
    intervals = trumpet.split_intervals(batches, SECOND)
    first_interval = next(intervals)
    assert batches.__length_hint__() > 30
    times = [(start, rows["time_ns"].tolist()) for start, rows in (first_interval, *intervals)]
    expected = group_by((time for time, _ in records), lambda time: time // SECOND * SECOND)
    assert times == list(expected.items())


# The applications


@pytest.mark.root
def test_timing_profiler(calm_vectors, calm_packets):
    output = run_application(
        "timing_profiler", "file:-", "--interval", 0.1, input=calm_vectors.read_bytes()
    )
    end_ns = calm_packets[-1].time_ns
    profiles = {
        (line["start_ns"], line["host"]): times
        for line in parse_json_lines(output.stdout)
        if (times := [t for o in line["offsets_ns"] if (t := line["start_ns"] + o) <= end_ns])
    }
    groups = group_by(calm_packets, lambda p: (p.time_ns - p.time_ns % (100 * MS), p.src_ip))
    assert profiles == {key: [packet.time_ns for packet in group] for key, group in groups.items()}


def count_flowlets(packets, gap_ns):
    sizes = []
    for flow_packets in group_by(packets, lambda packet: packet.flow).values():
        for previous, packet in pairwise([None, *flow_packets]):
            if not previous or packet.time_ns - previous.time_ns > gap_ns:
                sizes.append(0)
            sizes[-1] += packet.volume
    return Counter(1 << size.bit_length() - 1 for size in sizes)


@pytest.mark.root
@pytest.mark.parametrize("gap_ns", [10_000, 500_000, 60 * SECOND])
def test_flowlet_histogram(trumpet, calm_vectors, calm_packets, attack_vectors, gap_ns):
    compute_histogram = import_application("flowlets").compute_histogram
    batches = drop_icmp(trumpet.read_vectors(calm_vectors))
    assert compute_histogram(batches, gap_ns) == count_flowlets(calm_packets, gap_ns)
    # The flood's flowlets span many vectors, and here also several arrays.
    batches = [part for b in trumpet.read_vectors(attack_vectors) for part in np.array_split(b, 9)]
    expected = count_flowlets(list_packets(trumpet, batches), gap_ns)
    assert compute_histogram(batches, gap_ns) == expected


def test_flowlet_command(tmp_path):
    times_ms = [0, 1, 2, 10, 11, 5000]
    path = export_frames(
        tmp_path, [(START_NS + t * MS, build_udp_frame(volume=100)) for t in times_ms]
    )
    rows = run_application("flowlets", path, "--gap", 0.001).stdout.splitlines()[1:]
    assert [row.split() for row in rows] == [
        ["64", "127", "1"],
        ["128", "255", "1"],
        ["256", "511", "1"],
    ]


@pytest.mark.root
def test_classifier_features(trumpet, calm_vectors, calm_packets):
    connections = import_application("classifier").extract_connections(
        drop_icmp(trumpet.read_vectors(calm_vectors))
    )
    groups = group_by(
        calm_packets,
        lambda p: (p.protocol, frozenset({(p.src_ip, p.src_port), (p.dst_ip, p.dst_port)})),
    )
    indexes = {time: index for index, time in enumerate(connections.first_packets["time_ns"])}
    # A client's ephemeral port can recur.
    single_connections = [g for g in groups.values() if sum(p.tcp_flags == SYN for p in g) < 2]
    assert len(single_connections) > 4 * ROUND_COUNT
    for group in single_connections:
        sizes, index = [packet.volume for packet in group], indexes[group[0].time_ns]
        gaps = [(b.time_ns - a.time_ns) / SECOND for a, b in pairwise(group)] or [0]
        moments = [f(v) for v in (sizes, gaps) for f in (statistics.mean, statistics.pstdev)]
        expected = [*(sizes + [0] * 8)[:8], *moments, sum(gaps), sum(sizes), len(sizes)]
        features = [*connections.vector_features[index], *connections.netflow_features[index]]
        assert features == pytest.approx(expected, rel=1e-6, abs=1e-7)


def test_syn_on_reused_ports_starts_a_connection(trumpet, tmp_path):
    segments = [(1, SYN), (1, SYN), (2, 0x10), (900, SYN), (901, 0x10)]
    frames = (
        build_ethernet(build_ip("10.0.0.1", "10.0.0.2", TCP, build_tcp(99, 8080, seq=s, flags=f)))
        for s, f in segments
    )
    path = export_frames(tmp_path, [(START_NS + i * MS, frame) for i, frame in enumerate(frames)])
    connections = import_application("classifier").extract_connections(trumpet.read_vectors(path))
    assert connections.netflow_features[:, 2].tolist() == [3, 2]
    assert connections.labels.tolist() == ["tcp/8080"] * 2


@pytest.mark.root
def test_classifier_recalls_more_than_netflow_features(calm_vectors, attack_vectors):
    table = run_application("classifier", calm_vectors).stdout
    print(table)
    labels, _, vector_recalls, netflow_recalls = zip(
        *map(str.split, table.splitlines()[1:]), strict=True
    )
    vector_recall, netflow_recall = (
        statistics.mean(map(float, recalls)) for recalls in (vector_recalls, netflow_recalls)
    )
    assert set(labels) == LABELS and vector_recall > max(0.9, netflow_recall)

    output = run_application("classifier", calm_vectors, "--classify", attack_vectors).stdout
    is_right = [
        line["class"].endswith(f"/{line['dst_port']}")
        for line in parse_json_lines(output)
        if line["src_ip"] in ("10.0.0.2", "10.0.0.3") and line["dst_port"] != 9
    ]
    assert len(is_right) > 2 * ROUND_COUNT and statistics.mean(is_right) > 0.9


@pytest.mark.root
def test_damped_statistics_equal_a_packet_by_packet_reference(trumpet, calm_vectors):
    module = import_application("damped_statistics")
    extractor, features, packets = module.FeatureExtractor(), [], []
    for _, rows in trumpet.split_intervals(trumpet.read_vectors(calm_vectors), 100 * MS):
        features += extractor.extract_features(rows).tolist()
        packets += list_packets(trumpet, [rows])
    rates, states, mismatch_count = module.DECAY_RATES[:, 0], {}, 0
    for packet, actual in zip(packets, features, strict=True):
        expected, time = [], (packet.time_ns - packets[0].time_ns) / SECOND
        pair = packet.src_ip, packet.dst_ip
        for key in enumerate([*pair, packet.flow, pair, pair]):
            previous_time, age, sums = states.get(key, (time, 0, np.zeros((3, 5))))
            gap = time - previous_time
            sample = 1000 * gap if key[0] == 4 else packet.volume
            weight, total, squares = sums = sums / 2 ** (rates * gap) + [[1], [sample], [sample**2]]
            age += min(gap, 1)
            states[key] = time, age, sums
            scale = (1 - 2**-rates) / (1 - 2 ** -(rates * max(age, 1)))
            variance = np.maximum(squares / weight - (total / weight) ** 2, 0)
            expected.append([weight * scale, total / weight, np.sqrt(variance)])
        expected = np.log1p(expected).transpose(1, 2, 0).ravel()
        mismatch_count += not np.allclose(actual, expected, atol=0.01)
    assert mismatch_count < 0.02 * len(packets)  # a collision in the table evicts a stream


@pytest.mark.root
def test_anomaly_detector_flags_a_scan_and_a_flood(trumpet, calm_vectors, attack_vectors):
    module = import_application("anomaly_detector")
    detector = module.AnomalyDetector(trumpet.read_vectors(calm_vectors))
    _, packets, scores = zip(
        *detector.score_packets(trumpet.read_vectors(attack_vectors)), strict=True
    )
    packets, scores = np.concatenate(packets), np.concatenate(scores)
    phases = classify_phases(packets, module.WARM_UP_NS)
    shares = {name: np.mean(scores[mask] > 1) for name, mask in phases.items()}
    print(shares)
    # The machine's load shapes the calm traffic, and may change between the two captures.
    assert shares["calm"] < 0.3 and shares["scan"] > 0.8 and shares["flood"] > 0.8

    output = run_application("anomaly_detector", attack_vectors, "--calm", calm_vectors).stdout
    lines = parse_json_lines(output)
    assert sum(line["packets"] for line in lines) == len(packets)
    worst = max(lines, key=lambda line: line["anomalous_packets"])
    assert (worst["top_src_ip"], worst["top_dst_ip"]) == ("10.0.0.4", "10.0.0.1")
