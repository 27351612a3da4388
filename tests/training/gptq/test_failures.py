"""What cannot work is refused by name, and no failure leaves a weight changed."""

import copy
import math

import pytest
import torch
from torch import nn

import qfast
from qfast import Cast, Packed, Policy
from qfast._training.gptq import run

from .cases import Product, same_bits

POLICY = Policy(weight="mxfp4")


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)]).to(dtype)


def fails(model, policies, batches, error, match=None):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=match):
        qfast.gptq(model, policies, batches)
    assert all(same_bits(x, before[name]) for name, x in model.state_dict().items())
    assert all(module.training for module in model.modules())
    qfast.observe(model).remove()  # neither would start if gptq had left its own behind
    qfast.simulate(model, POLICY).remove()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(weight=lambda x, axis: x.round()), "2.weight is a function"),
        (Policy(weight=Cast("int8", scale=qfast.Static())), "gptq keeps no state"),
        (Policy(weight="float64"), "2.weight cannot be packed: .* has 64 bits"),
        (Policy(weight="mxfp4", rotation=4), r"2 \(Linear\) is rounded after a rotation"),
        (Policy(weight=Cast("e5m2", scale=1e-9)), "2.weight: a value is past the range of float"),
        (Policy(weight=Cast("int4", scale=1e-9, overflow="ignore")), "2.weight: a value is past"),
    ],
)
def test_casts_that_cannot_work(policy, message):
    fails(network(), {"*": POLICY, "2": policy}, [torch.randn(4, 8)], ValueError, message)


def test_bad_arguments():
    x = torch.randn(4, 8)
    fails(network(), POLICY, x, TypeError, r"give \[batch\]")
    fails(network(), POLICY, iter([]), ValueError, "batches is empty")
    fails(network(), Policy("mxfp4"), [x], ValueError, "no product that has a `weight` cast")
    fails(network(), POLICY, [x, torch.randn(4, 7)], RuntimeError, "shapes cannot be multiplied")


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("place", [0, 1])
def test_inputs_that_are_not_finite(bad, place):
    batches = [torch.randn(4, 8), torch.randn(4, 8)]
    batches[place][1, 2] = bad
    fails(network(), POLICY, batches, ValueError, "0.weight: its inputs .* NaN or infinity")


def test_a_weight_that_is_not_finite():
    model = network()
    model[2].weight.data[0, 0] = math.inf
    fails(model, POLICY, [torch.randn(4, 8)], ValueError, "2.weight, which holds NaN or infinity")


def test_a_later_batch_that_sums_along_another_axis():
    model = Product((8, 8), lambda x, w: x @ (w if len(x) == 4 else w.T))
    fails(model, POLICY, [torch.randn(4, 8), torch.randn(5, 8)], ValueError, "another axis")


@pytest.mark.parametrize("size", [1e-18, 1, 1e15])
def test_singular_statistics(size):
    """One token, of any size, is still matched better than by plain rounding."""
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(1, 64)
    exact, plain = layer(x), x @ qfast.quantize(layer.weight, "mxfp4").T
    qfast.gptq(layer, POLICY, [x * size])
    assert (layer(x) - exact).norm() < (plain - exact).norm() / 2


def test_an_interrupt_while_the_model_runs():
    model, calls = network(), []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 3:  # in the last stage
            raise KeyboardInterrupt

    model[2].register_forward_hook(interrupt)
    fails(model, POLICY, [torch.randn(4, 8)], KeyboardInterrupt)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_among_the_writes(error, monkeypatch):
    model, unpack, was_written = network(torch.bfloat16), Packed.unpack, []
    first = model[0].weight.detach().clone()

    def failing(packed):
        was_written.append(not torch.equal(model[0].weight, first))
        if len(was_written) == 3:
            raise error
        return unpack(packed)

    monkeypatch.setattr(Packed, "unpack", failing)
    monkeypatch.setattr(run, "_BACKUP_IN_MEMORY", 200)
    fails(model, POLICY, [torch.randn(4, 8).bfloat16()], error)
    assert was_written == [False, True, True]


def test_the_callers_modes_change_nothing():
    x, models = torch.randn(16, 8), [network() for _ in range(3)]
    qfast.gptq(models[0], POLICY, [x])
    with torch.inference_mode():
        qfast.gptq(models[1], POLICY, [(x,)])
    with qfast.use_backend("portable"):
        qfast.gptq(models[2], POLICY, [{"input": x}])
    for each in zip(*[model.parameters() for model in models], strict=True):
        assert all(same_bits(p, each[0]) and p.requires_grad for p in each)
