"""Shards' reports become one verdict, which is PASSED only for the whole of one run."""

import json
from pathlib import Path

import pytest

import qfast
from qfast._cli import main

from ..support.helpers import ROOT

pytestmark = pytest.mark.xdist_group("merge")

FORMATS = ("--format", "e2m1", "--format", "int2", "--format", "e2m3")
OPTIONS = (*FORMATS, "--rounding", "to_odd", "--backend", "scalar")
FILES = ["1.json", "2.json", "3.json"]


def load(path):
    return json.loads(Path(path).read_bytes())


def save(path, report):
    Path(path).write_text(json.dumps(report), "utf-8")


def run(path, *options):
    main(["conformance", *options, "--json", str(path)])
    return load(path)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards") / "report.json"
    return [run(path, *OPTIONS, "--shard", shard) for shard in ("1/3", "2/3", "3/3", "1/1")]


@pytest.fixture(autouse=True)
def _shards(reports, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, report in zip([*FILES, "whole.json"], reports, strict=True):
        save(name, report)


@pytest.fixture
def refusal(capsys):
    def refusal(*files):
        capsys.readouterr()
        assert main(["report", *files, "--json", "all.json", "--html", "all.html"]) == 2
        out, err = capsys.readouterr()
        assert (out, len(err.splitlines())) == ("", 1)
        assert not list(Path().glob("all.*"))
        return err

    return refusal


def fail_shard_2(monkeypatch):
    right = qfast.quantize
    with monkeypatch.context() as patch:
        patch.setattr(qfast, "quantize", lambda x, fmt, _, **options: right(x, fmt, **options))
        return run("2.json", *OPTIONS, "--shard", "2/3")


def as_released(path):
    """Drops the keys that the first release did not write."""
    stored = load(ROOT / "tests/stored/conformance-1.json")
    like = stored["checks"][0]

    def only(entry, model):
        return {key: entry[key] for key in model}

    report = only(load(path), stored)
    report["checks"] = [
        only(check, like) | {"cells": [only(cell, like["cells"][0]) for cell in check["cells"]]}
        for check in report["checks"]
    ]
    save(path, report)


def test_shards_in_any_order_give_the_report_of_the_whole_run(capsys):
    assert main(["report", *FILES[::-1], "--json", "all.json", "--html", "all.html"]) == 0
    printed, merged, whole = capsys.readouterr().out, load("all.json"), load("whole.json")
    assert printed.splitlines()[-1].startswith(f"PASSED: no mismatch in {whole['cases']:,} ")
    assert "Not checked: that" not in printed
    same = whole.keys() - {"created", "seconds"}
    assert {key: merged[key] for key in same} == {key: whole[key] for key in same}
    assert [shard["shard"] for shard in merged["shards"]] == [[1, 3], [2, 3], [3, 3]]
    assert "Merged from all 3 shards" in Path("all.html").read_text("utf-8")
    assert main(["report", "all.json"]) == 0
    assert capsys.readouterr().out == printed


def test_one_failed_shard_fails_the_run(monkeypatch, capsys, refusal):
    failed = fail_shard_2(monkeypatch)
    assert "already FAILED: 2.json" in refusal("1.json", "2.json")
    assert main(["report", *FILES, "--json", "all.json"]) == 1
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith(f"FAILED: {failed['mismatches']:,} mismatches")
    assert failed["checks"][0]["cells"][0]["first"][0]["replay"] in printed
    assert load("all.json")["passed"] is False
    # Showing a stored report is no verdict of this command's.
    assert main(["report", "2.json"]) == main(["report", "all.json"]) == 0


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("1.json 3.json", "shard 2 of 3 is missing, so add the report of --shard 2/3"),
        ("2.json", "shards 1, 3 of 3 are missing"),
        ("1.json 2.json 3.json 2.json", "2.json and 2.json are both shard 2 of 3"),
        ("1.json 1.json 3.json", "shard 2 of 3 is missing"),
        ("whole.json whole.json", "both shard 1 of 1"),
        ("1.json 2.json 3.json whole.json", "number of shards: 3 and 1"),
        ("1.json 2.json 3.json absent.json", "cannot read absent.json"),
    ],
)
def test_each_shard_is_needed_once(files, cause, refusal):
    assert cause in refusal(*files.split())


def test_a_shard_with_nothing_to_check_can_be_merged():
    for index in (1, 2):
        run(f"{index}.json", "--format", "int2", "--backend", "scalar", "--shard", f"{index}/2")
    assert not load("2.json")["passed"]
    assert main(["report", "1.json", "2.json"]) == 0


def test_a_speed_report_is_not_merged(refusal):
    assert "is a speed report" in refusal(*FILES, str(ROOT / "tests/stored/bench-1.json"))


