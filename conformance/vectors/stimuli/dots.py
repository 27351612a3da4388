"""Operands for a dot product: single lanes, full ones, cancellation, and sums steered to a tie."""

import math
from typing import NamedTuple

from .arithmetic import Row, factors
from .grid import Draws, Grid, exponent_of, scaled

Pair = tuple[float, ...]

_REACH = 400  # of a product's exponent, so that sums here stay finite in float64


class Dot(NamedTuple):
    """`results` has the result's grid, and any accumulator's."""

    draws: Draws
    results: list[Grid]
    a: Grid
    b: Grid
    c: Grid | None
    length: int

    def row(self) -> Row:
        draws, a, b, length = self.draws, self.a, self.b, self.length
        result = draws.choice(self.results)
        exponent = result.exponent(
            max(a.lowest + b.lowest, -_REACH),
            min(a.highest + b.highest, result.highest + 1, _REACH),
        )
        z, style = self._addend(exponent, result), draws.random()
        if style < 0.1:
            pairs = [factors(draws, a, b, exponent, result.precision(exponent))]
        elif style < 0.14:
            pairs = self._alike(exponent)
        elif style < 0.16:
            pairs, z = self._full(exponent)
        elif style < 0.3:
            spread = draws.choice((1, 4, result.widest + 4, 3 * result.widest))
            pairs = [self._term(exponent - draws.between(0, spread)) for _ in range(length)]
        elif style < 0.4:  # terms that count only together, beside a large one
            small = result.step(exponent) - draws.between(0, length.bit_length() + 2)
            pairs = [self._term(exponent), *self._alike(small)[1:]]
        elif style < 0.55:
            pairs, z = self._cancelling(exponent, z)
        else:
            pairs, z = self._steered(exponent, result, z)
        while len(pairs) < length:
            pairs += self._filler(length - len(pairs))
        draws.shuffle(pairs)
        sign = draws.sign()
        return *(sign * x for x, _ in pairs), *(y for _, y in pairs), *[sign * z] * bool(self.c)

    def _term(self, exponent: int) -> Pair:
        of_a, of_b = self.a.split(self.b, min(exponent, _REACH))
        sign, a, b = self.draws.sign, self.a, self.b
        return sign() * a.near(a.number(of_a)), sign() * b.near(b.number(of_b))

    def _addend(self, exponent: int, result: Grid) -> float:
        if self.c is None or self.draws.chance(0.2):
            return 0.0 * self.draws.sign()
        reach = self.draws.choice((2, result.widest + 2, 3 * result.widest))
        z = self.c.number(min(exponent + self.draws.between(-reach, reach), self.c.highest))
        return self.draws.sign() * self.c.near(z)

    def _alike(self, exponent: int) -> list[Pair]:
        """Terms of one sign in every lane, which need all of an adder tree's carries."""
        if self.draws.chance(0.4):
            return [self._term(exponent)] * self.length
        return [(abs(x), abs(y)) for x, y in map(self._term, [exponent] * self.length)]

    def _full(self, exponent: int) -> tuple[list[Pair], float]:
        """Every significand is all ones, the addend's too, so the sum is as wide as it can be."""

        def ones(grid: Grid, exponent: int) -> float:
            return scaled((1 << max(grid.precision(exponent), 1)) - 1, grid.step(exponent))

        of_a, of_b = self.a.split(self.b, exponent)
        z = 0.0 if self.c is None else ones(self.c, exponent + self.draws.between(-1, 2))
        return [(ones(self.a, of_a), ones(self.b, of_b))] * self.length, z

    def _opposites(self) -> list[Pair]:
        a, b = self.a, self.b
        x, y = self._term(a.exponent() + b.exponent())
        return [(x, y), (-x, y) if self.draws.chance(0.5) else (x, -y)]

    def _filler(self, room: int) -> list[Pair]:
        """Terms that add nothing. A zero's other factor may be large."""
        draws = self.draws
        if room > 1 and draws.chance(0.2 / self.length):
            return self._opposites()
        x, y = self._term(draws.between(-4, 4)) if draws.chance(0.1) else (0.0, 0.0)
        if draws.chance(0.5 / self.length):
            x, y = self.a.number(self.a.exponent()), self.b.number(self.b.exponent())
        return [(x * 0, y) if draws.chance(0.5) else (x, y * 0)]

    def _cancelling(self, exponent: int, z: float) -> tuple[list[Pair], float]:
        """Large terms that cancel, wholly or nearly, and leave the small ones."""
        draws, pairs = self.draws, list[Pair]()
        for _ in range(draws.between(1, self.length // 2) * (self.length > 1)):
            x, y = self._term(exponent + draws.between(0, draws.choice((2, 30, 80))))
            pairs += [(x, y), (self.a.near(-x, draws.between(-1, 1) * draws.chance(0.2)), y)]
        rest = draws.between(not pairs, min(self.length - len(pairs), 3))
        pairs += [self._term(exponent - draws.between(0, 8)) for _ in range(rest)]
        if self.c is not None and draws.chance(0.5):
            z = self.c.near(-math.fsum(x * y for x, y in pairs), draws.between(-1, 1))
        return pairs, z

    def _steered(self, exponent: int, result: Grid, z: float) -> tuple[list[Pair], float]:
        """A few terms, then others that bring the sum to a tie or a value, or just beside it."""
        draws, a, b = self.draws, self.a, self.b
        count = draws.between(1, max(self.length - 2, 1) if draws.chance(0.25) else 1)
        pairs = [self._term(exponent - draws.between(0, 3) * i) for i in range(min(count, 2))]
        pairs += [self._term(exponent - draws.between(0, 3)) for _ in range(count - 2)]
        total = math.fsum([z, *(x * y for x, y in pairs)])
        step = result.step(exponent_of(total))
        value = scaled(math.floor(scaled(total, -step)), step)
        lowest = max(a.lowest + b.lowest, step - _REACH)
        below = draws.between(max(lowest, step - draws.choice((8, 64, _REACH))), step - 2)
        target = [value, scaled(draws.choice((0, 1, 1, 1)), step - 1)]
        target.append(scaled(draws.between(-1, 1), below))
        while rest := math.fsum([*target, -z, *(-x * y for x, y in pairs)]):
            by_addend = z == 0 and (len(pairs) == self.length or draws.chance(0.5))
            if by_addend and self.c is not None and (z := self.c.near(rest)):
                continue
            if len(pairs) == self.length:
                break
            of_a, of_b = a.split(b, exponent_of(rest))
            if a.precision(of_a) > b.precision(of_b) or draws.chance(0.3):
                y = b.near(scaled(1, of_b)) or 1.0
                pairs.append((a.near(rest / y), y))
            else:
                x = a.near(scaled(1, of_a)) or 1.0
                pairs.append((x, b.near(rest / x)))
        return pairs, z
