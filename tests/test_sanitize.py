"""The cases of sanitize.py reach every CUDA kernel, and pass without a sanitizer."""

from importlib import resources

import pytest
import torch

import sanitize
from configured import H100
from launches import recorded_builds
from scalemul._kernels.cuda.tile_launch import Tiling
from scalemul._selection.plan import launch_of, plan_for
from scalemul._tools.verify import guarded
from scalemul._tools.verify.suites import SUITES


@pytest.fixture(scope="module")
def launches():
    with recorded_builds(H100) as found:
        for run in sanitize.RUNS:
            problem = SUITES[run.op].problem(run.signature, run.case, H100, None)
            with run.registered() as kernel:
                launch_of(plan_for(problem, kernel), found.device)
    return found.cuda


def test_every_cuda_file_has_a_case(launches):
    folder = resources.files("scalemul._kernels.cuda") / "csrc"
    files = {file.name for file in folder.iterdir() if file.name.endswith(".cu")}
    assert {f"{each.source.name}.cu" for each in launches} == files


@pytest.mark.parametrize("name", ["tiled", "tiled8"])
def test_rings_wrap_and_blocks_take_further_tiles(launches, name):
    own = [(each, Tiling(*each.arguments[1])) for each in launches if each.source.name == name]
    assert any(tiling.splits > 1 and tiling.split_blocks > tiling.stages for _, tiling in own)
    for sharers in (1, 2):
        assert any(
            tiling.sharers == sharers
            and (rounds := tiling.token_tiles * tiling.row_groups // each.grid[0]) > 1
            and rounds * tiling.split_blocks > tiling.stages
            for each, tiling in own
        )


@pytest.mark.usefixtures("scratch_registry")
def test_the_shards_hold_every_case_and_pass(device, capsys, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the cases are for sm_90")
    monkeypatch.setattr(guarded, "GUARD", 0)
    codes = [sanitize.main(["--device", device, "--shard", f"{at}/2"]) for at in range(2)]
    output = capsys.readouterr().out
    assert codes == [0, 0], output
    assert output.count("\npassed ") == len(set(map(str, sanitize.RUNS))) == len(sanitize.RUNS)
