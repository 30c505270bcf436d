"""A private PostgreSQL server, on a Unix socket in a temporary directory."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

from support.programs import run_command


class Postgres:
    def __init__(self, processes):
        self.processes = processes
        self.bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.directory = Path(tempfile.mkdtemp(prefix="trumpet-"))
        self.run_options = {"cwd": "/"}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.run_options["user"] = "nobody"
            shutil.chown(self.directory, "nobody")
        self.uri = f"postgresql:///postgres?host={self.directory}&user=trumpet"
        options = ["--no-sync", "-U", "trumpet", "-A", "trust", "-E", "UTF8", "--locale=C"]
        run_command(
            self.bin_directory / "initdb", *options, self.directory / "data", **self.run_options
        )
        self.start()

    def start(self):
        options = ["-D", self.directory / "data", "-k", self.directory, "-c", "listen_addresses="]
        self.process = self.processes.start(
            self.bin_directory / "postgres", *options, **self.run_options
        )
        self.process.wait_for_text("ready to accept connections")

    def stop(self):
        self.process.stop(signal.SIGINT, status=None)

    def execute(self, sql):
        return run_command(self.bin_directory / "psql", "-XAtc", sql, self.uri).stdout.strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)
