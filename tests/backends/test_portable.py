"""What the portable backend promises beyond the right bits, and when it is chosen."""

import os
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qfast
from qfast import _torch
from qfast._backends import choice
from qfast._backends.portable import arithmetic, boxes
from qfast._ops import affine, quantize
from qfast._plan.dtypes import FLOAT32, FLOAT64

from ..support.helpers import assert_same_bits, normal, run_python

GPU = torch.device("cuda", 0)


def test_this_run_has_the_compiled_kernels():
    if not os.environ.get("CI") and choice.missing_reason:
        pytest.skip(choice.missing_reason)
    backend, reason = choice.choose(choice.CPU)
    assert reason is None
    assert backend != "portable"


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=lambda dtype: dtype.name)
def test_integer_arithmetic_equals_the_processors(dtype):
    random, integers = np.random.default_rng(0), f"int{dtype.bits}"
    edges = [
        0,
        1,
        2,
        3,
        (1 << dtype.man_bits) - 1,
        1 << dtype.man_bits,
        dtype.bias << dtype.man_bits,
    ]
    edges += [edges[-1] + 1, edges[-1] - 1, dtype.infinity - 1, dtype.infinity, dtype.nan]
    edges = np.array(edges + [edge - dtype.sign for edge in edges], integers)
    x, y = random.integers(-dtype.sign, dtype.sign, (2, 60_000), integers)
    y[::2] = x[::2] + random.integers(-8 << dtype.man_bits, 8 << dtype.man_bits, 30_000, integers)
    # Few bits make ties, and small magnitudes make subnormals.
    x[::3], y[::3] = x[::3] & -1 << dtype.man_bits // 2, y[::3] & -1 << dtype.man_bits // 2
    x[::5] >>= dtype.exp_bits
    x, y = np.append(x, edges.repeat(len(edges))), np.append(y, np.tile(edges, len(edges)))
    soft = arithmetic.Arithmetic(dtype, dtype)
    for ours, theirs in (
        (soft.mul, np.multiply),
        (soft.div, np.divide),
        (lambda a, b: arithmetic.add(a, b, dtype), np.add),
        (lambda a, b: arithmetic.sub(a, b, dtype), np.subtract),
    ):
        with np.errstate(all="ignore"):
            expected = theirs(x.view(dtype.name), y.view(dtype.name))
        assert_same_bits(
            ours(torch.from_numpy(x), torch.from_numpy(y)).numpy().view(dtype.name), expected
        )


class DtypesOnMeta(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.seen |= {tensor.dtype for tensor in tensors if tensor.is_meta}
        return result


@pytest.mark.parametrize(
    ("fmt", "given"),
    [
        *((fmt, False) for fmt in ("e4m3", "posit(12,4)", "float(9,1)", "nf4", "mxfp4", "nvfp4")),
        ("scaled(e8m0,channel,scale=float32,rule=absmax)", False),
        ("fixed(30,2)", True),
    ],
)
def test_a_device_needs_no_float64_and_is_never_read(fmt, given, monkeypatch):
    """Meta tensors stand in for the device. They have no values, so any read would raise."""
    monkeypatch.setattr(_torch, "_OTHER_KEYS", _torch._OTHER_KEYS & ~_torch._key_bits("Meta"))
    monkeypatch.setattr(quantize, "unobserved", lambda: True)
    x = torch.empty(3, 32, dtype=torch.bfloat16, device="meta")
    options = [{"scale": 0.5, "zero_point": 3}, {"scale": x[0], "zero_point": x[0].int()}]
    with DtypesOnMeta() as watch:
        for option in options if given else [{}]:
            assert qfast.quantize(x, fmt, "stochastic", **option).is_meta
            assert qfast.pack(x, fmt, check=False, **option).unpack(check=False).is_meta
    assert torch.int64 in watch.seen
    assert torch.float64 not in watch.seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("spec", ["int8", "fixed(6,-2)", "fixed(5,1,symmetric=true)"])
def test_a_zero_point_is_judged_alike_without_reading_it(spec, dtype):
    fmt, candidates = qfast.get_format(spec), torch.arange(-140, 140, 0.25).to(dtype)
    assert affine._is_value(candidates, fmt).tolist() == np.isin(candidates, fmt.values()).tolist()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_extra_memory_is_bounded(tmp_path):
    code = """
        import re, torch, qfast
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        x = torch.ones(4096, 4096)
        qfast.quantize(x[:2], "mxfp4")
        before = peak()
        for view, fmt in ((x.t(), "e4m3"), (x, "mxfp4"), (x[:, 1:], "scaled(e4m3,tensor)")):
            qfast.quantize(view, fmt, out=view)
        print((peak() - before) // 1024)
    """
    assert int(run_python(code, tmp_path, QFAST_BACKEND="portable")) < 32  # half of the tensor


@pytest.mark.parametrize("lengths", [(1, 1, 1), (1, 4, 1), (3, 1, 16), (7, 9, 50)])
def test_boxes_cover_each_element_once(lengths):
    counts = torch.zeros(7, 9, 50)
    for box in boxes.cut(boxes.whole(counts.shape), lengths, (2, 0, 1), 100):
        assert counts[box].numel() <= max(100, np.prod(lengths))
        boxes.by_blocks(counts, box, lengths).add_(1)
    assert (counts == 1).all()


def test_a_gpu_with_no_kernels_warns_once_with_the_cure(monkeypatch):
    monkeypatch.setattr(choice, "cuda_missing_reason", lambda: None)
    monkeypatch.setattr(choice._cuda, "unusable_reason", lambda device: "an old driver")
    monkeypatch.setattr(choice, "_unusable", choice._unusable.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", None)
    choice._warn_once.cache_clear()
    with pytest.warns(qfast.FallbackWarning, match="an old driver.* Install qfast again") as caught:
        assert [choice.backend_for(GPU, "scalar") for _ in range(2)] == ["portable"] * 2
    assert len(caught) == 1
    monkeypatch.setattr(choice._cuda, "unusable_reason", lambda device: None)
    assert [choice.backend_for(GPU, name) for name in ("scalar", "portable")] == [
        "cuda",
        "portable",
    ]


def test_other_devices_get_it_without_a_warning(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with warnings.catch_warnings(action="error"):
        assert {choice.backend_for(device) for device in (GPU, torch.device("mps"))} == {"portable"}


def test_a_generator_of_another_device_is_refused():
    with pytest.raises(ValueError, match="generator is on cpu, but the input is on cuda:0"):
        quantize.check_sources(torch.Generator(), None, 0, None, GPU)


def test_a_packed_tensor_moves():
    packed = qfast.pack(normal(4, 32), "uint8", scale=0.1, zero_point=torch.arange(32))
    assert_same_bits(packed.to("cpu").unpack(), packed.unpack())
    with pytest.raises(ValueError, match="zero_point is on meta"):
        qfast.Packed(**vars(packed) | {"zero_point": packed.zero_point.to("meta")})
