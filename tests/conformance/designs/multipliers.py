"""Multipliers, dividers and square roots."""

from math import isqrt

from .adders import product
from .datapath import DIVISION_BY_ZERO, Datapath
from .layouts import FINITE, INFINITE, Number, jammed, mask


def normalized(x, precision):
    shift = precision - x.significand.bit_length()
    return Number(FINITE, x.sign, x.significand << shift, x.exponent - shift)


def trailing_zeros(x):
    return (x & -x).bit_length() - 1


class Multiplier(Datapath):
    last_sign = 0

    def compute(self, a, b):
        fault, out = self.fault, self.result
        a, b = self.unpack(a), self.unpack(b)
        p = product(a, b)
        if p.is_nan and not (a.is_nan or b.is_nan):
            return 0 if fault == "zero times infinity is zero" else self.invalid()
        if p.is_zero and fault == "zero product is positive":
            return 0
        if p.is_zero and fault == "zero product keeps the last row's sign":
            return self.pack(p._replace(sign=self.last_sign))
        self.last_sign = p.sign
        if p.kind or p.is_zero:
            return self.pack(p)
        if fault == "underflow is decided before the product's carry":
            p = p._replace(significand=0) if a.top + b.top < out.emin - out.precision else p
        if p.significand:
            p = p._replace(significand=self.multiply(a.significand, b.significand, p.sign))
        return self.pack(p)

    def multiply(self, a, b, sign):
        fault, n, precision = self.fault, self.n, self.input.precision
        whole = a * b
        carried = whole >> 2 * precision - 1  # the product of the significands is 2 or more
        if fault == "array lacks its low N columns":
            kept = sum(a << i >> n for i in range(precision) if b >> i & 1) << n
            return kept | (kept != whole)
        if fault == "carry-save pair loses its carry into bit N":
            even = a * (b & mask(2 * precision) // 3)
            return whole - ((whole ^ even ^ whole - even) & 1 << n)
        if fault == "Booth row N lacks its negation bit" and b >> 2 * n - 1 & 7 in (4, 5, 6):
            return whole - (1 << 2 * n)
        if fault == "normalizing shift loses a sticky bit" and carried:
            return whole & ~(1 << precision - 2)
        if fault == "product is rounded before it is normalized" and carried:
            return self.round_off(sign, whole, precision - 1)[0] << precision - 1
        if fault == "product of a subnormal keeps only its upper half":
            return jammed(whole, precision - 3) << precision - 3
        if fault == "sticky's trailing-zero count stops at N":
            zeros = min(trailing_zeros(a), n) + min(trailing_zeros(b), n)
            return whole | (zeros < precision - 2 + carried)
        return whole


class Divider(Datapath):
    """Finds a guard and a round bit of the quotient, and takes sticky from the remainder."""

    def compute(self, a, b):
        fault, precision = self.fault, self.input.precision
        a, b = self.unpack(a), self.unpack(b)
        if a.kind or b.kind or a.is_zero or b.is_zero:
            return self.special(a, b)
        if fault == "reciprocal of a huge divisor is flushed" and b.top > -self.result.emin:
            return self.pack(Number(FINITE, a.sign ^ b.sign))
        if fault == "divisor's leading-zero count stops at N":
            lacking = precision - b.significand.bit_length() - self.n
            if lacking > 0:
                b = b._replace(significand=b.significand | 1 << precision - 1 - self.n)
        a, b, places = normalized(a, precision), normalized(b, precision), precision + 2
        quotient, remainder = self.divide(a.significand, b.significand, places)
        if fault == "remainder is ignored":
            remainder = 0
        elif fault == "remainder test misses the low N bits":
            remainder >>= self.n
        elif fault == "remainder test misses the top bit":
            remainder &= mask(precision - 1)
        exponent = a.exponent - b.exponent - places - 1
        x = Number(FINITE, a.sign ^ b.sign, quotient << 1 | (remainder != 0), exponent)
        if fault == "power-of-two shortcut truncates" and b.significand.bit_count() == 1:
            x = self.through(x, self.unit.format, "toward_zero") if x.top < 0 else x
        return self.pack(x)

    def special(self, a, b):
        fault, sign = self.fault, a.sign ^ b.sign
        if a.is_nan or b.is_nan:
            return self.result.nan
        if a.is_zero and b.is_zero:
            self.flags |= DIVISION_BY_ZERO * (fault == "zero over zero raises division by zero")
            return self.invalid()
        if a.kind and b.kind and fault != "infinity over infinity is infinite":
            return self.invalid()
        if b.is_zero:
            raises = not a.kind or fault == "infinity over zero raises division by zero"
            self.flags |= DIVISION_BY_ZERO * raises
            sign = a.sign if fault == "zero divisor's sign is ignored" else sign
        return self.pack(Number(INFINITE if a.kind or b.is_zero else FINITE, sign))

    def divide(self, a, b, places):
        fault, n, precision = self.fault, self.n, self.input.precision
        if fault == "multiplies by a reciprocal of N bits":
            one = precision - 1 + n
            return divmod(a * (((2 << one) // b + 1) >> 1) << places, 1 << one)
        if fault == "Newton's iteration stops after N steps":
            one = 4 * precision
            x = (1 << one) // (b >> precision - 11 << precision - 11)  # from a table
            for _ in range(n):
                x = x * ((2 << one) - b * x) >> one
            # It then rounds to a few more bits, which restores exact quotients and ties.
            return divmod((a * x >> one - 2 * precision + 9) + 1 >> 1, 1 << precision - 12)
        if fault == "SRT table lacks an entry in row N":
            return self.srt(a, b, places)
        quotient, remainder = divmod(a << places, b)
        if fault == "quotient below one is two bits short" and a < b:
            return quotient & ~3, remainder | quotient & 3
        if fault == "equal significands compare as less" and a == b:
            return quotient - 1, b
        if fault == "negative remainder is not restored" and not quotient & 1:
            return quotient, remainder - b
        return quotient, remainder

    def srt(self, a, b, places):
        """Radix 4, with digits from -2 to 2 chosen by the top bits of remainder and divisor.

        As in the first Pentium, the highest entry that one divisor can reach holds 0 and not 2.
        """
        precision = self.input.precision
        column = b >> precision - 5
        quotient, remainder, divisor = 0, a, 4 * b
        for _ in range(places // 2 + 1):
            row = 4 * remainder >> precision - 2
            digit = max(-2, min(2, round((4 * row + 2) / (2 * column + 1))))
            digit *= (column, row) != (23, self.n)
            quotient, remainder = 4 * quotient + digit, 4 * remainder - digit * divisor
        return abs(quotient - (remainder < 0)), remainder


class SquareRoot(Datapath):
    def compute(self, x):
        fault, n, precision = self.fault, self.n, self.input.precision
        x = self.unpack(x)
        if x.is_zero and fault == "root of -0 is +0":
            return 0
        if x.is_nan or (x.is_zero and fault != "root of -0 is NaN"):
            return self.pack(x)
        if x.sign:
            if fault == "root of -infinity is passed through" and x.kind:
                return self.pack(x)
            if fault == "negative subnormal is taken for -0" and x.top < self.input.emin:
                return self.pack(x if x.kind else x._replace(significand=0))
            return self.invalid()
        if x.kind or x.is_zero:
            return self.pack(x)

        subnormal, x = x.top < self.input.emin, normalized(x, precision)
        half, odd = divmod(x.top, 2)
        if fault == "odd exponent is halved toward zero":
            half += odd and half < 0
        elif fault == "parity ignores a subnormal's shift" and subnormal:
            odd = 0
        elif fault == "odd exponent's shift loses a bit" and odd:
            x = x._replace(significand=x.significand & ~1)
        square = x.significand << precision + 1 + odd  # whose root has a guard bit
        root = isqrt(square)
        remainder = square - root * root
        if fault == "remainder is ignored":
            remainder = 0
        elif fault == "remainder test misses the low N bits":
            remainder >>= n
        elif fault == "remainder test misses the top bit":
            remainder &= mask(precision + 1)
        elif fault == "multiplies by a reciprocal root of N bits":
            one = n + precision
            root, remainder = divmod(square * (isqrt((4 << 2 * one) // square) + 1 >> 1), 1 << one)
        elif fault == "Heron's iteration stops after N steps":
            estimate = root + 1 >> precision - 9 << precision - 9 + 32  # from a table
            for _ in range(n):
                estimate = estimate + (square << 64) // estimate >> 1
            root, remainder = divmod(estimate, 1 << 32)
        return self.pack(Number(FINITE, 0, root << 1 | (remainder != 0), half - precision - 1))
