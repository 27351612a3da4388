"""The GPUs' presets against outside evidence: measured results, and another model."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import qref
from qfast import matmul, quantize, tensor_core

from ..support.helpers import ROOT, assert_same_bits


@pytest.fixture(scope="module")
def measurements():
    """Khattak and Mikaitis's results from real GPUs, which are not part of this repository."""
    named = os.environ.get("QFAST_TENSOR_CORE_VECTORS")
    path = Path(named) if named else next(ROOT.parent.glob("*/tensor-cores/vectors.npz"), None)
    if path is None:
        pytest.skip("QFAST_TENSOR_CORE_VECTORS does not name a file of hardware results")
    arrays = np.load(path)
    names = sorted({key.rpartition(".")[0] for key in arrays})
    return {name: [arrays[f"{name}.{part}"] for part in "abcd"] for name in names}


def test_every_hardware_result(backend, measurements):
    count = 0
    for name, arrays in measurements.items():
        a, b, c, d = map(torch.from_numpy, arrays)
        got = matmul(a[:, None], b[:, :, None], tensor_core(*name.split(".")), c=c[:, None, None])
        assert_same_bits(got.flatten(), d)
        count += len(d)
    assert count == 40_000


def test_qref_gives_the_hardware_results(measurements):
    for name, (a, b, c, d) in measurements.items():
        got = qref.matmul(
            a[:25, None], b[:25, :, None], tensor_core(*name.split(".")), c=c[:25, None, None]
        )
        assert_same_bits(got.ravel(), d[:25])


@pytest.mark.parametrize(
    ("inputs", "instruction", "length"),
    [
        ("float16", "f32.f16.f16", 16),
        ("bfloat16", "f32.bf16.bf16", 16),
        ("tf32", "f32.tf32.tf32", 8),
        ("e4m3", "f32.e4m3.e4m3", 32),
    ],
)
def test_an_independent_model_agrees(inputs, instruction, length):
    peer = pytest.importorskip("mmasim.nv_ptx").WGMMA("Hopper", f"m64n8k{length}.{instruction}")
    random = np.random.default_rng(0)
    a, b, c = (
        torch.from_numpy(
            random.standard_normal(shape) * 2.0 ** random.integers(-16, 4, shape)
        ).float()
        for shape in ((64, length), (length, 8), (64, 8))
    )
    a, b = quantize(a, inputs), quantize(b, inputs)
    expected = peer(a.to(peer.a_type), b.to(peer.b_type), c)
    assert_same_bits(matmul(a, b, tensor_core("h100", inputs), c=c), expected)
