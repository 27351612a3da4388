"""As much of the GPU's rows and of scripts/gpu-check as can run with no GPU."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from qfast._cli import main
from qfast.bench import command
from qfast.bench.rows import gpu
from qfast.bench.work.calls import SEED

from ..support.helpers import ROOT, normal

pytest.importorskip("pytest_benchmark")

ROWS = list(gpu.rows(quick=False))


@pytest.mark.slow
def test_each_rows_work_passes_its_check_and_can_fail_it():
    """The peers' compiled work is that of the CPU's rows, which test_peers.py runs."""
    pytest.importorskip("torchao")
    for row in (row for row in ROWS if not row.compiled and not row.series):
        x = normal(4096).to(row.dtype)
        call = row.work(x, torch.zeros_like(x))
        torch.manual_seed(SEED)
        result = call.run()
        assert call.check(result).all(), row.id
        assert not call.check(result * 1.1).all(), row.id
        assert row.versus.work(x, torch.zeros_like(x)).run().numel() == 4096


@pytest.mark.parametrize("suffix", ["", ", bfloat16"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("e4m3 nearest_even", "80.0% >= 90% MISSED"),
        ("e4m3, given scale", "80.0% >= 90% MISSED"),
        ("e4m3 stochastic", "80.0% >= 75% met"),
        ("mxfp8", "80.0% >= 90% MISSED"),
        ("mxfp4", "80.0% >= 90% MISSED"),
        ("nvfp4", "80.0% >= 60% met"),
    ],
)
def test_a_target_is_shown_as_a_share_of_a_copy(name, target, suffix, monkeypatch, capsys):
    names = (f"{name}{suffix}", f"{name} nearest_even{suffix}")
    (row,) = (row for row in ROWS if row.name in names)
    figures = dict.fromkeys(("seconds", "copy_seconds", "copy_ratio", "ratio"), 1.25)
    figures |= {"ratio_quartiles": [1, 2], "checked": 1, "differing": 0}
    monkeypatch.setattr(command, "rows", lambda *_: [row])
    monkeypatch.setattr(command, "measure", lambda *_: {row.id: figures})
    assert main(["bench"]) == 0
    assert target in capsys.readouterr().out


# Stands in for Python and compute-sanitizer.
TOOL = """#!/usr/bin/env bash
echo "$*" >>"$CALLS"
case "$*" in
  *"qfast info"*) echo "$PYTHONPATH" ;;
  *card_products*) echo "mma.sync e4m3 to float32: skipped: it is not on this card" ;;
  *"--rows out="*) printf '%s\\n' "nvfp4  50.0% >= 60% MISSED" "Targets: 0 met, 1 missed." ;;
  *"--rows allocating"*) printf '%s\\n' "torchao: missing: absent" "Targets: 0 met, 0 missed." ;;
esac
[[ $* != *$FAILING* ]]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the script needs GNU's tools")
@pytest.mark.parametrize(
    ("failing", "step"),
    [
        ("nothing fails", None),
        ("--rows out=", "bench"),
        ("allocating", "peers"),
        ("racecheck", "racecheck"),
        ("card_products", "products"),
    ],
)
def test_the_script_times_every_row_and_sums_up(failing, step, tmp_path):
    tool, calls = tmp_path / "compute-sanitizer", tmp_path / "calls"
    tool.write_text(TOOL, "utf-8")
    tool.chmod(0o755)
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/gpu-check", tmp_path / "scripts")
    settings = {"PYTHON": str(tool), "CALLS": str(calls), "FAILING": failing}
    settings["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", script, tmp_path / "logs"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    summary = done.stdout[done.stdout.rindex("build: passed") :].splitlines()
    assert [line.split(":")[0] for line in summary if "FAILED" in line] == [step] * bool(step)
    assert done.returncode == bool(step)
    assert [line.strip() for line in summary if line.startswith(" ")] == [
        "mma.sync e4m3 to float32: skipped: it is not on this card",
        "nvfp4  50.0% >= 60% MISSED",
        "Targets: 0 met, 1 missed.",
        "torchao: missing: absent",
    ]
    words = calls.read_text("utf-8").split()
    chosen = [words[i + 1] for i, word in enumerate(words) if word == "--rows"]
    assert {sum(text in row.id.lower() for text in chosen) for row in ROWS} == {1}
