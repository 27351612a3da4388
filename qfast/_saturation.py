"""Lets dynamic loss scaling see a gradient cast that saturates.

During the backward pass of a dynamically scaled loss, such a cast gives NaN. That reaches the
parameters' gradients, on every rank, just as an overflow to infinity would.
"""

import math
import weakref
from functools import lru_cache

import torch
from torch import Tensor

from qref._formats import TWO_LEVEL_RULES, Format, Scaled, Table

from ._affine import as_tensor
from ._cast import Cast
from ._dtypes import get_format

# The loss scales whose backward pass is running. Autograd has threads of its own, so this is
# global.
watchers: "weakref.WeakSet[object]" = weakref.WeakSet()

_library = torch.library.Library("qfast", "FRAGMENT")
# A compiled backward pass is traced long before it runs, so it asks through an operator.
_library.define("saturates(Tensor x, str fmt, Tensor? scale, Tensor? zero_point) -> Tensor")


@lru_cache(maxsize=256)
def _limits(fmt: Format) -> tuple[float, float]:
    """Half a step past each end. An end at zero stays open, since no loss scale would cure it."""
    if isinstance(fmt, Scaled):
        if fmt.rule in TWO_LEVEL_RULES:
            return -math.inf, math.inf
        # A block's own scale follows the loss scale, until the scale format runs out.
        reach = _limits(fmt.element)[1] * fmt.scale.max
        return -reach, reach
    if isinstance(fmt, Table):
        values = fmt.values()
        steps = values[:2][-1] - values[0], values[-1] - values[-2:][0]
    else:
        steps = (float(fmt._highest - fmt._magnitude(max(fmt._top_code - 1, 0))),) * 2
    low, high = fmt.min - steps[0] / 2, fmt.max + steps[1] / 2
    return low if fmt.min < 0 else -math.inf, high if fmt.max > 0 else math.inf


def _saturates(x: Tensor, fmt: Format, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    x = x.detach()
    if x.layout != torch.strided:
        x = x.to_dense() if scale is not None else (x.coalesce() if x.is_sparse else x).values()
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.bool)
    wide = torch.promote_types(x.dtype, torch.float32)
    low, high = _limits(fmt)
    if scale is not None:
        x = x.to(wide) / scale
    if zero_point is not None:
        x = x.to(wide) + zero_point
        low = max(low, fmt.min - fmt.eps / 2)
    largest = torch.finfo(wide).max
    return ~((x.min().to(wide) >= max(low, -largest)) & (x.max().to(wide) <= min(high, largest)))


def _given(cast: Cast, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    scale = as_tensor("scale", cast.scale, x.device)
    return scale, as_tensor("zero_point", cast.zero_point, x.device)


def saturates(cast: Cast, x: Tensor) -> Tensor:
    """Whether any element is past the cast's range, or is not finite. It is one bool."""
    fmt = get_format("float64") if cast.overflow == "ignore" else cast.fmt
    return _saturates(x, fmt, *_given(cast, x))


def flag_saturation(cast: Cast, gradient: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, or NaN if a loss scale is watching and the cast saturated."""
    if cast.overflow == "ignore":
        return rounded
    if torch.compiler.is_compiling():
        flag = torch.ops.qfast.saturates(gradient, str(cast.fmt), *_given(cast, gradient))
    elif watchers:
        flag = saturates(cast, gradient)
        if flag.is_cpu and not flag:
            return rounded
    else:
        return rounded
    return rounded * torch.where(flag, math.nan, 1.0).to(rounded.dtype)


def _while_watched(x: Tensor, fmt: str, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    return _saturates(x, get_format(fmt), scale, zero_point) if watchers else _no(x)


def _no(x: Tensor, *_: object) -> Tensor:
    return x.new_zeros((), dtype=torch.bool)


_library.impl("saturates", _while_watched, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::saturates", _no, lib=_library)
