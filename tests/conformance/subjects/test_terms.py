"""Subjects as they are written: their inputs, their results, and what goes unchecked."""

import json
import shlex

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast import encode, quantize
from qfast._cli import main
from qfast.conformance import check
from qfast.conformance.expected.distance import steps_apart
from qfast.conformance.expected.results import Tally
from qfast.conformance.subjects.terms import KINDS

from ..test_subjects import FAULTS, e4m3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("fmt", ["e4m3", "fixed(10)", "nf4"])
def test_a_16_bit_subject_gets_every_input_and_may_answer_in_either_dtype(fmt, dtype):
    seen = []

    def subject(x):
        seen.append(x.clone())
        return quantize(x, fmt)

    assert check(subject, fmt, input=dtype)
    assert {x.dtype for x in seen} == {getattr(torch, dtype)}
    assert len(torch.cat(seen).nan_to_num(0, 0, 0).view(torch.int16).unique()) > 63_000
    assert check(lambda x: quantize(x.float(), fmt), fmt, input=dtype)
    times = sum(int((x == 0.3359375).sum()) for x in seen)
    one_fault = check(lambda x: quantize(x, fmt).masked_fill(x == 0.3359375, 2), fmt, input=dtype)
    assert (one_fault.passed, one_fault.mismatches) == (False, times)


def test_a_narrow_result_is_no_excuse_for_a_float32_input():
    assert not check(lambda x: quantize(x, "fixed(10)").bfloat16(), "fixed(10)")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_numpy_subject(dtype):
    narrow = pytest.importorskip("ml_dtypes").float8_e5m2

    def subject(x):
        assert (type(x), x.dtype.name) == (np.ndarray, dtype)
        with np.errstate(all="ignore"):
            return x.astype(np.float32).astype(narrow)

    options = {"input": dtype, "array": "numpy"}
    assert check(subject, "e5m2", **options)
    assert check(subject, "e5m2", returns="codes", **options)
    assert not check(subject, "e5m2", "nearest_away", returns="codes", **options)


def test_a_numpy_subject_gets_its_noise_as_an_array():
    def subject(x, noise):
        assert isinstance(noise, np.ndarray)
        return encode(x, "e2m1", "stochastic", noise=noise)

    assert check(subject, "e2m1", "stochastic", input="float16", returns="codes", array="numpy")


