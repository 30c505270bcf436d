"""The Python package reads vectors from a real Apache Kafka broker."""

from contextlib import closing
from importlib import import_module

import numpy as np
import pytest

from kafka import PASSWORD, USER
from support.captures import MS, space_frames, write_pcap
from support.frames import build_udp_frame
from support.programs import make_unique_name, run_tpm
from support.python_package import install_package, run_application

FLOW_COUNT, FLOW_PACKETS = 40, 100


@pytest.fixture(scope="module")
def trumpet():
    install_package()
    return import_module("trumpet")


def export_flows(url, directory):
    """Each flow lasts for several vectors, and its packets' volumes count up from 100."""
    frames = [
        build_udp_frame(src_port=port, volume=100 + index)
        for index in range(FLOW_PACKETS)
        for port in range(FLOW_COUNT)
    ]
    capture = write_pcap(directory / "flows.pcap", space_frames(frames, MS))
    run_tpm("replay", f"--export=vectors={url}", capture)


@pytest.fixture(scope="module")
def url(kafka_broker, tmp_path_factory):
    url = kafka_broker.make_url()
    export_flows(url, tmp_path_factory.mktemp("kafka"))
    return url


def assert_flows_are_complete(batches):
    packets = np.concatenate(list(batches))
    assert len(packets) == FLOW_COUNT * FLOW_PACKETS
    for port in range(FLOW_COUNT):
        volumes = packets["volume"][packets["src_port"] == port]
        assert volumes.tolist() == list(range(100, 100 + FLOW_PACKETS))


def test_each_reader_without_a_group_gets_the_whole_topic(trumpet, url):
    for _ in range(2):
        assert_flows_are_complete(trumpet.read_vectors(url, follow=False))


def test_group_resumes_after_the_last_array_that_was_processed(trumpet, url):
    options = {"kafka_config": {"group.id": make_unique_name()}, "follow": False}
    with closing(trumpet.read_vectors(url, **options)) as batches:
        next(batches)  # as if the reader failed on this array
    assert_flows_are_complete(trumpet.read_vectors(url, **options))
    assert list(trumpet.read_vectors(url, **options)) == []


def test_reader_follows_a_topic(trumpet, kafka_broker, tmp_path):
    url = kafka_broker.make_url()
    with closing(trumpet.read_vectors(url)) as stream:
        for _ in range(2):
            export_flows(url, tmp_path)
            batches = []
            while sum(map(len, batches)) < FLOW_COUNT * FLOW_PACKETS:
                batches.append(next(stream))
            assert_flows_are_complete(batches)


def test_application_reads_with_tls_and_sasl_from_a_file(kafka_broker, url, tmp_path):
    (tmp_path / "kafka.conf").write_text(f"""# The same file serves tpm.
        security.protocol = SASL_SSL
        ssl.ca.location={kafka_broker.certificate_path}
        sasl.mechanism=PLAIN
        sasl.username={USER}
        sasl.password={PASSWORD}""")
    url = url.replace(kafka_broker.address, kafka_broker.secure_address)
    result = run_application("flowlets", url, "--gap=1", "--kafka-config", tmp_path / "kafka.conf")
    assert result.stdout.split()[3:] == ["8192", "16383", str(FLOW_COUNT)]


def test_missing_topic_and_unknown_setting_are_errors(trumpet, kafka_broker, url):
    with pytest.raises(OSError, match="Unknown topic"):
        next(trumpet.read_vectors(kafka_broker.make_url()))
    with pytest.raises(OSError, match="no.such.setting"):
        next(trumpet.read_vectors(url, kafka_config={"no.such.setting": "1"}))
