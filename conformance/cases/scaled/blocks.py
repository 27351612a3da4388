"""The calls that level 1 makes for a scaled format."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch

from qref import Scaled, ScaleRule
from qref._formats import STOCHASTIC_MODES

from ...expected.intervals import Floats
from ..direct import answered
from ..inputs import generator_for
from ..selection import Selection
from ..suite import Case
from .block_inputs import block_length, block_rows

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def block_cases(fmt: Scaled, selection: Selection) -> Iterator[tuple[Case, Floats]]:
    overflow = selection.overflows(fmt)[0]
    rows_in = cache(lambda dtype: block_rows(fmt, dtype, selection.seed))
    for rounding in selection.modes():
        random = generator_for(selection.seed, fmt, rounding)
        seed = int(random.integers(2**63)) if rounding in STOCHASTIC_MODES else None
        # The rule does not depend on the mode, so one mode gets every block and the rest a share.
        whole = rounding == "nearest_even"
        for dtype in _DTYPES if whole else (_DTYPES[0], _DTYPES[random.integers(1, 4)]):
            for rows in rows_in(dtype)[: None if whole else 1]:
                rows = rows if whole else rows[random.permutation(len(rows))[:3]]
                for x, axis in _arrangements(fmt, rows, whole and dtype == torch.float32):
                    case = Case(x, fmt, rounding, overflow, dtype, seed=seed, axis=axis)
                    yield from _by_every_route(case, whole)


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
    if more and isinstance(fmt._rule, ScaleRule):
        # It may count on a block's length. The first rows are full, and the last hold NaN.
        height = min(fmt.block[0], 16) + 1 if isinstance(fmt.block, tuple) else 3
        for width in dict.fromkeys(
            (1, length + 1, length + 2, length + length // 2, 2 * length - 1)
        ):
            yield rows[:32].flatten().repeat(2)[: height * width].view(height, width), -1


def _by_every_route(case: Case, scales_too: bool) -> Iterator[tuple[Case, Floats]]:
    _, answers = answered(case)
    yield case, answers
    fmt = case.fmt
    if isinstance(fmt, Scaled) and max(fmt.bits, fmt.scale.bits) <= 32:
        if not (fmt.has_nan or case.x.isfinite().all()):
            return
        yield replace(case, via="pack"), answers
        if scales_too and case.dtype == torch.float32:
            yield answered(replace(case, via="scales"))
