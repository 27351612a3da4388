"""Zero points, searches and given scales: each way to judge them passes a right twin in plain
torch, and fails its planted faults."""

import dataclasses
from functools import cache, partial

import numpy as np
import pytest
import torch

import qfast
import qref
from qfast._cli import main
from qfast.conformance import check
from qfast.conformance.cases.codes import given_block_cases
from qfast.conformance.cases.levels import cases
from qfast.conformance.cases.scaled.block_inputs import block_rows
from qfast.conformance.cases.selection import Selection
from qfast.conformance.cases.suite import Suite
from qfast.conformance.expected import answers
from qfast.conformance.expected.reference import same_bits
from qfast.conformance.subjects.subject import backend_subject
from qref._scale_rules import minmax, symmetric

from ..support.helpers import assert_same_bits

pytestmark = pytest.mark.xdist_group("scale rules")

GROUPS = "scaled(uint4,128,scale=float16,rule=minmax)"
BYTES = "scaled(int8,16,scale=float32,rule=minmax)"
CLIPPED = "scaled(int4,6,scale=bfloat16,rule=minmax,search=[1,0.96,1.0625])"
SYMMETRIC = "scaled(int4,32,scale=float32,rule=symmetric)"
SMALL = "scaled(int4,8,scale=float16,rule=minmax)"
FOUR_OVER_SIX = "nvfp4_4over6"
MOST = torch.finfo(torch.float32).max


def integers(x, fmt, multiplier, fault, tensor_scale):
    low, high = fmt.min, fmt.max
    lo, hi = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    lo = lo if fault == "a minimum above zero" else lo.clamp(max=0)
    hi = hi if fault == "a maximum below zero" else hi.clamp(min=0)
    if fmt.rule == "symmetric":
        wanted = x.abs().amax(1, keepdim=True) / (high if fault == "7 for 7.5" else high + 0.5)
    elif fault == "a span that cannot overflow":
        wanted = ((hi.double() - lo.double()).float() / (high - low)).where(
            (hi - lo).isfinite(), hi / (high - low) - lo / (high - low)
        )
    else:
        wanted = (hi - lo) / (high - low)
    least = fmt.scale.tiny if fault == "no subnormal scales" else fmt.scale.smallest_subnormal
    wanted = (wanted * multiplier).clamp(least, fmt.scale.max)
    dtype = getattr(torch, qref._formats.display_name(fmt.scale))
    s = wanted.to(dtype).float()
    z = low - lo / (wanted if fault == "a zero point from the unrounded scale" else s)
    z = (z + 0.5).floor() if fault == "a zero point's ties up" else z.round()
    z = z if fault == "an unclamped zero point" else z.clamp(low, high)
    z = z * (fmt.rule == "minmax") + 0
    q = {
        "a zero point added after rounding": lambda: (x / s).round() + z,
        "a zero point added exactly": lambda: (x / s).double() + z,
        "a reciprocal": lambda: (x * (1 / s)).where((1 / s).isfinite(), x / s) + z,
    }.get(fault, lambda: x / s + z)()
    q = q.round().clamp(low, high).float() + 0
    y = q * s - z * s if fault == "a zero point taken away after scaling" else (q - z) * s
    return q, s, z, y.clamp(-MOST, MOST)


def fp4(x, fmt, multiplier, fault, tensor_scale):
    if tensor_scale is None or fault == "an ignored tensor scale":
        reach = torch.tensor(6.0 * (448 if fault == "448 for 256" else 256))
        stretch = (reach / x.nan_to_num(0, 0, 0).abs().max()).clamp(max=MOST)
        t = 1 / stretch
    else:
        t = torch.tensor(float(tensor_scale))
        stretch = (1 / t).clamp(max=MOST)
        t = 1 / stretch if fault == "a tensor scale inverted twice" else t
    wanted = x.abs().amax(1, keepdim=True) * (stretch * torch.tensor(1 / 6))
    if fault == "a multiple of the rounded scale":
        wanted = wanted.clamp(max=448).to(torch.float8_e4m3fn).float()
    wanted = wanted * multiplier
    s = wanted.clamp(max=448).to(torch.float8_e4m3fn).float()
    if fault == "a block's scale that does not saturate":
        s = s.where(wanted <= 464, torch.nan)
    both = (t * s).clamp(max=MOST)
    quotients = (x * (1 / both).clamp(max=MOST)).clamp(-6, 6)
    step = 0.5 * 2.0 ** ((quotients.abs() >= 2).int() + (quotients.abs() >= 4).int())
    q = (quotients / step).round() * step
    return q, s, torch.zeros_like(s), (q * both).clamp(-MOST, MOST)


