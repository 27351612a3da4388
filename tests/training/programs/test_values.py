"""The bits of an `arithmetic` block, against NumPy, softposit and qref."""

import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional

import qfast
import qref
from qfast import Accumulator, Cast, arithmetic

from ...support.helpers import DETERMINISTIC, assert_same_bits, normal

FOUR = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


def halves(seed, count=4096):
    special = np.float16([0, -0.0, np.inf, -np.inf, np.nan, 65504, 2**-24, 1])
    drawn = np.random.default_rng(seed).integers(0, 1 << 16, count, np.uint16).view(np.float16)
    return np.concatenate([np.tile(special, 8) if seed else special.repeat(8), drawn])


def values(*shape, fmt="float16", seed=0):
    return qfast.quantize(normal(*shape, seed=seed), fmt)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("operation", "in_place"), list(zip(FOUR, IN_PLACE, strict=True)))
@np.errstate(all="ignore")
def test_the_four_operations_equal_numpys(operation, in_place, dtype):
    a, b = halves(0), halves(1)
    x, y = torch.from_numpy(a).to(dtype), torch.from_numpy(b).to(dtype)
    with arithmetic("float16") as block:
        got = [operation(x, y), in_place(x.clone(), y), x.sqrt()]
        expected = [operation(a, b), operation(a, b), np.sqrt(a)]
        # The third is just past a tie in float16, and on it in float32.
        for number in (0.1, 3, 1 + 2**-11 + 2**-40, 1e5, -0.0):
            got += [operation(x, number), operation(number, x), in_place(x.clone(), number)]
            half = np.float16(number)
            expected += [operation(a, half), operation(half, a), operation(a, half)]
    for result, each in zip(got, expected, strict=True):
        assert result.dtype == dtype
        assert_same_bits(result, each)
    coverage = block.coverage()
    assert (sum(coverage.once.values()), coverage.at_end, coverage.left_out) == (18, {}, ())


@pytest.mark.parametrize("fmt", ["posit8", "posit16", "posit32"])
def test_they_equal_softposits(fmt):
    posit = getattr(pytest.importorskip("softposit"), fmt)
    a, b = ([posit(v) for v in (normal(200, seed=s) ** 5).tolist()] for s in (0, 1))
    x, y = (torch.tensor([float(v) for v in each], dtype=torch.float64) for each in (a, b))
    spec = {"posit8": "posit(8,0)", "posit16": "posit(16,1)", "posit32": "posit(32,2)"}[fmt]
    with arithmetic(spec):
        for operation in FOUR:
            assert operation(x, y).tolist() == [float(v) for v in map(operation, a, b)]
            assert operation(0.3, x).tolist() == [float(operation(posit(0.3), v)) for v in a]
        assert x.abs().sqrt().tolist() == [float(posit(abs(float(v))).sqrt()) for v in a]


FORMS = {
    "alpha": (lambda x, y: torch.add(x, y, alpha=0.3), lambda r, x, y: r.fma(r.n(0.3), y, x)),
    "sub_": (lambda x, y: x.clone().sub_(y, alpha=0.3), lambda r, x, y: r.fma(-r.n(0.3), y, x)),
    "rsub": (lambda x, y: torch.rsub(x, y, alpha=3), lambda r, x, y: r.fma(-3, x, y)),
    "out": (lambda x, y: torch.div(x, y, out=torch.empty(0)), lambda r, x, y: r.div(x, y)),
    "alias": (lambda x, y: torch.multiply(x, y[:1]), lambda r, x, y: r.mul(x, y[:1])),
    "numpy": (lambda x, y: np.float64(0.3) * x, lambda r, x, y: r.mul(r.n(0.3), x)),
    "numbers": (lambda x, y: torch.add(0.3, 7), lambda r, x, y: r.add(r.n(0.3), 7)),
    "integers": (lambda x, y: torch.arange(64) / 7, lambda r, x, y: r.div(np.arange(64.0), 7)),
    "addcmul": (lambda x, y: x.addcmul(x, y), lambda r, x, y: r.fma(x, y, x)),
    "square": (lambda x, y: x.square(), lambda r, x, y: r.mul(x, x)),
    "inverse": (lambda x, y: x**-1, lambda r, x, y: r.div(1, x)),
    "exp": (lambda x, y: x.exp(), lambda r, x, y: r.exp(x)),
    "log": (lambda x, y: x.abs().log_(), lambda r, x, y: r.log(abs(x))),
    "tanh": (lambda x, y: functional.tanh(x), lambda r, x, y: r.tanh(x)),
    "foreach": (lambda x, y: torch._foreach_mul([x], 0.3)[0], lambda r, x, y: r.mul(x, r.n(0.3))),
    "full": (lambda x, y: torch.full((), 0.3), lambda r, x, y: r.n(0.3)),
}


