"""Unscaled formats, on float64 tensors."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qfast._backends.call import NO_EXTRAS
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import FLOAT64, DType
from qfast._plan.rounding import Options, rounding_for
from qfast._plan.tables import search_for
from qref._formats import Fixed, Float, ListedFormat, Posit, family_of

Floats = NDArray[np.float64]

# The binades that have entries in the tables. Every float32, and every quotient of two, lies
# inside.
LOWEST, HIGHEST = -320, 320


def constant(values: Any, like: Tensor) -> Tensor:
    """A Python float might pass through float32 on its way into the graph."""
    return torch.tensor(np.asarray(values).tolist(), dtype=like.dtype, device=like.device)


def either(condition: Tensor, if_true: float, if_false: float, like: Tensor) -> Tensor:
    """The TorchScript exporter would narrow a `Where` of two constants to float32."""
    return constant([if_false, if_true], like)[condition.long()]


def powers(like: Tensor) -> Tensor:
    return constant(np.ldexp(1.0, np.arange(LOWEST, HIGHEST + 2)), like)


def binade(a: Tensor) -> Tensor:
    """floor(log2 a) - LOWEST, within the tables. `Log` is only nearly right, so it is checked."""
    a = torch.where(a >= constant(2.0**LOWEST, a), a, constant(2.0**LOWEST, a))
    a = torch.minimum(a, constant(2.0**HIGHEST, a))
    nearest = torch.floor(a.log() * constant(1 / math.log(2), a) + constant(0.5 - LOWEST, a)).long()
    return nearest - (a < powers(a)[nearest]).long()


def probe(options: Options, values: Any, held: DType = FLOAT64, **changes: Any) -> Floats:
    """What the kernels give. Another thread is out of sight of the exporter's tracing."""

    def run() -> Floats:
        x = torch.from_numpy(np.array(values, np.float64))
        dtype = getattr(torch, held.name)
        call = prepare(*options._replace(**changes), x.dtype, dtype)
        return call.round(x, dtype, NO_EXTRAS).double().numpy()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def round_elements(x: Tensor, options: Options, held: DType) -> Tensor:
    """The results still need a cast to `held`, which cannot take them past a limit."""
    match fmt := family_of(options.fmt):
        case ListedFormat():
            return _round_to_table(x, options, held)
        case Float() | Fixed() | Posit():
            negative = is_negative(x)
            return finish(x, round_magnitude(x.abs(), negative, options), negative, options, held)
        case _:
            assert_never(fmt)


def is_negative(x: Tensor) -> Tensor:
    return (x < constant(0, x)) | (constant(1, x) / x < constant(0, x))


def round_magnitude(a: Tensor, negative: Tensor, options: Options) -> Tensor:
    """As if the range had no end. In each binade, neighbours are evenly spaced."""
    is_posit = isinstance(options.fmt, Posit)
    unbounded = options._replace(overflow="saturate" if is_posit else "ignore")
    start = np.nextafter(np.ldexp(1.0, np.arange(LOWEST, HIGHEST + 1)), np.inf)
    first, second, odd = (
        probe(unbounded, start, rounding=mode)
        for mode in ("toward_zero", "toward_positive", "to_odd")
    )
    with np.errstate(all="ignore"):
        # Where a posit drops exponent bits, the boundary is the geometric mean.
        boundary = np.where(
            is_posit & (second > 2 * first), np.sqrt(first) * np.sqrt(second), (first + second) / 2
        )
    fixed = first == second  # past an end, or finer than float64
    step = np.where(fixed, 1, second - first)

    index = binade(a)
    base, unit = constant(first, a)[index], constant(step, a)[index]
    count = torch.floor((a - base) / unit)
    lo = base + count * unit
    rest, half = a - lo, constant(boundary - first, a)[index]
    parity = count + constant(odd == first, a)[index]
    is_odd = torch.floor(parity / constant(2, a)) * constant(2, a) != parity
    ties: dict[str, Callable[[], Tensor]] = {
        "nearest_even": lambda: (rest > half) | ((rest == half) & is_odd),
        "nearest_away": lambda: rest >= half,
        "nearest_up": lambda: (rest > half) | ((rest == half) & ~negative),
        "toward_zero": lambda: rest < constant(0, a),
        "toward_positive": lambda: ~negative,
        "toward_negative": lambda: negative,
        "to_odd": lambda: ~is_odd,
    }
    rounded = torch.where(ties[options.rounding]() & (rest > constant(0, a)), lo + unit, lo)
    settled = torch.where(constant(first == start, a)[index] > constant(0, a), a, base)
    rounded = torch.where(constant(fixed, a)[index] > constant(0, a), settled, rounded)
    if isinstance(options.fmt, Float) and options.fmt.subnormals == "flush_after":
        rounded = _flushed(a, negative, rounded, options)
    return torch.where(a == constant(0, a), a, rounded)