def nibbles(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


@pytest.mark.parametrize(
    ("fmt", "subject"),
    [
        ("e5m2", lambda x: x.to(torch.float8_e5m2)),
        ("e5m2", lambda x: x.to(torch.float8_e5m2).view(torch.int8)),
        ("e4m3", lambda x: encode(x, "e4m3").long()),
        ("int4", lambda x: x.round().clamp(-8, 7).to(torch.int8)),
        ("int4", lambda x: encode(x, "int4")),
        ("e2m1", lambda x: nibbles(encode(x, "e2m1"))),
        ("fixed(24,4)", lambda x: (x.double() * 16).round().clamp(-(2**23), 2**23 - 1).int()),
    ],
)
def test_codes_in_the_dtypes_that_kernels_return(fmt, subject):
    assert check(subject, fmt, input="bfloat16", returns="codes")
    assert not check(subject, fmt, "nearest_away", input="bfloat16", returns="codes")


@pytest.mark.parametrize(
    ("fmt", "codes"),
    [
        ("e2m1", lambda x: encode(x, "e2m1") | 16 * (x == 3).byte()),
        ("e4m3", lambda x: encode(x, "e4m3").int().masked_fill(x.isnan(), 256)),
        ("e4m3", lambda x: encode(x, "e4m3").int().masked_fill(x.isnan(), -1)),
        ("fixed(8,symmetric=true)", lambda x: encode(x, "int8")),
        # It has not flushed, though the format decodes those codes as zero.
        ("float(4,3,specials=fn,subnormals=flush)", lambda x: encode(x, "e4m3", "toward_zero")),
    ],
)
def test_what_is_no_code_fails_whatever_is_allowed(fmt, codes):
    ignore = [kind for kind in KINDS if kind != "scale"]
    verdict = check(codes, fmt, input="bfloat16", returns="codes", ignore=ignore, ulp=300)
    assert list(verdict.kinds) == ["invalid code"]
    assert not verdict


@pytest.mark.parametrize(
    ("fmt", "returns", "subject", "error"),
    [
        ("e4m3", "codes", e4m3, "does not hold codes of 8 bits"),
        ("e4m3", "codes", lambda x: nibbles(encode(x, "e4m3")), "returned the shape"),
        ("e4m3", "values", lambda x: (x, x), "codes,scales"),
        ("e4m3", "values", lambda x: x.repeat(2), "returned the shape"),
        ("mxfp4", "codes,scales", lambda x: x.byte(), "not (codes, scales)"),
        ("mxfp4", "codes,scales", lambda x: (x.byte(), x.byte()), "scales of shape"),
        ("mxfp4", "codes,scales", lambda x: (x.byte(), x[:, ::32], 1.0), "does not have"),
    ],
)
def test_a_result_of_another_form_fails(fmt, returns, subject, error):
    verdict = check(subject, fmt, returns=returns, input="bfloat16")
    assert not verdict
    assert error in verdict.errors[0]


def test_an_input_with_no_defined_result_is_counted_and_withheld():
    lengths = []

    def subject(x):
        assert not x.isnan().any()
        lengths.append(len(x))
        return quantize(x, "e2m1")

    verdict = check(subject, "e2m1", input="bfloat16")
    assert (verdict.passed, verdict.cases, verdict.unchecked) == (True, sum(lengths) - 254, 254)
    assert "254 not checked: no defined result (254)" in str(verdict)
    assert check(e4m3, "e4m3", input="bfloat16").unchecked == 0


def test_a_result_that_has_no_code_is_not_checked():
    options = {"input": "bfloat16", "returns": "codes", "overflow": "ignore"}
    verdict = check(lambda x: encode(x, "e4m3"), "e4m3", **options)
    past = int(torch.tensor(np.inf).bfloat16().view(torch.int16)) - 0x43E8  # 464 rounds to 448
    assert (verdict.passed, verdict.unchecked) == (True, 2 * past)


def test_nan_that_is_asked_for_on_overflow_is_checked():
    assert not check(lambda x: quantize(x, "e2m1"), "e2m1", overflow="nan", input="bfloat16")


@pytest.mark.parametrize("kind", FAULTS)
def test_a_kind_is_excused_by_ignoring_it_and_by_no_other(kind):
    subject, _ = FAULTS[kind]
    strict, lenient = (check(subject, "e4m3", input="float16", ignore=i) for i in ((), [kind]))
    assert (lenient.passed, lenient.unchecked) == (True, strict.mismatches)
    assert lenient.cases + lenient.unchecked == strict.cases
    assert f"ignored {kind} ({strict.mismatches:,})" in str(lenient)
    others = [other for other in KINDS if other not in (kind, "scale")]
    assert kind in check(subject, "e4m3", input="float16", ignore=others).kinds


@pytest.mark.parametrize(
    ("kind", "x", "result"),
    [
        ("NaN", 3.0, np.nan),
        ("subnormals", 2.0**-8, 100.0),
        ("subnormals", 2.0**-8, -(2.0**-8)),
        ("ties", 1.0625, 1.25),
        ("overflow", 448.0, np.nan),
        ("direction", 1.0, 1.125),
        ("direction", -(2.0**-12), 0.0),
    ],
)
def test_an_ignored_kind_excuses_only_what_its_own_fault_gives(kind, x, result):
    verdict = check(
        lambda t: e4m3(t).masked_fill(t == x, result), "e4m3", input="float16", ignore=kind
    )
    assert (verdict.passed, verdict.mismatches, verdict.unchecked) == (False, 1, 0)
    assert kind not in verdict.kinds


def test_a_run_in_which_nothing_was_checked_does_not_pass():
    def subject(x):
        y = quantize(x, "e5m2")
        return torch.where(y.isnan(), 1, torch.where(y == 0, -y, y * 0.9).clamp(-1e9, 1e9))

    ignore = [kind for kind in KINDS if kind != "scale"]
    verdict = check(subject, "e5m2", input="bfloat16", ignore=ignore)
    assert (verdict.passed, verdict.cases, verdict.mismatches) == (False, 0, 0)
    assert str(verdict).startswith("FAILED: nothing was checked")


@pytest.mark.parametrize("returns", ["values", "codes"])
def test_ulp_allows_that_many_steps_and_reports_the_largest(returns):
    twos = []

    def subject(x):
        twos.append(int((x == 2).sum()))
        y = e4m3(x, "toward_zero").masked_fill(x == 2, 1.625)
        return y if returns == "values" else encode(y, "e4m3")

    verdicts = [check(subject, "e4m3", input="bfloat16", returns=returns, ulp=n) for n in (0, 2, 3)]
    assert [(v.passed, v.largest_ulp) for v in verdicts] == [(False, None), (False, 3), (True, 3)]
    twos.clear()
    assert check(subject, "e4m3", input="bfloat16", returns=returns, ulp=3).unchecked == 0
    assert verdicts[1].mismatches == sum(twos)
    assert "The largest error is 3 ulp, with 2 allowed" in str(verdicts[1])


@pytest.mark.parametrize("result", [np.nan, np.inf, 2.01])
def test_no_ulp_allows_what_is_not_a_finite_value(result):
    def subject(x):
        return quantize(x, "e5m2").masked_fill(x == 2, result)

    assert check(subject, "e5m2", input="bfloat16", ulp=1000).mismatches == 1


@pytest.mark.parametrize(
    ("spec", "a", "b", "steps"),
    [
        ("e2m1", -0.5, 6, 8),
        ("posit(8,0)", 1, 2, 32),
        ("float32", 1, 1 + 2**-22, 2),
        ("float32", -(2**-149), 2**-149, 2),
        ("float(8,23,subnormals=flush)", 0, 2**-126, 1),
        ("float64", 2.0**1000, 2.0**1000 + 2.0**948, 1),
        ("int32", -(2**31), 5, 2**31 + 5),
        ("int32", 0, 2**31, np.inf),
    ],
)
def test_steps_between_values(spec, a, b, steps):
    a, b = np.array([[a], [b]], float)
    assert steps_apart(qref.get_format(spec), a, b).tolist() == [steps]


@pytest.mark.parametrize(
    ("fmt", "options", "message"),
    [
        ("e4m3", {"input": "float64"}, "Choose from: float32"),
        ("e4m3", {"array": "jax"}, "Choose from: torch"),
        ("e4m3", {"array": "numpy", "device": "meta"}, "meta"),
        ("e4m3", {"returns": "codes,scales"}, "has no scales"),
        ("mxfp4", {"returns": "codes"}, "'codes,scales'"),
        ("float64", {"returns": "codes"}, "over 32 bits"),
        ("e4m3", {"ulp": -1}, "ulp must be"),
        ("e4m3", {"ignore": ["nans"]}, "Choose from: NaN"),
        ("e4m3", {"ignore": ["scale"]}, "has no scales"),
        ("e4m3", {"ignore": ["ties"], "rounding": "to_odd"}, "no such mismatch"),
        ("nvfp4", {"ignore": ["scale"]}, "two_level"),
        ("mxfp4", {"ignore": ["other"]}, "hide a wrong scale"),
    ],
)
def test_terms_that_cannot_hold_are_refused(fmt, options, message):
    with pytest.raises(ValueError, match=message):
        check(e4m3, fmt, **options)


@pytest.mark.parametrize("flag", ["--input=float32", "--returns=codes", "--ulp=0", "--ignore=NaN"])
def test_the_flags_need_a_subject(flag, capsys):
    assert main(["conformance", flag]) == 2
    assert "is for a --subject" in capsys.readouterr().err


SOURCE = """
import qfast

def fp4(x):
    y = qfast.quantize(x, "e2m1", "nearest_away")
    y[x == 1] = 3
    return qfast.encode(y, "e2m1")
"""


@pytest.mark.slow
def test_the_flags_reach_the_report_and_its_replay(tmp_path, monkeypatch, capfd):
    (tmp_path / "kernels.py").write_text(SOURCE, "utf-8")
    monkeypatch.chdir(tmp_path)
    terms = {"input": "float16", "returns": "codes", "array": "numpy", "ulp": 1}
    flags = [f"--{name}={value}" for name, value in terms.items()] + ["--ignore=ties,sign of zero"]
    command = ["conformance", "--subject=kernels:fp4", "--format=e2m1", "--level=3", *flags]
    assert main([*command, "--json=r.json"]) == 1
    printed = capfd.readouterr().out
    stored = json.loads((tmp_path / "r.json").read_bytes())
    assert stored["options"].items() >= (terms | {"ignore": ["sign of zero", "ties"]}).items()
    assert [stored[key] for key in ("unchecked", "largest_ulp")] == [2 * 2046, 3]
    assert stored["checks"][1]["mismatches"] == 1  # the sweep has each input once
    assert [Tally.from_dict(entry).as_dict() for entry in stored["checks"]] == stored["checks"]
    assert main(["report", "r.json", "--html=r.html"]) == 0
    assert capfd.readouterr().out == printed
    assert "4,092 not checked" in (tmp_path / "r.html").read_text("utf-8")

    replay = shlex.split(stored["checks"][1]["cells"][0]["first"][0]["replay"])
    assert main([*replay[1:], "--json=again.json"]) == 1
    assert json.loads((tmp_path / "again.json").read_bytes())["options"] == stored["options"] | {
        "overflow": "standard"
    }


def test_qfast_is_not_asked_for_a_verdict(monkeypatch):
    monkeypatch.setattr(qfast, "quantize", lambda x, *_, dtype=None, **__: x.to(dtype))
    assert not check(lambda x: x, "e4m3", input="bfloat16", ignore=["direction", "ties"], ulp=1)


@pytest.mark.parametrize(
    ("fmt", "dtype", "group"),
    [
        ("e4m3", "float32", 8),
        ("e4m3", "bfloat16", 4),
        ("nf4", "float16", 16),
        ("mxfp4", "float32", 64),
    ],
)
def test_a_wrong_loop_over_the_last_elements_fails(fmt, dtype, group):
    def subject(x):
        y, whole = quantize(x, fmt), x.numel() // group * group
        y.view(-1)[whole:] = quantize(x, fmt, "toward_zero").view(-1)[whole:]
        return y

    assert not check(subject, fmt, input=dtype)


@pytest.mark.parametrize("pattern", [0x7F800020, 0x00000800])
def test_a_test_for_nan_or_zero_that_omits_one_bit_fails(pattern):
    def subject(x):
        cleared = (x.view(torch.int32) == pattern) * (pattern & 0xFFFF)
        x = (x.view(torch.int32) - cleared).int().view(torch.float32)
        return quantize(x, "e5m2", "toward_positive")

    assert not check(subject, "e5m2", "toward_positive")
