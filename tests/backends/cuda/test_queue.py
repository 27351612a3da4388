"""What the CUDA backend queues, and where, as the emulator sees it."""

import sys

import pytest
import torch

import qfast
from qfast._backends.call import Extras
from qfast._backends.prepare import prepare

from ...support.helpers import assert_same_bits, normal
from . import emulation

# test_emulation.py runs these in a process of their own.
__test__ = bool(emulation.MODULE)

FORMATS = ["e4m3", "nf4", "mxfp4", "nvfp4", "scaled(nf4,tensor)"]
FORMATS += ["scaled(uint4,tensor,scale=float32,rule=minmax,search=[1,0.7])"]


@pytest.fixture(autouse=True)
def _back_to_the_usual_stream():
    stream = emulation.state.stream
    yield
    emulation.use_stream(stream)


@pytest.mark.parametrize("fmt", FORMATS)
def test_all_work_goes_to_the_current_stream(fmt):
    x = normal(130, 130)
    for stream in range(20):
        emulation.use_stream(stream << 40)
        with qfast.use_backend("cuda"):
            got = qfast.pack(x, fmt).unpack() if stream < 2 else qfast.quantize(x[:2], fmt)
        assert_same_bits(got, qfast.quantize(x[: len(got)], fmt))


def test_an_error_is_an_exception_and_the_next_call_works():
    with qfast.use_backend("cuda"):
        emulation.state.stream += 1
        with pytest.raises(RuntimeError, match="CUDA error in qfast: invalid stream"):
            qfast.quantize(normal(9), "e4m3")
        emulation.state.stream -= 1
        assert qfast.quantize(torch.tensor(4.25), "e4m3") == 4


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_replay_reads_the_new_key_and_input(fmt, monkeypatch):
    x, out, key = normal(130, 130), torch.zeros(130, 130), torch.tensor(0)
    with qfast.use_backend("cuda"):
        call = prepare(fmt, "stochastic", "standard", 32, x.dtype, x.dtype)
    # As torch does, keep what is allocated during a capture for as long as the graph.
    pool, allocate = [], call._bytes
    monkeypatch.setattr(call, "_bytes", lambda count: pool.append(allocate(count)) or pool[-1])
    with emulation.capturing():
        call.round(x, x.dtype, Extras(key), out)
    assert not out.any()
    for seed in (5, 6):
        key.fill_(seed)
        x /= 3
        for buffer in pool:
            buffer.fill_(0x55)
        emulation.controls.replay()
        assert_same_bits(out, qfast.quantize(x, fmt, "stochastic", seed=seed))


def test_a_table_is_not_kept_from_a_graphs_first_run(monkeypatch):
    """That run is no capture, but its memory is the graph's, and is used again afterwards."""
    x, fmt, pool = normal(40), qfast.Table([-1, 0.25, 0.75]), []
    with qfast.use_backend("cuda"):
        call = prepare(fmt, "nearest_even", "standard", 32, x.dtype, x.dtype)
    with monkeypatch.context() as patch:
        allocate = call._bytes
        patch.setitem(sys.modules, "torch._inductor.cudagraph_trees", None)
        patch.setattr(call, "_bytes", lambda count: pool.append(allocate(count)) or pool[-1])
        call.round(x, x.dtype, Extras())
    pool[0].fill_(0x55)
    assert_same_bits(call.round(x, x.dtype, Extras()), qfast.quantize(x, fmt))


@pytest.mark.parametrize(("start", "end", "offset"), [(1, 65, 0), (0, 63, 0), (0, 64, 2)])
def test_parts_of_a_vector_or_of_a_counter_are_left_to_other_kernels(start, end, offset):
    x, options = normal(65)[start:end], {"seed": 1, "offset": offset}
    expected = qfast.quantize(x, "e4m3", "stochastic", **options)
    with (
        pytest.raises(AssertionError, match="Dense"),
        qfast.use_backend("cuda"),
        emulation.launching("Lean"),
    ):
        got = qfast.quantize(x, "e4m3", "stochastic", **options)
    assert_same_bits(got, expected)


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_4over6"])
def test_a_given_tensor_scale_spares_a_pass(fmt):
    with (
        pytest.raises(AssertionError, match="Lean"),
        qfast.use_backend("cuda"),
        emulation.launching("RunAmax"),
    ):
        qfast.quantize(normal(64), fmt, tensor_scale=0.01)


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_4over6", "nvfp4_torchao"])
def test_a_tensor_scale_that_could_not_be_refused_gives_nan(fmt):
    x, extras = normal(3, 32), Extras(tensor_scale=torch.tensor(torch.nan))
    x[1] = 0
    with qfast.use_backend("cuda"):
        call = prepare(fmt, "nearest_even", "standard", 32, x.dtype, x.dtype)
    for view in (x, x[:, 1:]):
        assert call.round(view, x.dtype, extras).isnan().all()


def test_offsets_past_32_bits():
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # only two of its pages are touched
    x = memory.as_strided((2, 64), (2**31, 1)).copy_(normal(2, 64))
    expected = qfast.quantize(x, "mxfp4")
    with qfast.use_backend("cuda"):
        assert_same_bits(qfast.quantize(x, "mxfp4", out=x), expected)


def test_too_many_dimensions_are_refused():
    x = torch.zeros(60).as_strided([2] * 26, [1] * 26)
    with qfast.use_backend("cuda"), pytest.raises(ValueError, match="25 dimensions"):
        qfast.quantize(x, "e4m3")
