"""`block=`, and how it and `tensor_scale=` pass through torch's transforms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import qfast

from ...support import strategies
from ...support.helpers import assert_same_bits, normal, reference


def for_each_block(shape, axis, block):
    """Scales and zero points for uint4."""
    grid = list(shape)
    grid[axis] = -(-shape[axis] // block)
    return {"scale": normal(*grid, seed=1).exp() / 4, "zero_point": normal(*grid).abs().ceil() + 3}


def repeated(given, x, axis, block):
    return {
        name: each.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
        for name, each in given.items()
    }


@settings(max_examples=40)
@given(st.sampled_from(qfast.ROUNDING_MODES), strategies.dtypes, st.data())
def test_it_equals_qref(rounding, dtype, data):
    shapes = [(2, 37), (3, 2, 5), (33,), (0, 3), (2, 0)]
    x, options = data.draw(strategies.calls_with_blocks(shapes, dtype))
    block = data.draw(st.sampled_from([1, 2, 3, 16, 2**63 - 1]))
    options |= for_each_block(x.shape, options["axis"], block) | {"block": block}
    shared = data.draw(st.sampled_from([None, "scale", "zero_point"]))
    options |= {} if shared is None else {shared: 2}
    expected = reference(x, "uint4", rounding, **options)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, "uint4", rounding, **options), expected)
            if not x.isnan().any():
                assert_same_bits(qfast.pack(x, "uint4", rounding, **options).unpack(), expected)


@pytest.mark.parametrize(("axis", "block"), [(1, 128), (1, 48), (0, 32), (-1, 7)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[3:, 5:].bfloat16()])
def test_a_large_tensor_equals_its_scales_repeated(backend, view, axis, block):
    x = view(normal(256, 384))
    given = for_each_block(x.shape, axis, block)
    for fmt in ("uint4", "e2m1"):
        expected = qfast.quantize(x, fmt, **repeated(given, x, axis, block))
        assert torch.equal(qfast.quantize(x, fmt, **given, axis=axis, block=block), expected)
        given.pop("zero_point", None)


def test_arrays_out_codes_and_scales_that_broadcast():
    x, options = normal(3, 10), {"scale": np.array([0.1, 0.2, 0.4]), "zero_point": 5, "block": 4}
    expected = reference(x, "uint4", **options)
    assert_same_bits(qfast.quantize(x.numpy(), "uint4", **options), expected)
    codes = qfast.encode(x, "uint4", **options)
    assert_same_bits((codes - 5.0) * torch.tensor([0.1] * 4 + [0.2] * 4 + [0.4] * 2), expected)
    assert_same_bits(qfast.quantize(x, "uint4", out=x, **options), expected)
    assert qfast.quantize(torch.tensor(0.8), "int4", scale=0.5, block=4) == 1


def test_a_masked_scale_may_belong_to_a_masked_block():
    x = np.ma.array([0.8, 0.3, 9.0], mask=[0, 0, 1])
    scale = np.ma.array([0.5, 1], mask=[0, 1])
    assert qfast.quantize(x, "int4", scale=scale, block=2).tolist() == [1, 0.5, None]
    with pytest.raises(ValueError, match="masked value counts as NaN"):
        qfast.quantize(x, "int4", scale=scale[::-1], block=2)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_each_blocks_scale_gets_the_sum_of_its_elements_gradients(axis):
    x, weights = normal(7, 10, dtype=torch.float64) * 3, normal(7, 10, seed=2)
    given = for_each_block(x.shape, axis, 4)
    scale = given["scale"].double().requires_grad_()

    def loss(scale):
        options = given | {"scale": scale, "axis": axis, "block": 4}
        return (qfast.quantize(x, "uint4", **options) * weights).sum()

    y = qfast.quantize(x, "uint4", **repeated(given | {"scale": scale}, x, axis, 4))
    (expected,) = torch.autograd.grad((y * weights).sum(), scale)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for got in (
        *(torch.autograd.grad(run(scale), scale)[0] for run in (loss, compiled)),
        torch.func.grad(loss)(scale),
        torch.func.jacfwd(loss)(scale),
    ):
        torch.testing.assert_close(got, expected)


def both(x, scale, t):
    blocks = qfast.quantize(x, "uint4", scale=scale, zero_point=3, block=4, axis=1)
    return blocks + qfast.quantize(x, "nvfp4", tensor_scale=t)


class Both(torch.nn.Module):
    def forward(self, x, scale, t):
        return both(x, scale, t)


def operands(*batch, seed=0):
    x, scale, t = (normal(*batch, *shape, seed=seed) for shape in ((2, 10), (2, 3), (1,)))
    return x, scale.exp(), t.exp() / 300


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
@pytest.mark.parametrize(
    "capture",
    [
        lambda module, given: torch.compile(
            module, fullgraph=True, backend="aot_eager", dynamic=True
        ),
        lambda module, given: torch.export.export(module, given).module(),
        lambda module, given: make_fx(module)(*given),
        torch.jit.trace,
    ],
    ids=["compile", "export", "make_fx", "trace"],
)
def test_a_captured_graph_follows_its_inputs(capture):
    given = operands(seed=1)
    assert_same_bits(capture(Both(), operands())(*given), both(*given))


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, None, None), (None, None, 0)])
def test_vmap_equals_a_loop(in_dims):
    batched = list(zip(operands(3), in_dims, strict=True))
    got = torch.vmap(both, in_dims)(*(x[0] if dim is None else x for x, dim in batched))
    for i in range(3):
        assert_same_bits(got[i], both(*(x[0 if dim is None else i] for x, dim in batched)))


@pytest.mark.parametrize("function", [qfast.quantize, qfast.encode, qfast.pack])
@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"block": 4}, ValueError, "needs scale= or zero_point="),
        ({"block": 0, "scale": 1}, ValueError, "block must be"),
        ({"block": True, "scale": 1}, TypeError, "block must be"),
        ({"block": (2, 2), "scale": 1}, TypeError, "block must be"),
        ({"block": 4, "scale": 1, "axis": 2}, ValueError, "axis must be"),
        ({"block": 4, "scale": torch.ones(2, 10)}, ValueError, r"grid of blocks, \(2, 3\)"),
        ({"block": 4, "zero_point": torch.ones(2)}, ValueError, "zero_point has shape"),
        ({"block": 4, "scale": torch.tensor([1, 0, 1])}, ValueError, "scale must be positive"),
    ],
)
def test_a_bad_block_names_its_cause(function, options, error, cause):
    for x in (normal(2, 10), normal(2, 10).numpy()):
        with pytest.raises(error, match=cause):
            function(x, "uint4", **options)


def test_a_scaled_format_takes_no_block():
    with pytest.raises(ValueError, match="has its own blocks"):
        qfast.quantize(normal(4), "mxfp4", block=2)
