import pytest

import qfast

from .cuda import emulation

if emulation.MODULE:
    emulation.install()


def pytest_addoption(parser):
    parser.addoption(
        "--all-formats",
        action="store_true",
        help="give the emulated and sanitized builds all of level 1, which takes minutes",
    )


@pytest.fixture(params=[name for name in qfast.backends() if name != "cuda"])
def backend(request):
    """Each backend for CPU tensors."""
    with qfast.use_backend(request.param):
        yield request.param
