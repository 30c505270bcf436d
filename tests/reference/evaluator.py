"""Computes the expected firings of an event from the hosts' packets."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cmp_to_key

from reference import values
from reference.fields import EXTENDED_FIELDS, INSPECTED_FLAGS
from reference.packets import Flow, parse_address, parse_network
from reference.syntax import (
    EVERY_ALL_MS,
    FLOW_STATE,
    PRECEDENCE,
    Binary,
    Call,
    Match,
    Not,
    Number,
    Variable,
)
from reference.values import TRUE, AmbiguousResultError, make_exact
from support.captures import MS, SECOND

SOURCE_VARIABLES = {"is_lost", "is_reordered", "is_burst", "rtt", "rwnd", *FLOW_STATE}
SOURCE_VARIABLES |= {"is_unanswered"}
GROUP_FUNCTIONS = {"abs", "overall", "prev", "ewma", "distinct"}
FLAGS = ("ecn", "syn", "synack", "fin", "rst", "is_lost", "is_reordered", "is_burst")
BIDIRECTIONAL_FIELDS = {"ip": ("srcIP", "dstIP"), "port": ("srcPort", "dstPort")}
KEY_ORDER = (*Flow._fields, *EXTENDED_FIELDS, "host")
FLOW_STATE_TIMEOUT_NS = 120 * SECOND


def item_contains(item, value):
    low, _, high = item.partition("..")
    if isinstance(value, int):
        return int(low) <= value <= int(high or low)
    if not high:
        return parse_address(value) in parse_network(item)
    same_family = parse_address(value).version == parse_address(low).version
    return same_family and parse_address(low) <= parse_address(value) <= parse_address(high)


@cache
def matches_flow(match, flow):
    field_values = [
        getattr(flow, name) for name in BIDIRECTIONAL_FIELDS.get(match.field, [match.field])
    ]
    is_member = any(item_contains(item, value) for item in match.items for value in field_values)
    return is_member != (match.operator == "!=")


@cache
def matches_field(match, value):
    """For `host` and the EXTENDED_FIELDS. None if `value` is undefined."""
    if match.items == ("null",):
        return (value is None) != (match.operator == "!=")
    if value is None:
        return None
    if isinstance(value, int) or match.field.endswith("IP"):
        is_member = any(item_contains(item, value) for item in match.items)
    else:
        is_member = any(fnmatchcase(value, item.strip('"')) for item in match.items)
    return is_member != (match.operator == "!=")


def get_named_values(flow, host, fields):
    return flow._asdict() | {"host": host} | dict(zip(EXTENDED_FIELDS, fields, strict=False))


def is_condition(node):
    match node:
        case Binary():
            return node.precedence <= PRECEDENCE["="]
        case Variable():
            return node.name in FLAGS + INSPECTED_FLAGS
        case Call(name="prev" | "overall"):
            return is_condition(node.operand)
    return isinstance(node, Match | Not)


def evaluate_operators(node, evaluate_leaf, postprocess=lambda value: value):
    """Evaluates the operators in `node`, and calls `evaluate_leaf` for every other node."""
    match node:
        case Number():
            return make_exact(float(node))
        case Not():
            return values.negate(evaluate_operators(node.operand, evaluate_leaf, postprocess))
        case Call(name="abs"):
            return values.compute_abs(evaluate_operators(node.operand, evaluate_leaf, postprocess))
        case Binary():
            left, right = (
                evaluate_operators(side, evaluate_leaf, postprocess)
                for side in (node.left, node.right)
            )
            result = values.apply_operator(left, node.operator, right)
            return result and postprocess(result)
    return evaluate_leaf(node)


def evaluate_sample(node, sample):
    def evaluate_leaf(node):
        if isinstance(node, Match) and node.field in (*EXTENDED_FIELDS, "host"):
            value = get_named_values(sample.flow, sample.host, sample.fields)[node.field]
            return make_exact(matches_field(node, value))
        if isinstance(node, Match):
            return make_exact(matches_flow(node, sample.flow))
        return make_exact(sample.variables.get(node.name))

    return evaluate_operators(node, evaluate_leaf) if node else TRUE


@cache
def find_ack_variable(*nodes):
    """Returns "rtt" or "rwnd" if an aggregate of `nodes` samples ACKs, not packets, else None."""
    names = set().union(*(node.get_variables() for node in nodes if node))
    return "rtt" if "rtt" in names else "rwnd" if names == {"rwnd"} else None


@cache
def build_group_key(keys, flow, host, fields=()):
    """Returns the group key as a firing prints it: a frozenset of (name, value) pairs."""
    group, named_values = {}, get_named_values(flow, host, fields)
    for key in keys:
        name, *lengths = key.split("/")
        if name == "5tuple":
            group |= {n: v for n, v in flow._asdict().items() if v or n not in ("vlan", "vni")}
        elif lengths and (text := named_values[name]):
            length = [*lengths, 64][1] if ":" in text else lengths[0]
            prefix = parse_network(f"{text}/{length}", strict=False)
            group[name] = str(prefix) if prefix.num_addresses > 1 else text
        else:
            group[name] = named_values[name]
    return frozenset(group.items())


def get_sort_key(key):
    def to_sortable(name, value):
        if value is None:
            return (False,)
        if name.endswith("IP") and value:
            return True, ":" in value, int(parse_network(value)[0])
        return True, value == "egress" if name == "direction" else value

    return [to_sortable(name, dict(key).get(name, 0)) for name in KEY_ORDER]


def is_counted_at_host(sample, side, hosts):
    endpoints = sample.outer_addresses if side == "source" else sample.outer_addresses[::-1]
    for endpoint in endpoints:
        if owners := [host.name for host in hosts if host.owns(endpoint)]:
            return sample.host in owners
    return True


def get_counting_side(event):
    deciding_nodes = [event.when] if event.when else [node for node, _ in event.show]
    needs_sender = any(node.get_variables() & SOURCE_VARIABLES for node in deciding_nodes)
    needs_sender |= bool(event.where) and "is_unanswered" in event.where.get_variables()
    return event.at or ("source" if needs_sender else "destination")


class Group:
    """A group or subgroup, with its samples from every window."""

    def __init__(self, event, samples, first_window, all_traffic=None, span=None):
        """`span` is the range of ns of a time slice, or of the window of `every all`."""
        self.span = span
        self.event, self.samples, self.first_window = event, samples, first_window
        self.all_traffic = all_traffic or self
        self.windows = defaultdict(list)
        for sample in samples:
            self.windows[sample.time // (event.every_ms * MS)].append(sample)
        self.split, self.evaluate = cache(self.split), cache(self.evaluate)

    def split(self, keys):
        subgroups = defaultdict(list)
        for sample in self.samples:
            subgroups[build_group_key(keys, sample.flow, sample.host, sample.fields)].append(sample)
        context = (self.first_window, self.all_traffic, self.span)
        return {key: Group(self.event, subgroup, *context) for key, subgroup in subgroups.items()}

    def get_span(self, window):
        every_ns = self.event.every_ms * MS
        return self.span or range(window * every_ns, (window + 1) * every_ns)

    def split_into_slices(self, slice_ns, window):
        """Returns a group for each slice of the window, or only for itself without `slice_ns`."""
        if not slice_ns:
            return [self]
        span, samples = self.get_span(window), defaultdict(list)
        for sample in self.windows.get(window, []):
            samples[sample.time // slice_ns].append(sample)

        def make_slice(index):
            slice_span = range(index * slice_ns, (index + 1) * slice_ns)
            context = (self.first_window, self.all_traffic, slice_span)
            return Group(self.event, samples.get(index, []), *context)

        empty_slice = make_slice(-1)  # one object, so that its values are computed once
        return [
            make_slice(index) if index in samples else empty_slice
            for index in range(span.start // slice_ns, (span.stop - 1) // slice_ns + 1)
        ]

    def find_subgroups(self, call, window, uses_prev):
        subgroups = self.split(call.field_keys).values() if call.field_keys else [self]
        return [
            part
            for subgroup in subgroups
            if subgroup is self or subgroup.is_present(window, uses_prev)
            for part in subgroup.split_into_slices(call.slice_ns, window)
        ]

    def is_present(self, window, uses_prev):
        if self is self.all_traffic:
            return window >= self.first_window
        keep_windows = math.ceil(self.event.keep_ms / self.event.every_ms) + uses_prev
        return any(
            window - keep_windows <= active_window <= window for active_window in self.windows
        )

    def evaluate(self, node, window, uses_prev):
        """With `uses_prev`, this group stays present for one extra window."""
        return evaluate_operators(
            node,
            lambda leaf: self.evaluate_leaf(leaf, window, uses_prev),
            values.Value.widen_if_fractional,
        )

    def evaluate_leaf(self, node, window, uses_prev):
        match node:
            case Variable():
                return self.get_flow_state(node.name, window)
            case Call(name="overall"):
                return self.all_traffic.evaluate(node.operand, window, uses_prev)
            case Call(name="prev"):
                return self.evaluate(node.operand, window - 1, uses_prev)
            case Call(name="ewma"):
                return self.compute_ewma(node, window, uses_prev)
            case Call(name="distinct"):
                subgroups = self.find_subgroups(node, window, False)
                return make_exact(
                    sum(bool(subgroup.select_samples(None, window)) for subgroup in subgroups)
                )
            case Call(keys=()):
                selected = self.select_samples(node.operand, window)
                inputs = [evaluate_sample(node.operand, sample) for sample in selected]
                return self.aggregate(node, inputs, window)
        subgroup_uses_prev = node.has_call("prev")
        subgroups = self.find_subgroups(node, window, subgroup_uses_prev)
        return self.aggregate(
            node,
            [subgroup.evaluate(node.operand, window, subgroup_uses_prev) for subgroup in subgroups],
            window,
        )

    def select_samples(self, operand, window):
        samples = self.windows.get(window, [])
        name = find_ack_variable(operand, self.event.where)
        if not name:
            return [sample for sample in samples if not sample.is_ack]
        return [s for s in samples if s.is_ack and s.variables.get(name) is not None]

    def aggregate(self, call, inputs, window):
        defined = [value for value in inputs if value is not None]
        if call.name == "count":
            return make_exact(defined.count(TRUE) if is_condition(call.operand) else len(defined))
        return values.compute_aggregate(call.name, defined, len(self.get_span(window)) / SECOND)

    def get_flow_state(self, name, window):
        end_ns = self.get_span(window).stop
        state_samples = [
            s
            for s in self.samples
            if name in s.variables and 0 < end_ns - s.time <= FLOW_STATE_TIMEOUT_NS
        ]
        if len({sample.host for sample in state_samples}) > 1:
            raise AmbiguousResultError  # each host tracks the flow's state separately
        return make_exact(state_samples[-1].variables[name]) if state_samples else None

    def compute_ewma(self, call, window, uses_prev):
        first, result, weight = window, None, float(call.weight)
        while self.is_present(first, uses_prev) and self.is_present(first - 1, uses_prev):
            first -= 1
        for earlier in range(first, window):
            newest = self.evaluate(call.operand, earlier, uses_prev)
            if newest and result:
                decayed = values.apply_operator(result, "*", make_exact(1 - weight))
                result = values.compute_sum(
                    [decayed, values.apply_operator(newest, "*", make_exact(weight))]
                ).widen()
            result = result or newest
        return result


@dataclass
class WindowResult:
    """The expected result of one event in one window."""

    firings: dict = field(default_factory=dict)  # group key -> {value name: bounds}
    hosts: dict = field(default_factory=dict)  # group key -> hosts that have samples
    ambiguous: set = field(default_factory=set)  # keys that may or may not fire


def select_top_keys(count, ranks):
    """Returns the `count` keys of highest rank. Undefined is lowest; the lower key wins ties."""

    def compare_keys(a, b):
        x, y = ranks[a], ranks[b]
        if x and y and values.compare_values(x, "!=", y) == TRUE:
            return -1 if x > y else 1
        return bool(y) - bool(x) or (-1 if get_sort_key(a) < get_sort_key(b) else 1)

    return (
        sorted(ranks, key=cmp_to_key(compare_keys))[:count] if len(ranks) > count else list(ranks)
    )


def evaluate_window(event, groups, window):
    uses_prev = any(node.has_call("prev") for node in event.get_expressions())
    present = {key: group for key, group in groups.items() if group.is_present(window, uses_prev)}
    result, ranks = WindowResult(), {}
    for key, group in present.items():
        try:
            if not event.when or group.evaluate(event.when, window, uses_prev) == TRUE:
                ranks[key] = event.top and group.evaluate(event.top[1], window, uses_prev)
                reported = event.get_reported_values().items()
                result.firings[key] = {n: group.evaluate(v, window, uses_prev) for n, v in reported}
                result.hosts[key] = {sample.host for sample in group.windows.get(window, [])}
        except AmbiguousResultError:
            result.ambiguous.add(key)
    if event.top:
        try:
            if result.ambiguous:
                raise AmbiguousResultError
            result.firings = {
                key: result.firings[key] for key in select_top_keys(event.top[0], ranks)
            }
        except AmbiguousResultError:
            return WindowResult(ambiguous=set(present))
    return result


def is_aggregated(event, sample):
    """Whether an aggregate of `event` reads `sample`. Only such a sample makes a group present."""

    def reads_sample(node):
        if isinstance(node, Variable):
            return not sample.is_ack or node.name in ("ack", "dup")
        if isinstance(node, Call) and node.name not in GROUP_FUNCTIONS and not node.keys:
            name = find_ack_variable(node.operand, event.where)
            return (
                sample.is_ack and sample.variables.get(name) is not None
                if name
                else not sample.is_ack
            )
        return any(reads_sample(child) for child in node.get_children())

    values = [node for node in event.get_expressions() if node is not event.where]
    return any(reads_sample(node) for node in [Call("count"), *values])


def find_capture_span(hosts):
    """Returns the window of `every all`, as a range of ns."""
    times_ms = [packet.time // MS for host in hosts for packet in host.packets] or [0]
    return range(min(times_ms) * MS, (max(times_ms) + 1) * MS)


def evaluate_event(event, hosts, samples):
    """Returns a WindowResult for each window start in ns. `samples` are those of all `hosts`."""
    side, every_ns = get_counting_side(event), event.every_ms * MS
    counted = [
        sample
        for sample in samples
        if is_aggregated(event, sample)
        and evaluate_sample(event.where, sample) == TRUE
        and is_counted_at_host(sample, side, hosts)
    ]
    times = [packet.time for host in hosts for packet in host.packets]
    if not times:
        return {}
    windows = range(min(times) // every_ns, max(times) // every_ns + 1)
    span = find_capture_span(hosts) if event.every_ms == EVERY_ALL_MS else None
    all_traffic = Group(event, counted, windows[0], span=span)
    groups = all_traffic.split(event.per) if event.per else {frozenset(): all_traffic}
    return {
        all_traffic.get_span(window).start: evaluate_window(event, groups, window)
        for window in windows
    }
