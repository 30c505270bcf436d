"""`tpm run` and the plugin on real DPDK ports, beside dpdk-testpmd on the same ports."""

import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from support.network import Network
from support.ovs import Switch, provide_loadable_plugin
from support.programs import TPM, ProcessManager, make_eal_arguments, run_command
from workload import format_paper_events, write_paper_capture

DURATION_SECONDS = 1
RUN_COUNT = 3


def make_vdevs(capture: Path, count: int) -> list[str]:
    """Returns `count` net_pcap devices, each of which loops over `capture` into new mbufs."""
    return [f"net_pcap{n},rx_pcap={capture},infinite_rx=1" for n in range(count)]


def measure_tpm_rate(
    processes: ProcessManager, capture: Path, events: Path, core_count: int
) -> float:
    eal = make_eal_arguments(*make_vdevs(capture, core_count), lcores=f"0-{core_count - 1}")
    monitor = processes.start(TPM, "run", "--json", "-e", events, "--", *eal)
    monitor.wait_for_text("watching")
    start = time.monotonic()
    time.sleep(DURATION_SECONDS)
    monitor.popen.send_signal(signal.SIGTERM)
    elapsed = time.monotonic() - start
    counts = re.findall(r"([\d,]+) received", monitor.wait().stderr)
    return sum(int(count.replace(",", "")) for count in counts) / elapsed


def measure_testpmd_rate(
    processes: ProcessManager, capture: Path, core_count: int, plugin: Path, events: Path | None
) -> float:
    eal = make_eal_arguments(*make_vdevs(capture, core_count), lcores=f"0-{core_count}")
    plugin_options = ["-d", plugin] if events else []
    options = ["--forward-mode=rxonly", f"--nb-cores={core_count}", "--total-num-mbufs=16384"]
    testpmd = processes.start(
        *("stdbuf", "-oL", "dpdk-testpmd", *eal, *plugin_options, "--", *options, "--no-flush-rx"),
        env={"TRUMPET_ARGS": f"--json -e {events}"},
        stdin=subprocess.PIPE,
    )
    testpmd.wait_for_text("Press enter")
    start = time.monotonic()
    time.sleep(DURATION_SECONDS)
    testpmd.popen.stdin.close()
    elapsed = time.monotonic() - start
    return int(re.findall(r"RX-packets: (\d+)", testpmd.wait().stdout)[-1]) / elapsed


def measure_switch_rate(
    processes: ProcessManager, capture: Path, plugin: Path, events: Path | None
) -> float:
    """Returns the packet rate of one Open vSwitch polling thread that looks up and drops."""
    with Network() as network:
        options = events and ["--json", "-e", events]
        switch = Switch(network.add_namespace(), processes, plugin, options, thread_count=1)
        switch.add_port("in", make_vdevs(capture, 1)[0])
        run_command(
            "ovs-ofctl", "add-flow", "br0", "priority=9,actions=drop", env=switch.environment
        )

        def count_received() -> int:
            """The database's copy of this counter is seconds old."""
            ports = run_command(
                "ovs-ofctl", "dump-ports", "br0", "in", env=switch.environment
            ).stdout
            return int(re.findall(r"rx pkts=(\d+)", ports)[0])

        rates = []
        for _ in range(RUN_COUNT):
            before, start = count_received(), time.monotonic()
            time.sleep(DURATION_SECONDS)
            rates.append((count_received() - before) / (time.monotonic() - start))
        switch.process.kill()
        switch.database.kill()
    return float(max(rates))


def measure_idle_cpu(processes: ProcessManager, capture: Path, events: Path) -> float:
    """Returns the fraction of a core that `tpm run` uses once `capture` has been replayed."""

    def read_cpu_seconds() -> float:
        threads = Path(f"/proc/{monitor.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    eal = make_eal_arguments(f"net_pcap0,rx_pcap={capture}")
    monitor = processes.start(TPM, "run", "-e", events, "--", *eal)
    monitor.wait_for_text("watching")
    time.sleep(2)
    before = read_cpu_seconds()
    time.sleep(DURATION_SECONDS)
    used = read_cpu_seconds() - before
    monitor.stop()
    return used / DURATION_SECONDS


def print_rates(core_count: int, rates: dict[str, float]) -> None:
    """The first entry of `rates` is the baseline."""
    costs = {program: core_count * 1e9 / rate for program, rate in rates.items()}
    for program, cost in costs.items():
        extra = cost - next(iter(costs.values()))
        print(f"{program:26} {core_count:5} {rates[program] / 1e6:7.1f} {cost:12.1f} {extra:6.1f}")


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(directory, False) as processes,
        provide_loadable_plugin() as plugin,
    ):
        # The capture repeats, so its sequence numbers do, and is_lost would see only losses.
        capture, events = (
            write_paper_capture(Path(directory) / "pcap", 900, 300),
            Path(directory) / "events",
        )
        events.write_text(format_paper_events(4096).replace("sum(is_lost)", "count(syn)"))
        print(f"{'300 flows, 4,096 events':26} cores    Mpps  ns a packet   more")
        for core_count in (1, 2):
            runs = [
                (
                    measure_testpmd_rate(processes, capture, core_count, plugin, None),
                    measure_tpm_rate(processes, capture, events, core_count),
                    measure_testpmd_rate(processes, capture, core_count, plugin, events),
                )
                for _ in range(RUN_COUNT)
            ]
            names = ("dpdk-testpmd", "tpm run", "dpdk-testpmd with plugin")
            print_rates(core_count, dict(zip(names, map(max, *runs, strict=True), strict=True)))
        if os.geteuid() == 0:
            baseline_rate, plugin_rate = (
                measure_switch_rate(processes, capture, plugin, event_path)
                for event_path in (None, events)
            )
            print_rates(1, {"Open vSwitch": baseline_rate, "Open vSwitch with plugin": plugin_rate})
        else:
            print("Open vSwitch is left out, since it needs root.")
        share = measure_idle_cpu(processes, capture, events)
        print(f"On a silent port, tpm run takes {share:.1%} of a core.")


if __name__ == "__main__":
    main()