def twin(x, fmt, fault=None, tensor_scale=None):
    """For a float32 matrix: its elements, scales, zero points and values, along the last axis."""
    fmt, (rows, width) = qref.get_format(fmt), x.shape
    filler = 0.25 if fault == "a short block padded with 0.25" else 0
    x = torch.nn.functional.pad(x, (0, -width % fmt.block), value=filler).view(-1, fmt.block)
    rule = fp4 if fmt.element == qref.get_format("e2m1") else integers
    search = (fmt.search or [1])[: -1 if fault == "a multiplier left out" else None]
    tried = [rule(x, fmt, m, fault, tensor_scale) for m in search]
    errors = torch.stack([x - y for *_, y in tried])
    errors = (
        errors.double()
        / 2.0 ** (x.abs().amax(1, True).clamp(min=2**-126).frexp()[1] - 2.0).double()
    )
    units = (errors.clamp(-4, 4) ** 2 * 2**46).round()
    totals = {
        "absolute errors": errors.abs().sum(2),
        "errors summed in float32": units.float().sum(2),
        "a lane's error left out": units[..., :-1].sum(2),
    }.get(fault, units.sum(2))
    last = fault == "the last multiplier on a tie"
    best = len(tried) - 1 - totals.flip(0).argmin(0) if last else totals.argmin(0)
    q, s, z, y = (
        torch.stack(part)[best, torch.arange(len(x))] for part in zip(*tried, strict=True)
    )
    spoiled = ~x.isfinite().all(1, keepdim=True)
    q, y = (part.view(rows, -1)[:, :width] for part in (q, y.masked_fill(spoiled, torch.nan)))
    s, z = s.masked_fill(spoiled, torch.nan), z.masked_fill(spoiled, 0)
    return {"codes": q, "scales": s.view(rows, -1), "zero_points": z.view(rows, -1), "quantize": y}


FAULTS = {
    GROUPS: [
        "a zero point added after rounding",
        "a zero point added exactly",
        "a zero point from the unrounded scale",
        "a zero point's ties up",
        "an unclamped zero point",
        "a minimum above zero",
        "a maximum below zero",
        "no subnormal scales",
        "a reciprocal",
        "a short block padded with 0.25",
    ],
    BYTES: ["a span that cannot overflow", "a zero point taken away after scaling"],
    SYMMETRIC: ["7 for 7.5", "a reciprocal"],
    CLIPPED: ["a multiplier left out", "absolute errors", "a short block padded with 0.25"],
    FOUR_OVER_SIX: [
        "448 for 256",
        "the last multiplier on a tie",
        "a multiple of the rounded scale",
        "errors summed in float32",
        "a lane's error left out",
        "an ignored tensor scale",
        "a tensor scale inverted twice",
        "a block's scale that does not saturate",
    ],
}


@cache
def calls(spec, seed=0):
    """Those of level 1 that the twin can be asked."""
    selection = Selection(roundings=("nearest_even",), seed=seed)
    with np.errstate(all="ignore"):
        return [
            (case, expected.ravel())
            for case, expected in cases(Suite(qref.get_format(spec), seed, True), selection)
            if (case.dtype, case.axis) == (torch.float32, -1)
            and case.via != "pack"
            and (case.via != "codes" or case.x.isfinite().all())
        ]


def mismatches(spec, fault, seed=0):
    def got(case):
        return twin(case.x, spec, fault, case.tensor_scale)[case.via].double().numpy().ravel()

    return sum((~same_bits(got(case), right)).sum() for case, right in calls(spec, seed))


@pytest.mark.parametrize("spec", FAULTS)
def test_level_1_passes_the_twin_and_fails_each_fault(spec):
    assert qref.get_format(spec) in Selection().kernel_formats()
    assert mismatches(spec, None) == 0
    assert [fault for fault in FAULTS[spec] if not mismatches(spec, fault)] == []


