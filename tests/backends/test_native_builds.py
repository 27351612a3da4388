"""Builds that Python cannot load here: another machine's under qemu, and sanitized ones."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import qfast
from qfast.conformance.cases.selection import Selection
from qfast.conformance.cases.suite import ARITY
from qfast.conformance.runner.schedule import Schedule
from qfast.conformance.subjects.subject import Subject, backend_subject

from ..ops.matmul import hard_products
from ..support.helpers import COMPILED, DTYPES, assert_same_bits, normal
from ..support.toolchain import cmake_build, require, under_asan
from . import test_tiles
from .native.remote import remote_build
from .test_layouts import transposed, views

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.xdist_group("native builds"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools"),
]

# Between them these take every path of the core.
FORMATS = (
    "e4m3",
    "e5m2",
    "e8m0",
    "float(3,3,bias=1070)",
    "fixed(8,4)",
    "fixed(6,147)",
    "posit(12,4)",
    "float(4,3,subnormals=flush_after)",
    "nf4",
    "takum(5)",
    "scaled(e2m1,8,scale=hif8,rule=two_level)",
    "mxfp4",
    "nvfp4",
    "scaled(posit(6,1),5,scale=e5m2,rule=rceil)",
    "scaled(nf4,64,scale=float32,rule=absmax)",
)


def build(folder, *options):
    cmake_build("tests/backends/native", folder, *options)
    return folder / "runner"


def sanitized(folder, thorough):
    """The names of the builds, and the command that runs one."""
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    flags += " --param=asan-instrumentation-with-call-threshold=0"  # compiles in half the time
    names = COMPILED
    if not thorough:
        # These checks take a third of the time, and ASan sees any access through such a pointer.
        flags += " -fno-sanitize=null,pointer-overflow,object-size,vptr"
        names = [name for name in COMPILED if name in (COMPILED[0], "scalar")]
    skipped = ";".join({"avx512", "avx2"} - set(names))
    runner = build(folder, f"-DCMAKE_CXX_FLAGS={flags}", f"-DQFAST_SKIP_BUILDS={skipped}")
    return names, under_asan(runner)


def emulated_neon(folder, _):
    if "neon" in qfast.backends():
        pytest.skip("NEON runs natively here, in every other test")
    compiler, qemu = require("aarch64-linux-gnu-g++"), require("qemu-aarch64")
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    runner = build(folder, *target, *options, "-DCMAKE_BUILD_TYPE=Release")
    return ["neon", "scalar"], [qemu, runner]


@pytest.fixture(scope="module", params=[sanitized, emulated_neon])
def builds(request, tmp_path_factory):
    """Each build's name, with a context manager that puts it in use."""
    thorough = request.config.getoption("all_formats")
    names, command = request.param(tmp_path_factory.mktemp("build"), thorough)
    assert subprocess.check_output(command, encoding="utf-8").split() == names
    with ExitStack() as stack:
        yield {name: stack.enter_context(remote_build([*command, name])) for name in names}


def test_conformance(builds, request):
    subjects = [
        Subject(name, in_use()(backend_subject("scalar").answer)) for name, in_use in builds.items()
    ]
    specs = () if request.config.getoption("all_formats") else FORMATS
    tallies = Schedule(Selection(tuple(map(qfast.get_format, specs))), subjects).finish()
    assert all(tally.cases for tally in tallies)
    assert [mismatch for tally in tallies for mismatch in tally.mismatches] == []


def test_arithmetic(builds):
    x = normal(3, 700).T.abs()
    for op, arity in ARITY.items():
        for fmt, rounding in (("float16", "to_odd"), ("float64", "stochastic")):
            operands = (x[:40] if fmt == "float64" else x, x[0].half(), -0.75)[:arity]
            expected = getattr(qfast, op)(*operands, fmt, rounding, seed=1)
            for in_use in builds.values():
                with in_use():
                    assert_same_bits(getattr(qfast, op)(*operands, fmt, rounding, seed=1), expected)