class Reference:
    def __init__(self, *options):
        self.options = options

    def __getattr__(self, name):
        return lambda *xs: getattr(qref, "quantize" if name == "n" else name)(*xs, *self.options)


@pytest.mark.parametrize("rounding", DETERMINISTIC)
def test_each_form_is_rounded_once(rounding):
    x, y = (values(64, fmt="float(5,20)", seed=seed) for seed in (0, 1))
    for name, (function, expected) in FORMS.items():
        with arithmetic(Cast("float(5,20)", rounding)) as block:
            result = function(x, y)
        reference = Reference("float(5,20)", rounding)
        assert_same_bits(result, expected(reference, x.double().numpy(), y.double().numpy()))
        assert block.coverage().once, name
        assert (block.coverage().at_end, block.coverage().left_out) == ({}, ()), name


def test_a_tensor_is_taken_as_it_is_and_a_number_is_rounded():
    x, one = torch.tensor([2**-11 + 2**-30]), torch.ones(1)
    with arithmetic("float16"):
        assert (one + x).item() == 1 + 2**-10  # float32 would first make a tie of it
        assert (one + x.item()).item() == 1
        tenth = torch.tensor([0.1])
        assert tenth.item() == float(np.float16(0.1))
        assert tenth == 0.1
        assert not (tenth < 0.1)
        assert torch.where(one < 0, one, 0.1) == tenth == one.masked_fill(one > 0, 0.1)
        assert one.clamp(max=0.1) == tenth
        one[0] = 1 + 2**-11 + 2**-40
        assert one.item() == 1 + 2**-10
    with arithmetic("float(8,10)"):
        assert (x * 0 + (2**60 + 2**49 + 1)).item() == 2**60 + 2**50


def test_what_counts_is_not_rounded():
    x = torch.tensor([1.125, -448.0], requires_grad=True)
    with arithmetic(Cast("e4m3", overflow="saturate")):
        assert (x[0] ** 17).item() == 7.5  # where 16 would give 6.5
        assert x.isfinite().all()
        assert (x.abs() < float("inf")).all()
        assert (torch.arange(100) * 17).sum() == 84150
    many = torch.ones(70000, requires_grad=True)
    with arithmetic("float16", "accumulator(float32)"):
        mean = many.mean()
        mean.backward()
    assert mean == 1
    assert many.grad[0].item() == float(np.float16(1 / 70000))


@pytest.mark.parametrize(
    ("fmt", "function", "x", "expected"),
    [
        ("fixed(16,15)", lambda x: x**2, 0.25, 2**-9),
        ("fixed(16,15)", torch.sqrt, 0.25, 2**-8),
        ("float16", lambda x: 2**-10 / x, 2**-10, -4),  # 1 / x ** 2 would overflow
        ("float16", lambda x: x / 2049, 1, 2**-19),
        ("float16", lambda x: torch.add(1, x, alpha=2051), 1, 2052 / 256),
        ("float16", lambda x: x.nanmean()[None], 1, 2**-8),
    ],
)
def test_a_derivative_rounds_the_programs_numbers_and_not_torchs(fmt, function, x, expected):
    x, gradient = torch.tensor([float(x)], requires_grad=True), torch.tensor([2.0**-8])
    with arithmetic(fmt):
        function(x).backward(gradient)
    assert x.grad.item() == expected


