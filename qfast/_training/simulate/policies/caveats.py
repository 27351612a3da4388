"""What follows from a policy's formats, and would surprise someone who reads only the tables."""

from collections.abc import Iterator
from functools import lru_cache

import torch

from qfast._training.casts.cast import Cast
from qref._formats import Format, Scaled, display_name

from ..operands.layout import has_tensor_scale
from .policy import Policy

_LEAK = "so in a causal model later tokens change earlier results"


def caveats(policy: Policy, op: str, roles: tuple[str, ...], dtype: str) -> Iterator[str]:
    """For one covered operator. `roles` are a product's operands', and `dtype` theirs."""
    of_activations = op in ("attention", "matmul")
    for role in ("input", "output") if "input" in roles else ("output",):
        cast = getattr(policy, role)
        if cast is None or not isinstance(cast.fmt, Scaled):
            continue
        name = display_name(cast.fmt)
        by_channel = role == "output" and cast.fmt.block == "channel"
        if has_tensor_scale(cast) or isinstance(cast.fmt.block, tuple) or by_channel:
            yield f"an {role} in {name} shares a scale among tokens and samples, {_LEAK}"
        elif of_activations:
            yield f"in attention, an {role} in {name} has blocks that run along the keys, {_LEAK}"
        if of_activations and role == "output":
            yield (
                f"attention scores are rounded to {name} before they are masked, so a masked key "
                "can set its block's scale"
            )
    if dtype in ("float16", "bfloat16") and policy.accumulator is None:
        for cast in (getattr(policy, role) for role in (*roles, "grad_output")):
            if cast is not None and not _fits(cast, dtype):
                yield (
                    f"products run in {dtype}, which does not hold every value of "
                    f"{display_name(cast.fmt)}{'' if cast.scale is None else ' times its scale'}, "
                    "so those operands are rounded again. Run the model in float32 to keep them"
                )


def _fits(cast: Cast, dtype: str) -> bool:
    fmt = cast.fmt
    if isinstance(fmt, Scaled):
        return fmt._rule._is_exact and _holds(dtype, fmt.element)
    return cast.scale is None and _holds(dtype, fmt)


@lru_cache(maxsize=64)
def _holds(dtype: str, fmt: Format) -> bool:
    if fmt.bits > 16:  # a 16-bit dtype cannot hold them all
        return False
    values = torch.tensor(fmt.values(), dtype=torch.float64, device="cpu")
    return torch.equal(values.to(getattr(torch, dtype)).double(), values)
