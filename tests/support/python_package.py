"""Installs the package in python/ as a user does, for the tests and benchmarks of one process."""

import sys
import tempfile
from functools import cache
from pathlib import Path

from support.programs import ROOT, run_command, run_tpm


@cache
def _install_into_temporary_directory():
    directory = tempfile.TemporaryDirectory(prefix="trumpet-")
    options = ["--quiet", "--no-deps", "--target", directory.name]
    run_command(sys.executable, "-m", "pip", "install", *options, ROOT / "python", timeout=600)
    sys.path.insert(0, directory.name)
    return directory


def install_package():
    """Makes `trumpet` importable, and returns the directory for PYTHONPATH."""
    return _install_into_temporary_directory().name


def run_application(name, *arguments, **options):
    command = [sys.executable, "-m", f"trumpet.applications.{name}", *arguments]
    return run_command(*command, env={"PYTHONPATH": install_package()}, timeout=300, **options)


def export_vectors(capture_path):
    """Returns the path of a new file with the capture's vectors."""
    path = Path(capture_path).with_suffix(".vectors")
    run_tpm("replay", f"--export=vectors=file:{path}", capture_path, timeout=300)
    return path
