import pytest
from hypothesis import HealthCheck, settings

import qfast

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-formats",
        action="store_true",
        help="give the emulated and sanitized builds all of level 1, which takes minutes",
    )


@pytest.fixture(params=qfast.backends())
def backend(request):
    with qfast.use_backend(request.param):
        yield request.param
