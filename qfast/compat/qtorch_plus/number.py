"""QPyTorch's formats, with another float and with posits."""

from functools import partial

from torch import Tensor

from qfast._training.casts.cast import Cast

from .. import _casts
from .._derivatives import straight_through
from ..qtorch import number
from ..qtorch.number import BlockFloatingPoint, FixedPoint, Number

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Number", "Posit"]


class FloatingPoint(number.FloatingPoint):
    """No subnormals, and normals from 2^-bias. (4,3) reaches 240."""

    _plus = True


class Posit(Number):
    """A value is multiplied by `scale`, rounded, and divided again."""

    def __init__(self, nsize: int, es: int, scale: float = 1.0) -> None:
        self.nsize, self.es, self.scale = nsize, es, scale
        self._cast("nearest")

    def _cast(self, rounding: str) -> Cast:
        return _casts.posit(self.nsize, self.es, rounding)

    def _round(self, x: Tensor, rounding: str) -> Tensor:
        # The gradient must not go through the scale and back, which would round it.
        return straight_through(
            partial(_casts.with_scale, self._cast(rounding), scale=self.scale), x
        )

    def __repr__(self) -> str:
        return f"Posit (exponent={self.es}, wordlength={self.nsize}, scale={self.scale})"
