"""Reads the layouts of gpt-oss, DeepSeek and NVIDIA ModelOpt. Each reader changes `tensors`."""

from reprlib import repr as brief
from typing import Any

import torch

from qref._formats import check_int

from ..documents import sequence
from .blocks import (
    E4M3,
    FLOATS,
    Tensors,
    grid,
    number,
    part,
    powers_of_two,
    small_floats,
    spread,
    widened,
)

_BYTES = (torch.uint8,)


def read_gpt_oss(tensors: Tensors, config: dict[str, Any], dtype: torch.dtype) -> None:
    for key in [key for key in tensors if key.endswith("_blocks")]:
        name = key.removesuffix("_blocks")
        blocks = part(tensors, key, _BYTES, (None, None, None, 16))
        scales = part(tensors, f"{name}_scales", _BYTES, blocks.shape[:-1])
        experts, rows, groups, _ = blocks.shape
        weight = blocks.new_empty((experts, 32 * groups, rows), dtype=dtype)
        for expert in range(experts):  # one at a time, since all of them in float32 take gigabytes
            q = small_floats(blocks[expert].flatten(1), "e2m1", 4)
            weight[expert] = (q * spread(powers_of_two(scales[expert]), (1, 32), q.shape)).T
        del tensors[key], tensors[f"{name}_scales"]
        tensors[name] = weight
    for key in tensors:
        if key.endswith("_scales") and tensors[key].dtype == torch.uint8:
            raise ValueError(f"{key.removesuffix('_scales')}_blocks is missing")


def read_fp8(tensors: Tensors, config: dict[str, Any], dtype: torch.dtype) -> None:
    given = config.get("weight_block_size") or [128, 128]
    block = [check_int("weight_block_size", side, 1, 2**31) for side in sequence(given)]
    if len(block) != 2:
        raise ValueError(f"weight_block_size must be two lengths, got {brief(given)}")
    for name in [name for name, x in tensors.items() if x.dtype == E4M3 and x.ndim > 1]:
        if name.endswith("weight_scale"):
            raise ValueError(f"{name} is in e4m3, as NVFP4's scales are, but the scheme is FP8")
        q = tensors[name].float()
        key = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
        if key in tensors and tensors[key].numel() == 1 and not config.get("weight_block_size"):
            scales = number(tensors, key)
        else:
            stored = part(tensors, key, (*FLOATS, torch.float8_e8m0fnu), grid(q.shape, block))
            scales = spread(widened(stored), block, q.shape)
        tensors[name] = (q * scales).to(dtype)
        del tensors[key]


def read_modelopt(tensors: Tensors, config: dict[str, Any], dtype: torch.dtype) -> None:
    algorithm = config.get("quant_algo", "NVFP4")
    if algorithm == "FP8":
        return read_fp8(tensors, {}, dtype)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"unknown quant_algo {brief(algorithm)}. qfast reads NVFP4 and FP8")
    block = (1, check_int("group_size", config.get("group_size", 16), 1, 2**31))
    for name in [n for n, x in tensors.items() if n.endswith("weight") and x.dtype in _BYTES]:
        q = small_floats(part(tensors, name, _BYTES, (None, None)), "e2m1", 4)
        scales = part(tensors, f"{name}_scale", (E4M3,), grid(q.shape, block)).float()
        scales = scales * number(tensors, f"{name}_scale_2")
        tensors[name] = (q * spread(scales, block, q.shape)).to(dtype)
        del tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]
