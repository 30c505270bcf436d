"""Interval arithmetic. None is undefined, like SQL's NULL.

Integers are exact. The bounds allow for the order of rounding, and for a quantile's 1% error.
"""

import math
import operator
import statistics
from fractions import Fraction
from typing import NamedTuple

ROUNDING_ERROR = 1e-9
QUANTILE_ERROR = 0.01 + ROUNDING_ERROR
ARITHMETIC_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class AmbiguousResultError(Exception):
    """More than one result is valid, as when a quantile is within 1% of its threshold."""


class Value(NamedTuple):
    low: float
    high: float

    @property
    def is_exact(self):
        return self.low == self.high

    def widen(self, relative=ROUNDING_ERROR, absolute=0):
        low, high = self.low - abs(self.low) * relative, self.high + abs(self.high) * relative
        return Value(low - absolute, high + absolute)

    def widen_if_fractional(self):
        return self if self.is_exact and self.low % 1 == 0 else self.widen()


def make_exact(number):
    return None if number is None else Value(float(number), float(number))


TRUE, FALSE = make_exact(1), make_exact(0)


def negate(a):
    return a and make_exact(a == FALSE)


def compute_abs(a):
    return a and Value(max(a.low, -a.high, 0), max(-a.low, a.high))


def compare_values(a, symbol, b):
    if not (a.is_exact and b.is_exact) and a.low <= b.high and b.low <= a.high:
        raise AmbiguousResultError
    return make_exact(
        (ORDER_OPERATORS | {"=": operator.eq, "!=": operator.ne})[symbol](a.low, b.low)
    )


def apply_operator(a, symbol, b):
    if symbol in ("and", "or"):
        decisive = FALSE if symbol == "and" else TRUE
        return decisive if decisive in (a, b) else a and b
    if a is None or b is None:
        return None
    if symbol not in ARITHMETIC_OPERATORS:
        return compare_values(a, symbol, b)
    if symbol == "/" and compare_values(b, "=", FALSE) == TRUE:
        return None
    results = [ARITHMETIC_OPERATORS[symbol](x, y) for x in a for y in b]
    return Value(min(results), max(results))


def apply_to_bounds(function, values):
    """Applies `function`, which must be non-decreasing, to the lower and the upper bounds."""
    return Value(function([v.low for v in values]), function([v.high for v in values]))


def compute_sum(values):
    result = apply_to_bounds(math.fsum, values)
    if all(value.is_exact and value.low % 1 == 0 for value in values):
        return result
    return result.widen(absolute=ROUNDING_ERROR * math.fsum(abs(value.low) for value in values))


def compute_stddev(values):
    uncertainty = max(value.high - value.low for value in values)
    magnitude = max(abs(value.low) for value in values)
    result = make_exact(statistics.pstdev(value.low for value in values))
    return result.widen(
        absolute=uncertainty + magnitude * 1e-7
    )  # the square root of a rounding error


def compute_entropy(values):
    if any(value.low < 0 or not value.is_exact for value in values):
        raise AmbiguousResultError
    weights = [value.low for value in values if value.low > 0]
    bits = sum(weight / sum(weights) * math.log2(sum(weights) / weight) for weight in weights)
    return make_exact(bits).widen(absolute=ROUNDING_ERROR) if weights else None


def compute_quantile(percent, values):
    rank = max(1, math.ceil(Fraction(percent) / 100 * len(values)))
    return apply_to_bounds(lambda numbers: sorted(numbers)[rank - 1], values).widen(QUANTILE_ERROR)


def compute_aggregate(function, values, seconds):
    """Computes any `function` but `count` over the defined `values` of a window of `seconds`."""
    if function == "sum":
        return compute_sum(values)
    if function == "rate":
        return apply_operator(compute_sum(values), "/", make_exact(seconds)).widen()
    if not values:
        return None
    if function == "avg":
        return apply_operator(
            compute_sum(values), "/", make_exact(len(values))
        ).widen_if_fractional()
    if function in ("min", "max"):
        return apply_to_bounds(min if function == "min" else max, values)
    if function == "stddev":
        return compute_stddev(values)
    if function == "entropy":
        return compute_entropy(values)
    return compute_quantile(function.removeprefix("p"), values)
