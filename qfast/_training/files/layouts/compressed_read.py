"""Reads the layout of compressed-tensors."""

import math
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qref._formats import check_choice, check_int

from ..documents import mapping, naming, sequence, text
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
    unpacked_rows,
    widened,
)

NVFP4, INTEGERS, FP8 = "nvfp4-pack-quantized", "pack-quantized", "float-quantized"
MX = {4: "mxfp4-pack-quantized", 6: "mxfp6-pack-quantized", 8: "mxfp8-quantized"}
MIXED, DENSE = "mixed-precision", "dense"
_FORMATS = (NVFP4, *MX.values(), INTEGERS, FP8, "int-quantized", "naive-quantized")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_STATUSES = ("compressed", "initialized", "calibration", "frozen", "decompressed")
_SUFFIXES = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_shape", "_g_idx")
_WHOLE = 2**62  # the side of a block that spans its dimension


class Scheme(NamedTuple):
    """What a group's configuration says of its weights."""

    format: str
    is_float: bool
    bits: int
    block: tuple[int, int]
    symmetric: bool
    is_reordered: bool  # each column then names its group


def scheme_of(group: Mapping[str, Any], default_format: Any = None) -> Scheme:
    weights = mapping(group["weights"])
    name = check_choice("format", group.get("format") or default_format, _FORMATS)
    is_float = check_choice("type", weights.get("type", "int"), ("int", "float")) == "float"
    bits, size = check_int("num_bits", weights.get("num_bits", 8), 1, 8), weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = check_choice("strategy", weights.get("strategy") or implied, _STRATEGIES)
    block: Any = (_WHOLE if strategy == "tensor" else 1, _WHOLE)
    if strategy == "block":
        sides = sequence(weights.get("block_structure"))
        block = tuple(check_int("block_structure", side, 1, _WHOLE) for side in sides)
        if len(block) != 2:
            raise ValueError(f"block_structure must be two lengths, got {brief(sides)}")
    elif strategy.endswith("group"):
        block = (1, check_int("group_size", size, 1, _WHOLE))
    widths = {NVFP4: 4, FP8: 8} | {each: width for width, each in MX.items()}
    fits = is_float and bits == widths[name] if name in widths else not is_float
    if not (fits or (name == "naive-quantized" and bits == 8)):
        raise ValueError(f"{name} does not hold {bits}-bit {'floats' if is_float else 'integers'}")
    symmetric, order = weights.get("symmetric", True) is not False, weights.get("actorder")
    is_reordered = order is True or str(order).lower() in ("group", "dynamic")
    return Scheme(name, is_float, bits, block, symmetric, is_reordered)


def read_compressed(
    tensors: Tensors,
    config: dict[str, Any],
    dtype: torch.dtype,
    tensor_scales: Mapping[str, float] | None = None,
) -> None:
    """Changes `tensors`. `tensor_scales` has, by weight, the t that qfast wrote as 1 / t."""
    with naming("config.json"):
        schemes = _schemes(config)
    names = [key.removesuffix("_packed") for key in tensors if key.endswith("weight_packed")]
    names += [key.removesuffix("_scale") for key in tensors if key.endswith("weight_scale")]
    for name in dict.fromkeys(names):
        module = name.rpartition(".")[0]
        named = [scheme for scheme, targets in schemes.items() if module in targets]
        t = (tensor_scales or {}).get(name)
        weight = _by_any(tensors, name, named or list(schemes), t).to(dtype)
        for suffix in _SUFFIXES:
            tensors.pop(name + suffix, None)
        tensors[name] = weight


def _schemes(config: dict[str, Any]) -> dict[Scheme, set[str]]:
    if config.get("transform_config"):
        raise ValueError(
            "it has a transform_config, so its weights are rotated, and fit no ordinary model"
        )
    if (sparse := mapping(config.get("sparsity_config") or {}).get("format", DENSE)) != DENSE:
        raise ValueError(f"unknown sparsity format {brief(sparse)}")
    status = config.get("quantization_status", "compressed")
    if check_choice("quantization_status", status, _STATUSES) != "compressed":
        raise ValueError(
            f"its quantization_status is {brief(status)}, so its weights are not yet rounded. "
            "Save it compressed"
        )
    schemes: dict[Scheme, set[str]] = {}
    with naming("config_groups"):
        for name, group in mapping(config.get("config_groups") or {}).items():
            with naming(name):
                if mapping(group).get("weights") is not None:
                    targets = schemes.setdefault(scheme_of(group, config.get("format")), set())
                    targets.update(map(text, sequence(group.get("targets", []))))
    check_choice("format", config.get("format") or DENSE, (*_FORMATS, MIXED, DENSE))
    return schemes


