"""What follows from a policy's formats, and would surprise someone who reads only the tables."""

from collections.abc import Iterator
from functools import lru_cache

import torch

from qfast._training.casts.cast import Cast, is_stochastic
from qfast._training.casts.function import FunctionCast
from qfast._training.casts.saturation import follows_the_loss_scale
from qref._formats import Format, Scaled, display_name

from ..operands.layout import has_tensor_scale
from .policy import ATTENTION, Policy

_LEAK = "so in a causal model later tokens change earlier results"


def name_of(cast: Cast) -> str:
    return f"function {cast.name}" if isinstance(cast, FunctionCast) else display_name(cast.fmt)


def caveats(
    policy: Policy, op: str, roles: tuple[str, ...], names: tuple[str, ...], dtype: str
) -> Iterator[str]:
    """For one covered operator. `roles`, `names` and `dtype` are a product's operands'."""
    of_activations = op in ("attention", "matmul")
    own = [name for name in names if name in ATTENTION and getattr(policy, ATTENTION[name])]
    for name in own:
        yield from _of_attention(policy, name)
    casts = [policy._given(name, role) for name, role in zip(names, roles, strict=True)]
    if any(follows_the_loss_scale(cast) for cast in (*casts, policy.output) if cast is not None):
        yield f"until it has a history, a Delayed scale comes from the tensor itself, {_LEAK}"
    may_sum_keys = of_activations and "Q" not in names and not policy._is_stored(names[-1])
    if policy.rotation and may_sum_keys and any(casts):
        yield f"in attention, the rotation of P and V runs along the keys, {_LEAK}"
    for role in ("input", "output") if roles.count("input") > len(own) else ("output",):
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
        for cast in (*casts, policy.grad_output):
            if cast is not None and cast.fmt is not None and not _fits(cast, dtype):
                yield (
                    f"products run in {dtype}, which does not hold every value of "
                    f"{display_name(cast.fmt)}{'' if cast.scale is None else ' times its scale'}, "
                    "so those operands are rounded again. Run the model in float32 to keep them"
                )


def _of_attention(policy: Policy, letter: str) -> Iterator[str]:
    """For an operand that has a role of its own."""
    cast = policy._given(letter, "input")
    assert cast is not None
    role, name = ATTENTION[letter], name_of(cast)
    shares = has_tensor_scale(cast) or isinstance(getattr(cast.fmt, "block", None), tuple)
    if not policy._is_stored(letter):
        if shares:
            yield f"the {role} in {name} shares a scale among tokens and samples, {_LEAK}"
        elif letter in "PV" and isinstance(cast.fmt, Scaled):
            yield f"the blocks of the {role} in {name} run along the keys, {_LEAK}"
    elif cast.fmt is None:
        yield f"the {role} {name} gets all tokens, and is a KV cache only if it keeps them apart"
    elif shares:
        yield f"in a KV cache, {name} takes its scales from one head of one token at a time"
    if policy._is_stored(letter) and is_stochastic(cast):
        yield f"a stochastic {role} cast draws afresh on each call, where a real cache rounds once"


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
