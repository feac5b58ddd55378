"""Checks that need a process in which nothing has run: `fresh_process.py CHECK ARGUMENT...`."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from replay import captured

N, K = 192, 576


def start(check, *arguments, **environment):
    paths = [str(Path(sm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-W", "error:scalemul cannot load", __file__, check.__name__, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.split()


def compile_first(device):
    def layer(x, w, bias):
        return sm.linear(x * 2, w, bias) * 2

    # Inductor needs a C++ compiler on a CPU, which a test cannot count on.
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    w, bias = make_weight(N, K, device), make_tensor(N, device)
    for index, m in enumerate((13, 2, 17, 70, 300)):
        x = make_tensor((m, K), device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_product(compiled(x, w, bias) / 2, x * 2, w, bias)
        print(m)


def capture_first(device):
    """Each shape gets a kernel that this process has yet to load."""
    for m, k in ((5, K), (70, K), (70, K + 2)):
        x, w = make_tensor((m, k), device), make_weight(N, k, device)
        replay = captured(device, lambda x=x, w=w: sm.linear(x, w))
        x.copy_(make_tensor((m, k), device, seed=2))
        assert_product(replay(), x, w)
        print(m)


def decode_source():
    from scalemul._kernels.cuda import decode

    sizes = {"m": 1, "n": N, "k": K}
    plan = sm.select_kernel(
        "matmul", target="sm_90", a="bf16", b="fp8_block", kernel="cuda_decode", **sizes
    )
    return decode.source_for(plan.problem, plan.config)


def compiles_and_digest(source):
    from scalemul._kernels.cuda import compiler

    with mock.patch.object(compiler, "compile_source", wraps=compiler.compile_source) as compiles:
        cubin = compiler.cubin_for(source)
    assert cubin.startswith(b"\x7fELF")
    return compiles.call_count, hashlib.sha256(cubin).hexdigest()


def fill_cache():
    print(*compiles_and_digest(decode_source()))


def call_each_compiler(device):
    """No kernel may stand in for the one that is named."""
    x, w = make_tensor((5, K), device), make_weight(N, K, device)
    for kernel in ("cuda_decode", "triton"):
        assert_product(sm.linear(x, w, kernel=kernel), x, w)
        print(kernel)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
