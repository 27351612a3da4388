"""The random Hadamard rotation of a weight gradient's operands."""

from functools import lru_cache

import torch
from torch import Tensor

from qfast._torch import evaluated_while_tracing

from .precision import in_full_precision

_WORD = 32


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


def rotate(x: Tensor, signs: Tensor) -> Tensor:
    """Along the last dimension, padded with zeros to whole blocks. It keeps dot products."""
    size = len(signs)
    x = torch.nn.functional.pad(
        x.to(torch.promote_types(x.dtype, torch.float32)), (0, -x.shape[-1] % size)
    )
    blocks, rotation = x.unflatten(-1, (-1, size)), signs.to(x) * size**-0.5
    return in_full_precision("matmul", torch.matmul, blocks, rotation).flatten(-2)
