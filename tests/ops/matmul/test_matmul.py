import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import qfast
import qref
from qfast import Accumulator, TensorCore, matmul, quantize, tensor_core
from qfast._backends import cpu
from qfast._cli import main
from qref._formats import overflow_rules

from ...support import strategies  # noqa: F401  It loads the seeded profile.
from ...support.helpers import DTYPES, assert_same_bits, normal, run_python

FORMATS = [
    *(
        "float16",
        "float32",
        "float64",
        "e4m3",
        "e8m0",
        "float(11,51)",
        "float(6,17)",
        "float(6,18)",
    ),
    *(
        "float(3,2,bias=1070)",
        "uint8",
        "fixed(32,16)",
        "fixed(50,30)",
        "fixed(53,40)",
        "posit32",
        "posit(12,4)",
    ),
    *("takum8", "hif8", "codebook([0,-0.0,1,-3,0.125,inf,4,nan])", "codebook([-1,2,5])"),
    *("float(4,3,subnormals=flush)", "float(3,51,subnormals=flush_after)"),
]


def dot(a, b, how, dtype=torch.float64, **options):
    """By qfast and by qref, which must agree."""
    got = matmul(
        torch.tensor(a, dtype=dtype),
        torch.tensor(b, dtype=dtype),
        how,
        dtype=torch.float64,
        **options,
    )
    c = options.pop("c", None)
    assert_same_bits(got, qref.matmul(a, b, how, c=None if c is None else c.item(), **options))
    return got.item()


def awkward(shape, kind, random):
    def powers(low, high):
        return 2.0 ** random.integers(low, high, shape)

    if kind == "ties":
        return random.integers(-3, 4, shape) * powers(-14, 3) + random.integers(
            -1, 2, shape
        ) * powers(-53, -10)
    if kind == "special":
        return random.choice([0, -0.0, 1, -1, 0.5, 0, -0.0, 2, -2, np.inf, -np.inf, np.nan], shape)
    return random.standard_normal(shape) * powers(*{"near": (0, 1), "far": (-140, 126)}[kind])


@settings(max_examples=300)
@given(st.data())
def test_any_accumulator_equals_qref(data):
    def pick(choices):
        return data.draw(st.sampled_from(choices))

    fmt, random = (
        qfast.get_format(pick(FORMATS)),
        np.random.default_rng(data.draw(st.integers(0, 999))),
    )
    options = {"overflow": pick(overflow_rules(fmt)), "product": pick([None, None, *FORMATS])}
    try:
        how = Accumulator(
            fmt, pick(qfast.ROUNDING_MODES), **options, **pick([{}, {"chunk": 2}, {"exact": True}])
        )
    except ValueError:
        reject()
    kind, length, dtype = (
        pick(["near", "far", "ties", "special"]),
        pick([3, 5, 1, 0]),
        pick(DTYPES[::-1]),
    )
    a, b, c = (
        torch.from_numpy(awkward(s, kind, random)) for s in ((2, length), (length, 5), (2, 5))
    )
    a, b, c = a.to(dtype), b.to(dtype), pick([None, c])
    arrays = [None if x is None else x.double().numpy() for x in (a, b, c)]
    options = {"seed": 5, "dtype": pick(DTYPES[::-1])}
    expected = qref.matmul(*arrays[:2], how, c=arrays[2], **options)
    for backend in qfast.backends():
        with qfast.use_backend(backend):
            assert_same_bits(matmul(a, b, how, c=c, **options), expected)


def test_a_long_product_returns_to_python_between_slices(monkeypatch, compiled_backend):
    """That is where Ctrl-C is seen."""
    a, b, how = normal(3, 37, 9), normal(9, 41), Accumulator("e5m2", "stochastic")
    expected, kernel, calls = matmul(a, b, how, seed=1), cpu.native.matmul, []
    monkeypatch.setattr(cpu, "_PRODUCTS_AT_A_TIME", 200)
    monkeypatch.setattr(cpu.native, "matmul", lambda *all: calls.append(all[-1]) or kernel(*all))
    assert_same_bits(matmul(a, b, how, seed=1), expected)
    assert sum(calls) == expected.numel()
    assert max(calls) * 9 <= 200 * torch.get_num_threads()


