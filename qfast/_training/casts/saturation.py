"""Lets dynamic loss scaling see a gradient cast that goes out of range.

During the backward pass of a dynamically scaled loss, such a cast gives NaN. That reaches the
parameters' gradients, on every rank, just as an overflow to infinity would.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qfast._ops.affine import as_tensor
from qfast._ops.operator import Arguments, StraightThrough, quantize_op
from qfast._ops.randomness import key_tensor
from qfast._ops.sharded import is_dtensor, local_part, on_any_rank, round_dtensor, summed
from qfast._plan.scaling import exponent_range
from qfast._torch import is_plain, is_traced, transforms_active
from qref._formats import Format, Scaled

from .cast import UNROUNDED, Cast, call, is_stochastic, round_maybe_sparse
from .clipping import FLOAT32_SCALING_SLACK, out_of_range, past_the_last_value
from .stateful import Delayed
from .watch import is_watched, watchers

_library = torch.library.Library("qfast", "FRAGMENT")
# A compiled backward pass is traced long before it runs, so it asks through an operator. A CUDA
# graph would go on giving the answer that it had when it was captured.
_library.define(
    "overflows_while_watched(Tensor x, str fmt, str rounding, str overflow, int random_bits, "
    "Tensor? key, Tensor? scale, Tensor? zero_point, int? block=None, "
    "Tensor? tensor_scale=None, int axis=-1) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)


def round_and_flag(cast: Cast, gradient: Tensor) -> Tensor:
    """The rounded gradient, or NaN if a loss scale is watching and the rounding overflowed."""
    if cast._state is not None:
        if follows_the_loss_scale(cast):
            return flag_saturation(UNROUNDED, gradient, round_maybe_sparse(cast, gradient))
        cast = cast._for(gradient)
    traced = is_traced(gradient)
    if not (traced or (watchers and is_watched())):
        if torch.is_grad_enabled() or not is_plain(gradient):
            return round_maybe_sparse(cast, gradient)
        return cast._into(gradient, None)
    # Draw the key as the cast would, and share it between the rounding and the overflow check.
    key = key_tensor(cast.generator, None, gradient.device) if is_stochastic(cast) else None
    scaled = isinstance(cast.fmt, Scaled) or cast.scale is not None
    if traced or gradient.layout == torch.strided or not scaled:
        rounded = round_with_key(cast, gradient, key)
    else:
        entries = gradient.coalesce() if gradient.is_sparse else gradient
        rounded = round_with_key(cast, gradient.to_dense(), key).sparse_mask(entries)
    return _flag(cast, gradient, rounded, key)


def follows_the_loss_scale(cast: Cast) -> bool:
    """A delayed scale does, so a lower loss scale would soon clip as many elements again."""
    return isinstance(cast.scale, Delayed) or isinstance(cast.tensor_scale, Delayed)


def flag_saturation(cast: Cast, gradient: Tensor, rounded: Tensor) -> Tensor:
    """As `round_and_flag`, for a gradient that was rounded elsewhere. Its random bits are
    unknown, so an element counts if any draw could take it out of range. That loses nothing for a
    block format, whose check does not depend on the draw."""
    if not (is_traced(gradient) or (watchers and is_watched())):
        return rounded
    return _flag(cast, gradient, rounded, None)


def overflows(cast: Cast | None, x: Tensor, key: Tensor | None) -> Tensor:
    """One bool: whether `x` is not finite, or rounding it with this Philox key goes out of range
    where a lower loss scale would help. For a DTensor it covers only this rank's part."""
    x = summed(x.detach())
    if x.layout != torch.strided and cast is not None and cast.scale is not None:
        x = x.to_dense()
    x = x.coalesce() if x.is_sparse else x
    values = _values(x)
    if cast is None or cast.overflow == "ignore":
        return _outside(values, -math.inf, math.inf)
    if isinstance(cast.fmt, Scaled):
        if cast.tensor_scale is not None:
            given: Any = as_tensor("tensor_scale", cast.tensor_scale, values.device)
            wide = torch.promote_types(values.dtype, torch.float32)
            return _outside(values.to(wide) / given.reshape(()).to(wide), *_reach(cast.fmt))
        unbounded = cast.fmt._rule._has_tensor_scale
        return _outside(values, *((-math.inf, math.inf) if unbounded else _reach(cast.fmt)))
    # Every rank takes part in rounding a DTensor, so none may leave early.
    may_leave = cast.scale is None and cast.zero_point is None and not is_dtensor(x)
    if may_leave and _seen_inside(values, cast.fmt):
        return values.new_zeros((), dtype=torch.bool)

    def rounding(**options: Any) -> Tensor:
        return _values(round_with_key(cast, x, key, **options))

    unknown_draws = is_stochastic(cast) and key is None
    found = (past_the_last_value if unknown_draws else out_of_range)(cast, values, rounding)
    if cast.zero_point is not None or not cast.fmt.min < 0 < cast.fmt.max:
        # A lower scale moves an element toward zero, so it helps only beyond an end on its side.
        wide = torch.promote_types(x.dtype, torch.float32)
        end = rounding(rounding="toward_zero", overflow="saturate", dtype=wide)
        found &= ((end > 0) & (values >= end)) | ((end < 0) & (values <= end))
    return (found | ~values.isfinite()).any()


