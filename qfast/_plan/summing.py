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
    ListedFormat,
    TensorCore,
)

from .dtypes import FLOAT64, Dyadic
from .extent import extent_of
from .plan import pack_words
from .rounding import Options, Rounding, rounding_for
from .tables import Tables, search_for

_NO_SHORTCUT = (0, 0, 0, 0)


class Summing(NamedTuple):
    wide: bool
    precise: bool
    rounds_products: bool
    exact: bool
    run: int
    period: int
    shortcut: tuple[int, int, int, int]
    block: int
    fraction_bits: int
    lowest: tuple[int, int, int]
    sum: Rounding
    product: Rounding
    total: Rounding
    tables: Tables  # the sum's and the product's


class Matrices(NamedTuple):
    """csrc/call/matrices.h describes these. Values are float64 bits, in int64."""

    a: Tensor
    b: Tensor
    which: Tensor
    totals: Tensor
    sizes: tuple[int, int, int, int]
    key: int | Tensor

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self[:4]]


@lru_cache(maxsize=64)
def packed(summing: Summing, with_tables: bool) -> bytes:
    return pack_words((summing[:-1], summing.tables.layouts)) + summing.tables.arrays * with_tables


def _rounding(fmt: Format, mode: str, overflow: str = "standard") -> Rounding:
    return rounding_for(Options(fmt, mode, overflow, 32), FLOAT64, FLOAT64)


def _smallest_normal(fmt: Float) -> int:
    return FLOAT64.pattern(Dyadic(1, 1 - fmt.bias))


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


@lru_cache(maxsize=256)
def summing_for(how: Accumulator | TensorCore, wide: bool) -> Summing:
    """`wide` says that an operand is float64."""
    if isinstance(how, TensorCore):
        assert how.inputs
        a, b, total = map(_smallest_normal, (*how.inputs, how.output))
        each, promoted = (
            _rounding(how._sum_format, how.rounding),
            _rounding(how.fmt, "nearest_even"),
        )
        block = (_NO_SHORTCUT, how.block, how.fraction_bits, (a, b, total))
        return Summing(
            False,
            False,
            False,
            False,
            how.promote or 0,
            0,
            *block,
            each,
            each,
            promoted,
            Tables(None, None),
        )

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
        0,
        0,
        (0, 0, 0),
        each,
        product,
        each,
        Tables(sum_table, product_table),
    )
