"""A format's binades, and the bit patterns that circuits find hard."""

import math
from random import Random

import numpy as np

import qfast
from qref import Fixed, Float, Format


def exponent_of(x: float) -> int:
    return math.frexp(x)[1] - 1


def scaled(n: float, exponent: int) -> float:
    """n 2^exponent, kept finite. An integer may have more bits than a float."""
    fraction, shift = math.frexp(n)
    return math.ldexp(fraction, min(shift + exponent, 1024))


def placed(n: int, exponent: int) -> float:
    """The bits of n, with the leading one at 2^exponent."""
    return scaled(n, exponent + 1 - n.bit_length())


class Draws(Random):
    def chance(self, share: float) -> bool:
        return self.random() < share

    def between(self, low: int, high: int) -> int:
        """Both ends included. If there is nothing between them, `low`."""
        return low + int(self.random() * max(high - low + 1, 0))

    def sign(self) -> int:
        return 1 if self.random() < 0.5 else -1

    def any_bits(self, length: int) -> int:
        """An integer of exactly that length."""
        return self.getrandbits(length - 1) | 1 << (length - 1) if length > 0 else 0

    def pattern(self, length: int) -> int:
        """An integer of exactly that length, often with long runs of ones or zeros: those make
        carries travel, and leave single bits to decide a result."""
        if length <= 1:
            return max(length, 0)
        top, noise = 1 << (length - 1), self.getrandbits(length)
        run, other = (1 << self.between(0, length)) - 1, (1 << self.between(0, length - 1)) - 1
        match self.between(0, 11):
            case 0:
                bits = 0
            case 1:
                bits = -1
            case 2:
                bits = run ^ other
            case 3:
                bits = ~(run ^ other)
            case 4:
                bits = (run + 1) | (other + 1) * self.between(0, 1)
            case 5:
                bits = ~(other + 1)
            case 6:
                bits = noise | other
            case 7:
                bits = noise & ~other
            case 8:
                bits = noise & other if self.chance(0.5) else noise | ~other
            case _:
                bits = noise
        return top | bits & (top - 1)

    def tail(self, width: int) -> int:
        """The bits that rounding drops: a tie, nothing or a quarter, give or take a single bit.
        It is negative for a result just below a value."""
        if width < 2:
            return self.between(0, max(width, 0))
        base = self.choice((2, 2, 2, 2, 2, 2, 0, 0, 0, 1, 3)) << (width - 2)
        place = 0 if self.chance(0.15) else self.between(0, width - 2)
        if self.chance(0.1):
            return base + self.sign() * self.pattern(place + 1)
        return base + (self.choice((0, 0, 1, 1, 1, 1, -1, -1)) << place)

    def hard(self, kept: int, width: int) -> int:
        """A result with `kept` bits that stay, and `width` that rounding drops."""
        return abs((self.pattern(kept) << width) + self.tail(width)) or 1


class Grid:
    """Exponents are those of leading bits. `lowest` and `highest` bound the format's magnitudes."""

    def __init__(self, fmt: Format, draws: Draws) -> None:
        self._draws, self.largest = draws, max(fmt.max, -fmt.min) or 1.0
        self.highest = exponent_of(self.largest)
        self._normal = min(exponent_of(min(fmt.smallest_normal, self.largest) or 1), self.highest)
        self.lowest = self._normal - (fmt.man_bits if isinstance(fmt, Float) else 0)
        binades = np.arange(self.lowest, self.highest + 1)
        if isinstance(fmt, Float):
            steps = np.maximum(binades, self._normal) - fmt.man_bits
        elif isinstance(fmt, Fixed):
            steps = np.full(len(binades), -fmt.frac_bits)
        else:
            x = np.nextafter(np.ldexp(1.0, binades), np.inf)
            up, down = (
                qfast.quantize(x, fmt, mode, overflow="saturate")
                for mode in ("toward_positive", "toward_negative")
            )
            steps = np.where(up > down, np.frexp(up - down)[1] - 1, binades)
        self._steps: list[int] = np.clip(steps, binades - 52, binades).tolist()
        self.widest = max(map(self.precision, binades.tolist()))

    def step(self, exponent: int) -> int:
        """The exponent of the last bit in a binade. Above the range, the precision stays."""
        if exponent > self.highest:
            return self._steps[-1] + exponent - self.highest
        return self._steps[max(exponent - self.lowest, 0)]

    def precision(self, exponent: int) -> int:
        """It is 0 or less below the range."""
        return exponent - self.step(exponent) + 1

    def exponent(self, low: int | None = None, high: int | None = None) -> int:
        """Ordinary, anywhere, or near either end of the range, and within `low` and `high`."""
        draws, zone = self._draws, self._draws.random()
        low, high = self.lowest if low is None else low, self.highest if high is None else high
        if zone < 0.3:
            wanted = draws.between(-5, 5)
        elif zone < 0.45:
            wanted = draws.between(self.lowest - 3, self._normal + 1)
        elif zone < 0.53:
            wanted = draws.choice(
                (self._normal - 1, self._normal - 1, self._normal, self.lowest - 1)
            )
        elif zone < 0.65:
            wanted = self.highest + draws.choice((-1, 0, 0, 0, 1))
        elif zone < 0.95:
            wanted = draws.between(self.lowest, self.highest)
        else:
            return draws.between(low, high)
        if low <= wanted <= high:
            return wanted
        return draws.between(min(max(low, self.lowest), high), min(high, self.highest))

    def number(self, exponent: int) -> float:
        """A positive value in that binade."""
        return placed(self._draws.pattern(max(self.precision(exponent), 1)), exponent)

    def near(self, x: float, steps: int = 0) -> float:
        """The nearest value, moved by some steps."""
        step = self.step(exponent_of(x := min(max(x, -self.largest), self.largest)))
        return scaled(round(math.ldexp(x, -step)) + steps, step)

    def split(self, other: "Grid", total: int, sign: int = 1) -> tuple[int, int]:
        """An exponent of each grid. Their sum is `total`, or their difference if `sign` is -1."""
        draws, ends = self._draws, (total - sign * other.lowest, total - sign * other.highest)
        low, high = max(self.lowest, min(ends)), min(self.highest, max(ends))
        if draws.chance(0.5):
            own = min(max(total // 2 + draws.between(-3, 3), low), high)
        elif draws.chance(0.6):
            own = draws.between(low, high)
        else:
            inward = draws.between(0, min(self.widest, high - low))
            own = low + inward if draws.chance(0.5) else high - inward
        return own, sign * (total - own)
