"""Operands that give a hard result, for one operation at a time.

Each function returns a row of real numbers. One that its format does not hold is rounded later,
which only makes that row an easier one.
"""

import math
from fractions import Fraction

from .grid import Draws, Grid, exponent_of, placed, scaled

Row = tuple[float, ...]

_TRIES = 24


def convert(draws: Draws, result: Grid, source: Grid) -> Row:
    chooser = result if draws.chance(0.8) else source
    exponent = chooser.exponent(source.lowest, source.highest)
    kept, bits = result.precision(exponent), source.precision(exponent)
    if bits <= kept or kept < 0 or draws.chance(0.15):
        return (draws.sign() * source.number(exponent),)
    return (draws.sign() * scaled(draws.hard(kept, bits - kept), source.step(exponent)),)


def add(draws: Draws, result: Grid, a: Grid, b: Grid) -> Row:
    if draws.chance(0.5):
        y, x = _addends(draws, result, b, a)
    else:
        x, y = _addends(draws, result, a, b)
    sign = draws.sign()
    return sign * x, sign * y


def sub(draws: Draws, result: Grid, a: Grid, b: Grid) -> Row:
    x, y = add(draws, result, a, b)
    return x, -y


def _addends(draws: Draws, result: Grid, large: Grid, small: Grid) -> Row:
    exponent, style = result.exponent(large.lowest, large.highest + 1), draws.random()
    if style < 0.55:
        return _sum_with_a_hard_tail(draws, result, small, exponent)
    x = large.number(exponent := min(exponent, large.highest))
    if style < 0.75:  # they cancel down to a few bits, perhaps across a power of two
        left = draws.pattern(draws.between(0, large.precision(exponent) + 1))
        return x, scaled(draws.sign() * left, large.step(exponent) - draws.between(0, 1)) - x
    near = exponent - draws.between(0, result.widest + 4)
    below = near if draws.chance(0.6) else draws.between(small.lowest, exponent)
    return x, draws.sign() * small.number(below)


def _sum_with_a_hard_tail(draws: Draws, result: Grid, small: Grid, exponent: int) -> Row:
    """The smaller operand supplies the bits that rounding drops, and the larger one the rest."""
    kept, step = max(result.precision(exponent), 1), result.step(exponent)
    width = draws.between(0, min(small.widest + 2, step - small.lowest))
    bits = small.precision(step - width + small.widest - 1)
    upper, style = draws.pattern(bits - width), draws.random()
    if style < 0.25:  # the sum carries into the next binade
        head, shared = (1 << (kept - 1)) + draws.between(0, upper - 1), max(width - 1, 0)
    elif style < 0.45:  # the difference falls into the one before
        head, shared, upper = (1 << kept) - 1 - draws.between(0, upper - 1), width + 1, ~upper
    else:
        head, shared, upper = draws.pattern(kept), width, upper if draws.chance(0.5) else ~upper
    total = (head << width) + draws.tail(width)
    y = ((upper << width) + draws.getrandbits(width) >> shared << shared) + total % (1 << shared)
    return scaled(total - y, step - width), scaled(y, step - width)


def mul(draws: Draws, result: Grid, a: Grid, b: Grid) -> Row:
    exponent = result.exponent(a.lowest + b.lowest, a.highest + b.highest + 1)
    x, y = factors(draws, a, b, exponent, result.precision(exponent))
    return draws.sign() * x, draws.sign() * y


def factors(draws: Draws, a: Grid, b: Grid, exponent: int, kept: int) -> Row:
    """Their product is in that binade, and is hard to round to `kept` bits."""
    swapped = draws.chance(0.5)
    a, b = (b, a) if swapped else (a, b)
    of_a, of_b = a.split(b, exponent - draws.between(0, 1))
    a_bits, b_bits, style = max(a.precision(of_a), 1), max(b.precision(of_b), 1), draws.random()
    pair = _with_hard_low_bits(draws, a_bits, b_bits, kept) if style < 0.55 else None
    if pair is None and (0.55 <= style < 0.62 or (kept < 3 and draws.chance(0.5))):
        pair = _near_a_power_of_two(draws, min(a_bits, b_bits))
    if pair is None and style < 0.82:
        pair = _with_hard_high_bits(draws, a_bits, b_bits, kept)
    m, n = pair or (draws.pattern(a_bits), draws.pattern(b_bits))
    x = placed(m, of_a)
    y = scaled(n, exponent - of_a + m.bit_length() - (m * n).bit_length())
    return (y, x) if swapped else (x, y)


