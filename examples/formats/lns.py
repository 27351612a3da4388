"""A logarithmic number system: a sign, and a fixed-point exponent."""

import math
from dataclasses import dataclass

import qref


@dataclass(frozen=True)
class Logarithmic(qref.ListedFormat, name="lns"):
    width: int
    frac_bits: int

    @property
    def bits(self) -> int:
        return self.width

    def value(self, code: int) -> float:
        negative, field = divmod(code, 1 << (self.width - 1))
        if field == 0:
            return math.nan if negative else 0.0
        exponent = (field - (1 << (self.width - 2))) / (1 << self.frac_bits)
        # With 24 significant bits, float32 holds each value, and sums can be kept in the format.
        return (-1) ** negative * qref.quantize(2.0**exponent, "float32")


LNS8 = Logarithmic(8, 3)
qref.register_format("lns8", LNS8)
