"""`qfast verify`."""

import io
import re
import sys
import tracemalloc

import numpy as np
import pytest

import qfast
import qref
from qfast._cli import main
from qref._core.exact import dyadic

from ..support.helpers import ROOT
from ..support.toolchain import require, run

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
        re.sub(r" (\w+)", r" \1 \1", ROWS),
        "x,expected,DUT output\n" + ROWS.replace(" ", ",00,"),
        "x expected DUT output\n" + ROWS.replace(" ", " 00 "),
        "x\tDUT output\tgolden model\n" + ROWS.replace(" ", "\t").replace("\n", "\t00\n"),
        "x\t\tanswer\n" + ROWS.replace(" ", "\t"),
        "input,got,expected\n" + ROWS.replace(" ", ",").replace("\n", ",00\n"),
        "// x got expected\n" + ROWS.replace("\n", " 00\n"),
        "x,expected,y\n" + ROWS.replace(" ", ",00,"),
        "x,result,stalls\n" + ROWS.replace(" ", ",").replace("\n", ",17\n"),
        "x,result,dut\n" + ROWS.replace(" ", ",00,"),
        "x,answer,note\n"
        + ROWS.replace(" ", ",").replace("\n", ',"late, but fine"\n', 1)[:-1].replace("\n", ",\n")
        + ",\n",
        ",x,answer\n" + re.sub(r"(\w+) (\w+)", r"7,\1,\2", ROWS),
        re.sub(r"(\w+) (\w+)", r",\1,\2,", ROWS),
        re.sub(r"(\w+) (\w+)", r"x=\1 y=\2", ROWS),
        "WIDTH=32 DEPTH=16\n" + re.sub(r"(\w+) (\w+)", r"t = 5, out = \2, in = \1", ROWS),
        "// large x\n" + ROWS.replace("ba\n", "ba\n// overflow expected\n// x is the result\n"),
        "// overflow expected\n// check expected overflow\n" + ROWS,
        "Output log\n" + ROWS,
        "Test run 2\n// expected values follow\n" + ROWS,
        "x,answer\n" + ROWS.replace(" ", ",").replace("ba\n", "ba\nX,Answer\n"),
        "VCD info: dumpfile a.vcd opened\n" + ROWS + "- tb.v:20: Verilog $finish\n",
        ROWS + "./tb.v:20    $finish;\nSat Dec 26 10:00:00 2026\n",
        ROWS.replace(" 38", " 8'b0011_1000").replace(" ba", " -8'sd70"),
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
        (ROWS + "3f800000\n", "line 5: it has 1 column, where the first row has 2"),
        (ROWS + "3f800000 3g\n", "line 5: the answer is '3g', which is not a hex number"),
        (ROWS + "3f800000 xx\n", "line 5: the answer is 'xx', which has unknown bits"),
        (ROWS + "3f800000 138\n", "line 5: the answer is '138', which does not fit in 8 bits"),
        (ROWS + "the end\n", "line 5: x is 'the'"),
        ("3f80000g 38\n" + ROWS, "line 1: x is '3f80000g'"),
        ("bf80000g 38\n" + ROWS, "line 1: x is 'bf80000g'"),
        ("xxxxxxxx xx\n" + ROWS, "line 1: x is 'xxxxxxxx', which has unknown bits"),
        ("1.0 1.0\n", "line 1: x is '1.0'"),
        ("38\n", "line 1: it has 1 column, but this convert needs x and the answer"),
        ("x,expected,DUT output\n3f800000,38,\n", "line 2: the answer is empty"),
        ("x\texpected\tDUT output\n3f800000\t38\t\n", "line 2: the answer is empty"),
        ("x,got,expected\n3f800000,,38\n", "line 2: the answer is empty"),
        ("x,expected,got\n3f800000,38\n", "line 2: it has 2 columns, where the title row has 3"),
        ("x expected DUT output\n3f800000 38\n", "line 2: it has 2 columns, where the title"),
        ("// x expected got\n3f800000 38\n", "line 2: it has 2 columns, where the title"),
        ("x,expected,got\n3f800000,38,#N/A\n", "line 2: the answer is '#N/A'"),
        ("3f800000,38,#N/A\n", "line 1: the answer is '#N/A'"),
        ("3f800000 38 #DIV/0!\n", "line 1: the answer is '#DIV/0!'"),
        ("3f800000,,38\n", "line 1: the answer is empty"),
        (ROWS + "#REF!,38\n", "line 5: x is '#REF!'"),
        (ROWS + '"#NAME?","#NAME?"\n', "line 5: x is '#NAME?'"),
        (ROWS + "#####,38\n", "line 5: x is '#####'"),
        (ROWS + "--,38\n", "line 5: x is '--'"),
        ("#REF!,#REF!\n" + ROWS, "line 1: x is '#REF!'"),
        ("x,answer\nN/A,N/A\n" + ROWS, "line 2: x is 'N/A'"),
        ("UUUUUUUU UU\n" + ROWS, "line 1: x is 'UUUUUUUU', which has unknown bits"),
        ("x x\n" + ROWS, "line 1: x is 'x', which has unknown bits"),
        ("gf800000 3g\n" + ROWS, "line 1: 'gf800000 3g' looks like a damaged row"),
        ("x expected got\nc0000000 c0 #REF!\n" + ROWS, "line 2: the answer is '#REF!'"),
        ("in=3f800000 out=N/A\nin=3f800000 out=38\n", "line 1: 'in=3f800000 out=N/A' looks like"),
        ("x theirs result\n3f800000 38\n", "line 2: it has 2 columns, where the title row has 3"),
        ("x,out,mine\n3f800000,38,\n", "line 2: the answer is empty"),
        ("x,result,mine\n3f800000,38,38\n3f800000,38,#N/A\n", "line 3: the answer is '#N/A'"),
        ("ERROR 3f800000 00\n" + ROWS, "line 1: x is 'ERROR'"),
        (ROWS + "FATAL: the device hung\n", "line 5: 'FATAL: the device hung' is not a row"),
        (ROWS + "00000000 0", "line 5: the file ends at '0'"),
        (ROWS + "3f800000 -38\n", "line 5: the answer is '-38', which is not a hex number"),
        (ROWS + "// x expected\n" + ROWS, "line 5: this comment gives the columns other titles"),
        ("x=3f800000 y=38\nx=3f800000 expected=38\n", "line 2: its labels are not the first"),
        ("x=3f800000 expected=38 y=\n", "line 1: the answer is empty"),
        ("x,flags\n3f800000,38\n", "line 2: the title, 'x,flags', does not tell which"),
        ("x,p,q,r\n3f800000,38,38,38\n", "line 2: the title, 'x,p,q,r', does not tell"),
        ("word\n" * 1001 + ROWS, "no vectors in its first 1,000 lines"),
        (ROWS + "/* open\n" + ROWS, "line 5: this /* comment is never closed"),
        (b"PK\x03\x04\0\0", "line 1: this is not a text file"),
        (HEADER.replace("=1", "=3") + ROWS, "line 1: the header has version 3"),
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


