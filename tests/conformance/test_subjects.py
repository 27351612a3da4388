"""Judging other people's quantizers."""

import json
import shlex
import sys
import threading

import pytest
import torch

from qfast import quantize
from qfast._cli import main
from qfast.conformance import assert_conforms, check


def e4m3(x, *arguments, **options):
    return quantize(x, "e4m3", *arguments, **options)


@pytest.mark.parametrize(
    "fmt",
    [
        "e5m2",
        "e8m0",
        "int4",
        "posit(7,3)",
        pytest.param("float32", marks=pytest.mark.slow),
        "nf4",
        "mxfp4",
        "nvfp4",
        "scaled(e2m1,(4,4))",
        "scaled(e4m3,channel,scale=float32,rule=absmax)",
    ],
)
def test_a_right_quantizer_passes(fmt):
    verdict = check(lambda x: quantize(x, fmt), fmt)
    assert (verdict.passed, verdict.mismatches, verdict.errors) == (True, 0, [])
    assert verdict.cases > 400


@pytest.mark.parametrize(
    "fmt", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("e2m1", "nf4")), "mxfp4"]
)
def test_a_stochastic_one_is_given_the_noise(fmt):
    def subject(x, noise):
        return quantize(x, fmt, "stochastic_c", noise=noise, random_bits=5)

    assert_conforms(subject, fmt, "stochastic_c", random_bits=5)
    assert not check(subject, fmt, "stochastic_c", random_bits=6)


FAULTS = {
    "ties": (lambda x: e4m3(x, "nearest_away"), "e4m3, nearest_away, overflow=standard"),
    "overflow": (lambda x: e4m3(x, overflow="nan"), "e4m3, nearest_even, overflow=nan"),
    "subnormals": (
        lambda x: e4m3(x) * (x.abs() >= 2**-6),
        "float(4,3,specials=fn,subnormals=flush), nearest_even, overflow=standard",
    ),
    "sign of zero": (
        lambda x: e4m3(x) + 0,
        "float(4,3,bias=7,specials=p3109), nearest_even, overflow=saturate",
    ),
    "NaN": (lambda x: e4m3(x).nan_to_num(7), None),
    "rounded twice": (
        lambda x: e4m3(x.bfloat16().float()),
        "e4m3, nearest_even, overflow=standard, after rounding to bfloat16",
    ),
    "direction": (lambda x: e4m3(x, "toward_zero"), "e4m3, toward_zero, overflow=standard"),
    "other": (lambda x: e4m3(x).masked_fill(x == 3, 100), None),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_sorted_into_its_kind_and_matched(kind):
    subject, match = FAULTS[kind]
    verdict = check(subject, "e4m3")
    assert verdict.kinds == {kind: verdict.mismatches}
    assert verdict.matches[:1] == ([match] if match else [])
    assert f"MISMATCH ({kind})" in str(verdict)


@pytest.mark.parametrize(
    ("fmt", "actual", "options", "kind", "match"),
    [
        ("mxfp4", "scaled(e2m1,32,rule=rceil)", {}, "scale", "rule=rceil"),
        ("mxfp4", "mxfp4", {"rounding": "nearest_away"}, "ties", "nearest_away"),
        ("posit(6,2)", "posit(6,2)", {"rounding": "nearest_up"}, "ties", "nearest_up"),
        ("int8", "fixed(8,symmetric=true)", {}, "overflow", "symmetric=true"),
        ("int8", "int8", {"overflow": "wrap"}, "overflow", "overflow=wrap"),
        ("e4m3", "float(4,3,specials=none)", {}, "overflow", "specials=none"),
    ],
)
def test_another_rule_or_format_is_named(fmt, actual, options, kind, match):
    verdict = check(lambda x: quantize(x, actual, **options), fmt)
    assert list(verdict.kinds) == [kind]
    assert match in verdict.matches[0]


def test_a_subject_that_draws_its_own_noise_is_told_so():
    with pytest.raises(AssertionError, match="its own noise"):
        assert_conforms(lambda x: e4m3(x, "stochastic"), "e4m3")


def test_a_subject_may_overwrite_its_input_or_return_another_dtype():
    assert check(lambda x: e4m3(x, out=x), "e4m3")
    assert check(lambda x: x.to(torch.float8_e5m2), "e5m2")
    assert not check(lambda x: e4m3(x).double() * (1 + 2**-40), "e4m3")


@pytest.mark.parametrize(
    ("subject", "error"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: sys.exit(0), "raised SystemExit"),
        (lambda x: x[1:], "returned the shape"),
        (lambda x: None, "returned a NoneType"),
        (lambda x: x > 0, "torch.bool"),
    ],
)
def test_a_subject_with_no_answer_fails(subject, error):
    verdict = check(subject, "e2m1")
    assert not verdict
    assert error in verdict.errors[0]


