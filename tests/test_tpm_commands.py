"""`tpm run` on DPDK ports, `tpm flows`, `tpm profile` and `tpm doctor`."""

import csv
import socket
import time

import pytest

from support.captures import MS, space_frames, write_pcap
from support.frames import TcpConnection, build_udp_frame
from support.interfaces import drop_privileges
from support.paced_monitor import start_paced_monitor
from support.programs import (
    TIMEOUT_SECONDS,
    TPM,
    get_start_ns,
    make_eal_arguments,
    parse_json_lines,
    run_command,
    run_tpm,
)
from support.traffic import send_datagrams

COUNT = "event e show count() every 50ms"


def sum_counts(monitor):
    return sum(firing["values"]["count()"] for firing in monitor.read_firings())


@pytest.mark.parametrize("forward", [True, False], ids=["a pair of ports", "two mirrors"])
def test_every_packet_counts_once(forward, processes, scratch):
    path = write_pcap(
        scratch / "in.pcap", space_frames([build_udp_frame(src_port=n) for n in range(500)])
    )
    ports = [f"net_pcap{n},rx_pcap={path},tx_pcap={scratch}/out{n}.pcap" for n in range(2)]
    eal = make_eal_arguments(*ports, lcores="0-1")
    monitor = processes.start(
        TPM, "run", *["--forward"] * forward, "--json", "-E", COUNT, "--", *eal
    )
    monitor.wait_until(lambda: sum_counts(monitor) == 1000)
    assert ("on 1 core" if forward else "on 2 cores") in monitor.stop().stderr
    assert sum_counts(monitor) == 1000
    for index in range(2):
        sent = run_command("tcpdump", "-nr", scratch / f"out{index}.pcap").stdout.splitlines()
        assert len(sent) == (500 if forward else 0)


VOLUME = "event e where dstPort = 2000 show count(), sum(volume) every 50ms"


def sum_volume(monitor):
    return sum(firing["values"]["sum(volume)"] for firing in monitor.read_firings())


def test_capture_with_a_snap_length_counts_original_lengths(processes, scratch):
    path = write_pcap(
        scratch / "in.pcap", space_frames([build_udp_frame(volume=1500)] * 100), snap_length=96
    )
    eal = make_eal_arguments(f"net_pcap0,rx_pcap={path}")
    monitor = processes.start(TPM, "run", "--json", "-E", VOLUME, "--", *eal)
    monitor.wait_until(lambda: sum_counts(monitor) == 100)
    assert sum_volume(monitor) == 150_000


@pytest.mark.parametrize("arguments", ["", ",framesz=4096"])
def test_af_packet_counts_truncated_frames_and_follows_its_link(
    arguments, network, processes, traffic
):
    host, peer = network.add_host_pair()
    for namespace in (host, peer):
        namespace.run_ip("link set eth0 mtu 9000")
    sender = traffic.connect_udp(peer, host, 2000)
    eal = make_eal_arguments(f"net_af_packet0,iface=eth0{arguments}")
    monitor = processes.start(*host.prefix, TPM, "run", "--json", "-E", VOLUME, "--", *eal)
    monitor.wait_for_text("watching")
    volumes = [1968, 1969, 4016, 4017, 9000]  # around the slot sizes of the two rings
    for volume in volumes:
        send_datagrams(sender, 10, volume)
    monitor.wait_until(lambda: sum_counts(monitor) == 50)
    assert sum_volume(monitor) == 10 * sum(volumes)

    peer.run_ip("link set eth0 down")
    monitor.wait_for_text("port net_af_packet0 has no link")
    down_ns = time.time_ns()
    monitor.wait_until(lambda: get_start_ns(monitor.read_firings()[-1]) > down_ns + 100 * MS)
    assert all(
        "partial" in firing for firing in monitor.read_firings() if get_start_ns(firing) > down_ns
    )
    peer.run_ip("link set eth0 up")
    monitor.wait_until(lambda: "partial" not in monitor.read_firings()[-1], "a complete window")


def test_rtt_samples_survive_two_mirror_ports(network, processes):
    host, tap = network.add_namespace(), network.add_namespace()
    for index in range(2):
        network.add_link(host, f"eth{index}", tap, f"eth{index}")
    eal = make_eal_arguments(*(f"net_af_packet{n},iface=eth{n}" for n in range(2)), lcores="0-1")
    event = "event e show count(), count(rtt) every 50ms"
    monitor = processes.start(*host.prefix, TPM, "run", "--json", "-E", event, "--", *eal)
    monitor.wait_for_text("watching")
    connection = TcpConnection()
    with tap.open_socket(socket.AF_PACKET, socket.SOCK_RAW) as sender, tap.enter():
        for _ in range(300):
            sender.sendto(connection.client.send(100), ("eth1", 0))
            sender.sendto(connection.server.send(), ("eth0", 0))
            time.sleep(0.001)
    monitor.wait_until(lambda: sum_counts(monitor) == 600)
    assert sum(firing["values"]["count(rtt)"] for firing in monitor.read_firings()) == 300


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--interface", "absent0"], "absent0"),
        (["--", *make_eal_arguments()], "port"),
        (["--", *make_eal_arguments("net_pcap0,rx_pcap=/absent.pcap")], "absent.pcap"),
    ],
    ids=["interface", "no port", "file"],
)
def test_port_start_failure_prints_one_error_line(arguments, cause):
    [line] = run_tpm("run", "-E", COUNT, *arguments, status=1).stderr.splitlines()
    assert cause in line or "CAP_NET_RAW" in line


