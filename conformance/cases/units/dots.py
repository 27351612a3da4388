"""Independent dot products for one matrix unit, and the answers of qref and of the kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import qfast
import qref
from qref import MatrixUnit, Scaled

from ...expected.intervals import Floats


@dataclass(frozen=True)
class Dots:
    """A dot product in each row. A block-scaled unit also has the value of each block's scale."""

    unit: MatrixUnit
    a: Floats
    b: Floats
    c: Floats
    scales: tuple[Floats, Floats] | None = None
    tensor_scales: tuple[float, float] = (1.0, 1.0)  # of formats that have one

    def by_qref(self) -> Floats:
        a, b = (self._for_qref(side) for side in (0, 1))
        return qref.matmul(a, b, self.unit, c=self.c[:, None, None]).ravel()

    def by_qfast(self, device: str = "cpu", tile: int = 1) -> torch.Tensor:
        """They are the diagonals of products of `tile` rows by `tile` columns."""
        a, b = (self._for_qfast(side, device, tile) for side in (0, 1))
        c = torch.from_numpy(self.c).float().reshape(-1, tile, 1).to(device)
        product = qfast.matmul(a, b, self.unit, c=c, dtype=torch.float32)
        return product.diagonal(dim1=1, dim2=2).flatten()

    def _operand(self, side: int, tile: int) -> tuple[Any, Any, Any, float | None]:
        """Its format, its elements and its scales as stacked matrices, and its tensor scale."""

        def stacked(rows: Floats) -> Floats:
            matrices = rows.reshape(len(rows) // tile, tile, rows.shape[1])
            return np.ascontiguousarray(matrices.swapaxes(1, 2) if side else matrices)

        assert self.unit.inputs
        fmt, elements = self.unit.inputs[side], stacked((self.a, self.b)[side])
        if not isinstance(fmt, Scaled):
            return fmt, elements, None, None
        assert self.scales
        outer = self.tensor_scales[side] if fmt._rule._has_tensor_scale else None
        return fmt, elements, stacked(self.scales[side]), outer

    def _for_qref(self, side: int) -> Any:
        fmt, elements, scales, outer = self._operand(side, 1)
        if scales is None:
            return elements
        codes = _codes(elements, fmt.element), _codes(scales, fmt.scale)
        return qref.Packed(*codes, outer, format=fmt, axis=2 - side)

    def _for_qfast(self, side: int, device: str, tile: int) -> Any:
        fmt, elements, scales, outer = self._operand(side, tile)
        x = torch.from_numpy(elements).float().to(device)
        if scales is None:
            return x
        return qfast.Packed(
            format=fmt,
            shape=tuple(x.shape),
            axis=2 - side,
            dtype=x.dtype,
            source_dtype=x.dtype,
            data=torch.from_numpy(_stream(elements, fmt.element)).to(device),
            scales=torch.from_numpy(_codes(scales, fmt.scale)).to(device),
            tensor_scale=None if outer is None else x.new_tensor(outer),
        )


def _codes(values: Floats, fmt: qref.Format) -> Any:
    """qref encodes each distinct value once."""
    patterns, places = np.unique(values.view(np.uint64), return_inverse=True)
    return qref.encode(patterns.view(np.float64), fmt)[places].reshape(values.shape)


def _stream(values: Floats, fmt: qref.Format) -> Any:
    """Their codes end to end, with the lowest bit first."""
    bits = _codes(values, fmt).reshape(-1, 1) >> np.arange(fmt.bits) & 1
    return np.packbits(bits, axis=None, bitorder="little")
