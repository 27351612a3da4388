"""The steps that every design shares: unpacking, and rounding with a guard and a sticky bit."""

import re

from .layouts import (
    FINITE,
    INFINITE,
    LAYOUTS,
    SIGNALLING,
    Integer,
    Number,
    Posit,
    mask,
    shifted,
    wrapped,
)

INEXACT, UNDERFLOW, OVERFLOW, DIVISION_BY_ZERO, INVALID = 1, 2, 4, 8, 16


def parse_fault(text):
    """'sticky misses bit 7 in lane 3' is the kind 'sticky misses bit N', with N = 7, and lane 3."""
    text, _, lane = text.partition(" in lane ")
    number = re.search(r"(?<= )\d+\b", text)
    kind = text.replace(number[0], "N") if number else text
    return kind, int(number[0]) if number else None, int(lane) if lane else None


class Datapath:
    """A design, right unless `fault` names a step to get wrong. A call answers one row of codes."""

    def __init__(self, unit, fault=""):
        self.unit, self.rounding = unit, unit.rounding
        self.fault, self.n, self.lane = parse_fault(fault)
        self.result, self.input = unit.result, unit.inputs[0]
        self.flags = self.last_sticky = self.noise = 0

    def __call__(self, row):
        self.flags &= INVALID if self.fault == "invalid stays raised" else 0
        code = self.compute(*row)
        return (code, self.flags) if self.unit.flags else (code,)

    def unpack(self, code, layout=None):
        layout, fault = layout or self.input, self.fault
        x = layout.unpack(code)
        if x.is_nan:
            if (
                fault == "NaN test misses the low N bits"
                and not code & mask(23) >> self.n << self.n
            ):
                return Number(INFINITE, x.sign)
            signals = x.kind == SIGNALLING and fault != "signalling NaN raises nothing"
            self.flags |= INVALID * (signals or fault == "quiet NaN raises invalid")
        elif fault and not x.kind:
            return self.misread(x, layout)
        return x

    def misread(self, x, layout):
        fault = self.fault
        if fault == "top binade is read as infinity" and x.top == layout.emax:
            return Number(INFINITE, x.sign)
        if fault == "zero test misses the low N bits" and not x.significand >> self.n:
            return x._replace(significand=0)
        if fault.startswith("subnormal operand") and 0 < x.significand < 1 << layout.man_bits:
            if fault == "subnormal operand is read as zero":
                return x._replace(significand=0)
            if fault == "subnormal operand gets a hidden bit":
                return x._replace(significand=x.significand | 1 << layout.man_bits)
            if fault == "subnormal operand's exponent is one too low":
                return x._replace(exponent=x.exponent - 1)
        return x

    def invalid(self):
        self.flags |= INVALID
        return self.result.nan

    def pack(self, x):
        """Rounds a number of any kind to the result's code."""
        out = self.result
        if x.is_nan:
            return out.nan
        if isinstance(out, Integer):
            return self.pack_integer(x)
        if isinstance(out, Posit):
            return self.pack_posit(x)
        if x.kind:
            self.flags |= OVERFLOW * (self.fault == "infinite operand raises overflow")
            size = out.largest if self.fault == "infinity saturates" else out.infinity
        else:
            size = x.significand and self.round_float(x)
            if self.fault == "underflow to zero loses the sign" and x.significand and not size:
                return 0
        return x.sign << out.bits - 1 | size

    def through(self, x, name, rounding="nearest_even"):
        """`x`, rightly rounded to another format."""
        layout = LAYOUTS[name]
        saved = self.result, self.rounding, self.fault, self.flags
        self.result, self.rounding, self.fault = layout, rounding, ""
        code = self.pack(x)
        self.result, self.rounding, self.fault, self.flags = saved
        return layout.unpack(code)

    def is_outward(self, sign):
        return self.rounding == ("toward_negative" if sign else "toward_positive")

    def round_off(self, sign, significand, drop):
        """Drops that many low bits. Returns the rounded rest, and whether it is inexact."""
        if drop <= 0:
            return significand << -drop, False
        fault, n = self.fault, self.n
        kept, guard = significand >> drop, significand >> drop - 1 & 1
        rest = significand & mask(drop - 1)
        if fault == "sticky misses the low N bits":
            rest >>= n
        elif fault == "sticky misses bit N":
            rest &= ~(1 << n)
        elif fault == "sticky sees only N bits below the guard":
            rest = shifted(rest, drop - 1 - n)
        elif fault == "sticky is a parity":
            rest = rest.bit_count() & 1
        sticky = rest != 0
        if fault == "sticky is left over from the last row":
            sticky, self.last_sticky = sticky or self.last_sticky, sticky

        if self.rounding == "stochastic":
            bits = self.unit.random_bits
            total = shifted(significand & mask(drop), drop - bits) + self.noise
            up = total > 1 << bits if fault == "noise comparison is strict" else total >> bits
        elif not self.rounding.startswith("nearest"):
            lost = guard or (sticky and fault != "directed rounding ignores sticky")
            up = lost and self.is_outward(sign)
        elif guard and not sticky:
            up = self.tie_goes_up(sign, kept)
        else:
            up = guard

        if up and fault == "rounding carry stops at bit N" and kept & mask(n) == mask(n):
            kept -= 1 << n
        if fault == "inexact ignores the guard":
            guard = 0
        elif fault == "inexact ignores sticky":
            sticky = 0
        return kept + up, bool(guard or sticky)

    def tie_goes_up(self, sign, kept):
        right = 1 if self.rounding == "nearest_away" else kept & 1
        wrong = {
            "ties go away from zero": 1,
            "ties go toward zero": 0,
            "ties go toward +infinity": 1 - sign,
            "ties go to odd": 1 - right,
        }
        return wrong.get(self.fault, right)

    def round_float(self, x):
        """The code of a nonzero number's magnitude."""
        out, fault, n = self.result, self.fault, self.n
        _, sign, significand, _ = x
        top = x.top
        if fault == "exponent wraps at N bits":
            top = wrapped(top, n)
        drop, below = significand.bit_length() - out.precision, max(out.emin - top, 0)
        tiny = below and self.is_tiny(x, drop, below)

        if below and fault:
            if fault == "subnormal result is flushed":
                return 0
            if fault == "all below the least subnormal is zero" and below > out.man_bits:
                return 0
            if fault == "subnormal result is rounded twice":
                significand, drop = self.round_off(sign, significand, drop)[0], 0
            elif fault == "denormalizing shift forgets the earlier sticky":
                significand, drop = shifted(significand, drop - 1), 1
            elif fault == "denormalizing shift feeds no sticky":
                significand &= ~(mask(below) << max(drop - 1, 0))
            elif fault == "denormalizing shift wraps at N bits":
                below &= mask(n)
            elif fault == "denormalizing shift stops one place early":
                below = min(below, out.precision)
            elif fault == "denormalizing shift past N places leaves no sticky" and below > n:
                return 0
            elif fault == "noise is not realigned for subnormals":
                self.noise >>= below

        kept, inexact = self.round_off(sign, significand, drop + below)
        if fault == "rounding carry misses the exponent" and kept >> out.precision:
            kept >>= 1
        elif fault == "subnormal cannot round up to a normal" and below:
            kept &= mask(out.man_bits)
        field = max(top - out.emin, 0) << out.man_bits
        size = field + kept

        if fault == "tininess is read from the packed result":
            tiny = not size >> out.man_bits
        elif fault == "result of zero raises no underflow":
            tiny = tiny and size
        if tiny and (inexact or fault == "exact subnormal raises underflow"):
            self.flags |= UNDERFLOW
        self.flags |= INEXACT * inexact

        overflows = size > out.largest
        if fault == "overflow is tested before rounding":
            overflows = field + shifted(significand, drop + below) > out.largest
        elif fault == "all above the largest value overflows":
            overflows = field + shifted(significand, drop + below) + inexact > out.largest
        elif fault == "top binade overflows":
            overflows = overflows or top == out.emax
        elif fault == "overflow test sees only the exponent":
            overflows = size >> out.man_bits > out.largest >> out.man_bits
        return self.overflowed(sign) if overflows else size & out.ones

    def is_tiny(self, x, drop, below):
        """For a number below the smallest normal."""
        before = self.unit.tininess == "before"
        before |= self.fault == "tininess is detected before rounding"
        before &= self.fault != "tininess is detected after rounding"
        if before or below > 1 or not self.unit.flags:
            return True
        return not self.round_off(x.sign, x.significand, drop)[0] >> self.result.precision

    def overflowed(self, sign):
        fault = self.fault
        if fault == "directed overflow ignores the sign":
            sign = 0
        stops = self.rounding.startswith("toward") and not self.is_outward(sign)
        stops &= fault != "overflow ignores the mode"
        self.flags |= OVERFLOW * (
            not stops or fault != "stopping at the largest raises no overflow"
        )
        self.flags |= INEXACT * (fault != "overflow raises no inexact")
        return self.result.largest if stops else self.result.infinity

    def pack_integer(self, x):
        out, fault, n = self.result, self.fault, self.n
        limit = mask(out.bits - 1) + (x.sign and fault != "negative limit is symmetric")
        drop = -x.exponent - out.fraction
        if fault == "right shift wraps at N bits" and drop > 0:
            drop &= mask(n)
        elif fault == "left shift wraps at N bits" and drop < 0:
            drop = -(-drop & mask(n))
        size = self.round_off(x.sign, x.significand, drop)[0]
        tested = size
        if x.kind:
            size = tested = 0 if fault == "infinity gives zero" else limit
        elif fault == "all below one is zero" and x.top < -out.fraction:
            return 0
        elif fault == "saturation is tested before rounding":
            tested = shifted(x.significand, drop)
        elif fault == "saturation test sees only N bits":
            size = tested = size & mask(n)
        elif fault == "saturation test allows one too many":
            tested -= 1
        size = limit if tested > limit else size
        if x.sign and fault == "negation carry stops at bit N" and not size & mask(n):
            size += 1 << n
        return (-size if x.sign else size) & mask(out.bits)

    def pack_posit(self, x):
        out, fault = self.result, self.fault
        if x.kind and fault != "infinity gives maxpos":
            return out.nan
        if x.is_zero:
            return out.nan if x.sign and fault == "negative zero gives NaR" else 0
        x = Number(FINITE, x.sign, 1, 1000) if x.kind else x
        # The unrounded posit is a string of bits: regime, exponent and fraction.
        k, exponent = divmod(x.top, 4)
        regime, length = (mask(k + 1) << 1, k + 2) if k >= 0 else (1, 1 - k)
        fraction_bits = x.significand.bit_length() - 1
        string = (regime << 2 | exponent) << fraction_bits | x.significand & mask(fraction_bits)
        drop = length + 2 + fraction_bits - (out.bits - 1)
        if fault == "cut exponent bits feed no sticky" and drop > fraction_bits + 1:
            string &= ~(1 << fraction_bits)
        elif fault == "cut exponent bits are truncated" and drop > fraction_bits:
            string &= ~mask(drop)
        elif fault == "regime shift past N places loses sticky" and length > self.n:
            string &= ~mask(length - self.n)
        body = self.round_off(x.sign, string, drop)[0]
        body = max(body, fault != "underflow gives zero")
        body = min(body, out.nan - (fault != "overflow gives NaR"))
        return (-body if x.sign else body) & mask(out.bits)


class Converter(Datapath):
    last_noise = 0

    def compute(self, code, noise=0):
        fault, x = self.fault, self.unpack(code)
        self.noise = self.last_noise if fault == "noise lags a row" else noise
        self.last_noise = noise
        if fault == "noise bit N is stuck at zero":
            self.noise &= ~(1 << self.n)
        elif fault.startswith("rounds through "):
            x = self.through(x, fault.split()[-1])
        elif fault == "NaN is rounded as a number" and x.is_nan:
            drop = self.input.bits - self.result.bits
            return self.round_off(0, code, drop)[0] & mask(self.result.bits)
        elif fault == "negative zero loses the sign" and x.is_zero:
            return 0
        elif fault == "magnitude of the lowest integer overflows":
            x = x._replace(significand=x.significand & mask(self.input.bits - 1))
        elif fault == "adds a half in float32 and truncates" and not x.kind and x.top < 40:
            total = Number(FINITE, x.sign, (x.significand << x.exponent + 149) + (1 << 148), -149)
            x = self.through(self.through(total, "float32"), "int32", "toward_zero")
        return self.pack(x)
