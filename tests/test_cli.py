import pytest

import qfast
from qfast._cli import main


def test_show_prints_limits_and_values(capsys):
    assert main(["show", "E2M1"]) == 0
    report = capsys.readouterr().out
    assert "max                6.0" in report
    assert "0.0 0.5 1.0 1.5 2.0 3.0 4.0 6.0" in report


@pytest.mark.parametrize(
    "spec",
    [
        "float64",
        "float16",
        "e8m0",
        "int1",
        "posit(2,4)",
        "fixed(8,8)",
        "nf4",
        "nvfp4",
        "table([5])",
    ],
)
def test_show_is_short_for_any_format(spec, capsys):
    assert main(["show", spec]) == 0
    report = capsys.readouterr().out
    assert repr(qfast.get_format(spec).min) in report
    assert len(report.splitlines()) < 100


def test_show_lists_the_names(capsys):
    assert main(["show"]) == 0
    assert set(qfast.format_names()) <= set(capsys.readouterr().out.split())


def test_info(capsys):
    assert main(["info"]) == 0
    assert ", ".join(qfast.backends()) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required"),
        (["frobnicate"], "invalid choice"),
        (["show", "e6m9"], "float(6,9)"),
        (["show", "float(\n4,\n0)"], "no room"),
        (["show", "(" * 5_000_000], "format text is too long"),
        (["conformance", "--level", "9"], "--level"),
        (["conformance", "--format", "posit(40)"], "width"),
        (["conformance", "--rounding", "best"], "rounding mode"),
        (["conformance", "--backend", "abacus"], "abacus"),
        (["conformance", "--oracle", "delphi"], "delphi"),
        (["conformance", "--overflow", "spill"], "overflow rule"),
        (["conformance", "--format", "posit8", "--overflow", "wrap"], "does not apply"),
        (["conformance", "--format", "posit8", "--oracle", "torch"], "nothing was checked"),
        (["conformance", "--seed", "-1"], "seed"),
        (["conformance", "--device", "abacus"], "--device abacus is not usable"),
        (["conformance", "--device", "meta"], "--device meta is not usable"),
        (["bench", "--threads", "0"], "--threads"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_usage_gives_one_line_and_status_2(arguments, cause, capsys):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    lines = err.splitlines()[-1:] if cause == "nothing was checked" else err.splitlines()
    assert (out, len(lines)) == ("", 1)
    assert lines[0].startswith("qfast: error:")
    assert cause in lines[0]
