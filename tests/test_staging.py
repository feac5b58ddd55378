"""A folder is written whole or not at all, and nothing is replaced by surprise."""

import multiprocessing
import os
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
import torch

import scalemul as sm
from scalemul._checkpoints.writing.staging import staged
from scalemul._checkpoints.writing.writer import Writer

CHECKPOINT = ["config.json", "model.safetensors"]


def save(out, value=1.0, then=lambda: None, size="1GB", **options):
    with staged(out, **options) as folder:
        writer = Writer(folder, size)
        for name in "abc":
            writer.add_dense(name, torch.full((2000,), value))
        then()
        writer.finish({})


def value_in(out):
    return sm.load_weights(out)["c"][0].item()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def out(tmp_path):
    """A checkpoint of ones."""
    save(tmp_path / "out")
    return tmp_path / "out"


def test_new_parents_and_an_empty_folder(tmp_path):
    (tmp_path / "empty").mkdir()
    for out in (tmp_path / "a" / "b" / "c", tmp_path / "empty"):
        save(f"{out}/")
        assert names(out) == CHECKPOINT
    assert (names(tmp_path), names(tmp_path / "a" / "b")) == (["a", "empty"], ["c"])


def test_a_checkpoint_is_replaced_only_on_request_and_whole(out):
    with pytest.raises(sm.CheckpointError, match=r"already holds a checkpoint.*--overwrite"):
        save(out, 2.0)
    assert value_in(out) == 1
    save(out, 3.0, size=1, overwrite=True)
    assert value_in(out) == 3
    assert "model.safetensors" not in names(out)
    assert names(out.parent) == ["out"]


def test_a_link_stays_one(out):
    (link := out.with_name("link")).symlink_to("out")
    save(link, 2.0, overwrite=True)
    assert link.is_symlink()
    assert value_in(out) == 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("file", "is not a folder"),
        ("under a file", "cannot write .*config.json"),
        ("unrelated", "holds config.json and no checkpoint"),
        ("parent", "holds out and no checkpoint"),
        ("repository", "holds the folder .git, which overwriting would delete"),
        ("source", "holds the source"),
        ("working", "holds the working directory"),
        ("mount", "is a mount point"),
        ("too large", "bytes free; expected at least"),
    ],
)
def test_what_is_refused_even_with_overwrite(out, monkeypatch, case, message):
    options = {"source": {"sources": [out / "config.json"]}, "too large": {"nbytes": 1 << 70}}
    paths = {"file": out / "config.json", "under a file": out / "config.json" / "x"}
    path = (paths | {"parent": out.parent, "working": "."}).get(case, out)
    if case == "unrelated":
        (out / "model.safetensors").rename(out / "thesis.tex")
    elif case == "repository":
        (out / ".git").mkdir()
    elif case == "working":
        monkeypatch.chdir(out)
    elif case == "mount":
        monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    before = contents(out.parent)
    with pytest.raises(sm.CheckpointError, match=message):
        save(path, then=pytest.fail, overwrite=True, **options.get(case, {}))
    assert contents(out.parent) == before


@pytest.mark.parametrize(("path", "overwrite"), [("", False), (None, False), ("out", "no")])
def test_bad_arguments(tmp_path, monkeypatch, path, overwrite):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sm.FormatError, match="; expected"):
        save(path, overwrite=overwrite)


def test_a_folder_that_appears_meanwhile_is_kept(out):
    late = out.with_name("late")
    with pytest.raises(sm.CheckpointError, match="already holds a checkpoint"):
        save(late, 2.0, then=lambda: shutil.copytree(out, late))
    assert value_in(late) == 1


def test_a_second_run_is_refused_and_harms_nothing(tmp_path):
    def second():
        with pytest.raises(sm.CheckpointError, match="is being written by another run"):
            save(tmp_path / "out", 2.0)

    save(tmp_path / "out", then=second, size=1)
    assert value_in(tmp_path / "out") == 1


def test_permissions_follow_the_umask_and_a_replaced_folder(tmp_path):
    def modes(folder):
        return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}

    out, before = tmp_path / "out", os.umask(0o027)
    try:
        save(out, size=1)
        assert modes(out) == {0o750, 0o640}
        out.chmod(0o700)
        save(out, overwrite=True)
        assert modes(out) == {0o700, 0o640}
    finally:
        os.umask(before)


def test_a_thread_can_save(tmp_path):
    thread = threading.Thread(target=save, args=[tmp_path / "out"])
    thread.start()
    thread.join()
    assert value_in(tmp_path / "out") == 1


@pytest.mark.parametrize("at", range(3), ids=["writing", "first rename", "second rename"])
def test_ctrl_c_keeps_the_old_folder(out, monkeypatch, at):
    before, rename, steps = contents(out.parent), Path.rename, iter(range(9))

    def step():
        if next(steps) == at:
            raise KeyboardInterrupt

    def interrupted(path, target):
        if path.is_dir():
            step()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(out, 2.0, then=step, size=1, overwrite=True)
    assert contents(out.parent) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_write_that_fails_keeps_the_old_folder(out):
    """A limit on the size of files stands in for a full disk."""
    resource = pytest.importorskip("resource")
    before, limits = contents(out.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(sm.CheckpointError, match=r"cannot write .*out .*File too large"):
            save(out, 2.0, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out.parent) == before


def exit_code_of_a_fork(out, number=None):
    """It signals itself while it writes, or else is killed between the two renames."""

    def die_at_the_second_rename(path, target, rename=Path.rename):
        if path.name == "new":
            signal.raise_signal(signal.SIGKILL)
        rename(path, target)

    def overwrite():
        Path.rename = die_at_the_second_rename
        save(out, 0.0, then=lambda: number and signal.raise_signal(number), size=1, overwrite=True)

    process = multiprocessing.get_context("fork").Process(target=overwrite, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
def test_signals(tmp_path):
    ended, killed, swapped = (tmp_path / case / "out" for case in ("SIGTERM", "SIGKILL", "swap"))
    for out, number in ((ended, signal.SIGTERM), (killed, signal.SIGKILL), (swapped, None)):
        save(out)
        assert exit_code_of_a_fork(out, number) == -(number or signal.SIGKILL)
    assert (value_in(ended), names(ended.parent)) == (1, ["out"])

    left = killed.with_name(".out.scalemul-partial")
    assert (value_in(killed), names(left / "new")) == (1, ["0.part", "1.part"])
    save(killed, 2.0, overwrite=True)
    assert (value_in(killed), names(killed.parent)) == (2, ["out"])

    with pytest.raises(sm.CheckpointError, match="already holds a checkpoint"):
        save(swapped, 2.0)
    assert (value_in(swapped), names(swapped.parent)) == (1, ["out"])
