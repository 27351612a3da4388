"""Results against qref, for operands that are not values of the format."""

import zlib

import numpy as np
import pytest

import qfast
import qref
from qfast.conformance.cases.suite import ARITY
from qref._formats import overflow_rules

from ...support.helpers import COMPILED, assert_same_bits

BACKENDS = (*COMPILED, "portable")
FORMATS = (
    *("float64", "float32", "bfloat16", "float16", "e4m3", "e8m0", "binary8p3se", "float(11,20)"),
    *("float(4,3,subnormals=flush_after)", "int8", "int32", "fixed(53,20)", "posit32"),
    *("posit(12,4)", "takum8", "hif8", "nf4", "codebook([0,1,-0.0,-1,3,nan,inf,-inf,0.25,-6])"),
)


def operands(op, dtype, count, random):
    """Short and long significands, near 1 and near both ends of the dtype's range."""
    info, shape = np.finfo(dtype), (ARITY[op], count)
    lengths = random.choice([1, 2, 4, 12, info.nmant + 1], shape)
    x = (random.integers(2**62, size=shape) >> (62 - lengths) | 1) * 2.0**-lengths
    x = np.where(random.random(shape) < 0.1, 1 + random.integers(-3, 4, shape) * info.eps, x)
    exponents = [
        *[random.integers(-3, 5, shape)] * 4,
        random.integers(-80, 30, shape),
        random.integers(info.minexp - info.nmant, info.maxexp, shape),
        random.choice([info.minexp - 3, info.minexp // 2, info.maxexp // 2, info.maxexp], shape),
    ]
    x = np.ldexp(x, np.choose(random.integers(len(exponents), size=shape), exponents))
    special = random.choice([0, 1, np.inf, np.nan, info.max, info.smallest_subnormal], shape)
    x = np.where(random.random(shape) < 0.12, special, x)
    x = (x * random.choice([1, 1, -1], shape)).astype(dtype)
    if op in ("add", "fma"):  # terms that cancel
        x[-1, ::8] = -x[:-1, ::8].prod(0)
    return x


def on_the_edge(function, x, fmt, rounding, random, **options):
    """For each element, the least draw that rounds it up or the one before."""
    noise = np.zeros(x.shape[1], np.int64)
    down = function(*x, fmt, rounding, noise=noise, **options)
    for bit in reversed(range(options["random_bits"])):
        noise += (function(*x, fmt, rounding, noise=noise + (1 << bit), **options) == down) << bit
    return noise + random.integers(2, size=len(noise))


def check(op, fmt, rounding, overflow, dtype, count, random, backends=BACKENDS):
    x, function = operands(op, dtype, count, random), getattr(qfast, op)
    options = {"overflow": overflow}
    if overflow in ("wrap", "ignore"):  # inside their limits
        x = np.where(np.isfinite(x) & (x != 0), np.copysign(abs(x).clip(2**-12, 2**12), x), x)
        x = x.clip(None, 20) if op == "exp" else x
    if rounding.startswith("stochastic"):
        options["random_bits"] = int(random.choice([3, 32]))
        options["noise"] = on_the_edge(function, x, fmt, rounding, random, dtype=float, **options)
    expected = getattr(qref, op)(*x, fmt, rounding, **options)
    for backend in backends:
        with qfast.use_backend(backend):
            assert_same_bits(function(*x, fmt, rounding, dtype=float, **options), expected)
            if dtype == np.float32:
                stored = qref.quantize(expected, fmt, overflow=overflow, dtype="float32")
                assert_same_bits(function(*x, fmt, rounding, **options), stored)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fmt", FORMATS)
def test_results_are_those_of_qref(fmt):
    random = np.random.default_rng(zlib.crc32(fmt.encode()))
    for op in ARITY:
        rounding = str(random.choice(qref.ROUNDING_MODES))
        overflow = str(random.choice(overflow_rules(qref.get_format(fmt))))
        check(op, fmt, rounding, overflow, random.choice([np.float32, np.float64]), 48, random)


@pytest.mark.parametrize(
    ("op", "low", "high"), [("exp", -700, 700), ("tanh", 0, 2), ("log", 0.5, 2)]
)
def test_the_polynomials_keep_within_their_enclosures(op, low, high):
    """Here an enclosure is a quarter of a step, so a result outside one would often show. In
    float64 no enclosure decides."""
    x, function = np.random.default_rng(0).uniform(low, high, 6000), getattr(qfast, op)
    expected = qfast.quantize(function(x, "float64", "to_odd"), "float(11,42)", "toward_zero")
    for backend in BACKENDS:
        with qfast.use_backend(backend):
            assert_same_bits(function(x, "float(11,42)", "toward_zero"), expected)


@pytest.mark.parametrize("op", ["exp", "tanh", "log", "sqrt"])
def test_series_with_long_runs_of_zeros_are_settled(op):
    x = np.outer([1, -1, 3, -15], 2.0 ** -np.arange(20, 135, 3)).ravel()
    x = x if op in ("exp", "tanh") else np.unique(1 + x)
    for rounding in ("nearest_even", "toward_zero"):
        expected = getattr(qref, op)(x, "float64", rounding)
        for backend in BACKENDS:
            with qfast.use_backend(backend):
                assert_same_bits(getattr(qfast, op)(x, "float64", rounding), expected)


@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero", "to_odd"])
@pytest.mark.parametrize("fmt", ["int8", "fixed(3,1)"])
def test_a_wrapped_sum_whose_terms_cancel(fmt, rounding):
    """The ends of its enclosure are whole periods apart, and so round alike."""
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64)) * 2.0 ** np.linspace(24, 36, 64)
    expected = qref.fma(a, b, -a * b, fmt, rounding, overflow="wrap")
    for backend in BACKENDS:
        with qfast.use_backend(backend):
            assert_same_bits(qfast.fma(a, b, -a * b, fmt, rounding, overflow="wrap"), expected)


def test_a_sum_of_zero_is_drawn_between_a_tables_values():
    a, noise, table = np.full(4, 1 + 2**-52), np.arange(4), qfast.Table([-1, 3])
    for backend in BACKENDS:
        with qfast.use_backend(backend):
            got = qfast.fma(a, 1, -a, table, "stochastic", noise=noise, random_bits=2)
        assert got.tolist() == [-1, -1, -1, 3]
