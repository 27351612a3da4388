import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import qfast
import qref
from qfast.conformance.cases.inputs import around, element_points
from qref._formats import overflow_rules

from ...support import strategies
from ...support.helpers import assert_same_bits, normal

narrow = (
    strategies.floats(8, 23)
    | strategies.fixeds(32)
    | strategies.posits()
    | strategies.tables()
    | strategies.listed
)


@settings(max_examples=400)
@given(narrow, st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, st.data())
def test_codes_equal_qrefs_and_round_trips_equal_quantize(fmt, rounding, dtype, data):
    random = np.random.default_rng(0)
    x = around(np.abs(element_points(fmt, 4, random)), dtype, random, noise=4)
    rules = [rule for rule in overflow_rules(fmt) if rule != "ignore"]
    options = {
        "overflow": data.draw(st.sampled_from(rules)),
        "noise": torch.zeros(len(x)).int() + 2**30,
    }
    keep = ~qfast.quantize(x, fmt, rounding, **options).isnan() | fmt.has_nan
    assume(keep.any())
    x, options["noise"] = data.draw(strategies.laid_out(x[keep])), options["noise"][keep]

    codes, expected = (
        qfast.encode(x, fmt, rounding, **options),
        qfast.quantize(x, fmt, rounding, **options),
    )
    wanted = qref.encode(x.double().numpy(), fmt, rounding, **options)
    assert codes.numpy().dtype == wanted.dtype
    assert codes.tolist() == wanted.tolist()
    assert_same_bits(qfast.decode(codes, fmt, dtype), expected)
    packed = qfast.pack(x, fmt, rounding, **options)
    assert packed.nbytes == math.ceil(len(x) * fmt.bits / 8)
    assert packed.codes().tolist() == codes.tolist()
    assert_same_bits(packed.unpack(), expected)


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
        *(torch.float16, torch.bfloat16, torch.float32),
    ],
)
def test_codes_are_torchs(dtype):
    x = normal(5000) * normal(5000, seed=1).exp()
    codes = qfast.encode(x, dtype)
    assert torch.equal(codes, x.to(dtype).view(codes.dtype))
    every = torch.arange(1 << min(8 * dtype.itemsize, 16)).to(codes.dtype)
    assert_same_bits(qfast.decode(every, dtype), every.view(dtype).float())


def test_codes_are_ml_dtypes_and_arrays_give_arrays():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for name in (name for name in qfast.format_names() if name in ml_dtypes.__all__):
        fmt, dtype = qfast.get_format(name), np.dtype(getattr(ml_dtypes, name))
        codes = np.arange(1 << fmt.bits, dtype=f"u{dtype.itemsize}")[::-1]
        values = qfast.decode(codes, fmt, np.float64)
        assert_same_bits(values, codes.view(dtype))
        numbers = ~np.isnan(values)
        assert np.array_equal(qfast.encode(values[numbers], fmt), codes[numbers])


@pytest.mark.parametrize("width", [2, 7, 9, 16, 25, 32])
def test_posit_codes_are_softposits(width):
    softposit = pytest.importorskip("softposit")
    x = normal(500, dtype=torch.float64) * normal(500, seed=1).mul(8).exp()
    expected = [softposit.posit_2(value, width).v.v >> (32 - width) for value in x.tolist()]
    assert qfast.encode(x, qfast.Posit(width)).tolist() == expected


def test_signed_integers_are_read_as_bits():
    assert qfast.decode(torch.tensor([-2], dtype=torch.int8), "e4m3").item() == -448


@pytest.mark.parametrize(
    ("fmt", "code"),
    [
        ("e2m1", 16),
        ("e4m3", 256),
        ("e4m3", -1),
        ("table([1,2,3])", 3),
        ("fixed(4,symmetric=true)", 8),
    ],
)
def test_a_code_outside_the_format_is_named(fmt, code):
    codes = torch.tensor([1] * 100_000 + [code])
    with pytest.raises(ValueError, match=f"^{code} is not a code"):
        qfast.decode(codes, fmt)
    with pytest.raises(ValueError, match="code"):
        qref.decode(code, fmt)
    assert qfast.decode(codes, fmt, check=False).isnan().nonzero().tolist() == [[100_000]]


@pytest.mark.parametrize(
    ("fmt", "bad", "overflow", "cause"),
    [
        ("e2m1", math.nan, "standard", "NaN"),
        ("nf4", math.nan, "standard", "NaN"),
        ("int8", 1000, "nan", "NaN"),
        ("e4m3", 1000, "ignore", "past its range"),
    ],
)
def test_a_result_with_no_code_is_refused(fmt, bad, overflow, cause):
    x = torch.tensor([1.0, bad])
    for function in (qfast.encode, qfast.pack):
        with pytest.raises(ValueError, match=f"no code for .*{cause}"):
            function(x, fmt, overflow=overflow)
    assert qfast.encode(x, fmt, overflow=overflow, check=False).tolist() == [qref.encode(1, fmt), 0]


def test_other_refusals():
    x = normal(4)
    with pytest.raises(ValueError, match="takes an unscaled format"):
        qfast.encode(x, "mxfp4")
    with pytest.raises(ValueError, match="32 at most"):
        qfast.encode(x, "fixed(33)")
    with pytest.raises(TypeError, match="integer dtype"):
        qfast.decode(x, "e4m3")
    with pytest.raises(TypeError, match="strided tensor"):
        qfast.encode(x.to_sparse(), "e4m3")
    with pytest.raises(ValueError, match="no code for NaN"):
        qfast.pack(x / 0, "scaled(e4m3,2,scale=int8)")
