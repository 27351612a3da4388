"""Rounds by qref and by each backend, which must all agree."""

import numpy as np
import torch

import qfast
import qref

from .helpers import COMPILED, assert_same_bits


def rounded(x, fmt, rounding="nearest_even", dtype=np.float64, **options):
    x = np.array(x, dtype)
    if "noise" in options:
        options["noise"] = np.broadcast_to(options["noise"], x.shape).copy()
    expected = qref.quantize(x, fmt, rounding, **options)
    for backend in (*COMPILED, "portable"):
        with qfast.use_backend(backend):
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)
    return expected


def coded(x, fmt, rounding="nearest_even", **options):
    x = torch.tensor(x, dtype=torch.float64)
    expected = qref.encode(x.numpy(), fmt, rounding, **options)
    for backend in (*COMPILED, "portable"):
        with qfast.use_backend(backend):
            codes = qfast.encode(x, fmt, rounding, **options)
            assert codes.tolist() == expected.tolist()
            assert_same_bits(qfast.decode(codes, fmt, torch.float64), qref.decode(expected, fmt))
    return expected.tolist()