def test_each_sum_is_rounded_once(backend):
    # In float32 the last product would vanish, and leave a tie.
    a, b = [1, 2.0**-11 * (1 + 2.0**-15)], [1, 1]
    assert dot(a, b, Accumulator("float16"), torch.float32) == 1 + 2.0**-10
    assert (
        dot([1, 2.0**-120], [1, -(2.0**-120)], Accumulator("float16", "toward_zero"), torch.float32)
        == 1 - 2.0**-11
    )
    # A fused multiply-add.
    x = 1 + 2.0**-30
    assert dot([-1, x], [1 + 2.0**-29, x], Accumulator("float64")) == 2.0**-60
    assert dot([-1, x], [1 + 2.0**-29, x], Accumulator("float64", product="float64")) == 0


HUGE = "float(1,52,bias=-1022,specials=fn,subnormals=false)"  # it starts at 2^1023


def test_a_sum_that_passes_the_range_of_float64(backend):
    ones, most = [1.0] * 17, torch.tensor(np.finfo(np.float64).max, dtype=torch.float64)
    assert dot(ones, ones, Accumulator(HUGE, "toward_positive", overflow="ignore", chunk=8)) == most
    assert dot([1], [-1], Accumulator("float64", "toward_negative"), c=-most) == -np.inf
    finite = Accumulator("float64", "toward_negative", overflow="saturate_finite")
    assert dot([1], [-1], finite, c=-most) == -most
    assert dot([np.inf], [-1], finite, c=-most) == -np.inf
    assert dot(ones, ones, Accumulator("float64", "to_odd", product=HUGE)) == most


def test_order_chunks_and_c(backend):
    ones, c = [1.0] * 40, torch.tensor(33.0)
    assert dot(ones, ones, Accumulator("e4m3")) == 16
    assert (
        dot(ones, ones, Accumulator("e4m3", chunk=16))
        == dot(ones, ones, Accumulator("e4m3", exact=True))
        == 40
    )
    assert dot(ones, ones, Accumulator("e4m3"), c=c) == 32
    assert dot(ones, ones, Accumulator("e4m3", chunk=16), c=c) == 72
    assert dot([1e20, 1, -1e20], [1e20, 3, 1e20], Accumulator("float16", exact=True)) == 3
    assert dot([100, 100, 2.0**80], [1, 1, 2.0**80], Accumulator("int8", overflow="wrap")) == -56
    assert dot([100, 100, -100], [1, 1, 1], Accumulator("int8")) == 27


def test_rounded_products_and_sums_equal_numpys_own_loop():
    a, b = normal(20, 50).numpy(), normal(50, 30, seed=1).numpy()
    for dtype in (np.float32, np.float64):
        total = np.zeros((20, 30), dtype)
        for k in range(50):
            total += a[:, k, None].astype(dtype) * b[k]
        how = Accumulator(dtype.__name__, product=dtype.__name__)
        assert_same_bits(
            matmul(torch.from_numpy(a), torch.from_numpy(b), how, dtype=torch.float64), total
        )


@pytest.mark.parametrize(
    ("name", "fmt"), [("8", "posit(8,0)"), ("16", "posit(16,1)"), ("32", "posit32")]
)
def test_exact_sums_equal_softposits_quires(backend, name, fmt):
    softposit = pytest.importorskip("softposit")
    posit = getattr(softposit, f"posit{name}")
    a, b = (
        quantize(
            normal(30, 9, dtype=torch.float64, seed=s) * normal(30, 9, seed=s + 2).mul(3).exp(), fmt
        )
        for s in (0, 1)
    )
    expected = []
    for row, column in zip(a.tolist(), b.tolist(), strict=True):
        quire = getattr(softposit, f"quire{name}")()
        for x, y in zip(row, column, strict=True):
            quire.qma(posit(x), posit(y))
        expected.append(float(quire.toPosit()))
    assert_same_bits(
        matmul(a[:, None], b[:, :, None], Accumulator(fmt, exact=True)).flatten(), expected
    )


def test_the_shortcut_for_nearest_even_gives_way_where_it_must():
    """Sums that float64 cannot hold, that reach the end of the range, and that are not finite."""
    a, b = quantize(normal(9, 150), "e4m3"), quantize(normal(150, 5, seed=1), "e4m3")
    for spec in ("float16", "bfloat16", "e4m3", "float8_e5m2fnuz", "fixed(8,4)", "fixed(30,22)"):
        for special in (1.0, 1e-30, 3000.0, torch.inf):
            a[4, 70] = special
            with qfast.use_backend("portable"):
                expected = matmul(a[3:5, 20:90], b[20:90], Accumulator(spec))
            assert_same_bits(matmul(a[3:5, 20:90], b[20:90], Accumulator(spec)), expected)


