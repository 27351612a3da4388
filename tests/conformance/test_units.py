"""A run checks every matrix unit, and a fault in any rule of a model fails it."""

import inspect
import re
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast._backends import cpu
from qfast._cli import main
from qfast.conformance.cases import levels, unit_cases
from qfast.conformance.cases.selection import Selection
from qfast.conformance.cases.unit_cases import Hardware, answered_dots
from qfast.conformance.expected.reference import same_bits
from qref._formats import (
    ExactCore,
    FlooredCore,
    FusedCore,
    GroupedCore,
    InterleavedCore,
    PairwiseCore,
    TensorCore,
    presets,
)
from qref._formats.units import aligned, floored, fused, pairwise

pytestmark = pytest.mark.xdist_group("units")

HARDWARE = list(map(Hardware._make, presets()))


@pytest.fixture
def fresh_answers():
    answered_dots.cache_clear()
    yield
    answered_dots.cache_clear()


def rewritten(owner, name, old, new):
    """A fault in a function's text."""

    def plant(monkeypatch):
        function = inspect.getattr_static(owner, name)
        is_property = isinstance(function, property)
        function = function.fget if is_property else function
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        found = {}
        exec(source.replace(old, new), vars(sys.modules[function.__module__]), found)
        monkeypatch.setattr(owner, name, found[name])

    return plant


def in_block(kind, old, new):
    return rewritten(kind, "_add_block", old, new)


def constant(kind, name, value):
    return lambda monkeypatch: monkeypatch.setattr(kind, name, value)


def floor_moved(by):
    return in_block(TensorCore, "[self.min_exponent]", f"[self.min_exponent + {by}]")


SATURATES = rewritten(aligned, "rounded_sum", '"ignore"', '"standard"')
KEEPS_MINUS_ZERO = rewritten(aligned, "rounded_sum", "ZERO if result.is_zero else ", "")

FAULTS = {
    "tensor_core(h100,bfloat16)": {
        "saturates": SATURATES,
        "keeps -0": KEEPS_MINUS_ZERO,
        "a lower floor": floor_moved(-1),
        "a higher floor": floor_moved(1),
        "one more bit": in_block(TensorCore, "- self.fraction_bits", "- self.fraction_bits - 1"),
        "one bit less": in_block(TensorCore, "- self.fraction_bits", "- self.fraction_bits + 1"),
        "zeros take part": in_block(TensorCore, " if not term.product.is_zero", ""),
        "c takes no part": in_block(TensorCore, "[] if c.is_zero else", "[] if True else"),
        "normalized products": in_block(
            TensorCore, "self._exponent(term)", "exponent(term.product, Float(11, 52))"
        ),
    },
    "tensor_core(v100,float16,float16)": {
        "a lower floor": floor_moved(-1),
        "a higher floor": floor_moved(1),
        "keeps -0": KEEPS_MINUS_ZERO,
    },
    "tensor_core(a100,float16)": {
        "normalized subnormals": rewritten(
            TensorCore, "_exponent", "exponent(term.a, a)", "exponent(term.a, Float(11, 52))"
        ),
    },
    "tensor_core(ada,e4m3)": {
        "keeps 23 bits": in_block(TensorCore, "total, self._sum_format", "total, self.output"),
    },
    "tensor_core(b200,mxfp8)": {
        "ignores b's scale": rewritten(TensorCore, "_exponent", "term.b_scale", "term.a_scale"),
        "a lower floor": floor_moved(-1),
    },
    "tensor_core(h100,e5m2,instruction=mma.sync)": {
        "takes halves": in_block(InterleavedCore, "k % 4 ", "k // 8 "),
        "starts from c": in_block(InterleavedCore, "ZERO, rounded)", "c, rounded); c = ZERO"),
        "truncates c's sum": in_block(InterleavedCore, "self.output", "self.output, 'toward_zero'"),
    },
    "tensor_core(b200,mxfp4)": {
        "one more bit": constant(GroupedCore, "fraction_bits", 36),
        "one bit less": constant(GroupedCore, "fraction_bits", 34),
        "a lower floor": constant(GroupedCore, "min_exponent", -140),
        "a higher floor": constant(GroupedCore, "min_exponent", -138),
        "groups of 32": constant(GroupedCore, "group", 32),
        "groups of 8": constant(GroupedCore, "group", 8),
        "blocks of 32": constant(GroupedCore, "block", 32),
        "zero groups take part": in_block(
            GroupedCore, "not all(x.is_zero for x in products)", "True"
        ),
        "cancelled groups take no part": in_block(
            GroupedCore, "all(x.is_zero for x in products)", "exact_sum(products, '').is_zero"
        ),
        "ignores a NaN scale": in_block(GroupedCore, "return NAN", "return c"),
    },
    "tensor_core(b200,nvfp4)": {
        "a zero scale takes part": in_block(
            GroupedCore,
            "all(x.is_zero for x in products)",
            "all(t.a.is_zero or t.b.is_zero for t in terms[start : start + 16])",
        ),
    },
    "tensor_core(mi100,bfloat16)": {
        "blocks of 4": constant(ExactCore, "block", 4),
        "keeps -0": in_block(ExactCore, "[ZERO, c,", "[c,"),
        "rounds products": in_block(
            ExactCore, "term.product", "rounded(term.product, self.output)"
        ),
        "sums in float64": in_block(
            ExactCore,
            'exact_sum(addends, "nearest_even")',
            "rounded(exact_sum(addends, ''), type(self.output)(11, 52))",
        ),
    },
    "tensor_core(mi250,bfloat16)": {
        "adds in order": in_block(
            PairwiseCore, "add(p0, p1), add(p2, p3)", "add(add(p0, p1), p2), p3"
        ),
        "other pairs": in_block(PairwiseCore, "p0, p1, p2, p3 =", "p0, p2, p1, p3 ="),
        "keeps subnormal results": in_block(
            PairwiseCore, "is_below_normal(x, self.output)", "False"
        ),
        "flushes to +0": in_block(PairwiseCore, "Exact(x.negative)", "ZERO"),
        "operands keep their sign": rewritten(pairwise, "_read", "ZERO", "Exact(x.negative)"),
        "keeps a subnormal c": rewritten(PairwiseCore, "_start", "_read(c, self.output)", "c"),
        "keeps a subnormal a": in_block(PairwiseCore, "_read(t.a, a)", "t.a"),
    },
    "tensor_core(mi300,bfloat16)": {
        "one more bit": constant(FlooredCore, "fraction_bits", 25),
        "a narrower dot": constant(FlooredCore, "dot_bits", 31),
        "a wider sum": constant(FlooredCore, "sum_bits", 32),
        "a narrower sum": constant(FlooredCore, "sum_bits", 30),
        "truncates c": in_block(FlooredCore, "floored(c.value,", "truncated_sum([c],"),
        "truncates the dot": in_block(FlooredCore, "floored(dot,", "truncated_sum([finite(dot)],"),
        "no product overflows": rewritten(floored, "_overflowed", "2**128", "2**999"),
        "sums as FP8": constant(FlooredCore, "is_fp8", True),
    },
    "tensor_core(mi300,float8_e5m2fnuz)": {
        "one sum": in_block(FlooredCore, "if self.is_fp8 else", "if False else"),
        "truncates the halves": in_block(FlooredCore, "floored(x,", "truncated_sum([finite(x)],"),
        "drops c later": in_block(FlooredCore, "fraction_bits - 1", "fraction_bits - 2"),
        "drops c sooner": in_block(FlooredCore, "fraction_bits - 1", "fraction_bits"),
    },
    "tensor_core(avx512_bf16,bfloat16)": {
        "the even element first": in_block(FusedCore, "reversed(terms)", "terms"),
        "keeps a subnormal c": in_block(FusedCore, "_read(c)", "c"),
        "keeps a subnormal b": in_block(FusedCore, "_read(term.b)", "term.b"),
        "flushes to +0": rewritten(fused, "_read", "x.negative", "False"),
        "keeps subnormal results": in_block(FusedCore, "_FLUSHING", "self.output"),
        "flushes before rounding": in_block(
            FusedCore, "_FLUSHING", "Float(8, 23, subnormals='flush')"
        ),
    },
}


