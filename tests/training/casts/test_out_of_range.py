"""`clip_gradient`, `observe` and dynamic scaling share one definition. qref is its oracle."""

import threading
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qfast
import qref
from qfast import Cast
from qfast._ops.randomness import key_tensor
from qfast._training.casts.clipping import clipped
from qfast._training.casts.gradients import on_gradient, round_gradient
from qfast._training.casts.saturation import overflows
from qfast.nn import Quantizer
from qfast.optim import DynamicScale, QuantizedOptimizer

from ...support.helpers import assert_same_bits, normal

SEED = 5


def near_the_ends(cast, dtype):
    fmt, factors = cast.fmt, torch.cat([torch.linspace(0, 1.5, 49), torch.tensor([1e-9, 9])])
    ends = [(end - (cast.zero_point or 0)) * (cast.scale or 1) for end in (fmt.min, fmt.max)]
    return torch.cat([factors * end for end in (*ends, -1.0, 1.0)]).to(dtype)


def expected_mask(cast, x):
    fmt, x = cast.fmt, x.double().numpy()
    if cast.scale is not None:
        x = (x.astype(np.float32) / np.float32(cast.scale)).astype(np.float64)
    if isinstance(fmt, qfast.Posit | qfast.Table):
        return (x < fmt.min) | (x > fmt.max)
    unbounded = qref.quantize(x, fmt, cast.rounding, overflow="ignore", seed=SEED)
    unbounded += cast.zero_point or 0
    return ~((fmt.min <= unbounded) & (unbounded <= fmt.max))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("fmt", "options"),
    [
        ("e5m2", {}),
        ("e4m3", {"overflow": "nan", "scale": 0.3}),
        ("e2m1", {"overflow": "saturate"}),
        ("int4", {"overflow": "wrap"}),
        ("int16", {"scale": 0.7}),
        ("uint4", {}),
        ("uint4", {"scale": 0.5, "zero_point": 3}),
        ("uint4", {"scale": 0.5, "zero_point": 15}),
        ("posit(5,1)", {}),
        ("table([-4,-2,-1])", {}),
        ("table([1,2,4])", {"scale": 0.5}),
        ("table([-3,1,2])", {}),
    ],
    ids=str,
)
def test_the_definition_is_qrefs(fmt, options, dtype):
    for rounding in qfast.ROUNDING_MODES:
        cast = Cast(fmt, rounding, **options)
        x = near_the_ends(cast, dtype)
        expected = expected_mask(cast, x)
        assert 0 < expected.sum() < len(x)
        assert clipped(cast, x, seed=SEED).tolist() == expected.tolist()
        if rounding not in ("nearest_even", "stochastic"):
            continue
        # A lower loss scale helps only beyond an end that is on the element's side of zero.
        low, high = (end - (cast.zero_point or 0) for end in (cast.fmt.min, cast.fmt.max))
        quotient = x.double().numpy() / (cast.scale or 1)
        helps = ((high > 0) & (quotient > high)) | ((low < 0) & (quotient < low))
        harmless, key = x.where(torch.tensor(~(expected & helps)), 0), key_tensor(None, SEED, "cpu")
        assert not overflows(cast, harmless, key)
        for i in np.flatnonzero(expected & helps)[::3]:
            assert overflows(cast, harmless.where(torch.arange(len(x)) != i, x), key)


@pytest.mark.parametrize("element", ["e2m1", "int4", "posit(4,0)", "table([-1,0.5,2])"])
def test_a_block_is_clipped_past_its_last_value(element):
    fmt, x = qfast.Scaled(element, 4), normal(30, 4)
    top = int(np.floor(np.log2(fmt.max)))
    for row, mask in zip(x.tolist(), clipped(Cast(fmt), x).tolist(), strict=True):
        scale = Fraction(2) ** (int(np.floor(np.log2(max(map(abs, row))))) - top)
        assert mask == [not fmt.min <= Fraction(value) / scale <= fmt.max for value in row]


@pytest.mark.parametrize("fmt", ["e5m2", "posit8"])
def test_a_quotient_that_overflows_is_out_of_range(fmt):
    x = torch.tensor([1e30, 1e-30, torch.nan])
    assert clipped(Cast(fmt, scale=1e-30), x).tolist() == [True, False, False]


@pytest.mark.parametrize("fmt", ["e4m3", "posit8", "nvfp4"])
def test_the_mask_needs_no_values(fmt):
    mask = clipped(Cast(fmt, "stochastic"), torch.empty(2, 16, device="meta"), seed=1)
    assert (mask.is_meta, mask.shape, mask.dtype) == (True, (2, 16), torch.bool)


def dynamic(parameters, initial=1, **options):
    sgd = torch.optim.SGD(parameters, 1)
    return QuantizedOptimizer(sgd, loss_scale=DynamicScale(initial), **options)


