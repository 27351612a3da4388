"""Input that would take minutes gets an answer at once, or a refusal that states the limit."""

from decimal import Decimal
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import qref

TINY = Fraction(1, 2**100_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("table([1 2 3])", "need a comma"),
        ("table([1.5\n.5])", "need a comma"),
        ("codebook([0, 1\t2])", "need a comma"),
        ("float(4,1 0)", "need a comma"),
        ("codebook([0,1e999])", "past the largest"),
        ("table([" + "fixed(2)," * 400_000 + "1])", "64 brackets"),
        ("table([" + "1," * 1_000_000 + "1])", "too many items"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_text(text, message):
    with pytest.raises(ValueError, match=message):
        qref.get_format(text)


def test_other_spaces_do_not_matter():
    assert qref.get_format(" table ( [ - 1 , 2 ] ) ") == qref.Table([-1, 2])
    assert qref.get_format("posit 8") == qref.Posit(8)
    assert qref.get_format("fixed(8,-0)") == qref.Fixed(8)


@pytest.mark.parametrize("text", ["1e-100000000", "1e100000000", "1." + "1" * 200_000], ids=len)
def test_a_huge_decimal_is_refused(text):
    with pytest.raises(ValueError, match="100,000"):
        qref.quantize(Decimal(text), "e4m3")


def test_other_decimals_are_exact():
    assert qref.quantize(Decimal("1e-400"), "e4m3", "toward_positive") == 2.0**-9
    assert qref.quantize(Decimal("1e400"), "e5m2", "toward_zero") == 57344
    assert qref.quantize(Decimal("0e-100000000"), "e4m3") == 0


@pytest.mark.parametrize(
    ("function", "x", "down", "up"),
    [
        (qref.log, 1 + TINY, 0, 5e-324),
        (qref.log, 1 - TINY, -5e-324, 0),
        (qref.exp, TINY, 1, 1 + 2.0**-52),
        (qref.exp, -TINY, 1 - 2.0**-53, 1),
        (qref.tanh, -TINY, -5e-324, 0),
        (qref.sqrt, 1 + TINY, 1, 1 + 2.0**-52),
    ],
    ids=range(6),
)
def test_a_result_that_is_very_near_a_value(function, x, down, up):
    assert function(x, "float64", "toward_negative") == down
    assert function(x, "float64", "toward_positive") == up


def test_a_result_that_is_too_near_to_tell_is_refused():
    with mpmath.workprec(40_000):
        nearly_e = +mpmath.e
    with pytest.raises(ValueError, match="16384 bits"):
        qref.log(nearly_e, "float32", "toward_zero")


def test_a_masked_value_never_reaches_another_result():
    x = np.ma.array([1.0, 1e9], mask=[False, True])
    for call in (
        lambda: qref.quantize(x, "mxfp4"),
        lambda: qref.quantize(np.ones(2), "int8", scale=x),
        lambda: qref.dot(x, x.data, "float32"),
        lambda: qref.matmul(x.data, x, qref.Accumulator("float32")),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()
    assert qref.quantize(x.filled(0), "mxfp4")[0] == 1
