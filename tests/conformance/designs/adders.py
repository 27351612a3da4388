"""Adders and fused multiply-adders."""

from .datapath import Datapath
from .layouts import FINITE, INFINITE, QUIET, Number, jammed, mask, shifted


def product(a, b):
    """Exact."""
    sign = a.sign ^ b.sign
    if not (a.kind or b.kind):
        return Number(FINITE, sign, a.significand * b.significand, a.exponent + b.exponent)
    return Number(QUIET if a.is_nan or b.is_nan or a.is_zero or b.is_zero else INFINITE, sign)


def signed(x, exponent):
    """`x` in units of 2^exponent, truncated."""
    size = shifted(x.significand, exponent - x.exponent)
    return -size if x.sign else size


def from_signed(total, exponent):
    return Number(FINITE, int(total < 0), abs(total), exponent)


def exact_sum(terms, rounding="nearest_even"):
    if specials := [x for x in terms if x.kind]:
        clash = any(x.is_nan or x.sign != specials[0].sign for x in specials)
        return Number(QUIET, 0) if clash else specials[0]
    exponent = min([x.exponent for x in terms])
    if total := sum([signed(x, exponent) for x in terms]):
        return from_signed(total, exponent)
    signs = {x.sign for x in terms}
    return Number(FINITE, int(rounding == "toward_negative") if len(signs) == 2 else signs.pop())


class Adder(Datapath):
    """Swaps, aligns with guard, round and sticky bits, adds, normalizes and rounds."""

    def compute(self, a, b):
        fault, n = self.fault, self.n
        a, b = self.unpack(a), self.unpack(b)
        if self.unit.op == "sub" and not (a.is_zero and fault == "zero bypass forgets to negate"):
            b = b._replace(sign=1 - b.sign)
        if a.kind or b.kind:
            if a.kind == b.kind == INFINITE and a.sign != b.sign:
                return self.pack(a) if fault == "opposite infinities give one" else self.invalid()
            return self.pack(exact_sum([a, b]))

        unseen = n if fault == "swap ignores the low N bits" else 0
        if (a.exponent, a.significand >> unseen) < (b.exponent, b.significand >> unseen):
            a, b = b, a
        subtracts, distance = a.sign != b.sign, a.exponent - b.exponent
        big, small = a.significand << 3, self.align(b.significand << 3, distance)
        if fault == "near path has no guard bit" and subtracts and distance == 1:
            small &= ~7
        if fault == "sticky is not subtracted" and subtracts:
            total = big - (small & ~1) | small & 1
        else:
            total = self.add(big, small, subtracts)
        if not total:
            return self.pack(Number(FINITE, self.sign_of_zero(a, b)))
        if subtracts:
            total = self.normalize(total, big, small, a.exponent)
        elif fault == "carry-out shift loses sticky" and total >> self.input.precision + 3:
            total &= ~1
        return self.pack(Number(FINITE, a.sign, total, a.exponent - 3))

    def align(self, small, distance):
        fault, n = self.fault, self.n
        if fault == "alignment shift wraps at N bits":
            distance &= mask(n)
        elif fault == "alignment shift stops at N":
            distance = min(distance, n)
        elif fault == "operand N places down is dropped" and distance >= n:
            return 0
        elif fault == "alignment sticky misses operand bit N" and distance >= n + 3:
            small &= ~(8 << n)
        elif fault == "alignment sticky mask is a bit short at distance N" and distance == n:
            small &= ~(1 << n - 1)
        elif fault == "shifter stage of N places feeds no sticky" and distance & n:
            small, distance = small >> n, distance - n
        elif fault == "round bit is merged into sticky":
            return jammed(small, distance + 1) << 1
        return jammed(small, distance)

    def add(self, big, small, subtracts):
        fault, n, width = self.fault, self.n, self.input.precision + 3
        other = small ^ mask(width) if subtracts else small
        total = big + other + subtracts
        if fault in ("carry into bit N is lost", "carry that skips the byte below bit N is lost"):
            carry = (total ^ big ^ other) & 1 << n
            if "skips" not in fault or (big ^ other) >> n - 8 & 0xFF == 0xFF:
                total -= carry
        elif fault == "lookahead misses a carry across N bits":
            # One term of the carry into the top bit: made N + 1 places down, and passed along.
            low = width - 1 - n
            if (big ^ other) >> low & mask(n) == mask(n) and (big & other) >> low - 1 & 1:
                total -= 1 << width - 1
        return total & mask(width) if subtracts else total

    def normalize(self, total, big, small, exponent):
        """A shift that is too short leaves a zero where packing takes the hidden one to be."""
        fault, n, out = self.fault, self.n, self.result
        width = out.precision + 3
        zeros, room = width - total.bit_length(), exponent + out.man_bits - out.emin
        shift = zeros
        if fault == "leading-zero anticipation is not corrected at N":
            # It finds the end of the first run of digits 1, -1, -1, ..., and may be one short.
            guess = width - ((big ^ small) & ~((~big & small) << 1)).bit_length()
            shift = guess if guess == n else zeros
        elif fault == "leading-zero count stops at N":
            shift = min(zeros, n)
        elif fault == "normalizing shift passes the lowest exponent" and 0 < room < zeros:
            return total << zeros - room - 1
        return total | 1 << width - 1 - shift if shift < min(zeros, room + 1) else total

    def sign_of_zero(self, a, b):
        if a.sign == b.sign:
            return a.sign and self.fault != "two negative zeros give +0"
        if self.fault == "cancellation keeps the first sign" and a.significand:
            return a.sign
        return self.rounding == "toward_negative" and self.fault != "cancellation is always +0"


