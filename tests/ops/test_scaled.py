import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qfast
import qref
from qfast import Scaled

from ..support import strategies
from ..support.helpers import COMPILED, assert_same_bits, normal, reference


@settings(max_examples=400)
@given(
    strategies.scaled_formats(), st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, st.data()
)
def test_any_scaled_format_equals_qref(fmt, rounding, dtype, data):
    shapes = [(1, 70), (3, 33), (2, 3, 7), (2, 64), (0, 3)]
    x, options = data.draw(strategies.calls_with_blocks(shapes, dtype))
    expected = reference(x, fmt, rounding, **options)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)
    if max(fmt.bits, fmt.scale.bits) <= 32 and (fmt.has_nan or x.isfinite().all()):
        assert_same_bits(qfast.pack(x, fmt, rounding, **options).unpack(), expected)


def by_hand(x, lengths, noise):
    """e2m1 under the floor rule, from torch's own reductions and qfast's unscaled rounding."""
    amax = x.abs().double()
    for dim, length in enumerate(lengths):
        parts = [part.amax(dim, keepdim=True).expand_as(part) for part in amax.split(length, dim)]
        amax = torch.cat(parts, dim) if length > 1 else amax
    scale = torch.ldexp(torch.ones_like(amax), torch.frexp(amax).exponent - 3)
    return qfast.quantize(x / scale, "e2m1", "stochastic", **noise) * scale


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
@pytest.mark.parametrize("shape", [(2, 64, 2048), (3, 70, 1601), (40, 900, 5)])
@pytest.mark.parametrize(
    ("block", "axis", "lengths"),
    [
        (32, -1, (1, 1, 32)),
        (16, 1, (1, 16, 1)),
        (128, 2, (1, 1, 128)),
        (48, 2, (1, 1, 48)),
        (3, 0, (3, 1, 1)),
        ((16, 16), -1, (1, 16, 16)),
        ((128, 128), -1, (1, 128, 128)),
        ("axis", 1, (1, 9999, 1)),
        ("axis", 2, (1, 1, 9999)),
        ("channel", 1, (9999, 1, 9999)),
        ("channel", 2, (9999, 9999, 1)),
        ("tensor", 0, (9999, 9999, 9999)),
    ],
)
def test_blocks_of_large_tensors(shape, order, block, axis, lengths):
    x = normal(*shape) * normal(*shape, seed=1).exp()
    x = x.permute(order).contiguous().permute(np.argsort(order).tolist())
    noise = {"seed": 2} if axis != 1 else {"noise": normal(*shape, seed=2).view(torch.int32)}
    expected, fmt = by_hand(x, lengths, noise), Scaled("e2m1", block)
    for backend in COMPILED:
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, "stochastic", axis=axis, **noise), expected)
    assert_same_bits(qfast.pack(x, fmt, "stochastic", axis=axis, **noise).unpack(), expected)
    assert_same_bits(qfast.quantize(x, fmt, "stochastic", axis=axis, out=x, **noise), expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("start", [0, 1])
def test_a_streamed_output_equals_a_fresh_one(compiled_backend, axis, start):
    x = normal(64, 2048).repeat(33, 1)
    out = torch.zeros(x.numel() + 1)[start : start + x.numel()].view_as(x)
    assert torch.equal(
        qfast.quantize(x, "nvfp4", axis=axis, out=out), qfast.quantize(x, "nvfp4", axis=axis)
    )


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [
        ("floor", [0, 0, 0, 0, 0]),
        ("ceil", [0, 1, 1, 1, 1]),
        ("even", [0, 0, 0, 0, 1]),
        ("rceil", [0, 0, 1, 1, 1]),
    ],
)
def test_where_each_rule_takes_the_next_exponent(rule, exponents):
    amax = torch.tensor([4, 6, 6 + 2**-21, 7 - 2**-21, 7])
    assert (qfast.pack(amax, Scaled("e2m1", 1, rule=rule)).scales - 127).tolist() == exponents


def test_absmax_is_the_usual_fp8_recipe():
    x = normal(50, 40)
    scale = x.abs().amax(1, keepdim=True) / 448
    expected = (x / scale).to(torch.float8_e4m3fn).float() * scale
    fmt = Scaled("e4m3", "channel", scale="float32", rule="absmax")
    assert_same_bits(qfast.quantize(x, fmt, axis=0), expected)


