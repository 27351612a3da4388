"""When 32-bit lanes, and a single rounding, are enough for an exact result."""

from qref._formats import (
    STOCHASTIC_MODES,
    Fixed,
    Float,
    Format,
    ListedFormat,
    Posit,
    Scaled,
)

from .dtypes import FLOAT32, FLOAT64, DType
from .extent import Extent, extent_of, has_zero
from .rounding import Options
from .scaling import exponent_range

# This far above float32's subnormals, no mode can tell an underflowed quotient from the true one.
_CLEAR_OF_SUBNORMALS = -90


def float32_serves(options: Options, source: DType, output: DType) -> bool:
    """Whether 32-bit lanes hold every input, constant and result."""
    if FLOAT64 in (source, output):
        return False
    if isinstance(options.fmt, ListedFormat):
        return options.rounding not in STOCHASTIC_MODES
    extent = extent_of(options.fmt)
    if extent.smallest > FLOAT32.bias:
        return False
    if options.overflow == "wrap" and extent.smallest + options.fmt.bits - 1 > FLOAT32.bias:
        return False
    return results_fit(options, source, FLOAT32) and not _limit_vanishes(options.fmt, output)


def float32_serves_codes(element: Options, source: DType) -> bool:
    """Whether every value is a float32, and 32-bit lanes can make its code."""
    extent = extent_of(element.fmt)
    return (
        element.fmt.bits <= 16
        and element.overflow != "ignore"
        and _is_roomy(extent)
        and extent.precision <= FLOAT32.man_bits + 1
        and float32_serves(element, source, FLOAT32)
    )


def float32_serves_scaled(fmt: Format, element: Options, output: DType, zero_point: bool) -> bool:
    if not float32_serves(element, FLOAT32, FLOAT32):
        return False
    extent = extent_of(element.fmt)
    roomy = _is_roomy(extent)
    if zero_point:
        return roomy and extent.precision < FLOAT32.man_bits
    if not isinstance(fmt, Scaled):
        return True
    if not fmt._rule._is_exact:
        return float32_serves(Options(fmt.scale, "nearest_even", "saturate", 32), FLOAT32, FLOAT32)
    # A power of two scales exactly, so only the last step to the output may round.
    lowest, highest = exponent_range(fmt.scale)
    return (
        roomy
        and extent.precision <= FLOAT32.man_bits + 1
        and max(-lowest, highest) <= FLOAT32.bias
        and (output == FLOAT32 or extent.quantum + lowest >= FLOAT32.quantum)
    )


def products_fit(fmt: Format, source: DType, output: DType) -> bool:
    """Whether `output` holds each element times its block's scale, once the largest are capped."""
    if not isinstance(fmt, Scaled) or not fmt._rule._is_exact:
        return False
    extent, (lowest, _) = extent_of(fmt.element), exponent_range(fmt.scale)
    if extent.precision > output.man_bits + 1:
        return False
    if extent.quantum + lowest >= output.quantum:
        return True
    # On a grid, a result is the input, a coarser neighbour, or an end of the range.
    return (
        isinstance(fmt.element, Float | Fixed)
        and has_zero(fmt.element)
        and output.holds(source)
        and all(end.exponent + lowest >= output.quantum for end in extent.limits if end.steps)
    )


def results_fit(options: Options, source: DType, output: DType) -> bool:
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
    if isinstance(fmt, ListedFormat):
        return True  # its table holds each result as the output does
    # A result is the input or a coarser neighbour, so the input's own dtype holds it, unless it
    # wrapped around or is a posit that fell many binades.
    if not output.holds(source) or options.overflow == "wrap":
        return False
    return not isinstance(fmt, Posit) or _posit_floor(fmt, source.quantum) >= output.quantum


def _is_roomy(extent: Extent) -> bool:
    top = max(limit.scale for limit in extent.limits)
    return extent.smallest >= _CLEAR_OF_SUBNORMALS and top < FLOAT32.bias - 1


def _limit_vanishes(fmt: Format, output: DType) -> bool:
    return any(limit.steps and not output.pattern(limit) for limit in extent_of(fmt).limits)


def _posit_floor(fmt: Posit, exponent: int) -> int:
    """The exponent of the least result for 2^exponent, which is below 1."""
    regime_bits = 1 - (exponent >> fmt.es)
    cut = min(max(fmt.es - (fmt.width - 1 - regime_bits), 0), fmt.es)
    return max(exponent >> cut << cut, extent_of(fmt).smallest)
