"""`rotation`, against the same products with a Hadamard matrix that is built here."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Cast, Policy, observe, quantize, simulate
from qfast._training.simulate.operands.layout import Dims
from qfast._training.simulate.products.rotation import rotated, round_rotated

from ....support.helpers import assert_same_bits, normal
from .test_passes import BLOCKS, LINEAR_FORMS, Apply, along, assert_equal, passes, wide

ROTATED = Policy(BLOCKS, BLOCKS, grad_output=BLOCKS, rotation=4, hadamard_seed=3)


def matrix(size, seed, dtype=torch.float64):
    signs = 1 - 2 * torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(seed))
    ones = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (signs * torch.tensor(ones)).to(dtype) * size**-0.5


def turned(x, axis=-1, size=4, seed=3):
    x = functional.pad(x.detach().movedim(axis, -1), (0, -x.shape[axis] % size))
    return (x.unflatten(-1, (-1, size)) @ matrix(size, seed, x.dtype)).flatten(-2).movedim(-1, axis)


def both(x, axis=-1):
    return along(turned(x, axis), axis)


@pytest.mark.parametrize("form", LINEAR_FORMS)
@pytest.mark.parametrize("width", [8, 10])
def test_every_pass_is_rotated_along_its_sum(form, width):
    x, w = wide(3, 5, width), wide(6, width, seed=1)
    model = Apply(LINEAR_FORMS[form], w)
    with simulate(model, ROTATED, strict=True) as sim:
        y, g, dx, dw = passes(model, x)
    tokens = [both(each.flatten(0, 1), 0) for each in (g, x)]
    assert_equal([y, dx, dw], [both(x) @ both(w).T, both(g) @ both(w, 0), tokens[0].T @ tokens[1]])
    assert all(e.product.endswith(", Hadamard 4") for e in sim.coverage().covered)


def test_the_weight_gradient_is_that_of_hadamard():
    layer, x = nn.Linear(64, 48), normal(4, 32, 64)
    gradients = []
    for option in ("hadamard", "rotation"):
        with simulate(layer, Policy("mxfp4", "mxfp4", grad_output="mxfp4", **{option: 32})):
            gradients.append(passes(layer, x)[-2:])
    assert_equal(*gradients)


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4", "e4m3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_has_the_bits_of_the_plain_matrix_product(fmt, dtype):
    layer, x = nn.Linear(1024, 600).to(dtype), normal(3, 1024, dtype=dtype)
    a, b = (quantize(turned(each.float(), -1, 32, 0), fmt).to(dtype) for each in (x, layer.weight))
    expected = functional.linear(a, b, layer.bias).detach()
    with simulate(nn.Sequential(layer), Policy(fmt, fmt, rotation=32)):
        assert_same_bits(layer(x).detach(), expected)
        with torch.no_grad():
            for _ in range(2):  # a repeated call takes a shorter way
                assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_large_operands_take_a_quicker_way_to_the_same_values(size, dtype):
    x = normal(5, 128, 131, dtype=dtype)
    x[0, :, 0], x[1, :, 1], x[2, 3, 2] = -0.0, 1e-40, torch.inf
    for operand in (x, x.mT.contiguous().mT, x[..., :-1], x[..., :128].contiguous()):
        before, dims = operand.clone(), Dims((1,), (0, 2), rotation=(size, 7))
        expected = turned(operand.to(torch.promote_types(dtype, torch.float32)), 1, size, 7)
        with torch.no_grad():
            got, rounded = rotated(operand, dims), round_rotated(Cast("mxfp8"), operand, dims)
        if operand.stride(1) == 1:
            assert_same_bits(got + 0, expected + 0)
        else:  # with no kernel for the step, BLAS has the matrix transposed, and may sum otherwise
            torch.testing.assert_close(got, expected)
        assert_same_bits(rounded, quantize(got, "mxfp8", axis=1).to(dtype))
        assert_same_bits(operand, before)


def test_autocast_does_not_narrow_the_rotation():
    layer, x = nn.Linear(64, 8), normal(5, 64)
    a, b = (quantize(turned(each, -1, 32, 0), "mxfp8") for each in (x, layer.weight))
    with torch.autocast("cpu"):
        expected = functional.linear(a, b, layer.bias)
        with simulate(layer, Policy("mxfp8", "mxfp8", rotation=32)):
            assert_same_bits(layer(x).detach(), expected.detach())


def test_an_operand_with_no_cast_is_rotated_too_but_not_a_pass_with_none():
    x, w = wide(7, 8), wide(6, 8, seed=1)
    model = Apply(functional.linear, w)
    with simulate(model, Policy(weight=BLOCKS, rotation=4, hadamard_seed=3)) as sim:
        y, g, dx, dw = passes(model, x)
    assert_equal([y, dx, dw], [turned(x) @ both(w).T, turned(g) @ both(w, 0), g.T @ x])
    products = {e.product for e in sim.coverage().covered}
    assert products == {"forward, Hadamard 4", "input gradient, Hadamard 4", "weight gradient"}


def test_the_bias_gradient_is_not_rotated():
    layer = nn.Linear(8, 6).double()
    with simulate(layer, Policy(grad_output="e4m3", rotation=4, hadamard_seed=3)):
        _, g, dx, _, db = passes(layer, wide(7, 8))
    assert_same_bits(db, quantize(g, "e4m3").sum(0))
    torch.testing.assert_close(dx, quantize(turned(g), "e4m3") @ turned(layer.weight, 0))


@pytest.mark.parametrize("accumulator", [None, qfast.Accumulator("float64")])
def test_a_convolution_is_rotated_along_each_groups_channels(accumulator):
    def grouped(x, dim):
        return torch.cat([both(part, 1) for part in x.chunk(2, dim)], dim)

    x, w = wide(2, 12, 5), wide(6, 6, 3, seed=1)
    model = Apply(lambda x, w: functional.conv1d(x, w, groups=2), w)
    options = {"grad_output": BLOCKS, "accumulator": accumulator, "hadamard_seed": 3}
    with simulate(model, Policy(BLOCKS, BLOCKS, rotation=4, **options)):
        y, g, dx, dw = passes(model, x)
    by_outputs = torch.cat([both(part, 0) for part in w.chunk(2)])
    assert_equal(
        [y, dx],
        [
            functional.conv1d(grouped(x, 1), both(w, 1), groups=2),
            functional.conv_transpose1d(grouped(g, 1), by_outputs, groups=2),
        ],
    )
    with simulate(model, Policy(BLOCKS, BLOCKS, hadamard=4, **options)):
        assert_equal([dw], passes(model, x)[-1:])


def test_a_transposed_convolution_and_a_sum_over_two_dimensions():
    x, w = wide(2, 6, 5), wide(6, 3, 2, seed=1)
    model = Apply(functional.conv_transpose1d, w)
    with simulate(model, ROTATED):
        y, g, dx, _ = passes(model, x)
    expected = functional.conv_transpose1d(both(x, 1), both(w, 0))
    assert_equal([y, dx], [expected, functional.conv1d(both(g, 1), both(w, 1))])
    model = Apply(lambda x, w: torch.tensordot(x, w), wide(6, 5, 3, seed=1))
    with simulate(model, ROTATED), observe(model) as seen:
        y = passes(model, x)[0]
    assert_equal([y], [both(x.flatten(1)) @ both(model.weight.flatten(0, 1), 0)])
    assert [r["count"] for r in seen.records() if r["role"] == "input"] == [2 * 32]


def test_each_expert_is_rotated():
    x, w = wide(3, 5, 8), wide(3, 8, 6, seed=1)
    model = Apply(torch.bmm, w)
    with simulate(model, ROTATED):
        y, g, _, dw = passes(model, x)
    assert_equal([y, dw], [both(x) @ both(w, 1), both(x, 1).mT @ both(g, 1)])


def test_a_tensor_core_gets_the_rotated_elements():
    layer, x, core = nn.Linear(64, 8, bias=False), normal(5, 64), qfast.tensor_core("h100", "e4m3")
    a, b = (quantize(turned(each, -1, 32, 0), "e4m3") for each in (x, layer.weight))
    with simulate(layer, Policy("e4m3", "e4m3", accumulator=core, rotation=32)), torch.no_grad():
        assert_same_bits(layer(x), qfast.matmul(a, b.T, core))


def test_the_cache_keeps_the_rotated_weight():
    layer, x = nn.Linear(10, 6, bias=False).double(), wide(2, 10)
    with simulate(layer, ROTATED, cache_weights=True), torch.no_grad():
        expected = both(x) @ both(layer.weight).T
        layer(x)
        layer.weight.data[0, 1] += 100  # a write that the cache cannot see shows that it is in use
        assert_equal([layer(x)], [expected])
        layer.weight.neg_()
        assert_equal([layer(x)], [both(x) @ both(layer.weight).T])


def test_observe_measures_the_rotated_operands():
    layer, x = nn.Linear(8, 8).double(), wide(7, 8)
    with simulate(layer, ROTATED), observe(layer) as seen:
        g = passes(layer, x)[1]
    errors = {r["role"]: r["relative_error"] for r in seen.records() if r["in_use"]}
    tensors = {"input": x, "weight": layer.weight.detach(), "grad_output": g}
    assert errors == pytest.approx(
        {role: float((both(t) - turned(t)).norm() / t.norm()) for role, t in tensors.items()}
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled():
    torch.compiler.reset()
    model, x = Apply(functional.linear, wide(6, 10, seed=1)), wide(3, 5, 10)
    with simulate(model, ROTATED, strict=True):
        got = passes(torch.compile(model, fullgraph=True, backend="eager"), x)
        assert_equal(got, passes(model, x))


def test_what_cannot_work_is_refused():
    for options, message in (
        ({"weight": "mxfp4", "rotation": 24}, "power of two"),
        ({"weight": "mxfp4", "rotation": 16, "hadamard": 16}, "Leave hadamard out"),
        ({"output": "mxfp4", "rotation": 16}, "no effect"),
        ({"input": "mxfp4", "rotation": 16, "ops": "norm"}, "no effect"),
    ):
        with pytest.raises(ValueError, match=message):
            Policy(**options)
    layer, x = nn.Linear(8, 8).double(), wide(2, 4, 8)
    before = layer.weight.detach().clone()
    with pytest.raises(ValueError, match="after a rotation"):
        qfast.round_weights(layer, ROTATED, x)
    assert_same_bits(layer.weight.detach(), before)
    policy = Policy(grad_output=Cast("int8", scale=torch.ones(8)), rotation=4)
    with pytest.raises(ValueError, match="no longer fit"), simulate(layer, policy):
        passes(layer, x)
