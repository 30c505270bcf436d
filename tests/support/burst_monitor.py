"""A live monitor whose DPDK port replays bursts, for tests that need firings but no root."""

import time

from support.captures import SECOND, space_frames, write_pcap
from support.programs import TPM, make_eal_arguments, make_unique_name


def start_burst_monitor(processes, frames, *options, gap=100_000):
    """Starts a `tpm run` that receives `frames`, `gap` ns apart, every 250 ms for a minute."""
    start_ns = time.time_ns()
    records = [
        record
        for n in range(240)
        for record in space_frames(frames, gap, start_ns + n * SECOND // 4)
    ]
    capture = write_pcap(processes.directory / f"{make_unique_name()}.pcap", records)
    port = make_eal_arguments(f"net_pcap0,rx_pcap={capture}")
    return processes.start(TPM, "run", "--pace", "--core-memory", "16MB", *options, "--", *port)
