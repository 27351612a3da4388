"""The constants of a `Coding`, which csrc/core/constants.h describes in the same order."""

import math
from enum import IntEnum
from typing import NamedTuple, assert_never

from qref._formats import Fixed, Float, Format, ListedFormat, Posit, family_of

from .dtypes import FLOAT64, DType
from .extent import extent_of
from .tables import REFUSED

Family = IntEnum("Family", "floating fixed posit table", start=0)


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
    match family := family_of(fmt):
        case ListedFormat() if encodes:
            # Its table then gives the code itself, which is encoded as an unsigned integer.
            nan_code = family._listing.code_of(math.nan)
            coding = coding_for(Fixed(fmt.bits, signed=False), encodes, working)
            return coding._replace(nan_code=REFUSED if nan_code is None else nan_code)
        case ListedFormat():
            return Coding(Family.table, fmt.bits, top_code=(1 << fmt.bits) - 1)
        case Fixed():
            return _limited(Family.fixed, fmt, encodes, working)._replace(is_signed=family.signed)
        case Posit():
            coding = _limited(Family.posit, fmt, encodes, working)
            return coding._replace(es=family.es, nan_code=1 << (fmt.bits - 1))
        case Float():
            return _float_coding(family, _limited(Family.floating, fmt, encodes, working))
        case _:
            assert_never(family)


def _limited(family: Family, fmt: Format, encodes: bool, working: DType) -> Coding:
    extent = extent_of(fmt)
    positive, negative = map((working if encodes else FLOAT64).pattern, extent.limits)
    return Coding(
        family, fmt.bits, quantum=extent.quantum, positive_limit=positive, negative_limit=negative
    )


def _float_coding(fmt: Float, coding: Coding) -> Coding:
    steps, exponent = extent_of(fmt).limits[0]
    return coding._replace(
        man_bits=fmt.man_bits,
        is_signed=fmt.signed,
        has_zero=fmt.zero,
        has_subnormals=fmt.subnormals is True,
        has_infinity=fmt.specials in ("ieee", "p3109"),
        top_code=((exponent - coding.quantum - (not fmt.zero)) << fmt.man_bits) + steps,
        nan_code=_nan_code(fmt),
    )


def _nan_code(fmt: Float) -> int:
    all_ones = (1 << (fmt.exp_bits + fmt.man_bits)) - 1
    if fmt.specials == "none":
        return REFUSED
    if fmt.specials == "ieee":
        return all_ones - (1 << (fmt.man_bits - 1)) + 1
    return all_ones if fmt.specials == "fn" or not fmt.signed else all_ones + 1
