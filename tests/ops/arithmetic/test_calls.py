"""Shapes, dtypes, numbers, gradients, transforms and refusals."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import qfast
import qref

from ...support.helpers import DTYPES, assert_same_bits, normal
from .test_results import ARITY, BACKENDS

EXACT = {"fma": lambda a, b, c: a * b + c}


def by_qref(op, operands, *arguments, **options):
    arrays = [x.detach().double().numpy() if torch.is_tensor(x) else x for x in operands]
    return getattr(qref, op)(*arrays, *arguments, **options)


def positive(op, *shape, dtype=torch.float32):
    return [normal(*shape, dtype=dtype, seed=i).abs() + 0.25 for i in range(ARITY[op])]


@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_operands_broadcast_in_any_layout_and_dtype(rounding):
    a = normal(5, 4, 3).permute(2, 1, 0)
    cases = [
        (a, normal(4, 1, dtype=torch.bfloat16), normal(10, dtype=torch.float16)[::2]),
        (normal(3, 1, 1, dtype=torch.float64), a, 0.1),
        (-3, normal(1, 5).expand(4, 5), normal(3, 1, 1)),
        (torch.tensor(1.3), torch.tensor(0.7, dtype=torch.float16), 2**70),
        (normal(0, 3), normal(3), 1.0),
    ]
    for operands in cases:
        expected = by_qref("fma", operands, "posit8", rounding, seed=5, offset=7)
        for backend in BACKENDS:
            with qfast.use_backend(backend):
                assert_same_bits(
                    qfast.fma(*operands, "posit8", rounding, seed=5, offset=7), expected
                )
    assert qfast.add(1, a, "e4m3").stride() == a.stride()


def test_threads_and_chunks_change_nothing():
    a, b = normal(300, 257), normal(257, seed=1)
    for op, operands in (("div", (a, b)), ("mul", (a.T, 0.75)), ("tanh", (a,))):
        for rounding in ("toward_zero", "stochastic"):
            call = partial(getattr(qfast, op), *operands, "float16", rounding, seed=1)
            with qfast.use_backend("portable"):
                expected = call()
            assert_same_bits(call(), expected)


def test_flushing_subnormals_changes_nothing():
    a = torch.tensor([3e-39, -1e-44, 1e-20, 1.0])
    expected = {op: by_qref(op, [a] * n, "bfloat16", "to_odd") for op, n in ARITY.items()}
    for backend in BACKENDS:
        torch.set_flush_denormal(True)
        try:
            with qfast.use_backend(backend):
                got = {
                    op: getattr(qfast, op)(*[a] * n, "bfloat16", "to_odd")
                    for op, n in ARITY.items()
                }
        finally:
            torch.set_flush_denormal(False)
        for op in ARITY:
            assert_same_bits(got[op], expected[op])


def test_the_result_has_a_dtype_that_holds_the_operands():
    for first in DTYPES:
        for second in DTYPES:
            a, b = normal(20, dtype=first), normal(20, dtype=second, seed=1)
            result, dtype = qfast.mul(a, b, "posit16"), torch.promote_types(first, second)
            assert result.dtype == dtype
            exact = by_qref("mul", (a, b), "posit16")
            assert_same_bits(result, qref.quantize(exact, "posit16", dtype=dtype))


def test_numbers_are_taken_exactly():
    x = torch.tensor([1 + 2.0**-11])
    assert qfast.add(x, 1e-300, "float16").item() == 1 + 2.0**-10
    assert qfast.div(1, 3, "float64") == 1 / 3
    assert qfast.sqrt(2, "float64") == math.sqrt(2)
    assert type(qfast.exp(np.float32(1), "e4m3")) is np.float32
    assert qfast.sub(np.arange(3.0), 0.4, "int8").tolist() == [0, 1, 2]


def test_out_may_be_an_operand():
    a, b = normal(9), normal(9, seed=1)
    expected = qfast.mul(a, b, "e5m2")
    assert qfast.mul(a, b, "e5m2", out=a) is a
    assert_same_bits(a, expected)
    leaf = normal(9).requires_grad_()
    x = leaf.clone()
    qfast.mul(x, x, "e5m2", out=x).sum().backward()
    assert_same_bits(leaf.grad, 2 * leaf)


def test_a_generator_is_drawn_from_once_a_call_is_checked():
    x, generator = normal(200), torch.Generator().manual_seed(3)
    state = generator.get_state()
    with pytest.raises(ValueError, match="unscaled"):
        qfast.exp(x, "mxfp4", "stochastic", generator=generator)
    assert torch.equal(state, generator.get_state())
    first, second = (qfast.mul(x, 1, "e4m3", "stochastic", generator=generator) for _ in "12")
    assert not torch.equal(first, second)
    generator.set_state(state)
    assert_same_bits(first, qfast.quantize(x, "e4m3", "stochastic", generator=generator))


@pytest.mark.parametrize("op", ARITY)
def test_derivatives_are_those_of_the_exact_operation(op):
    operands = positive(op, 3, 4, dtype=torch.float64)
    operands[-1] = operands[-1][0]
    rounded, exact = lambda *x: getattr(qfast, op)(*x, "e4m3"), EXACT.get(op) or getattr(torch, op)
    which = tuple(range(len(operands)))
    expected = torch.func.jacrev(exact, which)(*operands)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(rounded, which)(*operands), expected)
    leaves = [x.requires_grad_() for x in operands]
    got, wanted = (torch.autograd.grad(f(*leaves).sum(), leaves) for f in (rounded, exact))
    torch.testing.assert_close(got, wanted)


def test_a_number_does_not_widen_a_gradient():
    x = normal(4, dtype=torch.float16).requires_grad_()
    qfast.div(0.1, qfast.mul(x, 0.3, "float16"), "float16").sum().backward()
    torch.testing.assert_close(x.grad, -0.1 / 0.3 / x.detach() ** 2, rtol=0.01, atol=0)


@pytest.mark.parametrize("rounding", ["to_odd", "stochastic"])
def test_vmap_gives_each_sample_its_own_result(rounding):
    a, b = normal(5, 3), normal(2, 5, seed=1)

    def function(x):
        return qfast.fma(x, b, 0.3, "e4m3", rounding, seed=2)

    assert_same_bits(torch.vmap(function, 1)(a), torch.stack([function(x) for x in a.T]))

    def with_noise(noise):
        return qfast.mul(b, 0.3, "e4m3", rounding, noise=noise, random_bits=2)

    noise = torch.arange(30).view(3, 2, 5)
    assert_same_bits(torch.vmap(with_noise)(noise), torch.stack(list(map(with_noise, noise))))


def test_the_operator_follows_torch_s_rules():
    a, b = normal(3, 1).requires_grad_(), normal(4)
    options = ("e4m3", "nearest_even", "standard", 32, torch.float32, None, 0, None)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        torch.ops.qfast.arithmetic, (a, b, None, "div", *options), test_utils=checks
    )
    result = qfast.fma(a.to("meta"), b.to("meta"), 0.1, "posit8", "stochastic")
    assert (result.shape, result.device.type, result.dtype) == ((3, 4), "meta", torch.float32)


@pytest.mark.slow
def test_a_compiled_function_has_the_same_bits():
    def function(a, b, step):
        y = qfast.fma(a, step, b, "float32", "stochastic", seed=1)
        return qfast.tanh(qfast.div(3, y, qfast.Posit(16, 1)), torch.bfloat16)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for size, step in ((5, 0.1), (7, 0.3), (9, 0.7)):
        a, b = normal(size, 40).requires_grad_(), normal(40)
        got, expected = compiled(a, b, step), function(a, b, step)
        assert_same_bits(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a) for y in (got, expected)))


X = torch.ones(3)


@pytest.mark.parametrize(
    ("operands", "options", "error", "message"),
    [
        ((X, torch.ones(2)), {}, ValueError, "do not broadcast"),
        ((X, X.int()), {}, TypeError, "dtype must be float16"),
        ((X, X.numpy()), {}, TypeError, "arrays cannot be mixed"),
        ((X, X.to_sparse()), {}, TypeError, "strided"),
        ((X, X.to("meta")), {}, ValueError, "one operand is on cpu"),
        ((X, 2**53 + 1), {}, ValueError, "float64 holds"),
        ((np.ma.masked_equal([1.0], 1), 1), {}, ValueError, "masked"),
        ((X, X), {"noise": X.int()[:2]}, ValueError, "noise has shape"),
        ((X, X), {"out": torch.ones(4)}, ValueError, "out has shape"),
        ((X, X), {"dtype": torch.int32}, TypeError, "dtype must be float16"),
        ((X, X), {"flags": True}, TypeError, "flags"),
        ((X, X), {"fmt": "nvfp4"}, ValueError, "unscaled"),
        ((X, X), {"fmt": "fixed(8,1039)"}, ValueError, r"steps below 2\^-1038"),
        ((X, X), {"fmt": "table([0.1,0.2])"}, ValueError, "over 52 significant bits"),
        ((X, X), {"fmt": qfast.Table([0, 2.0**1022])}, ValueError, r"reach 2\^1022"),
        ((X, 2**88), {"fmt": "int8", "overflow": "wrap"}, ValueError, r"below 2\^88"),
        ((X, 2**53), {"fmt": "int8", "overflow": "ignore"}, ValueError, r"below 2\^53"),
    ],
)
def test_bad_input_is_refused_by_name(operands, options, error, message):
    for backend in BACKENDS:
        with qfast.use_backend(backend), pytest.raises(error, match=message):
            qfast.mul(*operands, **{"fmt": "e4m3"} | options)


def test_results_up_to_the_limits_are_given():
    a, b = np.array([2.0**31 - 1, 2.0**44 - 1, -(2.0**40) - 0.5]), np.array([2.0**44 - 3])
    for backend in BACKENDS:
        with qfast.use_backend(backend):
            for fmt in ("int32", "fixed(53,0,signed=false)"):
                wrapped = qfast.mul(a, b, fmt, overflow="wrap")
                assert_same_bits(wrapped, qref.mul(a, b, fmt, overflow="wrap"))
            assert qfast.div(2.0**-1038, 1.9, "fixed(8,1038)") == 2.0**-1038
