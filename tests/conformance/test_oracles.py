"""Known differences allow one value each, and the exception flags are held to two oracles."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import qref
from qfast._cli import main
from qfast.conformance.cases.selection import Selection
from qfast.conformance.cases.suite import Suite
from qfast.conformance.expected.reference import same_bits
from qfast.conformance.expected.results import Comparison
from qfast.conformance.oracles import ORACLES
from qfast.conformance.oracles.edge_operands import ARITY, operation_rows, special_rows
from qfast.conformance.oracles.known.differences import KNOWN_DIFFERENCES, explain
from qref import Flags
from qref._rounding import flags, request

pytestmark = pytest.mark.xdist_group("oracles")

ORACLE = {oracle.name: oracle for oracle in ORACLES}
RCEIL = "scaled(e4m3,32,rule=rceil)"
GROUPS = "scaled(int4,16,scale=float16,rule=minmax)"

# A part of each reason, and a format in which the oracle shows that difference.
SHOWN_IN = {
    "scale's reciprocal": "int8",
    "through an integer": "int8",
    "log2 of amax": "mxfp4",
    "twice that scale": "mxfp4",
    "zeros under rceil": RCEIL,
    "rceil one too low": RCEIL,
    "overflows float32": RCEIL,
    "zeros by infinity": "nvfp4_torchao",
    "format's epsilon": GROUPS,
    "before that is rounded": GROUPS,
    "only signed integers": "scaled(uint4,16,scale=float32,rule=minmax)",
    "gives -0": GROUPS,
    "value overflow": "scaled(int4,16,scale=float32,rule=symmetric)",
    "adds v and R": "e2m1",
    "no rule for a negative": "binary6p3ue",
    "below the smallest e8m0": "e8m0",
    "NaN into a zero": "e2m1",
    "unsigned format's zero": "ue5m3",
    "NaN for zero": "e8m0",
    "ties up": "e8m0",
    "two smallest e8m0": "e8m0",
    "drops the sign": "e8m0",
    "saturates e4m3fn": "e4m3",
    "bits that fma shifts out": "posit(16,2)",
    "bit after the rounding bit": "posit32",
    "rounds twice on the mi100": "bfloat16",
    "drops an infinite or NaN c": "float8_e5m2fnuz",
}
# Sampled operands seldom meet these. The first is a tie plus the smallest posit.
MISROUNDED_FMA = {
    "posit(16,2)": (1.5 * 2**5, (1 + 3 * 2**-9) * 2**5, 2.0**-56),
    "posit32": (1.0, 1.0, 3 * 2.0**-29),
}


@cache
def differing(name, spec, seed):
    pytest.importorskip(ORACLE[name].package)
    fmt = qref.get_format(spec)
    if name == "softposit":
        from qfast.conformance.oracles.posits import _size

        operands = MISROUNDED_FMA[spec]
        a, b, c = map(_size(fmt).posit, operands)
        columns = np.array(operands)[:, None]
        got = np.array([float(c.fma(a, b))])
        return [Comparison(fmt, tuple(columns), qref.fma(*columns, fmt), got, "fma")]
    with np.errstate(all="ignore"):
        found = ORACLE[name].comparisons(Suite(fmt, seed, thorough=False), Selection(seed=seed))
        return [comparison for comparison in found if comparison.differs().any()]


def examples(name, entry):
    """Comparisons with the real oracle, each with the cases that the entry excuses."""
    (spec,) = (spec for words, spec in SHOWN_IN.items() if words in entry.reason)
    for seed in range(40):
        found = [
            (c, c.differs() & cases)
            for c in differing(name, spec, seed)
            for reason, cases in explain(name, c)
            if reason == entry.reason and (c.differs() & cases).any()
        ]
        if found:
            return found[:3]
    pytest.fail(f"{name} no longer {entry.reason}")


def excused(name, comparison):
    masks = [cases for _, cases in explain(name, comparison)]
    return np.logical_or.reduce(masks) & comparison.differs()


def other_values(right, other):
    with np.errstate(all="ignore"):
        yield from (np.nextafter(right, np.inf), np.nextafter(right, -np.inf))
        yield from (-right, right * 2, right / 2, right * 1.5, -other, 2 * other - right)
    for constant in (0.0, -0.0, 1.0, -1.0, 12345.0, np.inf, -np.inf, np.nan):
        yield np.full_like(right, constant)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        pytest.param(name, entry, id=f"{name} {entry.reason[:40]}")
        for entry in KNOWN_DIFFERENCES
        for name in entry.oracles
    ],
)
def test_a_known_difference_allows_only_its_value(name, entry):
    if "release 2.13" in entry.reason and torch.__version__ < "2.13":
        pytest.skip("this torch gives NaN, as qref does")
    for comparison, cases in examples(name, entry):
        assert np.array_equal(excused(name, comparison), comparison.differs())
        for got in other_values(comparison.got, comparison.expected):
            changed = cases & ~same_bits(got, comparison.got)
            assert not (excused(name, replace(comparison, got=got)) & changed).any()
        # Nor does the known value hide a wrong answer from qref.
        wrong = replace(comparison, expected=np.full_like(comparison.got, 0.4375 * 2**-20))
        assert not (excused(name, wrong) & cases).any()


@pytest.mark.parametrize("spec", MISROUNDED_FMA)
@pytest.mark.parametrize("step", [-1, 1])
def test_an_ordinary_posit_fma_that_is_one_code_off_is_not_excused(spec, step):
    fmt = qref.get_format(spec)
    operands = qref.quantize(np.random.default_rng(0).normal(0, 2, (3, 40)), fmt)
    right = qref.fma(*operands, fmt)
    wrong = qref.decode(qref.encode(right, fmt).astype(np.int64) + step, fmt)
    for ours, theirs in ((right, wrong), (wrong, right)):
        comparison = Comparison(fmt, tuple(operands), ours, theirs, "fma")
        assert comparison.differs().all()
        assert not excused("softposit", comparison).any()


def test_a_run_fails_on_another_value_where_one_is_known(monkeypatch, capsys):
    right = torch.fake_quantize_per_channel_affine
    command = ["conformance", "--format", "int8", "--oracle", "torch"]
    assert main(command) == 0
    assert "fake-quantizes through an integer" in capsys.readouterr().out
    monkeypatch.setattr(
        torch,
        "fake_quantize_per_channel_affine",
        lambda x, *rest: right(x, *rest).masked_fill(x.isnan(), 7),
    )
    assert main(command) == 1


def softfloat_run(spec, *options):
    pytest.importorskip("softfloatpy")
    return main(["conformance", "--oracle", "softfloat", "--format", spec, *options])


@pytest.mark.parametrize("spec", ["float16", "float32", "float64", "bfloat16", "int32", "uint32"])
def test_softfloat_agrees_and_keeps_its_modes(spec):
    softfloatpy = pytest.importorskip("softfloatpy")
    before = softfloatpy.get_rounding_mode(), softfloatpy.get_tininess_mode()
    assert softfloat_run(spec, "--rounding", "toward_positive", "--seed", "3") == 0
    assert (softfloatpy.get_rounding_mode(), softfloatpy.get_tininess_mode()) == before


def without(flag):
    return lambda right: lambda *arguments: right(*arguments) & ~flag


def always_tininess(when):
    return lambda right: lambda x, y, fmt, mode, _, draw: right(x, y, fmt, mode, when, draw)


FAULTS = {
    "no inexact": (request, "of_rounding", without(Flags.INEXACT)),
    "no overflow": (request, "of_rounding", without(Flags.OVERFLOW)),
    "no division by zero": (request, "of_operation", without(Flags.DIVIDE_BY_ZERO)),
    "0 x inf + NaN is quiet": (request, "of_operation", lambda f: lambda x, xs, _: f(x, xs)),
    "no NaN signals": (request, "holds_signalling", lambda f: lambda x: f(x) & False),
    "tininess always before": (flags, "_is_tiny", always_tininess("before")),
    "tininess always after": (flags, "_is_tiny", always_tininess("after")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_softfloat_catches_a_wrong_flag(fault, monkeypatch, capsys):
    module, name, spoil = FAULTS[fault]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    assert softfloat_run("float64", "--rounding", "nearest_even") == 1
    report = capsys.readouterr().out
    assert "the flags, from" in report
    assert "the result, from" not in report


@pytest.mark.parametrize("spec", ["bfloat16", "int32"])
def test_softfloat_catches_a_wrong_result(spec, monkeypatch, capsys):
    right = qref.quantize

    def ties_away(x, fmt, rounding=None, **options):
        return right(x, fmt, "nearest_away", **options)

    monkeypatch.setattr(qref, "quantize", ties_away)
    assert softfloat_run(spec, "--rounding", "nearest_even") == 1
    assert "the result, from" in capsys.readouterr().out


@pytest.mark.parametrize("spec", ["float16", "float32", "float64"])
@pytest.mark.parametrize("operation", ["mul", "fma"])
def test_the_operands_reach_where_the_two_kinds_of_tininess_differ(spec, operation):
    fmt = qref.get_format(spec)
    operands = qref.decode(operation_rows(fmt, operation, seed=0).T, fmt)
    before, after = (
        getattr(qref, operation)(*operands, fmt, flags=True, tininess=tininess)[1]
        for tininess in ("before", "after")
    )
    assert (before != after).any()
    assert {0, 1, 3, 5} <= set(after.tolist())


def mpfr_flags(gmpy2, fmt, mode, operation, operands, tininess):
    def compute(**settings):
        context = gmpy2.context(precision=fmt.man_bits + 1, **{"round": mode} | settings)
        return getattr(context, operation)(*(gmpy2.mpfr(x, 53) for x in operands)), context

    top = (1 << fmt.exp_bits) - 1 - fmt.bias
    _, raised = compute(emin=2 - fmt.bias - fmt.man_bits, emax=top, subnormalize=True)
    # MPFR's own underflow is at the smallest subnormal, so tininess is read from a result that has
    # no limit on its exponent. Truncated, that is tiny exactly when the exact result is.
    unlimited, _ = compute(round=gmpy2.RoundToZero) if tininess == "before" else compute()
    tiny = -fmt.smallest_normal < unlimited < fmt.smallest_normal
    bits = (
        raised.inexact,
        raised.inexact and tiny,
        raised.overflow,
        raised.divzero,
        raised.invalid,
    )
    return sum(bit << place for place, bit in enumerate(bits))


@pytest.mark.parametrize("spec", ["float(3,2)", "float(4,3)", "bfloat16", "float(6,17,bias=20)"])
def test_the_flags_of_other_widths_equal_those_of_mpfr(spec):
    gmpy2 = pytest.importorskip("gmpy2")
    from qfast.conformance.oracles.mpfr import _MODES

    fmt, seen = qref.get_format(spec), set()
    for operation in ARITY:
        codes = np.vstack([operation_rows(fmt, operation, 1), special_rows(fmt, operation)[::5]])
        # MPFR calls every NaN result invalid, even one that only passes a quiet NaN on.
        rows = [row for row in qref.decode(codes, fmt).tolist() if not any(map(math.isnan, row))]
        for rounding, mode in _MODES.items():
            for tininess in ("after", "before"):
                _, ours = getattr(qref, operation)(
                    *np.array(rows).T, fmt, rounding, flags=True, tininess=tininess
                )
                theirs = [mpfr_flags(gmpy2, fmt, mode, operation, row, tininess) for row in rows]
                assert ours.tolist() == theirs, (operation, rounding, tininess)
                seen.update(theirs)
    assert seen == {0, 1, 3, 5, 8, 16}
