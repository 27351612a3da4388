"""Dtypes: those that tensors may have, and those that name a format."""

import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from qref import _formats
from qref._formats import Format

FormatSpec = Format | str | torch.dtype


class Dyadic(NamedTuple):
    """The magnitude steps * 2^exponent. Python's floats would obey flush-to-zero."""

    steps: int
    exponent: int

    @staticmethod
    def of(value: float) -> "Dyadic":
        """A float's magnitude, from its bits."""
        (bits,) = struct.unpack("<Q", struct.pack("<d", value))
        field, mantissa = divmod(bits % (1 << 63), 1 << 52)
        return Dyadic(mantissa | (field > 0) << 52, max(field, 1) - 1075)

    @property
    def scale(self) -> int:
        """floor(log2) of a magnitude that is not zero."""
        return self.steps.bit_length() - 1 + self.exponent


class DType(NamedTuple):
    """An IEEE binary type that the kernels read and write."""

    name: str
    code: int  # its place in the kernels' enum
    exp_bits: int
    man_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exp_bits + self.man_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exp_bits - 1)) - 1

    @property
    def quantum(self) -> int:
        """The exponent of the smallest subnormal."""
        return 1 - self.bias - self.man_bits

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.man_bits)

    @property
    def nan(self) -> int:
        return self.infinity | 1 << (self.man_bits - 1)

    @property
    def max(self) -> Dyadic:
        return Dyadic((2 << self.man_bits) - 1, self.bias - self.man_bits)

    def signed(self, word: int) -> int:
        """The low bits of a word, as a signed integer of this width."""
        return (word + self.sign) % (2 * self.sign) - self.sign

    def holds(self, other: "DType") -> bool:
        return self.exp_bits >= other.exp_bits and self.man_bits >= other.man_bits

    def floor(self, magnitude: Dyadic) -> Dyadic:
        """The largest finite value that is not above `magnitude`, in steps of its own binade."""
        if magnitude.steps == 0:
            return Dyadic(0, self.quantum)
        if magnitude.scale > self.bias:
            return self.max
        exponent = max(magnitude.scale - self.man_bits, self.quantum)
        shift = magnitude.exponent - exponent
        return Dyadic(magnitude.steps << max(shift, 0) >> max(-shift, 0), exponent)

    def nearest(self, magnitude: Dyadic) -> Dyadic:
        """To nearest even, but never past the largest finite value."""
        steps, exponent = self.floor(magnitude)
        shift = exponent - magnitude.exponent
        if shift > 0:
            steps += 2 * (magnitude.steps - (steps << shift)) + steps % 2 > 1 << shift
        return self.floor(Dyadic(steps, exponent))

    def pattern(self, magnitude: Dyadic) -> int:
        """The bits of `floor(magnitude)`."""
        steps, exponent = self.floor(magnitude)
        return ((exponent - self.quantum) << self.man_bits) + steps


FLOAT16 = DType("float16", 0, 5, 10)
BFLOAT16 = DType("bfloat16", 1, 8, 7)
FLOAT32 = DType("float32", 2, 8, 23)
FLOAT64 = DType("float64", 3, 11, 52)

_BY_NAME = {dtype.name: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}


def dtype_name(dtype: Any) -> str:
    """The name that torch and NumPy share."""
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    return str(dtype).removeprefix("torch.")


def kernel_dtype(role: str, dtype: Any) -> DType:
    name = dtype_name(dtype)
    if name not in _BY_NAME:
        raise TypeError(f"{role} must be float16, bfloat16, float32 or float64, got {name}")
    return _BY_NAME[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def signed_dtype(itemsize: int) -> torch.dtype:
    return getattr(torch, f"int{8 * itemsize}")


def get_format(spec: FormatSpec) -> Format:
    """Return the format that `spec` describes: a format, a name, text or a torch dtype.

    Text is like "float(4,3,specials=fn)" or "posit(9,1)". Case and spaces do not matter.
    """
    return _formats.get_format(dtype_name(spec) if isinstance(spec, torch.dtype) else spec)
