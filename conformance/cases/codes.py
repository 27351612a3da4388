"""The calls that level 1 makes for listed formats, codes and given scales."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import qref
from qref import Fixed, Float, Format, ListedFormat
from qref._formats import STOCHASTIC_MODES, overflow_rules

from ..expected.answers import rounded
from ..expected.intervals import Floats
from ..expected.reference import Integers, stored
from .direct import answered
from .inputs import around, element_points, every_16_bit_input, generator_for, some_codes
from .selection import Selection
from .suite import Case, Suite

Cases = Iterator[tuple[Case, Floats]]

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_DENSE = 2048  # elements
_IN_GROUPS = tuple(map(qref.get_format, ("int4", "uint4", "int8", "e4m3", "e2m1", "nf4")))


def listed_cases(fmt: ListedFormat, selection: Selection) -> Cases:
    """Each value and boundary with its neighbours. They are sampled in a format of over 8 bits,
    and for the stochastic modes, which take several draws each."""
    standard, *others = selection.overflows(fmt)
    for dtype in _DTYPES:
        random = generator_for(selection.seed, fmt, dtype)
        whole = dtype == torch.float32 and fmt.bits <= 8
        x, some, ends = (
            around(np.abs(element_points(fmt, count, random)), dtype, random, noise)
            for count, noise in ((256 if whole else 64, 32), (17, 32), (0, 0))
        )
        for rounding in selection.modes():
            case = Case(x, fmt, rounding, standard, dtype)
            # The other rules differ from the first only at the ends of the range.
            for overflow in others if fmt.has_infinity and dtype.itemsize > 2 else ():
                yield answered(replace(case, x=ends, overflow=overflow, seed=selection.seed))
            if rounding not in STOCHASTIC_MODES:
                yield answered(case)
                continue
            for bits in (3, 32) if dtype == torch.float32 else (32,):
                for noise in around_the_threshold(fmt, some.double().numpy(), bits):
                    yield answered(replace(case, x=some, random_bits=bits, noise=noise))


def indexed_cases(fmt: ListedFormat, selection: Selection) -> Cases:
    """A search in a long table may start from an input's top bits. So each 16-bit pattern is tried,
    and the first and last float32 that begin with it."""
    if not (4 < fmt.bits <= 10 and selection.covers("nearest_even", "standard")):
        return
    firsts = every_16_bit_input()[1].float()
    lasts = (firsts.view(torch.int32) | 0xFFFF).view(torch.float32)
    tensors = [*every_16_bit_input(), torch.cat([firsts, lasts])]
    values = rounded(
        fmt, torch.cat([x.double() for x in tensors]).numpy(), "nearest_even", "standard"
    )
    for x, answers in zip(tensors, np.split(values, [1 << 16, 2 << 16]), strict=True):
        case = Case(x, fmt, "nearest_even", "standard", x.dtype, looked_up=True)
        yield case, stored(answers, fmt, "standard", x.dtype)


def around_the_threshold(
    fmt: ListedFormat, x: Floats, bits: int
) -> Iterator[np.typing.NDArray[np.int64]]:
    """Three draws in a row. The last that goes one way and the first that goes the other are among
    them."""
    points = np.array(fmt._listing.points)
    above = np.searchsorted(points, x, "right")
    near, far = (points[np.clip(index, 0, len(points) - 1)] for index in (above - 1, above))
    if not fmt._listing.draws_upward:
        near, far = np.where(x < 0, far, near), np.where(x < 0, near, far)
    with np.errstate(all="ignore"):
        v = np.clip(np.nan_to_num((x / 2 - near / 2) / (far / 2 - near / 2)), 0, 1)
    first_up = (1 << bits) - np.floor(v * 2**bits).astype(np.int64)
    for below in range(3):
        yield np.clip(first_up - below, 0, (1 << bits) - 1)


def code_cases(suite: Suite, selection: Selection) -> Cases:
    fmt = suite.fmt
    if fmt.bits > 32 or not selection.covers("nearest_even", "standard"):
        return
    codes = torch.from_numpy(some_codes(fmt, suite.seed).astype(np.int64))
    decoding, values = answered(
        Case(codes, fmt, "nearest_even", "standard", torch.float64, via="decode")
    )
    yield decoding, values
    x = torch.from_numpy(values if fmt.has_nan else values[~np.isnan(values)])
    yield answered(replace(decoding, x=x, via="encode"))
    yield answered(replace(decoding, x=x[:64].float(), dtype=torch.bfloat16, via="pack"))


def affine_cases(fmt: Format, selection: Selection) -> Cases:
    """A scale for each row, and for a Fixed a zero point too, on the format's boundaries."""
    # Scaling does not depend on the mode, and meets the overflow rule only at a zero point.
    shifts = isinstance(fmt, Fixed) and fmt.width <= 52
    options = [(mode, "standard") for mode in ("stochastic", "toward_negative")]
    options += [
        ("nearest_even", rule) for rule in (overflow_rules(fmt) if shifts else ["standard"])
    ]
    for rounding, overflow in options:
        if not selection.covers(rounding, overflow):
            continue
        random = generator_for(selection.seed, fmt, rounding, overflow, "affine")
        scale = np.array([[0.25], [random.uniform(0.01, 3)]])
        points = np.append(
            random.choice(element_points(fmt, 4, random), 12), [fmt.max * 2, np.inf, np.nan]
        )
        x = torch.from_numpy(scale * points * random.choice([-1, 1], len(points)))
        zero_point = None
        if shifts:
            zero_point = torch.from_numpy(
                qref.quantize(random.uniform(-0.5, 0.5, (2, 1)) * fmt.max, fmt)
            )
        for dtype in (torch.float32, _DTYPES[random.integers(1, 4)]):
            case = Case(x.to(dtype), fmt, rounding, overflow, dtype, seed=selection.seed)
            yield answered(replace(case, scale=torch.from_numpy(scale), zero_point=zero_point))


