"""The arithmetic that works out which value an oracle gives where it is known to differ.

Each function takes a comparison and has an entry for every case. None looks at the oracle's answer.
"""

import numpy as np
from numpy.typing import NDArray

import qref
from qref import Float, Scaled

from ...expected.intervals import Floats
from ...expected.results import Comparison

Exponents = NDArray[np.int64]

LOWEST_SCALE = -127  # the exponent of the smallest e8m0


def fake_quantized(c: Comparison, code: Floats) -> Floats:
    """What a code that is first clamped to the format is worth, under the scale and zero point."""
    _, scale, zero_point = c.operands
    steps = np.clip(code, c.fmt.min, c.fmt.max) - zero_point
    return (steps * scale).astype(np.float32).astype(np.float64) + 0.0


def code_by_division(c: Comparison) -> Floats:
    x, scale, zero_point = (operand.astype(np.float32) for operand in c.operands)
    return (np.rint(x / scale) + zero_point).astype(np.float64)


def code_by_reciprocal(c: Comparison) -> Floats:
    """C leaves the cast of NaN or infinity to the processor, so NumPy's cast is asked here."""
    x, scale, zero_point = (operand.astype(np.float32) for operand in c.operands)
    return (np.rint(x * (1 / scale)) + zero_point).astype(np.int64).astype(np.float64)


def amax(c: Comparison) -> Floats:
    return c.operands[1]


def scale_exponent(c: Comparison) -> Exponents:
    """That of the right scale, under a power-of-two rule."""
    assert isinstance(c.fmt, Scaled)
    largest, rule = c.fmt.element.max, c.fmt.rule
    fraction, exponent = np.frexp(amax(c))
    top_fraction, top_exponent = np.frexp(largest)
    goes_up = {
        "floor": False,
        "ceil": fraction > 0.5,
        "even": fraction >= 1 - c.fmt.element.eps / 4,
        "rceil": fraction > top_fraction,
    }[rule]
    return np.clip(exponent - top_exponent + goes_up, LOWEST_SCALE, -LOWEST_SCALE)


def under_scale(c: Comparison, exponent: Exponents | int) -> Floats:
    """Each input's value in a block whose scale is 2^exponent."""
    assert isinstance(c.fmt, Scaled)
    quotients, places = np.unique(np.ldexp(c.x, -exponent).view(np.int64), return_inverse=True)
    elements = qref.quantize(quotients.view(np.float64), c.fmt.element, overflow="saturate")
    return np.ldexp(elements[places], exponent)


def under_rceil(c: Comparison, exponent: Exponents) -> Floats:
    """torchao's rceil leaves a block at the lowest scale unscaled, so that all of it vanishes."""
    return np.where(exponent <= LOWEST_SCALE, np.copysign(0, c.x), under_scale(c, exponent))


def nvfp4_scales(c: Comparison) -> tuple[np.float32, NDArray[np.float32]]:
    """torchao's tensor scale, and its scale for each input's block."""
    tensor = np.float32(amax(c).max()) / np.float32(6 * 448)
    wanted = np.clip(amax(c).astype(np.float32) / np.float32(6) / tensor, 2**-6, 448)
    distinct, places = np.unique(wanted, return_inverse=True)
    return tensor, qref.quantize(distinct, "e4m3")[places]


def nvfp4_of_nan(c: Comparison) -> Floats:
    """torchao's cast reads the NaN of 0 x infinity as 1.5. The processor chooses its sign."""
    tensor, block = nvfp4_scales(c)
    element = np.copysign(np.float32(1.5), np.zeros_like(block) * np.float32(np.inf))
    return (element * (tensor * block)).astype(np.float64)


def e8m0_with_ties_up(x: Floats) -> Floats:
    """Rounding by adding half a step to a float32's bits, which goes wrong in its subnormals."""
    fraction, exponent = np.frexp(x)
    power = np.ldexp(1.0, exponent - (fraction < 0.75))
    power = np.where(x > 2.0**LOWEST_SCALE, np.maximum(power, 2.0**-126), 2.0**LOWEST_SCALE)
    return np.where(np.isfinite(x) & (power <= 2.0**127), power, np.nan)


def unlimited_below(c: Comparison) -> Floats:
    """gfloat's rounding to an unsigned format, which sets no lower limit.

    It takes every input for a magnitude, so "toward zero" is downward for a negative one too.
    """
    fmt = c.fmt
    assert isinstance(fmt, Float)
    exponent = np.frexp(c.x)[1] - 1
    exponent = (np.maximum(exponent, 1 - fmt.bias) if fmt.zero else exponent) - fmt.man_bits
    steps = np.ldexp(c.x, -exponent)
    lo = np.floor(steps)
    v, draws = steps - lo, 2.0**c.random_bits
    odd = lo % 2 == 1 if fmt.man_bits else (lo != 0) & ((exponent + fmt.bias) % 2 == 1)
    noise = 0 if c.noise is None else c.noise
    goes_up = {
        "nearest_even": (v > 0.5) | ((v == 0.5) & odd),
        "nearest_away": v >= 0.5,
        "toward_positive": v > 0,
        "stochastic": v + noise / draws >= 1,
        "stochastic_b": v + (noise + 0.5) / draws >= 1,
        "stochastic_c": np.rint(v * draws) + noise >= draws,
    }.get(c.rounding, False)
    return np.ldexp(lo + goes_up, exponent) + 0.0


def truncated_fma(c: Comparison) -> Floats:
    """The exact result, cut to the bits of a float64."""
    a, b, addend = c.operands
    return qref.fma(a, b, addend, "float64", "toward_zero")


def posit_below(c: Comparison) -> Floats:
    """The neighbour of qref's answer that is nearer to zero."""
    codes = qref.encode(np.abs(c.expected), c.fmt).astype(np.int64)
    return np.copysign(qref.decode(np.maximum(codes - 1, 0), c.fmt), c.expected)
