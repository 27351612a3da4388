"""Dot-product units: exact ones, ones that round each sum, and a tensor core."""

from .adders import exact_sum, from_signed, product, signed
from .datapath import Datapath
from .layouts import FINITE, INFINITE, LAYOUTS, Number, jammed, mask, wrapped

ZERO = Number(FINITE, 0)


class Dot(Datapath):
    """One multiplier for each lane. A fault that names a lane is in that lane alone."""

    def __init__(self, unit, fault=""):
        super().__init__(unit, fault)
        self.held = ZERO
        self.lane_fault, self.fault = ("", self.fault) if self.lane is None else (self.fault, "")

    def compute(self, *row):
        length, (left, right) = self.unit.length, self.unit.inputs
        a, b = row[:length], row[length : 2 * length]
        if self.fault == "b is decoded in a's format":
            right = left
        terms = [product(left.unpack(x), right.unpack(y)) for x, y in zip(a, b, strict=True)]
        if self.lane_fault:
            self.fault = self.lane_fault
            terms[self.lane] = self.faulty_lane(a, b, left, right)
            self.fault = ""
        c = self.unpack(row[-1], LAYOUTS[self.unit.addend]) if self.unit.addend else None
        return self.pack(self.sum(terms, c))

    def faulty_lane(self, a, b, left, right):
        fault, lane = self.fault, self.lane
        y = self.unpack(b[lane - (fault == "b comes from the lane before")], right)
        p = product(x := self.unpack(a[lane], left), y)
        if fault == "product is left out" or (fault == "NaN is missed" and p.is_nan):
            return ZERO
        if fault == "b's sign is ignored":
            return p._replace(sign=x.sign)
        if fault == "infinity is always positive" and p.kind:
            return p._replace(sign=0)
        if fault == "zero times infinity is zero" and (x.is_zero or y.is_zero):
            return p if x.is_nan or y.is_nan else ZERO
        if fault == "product's lowest bit is lost":
            return p._replace(significand=p.significand & ~1)
        if fault == "product register has only N bits" and p.significand >> self.n:
            return p._replace(sign=1 - p.sign)
        if fault == "product shift stops at N" and not p.kind:
            lowest = left.emin - left.man_bits + right.emin - right.man_bits
            return p._replace(exponent=min(p.exponent, lowest + self.n))
        if fault == "gated multiplier holds its last product":
            p = self.held = self.held if p.is_zero and not self.held.kind else p
        return p


class ExactDot(Dot):
    """Adds in a wide fixed-point register, and rounds once."""

    left_over = 0

    def sum(self, terms, c):
        fault, name = self.fault, self.unit.format
        if fault == "addend is added after rounding":
            terms = [self.through(exact_sum(terms), name)]
        elif fault == "halves are rounded apart":
            half = len(terms) // 2
            terms = [self.through(exact_sum(t), name) for t in (terms[:half], terms[half:])]
        terms = terms if c is None else [*terms, c]
        if fault == "sums in float64":
            total = terms[0]
            for term in terms[1:]:
                total = self.through(exact_sum([total, term]), "float64")
            return total
        if fault == "first infinity wins" and not any(x.is_nan for x in terms):
            terms = [x for x in terms if x.kind][:1] or terms
        total = exact_sum(terms, self.rounding)
        if fault == "sum of negative zeros is +0" and total.is_zero:
            return ZERO
        if fault == "zero sum takes the first term's sign" and total.is_zero:
            return total._replace(sign=terms[0].sign)
        if fault.startswith(("window", "register")) and not total.kind:
            found = self.in_window(terms) if fault.startswith("window") else self.in_register(terms)
            return total if found.is_zero and total.is_zero else found
        return total

    def in_window(self, terms):
        """Aligned to the largest term."""
        low = max((x.top for x in terms if x.significand), default=0) - self.n
        if self.fault == "window of N bits drops the rest":
            return from_signed(sum(signed(x, low) for x in terms), low)
        words = [(-1) ** x.sign * jammed(x.significand, low - x.exponent) for x in terms]
        return from_signed(sum(words), low)

    def in_register(self, terms):
        """In units of the least product."""
        fault, n = self.fault, self.n
        low = sum(x.unpack(1).exponent for x in self.unit.inputs)
        words = [signed(x, low) for x in terms]
        total = sum(words)
        if fault == "register wraps at N bits":
            total = wrapped(total, n)
        elif fault == "register lacks its lowest bit":
            total = sum(signed(x, low + 1) for x in terms) << 1
        elif fault == "register saturates each partial sum at N bits":
            total = 0
            for word in words:
                total = max(-1 << n - 1, min(total + word, mask(n - 1)))
        elif fault == "register's carry count at bit N has four bits":
            total -= sum(word & mask(n) for word in words) >> n + 4 << n + 4
        elif fault == "register's low N bits are not cleared":
            total += self.left_over
            self.left_over = total & mask(n)
        elif fault == "register is negated without the carry" and total < 0:
            total += 1
        return from_signed(total, low)


