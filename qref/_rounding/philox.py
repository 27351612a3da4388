"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how elements draw from it."""

from collections.abc import Iterator
from itertools import count

_WORD = 1 << 32


def philox(counter: tuple[int, int, int, int], key: tuple[int, int]) -> tuple[int, int, int, int]:
    """Four random 32-bit words."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, _WORD)
        high1, low1 = divmod(0xCD9E8D57 * c2, _WORD)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % _WORD, (k1 + 0xBB67AE85) % _WORD
    return c0, c1, c2, c3


def seeded_draws(seed: int, offset: int, bits: int) -> Iterator[int]:
    """R for elements offset, offset + 1, ...: the top bits of word i mod 4 of counter i div 4.

    The seed is the key. The low word of the key and of the counter comes first.
    """
    key = (seed % _WORD, seed // _WORD)
    first, skip = divmod(offset, 4)
    for counter in count(first):
        for word in philox((counter % _WORD, counter // _WORD, 0, 0), key)[skip:]:
            yield word >> (32 - bits)
        skip = 0
