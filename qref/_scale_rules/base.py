"""The two kinds of rule: those that choose a power of two, and those whose scaling rounds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from .._core.checks import quote
from .._core.exact import Exact, exact, finite, floor_log2, power_of_two, product
from .._core.rule import Rule
from .._formats import Scaled
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.precision import Precision, at_least, at_most
from .._rounding.store import store

# A power-of-two scale and its reciprocal are both normal float64s.
_WIDEST_EXPONENT = 1022

ONE = exact(1)


class Block(NamedTuple):
    """All of its values are finite."""

    values: Sequence[Exact]  # in row-major order
    amax: Exact  # their largest magnitude
    tensor_amax: Exact  # that of the whole tensor's finite values
    tensor_scale: Exact | None = None  # if it is given, in place of the one from that amax
    multiplier: Exact = ONE  # of the rule's scale, in a search


class BlockScale(NamedTuple):
    scale: Exact  # a value of the scale format
    divide: Callable[[Exact], Exact]  # from an input to what the element rounds
    multiply: Callable[[Exact], Exact]  # from an element to its value
    zero_point: Exact | None = None  # a value of the element


class DefinedRule(Rule, ABC):
    @abstractmethod
    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale: ...

    def _tensor_scale(self, tensor_amax: Exact, fmt: Scaled, p: Precision) -> Exact | None:
        return None


class PowerOfTwoRule(DefinedRule):
    _is_exact = True

    @abstractmethod
    def exponent(self, block: Block, fmt: Scaled) -> int:
        """For a block that is not all zero. It is then kept within the scale format's range."""

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        lowest, highest = fmt._scale_exponents
        s = lowest if block.amax.is_zero else self.exponent(block, fmt)
        if block.multiplier != ONE and not block.amax.is_zero:
            wanted = max(power_of_two(s) * block.multiplier.value, power_of_two(lowest))
            rounded = round_element(finite(wanted), fmt.scale, "nearest_even", "saturate", Draw())
            s = floor_log2(rounded.value)
        s = min(max(s, lowest), highest)
        s = min(max(s, -_WIDEST_EXPONENT), _WIDEST_EXPONENT)
        scale, inverse = finite(power_of_two(s)), finite(power_of_two(-s))
        return BlockScale(scale, lambda x: product(x, inverse), lambda q: product(q, scale))


def emax(fmt: Scaled) -> int:
    """The exponent of the element's largest value."""
    return floor_log2(fmt.element._highest)


class ScaleRule(DefinedRule):
    """A rule for `Scaled`, as in `class Mine(ScaleRule, name="mine")`. It holds no state.

    What `scale` returns is rounded to float32, or to float64 for a float64 input, and then to the
    scale format, between its smallest positive and its largest value. With that scale s, an input x
    becomes the element nearest to x / s, times s.
    """

    @abstractmethod
    def scale(self, block: list[Fraction], fmt: Scaled) -> Fraction | float:
        """The scale for a block's exact values, in row-major order. They are not all zero."""

    def _apply(self, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
        given = 0 if block.amax.is_zero else self.scale([x.value for x in block.values], fmt)
        if given is None or not given >= 0:
            raise ValueError(f"the rule {fmt.rule!r} gave {quote(given)}, which is not a scale")
        return dividing(p.number(exact(given)), block, fmt, p)


def multiplied(candidate: Exact, block: Block, p: Precision) -> Exact:
    if block.multiplier == ONE:
        return candidate
    return p.mul(candidate, p.number(block.multiplier))


def dividing(candidate: Exact, block: Block, fmt: Scaled, p: Precision) -> BlockScale:
    """Rounds a candidate to a positive scale, by which inputs are divided."""
    least = least_scale(fmt.scale.smallest_subnormal, fmt, p)
    s = to_scale_format(at_least(multiplied(candidate, block, p), least), fmt, p)
    return BlockScale(s, lambda x: p.div(x, s), lambda q: times(q, s, fmt, p))


def least_scale(wanted: float, fmt: Scaled, p: Precision) -> Exact:
    """The first value of the scale format from `wanted` up that is not zero in this precision."""
    floor = at_least(exact(wanted), p.smallest)
    return round_element(floor, fmt.scale, "toward_positive", "saturate", Draw())


def to_scale_format(x: Exact, fmt: Scaled, p: Precision) -> Exact:
    limited = at_most(x, finite(fmt.scale._highest))  # since a takum has no result for infinity
    rounded = round_element(limited, fmt.scale, "nearest_even", "saturate", Draw())
    return store(rounded, fmt.scale, "saturate", p.dtype)


def times(q: Exact, scale: Exact, fmt: Scaled, p: Precision) -> Exact:
    return at_most(p.mul(store(q, fmt.element, "saturate", p.dtype), scale), p.largest)
