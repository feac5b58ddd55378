"""How selection uses a stored table. The fixture's configurations are real; its times are not."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import scalemul as sm
from damaging import damaged_bytes, damaged_json, with_value
from scalemul._selection import tuned_table
from scalemul._selection.tuned_table import Timing

FIXTURE = Path(__file__).parent / "fixtures" / "tuned_table_v1.json"
H100 = sm.Target("sm_90", card="NVIDIA H100 80GB HBM3")
TOKENS = (1, 16, 512)


def explain(m, **changes):
    call = {"target": H100, "a": "bf16", "b": "fp8_block", "n": 4096, "k": 4096}
    return sm.explain("matmul", m=m, **call | changes)


def choice(m, **changes):
    found = explain(m, **changes)
    return found.kernel, found.config, found.tuned


def heuristic(m, **changes):
    return choice(m, target="sm_90", **changes)


@pytest.fixture
def install(tuned_folder):
    def install(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tuned_folder / "NVIDIA-H100-80GB-HBM3-132.json").write_bytes(data)
        tuned_table.forget_tables()

    install(FIXTURE.read_bytes())
    return install


@pytest.fixture
def stored():
    return json.loads(FIXTURE.read_text())


def test_version_1_opens_whole_and_changes_the_plans(install, stored):
    for m, entry in zip(TOKENS, stored["entries"], strict=True):
        for timing in entry["timings"]:
            _, config, is_tuned = choice(m, kernel=timing["kernel"])
            assert is_tuned
            stored_config = timing["config"]
            if "tile" in stored_config:  # fields that the table lacks keep their defaults
                tile = stored_config["tile"] | {"short_stages": False}
                stored_config = stored_config | {"tile": tile, "teams": 1}
            assert dataclasses.asdict(config).items() >= stored_config.items()
        assert choice(m) == choice(m, kernel=entry["timings"][0]["kernel"])
        assert choice(m)[:2] != heuristic(m)[:2]


def test_writing_gives_version_1(install, stored):
    assert json.loads(tuned_table.write(H100, tuned_table.read(H100)).read_text()) == stored


def test_explain_gives_the_measurements(install):
    found = explain(16)
    assert found.rejected["cuda_decode"] == "could run, but measured 10.0 µs against 9.0"
    assert re.search("cuda_tiled +chosen by the tuned table", str(found))


def test_a_fresh_process_uses_the_table(install):
    code = f"""import scalemul as sm
