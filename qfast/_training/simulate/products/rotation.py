"""Rotates an operand along the dimension that its product sums over, and then rounds it."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from qfast._backends.loader import missing_reason, native
from qfast._torch import is_plain, unobserved
from qfast._training.casts.cast import Cast
from qfast._training.casts.watch import watchers

from ..operands.layout import Dims, arrange, round_operand
from .blocks import Blocks, split_blocks
from .hadamard import kept_rotation, rotate
from .precision import in_full_precision
from .unscaled import Unscaled, split

_LARGE = 1 << 16  # elements


def rotated(x: Tensor, dims: Dims) -> Tensor:
    """In float32 or wider. `dims` has one summed dimension, which grows to whole blocks."""
    assert dims.rotation is not None
    (axis,), groups = dims.summed, dims.groups
    x = x if groups is None else x.unflatten(groups[0], (groups[1], -1))
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        y = _quickly(x, axis, *dims.rotation) if _is_large(x) else None
        if y is None:
            y = rotate(x.movedim(axis, -1), *dims.rotation).movedim(-1, axis)
    return y if groups is None else y.flatten(groups[0], groups[0] + 1)


def as_rounded(x: Tensor, dims: Dims) -> tuple[Tensor, Dims]:
    """The values that the operand's cast is given, and their dimensions."""
    if len(dims.summed) == 1:
        return rotated(x, dims), dims._replace(rotation=None)
    kept = [d for d in range(x.ndim) if d not in dims.summed]
    x = x.permute(*kept, *dims.summed).reshape([*[x.shape[d] for d in kept], -1])
    across = tuple([kept.index(d) for d in dims.kept])
    return as_rounded(x, Dims((len(kept),), across, rotation=dims.rotation))


def round_rotated(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Tensor:
    y = rotated(x, dims)
    if not _is_large(y):
        return round_operand(cast, y, dims, is_gradient).to(x.dtype)
    # A loss scale that is watching needs the gradient as it was, beside the rounded one.
    if type(cast) is Cast and cast._state is None and not (is_gradient and watchers):
        arranged = arrange(cast, y, dims)
        y = arranged.restore(arranged.cast._into(arranged.tensor, arranged.tensor), y)
    else:
        y = round_operand(cast, y, dims, is_gradient)
    return y if y.dtype == x.dtype else _empty_like(y, x.dtype).copy_(y)


def split_rotated(cast: Cast | None, x: Tensor, dims: Dims, is_gradient: bool = False) -> Unscaled:
    y = rotated(x, dims)
    return split(cast, y.to(x.dtype) if cast is None else y, dims, is_gradient)


def split_rotated_blocks(cast: Cast, x: Tensor, dims: Dims, is_gradient: bool = False) -> Blocks:
    return split_blocks(cast, rotated(x, dims), dims, is_gradient)


def _is_large(x: Tensor) -> bool:
    """Whether it is worth writing results into memory of our choosing, and nothing forbids that."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or missing_reason:
        return False
    return x.is_cpu and is_plain(x) and unobserved() and x.numel() >= _LARGE


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In huge pages. Faulting in small ones takes several times as long as the rotation."""
    y = torch.empty_like(x, dtype=dtype)
    native.advise_huge_pages(y.data_ptr(), y.nbytes)
    return y


def _quickly(x: Tensor, axis: int, size: int, seed: int) -> Tensor | None:
    """The rotation of a dense tensor, in the same layout and with no copy that gathers it."""
    order = sorted(range(x.ndim), key=lambda d: -x.stride()[d])
    if x.shape[axis] % size or not x.permute(order).is_contiguous():
        return None
    wide, step = torch.promote_types(x.dtype, torch.float32), x.stride(axis)
    x = x if x.dtype == wide else _empty_like(x, wide).copy_(x)
    y, matrix = _empty_like(x, wide), kept_rotation(size, seed, wide, x.device)
    if wide == torch.float32 and _kernel_agrees(size) and _run_kernel(x, y, step, matrix):
        return y
    shape = (-1, size) if step == 1 else (-1, size, step)
    blocks, out = (each.permute(order).view(shape) for each in (x, y))
    operands = (blocks, matrix) if step == 1 else (matrix.T.expand(len(blocks), -1, -1), blocks)
    in_full_precision("matmul", partial(torch.matmul, out=out), *operands)
    return y


@lru_cache(maxsize=16)
def _kernel_agrees(size: int) -> bool:
    """Whether there is a kernel, and torch's matrix product sums in the same order as it does."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_LARGE // size, size, generator=generator, dtype=torch.float32, device="cpu")
    y, matrix = torch.empty_like(x), kept_rotation(size, 0, x.dtype, x.device)
    plain = in_full_precision("matmul", torch.matmul, x, matrix)
    return _run_kernel(x, y, 1, matrix) and torch.equal(y, plain)


def _run_kernel(x: Tensor, y: Tensor, step: int, matrix: Tensor) -> bool:
    """Returns whether there is one for this processor, size and step between a block's elements."""
    size = len(matrix)
    blocks = x.numel() // (size * step)
    return native.rotate(x.data_ptr(), y.data_ptr(), blocks, size, step, matrix.data_ptr())
