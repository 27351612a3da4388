"""`file.py:NAME` on each command."""

import json
import shlex
import shutil
import sys

import pytest

import qfast
from qfast._cli import format_files, main
from qfast.conformance.cases.selection import Selection
from qfast.conformance.runner.journal import Journal
from qfast.conformance.runner.workers import map_in_workers

from ..support.helpers import ROOT

BOOK = "import qref\nprint('hello')\nBOOK = qref.Codebook([0, 1, -1, 3])\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/formats", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(format_files, "_FILES", [])
    monkeypatch.setattr(format_files, "_SPECS", {})
    yield
    for name in ("lns", "second_largest", "mine"):
        sys.modules.pop(name, None)


def test_show(capsys):
    for spec in ("lns.py:LNS8", "lns.py:lns8"):
        assert main(["show", spec]) == 0
        assert "lns(8,3)" in capsys.readouterr().out
    assert main(["show", "second_largest.py:CLIPPED_INT4"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_vectors_hold_the_format_itself(encoding, tmp_path, capsys):
    (tmp_path / "my book.py").write_text(
        BOOK + "qref.register_format('b', BOOK)", encoding, newline="\r\n"
    )
    assert main(["vectors", "my book.py:BOOK", "--op", "add", "--input", "my book.py:BOOK"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("// qfast-vectors version=1 format=codebook([0.0,1.0,-1.0,3.0]) ")
    (tmp_path / "v.hex").write_text(out, "utf-8")
    assert main(["verify", "v.hex", "--format", "my book.py:BOOK"]) == 0
    assert main(["verify", "v.hex"]) == 0


def test_a_header_never_runs_a_file(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(BOOK + "open('ran', 'w').close()", "utf-8")
    header = "// qfast-vectors version=1 format=mine.py:book\n0 0\n"
    (tmp_path / "v.hex").write_text(header, "utf-8")
    assert main(["verify", "v.hex"]) == 2
    assert not (tmp_path / "ran").exists()


def test_a_mismatch_replays_with_the_file(monkeypatch, tmp_path):
    right = qfast.quantize
    monkeypatch.setattr(qfast, "quantize", lambda *a, **k: right(*a, **k).clamp(max=8))
    flags = ["--format", "lns.py:LNS8", "--rounding", "to_odd", "--backend", "portable"]
    assert main(["conformance", *flags, "--json", "r.json"]) == 1
    report = json.loads((tmp_path / "r.json").read_bytes())
    replay = shlex.split(report["checks"][0]["cells"][0]["first"][0]["replay"])
    assert replay[2:4] == ["--format", "lns.py:LNS8"]
    monkeypatch.setattr(qfast, "quantize", right)
    assert main(replay[1:]) == 0


def test_a_journal_does_not_outlive_a_change_to_the_file(tmp_path):
    selection = Selection((qfast.get_format(format_files.as_text("lns.py:LNS8")),))
    before = Journal(selection).path
    assert Journal(selection).path == before
    with (tmp_path / "lns.py").open("a", encoding="utf-8") as file:
        file.write("# changed\n")
    assert Journal(selection).path != before


@pytest.mark.slow
def test_they_reach_spawned_workers():
    specs = ("lns.py:LNS8", "second_largest.py:CLIPPED_INT4")
    formats = [qfast.get_format(format_files.as_text(spec)) for spec in specs]
    with map_in_workers(qfast.Cast, formats, 2, forks=False) as casts:
        assert [cast.fmt for cast in casts] == formats


@pytest.mark.slow
def test_the_examples_conform_and_are_timed(capsys):
    flags = ["--format", "lns.py:LNS8", "--format", "second_largest.py:CLIPPED_INT4"]
    assert main(["conformance", *flags]) == 0
    assert main(["bench", "--quick", *flags, "--rows", "stochastic", "--json", "b.json"]) == 0
    with open("b.json", encoding="utf-8") as file:
        rows = [row for row in json.load(file)["rows"] if row["device"] == "cpu"]
    assert [row["status"] for row in rows] == ["timed"] * 2


FAMILY = """
import dataclasses, qref
@dataclasses.dataclass(frozen=True)
class Mine(qref.ListedFormat, name="mine"):
    bits = 2
    def value(self, code): return 1 / code
X = Mine()
"""
RULE = """
import qref
class Mine(qref.ScaleRule, name="mine"):
    def scale(self, block, fmt): return block[99]
    def kernel(self, blocks, fmt): return blocks[:, 0]
X = qref.Scaled("int4", 2, scale="float32", rule="mine")
"""


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "absent.py:X", "cannot read absent.py"),
        ("", "mine.py", "as in mine.py:NAME"),
        (BOOK, "mine.py:X", "no format 'X'. It has: BOOK"),
        (BOOK, "mine.py:e4m3", "no format 'e4m3'"),
        ("X = 3", "mine.py:X", "X in mine.py is not a format"),
        (FAMILY, "mine.py:Mine", "a class. Name an instance"),
        ("\n1 / 0", "mine.py:X", "ZeroDivisionError: division by zero (mine.py, line 2)"),
        ("raise SystemExit(0)", "mine.py:X", "raised SystemExit"),
        ("X = (", "mine.py:X", "SyntaxError"),
        ("import qref\nX = qref.Codebook([1])", "mine.py:X", "at least 2 values"),
        (FAMILY, "mine.py:X", "(mine.py, line 6)"),
        (RULE, "mine.py:X", "IndexError"),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line(source, spec, message, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(source, "utf-8")
    assert main(["conformance", "--format", spec, "--backend", "portable"]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err
