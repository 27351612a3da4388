"""An `arithmetic` block among the rest of torch, and what its coverage claims."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import qfast
from qfast import Cast, Policy, arithmetic

from ...support.helpers import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ONE = torch.ones(())
THIRDS = {"e4m3": 0.34375, "e5m2": 0.3125, None: float(np.float32(1 / 3))}


def third():
    return (ONE / 3).item()


def left_out(block):
    return {each.function: each.reason for each in block.coverage().left_out}


def test_views_and_copies_keep_their_memory_and_values():
    array = normal(4, 4).numpy()
    before = array.copy()
    with arithmetic("e4m3") as block:
        x = torch.from_numpy(array)
        for view in (x.T, x.view(-1), x.detach(), torch.as_tensor(array), x.unsafe_chunk(2)[0]):
            assert view.data_ptr() == x.data_ptr()
        copy = torch.cat([x.T.clone().double().T[[0, 1, 2, 3]]])
        column = x[:, 1]
        column *= 3
        assert torch.add(x[:, 2], x[:, 2], out=x[:, 2]).data_ptr() == x[:, 2].data_ptr()
        assert (x.T + 1).stride() == (1, 4)
    assert_same_bits(copy, before)
    before[:, 1:3] = qfast.quantize(before[:, 1:3].astype(float) * [3, 2], "e4m3")
    assert_same_bits(array, before)
    assert (block.coverage().once, block.coverage().at_end) == ({"mul": 1, "add": 2}, {})


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: x.add_(ONE.expand(3)),
        lambda x: x.add_(ONE.expand(2, 2)),
        lambda x: x.expand(2, 2).mul_(2),
        lambda x: torch.sum(x, 3, out=x),
        lambda x: torch.mm(x, x, out=x),
        lambda x: x.long().div_(2),
        lambda x: x @ x.double(),
    ],
)
def test_a_bad_call_gets_torchs_error_and_writes_nothing(bad):
    x = normal(2)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        bad(x)
    with arithmetic("e4m3") as block, pytest.raises(expected.type) as got:
        bad(x)
    assert str(got.value) == str(expected.value)
    assert torch.equal(x, normal(2))
    assert not block.coverage().once


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (("mxfp8",), ValueError, "no scale and no block format"),
        ((Cast("int8", scale=0.5),), ValueError, "no scale"),
        ((Cast("int8", scale=qfast.Static()),), ValueError, "no scale"),
        ((Cast("e4m3", dtype=torch.float16),), ValueError, "takes no dtype"),
        ((None,), TypeError, "needs a format"),
        (("e4m3", 3), TypeError, "accumulator"),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        arithmetic(*arguments)


def test_a_format_that_cannot_sum_asks_for_an_accumulator():
    table, x = qfast.Table([0, 1, 2, 5]), torch.ones(2)
    with arithmetic(table):
        assert (x + 2 * x)[0] == 2
        with pytest.raises(ValueError, match="Give accumulator="):
            torch.sum(torch.ones(2, 4), 1, out=x)
    assert x.tolist() == [1, 1]
    with arithmetic(table, "float32"):
        assert torch.ones(4).sum() == 5


def test_the_innermost_block_rounds_and_an_exception_ends_it():
    outer, inner = arithmetic("e5m2"), arithmetic("e4m3")

    def fail():
        with inner:
            assert third() == THIRDS["e4m3"]
            with outer:
                assert third() == THIRDS["e5m2"]
            raise KeyError

    with outer:
        with pytest.raises(KeyError):
            fail()
        assert third() == THIRDS["e5m2"]
    assert third() == THIRDS[None]
    assert (outer.coverage().once, inner.coverage().once) == ({"div": 2}, {"div": 1})


def test_a_block_belongs_to_its_thread():
    shared, barrier = arithmetic("e4m3"), threading.Barrier(3, timeout=30)

    def run(block):
        with block:
            barrier.wait()
            result = third()
            barrier.wait()
        return result, third()

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [shared, shared, arithmetic("e5m2")]))
        with shared:
            assert pool.submit(third).result() == THIRDS[None]
    assert results == [(THIRDS[fmt], THIRDS[None]) for fmt in ("e4m3", "e4m3", "e5m2")]
    assert shared.coverage().once == {"div": 2}


def test_a_backward_pass_is_rounded_if_it_runs_in_the_block():
    a, b = (normal(32, seed=seed).half().numpy() for seed in (0, 1))
    x, y = (torch.from_numpy(each).float().requires_grad_() for each in (a, b))
    with arithmetic("float16"):
        z = (x * y * x).sum()
        (inside,) = torch.autograd.grad(z, x, retain_graph=True)
    assert_same_bits(inside, a * b + a * b)
    z.backward()
    assert_same_bits(x.grad, torch.from_numpy(a * b).float() + (x * y).detach())


def test_an_optimizer_is_rounded():
    a, g = (normal(32, seed=seed).half().numpy() for seed in (0, 1))
    for foreach in (False, True):
        p = nn.Parameter(torch.from_numpy(a).float())
        p.grad, optimizer = torch.from_numpy(g).float(), torch.optim.SGD([p], 0.1, foreach=foreach)
        with arithmetic("float16"):
            optimizer.step()
        assert_same_bits(p, (a - float(np.float16(0.1)) * g.astype(float)).astype(np.float16))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizers_count_of_steps_is_not_rounded(options):
    p, own = nn.Parameter(torch.zeros(())), torch.zeros(())
    p.grad, optimizer = ONE.clone(), torch.optim.Adam([p], **options)
    with arithmetic("e4m3") as block:
        for _ in range(20):
            optimizer.step(lambda: own.add_(1))
    assert (optimizer.state[p]["step"], own) == (20, 16)
    assert "steps" in left_out(block)["add"]


def test_transforms():
    def function(x):
        return 3 / x + x * x

    x = qfast.quantize(normal(4, 8), "bfloat16")
    with arithmetic("bfloat16"):
        expected = function(x)
        assert_same_bits(torch.vmap(function)(x), expected)
        assert_same_bits(torch.func.grad(lambda x: (x * x).sum())(x), 2 * x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            assert_same_bits(forward_ad.unpack_dual(function(dual)).primal, expected)
            assert_same_bits(forward_ad.unpack_dual(dual * dual).tangent, 2 * x)
    assert_same_bits(expected, 3 * torch.ones(()).bfloat16() / x.bfloat16() + x.bfloat16() ** 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_as_it_first_ran(reentrant):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    gradients = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        x = normal(4, 8).requires_grad_()
        with arithmetic(Cast("e4m3", "stochastic")):
            torch.manual_seed(0)
            y = run(model, x)
        y.backward(torch.ones(4, 8))
        gradients.append(x.grad)
    assert_same_bits(*gradients)


@pytest.mark.parametrize("start", [lambda m: qfast.simulate(m, Policy("e5m2")), qfast.observe])
def test_a_simulated_or_observed_model_is_refused(start):
    class Enters(nn.Linear):
        def forward(self, x):
            with arithmetic("e4m3"):
                return super().forward(x)

    layer, x = nn.Linear(2, 2), normal(2)
    with start(layer):
        expected = layer(x)
        with arithmetic("e4m3"), pytest.raises(RuntimeError, match="inside an arithmetic block"):
            layer(x)
        assert torch.equal(layer(x), expected)
    with pytest.raises(RuntimeError, match="inside a simulated"), start(layer := Enters(2, 2)):
        layer(x)
    assert third() == THIRDS[None]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_runs_uncompiled_in_a_block_and_compiled_after_it():
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    warm, cold = (
        torch.compile(f, backend=backend, fullgraph=True)
        for f in (lambda x: x / 3, lambda x: x / 3)
    )
    warm(ONE)
    with arithmetic("e4m3"):
        assert warm(ONE).item() == cold(ONE).item() == THIRDS["e4m3"]
    assert len(runs) == 1
    assert warm(ONE).item() == cold(ONE).item() == THIRDS[None]
    assert len(runs) == 3

    def enters(x):
        with arithmetic("e4m3"):
            return x / 3

    with pytest.raises(RuntimeError, match="arithmetic cannot be entered inside compiled code"):
        torch.compile(enters, backend="eager")(ONE)
    assert third() == THIRDS[None]


def test_qfasts_own_functions_are_left_as_they_are():
    x, minmax = normal(4, 32), qfast.Scaled("uint4", 16, scale="float16", rule="minmax")
    functions = [
        lambda: qfast.quantize(x, "nvfp4"),
        lambda: qfast.pack(x, minmax).unpack(),
        lambda: qfast.matmul(x, x.T, qfast.Accumulator("float16")),
        lambda: qfast.div(x, 3, "float16"),
        lambda: qfast.nn.Quantizer(Cast("int8", scale=qfast.Delayed(2)))(x),
    ]
    with arithmetic("e2m1") as block:
        results = [function() for function in functions]
    for y, function in zip(results, functions, strict=True):
        assert_same_bits(y, function())
    assert not (block.coverage().once)
    assert not (block.coverage().at_end)
    assert "qfast::quantize" in left_out(block)


def test_what_is_not_rounded_is_listed():
    x = normal(4, 4)
    z, sparse, meta = torch.complex(x, x), x.to_sparse(), x.to("meta")
    with arithmetic("e4m3") as block:
        results = [z * 3, (sparse + sparse).to_dense(), x.numpy(), x.tolist(), float(x[0, 0])]
        assert (meta + 1).is_meta
    assert torch.equal(results[0], z * 3)
    assert set(left_out(block)) == {"mul", "add", "numpy", "tolist", "float"}
    assert not (block.coverage().once)
    assert not (block.coverage().at_end)
    assert "not a dense and real" in str(block.coverage())


def test_a_dtype_that_loses_a_result_is_not_claimed():
    with arithmetic("posit32") as block:
        assert ONE + 1 == 2
        with pytest.warns(UserWarning, match="float32, which does not hold .* Use float64"):
            assert third() == THIRDS[None]
        wide = ONE.double() / 3
        wide.half()
    assert wide.item() == qfast.quantize(ONE.double() / 3, "posit32").item()
    assert block.coverage().once == {"add": 1, "div": 1}
    assert set(left_out(block)) == {"div", "to_copy", "item"}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("full", lambda x: torch.full((1,), 1e-60, dtype=x.dtype)),
        ("clamp", lambda x: x.clamp(min=1e-60)),
        ("masked_fill", lambda x: x.masked_fill(x == 0, 1e-60)),
        ("lt", lambda x: x < 1e-60),
        ("setitem", lambda x: (x.__setitem__(0, 1e-60), x)[1]),
    ],
)
def test_a_dtype_that_loses_a_number_is_not_claimed(name, function):
    x = torch.zeros(1)
    with arithmetic("takum16") as block:
        assert function(x.double()).any()
        assert not left_out(block)
        with pytest.warns(UserWarning, match="its number was rounded again, to float32"):
            function(x)
    assert list(left_out(block)) == [name]


def test_parameters_can_be_copied():
    layer = nn.Linear(2, 2)
    with arithmetic("e4m3"):
        assert torch.equal(copy.deepcopy(layer).weight, layer.weight)


def test_a_trace_and_an_operator_on_functions_are_refused():
    with arithmetic("e4m3"):
        with pytest.raises(RuntimeError, match="cannot record arithmetic"):
            torch.jit.trace(lambda x: x / 3, ONE)
        with pytest.raises(ValueError, match="cannot see inside cond"):
            torch.ops.higher_order.cond(ONE > 0, torch.sin, torch.cos, (ONE,))


def test_a_subclass_is_rounded_through_its_parts():
    x = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(1, 2)], layout=torch.jagged)
    with arithmetic("e4m3"):
        assert (x / 3).values().unique().tolist() == [THIRDS["e4m3"]]
