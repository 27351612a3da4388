"""The extent of a format, from its parameters alone.

qref derives the same limits in its own way. Sharing them would let one mistake fool both.
"""

from typing import NamedTuple

from qref._formats import Fixed, Float, Format, Posit, Table

from .dtypes import Dyadic

ZERO = Dyadic(0, 0)


class Extent(NamedTuple):
    precision: int  # the most significant bits that a value has
    quantum: int  # every value is a multiple of 2^quantum
    smallest: int  # the smallest positive value is 2^smallest
    limits: tuple[Dyadic, Dyadic]  # the largest positive and negative magnitudes


def extent_of(fmt: Format) -> Extent:
    if isinstance(fmt, Float):
        return _float_extent(fmt)
    if isinstance(fmt, Fixed):
        return _fixed_extent(fmt)
    if isinstance(fmt, Posit):
        scale = (fmt.width - 2) << fmt.es
        maxpos = Dyadic(1, scale)
        return Extent(max(fmt.width - 2 - fmt.es, 1), -scale, -scale, (maxpos, maxpos))
    if isinstance(fmt, Table):
        return _table_extent(fmt)
    raise TypeError(f"{type(fmt).__name__} is not a format family that qfast has kernels for")


def has_zero(fmt: Format) -> bool:
    if isinstance(fmt, Table):
        return 0 in fmt.values()
    return not isinstance(fmt, Float) or fmt.zero


def _table_extent(fmt: Table) -> Extent:
    """A table's `smallest` is only a bound, which covers its thresholds too."""
    values = fmt.values()
    magnitudes = [m for m in map(Dyadic.of, values) if m.steps]
    thresholds = [m for m in map(Dyadic.of, fmt.thresholds or ()) if m.steps]
    last_bits = [(m.steps & -m.steps).bit_length() - 1 + m.exponent for m in magnitudes]
    precision = max(
        (m.scale - last + 1 for m, last in zip(magnitudes, last_bits, strict=True)), default=1
    )
    smallest = min((m.scale for m in magnitudes + thresholds), default=0)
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
    smallest = quantum if fmt.subnormals else quantum + fmt.man_bits
    return Extent(fmt.man_bits + 1, quantum, smallest, (largest, largest if fmt.signed else ZERO))


def _fixed_extent(fmt: Fixed) -> Extent:
    quantum = -fmt.frac_bits
    if fmt.signed:
        half = 1 << (fmt.width - 1)
        limits = Dyadic(half - 1, quantum), Dyadic(half - fmt.symmetric, quantum)
    else:
        limits = Dyadic((1 << fmt.width) - 1, quantum), ZERO
    return Extent(max(fmt.width - fmt.signed, 1), quantum, quantum, limits)
