"""A full disk or a closed pipe never gives a traceback, or the status of a mismatch."""

import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from qfast._cli import main

from ..support.helpers import ROOT

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")

STORED = ROOT / "tests/stored"
CONFORMANCE = ["conformance", "--format", "int2", "--rounding", "nearest", "--backend", "scalar"]
FULL = "No space left on device"


def error_line(stderr):
    """The last line. Any before it are progress."""
    assert stderr.count("qfast: error:") == 1
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("qfast: error:")
    return stderr.splitlines()[-1]


@pytest.mark.parametrize("buffering", [1, -1])
@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["verify", "--help"],
        ["info"],
        ["show"],
        ["show", "e4m3"],
        ["vectors", "e2m1", "--op", "mul"],
        ["verify", "wrong.hex", "--format", "e4m3"],
        ["report", str(STORED / "bench-1.json")],
        CONFORMANCE,
    ],
    ids=lambda arguments: " ".join(arguments)[:20],
)
def test_stdout_is_full(arguments, buffering, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("wrong.hex").write_text("3f800000 00\n", "utf-8")
    with open("/dev/full", "w", buffering, "utf-8") as full, redirect_stdout(full):
        assert main(arguments) == 2
    line = error_line(capsys.readouterr().err)
    assert FULL in line
    assert "cannot read" not in line


def test_the_report_is_still_written_when_stdout_is_full(tmp_path):
    with open("/dev/full", "w", encoding="utf-8") as full, redirect_stdout(full):
        assert main([*CONFORMANCE, "--json", str(tmp_path / "r.json")]) == 2
    assert main(["report", str(tmp_path / "r.json")]) == 0


@pytest.mark.parametrize("arguments", [["show", "e9m9"], CONFORMANCE])
def test_stderr_is_full(arguments):
    with open("/dev/full", "w", 1, "utf-8") as full, redirect_stderr(full):
        assert main(arguments) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["vectors", "e2m1", "--output"],
        ["report", str(STORED / "conformance-1.json"), "--html"],
        [*CONFORMANCE, "--json"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_output_file_is_full(arguments, capsys):
    assert main([*arguments, "/dev/full"]) == 2
    assert f"cannot write /dev/full: {FULL}" in error_line(capsys.readouterr().err)


def test_the_temporary_folder_is_full(monkeypatch, capsys):
    def full(*arguments, **options):
        return open("/dev/full", "w+", encoding="utf-8")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert main(["vectors", "e2m1"]) == 2
    assert f"{FULL}. TMPDIR" in error_line(capsys.readouterr().err)


@pytest.mark.parametrize("arguments", [["show"], ["show", "e4m3"]])
def test_the_reader_has_gone(arguments, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as pipe, redirect_stdout(pipe):
        assert main(arguments) == 141
    assert capsys.readouterr().err == ""


def in_a_process(arguments, setup="", **options):
    source = f"import sys\nfrom qfast._cli import main\n{setup}\nsys.exit(main())"
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, encoding="utf-8", **options)


@pytest.mark.slow
def test_python_adds_nothing_as_it_exits():
    with open("/dev/full", "wb") as full:
        done = in_a_process(["show", "e4m3"], stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@pytest.mark.slow
def test_there_is_no_room_for_a_subjects_tensors():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    done = in_a_process(["conformance", "--subject", "torch:round", "--format", "int2"], limit)
    assert done.returncode == 2
    assert "TMPDIR" in error_line(done.stderr)
