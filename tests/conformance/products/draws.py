"""Accumulators with drawn parameters, subjects that hide them, and operands to compare two on."""

from dataclasses import replace

import numpy as np
import torch

import qfast
from qfast import Accumulator, Fixed, Float, Posit, Scaled, TensorCore
from qref._formats.units.presets import presets

MODES = qfast.ROUNDING_MODES[:7]
INPUTS = ("float16", "bfloat16", "tf32", "e4m3", "e5m2", ("e4m3", "e5m2"), "e3m2", "float32")
NARROW = ("e2m1", "e2m3", "int8")


def every_preset(mixed=False):
    units = (
        qfast.tensor_core(gpu, pair, output, instruction=instruction)
        for gpu, pair, output, instruction in presets()
        if mixed or pair[0] == pair[1]
    )
    return list(dict.fromkeys(units))


def subject_of(model):
    def subject(a, b, c):
        if getattr(model, "is_block_scaled", False):
            a, b = qfast.pack(a, model.inputs[0]), qfast.pack(b, model.inputs[1], axis=0)
        return qfast.matmul(a, b, model, c=c, dtype=torch.float32)

    return subject


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _float(random):
    subnormals = _pick(random, True, True, True, "flush", "flush_after", False)
    sizes = _pick(random, (8, 23), (8, 23), (5, 10), (8, 7), random.integers((4, 3), (9, 24)))
    return Float(*map(int, sizes), subnormals=subnormals)


def _length(random):
    return int(_pick(random, 1 << random.integers(1, 8), random.integers(1, 200)))


def drawn_core(random, formats=INPUTS):
    output, inputs = _float(random), _pick(random, *formats)
    block = int(_pick(random, 1 << random.integers(7), random.integers(1, 41)))
    options = {
        "output_fraction_bits": _pick(random, None, int(random.integers(2, output.man_bits + 1))),
        "promote": _pick(random, None, None, None, _length(random), 4 * block),
        "min_exponent": _pick(random, None, None, int(random.integers(-12, 4)) - output.bias),
    }
    bits = int(random.integers(6, 37))
    return TensorCore(inputs, block, bits, output, _pick(random, *MODES), **options), inputs


def drawn_accumulator(random, formats=INPUTS):
    fixed = Fixed(int(random.integers(8, 33)), int(random.integers(0, 17)))
    posit = Posit(int(random.integers(8, 33)), int(random.integers(3)))
    fmt = _pick(random, *(_float(random) for _ in range(5)), fixed, posit)
    options = _pick(random, {}, {}, {"chunk": _length(random)}, {"exact": True})
    options["product"] = _pick(random, None, None, None, fmt, _float(random))
    rules = ("standard", "standard", "saturate", "wrap" if fmt is fixed else "standard")
    rule = _pick(random, *rules[: 3 if options.get("exact") else 4])
    model = Accumulator(fmt, _pick(random, *MODES), overflow=rule, **options)
    return model, _pick(random, *formats)


def drawn_narrow_core(random):
    """Most have runs, so that c cannot show how they sum."""
    core, inputs = drawn_core(random, NARROW[:2])
    run = _pick(random, None, 128, 512, 1024, 2**29, 4 * core.block)
    return replace(core, promote=run, fraction_bits=int(random.integers(6, 27))), inputs


def drawn_narrow_accumulator(random):
    return drawn_accumulator(random, NARROW)


def independent_operands(inputs, seed):
    """They share no code with those that `identify` uses."""
    random = np.random.default_rng(seed)
    formats = list(map(qfast.get_format, inputs if isinstance(inputs, tuple) else (inputs,) * 2))

    def numbers(shape, middle, spread):
        bits = 2.0 ** random.choice([0, 1, 3, 23], shape)
        x = np.floor((1 + random.random(shape)) * bits) / bits * random.choice([-1, 1], shape)
        x *= 2.0 ** (middle + random.integers(-spread, spread + 1, shape))
        return torch.from_numpy(x * (random.random(shape) < 0.85)).clamp(-3e38, 3e38).float()

    for length in (1, 2, 3, 7, 32, 70, 300):
        for where, spread in ((0.5, 2), (0.5, 12), (0.1, 4), (0.25, 4), (0.75, 3), (0.95, 3)):
            middles = []
            for fmt in formats:
                ends = (
                    (fmt.smallest_subnormal, fmt.max)
                    if not isinstance(fmt, Scaled)
                    else (2e-38, 2e38)
                )
                lo, hi = np.log2(ends)
                middles.append(round(lo + where * (hi - lo)))
            a, b = (
                qfast.quantize(numbers(shape, middle, spread), fmt, "toward_zero", axis=axis)
                for shape, middle, fmt, axis in zip(
                    ((24, length), (length, 16)), middles, formats, (1, 0), strict=True
                )
            )
            c = numbers((24, 16), sum(middles), 2 * spread)
            c[::3] = -(a.double() @ b.double()).float()[::3]
            yield a, b, c
    for length, n in ((128, 24), (1000, 24), (4096, 12), (20_000, 4)):  # one sign, and no c
        a, b = (
            qfast.quantize(torch.from_numpy(random.random(shape) * min(fmt.max, 500)).float(), fmt)
            for shape, fmt in zip(((n, length), (length, n)), formats, strict=True)
        )
        yield a, b, torch.zeros(n, n)


def differences(first, second, operands):
    def bits(x):
        return x.nan_to_num(1.2345, torch.inf, -torch.inf).view(torch.int32)

    return sum(int((bits(first(*each)) != bits(second(*each))).sum()) for each in operands)
