"""A function as a cast."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qfast
from qfast import Policy, observe, quantize, simulate

from ....support.helpers import assert_same_bits, normal
from .test_attention import CAUSAL, QKV
from .test_passes import BLOCKS, Apply, assert_equal, passes, wide

ROLES = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight", "bias")


def blocks(x, axis):
    return quantize(x, BLOCKS, axis=axis)


def ternary(x, axis):
    """It writes to its argument, and its own derivative is zero."""
    scale = x.abs().mean(axis, keepdim=True)
    return x.div_(scale).round_().clamp_(-1, 1).mul_(scale)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 6), lambda: nn.Conv1d(6, 4, 2, groups=2)])
def test_in_each_role_it_gets_the_axis_that_blocks_would_have(role, make):
    layer, x, results = make().double(), wide(3, 6, 8), []
    for cast in (blocks, BLOCKS):
        with simulate(layer, Policy(**{role: cast}), strict=True) as sim:
            results.append(passes(layer, x))
        results.append([(e.product, e.operand, e.axis) for e in sim.coverage().covered if e.cast])
    assert_equal(results[0], results[2])
    assert results[1] == results[3]


@pytest.mark.parametrize("roles", [("query", "key", "value"), ("probabilities", "value")])
def test_in_attention(roles):
    results = []
    for cast in (blocks, BLOCKS):
        with simulate(CAUSAL, Policy(**dict.fromkeys(roles, cast)), strict=True):
            results.append(passes(CAUSAL, *QKV))
    assert_equal(*results)


def test_its_gradient_is_straight_through_and_it_cannot_write_to_the_model():
    x, w = wide(5, 8), wide(6, 8, seed=1)
    model, policy = Apply(functional.linear, w.clone()), Policy(ternary, ternary, ternary)
    with simulate(nn.Sequential(model), policy) as sim:
        y, g, dx, dw = passes(model, x)
        with torch.no_grad():
            again = [model(x), model(x)]
    expected = ternary(ternary(x.clone(), -1) @ ternary(w.clone(), -1).T, -1)
    assert_equal([y, *again], [expected] * 3)
    assert_equal([dx, dw], [g @ ternary(w.clone(), 0), g.T @ ternary(x.clone(), 0)])
    assert_equal([model.weight.detach(), x], [w, wide(5, 8)])
    assert {e.cast for e in sim.coverage().covered} == {ternary, None}
    assert "function ternary" in repr(sim.coverage())
    assert "weight=<function ternary>" in repr(policy)


def test_the_result_of_an_activation():
    model, x = nn.Tanh(), wide(5, 8)
    with simulate(model, Policy(output=ternary, ops="activation")):
        y, g, dx = passes(model, x)
    assert_same_bits(y, ternary(x.tanh(), -1))
    torch.testing.assert_close(dx, g * (1 - x.tanh() ** 2))


def test_in_a_quantizer():
    x = wide(5, 8)
    y, g, dx = passes(qfast.nn.Quantizer(ternary, blocks), x)
    assert_equal([y, dx, x], [ternary(x.clone(), -1), blocks(g, -1), wide(5, 8)])
    with pytest.raises(ValueError, match="forward function <lambda> in a Quantizer"):
        qfast.nn.Quantizer(lambda x, axis: x[0])(x)
    with pytest.raises(ValueError, match="clip_gradient needs"):
        qfast.nn.Quantizer(ternary, clip_gradient=True)


@pytest.mark.parametrize("role", ["weight", "output", "grad_output", "grad_input"])
@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x, axis: x.mean(axis, keepdim=True), ValueError, "returned one of shape"),
        (lambda x, axis: x.half(), ValueError, "returned one of dtype torch.float16"),
        (lambda x, axis: x.to("meta"), ValueError, "returned one of device meta"),
        (lambda x, axis: (x, 1), TypeError, "must return a tensor, got tuple"),
        (lambda x, axis: 1 / 0, ZeroDivisionError, ""),
    ],
)
def test_a_bad_result_names_the_module(role, function, kind, message):
    model = nn.ModuleDict({"head": nn.Linear(8, 8)})
    place = f"the {role} function <lambda> in head"
    with (
        pytest.raises(kind, match=f"{place}.*{message}"),
        simulate(model, Policy(**{role: function})),
    ):
        passes(model.head, normal(4, 8))


def test_what_cannot_take_a_function_says_so():
    with pytest.raises(TypeError, match=r"weight: .* function\(tensor, axis\)"):
        Policy(weight=lambda x: x)
    with pytest.raises(ValueError, match="input: a tensor core needs"):
        Policy(blocks, "e4m3", accumulator=qfast.tensor_core("h100"))
    with pytest.raises(ValueError, match="no function"):
        simulate(nn.Linear(4, 4), Policy(weight=blocks), cache_weights=True)


def test_it_is_called_once_for_each_use_whatever_caches_or_observes():
    calls = []

    def counting(x, axis):
        calls.append(x.shape)
        return x

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    policies = {"0": Policy(weight="e4m3"), "1": Policy(weight=counting)}
    with simulate(model, policies, cache_weights=True), torch.no_grad():
        for _ in range(3):
            model(normal(2, 4))
        with observe(model, "e4m3"):
            model(normal(2, 4))
    assert calls == [(3, 4)] * 4


def test_each_expert_is_a_tensor_of_its_own_and_round_weights_takes_a_function():
    def by_tensor(x, axis):
        return x.sign() * x.abs().max()

    x, w = wide(3, 5, 8), wide(3, 8, 6, seed=1)
    model = Apply(torch.bmm, w.clone())
    assert qfast.round_weights(model, Policy(weight=by_tensor), x) == ["weight"]
    assert_same_bits(model.weight.detach(), torch.stack([by_tensor(each, 0) for each in w]))


def test_it_does_not_hide_an_infinite_gradient_from_a_loss_scale():
    layer = nn.Linear(4, 4)
    before = layer.weight.detach().clone()
    optimizer = qfast.optim.QuantizedOptimizer(
        torch.optim.SGD(layer.parameters(), 1), loss_scale="dynamic"
    )
    with simulate(layer, Policy(grad_output=lambda x, axis: x.clamp(-1, 1))):
        optimizer.scale(layer(normal(2, 4)).sum() * 1e38).backward()
    optimizer.step()
    assert_same_bits(layer.weight.detach(), before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled():
    torch.compiler.reset()
    layer, x = nn.Linear(8, 6).double(), wide(5, 8)
    with simulate(layer, Policy(ternary, blocks, ternary, blocks), strict=True):
        got = passes(torch.compile(layer, fullgraph=True, backend="eager"), x)
        assert_equal(got, passes(layer, x))
