"""Prints, for each interval and source host, the times of its packets as a line of JSON."""

import json
from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trumpet import Packets, format_address, split_intervals
from trumpet.applications import command
from trumpet.packets import find_group_starts, hash_fields


class TimingProfile(NamedTuple):
    start_ns: int
    host: str
    vni: int
    offsets_ns: NDArray[np.uint64]  # from `start_ns`, ascending


def compute_profiles(batches: Iterable[Packets], interval_ns: int) -> Generator[TimingProfile]:
    for start_ns, packets in split_intervals(batches, interval_ns):
        hosts = hash_fields(packets, "src_ip", "ip_version", "vni")
        order = np.argsort(hosts, kind="stable")
        starts = find_group_starts(hosts[order])
        offsets_ns = np.split(packets["time_ns"][order] - start_ns, starts[1:])
        first_packets = packets.take(order[starts])[["src_ip", "ip_version", "vni"]].tolist()
        for (address, ip_version, vni), offsets in zip(first_packets, offsets_ns, strict=True):
            yield TimingProfile(start_ns, format_address(address, ip_version), vni, offsets)


def main() -> None:
    parser = command.create_parser(__doc__)
    parser.add_argument(
        "--interval", type=command.parse_positive_number, default=1, help="in seconds (default 1)"
    )
    options = parser.parse_args()
    batches = command.read_url(options.url, options, options.follow)
    for profile in compute_profiles(batches, round(options.interval * 1e9)):
        members = profile._asdict() | {"offsets_ns": profile.offsets_ns.tolist()}
        print(json.dumps(members), flush=True)


if __name__ == "__main__":
    command.run_command(main)
