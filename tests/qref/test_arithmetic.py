"""Corners of the operations. The conformance run compares their ordinary results with oracles."""

import math
from fractions import Fraction

import mpmath
import pytest

import qref

from ..support.helpers import assert_same_bits

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("operation", "operands", "expected"),
    [
        ("add", (1, -1), 0.0),
        ("add", (-0.0, -0.0), -0.0),
        ("add", (INF, -INF), NAN),
        ("sub", (-0.0, 0.0), -0.0),
        ("sub", (1, INF), -INF),
        ("mul", (-0.0, 3), -0.0),
        ("mul", (0, INF), NAN),
        ("div", (-1, 0), -INF),
        ("div", (0, 0), NAN),
        ("div", (INF, INF), NAN),
        ("div", (1, -INF), -0.0),
        ("div", (1, 3), 0.333251953125),
        ("fma", (1 + 2**-10, 1 - 2**-10, -1), -(2**-20)),
        ("fma", (0, INF, 1), NAN),
        ("dot", ([65504, 2**-24, -65504], [65504, 1, 65504]), 2**-24),
        ("dot", ([], []), 0.0),
        ("sqrt", (-0.0,), -0.0),
        ("sqrt", (-1,), NAN),
        ("sqrt", (2,), 1.4140625),
        ("exp", (-INF,), 0.0),
        ("exp", (1e300,), INF),
        ("exp", (1,), 2.71875),
        ("log", (0,), -INF),
        ("log", (1,), 0.0),
        ("log", (-1,), NAN),
        ("tanh", (-0.0,), -0.0),
        ("tanh", (-INF,), -1),
        ("tanh", (NAN,), NAN),
    ],
)
def test_float16(operation, operands, expected):
    assert_same_bits(getattr(qref, operation)(*operands, "float16"), expected)


def test_cancelling_while_rounding_down_gives_negative_zero():
    assert_same_bits(qref.sub(1, 1, "float16", "toward_negative"), -0.0)


def test_directed_modes_see_the_smallest_inexactness():
    below_one = math.nextafter(1, 0)
    assert qref.tanh(1e300, "float64", "toward_zero") == below_one
    assert qref.tanh(500, "float64", "toward_zero") == below_one
    assert qref.tanh(1e-300, "float64", "toward_zero") == math.nextafter(1e-300, 0)
    assert qref.exp(-5e-324, "float64", "toward_zero") == below_one
    assert qref.exp(-1e300, "float64", "toward_positive") == 5e-324
    assert qref.exp(1e300, "e5m2", "toward_zero") == 57344
    assert qref.log(1 + Fraction(1, 3 * 10**60), "e8m0", "toward_zero") == 2**-127


def test_exact_results_do_not_move():
    for rounding in qref.ROUNDING_MODES:
        assert qref.sqrt(Fraction(9, 4), "e4m3", rounding, noise=2**32 - 1) == 1.5
        assert qref.exp(0, "posit8", rounding, noise=2**32 - 1) == 1


def test_a_rational_root_can_be_a_tie():
    assert qref.sqrt(6.25, "int8") == 2
    assert qref.sqrt(6.25, "int8", "nearest_away") == 3


def test_posits_saturate_and_give_nar():
    assert qref.exp([1e9, -1e9], "posit8").tolist() == [2**24, 2**-24]
    assert_same_bits([qref.div(1, 0, "posit8"), qref.div(1, INF, "posit8")], [NAN, NAN])
    assert_same_bits(qref.log(0, "posit8"), NAN)


def test_fixed_point_wraps_the_exact_result():
    assert qref.mul(100, 100, "int8", overflow="wrap") == 16
    with mpmath.workprec(4000):
        expected = int(mpmath.nint(mpmath.exp(2000))) % 256
    assert qref.exp(2000, "uint8", overflow="wrap") == expected
    with pytest.raises(ValueError, match="up to 65536"):
        qref.exp(1e300, "uint8", overflow="wrap")


def test_an_irrational_result_has_an_exact_threshold():
    k = math.isqrt(2 << 64) - (1 << 32)  # the first 32 bits of sqrt(2)'s fraction
    got = qref.sqrt([2, 2], "int8", "stochastic", noise=[2**32 - k - 1, 2**32 - k])
    assert got.tolist() == [1, 2]


def test_arrays_broadcast():
    assert qref.add([[1], [2]], [10, 20], "int8").tolist() == [[11, 21], [12, 22]]
    with pytest.raises(ValueError, match="one length"):
        qref.dot([1, 2], [1], "int8")


def test_mpmath_precision_has_no_say():
    with mpmath.workprec(5):
        assert qref.log(2, "float64") == 0.6931471805599453
