"""Runs batches through a model, and sets its scales from what they showed."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qfast._torch import force_eager, own_buffers

from .store import Place, Store
from .summary import Summary

Loss = Callable[[Module, Any], Tensor]


def calibrate_stores(
    model: Module, stores: Sequence[Store], batches: Iterable[Any], loss: Loss | None
) -> None:
    """No scale changes unless every batch has run."""
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. For one batch, "
            "give [batch]"
        )
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a function of the model and a batch, got {loss!r}")
    if any(store.seen is not None for store in stores):
        raise RuntimeError("this model is already being calibrated")
    slots = {table: dict(table.slots) for store in stores for table in store.tables}
    try:
        for store in stores:
            store.seen = {}
        _run(model, batches, loss)
        values = [
            (store.slot(place), store.slot(place).calibrated(seen))
            for store in stores
            for place, seen in _pooled(store).items()
            if seen.count
        ]
    except BaseException:
        for table, before in slots.items():
            table.slots = before
        raise
    finally:
        for store in stores:
            store.seen = None
    for slot, value in values:
        slot.load(value)


def _run(model: Module, batches: Iterable[Any], loss: Loss | None) -> None:
    has_run = False
    with ExitStack() as stack:
        stack.enter_context(_kept(model))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.callback(force_eager()[1])
        stack.enter_context(torch.set_grad_enabled(loss is not None))
        for module in model.modules() if loss is None else ():
            module.training = False  # `eval` may do more, such as merge an adapter into its weight
        for batch in batches:
            has_run = True
            if loss is not None:
                _backward(model, loss(model, batch))
            elif isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch) if isinstance(batch, tuple | list) else model(batch)
    if not has_run:
        raise ValueError("batches is empty. If it is an iterator, it may have been used up")


@contextmanager
def _kept(model: Module) -> Iterator[None]:
    """Puts back each module's mode and buffers."""
    before = {module: (module.training, dict(own_buffers(module))) for module in model.modules()}
    buffers = [x for x in model.buffers() if not torch.nn.parameter.is_lazy(x)]
    copies = [(x, x.detach().clone()) for x in buffers if x.layout == torch.strided]
    try:
        yield
    finally:
        for module, (training, own) in before.items():
            module.training = training
            own_buffers(module).update(own)
        for x, copy in copies:
            if not torch.equal(x, copy):
                x.data = copy if x.shape != copy.shape else x.data.copy_(copy)


def _backward(model: Module, value: Any) -> None:
    """A backward pass that leaves every `grad` as it was."""
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.grad_fn is not None):
        got = type(value).__name__
        if isinstance(value, Tensor):
            got = f"one of shape {tuple(value.shape)} with requires_grad={value.requires_grad}"
        raise ValueError(f"loss must return a tensor of one element that has a gradient, got {got}")
    nodes: list[Any] = [value.grad_fn]
    found = {value.grad_fn, None}
    for node in nodes:
        earlier = {each for each, _ in node.next_functions} - found
        found |= earlier
        nodes += earlier
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    # `grad` runs none of the hooks that follow a gradient's accumulation, which may step an
    # optimizer. A reentrant checkpoint refuses it.
    if not any("Checkpoint" in node.name() for node in nodes):
        torch.autograd.grad(value, leaves, allow_unused=True)
        return
    gradients = {x: x.grad for x in (*model.parameters(), *leaves)}
    try:
        for x in gradients:
            x.grad = None
        value.backward()
    finally:
        for x, gradient in gradients.items():
            x.grad = gradient


def _pooled(store: Store) -> dict[Place, Summary]:
    """What all ranks saw, merged in the same order on each."""
    assert store.seen is not None
    seen = dict(store.seen)
    if store.syncs:
        own = {place: each for place, each in seen.items() if store.slot(place).cast._state.sync}
        for place, every in store.gathered(own, "calibration").items():
            seen[place] = every[0]
            for other in every[1:]:
                seen[place].merge(other)
    return seen
