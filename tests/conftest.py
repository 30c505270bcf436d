"""Fixtures for the end-to-end tests. The helpers behind them are in support/."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.hooks import Webhook  # noqa: E402
from support.network import Network  # noqa: E402
from support.postgres import Postgres  # noqa: E402
from support.programs import Controller, ProcessManager  # noqa: E402
from support.traffic import Traffic  # noqa: E402

# A shell ignores SIGINT in a background job, and the programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    needs_root = item.get_closest_marker("root") or "network" in item.fixturenames
    if needs_root and os.geteuid() != 0:
        reason = "needs root, to create network namespaces and capture in them"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


@pytest.fixture
def scratch():
    """A temporary directory whose path, unlike tmp_path's, is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="trumpet-") as directory:
        yield Path(directory)


@pytest.fixture
def processes(scratch):
    """Starts background processes, and kills those still running after the test."""
    with ProcessManager(scratch) as process_manager:
        yield process_manager


@pytest.fixture
def network():
    """Creates network namespaces and links. A test that uses it needs root."""
    with Network() as namespace_manager:
        yield namespace_manager


@pytest.fixture
def controller(processes):
    """A running `tem serve` on loopback."""
    return Controller(processes)


@pytest.fixture
def postgres(processes):
    """A private PostgreSQL server."""
    with Postgres(processes) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """The `tem serve` options for each history backend."""
    return (
        [] if request.param == "sqlite" else ["--database", request.getfixturevalue("postgres").uri]
    )


@pytest.fixture
def webhook(monkeypatch):
    """An HTTP server for webhooks, which the programs reach without a proxy."""
    monkeypatch.setenv("no_proxy", "*")
    with Webhook() as server:
        yield server


@pytest.fixture
def traffic(network):
    """Opens TCP and UDP sockets on the network's hosts."""
    with Traffic() as socket_manager:
        yield socket_manager
