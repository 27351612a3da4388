import os
import subprocess
import sys

import pytest
import torch

from ..support.helpers import ROOT


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo"
)
@pytest.mark.slowest
def test_ddp_fsdp2_and_dtensor_in_two_processes(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.two_ranks", rank, tmp_path / "store"],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(outputs)
    assert all("learned_scales_agree" in output for output in outputs)
    assert all("a_dtensor_has_the_bits_of_the_whole" in output for output in outputs)
