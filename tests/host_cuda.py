"""Runs the passes of stored.cuh on CPU tensors: their source, arguments and grids, under g++."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from scalemul._kernels.cuda import product

SOURCES = Path(product.__file__).parent / "csrc"
STAND_IN = Path(__file__).parent / "fixtures" / "host_numbers.cuh"


@functools.cache
def _compiled(name, config):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(shutil.copytree(SOURCES, Path(path) / "csrc"))
        shutil.copy(STAND_IN, folder / "numbers.cuh")
        (folder / "config.cuh").write_text(config)
        (folder / "main.cpp").write_text(
            f'#include "{name}.cu"\n'
            'extern "C" int run(void** with, int x, int y) { return run_grid<pass>(with, x, y); }\n'
        )
        # Hidden, or every variant would share the first one's static variables.
        (folder / "exports").write_text("{ global: run; local: *; };")
        options = "-std=c++20 -w -shared -fPIC -nostdlib -fno-exceptions -fno-strict-aliasing"
        command = (
            f"g++ {options} -DKERNEL_NAME=pass -Wl,--version-script=exports main.cpp -o pass.so"
        )
        subprocess.run(command.split(), cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "pass.so")).run


def _launcher(source, device, arguments, fill, grid, threads, early_start):
    run = _compiled(source.name, source.config)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))

    def launch(*operands):
        fill(*operands)
        assert run(pointers, *grid) == grid[0] * grid[1] * threads, "a thread did not wait"

    return launch


def run_passes_on_the_host(monkeypatch):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    monkeypatch.setattr(product, "load_driver", lambda: SimpleNamespace(Launcher=_launcher))
