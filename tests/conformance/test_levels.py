"""Levels 2 and 3, shards, and going on after an interruption."""

import json
import logging
import os
import signal
import sys

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast._cli import main
from qfast._cli.terminal import UsageError
from qfast.conformance.cases.selection import Selection
from qfast.conformance.expected.steps import as_floats, steps_for
from qfast.conformance.runner import exhaustive, run, schedule, workers
from qfast.conformance.runner.journal import Journal

from ..support.helpers import assert_same_bits

quantize = qfast.quantize


def conform(tmp_path, *flags):
    status = main(["conformance", *flags, "--json", str(tmp_path / "report.json")])
    return status, json.loads((tmp_path / "report.json").read_bytes())


def test_the_sweep_has_every_shape():
    formats = Selection(level=2).swept_formats()
    floats = {(f.exp_bits, f.man_bits, f.specials) for f in formats if isinstance(f, qref.Float)}
    shapes = [(e, m) for e in range(2, 11) for m in range(1, 16 - e)]
    specials = ("ieee", "fn", "none", "fnuz", "p3109")
    assert floats >= {(*shape, kind) for shape in shapes for kind in specials}
    assert sum(isinstance(f, qref.Posit) for f in formats) == 31 * 5
    assert {f.width for f in formats if isinstance(f, qref.Fixed)} == set(range(1, 54))
    rules = {f.rule for f in formats if isinstance(f, qref.Scaled)}
    assert len(rules - {"gptq_test_rule"}) == 10  # another test file registers that on import


@pytest.mark.slow
def test_a_shard_of_level_2_passes_and_a_fault_in_a_swept_format_fails(tmp_path, monkeypatch):
    flags = ("--level", "2", "--shard", "100/300", "--backend", qfast.backends()[-2])
    status, report = conform(tmp_path, *flags)
    formats = [cell["format"] for cell in report["checks"][0]["cells"]]
    assert status == 0
    assert len(set(formats)) >= 10

    def fault(x, fmt, rounding, **options):
        return quantize(x, fmt, "toward_zero" if str(fmt) == formats[0] else rounding, **options)

    monkeypatch.setattr(qfast, "quantize", fault)
    assert conform(tmp_path, *flags, "--rounding", "nearest")[0] == 1


@pytest.mark.parametrize("level", [1, 2, 3])
def test_shards_share_out_all_of_the_work(level):
    def work(*shard):
        tasks = schedule.Schedule(Selection(level=level, shard=shard), []).tasks
        if level < 3:
            return sorted(map(repr, tasks))
        return [(task.begin, task.end) for task in tasks if task[:3] == tasks[0][:3]]

    parts = [item for index in range(1, 4) for item in work(index, 3)]
    if level < 3:
        assert sorted(parts) == work(1, 1)
    else:
        assert [begin for begin, _ in parts] + [2**32] == [0] + [end for _, end in parts]


@pytest.mark.parametrize(
    ("spec", "rounding", "overflow"),
    [
        ("e4m3", "nearest_even", "nan"),
        ("e8m0", "to_odd", "standard"),
        ("uint3", "nearest_up", "saturate"),
        ("float(4,2,bias=140,subnormals=false)", "toward_positive", "standard"),
        ("float(9,1)", "nearest_away", "standard"),
        ("posit(7,4)", "nearest_even", "standard"),
        ("table([-3,0.1,7],thresholds=[-2.9,1])", "nearest_even", "standard"),
    ],
)
def test_a_step_table_equals_qref(spec, rounding, overflow):
    steps = steps_for(qref.get_format(spec), rounding, overflow, torch.float32)
    anywhere = np.random.default_rng(0).integers(0, 2**32, 500)
    patterns = np.concatenate([steps.starts, steps.starts[1:] - 1, anywhere])
    expected = qref.quantize(
        as_floats(patterns), spec, rounding, overflow=overflow, dtype="float32"
    )
    assert_same_bits(steps.at(patterns), expected.astype(np.float64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "rounding"), [("e4m3", "nearest_even"), ("posit8", "toward_zero"), ("int8", "to_odd")]
)
def test_every_float32_input(spec, rounding, tmp_path):
    status, report = conform(tmp_path, "--level", "3", "--format", spec, "--rounding", rounding)
    assert (status, report["checks"][0]["cases"]) == (0, 2**32)


def plant(monkeypatch, pattern, value):
    def fault(x, *arguments, **options):
        y = quantize(x, *arguments, **options)
        y.numpy()[x.numpy().view(np.uint32) == pattern] = value
        return y

    monkeypatch.setattr(qfast, "quantize", fault)


@pytest.mark.parametrize(
    ("pattern", "value"),
    [(0x3F9E0651, 1.125), (0x80000123, 0.0), (0x7FC12345, np.inf), (0xFFFFFFFF, 0), (0, np.nan)],
)
def test_one_wrong_input_fails(pattern, value, tmp_path, monkeypatch):
    plant(monkeypatch, pattern, value)
    shard = ("--shard", f"{(pattern >> 21) + 1}/2048")
    status, report = conform(
        tmp_path, "--level", "3", "--format", "e4m3", "--rounding", "nearest", *shard
    )
    assert (status, report["mismatches"]) == (1, 1)
    (mismatch,) = report["checks"][0]["cells"][0]["first"]
    assert mismatch["operands"] == [as_floats(np.array([pattern]))[0].hex()]


