"""`qfast vectors` and `qfast verify`."""

import io
import re
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import qfast
from qfast._cli import main

from ..support.helpers import ROOT
from ..support.toolchain import require, run


@pytest.fixture
def vectors(capsys):
    def write(*flags):
        assert main(["vectors", *flags]) == 0
        return capsys.readouterr().out

    return write


@pytest.fixture
def verify(tmp_path, capsys):
    def check(content, *flags):
        path = tmp_path / "answers"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["verify", str(path), *flags])
        out, err = capsys.readouterr()
        return status, err if status == 2 else out

    return check


def table(text):
    rows = [line.split() for line in text.splitlines() if not line.startswith("//")]
    return np.array([[int(word, 16) for word in row] for row in rows], np.int64).T


def test_conversions_hold_each_boundary_and_equal_torchs_codes(vectors):
    patterns, codes = table(vectors("e5m2"))
    x = torch.from_numpy(patterns.astype(np.uint32).view(np.float32))
    real = ~x.isnan()
    assert x.to(torch.float8_e5m2).view(torch.uint8)[real].tolist() == codes[real].tolist()
    values = np.array(qfast.get_format("e5m2").values(), np.float32)
    ties = values[1:] / 2 + values[:-1] / 2
    for wanted in (ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values):
        assert np.isin(wanted, x).all()
    assert (x.isnan().sum(), x.isinf().sum()) == (1, 2)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "sqrt"])
def test_arithmetic_equals_numpys_float16(op, vectors):
    columns = table(vectors("float16", "--op", op, "--count", "400"))
    *operands, results = columns.astype(np.uint16).view(np.float16)
    names = {"sub": "subtract", "mul": "multiply", "div": "divide"}
    with np.errstate(all="ignore"):
        expected = getattr(np, names.get(op, op))(*operands)
    same = (expected.view(np.uint16) == results.view(np.uint16)) | np.isnan(expected) & np.isnan(
        results
    )
    assert same.all()
    assert len(set(results.tolist())) > 150


def test_noise_lies_on_both_sides_of_the_threshold(vectors):
    patterns, noise, codes = table(
        vectors("e2m1", "--rounding", "stochastic", "--random-bits", "4")
    )
    x = torch.from_numpy(patterns.astype(np.uint32).view(np.float32))
    got = qfast.encode(x, "e2m1", "stochastic", noise=torch.from_numpy(noise), random_bits=4)
    assert got.tolist() == codes.tolist()
    pairs = np.diff(patterns) == 0
    assert pairs.sum() > 20
    assert (np.diff(noise)[pairs] == 1).all()
    assert np.diff(codes)[pairs].all()


def test_small_formats_get_every_input(vectors):
    assert table(vectors("e2m1", "--op", "mul")).shape == (3, 256)
    assert table(vectors("e2m1", "--op", "div")).shape == (3, 256 - 4)  # 0 / 0 has no code


@pytest.mark.parametrize("style", [(), ("--csv",)])
@pytest.mark.parametrize(
    "flags",
    [
        "posit(9,1) --op fma",
        "e4m3 --op dot --length 3 --input e2m1 --rounding stochastic_b --random-bits 3",
        "fixed(8,4,symmetric=true) --op exp --rounding to_odd",
        "int8 --op mul --overflow wrap",
        "e8m0 --op log",
        "float64 --op tanh",
        "table([-1,0.5,3],thresholds=[0,1]) --input bfloat16",
        "uint1 --input posit32",
    ],
)
def test_vectors_verify_and_a_wrong_answer_does_not(flags, style, vectors, verify):
    text = vectors(*flags.split(), "--count", "40", *style)
    assert verify(text, "--count", "40")[0] == 0
    lines = text.splitlines()
    wrong = [line[:-1] + ("0" if line[-1] != "0" else "1") for line in lines[2:]]
    status, report = verify("\n".join(lines[:2] + wrong))
    assert status == 1
    assert "MISMATCH: line" in report


ROWS = "3f800000 38\nbfa80000 ba\n7f7fffff 7e\nffc00000 ff\n"
HEADER = "// qfast-vectors version=1 format=float(4,3,specials=fn) op=convert count=4\n"