def test_a_hooks_numbers_are_the_programs():
    x = torch.ones(1, requires_grad=True)
    with arithmetic("float16"):
        y = x.sqrt()
        y.register_hook(lambda gradient: 2049 / gradient * 3)
        y.backward(torch.full((1,), 3.0))
    assert x.grad.item() == np.float16(2049) / np.float16(3) * np.float16(3) / 2


def running_sum(terms):
    total = np.float16(0)
    for term in terms.astype(np.float16):
        total += term
    return total


@pytest.mark.parametrize("dim", [None, 0, -1, (2, 0), ()])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_sum_adds_in_index_order(dim, keepdim):
    x = values(5, 3, 7).transpose(0, 2)
    dims = sorted(np.arange(3)[[dim] if isinstance(dim, int) else list(dim or range(3))])
    moved = np.moveaxis(x.numpy(), dims, range(-len(dims), 0))
    terms = moved.reshape(*moved.shape[: -len(dims)], -1)
    expected = np.apply_along_axis(running_sum, -1, terms).reshape(x.sum(dim, keepdim).shape)
    with arithmetic("float16") as block:
        total, mean = x.sum(dim, keepdim), x.mean(dim, keepdim)
    assert_same_bits(total, expected)
    assert_same_bits(mean, expected / np.float16(terms.shape[-1]))
    assert (block.coverage().in_steps, block.coverage().once) == ({"sum": 1, "mean": 1}, {})


def test_the_accumulator_decides_a_sum():
    ones = torch.ones(4097)
    for accumulator, expected in [
        (None, 2048),
        (Accumulator("float16", chunk=64), 4096),
        (Accumulator("float32", product="float(2,1,bias=-3)"), 4096),
        ("accumulator(bfloat16)", 256),
        (qfast.tensor_core("h100", "float16"), 4096),
    ]:
        with arithmetic("float16", accumulator):
            assert ones.sum() == ones.nansum() == expected
    with arithmetic("float16"):
        assert ones[0].sum() == 1
        assert ones[:0].sum() == 0
        assert ones[:0].mean().isnan()
        assert ones.expand(4097, 4097).trace() == 2048
        assert ones.long().sum(dtype=torch.float32) == 2048


PRODUCTS = [
    operator.matmul,
    lambda a, b: torch.mm(a, b, out=torch.empty(0)),
    lambda a, b: torch.bmm(a[None], b[None])[0],
    lambda a, b: torch.stack([a @ column for column in b.T], 1),
    lambda a, b: torch.stack([torch.stack([row.dot(column) for column in b.T]) for row in a]),
    lambda a, b: functional.linear(a, b.T),
    lambda a, b: torch.einsum("ik,kj->ij", a, b),
    lambda a, b: torch.tensordot(a, b, 1),
    lambda a, b: functional.conv1d(a[..., None], b.T[..., None])[..., 0],
    lambda a, b: functional.conv_transpose1d(a[..., None], b[..., None])[..., 0],
    lambda a, b: torch.full((3, 2), torch.nan).addmm_(a, b, beta=0),
    lambda a, b: torch.zeros(()).addbmm(a.view(3, 2, 20).transpose(0, 1), b.view(2, 20, 2)),
]


