"""The short ways to the kernel: autograd with no operator, scales as numbers, and kept layouts."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import qfast

from ..support.helpers import DTYPES, assert_same_bits, normal, reference

CALLS = [
    ("e4m3", "nearest_even", {}),
    ("e2m1", "stochastic", {"seed": 5, "offset": 3}),
    ("e2m1", "stochastic", {"noise": torch.arange(80).view(2, 40), "random_bits": 4}),
    ("mxfp4", "nearest_even", {"axis": 0}),
    ("nvfp4", "stochastic", {"seed": 1, "dtype": torch.float64}),
    ("uint4", "toward_zero", {"scale": 0.3, "zero_point": 2}),
    ("int4", "nearest_even", {"scale": torch.tensor([[0.3], [0.7]])}),
]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def went_directly(y):
    return y.grad_fn.name() == "DirectStraightThroughBackward"


@pytest.mark.parametrize(("fmt", "rounding", "options"), CALLS)
def test_a_tensor_that_needs_a_gradient_has_the_same_bits(fmt, rounding, options):
    x, weights = normal(2, 40).requires_grad_(), normal(2, 40, seed=1)
    y = qfast.quantize(x, fmt, rounding, **options)
    assert went_directly(y)
    assert_same_bits(y, reference(x, fmt, rounding, **options))
    (first,) = torch.autograd.grad((y * y * weights).sum(), x, create_graph=True)
    assert_same_bits(first, (2 * y * weights).float())
    assert_same_bits(torch.autograd.grad(first.sum(), x)[0], 2 * weights)


@pytest.mark.parametrize("mode", [Operators, Functions])
def test_a_mode_still_sees_the_operator_and_the_same_key_is_drawn(mode):
    x, results = normal(200).requires_grad_(), []
    for watcher in (torch.enable_grad(), mode()):
        torch.manual_seed(4)
        with watcher:
            y = qfast.quantize(x, "int4", "stochastic", scale=0.3)
        results.append(torch.cat([y, torch.rand(1)]))
    assert torch.ops.qfast.quantize.default in watcher.seen
    assert_same_bits(*results)


def test_each_thread_draws_the_keys_of_its_own_generator():
    x = normal(40)

    def results(seed):
        generator = torch.Generator().manual_seed(seed)
        for step in range(200):
            # A thread's first call must leave nothing behind that only this mode can use.
            with torch.inference_mode(step == 0):
                y = qfast.quantize(x, "e2m1", "stochastic", generator=generator)
            yield y

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(list, map(results, range(4))))
    for seed, each in enumerate(found):
        generator = torch.Generator().manual_seed(seed)
        keys = torch.randint(-(2**63), 2**63 - 1, (200,), generator=generator).tolist()
        expected = [qfast.quantize(x, "e2m1", "stochastic", seed=key % 2**64) for key in keys]
        assert_same_bits(torch.stack(each), torch.stack(expected))


@pytest.mark.parametrize("name", ["x", "noise", "out"])
def test_a_subclass_among_the_operands_sees_the_call(name):
    class Marked(torch.Tensor):
        pass

    x, noise = normal(9), torch.arange(9) << 28
    operands = {"x": x, "noise": noise, "out": torch.empty(9)}
    operands[name] = operands[name].as_subclass(Marked)
    if name != "out":
        del operands["out"]
    y = qfast.quantize(fmt="uint4", rounding="stochastic", scale=0.3, zero_point=8, **operands)
    assert type(y) is Marked
    expected = reference(x, "uint4", "stochastic", scale=0.3, zero_point=8, noise=noise)
    assert_same_bits(y, expected)


def test_only_a_learned_scale_saves_tensors_and_takes_the_operator():
    x, scale, saved = normal(9).requires_grad_(), torch.tensor(0.5), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert went_directly(qfast.quantize(x, "int4", scale=scale))
        assert not saved
        assert not went_directly(qfast.quantize(x, "int4", scale=scale.requires_grad_()))
    assert saved
    with torch.no_grad():
        assert_same_bits(qfast.quantize(x, "int4", scale=scale), reference(x, "int4", scale=0.5))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_with_gradients_off(mode):
    x = normal(9).requires_grad_()
    with mode():
        assert not qfast.quantize(x, "e2m1", scale=0.5).requires_grad


def test_an_out_that_had_a_history_loses_it():
    leaf = normal(9).requires_grad_()
    out = 2 * leaf
    qfast.quantize(normal(9, seed=1), "e2m1", out=out).sum().backward()
    assert not leaf.grad.any()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_mode_and_checkpoints():
    x = normal(50).requires_grad_()
    with (
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match=r"StraightThrough.*nan"),
    ):
        qfast.quantize(x, "e2m1").backward(torch.full((50,), math.nan))

    def squared(x):
        y = qfast.quantize(x, "int4", "stochastic")
        return y, y.square().sum()

    y, loss = checkpoint(squared, x, use_reentrant=False)
    assert_same_bits(torch.autograd.grad(loss, x)[0], 2 * y)


# Each end of float32's normal range from both sides, numbers that float32 rounds, and other types.
SCALES = [2.0**-126, 2.0**-126 * (1 - 2**-30), 1e-44, 2.0**127, 3.4e38, 0.1, 1 + 2**-24, 3]
SCALES += [2**60 + 2**36 + 1, Fraction(1, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fmt", "zero_point"),
    [("e4m3", None), ("posit(20,4)", None), ("nf4", None), ("uint8", 3), ("fixed(40,4)", -2.0625)],
)
def test_a_scale_that_is_a_number_equals_qref(backend, dtype, fmt, zero_point):
    for scale in SCALES if backend != "portable" else SCALES[4:7]:
        x = (normal(3, 7).double() * float(scale)).to(dtype)
        expected = reference(x, fmt, scale=float(scale), zero_point=zero_point)
        assert_same_bits(qfast.quantize(x, fmt, scale=scale, zero_point=zero_point), expected)
        assert_same_bits(qfast.quantize(x.T, fmt, scale=scale, zero_point=zero_point), expected.T)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("scale", bad) for bad in (0, -0.0, -1, math.nan, math.inf, 1e-46, 3.5e38)),
        *(("zero_point", bad) for bad in (0.5, 256, -1, 2**100, 1e300, math.nan, -math.inf)),
    ],
)
def test_a_bad_number_gets_the_error_of_a_bad_tensor(name, bad, tracked):
    x, messages, state = normal(4).requires_grad_(tracked), [], torch.get_rng_state()
    for value in (bad, torch.tensor(float(bad), dtype=torch.float64)):
        with pytest.raises(ValueError, match=f"{name} must be") as raised:
            qfast.quantize(x, "uint8", "stochastic", **{name: value})
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_truth_value_is_no_number_and_an_axis_is_still_checked():
    for name in ("scale", "zero_point", "axis"):
        with pytest.raises(TypeError, match=name):
            qfast.quantize(normal(2, 2), "uint8", **{name: True})
    for axis in (2, -3):
        with pytest.raises(ValueError, match="axis"):
            qfast.quantize(normal(2, 2), "mxfp4", axis=axis)
    for axis in (0, -1):
        with pytest.raises(ValueError, match="2 dimensions"):
            qfast.quantize(normal(4), "scaled(e2m1,(2,2))", axis=axis)


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_a_kept_layout_serves_only_its_own_shape_strides_axis_and_scale(rounding):
    """Each call differs from another in one of those alone, and all are made twice."""
    memory = normal(200) * 2.0 ** (torch.arange(200) % 7)
    layouts = [((6, 6), (6, 1)), ((6, 6), (1, 6)), ((6, 6), (12, 2)), ((6, 6), (0, 1))]
    layouts += [((5, 6), (6, 1)), ((0, 6), (6, 1))]
    calls = [("scaled(e2m1,4)", {"axis": axis}) for axis in (0, 1)]
    calls += [("e2m1", {"scale": scale}) for scale in (0.3, memory[:6].abs(), memory[:1].abs())]
    for (shape, strides), (fmt, options) in itertools.product(layouts, calls):
        x = memory.as_strided(shape, strides)
        expected = reference(x, fmt, rounding, seed=2, **options)
        for out in (None, torch.empty(shape), torch.empty(shape[::-1]).T) * 2:
            assert_same_bits(qfast.quantize(x, fmt, rounding, seed=2, out=out, **options), expected)


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    x = normal(4).requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        assert qfast.quantize(x, "e4m3").requires_grad is (x * 2).requires_grad is False
