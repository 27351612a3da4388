"""gfloat: IEEE, OCP and P3109 floats, in five deterministic modes and three stochastic ones."""

import re
from collections.abc import Iterator
from functools import partial

import gfloat
import numpy as np
import torch
from gfloat import formats
from gfloat.types import Domain, Signedness

import qref
from qref import Float, Format, Scaled

from ..cases.selection import Selection
from ..cases.suite import Case, Suite
from ..expected.intervals import Floats
from ..expected.results import Comparison
from .common import compare_blocks, compare_codes, compare_rounding

_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "toward_positive": gfloat.RoundMode.TowardPositive,
    "toward_negative": gfloat.RoundMode.TowardNegative,
    "stochastic": gfloat.RoundMode.StochasticFastest,
    "stochastic_b": gfloat.RoundMode.StochasticFast,
    "stochastic_c": gfloat.RoundMode.Stochastic,
}

# gfloat's own descriptions, so that the names are checked as well as the rounding.
_NAMED = {
    "float32": formats.format_info_binary32,
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
    "e4m3": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e3m2": formats.format_info_ocp_e3m2,
    "e2m3": formats.format_info_ocp_e2m3,
    "e2m1": formats.format_info_ocp_e2m1,
    "e8m0": formats.format_info_ocp_e8m0,
}


def _description(fmt: Format) -> gfloat.FormatInfo | None:
    for name, info in _NAMED.items():
        if qref.get_format(name) == fmt:
            return info
    if not isinstance(fmt, Float) or fmt.specials not in ("p3109", "fnuz"):
        return None
    signedness = Signedness.Signed if fmt.signed else Signedness.Unsigned
    domain = Domain.Extended if fmt.has_infinity else Domain.Finite
    info = formats.format_info_p3109(fmt.bits, fmt.man_bits + 1, signedness, domain)
    # It calls binary8p4se p3109_k8p4se.
    name = re.sub("^p3109_k", "binary", info.name)
    try:
        return info if qref.get_format(name) == fmt else None
    except ValueError:  # with P3109's bias, its values would leave float64
        return None


def _round(info: gfloat.FormatInfo, case: Case) -> Floats:
    saturates, mode = case.overflow == "saturate", _MODES[case.rounding]
    x, noise = case.x.numpy(), case.noise
    return gfloat.round_ndarray(info, x, mode, saturates, noise, case.random_bits)


def _compare_mx(fmt: Scaled, selection: Selection) -> Iterator[Comparison]:
    for name in ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"):
        if qref.get_format(name.removesuffix("_e2m1")) == fmt:
            info = getattr(formats, f"format_info_{name}")
            ask = partial(gfloat.quantize_block, info, compute_scale=gfloat.compute_scale_amax)
            # It has no rule for a block that is not finite.
            yield from compare_blocks(
                fmt, selection, torch.float64, partial(np.apply_along_axis, ask, 1), finite=True
            )


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    if isinstance(suite.fmt, Scaled):
        yield from _compare_mx(suite.fmt, selection)
    info = _description(suite.fmt)
    if info is None:
        return
    ask = partial(_round, info)
    for rounding in _MODES:
        # Without saturation it refuses to overflow a format that has no NaN.
        overflow = "nan" if suite.fmt.has_nan else "saturate"
        yield from compare_rounding(suite.full[1], selection, rounding, overflow, ask)
        yield from compare_rounding(suite.brief[3], selection, rounding, "saturate", ask, bits=3)
    yield from compare_codes(
        suite,
        selection,
        lambda codes: gfloat.decode_ndarray(info, codes.astype(np.int64)),
        lambda values: gfloat.encode_ndarray(info, values),
    )
