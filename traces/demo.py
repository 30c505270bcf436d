"""Shows a controller and two monitors at work on recorded traffic. Run it with ./dev demo."""

import argparse
import gzip
import re
import signal
import socket
import struct
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPT_DIRECTORY.parent / "tests"))

from support.captures import SECOND, write_pcap  # noqa: E402
from support.programs import (  # noqa: E402
    TEM,
    TPM,
    Controller,
    Process,
    ProcessManager,
    find_free_port,  # noqa: E402
    make_eal_arguments,
    run_replay,
)

HOSTS = {"web1": "10.0.128.1", "web2": "10.0.128.2"}
EVENTS = SCRIPT_DIRECTORY / "demo.events"
SERVICE_LOAD = "event load where dstIP = 10.0.128.0/24 and dstPort = 80 show sum(volume) as bytes"


def print_heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def read_padded_frames(name: str) -> list[tuple[int, bytes]]:
    """Pads each frame to its original length: the captures hold only headers."""
    data = gzip.decompress((SCRIPT_DIRECTORY / f"{name}.pcap.gz").read_bytes())
    records, offset = [], 24
    while offset < len(data):
        seconds, nanoseconds, captured_length, length = struct.unpack_from("<IIII", data, offset)
        offset += 16 + captured_length
        frame = data[offset - captured_length : offset].ljust(length, b"\0")
        records.append((seconds * SECOND + nanoseconds, frame))
    return records


def start_monitors(controller: Controller, lead_seconds: int = 3) -> list[Process]:
    """The traffic starts in `lead_seconds`, which doubles until the monitors connect in time."""
    captures = {name: read_padded_frames(name) for name in HOSTS}
    start_seconds = int(time.time()) + lead_seconds
    shift = start_seconds - min(records[0][0] for records in captures.values()) // SECOND
    monitors = []
    for name, address in HOSTS.items():
        path = write_pcap(controller.processes.directory / f"{name}.pcap", captures[name])
        options = ["--pace", "--shift", shift, *controller.get_host_options(name, address)]
        port = make_eal_arguments(f"net_pcap0,rx_pcap={path}")
        monitors.append(controller.processes.start(TPM, "run", *options, "--", *port))
    for monitor in monitors:
        monitor.wait_for_text("watching")
    controller.wait_for_hosts(*HOSTS)
    if time.time() < start_seconds:
        return monitors
    for monitor in monitors:
        monitor.stop()
    return start_monitors(controller, 2 * lead_seconds)


def print_until_firing(subscriber: Process, event: str) -> None:
    """Prints output until `event` opens an incident. On a busy machine a blind one may precede."""
    printed = ""

    def print_new_output() -> bool:
        nonlocal printed
        output = subscriber.stdout
        print(output.removeprefix(printed), end="", flush=True)
        printed = output
        return bool(re.search(rf"open +{event}", printed)) and printed.endswith("\n")

    subscriber.wait_until(print_new_output, event)


def run_demo(processes: ProcessManager, stay: bool) -> None:
    port = find_free_port(socket.SOCK_STREAM)
    controller = Controller(processes, "--http", port)
    print_heading(f"The controller is running. Its page is at http://127.0.0.1:{port}")
    print_heading("tem add traces/demo.events")
    print(EVENTS.read_text(), end="")
    controller.run_tem("add", EVENTS)
    subscriber = processes.start(TEM, "watch", "--state", controller.state_directory)
    subscriber.wait_for_text("watching")

    print_heading("Starting two monitors, each on a DPDK port that plays one web server's traffic")
    monitors = start_monitors(controller)
    print(controller.run_tem("hosts").stdout, end="")
    print_heading("tem watch")
    print_until_firing(subscriber, "load_spike")

    print_heading("Neither host could have raised load_spike, which needs 1000000 bytes in 10 ms")
    for name in HOSTS:
        loads = [
            row["values"]["bytes"]
            for row in run_replay(SERVICE_LOAD, SCRIPT_DIRECTORY / f"{name}.pcap.gz")
        ]
        print(f"{name} saw at most {max(loads)}")

    if stay:
        print_heading(f"Try tem list --state {controller.state_directory}. Ctrl-C ends the demo.")
        signal.pause()
    for process in (*monitors, subscriber, controller.process):
        process.stop()
    print_heading("Done. ./dev demo --stay leaves it all running.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("--stay", action="store_true", help="keep running until Ctrl-C")
    stay = parser.parse_args().stay
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(directory, show_logs=False) as processes,
    ):
        run_demo(processes, stay)


if __name__ == "__main__":
    main()
