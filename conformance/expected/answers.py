"""qref's answers for a subject's inputs, with the elements and scales that lie behind them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Format, ListedFormat, Scaled
from qref._core.exact import Exact, exact
from qref._formats import error_bits
from qref._rounding.precision import Precision
from qref._scale_rules.base import Block, BlockScale, DefinedRule
from qref._scale_rules.minmax import MinMax

from .intervals import Floats
from .reference import Integers, Reference, same_bits, stored

_FLOAT32 = Precision("float32")
_LARGEST = float(_FLOAT32.largest)
_AUDITED_EVERY = 256  # blocks. qref is too slow for longer blocks than this, which are not audited
_FAR = 2.0**1023  # a quotient that overflows counts as this, so that even a posit saturates


class Answers(NamedTuple):
    """The arrays are flat for an unscaled format. A scaled format's have a block in each row."""

    fmt: Format
    overflow: str
    x: Floats
    quotients: Floats  # what the element format rounds
    elements: Floats  # what it rounds them to
    values: Floats  # before they are stored in a dtype
    scales: Floats | None = None  # a column of values of the scale format
    units: Floats | None = None  # a column: what an element of 1 is worth
    tensor_scale: float | None = None
    zero_points: Floats | None = None  # a column of elements. The quotients include them

    @property
    def element_format(self) -> Format:
        return self.fmt.element if isinstance(self.fmt, Scaled) else self.fmt

    def stored(self, values: Floats, dtype: torch.dtype) -> Floats:
        overflow = "ignore" if isinstance(self.fmt, Scaled) else self.overflow
        return stored(values, self.fmt, overflow, dtype)


def unscaled_answers(fmt: Format, overflow: str, x: Floats, values: Floats) -> Answers:
    return Answers(fmt, overflow, x, x, values, values)


def block_answers(
    fmt: Scaled,
    x: Floats,
    rounding: str,
    bits: int = 32,
    noise: Integers | None = None,
    chosen: list[BlockScale] | None = None,
    tensor_scale: float | None = None,
) -> Answers:
    """For one tensor of float32 or narrower inputs. qref works out each block's scale.

    Where scaling rounds, NumPy does the rule's float32 operations, with qref's factors. A few
    blocks are audited against `qref.quantize`. `chosen` may give what `block_scales` would.
    """
    chosen = chosen or block_scales(fmt, x, tensor_scale)
    answers, rule = _under(fmt, x, chosen, rounding, bits, noise), fmt._rule
    assert isinstance(rule, DefinedRule)
    if outer := _given(tensor_scale) or rule._tensor_scale(_tensor_amax(x), fmt, _FLOAT32):
        answers = answers._replace(tensor_scale=float(outer))
    largest = np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max(1).argmax()  # for the tensor scale
    rows = [largest, *range(1, len(x), _AUDITED_EVERY)] if x.shape[1] <= _AUDITED_EVERY else []
    if rows:
        options: dict[str, Any] = {"random_bits": bits, "tensor_scale": tensor_scale}
        options |= {"noise": None if noise is None else noise[rows], "dtype": "float64"}
        expected = qref.quantize(x[rows].astype(np.float32), fmt._by_lines, rounding, **options)
        if not same_bits(expected, answers.values[rows]).all():
            raise AssertionError(f"the answers worked out for {fmt} are not qref's")
    return answers


def _under(
    fmt: Scaled,
    x: Floats,
    chosen: list[BlockScale],
    rounding: str,
    bits: int = 32,
    noise: Integers | None = None,
) -> Answers:
    """`chosen` has a scale for each finite row."""
    rule, whole = fmt._rule, np.flatnonzero(np.isfinite(x).all(1))

    def column(of: Callable[[BlockScale], Any], otherwise: float = np.nan) -> Floats:
        numbers = np.full((len(x), 1), otherwise)
        numbers[whole, 0] = [float(of(scale)) for scale in chosen]
        return numbers

    scales = column(lambda scale: scale.scale)
    if rule._is_exact:
        return under_scales(fmt, x, scales, rounding, bits, noise)

    one = min(2.0 ** (math.frexp(fmt.max)[1] - 1), 1.0)  # the element may not reach 1
    narrow: NDArray[Any]
    if rule._has_tensor_scale:
        narrow = x.astype(np.float32) * column(lambda s: s.divide(exact(1))).astype(np.float32)
        units = column(lambda scale: scale.multiply(exact(one))) / one
    else:
        narrow, units = x.astype(np.float32) / scales.astype(np.float32), scales
    np.copyto(narrow, x, where=(x == 0) & ~np.isnan(scales))  # even if the factor is infinite
    zero_points = column(lambda scale: scale.zero_point, 0.0) if rule._has_zero_point else None
    if zero_points is not None:
        narrow += zero_points.astype(np.float32)
    quotients = narrow.astype(np.float64).clip(-_FAR, _FAR)
    elements = rounded(fmt.element, quotients, rounding, "saturate", bits, noise)
    held = stored(elements, fmt.element, "saturate", torch.float32)
    values = _in_float32((held if zero_points is None else held - zero_points) * units)
    values *= x.any(1, keepdims=True)
    # A scale was held in float32, which may have cut a value of a wider scale format.
    scales = rounded(fmt.scale, scales, "nearest_even", "standard")
    return Answers(
        fmt, "standard", x, quotients, elements, values, scales, units, None, zero_points
    )


