"""Decides which of a subject's results are right, which are wrong, and which go unchecked.

Only qref's answers take part. An ignored kind excuses a result by a test on that result alone,
which admits nothing that the kind's own fault could not give.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from qref import Fixed, Float, Posit, Scaled

from ..cases.suite import Case
from ..expected.answers import Answers, under_scales
from ..expected.distance import boundaries, neighbours, steps_apart
from ..expected.intervals import Floats
from ..expected.reference import Integers, same_bits
from ..expected.results import Comparison, Mismatch, Tally, largest
from ..expected.steps import LONGEST_BLOCK
from .subject import Results
from .terms import KINDS, Terms

Mask = NDArray[np.bool_]

UNDEFINED = "no defined result"
NO_TENSOR_SCALE = "tensor scale not returned"

_LEAST_FLOAT32_NORMAL = 2.0**-126

# A block's largest element is looked for in this many of the element format's top binades.
_TOP_BINADES = 4


class Question(NamedTuple):
    """A call and its answers. An input with no defined result has been replaced by zero."""

    case: Case
    answers: Answers
    undefined: Mask
    noise: Integers | None = None  # laid out as the answers are


class Grade(NamedTuple):
    question: Question
    results: Results
    expected: Floats
    got: Floats
    differs: Mask  # whether or not the terms allow it
    rescaled: Mask  # in a block whose returned scale or zero point differs
    invalid: Mask
    wrong: Mask
    unchecked: dict[str, Mask]  # by reason: `UNDEFINED`, or an ignored kind
    steps: Floats | None  # each result's error, if one is allowed

    def record(self, tally: Tally) -> None:
        """Takes the unchecked results out of the cell's cases, to which the caller adds all."""
        cell = tally.cell(self.question.case.fmt, self.question.case.rounding)
        cell.mismatches += int(np.count_nonzero(self.wrong))
        for reason, mask in self.unchecked.items():
            count = int(np.count_nonzero(mask))
            cell.cases -= count
            tally.leave_unchecked(
                cell, reason if reason == UNDEFINED else f"ignored {reason}", count
            )
        if self.steps is not None:
            measured = np.isfinite(self.steps) & ~any_of(self.unchecked, self.wrong.shape)
            worst = int(self.steps.max(initial=0, where=measured))
            cell.largest_ulp = largest((cell.largest_ulp, worst))

    def mismatch(self, index: int, kind: str | None = None) -> Mismatch:
        """`index` counts through the arrays in row-major order."""
        (case, answers, _, noise), results = self.question, self.results
        details = [f"random_bits={case.random_bits}"] * (noise is not None)
        if results.codes is not None:
            details.append(f"code {int(results.codes.flat[index]):#x}")
        block = None
        if answers.scales is not None:
            row, lane = divmod(index, answers.x.shape[1])
            x = answers.x[row].tolist()
            block = list(map(float.hex, x)) if len(x) <= LONGEST_BLOCK else None
            details.append(f"element {lane} of a block with amax {np.abs(x).max()}")
            if results.scales is not None and self.rescaled.flat[index]:
                details.append(f"scale {results.scales[row, 0]} for {answers.scales[row, 0]}")
                if results.zero_points is not None and answers.zero_points is not None:
                    theirs, right = results.zero_points[row, 0], answers.zero_points[row, 0]
                    details.append(f"zero point {theirs} for {right}")
        if results.tensor_scale not in (None, answers.tensor_scale):
            details.append(f"tensor scale {results.tensor_scale} for {answers.tensor_scale}")
        comparison = Comparison(
            case.fmt,
            (answers.x.ravel(),),
            self.expected.ravel(),
            self.got.ravel(),
            "quantize",
            case.rounding,
            case.overflow,
            ", ".join(details),
            None if noise is None else noise.ravel(),
        )
        return replace(Mismatch.at(comparison, index, kind), block=block)


def any_of(masks: dict[str, Mask], shape: tuple[int, ...]) -> Mask:
    found = np.zeros(shape, bool)
    for mask in masks.values():
        found |= mask
    return found


def has_no_result(case: Case, terms: Terms, x: Floats, values: Floats) -> Mask:
    """For an unscaled format: where qref's answer is nothing that the subject could return."""
    fmt, nan = case.fmt, np.isnan(values)
    if terms.returns == "values":
        on_request = (case.overflow == "nan") & ~np.isnan(x)
        return nan & ~on_request & (not fmt.has_nan)
    past = ((values > fmt.max) | (values < fmt.min)) & ~(np.isinf(values) & fmt.has_infinity)
    return nan & (not fmt.has_nan) | past


