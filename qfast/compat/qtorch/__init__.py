"""The interface and the numbers of QPyTorch 0.3.0."""

from .number import BlockFloatingPoint, FixedPoint, FloatingPoint
from .number import Number as Number

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint"]
