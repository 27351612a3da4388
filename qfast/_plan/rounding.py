"""The constants of one rounding, which csrc/core/constants.h describes in the same order."""

from functools import lru_cache
from typing import NamedTuple, assert_never

from qref._formats import (
    ROUNDING_MODES,
    STOCHASTIC_MODES,
    Fixed,
    Float,
    Format,
    ListedFormat,
    Posit,
    family_of,
)

from .dtypes import DType, Dyadic
from .extent import ZERO, extent_of

NEVER = -1  # as an unsigned word, above every magnitude


class Options(NamedTuple):
    """A checked description of a rounding."""

    fmt: Format
    rounding: str
    overflow: str
    random_bits: int


class BySign(NamedTuple):
    positive: int
    negative: int


class _Kept(NamedTuple):
    base: int
    limit: int
    regime_shift: int
    parity: int


class _Tiny(NamedTuple):
    nothing: int
    smallest: int
    least_kept: int
    last_to_underflow: BySign
    underflow: int


class _Wrap(NamedTuple):
    base: int = 0
    mask: int = 0
    offset: int = 0


class Rounding(NamedTuple):
    is_posit: bool
    mode: int
    normalizes: bool
    wraps: bool
    flushes: bool
    kept: _Kept
    tiny: _Tiny
    unused_bits: int
    drawn_bits: int
    cap: BySign
    missing_zero: int
    least_ordinary: int
    ordinary: int
    escape: BySign
    beyond: BySign
    zero: BySign
    infinite: BySign
    wrap: _Wrap


class _End(NamedTuple):
    """One end of the range."""

    cap: int
    escape: int
    beyond: int
    infinite: int


def rounding_for(options: Options, working: DType, output: DType) -> Rounding:
    """For patterns of `working` that end up in `output`."""
    match fmt := family_of(options.fmt):
        case ListedFormat():
            # The table kernel reads only the mode and the random bits, so any format will do.
            unused = options._replace(fmt=Fixed(2), overflow="saturate")
            return rounding_for(unused, working, output)
        case Float() | Fixed() | Posit():
            return _by_dropping_bits(options, working, output)
        case _:
            assert_never(fmt)


@lru_cache(maxsize=256)  # a plan has four, and most are those of other plans
def _by_dropping_bits(options: Options, working: DType, output: DType) -> Rounding:
    fmt = options.fmt
    extent = extent_of(fmt)
    has_zero = not isinstance(fmt, Float) or fmt.zero
    signed_zero = isinstance(fmt, Float) and fmt.signed and fmt.specials not in ("fnuz", "p3109")

    lowest = ZERO if has_zero else output.floor(Dyadic(1, extent.smallest))
    underflow = working.pattern(lowest)

    positive = _end(options, working, output, negative=False)
    if isinstance(fmt, Float) and not fmt.signed:
        refused = underflow if options.overflow.startswith("saturate") else working.nan
        inward = options.rounding in ("toward_zero", "toward_positive")
        beyond = underflow if inward and _by_p3109(options) else refused
        negative = _End(cap=0, escape=int(has_zero), beyond=beyond, infinite=refused)
    else:
        negative = _end(options, working, output, negative=True)

    ordinary = [end.escape - 1 for end in (positive, negative) if end.escape != NEVER]
    wrap = _Wrap()
    if isinstance(fmt, Fixed) and options.overflow == "wrap":
        ordinary += map(working.pattern, extent.limits)
        base = extent.quantum + working.bias + working.man_bits
        wrap = _Wrap(base, (1 << fmt.width) - 1, fmt.signed << (fmt.width - 1))

    least_ordinary = 1
    if isinstance(fmt, Posit) and options.rounding in STOCHASTIC_MODES:
        # This many regimes each side of 1 leave room for all the exponent bits.
        reach = max(fmt.width - 2 - fmt.es, 0) << fmt.es
        least_ordinary = max(working.pattern(Dyadic(1, -reach)), 1)
        ordinary.append(working.pattern(Dyadic(1, reach)) - 1)

    normalizes = _normalizes(fmt, working)
    tiny = _tiny(options, working, lowest, normalizes)
    flushes = _flushes(fmt) and options.rounding in STOCHASTIC_MODES
    unused_bits = working.bits - options.random_bits
    return Rounding(
        isinstance(fmt, Posit),
        ROUNDING_MODES.index(options.rounding),
        normalizes,
        options.overflow == "wrap",
        flushes,
        _kept(fmt, working),
        tiny,
        unused_bits,
        -1 << unused_bits,
        BySign(positive.cap, negative.cap | working.sign),
        0 if signed_zero else working.sign,
        least_ordinary,
        -1 if normalizes or flushes else min([*ordinary, working.infinity - 1]),
        BySign(positive.escape, negative.escape),
        BySign(positive.beyond, negative.beyond),
        BySign(underflow, underflow | working.sign * signed_zero),
        BySign(positive.infinite, negative.infinite),
        wrap,
    )


def _shares_subnormals(fmt: Format, working: DType) -> bool:
    """Whether every pattern drops as many bits, subnormal or not, as float32's do for bfloat16."""
    return isinstance(fmt, Float) and fmt.subnormals is True and fmt.bias == working.bias


def _normalizes(fmt: Format, working: DType) -> bool:
    """Whether the working dtype's subnormals are so near the format's range that their exponents
    matter."""
    # On a grid, 32 random bits and a tie can see that far below the smallest value.
    reach = 0 if isinstance(fmt, Posit) else 35
    near = extent_of(fmt).smallest - reach < 1 - working.bias
    return near and not _shares_subnormals(fmt, working)


