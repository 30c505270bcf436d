"""Controls fake_nic.c, the test driver, inside `tpm run` or inside dpdk-testpmd with the plugin.

The settings describe the driver to imitate:

driver              its name
max_ring_size       the device shortens a ring to this
rings               how many rings of mbufs a queue holds
max_queues, mtu     the port's limit, and its MTU before it is configured
counter             0 if imissed stays 0
late_counter        imissed changes only on the command publish_counter
queue_info          0 without rte_eth_rx_queue_info_get
queue_count         0 without rte_eth_rx_queue_count
scattered           the driver has turned scatter on by itself
fixed_chains        every packet takes the descriptors of one of the MTU's size
lro_segment_size    each frame is an offloaded one, with segments of this size
watchdog            an rte_timer requests a reset while the device is broken
exit_in_init        rte_eal_init calls exit
"""

import json
import socket

from support.frames import build_udp_frame
from support.programs import BUILD, TIMEOUT_SECONDS, make_unique_name

LIBRARY = BUILD / "tests/integration/libfake-nic.so"
# The values of enum rte_eth_event_type.
RESET, REMOVAL, RECOVERING, RECOVERED = 3, 6, 12, 13


def format_command(name, value=0, port=0):
    return f"{name} {port} {value}"


def format_send(count=1, frame=None, port=0):
    return f"send {port} {count} {(frame or build_udp_frame()).hex()}"


class FakeNic:
    """Start the program with `environment`. It connects when it initialises DPDK."""

    def __init__(self, directory, **settings):
        path = directory / make_unique_name()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.settimeout(TIMEOUT_SECONDS)
        self.listener.bind(str(path))
        self.listener.listen()
        self.stream = None
        pairs = (f"{key}={value}" for key, value in (settings | {"socket": path}).items())
        self.environment = {
            "FAKE_NIC": ",".join(pairs),
            "LD_PRELOAD": str(LIBRARY),
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }

    def run(self, *commands):
        """Runs the commands while polling threads wait, and returns the driver's status."""
        if not self.stream:
            with self.listener, self.listener.accept()[0] as connection:
                connection.settimeout(TIMEOUT_SECONDS)
                self.stream = connection.makefile("rw")
        print(*commands, sep=";", file=self.stream, flush=True)
        return json.loads(self.stream.readline())

    def get_status(self):
        return self.run(format_command("status"))

    def close(self):
        (self.stream or self.listener).close()
