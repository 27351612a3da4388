"""Where a cast clips its input."""

from typing import Any

import torch
from torch import Tensor

from qref._formats import POWER_OF_TWO_RULES, Fixed, Float, Scaled

from ._cast import Cast, is_stochastic

# A recipe's division and product may each be off by half a float32 step, which is no clipping.
_RECIPE_SLACK = 2.0**-21


def round_clipping_gradient(cast: Cast, x: Tensor) -> Tensor:
    """The cast's result, whose derivative is 0 where the input was clipped."""
    draws = shared_draws(cast, x)
    return cast(torch.where(clipped(cast, x, **draws), x.detach(), x), **draws)


def clipped(cast: Cast, x: Tensor, **overrides: Any) -> Tensor:
    """For a Float or a Fixed, where the overflow rule changes the rounded value. For the others,
    where the input lies past the last value, at its scale."""
    fmt, plain = cast.fmt, x.detach()
    if isinstance(fmt, Float | Fixed):
        unbounded = cast(plain, **overrides | {"overflow": "ignore"})
        return (unbounded != cast(plain, **overrides)) & ~plain.isnan()

    wide = torch.promote_types(x.dtype, torch.float32)
    up = cast(plain, **overrides | {"rounding": "toward_positive", "dtype": wide})
    down = cast(plain, **overrides | {"rounding": "toward_negative", "dtype": wide})
    exact = fmt.rule in POWER_OF_TWO_RULES if isinstance(fmt, Scaled) else cast.scale is None
    slack = 0 if exact else plain.abs().to(wide) * _RECIPE_SLACK
    outside = (plain - up > slack) | (down - plain > slack)
    # A result further from zero than its input is a lifted underflow, as in a posit.
    lifted = (up.abs() > plain.abs()) & (up.sign() == plain.sign()) & (fmt.min < 0)
    return outside & ~lifted | plain.isinf()


def shared_draws(cast: Cast, x: Tensor) -> dict[str, Any]:
    """The arguments under which several roundings of `x` draw alike."""
    if not is_stochastic(cast):
        return {}
    source = {} if cast.generator is None else {"generator": cast.generator}
    return {"generator": None, "noise": torch.randint(1 << 32, x.shape, device=x.device, **source)}  # type: ignore[call-overload]
