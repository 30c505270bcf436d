"""`tpm run` and the plugin on the test driver, which imitates what real drivers' source does."""

import subprocess
import time

import pytest

from fake_nic import RECOVERED, RECOVERING, REMOVAL, RESET, FakeNic, format_command, format_send
from support.captures import MS
from support.frames import TcpConnection, build_udp_frame
from support.ovs import provide_loadable_plugin
from support.programs import TPM, make_eal_arguments, parse_json_lines, run_command
from windows import WindowReader

COUNT = "event e show count() every 5ms"
VIRTIO = {"driver": "net_virtio", "counter": 0, "queue_info": 0, "queue_count": 0}
VIRTIO |= {"max_ring_size": 256}


def get_eal_arguments(port_count=1, lcores="0"):
    return make_eal_arguments(*(f"net_null{n}" for n in range(port_count)), lcores=lcores)


class Monitor(WindowReader):
    def __init__(self, nic, process, output):
        self.nic, self.process, self.output = nic, process, output
        self.wait_until = process.wait_until

    def read_firings(self):
        return parse_json_lines(self.output.read_text()) if self.output.exists() else []

    def wait_for_text(self, text):
        self.process.wait_for_text(text)

    def assert_partial_for_100_ms(self):
        now_ns = time.time_ns()
        self.assert_partial_between(now_ns, now_ns + 100 * MS)

    def assert_receiving(self, port=0):
        self.wait_for_complete_window()
        expected = self.get_total() + 100
        self.nic.run(format_send(100, port=port))
        self.wait_for_total(expected)


@pytest.fixture
def create_nic(scratch):
    nics = []

    def create(**settings):
        nics.append(FakeNic(scratch, **settings))
        return nics[-1]

    yield create
    for nic in nics:
        nic.close()


@pytest.fixture
def start_tpm(processes, scratch, create_nic):
    def start(*options, events=COUNT, port_count=1, lcores="0", **settings):
        nic, output = create_nic(**settings), scratch / "firings"
        options = [*options, "--json", "-o", output, "--core-memory", "16MB", "-E", events]
        eal = get_eal_arguments(port_count, lcores)
        process = processes.start(TPM, "run", *options, "--", *eal, env=nic.environment)
        monitor = Monitor(nic, process, output)
        monitor.wait_for_complete_window()
        return monitor

    return start


@pytest.fixture
def start_plugin(processes, scratch, create_nic):
    def start(*options, events=COUNT, port_count=1, commands="set fwd rxonly", **settings):
        nic, output = create_nic(**settings), scratch / "firings"
        arguments = {"TRUMPET_ARGS": f"--json -o {output} --core-memory 16MB -E '{events}'"}
        eal = [*get_eal_arguments(port_count, "0-1"), "-d", plugin]
        options = ["-i", "--total-num-mbufs=16384", "--no-flush-rx", "--rxd=1024", *options]
        process = processes.start(
            *("dpdk-testpmd", *eal, "--", *options),
            env=nic.environment | arguments,
            stdin=subprocess.PIPE,
            bufsize=0,
        )
        process.popen.stdin.write(f"{commands}\nstart\n".encode())
        monitor = Monitor(nic, process, output)
        monitor.wait_for_complete_window()
        return monitor

    with provide_loadable_plugin() as plugin:
        yield start


@pytest.fixture(params=["start_tpm", "start_plugin"])
def start_monitor(request):
    return request.getfixturevalue(request.param)


def overflow_during_delay(monitor, count, frame=None, port=0):
    """Overflows a ring during a 25 ms stall, which alone is too short to make windows partial."""
    status = monitor.nic.run(format_command("sleep_ms", 25), format_send(count, frame, port))
    monitor.assert_partial_between(status["start_ns"] + MS, status["end_ns"])


@pytest.mark.parametrize(
    "settings",
    [{}, VIRTIO, {"driver": "net_ena", "late_counter": 1, "queue_info": 0, "queue_count": 0}],
    ids=["timely counter", "no counter and a short ring", "late counter"],
)
def test_every_window_of_an_overflow_is_partial(start_monitor, settings):
    settings = {"max_ring_size": 1024} | settings
    monitor = start_monitor(port_count=2, **settings)
    for overflow_count, port in enumerate((0, 1, 0, 1), 1):
        overflow_during_delay(monitor, settings["max_ring_size"] + 1, port=port)
        monitor.wait_for_total(overflow_count * settings["max_ring_size"])
        monitor.wait_for_complete_window()


@pytest.mark.parametrize("queue_count", [0, 1])
def test_mbuf_chain_uses_several_descriptors(start_monitor, queue_count):
    monitor = start_monitor(max_ring_size=512, scattered=1, counter=0, queue_count=queue_count)
    overflow_during_delay(monitor, 110, build_udp_frame(volume=9000))


