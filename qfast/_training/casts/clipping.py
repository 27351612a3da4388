"""Where a rounding goes out of range: the one definition, which `clip_gradient`, `observe` and
dynamic loss scaling share.

A Float or a Fixed is rounded as if it had no ends, so it is out of range where the overflow rule
then changes the result. That depends on the mode and on the random bits. Posits, tables and blocks
have no value beyond their ends to round to, so they are out of range past the last value, at its
scale.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qfast._plan.dtypes import get_format
from qfast._torch import evaluated_while_tracing
from qref._formats import Fixed, Float, Scaled

from .cast import Cast, call, is_stochastic

# Unless a scale is a power of two, dividing by it and multiplying back each round in float32. A
# relative difference up to this size comes from those roundings, and not from clipping.
FLOAT32_SCALING_SLACK = 2.0**-21

# Rounds one tensor, always with the same random bits. It takes options of `quantize`.
Rounding = Callable[..., Tensor]


def round_clipping_gradient(cast: Cast, x: Tensor) -> Tensor:
    """The cast's result, whose derivative is 0 where the input was clipped."""
    draws = shared_draws(cast, x)
    return call(cast, torch.where(clipped(cast, x, **draws), x.detach(), x), **draws)


def clipped(cast: Cast, x: Tensor, **overrides: Any) -> Tensor:
    """Where `cast(x, **overrides)` is out of range. A stochastic cast needs its `seed` or `noise`
    among them."""
    plain = x.detach()
    return out_of_range(cast, plain, partial(call, cast, plain, **overrides))


def out_of_range(cast: Cast, x: Tensor, rounding: Rounding) -> Tensor:
    if not isinstance(cast.fmt, Float | Fixed):
        return past_the_last_value(cast, x, rounding)
    # Compare in float32 or wider, since two different results may be the same in a 16-bit dtype.
    wide = torch.promote_types(x.dtype, torch.float32)
    bounded = rounding(dtype=wide)
    # A DTensor has no `!=` in torch 2.10 and 2.11.
    changed = ~((rounding(dtype=wide, overflow="ignore") == bounded) | x.isnan())
    # The division by a scale can overflow by itself, before any rule applies.
    return changed if cast.scale is None else changed | (bounded.isinf() & x.isfinite())


def past_the_last_value(cast: Cast, x: Tensor, rounding: Rounding) -> Tensor:
    """Where `x` lies beyond an end of the format. Only there does rounding up give less than `x`,
    or rounding down more."""
    fmt, wide = cast.fmt, torch.promote_types(x.dtype, torch.float32)
    up = rounding(rounding="toward_positive", overflow="saturate", dtype=wide)
    down = rounding(rounding="toward_negative", overflow="saturate", dtype=wide)
    exact = fmt._rule._is_exact if isinstance(fmt, Scaled) else cast.scale is None
    slack = 0 if exact else x.abs().to(wide) * FLOAT32_SCALING_SLACK
    if isinstance(fmt, Scaled) and fmt._rule._has_zero_point:
        # Adding the zero point rounds too, by an amount that depends on the block and not on x.
        to_amax = partial(rounding, fmt=_to_amax(str(fmt)), dtype=wide)
        amax = (
            to_amax(rounding="toward_positive").abs().maximum(-to_amax(rounding="toward_negative"))
        )
        slack = amax * FLOAT32_SCALING_SLACK
    above, below = x - up > slack, down - x > slack
    # A posit also moves what underflows away from zero. If a format has values of both signs, its
    # top is positive and its bottom negative, which tells the two cases apart.
    if _has_both_signs(str(fmt)):
        above, below = above & (x > 0), below & (x < 0)
    # If x / scale overflows to infinity, a posit rounds it to NaN.
    infinite = x.isinf() if cast.scale is None else x.isinf() | (up.isnan() & ~x.isnan())
    return above | below | infinite


@evaluated_while_tracing  # limits are fractions, which some versions of the compiler cannot follow
def _has_both_signs(text: str) -> bool:
    fmt = get_format(text)
    return fmt.min < 0 < fmt.max


@evaluated_while_tracing
def _to_amax(text: str) -> str:
    """A format with the same blocks, whose only values are zero and plus or minus their amax."""
    fmt: Any = get_format(text)
    return str(Scaled(Fixed(2, 0, symmetric=True), fmt.block, scale="float32", rule="absmax"))


def shared_draws(cast: Cast, x: Tensor) -> dict[str, Any]:
    """Options that give several stochastic roundings of `x` the same random bits."""
    if not is_stochastic(cast):
        return {}
    source = {} if cast.generator is None else {"generator": cast.generator}
    return {"generator": None, "noise": torch.randint(1 << 32, x.shape, device=x.device, **source)}  # type: ignore[call-overload]
