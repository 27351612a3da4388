"""Makes torch's activation checkpointing recompute under the simulation that saw the first pass.

A recomputation runs during the backward pass, outside every module's forward, and torch has no hook
for it. So its two entry points are wrapped, once. Outside a simulation the wrappers do nothing.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

Function = Callable[..., Any]


@cache
def install(resumer: Callable[[Function], Function]) -> None:
    from torch.utils import checkpoint

    def wrap(entry: Function, position: int) -> Function:
        @wraps(entry)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return entry(*args[:position], resumer(args[position]), *args[position + 1 :], **kwargs)

        return wrapper

    module: Any = checkpoint
    module.CheckpointFunction.forward = staticmethod(wrap(module.CheckpointFunction.forward, 1))
    name = "_checkpoint_without_reentrant_generator"
    setattr(module, name, wrap(getattr(module, name), 0))
