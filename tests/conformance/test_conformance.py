"""The checker is itself checked: planted faults must fail a run."""

import dataclasses
import shlex
import sys

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast._backends.prepare import _cached
from qfast._cli import main
from qfast._plan import rounding as _constants
from qfast._plan.plan import make_plan
from qfast.conformance.cases.direct import ask_qref
from qfast.conformance.cases.selection import Selection
from qfast.conformance.cases.suite import Suite
from qfast.conformance.expected import reference
from qfast.conformance.oracles import ORACLES
from qfast.conformance.runner.schedule import Schedule
from qfast.conformance.subjects.subject import backend_subject
from qref._core import names
from qref._formats import overflow_rules
from qref._rounding import listed
from qref._scale_rules import floor

from ..support.helpers import assert_same_bits

quantize = qfast.quantize

TESTED_APART = ("torchao", "compressed_tensors", "en_dtypes", "softfloat", "mmasim", "vdpbf16ps")


def swap(name, old, new):
    def fault(x, fmt, rounding, **options):
        options["rounding"] = rounding
        if options[name] == old:
            options[name] = new
        return quantize(x, fmt, **options)

    return fault


def before(change):
    return lambda x, *arguments, **options: quantize(change(x), *arguments, **options)


def after(change):
    return lambda x, *arguments, **options: change(x, quantize(x, *arguments, **options))


def draws_differently(name, change):
    def fault(x, fmt, rounding, **options):
        if options[name] is not None:
            options[name] = change(options[name])
        return quantize(x, fmt, rounding, **options)

    return fault


def skips_the_last_element(x, fmt, rounding, *, out, **options):
    out[..., :-1] = quantize(x, fmt, rounding, **options)[..., :-1]
    return out