@pytest.mark.slow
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
    wide = ("--format", "float16", "--op", "fma")
    assert verify("a,b,c,d\n3c00,3c00,3c00,4000\n", *wide)[1].endswith("in 1 vectors.\n")


def test_a_file_with_no_header_needs_a_format(verify):
    assert "give --format" in verify(ROWS)[1]


def test_a_result_with_no_code_is_not_passed(verify):
    status, report = verify("7fc00000 0\n3f800000 2\n", "--format", "e2m1")
    assert (status, "Not checked: 1" in report, "in 1 vectors" in report) == (0, True, True)
    assert verify("7fc00000 0\n", "--format", "e2m1")[0] == 2


E4M3 = ("--format", "e4m3")
ADD = ("--format", "float16", "--op", "add")


def rows_of(text):
    return [line.split() for line in text.splitlines() if not line.startswith("//")]


def text_of(rows):
    return "".join(" ".join(row) + "\n" for row in rows)


def sums(count, seed=0):
    """Rows of float16 codes, of which NumPy added the first two."""
    a, b = (np.random.default_rng(seed).standard_normal((2, count)) * 9).astype(np.float16)
    return np.stack([a, b, a + b], 1).view(np.uint16).tolist()


def written(rows, pattern="{1:04x} {2:04x} {3:04x}"):
    return "".join(pattern.format(10 * i, *row) + "\n" for i, row in enumerate(rows))


def advised(error):
    return re.findall(r"[Gg]ive (--[^.]*)", error)[-1].split()


