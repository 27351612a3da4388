import pickle
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest

import qfast
import qref
from qref import Takum

from ...support.both import coded, rounded
from ...support.helpers import DETERMINISTIC, assert_same_bits


def by_counting(width):
    """The positive values, from the layout alone: each regime's characteristics, in order, share
    out the same number of codes. No bit of a code is read."""
    fine = max(width, 12)
    characteristics = [(c, 7 - i) for i in range(8) for c in range(1 - (256 >> i), 1 - (128 >> i))]
    characteristics += [(c, r) for r in range(8) for c in range(2**r - 1, 2 ** (r + 1) - 1)]
    values = [
        (1 + Fraction(m, 2 ** (fine - 5 - r))) * Fraction(2) ** c
        for c, r in characteristics
        for m in range(2 ** (fine - 5 - r))
    ]
    return [float(value) for value in values[:: 2 ** (fine - width)][1:]]


@pytest.mark.parametrize("width", [2, 3, 5, 8, 11, 12, 13, 16])
def test_every_code(width):
    positive = by_counting(width)
    expected = [0.0, *positive, nan, *(-value for value in reversed(positive))]
    assert_same_bits(qfast.decode(np.arange(2**width), Takum(width), np.float64), expected)
    assert Takum(width).values() == sorted(value for value in expected if value == value)


@pytest.mark.parametrize("width", [3, 6, 8])
def test_a_tie_is_the_takum_one_bit_wider_and_goes_to_the_even_code(width):
    values, ties = np.array(by_counting(width)), np.array(by_counting(width + 1)[2:-1:2])
    even = np.where(np.arange(len(ties)) % 2, values[:-1], values[1:])
    for sign in (1, -1):
        assert_same_bits(rounded(sign * ties, Takum(width)), sign * even)
        assert_same_bits(rounded(sign * np.nextafter(ties, 0), Takum(width)), sign * values[:-1])
        assert_same_bits(rounded(sign * np.nextafter(ties, inf), Takum(width)), sign * values[1:])


@pytest.mark.parametrize("rounding", [*DETERMINISTIC, "stochastic", "stochastic_c"])
def test_the_ends_are_a_posits(rounding):
    least, most = 2.0**-239, 2.0**239
    x = [5e-324, -1e-100, 1e308, -1e100, 0.0, -0.0, inf, -inf, nan]
    expected = [least, -least, most, -most, 0.0, 0.0, nan, nan, nan]
    for noise in (0, 2**32 - 1):
        assert_same_bits(rounded(x, "takum8", rounding, noise=noise), expected)
    assert coded(x, "takum8", rounding, seed=0) == [1, 255, 127, 129, 0, 0, 128, 128, 128]


def test_a_draw_chooses_the_larger_magnitude():
    options = {"random_bits": 2, "noise": [2, 3, 2, 3]}
    x = 1 + 1 / 32  # a quarter of the way from 1 to 1.125
    assert rounded([x, x, -x, -x], "takum8", "stochastic", **options).tolist() == [
        1,
        1.125,
        -1,
        -1.125,
    ]


def test_an_infinite_operand_is_nar():
    assert np.isnan(qref.div(1, inf, "takum8"))
    assert qref.div(1, inf, "hif8") == 0


def test_it_is_a_format_like_any_other():
    fmt = qref.get_format("TAKUM16")
    assert fmt == Takum(16) == qref.get_format(str(fmt)) == pickle.loads(pickle.dumps(fmt))
    assert b"_families" not in pickle.dumps(fmt)
    assert (fmt.bits, fmt.eps, fmt.has_nan, fmt.has_infinity) == (16, 2.0**-11, True, False)
    for width in (1, 17):
        with pytest.raises(ValueError, match="width must be from 2 to 16"):
            Takum(width)
    with pytest.raises(ValueError, match=r"takum\(12\)"):
        qref.get_format("takum12")