def follows_nan(answers: Answers) -> Mask:
    """The NaN inputs, or those that share a scale with one that is NaN or infinite."""
    if not isinstance(answers.fmt, Scaled):
        return np.isnan(answers.x)
    axis = None if answers.fmt._rule._has_tensor_scale else 1
    return np.broadcast_to(~np.isfinite(answers.x).all(axis, keepdims=True), answers.x.shape)


def least_normal(answers: Answers, terms: Terms) -> Floats:
    """Below this, an input is subnormal in the format or in its own dtype, or its block's scale
    is subnormal in float32."""
    element = answers.element_format
    least: Any = element.smallest_normal if isinstance(element, Float | Posit) else 0.0
    units = np.ones(1) if answers.units is None else answers.units
    least = np.where(units < _LEAST_FLOAT32_NORMAL, 2 * element.max, least) * units
    return np.broadcast_to(
        np.fmax(least, torch.finfo(terms.dtype).smallest_normal), answers.x.shape
    )


def grade(question: Question, results: Results, terms: Terms) -> Grade:
    answers, undefined = question.answers, question.undefined
    expected = answers.stored(answers.values, results.dtype)
    got, rescaled = results.numbers.astype(np.float64), np.zeros(expected.shape, bool)
    invalid = rescaled if results.invalid is None else results.invalid
    differs = ~same_bits(got, expected if results.codes is None else answers.elements) | invalid
    if results.scales is not None:
        assert answers.scales is not None
        outer = answers.tensor_scale if results.tensor_scale is None else results.tensor_scale
        rescaled = rescaled | ~same_bits(results.scales, answers.scales)
        rescaled |= outer != answers.tensor_scale
        marked = np.isnan(answers.scales)  # any codes may go with a NaN scale
        if results.zero_points is not None:
            rescaled |= (results.zero_points != answers.zero_points) & ~marked
            invalid = invalid | (results.zero_points == -np.inf)
            got = got - results.zero_points
        differs, invalid = differs & ~marked | rescaled, invalid & ~marked
        invalid |= results.scales == -np.inf
        undefined = undefined | marked & ~differs
        got = got * results.scales * (1 if outer is None else outer)
        got = np.where(differs, got, expected)
    differs &= ~undefined

    wrong, unchecked, steps = differs.copy(), {UNDEFINED: undefined}, None
    if not terms.is_strict:
        places = np.flatnonzero(differs & ~invalid)
        found = _Differences(question, results, terms, places, expected, got, rescaled)
        left = np.ones(len(places), bool)
        if terms.ulp:
            steps = np.zeros(wrong.shape)
            steps.put(places, distances := found.steps())
            left = distances > terms.ulp
        for kind in terms.ignore:
            if kind != "scale" and left.any():
                unchecked[kind] = np.zeros_like(wrong)
                unchecked[kind].put(places[excused := left & found.fit(kind)], True)
                left &= ~excused
        wrong.put(places[~left], False)
    if "scale" in terms.ignore:
        rows = _right_under_another_scale(question, results, terms, wrong)[:, None]
        unchecked["scale"] = differs & rows & ~any_of(unchecked, wrong.shape)
        wrong &= ~rows
    return Grade(
        question, results, expected, got, differs, rescaled, invalid, wrong, unchecked, steps
    )


