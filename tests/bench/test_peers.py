"""Compiled peers, the check of a peer's values, and the headline."""

import json

import pytest
import torch

import qfast
from qfast._cli import main
from qfast.bench import command
from qfast.bench.rows import targets
from qfast.bench.work import checks, peers

from ..support.helpers import normal

pytest.importorskip("pytest_benchmark")

CONTEST = "e4m3, float32, 1 thread"
ROWS = [row for row in targets.rows(quick=False) if row.contest == CONTEST]


def agreement(work):
    x = normal(1024)
    call = work(x, torch.empty_like(x))
    return call.check(call.run())


@pytest.mark.slowest
@pytest.mark.filterwarnings("ignore:Dynamo detected a call", "ignore:NVFP4Tensor does not")
@pytest.mark.parametrize("fmt", ["e4m3", "mxfp8", "mxfp4", "nvfp4"])
def test_each_compiled_peer_is_right_and_runs_its_graphs(fmt):
    for rival in peers.rivals(fmt, torch.float32, compiled=True):
        if rival.package in ("torch", "torchao", "gfloat"):
            pytest.importorskip(rival.package)
            x = normal(1024)
            call = rival.work(x, x)
            assert call.check(call.run()).all(), rival.name
            with torch.profiler.profile() as profile:
                call.run()
            names = [event.name for event in profile.events()]
            assert sum("Torch-Compiled Region" in name for name in names) == rival.graphs
            assert not (rival.graphs and "aten::_to_copy" in names)


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [1, 2])
def test_a_peer_that_is_not_compiled_raises(graphs):
    x = normal(64)
    call = peers.torch_round_trip("e4m3", graphs)(x, x)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="uncompiled"):
        call.run()


@pytest.mark.slowest
def test_a_round_trip_that_the_compiler_removes_is_wrong():
    assert agreement(peers.torch_round_trip("bfloat16")).all()
    assert agreement(peers.torch_round_trip("bfloat16", graphs=1)).mean() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["minmax", "symmetric"])
def test_compressed_tensors_is_right(rule):
    pytest.importorskip("compressed_tensors")
    fmt = f"scaled(int4,8,scale=float32,rule={rule})"
    assert agreement(peers.compressed_tensors_round_trip(fmt)).all()


def test_one_wrong_element_or_sign_of_zero_is_found_anywhere():
    x = normal(100_000)
    x[777] = 0
    check, right = checks.wholly_rounded(x, "e4m3"), qfast.quantize(x, "e4m3")
    assert check(right).all()
    right[777], right[54_321] = -0.0, 100
    for result in (right, right.numpy()):
        assert (~check(result)).nonzero()[0].tolist() == [777, 54_321]


def test_a_peer_that_shares_a_fault_with_qfast_is_wrong(monkeypatch):
    x = normal(1000)
    monkeypatch.setattr(qfast, "quantize", lambda x, _: x)
    assert not checks.wholly_rounded(x, "e4m3")(x).all()


@pytest.fixture
def headline(monkeypatch, capsys, tmp_path):
    """Its cells, from each peer's ratio and wrong elements, and any other time. The rest break."""

    def run(figures, *flags):
        def outcome(row):
            if (found := figures.get(row.rpartition(", ")[2])) is None:
                return "it crashed"
            timing = dict.fromkeys(("seconds", "copy_seconds", "copy_ratio", "ratio"), found[0])
            timing["seconds"] = found[2] if found[2:] else found[0]
            return timing | {"ratio_quartiles": [found[0]] * 2, "checked": 9, "differing": found[1]}

        monkeypatch.setattr(command, "rows", lambda *_: [r for r in ROWS if r.peer == "torch"])
        monkeypatch.setattr(command, "measure", lambda ids, *_: {row: outcome(row) for row in ids})
        stored, page = tmp_path / "r.json", tmp_path / "r.html"
        assert main(["bench", *flags, "--json", str(stored)]) == 0
        assert {row["contest"] for row in json.loads(stored.read_bytes())["rows"]} == {CONTEST}
        report = capsys.readouterr().out
        assert main(["report", str(stored), "--html", str(page)]) == 0
        assert capsys.readouterr().out == report
        first = next(line for line in report.splitlines() if line.startswith("e4m3"))
        cells = [cell.strip() for cell in first.split("  ") if cell.strip()]
        assert all(f">{cell}</td>" in page.read_text("utf-8") for cell in cells)
        assert cells[0] == CONTEST
        return cells[1:]

    return run


def test_the_report_leads_with_the_fastest_peer_that_is_right(headline):
    two = "torch compiled in two steps"
    figures = {"torch": (28, 0), "torch compiled": (0.5, 0), two: (3, 0)}
    assert headline(figures) == ["torch compiled", "0.50"]
    assert headline(figures, "--quick") == ["torch", "28.00", f"skipped: torch compiled, {two}"]
    assert headline(figures | {two: (3, 0, 0.4)}) == [two, "3.00"]
    figures["torch compiled"] = (0.5, 1)
    assert headline(figures) == [two, "3.00", "wrong: torch compiled"]
    assert headline({"torch": (2, 1)}) == [
        "none",
        "-",
        f"wrong: torch; broken: torch compiled, {two}",
    ]
