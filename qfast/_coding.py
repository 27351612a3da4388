"""The words of a `Coding`, which csrc/core/constants.h describes in the same order."""

from qref._formats import Fixed, Float, Format, Posit, Table

from ._dtypes import FLOAT64
from ._extent import extent_of

_FLOAT, _FIXED, _POSIT, _TABLE = range(4)
_NO_CODE = -1


def coding_words(fmt: Format, encodes: bool) -> list[int]:
    if isinstance(fmt, Table):
        # To be encoded, a table's rounding gives the index, which is an unsigned integer.
        family, bits, *rest = coding_words(Fixed(fmt.bits, signed=False), encodes)
        rest[-4] = len(fmt.values()) - 1
        return [family if encodes else _TABLE, bits, *rest]

    extent = extent_of(fmt)
    limits = map(FLOAT64.pattern, extent.limits)
    sign_bit = 1 << (fmt.bits - 1)
    if isinstance(fmt, Posit):
        return [_POSIT, fmt.bits, 0, fmt.es, 0, 1, 1, 0, 0, 0, sign_bit, *limits]
    if not isinstance(fmt, Float):
        signed = isinstance(fmt, Fixed) and fmt.signed
        return [_FIXED, fmt.bits, 0, 0, extent.quantum, signed, 1, 0, 0, 0, _NO_CODE, *limits]

    steps, exponent = extent.limits[0]
    top_code = ((exponent - extent.quantum - (not fmt.zero)) << fmt.man_bits) + steps
    nan_code = (1 << (fmt.exp_bits + fmt.man_bits)) - 1
    if fmt.specials == "none":
        nan_code = _NO_CODE
    elif fmt.specials == "ieee":
        nan_code -= (1 << (fmt.man_bits - 1)) - 1
    elif fmt.specials != "fn" and fmt.signed:
        nan_code = sign_bit
    flags = (fmt.signed, fmt.zero, fmt.subnormals, fmt.specials in ("ieee", "p3109"))
    return [_FLOAT, fmt.bits, fmt.man_bits, 0, extent.quantum, *flags, top_code, nan_code, *limits]
