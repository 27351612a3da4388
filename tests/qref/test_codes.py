import math

import numpy as np
import pytest
from hypothesis import given

import qref
from qfast.conformance.cases.inputs import some_codes

from ..support import strategies
from ..support.helpers import assert_same_bits


@pytest.mark.parametrize(
    ("spec", "pairs"),
    [
        ("float16", {0x3C00: 1, 0x8000: -0.0, 0x0001: 2**-24, 0xFC00: -math.inf, 0x7E00: math.nan}),
        ("e4m3", {0x7E: 448, 0xFE: -448, 0x7F: math.nan}),
        ("float8_e4m3fnuz", {0x7F: 240, 0x80: math.nan}),
        ("binary8p4se", {0x7E: 224, 0x7F: math.inf, 0xFF: -math.inf, 0x80: math.nan}),
        ("binary8p4ue", {0xFD: 53248, 0xFE: math.inf, 0xFF: math.nan}),
        ("e8m0", {0: 2**-127, 127: 1, 255: math.nan}),
        ("fixed(4,1)", {0b0111: 3.5, 0b1000: -4, 0b1111: -0.5}),
        ("posit(7,2)", {0x20: 1, 0x60: -1, 0x3F: 2**20, 0x01: 2**-20, 0x40: math.nan}),
        ("float64", {0xBFF0 << 48: -1}),
    ],
)
def test_known_codes(spec, pairs):
    assert_same_bits(qref.decode(list(pairs), spec), list(pairs.values()))
    assert qref.encode(list(pairs.values()), spec).tolist() == list(pairs)


@given(strategies.small_formats)
def test_codes_and_values_correspond(fmt):
    values = fmt.values()
    codes = qref.encode(values, fmt)
    assert codes.dtype == np.uint8
    assert len(set(codes)) == len(values)
    assert_same_bits(qref.decode(codes, fmt), values)
    decoded = qref.decode(some_codes(fmt, seed=0), fmt)
    assert np.isnan(decoded).any() == fmt.has_nan
    assert np.isinf(decoded).any() == fmt.has_infinity
    assert (np.signbit(decoded) & (decoded == 0)).any() == fmt.has_negative_zero


def test_encode_rounds_first():
    assert qref.encode(1.06, "e4m3") == 0x38
    assert qref.encode(1.06, "e4m3", "toward_positive") == 0x39
    assert qref.encode(130, "int8", overflow="wrap") == 130


def test_what_has_no_code_is_refused():
    with pytest.raises(ValueError, match="no code for NaN"):
        qref.encode(math.nan, "e2m1")
    with pytest.raises(ValueError, match="past its range"):
        qref.encode(1000, "int8", overflow="ignore")
    for code in (-1, 16):
        with pytest.raises(ValueError, match="from 0 to 15"):
            qref.decode(code, "e2m1")
