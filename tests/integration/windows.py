"""Reads the windows of a report from a monitor's JSON output."""

from contextlib import suppress
from dataclasses import dataclass

from support.captures import MS
from support.programs import get_start_ns


@dataclass
class Window:
    start_ns: int
    end_ns: int
    is_partial: bool
    values: dict


def parse_windows(firings):
    return [
        Window(start, start + firing["interval_ms"] * MS, "partial" in firing, firing["values"])
        for firing in firings
        for start in [get_start_ns(firing)]
    ]


class WindowReader:
    """A subclass provides read_firings() and wait_until(), with the signatures of Process's."""

    def read_windows(self):
        return parse_windows(self.read_firings())

    def get_total(self, value="count()"):
        return sum(window.values[value] or 0 for window in self.read_windows())

    def wait_for_total(self, expected, value="count()"):
        with suppress(AssertionError):  # the assertion below shows the values
            self.wait_until(lambda: self.get_total(value) >= expected)
        assert self.get_total(value) == expected

    def wait_for_windows(self, count):
        """Returns the next windows that the monitor reports."""
        first = len(self.read_firings())
        self.wait_until(lambda: len(self.read_firings()) >= first + count, f"{count} windows")
        return self.read_windows()[first:]

    def wait_for_complete_window(self):
        """Waits until a complete window is reported after this call."""
        first = len(self.read_firings())
        self.wait_until(
            lambda: any(not window.is_partial for window in self.read_windows()[first:]),
            "a complete window",
        )

    def get_windows_between(self, from_ns, to_ns):
        """Waits until the windows that overlap the interval have been reported."""
        self.wait_until(
            lambda: any(w.end_ns > to_ns for w in self.read_windows()), "a later window"
        )
        return [w for w in self.read_windows() if w.end_ns > from_ns and w.start_ns <= to_ns]

    def assert_partial_between(self, from_ns, to_ns):
        windows = self.get_windows_between(from_ns, to_ns)
        assert windows and all(window.is_partial for window in windows), windows
