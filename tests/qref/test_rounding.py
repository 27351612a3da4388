import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import qref

from ..support import strategies
from ..support.helpers import DETERMINISTIC, STOCHASTIC, assert_same_bits

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("nearest_even", [2, 2, 4, 3, -2, -2, -4, -3, 4]),
        ("nearest", [2, 2, 4, 3, -2, -2, -4, -3, 4]),
        ("nearest_away", [2, 3, 4, 3, -2, -3, -4, -3, 4]),
        ("nearest_up", [2, 3, 4, 3, -2, -2, -3, -3, 4]),
        ("toward_zero", [2, 2, 3, 2, -2, -2, -3, -2, 4]),
        ("toward_positive", [3, 3, 4, 3, -2, -2, -3, -2, 4]),
        ("toward_negative", [2, 2, 3, 2, -3, -3, -4, -3, 4]),
        ("to_odd", [3, 3, 3, 3, -3, -3, -3, -3, 4]),
    ],
)
def test_deterministic_modes(rounding, expected):
    x = [2.25, 2.5, 3.5, 2.75, -2.25, -2.5, -3.5, -2.75, 4]
    assert_same_bits(qref.quantize(x, "int8", rounding), expected)


@pytest.mark.parametrize(
    ("v", "counts"),
    [
        (1 / 8, (0, 1, 0)),
        (3 / 8, (1, 2, 2)),
        (5 / 8, (2, 3, 2)),
        (15 / 16, (3, 4, 4)),
        (0, (0, 0, 0)),
    ],
)
def test_stochastic_modes_go_up_on_the_top_k_draws(v, counts):
    for rounding, k in zip(STOCHASTIC, counts, strict=True):
        got = qref.quantize([-5 - v] * 4, "int8", rounding, random_bits=2, noise=[0, 1, 2, 3])
        assert_same_bits(got, [-5] * (4 - k) + [-6] * k)


def test_a_posit_draws_by_value_where_its_boundary_is_geometric():
    # 2^22 is a fifth of the way from 2^20 to 2^24.
    got = qref.quantize([2**22] * 256, "posit8", "stochastic", random_bits=8, noise=range(256))
    assert list(got).count(2**24) == 256 // 5


@pytest.mark.parametrize(
    ("spec", "overflow", "expected"),
    [
        ("e5m2", "standard", [INF, -INF, INF, -INF]),
        ("e5m2", "saturate", [57344, -57344, 57344, -57344]),
        ("e5m2", "saturate_finite", [57344, -57344, INF, -INF]),
        ("e5m2", "nan", [INF, -INF, INF, -INF]),
        ("e5m2", "ignore", [98304, -98304, INF, -INF]),
        ("e4m3", "standard", [448, -448, 448, -448]),
        ("e4m3", "saturate_finite", [448, -448, 448, -448]),
        ("e4m3", "nan", [NAN] * 4),
        ("int8", "standard", [127, -128, 127, -128]),
        ("int8", "nan", [NAN] * 4),
        ("int8", "wrap", [-96, 96, NAN, NAN]),
        ("uint8", "wrap", [160, 96, NAN, NAN]),
        ("uint8", "standard", [255, 0, 255, 0]),
        ("uint8", "ignore", [100000, -100000, INF, -INF]),
        ("e8m0", "standard", [2**17, NAN, 2**127, NAN]),
        ("e8m0", "saturate", [2**17, 2**-127, 2**127, 2**-127]),
        ("binary8p4ue", "saturate_finite", [53248, 0, INF, 0]),
        ("posit(6,1)", "saturate", [256, -256, NAN, NAN]),
    ],
)
def test_overflow_rules(spec, overflow, expected):
    got = qref.quantize([1e5, -1e5, INF, -INF, NAN], spec, overflow=overflow)
    assert_same_bits(got, [*expected, NAN])


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("toward_zero", [57344, -57344]),
        ("to_odd", [57344, -57344]),
        ("toward_positive", [INF, -57344]),
        ("toward_negative", [57344, -INF]),
    ],
)
def test_a_mode_that_rounds_inward_stops_at_the_end(rounding, expected):
    assert_same_bits(qref.quantize([1e9, -1e9, INF], "e5m2", rounding), [*expected, INF])


@pytest.mark.parametrize(
    ("spec", "rounding", "x", "expected"),
    [
        ("e8m0", "nearest_even", [1.5, 3, 0.0, -0.0, -1e-60], [2, 2, 2**-127, 2**-127, NAN]),
        ("e8m0", "to_odd", [1.5, 3], [1, 4]),
        ("float(4,3,subnormals=false)", "nearest_even", [2**-7, 0.0079, -1e-9], [0, 2**-6, -0.0]),
        ("float(4,3,subnormals=false)", "to_odd", [1e-9], [2**-6]),
        ("float(3,1,zero=false)", "toward_zero", [0.0, -0.0, -1e-9], [0.125, -0.125, -0.125]),
        ("float8_e5m3fnu", "nearest_even", [-0.0, -1e-30, -1], [0, 0, NAN]),
        ("int8", "toward_zero", [-0.0, -0.5], [0, 0]),
        ("posit8", "toward_zero", [1e-99, -0.0], [2**-24, 0]),
    ],
)
def test_the_bottom_of_the_range(spec, rounding, x, expected):
    assert_same_bits(qref.quantize(x, spec, rounding), expected)


