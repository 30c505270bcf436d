"""The real hosts and controller, simulated under faults, must agree with the reference evaluator.

TRUMPET_SCHEDULES=10000 runs that many schedules of faults, in rounds on the same traffic.
TRUMPET_CLUSTER_SCHEDULES does the same for a cluster of three controllers.

The controller says which hosts each window lacks. The test checks that only hosts with faults are
among those, and then that the firings are the ones that the completeness rules give without them.
A host that wrongly counts as present shows as a wrong value.
"""

import gc
import json
import os
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import pytest

from reference.completeness import ANY_HOST, FleetEvent, Rule
from reference.evaluator import WindowResult, evaluate_window
from reference.random_events import EventGenerator
from reference.random_fleet import FEATURES, TEMPORARY_PREFIX, Fleet
from reference.replay_case import check_firing, is_within_bounds
from reference.syntax import Binary, Call, Event, Match, Number, Variable, format_event_file
from reference.variables import compute_samples
from support.captures import MS, SECOND, START_NS, write_pcap
from support.programs import BUILD, OPTIMISED_BUILD, TEM, get_start_ns, run_command

SCHEDULE_COUNT = int(os.environ.get("TRUMPET_SCHEDULES", "100"))
# The schedules of a round share the reference's results, which cost as much as 25 schedules.
ROUND_SIZE = int(os.environ.get("TRUMPET_ROUND_SIZE", "25"))
SANITIZED_SCHEDULES = 75
CLUSTER_SCHEDULE_COUNT = int(os.environ.get("TRUMPET_CLUSTER_SCHEDULES", "50"))
# A host changes two addresses while the controller is stalled.
REGRESSION_SEEDS = (4725,)
DURATION_NS = 5 * SECOND
# Faults end 2.5 s before the traffic does. A host repeats its hello within 1 s, and is waited for
# through the deadline (0.4 s). The next map must lead the fastest clock (0.5 s) by 0.1 s.
RECOVERED_NS = START_NS + DURATION_NS - 400 * MS
HOLD_MS = 200
COUNT, VOLUME = Call("count"), Call("sum", Variable("volume"))
AVERAGE = Call("avg", Variable("volume"))
LARGEST, SOURCES = Call("max", Variable("volume")), Call("distinct", keys=("srcIP",))
FLOW_KEYS = ("srcIP", "srcPort", "dstPort")
HISTORY = (
    (COUNT, "now"),
    (Call("prev", COUNT), "before"),
    (Call("ewma", COUNT, weight=Number("0.25")), "average"),
)
FOREVER_MS = 3600_000


def build_comparison(left, operator, number):
    return Binary(left, operator, Number(str(number)))


def make_fixed_events():
    """Returns events that cover each Rule with each kind of dependence of a group on hosts."""
    one_address = Match("dstIP", "=", ("10.0.1.1",))
    port_80, port_443 = (Call("count", Match("dstPort", "=", (port,))) for port in ("80", "443"))
    skewed = Binary(port_80, ">", Binary(Number("2"), "*", port_443))
    halved = Binary(COUNT, "<", Binary(Call("prev", COUNT), "/", Number("2")))
    growing = Binary(COUNT, ">", Binary(HISTORY[2][0], "*", Number("1.5")))
    was_busy = build_comparison(Call("prev", COUNT), ">", 2)
    stopped = Binary(build_comparison(COUNT, "=", 0), "and", was_busy)
    conditions = {
        "total": (None, build_comparison(VOLUME, ">", 4500), (), 20),
        "rare": (None, build_comparison(VOLUME, ">", 14000), (), 50),
        "by_port": (None, build_comparison(VOLUME, ">", 3000), ("dstPort",), 25),
        "by_owner": (None, build_comparison(VOLUME, ">", 2000), ("dstIP",), 50),
        "by_prefix": (None, build_comparison(COUNT, ">", 6), ("dstIP/24",), 50),
        "placed": (
            Match("dstIP", "=", ("10.0.1.0/24",)),
            build_comparison(VOLUME, ">", 1500),
            ("srcIP",),
            50,
        ),
        "mean": (None, build_comparison(AVERAGE, ">", 420), (), 50),
        "mean_by_host": (None, build_comparison(AVERAGE, ">", 420), ("host",), 50),
        "mean_by_owner": (None, build_comparison(AVERAGE, "<", 300), ("dstIP",), 100),
        "skewed": (None, skewed, ("srcPort",), 50),
        "low": (None, build_comparison(COUNT, "<", 17), (), 50),
        "idle": (one_address, build_comparison(COUNT, "=", 0), (), 25),
        "halved": (None, halved, ("dstIP",), 100),
        # Hosts suppress rows of these by a gate on subgroups, on a maximum, or as their owner.
        "sources": (None, build_comparison(SOURCES, ">", 3), ("dstPort",), 25),
        "small": (None, build_comparison(LARGEST, "<", 500), ("dstIP",), 25),
        "many_groups": (None, build_comparison(VOLUME, ">", 1200), FLOW_KEYS, 100),
        "stopped": (None, stopped, ("dstIP",), 50),
    }
    events = [
        Event(name, where, when, (), per, every_ms)
        for name, (where, when, per, every_ms) in conditions.items()
    ]
    return [
        *events,
        Event("silent", None, build_comparison(COUNT, "=", 0), (), ("dstIP",), 50, keep_ms=150),
        Event("history", None, None, HISTORY, ("dstIP",), 100, FOREVER_MS),
        Event("growing", None, growing, HISTORY, ("host",), 50, FOREVER_MS),
    ]


