"""Reference results for windows in which some hosts are missing."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache
from itertools import combinations

from reference import values
from reference.evaluator import (
    Group,
    evaluate_sample,
    evaluate_window,
    get_counting_side,
    is_aggregated,
)
from reference.syntax import Binary, Call, Match, Number, Variable
from reference.values import TRUE, make_exact
from support.captures import MS

ANY_HOST = None


class Rule(Enum):
    """How a condition is evaluated in a partial group."""

    MONOTONIC = auto()  # fires if the packets that were counted exceed the threshold
    RATIO = auto()  # is tested on the hosts whose windows are complete
    SUPPRESSED = auto()  # does not fire
    REPORT = auto()  # there is no condition
    UNKNOWN = auto()  # a form that this model does not classify


def is_count_or_sum(node):
    """Whether `node` is a count, or a sum of a variable, over packets."""
    return (
        isinstance(node, Call)
        and not node.keys
        and (node.name == "count" or node.name == "sum" and isinstance(node.operand, Variable))
    )


def classify_condition(event):
    match None if event.top else event.when or Rule.REPORT:
        case Rule.REPORT:
            return Rule.REPORT
        case Binary(left, ">" | ">=", Number()) if is_count_or_sum(left):
            return Rule.MONOTONIC
        case Binary(Call("distinct"), ">" | ">=", Number()):
            return Rule.MONOTONIC
        case Binary(left, "<" | "<=" | "=", Number()) if is_count_or_sum(left):
            return Rule.SUPPRESSED
        case Binary(left, _, Binary(Call("prev" | "ewma"))) if is_count_or_sum(left):
            return Rule.SUPPRESSED
        case Binary(Call("avg" | "stddev" | "p50" | "p90", keys=()), "<" | ">", Number()):
            return Rule.RATIO
        case Binary(left, ">", Binary(Number(), "*", right)) if is_count_or_sum(
            left
        ) and is_count_or_sum(right):
            return Rule.RATIO
    return Rule.UNKNOWN


class AddressKind(IntEnum):
    """The values of trumpet_address_kind."""

    ASSIGNED = 0
    GUEST = 1
    OVERLAY = 3  # the fleets expose every such address that appears outside a tunnel
    EXPOSED = 4  # confers no ownership


@dataclass(frozen=True)
class Lease:
    """`host` owns `address` from `from_ns` until `until_ns`."""

    host: str
    address: str
    kind: AddressKind = AddressKind.ASSIGNED
    from_ns: int = 0
    until_ns: int = 2**63

    @property
    def is_permanent(self):
        return (self.from_ns, self.until_ns) == (0, 2**63)


def is_counted(sample, side, leases):
    """Whether the packet counts at `sample.host`, given the counting `side` and the `leases`."""
    for address in sample.outer_addresses[:: 1 if side == "source" else -1]:
        owners = {
            lease.host
            for lease in leases
            if lease.address == address
            and lease.kind is not AddressKind.EXPOSED
            and lease.from_ns <= sample.time < lease.until_ns
        }
        if owners:
            return sample.host in owners
    return True


class HistoryGroup(Group):
    """A group under `keep` that is partial in `partial_windows`. Its first window is complete."""

    def __init__(self, group, partial_windows):
        super().__init__(group.event, group.samples, group.first_window, group.all_traffic)
        self.partial_windows = partial_windows
        self.compute_ewma = cache(self.compute_ewma)

    def evaluate_leaf(self, node, window, uses_prev):
        if isinstance(node, Call) and node.name == "prev" and window - 1 in self.partial_windows:
            return None
        return super().evaluate_leaf(node, window, uses_prev)

    def compute_ewma(self, call, window, uses_prev):
        if window <= min(self.windows):
            return None
        previous = self.compute_ewma(call, window - 1, uses_prev)
        newest = self.evaluate(call.operand, window - 1, uses_prev)
        if window - 1 in self.partial_windows or not (previous and newest):
            return previous if window - 1 in self.partial_windows else previous or newest
        weight = float(call.weight)
        terms = (
            values.apply_operator(previous, "*", make_exact(1 - weight)),
            values.apply_operator(newest, "*", make_exact(weight)),
        )
        return values.compute_sum(terms).widen()


class FleetEvent:
    """One event on the samples of a fleet. Windows are numbered from the epoch."""

    def __init__(self, event, samples, leases):
        self.event, self.leases = event, leases
        self.rule = classify_condition(event)
        self.every_ns = event.every_ms * MS
        times = [sample.time for sample in samples]
        self.windows = range(min(times) // self.every_ns, max(times) // self.every_ns + 1)
        side = get_counting_side(event)
        self.samples = [
            sample
            for sample in samples
            if (not sample.is_ack or is_aggregated(event, sample))
            and evaluate_sample(event.where, sample) == TRUE
            and is_counted(sample, side, leases)
        ]
        self.has_tunnels = any(sample.flow.vni for sample in samples)
        self.nodes = [node for root in event.get_expressions() for node in root.walk()]
        self.get_groups, self.evaluate_window = cache(self.get_groups), cache(self.evaluate_window)
        self.find_hosts, self.get_history = cache(self.find_hosts), cache(self.get_history)

    def count_calls(self, name):
        return sum(isinstance(node, Call) and node.name == name for node in self.nodes)

    def get_lookback(self):
        """Returns the maximum number of earlier windows on which one window's result depends."""
        if self.count_calls("ewma"):
            return len(self.windows)
        return self.count_calls("prev") + math.ceil(self.event.keep_ms / self.event.every_ms)

    def get_groups(self, missing_hosts=frozenset()):
        samples = [sample for sample in self.samples if sample.host not in missing_hosts]
        all_traffic = Group(self.event, samples, self.windows[0])
        return all_traffic.split(self.event.per) if self.event.per else {frozenset(): all_traffic}

    def evaluate_window(self, window, missing_hosts=frozenset()):
        """Evaluates `window` as if the packets of `missing_hosts` did not exist."""
        return evaluate_window(self.event, self.get_groups(missing_hosts), window)

    def evaluate_host_subsets(self, window, missing_hosts):
        """Evaluates `window` without each subset of `missing_hosts`, whose rows may count."""
        sizes = range(len(missing_hosts) + 1)
        subsets = (subset for size in sizes for subset in combinations(missing_hosts, size))
        return [self.evaluate_window(window, frozenset(subset)) for subset in subsets]

    def get_history(self, key, partial_windows):
        return HistoryGroup(self.get_groups()[key], partial_windows)

    def find_hosts(self, key):
        """Returns the hosts that could count packets of the group `key`, or ANY_HOST."""
        group = dict(key)
        field = "srcIP" if get_counting_side(self.event) == "source" else "dstIP"
        if self.event.top or self.count_calls("overall"):
            return ANY_HOST
        if "host" in group:
            return {group["host"]}
        # A host can see its first tunnelled packet before it has an event that is not placed on it.
        if self.event.where and self.has_tunnels:
            return ANY_HOST
        match self.event.where:
            case Match(name, "=", (address,)) if name == field:
                group.setdefault(field, address)
        leases = [lease for lease in self.leases if lease.address == group.get(field)]
        if leases and all(lease.is_permanent for lease in leases):
            return {lease.host for lease in leases}
        return ANY_HOST

    def find_missing_hosts(self, key, missing_hosts):
        """Returns the subset of `missing_hosts` that can make the group `key` partial."""
        hosts = self.find_hosts(key)
        return missing_hosts if hosts is ANY_HOST else missing_hosts & hosts
