"""Elements that share a scale with their block."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from .._core.checks import check_choice, check_int, quote
from .._core.format import Format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.table import Table

POWER_OF_TWO_RULES = ("floor", "ceil", "even", "rceil")
TWO_LEVEL_RULES = ("two_level", "two_level_torchao")
RULES = (*POWER_OF_TWO_RULES, "absmax", *TWO_LEVEL_RULES)

Block = int | tuple[int, int] | str

_LARGEST_INDEX = 2**63 - 1

# An element stays well inside float64, so that scaling it by a power of two is exact.
_ELEMENT_REACH = 900
_FLOAT32_REACH = 126


def _check_block(block: object) -> Block:
    if isinstance(block, str):
        return check_choice("block", block, ("axis", "channel", "tensor"))
    if not isinstance(block, Sequence):
        return check_int("block", block, 1, _LARGEST_INDEX)
    if len(block) != 2:
        raise ValueError(f"a block of tiles is a pair of lengths, got {quote(block)}")
    rows, columns = (check_int("a block's side", side, 1, _LARGEST_INDEX) for side in block)
    return rows, columns


@dataclass(frozen=True, init=False)
class Scaled(Format):
    """Values of `element` times a scale, which each block takes from its largest magnitude.

    `block` is a length along the call's `axis`; a pair, for tiles over the last two dimensions;
    "axis", for a whole line along `axis`; "channel", for one scale at each index along `axis`; or
    "tensor". `scale` is a Float or a Fixed, and `rule` says how a scale is chosen.

    The limits and `values()` are those of the element, at a scale of 1.
    """

    element: Format
    block: Block
    scale: Format
    rule: str

    def __init__(
        self,
        element: Format | str,
        block: Block,
        *,
        scale: Format | str = "e8m0",
        rule: str = "floor",
    ) -> None:
        from .._core.text import get_format  # which knows this family

        vars(self).update(
            element=get_format(element),
            block=_check_block(block),
            scale=get_format(scale),
            rule=check_choice("rule", rule, RULES),
        )
        self._check_element()
        self._check_scale()

    def _check_element(self) -> None:
        element = self.element
        if isinstance(element, Scaled):
            raise ValueError("a scaled format's element cannot itself be scaled")
        if element.max <= 0:
            raise ValueError("a scaled format's element needs a positive value")
        thresholds = (element.thresholds or ()) if isinstance(element, Table) else ()
        least = min(element.smallest_subnormal, *(abs(t) for t in (*thresholds, 1.0) if t))
        if least < 2.0**-_ELEMENT_REACH or max(element.max, -element.min) > 2.0**_ELEMENT_REACH:
            raise ValueError(f"a scaled format's element must lie within 2^+-{_ELEMENT_REACH}")
        if self.rule == "even" and not isinstance(element, Float):
            raise ValueError("rule='even' rounds to a mantissa width, so it needs a Float element")

    def _check_scale(self) -> None:
        if not isinstance(self.scale, Float | Fixed) or self.scale.max <= 0:
            raise ValueError("a block's scale must be a Float or a Fixed with a positive value")
        if (
            self.scale.smallest_subnormal > 2.0**_FLOAT32_REACH
            or self.scale.max < 2.0**-_FLOAT32_REACH
        ):
            raise ValueError("a block's scale format must reach into float32's range")
        if self.rule in POWER_OF_TWO_RULES:
            return
        reach = self.element.max * (self.scale.max if self.rule in TWO_LEVEL_RULES else 1)
        # Less, and the tensor scale of a large tensor would overflow.
        if self.rule in TWO_LEVEL_RULES and reach < 4:
            raise ValueError(f"rule={self.rule!r} needs a largest scaled element of 4 or more")
        if not all(
            2.0**-_FLOAT32_REACH <= v < 2.0**128 - 2.0**103 for v in (reach, self.element.max)
        ):
            raise ValueError(
                f"rule={self.rule!r} works in float32, which cannot hold {reach:g}, the largest "
                "scaled element"
            )

    @property
    def _by_lines(self) -> "Scaled":
        """The same with block="axis", in steps that torch.compile can follow."""
        copy = object.__new__(Scaled)
        for name in ("element", "scale", "rule"):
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
    def min(self) -> float:
        return self.element.min

    @property
    def smallest_normal(self) -> float:
        return self.element.smallest_normal

    @property
    def smallest_subnormal(self) -> float:
        return self.element.smallest_subnormal

    def values(self) -> list[float]:
        return self.element.values()

    @property
    def _top_code(self) -> int:
        return self.element._top_code

    def _magnitude(self, code: int) -> Fraction:
        return self.element._magnitude(code)

    def __str__(self) -> str:
        block = str(self.block).replace(" ", "")
        # Converted apart, which torch.compile can follow.
        element, scale = str(self.element), str(self.scale)
        return f"scaled({element},{block},scale={scale},rule={self.rule})"