@pytest.mark.parametrize(
    "content",
    [
        "input,got,expected\n3f800000,00,38\n",
        "input,expected,got\n3f800000,38,00\n",
        "Stimulus,DUT output,Golden model\n3f800000,00,38\n",
        "x DUT output expected\n3f800000 00 38\n",
        "x,y,Expected result\n3f800000,00,38\n",
        "x,dutOut,refOut\n3f800000,00,38\n",
        "x,result,y\n3f800000,38,00\n",
        "x,rtl,result\n3f800000,00,38\n",
        "x,got,expected\nhex,hex,hex\n3f800000,00,38\n",
        "x got expected\nReset is done\n3f800000 00 38\n",
        "# x got expected\n3f800000 00 38\n",
        "x=3f800000 got=00 exp=38\n",
        "x,result,mine\n3f800000,38,38\nbfa80000,ba,00\n",
        "3f800000 38 00\n",
        "3f800000 00 01\n",
        "3f800000 00 38\nbfa80000 ba 00\n",
    ],
)
def test_a_wrong_answer_beside_a_right_expected_value_fails(content, verify):
    status, report = verify(content, *E4M3)
    assert (status, "MISMATCH: line" in report, "PASSED" in report) == (1, True, False)


@pytest.mark.parametrize("title", ["", "x,p,q\n", "// x expected\n", "x,got,actual\n"])
def test_two_columns_that_may_be_the_answer_must_both_be_right(title, verify):
    content = title + "3f800000,38,38\nbfa80000,00,ba\n"
    status, error = verify(content, *E4M3)
    assert (status, f"line {2 + bool(title)}: two columns may be" in error) == (2, True)
    first, second = re.findall(r"--columns ([\w,]+)", error)
    assert verify(content, *E4M3, "--columns", first)[0] == 1
    assert "PASSED" in verify(content, *E4M3, "--columns", second)[1]


BLOCK = ("--format", "mxfp4", "--input", "bfloat16", "--length", "2")


@pytest.mark.parametrize(
    ("title", "row", "flags", "status"),
    [
        ("a b result flags dut exc", "3c00 0001 3c00 01 3c00 00", (*ADD, "--flags"), 2),
        ("a b result flags dut status", "3c00 0001 3c00 01 3c00 00", (*ADD, "--flags"), 2),
        ("a b expected flags y status", "3c00 0001 3c00 01 3c00 00", (*ADD, "--flags"), 2),
        ("a b expected flags y exc", "3c00 0001 3c00 01 3c00 00", (*ADD, "--flags"), 1),
        ("a b expected flags y exc", "3c00 0001 3c00 01 3c00 01", (*ADD, "--flags"), 0),
        ("x0 x1 scale q0 q1 dut_scale dut0 dut1", "40c0 3f80 7f 7 2 7f 0 0", BLOCK, 2),
        ("x0 x1 scale q0 q1 shared_exp dut_q0 dut_q1", "40c0 3f80 7f 7 2 00 7 2", BLOCK, 2),
        ("a b result dout", "3c00 3c00 4000 0000", ADD, 1),
        ("x result o_data", "3f800000 38 00", E4M3, 1),
        ("a b result netlist", "3c00 3c00 4000 0000", ADD, 2),
        ("a,b,y,rm", "3c00,3c00,4000,0", ADD, 2),
    ],
)
def test_a_references_columns_are_not_taken_for_the_devices(title, row, flags, status, verify):
    assert verify(f"{title}\n{row}\n", *flags)[0] == status


def test_what_was_not_checked_is_said(verify):
    status, report = verify("a b rtl netlist\n3c00 3c00 4000 0000\n", *ADD)
    assert (status, "Not checked: 'netlist'" in report, "every row is here" in report) == (0, 1, 1)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("x,refout\n3f800000,38\n", ()),
        ("x,expected\n3f800000,38\n", ()),
        ("input,Golden value,cycle\n3f800000,38,38\n", ()),
        ("x=3f800000 ref=38\n", ()),
        ("3f800000 38\n", ("--columns", "x,expected")),
        ("// x expected expected_flags\n3f800000 38 00\n", ("--layout", "testfloat")),
    ],
)
def test_expected_values_alone_are_no_devices(content, flags, verify):
    status, report = verify(content, *E4M3, *flags)
    assert (status, "no device was checked" in report, "PASSED" in report) == (0, True, False)
    assert verify(content.replace("38", "39"), *E4M3, *flags)[0] == 1


