"""The interface and the numbers of QPyTorch+ 0.2.0."""

from .number import BlockFloatingPoint, FixedPoint, FloatingPoint, Posit
from .number import Number as Number
from .posit_activation import PositTanhModule, PositTanhModuleEnhanced, RefTanhModule

__all__ = [
    "BlockFloatingPoint",
    "FixedPoint",
    "FloatingPoint",
    "Posit",
    "PositTanhModule",
    "PositTanhModuleEnhanced",
    "RefTanhModule",
]
