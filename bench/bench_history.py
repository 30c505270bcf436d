"""Stores 10 million recorded packets in SQLite and in PostgreSQL, and queries them."""

import tempfile

from support.postgres import Postgres
from support.programs import BUILD, ProcessManager, run_command


def main() -> None:
    print("packets a flow and ms    M/s  B/packet   buckets s  prefix s   5 ms s")
    for engine in ("SQLite", "PostgreSQL"):
        for density in (80, 10, 2):
            with (
                tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
                ProcessManager(directory, False) as processes,
                Postgres(processes) as server,
            ):
                uri_arguments = [server.uri] if engine == "PostgreSQL" else []
                result = run_command(
                    BUILD / "bench/bench_history", directory, density, *uri_arguments, timeout=600
                )
                print(f"{engine:14} {density:3}{result.stdout}", end="", flush=True)


if __name__ == "__main__":
    main()
