"""Flags, worked out from IEEE 754. The `softfloat` oracle checks the standard widths at length."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

import qref
from qref import Flags, Float

X, U, OV, Z, V = Flags
INF, NAN = math.inf, math.nan
NORMAL = 2.0**-14  # of float16


@pytest.mark.parametrize(
    ("op", "operands", "flags"),
    [
        ("add", (1, 2), 0),
        ("add", (1, 2.0**-11), X),
        ("add", (65504, 15), X),
        ("add", (65504, 16), OV | X),
        ("add", (INF, 1), 0),
        ("sub", (INF, INF), V),
        ("sub", (NAN, 1), 0),
        ("mul", (0, INF), V),
        ("mul", (NORMAL, 0.5), 0),  # tiny, but exact
        ("mul", (NORMAL, 2.0**-12), U | X),
        ("div", (1, 0), Z),
        ("div", (INF, 0), 0),
        ("div", (0, 0), V),
        ("fma", (0, INF, NAN), V),
        ("fma", (NAN, 0, INF), 0),
        ("dot", ([0, NAN], [INF, 1]), V),
        ("dot", ([65504, -65504, 1], [4, 4, 1]), 0),
        ("sqrt", (4,), 0),
        ("sqrt", (4 + Fraction(1, 2**300),), X),
        ("sqrt", (-1,), V),
        ("sqrt", (-0.0,), 0),
        ("log", (0,), Z),
        ("log", (1,), 0),
        ("exp", (12,), OV | X),
        ("exp", (-2000,), U | X),
        ("exp", (-INF,), 0),
        ("tanh", (2000,), X),
    ],
)
def test_each_operation(op, operands, flags):
    function = getattr(qref, op)
    value, got = function(*operands, "float16", flags=True)
    assert (repr(value), got, type(got)) == (repr(function(*operands, "float16")), flags, Flags)


@pytest.mark.parametrize(
    ("x", "fmt", "options", "flags"),
    [
        (NORMAL * (1 - 2**-12), "float16", {}, X),
        (NORMAL * (1 - 2**-12), "float16", {"tininess": "before"}, U | X),
        (NORMAL * (1 - 2**-11), "float16", {}, U | X),  # it rounds up only among the subnormals
        (NORMAL / 2, Float(5, 10, subnormals="flush"), {}, U | X),
        (NORMAL * (1 - 2**-12), Float(5, 10, subnormals="flush"), {}, U | X),
        (NORMAL * (1 - 2**-12), Float(5, 10, subnormals="flush_after"), {}, X),
        (-NORMAL * (1 - 2**-11), Float(5, 10, subnormals="flush_after"), {}, U | X),
        (65535, "float16", {"rounding": "toward_zero"}, X),
        (65536, "float16", {"rounding": "toward_zero"}, OV | X),
        (65537, "float16", {"overflow": "ignore"}, X),
        (464, "e4m3", {}, X),
        (465, "e4m3", {"overflow": "nan"}, OV | X),
        (INF, "e4m3", {}, OV | X),
        (INF, "e4m3", {"overflow": "nan"}, V),
        (NAN, "e4m3", {}, 0),
        (NAN, "e2m1", {}, V),
        (-1, "ue5m3", {}, V),
        (-1e-30, "ue5m3", {}, U | X),
        (0, "e8m0", {}, U | X),
        (0.5, "int8", {}, X),
        (-0.0, "int8", {}, 0),
        (127.5, "int8", {}, V),
        (300, "int8", {"overflow": "wrap"}, V),
        (-0.25, "uint8", {}, X),
    ],
)
def test_a_conversion(x, fmt, options, flags):
    assert qref.quantize(x, fmt, flags=True, **options)[1] == flags


def test_arrays_give_an_array_of_flags():
    values, flags = qref.div(np.array([[1], [0]]), [0, 3], "e5m2", flags=True)
    assert (values[0].tolist(), flags.tolist()) == ([INF, 0.3125], [[Z, X], [V, 0]])
    assert (flags.dtype, qref.encode(0.3, "e2m1", flags=True)) == (np.uint8, (1, U | X))


@pytest.mark.parametrize(
    ("signalling", "quiet"),
    [
        [qref.decode(code, "e5m2") for code in (0xFD, 0x7E)],
        np.array([0x7C01, 0x7E00], np.uint16).view(np.float16),
        np.array([0xFFA00000, 0x7FC00001], np.uint32).view(np.float32),
        np.array([0x7FF1 << 48, 0x7FF8 << 48], np.uint64).view(np.float64).tolist(),
    ],
)
def test_a_signalling_nan_is_invalid(signalling, quiet):
    assert [qref.add(1, x, "e5m2", flags=True)[1] for x in (signalling, quiet)] == [V, 0]
    assert qref.quantize([signalling, quiet], "e5m2", flags=True)[1].tolist() == [V, 0]
    assert qref.dot([signalling], [1], "e5m2", flags=True)[1] == V


def test_a_signalling_nan_in_an_array_and_in_a_pickle():
    x = np.array([0x7C00, 0x7D00, 0x7E00], ">u2").view(">f2")
    assert qref.sqrt(x, "float32", flags=True)[1].tolist() == [0, V, 0]
    again = pickle.loads(pickle.dumps(qref.decode(0x7D, "e5m2")))
    assert qref.sqrt(again, "float32", flags=True)[1] == V


@pytest.mark.parametrize(
    ("fmt", "options", "cause"),
    [
        ("posit8", {"flags": True}, "none for posit"),
        ("mxfp4", {"flags": True}, "none for scaled"),
        ("e4m3", {"flags": True, "scale": 2}, "take no scale"),
        ("e4m3", {"flags": True, "tininess": "during"}, "unknown tininess"),
        ("e4m3", {"tininess": "before"}, "needs flags=True"),
    ],
)
def test_what_has_no_flags_is_refused(fmt, options, cause):
    with pytest.raises(ValueError, match=cause):
        qref.quantize([1.0], fmt, **options)
