"""Operands whose results lie where an exception flag changes, built back from those results."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import product

import numpy as np

import qref
from qref import Fixed, Float

from ..cases.inputs import Codes, generator_for

Numbers = list[Fraction]

ARITY = {"sqrt": 1, "add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3}
_RANDOM_ROWS = 16


def special_codes(fmt: Float | Fixed) -> list[int]:
    """Zeros, infinities, a quiet and a signalling NaN, one, and the ends of the range."""
    if isinstance(fmt, Fixed):
        return qref.encode([0, 1, fmt.min, fmt.max], fmt).tolist()
    values = [0.0, -0.0, np.inf, -np.inf, 1.0, -fmt.max, fmt.smallest_subnormal]
    infinity = qref.encode(np.inf, fmt)
    return [*qref.encode(values, fmt).tolist(), infinity + 1, infinity + (1 << fmt.man_bits - 1)]


def special_rows(fmt: Float, operation: str) -> Codes:
    """Every combination of the special operands."""
    return np.array(list(product(special_codes(fmt), repeat=ARITY[operation])), np.uint64)


def operation_rows(fmt: Float, operation: str, seed: int) -> Codes:
    """A row of codes for each hard result, and some that are drawn from all codes."""
    random = generator_for(seed, fmt, operation, "edges")
    built = [_operands(fmt, operation, result, random) for result in _hard_results(fmt, random)]
    anywhere = random.integers(0, 1 << fmt.bits, (_RANDOM_ROWS, ARITY[operation]), np.uint64)
    return np.vstack([_codes(built, fmt), anywhere])


def conversion_rows(source: Float | Fixed, target: Float | Fixed, seed: int) -> Codes:
    """The codes of `source` nearest to the hard results of `target`, and their neighbours."""
    random = generator_for(seed, source, target, "edges")
    nearest = _codes([list(_hard_results(target, random))], source).ravel().tolist()
    codes = [(code + step) % (1 << source.bits) for code in nearest for step in (-1, 0, 1)]
    codes += special_codes(source)
    codes += random.integers(0, 1 << source.bits, _RANDOM_ROWS, np.uint64).tolist()
    return np.unique(np.array(codes, np.uint64))[:, None]


def _codes(rows: list[Numbers], fmt: Float | Fixed) -> Codes:
    return qref.encode(np.array(rows, object), fmt, overflow="saturate").astype(np.uint64)


def _hard_results(fmt: Float | Fixed, random: np.random.Generator) -> Iterator[Fraction]:
    if isinstance(fmt, Fixed):
        ends = (int(fmt.min), int(fmt.max), 0, *random.integers(2, 1 << 20, 2).tolist())
        yield from (end + Fraction(quarters, 4) for end in ends for quarters in range(-4, 5))
        return
    eps, normal = Fraction(fmt.eps), Fraction(fmt.smallest_normal)
    top_step = Fraction(fmt.max) / (2 - eps) * eps
    # Tininess before and after rounding differ only within half a step below the smallest normal.
    results = [normal * (1 - eps * eighths / 8) for eighths in (*range(-1, 10), *range(1, 6))]
    results += [Fraction(fmt.max) + top_step * quarters / 4 for quarters in range(-2, 6)]
    results += [normal * eps * quarters / 4 for quarters in (1, 2, 3, 4, 6)]
    # Values, and the ties between them, in binades that an integer can reach too.
    results += [
        (_significand(fmt, random) + eps * halves / 2)
        * 2 ** int(random.integers(min(fmt.bias, 31)))
        for halves in (0, 0, 1, 1, 1, 1)
    ]
    yield from (sign * result for result in results for sign in (1, -1))


def _significand(fmt: Float, random: np.random.Generator) -> Fraction:
    """From 1 up to 2. Half of them are short, so that some products and quotients are exact."""
    bits = fmt.man_bits if random.integers(2) else 2
    return 1 + Fraction(int(random.integers(1 << bits)), 1 << bits)


def _operands(fmt: Float, operation: str, result: Fraction, random: np.random.Generator) -> Numbers:
    """One operand is drawn, and the last is solved for. Rounding it moves the result a little."""

    def held(x: Fraction) -> Fraction:
        return Fraction(qref.quantize(x, fmt, overflow="saturate"))

    # A factor that takes the result toward 1 leaves the other operand within the range.
    outward = Fraction(2) ** (fmt.bias // 2 * (1 if abs(result) > 1 else -1))
    factor = _significand(fmt, random) * outward
    # A term of a sum is any share of the result, or just the bits that rounding would drop.
    part = result * _significand(fmt, random) / 2 ** int(random.integers(fmt.man_bits + 3))
    if random.integers(2):
        part = result - held(result) or part
    match operation:
        case "sqrt":
            return [result * result if 1 <= abs(result) < outward else result]
        case "add":
            return [held(part), result - held(part)]
        case "sub":
            return [held(part), held(part) - result]
        case "mul":
            return [factor, result / factor]
        case "div":
            return [result * held(1 / factor), held(1 / factor)]
    other = held(part / factor)
    return [factor, other, result - factor * other]
