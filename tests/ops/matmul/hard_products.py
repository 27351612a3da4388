"""Matrix units, and operands that tell their models apart."""

from dataclasses import replace

import numpy as np
import torch

import qfast
import qref
from qfast import Scaled, TensorCore, tensor_core

# Between them these take every path of the kernels.
UNITS = [
    tensor_core("v100", "float16", "float16"),
    tensor_core("a100", "tf32"),
    tensor_core("h100", "bfloat16"),
    tensor_core("h100", ("e4m3", "e5m2"), promote=40),
    tensor_core("h100", ("e5m2", "e4m3"), "float16", instruction="mma.sync"),
    tensor_core("b200", "e5m2", "float16", instruction="mma.sync", promote=34),
    tensor_core("b200", "e5m2", instruction="mma.sync"),
    tensor_core("b200", ("e3m2", "e2m1")),
    tensor_core("b200", ("mxfp8_e5m2", "mxfp6_e2m3")),
    tensor_core("b200", "mxfp4"),
    tensor_core("b200", "nvfp4"),
    tensor_core("b200", "nvfp4", promote=48),
    tensor_core("mi100", "float16"),
    tensor_core("mi100", "bfloat16"),
    tensor_core("mi250", "float16", promote=6),
    tensor_core("mi250", "bfloat16"),
    tensor_core("mi300", "bfloat16"),
    tensor_core("mi300", "tf32"),
    tensor_core("mi300", ("float8_e5m2fnuz", "float8_e4m3fnuz")),
    tensor_core("avx512_bf16", "bfloat16"),
    TensorCore("float32", 5, 40, rounding="toward_negative", min_exponent=-120),
    TensorCore((Scaled("e4m3", 6), Scaled("e5m2", 9)), 3, 9, "e5m2", "to_odd"),
]
KINDS = ("near", "spread", "tiny", "huge", "cancelling", "ties", "special")


def each_unit_twice():
    """With sums at an end of the range, and with another kind in turn."""
    for i, how in enumerate(UNITS):
        yield how, ("tiny", "huge")[i % 2]
        yield how, ("spread", "cancelling", "ties", "special")[i % 4]


def _numbers(shape, fmt, kind, random):
    lowest, highest = np.log2(fmt.smallest_subnormal), np.log2(fmt.max)
    if kind == "special":
        rare = [np.inf, -np.inf, np.nan, fmt.max, fmt.smallest_subnormal]
        x = random.choice([0, -0.0, 0, -0.0, 1, -1], shape)
        return np.where(random.random(shape) < 0.03, random.choice(rare, shape), x)
    # Products of the tiny and the huge ones lie at the ends of float32's range, or of float16's.
    low, high = {
        "near": (0, 0),
        "spread": (max(lowest, -60), min(highest, 60)),
        "tiny": (max(lowest, -76), max(lowest + fmt.man_bits + 2, -62)),
        "huge": (min(highest, 64) - 3, min(highest, 63)),
    }.get(kind, (max(lowest, -30), min(highest, 8)))
    powers = 2.0 ** random.integers(int(low), int(high) + 1, shape)
    if kind == "ties":
        return random.integers(-1, 2, shape) * powers
    return random.standard_normal(shape) * powers * (random.random(shape) < 0.9)


def _operand(shape, fmt, kind, random, sign):
    """Its sum runs along the last axis."""
    element = fmt.element if isinstance(fmt, Scaled) else fmt
    x = _numbers(shape, element, kind, random)
    if kind == "cancelling":
        x[..., 2::4] = sign * x[..., :-2:4]
    if element.specials == "none":
        x = np.nan_to_num(x)
    return qfast.quantize(torch.from_numpy(x), element, overflow="saturate_finite").float()


def _scales(shape, fmt, kind, random):
    codes = {"near": (126, 129), "tiny": (0, 110), "huge": (170, 195), "spread": (100, 150)}
    low, high = codes.get(kind, (110, 130))
    if fmt.scale == qfast.get_format("e4m3"):
        low, high = {"near": (50, 60), "tiny": (0, 12)}.get(kind, (0, 127))
    x = random.integers(low, high, shape)
    if kind == "special":  # NaN, a zero or the least, and a sign bit
        x = np.where(random.random(shape) < 0.2, random.choice([255, 0, 0, 190], shape), x)
    return torch.from_numpy(x.astype(np.uint8))


def _packed(elements, fmt, axis, kind, random):
    if not isinstance(fmt, Scaled):
        return elements
    packed = qfast.pack(torch.ones(elements.shape), fmt, axis=axis)
    parts = {"scales": _scales(packed.scales.shape, fmt, kind, random)}
    if packed.tensor_scale is not None:
        whole = {"near": 0.3, "tiny": 3e-20, "huge": 1e16}.get(kind, 1.0)
        parts["tensor_scale"] = torch.tensor(whole)
    return replace(packed, data=qfast.pack(elements, fmt.element).data, **parts)


def hard_product(how, kind, rows, length, columns, seed=0):
    """a, b and c. `rows` and `columns` are shapes, whose last sizes are those of the matrices."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    a = _operand((*rows, length), how.inputs[0], kind, random, 1)
    b = _operand((*columns, length), how.inputs[1], kind, random, -1).mT
    c = _numbers((rows[-1], columns[-1]), how.fmt, kind, random)
    c = c * abs(c) if kind in ("tiny", "huge") and how.fmt.bits == 32 else c
    a, b = _packed(a, how.inputs[0], -1, kind, random), _packed(b, how.inputs[1], -2, kind, random)
    return a, b, torch.from_numpy(c)


def _for_qref(x):
    if isinstance(x, torch.Tensor):
        return x.double().numpy()
    whole = None if x.tensor_scale is None else x.tensor_scale.item()
    return qref.Packed(x.codes().numpy(), x.scales.numpy(), whole, format=x.format, axis=x.axis)


def by_qref(a, b, how, c=None):
    return qref.matmul(_for_qref(a), _for_qref(b), how, c=None if c is None else c.numpy())
