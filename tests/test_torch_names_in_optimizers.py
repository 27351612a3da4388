"""What the optimizers and Quantizer rely on torch to do, through qfast/_torch.py."""

import functools
import threading
import weakref

import pytest
import torch
from functorch.compile import aot_function, nop
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from qfast import _torch as names
from qfast._training.casts import watch
from qfast._training.optim import checkpoint as distributed_checkpoint
from qfast.nn import Quantizer
from qfast.optim import QuantizedOptimizer


def sgd(kind=optim.SGD, **options):
    p = nn.Parameter(torch.ones(1))
    p.grad = torch.ones(1)
    return p, kind([p], 1, **options)


def test_hooks_are_kept_where_the_wrapper_looks():
    _, optimizer = sgd()
    pairs = {
        "step": names.STEP_HOOKS,
        "state_dict": names.SAVE_HOOKS,
        "load_state_dict": names.LOAD_HOOKS,
    }
    for call, pair in pairs.items():
        for when, name in zip(("pre", "post"), pair, strict=True):
            getattr(optimizer, f"register_{call}_{when}_hook")(name)
            assert list(getattr(optimizer, name).values()) == [name]


@pytest.mark.parametrize("patch", [None, "scheduler", "compiler", "somebody's"])
def test_a_step_can_be_taken_without_its_hooks(patch):
    p, optimizer = sgd(type("Own", (optim.SGD,), {}))
    calls, step = [], optimizer.step
    if patch == "scheduler":
        optim.lr_scheduler.StepLR(optimizer, 1)
    elif patch == "compiler":
        type(optimizer).step = torch.compiler.disable(type(optimizer).step)
    elif patch:
        optimizer.step = functools.wraps(step)(lambda: calls.append("patch") or step())
    with register_optimizer_step_pre_hook(lambda *_: calls.append("hook")):
        names.step_without_hooks(optimizer)()
    assert (p.item(), calls) == (0, ["patch", "hook"] if patch == "somebody's" else [])


@pytest.mark.filterwarnings("error")
def test_a_scheduler_asks_whether_its_optimizer_has_stepped():
    schedulers = [optim.lr_scheduler.StepLR(sgd()[1], 1) for _ in range(2)]
    setattr(schedulers[0].optimizer, names.HAS_STEPPED, True)
    schedulers[0].step()
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        schedulers[1].step()


@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_leaves_its_work_to_a_fused_optimizer(unscales):
    (p, optimizer), scaler, seen = sgd(fused=True), torch.amp.GradScaler("cpu", 8), []
    assert getattr(optimizer, names.UNSCALES_ITSELF)
    assert not hasattr(sgd()[1], names.UNSCALES_ITSELF)
    notes = (names.GRAD_SCALE, names.FOUND_INF)
    optimizer.register_step_pre_hook(lambda *_: seen.extend(vars(optimizer)[n] for n in notes))
    scaler.scale(p.sum() * torch.inf).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert seen == [None if unscales else 8, 1]
    assert not vars(optimizer).keys() & notes


@pytest.mark.parametrize("foreach", [False, True])
def test_a_write_changes_a_version(foreach):
    p, optimizer = sgd(foreach=foreach)
    before = [names.version_of(x) for x in (p, p.grad)]
    optimizer.step()
    assert (names.version_of(p) > before[0], names.version_of(p.grad)) == (True, before[1])
    p.sum().backward()
    assert names.version_of(p.grad) > before[1]
    with torch.inference_mode():
        assert names.version_of(torch.ones(1)) == 0


@pytest.mark.slow
def test_the_compiler_can_be_kept_out():
    is_compiling = names.not_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.zeros(())) == 0


def test_a_traced_gradient_is_told_from_a_real_one():
    seen = []

    def double(x):
        (y := x * 2).register_hook(lambda gradient: seen.append(names.is_traced(gradient)))
        return y + 1

    for function in (double, aot_function(double, nop)):
        function(torch.ones(1, requires_grad=True)).backward()
    assert seen == [False, True]