def _flushed(a: Tensor, negative: Tensor, rounded: Tensor, options: Options) -> Tensor:
    """In the binade below the smallest normal, only the last interval can round up."""
    tiny = rounding_for(options, FLOAT64, FLOAT64).tiny
    patterns = np.clip([tiny.smallest, *tiny.last_to_underflow], 0, FLOAT64.infinity)
    smallest, positive, of_negative = patterns.view(np.float64)
    goes_up = a > either(negative, of_negative, positive, a)
    return torch.where(a < constant(smallest, a), either(goes_up, smallest, 0, a), rounded)


def finish(x: Tensor, rounded: Tensor, negative: Tensor, options: Options, held: DType) -> Tensor:
    """The ends of the range and the sign. `x` says what was zero, infinite or NaN."""
    fmt = options.fmt

    def by_sign(magnitudes: Any) -> Tensor:
        return either(negative, abs(magnitudes[1]), abs(magnitudes[0]), x)

    def at(magnitude: float, **changes: Any) -> Tensor:
        return by_sign(probe(options, [magnitude, -magnitude], held, **changes))

    far, unsigned = np.finfo(np.float64).max, isinstance(fmt, Float) and not fmt.signed
    bounded = options.overflow != "ignore"
    result = torch.minimum(
        rounded,
        at(far, overflow="saturate") if bounded else by_sign([probe(options, far, held)] * 2),
    )
    if bounded or unsigned:
        limits = [fmt.max if bounded else np.inf, 0 if unsigned else fmt.min]
        result = torch.where(rounded > by_sign(limits), at(far), result)
    result = torch.where(x == constant(0, x), at(0.0), result)
    result = torch.where(x.abs() == constant(np.inf, x), at(np.inf), result)
    result = torch.where(x == x, result, constant(np.nan, x))
    if unsigned:
        return result
    if not fmt.has_negative_zero:
        negative = negative & (result != constant(0, x))
    # Runtimes lose the sign of a zero in `Where`, so it comes last.
    return result * either(negative, -1, 1, x)


def _round_to_table(x: Tensor, options: Options, held: DType) -> Tensor:
    search = search_for(options, FLOAT64, held)
    assert search
    keys = search.thresholds
    thresholds = (keys ^ (keys >> 63 & (FLOAT64.sign - 1))).view(np.float64)
    # The two zeros are told apart, as the least magnitudes of their signs.
    least = 2.0**-1000
    thresholds = np.where(np.abs(thresholds) < least, np.copysign(least, thresholds), thresholds)
    thresholds = np.where(
        keys == -2, -2 * least, np.nan_to_num(thresholds, nan=np.inf, posinf=np.inf)
    )
    zero = either(is_negative(x), -least, least, x)
    key, index = torch.where(x == constant(0, x), zero, x), (x != x).long() * 0
    for level in reversed(range(search.levels)):
        index = index + (key > constant(thresholds, x)[index + ((1 << level) - 1)]).long() * (
            1 << level
        )
    values = search.results.view(np.float64)
    result = torch.where(x == x, constant(np.abs(values), x)[index], constant(np.nan, x))
    return result * constant(np.copysign(1, values), x)[index]
