"""A scale rule that lets each block's one outlier saturate."""

from fractions import Fraction
from typing import Any

import qref


class SecondLargest(qref.ScaleRule, name="second_largest"):
    def scale(self, block: list[Fraction], fmt: qref.Scaled) -> Fraction:
        *_, second, first = sorted([Fraction(0), *map(abs, block)])
        return (second or first) / Fraction(fmt.max)

    def kernel(self, blocks: Any, fmt: qref.Scaled) -> Any:
        top = blocks.abs().topk(min(2, blocks.shape[1])).values
        return top[:, -1].where(top[:, -1] > 0, top[:, 0]) / top.new_tensor(fmt.max)


CLIPPED_INT4 = qref.Scaled("int4", 32, scale="float16", rule="second_largest")
