"""--export to a real Apache Kafka broker."""

import json
from collections import defaultdict

import pytest

from kafka import PARTITION_COUNT, PASSWORD, USER
from support.captures import MS, space_frames, write_pcap
from support.exports import decode_vectors, sum_flow_records
from support.frames import TcpConnection, build_udp_frame
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import (
    TPM,
    Controller,
    get_start_ns,
    make_eal_arguments,
    run_replay,
    run_tpm,
    wait_until,
)
from support.web import fetch_http, find_free_address

CONNECTION_COUNT, SEGMENT_COUNT = 40, 30
EVENTS = """event beat show count() every 100ms
    event odd when count(srcPort = 1) > 0 every 100ms hold 100ms"""


@pytest.fixture
def capture(tmp_path):
    """Connections that take turns to send a segment and its ACK, for 12 s."""
    connections = [TcpConnection(("10.0.0.1", 2000 + i)) for i in range(CONNECTION_COUNT)]
    frames = [
        frame
        for _ in range(SEGMENT_COUNT)
        for connection in connections
        for frame in (connection.client.send(100), connection.server.send())
    ]
    return write_pcap(tmp_path / "in.pcap", space_frames(frames, 5 * MS))


def read_records(broker, url):
    return [json.loads(message.value) for message in broker.read_messages(url)]


def test_flows_and_vectors_are_keyed_by_connection_and_in_order(kafka_broker, capture):
    flows_url, vectors_url = kafka_broker.make_url(), kafka_broker.make_url()
    exports = [f"--export=flows={flows_url}", f"--export=vectors={vectors_url}"]
    run_tpm("replay", *exports, "--active-timeout=3s", capture)

    totals = sum_flow_records(read_records(kafka_broker, flows_url))
    assert list(totals.values()) == [SEGMENT_COUNT] * 2 * CONNECTION_COUNT
    partitions, times = defaultdict(set), defaultdict(list)
    for message in kafka_broker.read_messages(flows_url):
        partitions[message.key].add(message.partition)
    for message in kafka_broker.read_messages(vectors_url):
        [(flow, packets)], _ = decode_vectors(message.value)
        assert message.key == f"tcp 10.0.0.1:{max(flow.src_port, flow.dst_port)} > 10.0.0.2:80"
        partitions[message.key].add(message.partition)
        times[flow] += [packet.time_ns for packet in packets]
    assert list(map(len, partitions.values())) == [1] * CONNECTION_COUNT
    assert len(set().union(*partitions.values())) == PARTITION_COUNT
    assert list(map(len, times.values())) == [SEGMENT_COUNT] * 2 * CONNECTION_COUNT
    assert all(flow_times == sorted(flow_times) for flow_times in times.values())


def test_tls_and_sasl_settings_come_from_a_file(kafka_broker, capture, processes, tmp_path):
    path, url = tmp_path / "kafka.conf", kafka_broker.make_url(kafka_broker.secure_address)
    settings = (
        f"security.protocol=SASL_SSL\nssl.ca.location={kafka_broker.certificate_path}\n"
        f"sasl.mechanism=PLAIN\nsasl.username={USER}\nsasl.password={PASSWORD}"
    )
    options = [f"--export=firings={url}", "--kafka-config", path]
    path.write_text(settings)
    firings = run_replay("event e show count() every 1s", *options, capture)
    assert [r["values"] for r in read_records(kafka_broker, url)] == [f["values"] for f in firings]

    path.write_text(settings + " wrong")
    monitor = start_paced_monitor(processes, "-E", EVENTS, *options)
    monitor.wait_for_text("Authentication failed")
    assert "were lost" in monitor.stop(status=1).stderr and PASSWORD not in monitor.stderr


def get_lost_count(address):
    for line in fetch_http(address, "/metrics")[1].splitlines():
        if line.startswith("trumpet_export_lost_records_total{"):
            return int(line.split()[-1])
    return 0


def test_outage_with_a_controller_kill_loses_no_result(kafka_broker, processes, scratch):
    """The same outage fills a monitor's queue of flows, which is then marked in the stream."""
    urls = {kind: kafka_broker.make_url() for kind in ("firings", "incidents")}
    controller = Controller(processes, *(f"--export={kind}={url}" for kind, url in urls.items()))
    frames = [build_udp_frame(src_port=port) for port in range(1, 41)]
    start_paced_host(controller, frames=frames)
    controller.add_events(EVENTS)
    wait_until(lambda: all(read_records(kafka_broker, url) for url in urls.values()), "results")
    kafka_broker.stop()
    try:
        flows_url, address = kafka_broker.make_url(), find_free_address()
        many_flows = [build_udp_frame(src_port=port) for port in range(3000)]
        flood = write_pcap(scratch / "flood.pcap", space_frames(many_flows))
        monitor = processes.start(
            *(TPM, "run", "--json", "-E", EVENTS, "--http", address, "--core-memory=32MB"),
            *(f"--export=flows={flows_url}", "--export-buffer=1MiB", "--idle-timeout=100ms"),
            *("--", *make_eal_arguments(f"net_pcap0,rx_pcap={flood}")),
        )
        monitor.wait_until(lambda: get_lost_count(address), "the queue to fill")
        firing_count = len(monitor.read_firings())
        monitor.wait_until(lambda: len(monitor.read_firings()) > firing_count, "more firings")

        subscriber = controller.start_subscriber()
        subscriber.wait_until(lambda: len(subscriber.read_firings("odd")) >= 3, "firings")
        expected_firings = subscriber.read_firings()
        expected_incidents = {row["incident"] for row in controller.query("history")}
        controller.process.kill()
        controller.start()
    finally:
        kafka_broker.start()

    def has_every_result():
        firings = read_records(kafka_broker, urls["firings"])
        incidents = read_records(kafka_broker, urls["incidents"])
        ids = defaultdict(set)
        for firing in firings:
            ids[firing["event"], get_start_ns(firing)].add(firing["id"])
        assert all(len(window_ids) == 1 for window_ids in ids.values())
        return {(f["event"], get_start_ns(f)) for f in expected_firings} <= ids.keys() and (
            expected_incidents <= {incident["incident"] for incident in incidents}
        )

    wait_until(has_every_result, "the results of the outage")
    assert len(expected_incidents) > 1

    def count_flows():
        records = read_records(kafka_broker, flows_url)
        return sum(record.get("lost_records", 1) for record in records)

    wait_until(lambda: count_flows() == len(many_flows), "each flow, or a marker of its loss")
    assert (
        f"{get_lost_count(address):,} of 3,000 records were lost" in monitor.stop(status=1).stderr
    )
