import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import qfast
import qref

ROOT = Path(__file__).parents[2]
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPILED = [name for name in qfast.backends() if name not in ("cuda", "portable")]
DETERMINISTIC = qref.ROUNDING_MODES[:7]
STOCHASTIC = qref.ROUNDING_MODES[7:]


def as_float64(x):
    if isinstance(x, torch.Tensor):
        return x.detach().double().numpy()
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def assert_same_bits(got, expected):
    """Equal shapes and bits. Every NaN counts as one."""
    got, expected = as_float64(got), as_float64(expected)
    assert got.shape == expected.shape
    same = (got.view(np.int64) == expected.view(np.int64)) | (np.isnan(got) & np.isnan(expected))
    assert same.all(), (
        f"got {got[~same][:5]}, expected {expected[~same][:5]} at {np.argwhere(~same)[:5]}"
    )


def reference(x, fmt, rounding="nearest_even", **options):
    """qref's result for a tensor."""
    options.setdefault("dtype", x.dtype)
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    return qref.quantize(x.numpy(), fmt, rounding, **options)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run_python(code, cwd, **environment):
    """Runs code in a new process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
