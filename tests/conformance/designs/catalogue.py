"""The faulty designs, by unit.

Each was written without sight of the case generator. A fault that the default vectors miss is a
reason to improve the generator, and never to drop the fault.
"""

from .adders import Adder, FusedMultiplyAdder
from .datapath import Converter
from .dots import AccumulatingDot, ExactDot, TensorCore
from .multipliers import Divider, Multiplier, SquareRoot
from .quantizers import MxQuantizer, Nvfp4Quantizer
from .unit import Unit


def unit(*arguments, faults, **options):
    return Unit(
        *arguments, faults=[line.strip() for line in faults.strip().splitlines()], **options
    )


CONVERTERS = [
    unit(Converter, "e4m3", "convert", "float32", faults="""
        ties go away from zero
        sticky misses bit 9
        rounds through bfloat16
        overflow test sees only the exponent
        denormalizing shift wraps at 5 bits
        denormalizing shift stops one place early
        all below the least subnormal is zero
        subnormal cannot round up to a normal
        NaN test misses the low 16 bits
        underflow to zero loses the sign
    """),
    unit(Converter, "bfloat16", "convert", "float32", faults="""
        ties go toward +infinity
        sticky is a parity
        sticky is left over from the last row
        NaN is rounded as a number
        rounding carry misses the exponent
        all above the largest value overflows
        subnormal operand is read as zero
        negative zero loses the sign
    """),
    unit(Converter, "float16", "convert", "float32", flags=True, faults="""
        tininess is read from the packed result
        tininess is detected before rounding
        exact subnormal raises underflow
        overflow raises no inexact
        signalling NaN raises nothing
        infinite operand raises overflow
        subnormal result is rounded twice
        denormalizing shift forgets the earlier sticky
        zero test misses the low 4 bits
    """),
    unit(Converter, "e5m2", "convert", "float32", rounding="stochastic", random_bits=8, faults="""
        noise comparison is strict
        noise bit 0 is stuck at zero
        noise lags a row
        noise is not realigned for subnormals
        infinity saturates
    """),
    unit(Converter, "float32", "convert", "int32", faults="""
        sticky sees only 5 bits below the guard
        rounding carry stops at bit 16
        magnitude of the lowest integer overflows
    """),
    unit(Converter, "int8", "convert", "float32", faults="""
        saturation is tested before rounding
        saturation test sees only 16 bits
        negative limit is symmetric
        all below one is zero
        right shift wraps at 6 bits
        infinity gives zero
    """),
    unit(Converter, "int32", "convert", "float32", rounding="nearest_away", faults="""
        adds a half in float32 and truncates
        saturation test allows one too many
        left shift wraps at 6 bits
        negation carry stops at bit 24
    """),
    unit(Converter, "posit16", "convert", "float32", faults="""
        cut exponent bits are truncated
        cut exponent bits feed no sticky
        underflow gives zero
        overflow gives NaR
        infinity gives maxpos
        negative zero gives NaR
    """),
    unit(Converter, "posit32", "convert", "float32", faults="""
        regime shift past 24 places loses sticky
        ties go to odd
    """),
]  # fmt: skip

ADDERS = [
    unit(Adder, "e4m3", "add", "e4m3", faults="""
        round bit is merged into sticky
        near path has no guard bit
        two negative zeros give +0
        subnormal operand gets a hidden bit
    """),
    unit(Adder, "bfloat16", "add", "bfloat16", faults="""
        alignment shift wraps at 7 bits
        operand 9 places down is dropped
        normalizing shift passes the lowest exponent
        opposite infinities give one
        cancellation keeps the first sign
    """),
    unit(Adder, "float16", "sub", "float16", rounding="toward_negative", flags=True, faults="""
        cancellation is always +0
        zero bypass forgets to negate
        operand 28 places down is dropped
        directed rounding ignores sticky
        directed overflow ignores the sign
        inexact ignores the guard
        invalid stays raised
    """),
    unit(Adder, "float32", "add", "float32", faults="""
        sticky is not subtracted
        carry-out shift loses sticky
        alignment shift stops at 24
        operand 25 places down is dropped
        alignment sticky misses operand bit 13
        alignment sticky mask is a bit short at distance 19
        shifter stage of 16 places feeds no sticky
        swap ignores the low 4 bits
        carry into bit 4 is lost
        carry that skips the byte below bit 16 is lost
        lookahead misses a carry across 19 bits
        leading-zero anticipation is not corrected at 17
        leading-zero count stops at 23
        rounding carry stops at bit 20
        rounding carry misses the exponent
        all above the largest value overflows
        subnormal operand's exponent is one too low
    """),
]  # fmt: skip

