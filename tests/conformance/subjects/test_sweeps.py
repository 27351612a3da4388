"""Level 3 in scaled formats, and on a subject's own terms."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast import encode, quantize
from qfast._cli import main
from qfast.conformance import check
from qfast.conformance.cases.selection import Selection, checked_selection
from qfast.conformance.reports.report import check_stored
from qfast.conformance.runner import pairs, run, schedule
from qfast.conformance.runner.exhaustive import pieces
from qfast.conformance.subjects.judge import hosting
from qfast.conformance.subjects.terms import Terms, checked_terms

from .test_blocks import parts

SHARDS = 0x7F80 // 2  # so many that each has one low amax and one high
AMAX, ELEMENT = 5.03125, -1.2578125
SHARD = (0x7F7F - 0x40A1 + 1, SHARDS)  # the one with AMAX


def swept(subject, fmt, shard, rounding="nearest_even", **options):
    """The report of a shard, and its entry for level 3."""
    selection = checked_selection([fmt], [rounding], None, 0, 3, shard)
    target = run.subject_target(selection)
    terms = checked_terms(target.fmt, rounding, **options)
    with hosting(subject, target, terms, "cpu", 60) as host:
        job = run.SubjectRun(selection, host, terms, "cpu", 32)
        job.finish(lambda *_: None, None)
    document = job.document()
    check_stored(document)
    return document, document["checks"][1]


def at_the_pair(x):
    blocks = x.unflatten(-1, (-1, 32))
    return ((blocks.abs().amax(-1, keepdim=True) == AMAX) & (blocks == ELEMENT)).flatten(-2)


@pytest.mark.parametrize(
    ("fmt", "dtype", "shard"),
    [
        ("mxfp4", "float32", SHARD),
        ("mxint8", "bfloat16", (1, SHARDS)),
        ("scaled(nf4,7,rule=rceil)", "float16", (9, 2000)),
    ],
)
def test_a_shard_holds_every_element_of_its_amaxes_in_many_lanes(fmt, dtype, shard):
    length, seen, lanes = qref.get_format(fmt).block, defaultdict(set), set()
    terms = Terms(input=dtype)

    def subject(x):
        patterns = x.to(pairs.pair_dtype(terms)).view(torch.uint16).numpy().reshape(-1, length)
        amaxes = (patterns & 0x7FFF).max(1)
        for amax in np.unique(amaxes).tolist():
            seen[amax].update(patterns[amaxes == amax].ravel().tolist())
        lanes.update((patterns & 0x7FFF).argmax(1).tolist())
        return quantize(x, fmt)

    selection = checked_selection([fmt], ["nearest_even"], None, 0, 3, shard)
    with hosting(subject, run.subject_target(selection), terms, "cpu", 60) as host:
        tallies = run.SubjectRun(selection, host, terms, "cpu", 32).schedule.finish()
    assert [(tally.cases > 0, tally.failed) for tally in tallies] == [(True, 0)] * 2
    (piece,) = pieces(selection, terms)
    lows, top = range(piece.begin, piece.end), 0x7BFF if dtype == "float16" else 0x7F7F
    assert seen.keys() == {*lows, *(top - low for low in lows)}
    for amax, elements in seen.items():
        assert elements == {sign | m for sign in (0, 0x8000) for m in range(amax + 1)}
    assert lanes == set(range(length))


def test_the_default_covers_each_mx_format_and_its_shards_every_amax():
    found = [
        piece
        for index in (1, 2, 3)
        for piece in pieces(Selection(level=3, shard=(index, 3)), Terms())
        if isinstance(piece.fmt, qref.Scaled)
    ]
    names = [name for name in qref.format_names() if name.startswith("mx")]
    assert {piece.fmt for piece in found} == set(map(qref.get_format, names))
    ranges = [range(*piece[3:5]) for piece in found if piece.fmt == qref.get_format("mxfp4")]
    assert [low for part in ranges for low in part] == list(range(SHARDS))
    assert {len(piece.more_roundings) for piece in found} == {6}


def test_one_wrong_pair_fails_a_subject():
    def subject(x):
        return quantize(x, "mxfp4").masked_fill(at_the_pair(x), -1)

    assert check(subject, "mxfp4")
    document, sweep = swept(subject, "mxfp4", SHARD)
    (mismatch,) = sweep["cells"][0]["first"]
    assert (document["passed"], sweep["mismatches"]) == (False, 1)
    assert mismatch["operands"] == [ELEMENT.hex()]
    assert f"amax {AMAX}" in mismatch["detail"]
    assert document["diagnosis"]["kinds"]

    document, sweep = swept(subject, "mxfp4", SHARD, ulp=1)
    assert (document["passed"], sweep["largest_ulp"]) == (True, 1)
    document, sweep = swept(subject, "mxfp4", SHARD, ignore=["rounded twice"])
    assert (document["passed"], sweep["unchecked"]) == (True, 1)
    assert not swept(subject, "mxfp4", SHARD, ignore=["ties", "subnormals"])[0]["passed"]


@pytest.mark.parametrize(("part", "mismatches"), [(None, 0), ("code", 1), ("scale", 32)])
def test_one_wrong_code_or_scale_fails(part, mismatches):
    def subject(x):
        (codes, scales, _), pair = parts(x), at_the_pair(x)
        blocks = pair.unflatten(-1, (-1, 32)).any(-1)
        return codes + 16 * pair * (part == "code"), scales + blocks * (part == "scale")

    document, sweep = swept(subject, "mxfp4", SHARD, input="bfloat16", returns="codes,scales")
    assert (document["passed"], sweep["mismatches"]) == (not part, mismatches)


def conform(tmp_path, *flags):
    command = ["conformance", "--level=3", "--format=mxfp4", f"--json={tmp_path / 'report.json'}"]
    return main([*command, *flags]), json.loads((tmp_path / "report.json").read_bytes())


def test_one_wrong_pair_in_one_mode_fails_a_backend(tmp_path, monkeypatch):
    shard = "--shard={}/{}".format(*SHARD)
    status, report = conform(tmp_path, shard)
    assert (status, len(report["checks"][0]["cells"])) == (0, 7)

    def fault(x, fmt, rounding="nearest_even", **options):
        y = quantize(x, fmt, rounding, **options)
        return y.masked_fill(at_the_pair(x), -1) if rounding == "to_odd" else y

    monkeypatch.setattr(qfast, "quantize", fault)
    status, report = conform(tmp_path, shard)
    failed = [cell["rounding"] for cell in report["checks"][0]["cells"] if cell["mismatches"]]
    assert (status, report["mismatches"], failed) == (1, 1, ["to_odd"])


def test_a_wrong_table_fails_its_audit(tmp_path, monkeypatch):
    right = pairs.block_scales
    monkeypatch.setattr(pairs, "block_scales", lambda fmt, x: right(fmt, x * 2))
    status, report = conform(tmp_path, "--shard={}/{}".format(*SHARD), "--rounding=nearest")
    assert (status, report["checks"][-1]["role"]) == (1, "audit")
    assert report["checks"][-1]["mismatches"]


def test_an_interrupted_sweep_of_pairs_goes_on(tmp_path, monkeypatch):
    flags = ("--format=mxint8", "--rounding=nearest", f"--shard=7/{SHARDS}")
    _, whole = conform(tmp_path, *flags)
    exhaust = schedule.exhaust

    def stopping(piece, *arguments):
        if str(piece).startswith("mxint8"):
            raise KeyboardInterrupt
        exhaust(piece, *arguments)

    monkeypatch.setattr(run, "default_workers", lambda: 1)
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "exhaust", stopping)
        assert conform(tmp_path, *flags)[0] == 130
    status, report = conform(tmp_path, *flags)
    assert (status, report["tasks"]["resumed"], report["checks"]) == (0, 1, whole["checks"])


@pytest.mark.parametrize("fmt", ["nvfp4", "scaled(e2m1,axis)", "scaled(e2m1,(4,4))"])
def test_a_format_that_has_no_sweep_is_refused_by_name(fmt, capsys):
    assert main(["conformance", "--level=3", "--format", fmt]) == 2
    assert "power-of-two rule and a block length" in capsys.readouterr().err


def test_the_float32_sweep_keeps_to_a_subjects_terms():
    last_finite_and_nan = (0x7F800000 * 5461 // 2**32 + 1, 5461)

    def subject(x):
        codes = encode(x, "e2m1")
        return codes.masked_fill(x == 2.0**127 * (2 - 2.0**-20), 6)

    document, sweep = swept(subject, "e2m1", last_finite_and_nan, returns="codes")
    begin, end = (
        (1 << 32) * (last_finite_and_nan[0] - i) // last_finite_and_nan[1] for i in (1, 0)
    )
    assert (sweep["cases"], sweep["unchecked"]) == (0x7F800001 - begin, end - 0x7F800001)
    assert (document["passed"], sweep["mismatches"]) == (False, 1)
    for allowed, passes in (
        ({"ulp": 1}, True),
        ({"ignore": "overflow"}, True),
        ({"ignore": "NaN"}, False),
    ):
        document, _ = swept(subject, "e2m1", last_finite_and_nan, returns="codes", **allowed)
        assert document["passed"] is passes


def test_the_float32_sweep_finds_the_largest_error():
    def subject(x):
        return quantize(x, "e4m3", "toward_positive").masked_fill(x == 1.2345678, 1.625)

    shard = (0x3F9E0651 // 2**18 + 1, 2**14)
    for ulp, mismatches in ((3, 0), (2, 1)):
        _, sweep = swept(subject, "e4m3", shard, ulp=ulp)
        assert (sweep["largest_ulp"], sweep["mismatches"]) == (3, mismatches)


def test_level_3_of_a_16_bit_input_is_its_65536_patterns():
    document, sweep = swept(
        lambda x: quantize(x, "fixed(10)"), "fixed(10)", (1, 1), input="bfloat16"
    )
    assert (document["passed"], sweep["cases"], sweep["unchecked"]) == (True, 2**16 - 254, 254)


@pytest.mark.slow
def test_a_large_shard_of_each_mx_format(tmp_path):
    names = [f"--format={name}" for name in qref.format_names() if name.startswith("mx")]
    status, report = conform(tmp_path, *names, "--rounding=nearest", "--shard=250/256")
    assert (status, len(report["checks"][0]["cells"])) == (0, 6)
