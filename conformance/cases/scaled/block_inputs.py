"""Whole blocks for a scaled format, with amax at and around each boundary of its rule."""

import numpy as np
import torch

from qref import Float, Scaled, ScaleRule

from ..inputs import around, element_points, generator_for
from .hard_blocks import amax_per_scale, reach_of, rule_blocks

# Most of a block's elements are zero, which qref rounds quickly. These many are not.
_FILLED = 6
_LONGEST_ROW = 128
_FULL_BLOCKS = 32
_RULE_BLOCKS = 24


def reads_each_element(fmt: Scaled) -> bool:
    """Whether a built-in rule looks at more than amax. qref is then slow even on zeros."""
    return fmt._rule._has_zero_point or fmt.search is not None


def block_length(fmt: Scaled) -> int:
    """A longer block is cut short by the end of its row."""
    block = fmt.block[1] if isinstance(fmt.block, tuple) else fmt.block
    longest = _LONGEST_ROW // 8 if reads_each_element(fmt) else _LONGEST_ROW
    return min(block, longest) if isinstance(block, int) else 20


def block_rows(fmt: Scaled, dtype: torch.dtype, seed: int) -> list[torch.Tensor]:
    """Matrices with a block in each row. A two-level rule gets tensors of several sizes."""
    random = generator_for(seed, fmt, dtype, "blocks")
    info, points = torch.finfo(dtype), element_points(fmt.element, 8, random)
    edges = around(_boundaries(fmt, random), dtype, random, noise=2).double().numpy()
    amaxes = [*edges[np.isfinite(edges) & (edges > 0)], 0.0, np.inf, np.nan]

    rows = np.zeros((len(amaxes), block_length(fmt)))
    for row, amax in zip(rows, amaxes, strict=True):
        # The element's values and boundaries, under the scales that the rules may choose.
        ratio = amax / amax_per_scale(fmt) if 0 < amax < np.inf else float(amax != 0)
        scales = [ratio, *np.ldexp(1.0, np.frexp(ratio)[1] - np.arange(2))]
        others = random.choice(points, _FILLED) * random.choice(scales, _FILLED)
        others[0] = amax * 2.0 ** -float(random.integers(8, 200)) if amax < np.inf else 1
        places = random.permutation(len(row))[: _FILLED + 1]
        row[places] = np.append(amax, np.where(np.abs(others) > amax, 0, others))[: len(places)]
    if isinstance(fmt._rule, ScaleRule):  # it may look at more than amax, so it gets full blocks
        sizes = 2.0 ** random.integers(-10, 11, (_FULL_BLOCKS, 1))
        rows = np.vstack([random.standard_normal((_FULL_BLOCKS, rows.shape[1])) * sizes, rows])
    rows *= random.choice([-1, 1], rows.shape)
    if reads_each_element(fmt):
        rows = np.vstack([rule_blocks(fmt, dtype, _RULE_BLOCKS, rows.shape[1], seed), rows])
    x = torch.from_numpy(rows).to(dtype)
    if not fmt._rule._has_tensor_scale:
        return [x]
    # The first has a tensor scale of 1, so that the boundaries are those of the scale format.
    reach = min(reach_of(fmt), info.max)
    moderate = x[~(x.abs().amax(1) > reach)]
    few = moderate[:: len(moderate) // 6 + 1]
    return [
        moderate,
        x[-8:],
        few * 0.37,
        few * (info.smallest_normal / 64),
        torch.zeros_like(x[:2]),
    ]


def _boundaries(fmt: Scaled, random: np.random.Generator) -> np.typing.NDArray[np.float64]:
    if not fmt._rule._is_exact:
        # Where the scale is a value of its format, or halfway between two.
        scales = element_points(fmt.scale, 2, random)
        ends = [float(fmt._rule._usual_scale(fmt.scale)), fmt.scale.tiny]
        return np.abs(np.append(random.choice(scales, 6), ends)) * amax_per_scale(fmt)
    mantissa = {"rceil": fmt.max, "even": 2 - fmt.eps / 2 if isinstance(fmt.element, Float) else 1}
    binade = 2.0 ** np.floor(np.log2(fmt.max))
    boundary = np.frexp(mantissa.get(fmt.rule, 1.0))[0] * 2 * binade
    least, most = fmt.scale.smallest_subnormal, min(fmt.scale.max, 2.0**900)
    scales = np.array(
        [least / 2, least, least * 2, 2.0**-8, 1, 2.0 ** random.integers(2, 9), most, most * 2]
    )
    return boundary * scales
