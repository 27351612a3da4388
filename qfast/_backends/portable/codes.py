"""Between a format's values, as float64 patterns, and its codes. And streams of codes."""

import torch
from torch import Tensor

from qfast._plan.coding import Coding, Family
from qfast._plan.dtypes import FLOAT64, signed_dtype
from qfast._plan.tables import REFUSED

from .patterns import (
    bit_length,
    compose,
    look_up,
    magnitude,
    negate_where,
    negative_mask,
    normalized,
    shift,
    sign,
)

_MAN_BITS = FLOAT64.man_bits
_ONE = FLOAT64.bias << _MAN_BITS


def unsigned(codes: Tensor) -> Tensor:
    """Any integer dtype's bits, in int64."""
    wide = codes.view(signed_dtype(codes.itemsize)).long()
    return wide if codes.itemsize == 8 else wide & ((1 << 8 * codes.itemsize) - 1)


def encode(x: Tensor, k: Coding) -> Tensor:
    """`x` has been rounded to the format. A value with no code gives REFUSED."""
    a, negative = magnitude(x, FLOAT64), negative_mask(x)
    steps, exponent = normalized(a, FLOAT64)
    if k.family == Family.floating:
        last = (exponent + (_MAN_BITS - k.man_bits)).clamp_(min=k.quantum)
        binades = last - (k.quantum + (not k.has_zero))
        code = (binades << k.man_bits) + shift(steps, exponent - last)
    elif k.family == Family.posit:
        code = _encode_posit(a, k)
    else:
        code = shift(steps, exponent - k.quantum)
    code.masked_fill_(a == 0, 0).masked_fill_(a == FLOAT64.infinity, k.top_code + 1)
    if k.family == Family.floating:
        code |= negative & (1 << (k.bits - 1))
    else:
        code = negate_where(code, negative) & ((1 << k.bits) - 1)
    outside = a > torch.where(x < 0, k.negative_limit, k.positive_limit)
    code.masked_fill_(outside & (a != FLOAT64.infinity) if k.has_infinity else outside, REFUSED)
    return code.masked_fill_(a > FLOAT64.infinity, k.nan_code)


def _encode_posit(a: Tensor, k: Coding) -> Tensor:
    position, tail_bits = a - _ONE, _MAN_BITS + k.es
    regime = (position >> tail_bits).clamp_(1 - k.bits, k.bits)
    run = torch.where(regime < 0, -regime, regime + 1)
    room = k.bits - 2 - run
    head = shift(torch.where(regime < 0, 1, (2 << run) - 2), room)
    return head | shift(position & ((1 << tail_bits) - 1), room - tail_bits)


def decode(code: Tensor, k: Coding, exact: Tensor | None) -> Tensor:
    """`exact` is a table's values. A code outside the format gives REFUSED."""
    if exact is not None:
        inside = code.clamp(0, k.top_code)
        return look_up(exact, inside).masked_fill_(inside != code, REFUSED)
    every = (1 << k.bits) - 1
    negative = -(code >> (k.bits - 1) & int(k.is_signed))
    if k.family == Family.floating:
        a = _decode_float(code & (every >> k.is_signed), k)
    else:
        bare = negate_where(code, negative) & every
        posit = k.family == Family.posit
        a = _decode_posit(bare, k) if posit else compose(bare, k.quantum, FLOAT64)
    value = a | sign(negative, FLOAT64)
    if k.family == Family.fixed:  # `symmetric` drops the lowest value
        value.masked_fill_(a & negative > k.negative_limit, REFUSED)
    value.masked_fill_(code == k.nan_code, FLOAT64.nan)
    return value.masked_fill_(code & ~every != 0, REFUSED)


def _decode_float(bare: Tensor, k: Coding) -> Tensor:
    hidden, binades = 1 << k.man_bits, (bare >> k.man_bits) - int(k.has_zero)
    steps = torch.where(binades < 0, bare * int(k.has_subnormals), bare & (hidden - 1) | hidden)
    a = compose(steps, binades.clamp_(min=0) + k.quantum, FLOAT64)
    a.masked_fill_(bare > k.top_code, FLOAT64.nan)
    return a.masked_fill_(bare == k.top_code + 1, FLOAT64.infinity) if k.has_infinity else a


def _decode_posit(bare: Tensor, k: Coding) -> Tensor:
    ones, tail_bits = -(bare >> (k.bits - 2) & 1), _MAN_BITS + k.es
    # The run ends at the highest bit that differs. One more bit stands for the end of the code.
    run = k.bits - bit_length(((bare ^ ones) & ((1 << (k.bits - 1)) - 1)) << 1)
    room = (k.bits - 2 - run).clamp_(min=0)
    tail = (bare & ((1 << room) - 1)) << (tail_bits - room)
    return (_ONE + ((-run ^ ones) << tail_bits) + tail).masked_fill_(bare == 0, 0)


def regroup(source: Tensor, source_bits: int, target: Tensor, target_bits: int, chunk: int) -> None:
    """Reads `source` as a stream of bits, lowest first, and cuts that up again into `target`."""
    words = target.view(signed_dtype(target.itemsize))
    for start in range(0, len(words), chunk):
        part = words[start : start + chunk]
        first, skipped = divmod(start * target_bits, source_bits)
        place = torch.arange(len(part), device=part.device) * target_bits + skipped
        index, inside = place // source_bits, place % source_bits
        needed = -(-(skipped + len(part) * target_bits) // source_bits)
        reach = (target_bits + source_bits - 2) // source_bits + 1
        window = unsigned(source[first : first + needed])
        window = torch.cat([window, window.new_zeros(needed - len(window) + reach)])
        gathered = window[index] >> inside
        for step in range(1, reach):
            gathered |= window[index + step] << (step * source_bits - inside)
        part.copy_(gathered & ((1 << target_bits) - 1))
