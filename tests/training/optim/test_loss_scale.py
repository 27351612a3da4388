"""Static and dynamic loss scales, and the steps that they skip."""

import pytest
import torch
from torch import nn, optim

import qfast
from qfast import Cast, Policy
from qfast._training.casts.watch import watchers
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits
from .helpers import one_weight, step_with


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gradients_are_rounded_while_scaled(dtype):
    for scale, expected in ((None, 0), (2.0**20, -(2.0**-10))):
        p, optimizer = one_weight(0.0, dtype, lr=2.0**20, grad="e5m2", loss_scale=scale)
        step_with(optimizer, p, 2.0**-30)
        assert p.item() == expected


def test_unscaling_first_allows_clipping():
    p, optimizer = one_weight(0.0, grad="e5m2", loss_scale=16)
    optimizer.scale(3.1 * p.sum()).backward()
    optimizer.unscale_()
    optimizer.unscale_()
    assert p.grad.item() == 3
    nn.utils.clip_grad_value_(p, 1.1)
    optimizer.step()
    assert_same_bits(p, torch.tensor([-1.1]))


def saturating(place, fmt):
    model = nn.Sequential(
        nn.Linear(2, 2), Quantizer(backward=fmt if "quantizer" in place else None)
    )
    if place.startswith("grad_"):
        qfast.simulate(model, Policy(**{place: fmt}))
    if "compiled" in place:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    grad = fmt if place == "optimizer" else None
    return model, QuantizedOptimizer(
        optim.SGD(model.parameters(), 1), grad=grad, loss_scale="dynamic"
    )


@pytest.mark.parametrize(
    ("place", "fmt", "scale"),
    [
        *((place, "e4m3", 256) for place in ("optimizer", "grad_output", "grad_weight")),
        pytest.param("compiled quantizer", "e4m3", 256, marks=pytest.mark.slow),
        ("quantizer", "e5m2", 32768),
        ("quantizer", "int8", 64),
        ("quantizer", "posit(8,1)", 4096),
        ("quantizer", Cast("int8", scale=4), 256),
        ("quantizer", "mxfp4", 65536),
        ("quantizer", "scaled(e2m1,16,scale=e4m3,rule=absmax)", 2048),
    ],
    ids=str,
)
def test_dynamic_scaling_backs_off_until_nothing_saturates(place, fmt, scale):
    model, optimizer = saturating(place, fmt)
    before = model[0].weight.clone()
    while torch.equal(model[0].weight, before) and optimizer.skipped_steps < 20:
        optimizer.zero_grad()
        optimizer.scale(model(torch.ones(1, 2)).sum()).backward()
        optimizer.step()
    assert optimizer.loss_scale == scale == 65536 / 2**optimizer.skipped_steps
    assert model[0].weight.isfinite().all()
    # Any other backward pass saturates as usual.
    assert not watchers
    assert (
        torch.autograd.grad(1e4 * model(torch.ones(1, 2)).sum(), model[0].weight)[0]
        .isfinite()
        .all()
    )


def test_a_skipped_step_changes_no_state_and_good_ones_raise_the_scale():
    p, optimizer = one_weight(
        momentum=0.9, master="float32", loss_scale=DynamicScale(8, interval=2)
    )
    scales = []
    for gradient in (torch.inf, 0.0, torch.nan, 0.0, 0.0):
        step_with(optimizer, p, gradient)
        scales.append(optimizer.loss_scale)
    assert (scales, p.item(), optimizer.state[p]["momentum_buffer"].item()) == (
        [4, 4, 2, 2, 4],
        1,
        0,
    )


def test_a_closure_is_called_once_and_its_loss_returned():
    p, optimizer = one_weight(master="float32", grad="e4m3", loss_scale=DynamicScale(512))
    calls = []

    def closure():
        optimizer.zero_grad()
        calls.append(p.sum())
        optimizer.scale(calls[-1]).backward()
        return calls[-1]

    assert [(optimizer.step(closure) is calls[-1], p.item()) for _ in range(2)] == [
        (True, 1),
        (True, 0),
    ]
    assert len(calls) == 2


def test_a_loss_that_was_not_scaled_is_refused():
    p, optimizer = one_weight(loss_scale=1000)
    p.sum().backward()
    with pytest.raises(RuntimeError, match=r"scale\(loss\)"):
        optimizer.step()
    assert (p.item(), p.grad.item()) == (1, 1)