@pytest.mark.parametrize(
    "spec",
    [
        BYTES,
        CLIPPED,
        FOUR_OVER_SIX,
        "scaled(fixed(24,3),4,scale=e4m3,rule=minmax)",
        "scaled(e2m1,4,search=[2,1,0.75])",
        "scaled(table([0.5,1,3]),4,scale=float32,rule=absmax,search=[1,0.9])",
        "scaled(e2m1,4,scale=e4m3,rule=two_level_torchao,search=[1.5,1])",
    ],
)
def test_the_quick_answers_are_qrefs(spec):
    fmt = qref.get_format(spec)
    tensors = block_rows(fmt, torch.float32, 1)
    given = [(tensors[0][::4], t) for t in (1e-3, 1e38, 1e-44) if fmt._rule._has_tensor_scale]
    for rows, t in [(rows, None) for rows in tensors] + given:
        with np.errstate(all="ignore"):
            quick = answers.block_answers(fmt, rows.double().numpy(), "to_odd", tensor_scale=t)
        x, sound = rows.numpy(), rows.isfinite().all(1).numpy()
        packed = qref.pack(x, fmt, "to_odd", tensor_scale=t)
        assert_same_bits(quick.elements[sound], qref.decode(packed.codes, fmt.element)[sound])
        assert_same_bits(quick.scales, qref.decode(packed.scales, fmt.scale))
        assert quick.tensor_scale == packed.tensor_scale
        if fmt.rule == "minmax":
            assert_same_bits(quick.zero_points, qref.decode(packed.zero_points, fmt.element))


def test_a_quick_search_that_goes_wrong_fails_its_audit(monkeypatch):
    right = answers._squared_errors
    monkeypatch.setattr(answers, "_squared_errors", lambda *arguments: -right(*arguments))
    with pytest.raises(AssertionError, match="not qref's"):
        answers.block_answers(qref.get_format(FOUR_OVER_SIX), np.arange(16.0)[None], "nearest_even")


def test_level_3_refuses_a_search_since_amax_alone_does_not_give_its_scale(capsys):
    assert main(["conformance", "--level=3", "--format=scaled(e2m1,32,search=[1,2])"]) == 2
    assert "no search" in capsys.readouterr().err


def test_wrong_packed_zero_points_fail_even_where_the_values_are_right(monkeypatch):
    right = qfast.pack

    def pack(x, *arguments, **options):
        packed = right(x, *arguments, **options)
        spoiled = qfast.decode(packed.scales, "float16").isnan()
        return dataclasses.replace(packed, zero_points=packed.zero_points.masked_fill(spoiled, 1))

    command = ["conformance", "--format", SMALL, "--rounding=nearest", "--backend=scalar"]
    assert main(command) == 0
    monkeypatch.setattr(qfast, "pack", pack)
    assert main(command) == 1


@pytest.mark.parametrize(
    "change",
    [
        None,
        lambda case: {"scale": case.scale.roll(1, case.axis)},
        lambda case: {"zero_point": case.zero_point.roll(1, case.axis)},
        lambda case: {"scale": case.scale * (1 + (case.x.shape[case.axis] % case.block > 0))},
        lambda case: {"zero_point": case.zero_point * (case.block < 128)},
    ],
)
def test_given_blocks_that_go_astray_fail(change):
    def is_right(case, expected):
        got = backend_subject("scalar").answer(dataclasses.replace(case, **change(case)))
        return same_bits(got.double().numpy().ravel(), expected.ravel()).all()

    passes, change = change is None, change or (lambda _: {})
    found = given_block_cases(qref.get_format("uint4"), Selection())
    assert all(is_right(*call) for call in found) == passes


@pytest.mark.parametrize("spec", [SMALL, SYMMETRIC])
def test_compressed_tensors_catches_a_wrong_rule(spec, monkeypatch):
    pytest.importorskip("compressed_tensors")
    command = ["conformance", "--format", spec, "--oracle", "compressed_tensors"]
    assert main(command) == 0
    rounds, divides = minmax.round_element, symmetric.dividing
    monkeypatch.setattr(minmax, "round_element", lambda z, f, _, *r: rounds(z, f, "nearest_up", *r))
    monkeypatch.setattr(symmetric, "dividing", lambda s, b, f, p: divides(p.add(s, s), b, f, p))
    assert main(command) == 1


def packer(x, fault=None, change=lambda z: z.to(torch.int8)):
    found = twin(x.float(), SMALL, fault)
    return found["codes"].nan_to_num().to(torch.int8), found["scales"], change(found["zero_points"])


def test_a_subject_returns_its_zero_points_third():
    judged = partial(check, fmt=SMALL, returns="codes,scales")
    for change in (lambda z: z.to(torch.int8), lambda z: z.flatten(), lambda z: z.int() & 15):
        assert judged(partial(packer, change=change))
    assert "returned no zero points" in judged(lambda x: packer(x)[:2]).errors[0]
    assert "zero points of shape ()" in judged(lambda x: (*packer(x)[:2], 0)).errors[0]


@pytest.mark.slow
def test_a_wrong_zero_point_fails_even_where_the_values_are_right():
    def subject(x):
        codes, scales, zero_points = packer(x)
        empty = (x == 0).unflatten(1, (-1, 8)).all(2)
        return codes + empty.repeat_interleave(8, 1), scales, zero_points + empty

    verdict = check(subject, SMALL, returns="codes,scales", ulp=100)
    assert (verdict.passed, list(verdict.kinds)) == (False, ["scale"])
    assert "zero point -7.0 for -8.0" in verdict.report


