"""The parallel styles. The checks are in parallel_worker.py, which starts once for each world."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import scalemul as sm

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

import parallel_worker
from parallel_worker import CHECKS, CPU, NCCL, SHARED_GPU


def run_python(*arguments, device="cpu"):
    """Every process that it starts talks over loopback only, and ends with it."""
    paths = [str(Path(sm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # which torchrun passes on to its ranks
            output, errors = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@pytest.mark.parametrize(
    ("world", "ranks"),
    [
        pytest.param(CPU, 2, id="two-gloo-ranks"),
        pytest.param(SHARED_GPU, 2, id="two-gloo-ranks-on-one-gpu", marks=pytest.mark.gpu),
        pytest.param(NCCL, 1, id="one-nccl-rank", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_passes_every_check(world, ranks, tmp_path):
    result = run_python(parallel_worker.__file__, tmp_path, ranks, *world, device=world[1])
    assert result.returncode == 0, result.stdout + result.stderr
    passed = result.stdout.split()
    assert [each.__name__ for each in CHECKS[world] if passed.count(each.__name__) != ranks] == []


def test_the_styles_load_on_first_use_and_only_with_distributed():
    code = """
import sys, torch, scalemul as sm
assert "torch.distributed.tensor" not in sys.modules
torch.distributed.is_available = lambda: False
sm.nn.RowwiseParallel
"""
    assert (
        "AttributeError: RowwiseParallel needs torch.distributed" in run_python("-c", code).stderr
    )
