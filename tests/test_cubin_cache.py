"""The disk cache of compiled kernels, which NVRTC fills without a GPU."""

import pytest

from fresh_process import compiles_and_digest, decode_source, fill_cache, output_of, start

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("SCALEMUL_CACHE_DIR", str(folder))
    return folder


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_two_processes_fill_one_cache_and_a_third_compiles_nothing(cache):
    racers = [start(fill_cache), start(fill_cache)]
    counts, digests = zip(*map(output_of, racers), strict=True)
    assert "1" in counts
    assert len(files_in(cache)) == 1
    count, digest = compiles_and_digest(decode_source())
    assert count == 0
    assert digest in digests


def test_a_damaged_file_is_compiled_again_and_replaced(cache):
    source = decode_source()
    assert compiles_and_digest(source)[0] == 1
    (path,) = files_in(cache)
    whole = path.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    for damaged in (whole[: len(whole) // 2], b"", flipped):
        path.write_bytes(damaged)
        assert compiles_and_digest(source)[0] == 1
        assert compiles_and_digest(source)[0] == 0
        assert files_in(cache) == [path]


def test_a_cache_that_cannot_be_written_only_costs_a_compile(cache):
    cache.write_text("a file, where the folder would be")
    assert compiles_and_digest(decode_source())[0] == 1
    assert files_in(cache.parent) == [cache]


def test_a_user_with_no_home_can_still_compile(monkeypatch, tmp_path):
    for name in ("SCALEMUL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert compiles_and_digest(decode_source())[0] == 1
    assert not list(tmp_path.iterdir())