SOURCE = f"""
import qfast

def f(x):
    packed = qfast.pack(x, {SMALL!r})
    return packed.codes(), packed.scales, packed.zero_points
"""


@pytest.mark.slow
def test_zero_points_come_back_from_a_process(tmp_path):
    (tmp_path / "kernel.py").write_text(SOURCE, "utf-8")
    assert check(f"{tmp_path}/kernel.py:f", SMALL, returns="codes,scales")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "fault", "kind"),
    [(SMALL, "a zero point added after rounding", "ties"), (FOUR_OVER_SIX, "448 for 256", "scale")],
)
def test_a_subjects_values_are_judged(spec, fault, kind):
    assert check(lambda x: twin(x, spec)["quantize"], spec)
    verdict = check(lambda x: twin(x, spec, fault)["quantize"], spec)
    assert (verdict.passed, kind in verdict.kinds) == (False, True)


def test_ulp_counts_steps_from_the_zero_point():
    verdict = check(lambda x: qfast.quantize(x, SMALL, "toward_zero"), SMALL, ulp=1)
    assert (verdict.passed, verdict.largest_ulp) == (True, 1)


def device_answers(text, spec, fault):
    """The file, with the twin's answers in place of the expected ones."""
    fmt, (header, title, *rows) = qref.get_format(spec), text.splitlines()
    inputs = [row.split()[: fmt.block] for row in rows]
    x = np.array([[int(word, 16) for word in row] for row in inputs], np.uint32).view(np.float32)
    found = twin(torch.from_numpy(x), spec, fault)
    codes = [qref.encode(found["scales"].numpy(), fmt.scale)]
    codes += [found[name].nan_to_num().int().numpy() & 15 for name in ("zero_points", "codes")]
    outputs = np.hstack(codes).tolist()
    rows = [" ".join([*a, *(f"{c:x}" for c in b)]) for a, b in zip(inputs, outputs, strict=True)]
    return "\n".join([header, title.replace("expected_", "dut_"), *rows, ""])


@pytest.mark.parametrize(
    ("spec", "faults"), [(SMALL, FAULTS[GROUPS][:-1]), (CLIPPED, FAULTS[CLIPPED][:-1])]
)
def test_vectors_carry_zero_points_and_searches(spec, faults, vectors, verify):
    text = vectors(spec, "--count", "1000")
    assert "version=2" in text
    assert "expected_scale expected_zero_point expected_q0" in text
    assert verify(device_answers(text, spec, None))[0] == 0
    assert [fault for fault in faults if verify(device_answers(text, spec, fault))[0] != 1] == []


def test_verify_finds_the_zero_point_by_its_title_and_wants_it_exact(verify):
    # 3 and -4.5 have the scale 0.5 and the zero point 1.
    title, row = "x0,x1,q0,q1,scale,%s\n", "0x40400000,0xc0900000,0x7,0x8,0x3800,%s\n"
    flags = "--format", SMALL, "--length", "2", "--ulp", "3"
    for name in ("zero_point", "zp", "DUT zero point", "zeroPoint"):
        assert verify(title % name + row % "0x1", *flags)[0] == 0
    status, report = verify(title % "zp" + row % "0x2", *flags)
    assert (status, "zero_point expected 0x1 (1.0), got 0x2" in report) == (1, True)
    status, report = verify(title % "note" + row % "0x1", *flags)
    assert (status, "zero_point" in report) == (2, True)


@pytest.mark.parametrize("spec", [SMALL, FOUR_OVER_SIX])
def test_stochastic_vectors_are_qrefs(spec, vectors):
    fmt, text = qref.get_format(spec), vectors(spec, "--rounding=stochastic", "--count=24")
    _, title, *rows = text.splitlines()
    table = np.array([[int(word, 16) for word in row.split()] for row in rows])
    for row in table:
        named = dict(zip(title.split()[1:], row.tolist(), strict=True))
        x, noise, q = (
            [named[f"{stem}{i}"] for i in range(fmt.block)] for stem in ("x", "noise", "expected_q")
        )
        x = np.array([x, [named.get("tensor_amax", 0)] * fmt.block], np.uint32).view(np.float32)
        if np.isfinite(x).all():
            packed = qref.pack(x, fmt, "stochastic", noise=[noise, noise])
            assert (packed.scales[0, 0], packed.codes[0].tolist()) == (named["expected_scale"], q)
