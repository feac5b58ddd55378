"""Calls work when a folder of ours or of Triton's cannot be written.

Permissions do not bind root, so a folder lies under a plain file, or its writes are made to fail.
"""

import contextlib
import errno
import os
import resource
import warnings
from pathlib import Path

import pytest
import torch

import scalemul as sm
from fresh_process import call_each_compiler, compiles_and_digest, decode_source, output_of, start
from oracle import assert_product, make_tensor, make_weight
from scalemul._errors import KernelLoadError
from scalemul._kernels.experts import combine
from scalemul._kernels.triton import compiler
from scalemul._selection import registry, tuned_table
from scalemul._selection.described_experts import described_moe
from scalemul._selection.shapes_file import read_shapes


@pytest.fixture
def blocked(tmp_path):
    (tmp_path / "file").write_text("no folder")
    return tmp_path / "file" / "folder"


@contextlib.contextmanager
def room_for(size):
    """No file can grow past `size`. Python ignores the signal, so a write comes up short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def multiply(m):
    x, w = make_tensor((m, 64), "cpu"), make_weight(32, 64, "cpu")
    assert_product(sm.linear(x, w), x, w)


def test_a_full_cubin_cache_only_costs_a_compile_and_keeps_no_part(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("SCALEMUL_CACHE_DIR", str(tmp_path))
    source = decode_source()
    with room_for(1000):
        count, _ = compiles_and_digest(source)
    assert count == 1
    assert not files_in(tmp_path)


@pytest.fixture
def triton_folder(tmp_path, monkeypatch):
    knobs = pytest.importorskip("triton").knobs
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    yield tmp_path / "triton"
    del knobs.cache.manager_class


def fail_writes(monkeypatch, folder, code):
    def failing_open(path, mode="r"):
        if "w" in mode and Path(path).is_relative_to(folder):
            raise OSError(code, os.strerror(code))
        return open(path, mode)  # noqa: PTH123

    monkeypatch.setattr("triton.runtime.cache.open", failing_open, raising=False)


def combine_variant(top_k):
    sizes = {"m": 4, "n": 128, "k": 128, "groups": 8, "top_k": top_k}
    problem = described_moe(sm.Target("sm_90"), a="bf16", b="bf16", **sizes)
    return combine.variant_for(problem)


def compiled_file(top_k):
    kernel = compiler.compile_variant(combine_variant(top_k))
    (path,) = (Path(path) for path in kernel.metadata_group.values() if path.endswith(".cubin"))
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    return path


def test_triton_compiles_with_no_folder(triton_folder, blocked, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(blocked))
    first = compiled_file(1).stat()
    assert compiled_file(1).stat().st_ino == first.st_ino  # not compiled again
    assert os.environ["TRITON_CACHE_DIR"] == str(blocked)  # which child processes inherit


@pytest.mark.parametrize(("code", "top_k"), [(errno.EROFS, 2), (errno.ENOSPC, 3)])
def test_triton_still_reads_a_folder_that_it_cannot_write(triton_folder, monkeypatch, code, top_k):
    from triton import knobs

    warm = compiled_file(4)
    assert warm.is_relative_to(triton_folder)
    assert knobs.cache.manager_class is None
    before = files_in(triton_folder)
    fail_writes(monkeypatch, triton_folder, code)
    assert not compiled_file(top_k).is_relative_to(triton_folder)
    assert compiled_file(4) == warm
    assert files_in(triton_folder) == before


def test_a_launcher_is_stored_though_only_its_kernel_was_cached(triton_folder, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    class Kernel:
        def __getitem__(self, grid):
            self.launcher = get_cache_manager("ab" * 32).put(b"code", "launcher.so")

    fail_writes(monkeypatch, triton_folder, errno.EROFS)
    monkeypatch.setattr(compiler, "compile_variant", lambda variant: Kernel())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    launcher = compiler.loaded(object(), 0).launcher
    assert Path(launcher).read_bytes() == b"code"
    assert get_cache_manager("ab" * 32).get_file("launcher.so") == launcher


def test_with_no_room_anywhere_selection_can_move_on(triton_folder, monkeypatch):
    fail_writes(monkeypatch, "/", errno.ENOSPC)
    with pytest.raises(KernelLoadError, match="No space left"):
        compiler.loaded(combine_variant(5), 0)


def test_a_folder_for_tables_is_needed_only_to_tune(tuned_folder, blocked, monkeypatch):
    monkeypatch.setenv("SCALEMUL_TUNED_DIR", str(blocked))
    with warnings.catch_warnings(action="error"):
        multiply(3)
    with pytest.raises(sm.ScalemulError, match=f"cannot write the tuned table {blocked}"):
        tuned_table.write(sm.Target("sm_90"), {})


@pytest.mark.parametrize("name", ["file/folder/shapes.csv", "absent/shapes.csv"])
def test_a_capture_with_no_folder_warns_once(blocked, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(tmp_path / name))
    registry.forget_choices()
    with pytest.warns(RuntimeWarning, match="captures no more shapes") as caught:
        multiply(1), multiply(2)
    assert len(caught) == 1


@pytest.mark.parametrize("room", [0, 20])
def test_a_capture_that_runs_out_of_room_keeps_its_whole_rows(tmp_path, monkeypatch, room):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(file := tmp_path / "shapes.csv"))
    registry.forget_choices()
    multiply(1)
    with pytest.warns(RuntimeWarning) as caught, room_for(file.stat().st_size + room):
        multiply(2), multiply(3)
    assert [str(file) in str(warning.message) for warning in caught] == [True]
    assert [problem.m for problem in read_shapes(file, sm.Target("sm_90"))] == [1]


@pytest.mark.gpu
def test_both_compilers_run_in_a_process_with_no_folder(blocked, tmp_path):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuda_decode needs sm_80")
    names = "SCALEMUL_CACHE_DIR", "TRITON_CACHE_DIR", "SCALEMUL_TUNED_DIR", "SCALEMUL_CAPTURE"
    (temporary := tmp_path / "temporary").mkdir()
    folders = dict.fromkeys(names, str(blocked)) | {"TMPDIR": str(temporary)}
    assert output_of(start(call_each_compiler, "cuda", **folders)) == ["cuda_decode", "triton"]
    assert not list(temporary.glob("scalemul-*"))
