"""What a run found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qref import Format

from .cases import Floats
from .reference import Integers, same_bits

KEPT_MISMATCHES = 3


@dataclass(frozen=True)
class Comparison:
    """qref's answers beside someone else's, for the same operands."""

    fmt: Format
    operands: tuple[Floats, ...]
    expected: Floats
    got: Floats
    operation: str = "quantize"
    rounding: str = "nearest_even"
    overflow: str = "standard"
    detail: str = ""
    noise: Integers | None = None
    random_bits: int = 32

    @property
    def x(self) -> Floats:
        return self.operands[0]

    def differs(self) -> NDArray[np.bool_]:
        return ~same_bits(self.expected, self.got)


@dataclass(frozen=True)
class Mismatch:
    fmt: Format
    operation: str
    rounding: str
    overflow: str
    detail: str
    operands: tuple[float, ...]
    noise: int | None
    expected: float
    got: float


@dataclass
class Tally:
    """Everything that was asked of one oracle or backend."""

    kind: Literal["oracle", "backend", "audit"]
    name: str
    version: str = ""
    unavailable: str | None = None  # why it did not run
    device: str = "cpu"
    formats: set[Format] = field(default_factory=set)
    cases: int = 0
    failed: int = 0
    known: Counter[str] = field(default_factory=Counter)  # known differences, by reason
    mismatches: list[Mismatch] = field(default_factory=list)  # the first few

    def add(self, other: "Tally") -> None:
        self.formats |= other.formats
        self.cases += other.cases
        self.failed += other.failed
        self.known += other.known
        self.mismatches = (self.mismatches + other.mismatches)[:KEPT_MISMATCHES]

    def record(self, comparison: Comparison, wrong: NDArray[np.bool_]) -> None:
        self.formats.add(comparison.fmt)
        self.cases += len(wrong)
        self.failed += int(np.count_nonzero(wrong))
        if wrong.any() and len(self.mismatches) < KEPT_MISMATCHES:
            c, i = comparison, int(wrong.argmax())
            self.mismatches.append(
                Mismatch(
                    c.fmt,
                    c.operation,
                    c.rounding,
                    c.overflow,
                    c.detail,
                    tuple(float(operand[i]) for operand in c.operands),
                    None if c.noise is None else int(c.noise[i]),
                    float(c.expected[i]),
                    float(c.got[i]),
                )
            )
