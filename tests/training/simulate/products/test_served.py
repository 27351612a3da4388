"""Each recipe of the language model example, against the same recipe in plain torch."""

import copy
from collections import defaultdict
from functools import partial

import perplexity
import pytest
import torch
from torch import nn
from torch.nn import functional

from ....support.helpers import assert_same_bits
from ....support.transformers_models import TOKENS, tiny
from .test_rotation import turned

CALIBRATION, TEXT = list(TOKENS[0].split(10)), TOKENS[1:]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e2m1(x):
    """`argmin` takes the first of a tie, so the even codes come first."""
    values = torch.cat([E2M1[::2], E2M1[1::2]])
    return values[(x.abs().clamp(max=6)[..., None] - values).abs().argmin(-1)].copysign(x)


def amax(x):
    return x.abs().amax(-1, keepdim=True)


# Each takes a tensor, and the greatest magnitude that calibration saw, or a weight's own.


def int4(x, _):
    groups = x.unflatten(-1, (-1, 64))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scale = ((high - low) / 15).half().float()
    zero = (-low / scale).clamp(0, 15).round()
    return (((groups / scale + zero).clamp(0, 15).round() - zero) * scale).flatten(-2)


def fp8(x, largest):
    return e4m3(x / (largest / 448)) * (largest / 448)


def fp8_rows(x, _):
    return fp8(x, amax(x))


def nvfp4(x, largest, top=448, tops=(6,), is_given=False):
    blocks, stretch = x.unflatten(-1, (-1, 16)), torch.tensor(6.0 * top) / largest
    whole = 1 / stretch
    per_step = (1 / whole if is_given else stretch) * (1 / 6)
    scales = [e4m3(amax(blocks) * per_step * (6 / each)) * whole for each in tops]
    tried = torch.stack([e2m1(blocks * (1 / scale)) * scale for scale in scales])
    best = (tried - blocks).double().square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    return tried.take_along_dim(best, 0)[0].flatten(-2)


def mxfp4(x, _):
    blocks = x.unflatten(-1, (-1, 32))
    scale = 2.0 ** (amax(blocks).frexp().exponent - 3)
    return (e2m1(blocks / scale) * scale).flatten(-2)


def rotated_mxfp4(x, _):
    return mxfp4(turned(x, -1, 32, 0), _)


four_over_six = partial(nvfp4, top=256, tops=(6, 4))

# The roundings of inputs, of weights and of the KV cache, and whether calibration comes first.
BY_HAND = {
    "W4A16 in groups": (None, int4, None, False),
    "Static FP8 W8A8": (fp8, fp8_rows, None, True),
    "FP8 KV cache": (None, None, fp8, True),
    "4-bit KV cache": (None, None, int4, False),
    "Calibrated NVFP4": (partial(nvfp4, is_given=True), nvfp4, None, True),
    "4-over-6": (partial(four_over_six, is_given=True), four_over_six, None, True),
    "MXFP4": (mxfp4, mxfp4, None, False),
    "MXFP4, rotated": (rotated_mxfp4, rotated_mxfp4, None, False),
}


def logits_by_hand(model, monkeypatch, of_input, of_weight, of_cache, calibrating):
    largest, calls = defaultdict(lambda: torch.tensor(0.0)), []

    def rounded(rounding, place, x):
        if not calibrating:
            return rounding(x, largest[place])
        largest[place] = torch.maximum(largest[place], x.abs().max())
        return x

    def attention(q, k, v, scale, is_causal, **_):
        assert is_causal
        layer = len(calls) % len(model.model.layers)
        calls.append(layer)
        k, v = rounded(of_cache, (layer, "key"), k), rounded(of_cache, (layer, "value"), v)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        return (q @ k.mT * scale).masked_fill(future, -torch.inf).softmax(-1) @ v

    for layer in model.model.modules():
        if isinstance(layer, nn.Linear) and of_weight:
            layer.weight.copy_(of_weight(layer.weight, layer.weight.abs().max()))
        if isinstance(layer, nn.Linear) and of_input:
            layer.register_forward_pre_hook(lambda layer, args: rounded(of_input, layer, args[0]))
    if of_cache:
        monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    for window in CALIBRATION if calibrating else ():
        model(window[None])
    calibrating = False
    return model(TEXT).logits


@pytest.mark.parametrize("name", perplexity.recipes())
@torch.no_grad()
def test_a_recipe_equals_the_same_in_plain_torch(name, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 2}
    model = tiny("llama", **sizes)[0].eval()
    plain = model(TEXT).logits
    with perplexity.served(model, perplexity.recipes()[name], CALIBRATION):
        got = model(TEXT).logits
    assert_same_bits(got, logits_by_hand(copy.deepcopy(model), monkeypatch, *BY_HAND[name]))
    assert (got - plain).abs().max() > 1e-3