@pytest.mark.parametrize(
    "pattern",
    [
        "{0:20} {1:04x} {2:04x} {3:04x}",
        "{0}.00 ns {1:04x} {2:04x} {3:04x}",
        "[{0}] {1:04x} {2:04x} {3:04x} {3:04x}",
        "RESULT {1:04x} {2:04x} {3:04x}",
        "{1:016b} {2:016b} {3:016b}",
        "{1:5} {2:5} {3:5}",
        "{0} {1} {2} {3}",
        "{1:04x}\n{2:04x}\n{3:04x}",
        "# {1:04x} {2:04x} {3:04x}",
        "# a={1:04x} b={2:04x} y={3:04x}",
    ],
)
def test_the_advice_reads_the_file(pattern, verify):
    rows = sums(50)
    status, error = verify(written(rows, pattern), *ADD)
    assert status == 2
    status, report = verify(written(rows, pattern), *ADD, *advised(error))
    assert (status, report.splitlines()[-1]) == (0, "PASSED: no mismatch in 50 vectors.")
    rows[0][2] ^= 1
    assert advised(verify(written(rows, pattern), *ADD)[1]) == advised(error)
    assert "1 mismatch in 50" in verify(written(rows, pattern), *ADD, *advised(error))[1]


def test_decimal_that_also_reads_as_hex(verify):
    flags = ("--format", "int8", "--op", "add")
    assert advised(verify("5 5 10\n8 9 17\n", *flags)[1]) == ["--radix", "10"]
    assert verify("5 5 10\n-8 3 -5\n-128 0 128\n", *flags, "--radix", "dec")[0] == 0
    assert verify("8 8 10\n", *flags, "--radix", "10")[0] == 1
    assert "does not fit in 8 bits" in verify("-129 0 127\n", *flags, "--radix", "10")[1]


def test_a_dead_device_is_not_taken_for_a_misread_file(verify):
    assert verify("3f800000 38 00\n40000000 40 00\n40400000 44 00\n", *E4M3)[0] == 1
    assert verify("40000000 40 00\n", *E4M3)[0] == 1


def test_a_time_is_not_taken_for_an_operand(verify):
    assert advised(verify("10 3c00 3c00 4000\n", *ADD)[1]) == ["--columns", "_,a,b,answer"]


def test_a_modelsim_transcript(verify):
    content = (
        "# vsim -c tb\n# Start time: 10:00:00 on Jan 01,2026\n# Loading work.tb\n# //  Questa Sim\n"
        "VSIM 1> run -all\n"
        + re.sub(r"(?m)^(?=.)", "# ", ROWS)
        + "# ** Note: $finish    : tb.v(20)\n#    Time: 40 ns  Iteration: 0  Instance: /tb\n"
        "# End time: 10:00:01 on Jan 01,2026, Elapsed time: 0:00:01\n# Errors: 0, Warnings: 0\n"
    )
    assert advised(verify(content, *E4M3)[1]) == ["--layout", "modelsim"]
    flags = (*E4M3, "--layout", "modelsim")
    assert verify(content, *flags)[1].endswith("PASSED: no mismatch in 4 vectors.\n")
    assert verify(content.replace("Errors: 0", "Errors: 1"), *flags)[0] == 2


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        ("@0 3f800000 38 bfa80000\n@3 ba\n", "PASSED: no mismatch in 2"),
        ("@0 3f800000 38\n@4 bfa80000 ba\n", "line 2: the address @4 is not the next one"),
        ("3f800000\n38\nbfa80000\n", "line 3: the last row has 1 of its 2 words"),
        ("3f800000\n38\n00000000\n0", "line 3: the file ends at '0'"),
    ],
)
def test_the_words_of_a_memory(content, outcome, verify):
    assert outcome in verify(content, *E4M3, "--layout", "memh")[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--columns", "x,anwser"), "--columns has no result column"),
        (("--columns", "x,expected,y"), "--columns has no result column"),
        (("--columns", "x,answer,got"), "--columns has 2 result columns"),
        (("--columns", "x,x,answer"), "--columns has 2 x columns"),
        (("--columns", "_,answer"), "--columns names no inputs, so give --against"),
        (("--columns", "_,x,answer"), "line 1: it has 2 columns, where --columns has 3"),
        (("--columns", ""), "--columns needs names"),
        (("--columns", "x,answer", "--layout", "testfloat"), "Give one"),
        (("--columns", "x,answer", "--tininess", "before"), "--columns leaves out the flags"),
        (("--ulp", "-1"), "--ulp must be from 0"),
        (("--against", "absent.hex"), "cannot read absent.hex"),
        (("--flags",), "give --columns x,result"),
    ],
)
def test_bad_options(flags, cause, verify):
    status, error = verify(ROWS, *E4M3, *flags)
    assert (status, len(error.splitlines()), cause in error) == (2, 1, True), error