@pytest.mark.parametrize(
    "content",
    [
        ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.strip(),
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.upper(),
        re.sub(r"(\w+)", r"0x\1", ROWS),
        re.sub(r"(\w+) (\w+)", r"32'h\1 8'H\2", ROWS),
        re.sub(r"(\w+)", r'"\1"', ROWS).replace(" ", ","),
        ROWS.replace("0000 ", "_0000 "),
        "# caf\xe9\n".encode("latin-1") + ROWS.encode(),
        "\n// one\n/* two\n3f800000 00\n*/\n" + ROWS.replace("\n", "  # note\n\n"),
        "Input,Output\n" + ROWS.replace(" ", ", "),
        "Results of the second run;;\n;;\nx;answer;\n"
        + ROWS.replace(" ", ";").replace("\n", ";\n"),
        ROWS.replace(" ", "\t"),
        " -- one\n/* two\n*/ -- three\n/*/ 0 // */" + ROWS.replace(" ", "/* # *//**/"),
        "answer,x\n" + re.sub(r"(\w+) (\w+)", r"\2,\1", ROWS),
        "x,got,expected\n" + ROWS.replace(" ", ",").replace("\n", ",00\n"),
        "time,X,Answer,note\n" + re.sub(r"(\w+) (\w+)", r"1.5,\1,\2,fine", ROWS),
        "x,got,cycle\n" + ROWS.replace(" ", ",").replace("\n", ",17\n"),
        ROWS.replace(" ", " 00 "),
        HEADER + ROWS,
        HEADER.upper().replace(",", ";").replace("\n", ";;\n") + ROWS,
        f'"{HEADER.strip()}",\n{ROWS}',
    ],
    ids=lambda content: repr(content)[:30],
)
def test_files_as_people_save_them(content, verify):
    status, report = verify(content, "--format", "e4m3")
    assert (status, report.splitlines()[-1]) == (0, "PASSED: no mismatch in 4 vectors.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no vectors"),
        (HEADER + "x,answer\n\n", "holds no vectors"),
        (ROWS + "3f800000\n", "line 5: it has 1 columns"),
        (ROWS + "3f800000 3g\n", "line 5: the answer is '3g', which is not a hex number"),
        (ROWS + "3f800000 xx\n", "line 5: the answer is 'xx', which has unknown bits"),
        (ROWS + "3f800000 138\n", "line 5: the answer is '138', which does not fit in 8 bits"),
        (ROWS + "the end\n", "line 5: x is 'the'"),
        ("3f80000g 38\n" + ROWS, "line 1: x is '3f80000g'"),
        ("bf80000g 38\n" + ROWS, "line 1: x is 'bf80000g'"),
        ("xxxxxxxx xx\n" + ROWS, "line 1: x is 'xxxxxxxx', which has unknown bits"),
        ("1.0 1.0\n", "line 1: x is '1.0'"),
        ("38\n", "line 1: it has 1 column, but this convert needs x and the answer"),
        (
            "x,expected,answer\n3f800000,38,\n",
            "line 2: it has 2 columns, where the title row has 3",
        ),
        (ROWS + "/* open\n" + ROWS, "line 5: this /* comment is never closed"),
        (b"PK\x03\x04\0\0", "line 1: this is not a text file"),
        (HEADER.replace("=1", "=2") + ROWS, "line 1: the header has version 2"),
        (HEADER.replace("fn", "none") + ROWS, "but --format has"),
        (ROWS + HEADER.replace("convert", "sqrt") + ROWS, "line 5: the header has op=sqrt"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_line(content, cause, verify):
    status, error = verify(content, "--format", "e4m3")
    assert (status, len(error.splitlines())) == (2, 1)
    assert cause in error


LONG_LINES = {
    "spaces in a header": HEADER.replace(" op", " " * 100_000 + "op") + ROWS,
    "spaces in a format": HEADER.replace("4,3", "4" + " " * 100_000 + ",3") + ROWS,
    "spaces in a row": ROWS.replace(" ", " " * 100_000),
    "closed comments": "/**/" * 250_000 + ROWS,
    "comments that open again": "/* " * 330_000 + "\n*/" + ROWS,
    "the longest line": "#" * 10_000_000 + "\n" + ROWS,
    "the longest row": "word " * 99_999 + "words" + "\n" + ROWS,
}


@pytest.mark.parametrize("name", LONG_LINES)
def test_a_long_line_is_read(name, verify):
    status, report = verify(LONG_LINES[name], "--format", "e4m3")
    assert (status, report.splitlines()[-1]) == (0, "PASSED: no mismatch in 4 vectors.")


@pytest.mark.parametrize(
    ("piece", "times", "limit"),
    [("#", 10_000_001, "10,000,000 characters"), ("0", 500_001, "500,000 characters of data")],
)
def test_a_line_past_a_limit_is_refused(piece, times, limit, verify):
    status, error = verify(ROWS + piece * times + "\n", "--format", "e4m3")
    assert (status, f"line 5: it has more than {limit}" in error) == (2, True)


def test_a_header_may_hold_two_formats_of_the_longest_text(verify):
    text = "table([0,1." + "])".rjust(4_000_000 - 11)
    header = f"// qfast-vectors version=1 format={text} op=add input={text}\n"
    assert (len(text), verify(header + "0 1 1\n")[0]) == (4_000_000, 0)


@pytest.mark.parametrize(
    "content", [ROWS + "3f800000 \x1b[2J\n", HEADER.replace("=1", "=\x1b[2J") + ROWS]
)
def test_escape_codes_in_a_file_are_shown_as_text(content, verify):
    status, error = verify(content, "--format", "e4m3")
    assert (status, r"\x1b[2" in error, "\x1b" in error) == (2, True, False)


def test_a_title_of_hex_letters_and_data_of_them(verify):
    flags = ("--format", "e2m1", "--op", "add")
    assert verify("a,b,sum\na,b,c\n", *flags)[1].endswith("no mismatch in 1 vectors.\n")
    assert verify("sum,b,a\nc,b,a\n", *flags)[1].endswith("no mismatch in 1 vectors.\n")
    assert verify("a b x\na b c\n", *flags)[0] == 2


def test_a_file_with_no_header_needs_a_format(verify):
    assert "give --format" in verify(ROWS)[1]


def test_a_short_file_is_noticed(verify):
    short = HEADER + ROWS[:24]
    assert "announces 4 rows, and only 2" in verify(short)[1]
    assert verify(short, "--count", "4")[0] == 1


def test_a_result_with_no_code_is_not_passed(verify):
    status, report = verify("7fc00000 0\n3f800000 2\n", "--format", "e2m1")
    assert (status, "Not checked: 1" in report, "in 1 vectors" in report) == (0, True, True)
    assert verify("7fc00000 0\n", "--format", "e2m1")[0] == 2


def test_it_streams_from_stdin(monkeypatch):
    data = (ROWS + f"// {'-' * 50_000}\n").encode() * 200
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
    tracemalloc.start()
    status = main(["verify", "-", "--format", "e4m3", "--count", "800"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0
    assert peak < len(data) / 4


@pytest.mark.slow
@pytest.mark.parametrize(("ties", "status"), [("kept[0]", 0), ("1'b1", 1)])
def test_the_round_trip_through_a_verilog_rounder(ties, status, tmp_path, monkeypatch):
    folder, compiler = ROOT / "examples/verilog", require("iverilog")
    monkeypatch.chdir(tmp_path)
    rounder = (folder / "round_e4m3.v").read_text("utf-8").replace("kept[0]", ties)
    (tmp_path / "rounder.v").write_text(rounder, "utf-8")
    assert main(["vectors", "e4m3", "--count", "4096", "--output", "vectors.hex"]) == 0
    run(compiler, "-o", "simulation", "rounder.v", folder / "testbench.v")
    assert run(require("vvp"), "simulation") == ""
    assert main(["verify", "answers.hex", "--format", "e4m3", "--count", "4096"]) == status
