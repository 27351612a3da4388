"""A way to round, and a subject's answers to hold against it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import qfast
from qref import Format
from qref._formats import display_name

from ..expected.distance import boundaries, neighbours
from ..expected.intervals import Floats
from ..expected.reference import Integers, same_bits
from ..expected.results import Mismatch
from .grading import Grade, Mask, any_of, follows_nan, least_normal
from .reading import in_blocks
from .terms import Terms


class Setting(NamedTuple):
    fmt: Format
    rounding: str
    overflow: str
    through: Format | None = None  # the input is first rounded to this, to nearest even

    def __str__(self) -> str:
        first = f", after rounding to {display_name(self.through)}" if self.through else ""
        return f"{display_name(self.fmt)}, {self.rounding}, overflow={self.overflow}{first}"


class Trial:
    """The grades of every call that a subject answered, as flat arrays."""

    def __init__(self, grades: Sequence[Grade], target: Setting, terms: Terms) -> None:
        self._grades, self.target, flat = grades, target, self._flat
        self.has_scales = grades[0].results.scales is not None
        self.is_stochastic = grades[0].question.noise is not None
        self.x = flat(lambda g: g.question.answers.x)
        self.expected, self.got = flat(lambda g: g.expected), flat(lambda g: g.got)
        self.differs, self.wrong = flat(lambda g: g.differs), flat(lambda g: g.wrong)
        self.rescaled, self.invalid = flat(lambda g: g.rescaled), flat(lambda g: g.invalid)
        self.checked = ~flat(lambda g: any_of(g.unchecked, g.wrong.shape))
        self.follows_nan = flat(lambda g: follows_nan(g.question.answers))
        self.tiny = np.abs(self.x) < flat(lambda g: least_normal(g.question.answers, terms))
        self.starts = np.cumsum([0, *(grade.wrong.size for grade in grades)])

    def _flat(self, array_of: Callable[[Grade], NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([array_of(grade).ravel() for grade in self._grades])

    def agrees(self, answers: Floats) -> Mask:
        return same_bits(answers, self.got) & ~self.invalid

    def blocks(self) -> Integers:
        """A number for each element, which those of one block share."""
        return np.arange(len(self.x)) // self._grades[0].wrong.shape[1]

    def ties(self) -> Mask:
        """Where the element rounds a boundary. If scaling rounds, the input alone does not tell."""
        fmt = self._grades[0].question.answers.element_format
        quotients = self._flat(lambda g: g.question.answers.quotients)
        found: Mask = quotients == boundaries(fmt, *neighbours(fmt, quotients))
        return found

    def mismatch(self, index: int, kind: str) -> Mismatch:
        call = int(self.starts.searchsorted(index, "right")) - 1
        return self._grades[call].mismatch(index - int(self.starts[call]), kind)

    def answers(self, setting: Setting) -> Floats:
        """From qfast, since hundreds are tried. They explain a failure, and never give a pass."""

        def answer(grade: Grade) -> Floats:
            case = grade.question.case
            x = (
                case.x
                if setting.through is None
                else qfast.quantize(case.x.float(), setting.through)
            )
            options = replace(case, overflow=setting.overflow).options()
            y = qfast.quantize(
                x, setting.fmt, setting.rounding, dtype=grade.results.dtype, **options
            )
            return in_blocks(y.double().numpy(), case.fmt)

        return self._flat(answer)
