"""`tpm run --interface` beside tcpdump, on 64-byte UDP over a veth: CPU, delay and memory."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from support.captures import MS
from support.network import Namespace, Network
from support.programs import BUILD, TPM, Process, ProcessManager, get_start_ns, parse_json_lines

SENDER = BUILD / "bench/bench_interface"
PACKET_COUNT = 400_000
RUN_COUNT = 7
INTERFACE_COUNT = 500
WINDOW_MS = 10
# The first does not fire. The second shows that no packet is lost.
COST_EVENTS = f"""event heavy when sum(volume) > 1GB per 5tuple every {WINDOW_MS}ms
event total where dstPort = 9000 show count() as packets every 1s"""
DELAY_EVENT = f"event total where dstPort = 9000 show count() as packets every {WINDOW_MS}ms"


@dataclass
class Cost:
    """CPU nanoseconds for each packet sent."""

    sender_ns: float
    monitor_ns: float = 0
    lost_count: int = 0


def read_cpu_ns(process: Process) -> int:
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads)


def send_packets(sender: Namespace, receiver: Namespace) -> float:
    """Returns the sender's CPU ns per packet, which includes the kernel's receive and capture."""
    return int(sender.run(SENDER, receiver.address, PACKET_COUNT).stdout) / PACKET_COUNT


def start_tcpdump(processes: ProcessManager, host: Namespace) -> Process:
    options = ["-i", "eth0", "-s", 128, "-w", "/dev/null", "-Z", "root", "-B", 32768]
    tcpdump: Process = processes.start(*host.prefix, "tcpdump", *options)
    tcpdump.wait_for_text("listening on")
    return tcpdump


def start_tpm(processes: ProcessManager, host: Namespace, interface: str = "eth0") -> Process:
    options = ["--json", "-E", COST_EVENTS, "--interface", interface]
    monitor: Process = processes.start(*host.prefix, TPM, "run", *options)
    monitor.wait_for_text("watching")
    return monitor


def measure_cost(monitor: Process, send: Callable[[], float]) -> Cost:
    before_ns = read_cpu_ns(monitor)
    sender_ns = send()
    monitor_ns = (read_cpu_ns(monitor) - before_ns) / PACKET_COUNT
    monitor.stop()
    if dropped := re.search(r"(\d+) packets dropped by kernel", monitor.stderr):
        return Cost(sender_ns, monitor_ns, int(dropped[1]))
    counted = sum(firing["values"]["packets"] for firing in monitor.read_firings())
    return Cost(sender_ns, monitor_ns, PACKET_COUNT - counted)


def print_costs(processes: ProcessManager, sender: Namespace, receiver: Namespace) -> None:
    """Interleaves the runs, so that a change in the machine's speed affects all equally."""

    def send() -> float:
        return send_packets(sender, receiver)

    programs: dict[str, Callable[[ProcessManager, Namespace], Process]] = {
        "tcpdump": start_tcpdump,
        "tpm -i eth0": start_tpm,
        "tpm -i any": partial(start_tpm, interface="any"),
    }
    positions = {"at the receiver": receiver, "at the sender": sender}
    baselines, costs = [], dict[str, list[Cost]]()
    for _ in range(RUN_COUNT):
        baselines.append(send())
        for position, host in positions.items():
            for program, start in programs.items():
                cost = measure_cost(start(processes, host), send)
                costs.setdefault(f"{program} {position}", []).append(cost)
    baseline_ns = statistics.median(baselines)
    print(f"The sender alone takes {baseline_ns:.0f} ns a packet. Medians of {RUN_COUNT} runs:")
    print(f"{'CPU ns a packet':28} monitor  sender's slowdown  total  packets lost")
    for name, runs in costs.items():
        monitor_ns = statistics.median(run.monitor_ns for run in runs)
        slowdown_ns = statistics.median(run.sender_ns for run in runs) - baseline_ns
        lost_count = sum(run.lost_count for run in runs)
        total_ns = monitor_ns + slowdown_ns
        print(f"{name:28} {monitor_ns:7.0f} {slowdown_ns:18.0f} {total_ns:6.0f} {lost_count:13}")


def print_delay(processes: ProcessManager, sender: Namespace, receiver: Namespace) -> None:
    """Prints the delay from a window's end until its firing is read from the pipe, under load."""
    command = [*receiver.prefix, str(TPM), "run", "--json", "-E", DELAY_EVENT, "-i", "eth0"]
    chunks = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as monitor:
        assert monitor.stdout and monitor.stderr
        monitor.stderr.readline()
        load = processes.start(*sender.prefix, SENDER, receiver.address, 5 * PACKET_COUNT)
        while load.popen.poll() is None:
            chunks.append((os.read(monitor.stdout.fileno(), 1 << 16), time.time_ns()))
        monitor.terminate()
        monitor.communicate()
    delays_ms, remainder = [], ""
    for chunk, arrival_ns in chunks:
        text = remainder + chunk.decode()
        remainder = text.rpartition("\n")[2]
        starts = (
            get_start_ns(firing) for firing in parse_json_lines(text) if firing["values"]["packets"]
        )
        delays_ms += [(arrival_ns - start) / MS - WINDOW_MS for start in starts]
    percentiles = statistics.quantiles(delays_ms, n=100)
    print(
        f"From a window's end to its firing, in {len(delays_ms)} windows:"
        f" median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms"
    )


def print_memory(processes: ProcessManager, host: Namespace) -> None:
    def measure_megabytes() -> float:
        monitor = start_tpm(processes, host, "port*")
        status = Path(f"/proc/{monitor.pid}/status").read_text()
        monitor.stop()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024 / 1e6

    empty_megabytes = measure_megabytes()
    commands = (
        f"tuntap add port{n} mode tap\nlink set port{n} up\n" for n in range(INTERFACE_COUNT)
    )
    host.run("ip", "-batch", "-", input="".join(commands))
    print(
        f"Resident memory: {empty_megabytes:.1f} MB with no interface,"
        f" {measure_megabytes():.1f} MB with {INTERFACE_COUNT}"
    )


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make network namespaces.")
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        Network() as network,
        ProcessManager(Path(directory), False) as processes,
    ):
        sender, receiver = network.add_host_pair()
        # The socket is never read. Without it, each datagram would cause an ICMP error.
        with receiver.open_socket() as sink:
            sink.bind((receiver.address, 9000))
            print_costs(processes, sender, receiver)
            print_delay(processes, sender, receiver)
        print_memory(processes, network.add_namespace())


if __name__ == "__main__":
    main()
