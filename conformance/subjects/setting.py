"""A way to round, and a subject's answers to hold against it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

import qfast
from qref import Format, Scaled
from qref._formats import display_name

from ..cases.suite import Case
from ..expected.intervals import Floats
from ..expected.reference import Integers


class Setting(NamedTuple):
    fmt: Format
    rounding: str
    overflow: str
    through: Format | None = None  # the input is first rounded to this, to nearest even

    def __str__(self) -> str:
        first = f", after rounding to {display_name(self.through)}" if self.through else ""
        return f"{display_name(self.fmt)}, {self.rounding}, overflow={self.overflow}{first}"


class Trial:
    """Every call that a subject answered, as flat arrays."""

    def __init__(self, calls: Sequence[tuple[Case, Floats, Floats]]) -> None:
        self._cases = [case for case, _, _ in calls]
        self.x = np.concatenate([q.x.double().numpy().ravel() for q in self._cases])
        self.expected, self.got = (
            np.concatenate([array.ravel() for array in column])
            for column in ([call[1] for call in calls], [call[2] for call in calls])
        )
        noises = [q.noise.ravel() for q in self._cases if q.noise is not None]
        self.noise = np.concatenate(noises) if noises else None

    def blocks(self, fmt: Scaled) -> Integers:
        """A number for each element, which those of one block share."""
        numbers = []
        for call, q in enumerate(self._cases):
            lengths = fmt._block_shape(q.x.shape, q.axis)
            places = tuple(i // n for i, n in zip(np.indices(q.x.shape), lengths, strict=True))
            numbers.append((call << 32) + np.ravel_multi_index(places, q.x.shape).ravel())
        return np.concatenate(numbers)

    def answers(self, setting: Setting) -> Floats:
        """From qfast, since hundreds are tried. They explain a verdict, and never give one."""
        results = []
        for q in self._cases:
            x = q.x if setting.through is None else qfast.quantize(q.x, setting.through)
            options = replace(q, overflow=setting.overflow).options()
            results.append(qfast.quantize(x, setting.fmt, setting.rounding, **options).flatten())
        return torch.cat(results).double().numpy()