class FusedMultiplyAdder(Datapath):
    """Aligns the addend to the whole product, in a window of about three significands."""

    def compute(self, a, b, c):
        fault = self.fault
        a, b, c = self.unpack(a), self.unpack(b), self.unpack(c)
        p = self.spoiled(product(a, b))
        if p.kind or c.kind:
            if p.is_nan and not (a.is_nan or b.is_nan):
                return self.pack(c) if fault == "zero times infinity is skipped" else self.invalid()
            clash = p.kind == c.kind == INFINITE and p.sign != c.sign
            if clash and fault == "infinite addend always wins":
                return self.pack(c)
            return self.invalid() if clash else self.pack(exact_sum([p, c]))
        if p.is_zero and fault == "zero product passes the addend through":
            return self.pack(c)
        if p.is_zero and fault == "zero product sets the alignment" and c.exponent < p.exponent:
            c = Number(FINITE, c.sign, jammed(c.significand, p.exponent - c.exponent), p.exponent)
        if c.is_zero and fault == "zero addend is added after rounding":
            p = self.result.unpack(self.pack(p))
        if fault.startswith("rounds through "):
            return self.pack(self.through(exact_sum([p, c], self.rounding), fault.split()[-1]))
        if p.significand and c.significand:
            return self.pack(self.add(p, c))
        return self.pack(exact_sum([p, c], self.rounding))

    def spoiled(self, p):
        fault, n, out = self.fault, self.n, self.result
        if p.kind or p.is_zero:
            return p
        if fault == "product is rounded first":
            return self.through(p, self.unit.format)
        if fault == "product overflows before the addition" and p.top > out.emax:
            return Number(INFINITE, p.sign)
        if fault == "tiny product is flushed" and p.top < out.emin - out.precision:
            return p._replace(significand=0)
        if fault == "product's low N bits are only sticky":
            return Number(FINITE, p.sign, jammed(p.significand, n), p.exponent + n)
        return p

    def add(self, p, c):
        fault, n, precision = self.fault, self.n, self.result.precision
        # A product that is further down than a quarter of the addend's last place is only sticky.
        gap = 1 if fault == "far product sits one place too high" else 2
        if p.top < c.exponent - gap:
            if fault == "far product leaves no sticky":
                return c
            p = p._replace(exponent=p.exponent + c.exponent - gap - 1 - p.top)
        low = min(p.exponent, p.top - precision) - 3
        drop = low - c.exponent
        if fault == "addend shift wraps at N bits":
            highest = 2 * precision + 5
            drop = (drop + highest & mask(n)) - highest if drop > 0 else drop
        addend = jammed(c.significand, drop)
        if fault == "addend below the product leaves no sticky":
            addend = shifted(c.significand, drop)
        elif fault == "addend N places below the product is dropped" and drop >= n:
            addend = 0
        subtracts, size = p.sign != c.sign, shifted(p.significand, low - p.exponent)
        if fault == "addend's sticky is not subtracted" and subtracts and drop >= precision:
            subtracts = False
        total = size - addend if subtracts else size + addend
        if fault == "negative sum lacks the end-around carry" and total < 0:
            total += 1
        elif fault == "carry into the addend's upper part stops after N bits" and not subtracts:
            upper = 2 * precision + 3
            if total >> upper != addend >> upper and not total >> upper & mask(n):
                total -= 1 << upper + n
        elif fault == "cancellation of over N bits gives zero":
            total *= size.bit_length() - total.bit_length() <= n
        sign = p.sign ^ (total < 0) if total else self.rounding == "toward_negative"
        return Number(FINITE, sign, abs(total), low)