def test_small_packets_use_full_length_chains_on_mlx5(start_plugin):
    options = ["--max-pkt-len=9000", "--enable-scatter"]
    monitor = start_plugin(*options, driver="mlx5_pci", fixed_chains=1, counter=0, queue_count=0)
    overflow_during_delay(monitor, 1024 // 8 + 1)


@pytest.mark.parametrize("queue_count", [0, 1])
def test_backlog_that_fits_the_ring_is_not_a_loss(start_tpm, queue_count):
    monitor = start_tpm(queue_count=queue_count)
    for expected in (3000, 6000, 9000):
        monitor.nic.run(format_send(3000))
        monitor.wait_for_total(expected)
    assert "9,000 received, 0 dropped" in monitor.process.stop().stderr


def test_summary_does_not_claim_zero_drops_without_a_counter(start_tpm):
    monitor = start_tpm(**VIRTIO)
    monitor.nic.run(format_send(1000))
    monitor.wait_for_total(256)
    assert "256 received, possibly some dropped" in monitor.process.stop().stderr


def test_late_counter_adds_its_drops_once(start_tpm):
    monitor = start_tpm(driver="net_ena", late_counter=1)
    overflow_during_delay(monitor, 12_000)
    monitor.wait_for_total(4096)
    monitor.wait_for_complete_window()
    monitor.nic.run(format_command("publish_counter"))
    summary = monitor.process.stop().stderr
    assert "4,096 received, 7,904 dropped" in summary
    assert "7,904 dropped before the monitor saw them" in summary


def wait_for_statistics(monitor):
    """Returns once a statistics read has both started and finished."""
    expected = monitor.nic.get_status()["statistics_calls"] + 2
    monitor.wait_until(lambda: monitor.nic.get_status()["statistics_calls"] >= expected)


def test_drops_inside_the_nic_make_windows_partial(start_monitor):
    monitor = start_monitor()
    wait_for_statistics(monitor)
    status = monitor.nic.run(format_command("missed", 5))
    wait_for_statistics(monitor)
    windows = monitor.get_windows_between(status["end_ns"], time.time_ns())
    assert any(window.is_partial for window in windows)
    monitor.assert_receiving()


def test_statistics_never_delay_the_polling_thread(start_monitor):
    monitor = start_monitor(max_ring_size=1024)
    monitor.nic.run(format_command("block_statistics", 1))
    monitor.wait_until(lambda: monitor.nic.get_status()["has_blocked_statistics"])
    overflow_during_delay(monitor, 5000)
    monitor.wait_for_total(1024)
    monitor.assert_receiving()
    assert monitor.nic.get_status()["statistics_calls_while_polling"] == 0


def test_oversized_frames_are_drops_and_checksum_errors_are_not(start_tpm):
    monitor = start_tpm(driver="net_ixgbe")
    monitor.nic.run(format_command("checksum_errors", 50), format_command("oversized", 7))
    monitor.wait_for_text("drops frames that exceed its MTU of 1500; raise it with --mtu")
    assert "0 received, 7 dropped" in monitor.process.stop().stderr


@pytest.mark.parametrize(
    ("options", "initial_mtu", "mtu", "buffer_size"),
    [([], 1500, 1500, 2048), ([], 4000, 4000, 4096), (["--mtu", "9000"], 1500, 9000, 9216)],
)
def test_frame_of_the_mtu_fits_one_mbuf(start_tpm, options, initial_mtu, mtu, buffer_size):
    status = start_tpm(*options, mtu=initial_mtu).nic.get_status()
    assert (status["mtu"], status["buffer_size"], status["scatter"]) == (mtu, buffer_size, 0)


def test_vmxnet3_gets_a_power_of_two_of_queues_and_mbufs_for_two_rings(start_tpm):
    monitor = start_tpm(driver="net_vmxnet3", rings=2, max_queues=8, lcores="0-2")
    assert monitor.nic.get_status()["queues"] == 2


@pytest.mark.parametrize(("options", "expected"), [([], 1), (["--no-promiscuous"], 0)])
def test_promiscuous_mode_includes_multicast(start_tpm, options, expected):
    status = start_tpm(*options).nic.get_status()
    assert status["promiscuous"] == status["allmulticast"] == expected


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        (["--mtu", "9001"], {}, "--mtu is 9001, but port net_null0 supports 46 to 9000"),
        ([], {"exit_in_init": 1}, "DPDK refuses its arguments: unknown argument --wrong!"),
    ],
    ids=["MTU", "EAL exits"],
)
def test_invalid_argument_prints_one_error_line(create_nic, options, settings, cause):
    command = [TPM, "run", "-E", COUNT, *options, "--", *get_eal_arguments()]
    assert (
        run_command(*command, env=create_nic(**settings).environment, status=2).stderr
        == f"tpm: {cause}\n"
    )


def test_driver_error_is_shown(start_tpm):
    monitor = start_tpm()
    monitor.nic.run(format_command("log_error", 42))
    monitor.wait_for_text("warning: DPDK: error 42")


def test_windows_are_partial_while_the_link_is_down(start_monitor):
    monitor = start_monitor()
    monitor.nic.run(format_command("link", 0))
    monitor.wait_for_text("port net_null0 has no link")
    monitor.assert_partial_for_100_ms()
    monitor.nic.run(format_command("link", 1))
    monitor.wait_for_text("port net_null0 has a link")
    monitor.assert_receiving()


