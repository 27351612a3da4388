"""The random Hadamard rotation of a product's operands."""

from functools import lru_cache

import torch
from torch import Tensor

from qfast._torch import evaluated_while_tracing, is_plain, kept_on, unobserved

from .precision import in_full_precision

_WORD = 32
_FEWEST_TRIED = 1024  # elements. Two orders of summing could agree by chance on a few


@lru_cache(maxsize=64)
def _drawn_words(size: int, seed: int) -> tuple[int, ...]:
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, (size,), generator=generator, device="cpu").tolist()
    words = (bits[start : start + _WORD] for start in range(0, size, _WORD))
    return tuple(sum(bit << place for place, bit in enumerate(word)) for word in words)


@evaluated_while_tracing
def _sign_words(size: int, seed: int) -> tuple[int, ...]:
    """A bit for each row, set if the row is negated."""
    return _drawn_words(size, seed)


def signed_hadamard(size: int, seed: int, device: torch.device | str) -> Tensor:
    """Sylvester's matrix of ones and minus ones, with the sign of each row drawn.

    The signs are made with `torch.full`, since a copy from the host would wait for the device.
    """
    words = [torch.full((1, 1), word, device=device) for word in _sign_words(size, seed)]
    bits = (torch.cat(words) >> torch.arange(_WORD, device=device) & 1).view(-1, 1)[:size]
    matrix = torch.ones(1, 1, dtype=torch.int8, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * (1 - 2 * bits).to(torch.int8)


def rotate(x: Tensor, size: int, seed: int) -> Tensor:
    """Along the last dimension, padded with zeros to whole blocks. It keeps dot products."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    eager = not torch.compiler.is_compiling() and is_plain(x) and unobserved()
    if not eager or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _by_rows(x, _rotation(size, seed, x.dtype, x.device))
    rotation = kept_rotation(size, seed, x.dtype, x.device)
    # The usual operand is a transposed matrix, with a row in memory for each token.
    usual = x.is_cpu and x.ndim == 2 and x.stride() == (1, len(x)) and x.shape[1] % size == 0
    exact = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    if usual and exact and _agree(x.shape, size, x.dtype, torch.get_num_threads()):
        return _by_blocks(x, rotation)
    return _by_rows(x, rotation)


def unrotate(x: Tensor, size: int, seed: int) -> Tensor:
    """The inverse of `rotate`. It leaves any padding in place."""
    return _by_rows(x, _rotation(size, seed, x.dtype, x.device).mT)


def _rotation(size: int, seed: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return signed_hadamard(size, seed, device).to(dtype) * size**-0.5


@lru_cache(maxsize=8)
def kept_rotation(size: int, seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return kept_on(device, _rotation(size, seed, dtype, "cpu").numpy())


def _by_rows(x: Tensor, rotation: Tensor) -> Tensor:
    size = len(rotation)
    if x.shape[-1] % size or not x.is_contiguous():
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % size))
    blocks = x.unflatten(-1, (x.shape[-1] // size, size))
    return in_full_precision("matmul", torch.matmul, blocks, rotation).flatten(-2)


def _by_blocks(x: Tensor, rotation: Tensor) -> Tensor:
    """One product for each block of columns. For a transposed matrix that is ten times faster than
    one for each row, whose elements torch must gather."""
    blocks = x.unflatten(1, (-1, len(rotation))).transpose(0, 1)
    rotated = in_full_precision("matmul", torch.matmul, blocks, rotation)
    return rotated.transpose(0, 1).contiguous().view(x.shape)


@lru_cache(maxsize=1024)
def _agree(shape: torch.Size, size: int, dtype: torch.dtype, threads: int) -> bool:
    """Whether both ways give the same bits. BLAS may choose the order of a sum by the shapes and
    the number of threads, and never by the values, so one trial on random values tells."""
    if shape.numel() < _FEWEST_TRIED:
        return False
    generator = torch.Generator().manual_seed(0)
    x = torch.empty(shape[::-1], dtype=dtype, device="cpu").normal_(generator=generator).T
    rotation = _rotation(size, 0, dtype, "cpu")
    return torch.equal(_by_blocks(x, rotation), _by_rows(x, rotation))
