"""The public functions. Each checks a call, and sends it down the shortest path that is right."""

import struct
from functools import reduce
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from qfast._backends.call import Extras
from qfast._backends.choice import CPU
from qfast._backends.ndarrays import to_array, to_tensor
from qfast._backends.prepare import checked_plan
from qfast._plan.arithmetic.constants import Operation, arithmetic_for
from qfast._plan.dtypes import FormatSpec, dtype_name, get_format, kernel_dtype, torch_dtype
from qfast._torch import is_plain, transforms_active, unobserved
from qref._formats import STOCHASTIC_MODES, mentions_a_users_name

from ..arrays import check_out_array
from ..quantize import check_out
from ..randomness import check_sources, draw_key_unobserved, key_tensor
from ..tracing import exporting_to_onnx
from .operator import Differentiable, arithmetic_op
from .run import Rule, checked_operands, compute

_NUMBERS: Any = (float, int, torch.SymFloat, torch.SymInt)
_NUMPY_NUMBERS = (np.float16, np.float32, np.integer)


class Keywords(TypedDict, total=False):
    """As in `quantize`."""

    overflow: str
    random_bits: int
    generator: torch.Generator | None
    seed: int | None
    offset: int
    noise: Any
    dtype: Any
    out: Any


def add(
    a: Any, b: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a + b, computed exactly and rounded once to `fmt`, with the bits that `qref.add` gives.

    Operands are tensors, NumPy arrays or Python numbers, which broadcast. They are taken as they
    are, and need not be values of the format. Gradients are those of the exact operation.

    Args:
        fmt: an unscaled format, its name or text, or a torch dtype.
        rounding, overflow, random_bits, generator, seed, offset, noise: as in `quantize`, with
            elements counted in the result's shape.
        dtype: the result's dtype. By default, one that holds those of all the tensors or arrays.
        out: where the result is copied. It may be an operand.

    Raises:
        ValueError, TypeError: for a bad argument, or a format or result past the limits in
            docs/arithmetic.md. Nothing has been written.
    """
    return _apply("add", (a, b), fmt, rounding, **options)


def sub(
    a: Any, b: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a - b, correctly rounded. The arguments are those of `add`."""
    return _apply("sub", (a, b), fmt, rounding, **options)


def mul(
    a: Any, b: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a * b, correctly rounded. The arguments are those of `add`."""
    return _apply("mul", (a, b), fmt, rounding, **options)


def div(
    a: Any, b: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a / b, correctly rounded. The arguments are those of `add`."""
    return _apply("div", (a, b), fmt, rounding, **options)


def fma(
    a: Any,
    b: Any,
    c: Any,
    fmt: FormatSpec,
    rounding: str = "nearest_even",
    **options: Unpack[Keywords],
) -> Any:
    """a * b + c, with one rounding. The arguments are those of `add`."""
    return _apply("fma", (a, b, c), fmt, rounding, **options)


def sqrt(
    x: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The square root, correctly rounded. The arguments are those of `add`."""
    return _apply("sqrt", (x,), fmt, rounding, **options)


def exp(
    x: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """e^x, correctly rounded. The arguments are those of `add`."""
    return _apply("exp", (x,), fmt, rounding, **options)


def log(
    x: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The natural logarithm, correctly rounded. The arguments are those of `add`."""
    return _apply("log", (x,), fmt, rounding, **options)


def tanh(
    x: Any, fmt: FormatSpec, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The hyperbolic tangent, correctly rounded. The arguments are those of `add`."""
    return _apply("tanh", (x,), fmt, rounding, **options)


def _apply(
    name: str,
    given: tuple[Any, ...],
    fmt: FormatSpec,
    rounding: str,
    *,
    overflow: str = "standard",
    random_bits: int = 32,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    offset: int = 0,
    noise: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    tensors = [x for x in given if isinstance(x, Tensor)]
    if not tensors:
        options: Any = {"overflow": overflow, "random_bits": random_bits, "offset": offset}
        options |= {"generator": generator, "seed": seed}
        return _on_arrays(name, given, fmt, rounding, noise, dtype, out, options)
    operands = [x if isinstance(x, Tensor) else _number(x) for x in given]
    shape, device = checked_operands(operands, noise)
    if dtype is None:
        dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype for a tensor, got {dtype!r}")
    seed, offset = check_sources(generator, seed, offset, noise, device)
    if out is not None:
        check_out(torch.empty((), device=device).expand(shape), out, dtype, "the result")

    keyed = rounding in STOCHASTIC_MODES and noise is None
    if not is_compiling():
        rule = Rule(Operation[name], fmt, rounding, overflow, random_bits, dtype)
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        plain = all(map(is_plain, tensors)) and (noise is None or is_plain(noise))
        if plain and not tracked and unobserved():
            prepared = rule.prepared(device)
            drawn = draw_key_unobserved(generator, seed, device) if keyed else 0
            result = compute(prepared, operands, shape, Extras(drawn, offset, noise))
            return result if out is None else out.copy_(result)
        arithmetic_for(rule.operation, checked_plan(*rule[1:5], torch.float64, dtype, None)[0])

    if exporting_to_onnx():
        raise ValueError(f"ONNX cannot express qfast.{name}")
    text = dtype_name(fmt) if isinstance(fmt, torch.dtype) else str(fmt)
    # A stored graph may be loaded where a registered name is unknown, or means something else.
    if (not is_dynamo_compiling() or is_exporting()) and mentions_a_users_name(text):
        text = str(get_format(fmt))
    if out is not None and torch.is_grad_enabled():
        # A derivative needs the operand as it was.
        operands = [x.clone() if x is out else x for x in operands]
    run = Differentiable.apply if not is_compiling() and transforms_active() else arithmetic_op
    key = key_tensor(generator, seed, device) if keyed else None
    three = [*operands, None, None][:3]
    result = run(*three, name, text, rounding, overflow, random_bits, dtype, key, offset, noise)
    return result if out is None else out.copy_(result)


def _number(x: Any) -> Tensor:
    if isinstance(x, _NUMPY_NUMBERS):
        x = x.item()
    if not isinstance(x, _NUMBERS):
        raise TypeError(
            f"an operand must be a tensor, a NumPy array, an int or a float, got {type(x).__name__}"
            ". Tensors and arrays cannot be mixed"
        )
    if isinstance(x, int) and abs(x) > 2**53 and (abs(x) >= 2**1023 or int(float(x)) != x):
        raise ValueError("an integer operand must be one that float64 holds. Pass float(n)")
    if is_compiling() or not isinstance(x, _NUMBERS[:2]):
        return torch.scalar_tensor(x, dtype=torch.float64, device=CPU)
    # The kernels are quickest with no float64 operand. These are normal in float32, or zero.
    bits = int.from_bytes(struct.pack("<d", x), "little") % (1 << 63)
    single = bits % (1 << 29) == 0 and (897 <= bits >> 52 <= 1150 or bits == 0)
    return torch.scalar_tensor(
        float(x), dtype=torch.float32 if single else torch.float64, device=CPU
    )


def _on_arrays(
    name: str,
    given: tuple[Any, ...],
    fmt: FormatSpec,
    rounding: str,
    noise: Any,
    dtype: Any,
    out: Any,
    options: Any,
) -> Any:
    """Arrays give an array, and numbers alone give a number."""
    if any(map(np.ma.is_masked, (*given, noise))):
        raise ValueError(f"{name} takes no masked values. Pass x.filled(0)")
    arrays = [isinstance(x, np.ndarray | np.floating) for x in given]
    operands = [to_tensor(x) if is_array else x for x, is_array in zip(given, arrays, strict=True)]
    if not any(arrays):
        operands[0] = _number(operands[0])
        dtype = torch.float64 if dtype is None else dtype
    if dtype is not None:
        dtype = torch_dtype(kernel_dtype("dtype", dtype))
    noise = None if noise is None else to_tensor(np.asarray(noise))
    result = _apply(name, tuple(operands), fmt, rounding, noise=noise, dtype=dtype, **options)
    if out is not None:
        check_out_array(out, tuple(result.shape), to_array(result).dtype)
        out[...] = to_array(result)
        return out
    if not any(arrays):
        return result.item()
    return to_array(result)[... if any(isinstance(x, np.ndarray) for x in given) else ()]