def test_a_file_shorter_than_its_header_fails_unless_a_count_allows_it(verify):
    short = HEADER + ROWS[:24]
    status, report = verify(short)
    assert (status, "announces 4 rows, and only 2" in report) == (1, True)
    assert verify(short, "--count", "4")[0] == 1
    assert verify(short, "--count", "2")[0] == 0


@pytest.mark.parametrize(
    ("pick", "cause"),
    [
        (lambda i: 0, "from line 2, 256 rows or more repeat"),
        (lambda i: i % 15_000, "from line 15001, 256 rows or more repeat"),
        (lambda i: min(i, 19_700), "from line 19702, 256 rows or more repeat"),
        (lambda i: i // 2, "of the 20,000 rows repeat the row before"),
    ],
)
def test_repeated_rows_do_not_make_up_a_count(pick, cause, verify):
    rows = sums(20_000)
    status, report = verify(written(rows[pick(i)] for i in range(20_000)), *ADD, "--count", "20000")
    assert (status, cause in report, "PASSED" in report) == (1, True, False), report


def test_repeats_that_vectors_may_hold_still_count(vectors, verify):
    rows = sums(4096)
    scattered = [rows[i % 5 if i % 4 else i] for i in range(4096)]
    assert verify(written(scattered), *ADD, "--count", "4096")[0] == 0
    every = text_of(rows_of(vectors("e2m1", "--op", "sqrt")))
    count = str(100 * every.count("\n"))
    assert verify(every * 100, "--format", "e2m1", "--op", "sqrt", "--count", count)[0] == 0
    assert verify((HEADER + ROWS) * 2)[1].endswith("PASSED: no mismatch in 8 vectors.\n")
    assert verify(HEADER + ROWS[:12] * 4 + HEADER + ROWS)[0] == 1


@pytest.fixture
def against(tmp_path):
    def write(text):
        (tmp_path / "vectors").write_text(text, "utf-8")
        return "--against", str(tmp_path / "vectors")

    return write


def vector_file(rows):
    header = f"// qfast-vectors version=1 format=float16 op=add count={len(rows)}\n"
    return header + "// a b expected\n" + written(rows)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda r: r, "PASSED: no mismatch in 12,000"),
        (lambda r: r[:9000] + r[9001:], "FAILED: line 9001 comes after a missing row"),
        (lambda r: r[:9000] + r[8999:-1], "FAILED: line 9001 repeats the row before"),
        (lambda r: [r[1], r[0], *r[2:]], "FAILED: line 1 is out of order"),
        (lambda r: [*r[:-1], [0, 0, 0]], "FAILED: line 12000 has other inputs"),
        (lambda r: r[:-1], "FAILED: there are 11,999 rows, and"),
        (lambda r: r + r[:1], "FAILED: there are 12,001 rows, and"),
    ],
)
def test_against_the_vectors(change, verdict, against, verify):
    rows = sums(12_000)
    flags = against(vector_file(rows))
    status, report = verify(written(change(rows)), *flags)
    assert (status, verdict in report) == (int("FAILED" in verdict), True), report
    assert verify(written(change(rows), "{3:04x}"), *flags)[0] == status


def test_against_takes_settings_and_a_count(against, verify, tmp_path):
    rows = sums(20)
    flags = against(vector_file(rows))
    assert "no device was checked" in verify(vector_file(rows), *flags)[1]
    assert verify(written(rows[:5]), *flags, "--count", "5")[0] == 0
    assert verify("expected,got\n" + written(rows, "0,{3:x}"), *flags)[0] == 0
    assert verify("got,expected\n" + written(rows, "0,{3:x}"), *flags)[0] == 1
    assert advised(verify(written(rows, "{3:016b}"), *flags)[1]) == ["--radix", "2"]
    assert "but --op has mul" in verify(written(rows), *flags, "--op", "mul")[1]
    assert "vectors has add" in verify(vector_file(rows).replace("add", "sub"), *flags)[1]
    assert verify(written(rows), "--against", str(tmp_path / "answers"), *ADD)[0] == 2
    cut = against(vector_file(rows).replace("=20", "=21"))
    assert "vectors, its header announces 21 rows" in verify(written(rows), *cut)[1]


