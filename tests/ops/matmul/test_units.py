"""The matrix units' kernels, and packed operands."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast import Accumulator, TensorCore, matmul, pack, quantize, tensor_core
from qfast._backends import cpu
from qfast._ops.matmul.operator import describe
from qfast._ops.matmul.scaled import scaled_product

from ...support.helpers import COMPILED, assert_same_bits, normal
from .hard_products import KINDS, UNITS, by_qref, hard_product


@pytest.mark.parametrize("how", UNITS, ids=str)
def test_hard_products_equal_qref(how):
    for kind in KINDS:
        a, b, c = hard_product(how, kind, (2,), how.block + 3, (3,))
        c = None if kind == "spread" else c
        expected = by_qref(a, b, how, c)
        for backend in qfast.backends():
            with qfast.use_backend(backend):
                assert_same_bits(matmul(a, b, how, c=c), expected)


def p(exponent):
    return 2.0**exponent


MI100, MI250, MI300, X86 = (
    tensor_core(name, "bfloat16") for name in ("mi100", "mi250", "mi300", "avx512_bf16")
)
H100 = tensor_core("h100", "bfloat16")


@pytest.mark.parametrize(
    ("how", "a", "b", "c", "expected"),
    [
        (H100, [p(127)], [1], p(127), np.inf),
        (H100, [p(127), p(103)], [1, 1], p(127) - p(104), p(128) - p(104)),
        (H100, [-p(-100)], [p(-100)], -0.0, 0.0),
        (H100, [p(-70), p(-80)], [p(-70), -p(-79)], 0, p(-140)),  # the floor drops the second
        (tensor_core("h100", "float16", "float16"), [p(-12), p(-24)], [p(-13), p(-24)], 0, 0.0),
        (TensorCore("float16", 2, 1), [np.inf, 1], [1, 1], 1, np.inf),
        # A float64 would lose the last product, and leave a tie.
        (MI100, [p(-24), p(-100)], [1, p(-100)], 1, 1 + p(-23)),
        (MI100, [p(-24), -p(-100)], [3, p(-100)], 1, 1 + p(-23)),
        (MI100, [p(100), -p(100)], [p(100), p(100)], p(-149), p(-149)),
        (MI100, [-0.0], [1], -0.0, 0.0),
        (MI100, [-p(-100)], [p(-100)], 0, -0.0),
        (MI250, [p(100), -p(100)], [p(28), p(28)], 0, np.nan),
        (MI250, [p(-130)], [p(100)], p(-127), 0.0),
        (MI250, [p(-126)], [1], -p(-126) - p(-149), -0.0),
        (MI300, [1.5 * p(64), -p(64)], [1.5 * p(63), p(63)], 0, np.inf),
        (MI300, [p(-24)], [1 + p(-7)], 1, 1 + p(-23)),
        (MI300, [p(-24), p(-32)], [1, 1], 1, 1.0),  # the total keeps 31 bits, which tie
        (MI300, [p(-75), p(-79)], [p(-75), p(-79)], 0, 0.0),  # and so does a subnormal one
        (MI300, [p(-75), p(-79)], [p(-75), p(-78)], 0, p(-149)),
        (MI300, [1], [1], -p(-100), 1 - p(-24)),
        # A result is tiny only if it is so once rounded.
        (X86, [-p(-75)], [p(-76)], p(-126), p(-126)),
        (X86, [-p(-75)], [p(-76) * (1 + p(-7))], p(-126), 0.0),
        (X86, [p(64)], [p(64)], -p(127), p(127)),
        (X86, [p(-24), -1], [1, 1], 1, p(-24)),
    ],
)
def test_edges(how, a, b, c, expected):
    a, b, c = (torch.tensor(x, dtype=torch.float64) for x in (a, b, c))
    assert_same_bits(by_qref(a, b, how, c), expected)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(matmul(a, b, how, c=c), expected)


@pytest.mark.parametrize("how", [H100, MI100, MI250, X86, tensor_core("b200", "nvfp4")], ids=str)
def test_panels_threads_and_flush_to_zero_change_nothing(how):
    a, b, c = hard_product(how, "tiny", (2, 1, 35), 19, (2, 67))
    with qfast.use_backend("portable"):
        expected = matmul(a, b, how, c=c)
    threads = torch.get_num_threads()
    try:
        for backend in COMPILED:
            for count in (1, 3):
                torch.set_num_threads(count)
                torch.set_flush_denormal(count == 1)
                with qfast.use_backend(backend):
                    got = matmul(a, b, how, c=c)
                torch.set_flush_denormal(False)
                assert_same_bits(got, expected)
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)


def test_a_long_product_returns_to_python_between_panels(monkeypatch, compiled_backend):
    a, b = normal(9, 64, 8, dtype=torch.bfloat16), normal(8, 128, dtype=torch.bfloat16)
    expected, kernel, calls = matmul(a, b, MI300), cpu.native.matmul, []
    monkeypatch.setattr(cpu, "_PRODUCTS_AT_A_TIME", 200)
    monkeypatch.setattr(cpu.native, "matmul", lambda *all: calls.append(all[-1]) or kernel(*all))
    assert_same_bits(matmul(a, b, MI300), expected)
    assert sum(calls) == 9 * cpu.native.panel_count(64, 128)
    assert max(calls) <= torch.get_num_threads()


@pytest.mark.parametrize("fmt", ["mxfp6_e3m2", "nvfp4", "nvfp4_4over6"])
@pytest.mark.parametrize(
    "shapes", [((40,), (40,)), ((2, 1, 40), (40,)), ((40,), (2, 40, 1)), ((2, 0), (0, 1))], ids=str
)
def test_what_pack_gives(fmt, shapes):
    a, b, how = normal(*shapes[0]), normal(*shapes[1], seed=1), tensor_core("b200")
    axis, c = max(b.ndim - 2, 0), torch.tensor(0.3, requires_grad=True)
    got = matmul(pack(a, fmt), pack(b, fmt, axis=axis), how, c=c)
    theirs = qref.pack(a.numpy(), fmt), qref.pack(b.numpy(), fmt, axis=axis)
    assert_same_bits(got.detach(), qref.matmul(*theirs, how, c=c.item()))
    assert torch.autograd.grad(got.sum(), c)[0] == got.numel()


@pytest.mark.parametrize(
    ("fmt", "how"), [("e4m3", tensor_core("h100", "e4m3")), ("posit32", Accumulator("float64"))]
)
def test_a_packed_operand_with_no_scales_is_its_values(fmt, how):
    a, b = normal(3, 9, dtype=torch.float64), quantize(normal(9, 2), fmt).requires_grad_()
    got = matmul(pack(a, fmt), b, how)
    assert_same_bits(got.detach(), matmul(quantize(a, fmt), b, how).detach())
    expected = quantize(a, fmt).sum(0)[:, None].expand(9, 2).float()
    assert torch.allclose(torch.autograd.grad(got.sum(), b)[0], expected)


X, B200, CODES = torch.ones(64, 64), tensor_core("b200", "mxfp4"), torch.full((64, 2), 127).byte()
A, B = pack(X, "mxfp4"), pack(X, "mxfp4", axis=0)


def with_scales(a_scales, b_scales, how=B200):
    return scaled_product(X, X, a_scales, b_scales, describe(how, "", ""), torch.float32)


@pytest.mark.slow
def test_the_scaled_operator_compiles():
    c, whole = X[0].clone().requires_grad_(), torch.tensor(0.5)
    arguments = (X, X, CODES, CODES.T, whole, None, c, str(B200), torch.float32)
    results = torch.library.opcheck(torch.ops.qfast.scaled_matmul.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: matmul(A, A, B200), "the blocks of b run along axis 1, and the sum along axis 0"),
        (lambda: matmul(B, B, B200), "the blocks of a run along axis 0"),
        (lambda: matmul(X, X, B200), "a must be packed"),
        (lambda: matmul(A, X, B200), "b must be packed"),
        (lambda: matmul(A, pack(X, "nvfp4", axis=0), B200), "b is packed in nvfp4"),
        (lambda: matmul(A, B, tensor_core("h100")), "h100 does not multiply mxfp4"),
        (lambda: matmul(A, B, tensor_core("b200", "e2m1")), "a is packed in mxfp4"),
        (lambda: matmul(A, B, Accumulator("float32")), "an Accumulator takes no scales"),
        (lambda: matmul(pack(X, "bfloat16", scale=2.0), X, H100), "a given scale"),
        (lambda: matmul(A, pack(X[:32], "mxfp4", axis=0), B200), "lengths to sum over differ"),
        (lambda: matmul(qref.pack([1], "mxfp4"), B, B200), "use qfast.pack"),
        (lambda: matmul(A, B, B200, c=A), "c must be a strided tensor"),
        (
            lambda: matmul(
                replace(pack(X, "nvfp4"), tensor_scale=torch.tensor(-1.0)),
                pack(X, "nvfp4", axis=0),
                tensor_core("b200"),
            ),
            "tensor_scale must be positive",
        ),
        (lambda: with_scales(CODES, CODES), r"scales of b must be uint8 codes of shape \[2, 64\]"),
        (lambda: with_scales(CODES.float(), CODES.T), "scales of a must be uint8"),
        (lambda: with_scales(CODES, CODES.T, H100), "takes no block scales"),
        (
            lambda: torch.ops.qfast.matmul(X, X, None, str(B200), None, torch.float32, False),
            "needs the operands' block scales",
        ),
        (lambda: cpu.vdpbf16ps(X, X, X), "takes bfloat16"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_the_instruction_is_refused_where_it_is_missing():
    if cpu.has_vdpbf16ps():
        pytest.skip("this processor has avx512_bf16")
    pairs = torch.ones(1, 2, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"avx512_bf16|cannot run vdpbf16ps"):
        cpu.vdpbf16ps(pairs, pairs, torch.ones(1))


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_equals_the_instruction(kind):
    if not cpu.has_vdpbf16ps():
        pytest.skip("this processor lacks avx512_bf16")
    a, b, c = hard_product(X86, kind, (100,), 2, (100,))
    pairs = (x.reshape(-1, 2).bfloat16() for x in torch.broadcast_tensors(a[:, None], b.mT))
    expected = cpu.vdpbf16ps(*pairs, c.float().flatten())
    assert_same_bits(matmul(a, b, X86, c=c.float()).flatten(), expected)
