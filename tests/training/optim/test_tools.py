"""A wrapped optimizer with hooks, schedulers, the compiler, GradScaler and a device."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode

from qfast import Cast, quantize
from qfast.compat.qtorch.optim import OptimLP
from qfast.nn import Quantizer
from qfast.optim import QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal
from .helpers import CASTS, OPTIMIZERS, assert_same_parameters, network
from .test_calls import EXACT, Run

ROUNDING = {
    "QuantizedOptimizer": lambda plain: QuantizedOptimizer(plain, "e2m1", master="float32"),
    "OptimLP": lambda plain: OptimLP(plain, Cast("e2m1"), acc_quant=torch.clone),
}
each_wrapper = pytest.mark.parametrize("wrap", ROUNDING.values(), ids=ROUNDING)


class Subclass(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@each_wrapper
@pytest.mark.parametrize("kind", ["SGD", "scheduled", "LBFGS", "subclass"])
def test_step_hooks_run_once_around_the_whole_step(wrap, kind):
    p, seen = nn.Parameter(torch.tensor([3.0])), []
    optim.SGD([p])  # from now on, the step of this class runs hooks
    plain = {"LBFGS": optim.LBFGS, "subclass": Subclass}.get(kind, optim.SGD)([p], lr=0.9)
    if kind == "scheduled":
        optim.lr_scheduler.StepLR(plain, 1)

    def hook(name):
        def record(given, args, kwargs):
            assert given is args[0] is optimizer
            assert given.param_groups[0]["params"][0] is p
            seen.append((name, p.item()))

        return record

    def closure():
        p.grad = (p.detach() > 2.5).float()
        return p.detach().clamp(min=2.5)

    handles = [plain.register_step_pre_hook(hook("pre"))]
    optimizer = wrap(plain)
    handles.append(optimizer.register_step_post_hook(hook("post")))
    expected = [("pre", 3), ("post", 2)]
    if kind != "subclass":
        handles.append(register_optimizer_step_pre_hook(hook("global pre")))
        handles.append(register_optimizer_step_post_hook(hook("global post")))
        expected = [("global pre", 3), *expected, ("global post", 2)]
    try:
        optimizer.step(closure)
    finally:
        for handle in handles:
            handle.remove()
    optimizer.step(closure)
    assert seen == expected


@each_wrapper
def test_state_dict_hooks_run_once_and_see_the_whole_state(wrap):
    p, seen = nn.Parameter(torch.ones(1, dtype=torch.bfloat16)), []
    optimizer = wrap(optim.SGD([p], 0.1, momentum=0.5))
    step = lambda: optimizer.step(lambda: p.sum().backward())  # noqa: E731
    step()

    def record(given, *state):
        assert given is optimizer
        assert given.param_groups[0]["params"][0] is next(iter(given.state)) is p
        seen.append(len(*state) if state else "no state")

    optimizer.register_state_dict_pre_hook(record)
    optimizer.optimizer.register_state_dict_post_hook(record)
    optimizer.register_state_dict_post_hook(lambda _, state: {"boxed": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["boxed"])
    optimizer.register_load_state_dict_pre_hook(record)
    optimizer.register_load_state_dict_post_hook(record)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["no state", 3, 3, "no state"]


@each_wrapper
def test_assignments_reach_the_wrapped_optimizer(wrap):
    optimizer = wrap(plain := optim.SGD([nn.Parameter(torch.ones(1))], 1))
    for name in ("param_groups", "state", "defaults"):
        setattr(optimizer, name, value := copy.copy(getattr(plain, name)))
        assert getattr(plain, name) is getattr(optimizer, name) is value


@each_wrapper
@pytest.mark.parametrize("before", [False, True])
def test_a_scheduler_may_be_made_before_or_after_wrapping(wrap, before):
    p = nn.Parameter(torch.tensor([6.0]))
    plain = optim.SGD([p], 2)
    scheduler = optim.lr_scheduler.ExponentialLR(plain, 0.5) if before else None
    optimizer = wrap(plain)
    scheduler = scheduler or optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    p.grad = torch.ones(1)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            optimizer.step()
            scheduler.step()
    assert p.item() == 3


@each_wrapper
@pytest.mark.slow
def test_a_step_may_be_called_from_compiled_code(wrap):
    runs = [Run(lambda p: wrap(optim.Adam(p, 0.3))) for _ in range(2)]
    for run, step in zip(
        runs, (runs[0].step, torch.compile(runs[1].step, backend="eager")), strict=True
    ):
        for _ in range(2):
            run.backward()
            step()
    assert_same_parameters(runs[0].model, runs[1].model)


def scaler_step(optimizer, scaler, p, gradient, unscales):
    optimizer.zero_grad()
    loss = getattr(optimizer, "scale", lambda x: x)((p.float() * gradient).sum())
    scaler.scale(loss).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("wrapper", EXACT)
def test_grad_scaler_gives_the_plain_optimizers_bits(wrapper, fused, unscales):
    results = []
    for wrap in (EXACT[wrapper], lambda plain: plain):
        p, scaler = nn.Parameter(normal(9)), torch.amp.GradScaler("cpu", 128, growth_interval=2)
        optimizer = wrap(optim.AdamW([p], 0.1, fused=fused))
        for seed, size in enumerate([1, torch.inf, 1, 1, torch.nan, 1]):
            scaler_step(optimizer, scaler, p, normal(9, seed=seed) * size, unscales)
        results.append(torch.cat([p, torch.tensor([scaler.get_scale()])]))
    assert_same_bits(*results)


@pytest.mark.parametrize("master", [None, "float32"])
@pytest.mark.parametrize(
    ("dtype", "fused", "unscales"),
    [
        *itertools.product([torch.float32, torch.bfloat16], [False, True], [False, True]),
        (torch.float16, True, False),  # GradScaler itself unscales no float16 gradient
    ],
    ids=str,
)
def test_grad_scaler_skips_and_the_gradient_is_rounded_unscaled(dtype, fused, unscales, master):
    p, scaler = nn.Parameter(torch.ones(1, dtype=dtype)), torch.amp.GradScaler("cpu", 1024)
    optimizer = QuantizedOptimizer(optim.SGD([p], 0.125, fused=fused), "e4m3", "e2m1", None, master)
    for gradient in (1.1, torch.inf):
        scaler_step(optimizer, scaler, p, gradient, unscales)
        assert p.item() == 0.875
    assert (scaler.get_scale(), optimizer.state_dict()["qfast"]["steps"]) == (512, 1)


def test_grad_scaler_keeps_a_float16_gradient_from_underflow():
    p, scaler = nn.Parameter(torch.zeros(1).half()), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer = QuantizedOptimizer(optim.SGD([p], 2.0**20, fused=True), grad="bfloat16")
    scaler_step(optimizer, scaler, p, 1.1 * 2.0**-30, unscales=False)
    assert_same_bits(p, -quantize(torch.tensor([1.1 * 2.0**-10]), "bfloat16"))


def test_a_failed_step_leaves_grad_scaler_no_scale():
    p, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", 128)
    optimizer = QuantizedOptimizer(optim.SGD([p], 0.125, fused=True), loss_scale=2)
    scaler.scale(p.sum()).backward()
    with pytest.raises(RuntimeError, match=r"scale\(loss\)"):
        scaler.step(optimizer)
    scaler_step(optimizer, scaler, p, 1.0, unscales=False)
    assert p.item() == 0.875


class HostTraffic(TorchDispatchMode):
    """Lists the values that are read, and the copies that go from one device to another."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.seen.append("read")
            return False
        result = function(*args, **(kwargs or {}))
        if "copy" in function.name() and len({args[-1].device, result.device}) > 1:
            self.seen.append("copy")
        return result


@pytest.mark.parametrize("grad", [Cast("int8", "stochastic", scale=0.5), "mxfp8", "posit8", None])
@pytest.mark.parametrize(("loss_scale", "expected"), [(8, []), ("dynamic", ["read"])])
def test_a_step_on_a_device_waits_only_for_a_dynamic_scale(grad, loss_scale, expected):
    model = nn.Sequential(network(torch.bfloat16), Quantizer("e4m3", grad, clip_gradient=True))
    sgd = OPTIMIZERS["SGD"](model.to("meta").parameters())
    optimizer = QuantizedOptimizer(sgd, **CASTS | {"grad": grad}, loss_scale=loss_scale)
    x = torch.empty(2, 6, dtype=torch.bfloat16, device="meta")
    for unscales in (False, True):
        with HostTraffic() as traffic:
            optimizer.scale(model(x).sum()).backward()
            if unscales:
                optimizer.unscale_()
            optimizer.step()
        assert traffic.seen == expected
