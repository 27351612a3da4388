"""Calls in any order, and steps that are dropped, interrupted or fail."""

import copy
import itertools
import sys
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from qfast import Cast
from qfast.compat.qtorch.optim import OptimLP
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal
from .helpers import (
    OPTIMIZERS,
    assert_same_parameters,
    network,
    one_weight,
    step_with,
    through_a_file,
)

EXACT = {
    "no casts": QuantizedOptimizer,
    "a loss scale": lambda plain: QuantizedOptimizer(plain, loss_scale=64),
    "exact casts": lambda plain: QuantizedOptimizer(
        plain, *["float32"] * 4, loss_scale=DynamicScale(8, interval=2)
    ),
    "OptimLP": lambda plain: OptimLP(plain, acc_quant=torch.clone),
}


class Run:
    """Each public method is one thing that a training script may do."""

    def __init__(self, make):
        self._make, self.model, self._batches = make, network(), 0
        self.optimizer = make(self.model[0].parameters())

    def backward(self):
        self._batches += 1
        loss = self.model(normal(4, 6, seed=self._batches)).square().mean()
        getattr(self.optimizer, "scale", lambda x: x)(loss).backward()
        return loss

    def unscale(self):
        getattr(self.optimizer, "unscale_", lambda: None)()

    def clip(self):
        self.unscale()
        for p in self._with_gradients():
            p.grad.clamp_(-0.05, 0.05)

    def clip_out_of_place(self):
        self.unscale()
        for p in self._with_gradients():
            p.grad = p.grad.clamp(-0.04, 0.04)

    def step(self):
        self.optimizer.step()

    def step_with_a_closure(self):
        self.optimizer.step(self.backward)

    def step_that_fails(self):
        with pytest.raises(ZeroDivisionError):
            self.optimizer.step(lambda: self.backward().item() / 0)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def zero_in_place(self):
        self.model.zero_grad(set_to_none=False)

    def drop(self):
        self.model.zero_grad()

    def drop_one(self):
        self.model[0].bias.grad = None

    def change_a_weight(self):
        self.model[0].weight.data[0] += 1

    def add_a_group(self):
        if len(self.optimizer.param_groups) == 1:
            self.model[2].zero_grad()
            self.optimizer.add_param_group({"params": self.model[2].parameters()})

    def assign_groups(self):
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [group | {"lr": group["lr"] / 2} for group in groups]

    def assign_state(self):
        self.optimizer.state = defaultdict(dict)

    def reload(self):
        self.optimizer.load_state_dict(through_a_file(self.optimizer.state_dict()))

    def be_copied(self):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def _with_gradients(self):
        groups = self.optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.grad is not None]


CALLS = [name for name in vars(Run) if not name.startswith("_")] + ["backward", "step"] * 4