card = sm.Target("sm_90", card={H100.card!r})
found = sm.explain("matmul", target=card, a="bf16", b="fp8_block", m=16, n=4096, k=4096)
print(found.kernel, found.tuned)"""
    environment = os.environ | {"PYTHONPATH": str(Path(sm.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["cuda_tiled", "True"]


def test_nearby_token_counts_share_an_entry(install):
    tuned = [m for m in range(1, 600) if explain(m).tuned]
    assert tuned == [*range(1, 17), *range(497, 513)]


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 4224},
        {"k": 4224},
        {"a": "fp16"},
        {"b": "e5m2[128x128]"},
        {"out_dtype": torch.float32},
        {"layout": "input_gradient"},
    ],
)
def test_an_untuned_problem_keeps_the_heuristics(install, changes):
    assert choice(16, **changes) == heuristic(16, **changes)


def test_another_card_has_another_table(install):
    for other in (sm.Target("sm_90", card="NVIDIA H200"), dataclasses.replace(H100, processors=60)):
        assert not explain(16, target=other).tuned


def test_the_stored_order_holds_against_a_slightly_faster_rival(install, stored):
    stored["entries"][2]["timings"][1]["us"] = 29.9
    install(stored)
    assert explain(512).kernel == "cuda_tiled"


@pytest.mark.parametrize("fields", [{"splits": 5}, {"tile": {"tokens": 7}}, {"unknown": 1}])
def test_a_config_that_the_kernel_does_not_offer_never_runs(install, stored, fields):
    stored["entries"][2]["timings"][0]["config"] |= fields
    install(stored)
    assert choice(512) == heuristic(512)


def test_a_config_still_matches_once_a_release_adds_fields(install, stored):
    before, config = choice(512), stored["entries"][2]["timings"][0]["config"]
    del config["streamed"], config["tile"]["rows"]
    install(stored)
    _, after, is_tuned = choice(512)
    assert is_tuned
    assert (after.tile.tokens, after.sharers) == (before[1].tile.tokens, before[1].sharers)


def test_a_kernel_that_is_gone_is_passed_over(install, stored):
    before = choice(16)
    stored["entries"][1]["timings"].insert(0, {"kernel": "gone", "config": None, "us": 1})
    install(stored)
    assert choice(16) == before


def register(**fields):
    signatures = [sm.format_signature(a="bf16", b="fp8_block")]
    spec = sm.KernelSpec(name="new", op="matmul", signatures=signatures, build=print, **fields)
    return sm.register_kernel(spec)


def test_a_newer_plugin_still_wins(install, scratch_registry):
    register()
    assert choice(16) == ("new", None, False)


@pytest.mark.parametrize("config", [{"a": 1}, (1, 2), torch.float16, {(1, 2): 3}, None])
def test_a_plugins_config_comes_back_as_it_was(tuned_folder, scratch_registry, config):
    register(configure=lambda problem: {"a": 1, "b": 2}, candidates=lambda problem: [0, config])
    timing = Timing("new", tuned_table.stored_form(config), 1.0)
    tuned_table.write(H100, {tuned_table.key_of(explain(16).problem): [timing]})
    assert choice(16) == ("new", config, True)


def assert_ignored_with_one_warning(message):
    with pytest.warns(RuntimeWarning, match=r"HBM3-132\.json.*" + message) as caught:
        assert [choice(m) for m in TOKENS] == [heuristic(m) for m in TOKENS]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], 2, "version is 2; expected 1. Upgrade"),
        (["version"], True, "version is True"),
        (["card", "name"], "NVIDIA H200", "measured on .*H200"),
        (["card", "processors"], 114, "measured on .*114"),
        (["entries"], None, "no list of entries"),
        (["entries", 1, "m"], "16", "entry 2 is damaged"),
        (["entries", 1, "timings", 0, "kernel"], "triton", "entry 2 is damaged"),
        *(
            (["entries", 1, "timings", 0, "us"], us, "entry 2 is damaged")
            for us in (-1, "9", float("nan"), 10**400)
        ),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_unsound_table_is_ignored(install, path, value, message):
    install(with_value(FIXTURE.read_bytes(), path, value))
    assert_ignored_with_one_warning(message)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"\xff\x00\x80", b"[" * 100_000, FIXTURE.read_bytes()[:-40]], ids=len
)
def test_a_damaged_file_is_ignored(install, data):
    install(data)
    assert_ignored_with_one_warning("cannot be used")


def test_the_limits_on_size_and_nesting(install, tuned_folder):
    install(b"[" * 65 + b"]" * 65)
    assert_ignored_with_one_warning("nests over 64 deep")
    os.truncate(next(tuned_folder.iterdir()), 1 << 36)
    tuned_table.forget_tables()
    assert_ignored_with_one_warning("over 64 MiB")


@settings(max_examples=300)
@given(damaged_json(FIXTURE.read_bytes()) | damaged_bytes(FIXTURE.read_bytes()))
def test_any_damage_gives_a_warning_at_most_and_an_offered_config(install, data):
    install(data)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for m in TOKENS:
            problem = explain(m).problem
            plan = sm.select_kernel(
                "matmul", target=H100, a="bf16", b="fp8_block", m=m, n=4096, k=4096
            )
            assert plan.config in [plan.spec.configure(problem), *plan.spec.candidates(problem)]
    assert ["HBM3-132.json" in str(warning.message) for warning in caught] in ([], [True])


def test_a_failed_write_leaves_the_old_table_and_nothing_else(install, tuned_folder):
    full = mock.patch("os.fsync", side_effect=OSError("No space left on device"))
    with full, pytest.raises(sm.ScalemulError, match=r"cannot write .*No space"):
        tuned_table.write(H100, {})
    assert [path.read_bytes() for path in tuned_folder.iterdir()] == [FIXTURE.read_bytes()]
