"""Each package's numbers, as casts."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from qref._formats import Fixed, Float, Posit, Scaled, check_choice, check_int

from .._training.casts.cast import Cast

_WIDEST_FIXED = 53


def check_tensor(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    return x


def check_rounding(rounding: str) -> str:
    return check_choice("rounding", rounding, ("stochastic", "nearest"))


def _mode(rounding: str, nearest: str) -> str:
    return nearest if check_rounding(rounding) == "nearest" else rounding


@lru_cache(maxsize=256)
def fixed(wl: int, fl: int, clamp: bool, symmetric: bool, rounding: str, nearest: str) -> Cast:
    if not clamp:
        return Cast(Fixed(_WIDEST_FIXED, fl), _mode(rounding, nearest), overflow="ignore")
    fmt = Fixed(check_int("wl", wl, 1, _WIDEST_FIXED), fl, symmetric=bool(symmetric))
    return Cast(fmt, _mode(rounding, nearest))


@lru_cache(maxsize=256)
def floating(exp: int, man: int, rounding: str, plus: bool) -> Cast:
    exp, man = check_int("exp", exp, 1, 11), check_int("man", man, 0, 52)
    mode = _mode(rounding, "nearest_away")
    if exp >= 8 and man:  # float32's own range is then the limit, and only qtorch_plus saturates
        return Cast(Float(8, man), mode, overflow="saturate" if plus else "standard")
    if plus:
        return Cast(Float(exp, man, bias=1 << (exp - 1), specials="none", subnormals=False), mode)
    return Cast(Float(min(exp, 8), man, specials="none"), mode)


@lru_cache(maxsize=256)
def block(wl: int, dim: int, rounding: str) -> Cast:
    element = Fixed(check_int("wl", wl, 2, _WIDEST_FIXED), wl - 2, symmetric=True)
    fmt = Scaled(element, "tensor" if dim == -1 else "channel")
    return Cast(fmt, _mode(rounding, "nearest_up"), axis=dim)


@lru_cache(maxsize=256)
def posit(nsize: int, es: int, rounding: str) -> Cast:
    return Cast(Posit(nsize, es), _mode(rounding, "nearest_even"))


def with_scale(function: Callable[[Tensor], Tensor], x: Tensor, scale: float) -> Tensor:
    """function(x scale) / scale. Both steps round, so this is not `scale=1 / scale`."""
    if scale == 1:
        return function(x)
    if not 0 < abs(scale) < math.inf:
        raise ValueError(f"scale must be finite and not zero, got {scale}")
    # A GPU would multiply by the reciprocal of a Python number.
    wide = torch.promote_types(x.dtype, torch.float32)
    factor = torch.full((), float(scale), dtype=wide, device=x.device)
    return (function(x.to(wide) * factor) / factor).to(x.dtype)
