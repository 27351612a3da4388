"""The calls that level 1 makes of a subject, with given noise and the last axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qref import Float, Format, ListedFormat, Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.codes import around_the_threshold
from ..cases.inputs import (
    around,
    element_points,
    every_16_bit_input,
    full_inputs,
    generator_for,
    nan_codes,
    one_bit_away,
)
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
# All are even, since many kernels convert two at a time.
_SHORT_LENGTHS = (2, 2, 4, 6, 10, 14, 18, 30, 62, 126, 254, 1022)
_FLOAT32 = Float(8, 23)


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
        x = x if tensors else torch.cat([x, _single_bits(fmt, random)])
        for each in (x, *_short_calls(fmt, dtype, random)):
            exact = each.double().numpy()
            for noise in around_the_threshold(fmt, exact, bits) if stochastic else [None]:
                answers = rounded(fmt, exact, rounding, overflow, bits, noise)
                yield replace(blank, x=each, noise=noise), answers
        return
    if not tensors:
        others = [around(np.abs(points), dtype, random), Suite(fmt, seed, False).brief[2].x]
        others += [x.float() for x in every_16_bit_input()]
        others.append(_single_bits(fmt, random))
        tensors = [full_inputs(fmt, seed, 1 << 16)[0], torch.cat(others)]
    for x in (*tensors, *_short_calls(fmt, dtype, random)):
        reference = Reference(fmt, x.double().numpy(), far=overflow in ("wrap", "ignore"))
        yield from Inputs(x, reference, slice(None), seed).cases(
            rounding, overflow, bits, torch.float64
        )


def _single_bits(fmt: Format, random: np.random.Generator) -> torch.Tensor:
    """float32 inputs that one bit sets apart from a boundary, from zero or from infinity."""
    patterns = np.concatenate([nan_codes(_FLOAT32), 1 << np.arange(23, dtype=np.uint64)])
    special = torch.from_numpy(patterns.astype(np.uint32).view(np.float32))
    near = torch.from_numpy(one_bit_away(fmt, 24, random)).float()
    return torch.cat([special, -special, near, -near])


def _short_calls(fmt: Format, dtype: torch.dtype, random: np.random.Generator) -> Iterator[Tensor]:
    """A vector loop leaves its last few elements to other code. These are not values already."""
    points = _ordinary(fmt, random)
    points = points[np.abs(points) <= max(fmt.max, np.abs(points).min())]
    for length in _SHORT_LENGTHS:
        signs = random.choice([1, -1 if fmt.min < 0 else 1], length)
        yield torch.from_numpy(random.choice(points, length) * signs).to(dtype)


def _ordinary(fmt: Format, random: np.random.Generator) -> Floats:
    """Points that are near no value or boundary, from all over the range."""
    return random.choice(element_points(fmt, 256, random), _ORDINARY) * random.uniform(
        1, 1.5, _ORDINARY
    )
