"""A policy's matrix unit, against `qref.matmul` on operands that qref has packed."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import qref
from qfast import Cast, Policy, Static, simulate, tensor_core
from qfast._training.simulate.products.hadamard import rotate
from qfast.optim import QuantizedOptimizer

from ....support.helpers import normal
from .test_passes import CONVOLUTIONS, EVERYTHING, Apply, assert_equal, passes

B200 = tensor_core("b200")
TILES = "scaled(e2m1,(16,16),scale=e4m3,rule=two_level)"


def on_b200(fmt, **options):
    casts = dict.fromkeys(("input", "weight", "grad_output"), fmt)
    return Policy(**{**casts, "accumulator": B200, "ops": EVERYTHING, **options})


def by_qref(a, b, of_a, of_b=None, unit=B200, **options):
    """`options` are those of a's packing."""
    a = qref.pack(a.detach().numpy(), of_a, **options)
    b = qref.pack(b.detach().numpy(), of_b or of_a, axis=b.ndim - 2)
    return torch.from_numpy(qref.matmul(a, b, unit)).float()


def varied(*shape, seed=0):
    """Of sizes so far apart that the unit drops bits."""
    return normal(*shape, seed=seed) * normal(*shape, seed=seed + 50).mul(3).exp()


def linear(features=70, outputs=3):
    return Apply(functional.linear, varied(outputs, features, seed=1))


@pytest.mark.parametrize(
    ("formats", "unit"),
    [
        *(([fmt] * 3, B200) for fmt in ("mxfp8", "mxfp4", "nvfp4")),
        (["nvfp4_4over6", "nvfp4", "nvfp4_torchao"], tensor_core("b200", "nvfp4")),
        (["mxfp6_e2m3", "scaled(e2m1,32,rule=rceil)", "mxfp8_e5m2"], B200),
        (["mxfp8"] * 3, tensor_core("b200", promote=64)),
        (["mxfp8"] * 3, tensor_core("b200", "mxfp8", promote=32)),
    ],
    ids=str,
)
@pytest.mark.parametrize("sizes", [(2, 70, 2), (35, 1, 2), (2, 1, 35)], ids=["y", "dw", "dx"])
def test_each_pass_of_a_linear_layer(formats, unit, sizes):
    (of_x, of_w, of_g), x, model = formats, varied(*sizes[:2]), linear(*sizes[1:])
    with simulate(model, Policy(of_x, of_w, grad_output=of_g, accumulator=unit), strict=True):
        y, g, dx, dw = passes(model, x)
    w = model.weight
    products = (x, w.T, of_x, of_w), (g, w, of_g, of_w), (g.T, x, of_g, of_x)
    assert_equal((y, dx, dw), [by_qref(*each, unit) for each in products])


def test_the_unit_differs_from_float32_and_from_scales_at_each_promotion():
    x, model, results = varied(8, 96), linear(96, 8), []
    for how in (B200, None, tensor_core("b200", promote=32)):
        with simulate(model, on_b200("mxfp8", accumulator=how)):
            results.append(model(x))
    assert not torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_attention():
    q, k, v = (normal(2, 3, 18, seed=seed) for seed in range(3))
    model = Apply(lambda *qkv: functional.scaled_dot_product_attention(*qkv, scale=0.25))
    with simulate(model, on_b200("nvfp4"), strict=True):
        y, g, _, _, dv = passes(model, q, k, v)
    p = (by_qref(q, k.mT, "nvfp4") / 4).softmax(-1)
    assert_equal((y, dv), (by_qref(p, v, "nvfp4"), by_qref(p.mT, g, "nvfp4")))


def test_a_broadcast_operand_sums_its_gradient_on_the_unit():
    a, b, model = varied(3, 7, 2), varied(1, 2, 2, seed=1), Apply(torch.matmul)
    with simulate(model, on_b200("nvfp4")):
        y, g, _, db = passes(model, a, b)
    expected = by_qref(a, b, "nvfp4"), by_qref(a.flatten(0, 1).T, g.flatten(0, 1), "nvfp4")[None]
    assert_equal((y, db), expected)


