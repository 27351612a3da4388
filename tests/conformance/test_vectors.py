"""`qfast vectors`. designs/ measures how many faults they catch."""

import numpy as np
import pytest
import torch

import qfast
from qfast._cli import main
from qfast._cli.flags import new_parser
from qfast.conformance.vectors import answers, stimuli
from qfast.conformance.vectors.operation import Operation, flagged_settings

from ..support.helpers import ROOT, assert_same_bits
from ..support.toolchain import require, run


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
    assert (x.isnan().sum() > 23, x.isinf().sum()) == (True, 2)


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


KINDS = [
    "posit(9,1) --op fma",
    "posit32 --op fma",
    "e4m3 --op dot --length 3 --input e2m1 --rounding stochastic_b --random-bits 3",
    "fixed(8,4,symmetric=true) --op exp --rounding to_odd",
    "int8 --op mul --overflow wrap",
    "e8m0 --op log",
    "float64 --op tanh",
    "table([-1,0.5,3],thresholds=[0,1]) --input bfloat16",
    "takum8 --op fma --rounding toward_zero",
    "uint1 --input posit32",
    "float32 --op div --flags --rounding toward_negative",
    "float32 --op sqrt --flags",
    "float32 --op exp --flags",
    "bfloat16 --op mul --rounding stochastic_c --flags --tininess before",
    "float16 --op fma --input e4m3,float(5,2) --addend bfloat16 --flags --rounding to_odd",
    "float(5,10,subnormals=flush_after) --op mul --flags",
    "float(5,10,subnormals=flush) --op sub --flags --rounding toward_positive",
    "ue5m3 --op fma --input e5m2 --flags --rounding toward_zero",
    "e4m3 --flags --overflow nan",
    "e8m0 --flags",
    "uint8 --flags",
    "float32 --op dot --input e4m3,e5m2 --addend float32 --flags",
    "bfloat16 --op dot --input e4m3 --accumulator accumulator(float32,toward_zero,chunk=2)",
    "float32 --op dot --addend float32 --accumulator tensor_core(h100,e4m3)",
    "float16 --op dot --accumulator accumulator(float16,stochastic,product=bfloat16,chunk=3)",
    "scaled(e2m1,4)",
    "scaled(e4m3,(2,2),rule=rceil) --input bfloat16 --rounding stochastic --random-bits 4",
    "nvfp4 --length 4 --input float16",
    "scaled(nf4,tensor,scale=uint8,rule=absmax) --input float64 --length 3",
    "float32 --op dot --addend float32 --accumulator tensor_core(b200,nvfp4) --length 20",
    "bfloat16 --op dot --accumulator tensor_core(b200) --input mxfp6_e3m2,mxfp4 --length 3",
    "float32 --op dot --addend float64 --accumulator tensor_core(mi300,bfloat16)",
    "float16 --op dot --accumulator tensor_core(h100,e5m2,float16,instruction=mma.sync)",
]


@pytest.mark.parametrize(("index", "flags"), list(enumerate(KINDS)))
def test_vectors_verify_and_a_wrong_answer_does_not(index, flags, vectors, verify):
    text = vectors(*flags.split(), "--count", "40", *["--csv"] * (index % 2))
    status, report = verify(text, "--count", "40")
    assert (status, "PASSED" in report) == (0, False)
    lines = text.splitlines()
    wrong = [line[:-1] + ("0" if line[-1] != "0" else "1") for line in lines[2:]]
    status, report = verify("\n".join(lines[:2] + wrong))
    assert status == 1
    assert "MISMATCH: line" in report


def operation_of(flags):
    arguments = new_parser().parse_args(["vectors", *flags.split()])
    return Operation.of(flagged_settings(vars(arguments)))


@pytest.mark.parametrize("flags", KINDS)
def test_the_kernels_answers_are_qrefs(flags):
    operation = operation_of(flags)
    with np.errstate(all="ignore"):
        given = np.vstack(list(stimuli.vectors(operation, 400, 1)))[:, : len(operation.columns)]
        found, sure = answers.by_kernels(operation, given)
    for got, expected in zip(found, answers._from_qref(operation, given[sure]), strict=True):
        np.testing.assert_array_equal(got[sure], expected)


def test_qref_takes_over_from_a_wrong_kernel(vectors, monkeypatch):
    right, encode = vectors("float16", "--op", "add", "--count", "50"), qfast.encode
    monkeypatch.setattr(
        qfast, "encode", lambda *x, **options: encode(*x, **options) ^ ("check" in options)
    )
    assert vectors("float16", "--op", "add", "--count", "50") == right


def test_two_formats_and_an_addend_equal_a_sum_in_float32(vectors):
    flags = "float32 --op dot --length 2 --input e4m3,e5m2 --addend float32 --accumulator float32"
    a0, a1, b0, b1, c, results = table(vectors(*flags.split(), "--count", "1500"))
    a0, a1 = torch.tensor(np.stack([a0, a1])).byte().view(torch.float8_e4m3fn).float()
    b0, b1 = torch.tensor(np.stack([b0, b1])).byte().view(torch.float8_e5m2).float()
    c, results = torch.from_numpy(np.uint32([c, results]).view(np.float32))
    assert_same_bits(results, c + a0 * b0 + a1 * b1)


