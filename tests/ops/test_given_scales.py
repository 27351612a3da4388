import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qfast
import qref
from qref._formats import overflow_rules

from ..support import strategies
from ..support.helpers import assert_same_bits, normal, reference


@settings(max_examples=400)
@given(strategies.elements, st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, st.data())
def test_any_format_with_a_scale_equals_qref(fmt, rounding, dtype, data):
    shape = data.draw(st.sampled_from([(2, 40), (2, 3, 5), ()]))
    x = data.draw(strategies.laid_out(data.draw(strategies.wide_ranging(shape, dtype))))
    grids = st.tuples(*(st.sampled_from([1, size]) for size in shape[1:]))
    options = {
        "scale": normal(*data.draw(grids)).exp() * data.draw(st.sampled_from([1, 1e-30, 1e30])),
        "overflow": data.draw(st.sampled_from(overflow_rules(fmt))),
        "seed": 3,
        "dtype": data.draw(st.just(dtype) | strategies.dtypes),
    }
    if isinstance(fmt, qfast.Fixed) and fmt.width <= 52 and data.draw(st.booleans()):
        options["zero_point"] = qfast.quantize(
            normal(*data.draw(grids)).double() * fmt.max / 4, fmt
        )
    expected = reference(x, fmt, rounding, **options)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)
    has_codes = options["overflow"] != "ignore" and (fmt.has_nan or not np.isnan(expected).any())
    if fmt.bits <= 32 and has_codes:
        assert_same_bits(qfast.pack(x, fmt, rounding, **options).unpack(), expected)


def test_the_zero_point_is_added_after_rounding_and_before_overflow():
    x, options = torch.tensor([0.25, 0.75, -9, 200]), {"scale": 0.5, "zero_point": 3}
    assert qfast.quantize(x, "uint8", **options).tolist() == [0, 1, -1.5, 126]
    assert qfast.encode(x, "uint8", **options).tolist() == [3, 5, 0, 255]
    assert qfast.encode(x, "uint8", overflow="wrap", **options).tolist() == [3, 5, 241, 147]
    assert qfast.quantize(x.numpy(), "uint8", zero_point=np.int64(3)).tolist() == [0, 1, -3, 200]


def test_it_equals_fake_quantize_except_where_the_reciprocal_rounds_otherwise():
    scale = 0.037
    x = torch.cat([normal(100_000) * 10, (torch.arange(-128, 128) + 0.5) * scale])
    ours = qfast.quantize(x, "uint8", scale=scale, zero_point=128)
    theirs = torch.fake_quantize_per_tensor_affine(x, scale, 128, 0, 255)
    scale = torch.tensor(scale)
    agree = (x / scale).round() == (x * (1 / scale)).round()
    assert_same_bits(ours[agree], theirs[agree] + 0)
    assert 0 < (ours != theirs).sum() < 100


@pytest.mark.parametrize("axis", [0, 1])
def test_per_channel_powers_of_two_equal_fake_quantize(backend, axis):
    x = normal(300, 300)
    scale, zero_point = 2.0 ** -(torch.arange(300) % 9), (torch.arange(300) % 50 - 25).int()
    theirs = torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, -128, 127)
    shape = (300, 1) if axis == 0 else (300,)
    ours = qfast.quantize(x, "int8", scale=scale.view(shape), zero_point=zero_point.view(shape))
    assert_same_bits(ours, theirs + 0)


def test_a_scale_gets_the_gradient_of_learned_step_size_quantization():
    x = torch.tensor([[0.625, -100, 100], [0.625, 1.25, 0]], requires_grad=True)
    scale = torch.tensor([[0.5], [1.0]], requires_grad=True)
    weights = torch.tensor([1.0, 10, 100])

    def loss(scale):
        return (qfast.quantize(x, "uint4", scale=scale, zero_point=4) * weights).sum()

    expected = [[(1 - 1.25) + 10 * -4 + 100 * 11], [(1 - 0.625) + 10 * (1 - 1.25)]]
    loss(scale).backward()
    assert scale.grad.tolist() == torch.func.grad(loss)(scale).tolist() == expected
    assert torch.func.jacfwd(loss)(scale).tolist() == expected
    assert torch.equal(x.grad, weights.expand(2, 3))


def test_that_gradient_uses_the_forward_draws():
    x, scale = normal(200), torch.ones(200, requires_grad=True)
    y = qfast.quantize(x, "int8", "stochastic", scale=scale)
    y.sum().backward()
    assert_same_bits(scale.grad, y - x)


def test_opcheck_and_vmap_with_scales():
    x, scale = normal(3, 5).requires_grad_(), normal(3, 1).exp().requires_grad_()
    arguments = (
        x,
        "uint4",
        "nearest",
        "standard",
        32,
        None,
        0,
        None,
        x.dtype,
        -1,
        scale,
        torch.tensor(8),
    )
    assert set(torch.library.opcheck(torch.ops.qfast.quantize.default, arguments).values()) == {
        "SUCCESS"
    }
    batched = torch.vmap(lambda x, scale: qfast.quantize(x, "int4", scale=scale))(x, scale[:, 0])
    assert_same_bits(batched, qfast.quantize(x, "int4", scale=scale))


@pytest.mark.parametrize("quantize", [qfast.quantize, qfast.encode, qfast.pack, qref.quantize])
@pytest.mark.parametrize(
    ("fmt", "options", "cause"),
    [
        *(
            ("int8", {"scale": bad}, "scale must be positive")
            for bad in (0, -1, math.nan, 1e39, 1e-50)
        ),
        ("int8", {"scale": torch.tensor([1.0, 0, 1, 1])}, "scale must be positive"),
        ("int8", {"scale": torch.ones(3)}, "does not broadcast"),
        ("int8", {"scale": torch.ones(2, 4)}, "does not broadcast"),
        ("e4m3", {"zero_point": 1}, "zero_point is for a Fixed"),
        *(
            ("uint8", {"zero_point": bad}, "zero_point must be a value")
            for bad in (0.5, 256, -1, math.inf)
        ),
    ],
)
def test_a_bad_scale_names_its_cause(quantize, fmt, options, cause):
    with pytest.raises(ValueError, match=cause):
        quantize(normal(4), fmt, **options)


def test_a_bad_scale_writes_nothing():
    x = normal(4).exp()
    for options, error, cause in [
        ({"scale": "2"}, TypeError, "scale must be a real number"),
        ({"scale": -x}, ValueError, "scale must be positive"),
        ({"scale": x}, ValueError, "out overlaps scale"),
        ({"zero_point": torch.zeros((), requires_grad=True)}, ValueError, "no gradient"),
    ]:
        with pytest.raises(error, match=cause):
            qfast.quantize(x, "int8", out=x, **options)
    assert_same_bits(x, normal(4).exp())


@pytest.mark.parametrize("scale", [0.1, torch.tensor(0.1)])
def test_backward_through_vmap_with_a_constant_scale(scale):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    torch.vmap(lambda row: qfast.quantize(row, "int8", scale=scale))(x).sum().backward()
    assert torch.equal(x.grad, torch.ones(3, 4))
