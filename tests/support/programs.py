"""Finds and runs the programs. TRUMPET_BUILD names the build directory to test."""

import json
import os
import secrets
import signal
import socket
import subprocess
import time
from datetime import datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TRUMPET_BUILD", "build")
# Without sanitizers, for loading into programs that were built without them.
OPTIMISED_BUILD = ROOT / os.environ.get("TRUMPET_OPTIMISED_BUILD", BUILD)
TPM = BUILD / "tpm/tpm"
TEM = BUILD / "tem/tem"
PLUGIN = OPTIMISED_BUILD / "src/libtrumpet-dpdk.so"

TIMEOUT_SECONDS = 60  # only a failing test waits this long
SANITIZER_MARKERS = ("Sanitizer:", "runtime error:")


def make_unique_name():
    """Returns a random name for machine-wide resources, such as namespaces and EAL prefixes."""
    return "tr" + secrets.token_hex(4)


def find_free_port(socket_type=socket.SOCK_DGRAM):
    with socket.socket(socket.AF_INET, socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_eal_arguments(*devices, lcores="0"):
    """Returns EAL arguments for the virtual `devices`, without huge pages, PCI or shared files."""
    common_options = ["--no-huge", "--no-pci", "--no-shconf", "--no-telemetry", "-m", "256"]
    cpus = ",".join(map(str, os.sched_getaffinity(0)))
    instance_options = [f"--lcores=({lcores})@({cpus})", f"--file-prefix={make_unique_name()}"]
    return common_options + instance_options + [f"--vdev={device}" for device in devices]


def wait_until(condition, description="the condition", timeout=TIMEOUT_SECONDS):
    """Polls condition() and returns its first true value. Fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.02)
    return value


def parse_json_lines(text):
    """Ignores an unterminated last line, which may still be being written."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def get_start_ns(firing):
    return round(datetime.fromisoformat(firing["time"]).timestamp() * 1000) * 1_000_000


def assert_no_sanitizer_report(stderr):
    assert not any(marker in stderr for marker in SANITIZER_MARKERS), stderr


def run_command(*command, status=0, input=None, env=None, timeout=TIMEOUT_SECONDS, **options):
    """Runs a command to its end and checks its exit status, unless `status` is None.

    `input` is text or bytes, `env` adds to the environment, and the output is text.
    """
    result = subprocess.run(
        [str(argument) for argument in command],
        input=input.encode() if isinstance(input, str) else input or b"",
        env=os.environ | (env or {}),
        capture_output=True,
        timeout=timeout,
        **options,
    )
    result.stdout = result.stdout.decode(errors="replace")
    result.stderr = result.stderr.decode(errors="replace")
    assert_no_sanitizer_report(result.stderr)
    assert status in (None, result.returncode), f"{result.args}: {result.stderr}"
    return result


def run_tpm(*arguments, **options):
    return run_command(TPM, *arguments, **options)


def run_tem(*arguments, **options):
    return run_command(TEM, *arguments, **options)


def run_replay(events, *arguments, program=TPM):
    """Returns the firings of the `events` text. `arguments` are captures and options."""
    return parse_json_lines(
        run_command(program, "replay", "--json", "-E", events, *arguments).stdout
    )


class Process:
    """A background program. Its output goes to files, so it never blocks on a pipe."""

    def __init__(self, command, log_stem, env=None, **options):
        self.command = [str(argument) for argument in command]
        self._stdout, self._stderr = Path(f"{log_stem}.out"), Path(f"{log_stem}.err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.popen = subprocess.Popen(
                self.command,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | (env or {}),
                **{"stdin": subprocess.DEVNULL} | options,
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def read_firings(self, event=None):
        return [
            line for line in parse_json_lines(self.stdout) if event in (None, line.get("event"))
        ]

    def wait_until(self, condition, description="the condition"):
        """Like the module's wait_until, but fails immediately if the process exits first."""

        def check_condition():
            has_exited = self.popen.poll() is not None
            value = condition()
            assert value or not has_exited, (
                f"{self.command} exited before {description}: {self.stderr}"
            )
            return value

        return wait_until(check_condition, description)

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.stderr or text in self.stdout, repr(text))

    def wait(self, status=0):
        self.popen.wait(TIMEOUT_SECONDS)
        assert_no_sanitizer_report(self.stderr)
        assert status in (None, self.popen.returncode), f"{self.command}: {self.stderr}"
        return self

    def stop(self, stop_signal=signal.SIGTERM, status=0):
        self.popen.send_signal(stop_signal)
        return self.wait(status)

    def kill(self):
        return self.stop(signal.SIGKILL, status=None)


class ProcessManager:
    """A context manager for background processes, which kills the remaining ones on exit."""

    def __init__(self, directory, show_logs=True):
        self.directory, self.show_logs = Path(directory), show_logs
        self.started = []

    def start(self, *command, **options):
        log_stem = self.directory / f"process{len(self.started)}"
        self.started.append(Process(command, log_stem, **options))
        return self.started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.popen.kill()
            process.popen.wait()
        for process in self.started:
            if self.show_logs:  # pytest shows this only if the test fails
                print(f"$ {' '.join(process.command)}\n{process.stderr[-4000:]}")
            assert_no_sanitizer_report(process.stderr)


class Controller:
    """A `tem serve` process. `prefix` is a command prefix, such as a Namespace's."""

    def __init__(self, processes, *options, address="127.0.0.1", prefix=(), state_directory=None):
        self.processes, self.options, self.prefix = processes, options, prefix
        self.state_directory = state_directory or processes.directory / make_unique_name()
        self.key_path = self.state_directory / "key"
        self.address = f"{address}:{find_free_port()}"
        self.start()

    def start(self):
        """Starts or restarts the process, with the same state directory and address."""
        serve_command = [
            TEM,
            "serve",
            "--state",
            self.state_directory,
            "--listen",
            self.address,
            *self.options,
        ]
        self.process = self.processes.start(*self.prefix, *serve_command)
        self.process.wait_until(
            lambda: self.run_tem("list", status=None).returncode == 0, "tem to serve"
        )

    def run_tem(self, command, *arguments, **options):
        return run_tem(command, "--state", self.state_directory, *arguments, **options)

    def query(self, command, *arguments):
        return parse_json_lines(self.run_tem(command, "--json", *arguments).stdout)

    def add_events(self, events):
        return self.run_tem("add", "-E", events)

    def start_subscriber(self, *events):
        """Returns a `tem watch --json` process that has already subscribed."""
        subscriber = self.processes.start(
            TEM, "watch", "--json", "--state", self.state_directory, *events
        )
        subscriber.wait_until(lambda: subscriber.stderr, "tem watch to subscribe")
        return subscriber

    def get_host_options(self, name, local=None):
        """Returns the options with which `tpm run` connects to this controller as `name`."""
        options = ["--controller", self.address, "--key", self.key_path, "--name", name]
        return options + (["--local", local] if local else [])

    def wait_for_hosts(self, *names):
        def are_all_up():
            return set(names) <= {host["name"] for host in self.query("hosts") if host["up"]}

        self.process.wait_until(are_all_up, f"hosts {names}")
