"""Resolving the controller's name, and the controller's socket."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from support.programs import TEM, TIMEOUT_SECONDS, TPM, Controller, run_command, run_tpm

NOBODY = 65534


def isolate_resolver(namespace, hosts_path):
    """Returns a command prefix under which `hosts_path` is the only source of host names."""
    nsswitch_path = hosts_path.with_name("nsswitch.conf")
    nsswitch_path.write_text("hosts: files\n")
    script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift'
    shell = ("sh", "-c", f'{script} && exec "$@"', hosts_path, nsswitch_path)
    return (*namespace.prefix, "unshare", "--mount", *shell)


def start_monitor(processes, prefix, controller, address, *options):
    join_options = [
        "--controller",
        address,
        "--key",
        controller.key_path,
        "--name",
        "web",
        "--local",
        "none",
    ]
    command = [TPM, "run", "--interface", "lo", "--core-memory", "16MB", *join_options, *options]
    return processes.start(*prefix, *command)


def test_name_resolution_is_retried_and_follows_an_address_change(processes, network, scratch):
    namespace, hosts_path = network.add_namespace(ipv6=True), scratch / "hosts"
    hosts_path.touch()
    prefix = isolate_resolver(namespace, hosts_path)
    controller = Controller(processes, address="127.0.0.2", prefix=namespace.prefix)
    port = controller.address.split(":")[1]
    name = f"controller.test:{port}"

    doctor = run_command(
        *prefix, TPM, "doctor", "--controller", name, "--key", controller.key_path, status=1
    )
    assert "cannot find the address of 'controller.test'" in doctor.stdout
    monitor = start_monitor(processes, prefix, controller, name)
    monitor.wait_for_text("cannot find the address of 'controller.test'")
    hosts_path.write_text("127.0.0.2 controller.test\n")
    controller.wait_for_hosts("web")

    controller.process.stop()
    hosts_path.write_text("::1 controller.test\n")
    controller.address = f"[::1]:{port}"
    controller.start()
    controller.wait_for_hosts("web")
    assert f"resolves to [::1]:{port}" in monitor.stop().stderr


def test_blocked_lookup_delays_neither_detection_nor_exit(processes, network, controller, scratch):
    os.mkfifo(scratch / "hosts")  # getaddrinfo blocks in open()
    prefix = isolate_resolver(network.add_namespace(), scratch / "hosts")
    events = ["--json", "-E", "event idle when count() = 0 every 50ms"]
    monitor = start_monitor(processes, prefix, controller, "controller.test", *events)
    monitor.wait_until(lambda: len(monitor.read_firings()) > 5)
    threads = Path(f"/proc/{monitor.pid}/task").glob("*/comm")
    assert [path.read_text() for path in threads].count("trumpet-resolve\n") == 1
    monitor.stop()


@pytest.mark.parametrize("address", ["10.0.0.256", "two words", "a..b", "x" * 64 + ".test"])
def test_malformed_controller_name_is_a_usage_error(controller, address):
    options = ["--controller", address, "--key", controller.key_path, "--interface", "absent0"]
    assert "neither an address nor a host name" in run_tpm("run", *options, status=2).stderr


@pytest.mark.parametrize(
    ("listen", "client", "targets"),
    [
        ("0.0.0.0", "127.0.0.1", ["127.0.0.2", "127.0.0.3"]),
        ("[::]", "127.0.0.1", ["127.0.0.2", "127.0.0.3"]),
        ("[::]", "::1", ["fd00::2", "fd00::3"]),
    ],
)
def test_controller_replies_from_the_requested_address(processes, network, listen, client, targets):
    namespace = network.add_namespace(ipv6=True)
    for address in ("fd00::2", "fd00::3"):
        namespace.run_ip(f"address add {address}/128 dev lo nodad")
    controller = Controller(processes, address=listen, prefix=namespace.prefix)
    port = int(controller.address.rpartition(":")[2])
    family = socket.AF_INET6 if ":" in client else socket.AF_INET

    with namespace.open_socket(family) as host, namespace.open_socket() as recorder:
        recorder.bind(("127.0.0.1", 0))
        recorder.settimeout(TIMEOUT_SECONDS)
        monitor = start_monitor(processes, namespace.prefix, controller, recorder.getsockname()[1])
        hello = recorder.recv(2000)
        monitor.kill()
        host.bind((client, 0))
        host.settimeout(TIMEOUT_SECONDS)
        for target in targets:
            host.sendto(hello, (target, port))
            assert host.recvfrom(2000)[1][:2] == (target, port)


def test_service_gets_its_socket_buffer_and_drops_the_capability(processes, network, scratch):
    namespace = network.add_namespace()
    program = shutil.copy(TEM, scratch)  # the build directory may be closed to other users
    os.chown(scratch, NOBODY, NOBODY)
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    capability = ["--inh-caps=+net_admin", "--ambient-caps=+net_admin"]
    options = ["--state", scratch / "state", "--drop-net-admin", "--hook", "page=/bin/true"]
    server = processes.start(*namespace.prefix, *user, *capability, program, "serve", *options)
    server.wait_for_text("listening")

    assert f"rb{64 << 20}," in namespace.run("ss", "-uamn").stdout  # the kernel doubles the size
    for path in Path(f"/proc/{server.pid}/task").glob("*/status"):
        assert re.findall(r"Cap(?:Inh|Prm|Eff|Amb):\t(\w+)", path.read_text()) == ["0" * 16] * 4