def test_nvfp4_follows_its_recipe_in_float32():
    x = (normal(200, 16) * normal(200, 1, seed=1).mul(3).exp()).numpy()
    f = np.float32
    stretch = f(2688) / np.abs(x).max()
    t, amax = f(1) / stretch, np.abs(x).max(1, keepdims=True)
    s = qref.quantize(amax * (stretch * (f(1) / f(6))), "e4m3")
    with np.errstate(divide="ignore"):
        q = qref.quantize(x * np.minimum(f(1) / (s * t), np.finfo(f).max), "e2m1")
    assert (s == 0).any()
    assert_same_bits(qfast.quantize(x, "nvfp4"), q * (t * s))


def test_the_tensor_scale_ignores_what_is_not_finite():
    x = normal(3, 16)
    spoilt = torch.cat([x, torch.tensor([[math.inf, math.nan] + [0.1] * 14])])
    assert_same_bits(
        qfast.quantize(spoilt, "nvfp4"),
        torch.cat([qfast.quantize(x, "nvfp4"), spoilt[3:] * math.nan]),
    )


def test_zeros_stay_zeros_where_the_element_has_none():
    fmt, x = Scaled(qfast.Table([-1, 1]), 2), torch.tensor([0.0, 0.0, 0.0, 4.0])
    assert qfast.quantize(x, fmt).tolist() == qfast.pack(x, fmt).unpack().tolist() == [0, 0, -4, 4]


def test_a_scalar_is_one_block():
    assert qfast.quantize(torch.tensor(0.7), "mxfp4").item() == qref.quantize(0.7, "mxfp4") == 0.75


def test_autograd_vmap_and_the_compiler():
    x = normal(3, 40, 5).requires_grad_()

    def nvfp4(x):
        return qfast.quantize(x, "nvfp4", axis=0)

    nvfp4(x).sum().backward()
    assert (x.grad == 1).all()
    assert_same_bits(torch.vmap(nvfp4)(x), torch.stack([*map(nvfp4, x)]))
    assert_same_bits(torch.compile(nvfp4, fullgraph=True, backend="aot_eager")(x), nvfp4(x))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scaled(e2m1,0)", "block must be from 1"),
        ("scaled(e2m1,1.5)", "block must be an integer"),
        ("scaled(e2m1,row)", "unknown block 'row'"),
        ("scaled(e2m1,(1,2,3))", "a pair"),
        ("scaled(e2m1,(16,0))", "block's side"),
        ("scaled(e2m1,32,rule=best)", "unknown rule 'best'"),
        ("scaled(int8,32,rule=even)", "needs a Float element"),
        ("scaled(mxfp4,32)", "cannot itself be scaled"),
        ("scaled(int1,32)", "needs a positive value"),
        ("scaled(float64,32)", "must lie within"),
        ("scaled(e2m1,32,scale=nf4)", "scale must be a Float or a Fixed"),
        ("scaled(e2m1,16,scale=float32,rule=two_level)", "works in float32"),
        ("scaled(" * 20 + "e2m1", "nested too deeply"),
    ],
)
def test_a_bad_format_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        qfast.get_format(text)


@pytest.mark.parametrize("quantize", [qfast.quantize, qfast.pack, qref.quantize])
@pytest.mark.parametrize(
    ("fmt", "options", "error", "cause"),
    [
        ("mxfp4", {"axis": 1}, ValueError, "axis must be from -1 to 0"),
        ("mxfp4", {"axis": None}, TypeError, "axis must be an integer"),
        ("mxfp4", {"scale": 2}, ValueError, "chooses its own scales"),
        ("mxfp4", {"overflow": "nan"}, ValueError, "does not apply"),
        ("scaled(e2m1,(2,2))", {}, ValueError, "needs 2 dimensions"),
    ],
)
def test_a_bad_call_names_its_cause(quantize, fmt, options, error, cause):
    with pytest.raises(error, match=cause):
        quantize(normal(8), fmt, **options)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(ValueError, match="sparse tensor cannot have scales"):
        qfast.quantize(normal(4, 4).to_sparse(), "mxfp4")


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("element", ["e2m1", "e4m3", "e5m2", "int8", "posit(8,2)", "float(5,7)"])
def test_bfloat16_blocks_at_both_ends_of_its_range(backend, element, rule):
    ends = torch.cat([torch.arange(0x400), torch.arange(0x7E00, 0x7F80)]).to(torch.int16)
    x, fmt = ends.view(torch.bfloat16).view(-1, 16), qfast.Scaled(element, 16, rule=rule)
    x = torch.cat([x, -x.t().reshape(-1, 16)[::8]])
    for rounding in ("nearest_even", "toward_positive"):
        assert_same_bits(qfast.quantize(x, fmt, rounding), reference(x, fmt, rounding))
