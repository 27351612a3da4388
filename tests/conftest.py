from contextlib import suppress

import pytest

import qfast
from qfast._backends import prepare
from qfast._plan.plan import make_plan
from qfast._training.observe import eager
from qref._core import names, text
from qref._core.format import FAMILIES
from qref._core.rule import RULES

from .backends.cuda import emulation
from .support.helpers import COMPILED

if emulation.MODULE:
    emulation.install()

# Hypothesis also draws constants from each module of ours that has been imported so far. Its
# examples would then depend on which tests a worker happened to run before.
with suppress(ImportError):  # scripts/gpu-check runs without it
    from hypothesis.internal.conjecture import providers

    providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption(
        "--all-formats",
        action="store_true",
        help="sanitize every CPU build, and give those and NEON all of level 1, in some minutes",
    )


@pytest.fixture(autouse=True)
def own_journals(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("QFAST_JOURNALS", str(tmp_path_factory.getbasetemp() / "journals"))


@pytest.fixture(params=COMPILED)
def compiled_backend(request):
    with qfast.use_backend(request.param):
        yield request.param


@pytest.fixture(params=[*COMPILED, "portable"])
def backend(request):
    """Each backend for CPU tensors."""
    with qfast.use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def no_observation_is_left_on():
    """It would have the later tests of compiled code run eagerly, and pass for that reason."""
    yield
    assert not eager._pause.observers


@pytest.fixture(autouse=True)
def own_names():
    """Forgets the names, families and rules that a test registers."""
    registers = (names._NAMED, FAMILIES, RULES)
    sizes = list(map(len, registers))
    yield
    if sizes == list(map(len, registers)):
        return
    for register, size in zip(registers, sizes, strict=True):
        while len(register) > size:
            names._ADDED_BY_USERS.discard(register.popitem()[0])
    for cached in (names._names_by_format, text._parse, prepare._cached, make_plan):
        cached.cache_clear()
