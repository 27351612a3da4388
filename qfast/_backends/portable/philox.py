"""Philox4x32-10, with each 32-bit word in an int64."""

import torch
from torch import Tensor

from .boxes import chunk_for

_WORD = (1 << 32) - 1


def _words(counters: Tensor, key: Tensor | int) -> Tensor:
    """Each counter's four words, along a new last dimension."""
    zeros = torch.zeros_like(counters)
    w0, w1, w2, w3 = counters & _WORD, counters >> 32, zeros, zeros
    low, high = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        # A product may wrap around, and w1 and w3 keep its high half. The masks drop both.
        p0, p2 = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        w0 = (p2 >> 32).bitwise_xor_(w1).bitwise_xor_(low).bitwise_and_(_WORD)
        w2 = (p0 >> 32).bitwise_xor_(w3).bitwise_xor_(high).bitwise_and_(_WORD)
        w1, w3, low, high = p2, p0, low + 0x9E3779B9, high + 0xBB67AE85
    return torch.stack([w0, w1 & _WORD, w2, w3 & _WORD], -1)


def words_at(indices: Tensor, key: Tensor | int) -> Tensor:
    """The word of each element of a key's stream. Indices are read as unsigned."""
    parts = indices.reshape(-1, 1).split(chunk_for(indices))
    words = [_words(part[:, 0] >> 2 & ((1 << 62) - 1), key).gather(1, part & 3) for part in parts]
    return torch.cat(words).view(indices.shape)


def words_from(first: int, count: int, key: Tensor | int, device: torch.device) -> Tensor:
    """The same for consecutive elements, which share their counters."""
    counters = torch.arange((first % 4 + count + 3) // 4, device=device) + first // 4
    return _words(counters, key).flatten()[first % 4 :][:count]
