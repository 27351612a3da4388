"""qref's answer to one row."""

from typing import Any

import numpy as np

import qref
from qref import Accumulator, Float, Format, MatrixUnit, Scaled
from qref._core.exact import exact
from qref._formats.units.base import Term
from qref._matrix.accumulate import accumulate
from qref._matrix.units import sum_on_unit
from qref._rounding.modes import Draw

from ...cases.units.dots import Dots
from ...expected.intervals import Floats, most_precision
from ..operation import Operation

_FLOAT32 = Float(8, 23)


def by_reference(operation: Operation, row: list[int]) -> list[int | None]:
    """A code for each output, or None where there is no right one."""
    formats = operation.operand_formats.values()
    x: list[Any] = [qref.decode(code, fmt) for code, fmt in zip(row, formats, strict=False)]
    noise = dict(zip(operation.noises, row[len(x) :], strict=True))
    fmt, length = operation.format, operation.length
    if isinstance(fmt, Scaled):
        return _block(operation, fmt, x, list(noise.values()))
    function = getattr(qref, "quantize" if operation.op == "convert" else operation.op)
    if operation.op == "dot":
        a, b = x[:length], x[length : 2 * length]
        c = x[2 * length + len(operation.scale_formats) :]
        if operation.scale_formats:
            function, x = qref.quantize, [float(scaled_dots(operation, np.array([x])).by_qref()[0])]
        elif operation.accumulator is not None:
            function, x = qref.quantize, [_accumulated(operation, a, b, c, noise)]
        else:
            x = [a + c, b + [1] * len(c)]
    options: dict[str, Any] = {"overflow": operation.overflow}
    if operation.stochastic:
        options |= {"noise": noise["noise"], "random_bits": operation.random_bits}
    if not operation.flags:
        return [_code(function(*x, fmt, operation.rounding, **options), fmt)]
    value, flags = function(
        *x, fmt, operation.rounding, flags=True, tininess=operation.tininess, **options
    )
    return [_code(value, fmt), int(flags)]


def _code(value: float, fmt: Format) -> int | None:
    return None if value != value and not fmt.has_nan else qref.encode(value, fmt)


def _accumulated(
    operation: Operation, a: list[float], b: list[float], c: list[float], noise: dict[str, int]
) -> float:
    pairs, how = [(exact(x), exact(y)) for x, y in zip(a, b, strict=True)], operation.accumulator
    start = exact(c[0]) if c else None
    if not isinstance(how, Accumulator):
        assert how is not None
        return float(sum_on_unit([Term(*pair) for pair in pairs], start, how))

    def draw(number: int) -> Draw:
        return Draw(noise.get(f"noise{number}", 0), operation.random_bits)

    return float(accumulate(pairs, start, how, draw))


def scaled_dots(operation: Operation, operands: Floats) -> Dots:
    """For a block-scaled unit, from rows of values."""
    unit, n = operation.accumulator, operation.length
    assert isinstance(unit, MatrixUnit)
    c = np.zeros(len(operands)) if operation.addend is None else operands[:, -1].copy()
    return Dots(unit, operands[:, :n], operands[:, n : 2 * n], c, operation.scales_in(operands))


def working_dtype(source: Format) -> type[np.float32 | np.float64]:
    """Blocks are scaled in float32 if that holds every input, as they are in a float32 tensor."""
    inside = source.smallest_subnormal >= _FLOAT32.smallest_subnormal and (
        max(source.max, -source.min) <= _FLOAT32.max
    )
    if isinstance(source, qref.ListedFormat):
        inside = inside and np.array(source.values(), np.float32).tolist() == source.values()
    return np.float32 if inside and most_precision(source) <= 24 else np.float64


def _block(operation: Operation, fmt: Scaled, x: list[float], noise: list[int]) -> list[int | None]:
    length = operation.length
    if not np.isfinite(x).all():
        return [_code(np.nan, fmt.scale), *[None] * (len(operation.outputs) - 1)]
    # A second block gives the tensor its amax.
    rows = np.array([x[:length], x[-1:] * length], working_dtype(operation.operand_formats["x0"]))
    rows = rows[: 1 + fmt._rule._has_tensor_scale]
    options: dict[str, Any] = {"random_bits": operation.random_bits}
    options |= {"noise": [noise] * len(rows)} if noise else {}
    packed = qref.pack(rows, fmt._by_lines, operation.rounding, **options)
    parts = packed.scales, packed.zero_points, packed.codes
    return [code for part in parts if part is not None for code in part[0].tolist()]
