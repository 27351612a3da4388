"""Tries multiples of a rule's scale, and keeps the one with the least squared error."""

from .._core.exact import Exact, exact, finite, floor_log2, power_of_two
from .._formats import Scaled, error_bits
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.precision import Precision, at_most
from .._scale_rules.base import Block, BlockScale, DefinedRule

# Elements saturate, even a posit whose quotient has overflowed.
FAR = finite(power_of_two(1023))


def choose_scale(block: Block, fmt: Scaled, p: Precision, size: int) -> BlockScale:
    """`size` is the number of elements in a whole block, of which this one may have fewer."""
    rule = fmt._rule
    assert isinstance(rule, DefinedRule)
    if fmt.search is None:
        return rule._apply(block, fmt, p)
    tried = [rule._apply(block._replace(multiplier=exact(m)), fmt, p) for m in fmt.search]
    if block.amax.is_zero:
        return tried[0]
    return min(tried, key=lambda scale: _squared_error(block, scale, fmt, p, size))


def _squared_error(block: Block, scale: BlockScale, fmt: Scaled, p: Precision, size: int) -> int:
    """Each square is rounded to a whole number of units, so the sum is the same in any order.

    The trial rounds to nearest even in every mode. Were it to see a stochastic mode's draws, the
    choice would bias them.
    """
    exponent = max(floor_log2(block.amax.magnitude), p.least_exponent)
    limit, unit = finite(power_of_two(exponent + 1)), power_of_two(exponent - 1)

    def units(x: Exact) -> int:
        quotient = at_most(scale.divide(x), FAR)
        q = round_element(quotient, fmt.element, "nearest_even", "saturate", Draw())
        y = at_most(p.number(scale.multiply(q)), p.largest)
        relative = float(at_most(p.add(x, -y), limit).magnitude / unit)
        return round(relative * relative * 2 ** error_bits(size))  # the square is a float64's

    return sum(map(units, block.values))
