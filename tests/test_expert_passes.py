"""The sort, the weighted sum and the Triton `route`, on a GPU and in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import routing
import scalemul as sm
from expert_passes import CASES, LARGE_CASES, layer_problem
from scalemul._errors import KernelLoadError
from scalemul._kernels.experts import combine, sort
from scalemul._targets import as_target


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, *LARGE_CASES], ids=str)
def test_on_a_gpu(case):
    case.check(as_target(torch.device("cuda")), "cuda")


@pytest.mark.gpu
def test_a_sum_of_rows_beyond_32_bits():
    rows, hidden = 2**20 + 1, 2048
    y = torch.empty(rows, hidden, dtype=torch.bfloat16, device="cuda")
    y[-8:].normal_()
    out, weights = torch.empty(1, hidden, device="cuda"), torch.eye(8, device="cuda")[-1:]
    positions = torch.arange(rows - 8, rows, dtype=torch.int32, device="cuda")
    problem = layer_problem(as_target(y.device), 1, 8, out_dtype=out.dtype)
    combine.build(problem, y.device)(y, positions, weights, out)
    assert torch.equal(out[0], y[-1].float())


def test_in_the_interpreter():
    triton = pytest.importorskip("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
        pytest.skip("needs the interpreter of Triton 3.9 or later")
    paths = [str(Path(sm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name("interpreted_passes.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    expected = [f"right: {case}" for case in (*CASES, *routing.CASES)]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.parametrize("module", [sort, combine])
def test_without_triton_they_do_not_load(module, monkeypatch):
    device = torch.device("cuda", 0)
    with pytest.raises(KernelLoadError, match=r"needs Triton 3\.6 or later"):
        module.build(layer_problem(sm.Target("sm_90", triton="3.5"), 1, 8), device)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{module.__name__}_body", raising=False)
    with pytest.raises(KernelLoadError, match="Triton cannot be imported"):
        module.build(layer_problem(sm.Target("sm_90"), 1, 8), device)
