"""The rules with zero points and searches, against NumPy's float32 and values worked by hand."""

import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import qref
from qref import Scaled

from ..support.helpers import assert_same_bits

F = np.float32
X = np.random.default_rng(0).standard_normal((12, 32)).astype(F)
X[0], X[1] = abs(X[0]), -abs(X[1])


def least_error(x, tried):
    errors = [((y.astype(float) - x) ** 2).sum(1) for y in tried]
    return np.stack(tried)[np.argmin(errors, 0), np.arange(len(x))]


def minmax(x, qmin, qmax, multiplier=1):
    lo, hi = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    s = ((hi - lo) / F(qmax - qmin) * F(multiplier)).astype(np.float16).astype(F)
    z = np.rint(np.clip(F(qmin) - lo / s, qmin, qmax))
    return (np.rint(np.clip(x / s + z, qmin, qmax)) - z) * s + F(0)


def nvfp4(x, stretch, t, multiplier=1):
    s = abs(x).max(1, keepdims=True) * (stretch * (F(1) / F(6))) * F(multiplier)
    both = t * np.minimum(s, 448).astype(ml_dtypes.float8_e4m3fn).astype(F)
    return np.clip(x * (F(1) / both), -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(F) * both


@pytest.mark.parametrize(("element", "ends"), [("uint4", (0, 15)), ("int8", (-128, 127))])
def test_minmax(element, ends):
    options = {"scale": "float16", "rule": "minmax"}
    assert_same_bits(qref.quantize(X, Scaled(element, 32, **options)), minmax(X, *ends))
    searched = Scaled(element, 32, **options, search=(1, 0.9, 0.8))
    tried = [minmax(X, *ends, m) for m in searched.search]
    assert_same_bits(qref.quantize(X, searched), least_error(X, tried))


def test_minmax_adds_its_zero_point_before_rounding():
    x, fmt = np.array([-1, 0.5, 1.5, 14], F), Scaled("uint4", 4, scale="float32", rule="minmax")
    assert qref.quantize(x, fmt).tolist() == [-1, 1, 1, 14]
    assert qref.quantize(x, "uint4", scale=1, zero_point=1).tolist() == [-1, 0, 2, 14]
    packed = qref.pack(np.array([x, 0 * x, x + np.nan]), fmt)
    assert packed.zero_points.tolist() == [[1], [0], [0]]
    assert packed.codes[:2].tolist() == [[0, 2, 2, 15], [0] * 4]


def test_symmetric():
    s = abs(X).max(1, keepdims=True) / F(7.5)
    fmt = Scaled("int4", 32, scale="float32", rule="symmetric")
    assert_same_bits(qref.quantize(X, fmt), np.rint(np.clip(X / s, -8, 7)) * s + F(0))


def test_four_over_six():
    x = X.reshape(-1, 16)
    stretch = F(6 * 256) / abs(x).max()
    tried = [nvfp4(x, stretch, F(1) / stretch, m) for m in (1, 1.5)]
    assert_same_bits(qref.quantize(x, "nvfp4_4over6"), least_error(x, tried))


@pytest.mark.parametrize("t", [F(1e-4), F(0.003), F(0.7)])
def test_a_given_tensor_scale(t):
    x = X.reshape(-1, 16)
    assert_same_bits(qref.quantize(x, "nvfp4", tensor_scale=t), nvfp4(x, F(1) / t, t))
    assert qref.pack(x, "nvfp4", tensor_scale=t).tensor_scale == t


@pytest.mark.parametrize(
    ("search", "amax", "scale"),
    [
        ((1, 2), 4, 1),
        ((2, 1), 4, 2),
        ((1, 2), 7.9, 2),
        ((1.5,), 4, 2),
        ((1.5,), 8, 2),
        ((1.4,), 4, 1),
    ],
)
def test_a_search_keeps_the_first_on_a_tie_and_rounds_to_the_scale_format(search, amax, scale):
    packed = qref.pack([amax, 1.0], Scaled("e2m1", 2, search=search))
    assert packed.scales.tolist() == [127 + math.log2(scale)]


def test_a_search_ignores_the_rounding_mode_and_the_size_of_the_values():
    fmt = Scaled("int4", 32, scale="float32", rule="absmax", search=(1, 0.9, 0.8))
    scales = qref.pack(X, fmt).scales
    assert (qref.pack(X, fmt, "stochastic", seed=1).scales == scales).all()
    for power in (-100, 100):
        assert (qref.pack(X * F(2.0**power), fmt).scales.astype(int) - scales == power << 23).all()


def test_a_search_survives_text_and_pickles():
    fmt = Scaled("int4", 32, scale="float16", rule="symmetric", search=np.linspace(0.5, 1, 256))
    assert qref.get_format(str(fmt)) == pickle.loads(pickle.dumps(fmt)) == fmt
    assert fmt != Scaled("int4", 32, scale="float16", rule="symmetric")


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        ("e2m1", {"rule": "minmax"}, "Fixed of up to 24 bits"),
        ("int32", {"rule": "minmax"}, "Fixed of up to 24 bits"),
        ("uint4", {"rule": "symmetric"}, "negative values"),
        ("e2m1", {"search": ()}, "from 1 to 256"),
        ("e2m1", {"search": range(1, 10**12)}, "from 1 to 256"),
        ("e2m1", {"search": 1.5}, "list of multipliers"),
        ("e2m1", {"search": ["1"]}, "must be a number"),
        ("e2m1", {"search": (1, 1.5), "scale": "e4m3"}, "powers of two"),
        *(("e2m1", {"search": (1, m)}, "positive") for m in (0, -1, math.nan, math.inf)),
    ],
)
def test_bad_formats(element, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Scaled(element, 32, **options)


@pytest.mark.parametrize(
    ("fmt", "options", "message"),
    [
        ("mxfp4", {"tensor_scale": 1}, "two-level"),
        ("nvfp4", {"tensor_scale": 1e-60}, "positive and finite in float32"),
        ("nvfp4", {"tensor_scale": [1, 2]}, "one number"),
        ("nvfp4", {"block": 4}, "its own blocks"),
        ("int4", {"block": 4}, "needs scale="),
        ("int4", {"block": 5, "scale": np.ones((12, 6))}, r"\(12, 7\)"),
    ],
)
def test_bad_given_scales(fmt, options, message):
    for function in (qref.quantize, qref.pack):
        with pytest.raises(ValueError, match=message):
            function(X, fmt, **options)
