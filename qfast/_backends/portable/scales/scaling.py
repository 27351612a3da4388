"""How a block's values set its scale, and what that does on either side of a rounding."""

from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, signed_dtype
from qfast._plan.plan import Plan
from qfast._plan.scaling import Rule

from ..arithmetic import Arithmetic, mul_by_power_of_two, sub
from ..patterns import denormalize, magnitude, normalize, sign
from ..tables import arrays_on, round_by_either


class Factors(NamedTuple):
    """An element is divided or multiplied by `before`, rounded, and multiplied by `after`."""

    scale: Tensor
    before: Tensor
    after: Tensor
    zero_point: Tensor | None = None


class Scaler:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self._k, self._working, self._device = plan, plan.scaling, plan.working, device
        self._arithmetic = Arithmetic(plan.working, FLOAT32 if self._k.single else plan.working)
        _, self._scale_table, self._nearest_table = arrays_on(device, plan.tables)
        self._one = plan.working.bias << plan.working.man_bits
        self.tensor_scale: Tensor | None = None

    def find_tensor_scale(self, tensor_amax: Tensor) -> None:
        div, reach = self._arithmetic.div, self._word(self._k.reach)
        if self._k.rule == Rule.two_level:
            self._stretch = self._limited(div(reach, tensor_amax))
            self.tensor_scale = self._reciprocal(self._stretch)
        else:
            self.set_tensor_scale(div(tensor_amax, reach))

    def set_tensor_scale(self, tensor_scale: Tensor) -> None:
        self.tensor_scale, self._stretch = tensor_scale, self._reciprocal(tensor_scale)
        if self._k.rule == Rule.two_level:
            self._stretch = self._limited(self._stretch)

    def choose(
        self, amax: Tensor, ends: tuple[Tensor, Tensor] | None, multiplier: int | None
    ) -> Factors:
        """For each block. Under minmax, `ends` has how far its values reach below and above 0."""
        working, w = self._working, self._arithmetic
        if self._k.rule == Rule.power_of_two:
            scale = after = self._power_of_two(amax, multiplier)
            before = denormalize(2 * self._one - normalize(scale, working), working)
        else:
            candidate = self._candidate(amax if ends is None else w.add(*ends), multiplier)
            scale = round_by_either(candidate, self._scale_table, self.plan.to_scale, working)
            before = after = scale = w.settle(scale)
        # A block of zeros stays zeros, and one that holds infinity or NaN becomes all NaN.
        zero, invalid, zero_point = amax == 0, amax >= working.infinity, None
        if self.tensor_scale is not None:
            invalid |= self.tensor_scale > working.infinity  # a bad one, which was not read back
            after = self._limited(w.mul(self.tensor_scale, scale))
            if self._k.rule == Rule.two_level:
                before = self._limited(self._reciprocal(after))
            else:
                before = w.div(self._stretch, scale)
        if ends is not None:
            zero_point = w.add(w.div(ends[0], scale), self._word(self._k.element_min))
            zero_point = self.to_nearest(zero_point).masked_fill(invalid, 0)
        return Factors(
            scale.masked_fill(invalid, working.nan),
            before.masked_fill(zero | invalid, self._one),
            after.masked_fill(zero, 0).masked_fill_(invalid, working.nan),
            zero_point,
        )

    def to_nearest(self, x: Tensor) -> Tensor:
        """The nearest element, whatever the call's mode is."""
        return round_by_either(x, self._nearest_table, self.plan.nearest, self._working)

    def enter(self, x: Tensor, factors: Factors) -> Tensor:
        """What the element rounds. Only the rule's own zero point is added before that."""
        quotient = self._quotient(x, factors.before)
        if self._k.rule != Rule.minmax or factors.zero_point is None:
            return quotient
        return self._arithmetic.add(quotient, factors.zero_point)

    def _quotient(self, x: Tensor, before: Tensor) -> Tensor:
        k, working = self._k, self._working
        match k.rule:
            case Rule.power_of_two:
                # What is not finite passes through, since its block's factor is 1.
                quotient = mul_by_power_of_two(x, before, working)
                quotient = torch.where(magnitude(x, working) < working.infinity, quotient, x)
            case Rule.none | Rule.given | Rule.absmax | Rule.minmax:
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

    def leave(self, q: Tensor, factors: Factors, largest: int) -> Tensor:
        """An element's value, whose magnitude is limited to `largest`."""
        working, after = self._working, factors.after
        if factors.zero_point is not None:
            q = sub(q, factors.zero_point, working)
        if self._k.rule == Rule.power_of_two:
            y = mul_by_power_of_two(q, after, working)
            y = torch.where(magnitude(q, working) > working.infinity, q, y)
        else:
            y = self._arithmetic.mul(q, after)
        a = magnitude(y, working)
        return (a.clamp(max=largest) | sign(y, working)).masked_fill_(
            a > working.infinity, working.nan
        )

    def _power_of_two(self, amax: Tensor, multiplier: int | None) -> Tensor:
        k, working = self._k, self._working
        # The rules differ in which mantissas carry into the next exponent.
        finite = normalize(amax.clamp(max=working.infinity), working)
        field = ((finite + k.carry) >> working.man_bits) - k.emax
        if multiplier is not None:
            binades, halfway = divmod(multiplier - self._one, 1 << working.man_bits)
            field += binades
            if halfway:  # a tie, which goes to the even code
                field += (field + k.code_parity) & 1
        field.masked_fill_(amax == 0, k.lowest_field).clamp_(k.lowest_field, k.highest_field)
        return denormalize(field << working.man_bits, working)

    def _candidate(self, span: Tensor, multiplier: int | None) -> Tensor:
        w, element = self._arithmetic, self._word(self._k.element_max)
        if self._k.rule == Rule.two_level:
            s = w.mul(span, self._limited(w.mul(self._stretch, self._reciprocal(element))))
        else:
            s = w.div(span, element)
            if self.tensor_scale is not None:
                s = w.div(s, self.tensor_scale)
        if multiplier is not None:
            s = w.mul(s, self._word(multiplier))
        if self._k.rule == Rule.two_level:
            return s
        return s.masked_fill(s > self._working.infinity, 0).clamp_(min=self._k.least)

    def _reciprocal(self, x: Tensor) -> Tensor:
        return self._arithmetic.div(self._word(self._one), x)

    def _limited(self, a: Tensor) -> Tensor:
        return a.clamp(max=self._k.largest)

    def _word(self, word: int) -> Tensor:
        dtype = signed_dtype(self._working.bits // 8)
        return torch.full((), word, dtype=dtype, device=self._device)
