"""The formats that some results may be values of, and those that are nearly a given one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from qref import Fixed, Float, Format, Posit, Takum, get_format

from ..operands import Matrix, exponent_of

Made = TypeVar("Made")

USUAL = tuple(map(get_format, ("float32", "float16", "bfloat16", "tf32", "float64")))
_SPECIALS = ("ieee", "fn", "none", "fnuz", "p3109")
_SUBNORMALS = (True, "flush", "flush_after", False)


def valid(make: Callable[..., Made], *arguments: Any, **options: Any) -> list[Made]:
    """What `make` gives, or nothing for parameters that do not go together."""
    try:
        return [make(*arguments, **options)]
    except ValueError:
        return []


def formats_holding(results: Matrix) -> list[Format]:
    """Read from the results' widest significand and their ends. The likeliest is first."""
    sizes = np.abs(results[np.isfinite(results) & (results != 0)]).astype(np.float64)
    if not sizes.size:
        return []
    fraction, exponent = np.frexp(sizes)
    steps = np.ldexp(fraction, 53).astype(np.int64)
    last_bits = exponent - 54 + np.frexp(steps & -steps)[1]
    bits, quantum = int((exponent - 1 - last_bits).max()), int(last_bits.min())
    least, top = exponent_of(sizes.min()), exponent_of(sizes.max())
    found: list[Format] = []
    if top - quantum > bits or np.isinf(results).any():
        found += _floats(bits, quantum, least, top)
    if top - quantum < 53:
        for more, signed in product((1, 2), (True, False)):
            found += valid(Fixed, top - quantum + more, -quantum, signed=signed)
    if not np.isinf(results).any():
        for es in range(5):
            widths = {bits + 3 + es, (top >> es) + 2, *([32] if bits == 23 else [])}
            posits = [fmt for width in widths for fmt in valid(Posit, width, es)]
            found += [fmt for fmt in posits if min(exponent_of(fmt.max), 127) == top]
        found += valid(Takum, bits + 5) if top == 127 else []
    found += [fmt for fmt in map(get_format, ("hif8", "nf4")) if exponent_of(fmt.max) == top]
    return list(dict.fromkeys([*found, *_floats(bits, quantum, least, top)]))


def _floats(bits: int, quantum: int, least: int, top: int) -> Iterator[Float]:
    lowest = [(quantum + bits, True)] if least == quantum else [(least, "flush")]
    for (normal, subnormals), specials in product(lowest, _SPECIALS):
        fields = top - normal + 1 + (specials == "ieee")
        options = {"bias": 1 - normal, "specials": specials, "subnormals": subnormals}
        for fmt in valid(Float, max(fields, 1).bit_length(), bits, **options):
            if exponent_of(fmt.max) == top:
                yield fmt
    # A later rounding may hide some of the precision, but not the ends of the range.
    for exp_bits in range(2, 9):
        normal = 2 - (1 << exp_bits - 1)
        if least == normal:
            yield from valid(Float, exp_bits, bits, subnormals="flush")
        elif top == 1 - normal or normal - 23 <= quantum <= normal - bits:
            yield from valid(Float, exp_bits, normal - quantum)
    # An end that the results did not reach says only that the range is wider.
    needed = max(top, -least - bits, 1).bit_length() + 1
    for exp_bits in dict.fromkeys((needed, 8, 11)):
        yield from valid(Float, exp_bits, bits)


def nearly(fmt: Format, far: bool = False) -> list[Format]:
    """With one parameter changed: by a step, or if `far`, by any that is likely."""
    changes: list[dict[str, Any]] = []
    steps = (-1, 1, -2, 2, -3, 3, -4, 4) if far else (-1, 1)
    if isinstance(fmt, Float):
        changes += [{"subnormals": each} for each in _SUBNORMALS]
        changes += [{"specials": each} for each in _SPECIALS]
        widths = range(53) if far else (fmt.man_bits - 1, fmt.man_bits + 1)
        changes += [{"man_bits": each} for each in widths]
        changes += [{"bias": fmt.bias + step} for step in steps]
        for bits in range(2, 12) if far else (fmt.exp_bits - 1, fmt.exp_bits + 1):
            more = (1 << bits) - (1 << fmt.exp_bits)
            changes += [{"exp_bits": bits, "bias": fmt.bias + n} for n in (more // 2, 0, more)]
        if far:  # these move the top of the range and leave the bottom, or the other way
            changes += [
                {"specials": each, "bias": fmt.bias + step}
                for each, step in product(_SPECIALS, (-1, 1))
            ]
            changes += [{"signed": not fmt.signed}, {"zero": not fmt.zero}]
    elif isinstance(fmt, Fixed):
        changes += [{"symmetric": not fmt.symmetric}]
        changes += [{"signed": not fmt.signed, "width": fmt.width + n} for n in (-1, 0, 1)]
        changes += [{"width": fmt.width + step} for step in steps]
        changes += [{"width": fmt.width + n, "frac_bits": fmt.frac_bits + n} for n in steps]
    elif isinstance(fmt, Posit):
        changes += [{"width": fmt.width + step} for step in steps]
        changes += [{"es": es} for es in range(5)]
    elif isinstance(fmt, Takum):
        changes += [{"width": fmt.width + step} for step in steps]
    return [each for change in changes for each in valid(replace, fmt, **change) if each != fmt]
