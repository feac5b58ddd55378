"""Folders, shards, indexes and the Hub: what is found, what is fetched, and what is refused."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import scalemul as sm
from checkpointing import FP8, INDEX, assert_holds, edit_json, fp8_tensors, weight_in, write
from scalemul._checkpoints.reading import open_checkpoint

WEIGHT, NORM = weight_in("fp8_block", 192, 160), torch.arange(5.0)
TENSORS = fp8_tensors("m", WEIGHT) | {"norm.weight": NORM}
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
COMMIT = "1234abcd" * 5


@pytest.fixture
def folder(tmp_path):
    """m.weight and norm.weight are in the first shard, and the scale in the second."""
    return write(tmp_path / "model", TENSORS, FP8, shards=2)


def assert_loads(name, **options):
    weights = sm.load_weights(name, **options)
    assert list(weights) == ["m.weight", "norm.weight"]
    assert_holds(weights["m.weight"], WEIGHT)
    assert torch.equal(weights["norm.weight"], NORM)


def put(name, file):
    return lambda f: edit_json(f / INDEX, lambda index: index["weight_map"].update({name: file}))


def configure(**keys):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(keys))


def overwrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def add_to_second(name):
    def add(folder):
        save_file({"m.weight_scale_inv": WEIGHT.scale, name: NORM}, folder / SECOND)

    return add


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def only(*names):
    def replace(folder):
        remove(FIRST, SECOND, INDEX)(folder)
        for name in names:
            (save_file if name.endswith(".safetensors") else torch.save)(TENSORS, folder / name)

    return replace


def named_in_the_config(folder):
    only("a.safetensors", "b.safetensors")(folder)
    configure(transformers_weights="b.safetensors")(folder)


def in_a_subfolder(folder):
    (folder / "more").mkdir()
    (folder / SECOND).rename(folder / "more" / SECOND)
    put("m.weight_scale_inv", f"./more/{SECOND}")(folder)


def with_a_shard_named_as_a_whole_model(folder):
    (folder / FIRST).rename(folder / "model.safetensors")
    overwrite(INDEX, lambda raw: raw.replace(FIRST.encode(), b"model.safetensors"))(folder)


def under_a_stale_index(folder):
    remove(FIRST, SECOND)(folder)
    save_file(TENSORS, folder / "model.safetensors")


def as_windows_saves(folder):
    for file in folder.glob("*.json"):
        text = json.dumps(
            json.loads(file.read_text()) | {"note": "é"}, indent=1, ensure_ascii=False
        )
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: None,
        only("model.safetensors"),
        only("consolidated.safetensors", "._consolidated.safetensors", "pytorch_model.bin"),
        lambda folder: save_file({"other": NORM}, folder / "consolidated.safetensors"),
        lambda folder: (folder / INDEX).rename(folder / "other.safetensors.index.json"),
        remove(INDEX),
        named_in_the_config,
        in_a_subfolder,
        with_a_shard_named_as_a_whole_model,
        under_a_stale_index,
        as_windows_saves,
    ],
)
def test_folders_that_load(folder, change):
    change(folder)
    assert_loads(folder)


def test_a_file_or_an_index_by_its_path(folder, monkeypatch):
    assert_loads(folder / INDEX)
    only("a.safetensors", "b.safetensors")(folder)
    monkeypatch.chdir(folder)
    assert_loads("a.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (remove(SECOND), f"{SECOND} is missing; .*{INDEX} puts m.weight_scale_inv in it"),
        (remove(SECOND, INDEX), f"{SECOND} is missing; .* is one of 2"),
        (overwrite(FIRST, lambda raw: raw[:-1]), f"{FIRST} is cut off"),
        (overwrite(FIRST, lambda raw: raw[:40]), f"{FIRST} is cut off"),
        (overwrite(FIRST, lambda raw: b""), f"{FIRST} is cut off"),
        (overwrite(FIRST, lambda raw: raw + b"\0"), f"{FIRST} is cut off, damaged"),
        (
            overwrite(FIRST, lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
            "LFS pointer",
        ),
        (overwrite(INDEX, lambda raw: raw[:-9]), f"{INDEX} cannot be read"),
        (overwrite(INDEX, lambda raw: b"{}"), f"{INDEX}: weight_map is missing"),
        (overwrite(INDEX, lambda raw: b'{"weight_map": []}'), "weight_map is .* an object"),
        (overwrite("config.json", lambda raw: b""), "config.json cannot be read"),
        (overwrite("config.json", lambda raw: b"[1]"), r"config.json holds \[1\]"),
        (put("m.weight", 1), "weight_map.m.weight is 1; expected a string"),
        (put("m.weight", "a.bin"), 'm.weight is "a.bin"; expected weights in safetensors'),
        (put("m.weight", SECOND), f"{FIRST}: m.weight is in this file; expected it in {SECOND}"),
        (put("absent", FIRST), f"{FIRST}: absent is missing"),
        (add_to_second("norm.weight"), f"{SECOND}: norm.weight is also in {FIRST}"),
        (add_to_second("extra"), f"{SECOND}: extra is not in {INDEX}"),
        (configure(transformers_weights="a.bin"), 'transformers_weights is "a.bin"'),
        (configure(transformers_weights="../a.safetensors"), "transformers_weights .* inside"),
        (configure(transformers_weights="a.safetensors"), "a.safetensors is missing"),
        (only("pytorch_model.bin"), "has no model.safetensors, only pytorch_model.bin"),
        (only(), "has no model.safetensors; expected"),
        (only("a.safetensors", "b.safetensors"), "has a.safetensors and b.safetensors but no"),
        (lambda folder: save_file({}, folder / "model.safetensors"), "has no tensors"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_folders_that_are_refused(folder, change, message):
    change(folder)
    with pytest.raises(sm.CheckpointError, match=message) as caught:
        open_checkpoint(folder)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("start", ["../model/", "a/../../model/", "{}/", "..\\model\\", "C:"])
def test_a_shard_path_that_leaves_the_folder(folder, start):
    put("m.weight_scale_inv", start.format(folder) + SECOND)(folder)
    with pytest.raises(
        sm.CheckpointError, match=f"{INDEX}: weight_map.m.weight_scale_inv .*inside"
    ):
        open_checkpoint(folder)


def test_a_file_that_changes_after_it_is_opened(folder):
    checkpoint = open_checkpoint(folder)
    kept = checkpoint.read("norm.weight")
    overwrite(FIRST, lambda raw: bytes(len(raw) + 8))(folder)
    assert torch.equal(kept, NORM)
    with pytest.raises(sm.CheckpointError, match=f"{FIRST}: norm.weight is in a file that changed"):
        checkpoint.read("norm.weight")
    remove(FIRST)(folder)
    with pytest.raises(sm.CheckpointError, match=f"{FIRST}: norm.weight cannot be read"):
        checkpoint.read("norm.weight")


def test_dense_tensors_of_every_kind_are_those_that_safetensors_reads(tmp_path):
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64)
    tensors = {f"t.{9 + i}": (torch.rand(7) * 9).to(dtype) for i, dtype in enumerate(dtypes)}
    tensors |= {"u.empty": torch.ones(0, 3), "u.scalar": torch.tensor(torch.inf)}
    with torch.device("meta"):  # as while a model is built
        weights = sm.load_weights(write(tmp_path, tensors))
    assert list(weights) == list(tensors)
    torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in weights.values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_what_is_asked_for_is_read_and_nothing_stays_open(tmp_path):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    stack = torch.rand(64, 128, 128)
    write(tmp_path, {f"t.{i}": NORM for i in range(20)} | {"stack": stack}, shards=20)
    checkpoint = open_checkpoint(tmp_path)
    if os.access("/proc/self/io", os.R_OK):
        before = bytes_read()
        assert torch.equal(checkpoint.read("stack", index=40), stack[40])
        assert bytes_read() - before < stack.nbytes / 4
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert str(tmp_path) not in " ".join([*held, Path("/proc/self/maps").read_text()])


@pytest.fixture
def fetched(folder, tmp_path, monkeypatch):
    """Stands in for the Hub, which serves `folder`. It lists what has been downloaded."""
    snapshot = tmp_path / COMMIT
    snapshot.mkdir()

    def download(name, *, allow_patterns, ignore_patterns, revision, token, **_):
        assert (name, token) == ("org/model", "key")
        assert revision == (COMMIT if any(snapshot.iterdir()) else "v2")
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (snapshot / file).parent.mkdir(exist_ok=True)
            shutil.copy(folder / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    (folder / "original").mkdir()
    for name in ("model.safetensors", "config.json", "tokenizer.model", "consolidated.00.pth"):
        (folder / "original" / name).touch()
    for name in ("tokenizer.json", "LICENSE", "pytorch_model.bin", "modeling.py"):
        (folder / name).touch()
    return lambda: {str(f.relative_to(snapshot)) for f in snapshot.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    ("change", "weights"),
    [
        (lambda folder: (folder / "consolidated.safetensors").touch(), {INDEX, FIRST, SECOND}),
        (only("model.safetensors", "consolidated.safetensors"), {"model.safetensors"}),
        (only("consolidated.safetensors"), {"consolidated.safetensors"}),
        (named_in_the_config, {"b.safetensors"}),
    ],
)
def test_only_what_is_needed_is_downloaded(folder, fetched, change, weights):
    change(folder)
    assert_loads("org/model", revision="v2", token="key")
    assert fetched() == {"config.json", "tokenizer.json", "LICENSE", *weights}


def test_a_scheme_is_refused_before_its_weights_are_downloaded(folder, fetched):
    configure(quantization_config={"quant_method": "gptq"})(folder)
    with pytest.raises(sm.CheckpointError, match="GPTQ"):
        sm.load_weights("org/model", revision="v2", token="key")
    assert fetched() == {"config.json", "tokenizer.json", "LICENSE", INDEX}


def test_offline_with_a_cache_that_lacks_only_what_is_optional(folder, monkeypatch):
    def download(name, *, allow_patterns, **_):
        if "vocab.json" not in allow_patterns:
            return str(folder)
        error = FileNotFoundError("The cached snapshot is incomplete")
        error.snapshot_path = str(folder)  # as huggingface_hub 2 raises it
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_loads("org/model", local_files_only=True)


def test_offline_from_a_cache_of_links(folder, tmp_path):
    repository = tmp_path / "cache" / "models--org--model"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    (repository / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(repository / "blobs" / str(number))
    options = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    assert_loads("org/model", **options)
    with pytest.raises(sm.CheckpointError, match="cannot load org/absent"):
        sm.load_weights("org/absent", **options)