def test_a_block_scaled_unit_has_scale_columns_and_equals_mmasim(vectors):
    fdpa = pytest.importorskip("mmasim.arithmetic.fdpa")
    flags = "float32 --op dot --addend float32 --accumulator tensor_core(b200,nvfp4) --count 300"
    text = vectors(*flags.split())
    titles = [f"{side}_scale{i}" for side in "ab" for i in range(4)]
    assert text.splitlines()[1].split()[-11:] == ["b63", *titles, "c", "expected"]
    columns = table(text)
    a, b, alpha, beta = torch.from_numpy(columns[:136].T).byte().split([64, 64, 4, 4], 1)
    assert max(alpha.max(), beta.max()) == 0x7F  # NaN, and no sign
    a, b = (x[:, ::2] << 4 | x[:, 1::2] for x in (a, b))
    alpha, beta = (x.view(torch.float8_e4m3fn) for x in (alpha, beta))
    c, results = torch.from_numpy(np.uint32(columns[136:]).view(np.float32))
    model = fdpa.MMA_GST_FDPA(16, 35, "RZ-FP32", 64, -139)
    assert_same_bits(results, model.dpa(a, b, c, alpha, beta))


def test_a_stochastic_accumulator_gets_noise_for_each_rounding():
    text = "accumulator(e5m2,stochastic,chunk=2)"
    operation = operation_of(f"e5m2 --op dot --length 3 --random-bits 2 --accumulator {text}")
    assert operation.noises == ["noise2", "noise5", "noise6", "noise8", "noise9"]
    one, sixteenth, zero = 0x3C, 0x2C, 0  # 1 + 1/16 is a quarter of the way to 1.25
    rows = [[one, sixteenth, zero, one, one, one, 0, noise, 0, 0, 0] for noise in (2, 3)]
    assert answers.expected(operation, np.uint64(rows)).codes.tolist() == [[0x3C], [0x3D]]


def test_blocks_equal_the_mx_specification_by_hand(vectors):
    columns = table(vectors("mxfp8", "--input", "bfloat16"))
    x = torch.from_numpy((columns[:32].T << 16).astype(np.uint32).view(np.float32)).double()
    amax, scales, elements = x.abs().amax(1), columns[32], columns[33:].T
    real = amax.isfinite()
    shift = (amax.frexp().exponent - 9).clamp(-127, 127).where(amax > 0, -127)
    assert scales.tolist() == (shift + 127).where(real, 255).tolist()
    scaled = (x * 2.0 ** -shift[:, None].double()).clamp(-448, 448)
    assert (
        elements[real].tolist() == scaled.to(torch.float8_e4m3fn).view(torch.uint8)[real].tolist()
    )
    assert set(x[real].abs().argmax(1).tolist()) == set(range(32))


def test_few_dot_products_are_nan_and_no_row_repeats(vectors):
    columns = table(
        vectors("float32", "--op", "dot", "--input", "e5m2", "--length", "32", "--count", "2000")
    )
    assert 0 < np.mean(columns[-1] == 0x7FC00000) < 0.1
    assert np.unique(columns, axis=1).shape == columns.shape
    assert table(vectors("e2m1", "--op", "mul", "--count", "600")).shape == (3, 600)


def test_a_header_has_version_2_only_where_it_needs_to(vectors):
    assert " version=1 " in vectors("e2m1", "--op", "mul", "--input", "e2m1,e2m1", "--count", "1")
    assert " version=2 " in vectors("e2m1", "--op", "mul", "--input", "e2m1,int4", "--count", "1")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("mxfp4 --op add", "result of convert"),
        ("mxfp4 --length 33", "at most 32"),
        ("scaled(e2m1,4096)", "at most 1024"),
        ("e4m3 --input mxfp4", "unscaled"),
        ("e4m3 --input e4m3,e5m2", "one input format"),
        ("e4m3 --op add --input e4m3,e5m2,e2m1", "or two"),
        ("e4m3 --op fma --input e4m3,e5m2", "--addend"),
        ("e4m3 --op add --addend e4m3", "is for fma and dot"),
        ("e4m3 --op fma --accumulator float32", "is for dot"),
        ("e4m3 --op dot --accumulator h100", "tensor_core(h100,e4m3)"),
        ("e4m3 --op dot --accumulator accumulator(float32,chunk=0)", "chunk must be"),
        ("float32 --op dot --accumulator tensor_core(h100)", "give --input"),
        ("float32 --op dot --accumulator tensor_core(h100,e4m3) --input e5m2", "takes e4m3"),
        ("float32 --op dot --accumulator float32 --rounding to_odd", "accumulator(float32,to_odd)"),
        ("float32 --op dot --accumulator float32 --flags", "one rounding"),
        ("float32 --op dot --input mxfp4", "unscaled"),
        ("float32 --op dot --input mxfp4 --accumulator float32", "unscaled"),
        ("float32 --op dot --accumulator tensor_core(b200,mxfp4) --input e2m1", "takes mxfp4"),
        ("posit8 --flags", "none for posit"),
        ("e4m3 --tininess before", "needs --flags"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(flags, cause, capsys):
    assert main(["vectors", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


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
    assert main(["verify", "answers.hex", "--against", "vectors.hex"]) == status
    assert main(["verify", "answers.hex", "--format", "e4m3", "--count", "4096"]) == status