def test_the_block_model(backend):
    def core(**options):
        return TensorCore("float16", **{"block": 4, "fraction_bits": 3} | options)

    a, b = [1.5, 0.1875, -0.0625, 0.0625], [1.5, 1, 1, 1]
    # The first product is 2.25 at the exponent 0, so eighths are kept.
    assert dot(a, b, core()) == 2.375
    assert dot(a, b, core(output_fraction_bits=3)) == 2.25
    assert dot(a, b, core(output_fraction_bits=3, rounding="nearest_even")) == 2.5
    assert dot(a, b, core(block=1)) == 2.25
    assert dot(a, b, core(promote=1)) == 2.4375
    assert dot(a, b, core(), c=torch.tensor(16.0)) == 18
    assert dot([0, 2.0**-20], [1e4, 1], core(fraction_bits=6)) == 2.0**-20
    assert dot([2.0**-21], [1], core(fraction_bits=6)) == 0  # a subnormal's exponent is -14


def test_promotion_rescues_a_long_fp8_sum():
    a, b = (quantize(normal(8192, seed=seed).abs(), "e4m3") for seed in (0, 1))
    plain, promoted = (matmul(a, b, tensor_core("h100", "e4m3", promote=k)) for k in (None, 128))
    assert (a @ b - plain) > 20 * (a @ b - promoted) > 0