FAULTS = {
    "ties away": swap("rounding", "nearest_even", "nearest_away"),
    "ties up for away": swap("rounding", "nearest_away", "nearest_up"),
    "b for c": swap("rounding", "stochastic_c", "stochastic_b"),
    "overflow to NaN": swap("overflow", "standard", "nan"),
    "a lost random bit": draws_differently("noise", lambda noise: noise & ~1),
    "a 32-bit seed": draws_differently("seed", lambda seed: seed % 2**32),
    "a 32-bit offset": draws_differently("offset", lambda offset: offset % 2**32),
    "rounded twice": before(lambda x: x.float().to(x.dtype)),
    "subnormals flushed": before(lambda x: x * (x.abs() >= torch.finfo(x.dtype).tiny)),
    "no -0": after(lambda x, y: y + 0),
    "NaN to zero": after(lambda x, y: y.masked_fill(x.isnan(), 0)),
    "one float16 input": after(
        lambda x, y: y + (x == 1.3369140625) if x.dtype == torch.half else y
    ),
    "a short loop": skips_the_last_element,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_and_replays(fault, monkeypatch, capsys):
    monkeypatch.setattr(qfast, "quantize", FAULTS[fault])
    assert main(["conformance", "--format", "e4m3", "--backend", "scalar", "--seed", "5"]) == 1
    report = capsys.readouterr().out
    assert "FAILED" in report.splitlines()[-1]
    first = report[report.index("MISMATCH") :].split("\n\n")[0]
    assert all(f"\n  {word} " in first for word in ("input", "expected", "got", "replay"))

    replay = shlex.split(first.split("replay")[1])
    assert main(replay[1:]) == 1
    assert first in capsys.readouterr().out
    monkeypatch.undo()
    assert main(replay[1:]) == 0


def test_a_fault_in_one_format_fails_a_run_of_many(monkeypatch):
    def fault(x, fmt, *arguments, **options):
        return quantize(x, "posit(5,0)" if fmt == qref.Posit(5, 1) else fmt, *arguments, **options)

    monkeypatch.setattr(qfast, "quantize", fault)
    formats = ["--format", "e2m1", "--format", "posit(5,1)", "--format", "int2"]
    assert main(["conformance", *formats, "--rounding", "to_odd", "--backend", "scalar"]) == 1


@pytest.mark.slow
def test_a_wrong_kernel_constant_fails(monkeypatch):
    kept = _constants._kept
    monkeypatch.setattr(_constants, "_kept", lambda *a: kept(*a)._replace(parity=0))
    try:
        _cached.cache_clear()
        make_plan.cache_clear()
        _constants._by_dropping_bits.cache_clear()
        assert (
            main(
                [
                    "conformance",
                    "--format",
                    "e4m3",
                    "--format",
                    "e5m2",
                    "--format",
                    "e2m1",
                    "--backend",
                    "scalar",
                ]
            )
            == 1
        )
    finally:
        _cached.cache_clear()
        make_plan.cache_clear()
        _constants._by_dropping_bits.cache_clear()


@pytest.fixture
def reference_ties_away(monkeypatch):
    takes_hi = reference.takes_hi
    monkeypatch.setattr(reference, "takes_hi", lambda _, *place: takes_hi("nearest_away", *place))
    reference._decisions.cache_clear()
    yield
    reference._decisions.cache_clear()


@pytest.mark.parametrize(
    "oracle",
    [oracle for oracle in ORACLES if oracle.name not in TESTED_APART],
    ids=lambda oracle: oracle.name,
)
def test_each_oracle_catches_a_wrong_reference(oracle, reference_ties_away):
    pytest.importorskip(oracle.package)
    fmt = "posit(9,2)" if oracle.name == "softposit" else "e5m2"
    assert (
        main(["conformance", "--format", fmt, "--rounding", "nearest", "--oracle", oracle.name])
        == 1
    )


def test_en_dtypes_catches_a_wrong_reference(monkeypatch):
    pytest.importorskip("en_dtypes")
    command = ["conformance", "--format", "hif8", "--oracle", "en_dtypes"]
    assert main(command) == 0
    goes_up = listed._goes_up
    monkeypatch.setattr(
        listed, "_goes_up", lambda x, fmt, i, _, draw: goes_up(x, fmt, i, "nearest_even", draw)
    )
    assert main(command) == 1


def test_the_audit_catches_a_wrong_lookup(reference_ties_away):
    selection = Selection((qref.get_format("e4m3"),), ("toward_zero",))
    assert Schedule(selection, [backend_subject("scalar")]).finish()[-1].failed > 0


def test_a_wrong_name_fails(monkeypatch):
    pytest.importorskip("ml_dtypes")
    wrong = qref.Float(4, 3, bias=10, specials="fnuz")
    monkeypatch.setitem(names._NAMED, "float8_e4m3b11fnuz", lambda: wrong)
    qref._core.text._parse.cache_clear()
    try:
        assert main(["conformance", "--format", "float8_e4m3b11fnuz", "--oracle", "ml_dtypes"]) == 1
    finally:
        qref._core.text._parse.cache_clear()


@pytest.mark.parametrize("spec", ["e2m1", "e8m0", "uint2", "fixed(53,-971)", "posit(5,3)"])
def test_the_lookup_tables_equal_qref(spec):
    suite = Suite(qref.get_format(spec), seed=1, thorough=False)
    checks = [(inputs, "standard") for inputs in suite.full[:1]]
    checks += [(suite.brief[3], rule) for rule in overflow_rules(suite.fmt)]
    for inputs, overflow in checks[suite.fmt.bits > 8 :]:
        for rounding in ("nearest_even", "toward_negative", "stochastic_c"):
            for case, answers in inputs.cases(rounding, overflow):
                assert_same_bits(answers, ask_qref(case))


def test_cases_hold_every_value_boundary_and_16_bit_input():
    fmt = qref.get_format("e4m3")
    float32, float64, *sixteen = Suite(fmt, seed=0, thorough=True).full
    values = np.array([*fmt.values(), 480])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf, -np.inf]])
    for x in (float32.x.numpy(), float64.x.numpy()):
        exact = points.astype(x.dtype)
        for wanted in (exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)):
            assert np.isin(wanted, x).all()
        assert np.isnan(x).any()
        assert np.signbit(x[x == 0]).tolist() == [False, True]
    assert [len(inputs.x.view(torch.int16).unique()) for inputs in sixteen] == [1 << 16] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", ["fixed(1,-1023)", "table([5])", "scaled(e8m0,1)", "scaled(e2m1,1000000000000)"]
)
def test_extreme_formats_pass(spec):
    assert main(["conformance", "--format", spec, "--rounding", "nearest"]) == 0


def test_a_missing_oracle_is_unavailable_and_not_passed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gfloat", None)
    assert main(["conformance", "--format", "e2m1", "--rounding", "nearest"]) == 0
    report = capsys.readouterr().out
    (row,) = (line for line in report.splitlines() if line.startswith("qref against gfloat"))
    assert row.split()[-1] == "unavailable"
    assert ".[conformance]" in report
    assert main(["conformance", "--format", "e2m1", "--oracle", "gfloat"]) == 2
    assert "gfloat is not installed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spec", "wrong"),
    [
        ("mxfp4", "scaled(e2m1,32,rule=even)"),
        ("mxfp8", "scaled(e4m3,16)"),
        ("scaled(e4m3,32,rule=rceil)", "scaled(e4m3,32,rule=ceil)"),
        ("nvfp4", "nvfp4_torchao"),
        ("table([1,4,16],thresholds=[2,8])", "table([1,4,16],thresholds=[2,8.000001])"),
    ],
)
def test_a_neighbouring_format_fails(spec, wrong, monkeypatch):
    monkeypatch.setattr(
        qfast, "quantize", lambda x, _, *rest, **options: quantize(x, wrong, *rest, **options)
    )
    assert (
        main(["conformance", "--format", spec, "--rounding", "nearest", "--backend", "scalar"]) == 1
    )


