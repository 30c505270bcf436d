"""An Apache Kafka broker from Maven Central, on loopback. It needs `java` and `mvn`."""

import base64
import hashlib
import socket
import subprocess
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest

from support.programs import (
    ROOT,
    TIMEOUT_SECONDS,
    ProcessManager,
    find_free_port,
    make_unique_name,
    run_command,
    wait_until,
)

POM_PATH = Path(__file__).with_name("kafka.pom.xml")
JVM_TIMEOUT_SECONDS = 5 * TIMEOUT_SECONDS
PARTITION_COUNT = 4
USER, PASSWORD = "monitor", "only for=tests"
Message = namedtuple("Message", "partition key value")


def fetch_libraries():
    """Returns the class path of the broker, which Maven downloads once for each version."""
    digest = hashlib.sha256(POM_PATH.read_bytes()).hexdigest()[:8]
    directory = ROOT / f"build/integration/kafka-{digest}"
    if not directory.exists():
        staged = directory.with_suffix(".tmp")
        command = ["mvn", "-q", "-B", "-f", POM_PATH, "dependency:copy-dependencies"]
        run_command(*command, f"-DoutputDirectory={staged}", timeout=600)
        staged.rename(directory)
    return f"{directory}/*"


class KafkaBroker:
    """`address` is plain text, and `secure_address` needs TLS and SASL. It creates any topic."""

    def __init__(self, processes):
        self.processes, directory = processes, processes.directory
        self.address, self.secure_address, quorum = (
            f"127.0.0.1:{find_free_port(socket.SOCK_STREAM)}" for _ in range(3)
        )
        self.certificate_path, key_path = directory / "broker.crt", directory / "broker.key"
        run_command(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", key_path, "-out", self.certificate_path),
        )
        keystore_path = directory / "broker.pem"
        keystore_path.write_text(key_path.read_text() + self.certificate_path.read_text())
        login_module = "org.apache.kafka.common.security.plain.PlainLoginModule"
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{quorum}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{quorum}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT"
            ),
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{login_module} required user_{USER}="{PASSWORD}";'
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore_path,
            "log.dirs": directory / "data",
            "log.cleaner.dedupe.buffer.size": 2 << 20,
            "num.partitions": PARTITION_COUNT,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        self.config_path = directory / "server.properties"
        self.config_path.write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        self.java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        self.java += ["-cp", fetch_libraries()]
        cluster_id = base64.urlsafe_b64encode(bytes(range(16))).decode().rstrip("=")
        format_arguments = ["format", "-t", cluster_id, "-c", self.config_path]
        run_command(
            *self.java, "kafka.tools.StorageTool", *format_arguments, timeout=JVM_TIMEOUT_SECONDS
        )
        self.start()
        # The first message is slow, since the JVM then loads most of the broker.
        producer = ["kcat", "-P", "-b", self.address, "-t", "first", "-X", "enable.idempotence=1"]
        run_command(*producer, input="first\n", timeout=JVM_TIMEOUT_SECONDS)

    def start(self):
        self.process = self.processes.start(*self.java, "kafka.Kafka", self.config_path)
        wait_until(self.is_ready, "the broker to start", timeout=JVM_TIMEOUT_SECONDS)

    def is_ready(self):
        assert self.process.popen.poll() is None, self.process.stderr
        return " 1 brokers" in run_command("kcat", "-L", "-b", self.address, status=None).stdout

    def stop(self):
        self.process.stop(status=None)

    def make_url(self, address=None):
        """Returns the URL of a new topic."""
        return f"kafka://{address or self.address}/{make_unique_name()}"

    def read_messages(self, url):
        """Returns the topic's messages so far. Those of each partition are in order."""
        command = ["kcat", "-Ceq", "-b", self.address, "-t", url.rpartition("/")[2]]
        command += ["-X", "fetch.wait.max.ms=10", "-f", r"%p %S %k\n%s"]
        data = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS).stdout
        messages, offset = [], 0
        while offset < len(data):
            start = data.index(b"\n", offset) + 1
            partition, size, key = data[offset : start - 1].decode().split(" ", 2)
            offset = start + int(size)
            messages.append(Message(int(partition), key, data[start:offset]))
        return messages


@pytest.fixture(scope="session")
def kafka_broker():
    with tempfile.TemporaryDirectory(prefix="trumpet-") as name, ProcessManager(name) as processes:
        yield KafkaBroker(processes)
