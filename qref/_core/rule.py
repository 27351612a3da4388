"""What a scale rule tells about itself, and the register of rules. Their arithmetic is apart."""

from fractions import Fraction
from typing import Any, ClassVar

from .format import Format
from .redefinition import claim, forget

# A class adds itself, as in `class Floor(..., name="floor")`.
RULES: "dict[str, Rule]" = {}


class Rule:
    # Scales are powers of two, and scaling is exact. Otherwise it rounds, in float32 or float64.
    _is_exact: ClassVar[bool] = False
    _has_tensor_scale: ClassVar[bool] = False
    _has_zero_point: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            name = claim("rule", name, cls, RULES)
            again, RULES[name] = name in RULES, cls()
            if again:
                forget()

    def check(self, element: Format, scale: Format) -> None:
        """Raises ValueError if the rule cannot serve these formats."""

    def _usual_scale(self, scale: Format) -> Fraction:
        """Under a tensor scale: the scale of the block that holds the tensor's amax."""
        return scale._highest

    def kernel(self, blocks: Any, fmt: Any) -> Any:
        """`scale` again, for qfast: from a float64 tensor with a block in each row, to a tensor
        with each row's scale. Without it, only qref has the rule."""
        raise NotImplementedError
