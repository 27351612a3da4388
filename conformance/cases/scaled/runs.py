"""Long dense runs of whole blocks, as models have them.

Kernels have loops of their own for those, and leave them if any block nearby holds NaN or infinity
or has an extreme scale. So here the hard elements stand among ordinary blocks only.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qref import ListedFormat, Scaled
from qref._rounding.philox import seeded_draws

from ...expected.answers import Answers, block_answers, block_scales
from ...expected.intervals import Floats
from ...expected.reference import Integers, Reference
from ..inputs import generator_for
from ..selection import Selection
from ..suite import Case
from .block_inputs import reads_each_element
from .hard_blocks import ordinary_blocks, reach_of

Cases = Iterator[tuple[Case, Floats]]

_RUN = 96  # blocks, which is as many as any kernel takes or leaves together
_RUNS = 2
# The binades of amax in which a scale, or a sum that a kernel rounds by, leaves float32's range.
_EDGES = (*range(-128, -92), *range(98, 128))
# In place of a tensor scale of 1: one that is too small and keeps ties exact, and one too large.
_GIVEN = {torch.float32: 0.25, torch.bfloat16: 1.7}


class _Blocks:
    """The rows of one tensor. Their scales serve every mode."""

    def __init__(self, fmt: Scaled, x: Floats, tensor_scale: float | None = None) -> None:
        self.x, chosen = x, block_scales(fmt, x, tensor_scale)
        self._ask = partial(block_answers, fmt, x, chosen=chosen, tensor_scale=tensor_scale)

    @cached_property
    def nearest(self) -> Answers:
        return self._ask("nearest_even")

    def stochastic(self, noise: Integers, dtype: torch.dtype) -> Floats:
        answers = self._ask("stochastic", noise=noise.reshape(self.x.shape))
        return answers.stored(answers.values, dtype)


def run_cases(fmt: Scaled, selection: Selection) -> Cases:
    if fmt.block not in (16, 32, 64, 128) or isinstance(fmt.element, ListedFormat):
        return
    random, modes = generator_for(selection.seed, fmt, "runs"), selection.modes()
    blank = Case(torch.empty(0), fmt, "nearest_even", selection.overflows(fmt)[0], torch.float32)
    reach, anywhere = min(max(reach_of(fmt), 1), 2.0**15), 2.0 ** random.uniform(13, 14)
    seed, offset = random.integers(2**62, size=2).tolist()
    rows = _RUN * (1 if reads_each_element(fmt) else _RUNS)
    count = rows * int(fmt.block) * ("stochastic" in modes)
    draws = np.array(list(islice(seeded_draws(seed, offset, 32), count)))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        case = replace(blank, dtype=dtype)
        # A tensor scale of 1 makes the elements' ties exact, and one of 11/8 gives results that
        # are ties in bfloat16. Any other makes scaling round.
        exact = [reach, reach * 11 / 8] if dtype == torch.bfloat16 else [reach]
        tops = [*exact * fmt._rule._has_tensor_scale, anywhere]
        sets = [
            _Blocks(fmt, ordinary_blocks(fmt, dtype, rows, top, selection.seed)) for top in tops
        ]
        if "nearest_even" in modes:
            for blocks in sets:
                yield from _nearest_cases(case, fmt, blocks)
            if fmt._rule._has_tensor_scale and dtype in _GIVEN:
                given = replace(case, tensor_scale=_GIVEN[dtype])
                yield from _nearest_cases(given, fmt, _Blocks(fmt, sets[0].x[:_RUN], _GIVEN[dtype]))
            if fmt._rule._is_exact and dtype != torch.float16:
                yield from _edge_cases(case, fmt, sets[0].x)
        if "stochastic" in modes:
            case = replace(case, rounding="stochastic")
            yield from _seeded_cases(replace(case, seed=seed, offset=offset), sets[-1], draws)
            yield _threshold_case(case, fmt, sets[0], selection.seed)


def _nearest_cases(case: Case, fmt: Scaled, blocks: _Blocks) -> Cases:
    answers = blocks.nearest
    values = answers.stored(answers.values, case.dtype)
    for axis in (-1, 0):
        yield _call(case, blocks.x, axis), _laid_out(values, axis)
    if max(fmt.bits, fmt.scale.bits) <= 32:
        along = _call(case, blocks.x, -1)
        yield replace(along, via="pack"), values
        assert answers.scales is not None
        yield replace(along, via="scales"), answers.scales
        if answers.zero_points is not None:
            yield replace(along, via="zero_points"), answers.zero_points
            yield replace(along, via="codes"), answers.elements


def _edge_cases(case: Case, fmt: Scaled, blocks: Floats) -> Cases:
    """A run for each binade near the ends, where the loops must hand over to the general code."""
    few = blocks[(blocks != 0).all(1).argsort(kind="stable")[-4:]]
    few = np.ldexp(few, 1 - np.frexp(np.abs(few).max(1, keepdims=True))[1])
    moved = np.ldexp(few, np.array(_EDGES)[:, None, None]).reshape(-1, few.shape[1])
    moved = torch.from_numpy(moved).to(case.dtype).double().numpy()
    answers = block_answers(fmt, moved, "nearest_even")
    rows = np.tile(np.arange(len(moved)).reshape(-1, len(few)), _RUN // len(few)).ravel()
    values = answers.stored(answers.values, case.dtype)[rows]
    for axis in (-1, 0):
        yield _call(case, moved[rows], axis), _laid_out(values, axis)


def _seeded_cases(case: Case, blocks: _Blocks, draws: Integers) -> Cases:
    for axis in (-1, 0):
        # Elements draw in the order of the tensor, and not of its blocks.
        noise = np.empty_like(draws)
        noise[_laid_out(np.arange(len(draws)).reshape(blocks.x.shape), axis).ravel()] = draws
        yield _call(case, blocks.x, axis), _laid_out(blocks.stochastic(noise, case.dtype), axis)


def _threshold_case(case: Case, fmt: Scaled, blocks: _Blocks, seed: int) -> tuple[Case, Floats]:
    """Each element has the last R that rounds down, or the first that rounds up."""
    quotients = blocks.nearest.quotients
    chances = Reference(fmt.element, quotients.ravel(), far=False).chances("stochastic", 32)
    below = generator_for(seed, fmt, case.dtype, "sides").integers(0, 2, quotients.size)
    noise = np.clip(2**32 - chances - below, 0, 2**32 - 1).reshape(quotients.shape)
    call = replace(_call(case, blocks.x, -1), noise=_laid_out(noise, -1))
    return call, blocks.stochastic(noise, case.dtype)


def _call(case: Case, blocks: Floats, axis: int) -> Case:
    return replace(case, x=torch.from_numpy(_laid_out(blocks, axis)).to(case.dtype), axis=axis)


def _laid_out(blocks: NDArray[Any], axis: int) -> NDArray[Any]:
    """From a block in each row to a matrix with a run in each row, or in each band of rows."""
    runs = blocks.reshape(-1, _RUN, blocks.shape[1])
    return runs.reshape(len(runs), -1) if axis else runs.swapaxes(1, 2).reshape(-1, _RUN)