def test_escape_codes_in_a_subjects_name_and_exception_are_shown_as_text():
    def subject(x):
        raise ValueError("\x1b[2Jgone\x07")

    subject.__qualname__ = "\x1b[31mred"
    verdict = check(subject, "e2m1")
    assert r"\x1b[2Jgone\x07" in verdict.errors[0]
    assert r"\x1b[31mred raised ValueError: \x1b[2Jgone\x07" in verdict.report
    assert verdict.report.replace("\n", "").isprintable()


def test_a_function_that_hangs_is_left_behind():
    release = threading.Event()
    verdict = check(lambda x: release.wait(), "e2m1", timeout=0.05)
    release.set()
    assert (verdict.passed, verdict.errors) == (False, ["gave no answer in 0.05 s."])


SOURCE = """
import os, time, qfast

def rare(x):
    print("chatter")
    return qfast.quantize(x, "e2m1").masked_fill(x == 1.2345678, 6)

def hangs(x):
    time.sleep(600)

def crashes(x):
    os.abort()

def shouts(x):
    raise ValueError(chr(27) + "[2J")
"""


@pytest.fixture
def judged(tmp_path, monkeypatch, capfd):
    (tmp_path / "kernels.py").write_text(SOURCE, "utf-8")
    monkeypatch.chdir(tmp_path)

    def run(subject, *flags):
        status = main(["conformance", "--subject", subject, "--format", "e2m1", *flags])
        return status, *capfd.readouterr()

    return run


@pytest.mark.slow
def test_level_3_finds_one_wrong_input(judged, tmp_path):
    shard = f"{0x3F9E0651 // 2**20 + 1}/4096"
    status, report, _ = judged("kernels:rare", "--level", "3", "--shard", shard, "--json", "r.json")
    assert status == 1
    assert "chatter" not in report
    stored = json.loads((tmp_path / "r.json").read_bytes())
    assert (stored["checks"][1]["cases"], stored["checks"][1]["mismatches"]) == (2**20, 1)
    assert stored["diagnosis"]["kinds"] == {"other": 1}
    replay = shlex.split(stored["checks"][1]["cells"][0]["first"][0]["replay"])
    assert replay[-6:] == ["--level", "3", "--shard", shard, "--subject", "kernels:rare"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "error"),
    [("kernels:hangs", "no answer in 0.5 s"), ("kernels.py:crashes", "with a signal")],
)
def test_a_process_that_hangs_or_crashes_is_reported(subject, error, judged):
    status, report, _ = judged(subject, "--timeout", "0.5" if "hang" in subject else "60")
    assert status == 1
    assert error in report
    assert report.splitlines()[-1].startswith("FAILED")


@pytest.mark.slow
def test_escape_codes_from_a_process_do_not_reach_the_terminal(judged):
    status, report, progress = judged("kernels:shouts")
    assert (status, r"ValueError: \x1b[2J" in report) == (1, True)
    assert "\x1b" not in report + progress


@pytest.mark.slow
def test_a_subject_that_is_not_there_is_bad_usage(judged):
    status, report, error = judged("kernels:absent")
    assert (status, report, len(error.splitlines())) == (2, "", 1)
    assert "has no attribute 'absent'" in error
