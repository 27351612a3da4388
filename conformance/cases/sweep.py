"""The formats of level 2."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from qfast._plan.scaling import rules_with_kernels
from qref import Fixed, Float, Format, Posit, Scaled, Takum
from qref._families.floating import FLUSHING, SPECIALS
from qref._formats import RULES

from .inputs import generator_for

Makers = Iterator[Callable[[], Format]]

_ELEMENTS = (
    "e2m1",
    "e3m2",
    "e4m3",
    "e5m2",
    "fixed(4,2)",
    "fixed(8,6)",
    "uint3",
    "posit(6,1)",
    "nf4",
    "hif8",
)
_MULTIPLIERS = (1, 0.5, 2, 0.75, 0.9, 1.1, 1.5)
_SCALES = ("e8m0", "e4m3", "bfloat16", "float32", "fixed(8,4,signed=false)", "hif8")
_BLOCKS = (1, 3, 16, 32, 64, (4, 8), "axis", "channel", "tensor")


def sweep(seed: int) -> Iterator[Format]:
    for make in (*_floats(seed), *_posits(), *_takums(), *_fixed(seed), *_scaled(seed)):
        try:
            yield make()
        except ValueError:  # these parameters do not go together
            continue


def _floats(seed: int) -> Makers:
    """Every split of up to 16 bits, with every kind of specials."""
    for exp_bits, man_bits, specials in product(range(1, 12), range(16), SPECIALS):
        make, top = partial(Float, exp_bits, man_bits, specials=specials), (1 << exp_bits) - 1
        random = generator_for(seed, exp_bits, man_bits, specials)
        if exp_bits + man_bits <= 16:
            yield partial(make, signed=False)
        if 1 + exp_bits + man_bits > 16:
            continue
        yield make
        # Kernels choose their lanes and paths by how the range lies against each dtype's.
        shift = int(random.integers(-2, 3))
        ends = [top - 15, top - 127, 25 - man_bits, 127, 150 - man_bits]
        yield partial(make, bias=int(random.choice(ends)) + shift)
        yield partial(make, bias=int(random.choice([top - 1023, 1075 - man_bits, 1023, shift])))
        without_zero = specials in ("ieee", "fn", "none") and random.integers(2)
        yield partial(make, zero=False) if without_zero else partial(make, subnormals=False)
        if random.integers(2):
            yield partial(make, subnormals=FLUSHING[random.integers(2)])


def _posits() -> Makers:
    return (partial(Posit, width, es) for width in range(2, 33) for es in range(5))


def _takums() -> Makers:
    return (partial(Takum, width) for width in range(2, 14))


def _fixed(seed: int) -> Makers:
    for width in range(1, 54):
        random = generator_for(seed, width)
        ends = [width - 128, 24, 126, 149, width - 1023, 1074]
        yield partial(Fixed, width)
        yield partial(Fixed, width, int(random.choice(ends)))
        yield partial(Fixed, width, int(random.integers(-8, width + 8)), signed=False)
        yield partial(Fixed, width, int(random.integers(-8, width + 8)), symmetric=True)


def _scaled(seed: int) -> Makers:
    """Every rule with each element and scale format. One in four has a search."""
    for element, scale, rule in product(_ELEMENTS, _SCALES, rules_with_kernels()):
        random = generator_for(seed, element, scale, rule)
        make = partial(Scaled, element, _BLOCKS[random.integers(len(_BLOCKS))], scale=scale)
        exact = RULES[rule]._is_exact and scale != "e8m0"  # its multipliers must be powers of two
        search = random.choice(_MULTIPLIERS[: 3 if exact else None], 2 + random.integers(2), False)
        yield partial(make, rule=rule, search=search if random.random() < 1 / 4 else None)
