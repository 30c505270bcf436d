"""An inventory as a list of rows, and seeded random inventories and events that read them."""

from dataclasses import dataclass, replace

from reference import random_events, random_traffic
from reference.fields import ATTRIBUTE_ENDS, ATTRIBUTE_FIELDS, ATTRIBUTE_NAMES, EXTENDED_FIELDS
from reference.packets import parse_network
from reference.syntax import FLOW_STATE, Call, Match

VALUES = ("", "", "a", "b", "ab", "B c")
PATTERNS = ('"a"', '"b"', '"a*"', '"?"', '"*"', '"B c"', '"unused"')


@dataclass(frozen=True)
class Row:
    prefix: str
    vni: int | None
    values: tuple  # for each of ATTRIBUTE_NAMES; "" is no value


def format_inventory(rows):
    lines = [("prefix", "vni", *ATTRIBUTE_NAMES)]
    lines += [(row.prefix, "" if row.vni is None else str(row.vni), *row.values) for row in rows]
    return "".join(",".join(line) + "\n" for line in lines)


def find_attributes(rows, named_values):
    """Returns the attributes of the addresses or prefixes among a packet's or group's fields."""
    attributes = {}
    for end, field in ATTRIBUTE_ENDS.items():
        if not named_values.get(field):
            continue
        network = parse_network(named_values[field])
        matches = [
            row
            for row in rows
            if row.vni in (None, named_values.get("vni", 0))
            and parse_network(row.prefix).version == network.version
            and network.subnet_of(parse_network(row.prefix))
        ]
        matches.sort(key=lambda row: (parse_network(row.prefix).prefixlen, row.vni is not None))
        for row in matches:
            pairs = zip(ATTRIBUTE_NAMES, row.values, strict=True)
            attributes |= {f"{end}.{name}": value for name, value in pairs if value}
    return attributes


def add_attributes(rows, sample):
    fields = dict(zip(EXTENDED_FIELDS, sample.fields, strict=True))
    fields |= find_attributes(rows, fields | sample.flow._asdict())
    return replace(sample, fields=tuple(fields.values()))


def generate_inventory(rng):
    prefixes = dict.fromkeys(random_events.ADDRESS_ITEMS)
    return tuple(
        Row(prefix, vni, tuple(rng.choices(VALUES, k=len(ATTRIBUTE_NAMES))))
        for prefix in prefixes
        for vni in (None, *random_traffic.VNIS)
        if rng.random() < (0.5 if vni is None else 0.15)
    )


class AttributeEventGenerator(random_events.EventGenerator):
    def generate_match(self):
        if self.draw_bool(0.3):
            return super().generate_match()
        field = self.choose(*ATTRIBUTE_FIELDS)
        if self.draw_bool(0.7):
            return Match(field, self.choose("=", "=", "!="), (self.choose(*PATTERNS, "null"),))
        return Match(field, "in", tuple(self.rng.sample(PATTERNS, 2)))

    def generate_keys(self, has_flow_key=()):
        keys = super().generate_keys(has_flow_key) if self.draw_bool(0.4) else ()
        keys += (self.choose("clientIP", "serverIP/24"),) * self.draw_bool(0.1)
        return keys + tuple(self.rng.sample(ATTRIBUTE_FIELDS, self.choose(1, 1, 2, 3)))

    def generate_packet_condition(self):
        return self.generate_match() if self.draw_bool(0.4) else super().generate_packet_condition()

    def generate_any_group_value(self, keys):
        if self.draw_bool(0.3):
            return Call(self.choose("count", "avg"), self.generate_match())
        return super().generate_any_group_value(keys)

    def generate_event(self, windows):
        """Attributes break a tie in the order of their first use, which the evaluator lacks."""
        event = super().generate_event(windows)
        return replace(event, top=None) if len({*event.per} & {*ATTRIBUTE_FIELDS}) > 1 else event


def generate_attribute_events(rng, count):
    stateless = {"volume", "payload", "ttl", "dscp", "ecn", "syn", "synack", "fin", "rst"}
    stateful = rng.sample(["is_lost", "rtt", "rwnd", "iat", *FLOW_STATE], rng.choice((0, 2, 7)))
    windows = rng.sample(random_events.WINDOWS_MS, 2)
    return tuple(
        AttributeEventGenerator(rng, f"e{index}", {*stateless, *stateful}).generate_event(windows)
        for index in range(count)
    )
