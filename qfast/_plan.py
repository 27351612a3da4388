"""Chooses the lanes and the passes for a rounding, and packs a `Plan` of csrc/cpu/quantize.h."""

import struct
from functools import lru_cache

from qref._formats import Fixed, Float, Format, Posit

from ._constants import Options, rounding_words
from ._dtypes import FLOAT32, FLOAT64, DType
from ._extent import extent_of


@lru_cache(maxsize=256)
def make_plan(options: Options, source: DType, output: DType) -> bytes:
    stores = not _results_fit(options, source, output)
    carrier = FLOAT32 if _float32_serves(options, source, output) else FLOAT64
    work = source if source == output and carrier == FLOAT32 and not stores else carrier
    storing = Options(Float(output.exp_bits, output.man_bits), "nearest_even", "standard", 32)
    words = [
        source.code,
        output.code,
        work.code,
        stores,
        options.random_bits,
        *rounding_words(options, carrier, output),
        *rounding_words(storing, carrier, carrier),
    ]
    return struct.pack(f"={len(words)}Q", *(word % 2**64 for word in words))


def _float32_serves(options: Options, source: DType, output: DType) -> bool:
    """Whether 32-bit lanes hold every input, constant and result."""
    extent = extent_of(options.fmt)
    if FLOAT64 in (source, output) or extent.smallest > FLOAT32.bias:
        return False
    if options.overflow == "wrap" and extent.smallest + options.fmt.bits - 1 > FLOAT32.bias:
        return False
    return _results_fit(options, source, FLOAT32) and not _limit_vanishes(options.fmt, output)


def _results_fit(options: Options, source: DType, output: DType) -> bool:
    """Whether `output` holds every result exactly, once the largest are capped."""
    fmt, extent = options.fmt, extent_of(options.fmt)
    if _limit_vanishes(fmt, output):
        return False
    unbounded = isinstance(fmt, Fixed) and options.overflow == "ignore"
    if (
        extent.precision <= output.man_bits + 1
        and extent.quantum >= output.quantum
        and not unbounded
    ):
        return True
    # A result is the input or a coarser neighbour, so the input's own dtype holds it, unless it
    # wrapped around or is a posit that fell many binades.
    if not output.holds(source) or options.overflow == "wrap":
        return False
    return not isinstance(fmt, Posit) or _posit_floor(fmt, source.quantum) >= output.quantum


def _limit_vanishes(fmt: Format, output: DType) -> bool:
    return any(limit.steps and not output.pattern(limit) for limit in extent_of(fmt).limits)


def _posit_floor(fmt: Posit, exponent: int) -> int:
    """The exponent of the least result for 2^exponent, which is below 1."""
    regime_bits = 1 - (exponent >> fmt.es)
    cut = min(max(fmt.es - (fmt.width - 1 - regime_bits), 0), fmt.es)
    return max(exponent >> cut << cut, extent_of(fmt).smallest)
