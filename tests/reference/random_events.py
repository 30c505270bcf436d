"""Seeded events that use the whole language, with constants that random traffic comes near."""

from reference import random_traffic as traffic
from reference.evaluator import FLAGS
from reference.syntax import (
    COMPARISONS,
    FLOW_STATE,
    Binary,
    Call,
    Event,
    Match,
    Not,
    Number,
    Variable,
)

ADDRESS_ITEMS = (*sum(traffic.ADDRESSES, ()), *traffic.PREFIXES * 2, "0.0.0.0/0", "::/0")
PORT_ITEMS = (*map(str, traffic.PORTS), "0", "0..1023", "80..443", "1024..65535", "54..40000")
ITEMS = {
    **dict.fromkeys(("srcIP", "dstIP", "ip"), ADDRESS_ITEMS),
    **dict.fromkeys(("srcPort", "dstPort", "port"), PORT_ITEMS),
    "protocol": ("6", "6", "17", "1", "58", "6..17"),
    "vlan": (*map(str, traffic.VLANS), "1..100"),
    "vni": (*map(str, traffic.VNIS), "0..5"),
}
KEYS = {
    "srcIP": ("srcIP", "srcIP", "srcIP/24", "srcIP/16/48", "srcIP/25/127"),
    "dstIP": ("dstIP", "dstIP", "dstIP/24", "dstIP/8/32"),
    **{name: (name,) for name in ("srcPort", "dstPort", "protocol", "vlan", "vni", "host")},
}
WINDOWS_MS = (1, 2, 3, 5, 7, 10, 10, 10, 10, 20, 25, 50, 1000)
QUANTILES = ("p1", "p50", "p50", "p90", "p99", "p99.9")

# Expressions are made by their unit, since only like units may be added or compared.
VARIABLES = {
    "bytes": ("volume", "volume", "volume", "payload", "payload", "rwnd"),
    "time": ("iat", "rtt"),
    "plain": ("ttl", "dscp", "gap"),
}
CONSTANTS = {
    "bytes": ("0", "60", "100", "500", "1000", "1460", "1.5 KB", "2 KiB", "3 KB", "0.01 MB"),
    "time": ("0 s", "20 us", "100 us", "505 us", "1 ms", "2.005 ms", "0.006 s"),
    "plain": ("1", "2", "10", "46", "63", "64", "100", "255"),
    "packets": ("0", "1", "1", "2", "2", "3", "5", "8", "20"),
    "fraction": ("0", "10 %", "25 %", "0.5", "50 %", "1"),
    "byte rate": ("80 kbps", "400 kbps", "1 Mbps", "8 Mbps"),
    "packet rate": ("0.1 kpps", "0.25 kpps", "1 kpps", "0.002 Mpps"),
}
GROUP_UNITS = ("bytes",) * 4 + ("packets",) * 3 + tuple(CONSTANTS)


