"""Runs a replay against the evaluator, and shrinks a case on which they disagree."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from reference.evaluator import evaluate_event, evaluate_sample, find_capture_span
from reference.inventory import add_attributes, find_attributes, format_inventory
from reference.syntax import EVERY_ALL_MS, Binary, Not, format_event_file
from reference.values import TRUE
from reference.variables import compute_samples
from support.captures import MS, START_NS, build_pcapng, write_pcap
from support.programs import TEM, TPM, get_start_ns, parse_json_lines, run_command


class MismatchError(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def require(condition, kind, detail):
    if not condition:
        raise MismatchError(kind, detail)


def is_within_bounds(number, bounds):
    if number is None or bounds is None:
        return number is bounds
    # The tolerance is for JSON output, which may round a fraction's last digits.
    low, high = bounds if bounds.low % 1 == 0 else bounds.widen(1e-12)
    return low <= number <= high


def check_firing(firing, result, key):
    expected = result.firings[key]
    # Formatting a message costs more than the comparison, so it is done only for a mismatch.
    if firing["values"].keys() != expected.keys():
        require(False, "names", f"{firing}, not {[*expected]}")
    for name, bounds in expected.items():
        if not is_within_bounds(firing["values"][name], bounds):
            require(False, "value", f"{firing}: {name} is {bounds}")
    if "hosts" in firing and sorted(firing["hosts"]) != sorted(result.hosts[key]):
        require(False, "hosts", f"{firing}, not {result.hosts[key]}")


def check_event(event, results, firings, interval_ms):
    """Returns the counts of checked firings and of ambiguous groups."""
    seen = set()
    for firing in firings:
        start, key = get_start_ns(firing), frozenset(firing["group"].items())
        require(firing["interval_ms"] == interval_ms, "interval", firing)
        require(not firing.get("partial"), "partial", firing)
        require((start, key) not in seen, "duplicate", firing)
        require(start in results, "window", firing)
        seen.add((start, key))
        if key not in results[start].ambiguous:
            require(key in results[start].firings, "false firing", firing)
            check_firing(firing, results[start], key)
    counts = Counter()
    for start, result in results.items():
        for key, expected in result.firings.items():
            description = f"{event.name} at {(start - START_NS) // MS} ms, {dict(key)}: {expected}"
            require((start, key) in seen, "missed firing", description)
        counts.update(checked=len(result.firings), ambiguous=len(result.ambiguous))
    return counts


def write_capture(path, packets):
    """Only pcapng records an interface or a direction. All `packets` have the same interface."""
    if not any(packet.interface or packet.direction for packet in packets):
        return write_pcap(path, [(packet.time, packet.build_frame()) for packet in packets])
    directions = (None, "ingress", "egress")
    records = [(p.time, p.build_frame(), 0, directions.index(p.direction)) for p in packets]
    path.write_bytes(build_pcapng(records, names=[packets[0].interface]))
    return path


@dataclass(frozen=True)
class ReplayCase:
    program: str  # "tpm" or "tem"
    events: tuple
    hosts: tuple
    inventory: tuple = ()  # rows

    def prepare_command(self, directory):
        """Writes the inputs to `directory`, and returns the command that replays them there."""
        (directory / "events").write_text(format_event_file(self.events))
        (directory / "inventory.csv").write_text(format_inventory(self.inventory))
        captures = []
        for host in self.hosts:
            name = write_capture(directory / f"{host.name}.pcap", host.packets).name
            captures.append(f"{name}@{','.join(host.prefixes)}" if host.prefixes else name)
        return [
            {"tpm": TPM, "tem": TEM}[self.program],
            "replay",
            "--json",
            "-e",
            "events",
            *["--inventory=inventory.csv"] * bool(self.inventory),
            *captures,
        ]

    def run_replay(self, directory):
        """Returns the firings. An event that is rejected as unsatisfiable has none."""
        result = run_command(*self.prepare_command(directory), cwd=directory, status=None)
        rejection = re.search(r"events:(\d+):\d+: .*could never fire", result.stderr)
        if result.returncode == 2 and rejection:
            line = format_event_file(self.events).splitlines()[int(rejection[1]) - 1]
            remaining = tuple(event for event in self.events if str(event) != line)
            return replace(self, events=remaining).run_replay(directory) if remaining else []
        require(result.returncode == 0, f"status {result.returncode}", result.stderr)
        return parse_json_lines(result.stdout)

    def is_rejected(self, event):
        return (
            run_command(TEM, "check", "-E", format_event_file([event]), status=None).returncode == 2
        )

    def check(self, firings):
        every_ms = {event.name: event.every_ms for event in self.events}
        end_times = [get_start_ns(firing) + every_ms[firing["event"]] * MS for firing in firings]
        require(end_times == sorted(end_times), "order", "firings are not in order of window end")
        all_samples = [sample for host in self.hosts for sample in compute_samples(host)]
        if self.inventory:
            all_samples = [add_attributes(self.inventory, sample) for sample in all_samples]
            for firing in firings:
                expected = find_attributes(self.inventory, firing["group"])
                require(firing.get("attributes", {}) == expected, "attributes", (firing, expected))
        counts = Counter()
        for event in self.events:
            event_firings = [firing for firing in firings if firing["event"] == event.name]
            matched = any(evaluate_sample(event.where, sample) == TRUE for sample in all_samples)
            if not event_firings and not matched and self.is_rejected(event):
                continue  # its filter is unsatisfiable, though its condition holds when empty
            interval_ms = event.every_ms
            if interval_ms == EVERY_ALL_MS:
                interval_ms = len(find_capture_span(self.hosts)) // MS
            results = evaluate_event(event, self.hosts, all_samples)
            counts += check_event(event, results, event_firings, interval_ms)
        return counts

    def find_mismatch(self, directory):
        try:
            self.check(self.run_replay(directory))
        except MismatchError as mismatch:
            return mismatch
        return None

    def __str__(self):
        lines = [format_event_file(self.events)]
        for host in self.hosts:
            lines.append(f"{host.name} owns {host.prefixes} and sees:")
            lines += [
                f"  {packet._replace(time=packet.time - START_NS)}" for packet in host.packets
            ]
        return "\n".join(lines)


def minimize_items(items, still_fails):
    """Removes successively smaller slices of `items` while still_fails() holds."""
    size = len(items)
    while size := size // 2 + (size > 1 and size % 2):
        for start in reversed(range(0, len(items), size)):
            candidate = items[:start] + items[start + size :]
            items = candidate if still_fails(candidate) else items
    return items


def simplify_condition(node):
    if isinstance(node, Not) or isinstance(node, Binary) and node.operator in ("and", "or"):
        return [None, *node.get_children()]
    return [None] if node else []


def simplify_event(event):
    changes = [{"where": node} for node in simplify_condition(event.where)]
    changes += [{"when": node} for node in simplify_condition(event.when)]
    changes += [{"show": tuple(s for s in event.show if s != item)} for item in event.show]
    changes += [{"per": tuple(k for k in event.per if k != key)} for key in event.per]
    changes += [{name: None} for name in ("top", "at") if getattr(event, name)]
    changes += [{"keep_ms": 0}] * bool(event.keep_ms)
    return [simpler for c in changes if (simpler := replace(event, **c)).when or simpler.show]


def shrink_case(case, directory):
    """Returns a smaller case with the same kind of mismatch."""
    kind = case.find_mismatch(directory).kind

    def has_same_mismatch(**changes):
        mismatch = replace(case, **changes).find_mismatch(directory)
        return mismatch is not None and mismatch.kind == kind

    def replace_item(items, index, item):
        return (*items[:index], item, *items[index + 1 :])

    case = replace(
        case, events=minimize_items(case.events, lambda e: e and has_same_mismatch(events=e))
    )
    for index in range(len(case.events)):
        while True:
            candidates = (
                replace_item(case.events, index, e) for e in simplify_event(case.events[index])
            )
            if not (
                events := next(
                    (events for events in candidates if has_same_mismatch(events=events)), None
                )
            ):
                break
            case = replace(case, events=events)
    for index, host in enumerate(case.hosts):

        def replace_packets(packets, hosts=case.hosts, index=index, host=host):
            return replace_item(hosts, index, replace(host, packets=packets))

        packets = minimize_items(
            host.packets, lambda packets: has_same_mismatch(hosts=replace_packets(packets))
        )
        case = replace(case, hosts=replace_packets(packets))
    return replace(
        case,
        hosts=minimize_items(case.hosts, lambda hosts: hosts and has_same_mismatch(hosts=hosts)),
    )
