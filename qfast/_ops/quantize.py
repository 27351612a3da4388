"""`quantize`: checks a call, and sends it down the shortest path that is right."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from qref._formats import STOCHASTIC_MODES, mentions_a_users_name

from .._backends.call import NO_EXTRAS, Call, Extras
from .._backends.choice import CPU
from .._backends.memory import check_writable, view_of
from .._backends.prepare import checked_plan, prepare, task_for
from .._plan.dtypes import FormatSpec, dtype_name, get_format
from .._torch import base_of, increment_versions, is_plain, transforms_active, unobserved
from .affine import as_tensor, checked_values
from .arrays import round_array
from .operator import Arguments, StraightThrough, check_tensors, quantize_op
from .randomness import check_sources, draw_key, key_tensor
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
        axis: where a scaled format's blocks run. Other formats do not use it.
        scale, zero_point: numbers, or tensors that broadcast to `x`, for an unscaled format. Then
            q = round(x / scale) + zero_point, and the result is (q - zero_point) * scale. A scale
            that requires a gradient gets that of learned step size quantization.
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
    if not isinstance(x, Tensor | np.ndarray | np.generic):
        raise TypeError(f"the input must be a tensor or a NumPy array, got {type(x).__name__}")
    source = x.dtype
    device = x.device if isinstance(x, Tensor) else CPU
    if dtype is None:
        dtype = source
    no_source = generator is None and seed is None and noise is None
    if not no_source or type(offset) is not int or offset:
        seed, offset = check_sources(generator, seed, offset, noise, device)

    task = task_for(scale, zero_point)
    if task is not None:
        scale = as_tensor("scale", scale, device)
        zero_point = as_tensor("zero_point", zero_point, device)
    extras = NO_EXTRAS
    if task is not None or noise is not None or offset or type(axis) is not int or axis != -1:
        extras = Extras(0, offset, noise, axis, scale, zero_point)

    if not isinstance(x, Tensor):
        call = prepare(fmt, rounding, overflow, random_bits, source, dtype, task)
        return round_array(call, x, dtype, generator, seed, extras, out)

    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype for a tensor, got {dtype!r}")
    if out is not None:
        _check_out(x, out, dtype)

    # The compiler cannot follow the caches. The operator makes the same checks.
    if not is_compiling():
        if is_plain(x) and unobserved():
            call = prepare(fmt, rounding, overflow, random_bits, source, dtype, task, device)
            eager, needs_grad = True, x.requires_grad
            # Every block fits the last axis of a matrix.
            simple = extras is NO_EXTRAS and (call.elementwise or x.ndim > 1)
            if not (simple and (out is None or _plainly_writable(out, x))):
                eager, needs_grad, extras = _check_operands(call, x, extras, out)
            if eager and not (needs_grad and torch.is_grad_enabled()):
                if call.stochastic and noise is None:
                    extras = Extras(draw_key(generator, seed, device), *extras[1:])
                if out is not None:
                    increment_versions((out,))
                return call.round(x, dtype, extras, out)
        else:
            options, _ = checked_plan(fmt, rounding, overflow, random_bits, source, dtype, task)
            check_tensors(options.fmt, x, noise, axis, scale, zero_point)

    keyed = rounding in STOCHASTIC_MODES and noise is None
    text = dtype_name(fmt) if isinstance(fmt, torch.dtype) else str(fmt)
    # A stored graph may be loaded where a registered name is unknown, or means something else.
    if (not is_dynamo_compiling() or is_exporting()) and mentions_a_users_name(text):
        text = str(get_format(fmt))
    run = StraightThrough.apply if not is_compiling() and transforms_active() else quantize_op
    key = key_tensor(generator, seed, device) if keyed else None
    if out is not None and scale is not None and scale.requires_grad:
        x = x.clone()  # the scale's gradient needs the input, which `out` may be
    arguments = Arguments(
        x, text, rounding, overflow, random_bits, key, offset, noise, dtype, axis, scale, zero_point
    )
    if type(x) is not Tensor and is_dtensor(x):
        result = round_dtensor(arguments)
    elif exporting_to_onnx():
        from .onnx import round_for_onnx

        result = round_for_onnx(arguments)
    else:
        result = run(*arguments)
    return result if out is None else out.copy_(result)


def _plainly_writable(out: Tensor, x: Tensor) -> bool:
    """The common case, which needs none of the general checks."""
    if not (is_plain(out) and out.is_contiguous() and x.is_contiguous()) or out.requires_grad:
        return False
    gap = out.data_ptr() - x.data_ptr()
    return gap >= x.nbytes or -gap >= out.nbytes or (gap == 0 and x.itemsize == out.itemsize)


def _check_operands(
    call: Call, x: Tensor, extras: Extras, out: Tensor | None
) -> tuple[bool, bool, Extras]:
    """Whether a kernel can take them directly, whether one needs a gradient, and their values."""
    _, _, noise, axis, scale, zero_point, _ = extras
    check_tensors(call.options.fmt, x, noise, axis, scale, zero_point)
    others: list[Any] = [tensor for tensor in (noise, scale, zero_point, out) if tensor is not None]
    if not all(map(is_plain, others)):
        return False, True, extras
    if scale is not None or zero_point is not None:
        affine = checked_values(call.options.fmt, x.dtype == torch.float64, scale, zero_point)
        extras = Extras(0, extras.offset, noise, axis, *affine)
    if out is not None:
        check_writable(
            view_of(out), view_of(x), {"noise": noise, "scale": scale, "zero_point": zero_point}
        )
    return True, x.requires_grad or any(tensor.requires_grad for tensor in others), extras


def _check_out(x: Tensor, out: object, dtype: torch.dtype) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, as the input is, got {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    if out.is_nested or x.is_nested:
        raise TypeError("neither out nor the input may be a nested tensor")
    for name in ("shape", "layout", "device"):
        if getattr(out, name) != getattr(x, name):
            raise ValueError(f"out has {name} {getattr(out, name)}, but x has {getattr(x, name)}")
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