class EventGenerator:
    """Makes one event. `variables` limits the packet variables that it may read."""

    def __init__(self, rng, name, variables):
        self.rng, self.name, self.variables = rng, name, variables
        self.list_count = 0

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def choose(self, *choices):
        return self.rng.choice(choices)

    def generate_constant(self, unit):
        return Number(*self.choose(*CONSTANTS[unit]).split())

    def filter_variables(self, names):
        return [Variable(name) for name in names if name in self.variables]

    def filter_units(self, units):
        """Those that this event can measure."""
        return [unit for unit in units if unit != "time" or self.filter_variables(VARIABLES[unit])]

    def generate_boolean(self, generate_operand, depth):
        if depth == 0 or self.draw_bool(0.5):
            return generate_operand()
        if self.draw_bool(0.2):
            return Not(self.generate_boolean(generate_operand, depth - 1))
        left, right = (self.generate_boolean(generate_operand, depth - 1) for _ in "ab")
        return Binary(left, self.choose("and", "or"), right)

    def generate_match(self):
        field = self.choose(*ITEMS, "srcIP", "dstIP", "ip")
        if self.draw_bool(0.6):
            return Match(field, self.choose("=", "=", "!="), (self.choose(*ITEMS[field]),))
        self.list_count += 1
        items = tuple(self.rng.sample(ITEMS[field], self.rng.randint(1, 4)))
        return Match(field, "in", items, f"{self.name}_list{self.list_count}" * self.draw_bool(0.3))

    def generate_keys(self, has_flow_key=()):
        if self.draw_bool(0.3) and not has_flow_key:
            return ("5tuple", "host")[: 1 + self.draw_bool(0.1)]
        names = self.rng.sample([*KEYS], self.choose(1, 1, 1, 2, 3))
        names[0] = self.choose("srcIP", "dstIP") if self.draw_bool(0.4) else names[0]
        return tuple(self.choose(*KEYS[name]) for name in dict.fromkeys(names))

    def generate_packet_value(self, unit):
        variable = self.choose(*self.filter_variables(VARIABLES[unit]))
        if self.draw_bool(0.8):
            return variable
        other = self.choose(self.generate_constant(unit), *self.filter_variables(VARIABLES[unit]))
        return self.choose(
            Binary(variable, self.choose("+", "-"), other),
            Call("abs", Binary(variable, "-", other)),
            Binary(variable, self.choose("*", "/"), Number(self.choose("2", "8"))),
            Binary(variable, "*", self.choose(*self.filter_variables(FLAGS))),
        )

    def generate_packet_condition(self):
        if self.draw_bool(0.55):
            return self.choose(*self.filter_variables(FLAGS))
        if self.draw_bool(0.2):
            return self.generate_match()
        unit = self.choose(
            *(unit for unit, names in VARIABLES.items() if self.filter_variables(names))
        )
        variable = self.choose(*self.filter_variables(VARIABLES[unit]))
        return Binary(variable, self.choose(*COMPARISONS), self.generate_constant(unit))

    def generate_packet_aggregate(self, unit):
        if unit == "fraction":
            return Call("avg", self.generate_boolean(self.generate_packet_condition, 1))
        if unit.endswith("rate"):
            return Call(
                "rate", self.generate_packet_value("bytes") if unit == "byte rate" else None
            )
        if unit == "packets":
            if self.draw_bool(0.5):
                return Call("count")
            return Call(
                self.choose("count", "sum"),
                self.generate_boolean(self.generate_packet_condition, 2),
            )
        functions = ("sum", "sum", "sum", "min", "max", "avg", "stddev", self.choose(*QUANTILES))
        return Call(self.choose(*functions), self.generate_packet_value(unit))

    def generate_subgroup_aggregate(self, unit, depth, keys):
        subgroup_keys = self.generate_keys(has_flow_key="5tuple" in keys)
        if unit == "plain" and self.draw_bool(0.8):
            weight = self.choose(Call("count"), Call("sum", Variable("volume")))
            return self.choose(
                Call("distinct", keys=subgroup_keys),
                Call("entropy", weight, subgroup_keys),
                Call(
                    "count",
                    self.generate_group_condition(depth - 1, keys + subgroup_keys),
                    subgroup_keys,
                ),
            )
        if unit == "fraction":
            return Call(
                "avg", self.generate_group_condition(depth - 1, keys + subgroup_keys), subgroup_keys
            )
        function = self.choose("sum", "min", "max", "avg", "stddev", self.choose(*QUANTILES))
        return Call(
            function,
            self.generate_group_value(unit, depth - 1, keys + subgroup_keys),
            subgroup_keys,
        )

    def generate_arithmetic(self, unit, depth, keys):
        if unit == "fraction":
            unit = self.choose("bytes", "packets")
            return Binary(
                self.generate_group_value(unit, depth, keys),
                "/",
                self.generate_group_value(unit, depth, keys),
            )
        left = self.generate_group_value(unit, depth, keys)
        if self.draw_bool(0.3):
            return Binary(left, self.choose("*", "/"), Number(self.choose("2", "3", "0.5")))
        combined = Binary(left, self.choose("+", "-"), self.generate_group_value(unit, depth, keys))
        return Call("abs", combined) if self.draw_bool(0.3) else combined

    def generate_group_value(self, unit, depth, keys):
        """`keys` are those of the group, and of the groups around it."""
        if (
            unit == "bytes"
            and "5tuple" in keys
            and self.filter_variables(FLOW_STATE)
            and self.draw_bool(0.3)
        ):
            return self.choose(*self.filter_variables(FLOW_STATE))
        if depth <= 0 or self.draw_bool(0.55):
            return self.generate_packet_aggregate(unit)
        form = self.choose(
            *["subgroups"] * 3, "arithmetic", "arithmetic", "prev", "ewma", "overall"
        )
        if form == "subgroups":
            return self.generate_subgroup_aggregate(unit, depth, keys)
        if form == "arithmetic":
            return self.generate_arithmetic(unit, depth - 1, keys)
        operand = self.generate_group_value(unit, depth - 1, () if form == "overall" else keys)
        weight = Number(self.choose("0.1", "0.5", "1")) if form == "ewma" else None
        return Call(form, operand, weight=weight)

    def generate_any_group_value(self, keys):
        if self.draw_bool(0.1):
            return Call("distinct", keys=self.generate_keys())
        return self.generate_group_value(self.choose(*self.filter_units(GROUP_UNITS)), 2, keys)

    def generate_group_condition(self, depth, keys):
        unit = self.choose(*self.filter_units(GROUP_UNITS))
        bound = (
            self.generate_constant(unit)
            if self.draw_bool(0.85)
            else self.generate_group_value(unit, depth, keys)
        )
        sides = [self.generate_group_value(unit, depth, keys), bound][:: self.choose(1, 1, 1, -1)]
        return Binary(sides[0], self.choose(*COMPARISONS, ">", ">", ">", ">="), sides[1])

    def generate_filter(self):
        parts = [self.generate_boolean(self.generate_match, 3)] * self.draw_bool(0.7)
        parts += [self.generate_boolean(self.generate_packet_condition, 1)] * self.draw_bool(0.2)
        if len(parts) == 2:
            return Binary(parts[0], self.choose("and", "and", "or"), parts[1])
        return parts[0] if parts else None

    def generate_event(self, windows):
        per, every = self.generate_keys() if self.draw_bool(0.7) else (), self.choose(*windows)
        when = (
            self.generate_boolean(lambda: self.generate_group_condition(2, per), 2)
            if self.draw_bool(0.75)
            else None
        )
        names = [f"v{index}" for index in range(self.choose(0, 0, 1, 2) if when else 3)]
        show = tuple(
            (self.generate_any_group_value(per), self.choose(name, name, None)) for name in names
        )
        has_groups = per or any(getattr(n, "keys", ()) for s, _ in show for n in s.walk())
        keep = every * self.choose(1, 2, 5) if has_groups and self.draw_bool(0.2) else 0
        top = (
            (self.choose(1, 2, 3), self.generate_any_group_value(per))
            if per and self.draw_bool(0.15)
            else None
        )
        at = self.choose(None, None, None, "source", "destination")
        return Event(self.name, self.generate_filter(), when, show, per, every, keep, top, at)


def generate_events(rng, count):
    """What a flow keeps depends on all the events together, so some sets read little."""
    stateless = {"volume", "payload", "ttl", "dscp", "ecn", "syn", "synack", "fin", "rst"}
    stateful = ["is_lost", "is_reordered", "is_burst", "rtt", "rwnd", "iat", "gap", *FLOW_STATE]
    variables = stateless | set(rng.sample(stateful, rng.choice((0, 1, 2, 4, len(stateful)))))
    windows = rng.sample(WINDOWS_MS, rng.choice((1, 2, 4)))
    return [
        EventGenerator(rng, f"e{index}", variables).generate_event(windows)
        for index in range(count)
    ]
