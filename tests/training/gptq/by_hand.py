"""GPTQ as it is defined: one column at a time, in float64, with each rule's steps written out."""

from dataclasses import replace

import torch

import qfast


def rounder(cast, block, tensor_scale):
    """Fixes the scales of a block of columns, and returns what rounds one column with them."""
    fmt = cast.fmt
    if not isinstance(fmt, qfast.Scaled):
        return cast
    fmt = replace(fmt, block="axis") if fmt.block == "channel" else fmt
    found = qfast.pack(block.contiguous(), fmt, tensor_scale=tensor_scale)

    def by_row(codes, of):
        repeats = fmt.block[0] if isinstance(fmt.block, tuple) else 1
        values = qfast.decode(codes, of, torch.float64)[:, 0]
        return values.repeat_interleave(repeats)[: len(block)]

    s = by_row(found.scales, fmt.scale) * (1 if tensor_scale is None else tensor_scale)
    z = 0 if found.zero_points is None else by_row(found.zero_points, fmt.element)
    element = qfast.Cast(fmt.element, cast.rounding, overflow="saturate")
    return lambda x: (element(x / s + z) - z) * s


def gptq(weight, inputs, cast, line=None):
    """`weight` is (rows, columns) and `inputs` (tokens, columns). No block crosses a `line`."""
    w, x = weight.detach().double().clone(), inputs.double()
    columns, fmt = w.shape[1], cast.fmt
    h = x.T @ x if len(x) else torch.eye(columns, dtype=torch.float64)
    h += 0.01 * h.diag().mean() * torch.eye(columns, dtype=torch.float64)
    u = torch.linalg.cholesky(torch.linalg.inv(h), upper=True)
    line, block = line or columns, getattr(fmt, "block", "tensor")
    length = line if isinstance(block, str) else block if isinstance(block, int) else block[1]
    tensor_scale = cast.tensor_scale
    if getattr(fmt, "rule", "").startswith("two_level") and tensor_scale is None:
        tensor_scale = qfast.pack(w, fmt).tensor_scale
    for i in range(columns):
        if i % line % length == 0:
            end = min(i + length, (i // line + 1) * line)
            to_grid = rounder(cast, w[:, i:end], tensor_scale)
        rounded = to_grid(w[:, i]).to(weight.dtype).double()
        w[:, i + 1 :] -= torch.outer((w[:, i] - rounded) / u[i, i], u[i, i + 1 :])
        w[:, i] = rounded
    return w.to(weight.dtype)
