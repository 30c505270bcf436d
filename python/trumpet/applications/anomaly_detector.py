"""Scores packets by how badly autoencoders that were trained on calm traffic reconstruct them.

It follows Kitsune (Mirsky, Doitshman, Elovici and Shabtai, NDSS 2018). Prints a line of JSON for
each second of the stream.
"""

import json
import math
import warnings
from collections import Counter
from collections.abc import Generator, Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import ClusterNode, linkage, to_tree
from scipy.linalg import block_diag
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from trumpet import Packets, format_address, split_intervals
from trumpet.applications import command
from trumpet.applications.damped_statistics import (
    FEATURE_COUNT,
    MAX_CHUNK_PACKETS,
    MAX_CHUNK_SECONDS,
    FeatureExtractor,
)

type Features = NDArray[np.float32]

MAX_AUTOENCODER_INPUTS, HIDDEN_SHARE = 10, 0.75
MIN_CALM_PACKETS, MAX_TRAINING_PACKETS, MAX_CALM_SAMPLES = 1000, 5000, 100_000
MIN_DEVIATION = 0.1  # the features are logarithms, so a change of 10% is never far from calm
WARM_UP_NS = 2 * 10**9  # at a stream's start, while the statistics fill, the scores are 0
THRESHOLD_DEVIATIONS = 3  # above the mean, in a log-normal fit of the calm packets' errors


class AutoencoderEnsemble:
    """For each group of columns, an autoencoder with one smaller hidden layer.

    They are trained separately, and evaluated as one network with block-diagonal weights.
    """

    def __init__(self, inputs: Features, groups: list[list[int]]) -> None:
        self.mean = inputs.mean(axis=0)
        self.deviation = np.maximum(inputs.std(axis=0), MIN_DEVIATION)
        self.columns = np.concatenate(groups)
        scaled = self.standardise_inputs(inputs)
        networks = [train_autoencoder(scaled[:, columns]) for columns in groups]
        self.weights = [block_diag(*(n.coefs_[layer] for n in networks)) for layer in (0, 1)]
        self.biases = [np.hstack([n.intercepts_[layer] for n in networks]) for layer in (0, 1)]
        self.averages = block_diag(*(np.full((len(g), 1), 1 / len(g), "f4") for g in groups))

    def standardise_inputs(self, inputs: Features) -> Features:
        return (inputs - self.mean) / self.deviation

    def compute_errors(self, inputs: Features) -> Features:
        """Returns the root mean square error of each row's reconstruction, for each group."""
        scaled = self.standardise_inputs(inputs)[:, self.columns]
        hidden = np.tanh(scaled @ self.weights[0] + self.biases[0])
        errors = hidden @ self.weights[1] + self.biases[1] - scaled
        return np.sqrt(errors**2 @ self.averages)


def train_autoencoder(inputs: Features) -> MLPRegressor:
    hidden_count = math.ceil(HIDDEN_SHARE * inputs.shape[1])
    network = MLPRegressor(
        hidden_layer_sizes=[hidden_count],
        activation="tanh",
        learning_rate_init=0.02,
        max_iter=15,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(inputs, inputs if inputs.shape[1] > 1 else inputs[:, 0])


def split_cluster(node: ClusterNode) -> list[list[int]]:
    if node.count <= MAX_AUTOENCODER_INPUTS:
        return [node.pre_order()]
    return split_cluster(node.left) + split_cluster(node.right)


def cluster_features(features: Features) -> list[list[int]]:
    """Returns groups of correlated columns. The distance of standardised ones shows correlation."""
    scaled = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), MIN_DEVIATION)
    return split_cluster(to_tree(linkage(scaled.T, "ward")))


def extract_chunks(extractor: FeatureExtractor, packets: Packets) -> Generator[Features]:
    for first in range(0, len(packets), MAX_CHUNK_PACKETS):
        yield extractor.extract_features(packets[first : first + MAX_CHUNK_PACKETS])


def sample_features(batches: Iterable[Packets]) -> Features:
    """Returns the features of a uniform sample of up to MAX_CALM_SAMPLES packets, shuffled."""
    extractor, rng = FeatureExtractor(), np.random.default_rng(0)
    samples = np.empty((MAX_CALM_SAMPLES, FEATURE_COUNT), np.float32)
    row_count = 0
    for _, packets in split_intervals(batches, MAX_CHUNK_SECONDS * 10**9):
        for chunk in extract_chunks(extractor, packets):
            # Reservoir sampling: row n draws one of n + 1 slots, and is dropped past the last.
            numbers = np.arange(row_count, row_count + len(chunk))
            slots = rng.integers(numbers + 1)
            slots[numbers < MAX_CALM_SAMPLES] = numbers[numbers < MAX_CALM_SAMPLES]
            samples[slots[slots < MAX_CALM_SAMPLES]] = chunk[slots < MAX_CALM_SAMPLES]
            row_count += len(chunk)
    if row_count < MIN_CALM_PACKETS:
        raise ValueError(f"training needs {MIN_CALM_PACKETS} calm packets, but got {row_count}")
    samples = samples[:row_count]
    rng.shuffle(samples)
    return samples


class AnomalyDetector:
    """An autoencoder for each cluster of features, and one more for the errors of those."""

    def __init__(self, calm_batches: Iterable[Packets]) -> None:
        calm_features = sample_features(calm_batches)
        features = calm_features[:MAX_TRAINING_PACKETS]
        self.ensemble = AutoencoderEnsemble(features, cluster_features(features))
        errors = self.ensemble.compute_errors(features)
        self.output = AutoencoderEnsemble(errors, [list(range(errors.shape[1]))])
        logarithms = np.log(self.compute_errors(calm_features) + np.finfo("f4").tiny)
        self.threshold = math.exp(logarithms.mean() + THRESHOLD_DEVIATIONS * logarithms.std())

    def compute_errors(self, features: Features) -> Features:
        return self.output.compute_errors(self.ensemble.compute_errors(features))[:, 0]

    def score_packets(self, batches: Iterable[Packets]) -> Generator[tuple[int, Packets, Features]]:
        """Yields each second's start, its packets, and their scores. Above 1 is anomalous."""
        extractor = FeatureExtractor()
        for start_ns, packets in split_intervals(batches, MAX_CHUNK_SECONDS * 10**9):
            errors = [self.compute_errors(chunk) for chunk in extract_chunks(extractor, packets)]
            scores = np.concatenate(errors) / self.threshold
            scores[packets["time_ns"] < (extractor.origin_ns or 0) + WARM_UP_NS] = 0
            yield start_ns, packets, scores


def find_top_address(packets: Packets, field: str) -> str | None:
    counts = Counter(packets[[field, "ip_version"]].tolist())
    return format_address(*counts.most_common(1)[0][0]) if counts else None


def main() -> None:
    parser = command.create_parser(__doc__)
    parser.add_argument("--calm", required=True, metavar="URL", help="the traffic to train on")
    options = parser.parse_args()
    detector = AnomalyDetector(command.read_url(options.calm, options))
    batches = command.read_url(options.url, options, options.follow)
    for start_ns, packets, scores in detector.score_packets(batches):
        anomalous = packets[scores > 1]
        members = {
            "start_ns": start_ns,
            "packets": len(packets),
            "anomalous_packets": len(anomalous),
            "max_score": round(float(scores.max()), 3),
            "top_src_ip": find_top_address(anomalous, "src_ip"),
            "top_dst_ip": find_top_address(anomalous, "dst_ip"),
        }
        print(json.dumps(members), flush=True)


if __name__ == "__main__":
    command.run_command(main)
