"""Seeded random events with time slices, `every all` and named values."""

from dataclasses import replace

from reference.random_events import QUANTILES, EventGenerator, generate_events
from reference.syntax import EVERY_ALL_MS, Binary, Call, Number, Variable

SLICES_US = (10, 20, 50, 100, 250, 500, 1000, 2000, 5000)
MAX_SLICES_PER_WINDOW = 100  # the reference evaluates each of them
MAX_DURATIONS_PER_EVENT = 3
VARIABLES = {"volume", "payload", "ttl", "dscp", "ecn", "syn", "synack", "fin", "rst"}
STATEFUL_VARIABLES = ("is_lost", "is_burst", "rtt", "rwnd", "iat")


class SliceEventGenerator(EventGenerator):
    """Most of its subgroups are time slices."""

    def __init__(self, rng, name, variables, every_ms):
        super().__init__(rng, name, variables)
        self.every_ms = every_ms
        self.enclosing_us = None  # the slice that the current expression is evaluated for
        window_us = 10_000 if every_ms == EVERY_ALL_MS else every_ms * 1000
        divisors = [
            slice_us
            for slice_us in SLICES_US
            if window_us % slice_us == 0 and window_us <= slice_us * MAX_SLICES_PER_WINDOW
        ]
        self.slices_us = rng.choices(divisors, k=MAX_DURATIONS_PER_EVENT)

    def choose_slice_us(self):
        return self.choose(*(us for us in self.slices_us if (self.enclosing_us or us) % us == 0))

    def generate_slice_keys(self, slice_us):
        return (*(self.generate_keys() if self.draw_bool(0.2) else ()), f"{slice_us}us")

    def generate_slice_aggregate(self, unit, depth, keys):
        enclosing_us, self.enclosing_us = self.enclosing_us, self.choose_slice_us()
        slice_keys = self.generate_slice_keys(self.enclosing_us)
        if unit == "fraction":
            call = Call("avg", self.generate_group_condition(depth - 1, keys), slice_keys)
        elif unit == "plain":
            weight = self.choose(Call("count"), Binary(Call("count"), "+", Number("1")))
            call = self.choose(
                Call("distinct", keys=slice_keys),
                Call("entropy", weight, slice_keys),
                Call("count", self.generate_group_condition(depth - 1, keys), slice_keys),
            )
        else:
            function = self.choose("sum", "min", "max", "max", "avg", "stddev", *QUANTILES[2:4])
            call = Call(function, self.generate_group_value(unit, depth - 1, keys), slice_keys)
        self.enclosing_us = enclosing_us
        return call

    def generate_group_value(self, unit, depth, keys):
        if depth > 0 and self.draw_bool(0.15 if self.enclosing_us else 0.6):
            return self.generate_slice_aggregate(unit, depth, keys)
        invalid = ["prev", "ewma"] * bool(self.enclosing_us or self.every_ms == EVERY_ALL_MS)
        invalid += ["overall"] * bool(self.enclosing_us)
        while True:
            value = super().generate_group_value(unit, depth, keys)
            if not any(map(value.has_call, invalid)):
                return value

    def generate_filter(self):
        """A firing reports a named value by its number, so only a filter uses one here."""
        if self.draw_bool(0.9):
            return super().generate_filter()
        limit = replace(self.generate_constant("bytes"), name=f"{self.name}_limit")
        return Binary(Variable("volume"), ">=", limit)

    def generate(self):
        event = self.generate_event([self.every_ms])
        return replace(event, keep_ms=0) if self.every_ms == EVERY_ALL_MS else event


def generate_slice_events(rng, count):
    """A quarter of the events have no slices, since slices must not change their results."""
    variables = VARIABLES | set(rng.sample(STATEFUL_VARIABLES, rng.choice((0, 2, 5))))
    windows_ms = rng.choices((1, 2, 5, 10, 10, 50, EVERY_ALL_MS), k=count - count // 4)
    return generate_events(rng, count // 4) + [
        SliceEventGenerator(rng, f"s{index}", variables, every_ms).generate()
        for index, every_ms in enumerate(windows_ms)
    ]