def test_a_billion_missing_shards_are_counted(refusal):
    save("1.json", load("1.json") | {"shard": [1, 10**9]})
    assert "and 999,999,991 more" in refusal("1.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--seed", "1"), "seed: 0 and 1"),
        (("--rounding", "toward_zero"), "roundings"),
        (("--overflow", "saturate"), 'overflow: null and "saturate"'),
        (("--format", "int3"), "formats"),
        (("--backend", "portable"), "backends"),
        (("--oracle", "torch"), "oracles"),
        (("--shard", "2/2"), "number of shards: 3 and 2"),
    ],
)
def test_a_shard_of_another_run_is_refused(options, cause, refusal):
    run("2.json", *OPTIONS, "--shard", "2/3", *options)
    assert f"1.json and 2.json are not shards of one run. They differ in {cause}" in refusal(*FILES)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"level": 2}, "level: 1 and 2"),
        ({"versions": {"qfast": "9.0"}}, "qfast version"),
        ({"complete": False, "passed": False}, "2.json, shard 2 of 3, was interrupted"),
        ({"tasks": {"all": 2, "done": 1, "resumed": 0}}, "2.json is damaged"),
        ({"shard": [4, 3]}, "2.json is damaged"),
        ({"shard": [2.0, 3]}, "2.json is damaged"),
        ({"cases": 1}, "2.json is damaged"),
        ({"seconds": "long"}, "2.json is damaged"),
        ({"seconds": float("nan")}, "is damaged"),
        ({"options": 7}, "2.json is damaged"),
    ],
    ids=str,
)
def test_a_shard_that_cannot_count_is_named(change, cause, refusal):
    save("2.json", load("2.json") | change)
    assert cause in refusal(*FILES)


def test_a_cell_that_comes_twice_cannot_hide_a_mismatch(monkeypatch, refusal):
    report = fail_shard_2(monkeypatch)
    cells = report["checks"][0]["cells"]
    cells += [cell | {"cases": 0, "mismatches": 0, "first": []} for cell in cells]
    save("2.json", report)
    assert "2.json is damaged" in refusal(*FILES)


def test_no_shard_is_overwritten(capsys):
    before = load("3.json")
    assert main(["report", *FILES, "--json", "3.json"]) == 2
    assert "it is the file being read" in capsys.readouterr().err
    assert load("3.json") == before


def test_counts_of_unchecked_inputs_and_errors_are_merged():
    for path, unchecked, ulp in zip(FILES, (5, 0, 2), (1, 3, 2), strict=True):
        report = load(path)
        for entry in (report, report["checks"][0], report["checks"][0]["cells"][0]):
            entry.update(unchecked=unchecked, largest_ulp=ulp)
        save(path, report)
    assert main(["report", *FILES, "--json", "all.json"]) == 0
    assert (load("all.json")["unchecked"], load("all.json")["largest_ulp"]) == (7, 3)


def test_an_oracle_that_one_shard_lacked_has_not_passed(capsys):
    options = (*FORMATS[:4], "--rounding", "nearest", "--backend", "scalar", "--oracle", "torch")
    first, _ = (run(f"{n}.json", *options, "--shard", f"{n}/2") for n in (1, 2))
    first["checks"][0] |= {"unavailable": "torch does not load"}
    save("1.json", first)
    capsys.readouterr()
    assert main(["report", *FILES[:2]]) == 0
    printed = capsys.readouterr().out
    (row,) = (line for line in printed.splitlines() if line.startswith("qref against torch"))
    assert row.endswith("unavailable")
    assert "torch does not load in shard 1." in printed


def test_released_shards_merge_and_say_what_is_unknown(capsys, refusal):
    as_released("1.json")
    assert "record of its options" in refusal(*FILES)
    for path in FILES[1:]:
        as_released(path)
    assert main(["report", *FILES]) == 0
    assert "Not checked: that the shards had the same --format" in capsys.readouterr().out

    second = load("2.json")
    save("2.json", load("1.json") | {"shard": [2, 3]})
    assert "both cover float(2,1" in refusal(*FILES)
    second["checks"][0]["name"] = "portable"
    save("2.json", second)
    assert "differ in checks" in refusal(*FILES)
    as_released("whole.json")
    for number, path in enumerate(("1.json", "whole.json"), 1):
        save(path, load(path) | {"level": 3, "shard": [number, 2]})
    assert "cover other formats or modes" in refusal("1.json", "whole.json")


@pytest.mark.slow
def test_a_subject_has_level_1_counted_once_and_keeps_its_diagnosis(monkeypatch, capsys):
    monkeypatch.setenv("QFAST_JOURNALS", "journals")
    source = "import qfast\ndef f(x):\n    return qfast.quantize(x, 'e2m1', 'nearest_away')\n"
    Path("merged_subject.py").write_text(source, "utf-8")
    options = ("--subject", "merged_subject:f", "--format", "e2m1", "--level", "3")
    # A thin slice stands for each half of the inputs. Only the second half's level 1 fails.
    part = run("1.json", *options, "--shard", "1/65536")
    save("2.json", part | {"shard": [2, 2]})
    clean = load("1.json") | {"shard": [1, 2], "passed": True, "diagnosis": None}
    for entry in (clean, clean["checks"][0], *clean["checks"][0]["cells"]):
        entry["mismatches"] = 0
    save("1.json", clean)
    capsys.readouterr()
    assert main(["report", *FILES[:2], "--json", "all.json"]) == 1
    level_1, level_3, _ = load("all.json")["checks"]
    assert (level_1["cases"], level_3["cases"]) == (part["checks"][0]["cases"], 2 << 16)
    assert load("all.json")["mismatches"] == part["mismatches"] > 0
    printed = capsys.readouterr().out
    assert "nearest_away" in printed
    assert "a shard" not in printed
