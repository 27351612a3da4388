"""Joins cases into fewer calls, since a short call costs the portable backend nearly as much as a
long one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch

from qref import Scaled

from ..cases.suite import Case
from ..expected.intervals import Floats


class Batch(NamedTuple):
    case: Case
    expected: Floats  # flat
    ends: list[int]  # of the cases that it was joined from


def batched(calls: Iterable[tuple[Case, Floats]]) -> Iterator[Batch]:
    """For the cases of one format. Those in a row that differ only in their elements are joined."""
    for _, group in groupby(calls, lambda call: _options(call[0])):
        cases, answers = zip(*group, strict=True)
        case, ends = cases[0], list(accumulate(part.size for part in answers))
        if len(cases) == 1:
            yield Batch(case, answers[0].ravel(), ends)
            continue
        noise = None if case.noise is None else np.concatenate([each.noise for each in cases])
        joined = replace(case, x=torch.cat([each.x for each in cases]), noise=noise)
        yield Batch(joined, np.concatenate(answers), ends)


def _options(q: Case) -> object:
    """Equal to no other case's, unless each result follows from its own input and noise alone."""
    scaled = isinstance(q.fmt, Scaled) or q.scale is not None or q.zero_point is not None
    if scaled or q.via != "quantize" or q.x.ndim != 1 or q.seed is not None:
        return object()
    return q.x.dtype, q.dtype, q.rounding, q.overflow, q.random_bits, q.looked_up, q.noise is None