def _in_float32(x: Floats) -> Floats:
    return x.clip(-_LARGEST, _LARGEST).astype(np.float32).astype(np.float64)


def _tensor_amax(x: Floats) -> Exact:
    return exact(float(np.abs(x[np.isfinite(x)]).max(initial=0)))


def _given(tensor_scale: float | None) -> Exact | None:
    return None if tensor_scale is None else _FLOAT32.number(exact(tensor_scale))


def block_scales(fmt: Scaled, x: Floats, tensor_scale: float | None = None) -> list[BlockScale]:
    """Those of the finite rows of one tensor."""
    rule, outer = fmt._rule, (_tensor_amax(x), _given(tensor_scale))
    assert isinstance(rule, DefinedRule)
    x = x[np.isfinite(x).all(1)]
    read = np.column_stack([x.min(1), x.max(1)]) if type(rule) is MinMax else x
    blocks = [
        Block(_ExactNumbers(row), exact(amax), *outer)
        for row, amax in zip(read, np.abs(x).max(1).tolist(), strict=True)
    ]
    tried = [
        [rule._apply(block._replace(multiplier=m), fmt, _FLOAT32) for block in blocks]
        for m in map(exact, fmt.search or [1])
    ]
    if len(tried) == 1 or not blocks:
        return tried[0]
    errors = [_squared_errors(x, _under(fmt, x, each, "nearest_even").values) for each in tried]
    return [tried[best][row] for row, best in enumerate(np.argmin(errors, 0))]


def _squared_errors(x: Floats, values: Floats) -> Integers:
    """Each row's, in the whole units in which a search counts them."""
    amax = np.abs(x).max(1, keepdims=True)
    exponent = np.maximum(np.frexp(amax)[1] - 1, _FLOAT32.least_exponent)
    errors = (x - _in_float32(values)).astype(np.float32).astype(np.float64)
    relative = np.minimum(np.ldexp(np.abs(errors), 1 - exponent), 4)
    return np.rint(np.ldexp(relative**2, error_bits(x.shape[1]))).astype(np.int64).sum(1)


class _ExactNumbers(Sequence[Exact]):
    """Converts on demand, since most rules read nothing but amax."""

    def __init__(self, numbers: Floats) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index].tolist()
        return list(map(exact, found)) if isinstance(index, slice) else exact(found)


def under_scales(
    fmt: Scaled,
    x: Floats,
    scales: Floats,
    rounding: str,
    bits: int = 32,
    noise: Integers | None = None,
) -> Answers:
    """For a column of powers of two, by which float64 divides and multiplies exactly."""
    quotients = (x / scales).clip(-_FAR, _FAR)
    # All that underflows is far below the least element, where any tiny number rounds alike.
    lost = (quotients == 0) & (x != 0)
    quotients[lost] = np.copysign(2.0**-1074, x[lost])
    elements = rounded(fmt.element, quotients, rounding, "saturate", bits, noise)
    values = elements * scales * x.any(1, keepdims=True)  # zeros stay zeros, whatever the element
    return Answers(fmt, "standard", x, quotients, elements, values, scales, scales)


def rounded(
    fmt: Format,
    x: Floats,
    rounding: str,
    overflow: str,
    bits: int = 32,
    noise: Integers | None = None,
) -> Floats:
    """What `qref.quantize` gives for an unscaled format. Only a stochastic mode takes `noise`."""
    flat, draws = x.ravel(), None if noise is None else noise.ravel()
    if not flat.size:
        return x
    if not isinstance(fmt, ListedFormat):
        reference = Reference(fmt, flat, far=overflow in ("wrap", "ignore"))
        results = reference.results(slice(None), rounding, overflow, torch.float64, bits, draws)
        return results.reshape(x.shape)
    ask = partial(qref.quantize, fmt=fmt, rounding=rounding, overflow=overflow, random_bits=bits)
    if draws is None:
        patterns, which = np.unique(flat.view(np.int64), return_inverse=True)
        results = _by_bisection(ask, patterns.view(np.float64))
    else:
        pairs, which = np.unique([flat.view(np.int64), draws], axis=1, return_inverse=True)
        results = ask(pairs[0].copy().view(np.float64), noise=pairs[1])
    return results[which.ravel()].reshape(x.shape)


def _by_bisection(ask: Callable[[Floats], Floats], x: Floats) -> Floats:
    """`x` is in order of sign and magnitude. Rounding is monotonic, so where two finite inputs of
    one sign have the same result, so has every input between them."""
    results = np.empty_like(x)
    group = 2 * np.signbit(x) + np.isfinite(x)
    edges = np.flatnonzero(group[1:] != group[:-1])
    specials = np.flatnonzero(~np.isfinite(x) | (x == 0))
    asked = wanted = np.unique(np.concatenate([[0, len(x) - 1], edges, edges + 1, specials]))
    while len(wanted):
        results[wanted] = ask(x[wanted])
        asked = np.union1d(asked, wanted)
        low, high = asked[:-1], asked[1:]
        wanted = ((low + high) // 2)[(high > low + 1) & ~same_bits(results[low], results[high])]
    return np.repeat(results[asked], np.diff(asked, append=len(x)))