SHAPES = [
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 5), (4, 5, 6)),
    ((0, 5), (5, 2)),
    ((3, 0), (0, 2)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shapes_and_gradients_are_torchs(shapes):
    a, b = (normal(*shape, seed=1).mul(4).round().requires_grad_() for shape in shapes)
    c = torch.full((a @ b).shape[-1:], 3.0, requires_grad=True)
    got, expected = matmul(a, b, Accumulator("float16"), c=c), a @ b + c
    upstream = normal(*got.shape).round()
    assert torch.equal(got, expected)
    for pair in zip(
        *(torch.autograd.grad(y, (a, b, c), upstream) for y in (got, expected)), strict=True
    ):
        assert torch.equal(*pair)
    assert_same_bits(
        got, qref.matmul(a.detach().numpy(), b.detach().numpy(), Accumulator("float16"), c=3)
    )


@pytest.mark.parametrize(
    "how",
    [
        Accumulator("e5m2", "stochastic", chunk=7),
        tensor_core("v100"),
        Accumulator("e5m2", exact=True),
    ],
)
def test_tiles_threads_and_flush_to_zero_change_nothing(compiled_backend, how):
    a, b = normal(67, 40, dtype=torch.half) / 4096, normal(40, 131, dtype=torch.half, seed=1)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            torch.set_flush_denormal(count == 2)
            results.append(matmul(a, b, how, seed=1))
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
    with qfast.use_backend("portable"):
        expected = matmul(a, b, how, seed=1)
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_memory_grows_only_with_the_operands(tmp_path):
    code = """
        import re, torch, qfast
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        x, how = torch.ones(384, 384), qfast.Accumulator("float16")
        qfast.matmul(x[:8], x, how)
        before = peak()
        qfast.matmul(x, x, how)
        print((peak() - before) // 1024)
    """
    assert int(run_python(code, tmp_path)) < 16  # the products would take 216 MiB


def test_stochastic_sums_follow_the_generator_and_do_not_stall():
    ones, how = torch.ones(2000), Accumulator("bfloat16", "stochastic")
    results = [
        matmul(ones.expand(500, -1), ones, how, generator=torch.Generator().manual_seed(s))
        for s in (0, 0, 1)
    ]
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]
    assert results[0].mean().item() == pytest.approx(2000, rel=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_operator_compiles_and_transforms():
    a, b, how = normal(3, 4, 5), normal(5, 2), Accumulator(torch.float8_e5m2, chunk=2)

    def product(a):
        return matmul(a, b, how)

    assert_same_bits(torch.compile(product, fullgraph=True, backend="aot_eager")(a), product(a))
    assert_same_bits(torch.vmap(product)(a), product(a))
    assert_same_bits(torch.func.grad(lambda a: product(a).sum())(a), b.sum(1).expand_as(a))
    arguments = (a.requires_grad_(), b, b[0], '{"fmt": "e5m2"}', None, torch.float32, True)
    assert set(torch.library.opcheck(torch.ops.qfast.matmul.default, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(
    "how",
    [
        Accumulator("posit8", "to_odd", product="e4m3"),
        tensor_core("ada", ("e4m3", "e5m2")),
        tensor_core("a2"),
    ],
)
def test_descriptions_are_frozen_data(how):
    assert len({how, pickle.loads(pickle.dumps(how)), eval(repr(how))}) == 1


def test_without_the_check():
    x = torch.tensor([0.3, 2.0**-500], dtype=torch.float64)
    assert matmul(x, x, tensor_core("b200", "e4m3"), check=False) == 0.3125**2
    assert matmul(x, x, Accumulator("float64"), check=False).isnan()


ONES, HALF = torch.ones(2, 2), Accumulator("float16")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: matmul(ONES, 0.3 * ONES, tensor_core("h100", "e4m3")),
            r"b holds 0.30000.* not a value of e4m3",
        ),
        (lambda: matmul(ONES * torch.inf, ONES, tensor_core("h100", "e4m3")), "a holds inf"),
        (lambda: qref.matmul([0.3], [1], tensor_core("h100", "e4m3")), "a holds 0.3"),
        (lambda: matmul(ONES, ONES, tensor_core("h100")), "needs `inputs`"),
        (lambda: matmul(ONES.double() * 1e200, ONES, HALF), "outside 2\\^-450"),
        (lambda: matmul(ONES, torch.ones(3, 2), HALF), "lengths to sum over differ"),
        (lambda: matmul(torch.ones(2, 2, 2), torch.ones(3, 2, 2), HALF), "do not broadcast"),
        (lambda: matmul(ONES, ONES, HALF, c=torch.ones(3)), "c has shape"),
        (lambda: matmul(ONES[0, 0], ONES, HALF), "at least one dimension"),
        (lambda: matmul(ONES.int(), ONES, HALF), "a's dtype"),
        (lambda: matmul(ONES, [1, 1], HALF), "b must be a strided tensor"),
        (lambda: matmul(ONES, ONES.to("meta"), HALF), "b is on meta"),
        (lambda: matmul(ONES, ONES, "float16"), r"write Accumulator\(format\)"),
        (lambda: matmul(ONES, ONES, "tensor_core(h100,float16)"), r"get_accumulator\(text\)"),
        (lambda: matmul(ONES, ONES.to(torch.float8_e4m3fn), HALF), r"Pass b.float\(\)"),
        (
            lambda: tensor_core("v100", "bfloat16"),
            "v100 does not multiply bfloat16. It takes float16",
        ),
        (lambda: tensor_core("a100", "e4m3"), "does not multiply e4m3"),
        (lambda: tensor_core("h100", ("float16", "e4m3")), "only the FP8 formats mix"),
        (lambda: tensor_core("h100", "tf32", "float16"), "sums tf32 in float16"),
        (lambda: tensor_core("h100", "e4m3", "bfloat16"), "output 'bfloat16'"),
        (lambda: tensor_core("t4"), "unknown GPU"),
        (lambda: tensor_core("h100", promote=0), "promote"),
        (
            lambda: matmul(ONES, ONES, Accumulator(HUGE, "to_odd", overflow="ignore", chunk=8)),
            "more range than a float64 has",
        ),
        (lambda: Accumulator("mxfp4"), "a Float, a Fixed or a Posit"),
        (lambda: Accumulator("float16", chunk=4, exact=True), "takes no chunk"),
        (lambda: Accumulator("fixed(53)", overflow="wrap"), "50 bits"),
        (lambda: qref.matmul([1], [1], Accumulator("e4m3", "stochastic")), "needs a seed"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        (
            "float16",
            lambda how: (
                how
                if isinstance(how, qfast.MatrixUnit)
                else Accumulator(how.fmt, how.rounding, product="float32")
            ),
        ),
        (
            "float32",
            lambda how: Accumulator(
                how.fmt, how.rounding, overflow=how.overflow, product=how.product, exact=how.exact
            ),
        ),
        (
            "e4m3",
            lambda how: tensor_core("b200", how.inputs) if isinstance(how, TensorCore) else how,
        ),
    ],
    ids=["products rounded", "no chunks", "another GPU"],
)
def test_conformance_catches_a_wrong_sum(spec, fault, monkeypatch, capsys):
    def wrong(a, b, accumulator, **options):
        return matmul(a, b, fault(accumulator), **options)

    monkeypatch.setattr(qfast, "matmul", wrong)
    assert main(["conformance", "--format", spec, "--backend", "scalar"]) == 1
    assert re.search("MISMATCH: scalar, (matmul|dots)", capsys.readouterr().out)
