"""The GPUs' presets against outside evidence: measured results, and another model."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import qref
from qfast import matmul, quantize, tensor_core

from ..support.helpers import ROOT, assert_same_bits


@pytest.fixture(scope="module", params=[None, "mma.sync"])
def measurements(request):
    """Khattak and Mikaitis's results from real GPUs, which are not part of this repository."""
    named = os.environ.get("QFAST_TENSOR_CORE_VECTORS")
    path = Path(named) if named else next(ROOT.parent.glob("*/tensor-cores/vectors.npz"), None)
    if path is None:
        pytest.skip("QFAST_TENSOR_CORE_VECTORS does not name a file of hardware results")
    if request.param and not (path := path.with_name("mma-sync.npz")).exists():
        pytest.skip(f"there is no {path}")
    arrays = np.load(path)
    names = sorted({key.rpartition(".")[0] for key in arrays})
    assert len(names) == (8 if request.param else 40)
    return [
        (
            tensor_core(*name.split("."), instruction=request.param),
            *(arrays[f"{name}.{part}"] for part in "abcd"),
        )
        for name in names
    ]


def test_every_hardware_result(backend, measurements):
    for unit, *arrays in measurements:
        a, b, c, d = map(torch.from_numpy, arrays)
        assert len(d) == 1000
        assert_same_bits(matmul(a[:, None], b[:, :, None], unit, c=c[:, None, None]).flatten(), d)


def test_qref_gives_the_hardware_results(measurements):
    for unit, *arrays in measurements:
        a, b, c, d = (array[:25] for array in arrays)
        assert_same_bits(
            qref.matmul(a[:, None], b[:, :, None], unit, c=c[:, None, None]).ravel(), d
        )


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
