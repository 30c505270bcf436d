"""Realistic event sets on a hypervisor's traffic: replay, the library, a DPDK port, the plugin."""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from support.ovs import provide_loadable_plugin
from support.programs import (
    BUILD,
    ROOT,
    TPM,
    ProcessManager,
    get_start_ns,
    make_eal_arguments,
    parse_json_lines,
)

DRIVER = BUILD / "bench/bench_hypervisor"
# Each case has an event set, and the options of its traffic.
CASES = {
    "count": ("count", ()),
    "geneve": ("count", ("geneve",)),
    "expressions": ("expressions", ()),
    "windows": ("windows", ()),
    "tenants": ("tenants", ()),
    "ready": ("ready", ()),
    "ready-geneve": ("ready", ("geneve",)),
}
PORT_CASES = ("count", "tenants", "ready")
PROGRESS_INTERVAL_MS = 5
TENANT_CONDITIONS = (
    "sum(volume) > 20KB every 1ms",
    "sum(volume) > 60KB per 5tuple every 10ms",
    "count(is_lost) >= 2 per dstIP every 100ms",
    "rate(volume) > 2 * ewma(rate(volume), 0.2) every 100ms",
    "count(syn) > 40 per dstPort every 1s",
    "distinct(srcIP) > 12 per dstIP every 1s",
    "p99(rtt) > 150ms every 1s",
    "avg(is_lost) > 1% every 10s",
)


