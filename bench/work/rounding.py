"""Ways for qfast to round a tensor, and for torch to copy one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import qfast

from . import checks
from .calls import Call, Work

View = Callable[[Tensor], Tensor]


def copy(x: Tensor, out: Tensor) -> Call:
    return Call(lambda: out.copy_(x))


def clone(x: Tensor, out: Tensor) -> Call:
    return Call(x.clone)


def square(x: Tensor) -> Tensor:
    """Or twice as wide as it is high."""
    return x if x.ndim > 1 else x.view(1 << int(math.log2(x.numel())) // 2, -1)


def ours(
    fmt: str, rounding: str = "nearest_even", *, allocates: bool = True, **options: Any
) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        if isinstance(qfast.get_format(fmt), qfast.Scaled):
            x, out = square(x), square(out)
        check = checks.rounded(x, fmt, rounding, **options)
        if options or not allocates:
            given = options if allocates else options | {"out": out}
            return Call(lambda: qfast.quantize(x, fmt, rounding, **given), check)
        return Call(lambda: qfast.quantize(x, fmt, rounding), check)

    return prepare


def with_given_blocks(fmt: str, block: int) -> Work:
    """Into `out`, with a scale and a zero point for each block of a row."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        x, out = square(x), square(out)
        low, high = x.unflatten(1, (-1, block)).float().aminmax(dim=2)
        scale = (high - low) / qfast.get_format(fmt).max
        given = {"scale": scale, "zero_point": qfast.quantize(-low / scale, fmt)}
        return ours(fmt, allocates=False, block=block, **given)(x, out)

    return prepare


def viewed(work: Work, of_input: View, of_output: View | None = None) -> Work:
    return lambda x, out: work(of_input(x), (of_output or of_input)(out))


def tracked(work: Work) -> Work:
    """On an input that needs a gradient."""
    return lambda x, out: work(x.detach().requires_grad_(), out)


def on_backend(name: str, work: Work) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        call = work(x, out)
        return call._replace(run=qfast.use_backend(name)(call.run))

    return prepare


def codes(function: str, fmt: str) -> Work:
    """`encode`, `decode`, `pack` or `unpack`."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        check = checks.rounded(x, fmt)
        if function == "encode":
            return Call(lambda: qfast.encode(x, fmt), checks.encoded(x, fmt))
        if function == "decode":
            encoded = qfast.encode(x, fmt)
            return Call(lambda: qfast.decode(encoded, fmt), check)
        if function == "pack":
            return Call(lambda: qfast.pack(x, fmt), lambda packed: check(packed.unpack()))
        return Call(qfast.pack(x, fmt).unpack, check)

    return prepare


def _operands(layer: str, x: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """Of 2^20 inputs."""
    if layer == "linear":
        return x.view(1024, 1024), x.view(1024, 1024).flip(0), torch.nn.functional.linear
    weight = x[: 64 * 64 * 9].view(64, 64, 3, 3)
    return x.view(16, 64, 32, 32), weight, lambda a, b: torch.conv2d(a, b, padding=1)


def layer_alone(layer: str) -> Work:
    def prepare(x: Tensor, out: Tensor) -> Call:
        inputs, weight, forward = _operands(layer, x)
        return Call(lambda: forward(inputs, weight))

    return prepare


def layer_rounding(layer: str, fmt: str, rounding: str) -> Work:
    """Of the layer's input, weight and output, with blocks along the channels."""

    def prepare(x: Tensor, out: Tensor) -> Call:
        inputs, weight, forward = _operands(layer, x)
        tensors = [inputs, weight, forward(inputs, weight)]
        calls = [ours(fmt, rounding, axis=1)(tensor, out) for tensor in tensors]

        def check(results: list[Tensor]) -> Any:
            # Only the first call's key is known beforehand.
            modes = [rounding, *["either" if rounding == "stochastic" else rounding] * 2]
            found = zip(tensors, modes, results, strict=True)
            return np.concatenate([checks.rounded(t, fmt, mode, axis=1)(y) for t, mode, y in found])

        return Call(lambda: [call.run() for call in calls], check)

    return prepare
