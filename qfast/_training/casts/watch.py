"""Which backward passes belong to a dynamically scaled loss.

A thread is no guide to that, since autograd runs the passes of all threads on one thread for each
device. So a pass is known by its id. Reentrant checkpointing starts a nested pass with a new id,
which inherits a mark from the node that started it.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from qfast._torch import (
    after_backward_pass,
    backward_pass_id,
    in_marked_pass,
    mark_nested_passes,
    not_compiled,
    transforms_active,
)


class _Watch:
    """Marks a running pass. Only that pass's final callback refers to it, so it also leaves
    `watchers` when the pass fails."""

    def __init__(self) -> None:
        self.pass_id = backward_pass_id()

    def end(self) -> None:
        watchers.pop(self.pass_id, None)


watchers: "weakref.WeakValueDictionary[int, _Watch]" = weakref.WeakValueDictionary()


def is_watched() -> bool:
    """Whether the running backward pass is that of a dynamically scaled loss, or nested in one."""
    return bool(watchers) and (backward_pass_id() in watchers or in_marked_pass())


@not_compiled  # it needs autograd's own graph, which does not exist while the compiler traces
def watch(loss: Tensor) -> None:
    """Watch each backward pass that goes through `loss`, from there until it ends."""
    if not transforms_active():
        _check_autograd()
    _add_hooks(loss)


def _add_hooks(loss: Tensor) -> None:
    loss.register_hook(_begin)
    # Only a node that is written in Python starts a nested pass.
    seen: set[Any] = {loss.grad_fn, None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if isinstance(node, BackwardCFunction) and __name__ not in node.metadata:
            node.metadata[__name__] = node.register_prehook(_hand_down)
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def _begin(_: Tensor) -> None:
    if backward_pass_id() not in watchers:
        started = _Watch()
        after_backward_pass(started.end)
        watchers[started.pass_id] = started


def _hand_down(_: object) -> None:
    if backward_pass_id() in watchers:
        mark_nested_passes()


class _Nested(torch.autograd.Function):
    """Starts a nested backward pass through `inner`, as a reentrant checkpoint does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: list[Tensor]) -> Tensor:
        ctx.inner = inner
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        torch.autograd.backward(ctx.inner)
        return gradients[0], None


@cache
def _check_autograd() -> None:
    """Tries pass ids and marks once. torch does not promise their behaviour, and if it changed,
    overflows would go unnoticed."""
    seen = []

    def look(_: Tensor) -> None:
        seen.append((backward_pass_id() in watchers, in_marked_pass()))

    with torch.inference_mode(False), torch.enable_grad():
        outer, inner = (torch.zeros((), device="cpu", requires_grad=True) for _ in range(2))
        for leaf in (outer, inner):
            leaf.register_hook(look)
        loss = _Nested.apply(outer, [inner]).clone()
        _add_hooks(loss)
        loss.backward()
        inner.backward()
    if seen != [(False, True), (True, False), (False, False)]:
        raise RuntimeError(
            f"with torch {torch.__version__}, qfast cannot tell which backward pass a dynamic loss "
            "scale belongs to. Give loss_scale a number, or upgrade qfast"
        )