def format_tenant_events(seed: int) -> list[str]:
    """Each watches two services of one of the peers' subnets."""
    rng = random.Random(seed)
    return [
        f"where {rng.choice(('ip', 'srcIP', 'dstIP'))} = 10.64.{rng.randrange(128)}.0/24"
        f" and port in {{{rng.choice((80, 443, 5432))}, {rng.choice((6379, 8080, 9092))}}}"
        f" when {condition}"
        for condition in TENANT_CONDITIONS
        for _ in range(2000 // len(TENANT_CONDITIONS))
    ]


def format_events(event_set: str, seed: int) -> str:
    if event_set == "ready":
        return "\n".join(path.read_text() for path in sorted(ROOT.glob("events/*.events")))
    bodies = {
        "count": ["show count() every 100ms"],
        "expressions": [
            "show count(rtt > 5ms), count(ttl > 32 and volume > 1000) per dstIP/24 every 1s",
            "where protocol != tcp or syn show count() per srcIP/24 every 1s",
            "where payload > 0 and payload < 300 show avg(payload) per dstPort every 1s",
        ],
        "windows": ["when sum(volume) > 40KB per dstIP every 1ms"]
        + [
            f"show count(), sum(volume), max(volume) per {keys} every {interval}"
            for interval in ("100ms", "250ms", "1s", "1min")
            for keys in ("protocol", "srcIP/24", "dstIP/24", "srcIP/16, dstIP/16")
        ],
        "tenants": format_tenant_events(seed),
    }[event_set]
    return "".join(f"event e{index} {body}\n" for index, body in enumerate(bodies))


def write_capture(directory: Path, seed: int, packet_count: int, *options: str) -> Path:
    """Reuses the capture if `directory` has it."""
    path = directory / f"{'-'.join((str(packet_count), *options))}.pcap"
    if not path.exists():
        with path.open("wb") as output:
            command = [str(DRIVER), "write", str(seed), str(packet_count), *options]
            subprocess.run(command, stdout=output, check=True)
    return path


def measure_replay(capture: Path, events: Path) -> tuple[float, float]:
    """Returns the whole process's CPU time in ns, and its peak memory in MB."""
    command = [str(TPM), "replay", "--json", "-e", str(events), str(capture)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
    return (usage.ru_utime + usage.ru_stime) * 1e9, usage.ru_maxrss / 1000


def measure_library(capture: Path, events: Path) -> dict[str, float]:
    output = subprocess.check_output([DRIVER, "observe", capture, events])
    return dict(json.loads(output))


def measure_port(
    directory: Path, capture: Path, events: Path, plugin: Path | None
) -> tuple[float, int]:
    """Reads `capture` from a port at full speed, with `tpm run` or else dpdk-testpmd and `plugin`.

    Returns the elapsed time in ns and the packets measured, from one added event's reports.
    """
    progress_events, output = directory / "progress.events", directory / "firings.json"
    progress_events.write_text(f"event progress show count() every {PROGRESS_INTERVAL_MS}ms")
    output.write_text("")
    options = ["--json", "-e", str(events), "-e", str(progress_events), "--output", str(output)]
    eal = make_eal_arguments(f"net_pcap0,rx_pcap={capture}", lcores="0-1" if plugin else "0")
    testpmd_options = ["--forward-mode=rxonly", "--total-num-mbufs=16384", "--no-flush-rx"]
    reports: list[tuple[int, int]] = []

    with ProcessManager(directory, show_logs=False) as processes, output.open() as lines:

        def has_port_drained() -> bool:
            """True after 100 ms of windows without packets."""
            position = lines.tell()
            text = lines.read()
            lines.seek(position + text.rfind("\n") + 1)
            progress = "".join(line for line in text.splitlines(True) if '"progress"' in line)
            for firing in parse_json_lines(progress):
                reports.append((get_start_ns(firing), firing["values"]["count()"]))
            counts = [count for _, count in reports]
            return any(counts) and not any(counts[-100 // PROGRESS_INTERVAL_MS :])

        if plugin:
            process = processes.start(
                *("dpdk-testpmd", *eal, "-d", plugin, "--", *testpmd_options),
                env={"TRUMPET_ARGS": " ".join(options)},
                stdin=subprocess.PIPE,
            )
        else:
            process = processes.start(TPM, "run", *options, "--", *eal)
        process.wait_until(has_port_drained, "the end of the capture")
    busy_starts_ns = [start_ns for start_ns, count in reports if count]
    return busy_starts_ns[-1] - busy_starts_ns[0], sum(count for _, count in reports)


def print_case(name: str, capture: Path, events: Path, args: argparse.Namespace) -> None:
    replay_ns, megabytes = min(measure_replay(capture, events) for _ in range(args.runs))
    live = measure_library(capture, events)
    print(
        f"{name:13} {replay_ns / args.packets:10.1f} {megabytes:6.0f} {live['core_ns']:13.1f}"
        f" {live['control_ns']:8.1f} {live['burst_p99_ns'] / 1000:14.1f}"
        f" {live['unmeasured']:11.2%}",
        flush=True,
    )


def print_port_cases(directory: Path, names: list[str], args: argparse.Namespace) -> None:
    packet_count = args.packets // 4  # whole frames, which take ten times the space
    capture = write_capture(directory, args.seed, packet_count, "payloads")
    print("\nElapsed time on a net_pcap port, which includes the driver's reading of the file")
    print("ns a packet      tpm run  unmeasured  testpmd with plugin  unmeasured")
    with provide_loadable_plugin() as plugin:
        for name in names:
            events = directory / f"{CASES[name][0]}.events"
            row = f"{name:13}"
            for library, width in (None, 10), (plugin, 20):
                elapsed_ns, count = measure_port(directory, capture, events, library)
                row += f" {elapsed_ns / packet_count:{width}.0f} {1 - count / packet_count:11.2%}"
            print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, suggest_on_error=True)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--packets", type=int, default=4_000_000, help="at 2 Mpps")
    parser.add_argument("--runs", type=int, default=2, help="of each replay; the fastest counts")
    args = parser.parse_args()
    names = args.cases or list(CASES)
    with tempfile.TemporaryDirectory(prefix="trumpet-") as directory_name:
        directory = Path(directory_name)
        print("ns a packet   tpm replay     MB  library core  control  burst p99, us  unmeasured")
        for name in names:
            event_set, options = CASES[name]
            events = directory / f"{event_set}.events"
            events.write_text(format_events(event_set, args.seed))
            capture = write_capture(directory, args.seed, args.packets, *options)
            print_case(name, capture, events, args)
        if port_names := [name for name in names if name in PORT_CASES]:
            print_port_cases(directory, port_names, args)


if __name__ == "__main__":
    main()