def test_wrong_key_is_reported(controller, processes, scratch):
    (scratch / "wrong").write_text(f"trumpet-key-1 {'ab' * 32}\n")
    options = ["--controller", controller.address, "--key", scratch / "wrong", "--local", "none"]
    start_paced_monitor(processes, *options).wait_for_text("key is not one of its keys")
    assert controller.query("hosts") == []


@pytest.fixture
def mixed_capture(tmp_path):
    connection = TcpConnection()
    first, other = connection.client.send(960), build_udp_frame()
    frames = [
        first,
        other,
        other,
        first,
        other,
        connection.server.send(),
        connection.client.send(960),
        connection.server.send(),
    ]
    return write_pcap(tmp_path / "mixed.pcap", space_frames(frames, 3600_000 * MS // 4))


def test_flows_sums_the_entire_capture(mixed_capture):
    rows = parse_json_lines(run_tpm("flows", "--json", mixed_capture).stdout)
    assert [row["bytes"] for row in rows] == [3000, 300, 80]
    del rows[0]["flow"]
    assert rows[0] == pytest.approx(
        {
            "packets": 3,
            "bytes": 3000,
            "rate": 2000 / 5400,
            "lost": 1,
            "rtt": 900,
            "gap_mean": 2,
            "gap_p99": 2,
            "start": "2023-11-14T22:13:20.000Z",
            "duration": 5400,
            "flags": "A",
        }
    )


def test_flows_sorts_filters_and_lists_intervals(mixed_capture):
    rows = list(
        csv.DictReader(
            run_tpm(
                "flows", "--csv", "--every", "1h", "--top", "1", "--sort", "packets", mixed_capture
            ).stdout.splitlines()
        )
    )
    assert len({row["time"] for row in rows}) == len(rows) > 1
    table = run_tpm("flows", "--where", "protocol = udp", mixed_capture).stdout.splitlines()
    assert len(table) == 2 and table[1].split()[4:6] == ["3", "300"]
    assert "--sort" in run_tpm("flows", "--sort", "size", mixed_capture, status=2).stderr


def test_flows_on_a_live_port_match_its_counters(processes, mixed_capture):
    eal = make_eal_arguments(f"net_pcap0,rx_pcap={mixed_capture}")
    monitor = processes.start(TPM, "flows", "--json", "--every", "100ms", "--", *eal)
    monitor.wait_for_text("8 received, 0 dropped")
    assert sum(row["packets"] for row in monitor.stop().read_firings()) == 8


def test_profile_reports_a_rate_for_each_flow_length():
    event = "event e where dstIP = 2001:db8::/64 when count() > 9 per srcIP"
    options = ["--flows", "100", "--duration", "20ms", "--core-memory", "16MB"]
    rows = parse_json_lines(run_tpm("profile", "--json", "-E", event, *options).stdout)
    assert [row["packets_a_flow"] for row in rows] == [0, 10, 1]
    for row in rows:
        slowest = max(row["core_ns"], row["control_ns"])
        assert row["packets_per_second"] == pytest.approx(1e9 / slowest, rel=0.05)


def test_doctor_names_each_problem_with_its_fix(controller, scratch):
    files = {
        "kernel/mm/transparent_hugepage/enabled": "always madvise [never]",
        "bus/pci/devices/0000:01:00.0/class": "0x020000",
        "bus/pci/devices/0000:02:00.0/class": "0x020000",
        "bus/pci/devices/0000:02:00.0/numa_node": "1",
        "bus/pci/devices/0000:03:00.0/class": "0x020000",
    }
    for name, text in files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text + "\n")
    (scratch / "bus/pci/devices/0000:02:00.0/driver").symlink_to("../../drivers/vfio-pci")
    (scratch / "bus/pci/devices/0000:03:00.0/driver").symlink_to("../../drivers/mlx5_core")
    options = ["--sysfs", scratch, "--controller", controller.address, "--key", controller.key_path]

    report = run_tpm("doctor", *options, status=1).stdout
    for fix in ("--bind vfio-pci 0000:01:00.0", "--node 1", "--setup", "echo madvise"):
        assert fix in report
    assert "--interface or with -- -a 0000:03:00.0" in report
    assert report.count("PROBLEM") == report.count("fix:")
    assert "takes the key" in report and controller.query("hosts") == []
    controller.process.stop()
    assert "does not answer" in run_tpm("doctor", *options, status=1).stdout


def test_doctor_advises_an_upgrade_for_another_protocol_version(controller, processes):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as relay:
        relay.bind(("127.0.0.1", 0))
        relay.settimeout(TIMEOUT_SECONDS)
        options = ["--controller", "{}:{}".format(*relay.getsockname())]
        doctor = processes.start(TPM, "doctor", *options, "--key", controller.key_path)
        hello, doctor_address = relay.recvfrom(2000)
        address, port = controller.address.split(":")
        relay.sendto(bytes([hello[0] + 1]) + hello[1:], (address, int(port)))
        while (reply := relay.recvfrom(2000))[1] == doctor_address:
            pass  # a retransmitted hello
        relay.sendto(reply[0], doctor_address)
    report = doctor.wait(status=1).stdout
    assert "another version of the protocol" in report
    assert "same version of tpm and tem" in report and "--key" not in report


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["net_raw", "bpf"], "this user may watch them"),
        (["net_raw"], "without CAP_BPF"),
        (["bpf"], "without CAP_NET_RAW"),
    ],
)
def test_doctor_names_the_missing_capability(network, capabilities, expected):
    command = [*drop_privileges(*capabilities), TPM, "doctor"]
    report = network.add_namespace().run(*command, status=None).stdout
    assert expected in report
    assert ("setcap" in report) == ("without" in expected)