MULTIPLIERS = [
    unit(Multiplier, "e5m2", "mul", "e5m2", faults="""
        zero times infinity is zero
        zero product is positive
        top binade is read as infinity
    """),
    unit(Multiplier, "float16", "mul", "float16", flags=True, tininess="before", faults="""
        tininess is detected after rounding
        overflow is tested before rounding
        result of zero raises no underflow
        quiet NaN raises invalid
        exponent wraps at 6 bits
        zero product keeps the last row's sign
        product is rounded before it is normalized
    """),
    unit(Multiplier, "float32", "mul", "float32", faults="""
        ties go away from zero
        sticky misses the low 8 bits
        sticky misses bit 0
        sticky misses bit 11
        normalizing shift loses a sticky bit
        sticky's trailing-zero count stops at 15
        array lacks its low 6 columns
        carry-save pair loses its carry into bit 4
        Booth row 1 lacks its negation bit
        product of a subnormal keeps only its upper half
        underflow is decided before the product's carry
        denormalizing shift forgets the earlier sticky
        denormalizing shift feeds no sticky
        subnormal cannot round up to a normal
        rounding carry misses the exponent
    """),
    unit(Multiplier, "float32", "mul", "float32", rounding="toward_positive", flags=True, faults="""
        tininess is read from the packed result
        tininess is detected before rounding
        overflow is tested before rounding
        overflow ignores the mode
        stopping at the largest raises no overflow
        denormalizing shift past 63 places leaves no sticky
        sticky misses bit 5
    """),
]  # fmt: skip

DIVIDERS = [
    unit(Divider, "e4m3", "div", "e4m3", faults="""
        quotient below one is two bits short
        zero divisor's sign is ignored
        subnormal result is flushed
    """),
    unit(Divider, "float16", "div", "float16", rounding="toward_zero", flags=True, faults="""
        equal significands compare as less
        negative remainder is not restored
        inexact ignores sticky
        zero over zero raises division by zero
        infinity over zero raises division by zero
        infinity over infinity is infinite
        remainder test misses the top bit
    """),
    unit(Divider, "float32", "div", "float32", faults="""
        multiplies by a reciprocal of 24 bits
        multiplies by a reciprocal of 44 bits
        Newton's iteration stops after 2 steps
        SRT table lacks an entry in row 25
        remainder is ignored
        remainder test misses the low 4 bits
        reciprocal of a huge divisor is flushed
        divisor's leading-zero count stops at 16
        power-of-two shortcut truncates
        ties go toward zero
        subnormal result is rounded twice
    """),
    unit(SquareRoot, "float16", "sqrt", "float16", flags=True, faults="""
        root of -0 is +0
        root of -infinity is passed through
        parity ignores a subnormal's shift
        remainder test misses the top bit
    """),
    unit(SquareRoot, "float32", "sqrt", "float32", faults="""
        remainder is ignored
        remainder test misses the low 4 bits
        multiplies by a reciprocal root of 44 bits
        Heron's iteration stops after 2 steps
        odd exponent is halved toward zero
        odd exponent's shift loses a bit
        negative subnormal is taken for -0
        root of -0 is NaN
    """),
    unit(SquareRoot, "float32", "sqrt", "float32", rounding="toward_positive", faults="""
        remainder test misses the low 6 bits
        rounding carry misses the exponent
    """),
]  # fmt: skip

FUSED = [
    unit(FusedMultiplyAdder, "e5m2", "fma", "e5m2", faults="""
        product is rounded first
        infinite addend always wins
        zero product passes the addend through
        rounds through float16
    """),
    unit(FusedMultiplyAdder, "bfloat16", "fma", "bfloat16", faults="""
        rounds through float32
        addend shift wraps at 8 bits
        zero product sets the alignment
        zero addend is added after rounding
        zero times infinity is skipped
    """),
    unit(FusedMultiplyAdder, "float16", "fma", "float16", rounding="toward_positive", flags=True,
         faults="""
        far product leaves no sticky
        addend's sticky is not subtracted
        tiny product is flushed
        tininess is read from the packed result
    """),
    unit(FusedMultiplyAdder, "float32", "fma", "float32", faults="""
        rounds through float64
        product overflows before the addition
        product's low 4 bits are only sticky
        far product sits one place too high
        addend below the product leaves no sticky
        addend 100 places below the product is dropped
        negative sum lacks the end-around carry
        carry into the addend's upper part stops after 12 bits
        cancellation of over 40 bits gives zero
        sticky sees only 40 bits below the guard
        subnormal result is rounded twice
    """),
]  # fmt: skip

