"""How a block's amax sets its scale, and what that does on either side of a rounding."""

from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, signed_dtype
from qfast._plan.plan import Plan
from qfast._plan.scaling import Rule

from .arithmetic import Arithmetic, mul_by_power_of_two
from .patterns import denormalize, magnitude, normalize, sign
from .tables import Arrays, round_by_either


class Factors(NamedTuple):
    """An element is divided or multiplied by `before`, rounded, and multiplied by `after`."""

    before: Tensor
    after: Tensor


class Scaler:
    def __init__(
        self, plan: Plan, table: Arrays | None, device: torch.device, tensor_amax: Tensor | None
    ) -> None:
        self._plan, self._k, self._working, self._device = plan, plan.scaling, plan.working, device
        self._arithmetic = Arithmetic(plan.working, FLOAT32 if self._k.single else plan.working)
        self._table = table
        self._one = plan.working.bias << plan.working.man_bits
        self.tensor_scale: Tensor | None = None
        if tensor_amax is None:
            return
        div, one, reach = self._arithmetic.div, self._word(self._one), self._word(self._k.reach)
        if self._k.rule == Rule.two_level:
            self._stretch = self._limited(div(reach, tensor_amax))
            self.tensor_scale = div(one, self._stretch)
        else:
            self.tensor_scale = div(tensor_amax, reach)
            self._stretch = div(one, self.tensor_scale)

    def choose(self, amax: Tensor) -> tuple[Tensor, Factors]:
        """Each block's scale, and its factors."""
        working, w = self._working, self._arithmetic
        if self._k.rule == Rule.power_of_two:
            scale = after = self._power_of_two(amax)
            before = denormalize(2 * self._one - normalize(scale, working), working)
        else:
            scale = w.settle(
                round_by_either(self._candidate(amax), self._table, self._plan.to_scale, working)
            )
            before = after = scale
        if self.tensor_scale is not None:
            after = self._limited(w.mul(self.tensor_scale, scale))
            if self._k.rule == Rule.two_level:
                before = self._limited(w.div(self._word(self._one), after))
            else:
                before = w.div(self._stretch, scale)
        # A block of zeros stays zeros, and one that holds infinity or NaN becomes all NaN.
        zero, invalid = amax == 0, amax >= working.infinity
        return scale.masked_fill(invalid, working.nan), Factors(
            before.masked_fill(zero | invalid, self._one),
            after.masked_fill(zero, 0).masked_fill_(invalid, working.nan),
        )

    def enter(self, x: Tensor, before: Tensor) -> Tensor:
        k, working = self._k, self._working
        match k.rule:
            case Rule.power_of_two:
                # What is not finite passes through, since its block's factor is 1.
                quotient = mul_by_power_of_two(x, before, working)
                quotient = torch.where(magnitude(x, working) < working.infinity, quotient, x)
            case Rule.none | Rule.given | Rule.absmax:
                quotient = self._arithmetic.div(x, before)
            case Rule.two_level | Rule.two_level_torchao:
                quotient = self._arithmetic.mul(x, before)
            case _:
                assert_never(k.rule)
        if not k.guarded:
            return quotient
        # Finite, and zero exactly when the input is. NaN's sign must not reach a code.
        least = int(k.rule == Rule.power_of_two)
        a = magnitude(quotient, working).clamp_(least, working.infinity - 1)
        size = magnitude(x, working)
        return a.masked_fill_(size == 0, 0) | sign(x, working).masked_fill_(
            size > working.infinity, 0
        )

    def leave(self, q: Tensor, after: Tensor) -> Tensor:
        working = self._working
        if self._k.rule == Rule.power_of_two:
            y = mul_by_power_of_two(q, after, working)
            y = torch.where(magnitude(q, working) > working.infinity, q, y)
        else:
            y = self._arithmetic.mul(q, after)
        a = magnitude(y, working)
        return (self._limited(a) | sign(y, working)).masked_fill_(a > working.infinity, working.nan)

    def _power_of_two(self, amax: Tensor) -> Tensor:
        k, working = self._k, self._working
        # The rules differ in which mantissas carry into the next exponent.
        finite = normalize(amax.clamp(max=working.infinity), working)
        field = (((finite + k.carry) >> working.man_bits) - k.emax).masked_fill_(
            amax == 0, k.lowest_field
        )
        field.clamp_(k.lowest_field, k.highest_field)
        return denormalize(field << working.man_bits, working)

    def _candidate(self, amax: Tensor) -> Tensor:
        w, element = self._arithmetic, self._word(self._k.element_max)
        if self._k.rule == Rule.two_level:
            reciprocal = w.div(self._word(self._one), element)
            return w.mul(amax, self._limited(w.mul(self._stretch, reciprocal)))
        s = w.div(amax, element)
        if self.tensor_scale is not None:
            s = w.div(s, self.tensor_scale)
        return s.masked_fill(s > self._working.infinity, 0).clamp_(min=self._k.least)

    def _limited(self, a: Tensor) -> Tensor:
        return a.clamp(max=self._k.largest)

    def _word(self, word: int) -> Tensor:
        dtype = signed_dtype(self._working.bits // 8)
        return torch.full((), word, dtype=dtype, device=self._device)
