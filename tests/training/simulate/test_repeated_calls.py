"""A call like an earlier one takes a shorter way, which must give and record the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from qfast import Cast, Policy, Scaled, observe, simulate
from qfast._training.simulate.modules import interceptor, routine
from qfast._training.simulate.modules.headroom import FEWEST_MODULES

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


def with_a_buffer_as_bias(model):
    del model.layer.bias
    model.layer.register_buffer("bias", torch.ones(32))
    return model(X)


def not_tracked(call):
    def run(model):
        with torch.no_grad():
            return call(model)

    return run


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
    "a buffer as bias": with_a_buffer_as_bias,
    "by keyword": lambda model: model(X, lambda layer, x: layer(input=x)),
    "transposed": lambda model: model(X.T.contiguous().T),
    "one token": lambda model: model(X[None, -1:]),
}
OTHER_CALLS |= {f"{name}, no_grad": not_tracked(call) for name, call in OTHER_CALLS.items()}


@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_another_kind_of_call_is_not_taken_for_a_repeat(call, monkeypatch):
    def run():
        model = Outer()
        with simulate(model, POLICY) as simulation:
            model(X), model(X)
            return [call(model), call(model)], simulation.coverage()

    results, coverage = run()
    monkeypatch.setattr(interceptor.repeats, "form_of", lambda *_: None)
    monkeypatch.setattr(routine, "run", lambda *_: routine.DECLINED)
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


@pytest.mark.parametrize(
    "fmt",
    [
        "nvfp4",
        "e4m3",
        Scaled("int8", "channel"),
        Scaled("e4m3", (2, 8)),
        Cast("int8", scale=0.1),
        Cast("mxfp4", "stochastic"),
        None,
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_repeat_with_no_gradients_has_the_bits_of_the_first_call(fmt, dtype):
    model, results = Outer().to(dtype), []
    with simulate(model, Policy(fmt, "mxfp4")):
        for _ in range(2):
            torch.manual_seed(0)
            results.append(model(X.view(2, 2, 32).to(dtype)))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "name", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_is_added_later_runs(name, everywhere):
    model, seen = Outer(), []
    holder, prefix = (nn.modules.module, "module_") if everywhere else (model.layer, "")
    with simulate(model, POLICY):
        model(X), model(X)
        with getattr(holder, f"register_{prefix}{name}")(lambda module, *_: seen.append(module)):
            model(X.clone().requires_grad_()).sum().backward()
    assert seen.count(model.layer) == 1


@pytest.mark.parametrize(
    ("holder", "name"), [(nn.Linear, "forward"), (nn.Module, "_call_impl"), (functional, "linear")]
)
def test_a_function_that_is_replaced_later_runs(holder, name, monkeypatch):
    model = Outer()
    with simulate(model, POLICY):
        y, original = [model(X), model(X)][1], getattr(holder, name)
        calls = []
        monkeypatch.setattr(holder, name, lambda *args: calls.append(args) or original(*args))
        assert_same_bits(model(X), y)
    assert any(args[0] is model.layer or args[0] is X for args in calls)


def test_a_large_model_gives_what_its_layers_do_alone():
    model, expected = nn.Sequential(*[nn.Linear(32, 32) for _ in range(FEWEST_MODULES)]), X
    with simulate(model, Policy("mxfp8", "mxfp4")):
        for layer in model:
            expected = layer(expected)
        assert_same_bits(model(input=X), expected)


def test_attention_that_was_passed_over_is_still_observed():
    model = nn.TransformerEncoderLayer(32, 2, 32)

    def records():
        with observe(model, ["e4m3"]) as observation:
            model(X)
        return len(observation.records())

    with simulate(model, POLICY):
        assert records() == records()
