"""Subjects in scaled formats, at level 1."""

import numpy as np
import pytest
import torch

import qref
from qfast import pack, quantize
from qfast.conformance import check
from qfast.conformance.cases.scaled.block_inputs import block_rows
from qfast.conformance.expected import reference
from qfast.conformance.expected.answers import block_answers

from ...support.helpers import assert_same_bits


def mxfp4(x, amax_of=lambda blocks: blocks.abs().amax(-1, keepdim=True), rounding="nearest_even"):
    """As a kernel would be written. `amax_of` gets (rows, blocks in a row, 32)."""
    blocks = x.double().unflatten(-1, (-1, 32))
    exponent = (amax_of(blocks).clamp(min=2.0**-200).frexp().exponent - 3).clamp(-127, 127)
    scale = 2.0 ** exponent.double()
    y = quantize(blocks / scale, "e2m1", rounding) * scale
    return y.masked_fill(~blocks.isfinite().all(-1, keepdim=True), torch.nan).flatten(-2).float()


def skipping(lane):
    def amax_of(blocks):
        return blocks.abs().index_fill(-1, torch.tensor(lane), 0).amax(-1, keepdim=True)

    return lambda x: mxfp4(x, amax_of)


def leaking(dimension):
    def amax_of(blocks):
        amax = blocks.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True)
        return amax.cummax(dimension).values

    return lambda x: mxfp4(x, amax_of)


def through_float16(x):
    """Only each quotient goes through float16, so the range is never a problem."""
    blocks = x.double().unflatten(-1, (-1, 32))
    scale = 2.0 ** blocks.abs().amax(-1, keepdim=True).frexp().exponent.double()
    narrow = ((blocks / scale).float().half().double() * scale).where(blocks.isfinite(), blocks)
    return mxfp4(narrow.flatten(-2), lambda _: blocks.abs().amax(-1, keepdim=True))


def parts(x, fmt="mxfp4", *arguments):
    packed = pack(x, fmt, *arguments)
    return packed.codes(), packed.scales, packed.tensor_scale


def test_the_right_twin_passes():
    assert check(mxfp4, "mxfp4")


@pytest.mark.parametrize(
    ("subject", "kind"),
    [
        (skipping(21), "scale"),
        (leaking(0), "scale"),
        (leaking(1), "scale"),
        (through_float16, "rounded twice"),
        (lambda x: mxfp4(x, rounding="toward_zero"), "direction"),
    ],
)
def test_a_fault_is_caught_and_named(subject, kind):
    verdict = check(subject, "mxfp4")
    assert not verdict
    assert max(verdict.kinds, key=verdict.kinds.get) == kind


@pytest.mark.parametrize("fmt", ["mxfp4", "scaled(e4m3,256)", "scaled(e2m1,(4,8))"])
def test_every_lane_alone_sets_some_blocks_scale(fmt):
    block, lanes = qref.get_format(fmt).block, set()
    height, width = block if isinstance(block, tuple) else (1, block)

    def subject(x):
        blocks = x.abs().unfold(0, height, height).unfold(1, width, width).flatten(0, 1).flatten(1)
        top, places = blocks.topk(2)
        lanes.update(places[(top[:, 0] > 2 * top[:, 1]) & top[:, 0].isfinite(), 0].tolist())
        return quantize(x, fmt)

    assert check(subject, fmt)
    assert lanes == set(range(height * width))


@pytest.mark.parametrize(
    "subject",
    [
        parts,
        lambda x: (parts(x)[0], parts(x)[1].view(torch.float8_e8m0fnu)[..., None]),
        lambda x: (parts(x)[0].numpy(), parts(x)[1].view(torch.float8_e8m0fnu).float().flatten()),
        lambda x: (pack(x, "mxfp4").data.view(len(x), -1), parts(x)[1]),
        lambda x: (parts(x)[0].masked_fill(mxfp4(x).isnan(), 5), parts(x)[1]),
    ],
)
def test_codes_and_scales_in_the_forms_that_kernels_return(subject):
    verdict = check(subject, "mxfp4", returns="codes,scales")
    assert verdict
    assert 0 < verdict.unchecked < verdict.cases / 10  # the elements of NaN blocks


@pytest.mark.parametrize(
    ("old", "new", "kind"), [(0, 127, "scale"), (255, 254, "NaN"), (120, 256, "invalid code")]
)
def test_a_wrong_scale_code_fails_even_where_the_values_are_right(old, new, kind):
    def subject(x):
        codes, scales, _ = parts(x)
        empty = (x == 0).unflatten(-1, (-1, 32)).all(-1) | (old != 0)
        return codes, scales.int().masked_fill((scales == old) & empty, new)

    verdict = check(subject, "mxfp4", returns="codes,scales", ulp=100)
    assert (verdict.passed, list(verdict.kinds), verdict.matches) == (False, [kind], [])


