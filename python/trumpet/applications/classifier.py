"""Learns to recognise applications by the sizes and times of their connections' packets.

Each connection of the stream is labelled by its server port, which is not a feature. Prints the
recall on held-out connections, beside that of a classifier with only NetFlow's features.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split

from trumpet import Packets, format_address
from trumpet.applications import command
from trumpet.packets import find_group_starts, hash_fields, sort_by_time

FIRST_PACKET_COUNT = 8
MIN_CLASS_CONNECTIONS = 10
HELD_OUT_SHARE = 0.3
SYN, ACK = 0x02, 0x10

type Features = NDArray[np.float64]


class Connections(NamedTuple):
    """Each member has a row for each connection."""

    first_packets: Packets
    labels: NDArray[np.str_]  # such as "tcp/443"
    vector_features: Features  # the first sizes; then the mean and deviation of size and of gap
    netflow_features: Features  # duration, bytes and packets


def group_connections(packets: Packets) -> tuple[Packets, NDArray[np.intp]]:
    """Returns the packets, which are sorted by time, by connection; and where each one starts."""
    ends = hash_fields(packets, "src_ip", "src_port") + hash_fields(packets, "dst_ip", "dst_port")
    keys = ends ^ hash_fields(packets, "protocol", "ip_version", "vlan", "vni")
    order = np.argsort(keys, kind="stable")
    packets = packets.take(order)
    is_syn = packets["tcp_flags"] & (SYN | ACK) == SYN
    # A SYN that repeats no earlier SYN's sequence number starts a connection on reused ports.
    syns = np.flatnonzero(is_syn)
    new_syns = syns[find_group_starts(packets["seq"][syns])]
    return packets, np.union1d(find_group_starts(keys[order]), new_syns)


def compute_moments(
    values: Features, starts: NDArray[np.intp], counts: NDArray[np.intp]
) -> tuple[Features, Features]:
    """Returns the mean and the standard deviation of each connection's `counts` values."""
    mean = np.add.reduceat(values, starts) / counts
    return mean, np.sqrt(np.maximum(np.add.reduceat(values**2, starts) / counts - mean**2, 0))


def label_connections(first_packets: Packets) -> NDArray[np.str_]:
    """The server is the receiver of the SYN, or else the end with the lower port."""
    is_syn = first_packets["tcp_flags"] & (SYN | ACK) == SYN
    source_ports, destination_ports = first_packets["src_port"], first_packets["dst_port"]
    ports = np.where(is_syn, destination_ports, np.minimum(source_ports, destination_ports))
    names = np.array([{6: "tcp", 17: "udp"}.get(number, str(number)) for number in range(256)])
    return np.strings.add(names[first_packets["protocol"]], np.strings.add("/", ports.astype(str)))


def extract_connections(batches: Iterable[Packets]) -> Connections:
    """Reads a finite stream, which must fit in memory."""
    packets, starts = group_connections(sort_by_time(batches))
    if not len(packets):
        raise ValueError("the stream has no packets")
    counts = np.diff(starts, append=len(packets))
    sizes = packets["volume"].astype(np.float64)
    gaps = np.diff(packets["time_ns"].astype(np.int64), prepend=0) / 1e9
    gaps[starts] = 0
    ranks = np.arange(FIRST_PACKET_COUNT)
    first_sizes = sizes.take(starts[:, None] + ranks, mode="clip") * (ranks < counts[:, None])
    size_moments = compute_moments(sizes, starts, counts)
    gap_moments = compute_moments(gaps, starts, np.maximum(counts - 1, 1))
    return Connections(
        packets.take(starts),
        label_connections(packets.take(starts)),
        np.column_stack([first_sizes, *size_moments, *gap_moments]),
        np.column_stack([np.add.reduceat(gaps, starts), np.add.reduceat(sizes, starts), counts]),
    )


def select_trainable(connections: Connections) -> NDArray[np.intp]:
    """Returns the indexes of the connections whose label has enough of them."""
    _, classes, counts = np.unique(connections.labels, return_inverse=True, return_counts=True)
    if np.count_nonzero(counts >= MIN_CLASS_CONNECTIONS) < 2:
        raise ValueError(f"training needs 2 server ports with {MIN_CLASS_CONNECTIONS} connections")
    return np.flatnonzero(counts[classes] >= MIN_CLASS_CONNECTIONS)


def train_model(features: Features, labels: NDArray[np.str_]) -> RandomForestClassifier:
    return RandomForestClassifier(50, random_state=0).fit(features, labels)


def measure_recall(connections: Connections) -> list[tuple[str, int, float, float]]:
    """Returns each label, its held-out connections, and the recall with each set of features."""
    indexes, labels = select_trainable(connections), connections.labels
    training, held_out = train_test_split(
        indexes, test_size=HELD_OUT_SHARE, stratify=labels[indexes], random_state=0
    )
    names, counts = np.unique(labels[held_out], return_counts=True)
    recalls = []
    for features in connections.vector_features, connections.netflow_features:
        predicted = train_model(features[training], labels[training]).predict(features[held_out])
        recalls.append(recall_score(labels[held_out], predicted, labels=names, average=None))
    return list(zip(names.tolist(), counts.tolist(), recalls[0], recalls[1], strict=True))


def print_predictions(training: Connections, unknown: Connections) -> None:
    indexes = select_trainable(training)
    model = train_model(training.vector_features[indexes], training.labels[indexes])
    labels = model.predict(unknown.vector_features)
    for packet, label in zip(unknown.first_packets, labels, strict=True):
        members = {
            "src_ip": format_address(packet["src_ip"], packet["ip_version"]),
            "dst_ip": format_address(packet["dst_ip"], packet["ip_version"]),
            **{name: int(packet[name]) for name in ("src_port", "dst_port", "protocol", "time_ns")},
        }
        print(json.dumps(members | {"class": str(label)}))


def main() -> None:
    parser = command.create_parser(__doc__, can_follow=False)
    parser.add_argument(
        "--classify", metavar="URL", help="instead, print the class of this stream's connections"
    )
    options = parser.parse_args()
    connections = extract_connections(command.read_url(options.url, options))
    if options.classify:
        unknown = extract_connections(command.read_url(options.classify, options))
        return print_predictions(connections, unknown)
    recalls = measure_recall(connections)
    print(f"{'CLASS':12} {'HELD_OUT':>8} {'VECTOR_RECALL':>14} {'NETFLOW_RECALL':>14}")
    for label, count, vector_recall, netflow_recall in recalls:
        print(f"{label:12} {count:8} {vector_recall:14.3f} {netflow_recall:14.3f}")


if __name__ == "__main__":
    command.run_command(main)
