"""The floating-point operations in which scales are chosen and applied."""

from fractions import Fraction

from .._core.exact import Exact, compare, finite, product, reciprocal
from .modes import Draw, round_unbounded
from .overflow import apply_overflow
from .store import STORAGE


class Precision:
    """IEEE arithmetic in float64 for a float64 input, and otherwise in float32."""

    def __init__(self, input_dtype: str) -> None:
        self.dtype = "float64" if input_dtype == "float64" else "float32"
        self._format = STORAGE[self.dtype]
        self.largest = self._format._ends[0]
        self.least_exponent = 1 - self._format.bias  # of a normal value
        self.smallest = finite(self._format._magnitude(1))

    def number(self, x: Exact | Fraction) -> Exact:
        x = x if isinstance(x, Exact) else finite(x)
        if x.is_zero or self._format._plainly_holds(x):
            return x
        rounded = round_unbounded(x, self._format, "nearest_even", Draw())
        return apply_overflow(rounded, self._format, "nearest_even", "standard")

    def add(self, a: Exact, b: Exact) -> Exact:
        """`b` is finite. A sum of zero is +0."""
        return self.number(a.value + b.value) if a.kind == "finite" else a

    def mul(self, a: Exact, b: Exact) -> Exact:
        return self.number(product(a, b))

    def div(self, a: Exact, b: Exact) -> Exact:
        return self.number(product(a, reciprocal(b)))


def at_most(x: Exact, limit: Exact) -> Exact:
    """Limits a magnitude, infinite or not, and keeps the sign."""
    above = x.is_infinite or compare(x.magnitude, limit.magnitude) > 0
    return Exact(x.negative, limit.magnitude) if above else x


def at_least(x: Exact, limit: Exact) -> Exact:
    """Limits a number that is not negative. NaN gives the limit."""
    return x if x.is_infinite or x.magnitude > limit.magnitude else limit