@pytest.mark.parametrize("accumulator", [None, Accumulator("posit16", exact=True)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products_go_through_the_accumulator(accumulator, mode):
    a, b, c = values(3, 40), values(40, 2, seed=1), values(2, seed=2)
    sums = qref.matmul(
        a.double().numpy(), b.double().numpy(), accumulator or Accumulator("float16")
    )
    expected, bias = sums.astype(np.float16), c.half().numpy()
    with mode(), arithmetic("float16", accumulator) as block:
        for product in PRODUCTS:
            assert_same_bits(product(a, b), expected)
        for x in (a, torch.stack([a, a], 1).transpose(0, 1)):
            assert_same_bits(functional.linear(x, b.T, c).view(-1, 3, 2)[0], expected + bias)
        convolved = functional.conv1d(a[..., None], b.T[..., None], c)
        assert_same_bits(convolved[..., 0], expected + bias)
        scaled = (expected * np.float16(0.3)).astype(float) + 3 * bias.astype(float)
        assert_same_bits(torch.addmm(c, a, b, alpha=0.3, beta=3), scaled.astype(np.float16))
    assert block.coverage().at_end == {}


@pytest.mark.parametrize(
    "function",
    [
        torch.sin,
        lambda x: x.clone().erf_(),
        lambda x: torch.cumsum(x, 0, out=torch.empty(0)),
        lambda x: x.softmax(-1),
        lambda x: functional.layer_norm(x, (8,)),
        lambda x: torch.linalg.solve(x, x[0]),
        lambda x: torch.linalg.vector_norm(x),
        lambda x: torch.var_mean(x, 0)[1],
        lambda x: torch.div(x, x.T, rounding_mode="floor"),
        lambda x: x.index_put((torch.tensor([0, 0]),), x[1], accumulate=True),
        lambda x: x.to_sparse() @ x,
        lambda x: torch.linspace(0, 1, 100),
        lambda x: torch.arange(100).float(),
        lambda x: torch.tensor([2**60 + 1]) + x,
        lambda x: torch.cat([x, torch.full((1, 8), 33)]),
        lambda x: torch.where(x > 0, x, torch.tensor(33)),
        lambda x: torch.sparse_coo_tensor([[0, 0]], x[:2], check_invariants=True).to_dense(),
        lambda x: x.quantile(0.9),  # its position, 56.7, is no value of the format
        lambda x: torch.nanquantile(x, 0.3, 0, out=torch.empty(0)),
        lambda x: x.view(-1)[:33].nanmean(),
        torch.cov,
    ],
)
def test_other_functions_have_their_results_rounded(function):
    x = values(8, 8, fmt="bfloat16")
    with arithmetic("float(8,4)") as block:
        y = function(x)
    assert_same_bits(y, qfast.quantize(function(x), "float(8,4)"))
    assert block.coverage().at_end
    assert not (block.coverage().once)
    assert not (block.coverage().in_steps)


def test_a_batch_norm_has_its_running_statistics_rounded():
    norms = torch.nn.BatchNorm1d(8), torch.nn.BatchNorm1d(8)
    expected = norms[0](x := normal(4, 8))
    with arithmetic("e4m3"):
        assert_same_bits(norms[1](x), qfast.quantize(expected, "e4m3"))
    assert_same_bits(norms[1].running_var, qfast.quantize(norms[0].running_var, "e4m3"))


def test_stochastic_rounding_is_unbiased_and_follows_its_generator():
    def run(**options):
        with arithmetic(Cast("bfloat16", "stochastic", **options)):
            return torch.ones(20000) + 2**-9, torch.ones(8, 2000).sum(-1), torch.ones(()) * 0.1

    def seeded():
        return run(generator=torch.Generator().manual_seed(1))

    y, sums, tenth = seeded()
    assert set(y.tolist()) == {1, 1 + 2**-7}
    assert (y > 1).double().mean() == pytest.approx(0.25, abs=0.01)
    assert sums.mean() == pytest.approx(2000, rel=0.1)
    assert sums.std() > 0
    assert Fraction(tenth.item()) * 2**11 in (204, 205)
    state = torch.get_rng_state()
    assert all(map(torch.equal, seeded(), (y, sums, tenth)))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(run()[0], run()[0])