@pytest.mark.parametrize("overflow", ["standard", "saturate"])
@pytest.mark.parametrize(
    "place",
    [
        "optimizer",
        "quantizer",
        pytest.param("compiled quantizer", marks=pytest.mark.slow),
        "sparse",
    ],
)
def test_a_step_is_skipped_exactly_when_the_draw_overflows(place, overflow):
    cast = Cast("e5m2", "stochastic", overflow=overflow)

    def weights_after(rounds, loss_scale):
        torch.compiler.reset()
        quantizer = Quantizer(backward=rounds if "quantizer" in place else None)
        if "compiled" in place:
            quantizer.compile(fullgraph=True, backend="aot_eager")
        for seed in range(12):
            torch.manual_seed(seed)
            p = nn.Parameter(torch.zeros(2, 1))
            grad = None if "quantizer" in place else rounds
            optimizer = QuantizedOptimizer(
                torch.optim.SGD([p], 1), grad=grad, loss_scale=loss_scale
            )
            y = nn.functional.embedding(torch.tensor([1]), quantizer(p), sparse=place == "sparse")
            optimizer.scale((y * 60000).sum()).backward()
            optimizer.step()
            yield p[1].item(), optimizer.skipped_steps

    draws = [weight for weight, _ in weights_after(Cast("e5m2", "stochastic"), None)]
    assert set(draws) == {-57344, -torch.inf}
    expected = [(0, 1) if weight == -torch.inf else (weight, 0) for weight in draws]
    assert list(weights_after(cast, DynamicScale(1))) == expected


@pytest.mark.parametrize(
    ("cast", "gradient", "skips"),
    [
        ("mxfp4", 7.9, 0),
        ("nvfp4", 1e30, 0),
        ("scaled(e2m1,2,scale=e4m3)", 1000, 0),
        ("scaled(e2m1,2,scale=e4m3)", 2100, 1),  # its largest scale is 256
        ("uint4", -3, 0),
        (Cast("e4m3", "toward_zero"), 479, 0),
        (Cast("e4m3", "toward_positive"), 449, 1),
        (Cast("e4m3", overflow="ignore"), 1e6, 0),
        ("e4m3", torch.inf, 1),
    ],
    ids=str,
)
def test_the_scale_falls_only_where_that_helps(cast, gradient, skips):
    for quantizer, grad in ((Quantizer(backward=cast), None), (Quantizer(), cast)):
        p = nn.Parameter(torch.zeros(1, 2))
        optimizer = dynamic([p], grad=grad)
        optimizer.scale(quantizer(p).sum() * gradient).backward()
        optimizer.step()
        assert optimizer.skipped_steps == skips


def gradient_of_1000(function):
    x = torch.ones(1, requires_grad=True)
    function(x).backward(torch.tensor([1000.0]))
    return x.grad.item()


def nested(function, depth):
    for _ in range(depth):
        function = lambda x, inner=function: checkpoint(inner, x, use_reentrant=True)  # noqa: E731
    return function


def saturating(kind):
    quantizer = Quantizer(backward="e4m3")
    if kind == "compiled function":
        change = partial(round_gradient, Cast("e4m3", "stochastic"))
        quantizer = lambda x: on_gradient(x, change, copies=True)  # noqa: E731
    if "compiled" in kind:
        torch.compiler.reset()
        return torch.compile(quantizer, fullgraph=True, backend="aot_eager")
    # Past a depth of 60, autograd hands a nested pass to another thread.
    return nested(quantizer, {"plain": 0, "nested": 2, "deep": 64}[kind])


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "nested",
        "deep",
        pytest.param("compiled", marks=pytest.mark.slow),
        pytest.param("compiled function", marks=pytest.mark.slow),
    ],
)
def test_only_the_scaled_pass_is_watched(kind):
    function, p, elsewhere = saturating(kind), nn.Parameter(torch.ones(1)), []

    def in_another_thread(_):
        thread = threading.Thread(target=lambda: elsewhere.append(gradient_of_1000(function)))
        thread.start()
        thread.join()

    y = function(p)
    y.register_hook(in_another_thread)
    dynamic([p], 1000).scale(y.sum()).backward()
    assert p.grad.isnan()
    assert [*elsewhere, gradient_of_1000(function)] == [448, 448]


def test_a_pass_that_fails_is_watched_no_longer():
    p, quantizer = nn.Parameter(torch.ones(1)), Quantizer(backward="e4m3")
    y, optimizer = quantizer(p), dynamic([p], 1000)
    failing = y.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.scale(y.sum()).backward(retain_graph=True)
    failing.remove()
    (1000 * y.sum()).backward()
    assert p.grad.item() == 448


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_a_loss_may_be_scaled_inside_compiled_code():
    torch.compiler.reset()
    p, quantizer = nn.Parameter(torch.ones(1)), Quantizer(backward="e4m3")
    for loss_scale, expected in ((DynamicScale(512), [1, 0, -1]), (256, [0, -1, -2])):
        optimizer = QuantizedOptimizer(torch.optim.SGD([p], 1), loss_scale=loss_scale)

        @torch.compile(backend="aot_eager", fullgraph=loss_scale == 256)
        def scaled_loss(optimizer=optimizer):
            return optimizer.scale(quantizer(p).sum())

        p.data.fill_(1)
        for weight in expected:
            p.grad = None
            scaled_loss().backward()
            optimizer.step()
            assert p.item() == weight


def test_watching_changes_no_draw():
    cast, results = Cast("e4m3", "stochastic"), []
    for loss_scale in (4, DynamicScale(4)):
        torch.manual_seed(0)
        p = nn.Parameter(normal(2, 64))
        optimizer = QuantizedOptimizer(torch.optim.SGD([p], 1), grad=cast, loss_scale=loss_scale)
        y = Quantizer(backward=Cast("mxfp4", "stochastic"))(Quantizer(backward=cast)(p) * 1.1)
        optimizer.scale(y.square().sum()).backward()
        optimizer.step()
        results.append(torch.cat([p.flatten(), torch.rand(1)]))
    assert_same_bits(*results)