def test_each_expert_has_its_own_tensor_scale():
    x, model = varied(2, 2, 20), Apply(torch.bmm, varied(2, 20, 2, seed=1))
    with simulate(model, on_b200("nvfp4")):
        y, g, _, dw = passes(model, x)
    for e, w in enumerate(model.weight):
        assert_equal((y[e], dw[e]), (by_qref(x[e], w, "nvfp4"), by_qref(x[e].T, g[e], "nvfp4")))


def test_a_convolution_sums_over_taps_and_within_each_over_whole_blocks_of_channels():
    layer, x = nn.Conv1d(20, 2, 3, padding=1, bias=False).requires_grad_(False), varied(1, 20, 3)
    with simulate(layer, on_b200("nvfp4")):
        y = layer(x)
    rows = functional.pad(layer.weight.mT, (0, 12)).flatten(1)
    windows = functional.pad(x[0], (1, 1, 0, 12)).unfold(1, 3, 1).permute(2, 0, 1).flatten(0, 1)
    assert_equal([y[0]], [by_qref(rows, windows, "nvfp4")])


POINTWISE = {"pointwise": (lambda: nn.Conv2d(36, 6, 1, groups=2, bias=False), (3, 36, 3, 4))}


@pytest.mark.parametrize("name", CONVOLUTIONS | POINTWISE)
@pytest.mark.parametrize("options", [{}, {"hadamard": 16}, {"rotation": 16}], ids=str)
def test_every_convolution_is_near_its_float_sum(name, options):
    make, shape = (CONVOLUTIONS | POINTWISE)[name]
    layer, x, results = make(), varied(*shape).requires_grad_(), []
    learns = bool(options) or name in POINTWISE
    for how in (B200, None):
        with simulate(layer, on_b200("nvfp4", accumulator=how, **options)):
            y = layer.requires_grad_(learns)(x)
            wanted = [x, layer.weight][: 1 + learns]
            results.append([y, *torch.autograd.grad(y, wanted, normal(*y.shape))])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    "casts",
    [
        {"weight": TILES, "grad_output": Cast("nvfp4", "stochastic"), "hadamard": 16},
        {"input": Cast("nvfp4", "stochastic", random_bits=4), "rotation": 32},
    ],
)
def test_it_rounds_and_draws_as_it_does_with_no_unit(casts):
    model, x, results = linear(40, 36), normal(2, 19, 40), []
    for how in (B200, None):
        torch.manual_seed(3)
        with simulate(model, on_b200("nvfp4", accumulator=how, **casts)):
            results.append(passes(model, x))
    for got, expected in zip(*results, strict=True):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_a_rotation_comes_before_the_packing():
    model, x = linear(40, 2), varied(2, 40)
    with simulate(model, on_b200("mxfp4", rotation=32)):
        y = model(x)
    assert_equal([y], [by_qref(rotate(x, 32, 0), rotate(model.weight, 32, 0).T, "mxfp4")])


def test_given_and_calibrated_tensor_scales():
    model, x = linear(40, 2), varied(2, 40)
    with simulate(model, on_b200("nvfp4", input=Cast("nvfp4", tensor_scale=0.37))):
        given = model(x)
    with simulate(model, on_b200("nvfp4", input=Cast("nvfp4", tensor_scale=Static()))) as sim:
        sim.calibrate([3 * x])
        calibrated = model(x)
    scales = 0.37, qref.pack((3 * x).numpy(), "nvfp4").tensor_scale
    expected = [by_qref(x, model.weight.T, "nvfp4", tensor_scale=each) for each in scales]
    assert_equal([given, calibrated], expected)


