"""The extent of a format, from its parameters alone.

qref derives the same limits in its own way. Sharing them would let one mistake fool both.
"""

from functools import lru_cache
from typing import NamedTuple, assert_never

from qref._formats import Fixed, Float, Format, ListedFormat, Posit, family_of

from .dtypes import Dyadic

ZERO = Dyadic(0, 0)


class Extent(NamedTuple):
    precision: int  # the most significant bits that a value has
    quantum: int  # every value is a multiple of 2^quantum
    smallest: int  # the smallest positive value is 2^smallest
    limits: tuple[Dyadic, Dyadic]  # the largest positive and negative magnitudes


@lru_cache(maxsize=256)
def extent_of(fmt: Format) -> Extent:
    match family := family_of(fmt):
        case Float():
            return _float_extent(family)
        case Fixed():
            return _fixed_extent(family)
        case Posit():
            scale = (family.width - 2) << family.es
            maxpos = Dyadic(1, scale)
            return Extent(max(family.width - 2 - family.es, 1), -scale, -scale, (maxpos, maxpos))
        case ListedFormat():
            return _listed_extent(family)
        case _:
            assert_never(family)


def has_zero(fmt: Format) -> bool:
    match family := family_of(fmt):
        case Float():
            return family.zero
        case Fixed() | Posit():
            return True
        case ListedFormat():
            return family._listing.code_of(0.0) is not None
        case _:
            assert_never(family)


def _listed_extent(fmt: ListedFormat) -> Extent:
    """Its `smallest` is only a bound, which covers its thresholds and boundaries too."""
    listing = fmt._listing
    values, intervals = listing.values, range(len(listing.points) - 1)
    magnitudes = [m for m in map(Dyadic.of, values) if m.steps]
    own = [*map(fmt._threshold, intervals), *map(listing.boundary, intervals)]
    bounds = [m for m in (Dyadic.of(bound) for bound in own if bound is not None) if m.steps]
    last_bits = [(m.steps & -m.steps).bit_length() - 1 + m.exponent for m in magnitudes]
    precision = max(
        (m.scale - last + 1 for m, last in zip(magnitudes, last_bits, strict=True)), default=1
    )
    smallest = min((m.scale for m in magnitudes + bounds), default=0)
    limits = Dyadic.of(max(values[-1], 0)), Dyadic.of(min(values[0], 0))
    return Extent(precision, min(last_bits, default=0), smallest, limits)


def _float_extent(fmt: Float) -> Extent:
    quantum = fmt.zero - fmt.bias - fmt.man_bits
    # Start just past the top binade, and step down over the special codes to the largest value.
    top_field = (1 << fmt.exp_bits) - (2 if fmt.specials == "ieee" else 1)
    steps, exponent = 2 << fmt.man_bits, top_field - fmt.bias - fmt.man_bits
    if exponent < quantum:
        steps, exponent = steps >> 1, quantum
    special = {"fn": 1, "fnuz": 1 - fmt.signed, "p3109": 2 - fmt.signed}.get(fmt.specials, 0)
    for _ in range(1 + special):
        if steps == 1 << fmt.man_bits and exponent > quantum:
            steps, exponent = steps << 1, exponent - 1
        steps -= 1
    largest = Dyadic(steps, exponent)
    smallest = quantum if fmt.subnormals is True else quantum + fmt.man_bits
    return Extent(fmt.man_bits + 1, quantum, smallest, (largest, largest if fmt.signed else ZERO))


def _fixed_extent(fmt: Fixed) -> Extent:
    quantum = -fmt.frac_bits
    if fmt.signed:
        half = 1 << (fmt.width - 1)
        limits = Dyadic(half - 1, quantum), Dyadic(half - fmt.symmetric, quantum)
    else:
        limits = Dyadic((1 << fmt.width) - 1, quantum), ZERO
    return Extent(max(fmt.width - fmt.signed, 1), quantum, quantum, limits)
