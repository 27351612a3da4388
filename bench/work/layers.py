"""Simulated linear layers: a small one alone, and those of Hugging Face's Llama.

The weights are random, so that nothing is downloaded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import qfast
from qfast import Policy

from . import checks
from .calls import SEED, Agreement, Call, Work

SIDE = 32
PROMPT, NEW_TOKENS = 16, 16
BATCH, TOKENS = 4, 128

# HuggingFaceTB/SmolLM2-135M
_SMOL = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_TRAINED = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def small_linear(policy: Policy | None) -> Work:
    """Forward and backward, with all three products."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        torch.manual_seed(SEED)
        layer, gradient = nn.Linear(SIDE, SIDE), torch.randn(SIDE, SIDE)
        inputs = x.view(SIDE, SIDE).clone().requires_grad_()

        def run() -> None:
            layer(inputs).backward(gradient)

        return _simulated(layer, policy, run, layer)

    return prepare


def generate(policy: Policy | None) -> Work:
    """Greedy decoding. The first call, which is not timed, fills the cache of weights."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        model = _llama(_SMOL).eval()
        prompt = torch.randint(model.config.vocab_size, (1, PROMPT))
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

        def run() -> None:
            model.generate(prompt, do_sample=False, pad_token_id=0, **lengths)

        return _simulated(model, policy, run, _last_keys(model), cache_weights=True)

    return prepare


def llama_step(policy: Policy | None) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        model = _llama(_TRAINED)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        tokens = torch.empty(BATCH, TOKENS, dtype=torch.int64)

        def run() -> None:
            optimizer.zero_grad()
            tokens.random_(model.config.vocab_size)
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()

        return _simulated(model, policy, run, _last_keys(model))

    return prepare


def _llama(sizes: dict[str, Any]) -> Any:
    import transformers

    torch.manual_seed(SEED)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def _last_keys(llama: Any) -> nn.Linear:
    return llama.model.layers[-1].self_attn.k_proj


def _simulated(
    model: nn.Module, policy: Policy | None, run: Callable[[], None], layer: Any, **options: Any
) -> Call:
    if policy is None:
        return Call(run)
    qfast.simulate(model, policy, **options)
    return Call(run, lambda _: multiplies_by_rounded_weight(layer, str(policy.weight.fmt)))  # type: ignore[union-attr]


@torch.no_grad()
def multiplies_by_rounded_weight(layer: nn.Linear, spec: str) -> Agreement:
    """With no bias, the layer's result for rows of the identity is its rounded weight."""
    bias, layer.bias = layer.bias, None  # type: ignore[assignment]
    try:
        result = layer(torch.eye(layer.in_features)).T
    finally:
        layer.bias = bias
    # A sum of zeros is +0, whatever the weight's sign.
    return np.asarray(checks.rounded(layer.weight, spec)(result.copysign(layer.weight)))
