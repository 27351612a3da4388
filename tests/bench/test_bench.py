"""The report's plumbing. No test here asserts a speed."""

import importlib.util
import json
import os

import pytest
import torch

import qfast
from qfast._cli import main
from qfast.bench import command, launch
from qfast.bench.rows import gpu, targets
from qfast.bench.work import layers, rounding
from qfast.bench.work.calls import SEED

from ..support.helpers import normal

pytest.importorskip("pytest_benchmark")

SMALL, *_ = (row for row in targets.rows(quick=True) if row.elements == targets.SMALL)
QTORCH, *_ = (row for row in targets.rows(quick=True) if row.peer == "qtorch")


def line_of(report, name):
    (line,) = (line for line in report.splitlines() if line.startswith(name + "  "))
    return line


@pytest.fixture
def shadowed(tmp_path, monkeypatch):
    """Puts a module before any other of its name, here and in the child."""

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.mark.slow
def test_a_report_has_figures_and_names_a_broken_peer(shadowed, monkeypatch, capsys, tmp_path):
    shadowed("qtorch", "raise ImportError('no <b>ninja')")
    monkeypatch.setattr(command, "rows", lambda *_: [QTORCH, SMALL])
    assert (
        main(["bench", "--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]) == 0
    )
    report = capsys.readouterr().out
    assert line_of(report, QTORCH.name).split()[-1] == "broken"
    assert "no <b>ninja" in report
    assert "no &lt;b&gt;ninja" in (tmp_path / "r.html").read_text("utf-8")
    nanoseconds, bandwidth, to_copy = map(float, line_of(report, SMALL.name).split()[2:5])
    assert bandwidth == pytest.approx(8 / nanoseconds, abs=0.01)
    assert to_copy > 0
    _, timed = json.loads((tmp_path / "r.json").read_bytes())["rows"]
    assert timed["ratio_quartiles"][0] <= timed["ratio"] <= timed["ratio_quartiles"][1]
    assert (timed["checked"], timed["differing"]) == (128, 0)


@pytest.mark.slow
def test_a_wrong_result_is_not_timed(shadowed, monkeypatch, capsys):
    shadowed("sitecustomize", "import qfast\nqfast.quantize = lambda x, *_: x.half().float()")
    monkeypatch.setattr(command, "rows", lambda *_: [SMALL])
    assert main(["bench"]) == 1
    assert "differs from qref's" in capsys.readouterr().out


def checks(row):
    x = torch.randn(row.elements, generator=torch.Generator().manual_seed(0)).to(row.dtype)
    call = row.work(x, torch.zeros_like(x))
    torch.manual_seed(SEED)
    result = call.run()
    return call.check, result


@pytest.mark.parametrize(
    "text",
    [
        "2^11 e4m3 stochastic",
        "2^11 mxfp4",
        "2 threads: nvfp4, bfloat16, qfast",
        "encode e4m3",
        "needing a gradient",
        "scale=0.5",
        "float16 stochastic",
        "H100 e4m3",
        "matmul: B200 nvfp4",
        pytest.param("FP8, by simulate", marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_check_can_fail(text):
    check, result = checks(next(row for row in targets.rows(quick=False) if text in row.id))
    assert check(result).all()
    assert not check(result + 1 if result.dtype == torch.uint8 else result * 1.1).all()


@pytest.mark.parametrize(
    "work",
    [
        rounding.ours("scaled(uint4,8,scale=float16,rule=minmax)", axis=0),
        rounding.ours("scaled(e2m1,4,scale=e4m3,rule=two_level_headroom,search=[1,1.5])"),
        rounding.ours("nvfp4", tensor_scale=0.002),
        rounding.with_given_blocks("uint4", 16),
    ],
)
def test_the_checks_of_whole_blocks_and_given_scales_can_fail(work):
    x = normal(1024)
    call = work(x, torch.empty_like(x))
    result = call.run()
    assert call.check(result).all()
    assert not call.check(result * 1.1).all()


def test_the_check_of_a_simulated_layer_can_fail():
    layer = torch.nn.Linear(32, 8)
    assert not layers.multiplies_by_rounded_weight(layer, "nvfp4").all()
    with qfast.simulate(layer, qfast.Policy("nvfp4", "nvfp4")):
        assert layers.multiplies_by_rounded_weight(layer, "nvfp4").all()


def test_each_row_has_a_name_of_its_own():
    ids = [row.id for row in (*targets.rows(quick=False, threads=4), *gpu.rows(quick=False))]
    assert len(set(ids)) == len(ids)
    assert {row.id for row in targets.rows(quick=True, threads=4)} <= set(ids)


@pytest.mark.parametrize(
    ("row", "measured", "regressions"),
    [
        (SMALL, [(1.2, 0)], 0),
        (SMALL, [(0.5, 0)], 0),
        (SMALL, [(2, 0), (2, 0)], 1),
        (SMALL, [(2, 0), (1, 0)], 0),
        (SMALL, [(2, 0.9)], 0),
        (QTORCH, [(2, 0)], 0),
        (QTORCH, [(0.5, 0), (0.5, 0)], 1),
    ],
)
def test_a_regression_is_a_ratio_that_is_worse_twice(
    row, measured, regressions, monkeypatch, tmp_path, capsys
):
    answers = [(1, 0), *measured]

    def measure(ids, *_):
        ratio, spread = answers.pop(0)
        times = dict.fromkeys(("seconds", "copy_seconds", "copy_ratio"), len(answers) + 1)
        ratios = {"ratio": ratio, "ratio_quartiles": [ratio - spread, ratio + spread]}
        return {ids[0]: times | ratios | {"checked": 1, "differing": 0}}

    monkeypatch.setattr(command, "rows", lambda *_: [row])
    monkeypatch.setattr(command, "find_spec", bool)
    monkeypatch.setattr(command, "measure", measure)
    stored = str(tmp_path / "old.json")
    assert main(["bench", "--json", stored]) == 0
    assert main(["bench", "--compare", stored]) == regressions
    assert capsys.readouterr().out.count("REGRESSION") == regressions
    assert answers == []
    assert main(["bench", "--compare", stored, "--threads", "3"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "seconds", "reason"),
    [("import os; os._exit(3)", 100, "status 3"), ("import time; time.sleep(600)", 1, "no answer")],
)
def test_a_peer_that_crashes_or_hangs_is_reported(source, seconds, reason, shadowed, monkeypatch):
    shadowed("qtorch", source)
    monkeypatch.setattr(launch, "ROW_TIMEOUT_SECONDS", seconds)
    assert reason in launch.measure([QTORCH.id], True, 1, [], lambda *_: None)[QTORCH.id]


def test_a_killed_worker_is_not_a_verdict(shadowed, monkeypatch, capsys, tmp_path):
    shadowed("sitecustomize", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setattr(command, "rows", lambda *_: [SMALL])
    assert main(["bench", "--json", str(tmp_path / "r.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "signal: Killed" in line
    assert json.loads((tmp_path / "r.json").read_bytes())["rows"][0]["status"] == "broken"


def test_a_peers_reason_is_shown_as_text_and_its_crash_does_not_fail_the_run(monkeypatch, capsys):
    monkeypatch.setattr(command, "rows", lambda *_: [QTORCH])
    monkeypatch.setattr(command, "find_spec", bool)
    monkeypatch.setattr(command, "measure", lambda *_: {QTORCH.id: launch.Lost("\x1b[2J")})
    assert main(["bench"]) == 0
    assert r"broken: \x1b[2J" in capsys.readouterr().out


def hide(monkeypatch, package):
    monkeypatch.setattr(
        command, "find_spec", lambda name: name != package and importlib.util.find_spec(name)
    )


def test_a_missing_peer_is_shown_as_missing(monkeypatch, capsys):
    hide(monkeypatch, "qtorch")
    monkeypatch.setattr(command, "rows", lambda *_: [QTORCH])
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
