"""The JSON and the pages of both reports."""

import json
import os
import re
import threading
from functools import reduce
from operator import getitem

import pytest

import qfast
from qfast._cli import main
from qfast._cli.files import replacing
from qfast.bench.reports.page import bandwidth_plot

from ..support.helpers import ROOT

STORED = ROOT / "tests/stored"
HOSTILE = "<script>alert(1)</script>"


def test_a_failing_run_has_a_grid_with_its_mismatches(tmp_path, monkeypatch):
    right = qfast.quantize

    def wrong(x, fmt, rounding, **options):
        return right(x, fmt, rounding.replace("to_odd", "toward_zero"), **options)

    monkeypatch.setattr(qfast, "quantize", wrong)
    monkeypatch.chdir(tmp_path)
    flags = "--format int2 --rounding to_odd --rounding nearest --backend scalar --seed 7"
    assert main(["conformance", *flags.split(), "--json", "r.json", "--html", "r.html"]) == 1
    report = json.loads((tmp_path / "r.json").read_bytes(), parse_constant=pytest.fail)
    assert (report["version"], report["seed"], report["passed"]) == (1, 7, False)
    assert report["versions"]["qfast"] == qfast.__version__
    assert report["machine"]["backends"] == qfast.backends()
    cells = {cell["rounding"]: cell for cell in report["checks"][0]["cells"]}
    assert cells["to_odd"]["mismatches"] > 0 == cells["nearest_even"]["mismatches"]
    page = (tmp_path / "r.html").read_text("utf-8")
    assert f'<a href="#m0">{cells["to_odd"]["mismatches"]:,}</a>' in page
    assert cells["to_odd"]["first"][0]["expected"] in page
    assert sorted(os.listdir(tmp_path)) == ["r.html", "r.json"]


def with_hostile_text(value, key=None, text=HOSTILE):
    if isinstance(value, dict):
        return {name: with_hostile_text(part, name, text) for name, part in value.items()}
    if isinstance(value, list):
        return [with_hostile_text(part, key, text) for part in value]
    parsed = ("report", "status", "role", "operands", "expected", "got")
    return value + text if isinstance(value, str) and key not in parsed else value


@pytest.mark.parametrize("name", ["conformance-1", "conformance-subject-1", "bench-1"])
def test_a_page_escapes_all_text_and_loads_nothing(name, tmp_path):
    report = with_hostile_text(json.loads((STORED / f"{name}.json").read_bytes()))
    (tmp_path / "r.json").write_text(json.dumps(report), "utf-8")
    assert main(["report", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^#"]+)', page)} == {"data:"}
    assert ("<img" in page) == (name == "bench-1")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ({"report": []}, "is not a report"),
        ({"rows": [{}]}, "is damaged"),
        ({"rows": 7}, "is damaged"),
        ({"machine": None}, "is damaged"),
    ],
)
@pytest.mark.parametrize("command", [["report"], ["bench", "--compare"]])
def test_a_bad_report_is_refused(command, change, cause, tmp_path, capsys):
    report = json.loads((STORED / "bench-1.json").read_bytes()) | change
    (tmp_path / "r.json").write_text(json.dumps(report), "utf-8")
    assert main([*command, str(tmp_path / "r.json")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["conformance-1", "conformance-subject-1", "bench-1"])
def test_control_characters_in_a_report_are_shown_as_text(name, tmp_path, capsys):
    stored = json.loads((STORED / f"{name}.json").read_bytes())
    report = with_hostile_text(stored, text="\x1b[2J\x9b\r\nPASSED\u202e\ud800")
    if "checks" in report:
        report["checks"][0]["known"] = {"\x1b[2J": 1}
    (tmp_path / "r.json").write_text(json.dumps(report), "utf-8")
    assert main(["report", str(tmp_path / "r.json")]) == 0
    printed = capsys.readouterr().out
    assert r"\x1b[2J\x9b\r\nPASSED\u202e\ud800" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", [r"$\bad$", r"\$a$b$", "_private"])
def test_a_name_stays_text_in_the_plot(name):
    matplotlib = pytest.importorskip("matplotlib")
    rows = json.loads((STORED / "bench-1.json").read_bytes())["rows"]
    row = next(row for row in rows if row["series"] and row["status"] == "timed")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert f">{name}</text>" in bandwidth_plot([row | {"series": name}]).decode()


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("bench-1", ("rows", 0, "ratio"), 0),
        ("bench-1", ("rows", 0, "seconds"), float("nan")),
        ("bench-1", ("rows", 0, "elements"), 0),
        ("bench-1", ("rows", 0, "bytes"), 10**400),
        ("bench-1", ("rows", 0, "name"), 7),
        ("conformance-1", ("cases",), 1),
        ("conformance-1", ("complete",), "no"),
        ("conformance-1", ("seconds",), 10**400),
        ("conformance-1", ("checks", 0, "cells", 0, "mismatches"), 12345),
        ("conformance-subject-1", ("mismatches",), 0),
        ("conformance-subject-1", ("passed",), True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_damaged_report_gives_one_line_and_no_verdict(name, path, value, tmp_path, capsys):
    report = json.loads((STORED / f"{name}.json").read_bytes())
    reduce(getitem, path[:-1], report)[path[-1]] = value
    (tmp_path / "r.json").write_text(json.dumps(report), "utf-8")
    assert main(["report", str(tmp_path / "r.json")]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert "is damaged" in err


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "report").write_text("old", "utf-8")

    def write():
        with replacing(str(tmp_path / "report")) as file:
            file.write("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()} == {"report": "old"}


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    link, pipe, received = tmp_path / "link", tmp_path / "pipe", []
    link.symlink_to(tmp_path / "target")
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    for path in (link, pipe):
        with replacing(str(path)) as file:
            file.write("new")
    reader.join(10)
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
    assert [link.read_bytes(), *received] == [b"new", b"new"]