def test_one_link_down_is_partial_for_mirrors_but_not_for_a_switch(request, start_monitor):
    monitor = start_monitor(port_count=2)
    wait_for_statistics(monitor)
    monitor.nic.run(format_command("link", 0, port=1))
    monitor.wait_for_text("port net_null1 has no link")
    if request.node.callspec.params["start_monitor"] == "start_tpm":
        monitor.assert_partial_for_100_ms()
    else:
        monitor.assert_receiving()


@pytest.mark.parametrize("options", [[], ["--forward"]], ids=["mirrors", "in line"])
def test_port_is_reset_until_that_succeeds(start_tpm, options):
    monitor = start_tpm(*options, port_count=2, lcores="0-1")
    failure = format_command("failing_resets", 1), format_command("broken", 1)
    start_ns = monitor.nic.run(*failure, format_command("event", RESET))["end_ns"]
    monitor.wait_for_text("port net_null0 cannot be reset: the PF does not answer")
    monitor.wait_for_text("port net_null0 is receiving again")
    monitor.assert_partial_between(start_ns + MS, start_ns + 1000 * MS)
    monitor.assert_receiving()
    status = monitor.nic.get_status()
    assert (status["resets"], status["polls_while_stopped"]) == (2, 0)
    assert status["promiscuous"] and status["allmulticast"]
    monitor.process.stop()


def test_watchdog_of_ena_runs(start_tpm):
    monitor = start_tpm(driver="net_ena", watchdog=1)
    monitor.nic.run(format_command("broken", 1))
    monitor.wait_for_text("port net_null0 is receiving again")
    monitor.assert_receiving()
    monitor.process.stop()


def test_plugin_waits_for_the_program_to_reset_a_port(start_plugin):
    monitor = start_plugin()
    monitor.nic.run(format_command("broken", 1), format_command("event", RESET))
    monitor.wait_for_text("port net_null0 needs a reset")
    monitor.assert_partial_for_100_ms()
    monitor.process.popen.stdin.write(b"stop\nport stop 0\nport reset 0\nport start 0\nstart\n")
    monitor.wait_for_text("port net_null0 is receiving again")
    monitor.assert_receiving()


def test_self_recovering_driver_is_not_reset_or_queried(start_monitor):
    monitor = start_monitor()
    monitor.nic.run(format_command("event", RECOVERING))
    monitor.wait_for_text("is recovering from a device error")
    calls = monitor.nic.get_status()["statistics_calls"]
    monitor.assert_partial_for_100_ms()
    status = monitor.nic.run(format_command("event", RECOVERED))
    assert (status["statistics_calls"], status["resets"]) == (calls, 0)
    monitor.assert_receiving()


def test_tpm_exits_only_when_the_last_port_is_removed(start_tpm):
    monitor = start_tpm(port_count=2)
    monitor.nic.run(format_command("event", REMOVAL, port=1))
    monitor.wait_for_text("port net_null1 was removed")
    monitor.assert_partial_for_100_ms()
    monitor.nic.run(format_send(100))
    monitor.wait_for_total(100)
    assert monitor.nic.run(format_command("event", REMOVAL))["polls_while_stopped"] == 0
    assert "no port is left to watch" in monitor.process.wait(status=1).stderr


@pytest.mark.parametrize("lcores", ["0", "0-1"])
@pytest.mark.parametrize("exchanges_per_poll", [1, 100])
def test_rtt_samples_survive_two_ports(start_tpm, lcores, exchanges_per_poll):
    events = "event e show count(rtt), count() every 5ms"
    monitor = start_tpm(events=events, port_count=2, lcores=lcores)
    connection = TcpConnection()
    for _ in range(300 // exchanges_per_poll):
        commands = []
        for _ in range(exchanges_per_poll):
            commands.append(format_send(frame=connection.client.send(100), port=1))
            commands.append(format_send(frame=connection.server.send(200), port=0))
        monitor.nic.run(*commands)
    monitor.nic.run(format_send(frame=connection.client.send(), port=1))
    monitor.wait_for_total(601)
    assert monitor.get_total("count(rtt)") == 600


def test_software_segments_of_an_offloaded_frame_do_not_count_again(start_plugin):
    commands = "set fwd csum\nset gso segsz 1054\nport stop 0\nset port 0 gso on\nport start 0"
    events = "event e show sum(payload) every 5ms"
    monitor = start_plugin(events=events, commands=commands, lro_segment_size=1000)
    connection = TcpConnection()
    monitor.nic.run(*(format_send(frame=connection.client.send(8000)) for _ in range(10)))
    monitor.wait_for_total(80_000, "sum(payload)")
    monitor.wait_for_windows(20)
    monitor.process.popen.stdin.write(b"stop\nquit\n")
    assert "TX-packets: 80 " in monitor.process.wait().stdout
    assert monitor.get_total("sum(payload)") == 80_000
