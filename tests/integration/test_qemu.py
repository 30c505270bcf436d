"""`tpm run` on DPDK's real PCI drivers, in one QEMU guest."""

import re
import tempfile

import pytest

from support.frames import build_udp_frame
from support.programs import ProcessManager, parse_json_lines
from vm import NICS, VirtualMachine
from windows import WindowReader

EVENT = "event e show count(), sum(volume) every 200ms"
RING_SIZES = {"virtio-net-pci": 256, "e1000e": 4096, "vmxnet3": 4096}


@pytest.fixture(scope="module")
def vm():
    with tempfile.TemporaryDirectory(prefix="trumpet-") as name, ProcessManager(name) as processes:
        machine = VirtualMachine(processes)
        yield machine
        machine.close()


class GuestMonitor(WindowReader):
    """A `tpm run` in the guest, on NICs that it is given by their short PCI addresses."""

    def __init__(self, vm, models, *options):
        self.vm, self.wait_until = vm, vm.process.wait_until
        self.offsets = {path: path.stat().st_size for path in (vm.stdout, vm.stderr)}
        devices = " ".join(f"-a {NICS[model]}" for model in models)
        options = f"{' '.join(options)} --json --core-memory 16MB -E '{EVENT}'"
        vm.run(f"tpm run {options} -- -l 0 {devices} >&4 2>&5 &")

    def read_output(self, path):
        return path.read_bytes()[self.offsets[path] :].decode()

    def read_firings(self):
        return parse_json_lines(self.read_output(self.vm.stdout))

    def read_messages(self):
        return self.read_output(self.vm.stderr)

    def wait_for_message(self, text, count=1):
        self.wait_until(lambda: self.read_messages().count(text) >= count, repr(text))

    def stop(self):
        """Returns the ports' summaries."""
        assert self.vm.run("kill $!; wait $!") == 0
        self.vm.run("stty raw <&4; stty raw <&5")  # which waits until the output has been sent
        return re.findall(r"^0000:\S+: (.*)$", self.read_messages(), re.MULTILINE)


@pytest.fixture
def start_monitor(vm):
    monitors = []

    def start(models, *options):
        monitors.append(GuestMonitor(vm, models, *options))
        monitors[-1].wait_for_complete_window()
        return monitors[-1]

    yield start
    vm.run("kill -KILL $! 2>/dev/null; wait; stty raw <&4; stty raw <&5")
    for monitor in monitors:
        print(monitor.read_messages())


def send_and_count(monitor, model, frames):
    """Sends `frames` and checks the totals. They must fit vmxnet3's ring, which drops excess."""
    count, volume = monitor.get_total(), monitor.get_total("sum(volume)")
    assert monitor.vm.send_frames(model, frames) == len(frames)
    monitor.wait_for_total(count + len(frames))
    assert monitor.get_total("sum(volume)") == volume + sum(len(frame) - 14 for frame in frames)


@pytest.mark.parametrize("model", NICS)
def test_counts_are_exact_and_survive_a_link_flap(vm, start_monitor, model):
    monitor = start_monitor([model])
    frames = [build_udp_frame(src_port=n, volume=46 + n % 1455) for n in range(3000)]
    multicast = bytes.fromhex("01005e000001") + build_udp_frame(dst="224.0.0.1")[6:]
    for _ in range(3):
        send_and_count(monitor, model, [*frames, multicast])

    down_count, up_count = (monitor.read_messages().count(f"has {x} link") for x in ("no", "a"))
    vm.call_qemu("set_link", name=model, up=False)
    monitor.wait_for_message("has no link", down_count + 1)
    monitor.wait_for_windows(1)  # which may have ended before the link went down
    assert all(window.is_partial for window in monitor.wait_for_windows(3))
    vm.call_qemu("set_link", name=model, up=True)
    monitor.wait_for_message("has a link", up_count + 1)
    monitor.wait_for_complete_window()
    send_and_count(monitor, model, frames[:997])
    [summary] = monitor.stop()
    assert summary.startswith("10,000 received")


@pytest.mark.parametrize("model", NICS)
def test_drops_are_marked(vm, start_monitor, model):
    monitor = start_monitor([model])
    send_and_count(monitor, model, [build_udp_frame()] * 100)
    assert vm.run("kill -STOP $!; until grep -q stopped /proc/$!/status; do :; done") == 0
    first = len(monitor.read_firings())
    accepted = vm.send_frames(model, [build_udp_frame()] * 6000, timeout=3)
    vm.run("kill -CONT $!")
    monitor.wait_until(lambda: monitor.get_total() >= 100 + RING_SIZES[model] - 1, "the full ring")
    monitor.wait_for_complete_window()
    [summary] = monitor.stop()

    assert next(w for w in monitor.read_windows()[first:] if w.values["count()"]).is_partial
    received = monitor.get_total()
    assert received < 6100
    if model == "vmxnet3":
        assert summary == f"{received:,} received, {6100 - received:,} dropped"
    else:  # QEMU refuses the excess, as it would leave it in a tap's queue, and counts nothing
        assert received == 100 + accepted
        assert summary.startswith(f"{received:,} received, possibly some dropped")


def test_jumbo_frames_are_received_and_forwarded(vm, start_monitor):
    monitor = start_monitor(["virtio-net-pci", "e1000e"], "--mtu", "8000", "--forward")
    frame = build_udp_frame(volume=8000)
    for source, destination in [("virtio-net-pci", "e1000e"), ("e1000e", "virtio-net-pci")]:
        send_and_count(monitor, source, [frame])
        vm.link_sockets[destination].settimeout(60)
        assert vm.link_sockets[destination].recv(10_000) == frame
    assert monitor.stop() == ["1 received, 0 dropped"] * 2


def test_unplugged_nic_is_released(vm, start_monitor):
    """The last test, since the guest does not get the NIC back."""
    monitor = start_monitor(["virtio-net-pci", "vmxnet3"], "--mtu", "8000")
    vm.call_qemu("device_del", id="virtio-net-pci")
    monitor.wait_for_message("port 0000:01:00.0 was removed")
    monitor.wait_until(lambda: vm.run("test -e /sys/bus/pci/devices/0000:01:00.0"), "the removal")
    send_and_count(monitor, "vmxnet3", [build_udp_frame(volume=8000)] * 100)
    assert all(window.is_partial for window in monitor.wait_for_windows(2))
    monitor.stop()
