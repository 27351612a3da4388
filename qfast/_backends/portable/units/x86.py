"""The `vdpbf16ps` instruction."""

from functools import cache

from torch import Tensor

from qfast._plan.dtypes import FLOAT64
from qfast._plan.rounding import Options, Rounding, rounding_for
from qref._formats import Float, FusedCore

from .terms import Terms, flushed, multiply, rounded_sum


@cache
def _flushing() -> Rounding:
    options = Options(Float(8, 23, subnormals="flush_after"), "nearest_even", "standard", 32)
    return rounding_for(options, FLOAT64, FLOAT64)


def add_fused(unit: FusedCore, terms: Terms, c: Tensor) -> Tensor:
    (of_a, of_b), rounding = unit.elements, _flushing()
    even, odd = multiply(flushed(terms.a, of_a), flushed(terms.b, of_b))
    return rounded_sum(rounded_sum(flushed(c, unit.output), odd, rounding), even, rounding)