DOTS = [
    unit(ExactDot, "float32", "dot", "e5m2", length=32, faults="""
        product is left out in lane 29
        b comes from the lane before in lane 16
        subnormal operand is read as zero in lane 21
        NaN is missed in lane 13
        infinity is always positive in lane 27
        zero times infinity is zero in lane 6
        product shift stops at 57 in lane 19
        first infinity wins
        sum of negative zeros is +0
        sums in float64
        register wraps at 69 bits
        register lacks its lowest bit
        register's carry count at bit 32 has four bits
    """),
    unit(ExactDot, "float32", "dot", "e4m3,e5m2", length=8, addend="float32", faults="""
        b is decoded in a's format
        addend is added after rounding
        halves are rounded apart
        window of 48 bits drops the rest
        window of 72 bits keeps a sticky bit for each term
        zero sum takes the first term's sign
        subnormal operand is read as zero
        top binade is read as infinity in lane 5
        gated multiplier holds its last product in lane 3
        product's lowest bit is lost in lane 7
    """),
    unit(ExactDot, "int16", "dot", "int8", length=8, faults="""
        product register has only 14 bits in lane 5
        b's sign is ignored in lane 6
        register saturates each partial sum at 16 bits
        register wraps at 18 bits
        register is negated without the carry
        register's low 1 bits are not cleared
    """),
    unit(AccumulatingDot, "float32", "dot", "bfloat16", length=8, addend="float32",
         accumulator="accumulator(float32)", faults="""
        products are rounded before they are added
        partial sums are kept in float64
        partial sums cannot overflow
        addend comes last
        terms 4 and the next are swapped
        last two terms are added in one step
        zero products are skipped
        term 25 places down is dropped
        subnormal result is flushed
        ties go away from zero
    """),
    unit(AccumulatingDot, "float32", "dot", "e4m3,e5m2", length=16, addend="float32",
         accumulator="accumulator(float32,toward_zero,chunk=4)", rounding="toward_zero", chunk=4,
         faults="""
        chunks are merged to nearest
        chunks take every other term
        infinite partial sum is not cleared
        term 48 places down is dropped
        subnormal operand gets a hidden bit in lane 11
    """),
    unit(TensorCore, "float32", "dot", "float16", length=16, addend="float32",
         accumulator="tensor_core(a100,float16)", faults="""
        block has 16 terms
        alignment keeps 25 bits
        products are normalized before alignment
        zero product sets the alignment
        largest exponent skips term 5
        terms are cut in two's complement
        adder tree wraps at 30 bits
        sum is rounded to nearest
    """),
]  # fmt: skip

QUANTIZERS = [
    unit(MxQuantizer, "mxfp4", "convert", "float32", faults="""
        amax skips the value in lane 21
        amax skips a negative value in lane 13
        amax is not cleared between blocks
        amax is rounded to bfloat16
        log2 is taken in float32
        rounds through float16
        ties go away from zero in lane 27
        sticky misses the low 8 bits in lane 11
        sticky misses bit 6
        NaN is missed in lane 19
        NaN test sees only the quiet bit
        element is swapped with the next in lane 22
        denormalizing shift wraps at 6 bits
        lowest scale is read as a float32 zero
    """),
    unit(MxQuantizer, "mxfp8", "convert", "bfloat16", faults="""
        log2 is rounded up
        comparator of equal magnitudes selects neither
        scale wraps below its range
        scale stops at the least normal float32
        zero block's scale is one
        zero block keeps the last scale
        NaN lasts into the next block
        infinity is missed in lane 9
        element does not saturate in lane 17
        scale arrives a block late in lane 31
        subnormal operand is read as zero in lane 14
        negative zero loses the sign in lane 23
        subnormal cannot round up to a normal in lane 5
    """),
    unit(MxQuantizer, "mxfp8_e5m2", "convert", "float32", faults="""
        scale stops one short of the top
        subnormal result is rounded twice
        all below the least subnormal is zero in lane 25
        rounding carry misses the exponent in lane 3
        underflow to zero loses the sign in lane 18
    """),
    unit(MxQuantizer, "mxint8", "convert", "bfloat16", faults="""
        negative limit is symmetric
        saturation is tested before rounding in lane 29
        subnormal reciprocal of the scale is flushed
        ties go toward +infinity in lane 7
        right shift wraps at 7 bits
    """),
    unit(Nvfp4Quantizer, "nvfp4", "convert", "float32", faults="""
        scale is amax over six over the tensor's
        scale skips its rounding to float32
        scale: ties go away from zero
        scale: subnormal result is flushed
        comparators ignore the low 8 bits
        elements use the unrounded scale
        element is divided by the scale
        element skips its rounding to float32
        reciprocal is the stretch over the scale
        amax skips the value in lane 11
    """),
    unit(Nvfp4Quantizer, "nvfp4", "convert", "bfloat16", faults="""
        tensor amax arrives a block late
        scale is kept at the least normal or above
        reciprocal of a zero scale is zero
        ties go toward zero in lane 13
    """),
]  # fmt: skip

UNITS = [*CONVERTERS, *ADDERS, *MULTIPLIERS, *DIVIDERS, *FUSED, *DOTS, *QUANTIZERS]
