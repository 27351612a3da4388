"""What an `arithmetic` block has rounded, and what it has left out."""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..text_table import text_table

# How a call's result was rounded. Any other text is the reason why it was not.
ONCE, IN_STEPS, AT_END = "once", "in steps", "at the end"

_NEVER_SEEN = (
    "Never seen: arithmetic on Python numbers or in NumPy, other threads, a backward pass that "
    "runs after the block, and kernels that are not torch operators."
)


class Unrounded(NamedTuple):
    function: str
    reason: str
    calls: int


@dataclass(frozen=True, repr=False)
class Coverage:
    """The calls so far, counted by aten's name for each function. It prints as tables."""

    once: dict[str, int]  # the exact result was rounded
    in_steps: dict[str, int]  # sums and matrix products, which went through the accumulator
    at_end: dict[str, int]  # torch computed it in the tensors' dtype, and that result was rounded
    left_out: tuple[Unrounded, ...]

    def __repr__(self) -> str:
        rows = [
            [how, function, str(calls)]
            for how, counts in ((ONCE, self.once), (IN_STEPS, self.in_steps), (AT_END, self.at_end))
            for function, calls in counts.items()
        ]
        headings = ["Rounded", "Function", ">Calls"]
        parts = [text_table(headings, rows) if rows else "Nothing has been rounded."]
        if self.left_out:
            rows = [[each.function, str(each.calls), each.reason] for each in self.left_out]
            parts.append(text_table(["Left out", ">Calls", "Why"], rows))
        return "\n\n".join([*parts, _NEVER_SEEN])


class Record:
    def __init__(self) -> None:
        self._calls: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def add(self, function: str, how: str) -> None:
        with self._lock:
            self._calls[function, how] += 1

    def coverage(self) -> Coverage:
        with self._lock:
            calls = list(self._calls.items())
        rounded: dict[str, dict[str, int]] = {ONCE: {}, IN_STEPS: {}, AT_END: {}}
        left_out = []
        for (function, how), count in calls:
            if how in rounded:
                rounded[how][function] = count
            else:
                left_out.append(Unrounded(function, how, count))
        return Coverage(rounded[ONCE], rounded[IN_STEPS], rounded[AT_END], tuple(left_out))
