"""Floats that flush, and P3109's rules for the ends of the range."""

import platform
from math import inf, nan

import numpy as np
import pytest
import torch

import qfast
import qref
from qref import Accumulator, Float

from ...support.both import coded, rounded
from ...support.helpers import assert_same_bits, normal

BEFORE, AFTER = (Float(4, 3, subnormals=kind) for kind in ("flush", "flush_after"))
TINY = 2.0**-6  # their smallest normal. With no limit on the exponent, 15/16 of it is a value


@pytest.mark.parametrize("rounding", qref.ROUNDING_MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whatever_is_below_the_smallest_normal_is_flushed(rounding, dtype):
    x = np.array([1, -1, 0.9999, -0.9999, 1e-30, -0.5] * 20) * TINY
    expected = [TINY, -TINY, 0.0, -0.0, 0.0, -0.0] * 20
    assert_same_bits(rounded(x, BEFORE, rounding, dtype, noise=2**32 - 1), expected)


@pytest.mark.parametrize(
    ("rounding", "first_up", "first_down"),
    [
        ("nearest_even", 62, 62),
        ("nearest_away", 62, 62),
        ("nearest_up", 62, 63),
        ("toward_positive", 61, 64),
        ("toward_negative", 64, 61),
        ("toward_zero", 64, 64),
        ("to_odd", 64, 64),
        ("stochastic", 63, 63),
    ],
)
def test_after_rounding_only_the_last_interval_can_survive(rounding, first_up, first_down):
    steps = np.arange(65)
    for dtype in (np.float32, np.float64):
        for sign, first in ((1, first_up), (-1, first_down)):
            got = rounded(sign * steps / 64 * TINY, AFTER, rounding, dtype, noise=2**30)
            assert_same_bits(
                got,
                sign * np.where(steps >= first, TINY, 0.0)
                if sign > 0
                else np.where(steps >= first, -TINY, [0.0, *[-0.0] * 64]),
            )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors flush before rounding")
def test_flush_after_is_what_x86_does():
    random = np.random.default_rng(0)
    a = random.uniform(-2, 2, 4000).astype(np.float32) * np.float32(2.0**-60)
    b = (2.0**-126 / a * (1 + random.integers(-3, 3, 4000) * 2.0**-24)).astype(np.float32)
    try:
        assert torch.set_flush_denormal(True)
        hardware = a * b
    finally:
        torch.set_flush_denormal(False)
    exact = a.astype(np.float64) * b
    assert_same_bits(rounded(exact, Float(8, 23, subnormals="flush_after")), hardware)
    assert (rounded(exact, Float(8, 23, subnormals="flush")) != hardware).any()


@pytest.mark.parametrize("man_bits", [3, 23, 50, 52])
def test_a_sum_just_below_the_smallest_normal(man_bits, backend):
    a = torch.tensor(
        [[1, -(2.0 ** -(man_bits + 3))], [1, -(2.0 ** -(man_bits + 1))]], dtype=torch.float64
    )
    b = torch.full((2,), TINY, dtype=torch.float64)
    for kind, expected in (("flush", [0, 0]), ("flush_after", [TINY, 0])):
        how = Accumulator(Float(4, man_bits, subnormals=kind))
        assert qfast.matmul(a, b, how).tolist() == expected
        assert qref.matmul(a.numpy(), b.numpy(), how).tolist() == expected


@pytest.mark.parametrize("fmt", [BEFORE, AFTER])
def test_they_keep_the_ordinary_codes(fmt):
    x = normal(50).tolist()
    assert coded([*x, TINY], fmt) == coded([*(v * (abs(v) > TINY) for v in x), TINY], "float(4,3)")
    for decode in (qref.decode, qfast.decode):
        assert_same_bits(decode(np.array([7, 0x81, 8]), fmt), [0.0, -0.0, TINY])
    assert qref.get_format(str(fmt)) == fmt != Float(4, 3, subnormals=False)
    assert fmt.values() == Float(4, 3, subnormals=False).values()


def test_bad_flushing_is_refused():
    with pytest.raises(TypeError, match="'flush' or 'flush_after'"):
        Float(4, 3, subnormals="ftz")
    with pytest.raises(ValueError, match="needs zero=True"):
        Float(4, 3, subnormals="flush", zero=False)


@pytest.mark.parametrize(
    ("name", "rounding", "overflow", "x", "expected"),
    [
        ("binary8p4se", "to_odd", "standard", [224, 230, -230, 1e9], [224, inf, -inf, inf]),
        ("binary8p4se", "to_odd", "saturate_finite", [230, inf], [224, inf]),
        ("binary8p4se", "toward_zero", "standard", [230, -1e9], [224, -224]),
        ("binary8p4sf", "to_odd", "standard", [1e9], [240]),
        ("binary8p4ue", "to_odd", "standard", [1e9, inf, -1], [53248, inf, nan]),
        ("binary8p4ue", "toward_zero", "standard", [-1, -1e30, -inf], [0, 0, nan]),
        ("binary8p4ue", "toward_positive", "standard", [-1, -inf], [0, nan]),
        ("binary8p4uf", "toward_zero", "standard", [-1, -inf], [0, nan]),
        ("binary8p4uf", "toward_positive", "standard", [-1], [0]),
        ("binary8p4ue", "toward_negative", "standard", [-1], [nan]),
        ("binary8p4ue", "nearest_even", "standard", [-1], [nan]),
        ("ue5m3", "toward_zero", "standard", [-1, 1e9], [nan, 114688]),
        ("e5m2", "to_odd", "standard", [1e9], [57344]),
    ],
)
def test_p3109_at_the_ends(name, rounding, overflow, x, expected):
    for dtype in (np.float32, np.float64):
        assert_same_bits(rounded(x * 70, name, rounding, dtype, overflow=overflow), expected * 70)


def test_ue5m3():
    assert qref.get_format("ue5m3") == Float(5, 3, specials="fn", signed=False)
