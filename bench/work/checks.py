"""Holds a sample of a row's result against qref."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import qfast
import qref
from qfast._ops.randomness import key_tensor
from qfast.conformance.expected.reference import same_bits
from qref._core.exact import exact
from qref._formats import STOCHASTIC_MODES
from qref._matrix.accumulate import accumulate
from qref._rounding.modes import Draw
from qref._rounding.philox import seeded_draws

from .calls import SEED, Agreement

Check = Callable[[Any], Agreement]

_SAMPLED, _SAMPLED_SUMS = 128, 4


def _sample(count: int, size: int = _SAMPLED) -> list[int]:
    """Row-major indices, with both ends."""
    return [0, count - 1, *np.random.default_rng(SEED).integers(0, count, size - 2).tolist()]


def _at(x: Any, indices: list[int]) -> Any:
    places = np.unravel_index(indices, x.shape)
    if isinstance(x, np.ndarray):
        return x[places].astype(np.float64)
    return x[tuple(map(torch.from_numpy, places))].detach().cpu().double().numpy()


def _key(device: torch.device) -> int:
    """The one that a stochastic call draws first."""
    torch.manual_seed(SEED)
    return int(key_tensor(None, None, device)) % 2**64


def rounded(x: Tensor, spec: str, rounding: str = "nearest_even", **options: Any) -> Check:
    """The result is `quantize`'s. With rounding="either", it is one of the two neighbours."""

    def check(result: Any) -> Agreement:
        indices = _sample(x.numel())
        got = _at(result.reshape(x.shape), indices)
        if rounding != "either":
            return same_bits(_expected(x, indices, spec, rounding, **options), got)
        down, up = (
            _expected(x, indices, spec, f"toward_{way}", **options)
            for way in ("negative", "positive")
        )
        return (got == down) | (got == up)

    return check


def computed(op: str, operands: list[Tensor], spec: str) -> Check:
    """The sample is qref's. A peer's faults may be rare, so every element must be qfast's too."""

    def check(result: Any) -> Agreement:
        got = result.double().numpy() if isinstance(result, Tensor) else np.asarray(result)
        same = same_bits(getattr(qfast, op)(*operands, spec).double().numpy(), got)
        indices = _sample(len(same))
        expected = getattr(qref, op)(*(_at(x, indices) for x in operands), spec)
        same[indices] &= same_bits(expected, got[indices])
        return same

    return check


def wholly_rounded(x: Tensor, spec: str) -> Check:
    """For a peer, whose faults may be rare: the sample is qref's, and every element is qfast's."""

    def check(result: Any) -> Agreement:
        got = torch.from_numpy(result.astype(float)) if isinstance(result, np.ndarray) else result
        got, expected = got.reshape(x.shape), qfast.quantize(x, spec)
        same = ((got == expected) & (got.signbit() == expected.signbit())).flatten().cpu().numpy()
        same[_sample(x.numel())] &= rounded(x, spec)(result)
        return same

    return check


def _expected(
    x: Tensor, indices: list[int], spec: str, rounding: str, axis: int = -1, **options: Any
) -> Any:
    fmt, values = qfast.get_format(spec), _at(x, indices)
    options = {"dtype": x.dtype} | options
    noise = np.zeros(len(indices), np.int64)
    if rounding in STOCHASTIC_MODES:
        key = _key(x.device)
        noise = np.array([next(seeded_draws(key, index, 32)) for index in indices])
    precision = np.float64 if x.dtype == torch.float64 else np.float32
    if not isinstance(fmt, qfast.Scaled):
        if (length := options.pop("block", None)) is not None:
            places = list(np.unravel_index(indices, x.shape))
            places[axis] //= length
            for name in options.keys() & {"scale", "zero_point"}:
                options[name] = options[name].cpu().numpy()[tuple(places)]
        return qref.quantize(
            values.astype(precision), fmt, rounding, noise=noise, **options
        ).astype(np.float64)

    if isinstance(fmt._rule, qref.ScaleRule) or fmt._rule._has_zero_point or fmt.search:
        return _by_whole_blocks(x, indices, fmt, rounding, axis, noise, options)

    # An element's result depends only on its block's amax and the tensor's, so a pair stands in.
    lengths, largest = fmt._block_shape(x.shape, axis), float(x.abs().max())
    pairs = [(largest, largest)]
    for value, *place in zip(values, *np.unravel_index(indices, x.shape), strict=True):
        block = tuple(slice(i - i % n, i - i % n + n) for i, n in zip(place, lengths, strict=True))
        pairs.append((value, largest if fmt.block == "tensor" else float(x[block].abs().max())))
    small = qfast.Scaled(fmt.element, 2, scale=fmt.scale, rule=fmt.rule)
    noises = np.append(0, noise)[:, None].repeat(2, 1)
    results = qref.quantize(np.array(pairs, precision), small, rounding, noise=noises, **options)
    return results[1:, 0].astype(np.float64)