def is_valid(event):
    return run_command(TEM, "check", "-E", format_event_file([event]), status=None).returncode == 0


def make_events(rng):
    events = make_fixed_events()
    count = len(events) + 4
    variables = {"volume", "payload", "ttl", "syn", "ecn"}
    while len(events) < count:
        event = EventGenerator(rng, f"e{len(events)}", variables).generate_event((50, 100))
        # An ewma of all traffic starts before the first packet, and ties by host go by its number.
        has_ewma = any(node.has_call("ewma") for node in event.get_expressions())
        is_unkeyed = not event.per or any(
            node.has_call("overall") for node in event.get_expressions()
        )
        if not (has_ewma and is_unkeyed or event.top and "host" in event.per) and is_valid(event):
            events.append(event)
    return [exclude_temporary_addresses(event) for event in events]


def exclude_temporary_addresses(event):
    """A new address counts at the packet's other end until the map has it."""
    if "host" not in " ".join(event.format_clauses()):
        return event
    match = Match("ip", "!=", (TEMPORARY_PREFIX,))
    return replace(event, where=Binary(event.where, "and", match) if event.where else match)


@dataclass
class EventLog:
    """The simulation's output for one event."""

    spans: list = field(default_factory=list)
    firings: list = field(default_factory=list)  # with `incident` and `is_late`
    incidents: list = field(default_factory=list)


class Schedule:
    """One run of the simulation."""

    def __init__(self, text):
        header, *lines = json.loads(f"[{','.join(text.splitlines())}]")
        self.header, self.loss = header, header["loss"]
        self.kinds = {fault[0] for fault in header["faults"]}
        self.faulty_hosts = {fault[1] for fault in header["faults"] if fault[0].startswith("host")}
        self.logs = defaultdict(EventLog)
        for line in lines:
            match line:
                case ["judged", name, start, end, is_partial, *hosts]:
                    self.logs[name].spans.append((start, end, is_partial, frozenset(hosts)))
                case ["moves", takeover_count, handover_count]:
                    self.takeover_count, self.handover_count = takeover_count, handover_count
                case ["firing", incident, is_late, firing]:
                    firing |= {"incident": incident, "is_late": is_late}
                    self.logs[firing["event"]].firings.append(firing)
                case ["incident", incident] if incident["kind"] == "firing":
                    self.logs[incident["event"]].incidents.append(incident)


def get_key(firing):
    return frozenset(firing["group"].items())


def has_values(firing, result, key):
    expected = result.firings.get(key)
    return key in result.ambiguous or (
        expected is not None
        and all(is_within_bounds(firing["values"][n], v) for n, v in expected.items())
    )


