"""Block quantizers. A call answers a block with its scale's code and its elements' codes."""

from .adders import product
from .datapath import Datapath
from .layouts import FINITE, LAYOUTS, Number, mask

FLOAT32 = LAYOUTS["float32"]
ONE, FLOAT32_MAX = Number(FINITE, 0, 1), FLOAT32.unpack(FLOAT32.largest)


class Quantizer(Datapath):
    """Finds amax, makes the scale, and rounds each lane. A fault may be in one lane alone."""

    last_amax = last_scale = 0
    was_nan = False

    def __init__(self, unit, fault=""):
        super().__init__(unit, fault)
        self.faults = [self.fault * (self.lane in (None, i)) for i in range(unit.length)]
        self.block_fault = self.fault * (self.lane is None)

    def __call__(self, row):
        codes, self.fault = row[: self.unit.length], self.block_fault
        is_nan = any(map(self.poisons, codes, self.faults))
        stale, self.was_nan = self.was_nan and self.fault == "NaN lasts into the next block", is_nan
        if is_nan or stale:
            return (self.nan_scale, *[0] * len(codes))
        scale = self.scale(self.input.unpack(self.amax(codes)), *row[len(codes) :])
        elements = []
        for code, fault in zip(codes, self.faults, strict=True):
            self.fault, late = fault, fault == "scale arrives a block late"
            elements.append(self.element(self.unpack(code), self.last_scale if late else scale))
        if "element is swapped with the next" in self.faults:
            elements[self.lane : self.lane + 2] = elements[self.lane + 1], elements[self.lane]
        self.last_scale = scale
        return (scale, *elements)

    def poisons(self, code, fault):
        size, infinity = code & self.input.ones, self.input.infinity
        if fault == "NaN is missed":
            return size == infinity
        if fault == "NaN test sees only the quiet bit":
            return size == infinity or size >= infinity + (1 << self.input.man_bits - 1)
        return size > infinity if fault == "infinity is missed" else size >= infinity

    def amax(self, codes):
        """A tree of comparators, on the codes of the finite magnitudes."""
        fault, layout = self.fault, self.input
        sizes = [code & layout.ones for code in codes]
        for i, lane_fault in enumerate(self.faults):
            negative = lane_fault == "amax skips a negative value" and codes[i] > layout.ones
            if negative or lane_fault == "amax skips the value" or sizes[i] > layout.largest:
                sizes[i] = 0
        if fault == "comparator of equal magnitudes selects neither":
            sizes = [max(x, y) * (x != y) for x, y in zip(sizes[::2], sizes[1::2], strict=True)]
        unseen = self.n if fault == "comparators ignore the low N bits" else 0
        amax = max(sizes, key=lambda size: size >> unseen)
        last, self.last_amax = self.last_amax, amax
        if fault == "amax is not cleared between blocks":
            amax = max(amax, last)
        elif fault == "amax is rounded to bfloat16":
            amax = min(amax + 0x8000 & ~mask(16), layout.largest)
        return amax

    def element(self, x, scale):
        fault = self.fault
        x = x if x.kind else self.scaled(x, scale)
        if fault.startswith("rounds through "):
            x = self.through(x, fault.split()[-1])
        elif fault == "negative zero loses the sign" and x.is_zero:
            return 0
        return 0 if x.is_nan else self.pack(x)

    def overflowed(self, sign):
        if self.fault == "element does not saturate":
            return self.result.largest + 1 & self.result.ones
        return self.result.largest


class MxQuantizer(Quantizer):
    """The scale is 2^(floor(log2 amax) - emax), in e8m0."""

    nan_scale = 0xFF

    def scale(self, amax):
        fault = self.fault
        if amax.is_zero:
            wrong = {
                "zero block's scale is one": 127,
                "zero block keeps the last scale": self.last_scale,
            }
            return wrong.get(fault, 0)
        top = amax.top
        if fault == "log2 is rounded up":
            top += amax.significand.bit_count() > 1
        elif fault == "log2 is taken in float32":
            # Just under a power of two, the logarithm rounds to the integer above.
            short = (1 << amax.significand.bit_length()) - amax.significand
            top += 3 * short < 1 << max(abs(top + 1).bit_length() - 1, 0) and top > -126
        code = top - self.result.emax + 127
        if fault == "scale wraps below its range":
            return code & 0xFF
        if fault == "scale stops one short of the top":
            code = min(code, 253 - self.result.emax)
        return max(code, int(fault == "scale stops at the least normal float32"))

    def scaled(self, x, scale):
        if self.fault == "subnormal reciprocal of the scale is flushed" and scale == 254:
            return x._replace(significand=0)
        if self.fault == "lowest scale is read as a float32 zero" and not scale and x.significand:
            return x._replace(exponent=1000)
        return Number(FINITE, x.sign, x.significand, x.exponent + 127 - scale)

    def values(self, answer):
        factor = float("nan") if answer[0] == self.nan_scale else 2.0 ** (answer[0] - 127)
        return [float(self.result.unpack(code)) * factor for code in answer[1:]]


class Nvfp4Quantizer(Quantizer):
    """An e4m3 scale under a float32 one for the tensor, with each step rounded to float32."""

    nan_scale = 0x7F
    last_tensor_amax = None

    def float32(self, x):
        x = self.through(x, "float32")
        return FLOAT32_MAX._replace(sign=x.sign) if x.kind else x

    def over(self, a, b):
        if b.is_zero:
            return FLOAT32_MAX
        quotient, remainder = divmod(a.significand << 64, b.significand)
        exponent = a.exponent - b.exponent - 65
        return self.float32(Number(FINITE, a.sign, quotient << 1 | (remainder != 0), exponent))

    def scale(self, amax, tensor_amax):
        fault, six = self.fault, Number(FINITE, 0, 6)
        last, self.last_tensor_amax = self.last_tensor_amax, tensor_amax
        if fault == "tensor amax arrives a block late" and last is not None:
            tensor_amax = last
        stretch = self.over(Number(FINITE, 0, 6 * 448), self.input.unpack(tensor_amax))
        self.tensor_scale = self.over(ONE, stretch)
        wanted = product(amax, self.float32(product(stretch, self.over(ONE, six))))
        if fault == "scale is amax over six over the tensor's":
            wanted = self.over(self.over(amax, six), self.tensor_scale)
        elif fault != "scale skips its rounding to float32":
            wanted = self.float32(wanted)

        element, self.result = self.result, LAYOUTS["e4m3"]
        self.fault = fault.removeprefix("scale: ") * fault.startswith("scale: ")
        code = self.pack(wanted)
        self.result, self.fault = element, fault
        if fault == "scale is kept at the least normal or above":
            code = max(code, 8)
        used = (
            wanted if fault == "elements use the unrounded scale" else LAYOUTS["e4m3"].unpack(code)
        )
        self.both = self.float32(product(self.tensor_scale, used))
        self.inverse = self.over(ONE, self.both)
        if fault == "reciprocal is the stretch over the scale":
            self.inverse = self.over(stretch, used)
        elif fault == "reciprocal of a zero scale is zero" and not code:
            self.inverse = Number(FINITE, 0)
        return code

    def scaled(self, x, scale):
        if self.fault == "element is divided by the scale" and self.both.significand:
            return self.over(x, self.both)
        x = product(x, self.inverse)
        return x if self.fault == "element skips its rounding to float32" else self.float32(x)

    def values(self, answer):
        if answer[0] == self.nan_scale:
            return [float("nan")] * self.unit.length
        return [float(self.float32(product(self.result.unpack(q), self.both))) for q in answer[1:]]
