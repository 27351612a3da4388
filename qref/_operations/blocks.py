"""Rounding to a scaled format, a block at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .._core.exact import NAN, Exact, finite, product
from .._formats import Scaled
from .._rounding.element import round_element
from .._rounding.modes import Draw
from .._rounding.precision import Precision, at_most
from .._scale_rules.base import Block, DefinedRule
from .search import FAR, choose_scale

_ZERO = Exact(False)


class Blocks(NamedTuple):
    """In row-major order. In a block that is NaN, the scale and the values are."""

    scales: list[Exact]
    elements: list[Exact]
    values: list[Exact]
    tensor_scale: Exact | None
    zero_points: list[Exact]  # 0 in a block that is NaN, and under a rule that has none


def round_blocks(
    x: Sequence[Exact],
    shape: tuple[int, ...],
    fmt: Scaled,
    axis: int,
    rounding: str,
    draws: Iterable[Draw],
    precision: Precision,
    given: Exact | None = None,
) -> Blocks:
    """`given` is a tensor scale, in place of the rule's own."""
    lengths = fmt._block_shape(shape, axis)
    members: defaultdict[tuple[int, ...], list[tuple[int, Draw]]] = defaultdict(list)
    for i, (index, draw) in enumerate(zip(np.ndindex(*shape), draws, strict=False)):
        members[tuple(n // length for n, length in zip(index, lengths, strict=True))].append(
            (i, draw)
        )

    tensor_amax, rule = _amax(x), fmt._rule
    assert isinstance(rule, DefinedRule)
    tensor_scale = given or rule._tensor_scale(tensor_amax, fmt, precision)
    result = Blocks([], [NAN] * len(x), [NAN] * len(x), tensor_scale, [])
    for block in members.values():
        if any(x[i].kind != "finite" for i, _ in block):
            result.scales.append(NAN)
            result.zero_points.append(_ZERO)
            for i, draw in block:  # its elements mean nothing, but they must have codes
                quotient = FAR if x[i].is_nan else at_most(x[i], FAR)
                result.elements[i] = round_element(
                    quotient, fmt.element, rounding, "saturate", draw
                )
            continue
        amax = _amax(x[i] for i, _ in block)
        facts = Block([x[i] for i, _ in block], amax, tensor_amax, given)
        scale = choose_scale(facts, fmt, precision, math.prod(lengths))
        result.scales.append(scale.scale)
        result.zero_points.append(scale.zero_point or _ZERO)
        stays_zero = amax.is_zero and scale.zero_point is None
        for i, draw in block:
            quotient = x[i] if stays_zero else at_most(scale.divide(x[i]), FAR)
            q = result.elements[i] = round_element(
                quotient, fmt.element, rounding, "saturate", draw
            )
            result.values[i] = product(q, amax) if stays_zero else scale.multiply(q)
    return result


def _amax(numbers: Iterable[Exact]) -> Exact:
    """Over the finite ones."""
    return finite(max((number.magnitude for number in numbers), default=Fraction(0)))
