"""Fits a matrix product's operands to its accumulator, or says why they do not fit."""

from typing import Any, NamedTuple

from .._core.format import Format
from .accumulators import Accumulator
from .names import display_name
from .scaled import Scaled
from .tensor_cores import check_accumulator
from .units.base import MatrixUnit, operand_format


class Operand(NamedTuple):
    format: Format | None  # of a packed operand
    dtype_name: str
    axis: int = -1  # as it was packed
    ndim: int = 2
    has_given_scale: bool = False


def with_inputs(accumulator: object, dtype_names: tuple[str, str]) -> Accumulator | MatrixUnit:
    """A tensor core with no input formats takes those of 16-bit operands."""
    return _completed(accumulator, *(Operand(None, name) for name in dtype_names))


def with_operands(accumulator: object, a: Operand, b: Operand) -> Accumulator | MatrixUnit:
    """As `with_inputs`, for operands that may be packed. It refuses those that do not fit."""
    for name, operand in zip("ab", (a, b), strict=True):
        if operand.has_given_scale:
            raise ValueError(
                f"{name} was packed with a given scale or zero point, which no matrix unit takes. "
                "Pack the scaled values with none, and scale the product"
            )
    how = _completed(accumulator, a, b)
    wanted = (None, None) if isinstance(how, Accumulator) else how.inputs or (None, None)
    _check("a", a, wanted[0], a.ndim - 1)
    _check("b", b, wanted[1], max(b.ndim - 2, 0))
    return how


def _completed(accumulator: object, *operands: Operand) -> Any:
    how = check_accumulator(accumulator)
    if isinstance(how, Accumulator) or getattr(how, "inputs", None):
        return how
    if any(x.format is None and x.dtype_name not in ("float16", "bfloat16") for x in operands):
        raise ValueError(
            "this tensor core needs `inputs`, since the operands are not 16-bit or packed"
        )
    return how._taking([x.dtype_name if x.format is None else x.format for x in operands])


def _check(name: str, operand: Operand, wanted: Format | None, summed: int) -> None:
    fmt = operand.format
    if fmt is None:
        if isinstance(wanted, Scaled):
            raise ValueError(
                f"this tensor core multiplies the codes and scales of {display_name(wanted)}, so "
                f"{name} must be packed: pack({name}, {display_name(wanted)!r}, axis={summed})"
            )
    elif wanted is None:
        if isinstance(fmt, Scaled):
            raise ValueError(
                f"{name} is packed in {display_name(fmt)}, and an Accumulator takes no scales. "
                "Give it the quantized values"
            )
    elif operand_format(fmt) != wanted:
        raise ValueError(
            f"{name} is packed in {display_name(fmt)}, but this tensor core takes "
            f"{display_name(wanted)}"
        )
    elif isinstance(fmt, Scaled) and operand.ndim and operand.axis % operand.ndim != summed:
        raise ValueError(
            f"the blocks of {name} run along axis {operand.axis % operand.ndim}, and the sum along "
            f"axis {summed}. Pack {name} with axis={summed}"
        )
