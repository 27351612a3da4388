"""Deterministic rounding in the operators that ONNX has, which cannot see a float's bits.

The arithmetic is in float64, where it is exact for narrower inputs. Its constants are read off the
kernels as the graph is made.
"""

import torch
from torch import Tensor

from qfast._plan.dtypes import FLOAT32, get_format, kernel_dtype
from qfast._plan.lanes import results_fit
from qfast._plan.rounding import Options
from qfast._plan.scaling import Rule, kernel_rule
from qref._formats import STOCHASTIC_MODES, Scaled, check_rounding, short_name

from ..affine import spread
from ..operator import Arguments
from .elements import round_elements
from .scales import round_blocks, round_with_given_scale


def round_for_onnx(a: Arguments) -> Tensor:
    options = Options(get_format(a.fmt), check_rounding(a.rounding), a.overflow, 32)
    if obstacle := _obstacle(a, options):
        raise ValueError(
            f"ONNX cannot express {obstacle}. Change that cast for the export, or take the "
            "quantizers out with qfast.nn.strip_quantizers"
        )
    if isinstance(options.fmt, Scaled):
        return round_blocks(a.x.float(), options, a.axis, a.tensor_scale).to(a.dtype)
    if a.scale is not None or a.zero_point is not None:
        scale, zero_point = (
            None if given is None else spread(given, a.x.shape, a.axis, a.block)
            for given in (a.scale, a.zero_point)
        )
        return round_with_given_scale(a.x.float(), options, scale, zero_point).to(a.dtype)
    return round_elements(a.x.double(), options, kernel_dtype("dtype", a.dtype)).to(a.dtype)


def _obstacle(a: Arguments, options: Options) -> str | None:
    if options.rounding in STOCHASTIC_MODES:
        return "stochastic rounding, since it has no Philox"
    if options.overflow == "wrap":
        return "overflow='wrap'"
    if isinstance(options.fmt, Scaled) and kernel_rule(options.fmt) == Rule.given:
        return f"the rule {options.fmt.rule!r}"
    if isinstance(options.fmt, Scaled) and options.fmt.search is not None:
        return f"the search for each block's scale in {short_name(options.fmt)}"
    if torch.float64 in (a.x.dtype, a.dtype) or a.x.layout != torch.strided:
        return "the rounding of a float64 or sparse tensor"
    source, output = kernel_dtype("the input's dtype", a.x.dtype), kernel_dtype("dtype", a.dtype)
    scaled = isinstance(options.fmt, Scaled) or a.scale is not None or a.zero_point is not None
    # A runtime may go from float64 to a 16-bit dtype by way of float32, and so round twice.
    if output != FLOAT32 and (scaled or not results_fit(options, source, output)):
        return f"results of {short_name(options.fmt)} that {output.name} may not hold"
    return None
