"""`tpm replay` as a whole process, beside tcpdump, nfpcapd and softflowd."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from support.programs import TEM, TPM
from workload import format_paper_events, write_paper_capture

PACKET_COUNT = 6_000_000
RUN_COUNT = 3


def measure_command(*command: object) -> tuple[float, float]:
    """Returns the fastest run's wall time in seconds and its peak memory in MB."""
    results = []
    for _ in range(RUN_COUNT):
        start = time.perf_counter()
        devnull = subprocess.DEVNULL
        process = subprocess.Popen(
            [str(argument) for argument in command], stdout=devnull, stderr=devnull
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{command[0]} ended with status {process.returncode}")
        results.append((time.perf_counter() - start, usage.ru_maxrss / 1000))
    return min(results)


def compare_programs(directory: Path, capture: Path, events: Path) -> None:
    tpm_seconds = measure_command(TPM, "replay", "--json", "-e", events, capture)[0]
    commands = {
        "tem replay": (TEM, "replay", "--json", "-e", events, capture),
        "tpm flows": (TPM, "flows", capture),
        "tcpdump, printing nothing": ("tcpdump", "-nr", capture, "udp"),
        "nfpcapd": ("nfpcapd", "-r", capture, "-w", directory),
        # It writes no datagram without -n.
        "softflowd": ("softflowd", "-d", "-r", capture, "-c", "none", "-m", 100_000),
    }
    print(f"{'300 flows, 4,096 events':28} ns a packet  times tpm replay")
    print(f"{'tpm replay':28} {tpm_seconds / PACKET_COUNT * 1e9:11.1f} {1:17.1f}")
    for name, command in commands.items():
        seconds = measure_command(*command)[0]
        print(f"{name:28} {seconds / PACKET_COUNT * 1e9:11.1f} {seconds / tpm_seconds:17.1f}")


def measure_scaling(directory: Path, capture: Path) -> None:
    tiny = write_paper_capture(directory / "tiny.pcap", 10, 10)
    count_event = "event e when count() > 1000000"
    per_flow_event = "event e show count() per 5tuple every 1s"
    jobs: dict[str, tuple[object, ...]] = {"a tiny file": ("-E", count_event, tiny)}
    for event_count in (10_000, 100_000):
        path = directory / f"{event_count}.events"
        path.write_text(format_paper_events(event_count))
        jobs[f"loading {event_count:,} events"] = ("-e", path, tiny)
    for flow_count in (100_000, 1_000_000):
        path = write_paper_capture(directory / f"{flow_count}.pcap", flow_count, flow_count)
        jobs[f"printing {flow_count:,} firings"] = ("-E", per_flow_event, path)
    small = write_paper_capture(directory / "small.pcap", PACKET_COUNT // 10, 300)
    jobs[f"{PACKET_COUNT // 10:,} packets"] = ("-E", count_event, small)
    jobs[f"{PACKET_COUNT:,} packets"] = ("-E", count_event, capture)
    print(f"\n{'tpm replay --json':28} {'ms':>11} {'MB':>17}")
    for name, arguments in jobs.items():
        seconds, megabytes = measure_command(TPM, "replay", "--json", *arguments)
        print(f"{name:28} {seconds * 1000:11.1f} {megabytes:17.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="trumpet-") as name:
        directory = Path(name)
        capture, events = (
            write_paper_capture(directory / "paper.pcap", PACKET_COUNT, 300),
            directory / "events",
        )
        events.write_text(format_paper_events(4096))
        compare_programs(directory, capture, events)
        measure_scaling(directory, capture)


if __name__ == "__main__":
    main()
