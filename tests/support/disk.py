"""A small file system that a test can fill. Needs root."""

import os
from contextlib import contextmanager, suppress

from support.programs import run_command


@contextmanager
def mount_disk(path, size="12m"):
    path.mkdir()
    run_command("mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", path)
    try:
        yield path
    finally:
        run_command("umount", "--lazy", path)


def fill_disk(path):
    """Fills the free space with one file, and returns its path."""
    filler = path / "filler"
    with filler.open("ab", buffering=0) as file, suppress(OSError):
        while True:
            os.write(file.fileno(), bytes(65536))
    return filler
