"""Linear takums (Hunhold, 2024): tapered like posits, with a range that stays within 2^+-255."""

import math
from dataclasses import dataclass
from functools import partial

from .._core.checks import check_int
from .._core.listed import MAX_BITS, ListedFormat
from .._core.names import add_name

_SHORTEST = 12  # with room for every characteristic. A shorter code is padded with zeros


def _value(code: int, width: int) -> float:
    if code % (1 << (width - 1)) == 0:
        return math.nan if code else 0.0
    bits = format(code, f"0{width}b").ljust(_SHORTEST, "0")
    sign, direction, regime = int(bits[0]), int(bits[1]), int(bits[2:5], 2)
    length = regime if direction else 7 - regime
    stored, mantissa = int("0" + bits[5 : 5 + length], 2), bits[5 + length :]
    characteristic = stored + (2**length - 1 if direction else 1 - 2 ** (length + 1))
    fraction = int("0" + mantissa, 2) / 2 ** len(mantissa)
    return math.ldexp(1 - 3 * sign + fraction, -characteristic - 1 if sign else characteristic)


@dataclass(frozen=True)
class Takum(ListedFormat, name="takum"):
    """A linear takum of `width` bits (2 to 16).

    As for posits, there is one zero and no infinity, NaR is shown as NaN, and nothing else
    rounds to zero or to NaR.
    """

    width: int

    underflows_to_zero = False
    infinity_gives_nan = True

    def __post_init__(self) -> None:
        vars(self)["width"] = check_int("width", self.width, 2, MAX_BITS)

    @property
    def bits(self) -> int:
        return self.width

    def value(self, code: int) -> float:
        return _value(code, self.width)

    def boundary(self, below: int, above: int) -> float:
        """The takum, one bit wider, that lies between the two."""
        return _value(2 * below + 1, self.width + 1)


for _width in (8, 16):
    add_name(f"takum{_width}", partial(Takum, _width))