@pytest.mark.parametrize(
    ("text", "plant"),
    [
        pytest.param(text, plant, id=f"{text} {name}")
        for text, faults in FAULTS.items()
        for name, plant in faults.items()
    ],
)
def test_level_1_shows_each_rule(text, plant, monkeypatch):
    found = answered_dots(qref.get_accumulator(text), 0, 1)
    plant(monkeypatch)
    assert any(
        not same_bits(some_of(dots, rows).by_qref(), right[rows]).all()
        for dots, right in found
        for rows in np.array_split(range(len(right)), len(right) // 8)
    )


def some_of(dots, rows):
    scales = dots.scales and tuple(each[rows] for each in dots.scales)
    return replace(dots, a=dots.a[rows], b=dots.b[rows], c=dots.c[rows], scales=scales)


def test_every_preset_is_checked_under_a_format_of_level_1():
    formats = Selection().kernel_formats()
    visited = [each for fmt in formats for each in unit_cases.hardware_for(fmt, Selection())]
    assert sorted(visited, key=str) == sorted(HARDWARE, key=str)


def run(*options):
    return main(["conformance", "--rounding", "nearest_even", *options])


def test_mmasim_passes_and_catches_a_wrong_reference(fresh_answers, monkeypatch, capsys):
    pytest.importorskip("mmasim")
    assert run("--format", "tf32", "--oracle", "mmasim") == 0
    answered_dots.cache_clear()
    SATURATES(monkeypatch)
    assert run("--format", "tf32", "--oracle", "mmasim") == 1
    assert "matmul in tf32" in capsys.readouterr().out


def test_a_wrong_kernel_fails_on_packed_operands(monkeypatch, capsys):
    right = qfast.matmul

    def without_tensor_scale(a, b, *rest, **options):
        return right(replace(a, tensor_scale=torch.ones(())), b, *rest, **options)

    monkeypatch.setattr(qfast, "matmul", without_tensor_scale)
    for others in ("block_cases", "run_cases"):
        monkeypatch.setattr(levels, others, lambda *_: ())
    assert run("--format", "nvfp4", "--backend", "portable") == 1
    assert "tensor_core(b200,nvfp4)" in capsys.readouterr().out


def instruction_of(hardware):
    """mmasim's own description of the instruction that the preset stands for."""
    from mmasim import amd, nv_ptx

    short = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
    formats = list(map(qref.get_format, hardware.inputs))
    names = [qref._formats.display_name(getattr(fmt, "element", fmt)) for fmt in formats]
    a, b, d = (short.get(name, name) for name in (*names, hardware.output))
    k = {"tf32": 8, "f16": 16, "bf16": 16}.get(a, 32)
    if isinstance(formats[0], qref.Scaled):
        scale = f"u{qref._formats.display_name(formats[0].scale)}"
        kind = "k64.kind::mxf4nvf4" if a == b == "e2m1" else "k32.kind::mxf8f6f4"
        text = f"m128n8{kind}.block{formats[0].block}.f32.{a}.{b}.{scale}"
        return nv_ptx.TCGen05MMABlockScale("Blackwell", text)
    match hardware.gpu:
        case "v100":
            return nv_ptx.MMA("Volta", f"m8n8k4.{d}.f16.f16.{d}")
        case "a100" | "a2" | "ada" | "l40s":
            arch = "Ampere" if hardware.gpu in ("a100", "a2") else "Ada Lovelace"
            return nv_ptx.MMA(arch, f"m16n8k{k}.{d}.{a}.{b}.{d}")
        case "h100" | "h200":
            return nv_ptx.WGMMA("Hopper", f"m64n8k{k}.{d}.{a}.{b}")
        case "b200":
            kind = {8: "tf32", 16: "f16", 32: "f8f6f4"}[k]
            return nv_ptx.TCGen05MMA("Blackwell", f"m64n8k{k}.kind::{kind}.{d}.{a}.{b}")
        case "mi100":
            return amd.MFMA("CDNA1", "f32_32x32x8f16" if a == "f16" else "f32_32x32x4bf16")
        case "mi250":
            return amd.MFMA("CDNA2", "f32_32x32x8f16" if a == "f16" else "f32_32x32x8bf16_1k")
    fp8 = "_".join("fp8" if "e4m3" in name else "bf8" for name in names)
    return amd.MFMA(
        "CDNA3", {8: "f32_16x16x8_xf32", 16: f"f32_32x32x8_{a}"}.get(k, f"f32_32x32x16_{fp8}")
    )


def test_mmasim_is_given_the_parameters_of_its_own_instructions():
    pytest.importorskip("mmasim.nv_ptx")
    from qfast.conformance.oracles.units.simulator import model_of

    def parameters(model):
        found = {name: x for name, x in vars(model).items() if not name.endswith("_ptx")}
        return type(model), found

    for hardware in HARDWARE:
        if hardware.gpu != "avx512_bf16" and hardware.instruction is None:
            theirs = instruction_of(hardware).arithmetic_op
            assert parameters(model_of(hardware)) == parameters(theirs), hardware


def result_of(report, oracle):
    return re.search(rf"qref against {oracle} .* (\S+)\s*\n", report)[1]


def test_the_instruction_is_unavailable_where_the_processor_lacks_it(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "has_vdpbf16ps", lambda: False)
    assert run("--format", "bfloat16", "--oracle", "vdpbf16ps") == 2
    assert "needs a processor with avx512_bf16" in capsys.readouterr().err
    assert run("--format", "e8m0", "--oracle", "vdpbf16ps", "--oracle", "torch") == 0
    report = capsys.readouterr().out
    assert result_of(report, "vdpbf16ps") == "unavailable"
    assert "pip install" not in report


@pytest.mark.skipif(not cpu.has_vdpbf16ps(), reason="this processor lacks avx512_bf16")
def test_the_instruction_itself():
    assert run("--format", "bfloat16", "--oracle", "vdpbf16ps") == 0


@pytest.mark.parametrize(("order", "status"), [((1, 0), 0), ((0, 1), 1)])
def test_a_stand_in_for_the_instruction_is_judged(order, status, monkeypatch):
    """MPFR's fused multiply-adds, with no limit on the exponent until they are flushed."""
    gmpy2 = pytest.importorskip("gmpy2")
    context = gmpy2.context(precision=24)

    def flushed(x):
        return x * 0 if abs(x) < 2.0**-126 else x

    def dot(a, b, c):
        for k in order:
            operands = (gmpy2.mpfr(flushed(x), 53) for x in (a[k], b[k], c))
            c = flushed(float(context.fma(*operands)))
            c = c * np.inf if abs(c) >= 2.0**128 else c
        return c

    def instruction(*operands):
        return torch.tensor(list(map(dot, *(x.tolist() for x in operands))))

    monkeypatch.setattr(cpu, "has_vdpbf16ps", lambda: True)
    monkeypatch.setattr(cpu, "vdpbf16ps", instruction)
    assert run("--format", "bfloat16", "--oracle", "vdpbf16ps") == status
