import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import qfast

from ..support.helpers import DTYPES, assert_same_bits, normal


def e2m1(x):
    return qfast.quantize(x, "e2m1")


@pytest.mark.parametrize(
    ("x", "rounding", "key", "noise", "dtype"),
    [
        (normal(3, 5), "nearest_even", None, None, torch.float32),
        (normal(3, 5).t(), "stochastic", torch.tensor(-5), None, torch.float32),
        (normal(4, dtype=torch.float64), "stochastic_b", None, torch.arange(4), torch.bfloat16),
        (normal(), "to_odd", None, None, torch.float32),
        (normal(0, 2), "toward_zero", None, None, torch.float32),
    ],
)
def test_opcheck(x, rounding, key, noise, dtype):
    arguments = (
        x.requires_grad_(),
        "e4m3",
        rounding,
        "standard",
        8,
        key,
        3,
        noise,
        dtype,
        -1,
        None,
        None,
    )
    results = torch.library.opcheck(torch.ops.qfast.quantize.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_is_straight_through_even_where_clipped(dtype):
    x = torch.tensor([0.3, 100.0, -1e-4], dtype=dtype, requires_grad=True)
    qfast.quantize(x, "e2m1", dtype=torch.float32).backward(torch.tensor([2.0, 3.0, 4.0]))
    assert x.grad.dtype == dtype
    assert x.grad.tolist() == [2, 3, 4]


def test_derivatives_by_every_route():
    x = normal(6)
    cube = lambda x: e2m1(x).pow(3).sum()  # noqa: E731
    assert_same_bits(torch.func.grad(cube)(x), 3 * e2m1(x) ** 2)
    assert torch.equal(torch.autograd.functional.hessian(cube, x), torch.diag(6 * e2m1(x)))
    assert_same_bits(torch.func.jvp(e2m1, (x,), (2 * x,))[1], 2 * x)
    with forward_ad.dual_level():
        assert_same_bits(
            forward_ad.unpack_dual(e2m1(forward_ad.make_dual(x, 2 * x))).tangent, 2 * x
        )


def test_in_place_keeps_the_graph():
    leaf = normal(6).requires_grad_()
    x = 3 * leaf
    qfast.quantize(x, "e2m1", out=x).sum().backward()
    assert_same_bits(x, e2m1(3 * leaf))
    assert leaf.grad.tolist() == [3] * 6


def test_autograd_notices_a_write_to_a_saved_tensor():
    weight = torch.nn.Parameter(normal(6))
    loss = weight.square().sum()
    with torch.no_grad():
        qfast.quantize(weight, "e2m1", out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_vmap_equals_a_loop():
    x, noise = normal(40, 3), torch.arange(120).view(3, 40)
    assert_same_bits(torch.vmap(e2m1, in_dims=1, out_dims=1)(x), e2m1(x))

    def seeded(x):
        return qfast.quantize(x, "e2m1", "stochastic", seed=1)

    def given(noise):
        return qfast.quantize(x[:, 0], "e2m1", "stochastic", noise=noise, random_bits=4)

    assert_same_bits(torch.vmap(seeded, in_dims=1)(x), torch.stack([*map(seeded, x.t())]))
    assert_same_bits(torch.vmap(given)(noise), torch.stack([*map(given, noise)]))


@pytest.mark.parametrize(("randomness", "equal"), [("same", True), ("different", False)])
def test_vmap_randomness(randomness, equal):
    rows = torch.vmap(lambda x: qfast.quantize(x, "int4", "stochastic"), randomness=randomness)
    assert torch.equal(*rows(normal(200).expand(2, 200))) == equal


class Rounder(torch.nn.Module):
    def forward(self, x):
        seeded = qfast.quantize(x, POSIT, "stochastic", seed=3)
        others = [qfast.quantize(x, fmt) for fmt in (torch.float8_e5m2, TILES, TABLE)]
        return e2m1(x) + seeded + sum(others) + qfast.quantize(x, "int4", scale=0.3, zero_point=1)


POSIT = qfast.Posit(5, 1)
TABLE = qfast.Table([-1, 0.5, 2], thresholds=[0, 1])
TILES = qfast.Scaled(qfast.Table([-1, 0, 1]), (2, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: make_fx(module)(x),
        torch.jit.trace,
    ],
    ids=["compile", "export", "make_fx", "trace"],
)
def test_a_captured_graph_keeps_the_rounding(capture):
    x = normal(5, 6, seed=1)
    assert_same_bits(capture(Rounder(), normal(5, 6))(x), Rounder()(x))


def test_meta_tensors_and_inference_mode():
    got = qfast.quantize(torch.empty(2, 3, device="meta"), "e4m3", "stochastic", dtype=torch.half)
    assert (got.shape, got.dtype, got.device.type) == ((2, 3), torch.half, "meta")
    with torch.inference_mode():
        x = normal(9)
        assert_same_bits(qfast.quantize(x, "e2m1", out=x), e2m1(normal(9)))
