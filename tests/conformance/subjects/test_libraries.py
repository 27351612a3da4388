"""A subject that is a C function in a shared library."""

import sys

import pytest
import torch

from qfast._cli import main
from qfast.conformance import check
from qfast.conformance.subjects.hosts.calling import load
from qfast.conformance.subjects.hosts.library import MARKS
from qfast.conformance.subjects.subject import SubjectError

from ...support.toolchain import require, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the library is built with cc")

SOURCE = r"""
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static float to_bfloat16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    if (x == x) bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    memcpy(&x, &bits, 4);
    return x;
}
#define SUBJECT(name, count, when, result) \
    void name(const float *x, float *y, size_t n) { \
        for (size_t i = 0; i < (count); i++) if (when) y[i] = (result); \
    }
SUBJECT(right, n, 1, to_bfloat16(x[i]))
SUBJECT(copies, n, 1, x[i])
SUBJECT(skips_nan, n, x[i] == x[i], to_bfloat16(x[i]))
SUBJECT(skips_zero, n, x[i] != 0, to_bfloat16(x[i]))
SUBJECT(skips_the_last, n - 1, 1, to_bfloat16(x[i]))
SUBJECT(overruns, n + 1, 1, i < n ? to_bfloat16(x[i]) : 0)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "kernels.c").write_text(SOURCE, "utf-8")
    run(require("cc"), "-shared", "-fPIC", "-o", "kernels.so", "kernels.c", cwd=folder)
    return folder / "kernels.so"


def test_its_results_are_judged(library):
    assert check(load(f"{library}:right"), "bfloat16", input="float16")
    assert not check(load(f"{library}:copies"), "bfloat16", input="float16")


@pytest.mark.parametrize(
    ("symbol", "error"),
    [
        ("skips_nan", "left 2,046 of 65,536 outputs unwritten"),
        ("skips_zero", "left 2 of"),
        ("skips_the_last", "y[65535]"),
        ("overruns", "past the end"),
    ],
)
def test_it_must_write_each_output_and_no_more(symbol, error, library):
    verdict = check(load(f"{library}:{symbol}"), "e5m2", input="float16", ignore=["NaN", "other"])
    assert not verdict
    assert error in verdict.errors[0]


def test_a_nan_with_the_bits_of_the_mark_may_pass_through(library):
    x = torch.tensor(MARKS, dtype=torch.int32)
    assert torch.equal(load(f"{library}:copies")(x.view(torch.float32)).view(torch.int32), x)


def test_a_missing_library_or_symbol_is_named(library):
    with pytest.raises(SubjectError, match=r'no symbol .absent.*extern "C"'):
        load(f"{library}:absent")
    with pytest.raises(SubjectError, match=r"absent\.so"):
        load(f"{library.parent}/absent.so:right")


@pytest.mark.parametrize(
    ("fmt", "options"),
    [
        ("e4m3", {"returns": "codes"}),
        ("e4m3", {"array": "numpy"}),
        ("e4m3", {"rounding": "stochastic"}),
        ("scaled(e4m3,axis)", {}),
    ],
)
def test_what_its_signature_cannot_carry_is_refused(fmt, options):
    with pytest.raises(ValueError, match=r"const float \*x"):
        check("kernels.so:right", fmt, **options)


@pytest.mark.slow
def test_from_the_command_line(library, monkeypatch, capfd):
    monkeypatch.chdir(library.parent)
    flags = ["--format=bfloat16", "--input=float16", "--level=3"]
    assert main(["conformance", "--subject=kernels.so:right", *flags]) == 0
    assert "PASSED" in capfd.readouterr().out
