"""minmax, symmetric, searches and given tensor scales, on every backend against qref."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qfast
from qfast import Scaled
from qfast._backends.portable import boxes

from ...qref.test_extending import first_and_last
from ...support import strategies
from ...support.helpers import DTYPES, assert_same_bits, normal, reference

SEARCHES = [(1, 1.5), (0.75, 1, 3), (2, 1, 0.5), (0.9,), (1, 0.95, 0.8, 0.6), (2.0**-60, 1e18, 1)]
RULES = ("floor", "even", "rceil", "absmax", "two_level", "two_level_headroom", "two_level_torchao")


@st.composite
def formats(draw):
    rule = draw(st.sampled_from(["minmax", "minmax", "symmetric", *RULES]))
    integers = st.sampled_from(["uint4", "int4", "uint8", "int2"]) | strategies.fixeds(24)
    element = draw(integers if rule == "minmax" else strategies.elements)
    block = draw(st.sampled_from([1, 3, 16, 32, (2, 5), "axis", "channel", "tensor"]))
    scale = draw(st.sampled_from(["e8m0", "e4m3", "float16", "float32", "float64", "int8", "hif8"]))
    search = draw(st.none() | st.sampled_from(SEARCHES))
    return strategies._build(Scaled, element, block, scale=scale, rule=rule, search=search)


def assert_equals_qref(x, fmt, rounding="nearest_even", **options):
    expected = reference(x, fmt, rounding, **options)
    fmt = qfast.get_format(fmt)
    has_codes = max(fmt.bits, fmt.scale.bits) <= 32 and (fmt.has_nan or x.isfinite().all())
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)
            if has_codes:
                assert_same_bits(qfast.pack(x, fmt, rounding, **options).unpack(), expected)


@pytest.mark.slow
@settings(max_examples=100)
@given(formats(), st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, st.data())
def test_any_such_format_equals_qref(fmt, rounding, dtype, data):
    shapes = [(1, 40), (2, 17), (2, 3, 7), (1, 32), (0, 3)]
    x, options = data.draw(strategies.calls_with_blocks(shapes, dtype))
    if fmt._rule._has_tensor_scale:
        options["tensor_scale"] = data.draw(st.sampled_from([None, 0.003, 1, 1e-42, 3e38]))
    assert_equals_qref(x, fmt, rounding, **options)


@pytest.mark.parametrize("block", [4, (2, 3), "tensor"])
@pytest.mark.parametrize(("element", "scale"), [("e2m1", "e4m3"), ("table([-1,2])", "hif8")])
def test_a_users_rule_takes_a_search(block, element, scale):
    first_and_last()
    fmt = Scaled(element, block, scale=scale, rule="ends", search=(1, 1.7, 0.6))
    for dtype, rounding in ((torch.bfloat16, "stochastic"), (torch.float64, "nearest_even")):
        x = normal(7, 3, dtype=dtype).t()
        x[0], x[2, 6] = 0, torch.inf if block != "tensor" else 1
        assert_equals_qref(x, fmt, rounding, seed=2)


@pytest.mark.parametrize("block", [16, "axis", "tensor"])
def test_a_block_larger_than_a_portable_chunk(monkeypatch, block):
    monkeypatch.setattr(boxes, "CPU_CHUNK", 12)
    fmt = Scaled("uint2", block, scale="float16", rule="minmax", search=(1, 0.8, 0.6))
    assert_equals_qref(normal(2, 21), fmt)


@pytest.mark.parametrize(
    "fmt",
    [
        "scaled(uint4,4,scale=float32,rule=minmax,search=[1,0.8])",
        "scaled(e2m1,4,search=[1,2])",
        "nvfp4_4over6",
    ],
)
def test_flush_to_zero_changes_nothing(backend, fmt):
    inputs = [
        (normal(2, 16).double() * torch.finfo(dtype).tiny * 2).to(dtype) for dtype in DTYPES[1:]
    ]
    expected = [reference(x, fmt) for x in inputs]
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no flush-to-zero mode")
    try:
        got = [qfast.quantize(x, fmt) for x in inputs]
    finally:
        torch.set_flush_denormal(False)
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


def test_a_given_tensor_scale_frees_a_row_from_the_others():
    x = normal(2, 32) * torch.tensor([[1], [777]])
    assert not torch.equal(qfast.quantize(x, "nvfp4")[0], qfast.quantize(x[0], "nvfp4"))
    expected = reference(x[0], "nvfp4", tensor_scale=0.25)
    for t in (0.25, np.float32(0.25), np.array([0.25]), torch.full((1, 1), 0.25).half()):
        assert_same_bits(qfast.quantize(x, "nvfp4", tensor_scale=t)[0], expected)
        assert_same_bits(qfast.quantize(x.numpy(), "nvfp4", tensor_scale=t)[0], expected)
        assert qfast.pack(x, "nvfp4", tensor_scale=t).tensor_scale.tolist() == 0.25


@pytest.mark.parametrize("function", [qfast.quantize, qfast.pack])
@pytest.mark.parametrize(
    ("fmt", "bad", "error", "cause"),
    [
        *(
            ("nvfp4", bad, ValueError, "tensor_scale must be positive and finite in float32")
            for bad in (0, -1, np.nan, 1e39, 1e-50, torch.zeros(1))
        ),
        ("nvfp4", torch.ones(2), ValueError, "one number"),
        ("nvfp4", "1", TypeError, "tensor_scale must be a real number"),
        ("nvfp4", torch.ones((), requires_grad=True), ValueError, "tensor_scale has no gradient"),
        ("nvfp4", torch.ones(1, device="meta"), ValueError, "tensor_scale is on meta"),
        ("mxfp4", 1, ValueError, "no tensor scale"),
        ("int8", 1, ValueError, "no tensor scale"),
    ],
)
def test_a_bad_tensor_scale_names_its_cause(function, fmt, bad, error, cause):
    for x in (normal(4), normal(4).numpy()):
        with pytest.raises(error, match=cause):
            function(x, fmt, tensor_scale=bad)


def test_a_number_serves_where_a_call_takes_the_longer_way(backend):
    x, noise = normal(4, 16), normal(4, 16, seed=1).view(torch.int32)
    expected = reference(x, "nvfp4", "stochastic", tensor_scale=0.1, noise=noise.numpy())
    for out in (None, torch.empty(16, 4).t(), torch.nn.Parameter(x.clone()) * 1):
        got = qfast.quantize(x, "nvfp4", "stochastic", tensor_scale=0.1, noise=noise, out=out)
        assert_same_bits(got, expected)


def test_out_may_not_hold_the_tensor_scale():
    x = normal(4).exp()
    for data in (x, x.numpy()):
        with pytest.raises(ValueError, match="out overlaps tensor_scale"):
            qfast.quantize(data, "nvfp4", tensor_scale=x[1], out=data)
    assert_same_bits(x, normal(4).exp())