def _by_whole_blocks(
    x: Tensor,
    indices: list[int],
    fmt: qfast.Scaled,
    rounding: str,
    axis: int,
    noise: Any,
    options: Any,
) -> Any:
    """For a rule that may look at more than amax."""
    lengths, results = fmt._block_shape(x.shape, axis), []
    by_rows = qfast.Scaled(fmt.element, "axis", scale=fmt.scale, rule=fmt.rule, search=fmt.search)
    precision, largest = torch.promote_types(x.dtype, torch.float32), float(x.abs().max())
    for draw, *place in zip(noise, *np.unravel_index(indices, x.shape), strict=True):
        sides = list(zip(place, lengths, strict=True))
        block = x[tuple(slice(i - i % n, i - i % n + n) for i, n in sides)].cpu().to(precision)
        rows = block.numpy().reshape(1, -1)
        if fmt._rule._has_tensor_scale:  # a second block stands in for the rest of the tensor
            rows = np.concatenate([rows, np.full_like(rows, largest)])
        rounded = qref.quantize(rows, by_rows, rounding, noise=np.full(rows.shape, draw), **options)
        results.append(rounded[0].reshape(block.shape)[tuple(i % n for i, n in sides)])
    return np.array(results, np.float64)


def encoded(x: Tensor, spec: str) -> Check:
    indices = _sample(x.numel())
    return lambda codes: qref.encode(_at(x, indices), spec) == _at(codes, indices)


def values_of(spec: str) -> Check:
    """The result is finite, not all zero, and in the format."""

    def check(result: Tensor) -> Agreement:
        got = _at(result, _sample(result.numel()))
        return same_bits(qref.quantize(got, spec), got) & np.isfinite(got) & got.any()

    return check


def multiplied(a: Any, b: Any, accumulator: Any) -> Check:
    """The operands are both tensors, or both packed."""

    def check(result: Tensor) -> Agreement:
        indices = _sample(result.numel(), _SAMPLED_SUMS)
        expected = [_sum(a, b, index, accumulator) for index in indices]
        return same_bits(np.array(expected), _at(result, indices))

    return check


def _packed_line(x: qfast.Packed, line: Any) -> qref.Packed:
    assert x.scales is not None
    whole = None if x.tensor_scale is None else float(x.tensor_scale)
    codes, scales = (part.cpu().numpy()[line] for part in (x.codes(), x.scales))
    return qref.Packed(codes, scales, whole, format=x.format)


def _sum(a: Any, b: Any, index: int, accumulator: Any) -> float:
    i, j = divmod(index, b.shape[1])
    if isinstance(a, qfast.Packed):
        return float(qref.matmul(_packed_line(a, i), _packed_line(b, np.s_[:, j]), accumulator))
    row, column = a[i].tolist(), b[:, j].tolist()
    if accumulator.rounding not in STOCHASTIC_MODES:
        return float(qref.matmul(row, column, accumulator))
    key, count = _key(a.device), len(a) * b.shape[1]
    pairs = [(exact(x), exact(y)) for x, y in zip(row, column, strict=True)]

    def draw(number: int) -> Draw:
        return Draw(next(seeded_draws(key, number * count + index, 32)))

    return float(accumulate(pairs, None, accumulator, draw))
