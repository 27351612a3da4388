"""The calls that level 1 makes of a subject, with given noise and the last axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from qref import Format, ListedFormat, Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.codes import around_the_threshold
from ..cases.inputs import around, element_points, every_16_bit_input, full_inputs, generator_for
from ..cases.suite import Case, Inputs, Suite
from ..expected.answers import rounded, unscaled_answers
from ..expected.intervals import Floats
from ..expected.reference import Reference
from ..expected.results import Mismatch
from .block_cases import block_questions
from .grading import Question, has_no_result
from .setting import Setting
from .terms import Terms

_ORDINARY = 2048
_TABLE_INTERVALS = 512


def questions(
    target: Setting, terms: Terms, bits: int, seed: int, suspects: Sequence[Mismatch]
) -> Iterator[Question]:
    """The inputs of the `suspects` are tried too."""
    blank = Case(torch.empty(0), *target[:3], torch.float64, bits)
    if isinstance(target.fmt, Scaled):
        blocks = [list(map(float.fromhex, suspect.block or ())) for suspect in suspects]
        yield from block_questions(blank, terms.dtype, seed, blocks)
        return
    points = [float.fromhex(suspect.operands[0]) for suspect in suspects]
    for case, values in _unscaled_cases(blank, terms.dtype, seed, points):
        x = case.x.double().numpy()
        undefined = has_no_result(case, terms, x, values)
        given = case.x.masked_fill(torch.from_numpy(undefined), 0)
        answers = unscaled_answers(case.fmt, case.overflow, x, values)
        yield Question(replace(case, x=given), answers, undefined, case.noise)


def _unscaled_cases(
    blank: Case, dtype: torch.dtype, seed: int, suspects: list[float]
) -> Iterator[tuple[Case, Floats]]:
    fmt, rounding, overflow, bits = blank.fmt, blank.rounding, blank.overflow, blank.random_bits
    random = generator_for(seed, fmt, rounding, overflow, None)
    points = np.append(_ordinary(fmt, random), suspects)
    tensors = [x for x in every_16_bit_input() if x.dtype == dtype]
    if isinstance(fmt, ListedFormat):
        points = np.append(
            points[:256], [*suspects, *element_points(fmt, _TABLE_INTERVALS, random)]
        )
        stochastic = rounding in STOCHASTIC_MODES
        x = around(np.abs(points), dtype, random) if stochastic or not tensors else tensors[0]
        x = x if tensors else torch.cat([x, _one_bit_away(fmt, 16, random)])
        exact = x.double().numpy()
        for noise in around_the_threshold(fmt, exact, bits) if stochastic else [None]:
            answers = rounded(fmt, exact, rounding, overflow, bits, noise)
            yield replace(blank, x=x, noise=noise), answers
        return
    if not tensors:
        others = [around(np.abs(points), dtype, random), Suite(fmt, seed, False).brief[2].x]
        others += [x.float() for x in every_16_bit_input()]
        others.append(_one_bit_away(fmt, 256, random))
        tensors = [full_inputs(fmt, seed, 1 << 16)[0], torch.cat(others)]
    for x in tensors:
        reference = Reference(fmt, x.double().numpy(), far=overflow in ("wrap", "ignore"))
        yield from Inputs(x, reference, slice(None), seed).cases(
            rounding, overflow, bits, torch.float64
        )


def _one_bit_away(fmt: Format, count: int, random: np.random.Generator) -> torch.Tensor:
    """Values and boundaries, give or take each single bit, all of which a sticky bit must see."""
    patterns = np.abs(element_points(fmt, count, random)).astype(np.float32).view(np.uint32)
    moved = (patterns[:, None] + np.outer([1, -1], 1 << np.arange(23)).ravel()) % (1 << 31)
    signs = random.integers(0, 2, moved.shape) << 31
    return torch.from_numpy((moved | signs).astype(np.uint32).view(np.float32).ravel())


def _ordinary(fmt: Format, random: np.random.Generator) -> Floats:
    """Points that are near no value or boundary, from all over the range."""
    return random.choice(element_points(fmt, 256, random), _ORDINARY) * random.uniform(
        1, 1.5, _ORDINARY
    )
