"""Rounds an operand to the elements and scale codes that a block-scaled unit takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._ops.affine import as_tensor
from qfast._ops.codes.elements import decode, prepare_encoding
from qfast._ops.codes.packed import codes_and_scales
from qfast._ops.randomness import key_tensor
from qfast._plan.dtypes import get_format
from qfast._training.casts.cast import UNROUNDED, Cast, is_stochastic
from qfast._training.casts.saturation import flag_saturation, follows_the_loss_scale, round_with_key
from qref._formats import Scaled

from ..operands.layout import Dims, arrange
from .unscaled import spread_scales

_library = torch.library.Library("qfast", "FRAGMENT")
_library.define(
    "elements_and_scale_codes(Tensor x, str fmt, str rounding, int random_bits, Tensor? key, "
    "int axis, Tensor? tensor_scale) -> (Tensor, Tensor, Tensor)"
)


class Blocks(NamedTuple):
    elements: Tensor
    scales: Tensor  # for each element, the code of its block's scale
    tensor_scale: Tensor  # 1 if the format has none
    values: Tensor | None  # the rounded operand, while gradients are recorded


def split_blocks(cast: Cast, x: Tensor, dims: Dims, is_gradient: bool = False) -> Blocks:
    """A stochastic cast draws as it would with no accumulator."""
    follows = is_gradient and follows_the_loss_scale(cast)
    cast = cast._for(x)
    arranged = arrange(cast, x, dims)
    key = key_tensor(cast.generator, None, x.device) if is_stochastic(cast) else None
    options = (str(cast.fmt), cast.rounding, cast.random_bits, key, arranged.cast.axis)
    elements, scales, whole = torch.ops.qfast.elements_and_scale_codes(
        arranged.tensor.detach(), *options, as_tensor("tensor_scale", cast.tensor_scale, x.device)
    )
    if is_gradient:  # FP4 and FP6 have no NaN, so the tensor scale carries it
        whole = flag_saturation(UNROUNDED if follows else cast, x, whole)
    values = None
    if torch.is_grad_enabled():
        values = arranged.restore(round_with_key(arranged.cast, arranged.tensor, key), x)
    return Blocks(arranged.restore(elements, x), arranged.restore(scales, x), whole, values)


def _split(
    x: Tensor,
    text: str,
    rounding: str,
    random_bits: int,
    key: Tensor | None,
    axis: int,
    tensor_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    fmt = get_format(text)
    assert isinstance(fmt, Scaled)
    # The seed only keeps it from drawing a key of its own.
    sources, given = (None, 0, 0, None), (None, None, None, tensor_scale)
    options = (fmt, rounding, "standard", random_bits)
    call, extras = prepare_encoding(x, *options, sources, axis, given, check=False)
    extras = extras if key is None else extras._replace(key=key)
    found: Any = codes_and_scales(call, x, extras, check=False)
    codes, blocks = found
    whole = blocks.tensor_scale
    whole = x.new_ones((), dtype=_precision(x)) if whole is None else whole.clone()
    elements = decode(codes, fmt.element, torch.float32, check=False)
    return elements, spread_scales(blocks.scales, fmt, x.shape, axis), whole


def _precision(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    elements, scales = (x.new_empty(x.shape, dtype=each) for each in (torch.float32, torch.uint8))
    return elements, scales, x.new_empty((), dtype=_precision(x))


_library.impl("elements_and_scale_codes", _split, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::elements_and_scale_codes", _fake, lib=_library)