def test_matrix_units(builds):
    for how, kind in hard_products.each_unit_twice():
        a, b, c = hard_products.hard_product(how, kind, (2, 5), how.block + 3, (67,))
        expected = qfast.matmul(a, b, how, c=c)
        for in_use in builds.values():
            with in_use():
                assert_same_bits(qfast.matmul(a, b, how, c=c), expected)


def layouts():
    for dtype in DTYPES:
        x = normal(7, 700, dtype=dtype)
        noise = torch.arange(x.numel()).view(x.shape).to(torch.int16)
        for view in (
            lambda t: t,
            torch.t,
            lambda t: t[:, 1:],
            lambda t: t[::2, 5:8],
            lambda t: t[:0],
        ):
            yield view(x), {"seed": 1, "offset": 2**34 - 1001}
            yield view(x), {"noise": view(noise), "random_bits": 4, "dtype": torch.float32}
        for length in (1, 15, 16, 17, 63, 65, 1535, 1537):
            yield x.view(-1)[:length], {"seed": 2, "offset": length}
    for x in views():
        yield x, {"seed": 5, "offset": x.ndim - 2}
    yield np.linspace(-7, 7, 99)[::-1], {"seed": 3}
    yield normal((1 << 22) + 3), {"seed": 4}  # large enough to be streamed


def test_layouts(builds):
    for x, options in layouts():
        expected = qfast.quantize(x, "e2m1", "stochastic", **options)
        for in_use in builds.values():
            with in_use():
                assert_same_bits(qfast.quantize(x, "e2m1", "stochastic", **options), expected)


@pytest.mark.parametrize("dtype", test_tiles.NARROW, ids=str)
def test_whole_blocks_in_dense_rows(builds, dtype):
    vector_builds = [in_use for name, in_use in builds.items() if name != "scalar"]
    for fmt in (*test_tiles.FORMATS[1:3], *test_tiles.FORMATS[-6:-3], test_tiles.FORMATS[-1]):
        test_tiles.check_format(fmt, dtype, vector_builds)
    for fmt in test_tiles.SEARCHES:
        x = test_tiles.hard_rows(dtype, [3, 0, -2, 5, 1])
        test_tiles.check_rounding(x, -1, fmt, "nearest_even", vector_builds)


def test_an_output_in_another_order(builds):
    for x in (*transposed(torch.float32), *transposed(torch.float16)):
        for in_use in builds.values():
            with in_use():
                got = qfast.quantize(x, "mxfp4", out=x.new_empty(x.shape))
            assert_same_bits(got, qfast.quantize(x, "mxfp4"))


def test_layouts_of_scales(builds):
    x = normal(70, 2112)
    large_table = qfast.Table(torch.linspace(-3, 3, 1000))
    calls = [(x, large_table, {}), (x[:, 1:], "uint8", {"scale": x[0, 1:].abs(), "zero_point": 9})]
    for block in (1, 7, 16, 32, 64, (16, 16), (128, 128), "axis", "channel", "tensor"):
        for view in (x, x.t(), x[:, 3:], x[:9].half(), x[:9].double()):
            calls += [(view, qfast.Scaled("e2m1", block), {"axis": axis}) for axis in (0, 1)]
        searched = qfast.Scaled("uint4", block, scale="float16", rule="minmax", search=(1, 0.8))
        calls += [(x[:20, 3:], searched, {}), (x[:9].double(), searched, {"axis": 0})]
    calls.append((x[:9], "nvfp4_4over6", {"tensor_scale": 0.003}))
    for view, fmt, options in calls:
        expected = qfast.quantize(view, fmt, "stochastic", seed=1, **options)
        for in_use in builds.values():
            with in_use():
                assert_same_bits(
                    qfast.quantize(view, fmt, "stochastic", seed=1, **options), expected
                )
