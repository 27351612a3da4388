"""The calls that are made of a subject: float32 only, with given noise and the last axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from qref import Format, ListedFormat, Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.block_inputs import block_length, block_rows
from ..cases.codes import around_the_threshold
from ..cases.direct import answered
from ..cases.inputs import around, element_points, every_16_bit_input, full_inputs, generator_for
from ..cases.suite import Case, Inputs, Suite
from ..expected.intervals import Floats
from ..expected.reference import Reference
from .setting import Setting

Cases = Iterator[tuple[Case, Floats]]

_ORDINARY = 2048
_TABLE_INTERVALS = 512


def subject_cases(target: Setting, bits: int, seed: int, suspects: Sequence[float]) -> Cases:
    """`suspects` are more inputs to try."""
    fmt, random = target.fmt, generator_for(seed, *target)
    blank = Case(torch.empty(0), *target[:3], torch.float32, bits)
    if isinstance(fmt, Scaled):
        yield from _block_cases(blank, fmt, seed, random)
        return
    points = np.append(_ordinary(fmt, random), suspects)
    if isinstance(fmt, ListedFormat):
        points = np.append(
            points[:256], [*suspects, *element_points(fmt, _TABLE_INTERVALS, random)]
        )
        x = around(np.abs(points), torch.float32, random)
        stochastic = target.rounding in STOCHASTIC_MODES
        for noise in around_the_threshold(fmt, x.double().numpy(), bits) if stochastic else [None]:
            yield answered(replace(blank, x=x, noise=noise))
        return
    far = target.overflow in ("wrap", "ignore")
    edges = full_inputs(fmt, seed, 1 << 16)[0]
    others = [around(np.abs(points), torch.float32, random), Suite(fmt, seed, False).brief[2].x]
    for x in (edges, torch.cat([*others, *(x.float() for x in every_16_bit_input())])):
        inputs = Inputs(x, Reference(fmt, x.double().numpy(), far), slice(None), seed)
        yield from inputs.cases(target.rounding, target.overflow, bits)


def _ordinary(fmt: Format, random: np.random.Generator) -> Floats:
    """Points that are near no value or boundary, from all over the range."""
    return random.choice(element_points(fmt, 256, random), _ORDINARY) * random.uniform(
        1, 1.5, _ORDINARY
    )


def _block_cases(blank: Case, fmt: Scaled, seed: int, random: np.random.Generator) -> Cases:
    """Whole blocks only, since few kernels take a short one."""
    length = block_length(fmt)
    ordinary = random.standard_normal((16, length)) * 2.0 ** random.integers(-6, 7, (16, 1))
    tensors = [torch.from_numpy(ordinary).float(), *block_rows(fmt, torch.float32, seed)]
    if isinstance(fmt.block, tuple) or fmt.block == "tensor":
        height = min(fmt.block[0], 128) if isinstance(fmt.block, tuple) else 1
        rows = [row for x in tensors[1:] for row in x]
        rows = [
            rows[i] for i in random.permutation(len(rows))[: max(2**16 // (height * length), 4)]
        ]
        tensors[1:] = [torch.cat([row[None], row.new_zeros(height - 1, length)]) for row in rows]
        tensors[0] = tensors[0].repeat(8, 1)[:height]
    for x in tensors:
        x = x.t().contiguous() if fmt.block == "channel" else x
        stochastic = blank.rounding in STOCHASTIC_MODES
        noise = random.integers(0, 1 << blank.random_bits, x.shape) if stochastic else None
        yield answered(replace(blank, x=x, noise=noise))
