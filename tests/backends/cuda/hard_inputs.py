"""Inputs for the specialised CUDA kernels, which leave a whole vector to the slow steps if one of
its values is rare. So neighbours here are alike, and the fast steps see all that they should."""

import torch

from qfast._backends.portable import philox


def shuffled(x, window):
    """Each run of `window` elements, in an order of its own."""
    runs = x.view(-1, window)
    order = torch.rand(runs.shape, generator=torch.Generator().manual_seed(0)).argsort()
    return runs.gather(1, order).view(-1)


def nudged(x):
    """float32 values, and their neighbours on either side."""
    return torch.cat([(x.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])


def patterns(dtype):
    """Every 16-bit pattern. For float32, those of bfloat16 and their neighbours."""
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16)
    x = nudged(every.view(torch.bfloat16).float()) if dtype == torch.float32 else every.view(dtype)
    # The last thread block is not full, and its blocks are zeros of either sign.
    zeros = torch.zeros(256, dtype=dtype)
    return torch.cat([x, zeros, -zeros])


def mixed_patterns(dtype):
    """A block has both signs, and spans enough binades to reach an element's subnormals."""
    x, zeros = patterns(dtype).split_with_sizes([len(patterns(dtype)) - 512, 512])
    both_signs = x.view(-1, 2, 2**15).mT.reshape(-1)
    return torch.cat([shuffled(both_signs, 16384 if dtype == torch.float16 else 4096), zeros])


def on_the_edge_of_their_draws(count, seed):
    """Fractions v for which v + u is as near to 1 as float32 allows, on either side."""
    words = philox.words_at(torch.arange(3 * count), seed).long() % 2**32
    edges = (1 - words.double() / 2**32).float()
    return (edges.view(torch.int32) + torch.arange(3 * count).int() % 3 - 1).view(torch.float32)


def scales(count):
    """From all of float32's range, with mantissas whose reciprocals round worst."""
    generator = torch.Generator().manual_seed(1)
    mantissas = torch.randint(2**23, (count,), generator=generator)
    mantissas[::4], mantissas[1::8] = 2**23 - 1, 0
    fields = torch.arange(count) * 255 // count
    return (fields << 23 | mantissas).clamp(min=1).int().view(torch.float32)[:, None]
