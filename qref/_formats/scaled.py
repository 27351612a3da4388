"""Elements that share a scale with their block."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import islice
from numbers import Real
from typing import Any

from .._core.checks import check_choice, check_int, quote
from .._core.exact import floor_log2
from .._core.format import Format, short_name
from .._core.listed import ListedFormat
from .._core.rule import RULES, Rule
from .._core.text import OWN_HINT, get_format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.table import Table

Block = int | tuple[int, int] | str

_LARGEST_INDEX = 2**63 - 1

# An element stays well inside float64, so that scaling it by a power of two is exact.
_ELEMENT_REACH = 900
_FLOAT32_REACH = 126

_MOST_MULTIPLIERS = 256
_MULTIPLIER_REACH = 64


def error_bits(size: int) -> int:
    """The fraction bits that a search keeps of each squared error, which is at most 16, so that
    the sum over a block of `size` elements fits 62 bits."""
    return min(46, 58 - (size - 1).bit_length())


def _check_block(block: object) -> Block:
    if isinstance(block, str):
        return check_choice("block", block, ("axis", "channel", "tensor"))
    if not isinstance(block, Sequence):
        return check_int("block", block, 1, _LARGEST_INDEX)
    if len(block) != 2:
        raise ValueError(f"a block of tiles is a pair of lengths, got {quote(block)}")
    rows, columns = (check_int("a block's side", side, 1, _LARGEST_INDEX) for side in block)
    return rows, columns


def _check_rule(rule: object) -> str:
    try:
        return check_choice("rule", rule, RULES)
    except ValueError as error:
        raise ValueError(f"{error}. {OWN_HINT}") from None


def _check_search(search: Any) -> tuple[float, ...] | None:
    if search is None:
        return None
    if isinstance(search, str | bytes | set | frozenset) or not isinstance(search, Iterable):
        raise TypeError(f"search must be a list of multipliers, as (1, 1.5), got {quote(search)}")
    given = list(islice(getattr(search, "tolist", lambda: search)(), _MOST_MULTIPLIERS + 1))
    if not 1 <= len(given) <= _MOST_MULTIPLIERS:
        raise ValueError(f"search takes from 1 to {_MOST_MULTIPLIERS} multipliers")
    for m in given:
        if isinstance(m, bool) or not isinstance(m, Real):
            raise TypeError(f"a multiplier of search must be a number, got {quote(m)}")
        if m < 2.0**-_MULTIPLIER_REACH or not m <= 2.0**_MULTIPLIER_REACH:
            raise ValueError(
                f"a multiplier of search must be positive, and within 2^+-{_MULTIPLIER_REACH}, "
                f"got {quote(m)}"
            )
    return tuple(map(float, given))


def _exponents_in(fmt: ListedFormat) -> list[int]:
    """Of the powers of two among its values, in ascending order."""
    return [exponent - 1 for half, exponent in map(math.frexp, fmt.values()) if half == 0.5]


@dataclass(frozen=True, init=False)
class Scaled(Format, name="scaled"):
    """Values of `element` times a scale, which each block takes from its own values.

    `block` is a length along the call's `axis`; a pair, for tiles over the last two dimensions;
    "axis", for a whole line along `axis`; "channel", for one scale at each index along `axis`; or
    "tensor". `scale` is the scales' format, and `rule` says how a scale is chosen. With `search`,
    the rule's scale is tried times each multiplier, and the block keeps the one with the least
    squared error.

    The limits and `values()` are those of the element, at a scale of 1.
    """

    element: Format
    block: Block
    scale: Format
    rule: str
    search: tuple[float, ...] | None = None  # a pickle from version 0.1.0 has none

    def __init__(
        self,
        element: Format | str,
        block: Block,
        *,
        scale: Format | str = "e8m0",
        rule: str = "floor",
        search: Iterable[float] | None = None,
    ) -> None:
        vars(self).update(
            element=get_format(element),
            block=_check_block(block),
            scale=get_format(scale),
            rule=_check_rule(rule),
            search=_check_search(search),
        )
        self._check_element()
        self._rule.check(self.element, self.scale)
        self._check_scale()

    def _check_element(self) -> None:
        element = self.element
        if isinstance(element, Scaled):
            raise ValueError("a scaled format's element cannot itself be scaled")
        if element.max <= 0:
            raise ValueError("a scaled format's element needs a positive value")
        sizes = [element.smallest_subnormal, element.max, element.min]
        if isinstance(element, ListedFormat):
            sizes += [*element.values(), *(getattr(element, "thresholds", None) or ())]
        if not all(2.0**-_ELEMENT_REACH <= abs(v) <= 2.0**_ELEMENT_REACH for v in sizes if v):
            raise ValueError(f"a scaled format's element must lie within 2^+-{_ELEMENT_REACH}")

    def _check_scale(self) -> None:
        scale, kinds = self.scale, Float | Fixed | ListedFormat
        if not isinstance(scale, kinds) or isinstance(scale, Table) or scale.max <= 0:
            raise ValueError(
                "a block's scale must be a Float or a Fixed with a positive value, or a Codebook "
                f"or other ListedFormat with one, got {short_name(scale)}"
            )
        if scale.smallest_subnormal > 2.0**_FLOAT32_REACH or scale.max < 2.0**-_FLOAT32_REACH:
            raise ValueError("a block's scale format must reach into float32's range")
        if isinstance(scale, ListedFormat):
            self._check_listed_scale(scale)
        if self._rule._is_exact:
            return self._check_powers_of_two()
        usual = self._rule._usual_scale(scale) if self._rule._has_tensor_scale else 1
        reach = self.element.max * float(usual)
        # Less, and the tensor scale of a large tensor would overflow.
        if self._rule._has_tensor_scale and reach < 4:
            raise ValueError(f"rule={self.rule!r} needs a largest scaled element of 4 or more")
        if not all(
            2.0**-_FLOAT32_REACH <= v < 2.0**128 - 2.0**103 for v in (reach, self.element.max)
        ):
            raise ValueError(
                f"rule={self.rule!r} works in float32, which cannot hold {reach:g}, the largest "
                "scaled element. Use a power-of-two rule, such as 'floor'"
            )

    def _check_powers_of_two(self) -> None:
        others = [m for m in self.search or () if math.frexp(m)[0] != 0.5]
        if others and not (isinstance(self.scale, Float) and self.scale.man_bits == 0):
            raise ValueError(
                f"rule={self.rule!r} chooses powers of two, but the multiplier {others[0]:g} gives "
                f"other values of {short_name(self.scale)}. Use powers of two, or rule='absmax'"
            )

    def _check_listed_scale(self, scale: ListedFormat) -> None:
        name, values = short_name(scale), scale.values()
        if (scale.min < 0 and 0 not in values) or (
            scale.has_negative_zero and not scale._listing.has(0.0)
        ):
            raise ValueError(f"a block's scale could come out negative in {name}. Give it a zero")
        if self._rule._is_exact:
            powers = _exponents_in(scale)
            if (
                not powers
                or len(powers) != powers[-1] - powers[0] + 1
                or scale.smallest_subnormal <= math.ldexp(0.5, powers[0])
                or scale.max / 2 >= math.ldexp(1, powers[-1])
                or powers[0] > _FLOAT32_REACH
                or powers[-1] < -_FLOAT32_REACH
            ):
                raise ValueError(
                    f"rule={self.rule!r} chooses powers of two, so the scale format needs an "
                    f"unbroken run of them over its whole range, which reaches into float32's. "
                    f"{name} has no such run. Use the scale 'e8m0', or rule='absmax'"
                )
        elif getattr(scale, "thresholds", None) and array("f", values).tolist() != values:
            # A scale is held in float32, and could then be on the other side of a threshold.
            raise ValueError("a scale format with thresholds needs values that float32 holds")

    @property
    def _is_outdated(self) -> bool:
        return self.element._is_outdated or self.scale._is_outdated

    @property
    def _rule(self) -> Rule:
        return RULES[self.rule]

    @cached_property
    def _scale_exponents(self) -> tuple[int, int]:
        """Those of the least and the greatest power of two in the scale format."""
        if isinstance(self.scale, ListedFormat):
            powers = _exponents_in(self.scale)
            return powers[0], powers[-1]
        return floor_log2(Fraction(self.scale.smallest_subnormal)), floor_log2(self.scale._highest)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names the class of a user's rule, so that loading it registers the rule."""
        kind = type(self._rule)
        return super().__getstate__() | (
            {} if kind.__module__.startswith("qref.") else {"_kind": kind}
        )

    @property
    def _by_lines(self) -> "Scaled":
        """The same with block="axis", in steps that torch.compile can follow."""
        copy = object.__new__(Scaled)
        for name in ("element", "scale", "rule", "search"):
            object.__setattr__(copy, name, getattr(self, name))
        object.__setattr__(copy, "block", "axis")
        return copy

    def _block_shape(self, shape: Sequence[int], axis: int) -> list[int]:
        """A whole block's length along each dimension of a tensor, cut to the tensor's own."""
        ndim = len(shape)
        lengths = [_LARGEST_INDEX if self.block in ("channel", "tensor") else 1] * ndim
        if isinstance(self.block, tuple):
            if ndim < 2:
                raise ValueError(f"block={self.block} needs 2 dimensions or more, got {ndim}")
            lengths[-2:] = self.block
        elif self.block != "tensor":
            axis = check_int("axis", axis, -max(ndim, 1), max(ndim, 1) - 1)
            if ndim and isinstance(self.block, int):
                lengths[axis] = self.block
            elif ndim:
                lengths[axis] = 1 if self.block == "channel" else _LARGEST_INDEX
        return [max(min(length, size), 1) for length, size in zip(lengths, shape, strict=True)]

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def eps(self) -> float:
        return self.element.eps

    @property
    def has_nan(self) -> bool:
        """Whether the scale has a code for NaN, which marks a whole block."""
        return self.scale.has_nan

    @property
    def has_negative_zero(self) -> bool:
        return self.element.has_negative_zero

    @property
    def smallest_normal(self) -> float:
        return self.element.smallest_normal

    @property
    def smallest_subnormal(self) -> float:
        return self.element.smallest_subnormal

    def values(self) -> list[float]:
        return self.element.values()

    @property
    def _highest(self) -> Fraction:
        return self.element._highest

    @property
    def _lowest(self) -> Fraction:
        return self.element._lowest

    def __str__(self) -> str:
        block = str(self.block).replace(" ", "")
        # Converted apart, which torch.compile can follow.
        element, scale = str(self.element), str(self.scale)
        multipliers = ",".join([str(m).removesuffix(".0") for m in self.search or ()])
        search = f",search=[{multipliers}]" if multipliers else ""
        return f"scaled({element},{block},scale={scale},rule={self.rule}{search})"
