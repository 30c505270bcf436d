"""Events as syntax trees. str() gives their text, with only the parentheses that are needed."""

from dataclasses import dataclass, fields
from fractions import Fraction

UNITS = {
    "": 1,
    "%": Fraction(1, 100),
    **{"B": 1, "KB": 10**3, "MB": 10**6, "KiB": 2**10},
    **{"kbps": Fraction(10**3, 8), "Mbps": Fraction(10**6, 8), "kpps": 10**3, "Mpps": 10**6},
    **{"us": Fraction(1, 10**6), "ms": Fraction(1, 10**3), "s": 1},
}
COMPARISONS = ("=", "!=", "<", "<=", ">", ">=")
PRECEDENCE = {"or": 1, "and": 2, "not": 3, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5}
PRECEDENCE |= {"*": 6, "/": 6}
FLOW_STATE = ("seq", "ack", "dup")
EVERY_ALL_MS = 10**13  # longer than Unix time so far, so that window 0 has every packet


def is_duration(key):
    """A duration key is written in microseconds."""
    return key.endswith("us") and key[0].isdigit()


class Node:
    precedence = 7

    def get_children(self):
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, Node)]

    def walk(self):
        yield self
        for child in self.get_children():
            yield from child.walk()

    def get_variables(self):
        return {node.name for node in self.walk() if isinstance(node, Variable)}

    def has_call(self, function):
        return any(isinstance(node, Call) and node.name == function for node in self.walk())

    def format_operand(self, precedence):
        return str(self) if self.precedence >= precedence else f"({self})"


@dataclass(frozen=True)
class Number(Node):
    digits: str
    unit: str = ""
    name: str = ""  # if the number comes from a `let`

    def __float__(self):
        return float(Fraction(self.digits) * UNITS[self.unit])

    def format_literal(self):
        return self.digits + self.unit

    def __str__(self):
        return self.name or self.format_literal()


@dataclass(frozen=True)
class Variable(Node):
    name: str

    def __str__(self):
        return self.name


@dataclass(frozen=True)
class Match(Node):
    """A test of a header field. Each item is a value, a prefix or a range, as text."""

    field: str
    operator: str  # "=", "!=" or "in"
    items: tuple
    list_name: str = ""  # if the items come from a `let`
    precedence = 4

    def format_items(self):
        return "{" + ", ".join(self.items) + "}"

    def __str__(self):
        items = (self.list_name or self.format_items()) if self.operator == "in" else self.items[0]
        return f"{self.field} {self.operator} {items}"


@dataclass(frozen=True)
class Not(Node):
    operand: Node
    precedence = PRECEDENCE["not"]

    def __str__(self):
        return f"not {self.operand.format_operand(self.precedence)}"


@dataclass(frozen=True)
class Binary(Node):
    left: Node
    operator: str
    right: Node

    @property
    def precedence(self):
        return PRECEDENCE[self.operator]

    def __str__(self):
        left = self.left.format_operand(self.precedence + (self.operator in COMPARISONS))
        return f"{left} {self.operator} {self.right.format_operand(self.precedence + 1)}"


@dataclass(frozen=True)
class Call(Node):
    """Any function. `keys` are those of `distinct`, or those after `per`."""

    name: str
    operand: Node | None = None
    keys: tuple = ()
    weight: Number | None = None

    @property
    def slice_ns(self):
        """The duration among `keys`, or None."""
        return next((int(key[:-2]) * 1000 for key in self.keys if is_duration(key)), None)

    @property
    def field_keys(self):
        return tuple(key for key in self.keys if not is_duration(key))

    def __str__(self):
        keys = ", ".join(self.keys)
        if self.name == "distinct":
            return f"distinct({keys})"
        suffix = f" per {keys}" if keys else f", {self.weight}" if self.weight else ""
        return f"{self.name}({self.operand or ''}{suffix})"


def find_outermost_aggregates(node):
    if isinstance(node, Variable) or isinstance(node, Call) and node.name != "abs":
        return [node]
    return [
        aggregate for child in node.get_children() for aggregate in find_outermost_aggregates(child)
    ]


@dataclass(frozen=True)
class Event:
    name: str
    where: Node | None = None
    when: Node | None = None
    show: tuple = ()  # pairs of an expression and its `as` name or None
    per: tuple = ()
    every_ms: int = 10
    keep_ms: int = 0
    top: tuple | None = None  # (count, ranking expression)
    at: str | None = None

    def get_reported_values(self):
        """Returns the expressions that a firing reports, by name."""
        tested = find_outermost_aggregates(self.when) if self.when else []
        shown = {name or str(node): node for node, name in self.show}
        return {str(node): node for node in tested} | shown

    def get_expressions(self):
        ranked = self.top and self.top[1]
        return [
            node
            for node in (self.where, self.when, ranked, *self.get_reported_values().values())
            if node
        ]

    def format_clauses(self):
        shown = [f"{node} as {name}" if name else str(node) for node, name in self.show]
        clauses = {
            "where": self.where,
            "when": self.when,
            "show": ", ".join(shown),
            "per": ", ".join(self.per),
            "every": {10: None, EVERY_ALL_MS: "all"}.get(self.every_ms, f"{self.every_ms}ms"),
            "keep": self.keep_ms and f"{self.keep_ms}ms",
            "top": self.top and f"{self.top[0]} by {self.top[1]}",
            "at": self.at,
        }
        return [f"{keyword} {text}" for keyword, text in clauses.items() if text]

    def __str__(self):
        return " ".join(["event", self.name, *self.format_clauses()])


def format_event_file(events):
    """Returns the `let` lists and values that `events` use, followed by one line for each event."""
    nodes = [node for event in events for root in event.get_expressions() for node in root.walk()]
    lists = {
        node.list_name: node.format_items() for node in nodes if getattr(node, "list_name", "")
    }
    lists |= {
        node.name: node.format_literal() for node in nodes if isinstance(node, Number) and node.name
    }
    lines = [f"let {name} = {items}" for name, items in lists.items()]
    return "".join(f"{line}\n" for line in [*lines, *events])
