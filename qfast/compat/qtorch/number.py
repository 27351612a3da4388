"""Descriptions of formats. Their attributes may be changed between calls."""

from torch import Tensor

from qfast._training.casts.cast import Cast

from .. import _casts
from .._ties import fixed_point_mode

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Number"]


class Number:
    def _cast(self, rounding: str) -> Cast:
        raise TypeError(f"{type(self).__name__} is not one of the number formats")

    def _round(self, x: Tensor, rounding: str) -> Tensor:
        """The result is contiguous, as callers who `view` it expect."""
        return self._cast(rounding)(x.contiguous())


class FixedPoint(Number):
    """`wl` bits in all, of which `fl` follow the point."""

    def __init__(self, wl: int, fl: int, clamp: bool = True, symmetric: bool = False) -> None:
        self.wl, self.fl, self.clamp, self.symmetric = wl, fl, clamp, symmetric
        self._cast("nearest")

    def _cast(self, rounding: str) -> Cast:
        return _casts.fixed(
            self.wl, self.fl, self.clamp, self.symmetric, rounding, fixed_point_mode()
        )

    def __repr__(self) -> str:
        return f"FixedPoint (wl={self.wl}, fl={self.fl})"


class FloatingPoint(Number):
    """With subnormals. Every code is finite, so (4,3) reaches 480."""

    _plus = False

    def __init__(self, exp: int, man: int) -> None:
        self.exp, self.man = exp, man
        self._cast("nearest")

    def _cast(self, rounding: str) -> Cast:
        return _casts.floating(self.exp, self.man, rounding, self._plus)

    def __repr__(self) -> str:
        return f"FloatingPoint (exponent={self.exp}, mantissa={self.man})"


class BlockFloatingPoint(Number):
    """`wl`-bit integers that share an exponent: all of them, or those at each index along `dim`."""

    def __init__(self, wl: int, dim: int = -1) -> None:
        self.wl, self.dim = wl, dim
        self._cast("nearest")

    def _cast(self, rounding: str) -> Cast:
        return _casts.block(self.wl, self.dim, rounding)

    def __repr__(self) -> str:
        return f"BlockFloatingPoint (wl={self.wl}, dim={self.dim})"