@pytest.mark.parametrize(
    ("x", "spec", "options", "expected"),
    [
        (3e9, "int32", {"dtype": "float32"}, 2**31 - 128),
        (-3e9, "int32", {"dtype": "float32"}, -(2**31)),
        (2**24 + 3, "int32", {"dtype": "float32"}, 2**24 + 4),
        (65504, "bfloat16", {"dtype": "float16"}, 65504),
        (INF, "e8m0", {"dtype": "float16"}, 65504),
        (10**400, "e4m3", {"overflow": "ignore"}, np.finfo(np.float64).max),
        (-1e-30, "posit32", {"dtype": np.float16}, -0.0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_storage_never_passes_a_limit_or_reaches_infinity(x, spec, options, expected):
    assert_same_bits(qref.quantize(x, spec, **options), expected)


@given(strategies.small_formats, st.data())
def test_results_are_neighbours_in_the_list_of_values(fmt, data):
    values = [value for value in fmt.values() if value or not isinstance(fmt, qref.Posit)]
    assume(len(values) > 1)
    i = data.draw(st.integers(0, len(values) - 2))
    below, above = values[i], values[i + 1]
    assume(below * above >= 0 and (below < 0) == (above <= 0))
    x = Fraction(below) + (Fraction(above) - Fraction(below)) * data.draw(st.fractions(0, 1))
    assume(below < x < above)
    flushes = isinstance(getattr(fmt, "subnormals", None), str)
    assume(not (flushes and 0 in (below, above)))  # there, no mode chooses between the two
    assert qref.quantize(x, fmt, "toward_negative") == below
    assert qref.quantize(x, fmt, "toward_positive") == above
    for rounding in (*DETERMINISTIC, *STOCHASTIC):
        assert qref.quantize(x, fmt, rounding, seed=i) in (below, above)
        assert qref.quantize(below, fmt, rounding, noise=2**32 - 1) == below
    if not isinstance(fmt, qref.Posit) and x - Fraction(below) != Fraction(above) - x:
        assert qref.quantize(x, fmt) == min(below, above, key=lambda v: abs(Fraction(v) - x))


def test_inputs_are_read_exactly():
    just_over_a_tie = Fraction(17, 4) + Fraction(1, 10**40)
    with mpmath.workprec(200):
        as_mpf = mpmath.mpf(just_over_a_tie.numerator) / just_over_a_tie.denominator
    assert qref.quantize(just_over_a_tie, "e4m3") == qref.quantize(as_mpf, "e4m3") == 4.5
    assert_same_bits(qref.quantize([2**60 + 2**52 + 1, 0.5], "bfloat16"), [2**60 + 2**53, 0.5])
    assert_same_bits(qref.quantize([mpmath.inf, -mpmath.inf, mpmath.nan], "e5m2"), [INF, -INF, NAN])


def test_numbers_give_floats_and_arrays_give_arrays():
    for x in (3, 3.0, Fraction(3), mpmath.mpf(3), np.float32(3), np.int64(3)):
        assert type(qref.quantize(x, "e4m3")) is float
    assert qref.quantize(np.ones((2, 0, 3), np.float16), "e4m3").shape == (2, 0, 3)
    assert qref.quantize(np.ones(2, np.float16), "e4m3").dtype == np.float16
    assert qref.quantize(np.ones(2, np.int8), "e4m3").dtype == np.float64


@pytest.mark.parametrize(
    ("x", "options", "error", "cause"),
    [
        ("1.0", {}, TypeError, "got str"),
        (1j, {}, TypeError, "got complex"),
        (mpmath.mpf("1e1000000000"), {}, ValueError, "exponent"),
        (1.0, {"rounding": "stochastic"}, ValueError, "needs seed= or noise="),
        (1.0, {"seed": 1, "noise": 1}, ValueError, "at most one"),
        ([1.0], {"noise": [1, 2]}, ValueError, "noise has shape"),
        ([1.0], {"noise": [0.5]}, TypeError, "noise must hold integers"),
        (1.0, {"overflow": "wrap"}, ValueError, "does not apply"),
        (1.0, {"dtype": "int8"}, TypeError, "dtype must be"),
    ],
)
def test_bad_input(x, options, error, cause):
    with pytest.raises(error, match=cause):
        qref.quantize(x, "e4m3", **options)
