"""Live monitors on constant-rate traffic from a DPDK virtual port, which need no root."""

from support.captures import MS, space_frames, write_pcap
from support.frames import build_udp_frame
from support.programs import TIMEOUT_SECONDS, TPM, make_eal_arguments, make_unique_name

GAP_NS = 10 * MS


def start_paced_monitor(processes, *options, frames=None, **process_options):
    """Starts a `tpm run` that receives `frames` in rotation, one every 10 ms, for 2 minutes."""
    frames = frames or [build_udp_frame()]
    repeat_count = 2 * TIMEOUT_SECONDS * 100 // len(frames)
    path = write_pcap(
        processes.directory / f"{make_unique_name()}.pcap",
        space_frames(frames * repeat_count, GAP_NS),
    )
    port = make_eal_arguments(f"net_pcap0,rx_pcap={path}")
    return processes.start(TPM, "run", "--pace", *options, "--", *port, **process_options)


def start_paced_host(controller, name="web", local="10.0.0.2", frames=None):
    """Starts a paced monitor, and returns it once it has connected to `controller`."""
    options = controller.get_host_options(name, local)
    monitor = start_paced_monitor(controller.processes, *options, frames=frames)
    controller.wait_for_hosts(name)
    return monitor
