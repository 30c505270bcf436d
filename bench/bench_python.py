"""The Python package: packets a second of its reader and applications, and their accuracy.

It needs root, for traffic between namespaces. Each further argument is the URL of another stream
to read, such as a Kafka topic. A rate is by the CPU time of this process, with all its threads.
"""

import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from support.network import Network
from support.programs import ProcessManager
from support.python_package import export_vectors, install_package
from support.workloads import capture_workloads, classify_phases
from workload import write_paper_capture

install_package()

from trumpet import Packets, read_vectors  # noqa: E402
from trumpet.applications import classifier, flowlets, timing_profiler  # noqa: E402
from trumpet.applications.anomaly_detector import WARM_UP_NS, AnomalyDetector  # noqa: E402

ROUND_COUNT = 200  # connections of each application
READER_PACKETS, APPLICATION_PACKETS = 30_000_000, 1_000_000


def print_rate(name: str, count_packets: Callable[[], int]) -> None:
    start = time.process_time()
    packet_count = count_packets()
    print(f"{name:52} {packet_count / (time.process_time() - start) / 1e6:8.2f}", flush=True)


def count_rows(batches: Iterable[Packets]) -> int:
    return sum(map(len, batches))


def measure_reader(name: str, path: Path) -> None:
    repeated_path = path.with_suffix(".repeated")
    repeated_path.write_bytes(
        path.read_bytes() * (READER_PACKETS // count_rows(read_vectors(path)))
    )
    print_rate(f"read_vectors, file, {name}", lambda: count_rows(read_vectors(repeated_path)))
    with (
        open(repeated_path, "rb") as file,
        subprocess.Popen("cat", stdin=file, stdout=subprocess.PIPE) as cat,
    ):
        assert cat.stdout
        pipe_path = f"/dev/fd/{cat.stdout.fileno()}"
        print_rate(f"read_vectors, pipe, {name}", lambda: count_rows(read_vectors(pipe_path)))
    repeated_path.unlink()


def repeat_traffic(path: Path) -> list[Packets]:
    """Returns copies of the stream, each in its own VNI and its own second."""
    packets = np.concatenate(list(read_vectors(path)))
    copies = []
    for index in range(APPLICATION_PACKETS // len(packets)):
        copies.append(packets.copy())
        copies[-1]["vni"] = index
        # Compressing the stream into a second gives a rate at which throughput matters.
        offsets_ns = packets["time_ns"] - packets["time_ns"].min()
        copies[-1]["time_ns"] = index * 10**9 + offsets_ns // (offsets_ns.max() // 10**9 + 1)
    return copies


def measure_applications(batches: list[Packets], detector: AnomalyDetector) -> None:
    applications: dict[str, Callable[[], object]] = {
        "timing profiler": lambda: deque(timing_profiler.compute_profiles(batches, 10**9), 0),
        "flowlet histogram": lambda: flowlets.compute_histogram(batches, 500_000),
        "classifier's features": lambda: classifier.extract_connections(batches),
        "anomaly detector": lambda: deque(detector.score_packets(batches), 0),
    }
    for name, run_application in applications.items():

        def count_packets(run: Callable[[], object] = run_application) -> int:
            run()
            return count_rows(batches)

        print_rate(name, count_packets)


def print_accuracy(calm_path: Path, attack_path: Path, detector: AnomalyDetector) -> None:
    print(f"\n{'recall of':12} {'held out':>8} {'vectors':>8} {'NetFlow':>8}")
    connections = classifier.extract_connections(read_vectors(calm_path))
    for label, count, vector_recall, netflow_recall in classifier.measure_recall(connections):
        print(f"{label:12} {count:8} {vector_recall:8.3f} {netflow_recall:8.3f}")
    _, packets, scores = zip(*detector.score_packets(read_vectors(attack_path)), strict=True)
    print(f"\n{'phase':12} {'packets':>8} {'anomalous':>10}")
    for name, mask in classify_phases(np.concatenate(packets), WARM_UP_NS).items():
        print(f"{name:12} {mask.sum():8} {np.mean(np.concatenate(scores)[mask] > 1):10.2%}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="trumpet-") as name, threadpool_limits(1):
        directory = Path(name)
        with Network() as network, ProcessManager(directory) as processes:
            captures = capture_workloads(network, processes, ROUND_COUNT)
        calm_path, attack_path = map(export_vectors, captures)
        long_path = export_vectors(write_paper_capture(directory / "long.pcap", 300_000, 1000))
        print(f"{'':52} {'Mpps':>8}")
        measure_reader("short connections", calm_path)
        measure_reader("long flows", long_path)
        for url in sys.argv[1:]:

            def count_packets(url: str = url) -> int:
                return count_rows(read_vectors(url, follow=False))

            print_rate(f"read_vectors, {url}", count_packets)
        detector = AnomalyDetector(read_vectors(calm_path))
        measure_applications(repeat_traffic(calm_path), detector)
        print_accuracy(calm_path, attack_path, detector)


if __name__ == "__main__":
    main()