def test_the_weight_cache_keeps_elements_and_scales(monkeypatch):
    model, x, calls = linear(), varied(2, 70), []
    split = torch.ops.qfast.elements_and_scale_codes
    monkeypatch.setattr(
        torch.ops.qfast, "elements_and_scale_codes", lambda *a: calls.append(1) or split(*a)
    )
    with simulate(model, on_b200("nvfp4"), cache_weights=True), torch.no_grad():
        first, second = model(x), model(x)
        assert len(calls) == 3
        assert_equal([first, second], [by_qref(x, model.weight.T, "nvfp4")] * 2)
        model.weight.mul_(3)
        assert_equal([model(x)], [by_qref(x, model.weight.T, "nvfp4")])


STOCHASTIC = on_b200("nvfp4", weight=TILES, input=Cast("nvfp4", "stochastic"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 4))
    other, x = copy.deepcopy(model), normal(5, 20).requires_grad_()
    with simulate(model, STOCHASTIC), simulate(other, STOCHASTIC):
        torch.manual_seed(0)
        model(x).square().sum().backward()
        torch.manual_seed(0)
        checkpoint(other, x, use_reentrant=reentrant).square().sum().backward()
    assert_equal(*([p.grad for p in each.parameters()] for each in (model, other)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled():
    model, x = linear(), varied(2, 70)
    with simulate(model, on_b200("nvfp4", weight=TILES)):
        expected = passes(model, x)
        torch.compiler.reset()
        got = passes(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    assert_equal(got, expected)


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4"])
def test_an_operand_that_is_not_finite_gives_nan(fmt):
    model, x = linear(), varied(2, 70)
    x[0, 40] = math.inf
    with simulate(model, on_b200(fmt)):
        y = model(x)
    assert y[0].isnan().all()
    assert_equal([y], [by_qref(x, model.weight.T, fmt)])


@pytest.mark.parametrize(("size", "steps"), [(1e-9, True), (1.0, False)])
def test_a_dynamic_loss_scale_sees_a_gradient_that_is_clipped(size, steps):
    model = linear(16, 1)
    before = model.weight.detach().clone()
    optimizer = QuantizedOptimizer(torch.optim.SGD(model.parameters(), 1e6), loss_scale="dynamic")
    with simulate(model, on_b200("nvfp4", grad_output=Cast("nvfp4", tensor_scale=1e-3))):
        optimizer.scale(model(torch.ones(16)).sum() * size).backward()
    optimizer.step()
    assert torch.equal(model.weight, before) != steps


def test_an_empty_batch():
    model = linear()
    with simulate(model, on_b200("nvfp4")):
        y, _, dx, dw = passes(model, torch.ones(0, 70))
    assert (y.shape, dx.shape) == ((0, 3), (0, 70))
    assert_equal([dw], [torch.zeros(3, 70)])


@pytest.mark.parametrize(
    ("gpu", "formats", "options"),
    [
        ("h100", ("e4m3", "e4m3", "e5m2"), {"instruction": "mma.sync", "output": "float16"}),
        ("b200", ("e2m3", "e2m1", "e3m2"), {}),
        ("mi100", ["float16"] * 3, {}),
        ("mi250", ["bfloat16"] * 3, {"promote": 8}),
        ("mi300", ("float8_e4m3fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz"), {}),
        ("avx512_bf16", ["bfloat16"] * 3, {}),
    ],
)
def test_the_units_that_take_no_scales(gpu, formats, options):
    (of_x, of_w, of_g), how = formats, tensor_core(gpu, **options)
    model, x = Apply(functional.linear, normal(3, 35, seed=1)), normal(2, 35)
    with simulate(model, Policy(of_x, of_w, grad_output=of_g, accumulator=how)) as sim:
        y, g, dx, dw = passes(model, x)
        coverage = sim.coverage()

    def product(a, b, *inputs):
        a, b = map(qref.quantize, (a.detach().numpy(), b.detach().numpy()), inputs)
        return torch.from_numpy(qref.matmul(a, b, tensor_core(gpu, inputs, **options))).float()

    w = model.weight
    products = (x, w.T, of_x, of_w), (g, w, of_g, of_w), (g.T, x, of_g, of_x)
    assert_equal((y, dx, dw), [product(*each) for each in products])
    assert {entry.accumulator for entry in coverage.covered} == {how}
    assert str(how) in str(coverage)


def test_coverage_names_no_unit_where_none_sums():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    policies = {"*": on_b200("mxfp4", output="e4m3", ops=("linear", "activation"))}
    with simulate(model, policies | {"2": Policy("mxfp4")}) as sim:
        model(normal(1, 4))
        found = {(entry.module, entry.accumulator) for entry in sim.coverage().covered}
    assert found == {("0", B200), ("1", None), ("2", None)}


def crossed():
    return Apply(lambda x, w: torch.einsum("nab,oba->no", x, w), normal(2, 32, 2))


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (linear, {"weight": "nvfp4"}, "does not multiply mxfp4 by nvfp4"),
        (linear, {"weight": "e4m3"}, "does not multiply mxfp4 by e4m3"),
        (linear, {"weight": "mxint8"}, "does not multiply mxfp4 by mxint8"),
        (linear, {"weight": "scaled(e2m1,64)"}, "does not multiply mxfp4 by scaled"),
        (linear, {"grad_output": None}, "float32 by mxfp4.*input, weight and grad_output"),
        (linear, {"accumulator": tensor_core("mi300")}, "mi300 does not multiply mxfp4"),
        (linear, {"accumulator": tensor_core("b200", promote=48)}, "would cut a block"),
        (linear, {"accumulator": tensor_core("b200", "nvfp4")}, "nvfp4, but the casts give mxfp4"),
        (linear, {"accumulator": tensor_core("b200", "mxfp4"), "input": None}, "give float32 by"),
        (lambda: nn.Conv1d(2, 2, 3), {}, "do not run along the sum: in a convolution's weight"),
        (lambda: nn.Conv1d(2, 2, 1, stride=2), {}, "do not run along the sum"),
        (lambda: nn.Conv1d(2, 2, 1, padding=1), {}, "do not run along the sum"),
        (crossed, {}, "do not run along the sum: .* different orders"),
        (crossed, {"accumulator": tensor_core("b200", promote=32)}, "different orders"),
    ],
)
def test_what_the_unit_cannot_do_is_refused(make, changes, cause):
    model = make()
    x = normal(2, 2, 70 if make is linear else 32)
    with simulate(model, on_b200("mxfp4", **changes)), pytest.raises(ValueError, match=cause):
        passes(model, x)


@pytest.mark.slow
def test_a_mixture_of_experts_from_transformers():
    from ....support.transformers_models import tiny

    (model, batch), results = tiny("mixtral", "grouped_mm"), []
    for how in (B200, None):
        with simulate(model, on_b200("mxfp8", accumulator=how, ops=("linear", "attention"))) as sim:
            loss = model(**batch).loss
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            assert sim.coverage().unrounded == ()
        results.append(torch.cat([g.flatten() for g in gradients]))
    assert 0 < (results[0] - results[1]).norm() < 0.02 * results[1].norm()


@pytest.mark.parametrize(
    ("fmt", "how", "options"),
    [
        (Cast("nvfp4", "stochastic"), B200, {}),
        ("mxfp4", B200, {"rotation": 32}),
        ("mxfp8", tensor_core("h100", promote=32), {"weight": Cast("e4m3", scale=0.5)}),
    ],
)
def test_a_second_derivative_is_that_of_the_rounded_values(fmt, how, options):
    model, results = Apply(functional.linear, normal(5, 40) / 8), []
    x = normal(6, 40, seed=1).requires_grad_()
    for accumulator in (how, None):
        torch.manual_seed(0)
        with simulate(model, on_b200(fmt, accumulator=accumulator, **options)):
            (dx,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
            results += torch.autograd.grad(dx.square().sum(), model.weight)
    assert (results[0] - results[1]).norm() < 1e-2 * results[1].norm()
