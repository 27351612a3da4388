"""The constants of a `Summing`, which csrc/core/constants.h describes in the same order."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from qref._formats import (
    STOCHASTIC_MODES,
    Accumulator,
    Fixed,
    Float,
    Format,
    GroupedCore,
    InterleavedCore,
    ListedFormat,
    MatrixUnit,
    TensorCore,
    display_name,
)

from .dtypes import FLOAT64, Dyadic
from .extent import extent_of, has_zero
from .plan import pack_words
from .rounding import NEVER, BySign, Options, Rounding, rounding_for
from .tables import Tables, search_for
from .units import Unit, unit_for

_NO_SHORTCUT = (0, 0, 0, 0)
_FAR = 930  # no sum of products reaches 2 to this power


class Summing(NamedTuple):
    wide: bool
    precise: bool
    rounds_products: bool
    exact: bool
    run: int
    period: int
    shortcut: tuple[int, int, int, int]
    unit: Unit
    leaves_float64: bool
    overflowed: BySign
    sum: Rounding
    product: Rounding
    total: Rounding
    tables: Tables  # the sum's and the product's
    how: MatrixUnit | None = None  # for the portable backend


class Matrices(NamedTuple):
    """csrc/call/matrices.h describes these. Values are float64 bits, in int64."""

    a: Tensor
    b: Tensor
    which: Tensor
    totals: Tensor
    sizes: tuple[int, int, int, int]
    key: int | Tensor
    a_scales: Tensor | None = None
    b_scales: Tensor | None = None

    def addresses(self) -> list[int]:
        arrays = (*self[:4], self.a_scales, self.b_scales)
        return [0 if array is None else array.data_ptr() for array in arrays]


@lru_cache(maxsize=64)
def packed(summing: Summing, with_tables: bool) -> bytes:
    return pack_words((summing[:-2], summing.tables.layouts)) + summing.tables.arrays * with_tables


def _rounding(fmt: Format, mode: str, overflow: str = "standard") -> Rounding:
    return rounding_for(Options(fmt, mode, overflow, 32), FLOAT64, FLOAT64)


def _aligned_rounding(fmt: Float, mode: str) -> Rounding:
    """It overflows in every mode as it does to nearest, and gives no -0."""
    directed = _rounding(fmt, mode)
    return _rounding(fmt, "nearest_even")._replace(
        mode=directed.mode, tiny=directed.tiny, missing_zero=FLOAT64.sign, zero=BySign(0, 0)
    )


def _unit_summing(how: MatrixUnit) -> Summing:
    each = in_output = _rounding(how.output, "nearest_even")
    core = how.core if isinstance(how, InterleavedCore) else how
    if isinstance(core, TensorCore):
        each = _aligned_rounding(core._sum_format, core.rounding)
    elif isinstance(core, GroupedCore):
        each = _aligned_rounding(core.output, core.rounding)
    return Summing(
        wide=False,
        precise=False,
        rounds_products=False,
        exact=False,
        run=how.promote or 0,
        period=0,
        shortcut=_NO_SHORTCUT,
        unit=unit_for(how),
        leaves_float64=False,
        overflowed=BySign(0, 0),
        sum=each,
        product=in_output,
        total=_rounding(how.fmt, "nearest_even"),
        tables=Tables(None, None),
        how=how,
    )


def _shortcut(how: Accumulator) -> tuple[int, int, int, int]:
    """Past 1.5 * 2^52 steps, a float64's own last bit is one step."""
    fmt, extent = how.fmt, extent_of(how.fmt)
    floats = isinstance(fmt, Float) and fmt.subnormals is True and fmt.man_bits > 0
    suits = (floats or isinstance(fmt, Fixed)) and all(limit.steps for limit in extent.limits)
    suits &= how.rounding == "nearest_even" and how.product is None and extent.precision <= 50
    top = min(limit.scale for limit in extent.limits)
    if not suits or max(top, -extent.quantum) > 900:
        return _NO_SHORTCUT
    factor = Dyadic(3 * isinstance(fmt, Float), 52 - extent.precision)
    numbers = (Dyadic(3, extent.quantum + 51), factor, Dyadic(1, top - 1))
    least, times, highest = map(FLOAT64.pattern, numbers)
    return least, times, highest, FLOAT64.sign * fmt.has_negative_zero


def _leaves_float64(how: Accumulator) -> bool:
    """Whether a sum of finite terms can. If it could then come back, that is refused."""
    for fmt in (how.product, how.fmt if how.chunk else None):
        if fmt is None:
            continue
        raises_both_signs = how.rounding == "to_odd" or not has_zero(fmt)
        if how.overflow == "ignore" and raises_both_signs and extent_of(fmt).smallest > _FAR:
            raise ValueError(
                f"{display_name(fmt)} rounds every term out to 2^{_FAR} or more, so with "
                "overflow='ignore' a sum can need more range than a float64 has. qref takes it"
            )
    top = max(limit.scale for limit in extent_of(how.fmt).limits)
    return not isinstance(how.fmt, ListedFormat) and (how.overflow == "ignore" or top > _FAR)


def _overflowed(rounding: Rounding, mode: str) -> BySign:
    """The results of magnitudes past the format's range."""
    inward = ("toward_negative", "toward_positive")
    ends = zip(rounding.escape, rounding.cap, rounding.beyond, inward, strict=True)
    return BySign(
        *(
            cap if escape == NEVER and mode in ("toward_zero", "to_odd", own) else beyond
            for escape, cap, beyond, own in ends
        )
    )


@lru_cache(maxsize=256)
def summing_for(how: Accumulator | MatrixUnit, wide: bool) -> Summing:
    """`wide` says that an operand is float64."""
    if isinstance(how, MatrixUnit):
        return _unit_summing(how)

    extent, each = extent_of(how.fmt), _rounding(how.fmt, how.rounding, how.overflow)
    period = 0
    if how.overflow == "wrap":
        period = FLOAT64.pattern(Dyadic(1, min(extent.quantum + how.fmt.bits, FLOAT64.bias - 2)))
    # Past the kept bits, a mode looks at one more or at 33, and then at whether any other is set.
    needed = extent.precision + (35 if how.rounding in STOCHASTIC_MODES else 2)
    precise = wide or period > 0 or needed > FLOAT64.man_bits + 1
    precise = wide if isinstance(how.fmt, ListedFormat) else precise
    product, product_table = each, None
    if how.product is not None:
        options = Options(how.product, how.rounding, how._product_overflow, 32)
        product, product_table = _rounding(*options[:3]), search_for(options, FLOAT64, FLOAT64)
    sum_table = search_for(Options(how.fmt, how.rounding, how.overflow, 32), FLOAT64, FLOAT64)
    shortcut = _NO_SHORTCUT if precise else _shortcut(how)
    flags = (wide, precise, how.product is not None, how.exact)
    return Summing(
        *flags,
        how.chunk or 0,
        period,
        shortcut,
        Unit(),
        _leaves_float64(how),
        _overflowed(each, how.rounding),
        each,
        product,
        each,
        Tables(sum_table, product_table),
    )
