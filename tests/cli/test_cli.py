import pytest

import qfast
from qfast._cli import main
from qfast._cli.format_plot import survey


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


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["float64", "int1", "posit8", "table([0])", "nf4", "mxfp4"])
def test_show_plots_any_format(spec, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["show", spec, "--plot", str(tmp_path / "format.svg")]) == 0
    assert "relative error" in (tmp_path / "format.svg").read_text("utf-8")


def test_the_plotted_error_is_the_formats():
    exponents, errors, values = survey(qfast.get_format("e4m3"), 1)
    assert 0.058 < errors[(exponents > -6) & (exponents < 8.8)].max() <= 1 / 17
    assert (errors[exponents < -10.1] == 1).all()
    assert (len(values), values[-1]) == (126, 448)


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
        (["conformance", "--shard", "0/4"], "--shard"),
        (["conformance", "--shard", "5/4"], "--shard"),
        (["conformance", "--level", "3", "--format", "nvfp4"], "power-of-two"),
        (["conformance", "--level", "3", "--format", "posit32"], "20 bits"),
        (["conformance", "--level", "3", "--rounding", "stochastic"], "deterministic"),
        (["conformance", "--level", "3", "--overflow", "wrap"], "wrap"),
        (["conformance", "--level", "3", "--oracle", "torch"], "--oracle"),
        (["conformance", "--subject", "a:b"], "one --format"),
        (["conformance", "--subject", "a", "--format", "e4m3"], "module:function"),
        (["conformance", "--subject", "a:b", "--format", "e4m3", "--level", "2"], "level 2"),
        (["conformance", "--subject", "a:b", "--format", "e4m3", "--timeout", "nan"], "timeout"),
        (["conformance", "--timeout", "3"], "for a --subject"),
        (["conformance", "--json", "."], "is a folder"),
        (["conformance", "--html", "absent/report.html"], "no folder"),
        (["conformance", "--json", "same", "--html", "./same"], "the same file"),
        (["vectors", "e4m3", "--input", "mxfp4"], "unscaled"),
        (["vectors", "e4m3", "--op", "pow"], "unknown operation"),
        (["vectors", "e4m3", "--count", "0"], "count"),
        (["vectors", "e4m3", "--count", "100000001"], "from 1 to 100000000,"),
        (["vectors", "e4m3", "--count", "1000000000000"], "from 1 to 100000000,"),
        (["vectors", "e4m3", "--overflow", "ignore"], "no code"),
        (["vectors", "e4m3", "--length", "3"], "for dot"),
        (["verify", "absent.hex"], "cannot read absent.hex"),
        (["verify", "\x1b[2J\x07.hex"], r"cannot read \x1b[2J\x07.hex"),
        (["info", "\x9b2J"], r"\x9b2J"),
        (["report", "README.md"], "not JSON"),
        (["show", "--plot", "a.png"], "needs a format"),
        (["show", "e4m3", "--plot", "a.txt"], ".png"),
        (["bench", "--threads", "0"], "--threads"),
        (["bench", "--compare", "absent.json"], "cannot read"),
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