def test_an_interrupted_run_keeps_its_work_and_its_mismatches(tmp_path, monkeypatch, capsys):
    flags = ("--level", "3", "--format", "e2m1", "--shard", "1/4096")
    started = []

    def exhaust(piece, *arguments):
        started.append(piece.rounding)
        if len(started) == 4:
            raise KeyboardInterrupt
        exhaustive.exhaust(piece, *arguments)

    monkeypatch.setattr(run, "default_workers", lambda: 1)
    monkeypatch.setattr(schedule, "exhaust", exhaust)
    plant(monkeypatch, 77, 6.0)
    status, report = conform(tmp_path, *flags)
    assert (status, report["complete"], report["passed"]) == (130, False, False)
    assert report["checks"][0]["cases"] == 3 * 2**20
    printed = capsys.readouterr().out
    assert "INCOMPLETE" in printed
    assert "passed" not in printed

    status, report = conform(tmp_path, *flags)
    assert (status, report["mismatches"], report["tasks"]["resumed"]) == (1, 7, 3)
    assert len(started) == 4 + 4
    assert conform(tmp_path, *flags)[1]["tasks"]["resumed"] == 0

    for change in (("--restart",), ("--seed", "1")):
        started.clear()
        assert conform(tmp_path, *flags)[0] == 130
        assert conform(tmp_path, *flags, *change)[1]["tasks"]["resumed"] == 0


SEVEN_TASKS = ("--level", "3", "--format", "e2m1", "--shard", "1/65536")


@pytest.fixture
def interrupt(tmp_path, monkeypatch, capfd):
    """Stops a run once it has done that many more tasks, and gives its journal."""
    monkeypatch.setenv("QFAST_JOURNALS", str(tmp_path / "journals"))
    monkeypatch.setattr(run, "default_workers", lambda: 1)

    def after(tasks):
        allowed = list(range(tasks))

        def exhaust(*arguments):
            if not allowed:
                raise KeyboardInterrupt
            allowed.pop()
            exhaustive.exhaust(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(schedule, "exhaust", exhaust)
            assert conform(tmp_path, *SEVEN_TASKS)[0] == 130
        capfd.readouterr()
        (path,) = (tmp_path / "journals").iterdir()
        return path

    return after


DAMAGE = {
    "no such task": lambda text: text.replace("\n[1,", "\n[99,"),
    "a negative task": lambda text: text.replace("\n[1,", "\n[-1,"),
    "another task": lambda text: text.replace("\n[1,", "\n[5,"),
    "another count": lambda text: text.replace('"cases": 65536', '"cases": 65537'),
    "a count of text": lambda text: text.replace('"cases": 65536', '"cases": "many"'),
    "no tallies": lambda text: text + "\n[5, []]",
    "not an entry": lambda text: text + "\nnull",
    "not JSON": lambda text: text + "\ngarbage",
    "too deep": lambda text: text + "\n" + "[" * 100_000,
    "cut before the last line": lambda text: text[:50] + text,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_journal_is_refused_until_a_restart(damage, interrupt, tmp_path, capfd):
    path = interrupt(2)
    damaged = DAMAGE[damage](path.read_text("utf-8"))
    path.write_text(damaged, "utf-8")
    assert main(["conformance", *SEVEN_TASKS]) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines()), "--restart" in err) == ("", 1, True)
    assert path.read_text("utf-8") == damaged
    status, report = conform(tmp_path, *SEVEN_TASKS, "--restart")
    assert (status, report["checks"][0]["cases"]) == (0, 7 * 2**16)


def test_a_well_formed_entry_for_no_task_is_refused():
    journal = Journal("seven tasks")
    journal.keep(7, [])
    with pytest.raises(UsageError, match="--restart"):
        journal.finished(7)


def test_a_cut_line_is_redone_and_a_repeated_one_counts_once(interrupt, tmp_path):
    path = interrupt(2)
    path.write_bytes(path.read_bytes()[:-20])
    interrupt(2)
    path.write_bytes(path.read_bytes() * 2)
    status, report = conform(tmp_path, *SEVEN_TASKS)
    assert (status, report["tasks"]["resumed"]) == (0, 3)
    assert report["checks"][0]["cases"] == 7 * 2**16


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the patch")
def test_a_worker_that_is_stopped_as_it_starts_just_ends(tmp_path, monkeypatch, capfd):
    start = workers._start

    def stopped(function):
        os.kill(os.getpid(), signal.SIGTERM)
        start(function)

    monkeypatch.setattr(run, "default_workers", lambda: 2)
    monkeypatch.setattr(workers, "_start", stopped)
    monkeypatch.setattr(logging.getLogger("concurrent.futures"), "propagate", False)
    assert conform(tmp_path, *SEVEN_TASKS)[0] == 2
    assert "KeyboardInterrupt" not in capfd.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the patch")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_worker_is_not_a_verdict(name, interrupt, tmp_path, monkeypatch, capfd):
    interrupt(2)
    parent = os.getpid()

    def die(*arguments):
        assert os.getpid() != parent
        os.kill(os.getpid(), getattr(signal, name))

    with monkeypatch.context() as patch:
        patch.setattr(run, "default_workers", lambda: 2)
        patch.setattr(schedule, "exhaust", die)
        status, report = conform(tmp_path, *SEVEN_TASKS)
    err = capfd.readouterr().err
    assert (status, report["passed"], report["tasks"]["done"]) == (2, False, 2)
    assert err.splitlines()[-1].startswith("qfast: error: a worker process")
    assert (err.count("qfast:"), "Traceback" in err) == (1, False)
    status, report = conform(tmp_path, *SEVEN_TASKS)
    assert (status, report["tasks"]["resumed"]) == (0, 2)
