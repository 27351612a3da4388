"""Compares answers with qref's."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from qref import Fixed, Float, Format, ListedFormat, Posit
from qref._formats import family_of

from ...cases.inputs import in_use
from ..answers import BadRowError, Expected, expected
from ..codes import Codes, Mask, values_of
from ..operation import Operation
from .lines import BadLineError

SHOWN = 10


class Comparison(NamedTuple):
    wrong: Mask  # for each row and output
    steps: Codes  # for each row, the largest distance between finite values
    unbounded: Mask  # for each row, whether a wrong value has no distance

    @property
    def wrong_rows(self) -> int:
        return int(self.wrong.any(axis=1).sum())


class Mismatch(NamedTuple):
    line: int
    given: list[int]
    outputs: dict[str, tuple[int, int]]  # the expected code and the answer, of each that is wrong


@dataclass
class Findings:
    """About one set of columns that may be the answer."""

    mismatches: int = 0
    first: list[Mismatch] = field(default_factory=list)
    largest: tuple[int, int] = (0, 0)  # the error in steps, and its line
    unbounded: int = 0

    def add(
        self,
        lines: list[int],
        given: Codes,
        right: Codes,
        got: Codes,
        names: list[str],
        comparison: Comparison,
    ) -> None:
        rows = np.flatnonzero(comparison.wrong.any(axis=1))
        self.mismatches += len(rows)
        for row in rows[: SHOWN - len(self.first)]:
            outputs = {
                names[i]: (int(right[row, i]), int(got[row, i]))
                for i in np.flatnonzero(comparison.wrong[row])
            }
            self.first.append(Mismatch(lines[row], given[row].tolist(), outputs))
        worst = int(comparison.steps.argmax())
        if int(comparison.steps[worst]) > self.largest[0]:
            self.largest = int(comparison.steps[worst]), lines[worst]
        self.unbounded += int(comparison.unbounded.sum())


def expected_for(operation: Operation, given: Codes, lines: list[int]) -> Expected:
    try:
        return expected(operation, given)
    except BadRowError as error:
        raise BadLineError(lines[error.index], error.cause) from None


def compare(operation: Operation, right: Expected, got: Codes, ulp: int | None) -> Comparison:
    """`got` has the first outputs, so it may lack the flags. They, a scale and a zero point must be
    exact."""
    outputs = got.shape[1]
    wrong = (got != right.codes[:, :outputs]) & right.defined[:, :outputs]
    steps, unbounded = np.zeros(len(got), np.uint64), np.zeros(len(got), bool)
    for column, name in enumerate(list(operation.outputs)[:outputs]):
        fmt, rows = operation.format_of(name), np.flatnonzero(wrong[:, column])
        if fmt is None or not len(rows):
            continue
        codes = got[rows, column], right.codes[rows, column]
        answer, wanted = values_of(codes[0], fmt), values_of(codes[1], fmt)
        accepted = np.isnan(answer) & np.isnan(wanted) & in_use(codes[0], fmt)
        if ulp is not None and name not in ("scale", "zero_point"):
            finite = np.isfinite(answer) & np.isfinite(wanted)
            distance = _distance(codes[0][finite], codes[1][finite], fmt)
            steps[rows[finite]] = np.maximum(steps[rows[finite]], distance)
            unbounded[rows[~finite & ~accepted]] = True
            accepted[finite] = (distance <= np.uint64(ulp)) & (ulp > 0)
        wrong[rows[accepted], column] = False
    return Comparison(wrong, steps, unbounded)


def _distance(a: Codes, b: Codes, fmt: Format) -> Codes:
    """The steps between codes of finite values. The two zeros are one value."""
    ranks = _ranks(a, fmt), _ranks(b, fmt)
    # Unsigned, since the distance across float64's whole range does not fit in 63 bits.
    return np.maximum(*ranks).astype(np.uint64) - np.minimum(*ranks).astype(np.uint64)


def _ranks(codes: Codes, fmt: Format) -> NDArray[np.int64]:
    """Integers that neighbouring values take in turn."""
    family, signed = family_of(fmt), codes.astype(np.int64)
    twos_complement = signed << (64 - fmt.bits) >> (64 - fmt.bits)
    match family:
        case Float():
            width = family.exp_bits + family.man_bits
            size = signed & ((1 << width) - 1)
            if family.zero:  # without subnormals, their codes are all zero
                size = np.maximum(size - (family._first_positive_code - 1), 0)
            return np.where(codes >> np.uint64(width), -size - (not family.zero), size)
        case Fixed():
            return twos_complement if family.signed else signed
        case Posit():
            return twos_complement
        case ListedFormat():
            return _values(family).searchsorted(values_of(codes, fmt)).astype(np.int64)
        case _:
            assert_never(family)


@lru_cache(maxsize=1)
def _values(fmt: ListedFormat) -> NDArray[np.float64]:
    return np.array(fmt.values())