class EventCheck:
    """Compares one event's log with the reference."""

    def __init__(self, reference, schedule, fleet):
        self.reference, self.schedule, self.fleet = reference, schedule, fleet
        self.event, self.counts = reference.event, Counter()
        self.log = schedule.logs[self.event.name]
        self.lookback = reference.get_lookback()
        # A killed controller loses the state of its last second, and a join restarts `ewma`.
        self.has_state = not schedule.kinds & {"controller_killed", "extra_host_joins"}
        self.has_state &= not schedule.takeover_count
        self.missing, self.unknown_windows = {}, set()
        for start, end, is_partial, hosts in self.log.spans:
            windows = range(start // reference.every_ns, end // reference.every_ns)
            self.missing |= dict.fromkeys(windows, hosts)
            if is_partial and not hosts or hosts and len(windows) > 1 and self.lookback:
                self.unknown_windows.update(windows)
        self.firings = defaultdict(dict)
        for firing in self.log.firings:
            window = self.firings[get_start_ns(firing) // reference.every_ns]
            assert get_key(firing) not in window, f"duplicate firing: {firing}"
            window[get_key(firing)] = firing
        self.partial_windows = {}

    def can_have_late_map(self):
        """A healthy host that gets a new address map late is missing for the changed addresses."""
        kinds = self.schedule.kinds
        has_new_map = "moves" in self.fleet.features or "extra_host_joins" in kinds
        return has_new_map and (self.schedule.loss or any("controller" in kind for kind in kinds))

    def check_missing_hosts(self):
        spans, schedule = self.log.spans, self.schedule
        assert all(a[1] == b[0] for a, b in zip(spans, spans[1:], strict=False)), "gap or overlap"
        assert spans[0][0] <= START_NS and self.reference.windows[-1] in self.missing
        assert not any(is_partial for start, _, is_partial, _ in spans if start >= RECOVERED_NS)
        if schedule.loss > 0.05 or "controller_clock_stepped" in schedule.kinds:
            return
        if self.can_have_late_map():
            return
        allowed = schedule.faulty_hosts | {f"h{len(self.fleet.hosts)}"}
        allowed |= {lease.host for lease in self.fleet.leases if not lease.is_permanent}
        for window in self.reference.windows:
            assert self.missing[window] <= allowed, f"a healthy host is missing from {window}"

    def get_partial_windows(self, key):
        """Returns the windows in which the group `key` can be partial."""
        if key not in self.partial_windows:
            self.partial_windows[key] = frozenset(
                window
                for window in self.reference.windows
                if window in self.unknown_windows
                or self.reference.find_missing_hosts(key, self.missing[window])
            )
        return self.partial_windows[key]

    def check_complete_group(self, key, result, firing):
        if key in result.ambiguous:
            return
        assert (firing is not None) == (key in result.firings), f"{firing or key} in {result}"
        if firing:
            assert not firing.get("partial"), firing
            self.check_values(firing, result, key)

    def check_values(self, firing, result, key):
        if "moves" in self.fleet.features:
            firing = {name: value for name, value in firing.items() if name != "hosts"}
        check_firing(firing, result, key)
        self.counts["exact"] += 1

    def check_group_after_gap(self, window, key, firing):
        """The group is complete, but `prev`, `ewma` or `keep` reads a window that may not be."""
        reference, partial_windows = self.reference, self.get_partial_windows(key)
        group = reference.get_groups().get(key)
        assert group, f"no such group: {firing}"
        is_modelled = (
            self.event.name in ("history", "growing")
            and reference.find_hosts(key) is not ANY_HOST
            and min(group.windows) not in partial_windows
            and not self.unknown_windows
            and "moves" not in self.fleet.features
        )
        if is_modelled and self.has_state:
            result = evaluate_window(
                self.event, {key: reference.get_history(key, partial_windows)}, window
            )
            if key not in result.ambiguous:
                assert (firing is not None) == (key in result.firings), f"{firing or key}"
                assert not firing or has_values(firing, result, key), f"{firing}, not {result}"
                self.counts["history after a gap"] += bool(firing)
        elif firing and self.event.show == HISTORY:
            expected = len(group.windows.get(window - 1, []))
            assert firing["values"]["before"] in (None, expected), f"{firing}, not {expected}"
        elif firing and reference.rule is Rule.SUPPRESSED:
            assert key in reference.evaluate_window(window).firings, f"false firing: {firing}"

    def check_partial_group(self, window, key, firing):
        reference, missing = self.reference, self.missing[window]
        expected_result = reference.evaluate_window(window)
        has_known_hosts = window not in self.unknown_windows and "moves" not in self.fleet.features
        if firing and not firing.get("partial"):
            if key not in expected_result.ambiguous and not self.lookback:
                assert key in expected_result.firings, f"false firing: {firing}"
                self.check_values(firing, expected_result, key)
            return
        if firing and not firing["is_late"] and not self.lookback:
            assert set(firing.get("missing_hosts", ())) <= missing, firing
        is_after_start = (window + 1) * reference.every_ns > self.fleet.overcount_from_ns
        if is_after_start and missing & self.fleet.overcounting_hosts:
            return
        if firing and reference.rule is Rule.MONOTONIC:
            assert key in expected_result.firings, f"false firing: {firing}"
        if firing and reference.rule is Rule.SUPPRESSED:
            assert key in expected_result.firings, f"false firing: {firing}"
            is_other_address = (
                self.can_have_late_map()
                and has_values(firing, expected_result, key)
                and expected_result.hosts[key].isdisjoint(firing.get("missing_hosts", ()))
            )
            assert is_other_address or not missing & expected_result.hosts[key], (
                f"fired although a contributing host is missing: {firing}"
            )
        if not has_known_hosts or self.lookback or self.event.top:
            return
        results = reference.evaluate_host_subsets(window, missing)
        is_testable = reference.rule in (Rule.MONOTONIC, Rule.RATIO, Rule.REPORT)
        if is_testable and all(key in result.firings for result in results):
            assert firing, f"missed {key} without {missing}"
            self.counts[f"partial {reference.rule.name}"] += 1
        if firing and reference.rule is Rule.RATIO:
            assert any(has_values(firing, result, key) for result in results), firing
        elif firing and reference.rule is Rule.UNKNOWN:
            assert any(key in v.firings or key in v.ambiguous for v in results), firing

    def check_window(self, window):
        result: WindowResult = self.reference.evaluate_window(window)
        for key in {*self.reference.get_groups(), *self.firings[window]}:
            firing, partial_windows = self.firings[window].get(key), self.get_partial_windows(key)
            if window in partial_windows:
                self.check_partial_group(window, key, firing)
            elif self.lookback and (
                not self.has_state or any(0 < window - w <= self.lookback for w in partial_windows)
            ):
                self.check_group_after_gap(window, key, firing)
            else:
                self.check_complete_group(key, result, firing)
                self.counts["beside a missing host"] += bool(firing and self.missing[window])

    def check_incidents(self):
        """Firings less than HOLD_MS apart form one incident, which has their count and peak."""
        firings_by_id, latest_by_key = defaultdict(list), {}
        for firing in self.log.firings if self.event.when else ():
            firings_by_id[firing["incident"]].append(firing)
            latest = latest_by_key.get(get_key(firing))
            latest_by_key[get_key(firing)] = firing
            if latest and not latest["is_late"] and not firing["is_late"]:
                quiet_ms = (get_start_ns(firing) - get_start_ns(latest)) // MS - self.event.every_ms
                is_same = firing["incident"] == latest["incident"]
                assert is_same == (quiet_ms < HOLD_MS), f"{latest} and {firing}"
        for state in ("open", "closed"):
            ids = [row["incident"] for row in self.log.incidents if row["state"] == state]
            assert sorted(ids) == sorted(firings_by_id), state
        for incident in (row for row in self.log.incidents if row["state"] == "closed"):
            firings = firings_by_id[incident["incident"]]
            assert incident["firings"] == len(firings), incident
            assert incident["first_values"] == firings[0]["values"], incident
            if self.reference.rule is Rule.MONOTONIC:
                peak = max((firing["values"] for firing in firings), key=lambda v: [*v.values()][0])
                assert incident["peak_values"] == peak, incident

    def run(self):
        self.check_missing_hosts()
        for window in self.reference.windows:
            try:
                self.check_window(window)
            except AssertionError as error:
                time_ms = (window * self.reference.every_ns - START_NS) // MS
                error.add_note(f"{self.event} at {time_ms} ms without {set(self.missing[window])}")
                raise
        self.check_incidents()
        return self.counts


def run_simulation(fleet, events, instance_count, seeds, directory):
    lines = format_event_file(events).splitlines()
    event_lines = [f"{line} hold {HOLD_MS}ms" if " when " in line else line for line in lines]
    (directory / "events").write_text("\n".join(event_lines))
    (directory / "addresses").write_text(
        "".join(
            f"{lease.host[1:]} {lease.kind:d} {lease.from_ns} {lease.until_ns} {lease.address}\n"
            for lease in fleet.leases
        )
    )
    captures = [
        write_pcap(
            directory / f"{host.name}.pcap", [(p.time, p.build_frame()) for p in host.packets]
        )
        for host in fleet.hosts
    ]
    # The sanitizers make a round five times slower, so only the first rounds have them.
    program = (
        BUILD if seeds[0] < SANITIZED_SCHEDULES else OPTIMISED_BUILD
    ) / "tests/simulation/faults"
    files = (directory / "events", directory / "addresses", *captures)
    output = run_command(program, instance_count, *seeds, *files, timeout=600).stdout
    return (Schedule('{"seed"' + text) for text in output.split('{"seed"')[1:])


def run_round(first_seed, features, directory, instance_count=0):
    """Checks ROUND_SIZE schedules, and returns how often each kind of check applied."""
    rng = random.Random(first_seed)
    fleet, events = Fleet(rng, DURATION_NS, features), make_events(rng)
    all_samples = [sample for host in fleet.hosts for sample in compute_samples(host)]
    references = [FleetEvent(event, all_samples, fleet.leases) for event in events]
    counts = Counter()
    for schedule in run_simulation(
        fleet, events, instance_count, (first_seed, first_seed + ROUND_SIZE - 1), directory
    ):
        counts += {"takeovers": schedule.takeover_count, "handovers": schedule.handover_count}
        # Only a running monitor on the gateway can expose an address.
        if "exposed_guest" in features and fleet.gateway in schedule.faulty_hosts:
            continue
        try:
            for reference in references:
                counts += EventCheck(reference, schedule, fleet).run()
        except AssertionError as error:
            error.add_note(f"{reference.event.name} with {features} in {schedule.header}")
            raise
    print(counts)
    assert counts["exact"] > 10000 and counts["beside a missing host"] > 100
    return counts


@pytest.fixture(autouse=True)
def infrequent_garbage_collection():
    """The reference keeps millions of objects, which each collection would visit."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    yield
    gc.set_threshold(*thresholds)


def choose_features(first_seed):
    """Consecutive rounds differ in most features, and sixteen have every combination."""
    index = first_seed // ROUND_SIZE
    return {name for bit, name in enumerate(FEATURES) if index * 7 >> bit & 1}


@pytest.mark.parametrize(
    "first_seed", sorted({*range(0, SCHEDULE_COUNT, ROUND_SIZE), *REGRESSION_SEEDS})
)
def test_each_group_is_exact_or_known_to_be_partial(first_seed, tmp_path):
    features = choose_features(first_seed)
    counts = run_round(first_seed, features, tmp_path)
    if "moves" not in features:
        assert counts["history after a gap"] and counts["partial RATIO"]


def test_prev_of_a_partial_group_is_undefined_after_its_address_moves(tmp_path):
    """In schedule 2756 the map changes between the evaluations of a partial window and the next."""
    run_round(2750, {"moves", "tunnels"}, tmp_path)


def test_late_firing_is_not_repeated_after_a_kill(tmp_path):
    """In schedule 4741 the controller dies at the watermark of its saved state."""
    run_round(4725, {"gateway", "tunnels"}, tmp_path)


@pytest.mark.parametrize("first_seed", range(SANITIZED_SCHEDULES, SCHEDULE_COUNT, 8 * ROUND_SIZE))
def test_first_packets_of_a_new_address_are_exact_or_partial(first_seed, tmp_path):
    run_round(first_seed, {"gateway", "moves", "new_guests", "exposed_guest"}, tmp_path)


@pytest.mark.parametrize("round_index", range(CLUSTER_SCHEDULE_COUNT // ROUND_SIZE))
def test_cluster_commits_each_group_exact_or_known_to_be_partial(round_index, tmp_path):
    first_seed = SANITIZED_SCHEDULES + (round_index - 1) * ROUND_SIZE
    counts = run_round(first_seed, choose_features(first_seed), tmp_path, instance_count=3)
    assert counts["takeovers"] and counts["handovers"]
