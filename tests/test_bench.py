"""The report's plumbing. No test here asserts a speed."""

import importlib.util
import os

import pytest

from qfast._cli import main
from qfast.bench import command, launch, rows

pytest.importorskip("pytest_benchmark")

SMALL, *_ = (row for row in rows.rows(quick=True) if row.elements == rows.SMALL)
QTORCH, *_ = (row for row in rows.rows(quick=True) if row.peer == "qtorch")


def line_of(report, name):
    (line,) = (line for line in report.splitlines() if line.startswith(name + "  "))
    return line


@pytest.fixture
def fake_qtorch(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "qtorch").mkdir()
        (tmp_path / "qtorch" / "__init__.py").write_text(source, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_a_report_has_figures_and_names_a_broken_peer(fake_qtorch, monkeypatch, capsys):
    fake_qtorch("raise ImportError('no ninja')")
    monkeypatch.setattr(command, "rows", lambda quick: [QTORCH, SMALL])
    assert main(["bench"]) == 0
    report = capsys.readouterr().out
    assert line_of(report, QTORCH.name).split()[-1] == "broken"
    assert "no ninja" in report
    nanoseconds, bandwidth, to_copy = map(float, line_of(report, SMALL.name).split()[2:5])
    assert bandwidth == pytest.approx(8 / nanoseconds, abs=0.01)
    assert to_copy > 0


@pytest.mark.parametrize(
    ("source", "seconds", "reason"),
    [("import os; os._exit(3)", 100, "status 3"), ("import time; time.sleep(600)", 3, "no answer")],
)
def test_a_peer_that_crashes_or_hangs_is_reported(
    source, seconds, reason, fake_qtorch, monkeypatch
):
    fake_qtorch(source)
    monkeypatch.setattr(launch, "ROW_TIMEOUT_SECONDS", seconds)
    assert reason in launch.measure([QTORCH.id], True, 1, lambda *_: None)[QTORCH.id]


def hide(monkeypatch, package):
    monkeypatch.setattr(
        command, "find_spec", lambda name: name != package and importlib.util.find_spec(name)
    )


def test_a_missing_peer_is_shown_as_missing(monkeypatch, capsys):
    hide(monkeypatch, "qtorch")
    monkeypatch.setattr(command, "rows", lambda quick: [QTORCH])
    assert main(["bench"]) == 0
    report = capsys.readouterr().out
    assert line_of(report, QTORCH.name).split()[-1] == "missing"
    assert "0 met, 0 missed" in report


def test_a_missing_extra_is_named(monkeypatch, capsys):
    hide(monkeypatch, "pytest_benchmark")
    assert main(["bench"]) == 2
    assert ".[bench]" in capsys.readouterr().err


def test_targets_can_be_missed():
    assert [SMALL.versus.met(ratio) for ratio in (1.5, 1.51)] == [True, False]
    assert [QTORCH.versus.met(ratio) for ratio in (30, 29.9)] == [True, False]
