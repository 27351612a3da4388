"""Rounding to a Float, Fixed or Posit, from the constants of csrc/core/constants.h.

Each operation is a pass over memory, so a step is left out where the constants make it idle.
"""

import torch
from torch import Tensor

from qfast._plan.dtypes import DType
from qfast._plan.rounding import NEVER, BySign, Rounding
from qref._formats import ROUNDING_MODES

from .patterns import (
    compose,
    decompose,
    denormalize,
    magnitude,
    negate_where,
    negative_mask,
    normalize,
    shift,
    sign,
)


def round_patterns(x: Tensor, k: Rounding, working: DType, draws: Tensor | None = None) -> Tensor:
    """`draws` holds each element's R, in int64, for a stochastic mode."""
    a = pattern = magnitude(x, working)
    if k.normalizes:
        pattern = normalize(a, working).masked_fill_(a == 0, k.tiny.nothing)
    rounded = _round_magnitude(x, pattern, k, working, draws)
    if k.normalizes:
        rounded = denormalize(rounded, working)
    if k.is_posit:
        rounded &= negative_mask(-a)

    escapes = _escapes(rounded, x, k, working)
    result = _wrapped(rounded, x, k, working) if k.wraps else _capped(rounded, x, k, working)
    if escapes is not None:
        result = torch.where(escapes, _by_sign(x, k.beyond, working), result)
    if k.ordinary < 0 and not k.is_posit:
        result = torch.where(a == 0, _by_sign(x, k.zero, working), result)
    if not _infinity_is_ordinary(k):
        result = torch.where(a == working.infinity, _by_sign(x, k.infinite, working), result)
    return _blend(negative_mask(working.infinity - a), working.nan, result)


def draws_up(rest: Tensor, drop: Tensor, draws: Tensor, k: Rounding, working: DType) -> Tensor:
    """Whether K + R >= 2^N, for v = rest / 2^drop."""
    bits, mode = working.bits - k.unused_bits, ROUNDING_MODES[k.mode]
    extra = drop.long() - bits
    scaled, right = rest.long() << (-extra).clamp_(0, bits), extra.clamp_(0, 62)
    if mode == "stochastic_b":
        scaled += 1 << right >> 1
    elif mode == "stochastic_c":
        scaled += ((1 << right) - 1 + (scaled >> right & 1)) >> 1
    return (scaled >> right) + draws >= 1 << bits


def dropped_bits(position: Tensor, k: Rounding, working: DType) -> Tensor:
    """`position` is a magnitude of the smallest value or more. A posit's counts from 1.0."""
    if k.is_posit:
        run = (position ^ negative_mask(position)) >> k.kept.regime_shift
        return run.add_(working.bits - k.kept.base).clamp_(0, working.bits - k.kept.limit)
    drop = working.bits - k.kept.base - (position >> working.man_bits)
    return drop.clamp_(min=working.bits - k.kept.limit)


def _blend(mask: Tensor, word: int, otherwise: Tensor) -> Tensor:
    """In place. On a CPU, integer masks cost a fraction of what comparing and selecting do."""
    return otherwise.bitwise_xor_(mask.bitwise_and_(otherwise ^ word))


def _by_sign(x: Tensor, words: BySign, working: DType) -> Tensor:
    positive, negative = map(working.signed, words)
    return negative_mask(x).bitwise_and_(positive ^ negative).bitwise_xor_(positive)


def _round_magnitude(
    x: Tensor, a: Tensor, k: Rounding, working: DType, draws: Tensor | None
) -> Tensor:
    # A posit's regime and exponent count from 1.0, so its bits are cut from there.
    origin = working.bias << working.man_bits if k.is_posit else 0
    position = a.clamp(k.tiny.least_kept if k.flushes else k.tiny.smallest, working.infinity)
    if k.is_posit:
        position -= origin
    drop = dropped_bits(position, k, working)
    mask = (1 << drop).sub_(1)

    if draws is None:
        added = increment(x, position, drop, mask, k)
    else:
        up = draws_up(position & mask, drop, draws, k, working)
        if k.is_posit and k.kept.regime_shift > working.man_bits:
            across = _draws_across_binades(position & mask, drop, draws, k, working)
            up = torch.where(drop > working.man_bits, across, up)
        added = (mask + 1) * up
    rounded = position.add_(added).bitwise_and_(mask.bitwise_not_())
    if k.is_posit:
        return rounded.clamp_(max=k.cap.positive - origin).add_(origin)

    # A magnitude below the smallest positive value has no kept bits to carry into.
    if draws is None:
        vanishes = a - _first_to_survive(x, k, working)
    elif k.flushes:
        vanishes = -((a < k.tiny.least_kept) | (rounded < k.tiny.smallest)).to(a.dtype)
    else:
        hidden = 1 << working.man_bits
        drop = working.man_bits + (k.tiny.smallest >> working.man_bits) - (a >> working.man_bits)
        up = draws_up(a & (hidden - 1) | hidden, drop, draws, k, working)
        vanishes = (a - k.tiny.smallest).masked_fill_(up, 0)
    if k.normalizes:  # the difference above may have wrapped around
        vanishes.masked_fill_(a >= k.tiny.smallest, 0)
    if k.tiny.underflow == 0:
        return rounded.bitwise_and_(negative_mask(vanishes).bitwise_not_())
    return _blend(negative_mask(vanishes), k.tiny.underflow, rounded)