class _Differences:
    """The results that differ from qref's, as flat arrays."""

    def __init__(
        self,
        question: Question,
        results: Results,
        terms: Terms,
        places: NDArray[np.intp],
        expected: Floats,
        got: Floats,
        rescaled: Mask,
    ) -> None:
        self._answers, self._results, self._terms = question.answers, results, terms
        self._places, self._fmt = places, question.answers.element_format
        self._expected, self._got = self._of(expected), self._of(got)
        self._quotients, self._same_scale = self._of(self._answers.quotients), ~self._of(rescaled)

    def _of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.take(self._places)

    def steps(self) -> Floats:
        scaled = self._answers.units is not None
        right = self._of(self._answers.elements) if scaled else self._expected
        return np.where(self._same_scale, steps_apart(self._fmt, right, self._elements), np.inf)

    def fit(self, kind: str) -> Mask:
        if kind == "NaN":
            return self._of(follows_nan(self._answers))
        return self._fit(kind) & self._same_scale & ~self._of(follows_nan(self._answers))

    def _fit(self, kind: str) -> Mask:
        fmt, quotients, got = self._fmt, self._quotients, self._got
        found: Mask
        if kind == "sign of zero":
            found = (got == 0) & (self._expected == 0)
        elif kind == "overflow":
            found = (quotients > fmt.max) | (quotients < min(fmt.min, 0))
            if isinstance(fmt, Fixed) and fmt.signed:  # it may saturate symmetrically
                found |= (quotients < -fmt.max) & (self._elements == -fmt.max)
        elif kind == "subnormals":
            x, least = self._of(self._answers.x), self._of(least_normal(self._answers, self._terms))
            same_side = (np.abs(got) <= least) & (np.sign(got) != -np.sign(x))
            found = (x != 0) & (np.abs(x) < least) & same_side & (got != self._expected)
        elif kind == "other":
            others = [self._fit(other) for other in KINDS if other not in ("NaN", "scale", "other")]
            found = ~np.any([*others, np.isnan(got)], 0)
        else:
            down, up, boundary = self._interval
            # A zero keeps its input's sign, where the format has two.
            signed = np.signbit(got) == np.signbit(quotients) & fmt.has_negative_zero
            found = (down < up) & ((self._elements == down) | (self._elements == up))
            found &= (got != self._expected) & (signed | (got != 0))
            if kind == "ties":
                found &= quotients == boundary
            elif kind == "rounded twice":
                found &= (quotients != boundary) & is_near(quotients, down, up, boundary)
        return found

    @cached_property
    def _interval(self) -> tuple[Floats, Floats, Floats]:
        down, up = neighbours(self._fmt, self._quotients)
        return down, up, boundaries(self._fmt, down, up)

    @cached_property
    def _elements(self) -> Floats:
        """Each result as an element under qref's scale, or NaN if no element gives it."""
        answers, results = self._answers, self._results
        if results.codes is not None or answers.units is None:
            return self._of(results.numbers).astype(np.float64)
        assert isinstance(answers.fmt, Scaled)
        rows = self._places // answers.x.shape[1]
        units = answers.units.take(rows)
        zero_points = 0 if answers.zero_points is None else answers.zero_points.take(rows)
        found = np.full(len(units), np.nan)
        quotients = np.nan_to_num(self._got / units)
        if answers.zero_points is not None:
            quotients += zero_points
        for elements in neighbours(self._fmt, quotients):
            values = (elements - zero_points) * units
            if not answers.fmt._rule._is_exact:
                values = values.astype(np.float32).astype(np.float64)
            found = np.where(answers.stored(values, results.dtype) == self._got, elements, found)
        return found


def is_near(x: Floats, down: Floats, up: Floats, boundary: Floats) -> Mask:
    """Whether a first rounding with one more bit could take `x` to the boundary."""
    return np.abs(x - boundary) <= np.minimum(boundary - down, up - boundary) / 2


def _right_under_another_scale(
    question: Question, results: Results, terms: Terms, wrong: Mask
) -> Mask:
    """Which of the failing blocks would pass, if qref had chosen some other power of two."""
    case, answers, undefined, noise = question
    fmt = case.fmt
    assert isinstance(fmt, Scaled)
    assert answers.scales is not None
    if results.scales is None:
        top = np.abs(results.numbers).max(1, keepdims=True).astype(np.float64)
        least = np.ldexp(1.0, np.frexp(top)[1] - np.frexp(fmt.max)[1]) * (top > 0)
        candidates = [least * 2**shift for shift in range(_TOP_BINADES)]
    else:
        candidates = [results.scales]
    others = replace(terms, ignore=tuple(kind for kind in terms.ignore if kind != "scale"))
    lowest, highest = fmt._scale_exponents
    failing, found = wrong.any(1), np.zeros(len(wrong), bool)
    for scales in candidates:
        half, exponent = np.frexp(scales)
        possible = (half == 0.5) & (lowest < exponent) & (exponent <= highest + 1)
        possible &= (scales != answers.scales) & ~np.isnan(answers.scales)
        rows = np.flatnonzero(failing & ~found & possible[:, 0])
        if len(rows):
            draws = None if noise is None else noise[rows]
            x = answers.x[rows]
            theirs = under_scales(fmt, x, scales[rows], case.rounding, case.random_bits, draws)
            again = grade(Question(case, theirs, undefined[rows]), results.rows(rows), others)
            found[rows] = ~again.wrong.any(1)
    return found
