"""`quantize`: checks a call, and sends it down the shortest path that is right."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from qref._formats import STOCHASTIC_MODES, check_tensor_scale, mentions_a_users_name

from .._backends.call import NO_EXTRAS, Extras
from .._backends.choice import CPU
from .._backends.prepare import checked_plan, prepare, task_for
from .._plan.dtypes import FormatSpec, dtype_name, get_format
from .._torch import base_of, is_plain, transforms_active, unobserved
from .affine import are_ordinary_numbers, as_tensor, check_block, checked_numbers
from .arrays import round_array
from .direct import round_directly
from .operator import Arguments, StraightThrough, check_tensors, quantize_op
from .randomness import check_sources, key_tensor
from .sharded import is_dtensor, round_dtensor
from .tracing import exporting_to_onnx

Data = TypeVar("Data", Tensor, NDArray[Any])


def quantize(
    x: Data,
    fmt: FormatSpec,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    axis: int = -1,
    scale: Any = None,
    zero_point: Any = None,
    block: int | None = None,
    tensor_scale: Any = None,
    random_bits: int = 32,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    offset: int = 0,
    noise: Data | None = None,
    dtype: Any = None,
    out: Data | None = None,
) -> Data:
    """Round each element of `x` to `fmt`, once, with the bits that `qref.quantize` gives.

    The result keeps the shape, dtype and memory layout of `x`. Its gradient is straight-through.
    NaN stays NaN, infinity follows `overflow`, and -0 is kept where the format has it.

    Args:
        x: a strided, COO or CSR tensor, or a NumPy array, of float16, bfloat16, float32 or float64.
        fmt: a format, a name, text such as "posit(9,1)", or a torch dtype.
        rounding: one of `ROUNDING_MODES`.
        overflow: one of `OVERFLOW_RULES`.
        axis: where the blocks of a scaled format or of `block` run. Nothing else uses it.
        scale, zero_point: numbers, or tensors that broadcast to `x`, for an unscaled format. Then
            q = round(x / scale) + zero_point, and the result is (q - zero_point) * scale. A scale
            that requires a gradient gets that of learned step size quantization.
        block: gives each run of this many elements along `axis` its own scale and zero point.
            Those then broadcast to the shape of `x` with ceil(size / block) along `axis`.
        tensor_scale: one number, which a two-level format takes instead of finding it from `x`.
        random_bits: N, the width of a stochastic mode's random integer R, from 1 to 32.
        generator: where the Philox key is drawn. By default, the global generator of x's device.
        seed: the key itself, from 0 to 2^64 - 1. The bits then depend on nothing else.
        offset: added to each element's row-major index in the random stream.
        noise: integers of the shape of `x` that hold each element's R, modulo 2^N.
            Give at most one of `generator`, `seed` and `noise`. Deterministic modes use none.
        dtype: the result's dtype. What it cannot hold is rounded to nearest even, but never past
            the format's limit and never to infinity.
        out: where the result goes. It may be `x`, but must not partly overlap it.

    Raises:
        ValueError, TypeError: for a bad argument. Nothing has been written or drawn.
    """
    if isinstance(x, Tensor):
        device = x.device
        # The compiler cannot follow the caches. The operator makes the same checks.
        direct = not is_compiling() and is_plain(x) and unobserved()
    elif isinstance(x, np.ndarray | np.generic):
        device, direct = CPU, False
    else:
        raise TypeError(f"the input must be a tensor or a NumPy array, got {type(x).__name__}")
    source = x.dtype
    if dtype is None:
        dtype = source
    no_source = generator is None and seed is None and noise is None
    if not no_source or type(offset) is not int or offset:
        seed, offset = check_sources(generator, seed, offset, noise, device)

    task = task_for(scale, zero_point)
    usual = block is None and tensor_scale is None
    if not usual:
        block = check_block(block)
        if not (direct and are_ordinary_numbers(tensor_scale, None)):
            tensor_scale = as_tensor("tensor_scale", tensor_scale, device)
    numbers = task is not None and direct and usual and are_ordinary_numbers(scale, zero_point)
    if task is not None and not numbers:
        scale = as_tensor("scale", scale, device)
        zero_point = as_tensor("zero_point", zero_point, device)

    if not isinstance(x, Tensor):
        call = prepare(fmt, rounding, overflow, random_bits, source, dtype, task)
        extras = Extras(0, offset, noise, axis, scale, zero_point, None, block, tensor_scale)
        return round_array(call, x, dtype, generator, seed, extras, out)

    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype for a tensor, got {dtype!r}")
    if out is not None:
        check_out(x, out, dtype)

    if direct:
        call = prepare(fmt, rounding, overflow, random_bits, source, dtype, task, device)
        if numbers:
            wide = source is torch.float64
            scale, zero_point = checked_numbers(call.options.fmt, wide, scale, zero_point)
        elif not usual and isinstance(tensor_scale, float | int):
            check_tensor_scale(call.options.fmt)
            wide = source is torch.float64
            tensor_scale, _ = checked_numbers(call.options.fmt, wide, tensor_scale, None)
        extras = NO_EXTRAS
        last_axis = type(axis) is int and axis == -1
        if task is not None or noise is not None or offset or not (last_axis and usual):
            extras = Extras(0, offset, noise, axis, scale, zero_point, None, block, tensor_scale)
        result = round_directly(call, x, dtype, generator, seed, extras, out)
        if result is not None:
            return result
        scale = as_tensor("scale", scale, device)
        zero_point = as_tensor("zero_point", zero_point, device)
        tensor_scale = as_tensor("tensor_scale", tensor_scale, device)
    elif not is_compiling():
        options, _ = checked_plan(fmt, rounding, overflow, random_bits, source, dtype, task)
        check_tensors(options.fmt, x, noise, axis, scale, zero_point, block, tensor_scale)

    keyed = rounding in STOCHASTIC_MODES and noise is None
    text = dtype_name(fmt) if isinstance(fmt, torch.dtype) else str(fmt)
    # A stored graph may be loaded where a registered name is unknown, or means something else.
    if (not is_dynamo_compiling() or is_exporting()) and mentions_a_users_name(text):
        text = str(get_format(fmt))
    run = StraightThrough.apply if not is_compiling() and transforms_active() else quantize_op
    key = key_tensor(generator, seed, device) if keyed else None
    if out is not None and scale is not None and scale.requires_grad:
        x = x.clone()  # the scale's gradient needs the input, which `out` may be
    given = (scale, zero_point, block, tensor_scale)
    arguments = Arguments(
        x, text, rounding, overflow, random_bits, key, offset, noise, dtype, axis, *given
    )
    if type(x) is not Tensor and is_dtensor(x):
        result = round_dtensor(arguments)
    elif exporting_to_onnx():
        from .onnx import round_for_onnx

        result = round_for_onnx(arguments)
    else:
        result = run(*arguments)
    return result if out is None else out.copy_(result)


def check_out(x: Tensor, out: object, dtype: torch.dtype, role: str = "x") -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, as the input is, got {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    if out.is_nested or x.is_nested:
        raise TypeError("neither out nor the input may be a nested tensor")
    for name in ("shape", "layout", "device"):
        if getattr(out, name) != getattr(x, name):
            has, needs = getattr(out, name), getattr(x, name)
            raise ValueError(f"out has {name} {has}, but {role} has {needs}")
    if out.layout == torch.sparse_csr:
        has, needs = (tensor.col_indices().shape[-1] for tensor in (out, x))
        if has != needs:
            raise ValueError(f"out has {has} entries, but the input has {needs}")
    if is_compiling():
        return
    if out.requires_grad and torch.is_grad_enabled():
        base = base_of(out)
        if base.requires_grad and base.is_leaf:
            raise ValueError("out is a leaf that requires grad. Write to it under torch.no_grad()")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor. Write to it under torch.inference_mode()")
