"""Time from starting `tem query` to its first row, on four live monitors."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.frames import build_udp_frame
from support.paced_monitor import start_paced_host
from support.programs import TEM, Controller, ProcessManager, get_start_ns

HOST_COUNT, TARGET_MARGIN_MS = 4, 100
RUN_COUNTS = {10: 100, 100: 50, 1000: 15}  # by window, in ms


def measure_first_row(controller: Controller, window_ms: int) -> tuple[float, float]:
    """Returns the ms to the first row from the process's start, and from the window's end."""
    clauses = f"show count() every {window_ms}ms"
    command = [str(TEM), "query", "--json", "--state", str(controller.state_directory), clauses]
    time.sleep(random.uniform(0, window_ms / 1000))  # starts at a random phase of the window
    start_ns = time.time_ns()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as query:
        assert query.stdout
        row = query.stdout.readline()
        arrival_ns = time.time_ns()
        query.terminate()
    assert row, "the query ended without a row"
    return (arrival_ns - start_ns) / 1e6, (
        arrival_ns - get_start_ns(json.loads(row))
    ) / 1e6 - window_ms


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(Path(directory), False) as processes,
    ):
        controller = Controller(processes, "--quiet")
        for index in range(1, HOST_COUNT + 1):
            address = f"10.0.0.{index}"
            start_paced_host(controller, f"h{index}", address, [build_udp_frame(dst=address)])
        print("window   runs   first row: median       max    target   after window's end: max")
        for window_ms, run_count in RUN_COUNTS.items():
            totals, delays = zip(
                *(measure_first_row(controller, window_ms) for _ in range(run_count)), strict=True
            )
            print(
                f"{window_ms:4} ms {run_count:5} {statistics.median(totals):16.1f} ms"
                f" {max(totals):6.1f} ms {window_ms + TARGET_MARGIN_MS:6} ms {max(delays):22.1f} ms"
            )


if __name__ == "__main__":
    main()
