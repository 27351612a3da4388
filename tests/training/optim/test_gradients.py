"""Which scale a gradient carries, when something else comes between backward and step."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from qfast.optim import DynamicScale, QuantizedOptimizer

from .helpers import one_weight, step_with

SCALES = pytest.mark.parametrize("scale", [1024, "dynamic"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@SCALES
def test_a_pre_hook_sees_the_unscaled_gradient(scale):
    p, optimizer = one_weight(0.0, loss_scale=scale)
    optimizer.optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(p, 0.5))
    step_with(optimizer, p, 1.0)
    assert p.item() == -0.5


def test_a_hook_that_only_looks_costs_a_float16_gradient_nothing():
    p, optimizer = one_weight(0.0, torch.float16, lr=2.0**20, loss_scale=2.0**20)
    optimizer.register_step_pre_hook(lambda *_: None)
    step_with(optimizer, p, 2.0**-30)
    assert p.item() == -(2.0**-10)


@SCALES
@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda optimizer, p: torch.autograd.grad(optimizer.scale(3 * p.sum()), p), -1),
        (lambda optimizer, p: optimizer.scale(3 * p.sum()).backward(inputs=[p]), -4),
        (lambda optimizer, p: (3 * p.sum()).backward(), -4),
    ],
    ids=["a probe", "a scaled pass", "a penalty"],
)
def test_a_pass_between_unscaling_and_the_step(between, expected, scale):
    p, optimizer = one_weight(0.0, loss_scale=scale)
    optimizer.scale(p.sum()).backward()
    optimizer.unscale_()
    between(optimizer, p)
    optimizer.unscale_()
    assert p.grad.item() == -expected
    optimizer.step()
    assert p.item() == expected


def test_a_later_loss_that_was_not_scaled_gets_a_warning():
    p, optimizer = one_weight(loss_scale=1024)
    step_with(optimizer, p, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    p.sum().backward()
    with pytest.warns(UserWarning, match="has not been called since the last step"):
        optimizer.step()


@SCALES
def test_a_group_that_is_added_after_unscaling(scale):
    (p, optimizer), q = one_weight(0.0, loss_scale=scale), nn.Parameter(torch.zeros(1))
    optimizer.scale((p + q).sum()).backward()
    optimizer.unscale_()
    optimizer.add_param_group({"params": [q]})
    optimizer.step()
    assert (p.item(), q.item()) == (-1, -1)


def test_a_kept_gradient_may_be_replaced_before_more_is_added():
    p, optimizer = one_weight(0.0, loss_scale=1024)
    step_with(optimizer, p, 1.0)
    p.grad = p.grad.clone()  # as when DDP rebuilds its buckets
    optimizer.scale(p.sum()).backward()
    optimizer.step()
    assert p.item() == -3


@SCALES
def test_gradients_that_share_memory_are_unscaled_once(scale):
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    optimizer = QuantizedOptimizer(optim.SGD(weights, 1), loss_scale=scale)
    (expanded,) = torch.autograd.grad(optimizer.scale(weights[0].sum()), weights[0])
    weights[0].grad, weights[1].grad = expanded, expanded.clone()
    weights[2].grad = weights[1].grad.view(2)
    optimizer.step()
    assert torch.cat(weights).tolist() == [-1] * 6


@pytest.mark.parametrize("scale", [8, DynamicScale(1024)])
def test_optimizers_may_share_a_loss(scale):
    (p, a), (q, b) = (one_weight(0.0, grad=fmt, loss_scale=scale) for fmt in ("e4m3", None))
    for _ in range(3):
        p.grad = q.grad = None
        a.scale(b.scale((p + q).sum())).backward()
        a.step()
        b.step()
    expected = (-3, -3, 8) if scale == 8 else (-1, -3, 256)  # 1024 and 512 are past e4m3
    assert (p.item(), q.item(), b.loss_scale) == expected
    with pytest.raises(ValueError, match="different loss_scale"):
        one_weight(loss_scale=4)[1].scale(b.scale(q.sum()))


def test_what_a_resumed_run_would_lose_gets_a_warning():
    model = nn.Linear(1, 1)
    optimizer, other = (
        QuantizedOptimizer(optim.Adam(model.parameters()), master="float32", loss_scale=scale)
        for scale in (None, "dynamic")
    )
    model(torch.ones(1)).backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="resumes at 1"):
        other.load_state_dict(optimizer.state_dict())
    model.bias.requires_grad_(False)
    with pytest.warns(UserWarning, match="masters of 1 are lost"):
        get_optimizer_state_dict(model, optimizer)


def test_complex_parameters_are_scaled_but_not_rounded():
    p = nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    optimizer = QuantizedOptimizer(optim.SGD([p], 1), loss_scale="dynamic")
    optimizer.scale(p.imag.sum()).backward()
    optimizer.step()
    with pytest.raises(TypeError, match="complex"):
        QuantizedOptimizer(optim.SGD([p], 1), weight="e4m3").step()
    assert p.item() == -1j