def test_distributed_checkpoint_is_known_as_the_caller():
    seen = set()

    class Spy(optim.SGD):
        def __getattribute__(self, name):
            if name in ("step", "state", "state_dict", "load_state_dict"):
                seen.add((name, distributed_checkpoint.in_get_or_set_state_dict()))
            return super().__getattribute__(name)

    model, options = nn.Linear(1, 1), StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer = Spy(model.parameters(), 1, momentum=0.5)
    seen.clear()
    state = get_optimizer_state_dict(model, optimizer, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    assert seen == {(name, True) for name in ("step", "state", "state_dict", "load_state_dict")}
    assert not distributed_checkpoint.in_any_call()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_nested_pass_has_its_own_id_and_inherits_the_mark_on_any_thread():
    seen = []

    def look(_):
        seen.append((names.backward_pass_id(), names.in_marked_pass(), threading.get_ident()))

    def descend(x, depth):
        if depth:
            return checkpoint(descend, x, depth - 1, use_reentrant=True)
        if torch.is_grad_enabled():
            x.register_hook(look)
        return x * 2

    x = torch.ones((), requires_grad=True)
    x.register_hook(look)
    y = descend(x, 64)
    y.grad_fn.register_prehook(lambda _: names.mark_nested_passes())
    y.backward()
    look(None)
    ids, marks, threads = zip(*seen, strict=True)
    assert ids[0] > ids[1] > ids[2] == -1
    assert marks == (True, False, False)
    assert threads[0] != threads[1]


@pytest.mark.parametrize("fails", [False, True])
def test_a_pass_lets_go_of_its_callback(fails):
    x, calls, alive = torch.ones((), requires_grad=True), [], weakref.WeakSet()

    def queue(_):
        alive.add(callback := lambda: calls.append("end"))
        names.after_backward_pass(callback)

    y = x * 2
    y.register_hook(queue)
    x.register_hook(lambda _: calls.append(len(alive)) or (1 / 0 if fails else None))
    try:
        y.backward()
    except ZeroDivisionError:
        calls.append("failed")
    assert (calls, len(alive)) == ([1, "failed" if fails else "end"], 0)


@pytest.mark.parametrize("name", ["mark_nested_passes", "backward_pass_id"])
def test_a_dynamic_scale_is_refused_if_autograd_has_changed(name, monkeypatch):
    p, optimizer = sgd()
    monkeypatch.setattr(watch, name, lambda: -1)
    watch._check_autograd.cache_clear()
    with pytest.raises(RuntimeError, match="cannot tell which backward pass"):
        QuantizedOptimizer(optimizer, loss_scale="dynamic").scale(p.sum())


def test_a_child_has_a_slot_under_each_name():
    model = nn.Sequential(child := nn.ReLU(), child)
    names.own_children(model)["1"] = other = nn.Tanh()
    assert list(model) == [child, other]


def test_every_conversion_goes_through_the_module(monkeypatch):
    class Stubborn(names.ConvertingModule):
        def _converted(self, convert, x):
            return x + 1

    model = nn.Sequential(Stubborn())
    model[0].register_buffer("count", torch.zeros(()))
    model.half().bfloat16().to(torch.float64).type(torch.int8).cpu()
    assert (model[0].count.item(), model[0].count.dtype) == (5, torch.float32)
    monkeypatch.delattr(nn.Module, "_apply")
    with pytest.raises(RuntimeError, match="converts modules"):
        Quantizer()


def test_a_pass_that_adds_to_gradients_is_told_from_one_that_returns_them():
    (p, _), (other, _), seen = sgd(), sgd(), []
    runs = (
        lambda y: y.backward(),
        lambda y: y.backward(inputs=[p]),
        lambda y: y.backward(inputs=[other]),
        lambda y: torch.autograd.grad(y, p),
    )
    for run in runs:
        (y := (p * other).sum()).register_hook(lambda _: seen.append(names.adds_to_gradients([p])))
        run(y)
    assert seen == [True, True, False, False]


def test_step_pre_hooks_are_found():
    _, optimizer = sgd()
    assert not names.has_step_pre_hooks(optimizer)
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        with register(lambda *_: None):
            assert names.has_step_pre_hooks(optimizer)
