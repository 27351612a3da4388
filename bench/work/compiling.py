"""Runs a peer under `torch.compile`, or fails: it never falls back to eager code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Step = Callable[[Any], Any]


def round_trip(
    x: Any, narrow: Step, widen: Step, graphs: int, has_e8m0: bool = False
) -> Callable[[], Any]:
    """`widen(narrow(x))`: eager if `graphs` is 0, and otherwise compiled as one graph or as two.

    Either can be the faster, since a step that does not vectorize slows all that is fused with it.
    It discards whatever was compiled before.
    """
    if graphs == 1:
        return partial(_compiled([lambda x: widen(narrow(x))], has_e8m0)[0], x)
    first, second = _compiled([narrow, widen], has_e8m0) if graphs else (narrow, widen)
    return lambda: second(first(x))


def _compiled(steps: list[Step], has_e8m0: bool) -> list[Step]:
    def only_traced(step: Step) -> Step:
        def traced(x: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                raise RuntimeError("torch.compile ran it uncompiled")
            return step(x)

        return traced

    torch.compiler.reset()  # the rows share their code, so would reach the limit on recompiles
    options: Any = {"post_grad_custom_pre_pass": _keep_e8m0_as_bytes} if has_e8m0 else None
    return [
        torch.compile(
            only_traced(step), backend="inductor", fullgraph=True, dynamic=False, options=options
        )
        for step in steps
    ]


def _keep_e8m0_as_bytes(graph: torch.fx.Graph) -> None:
    """Inductor has no C++ type for E8M0, and torchao only views bytes as that and back."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype):
        if node.args[1] is torch.float8_e8m0fnu:
            node.update_arg(1, torch.uint8)
