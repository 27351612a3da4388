"""HiFloat8 (Luo and others, 2024), whose mantissa shrinks as its exponent moves away from 0."""

import math
from dataclasses import dataclass

from .._core.listed import ListedFormat
from .._core.names import add_name

# The prefix that follows the sign gives the exponent's width. "0000" marks a denormal.
_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_INFINITY, _NAN = 0x6F, 0x80


def _as_if_finite(code: int) -> float:
    sign, bits = -1 if code >> 7 else 1, format(code & 0x7F, "07b")
    for prefix, width in _EXPONENT_BITS.items():
        if bits.startswith(prefix):
            field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            # The exponent is a sign, and then a magnitude whose leading 1 is hidden.
            exponent = (-1 if field[0] == "1" else 1) * int("1" + field[1:], 2) if field else 0
            return sign * math.ldexp(int("1" + mantissa, 2), exponent - len(mantissa))
    return sign * math.ldexp(1, int(bits, 2) - 23) if code else 0.0


@dataclass(frozen=True)
class HiFloat8(ListedFormat, name="hifloat8"):
    """253 finite values up to 32768, infinities and a NaN. Hardware rounds it `nearest_away`."""

    @property
    def bits(self) -> int:
        return 8

    @property
    def smallest_normal(self) -> float:
        return 2.0**-15

    def value(self, code: int) -> float:
        if code == _NAN:
            return math.nan
        return _as_if_finite(code) * (math.inf if code & 0x7F == _INFINITY else 1)

    def beyond(self, code: int) -> float:
        return _as_if_finite(code)


add_name("hif8", HiFloat8)
