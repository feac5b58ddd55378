"""What a user installs: the public names, the wheel, and what works without any extra."""

import os
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import scalemul as sm

ROOT = Path(__file__).parents[1]
OPTIONAL = ("cuda", "matplotlib", "safetensors", "transformers", "triton")


@pytest.mark.parametrize("package", [sm, sm.nn, sm.compat, sm.compat.aiter])
def test_only_the_names_in_all_look_public(package):
    names = {*dir(package), *(module.name for module in pkgutil.iter_modules(package.__path__))}
    assert {name for name in names if not name.startswith("_")} == set(package.__all__)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that a file missing from either shows."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_is_pure_python_and_holds_every_source(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    sources = {
        path.relative_to(ROOT / "src").as_posix()
        for path in (ROOT / "src" / "scalemul").rglob("*")
        if path.suffix in (".py", ".cu", ".cuh", ".typed")
    }
    assert {"scalemul/py.typed", "scalemul/_kernels/cuda/csrc/decode.cu"} <= sources
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("scalemul/")} == sources


def run_python(code, path):
    environment = os.environ | {"PYTHONPATH": str(path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_works_with_no_gpu_and_no_optional_package(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))  # importing any of them now fails
import importlib.metadata, torch, scalemul as sm
(command,) = importlib.metadata.distribution("scalemul").entry_points
assert command.name == "scalemul" and callable(command.load())
model = torch.nn.Sequential(torch.nn.Linear(256, 3, bias=False))
torch.nn.init.ones_(model[0].weight)
print(sm.__file__, round(sm.quantize_model(model, "fp8_block")(torch.ones(256)).sum().item()))
"""
    assert run_python(code, tmp_path).strip() == f"{tmp_path / 'scalemul' / '__init__.py'} 768"


def test_importing_loads_no_optional_package():
    code = """
import sys, torch
before = set(sys.modules)
import scalemul
assert "torch.distributed.tensor" not in sys.modules
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    loaded = run_python(code, ROOT / "src").split()
    assert "scalemul" in loaded
    assert not set(loaded).intersection(OPTIONAL)