def _flushes(fmt: Format) -> bool:
    return isinstance(fmt, Float) and fmt.subnormals in ("flush", "flush_after")


def _by_p3109(options: Options) -> bool:
    """Whether its report says what lies past the range. Its finite unsigned formats are "fnuz"."""
    fmt = options.fmt
    if not (isinstance(fmt, Float) and fmt.zero and options.overflow == "standard"):
        return False
    return fmt.specials == "p3109" or (fmt.specials == "fnuz" and not fmt.signed)


def _tiny(options: Options, working: DType, lowest: Dyadic, normalizes: bool) -> _Tiny:
    fmt, mode = options.fmt, options.rounding
    if _shares_subnormals(fmt, working):
        return _Tiny(0, 0, 0, _last_to_underflow(mode, 0, 0, 0), 0)

    def power(exponent: int) -> int:
        return (exponent + working.bias) << working.man_bits

    # A normalized zero lies far below every other pattern.
    nothing = -(working.sign >> 1) if normalizes else 0
    exponent = max(extent_of(fmt).smallest, working.quantum)
    least_kept = smallest = power(exponent)
    last = _last_to_underflow(mode, nothing, power(exponent - 1), smallest)
    if isinstance(fmt, Float) and _flushes(fmt):
        last = BySign(smallest - 1, smallest - 1)
        if fmt.subnormals == "flush_after" and fmt.man_bits <= working.man_bits:
            # Only the last interval below the smallest normal can round up to it.
            step = 1 << (working.man_bits - fmt.man_bits)
            least_kept = smallest - step
            if step > 1:
                odd = fmt.man_bits > 0
                last = _last_to_underflow(mode, least_kept, smallest - step // 2, smallest, odd)
    return _Tiny(nothing, smallest, least_kept, last, smallest if lowest.steps else nothing)


def _last_to_underflow(mode: str, lo: int, half: int, hi: int, lo_is_odd: bool = False) -> BySign:
    """Of the patterns from lo up to hi, the last that a deterministic mode takes to lo."""
    return {
        "nearest_even": BySign(half - lo_is_odd, half - lo_is_odd),
        "nearest_away": BySign(half - 1, half - 1),
        "nearest_up": BySign(half - 1, half),
        "toward_positive": BySign(lo, hi - 1),
        "toward_negative": BySign(hi - 1, lo),
        "to_odd": BySign(hi - 1, hi - 1) if lo_is_odd else BySign(lo, lo),
    }.get(mode, BySign(hi - 1, hi - 1))


def _kept(fmt: Format, working: DType) -> _Kept:
    bits, man_bits = working.bits, working.man_bits
    if isinstance(fmt, Posit):
        # With no exponent bits left, the last bit ends the regime: 0 after ones, 1 after zeros.
        # Those two regimes, width - 3 and 2 - width, differ in parity, so one flip serves both.
        shift = man_bits + fmt.es
        return _Kept(
            bits - shift + fmt.width - 3, bits - shift, shift, (fmt.width - 3) % 2 << shift
        )
    quantum = extent_of(fmt).quantum
    # With the whole mantissa dropped, the exponent's last bit stands in for the code's. That is so
    # in every binade of a float with no mantissa bits, and otherwise in the binade of code 1.
    odd_binade = quantum
    if isinstance(fmt, Float) and fmt.man_bits == 0:
        odd_binade = 1 - fmt.bias
    least = max(man_bits - fmt.man_bits, 0) if isinstance(fmt, Float) else 0
    parity = (odd_binade + working.bias + 1) % 2 << man_bits
    base = 0 if _shares_subnormals(fmt, working) else quantum + working.bias + man_bits
    if isinstance(fmt, Float) and fmt.subnormals == "flush_after":
        base -= 1  # the binade below the smallest normal keeps its whole mantissa
    return _Kept(bits - base, bits - least, 0, parity)


def _end(options: Options, working: DType, output: DType, negative: bool) -> _End:
    fmt, rounding, overflow, _ = options
    limit = extent_of(fmt).limits[negative]
    # A limit that the output flushes to zero keeps one bit, and so its sign, until it is stored.
    cap = working.pattern(output.floor(output.max if overflow == "ignore" else limit))
    cap = max(cap, limit.steps > 0)
    sign = working.sign * negative
    end, infinity = cap | sign if cap else 0, working.infinity | sign
    has_infinity = isinstance(fmt, Float) and fmt.specials in ("ieee", "p3109")

    if isinstance(fmt, Posit) or overflow == "wrap":
        return _End(cap, NEVER, end, working.nan)
    if overflow == "ignore" or (overflow == "saturate_finite" and has_infinity):
        return _End(cap, NEVER, end, infinity)
    if overflow.startswith("saturate") or (overflow == "standard" and not has_infinity):
        return _End(cap, NEVER, end, end)
    beyond = infinity if has_infinity else working.nan
    inward = ["toward_zero", "toward_positive" if negative else "toward_negative"]
    if not (_by_p3109(options) and isinstance(fmt, Float) and fmt.signed):
        inward.append("to_odd")
    # No finite input lies past a limit that is at or above the working dtype's own.
    unreachable = working.pattern(limit) == working.infinity - 1
    escape = NEVER if rounding in inward or unreachable else working.pattern(limit) + 1
    return _End(cap, escape, beyond, beyond)
