"""Splits a rounded operand into elements and scales, which a tensor core takes separately."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._backends.call import NO_EXTRAS
from qfast._backends.prepare import prepare
from qfast._ops.affine import as_tensor, check_given, on_device, spread
from qfast._ops.codes.block_scales import BlockScales, factors
from qfast._ops.codes.elements import decode
from qfast._ops.codes.packed import pack
from qfast._plan.dtypes import FLOAT64, get_format
from qfast._training.casts.cast import UNROUNDED, Cast
from qfast._training.casts.clipping import shared_draws
from qfast._training.casts.function import straight_through
from qfast._training.casts.saturation import flag_saturation, follows_the_loss_scale
from qref._formats import Format, Scaled

from ..operands.layout import Dims, arrange, round_operand

_library = torch.library.Library("qfast", "FRAGMENT")
_library.define(
    "split_blocks(Tensor x, str fmt, str rounding, int random_bits, Tensor? noise, int axis, "
    "Tensor? tensor_scale=None) -> (Tensor, Tensor)"
)


class Unscaled(NamedTuple):
    elements: Tensor
    scales: Tensor | None  # one for all, or one for each element
    period: int | None  # how many summed elements in a row share a scale. None is all of them
    source: Tensor | None = None  # the unrounded operand, if no gradient reaches it from these

    @property
    def values(self) -> Tensor:
        """The rounded operand, with a straight-through gradient."""
        values = self.elements if self.scales is None else self.elements * self.scales
        return values if self.source is None else straight_through(self.source, values)


def element_format(cast: Cast) -> Format:
    return cast.fmt.element if isinstance(cast.fmt, Scaled) else cast.fmt


def split(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Unscaled:
    if cast is not None and cast._state is not None:
        follows = is_gradient and follows_the_loss_scale(cast)
        parts: Any = split(cast._for(x), x, dims, is_gradient and not follows)
        scales = flag_saturation(UNROUNDED, x, parts.scales) if follows else parts.scales
        return Unscaled(parts.elements, scales, parts.period, parts.source)
    if cast is None or not (isinstance(cast.fmt, Scaled) or cast.scale is not None):
        return Unscaled(round_operand(cast, x, dims, is_gradient), None, None)
    wide = torch.promote_types(x.dtype, torch.float32)
    if not isinstance(cast.fmt, Scaled):
        scale = _for_each_element(cast, "scale", x).to(wide)
        sizes = [1] * (x.ndim - scale.ndim) + list(scale.shape)
        summed = dims._replace(summed=dims.summed + dims.window).unsplit()
        varying = [d for d in summed if sizes[d] > 1]
        by_blocks = cast.block is not None and varying == [*summed] == [cast.axis % x.ndim]
        scales = scale.reshape(()) if scale.numel() == 1 else scale.expand(x.shape)
        bare = cast._with("scale", None)
        if cast.block is not None:
            bare = bare._with("zero_point", _for_each_element(cast, "zero_point", x))
            bare = bare._with("block", None)
        elements = round_operand(bare, x.to(wide) / scale, dims, is_gradient)
        return Unscaled(elements, scales, cast.block if by_blocks else 1 if varying else None)

    block, arranged = cast.fmt.block, arrange(cast, x.detach(), dims)
    noise = shared_draws(cast, arranged.tensor).get("noise")
    options = (str(arranged.cast.fmt), cast.rounding, cast.random_bits, noise, arranged.cast.axis)
    whole = as_tensor("tensor_scale", cast.tensor_scale, x.device)
    elements, scales = torch.ops.qfast.split_blocks(arranged.tensor, *options, whole)
    scales = flag_saturation(cast, x, scales) if is_gradient else scales
    scales = scales.flatten()[:1].sum() if block == "tensor" else arranged.restore(scales, x)
    period = block[1] if isinstance(block, tuple) else block if isinstance(block, int) else None
    source = x if torch.is_grad_enabled() else None
    return Unscaled(arranged.restore(elements, x), scales, period, source)


def _for_each_element(cast: Cast, option: str, x: Tensor) -> Any:
    """A given scale or zero point, in a shape that broadcasts to that of `x`."""
    given = as_tensor(option, getattr(cast, option), x.device)
    if given is None:
        return None
    if cast.block is not None:
        check_given(cast.fmt, x.shape, x.device, cast.axis, given, None, cast.block)
    return spread(on_device(given, x.device), x.shape, cast.axis, cast.block)


def _split_blocks(
    x: Tensor,
    text: str,
    rounding: str,
    random_bits: int,
    noise: Tensor | None,
    axis: int,
    tensor_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    fmt, wide = get_format(text), torch.promote_types(x.dtype, torch.float32)
    assert isinstance(fmt, Scaled)
    packed: Any = pack(
        x,
        fmt,
        rounding,
        axis=axis,
        random_bits=random_bits,
        noise=noise,
        tensor_scale=tensor_scale,
        check=False,
    )
    blocks = BlockScales(packed.scales, packed.tensor_scale, packed.zero_blocks)
    bits = factors(fmt, blocks, wide, FLOAT64, check=False)
    exact = prepare("float64", "nearest_even", "standard", 32, torch.float64, wide, None, x.device)
    scales = exact.round(bits, wide, NO_EXTRAS)
    elements = decode(packed.codes(), fmt.element, wide, check=False)
    return elements, spread_scales(scales, fmt, x.shape, axis)


def spread_scales(scales: Tensor, fmt: Scaled, shape: torch.Size, axis: int) -> Tensor:
    """From one for each block to one for each element."""
    for d, length in enumerate(fmt._block_shape(shape, axis)):
        scales = scales.index_select(d, torch.arange(shape[d], device=scales.device) // length)
    return scales.contiguous()


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape, dtype=wide), x.new_empty(x.shape, dtype=wide)


_library.impl("split_blocks", _split_blocks, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::split_blocks", _fake, lib=_library)
