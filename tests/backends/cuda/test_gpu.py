"""What only a real GPU can show. test_backends_agree.py has the rest of its cases."""

import pytest
import torch

import qfast
from qfast._backends.choice import cuda_unavailable

from ...support.helpers import assert_same_bits, normal

pytestmark = pytest.mark.skipif(bool(cuda_unavailable()), reason=cuda_unavailable() or "")

FORMATS = ["e4m3", "nf4", "mxfp4", "nvfp4", "scaled(e4m3,tensor,scale=float32,rule=absmax)"]
FORMATS += ["nvfp4_4over6", "scaled(uint4,tensor,scale=float32,rule=minmax,search=[1,0.7])"]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_device():
    x, scale = normal(64, 300).cuda(), torch.full((300,), 0.1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [qfast.quantize(x, fmt, "stochastic") for fmt in FORMATS]
        results.append(qfast.quantize(x, "uint8", scale=0.1, zero_point=3))
        results.append(qfast.quantize(x, "uint8", scale=scale, zero_point=scale.round()))
        results.append(qfast.quantize(x, "int4", scale=scale[:3], block=100))
        results += [qfast.quantize(x, "nvfp4", tensor_scale=t) for t in (0.1, scale[0])]
        results.append(qfast.pack(x, "nvfp4", check=False).unpack(check=False))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("fmt", FORMATS)
def test_work_follows_the_current_stream(fmt):
    source, x = normal(512, 512).cuda(), torch.zeros(512, 512, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        qfast.quantize(x, fmt)  # loading a kernel may wait for the device
        torch.cuda._sleep(200_000_000)  # any other stream would still see zeros
        got = qfast.quantize(x.copy_(source), fmt).cpu()
    assert_same_bits(got, qfast.quantize(source.cpu(), fmt))


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_graph_draws_afresh_and_as_eager_code_does(fmt):
    x, graph = normal(256, 256).cuda(), torch.cuda.CUDAGraph()
    torch.manual_seed(0)
    eager = [qfast.quantize(x, fmt, "stochastic").cpu() for _ in range(2)]
    with torch.cuda.graph(graph):
        out = qfast.quantize(x, fmt, "stochastic")
    torch.manual_seed(0)
    for expected in eager:
        graph.replay()
        assert_same_bits(out.cpu(), expected)
    assert not torch.equal(*eager)


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for fmt in FORMATS:
        got = qfast.quantize(normal(9, 999).to("cuda:1"), fmt)
        assert (got.device.index, torch.cuda.current_device()) == (1, 0)
        assert_same_bits(got.cpu(), qfast.quantize(normal(9, 999), fmt))


@pytest.mark.parametrize("fmt", ["e2m1", "mxfp4"])
def test_more_than_2_to_the_32_elements(fmt):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    x, tail = (
        torch.zeros(2**32 + 4096, dtype=torch.bfloat16, device="cuda"),
        normal(8192).bfloat16(),
    )
    x[-8192:] = tail
    got = qfast.quantize(x, fmt, "stochastic", seed=1, out=x)[-8192:].cpu()
    assert_same_bits(got, qfast.quantize(tail, fmt, "stochastic", seed=1, offset=2**32 - 4096))


def test_a_bad_scale_on_the_device_gives_nan():
    scale = torch.tensor([1, 0, -1, torch.inf, 1], device="cuda")
    zero_point = torch.tensor([0, 0, 0, 0, 300], device="cuda")
    got = qfast.quantize(torch.ones(5, device="cuda"), "uint8", scale=scale, zero_point=zero_point)
    assert got.isnan().tolist() == [False, True, True, True, True]
    for bad in scale[1:4]:
        assert qfast.quantize(normal(32).cuda(), "nvfp4", tensor_scale=bad).isnan().all()


def test_a_simulated_convolution_does_not_use_tf32():
    """Its result for the identity is its weight, which TF32 does not hold."""
    layer = torch.nn.Conv2d(64, 64, 1, bias=False).cuda()
    with qfast.simulate(layer, qfast.Policy(weight="nvfp4")):
        y = layer(torch.eye(64, device="cuda").view(1, 64, 8, 8))
    assert_same_bits(
        y.view(64, 64).cpu() + 0, qfast.quantize(layer.weight.view(64, 64).cpu(), "nvfp4") + 0
    )


def test_a_table_survives_reduce_overhead():
    fmt, x = qfast.Table([-1.5, -0.25, 0.125, 2]), normal(64, 300)
    compiled = torch.compile(lambda x: qfast.quantize(2 * x, fmt), mode="reduce-overhead")
    for _ in range(4):
        assert_same_bits(compiled(x.cuda()).cpu(), qfast.quantize(2 * x, fmt))