def increment(x: Tensor, position: Tensor, drop: Tensor, mask: Tensor, k: Rounding) -> Tensor | int:
    """What a deterministic mode adds before the dropped bits are cleared."""

    def odd() -> Tensor:
        return ((position ^ k.kept.parity if k.kept.parity else position) >> drop).bitwise_and_(1)

    match ROUNDING_MODES[k.mode]:
        case "nearest_even":
            return odd().add_(mask).bitwise_right_shift_(1)
        case "nearest_away":
            return (mask + 1) >> 1
        case "nearest_up":
            return (mask + 1 + negative_mask(x)) >> 1
        case "toward_positive":
            return mask & ~negative_mask(x)
        case "toward_negative":
            return mask & negative_mask(x)
        case "to_odd":
            return mask & (odd() - 1)
    return 0


def _first_to_survive(x: Tensor, k: Rounding, working: DType) -> Tensor | int:
    """The least magnitude that a deterministic mode does not take to zero."""
    first = BySign(*(last + 1 for last in k.tiny.last_to_underflow))
    return first.positive if first.positive == first.negative else _by_sign(x, first, working)


def _draws_across_binades(
    rest: Tensor, drop: Tensor, draws: Tensor, k: Rounding, working: DType
) -> Tensor:
    """Where a posit drops exponent bits, v = (x / lo - 1) / (hi / lo - 1). It is multiplied out."""
    bits, mode = working.bits - k.unused_bits, ROUNDING_MODES[k.mode]
    rest, hidden = rest.long(), 1 << working.man_bits
    steps = rest & (hidden - 1) | hidden
    count = (rest >> working.man_bits) + (bits + 1 - working.man_bits)
    scaled = shift(steps, count)  # x / lo, in halves of a draw
    ratio = 1 << (1 << (drop.long() - working.man_bits).clamp_(min=0))
    needed = (2 << bits) - 2 * draws - int(mode != "stochastic")
    margin = scaled - (2 << bits) - needed * (ratio - 1)
    if mode == "stochastic_c":  # a tie goes up only if R is even
        margin -= (draws & 1) * (shift(scaled, -count) == steps)
    return margin >= 0


def _capped(rounded: Tensor, x: Tensor, k: Rounding, working: DType) -> Tensor:
    """Saturates a magnitude in place, and gives it the sign of `x`."""
    caps = BySign(k.cap.positive, k.cap.negative - working.sign)
    if caps.positive == caps.negative:
        rounded.clamp_(max=caps.positive)
    else:
        rounded = torch.minimum(rounded, _by_sign(x, caps, working))
    return rounded.bitwise_or_(sign(x & -rounded if k.missing_zero else x, working))


def _wrapped(rounded: Tensor, x: Tensor, k: Rounding, working: DType) -> Tensor:
    quantum = k.wrap.base - working.bias - working.man_bits
    steps, exponent = decompose(rounded.long(), working)
    integer = negate_where(shift(steps, exponent - quantum), negative_mask(x).long())
    integer = ((integer + k.wrap.offset) & k.wrap.mask) - k.wrap.offset
    wrapped = compose(integer.abs(), quantum, working).to(x.dtype)
    return _capped(wrapped, negative_mask(integer).to(x.dtype), k, working)


def _escapes(rounded: Tensor, x: Tensor, k: Rounding, working: DType) -> Tensor | None:
    if k.escape == (NEVER, NEVER):
        return None
    if k.escape.positive == k.escape.negative:
        return rounded >= k.escape.positive
    firsts = BySign(*(working.sign - 1 if first == NEVER else first for first in k.escape))
    return rounded >= _by_sign(x, firsts, working)


def _infinity_is_ordinary(k: Rounding) -> bool:
    """Whether infinity gives what the largest finite magnitudes do."""
    ends = zip(k.escape, k.cap, k.beyond, k.infinite, strict=True)
    return not (k.wraps or k.is_posit) and all(
        infinite == (cap if escape == NEVER else beyond) for escape, cap, beyond, infinite in ends
    )