def test_testfloats_lines(verify):
    wrong, right = "3C00 BC00 1234 00\n", "3C00 0001 3C00 01\n7C00 FC00 FE00 10\n"
    for content in (wrong, right):
        assert advised(verify(content, *ADD)[1]) == ["--layout", "testfloat"]
    flags = (*ADD, "--layout", "testfloat")
    assert (verify(wrong, *flags)[0], verify(right, *flags)[0]) == (1, 0)
    status, report = verify("7BFF 7BFF 7C00 01\n", *flags)
    assert status == 1
    assert "flags     expected 0x05 (inexact, overflow), got 0x01 (inexact)" in report


@pytest.mark.parametrize(("tininess", "flags"), [("before", "03"), ("after", "01")])
def test_tininess(tininess, flags, verify):
    options = ("--format", "float16", "--tininess", tininess)
    assert verify(f"387fffff 0400 {flags}\n", *options)[0] == 0
    assert verify(f"387fffff 0400 {int(flags) ^ 2:02}\n", *options)[0] == 1


def test_flags_that_are_not_compared_are_named(verify):
    content = "a,b,flags,result\n3c00,3c00,1f,4000\n"
    assert "Not checked: the column of flags. Give --flags" in verify(content, *ADD)[1]
    assert verify(content, *ADD, "--flags")[0] == 1
    assert verify(content, *ADD, "--columns", "a,b,flags,answer")[0] == 1
    header = "// qfast-vectors version=2 format=float16 op=add flags=true\n"
    assert "Not checked: the flags" in verify(header + content, "--columns", "a,b,_,got")[1]


@pytest.mark.parametrize(
    "name",
    [
        "e3m2",
        "float(4,3,specials=fnuz)",
        "e8m0",
        "float(3,2,subnormals=false)",
        "float(2,2,zero=false,specials=none)",
        "fixed(5,2,symmetric=true)",
        "uint4",
        "posit(6,1)",
        "codebook([3,-1,0.5,7])",
    ],
)
def test_an_ulp_is_a_step_between_neighbouring_values(name, verify):
    codes = [qref.encode(value, name) for value in qfast.get_format(name).values()]
    flags = ("--format", name, "--input", name)
    for steps in (1, 2, len(codes) - 1):
        pairs = list(zip(codes, codes[steps:], strict=False))
        content = "".join(f"{a:#x} {b:#x}\n{b:#x} {a:#x}\n" for a, b in pairs)
        status, report = verify(content, *flags, "--ulp", str(steps))
        assert (status, f"Largest error: {steps} ulp, at line 1." in report) == (0, True)
        status, report = verify(content, *flags, "--ulp", str(steps - 1))
        assert (status, f"FAILED: {2 * len(pairs)} mismatches" in report) == (1, True)


@pytest.mark.parametrize(
    ("row", "ulp", "status"),
    [
        ("7e00 fe01", 0, 0),
        ("7e00 7bff", 2**20, 1),
        ("7bff 7e00", 2**20, 1),
        ("7c00 7c01", 2**20, 1),
        ("7c00 7bff", 2**20, 1),
        ("7bff 7c00", 2**20, 1),
        ("7c00 fc00", 2**20, 1),
        ("0000 8000", 0, 1),
        ("0000 8000", 1, 0),
        ("0001 8001", 1, 1),
    ],
)
def test_ulps_and_special_values(row, ulp, status, verify):
    got = verify(row + "\n", "--format", "float16", "--input", "float16", "--ulp", str(ulp))
    assert (got[0], "Not within any ulp: 1 row" in got[1]) == (status, ulp == 2**20)


def test_ulps_across_float64_and_beside_flags(verify):
    wide = ("--format", "float64", "--input", "float64", "--ulp", str(2**63))
    status, report = verify("7fefffffffffffff ffefffffffffffff\n", *wide)
    assert (status, f"{2 * 0x7FEFFFFFFFFFFFFF:,} ulp" in report) == (1, True)
    flags = (*ADD, "--layout", "testfloat", "--ulp", "1")
    assert verify("3c00 3c00 4001 00\n", *flags)[0] == 0
    assert verify("3c00 3c00 4001 01\n", *flags)[0] == 1