@pytest.mark.slow
def test_a_tensor_scale_is_checked_if_it_is_returned_and_counted_if_not():
    def judged(change):
        options = {"input": "bfloat16", "returns": "codes,scales"}
        return check(lambda x: change(*parts(x, "nvfp4")), "nvfp4", **options)

    whole, short = judged(lambda *all_three: all_three), judged(lambda q, s, _: (q, s))
    assert (whole.passed, short.passed) == (True, True)
    assert "tensor scale not returned" in str(short)
    assert short.unchecked > whole.unchecked
    assert "scale" in judged(lambda q, s, t: (q, s, t * 1.0000002)).kinds
    for dtype in (torch.bfloat16, torch.float32):
        assert check(
            lambda x, dtype=dtype: quantize(x, "nvfp4", dtype=dtype), "nvfp4", input="bfloat16"
        )


@pytest.mark.parametrize("returns", ["values", "codes,scales"])
def test_ignoring_the_scale_still_judges_the_elements(returns):
    def judged(rounding, *ignore):
        function = quantize if returns == "values" else parts
        rceil = "scaled(e2m1,32,rule=rceil)"
        return check(
            lambda x: function(x, rceil, rounding), "mxfp4", returns=returns, ignore=ignore
        )

    assert "ignored scale" in str(judged("nearest_even", "scale")).splitlines()[0]
    assert judged("nearest_even", "scale")
    assert not judged("nearest_away", "scale")
    assert judged("nearest_away", "scale", "ties")


def test_no_other_allowance_hides_a_skipped_lane():
    ignore = ["NaN", "sign of zero", "overflow", "ties", "rounded twice", "subnormals", "direction"]
    assert not check(skipping(3), "mxfp4", ignore=ignore, ulp=1)


def test_a_fault_at_a_scale_that_is_subnormal_in_float32_is_one_of_subnormals():
    def subject(x):
        return mxfp4(x, lambda blocks: blocks.abs().amax(-1, keepdim=True).clamp(min=2.0**-124))

    assert list(check(subject, "mxfp4").kinds) == ["subnormals"]
    assert check(subject, "mxfp4", ignore="subnormals")


SOURCE = """
import qfast

def subject(x):
    packed = qfast.pack(x, "scaled(e4m3,channel)")
    assert x.is_contiguous()
    return packed.codes(), packed.scales
"""


@pytest.mark.slow
def test_codes_and_scales_come_back_from_a_process(tmp_path):
    (tmp_path / "kernel.py").write_text(SOURCE, "utf-8")
    options = {"input": "bfloat16", "returns": "codes,scales"}
    assert check(f"{tmp_path}/kernel.py:subject", "scaled(e4m3,channel)", **options)


def test_ulp_counts_steps_of_the_element():
    verdict = check(lambda x: mxfp4(x, rounding="toward_zero"), "mxfp4", ulp=1)
    assert (verdict.passed, verdict.largest_ulp) == (True, 1)


def test_blocks_whose_scale_has_no_nan_are_not_checked():
    fmt = "scaled(e2m1,32,scale=float(5,0,specials=none,signed=false,zero=false))"
    verdict = check(lambda x: parts(x, fmt), fmt, returns="codes,scales")
    assert (verdict.passed, verdict.unchecked > 0) == (True, True)


@pytest.mark.parametrize(
    "spec",
    [
        "mxint8",
        "nvfp4",
        "nvfp4_torchao",
        "scaled(nf4,8,scale=bfloat16,rule=absmax)",
        "scaled(e8m0,4,rule=rceil)",
    ],
)
def test_the_quick_answers_are_qrefs(spec):
    fmt = qref.get_format(spec)
    ordinary = torch.randn(8, fmt.block, generator=torch.Generator().manual_seed(0))
    for rows in (ordinary, ordinary * 1e38, *block_rows(fmt, torch.float32, 0)):
        x = rows.double().numpy()
        with np.errstate(all="ignore"):
            answers = block_answers(fmt, x, "nearest_even")
        packed = qref.pack(x.astype(np.float32), fmt)
        sound = ~np.isnan(answers.scales[:, 0])
        assert_same_bits(answers.values, qref.quantize(x.astype(np.float32), fmt, dtype="float64"))
        assert_same_bits(answers.elements[sound], qref.decode(packed.codes, fmt.element)[sound])
        assert_same_bits(answers.scales, qref.decode(packed.scales, fmt.scale))
        assert answers.tensor_scale == packed.tensor_scale


def test_wrong_quick_answers_fail_their_audit(monkeypatch):
    monkeypatch.setattr(reference, "_decisions", lambda _: np.zeros(16, bool))
    with pytest.raises(AssertionError, match="not qref's"):
        block_answers(qref.get_format("mxfp4"), np.linspace(0, 6, 32)[None], "nearest_even")
