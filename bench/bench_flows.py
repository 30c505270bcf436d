"""The rate of one core against the number of flows. With a file name, it also draws that as SVG."""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

from support.programs import parse_json_lines, run_tpm
from workload import format_paper_events

FLOW_COUNTS = [100, 1000, 10_000, 100_000, 1_000_000]
LINE_RATE_MPPS = 14.88  # Mpps, of the smallest frames at 10 Gb/s
EVENTS = {
    "one count()": "event e when count() > 1000000000",
    "count() per 5tuple": "event e when count() > 1000000000 per 5tuple",
    "4,096 events, a third on is_lost": format_paper_events(4096),
}


def measure_rates(events: str) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="trumpet-") as directory:
        path = Path(directory) / "events"
        path.write_text(events)
        runs = (
            run_tpm("profile", "--json", "-e", path, "--flows", flow_count)
            for flow_count in FLOW_COUNTS
        )
        return [parse_json_lines(run.stdout)[0]["packets_per_second"] / 1e6 for run in runs]


def main() -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="tight")
    print(f"{'Mpps, by flows':34}" + "".join(f"{flow_count:10,}" for flow_count in FLOW_COUNTS))
    for name, events in EVENTS.items():
        rates = measure_rates(events)
        print(f"{name:34}" + "".join(f"{rate:10.1f}" for rate in rates), flush=True)
        axes.semilogx(FLOW_COUNTS, rates, marker="o", label=name)
    axes.axhline(LINE_RATE_MPPS, color="grey", linestyle="--", label="10 Gb/s")
    axes.set(xlabel="flows at a time", ylabel="million packets a second", ylim=(0, None))
    axes.legend(frameon=False)
    for path in sys.argv[1:]:
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