def _flag(cast: Cast, gradient: Tensor, rounded: Tensor, key: Tensor | None) -> Tensor:
    if cast.overflow == "ignore":
        return rounded
    if is_traced(gradient):
        options = (str(cast.fmt), cast.rounding, cast.overflow, cast.random_bits)
        ask = torch.ops.qfast.overflows_while_watched
        flag = ask(gradient.detach(), *options, key, *given_tensors(cast, gradient), cast.axis)
    else:
        flag = on_any_rank(overflows(cast, gradient, key), gradient)
        if flag.is_cpu and is_plain(flag) and not flag:
            return rounded
    return rounded * torch.where(flag, math.nan, 1.0).to(rounded.dtype)


def given_tensors(cast: Cast, x: Tensor) -> tuple[Any, ...]:
    """The scale, the zero point, the block and the tensor scale, as an operator takes them."""
    scale = as_tensor("scale", cast.scale, x.device)
    zero_point = as_tensor("zero_point", cast.zero_point, x.device)
    return scale, zero_point, cast.block, as_tensor("tensor_scale", cast.tensor_scale, x.device)


def round_with_key(cast: Cast, x: Tensor, key: Tensor | None, **options: Any) -> Tensor:
    """Rounds with a key that stays on the device. `quantize` would need it read back as a seed."""
    if key is None:
        return call(cast, x, **options)
    arguments = Arguments(
        x,
        str(cast.fmt),
        options.get("rounding", cast.rounding),
        options.get("overflow", cast.overflow),
        cast.random_bits,
        key,
        0,
        None,
        options.get("dtype", x.dtype),
        cast.axis,
        *given_tensors(cast, x),
    )
    if type(x) is not Tensor and is_dtensor(x):
        return round_dtensor(arguments)
    if not torch.compiler.is_compiling() and transforms_active():
        return StraightThrough.apply(*arguments)
    return quantize_op(*arguments)


def _values(x: Tensor) -> Tensor:
    return local_part(x) if x.layout == torch.strided else x.values()


@lru_cache(maxsize=256)
def _reach(fmt: Scaled) -> tuple[float, float]:
    """The format's range at its largest block scale. Inside that range a block's scale follows the
    loss scale, so a lower loss scale would clip the same elements."""
    exact = fmt._rule._is_exact
    largest = (
        2.0 ** exponent_range(fmt.scale)[1]
        if exact
        else fmt.scale.max * (1 + FLOAT32_SCALING_SLACK)
    )
    if fmt._rule._has_zero_point:  # the scale spans both ends of a block
        half = (fmt.element.max - fmt.element.min) / 2 * largest
        return -half, half
    return fmt.min * largest if fmt.min < 0 else -math.inf, fmt.max * largest


def _outside(x: Tensor, low: float, high: float) -> Tensor:
    """One bool: whether any element is outside the bounds, or is not finite."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.bool)
    wide = torch.promote_types(x.dtype, torch.float32)
    largest = torch.finfo(wide).max
    return ~((x.min().to(wide) >= max(low, -largest)) & (x.max().to(wide) <= min(high, largest)))


def _seen_inside(x: Tensor, fmt: Format) -> bool:
    """A shortcut on the CPU: if every element is inside the range, no rounding can leave it."""
    if not (x.is_cpu and is_plain(x) and x.numel()):
        return False
    return fmt.min <= float(x.min()) and float(x.max()) <= fmt.max


def _while_watched(
    x: Tensor,
    fmt: str,
    rounding: str,
    overflow: str,
    random_bits: int,
    key: Tensor | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    block: int | None = None,
    tensor_scale: Tensor | None = None,
    axis: int = -1,
) -> Tensor:
    if not is_watched():
        return _no(x)
    cast = _cast(fmt, rounding, overflow=overflow, random_bits=random_bits, axis=axis)
    cast = cast._with("scale", scale)._with("zero_point", zero_point)._with("block", block)
    return overflows(cast._with("tensor_scale", tensor_scale), x, key)


_cast = lru_cache(maxsize=256)(Cast)


def _no(x: Tensor, *_: object) -> Tensor:
    return x.new_zeros((), dtype=torch.bool)


_library.impl("overflows_while_watched", _while_watched, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::overflows_while_watched", _no, lib=_library)
