"""A call like an earlier one takes a shorter way, which must give and record the same."""

import pytest
import torch
from torch import nn

from qfast import Cast, Policy, observe, simulate
from qfast._training.simulate.modules import interceptor

from ...support.helpers import assert_same_bits, normal
from .products.test_passes import passes
from .test_simulate import assert_all_same

X = normal(4, 32)
POLICY = Policy("mxfp8", "mxfp4", "bfloat16", Cast("mxfp8", "stochastic"))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.table = nn.Linear(32, 32), nn.Parameter(normal(4, 32, seed=1))

    def forward(self, x, how=nn.Module.__call__):
        return how(self.layer, x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        return layer(x)


def in_autocast(model):
    with torch.autocast("cpu"):
        return model(X)


def without_bias(model):
    model.layer.bias = None
    return model(X)


def hooked(model):
    model.layer.register_forward_hook(lambda layer, _, y: layer.forward(y))
    return model(X)


def observed(model):
    with observe(model, ["e4m3"]) as observation:
        model(X)
    return torch.tensor(len(observation.records()))


OTHER_CALLS = {
    "batched": lambda model: model(X[None]),
    "float64": lambda model: model.double()(X.double()),
    "autocast": in_autocast,
    "no bias": without_bias,
    "custom Function": lambda model: model(X, Opaque.apply),
    "a weight as input": lambda model: model(X, lambda layer, _: layer(2 * model.table)),
    "sparse": lambda model: model(X.to_sparse()),
    "hooked": hooked,
    "observed": observed,
}


@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_another_kind_of_call_is_not_taken_for_a_repeat(call, monkeypatch):
    def run():
        model = Outer()
        with simulate(model, POLICY) as simulation:
            model(X), model(X)
            return [call(model), call(model)], simulation.coverage()

    results, coverage = run()
    monkeypatch.setattr(interceptor.repeats, "form_of", lambda *_: None)
    expected, expected_coverage = run()
    assert_all_same(results, expected)
    assert str(coverage) == str(expected_coverage)


@pytest.mark.parametrize(
    ("policy", "is_short"),
    [
        (POLICY, True),
        (Policy(output="e5m2", grad_output="e5m2"), True),
        *[(Policy(**{role: "e2m1"}), False) for role in ("bias", "grad_input", "grad_weight")],
    ],
)
def test_a_repeat_has_the_bits_of_the_first_call(policy, is_short, monkeypatch):
    layer, handled, handle = nn.Linear(32, 32), [], interceptor.handle
    monkeypatch.setattr(interceptor, "handle", lambda *args: handled.append(0) or handle(*args))
    results = []
    with simulate(layer, policy):
        for _ in range(2):
            torch.manual_seed(0)
            results.append(passes(layer, X))
    assert len(handled) == (1 if is_short else 2)
    for first, second in zip(*results, strict=True):
        assert_same_bits(second, first)
