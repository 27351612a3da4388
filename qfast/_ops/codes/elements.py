"""`encode` and `decode`: the real bit codes of unscaled formats."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qfast._backends.call import Call, Extras
from qfast._backends.ndarrays import to_array, to_tensor
from qfast._backends.prepare import prepare
from qfast._plan.dtypes import FormatSpec, dtype_name, get_format, torch_dtype
from qfast._plan.plan import Task
from qfast._torch import is_plain
from qref._formats import Format, ListedFormat, check_unscaled, short_name

from ..affine import as_tensor, check_block, checked_extras
from ..operator import check_tensors
from ..quantize import Data
from ..randomness import INTEGER_DTYPES, check_sources, draw_key

MAX_CODE_BITS = 32


def encode(
    x: Data,
    fmt: FormatSpec,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    axis: int = -1,
    scale: Any = None,
    zero_point: Any = None,
    block: int | None = None,
    random_bits: int = 32,
    generator: torch.Generator | None = None,
    seed: int | None = None,
    offset: int = 0,
    noise: Data | None = None,
    check: bool = True,
) -> Data:
    """Round as `quantize` does, and return each element's code as a uint8, uint16 or uint32.

    The format is unscaled and has 32 bits at most. With `scale` and `zero_point`, the code is that
    of round(x / scale) + zero_point. Where NaN has many codes, it gets the positive one with only
    the top mantissa bit set.

    A result that has no code raises ValueError: NaN in a format without one, or what
    `overflow="ignore"` keeps past the range. With `check=False` it gets code 0, and nothing
    is read back from a device.
    """
    fmt = check_unscaled(get_format(fmt), "encode")
    tensor = plain_tensor("the input", x)
    sources = (generator, seed, offset, noise)
    given = (scale, zero_point, block, None)
    call, extras = prepare_encoding(
        tensor, fmt, rounding, overflow, random_bits, sources, axis, given, check
    )
    codes = torch.empty_like(tensor, dtype=code_dtype(fmt))
    write_codes(call, tensor, codes, extras, check)
    result: Any = codes if isinstance(x, Tensor) else to_array(codes)
    return result


def decode(codes: Data, fmt: FormatSpec, dtype: Any = torch.float32, *, check: bool = True) -> Data:
    """The value of each code, stored in `dtype` as `quantize` would store it.

    `codes` may have any integer dtype, whose bits are read as unsigned. A code outside the format
    raises ValueError. With `check=False` it gives NaN.
    """
    fmt = check_unscaled(get_format(fmt), "decode")
    code_dtype(fmt)
    tensor = plain_tensor("codes", codes)
    if dtype_name(tensor.dtype) not in INTEGER_DTYPES:
        raise TypeError(f"codes must have an integer dtype, got {dtype_name(tensor.dtype)}")
    task = Task(reads_codes=tensor.itemsize)
    call = prepare(fmt, "nearest_even", "standard", 32, torch.float64, dtype, task, tensor.device)
    values = torch.empty_like(tensor, dtype=torch_dtype(call.plan.output))
    accepted = call.run(tensor, values, Extras(), fresh=True)
    if check and not accepted:
        raise ValueError(f"{_first_outside(tensor.cpu(), fmt)} is not a code of {short_name(fmt)}")
    result: Any = values if isinstance(codes, Tensor) else to_array(values)
    return result


def code_dtype(fmt: Format) -> torch.dtype:
    if fmt.bits > MAX_CODE_BITS:
        raise ValueError(f"{fmt} has {fmt.bits} bits, and codes have {MAX_CODE_BITS} at most")
    return torch.uint8 if fmt.bits <= 8 else torch.uint16 if fmt.bits <= 16 else torch.uint32


def plain_tensor(name: str, x: object) -> Tensor:
    if isinstance(x, np.ndarray | np.generic):
        if np.ma.is_masked(x):
            raise ValueError(
                f"{name} has masked values, and codes cannot carry a mask. "
                "Pass its .filled(0), and keep the mask beside the result"
            )
        return to_tensor(x)
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(x).__name__}")
    tensor = x.detach().resolve_neg() if x.layout == torch.strided else x
    if not is_plain(tensor):
        raise TypeError(f"{name} must be an ordinary strided tensor")
    return tensor


def prepare_encoding(
    x: Tensor,
    fmt: Format,
    rounding: str,
    overflow: str,
    random_bits: int,
    sources: tuple[Any, Any, Any, Any],
    axis: int,
    given: tuple[Any, Any, Any, Any],
    check: bool,
) -> tuple[Call, Extras]:
    """Checks everything, then draws the key. `sources` is generator, seed, offset and noise, and
    `given` is scale, zero_point, block and tensor_scale."""
    scale, zero_point, block, tensor_scale = given
    generator, _, _, noise = sources
    seed, offset = check_sources(*sources, x.device)
    scaled = scale is not None or zero_point is not None
    task = Task(scaled, zero_point is not None, writes_codes=code_dtype(fmt).itemsize)
    call = prepare(fmt, rounding, overflow, random_bits, x.dtype, torch.float64, task, x.device)
    noise = None if noise is None else plain_tensor("noise", noise)
    scale = as_tensor("scale", scale, x.device)
    zero_point = as_tensor("zero_point", zero_point, x.device)
    block, tensor_scale = check_block(block), as_tensor("tensor_scale", tensor_scale, x.device)
    check_tensors(fmt, x, noise, axis, scale, zero_point, block, tensor_scale)
    extras = Extras(0, offset, noise, axis, scale, zero_point, None, block, tensor_scale)
    if scaled or tensor_scale is not None:
        extras = checked_extras(fmt, x.dtype == torch.float64, extras, check)
    if call.stochastic and noise is None:
        extras = Extras(draw_key(generator, seed, x.device), *extras[1:])
    return call, extras


def write_codes(call: Call, x: Tensor, codes: Tensor, extras: Extras, check: bool) -> None:
    accepted = call.run(x, codes, extras, fresh=True)
    if not check or accepted:
        return
    fmt, _, overflow, _ = call.options
    causes = [] if fmt.has_nan else ["NaN"]
    causes += ["a result past its range"] if overflow == "ignore" else []
    raise ValueError(
        f"{short_name(fmt)} has no code for {' or '.join(causes)}, which this input gives. "
        "With check=False such an element gets code 0"
    )


def _first_outside(codes: Tensor, fmt: Format) -> int:
    suspects = codes.numpy()[decode(codes, fmt, check=False).isnan().numpy()]
    unsigned = suspects.view(f"u{codes.itemsize}")
    if isinstance(fmt, ListedFormat):
        values = fmt._listing.by_code
        suspects = suspects[~np.isin(unsigned, [code for code, v in enumerate(values) if v != v])]
    elif fmt.has_nan:
        suspects = suspects[unsigned >= 1 << fmt.bits]
    return int(suspects[0])
