"""The calls that levels 1 and 2 make of a backend, for one format."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, starmap
from typing import Any

import numpy as np
import torch

from qref import ListedFormat, Scaled
from qref._formats import ROUNDING_MODES, STOCHASTIC_MODES

from ..expected.intervals import Floats
from .codes import (
    affine_cases,
    code_cases,
    given_block_cases,
    indexed_cases,
    listed_cases,
    one_scale_cases,
)
from .direct import ask_qref
from .inputs import generator_for
from .scaled.blocks import block_cases
from .scaled.runs import run_cases
from .selection import Selection
from .suite import Case, Suite
from .sums import sum_cases
from .unit_cases import unit_cases

_FEW_BITS = 3
_SEEDED_ELEMENTS = 100
_OTHER_DTYPE = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float16,
    torch.float32: torch.bfloat16,
    torch.float64: torch.float32,
}


def cases(suite: Suite, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    """Each call, with qref's answers."""
    yield from unit_cases(suite.fmt, selection)
    if isinstance(suite.fmt, Scaled):
        yield from block_cases(suite.fmt, selection)
        yield from run_cases(suite.fmt, selection)
        return
    if isinstance(suite.fmt, ListedFormat):
        yield from listed_cases(suite.fmt, selection)
        yield from indexed_cases(suite.fmt, selection)
    else:
        yield from _rounding_cases(suite, selection)
    yield from sum_cases(suite.fmt, selection)
    yield from code_cases(suite, selection)
    yield from affine_cases(suite.fmt, selection)
    yield from given_block_cases(suite.fmt, selection)
    yield from one_scale_cases(suite.fmt, selection)


def sweep_cases(suite: Suite, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    """Far fewer, for level 2's thousands of formats. Every mode and rule still gets some."""
    fmt = suite.fmt
    if isinstance(fmt, Scaled | ListedFormat):
        random = generator_for(suite.seed, fmt, "sweep")
        drawn = ("nearest_even", ROUNDING_MODES[random.integers(1, len(ROUNDING_MODES))])
        modes = selection.roundings or drawn
        yield from cases(suite, replace(selection, roundings=modes))
        return
    for rounding, overflow in product(selection.modes(), selection.overflows(fmt)):
        random = generator_for(suite.seed, fmt, rounding, overflow, "sweep")
        nearest = rounding == "nearest_even"
        if overflow == "standard":
            for inputs in suite.full if nearest else [suite.full[random.integers(2)]]:
                yield from inputs.cases(rounding, overflow)
        if nearest or random.random() < 0.1:
            every = nearest and overflow == "standard"
            for inputs in suite.brief if every else [suite.brief[random.integers(4)]]:
                yield from starmap(_also_among_nans, inputs.cases(rounding, overflow, _FEW_BITS))
    yield from code_cases(suite, selection)


def _rounding_cases(suite: Suite, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    for rounding, overflow in product(selection.modes(), selection.overflows(suite.fmt)):
        standard, nearest = overflow == "standard", rounding == "nearest_even"
        draws = standard and rounding in STOCHASTIC_MODES
        for inputs in suite.brief:
            if inputs.x.itemsize == 2 and not (standard or nearest):
                continue
            # The other rules differ from the standard one only at the ends of the range.
            for full in suite.full if standard else ():
                if full.x.dtype == inputs.x.dtype:
                    yield from full.cases(rounding, overflow)
            for bits in (32, _FEW_BITS) if draws else (32 if standard else _FEW_BITS,):
                yield from starmap(_also_among_nans, inputs.cases(rounding, overflow, bits))
            if nearest:
                yield from inputs.cases(rounding, overflow, dtype=_OTHER_DTYPE[inputs.x.dtype])
        if draws:
            yield _seeded(suite, rounding)


def pick(case: Case, indices: np.typing.NDArray[np.intp]) -> Case:
    noise = None if case.noise is None else case.noise[indices]
    picked = (x.index_select(0, torch.from_numpy(indices)) for x in case.operands())
    operands: dict[str, Any] = dict(zip("xbc", picked, strict=False))
    return replace(case, noise=noise, **operands)


def _also_among_nans(case: Case, answers: Floats) -> tuple[Case, Floats]:
    """The inputs, then again with a NaN after each: kernels take another path near a NaN."""
    count = len(answers)
    order = np.full(3 * count, np.isnan(case.x.double().numpy()).argmax())
    order[:count] = order[count::2] = np.arange(count)
    return pick(case, order), answers[order]


def _seeded(suite: Suite, rounding: str) -> tuple[Case, Floats]:
    random = generator_for(suite.seed, suite.fmt, rounding)
    scale = min(suite.fmt.max, 2.0) or 1.0
    x = torch.from_numpy(random.uniform(-scale, scale, _SEEDED_ELEMENTS)).float()
    case = Case(
        x,
        suite.fmt,
        rounding,
        "standard",
        x.dtype,
        random_bits=int(random.integers(1, 32, endpoint=True)),
        seed=int(random.integers(0, 2**64, dtype=np.uint64)),
        offset=int(random.integers(0, 2**63)),
    )
    return case, ask_qref(case)
