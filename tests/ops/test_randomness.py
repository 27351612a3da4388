import pytest
import torch
from torch.utils.checkpoint import checkpoint

import qfast
import qref
from qref._rounding.philox import philox

from ..support.helpers import STOCHASTIC, assert_same_bits, normal, reference

# The known answers for philox4x32-10 that Random123 publishes: counter, key, result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, words):
    assert philox(counter, key) == words


def assert_draws(quantize, words, **options):
    """Element i draws exactly words[i]: it goes up from that threshold, and not from one below."""
    at_threshold = 1 - torch.tensor(words, dtype=torch.float64) / 2**32
    for x, expected in ((at_threshold, 1), (at_threshold - 2**-32, 0)):
        assert_same_bits(quantize(x, "int8", "stochastic", **options), [expected] * len(words))


@pytest.mark.parametrize("quantize", [qfast.quantize, qref.quantize])
def test_seed_zero_draws_the_published_words(backend, quantize):
    assert_draws(quantize, KNOWN_ANSWERS[0][2], seed=0)


@pytest.mark.parametrize("offset", [0, 3, 2**34 - 6, 2**63 - 1])
def test_every_bit_of_every_draw(backend, offset):
    counters = [divmod(i // 4, 2**32)[::-1] for i in range(offset, offset + 2000)]
    words = [
        philox((*c, 0, 0), (0x89ABCDEF, 0xF1234567))[(offset + i) % 4]
        for i, c in enumerate(counters)
    ]
    assert_draws(qfast.quantize, words, seed=0xF123456789ABCDEF, offset=offset)


def test_an_offset_continues_the_stream():
    x = normal(100_001)
    whole = qfast.quantize(x, "e2m1", "stochastic", seed=1)
    assert_same_bits(qfast.quantize(x[777:], "e2m1", "stochastic", seed=1, offset=777), whole[777:])


@pytest.mark.parametrize("rounding", STOCHASTIC)
@pytest.mark.parametrize(("fmt", "value"), [("e4m3", 1.03), ("int8", -0.01), ("posit8", 3e6)])
def test_the_mean_is_the_input(fmt, value, rounding):
    got = qfast.quantize(torch.full((1 << 20,), value), fmt, rounding, seed=0).double()
    assert len(got.unique()) == 2
    assert abs(got.mean() - value) < 5 * got.std() / 1024


@pytest.mark.parametrize(
    "dtype",
    [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64],
)
@pytest.mark.parametrize("bits", [5, 12, 32])
def test_noise_of_any_integer_dtype_is_taken_modulo_2_to_the_n(dtype, bits):
    x = normal(300)
    noise = torch.randint(-(2**40), 2**40, (300,), generator=torch.Generator().manual_seed(0)).to(
        dtype
    )
    expected = reference(x, "int4", "stochastic", noise=noise, random_bits=bits)
    assert_same_bits(
        qfast.quantize(x, "int4", "stochastic", noise=noise, random_bits=bits), expected
    )


def draw(requires_grad=False, **options):
    x = normal(500).requires_grad_(requires_grad)
    return qfast.quantize(x, "e2m1", "stochastic", **options)


def test_manual_seed_repeats_and_calls_differ():
    torch.manual_seed(4)
    first, second = draw(), draw()
    torch.manual_seed(4)
    assert_same_bits(draw(requires_grad=True), first)
    with torch.random.fork_rng():
        assert_same_bits(draw(), second)
    assert_same_bits(draw(), second)
    assert not torch.equal(first, second)


def test_only_the_named_source_is_used():
    state = torch.get_rng_state()
    generator = torch.Generator().manual_seed(4)
    first, second = draw(generator=generator), draw(generator=generator)
    assert_same_bits(draw(generator=generator.manual_seed(4)), first)
    assert not torch.equal(first, second)
    assert_same_bits(draw(requires_grad=True, seed=2**64 - 1), draw(seed=2**64 - 1))
    qfast.quantize(normal(5), "e2m1")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_values(reentrant):
    seen = []

    def layer(x):
        seen.append(qfast.quantize(x, "e2m1", "stochastic"))
        return seen[-1].square()

    checkpoint(layer, normal(500).requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert len(seen) == 2
    assert_same_bits(*seen)
