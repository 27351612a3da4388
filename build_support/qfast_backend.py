"""scikit-build-core, which also fetches nvcc if QFAST_CUDA=1 and the system has none."""

from typing import Any

import cuda_toolkit
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + cuda_toolkit.requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + cuda_toolkit.requirements()
