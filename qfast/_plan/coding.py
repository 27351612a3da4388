"""The constants of a `Coding`, which csrc/core/constants.h describes in the same order."""

from enum import IntEnum
from typing import NamedTuple

from qref._formats import Fixed, Float, Format, Posit, Table

from .dtypes import FLOAT64, DType
from .extent import extent_of

Family = IntEnum("Family", "floating fixed posit table", start=0)

# No code, and no value: all ones.
REFUSED = -1


class Coding(NamedTuple):
    family: Family
    bits: int
    man_bits: int = 0
    es: int = 0
    quantum: int = 0
    is_signed: bool = True
    has_zero: bool = True
    has_subnormals: bool = False
    has_infinity: bool = False
    top_code: int = 0
    nan_code: int = REFUSED
    positive_limit: int = 0
    negative_limit: int = 0


def coding_for(fmt: Format, encodes: bool, working: DType) -> Coding:
    if isinstance(fmt, Table) and encodes:
        # Its rounding then gives the index, which is an unsigned integer.
        fmt = Fixed(fmt.bits, signed=False)
    if isinstance(fmt, Table):
        return Coding(Family.table, fmt.bits, top_code=len(fmt.values()) - 1)

    extent = extent_of(fmt)
    positive, negative = map((working if encodes else FLOAT64).pattern, extent.limits)
    coding = Coding(
        Family.fixed,
        fmt.bits,
        quantum=extent.quantum,
        positive_limit=positive,
        negative_limit=negative,
    )
    if isinstance(fmt, Fixed):
        return coding._replace(is_signed=fmt.signed)
    if isinstance(fmt, Posit):
        return coding._replace(family=Family.posit, es=fmt.es, nan_code=1 << (fmt.bits - 1))
    assert isinstance(fmt, Float)  # `extent_of` has refused anything else
    steps, exponent = extent.limits[0]
    return coding._replace(
        family=Family.floating,
        man_bits=fmt.man_bits,
        is_signed=fmt.signed,
        has_zero=fmt.zero,
        has_subnormals=fmt.subnormals,
        has_infinity=fmt.specials in ("ieee", "p3109"),
        top_code=((exponent - extent.quantum - (not fmt.zero)) << fmt.man_bits) + steps,
        nan_code=_nan_code(fmt),
    )


def _nan_code(fmt: Float) -> int:
    all_ones = (1 << (fmt.exp_bits + fmt.man_bits)) - 1
    if fmt.specials == "none":
        return REFUSED
    if fmt.specials == "ieee":
        return all_ones - (1 << (fmt.man_bits - 1)) + 1
    return all_ones if fmt.specials == "fn" or not fmt.signed else all_ones + 1