class AccumulatingDot(Dot):
    """Rounds after each addition. With a chunk, it sums each run from zero and then the runs."""

    partial = ZERO

    def sum(self, terms, c):
        fault, chunk = self.fault, self.unit.chunk
        if fault == "products are rounded before they are added":
            terms = [self.through(x, self.unit.format, self.rounding) for x in terms]
        elif fault == "terms N and the next are swapped":
            terms[self.n : self.n + 2] = terms[self.n + 1], terms[self.n]
        elif fault == "last two terms are added in one step":
            terms[-2:] = [exact_sum(terms[-2:])]
        elif fault == "zero products are skipped":
            terms = [x for x in terms if not x.is_zero]
        elif fault == "chunks take every other term":
            terms = terms[::2] + terms[1::2]
        if chunk:
            terms = [self.run(terms[i : i + chunk]) for i in range(0, len(terms), chunk)]
        if fault == "addend comes last":
            terms, c = [*terms, c], None
        total = c or ZERO
        for term in terms:
            if fault == "chunks are merged to nearest":
                total = self.through(exact_sum([total, term]), self.unit.format)
            else:
                total = self.add(total, term)
        return total

    def run(self, terms):
        stale = (
            self.fault == "infinite partial sum is not cleared" and self.partial.kind == INFINITE
        )
        total = self.partial if stale else ZERO
        for term in terms:
            total = self.add(total, term)
        self.partial = ZERO if stale else total
        return total

    def add(self, total, term):
        fault, x = self.fault, exact_sum([total, term], self.rounding)
        if fault == "partial sums are kept in float64":
            return self.through(x, "float64", self.rounding)
        if fault == "partial sums cannot overflow" and not x.kind and x.top > self.result.emax:
            return x
        if fault == "term N places down is dropped" and total.significand and not x.kind:
            x = total if total.top - term.top >= self.n else x
        return self.result.unpack(self.pack(x))


class TensorCore(Dot):
    """The A100's: it cuts 8 products and the sum so far to 24 aligned bits, and adds them."""

    def sum(self, terms, c):
        block = self.n if self.fault == "block has N terms" else 8
        for i in range(0, len(terms), block):
            c = self.add_block(terms[i : i + block], c)
        return c

    def add_block(self, products, c):
        fault, terms = self.fault, [*products, c]
        if any(x.kind for x in terms):
            return exact_sum(terms)
        point = sum(x.man_bits for x in self.unit.inputs)
        normalizes = fault == "products are normalized before alignment"
        exponents = [
            x.top if normalizes else x.exponent + point
            for i, x in enumerate(products)
            if x.significand or fault == "zero product sets the alignment"
            if fault != "largest exponent skips term N" or i != self.n
        ]
        if c.significand:
            exponents.append(c.exponent + self.result.man_bits)
        low = max(exponents, default=0) - (self.n if fault == "alignment keeps N bits" else 24)
        total = sum(signed(x, low) for x in terms)
        if fault == "terms are cut in two's complement":
            total = sum(signed(x, low - 300) >> 300 for x in terms)
        elif fault == "adder tree wraps at N bits":
            total = wrapped(total, self.n)
        rounding = "nearest_even" if fault == "sum is rounded to nearest" else "toward_zero"
        return self.through(from_signed(total, low), "float32", rounding)
