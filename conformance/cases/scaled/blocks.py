"""The calls that level 1 makes for a scaled format."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from qref import Scaled, ScaleRule
from qref._formats import STOCHASTIC_MODES

from ...expected.intervals import Floats
from ...expected.steps import LONGEST_BLOCK
from ..direct import answered, packed_parts
from ..inputs import generator_for
from ..selection import Selection
from ..suite import Case
from .block_inputs import block_length, block_rows, reads_each_element

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def block_cases(fmt: Scaled, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    overflow = selection.overflows(fmt)[0]
    rows_in = cache(lambda dtype: block_rows(fmt, dtype, selection.seed))
    sparing = reads_each_element(fmt)  # its calls cost qref and the portable backend far more
    for rounding in selection.modes():
        random = generator_for(selection.seed, fmt, rounding)
        seed = int(random.integers(2**63)) if rounding in STOCHASTIC_MODES else None
        blank = Case(torch.empty(0), fmt, rounding, overflow, torch.float32, seed=seed)
        # The rule does not depend on the mode, so one mode gets every block and the rest a share.
        whole = rounding == "nearest_even"
        for dtype in _DTYPES if whole else (_DTYPES[0], _DTYPES[random.integers(1, 4)])[sparing:]:
            first = whole and dtype == torch.float32
            tensors = rows_in(dtype)[: None if first or (whole and not sparing) else 1 + whole]
            for turn, rows in enumerate(tensors):
                rows = rows if whole else rows[random.permutation(len(rows))[:3]]
                for x, axis in _arrangements(fmt, rows, first and not (sparing and turn)):
                    case = replace(blank, x=x, dtype=dtype, axis=axis)
                    packs = not sparing or (not turn and (whole or rounding == "stochastic"))
                    yield from _by_every_route(case, packs, parts=first)
        if fmt._rule._has_tensor_scale and rounding in ("nearest_even", "stochastic"):
            for dtype in _DTYPES if whole else _DTYPES[:1]:
                case = replace(blank, dtype=dtype)
                yield from _under_given_tensor_scales(case, fmt, rows_in(dtype), random)


def _under_given_tensor_scales(
    case: Case, fmt: Scaled, tensors: list[torch.Tensor], random: np.random.Generator
) -> Iterator[tuple[Case, Floats]]:
    """The first of the `tensors` would have a tensor scale of 1, and the second holds NaN."""
    info = torch.finfo(torch.promote_types(case.dtype, torch.float32))
    given = [*random.uniform(0.5, 2, 3) * [1, 2.0**-10, 2.0**12], info.tiny * info.eps, info.max]
    first = (case.dtype, case.rounding) == (torch.float32, "nearest_even")
    for turn, t in enumerate(map(float, given if first else random.choice(given[:3], 1))):
        rows = torch.cat([x[random.permutation(len(x))[:3]] for x in tensors[:2]])
        tensor_scale = torch.tensor([t], dtype=torch.float64) if turn % 2 else t
        for x, axis in _arrangements(fmt, rows, more=False):
            call = replace(case, x=x, axis=axis, tensor_scale=tensor_scale)
            yield from _by_every_route(call, packs=first and not turn, parts=True)


def _arrangements(
    fmt: Scaled, rows: torch.Tensor, more: bool
) -> Iterator[tuple[torch.Tensor, int]]:
    """Tensors whose blocks are those rows, each with its axis."""
    if fmt.block == "tensor":
        yield from ((row[None], -1) for row in rows)
    elif isinstance(fmt.block, tuple):
        # Side by side if they fill their tiles' width, and the last one alone.
        fills = fmt.block[1] == rows.shape[1]
        yield from ((row[None], -1) for row in ((rows.flatten(), rows[-1]) if fills else rows))
    else:
        yield rows, 0 if fmt.block == "channel" else -1
    if more:
        # Along the first axis, and with a short last block.
        length = block_length(fmt)
        yield rows[:18].t().contiguous(), -1 if fmt.block == "channel" else 0
        yield rows[-5:].flatten().repeat(2)[: 2 * (length + 3)].view(2, -1), -1
    if more and reads_each_element(fmt) and isinstance(fmt.block, int):
        # A short block must not take in what lies past it. These rows are full.
        width = min(fmt.block, LONGEST_BLOCK) + length // 2
        full = rows[8:24].flatten()
        yield full[torch.arange(3 * width) % len(full)].view(3, -1), -1
    if more and isinstance(fmt._rule, ScaleRule):
        # It may count on a block's length. The first rows are full, and the last hold NaN.
        height = min(fmt.block[0], 16) + 1 if isinstance(fmt.block, tuple) else 3
        for width in dict.fromkeys(
            (1, length + 1, length + 2, length + length // 2, 2 * length - 1)
        ):
            yield rows[:32].flatten().repeat(2)[: height * width].view(height, width), -1


def _by_every_route(case: Case, packs: bool, parts: bool) -> Iterator[tuple[Case, Floats]]:
    _, answers = answered(case)
    yield case, answers
    fmt = case.fmt
    if packs and isinstance(fmt, Scaled) and max(fmt.bits, fmt.scale.bits) <= 32:
        if not (fmt.has_nan or case.x.isfinite().all()):
            return
        yield replace(case, via="pack"), answers
        if parts:
            for part, found in packed_parts(case).items():
                yield replace(case, via=part), found
