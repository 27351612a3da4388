"""Tells the tensors of a quantization scheme from a model's own, by their names and dtypes."""

import re

from torch import Tensor

from .blocks import FLOATS

# What a quantized checkpoint holds for activations and the KV cache.
OF_ACTIVATIONS = re.compile(
    r"(^|\.)((input|output|[qkv]|kv)_(scale|global_scale|zero_point)|activation_scale)$"
)
OF_WEIGHTS = re.compile(
    r"(^|\.)(weight_(packed|scale\w*|global_scale|zero_point|g_idx|codebook)|pre_quant_scale)$"
)
_OF_CODES = re.compile(r"(^|\.)(q?weight|weight_packed)$|[._]blocks$")


def looks_like_codes(name: str, x: Tensor) -> bool:
    if x.is_floating_point():
        return x.dtype not in FLOATS
    return x.ndim > 0 and not x.is_complex() and _OF_CODES.search(name) is not None


def looks_quantized(name: str, x: Tensor) -> bool:
    """Whether a reader would take the tensor for part of a scheme."""
    return looks_like_codes(name, x) or bool(OF_ACTIVATIONS.search(name) or OF_WEIGHTS.search(name))