def in_a_fast_loop(x, axis):
    """Whether a kernel's loop for long dense runs of ordinary blocks would take all of `x`."""
    sizes = x[x != 0].abs().double()
    whole = x.ndim == 2 and x.shape[-1] % 32 == x.shape[axis] % 16 == 0 and x.numel() >= 3072
    return whole and bool(sizes.max() < 2**16)


def without_negative_zero(x, fmt, rounding, **options):
    return quantize(x, fmt, rounding, **options) + 0


def with_ties_away(x, fmt, _, **options):
    return quantize(x, fmt, "nearest_away", **options)


@pytest.mark.parametrize(
    ("spec", "rounding", "dtype", "axis", "fault"),
    [
        ("mxfp4", "nearest_even", torch.bfloat16, -1, with_ties_away),
        ("mxfp8", "nearest_even", torch.float16, 0, without_negative_zero),
        ("nvfp4", "nearest_even", torch.bfloat16, 0, with_ties_away),
        ("nvfp4", "stochastic", torch.float32, -1, FAULTS["a lost random bit"]),
        ("mxfp4", "stochastic", torch.bfloat16, 0, FAULTS["a 32-bit offset"]),
    ],
)
def test_a_fault_in_a_fast_loop_alone_fails(spec, rounding, dtype, axis, fault, monkeypatch):
    def faulty(x, *arguments, **options):
        chosen = (x.dtype, options.get("axis")) == (dtype, axis) and in_a_fast_loop(x, axis)
        return (fault if chosen else quantize)(x, *arguments, **options)

    monkeypatch.setattr(qfast, "quantize", faulty)
    selection = Selection((qref.get_format(spec),), (rounding,))
    assert Schedule(selection, [backend_subject("scalar")]).finish()[0].failed > 0


def test_a_fault_at_the_end_of_a_tables_bucket_fails(monkeypatch):
    def fault(x, y):
        return y.masked_fill(x.view(torch.int32) == 0x4049FFFF, 0) if x.itemsize == 4 else y

    monkeypatch.setattr(qfast, "quantize", after(fault))
    assert main(["conformance", "--format=takum8", "--rounding=nearest", "--backend=scalar"]) == 1


def test_each_backend_is_judged_on_its_own_results():
    right = backend_subject("scalar")
    wrong = right._replace(answer=lambda case: right.answer(case) + 0)
    selection = Selection((qref.get_format("e2m1"),), ("toward_zero",))
    tallies = Schedule(selection, [right, wrong, wrong, right]).finish()
    assert [tally.failed > 0 for tally in tallies[:4]] == [False, True, True, False]
    assert len({tally.cases for tally in tallies[:4]}) == 1


@pytest.mark.parametrize(
    ("spec", "function", "fault"),
    [
        ("e5m2", "encode", lambda codes: codes & 0x7F),
        ("posit8", "decode", torch.nan_to_num),
        (
            "mxfp4",
            "pack",
            lambda packed: dataclasses.replace(packed, scales=packed.scales.clamp(min=1)),
        ),
    ],
)
def test_wrong_codes_fail(spec, function, fault, monkeypatch):
    right = getattr(qfast, function)
    monkeypatch.setattr(qfast, function, lambda *rest, **options: fault(right(*rest, **options)))
    assert (
        main(["conformance", "--format", spec, "--rounding", "nearest", "--backend", "scalar"]) == 1
    )


@pytest.mark.parametrize("oracle", ["gfloat", "torchao"])
def test_the_block_oracles_catch_a_wrong_rule(oracle, monkeypatch):
    pytest.importorskip(oracle)
    right = floor.floor_log2
    monkeypatch.setattr(floor, "floor_log2", lambda amax: right(amax * 9 / 8))
    assert main(["conformance", "--format", "mxfp4", "--oracle", oracle]) == 1


@pytest.mark.slow
def test_spawned_workers_give_the_same_tally():
    """A GPU's subjects cannot be forked."""
    selection = Selection(tuple(map(qref.get_format, ("e2m1", "int2"))), ("to_odd",))
    subject = backend_subject("portable")
    forked = Schedule(selection, [subject], ORACLES[:2]).finish(workers=2)
    spawned = Schedule(selection, [subject._replace(device="elsewhere")], ORACLES[:2]).finish(
        workers=2
    )
    assert [tally.cases for tally in spawned] == [tally.cases for tally in forked]
    assert spawned[-2].cases > 0 == spawned[-2].failed