def test_an_unused_code_is_no_nan_and_no_operand(verify):
    flags = ("--format", "codebook([0,1,nan])", "--input", "codebook([0,1,nan])")
    status, report = verify("2 3\n", *flags)
    assert (status, "0x3 (not a code of the format)" in report) == (1, True)
    assert "line 2: x is 0x3, which is not a code" in verify("0 0\n3 0\n", *flags)[1]


def test_the_answer_of_a_scaled_format(vectors, against, verify):
    text = vectors("mxfp4", "--input", "bfloat16", "--count", "30")
    assert "no device was checked" in verify(text)[1]
    rows, flags = rows_of(text), against(text)
    assert "PASSED" in verify(text_of(rows), *flags)[1]
    assert "PASSED" in verify(text_of(row[32:] for row in rows), *flags)[1]
    scale_last = text_of(row[33:] + row[32:33] for row in rows)
    assert "PASSED" in verify(scale_last, *flags, "--columns", "q0..q31,scale")[1]
    assert "no scale column" in verify(scale_last, *flags, "--columns", "q0..q31,_")[1]

    ones = ["3f80"] * 32
    flags = ("--format", "mxfp4", "--input", "bfloat16")
    off = text_of([[*ones, "7d", *"6" * 31, "7"]])
    assert "q31       expected 0x6 (4.0), got 0x7 (6.0), for 0x3f80" in verify(off, *flags)[1]
    assert verify(off, *flags, "--ulp", "1")[0] == 0
    assert verify(text_of([[*ones, "7e", *"6" * 32]]), *flags, "--ulp", "1")[0] == 1
    assert verify(text_of([["7fc0", *ones[1:], "ff", *"3" * 32]]), *flags)[0] == 0
    assert verify(text_of([["7fc0", *ones[1:], "7d", *"6" * 32]]), *flags)[0] == 1


@pytest.mark.slow
def test_it_streams_from_stdin_in_flat_memory(monkeypatch):
    peaks = []
    for count in (100, 20_000, 40_000):
        data = io.BytesIO(written(sums(count)).encode())
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, encoding="utf-8"))
        dyadic.cache_clear()  # if earlier tests filled it, a rehash would add 1.3 MB to a peak
        tracemalloc.start()
        status = main(["verify", "-", *ADD])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert status == 0
    assert peaks[2] < 1.2 * peaks[1]


TESTBENCH = """
module testbench;
  reg [31:0] words[0:199], x;
  reg [7:0] answers[0:99];
  wire [7:0] y;
  integer row;
  round_e4m3 device (.x(x), .y(y));
  initial begin
    $dumpfile("waves.vcd");
    $dumpvars;
    $readmemh("vectors.hex", words);
    for (row = 0; row < 100; row = row + 1) begin
      x = words[2*row];
      #5 $display(DISPLAYED);
      answers[row] = y;
      words[2*row+1] = y;
    end
    $writememh("answers.mem", answers);
    $writememh("words.mem", words);
    $finish;
  end
endmodule
"""


@pytest.mark.parametrize(
    ("displayed", "options"),
    [
        ('"%h %h", x, y', ""),
        ('"%0t: x=%h y=%h", $time, x, y', ""),
        ('"%t %h %h", $time, x, y', "--columns _,x,answer"),
        ('"%b %b", x, y', "--radix 2"),
        ("x,, $signed(y)", "--radix 10"),
    ],
)
def test_what_icarus_writes(displayed, options, tmp_path, monkeypatch, verify):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tb.v").write_text(TESTBENCH.replace("DISPLAYED", displayed), "utf-8")
    assert main(["vectors", "e4m3", "--count", "100", "--output", "vectors.hex"]) == 0
    run(require("iverilog"), "-o", "simulation", ROOT / "examples/verilog/round_e4m3.v", "tb.v")
    log, flags = run(require("vvp"), "simulation"), ("--against", "vectors.hex")
    assert "VCD info" in log
    if options:
        assert advised(verify(log, *flags)[1]) == options.split()
    passed = "PASSED: no mismatch in 100 vectors.\n"
    assert verify(log, *flags, *options.split())[1].endswith(passed)
    assert verify((tmp_path / "answers.mem").read_bytes(), *flags)[1].endswith(passed)
    words = (tmp_path / "words.mem").read_bytes()
    assert "--layout memh" in verify(words, *flags)[1]
    assert verify(words, *flags, "--layout", "memh")[1].endswith(passed)