def given_block_cases(fmt: Format, selection: Selection) -> Cases:
    """A scale for each block, and for a Fixed a zero point too. A short tensor ends in a short
    block. The commonest formats also get long dense rows, of the same few scales and inputs."""
    if not selection.covers("nearest_even", "standard"):
        return
    random = generator_for(selection.seed, fmt, "given blocks")
    dtype, axis = _DTYPES[random.integers(4)], int(random.integers(-1, 1))
    scales = np.array([[0.25], *random.uniform(0.01, 3, (2, 1))])
    points = random.choice(element_points(fmt, 4, random), 7) * random.choice([-1, 1], 7)
    x, zero_points = scales * np.append(points, fmt.max * 2), None
    if isinstance(fmt, Fixed) and fmt.width <= 52:
        zero_points = np.array([[fmt.min], [fmt.max], [qref.quantize(fmt.max * 0.4, fmt)]])
        x -= scales * zero_points

    def call(x: Floats, rows: Integers, dtype: torch.dtype, axis: int, block: int) -> Case:
        """`rows` says which scale each block of the matrix `x` has."""
        given = {"x": x, "scale": scales[rows, 0]}
        given |= {} if zero_points is None else {"zero_point": zero_points[rows, 0]}
        laid: Any = {name: torch.tensor(a if axis else a.T.copy()) for name, a in given.items()}
        laid["x"] = laid["x"].to(dtype)
        return Case(
            fmt=fmt,
            rounding="nearest_even",
            overflow="standard",
            dtype=dtype,
            axis=axis,
            block=block,
            **laid,
        )

    rows = np.array([[0, 1, 2], [2, 0, 1]])
    case, values = answered(call(x[rows, :4].reshape(2, -1)[:, :-1], rows, dtype, axis, 4))
    yield case, values
    if fmt not in _IN_GROUPS:
        return
    yield replace(case, via="pack"), values
    for dtype, along, block in ((torch.float32, -1, 128), (torch.bfloat16, axis, 32)):
        _, answers = answered(call(x, np.arange(3)[:, None], dtype, -1, x.shape[1]))
        rows = random.integers(0, 3, (16, _DENSE // 8 // block))
        picks = rows.repeat(block, 1), random.integers(0, x.shape[1], (16, _DENSE // 8))
        values = answers[picks]
        yield call(x[picks], rows, dtype, along, block), values if along else values.T


def one_scale_cases(fmt: Format, selection: Selection) -> Cases:
    """A narrow float's boundaries under one scale, in a dense tensor with no NaN or infinity."""
    narrow = isinstance(fmt, Float) and fmt.bits <= 8 and 1 <= fmt.max <= 2**16
    if not (narrow and selection.covers("nearest_even", "standard")):
        return
    random = generator_for(selection.seed, fmt, "one scale")
    scale = torch.tensor(random.uniform(0.01, 0.4), dtype=torch.float32)
    points = np.append(random.choice(element_points(fmt, 16, random), 12), [0, fmt.max * 2])
    for dtype in (torch.float32, torch.bfloat16):
        x = around(points * scale.item(), dtype, random, noise=0)
        x = x[x.abs() < 2**17]
        case, answers = answered(Case(x, fmt, "nearest_even", "standard", dtype, scale=scale))
        order = random.integers(0, len(x), _DENSE)
        yield replace(case, x=x[torch.from_numpy(order)]), answers[order]