@pytest.mark.filterwarnings("ignore:this optimizer state has no master")
@pytest.mark.parametrize("wrapper", EXACT)
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["SGD", "AdamW", "amsgrad", "fused"]),
    st.lists(st.sampled_from(CALLS), min_size=12, max_size=24),
)
def test_any_sequence_of_calls_gives_the_plain_optimizers_bits(wrapper, name, calls):
    plain, wrapped = Run(OPTIMIZERS[name]), Run(lambda p: EXACT[wrapper](OPTIMIZERS[name](p)))
    for call in ("backward", *calls, "backward", "step"):
        for run in (plain, wrapped):
            getattr(run, call)()
        assert_same_parameters(wrapped.model, plain.model)
    states = (run.optimizer.state_dict()["state"] for run in (wrapped, plain))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("loss_scale", [None, 1024, DynamicScale(1024)], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_the_step_after_a_dropped_one_is_ordinary(in_place, loss_scale):
    p, optimizer = one_weight(0.0, grad="e5m2", loss_scale=loss_scale)
    optimizer.scale(p.sum() * 1e9).backward()
    optimizer.unscale_()
    p.grad = p.grad.zero_() if in_place else None
    optimizer.scale(p.sum() * 3.1).backward()
    optimizer.step()
    assert (p.item(), optimizer.skipped_steps) == (-3, 0)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_gradient_that_overflowed_is_never_used(unscales):
    p, optimizer = one_weight(grad="e4m3", loss_scale=DynamicScale(512))
    optimizer.scale(p.sum()).backward()
    if unscales:
        optimizer.unscale_()
    optimizer.step()
    optimizer.step()
    assert (p.item(), optimizer.skipped_steps) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_gradient_keeps_its_own_scale_when_the_loss_scale_changes(dtype):
    p, optimizer = one_weight(0.0, dtype, loss_scale=DynamicScale(2, interval=1))
    early = optimizer.scale(p.sum())
    step_with(optimizer, p, 1.0)
    optimizer.step()
    early.backward()
    optimizer.step()
    assert (p.item(), optimizer.loss_scale) == (-4, 16)


def interrupted(function, count):
    """Raises KeyboardInterrupt at that line of qfast's optimizers, or of torch's."""
    lines = itertools.count()

    def trace(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not (module.startswith(("qfast", "torch.optim.sgd")) and "optim" in module):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sgd: QuantizedOptimizer(sgd, "int8", "int16", "int8", "int8", DynamicScale(4)),
        lambda sgd: QuantizedOptimizer(sgd, "int8", state="int8", loss_scale=4),
        lambda sgd: OptimLP(sgd, torch.round, 2, lambda g: g / 2, torch.round, torch.round),
    ],
    ids=["masters", "no masters", "OptimLP"],
)
@pytest.mark.parametrize("fused", [False, True])
def test_an_interrupt_at_any_line_leaves_nothing_stale(wrap, fused):
    outcomes = set()
    for count in itertools.count():
        p, calls = nn.Parameter(torch.zeros(1)), []
        optimizer = wrap(optim.SGD([p], 1, momentum=2.0**-9, fused=fused))
        optimizer.state[p]["momentum_buffer"] = torch.zeros(1)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        getattr(optimizer, "scale", lambda x: x)(p.sum() * 3.25).backward()
        if not interrupted(optimizer.step, count):
            break
        assert torch.is_grad_enabled()
        assert [*map(id, optimizer.param_groups[0]["params"] + [*optimizer.state])] == [id(p)] * 2
        assert optimizer.state[p]["momentum_buffer"].item() in (0, 3)
        before = p.item()
        outcomes.add(before)
        optimizer.step()
        assert (p.item(), len(calls)) == (before - 3, 1)
    assert outcomes == {0, -3}
    assert count > 200


def test_an_interrupted_unscale_can_be_repeated():
    for count in itertools.count():
        p, optimizer = one_weight(0.0, grad="e5m2", loss_scale=4)
        optimizer.scale(p.sum() * 3.1).backward()
        if not interrupted(optimizer.unscale_, count):
            break
        optimizer.unscale_()
        optimizer.step()
        assert p.item() == -3
    assert count > 20


@pytest.mark.parametrize(
    "wrap",
    [
        lambda adam: QuantizedOptimizer(adam, Cast("e4m3", "stochastic"), "e5m2", loss_scale=8),
        lambda adam: OptimLP(adam, Cast("e4m3"), 0.5, Cast("e5m2"), acc_quant=torch.clone),
    ],
    ids=["QuantizedOptimizer", "OptimLP"],
)
def test_a_step_that_fails_can_be_tried_again(wrap):
    runs = [Run(lambda p: wrap(optim.Adam(p, 0.1))) for _ in range(2)]
    for run in runs:
        run.backward()
    failing = runs[0].optimizer.param_groups[0]
    betas = failing.pop("betas")
    with pytest.raises(KeyError):
        runs[0].step()
    assert_same_parameters(runs[0].model, runs[1].model)
    failing["betas"] = betas
    for run in runs:
        torch.manual_seed(0)
        run.step()
    assert_same_parameters(runs[0].model, runs[1].model)
    assert_same_bits(*(run.model[0].bias.grad for run in runs))
