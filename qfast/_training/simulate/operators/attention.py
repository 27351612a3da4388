"""Decomposes torch's fused attention operators into their products."""

import math
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qfast._torch import dense_mask, with_side_effects

from ..frames.site import Site, is_dense_float
from ..operands import jagged
from ..operands.contraction import Labels, contraction, matmul_labels
from ..operands.layout import Dims
from ..policies.policy import WRITTEN_OUT, Policy
from ..products.hadamard import unrotate
from ..products.precision import result_dtype
from ..products.rotation import round_rotated

_INPUTS = ("input", "input")


def _without_overrides(function: Any) -> Any:
    """The same code, but it does not hand itself back to a torch function mode."""
    names = vars(functional) | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_multi_head = _without_overrides(functional.multi_head_attention_forward)


def multi_head(site: Site, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own steps, each of which the mode then sees."""
    projection = args[11] if len(args) > 11 else kwargs["out_proj_weight"]
    return site.frame.in_attention(projection).run(_multi_head, *args, **kwargs)


def scaled_dot_product(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    attn_mask = dense_mask(attn_mask, query.device)
    options = (attn_mask, dropout_p, is_causal)
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    dense = is_dense_float(query) and is_dense_float(key) and is_dense_float(value)
    policy = site.policy_for("attention")
    if policy is None:
        site.pass_over()
        if site.listener is None or not dense:
            return None
        # Decomposing it would change its bits, so a listener sees only its inputs and result.
        return site.listener.fused_attention(
            site.frame, lambda *qkv: site.call(*qkv, *options, **keywords), [query, key, value]
        )
    if jagged.is_jagged(query) and jagged.is_jagged(key) and jagged.is_jagged(value):
        each = zip(*map(jagged.sequences, (query, key, value)), strict=True)
        results = [scaled_dot_product(site, q, k, v, *options, **keywords) for q, k, v in each]
        return jagged.from_sequences(results, query)
    if not dense:
        return site.unsupported("its operands are not dense and real", "attention")

    dtype = result_dtype(query)
    # As in torch's kernels, the scores and the probabilities are never narrower than float32.
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
    if policy._attention is not None:
        (q, k), v = _queries_and_keys(site, policy, q, k), _values(site, policy, v)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
        site.output = "scores"
        scores = _product(site, policy, q, k.mT, ("Q", "K"))
        site.output = "output"
        scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        if is_causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = torch.where(attn_mask, scores, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        # A row that is wholly masked gives zeros.
        unseen = (scores == -math.inf).all(-1, keepdim=True)
        p = scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0)
        p = functional.dropout(p, dropout_p) if dropout_p else p
        return _product(site, policy, p, v, ("P", "V")).to(dtype)


def _queries_and_keys(site: Site, policy: Policy, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """A KV cache holds its keys rotated, so the queries are rotated to meet them."""
    with_side_effects(setattr, site.frame.assignment.rule, "attended", True)  # type: ignore[union-attr]
    if not policy._is_stored("K"):
        return q, k
    if policy.rotation is not None:
        rotation = (policy.rotation, policy.hadamard_seed)
        q = round_rotated(None, q, Dims((q.ndim - 1,), (), rotation=rotation))
    return q, site.stored(policy, "K", k)


def _values(site: Site, policy: Policy, v: Tensor) -> Tensor:
    """The sum runs over tokens, which a KV cache must not mix. So a rotation runs along the head
    dimension instead, and is undone once the values are rounded."""
    if not policy._is_stored("V"):
        return v
    stored = site.stored(policy, "V", v)
    if policy.rotation is None:
        return stored
    with torch.autocast("cpu" if v.is_meta else v.device.type, enabled=False):
        wide = stored.to(torch.promote_types(v.dtype, torch.float32))
        return unrotate(wide, policy.rotation, policy.hadamard_seed)[..., : v.shape[-1]].to(v.dtype)


def in_multi_head(site: Site, policy: Policy, a: Tensor, b: Tensor) -> Any:
    """One of the two products that torch writes out when it is to return the probabilities."""
    is_first = site.frame.scores is None
    with_side_effects(setattr, site.frame, "scores", 0)
    if not is_first:
        return _product(site, policy, a, _values(site, policy, b), ("P", "V"))
    q, k = _queries_and_keys(site, policy, a, b.mT)
    site.output = "scores"
    return _product(site, policy, q, k.mT, ("Q", "K"))


def look_for_written_out(site: Site, a: Tensor, b: Tensor, labels: list[Labels]) -> None:
    """Takes it for attention if a module multiplies two activations, and next multiplies a tensor
    of the result's size by a third. Which was the query and which the key, nothing tells."""
    frame = site.frame
    if frame.scores is not None and (a.numel() == frame.scores or b.numel() == frame.scores):
        with_side_effects(setattr, frame.assignment.rule, "written_out", True)  # type: ignore[union-attr]
        reason = "it is attention that is written out, whose operands cannot be told apart"
        site.leave_out("attention", f"{reason}: {WRITTEN_OUT}", (), "Or give its module None")
    sizes = [dict(zip(labels[i], x.shape, strict=True)) for i, x in enumerate((a, b))]
    result = [max(sizes[0].get(label, 1), sizes[1].get(label, 1)) for label in labels[2]]
    with_side_effects(setattr, frame, "scores", math.prod(result))


def _product(site: Site, policy: Policy, a: Tensor, b: Tensor, names: tuple[str, str]) -> Any:
    geometry = contraction(a, b, matmul_labels(a, b))
    is_stored = policy._is_stored(names[1])
    return site.product("attention", geometry, _matmul, a, b, None, _INPUTS, names, is_stored)


def _matmul(a: Tensor, b: Tensor, _: None) -> Tensor:
    return a @ b
