"""Delay from a window's end to its network-wide firing, with 256 events on four live monitors."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.captures import MS, space_frames, write_pcap
from support.frames import build_udp_frame
from support.programs import (
    TEM,
    TPM,
    Controller,
    ProcessManager,
    get_start_ns,
    make_eal_arguments,
    parse_json_lines,
)

HOST_COUNT, EVENT_COUNT, DURATION_SECONDS = 4, 256, 8
WINDOW_NS = 10 * MS


def start_monitor(controller: Controller, index: int) -> None:
    """Every event gets one packet from each monitor in each window."""
    address = f"10.0.0.{index}"
    frames = [build_udp_frame("10.1.0.1", address, volume=46)] * 100 * (DURATION_SECONDS + 20)
    path = write_pcap(
        controller.processes.directory / f"{index}.pcap",
        space_frames(frames, WINDOW_NS, start=5 * MS),
    )
    options = ["--pace", *controller.get_host_options(f"h{index}", address)]
    # Without pinning, the kernel wakes all the monitors on one processor, which serialises them.
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[index % len(cpus)]})
    controller.processes.start(
        TPM, "run", *options, "--", *make_eal_arguments(f"net_pcap0,rx_pcap={path}")
    )
    os.sched_setaffinity(0, cpus)


def measure_delays(controller: Controller) -> list[float]:
    """Returns the sorted delays in ms from each window's end to its last firing in `tem watch`."""
    command = [str(TEM), "watch", "--json", "--state", str(controller.state_directory)]
    chunks, deadline = [], time.time() + DURATION_SECONDS
    read_buffer = bytearray(1 << 20)  # allocating this for each read would add 0.1 ms
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as subscriber:
        assert subscriber.stdout
        while time.time() < deadline:
            size, arrival = os.readv(subscriber.stdout.fileno(), [read_buffer]), time.time_ns()
            chunks.append((read_buffer[:size], arrival))
        subscriber.terminate()
    last_arrivals: dict[int, int] = {}
    remainder = ""
    for chunk, arrival in chunks:
        text = remainder + chunk.decode()
        remainder = text.rpartition("\n")[2]
        last_arrivals |= {get_start_ns(firing): arrival for firing in parse_json_lines(text)}
    return sorted((arrival - start - WINDOW_NS) / MS for start, arrival in last_arrivals.items())


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(Path(directory), False) as processes,
    ):
        controller = Controller(processes, "--quiet")
        for index in range(1, HOST_COUNT + 1):
            start_monitor(controller, index)
        controller.wait_for_hosts(*(f"h{index}" for index in range(1, HOST_COUNT + 1)))
        controller.add_events(
            "\n".join(
                f"event e{n} where srcPort < {2000 + n} when count() > 3"
                for n in range(EVENT_COUNT)
            )
        )
        time.sleep(4)
        delays_ms = measure_delays(controller)
    print(
        f"{len(delays_ms)} windows: median {statistics.median(delays_ms):.2f} ms,"
        f" p99 {delays_ms[len(delays_ms) * 99 // 100]:.2f} ms"
    )


if __name__ == "__main__":
    main()
