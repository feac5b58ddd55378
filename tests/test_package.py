"""What a user installs: the wheel, a git URL, and what works without any extra."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from installing import Environment, run
from scalemul._cli import main
from tiny_models import tiny_model

ROOT = Path(__file__).parents[1]
OPTIONAL = ("cuda", "matplotlib", "safetensors", "transformers", "triton")


def sources_in(package):
    return {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that a file missing from either shows."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture
def git_url(tmp_path):
    """Of a commit of the working tree, which may be ahead of the checkout's own, or have none."""
    pytest.importorskip("hatchling")
    if not shutil.which("git"):
        pytest.skip("needs git")
    repository = tmp_path / "scalemul.git"
    run("git", "init", "--bare", repository)
    git = "git", "--git-dir", repository, "--work-tree", ROOT
    run(*git, "add", "--", "LICENSE", "README.md", "pyproject.toml", "src", cwd=ROOT)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message", "Release")
    return f"git+{repository.as_uri()}"


@pytest.fixture
def wheel_url(wheel):
    return wheel.as_uri()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a random Llama with a tokenizer of whole words."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model(dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = {f"w{index}": index for index in range(64)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def test_the_wheel_is_pure_python(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("source", ["wheel_url", "git_url"])
def test_an_installed_copy_is_whole_and_generates(source, model, tmp_path, request, capsys):
    url = request.getfixturevalue(source)
    environment = Environment(tmp_path / "environment", extra="transformers")
    environment.install(url)

    (record,) = environment.packages.glob("scalemul-*.dist-info/direct_url.json")
    assert json.loads(record.read_text())["url"] == url.removeprefix("git+")
    package = environment.packages / "scalemul"
    installed = sources_in(package)
    assert {"scalemul/py.typed", "scalemul/_kernels/cuda/csrc/decode.cu"} <= set(installed)
    assert installed == sources_in(ROOT / "src" / "scalemul")

    command = ["generate", str(model), "--prompt=w1 w2 w3", "--max-new-tokens=8", "--device=cpu"]
    output, imported = environment.run_script("scalemul", *command)
    assert "scalemul._tools.generate" in imported
    ours = [path for name, path in imported.items() if name.partition(".")[0] == "scalemul"]
    assert [path for path in ours if not Path(path).is_relative_to(package)] == []
    assert "fp8_block" in output
    assert main(command) == 0
    text = capsys.readouterr().out.splitlines()[0]
    assert len(text.split()) == 8
    assert output.splitlines()[0] == text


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