def _by_any(tensors: Tensors, name: str, schemes: list[Scheme], t: float | None) -> Tensor:
    """A group's targets may be classes, which a file does not show, or regular expressions, which
    can take for ever. So the scheme is the one that the tensors' dtypes and shapes fit."""
    found, errors = [], []
    for scheme in schemes:
        try:
            found.append(values(tensors, name, scheme, t))
        except ValueError as error:
            errors.append(f"as {scheme.format}, {error}")
    if not found:
        raise ValueError("; ".join(errors) or f"{name} is quantized, but no group has weights")
    if not all(torch.equal(found[0], other) for other in found[1:]):
        raise ValueError(f"{name} fits several config_groups. Put its module among one's targets")
    return found[0]


def values(tensors: Tensors, name: str, scheme: Scheme, t: float | None = None) -> Tensor:
    """One weight, in float32 or wider."""
    q = _elements(tensors, name, scheme)
    shape = grid(q.shape, scheme.block)
    scales = _scales(tensors, name, scheme, shape, t)
    zeros = _zero_points(tensors, name, scheme, shape)
    if scheme.is_reordered or f"{name}_g_idx" in tensors:
        groups = part(tensors, f"{name}_g_idx", (torch.int32, torch.int64), q.shape[1:]).long()
        if scheme.is_reordered or (groups != -1).any():
            if scheme.block[0] != 1 or groups.min() < 0 or groups.max() >= shape[1]:
                raise ValueError(f"{name}_g_idx names a group that there is not")
            return (q if zeros is None else q - zeros[:, groups]) * scales[:, groups]
    if zeros is not None:
        q = q - spread(zeros, scheme.block, q.shape)
    return q * spread(scales, scheme.block, q.shape)


def _elements(tensors: Tensors, name: str, scheme: Scheme) -> Tensor:
    if scheme.format == INTEGERS:
        shape = part(tensors, f"{name}_shape", (torch.int64, torch.int32), (2,)).tolist()
        if min(shape) < 1:
            raise ValueError(f"{name}_shape is {shape}")
        words = (shape[0], math.ceil(shape[1] * scheme.bits / 32))
        return _integers(part(tensors, f"{name}_packed", (torch.int32,), words), scheme, shape[1])
    if scheme.is_float and scheme.bits < 8:
        data = part(tensors, f"{name}_packed", (torch.uint8,), (None, None))
        return small_floats(data, "e2m1" if scheme.bits == 4 else "e2m3", scheme.bits)
    return part(tensors, name, (E4M3 if scheme.is_float else torch.int8,), (None, None)).float()


def _integers(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    return unpacked_rows(words, scheme.bits, count).float() - 2 ** (scheme.bits - 1)


def _scales(
    tensors: Tensors, name: str, scheme: Scheme, shape: list[int], t: float | None
) -> Tensor:
    key = f"{name}_scale"
    if scheme.format != NVFP4 and f"{name}_global_scale" in tensors:
        raise ValueError(f"{name}_global_scale has no meaning")
    if scheme.format in MX.values():
        return powers_of_two(part(tensors, key, (torch.uint8,), shape))
    if scheme.block == (_WHOLE, _WHOLE):
        return number(tensors, key).reshape(1, 1)
    if scheme.format != NVFP4:
        return widened(part(tensors, key, FLOATS, shape))
    scales, whole = part(tensors, key, (E4M3,), shape), number(tensors, f"{name}_global_scale")
    if not whole > 0:
        raise ValueError(f"{name}_global_scale should be positive, but is {whole.item()}")
    if t is not None and math.isclose(t * whole.item(), 1, rel_tol=2**-20):
        return scales.float() * t
    return scales.float() / whole


def _zero_points(tensors: Tensors, name: str, scheme: Scheme, shape: list[int]) -> Tensor | None:
    key = f"{name}_zero_point"
    if scheme.symmetric:
        if key in tensors and tensors[key].float().any():
            raise ValueError(f"{key} is not zero, though the group is symmetric")
        return None
    if scheme.format == INTEGERS and scheme.block[0] == 1:
        words = (math.ceil(shape[0] * scheme.bits / 32), shape[1])
        return _integers(part(tensors, key, (torch.int32,), words).T, scheme, shape[0]).T
    dtypes = (E4M3 if scheme.is_float else torch.int8,)
    stored = part(tensors, key, dtypes, (1,) if scheme.block == (_WHOLE, _WHOLE) else shape)
    return stored.float().reshape(shape)
