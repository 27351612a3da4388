"""`qfast check-matmul`, `qfast identify`, and the script that runs both on a GPU."""

import runpy
import sys
from functools import partial

import pytest
import torch

import qfast
from qfast._cli import main
from qfast.conformance.products import command
from qfast.conformance.products.subject import asking, load_product
from qfast.conformance.subjects.subject import SubjectError

from ...support.helpers import ROOT
from ...support.toolchain import require, run
from .draws import subject_of

pytestmark = pytest.mark.usefixtures("few_calls")

SOURCE = r"""
#include <stddef.h>
#define SUBJECT(name, count) \
void name(const float *a, const float *b, const float *c, float *d, size_t m, size_t n, \
          size_t k) { \
    for (size_t at = 0; at < count; at++) { \
        size_t i = at / n % m, j = at % n; \
        float sum = c[i * n + j]; \
        for (size_t t = 0; t < k; t++) sum += a[i * k + t] * b[t * n + j]; \
        d[at] = sum; \
    } \
}
SUBJECT(in_order, m * n)
SUBJECT(one_short, m * n - 1)
SUBJECT(one_over, m * n + 1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the library is built with cc")
def test_a_c_function_in_its_own_process(tmp_path, capsys):
    require("cc")
    (tmp_path / "gemm.c").write_text(SOURCE, "utf-8")
    library = tmp_path / "gemm.so"
    run("cc", "-O1", "-shared", "-fPIC", tmp_path / "gemm.c", "-o", library)
    flags = ["--subject", f"{library}:in_order", "--input", "float16,e4m3"]
    assert main(["check-matmul", *flags, "--accumulator", "float32"]) == 0
    assert capsys.readouterr().out.startswith("Passed")
    for name, message in (("one_short", r"first is d\[1\]\[2\]"), ("one_over", "past the end")):
        with pytest.raises(SubjectError, match=message):
            load_product(f"{library}:{name}")(torch.ones(11), torch.tensor([2, 1, 3]))


@pytest.fixture
def status(monkeypatch, capsys):
    """Runs a command on a function of this process, which saves starting another."""

    def run_command(name, subject, *flags):
        monkeypatch.setattr(command, "asking", lambda _, *options: asking(subject, *options))
        return main([name, "--subject", "any:thing", *flags]), capsys.readouterr().out

    return run_command


def test_the_statuses(status):
    core = subject_of(qfast.tensor_core("v100", "float16"))
    code, text = status("identify", core, "--input", "float16")
    assert (code, text.splitlines()[0]) == (0, "tensor_core(v100,float16)")
    code, text = status("check-matmul", core, "--accumulator", "tensor_core(a100,float16)")
    assert code == 1
    assert "The shortest dot product" in text
    code, text = status("identify", lambda a, b, c: torch.rand_like(c), "--input", "e4m3")
    assert code == 1
    assert "different results for the same operands" in text
    code, text = status("identify", lambda a, b, c: 1 / 0, "--input", "e4m3")
    assert code == 1
    assert "the subject raised ZeroDivisionError" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("identify --subject m:f", "--input"),
        ("identify --subject m --input e4m3", "module:function"),
        ("identify --subject m:f --input e4m4x", "e4m4x"),
        ("check-matmul --subject m:f --accumulator tensor_core(h100)", "needs `inputs`"),
        ("check-matmul --subject m:f --accumulator float32 --ignore ties", "ties"),
        ("check-matmul --subject m.so:f --accumulator float32 --array numpy", "takes pointers"),
    ],
)
def test_bad_usage(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("card", "capability", "word"),
    [("h100", (9, 0), "Passed"), ("ada", (9, 0), "FAILED"), ("h100", (12, 0), "skipped")],
)
def test_the_gpu_script_with_a_model_for_the_card(card, capability, word, capsys):
    script = runpy.run_path(str(ROOT / "scripts/card_products.py"))
    script["judge"].__globals__["identify"] = lambda *_, **__: None
    fp8 = script["INSTRUCTIONS"][4]
    unit = qfast.tensor_core(card, "e4m3", instruction="mma.sync" if card == "h100" else None)

    def launch(a, b, c):
        assert (len(a) % 16, len(b) % 8, a.shape[1] % 32) == (0, 0, 0)
        assert all(x.is_contiguous() for x in (a, b, c))
        c.copy_(subject_of(unit)(a.float(), b.float().T, c))

    subjects = {fp8: partial(script["by_instruction"], launch, fp8.dtype)}
    assert script["judge"](subjects, capability, "cpu") == (word != "FAILED")
    text = capsys.readouterr().out
    assert f"{fp8}: {word}" in text
    assert "mma.sync tf32 to float32: skipped" in text