def _with_hard_low_bits(
    draws: Draws, a_bits: int, b_bits: int, kept: int
) -> tuple[int, int] | None:
    """An odd m has an inverse modulo 2^width, which gives the n that makes m n end in any bits."""
    width = a_bits + b_bits - draws.between(0, 1) - kept
    if not 0 < width <= a_bits + b_bits:
        return None
    tail = draws.tail(width) % (1 << width)
    zeros = (tail & -tail).bit_length() - 1 if tail else width
    tail, width = tail >> zeros, width - zeros
    length = kept + width
    for _ in range(_TRIES):
        most = max(min(b_bits, length), 1)
        n_bits = draws.between(min(max(width, length - a_bits, 1), most), most)
        m = draws.any_bits(min(max(length - n_bits + draws.between(0, 1), 1), a_bits)) | 1
        n = tail * pow(m, -1, 1 << width) % (1 << width) | draws.any_bits(n_bits - width) << width
        if 0 < n.bit_length() <= b_bits and (m * n).bit_length() == length:
            return m, n
    return None


def _near_a_power_of_two(draws: Draws, bits: int) -> tuple[int, int]:
    """The product has a run of ones or zeros that is longer than either factor."""
    n = bits - 1 if draws.chance(0.3) else draws.between(1, bits - 1)
    if draws.chance(0.25) and n > 1:
        x = 1 << n // 2
        return x + 1, x * x - x + 1  # x^3 + 1
    x, k = 1 << n, draws.pattern(draws.between(1, max(n // 3, 1)))
    return x + k, max(x - k, 1)  # x^2 - k^2


def _with_hard_high_bits(draws: Draws, a_bits: int, b_bits: int, kept: int) -> tuple[int, int]:
    """The product is as near as it can be to a chosen one, such as the threshold of overflow."""
    target = draws.hard(max(kept, 0), draws.choice((1, 2, 2, draws.between(1, b_bits))))
    m = draws.pattern(a_bits)
    if draws.chance(0.5):  # a divisor of the target reaches it exactly
        divisors = [d for d in range(1, min(1 << a_bits, 64), 2) if target % d == 0]
        m = draws.choice(divisors)
    quotient = (target << a_bits + b_bits) // m
    n = (quotient >> quotient.bit_length() - b_bits) + draws.choice((0, 0, 0, 1, 1, -1))
    return m, max(n, 1)


def div(draws: Draws, result: Grid, a: Grid, b: Grid) -> Row:
    exponent = result.exponent(a.lowest - b.highest - 1, a.highest - b.lowest)
    of_a, of_b = a.split(b, exponent + draws.between(0, 1), -1)
    a_bits, b_bits = max(a.precision(of_a), 1), max(b.precision(of_b), 1)
    # A quotient with one more bit than the result is a tie, if that bit is set.
    length, style = max(result.precision(exponent) + draws.choice((0, 1, 1)), 1), draws.random()
    if style < 0.15:
        return draws.sign() * a.number(of_a), draws.sign() * b.number(of_b)
    quotient, n, steps = draws.pattern(length), draws.pattern(b_bits), draws.between(-1, 1)
    if style < 0.6:
        n = draws.any_bits(b_bits if draws.chance(0.6) else draws.between(1, b_bits)) | 1
        quotient, steps = _with_a_small_remainder(draws, n, length, a_bits) or quotient, 0
    elif style < 0.8:  # short enough to be exact
        quotient = draws.pattern(length if draws.chance(0.6) else draws.between(1, length)) | 1
        n = draws.pattern(max(draws.between(1, a_bits + 1 - quotient.bit_length()), 1))
        steps *= draws.chance(0.3) << draws.between(0, a_bits // 2)
    shift = exponent + of_b + 2 - quotient.bit_length() - n.bit_length()
    return draws.sign() * a.near(scaled(quotient * n, shift), steps), draws.sign() * placed(n, of_b)


def _with_a_small_remainder(draws: Draws, n: int, length: int, a_bits: int) -> int | None:
    """A quotient of that length, whose product with the odd n all but fits in the dividend."""
    width = length + n.bit_length() - draws.between(0, 1) - a_bits
    for _ in range(_TRIES * (width > 0)):
        size = draws.choice((1, 1, 2 * draws.between(1, 7) + 1, 1 << draws.between(0, width // 2)))
        low = draws.sign() * size * pow(n, -1, 1 << width) % (1 << width)
        quotient = low | draws.any_bits(length - width) << width
        if quotient.bit_length() == length:
            return quotient
    return None


def sqrt(draws: Draws, result: Grid, source: Grid) -> Row:
    exponent = source.exponent()
    if draws.chance(0.25):
        return (source.number(exponent) * (-1 if draws.chance(0.02) else 1),)
    length = max(result.precision(exponent // 2) + draws.choice((0, 1, 1)), 1)
    width, steps = 2 * length - 1 + exponent % 2 - source.precision(exponent), 0
    root = _with_a_short_square(draws, length, width) if draws.chance(0.7) else None
    if root is None:
        root = draws.pattern(length if draws.chance(0.4) else draws.between(1, length // 2 + 1))
        steps = draws.between(-1, 1) << draws.between(0, length // 2) * draws.chance(0.3)
    return (source.near(scaled(root * root, 2 * (exponent // 2 + 1 - root.bit_length())), steps),)


def _with_a_short_square(draws: Draws, length: int, width: int) -> int | None:
    """A root of that length, whose square's low `width` bits are nearly all zeros or all ones."""
    if width < 4:
        return None
    # Only a number that is 1 modulo 8 is an odd square. Its root is found a bit at a time.
    low_bits, root = 1 + 8 * draws.sign() * draws.getrandbits(draws.between(0, width // 2)), 1
    for bit in range(3, width):
        root += ((root * root - low_bits) >> bit & 1) << (bit - 1)
    period = 1 << (width - 1)
    above = draws.any_bits(length - width + 1) * period
    roots = [each % period + above for each in (root, -root)]
    fitting = [each for each in roots if each.bit_length() == length]
    return draws.choice(fitting) if fitting else None


def fma(draws: Draws, result: Grid, a: Grid, b: Grid, c: Grid) -> Row:
    exponent = result.exponent(a.lowest + b.lowest, a.highest + b.highest + 1)
    kept, step, style = result.precision(exponent), result.step(exponent), draws.random()
    if style < 0.2:  # the product is hard by itself, and c can only tip it
        x, y = factors(draws, a, b, exponent, kept)
        far = draws.between(c.lowest, step - 1)
        below = step - draws.between(1, 3 * result.widest) if draws.chance(0.75) else far
        z = draws.sign() * c.number(below) * draws.chance(0.85)
    elif style < 0.45:  # c is the larger, and the product supplies the bits that are dropped
        shift = draws.between(0, kept + 2) if draws.chance(0.7) else kept + draws.between(0, 1)
        x, y = factors(draws, a, b, exponent - shift, kept - shift)
        z = draws.sign() * c.number(min(exponent, c.highest))
    elif style < 0.65:  # c cancels the product's leading bits
        lost = c.widest if draws.chance(0.4) else draws.between(1, c.widest)
        exponent += lost * (draws.chance(0.7) and exponent + lost <= c.highest)
        x, y = factors(draws, a, b, exponent, lost + kept * draws.between(0, 1))
        last = exponent - lost + 1
        z = -scaled(_product_over(x, y, last) // 1 + draws.choice((0, 0, 1, 1, -1)), last)
    elif style < 0.8:  # c replaces the product's low bits with hard ones
        x, y = factors(draws, a, b, exponent, -1 - a.widest - b.widest)
        width = draws.between(1, c.widest)
        rest = Fraction(draws.tail(width), 1 << width) - _product_over(x, y, step) % 1
        z = scaled(float(rest + draws.between(-1, 1) * draws.chance(0.3)), step)
    elif style < 0.88:  # the multiplier only passes an operand on to the adder
        (x, z), shift = add(draws, result, a, c), draws.between(-2, 2)
        x, y = scaled(x, -shift), 2.0**shift
    else:
        x, y = factors(draws, a, b, exponent, kept)
        reach = 3 * result.widest
        near = exponent + draws.between(-reach, reach)
        z = draws.sign() * c.number(near if draws.chance(0.7) else c.exponent())
    first, second = draws.sign(), draws.sign()
    return first * x, second * y, first * second * z


def _product_over(x: float, y: float, exponent: int) -> Fraction:
    """x y / 2^exponent, or 0 if operands that their range has cut short leave it far off."""
    if exponent_of(x) + exponent_of(y) - exponent > 500:
        return Fraction(0)
    return Fraction(x) * Fraction(y) / Fraction(2) ** exponent


def elementary(name: str, draws: Draws, result: Grid, source: Grid) -> Row:
    """exp, log or tanh: the inverse function of a hard result, or a pattern in any binade."""
    sign, exponent = draws.sign(), result.exponent(result.lowest - 2, result.highest + 1)
    y = placed(draws.hard(max(result.precision(exponent), 0), 2), exponent)
    if draws.chance(0.4):
        x = source.number(source.exponent())
        return (x if name == "log" and draws.chance(0.98) else sign * x,)
    if name == "exp":
        x = math.log(y) if y else 0.0
    elif name == "log":
        x = math.exp(sign * min(y, 700))
    else:
        x = sign * (math.atanh(y) if y < 1 else draws.uniform(0, 20))
    return (source.near(x, draws.between(-1, 1)),)
