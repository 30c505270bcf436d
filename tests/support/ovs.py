"""Debian's unmodified Open vSwitch with DPDK, in its own namespace and directory. Needs root."""

import json
import os
import re
import shutil
import socket
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.programs import PLUGIN, make_unique_name, run_command

VSWITCHD = "/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk"


@contextmanager
def provide_loadable_plugin():
    """Yields a path from which DPDK will load the plugin.

    DPDK refuses a library under a world-writable directory. In a clone under /tmp, the path is
    that of a temporary copy in the home directory.
    """
    paths = [PLUGIN.resolve(), *PLUGIN.resolve().parents]
    if not any(path.stat().st_mode & stat.S_IWOTH for path in paths):
        yield PLUGIN
        return
    with tempfile.TemporaryDirectory(prefix=".trumpet-", dir=Path.home()) as directory:
        yield shutil.copyfile(PLUGIN, Path(directory) / PLUGIN.name)


class Switch:
    """One `netdev` bridge. With `plugin_options` None, the plugin is not loaded."""

    def __init__(self, namespace, processes, plugin, plugin_options, thread_count=2):
        self.namespace, self.directory = namespace, processes.directory / make_unique_name()
        self.directory.mkdir()
        self.environment = dict.fromkeys(
            ("OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR", "RUNTIME_DIRECTORY"), str(self.directory)
        )
        run_command(
            "ovsdb-tool",
            "create",
            self.directory / "conf.db",
            "/usr/share/openvswitch/vswitch.ovsschema",
        )
        self.database = processes.start(
            "ovsdb-server", f"--remote=punix:{self.directory}/db.sock", env=self.environment
        )
        self.database.wait_until((self.directory / "db.sock").exists, "the database's socket")
        cpus = sorted(os.sched_getaffinity(0))[:thread_count]
        eal = "--no-huge --legacy-mem -m 1024 --no-pci --file-prefix=ovs"
        eal += f" -d {plugin}" if plugin_options else ""
        settings = [
            "dpdk-init=true",
            f'dpdk-extra="{eal}"',
            "per-port-memory=true",
            f"pmd-cpu-mask={sum(1 << cpu for cpu in cpus):x}",
        ]
        self.run_vsctl(
            "--no-wait",
            "init",
            "--",
            "set",
            "Open_vSwitch",
            ".",
            *(f"other_config:{s}" for s in settings),
        )
        arguments = {"TRUMPET_ARGS": " ".join(map(str, plugin_options or ()))}
        # Its polling threads never sleep, so they run at a lower priority.
        command = [*namespace.prefix, "nice", "-n", "3", VSWITCHD, "--pidfile", "-vsyslog:off"]
        self.process = processes.start(*command, env=self.environment | arguments)
        self.run_vsctl("add-br", "br0", "--", "set", "bridge", "br0", "datapath_type=netdev")

    def run_vsctl(self, *arguments):
        return run_command("ovs-vsctl", "--timeout=50", *arguments, env=self.environment).stdout

    def add_port(self, name, device):
        options = [
            "type=dpdk",
            f'options:dpdk-devargs="{device}"',
            "options:n_rxq_desc=512",
            "options:n_txq_desc=512",
        ]
        self.run_vsctl("add-port", "br0", name, "--", "set", "Interface", name, *options)
        assert self.run_vsctl("get", "Interface", name, "error").strip() == "[]", (
            self.process.stderr
        )

    def count_received(self, *ports):
        statistics = "".join(
            self.run_vsctl("get", "Interface", port, "statistics") for port in ports
        )
        return sum(map(int, re.findall(r"\brx_packets=(\d+)", statistics)))

    def query_telemetry(self, command):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(str(self.directory / "dpdk/ovs/dpdk_telemetry.v2"))
            connection.recv(1024)
            connection.send(command.encode())
            return json.loads(connection.recv(16384))[command]
