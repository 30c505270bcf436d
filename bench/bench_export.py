"""Flow records, packet vectors and `tpm flows` on a hypervisor's traffic, beside nfpcapd."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from bench_hypervisor import DRIVER, write_capture
from support.programs import BUILD, TPM, run_replay

PACKET_COUNT = 3_000_000
RUN_COUNT = 3
COUNT_EVENT = "event total show count() every 1s"


def measure_cpu_ns(*command: object) -> float:
    arguments = [str(argument) for argument in command]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} ended with status {process.returncode}")
    return (usage.ru_utime + usage.ru_stime) * 1e9


def compare_commands(directory: Path, capture: Path, baseline: Path | None) -> None:
    """Also leaves the capture's vectors in `directory`."""
    packet_count = sum(firing["values"]["count()"] for firing in run_replay(COUNT_EVENT, capture))
    replay = (TPM, "replay", capture, "--export")
    commands: dict[str, tuple[object, ...]] = {
        "nfpcapd": ("nfpcapd", "-r", capture, "-w", directory),
        "tpm replay, one count": (TPM, "replay", "-E", COUNT_EVENT, capture),
        "flows to an IPFIX file": (*replay, f"flows=ipfix+file:{directory}/flows"),
        "flows to a JSON file": (*replay, f"flows=file:{directory}/flows"),
        "vectors to a file": (*replay, f"vectors=file:{directory}/vectors"),
        "tpm flows": (TPM, "flows", capture),
    }
    if baseline:
        commands["tpm flows, of the baseline"] = (baseline, "flows", capture)
    runs = [[measure_cpu_ns(*command) for command in commands.values()] for _ in range(RUN_COUNT)]
    times_ns = [min(samples) / packet_count for samples in zip(*runs, strict=True)]
    print(f"{'the whole process':44} ns a packet  times as fast as nfpcapd")
    for name, time_ns in zip(commands, times_ns, strict=True):
        print(f"{name:44} {time_ns:11.0f} {times_ns[0] / time_ns:25.1f}")
    vector_bytes = (directory / "vectors").stat().st_size
    print(f"Vectors take {vector_bytes / packet_count:.1f} bytes a packet.\n")


def compare_threads(directory: Path, capture: Path) -> None:
    events = directory / "events"
    events.write_text(COUNT_EVENT)
    print(f"{'the library, ns a packet':44} {'core':>11} {'control thread':>25}")
    for name, options in (("one count", []), ("and vectors, decoded for a callback", ["vectors"])):
        result = json.loads(subprocess.check_output([DRIVER, "observe", capture, events, *options]))
        note = f"  ({result['unmeasured']:.1%} lost)" if result["unmeasured"] else ""
        print(f"{name:44} {result['core_ns']:11.1f} {result['control_ns']:25.1f}{note}")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", type=Path, help="in place of the generated traffic")
    parser.add_argument("--baseline", type=Path, help="another tpm, whose `flows` is timed too")
    arguments = parser.parse_args()
    subprocess.run(["ninja", "-C", BUILD, "--quiet", "bench/bench_hypervisor"], check=True)
    with tempfile.TemporaryDirectory(prefix="trumpet-") as name:
        directory = Path(name)
        capture = arguments.capture or write_capture(directory, 1, PACKET_COUNT)
        compare_commands(directory, capture, arguments.baseline)
        compare_threads(directory, capture)
        subprocess.run([BUILD / "bench/bench_export", directory / "vectors"], check=True)


if __name__ == "__main__":
    main()
