"""How codes are laid out. The models share nothing with qref or qfast, not even these."""

import math
from typing import NamedTuple

FINITE, INFINITE, QUIET, SIGNALLING = range(4)


class Number(NamedTuple):
    """If finite, it is (-1)^sign * significand * 2^exponent."""

    kind: int
    sign: int
    significand: int = 0
    exponent: int = 0

    @property
    def is_nan(self):
        return self.kind >= QUIET

    @property
    def is_zero(self):
        return self.kind == FINITE and not self.significand

    @property
    def top(self):
        """The exponent of the leading one."""
        return self.exponent + self.significand.bit_length() - 1

    def __float__(self):
        if self.is_nan:
            return math.nan
        size = math.inf if self.kind else math.ldexp(self.significand, self.exponent)
        return -size if self.sign else size


def mask(bits):
    return (1 << bits) - 1


def shifted(x, right):
    return x >> right if right >= 0 else x << -right


def jammed(x, right):
    """Shifts right, and sets the lowest bit if a one falls off."""
    return shifted(x, right) | (right > 0 and x & mask(right) != 0)


def wrapped(x, bits):
    """As a two's complement register holds it."""
    return (x + (1 << bits - 1) & mask(bits)) - (1 << bits - 1)


class Float:
    def __init__(self, exp_bits, man_bits, specials="ieee"):
        self.exp_bits, self.man_bits, self.specials = exp_bits, man_bits, specials
        self.precision, self.bits = man_bits + 1, 1 + exp_bits + man_bits
        self.emin = 2 - (1 << exp_bits - 1)
        self.ones = mask(self.bits - 1)
        self.largest = self.ones - {"ieee": 1 << man_bits, "fn": 1, "none": 0}[specials]
        self.emax = (self.largest >> man_bits) - 1 + self.emin
        self.infinity = self.largest + (specials == "ieee")  # with none, it saturates
        self.nan = self.ones

    def unpack(self, code):
        sign, size = code >> self.bits - 1, code & self.ones
        field, mantissa = size >> self.man_bits, size & mask(self.man_bits)
        if size > self.largest:
            quiet = mantissa >> self.man_bits - 1
            return Number(QUIET if quiet else SIGNALLING if mantissa else INFINITE, sign)
        if not field:
            return Number(FINITE, sign, mantissa, self.emin - self.man_bits)
        exponent = field - 1 + self.emin - self.man_bits
        return Number(FINITE, sign, mantissa | 1 << self.man_bits, exponent)

    def is_nan(self, code):
        return code & self.ones > self.infinity


class Integer:
    """Two's complement, with `fraction` bits after the point."""

    nan = None

    def __init__(self, bits, fraction=0):
        self.bits, self.fraction, self.emax = bits, fraction, bits - 2 - fraction

    def unpack(self, code):
        sign = code >> self.bits - 1
        return Number(FINITE, sign, abs(code - (sign << self.bits)), -self.fraction)

    def is_nan(self, code):
        return False


class Posit:
    """With two exponent bits."""

    def __init__(self, bits):
        self.bits, self.nan = bits, 1 << bits - 1

    def unpack(self, code):
        if code in (0, self.nan):
            return Number(QUIET if code else FINITE, 0)
        sign, width = code >> self.bits - 1, self.bits - 1
        body = (-code if sign else code) & mask(width)
        ones = body >> width - 1
        run = width - (body ^ mask(width) if ones else body).bit_length()
        rest = body << run + 1 & mask(width)
        top = 4 * (run - 1 if ones else -run) + (rest >> width - 2)
        return Number(FINITE, sign, rest & mask(width - 2) | 1 << width - 2, top - (width - 2))

    def is_nan(self, code):
        return code == self.nan


LAYOUTS = {
    "float64": Float(11, 52),
    "float32": Float(8, 23),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "e5m2": Float(5, 2),
    "e4m3": Float(4, 3, "fn"),
    "e2m1": Float(2, 1, "none"),
    "fixed(8,6)": Integer(8, 6),
    **{f"int{bits}": Integer(bits) for bits in (8, 16, 32)},
    **{f"posit{bits}": Posit(bits) for bits in (16, 32)},
}
