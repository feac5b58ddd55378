"""`scalemul tune`, on kernels that take whatever time a test gives them."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers

import scalemul as sm
from oracle import assert_product, make_weight, values_of
from preshuffling import preshuffled
from scalemul._cli import main
from scalemul._selection import registry, tuned_table
from scalemul._tiled_qtensor import TiledQTensor
from scalemul._tools.bench import timing
from scalemul._tools.tune import search, workload

pytestmark = pytest.mark.usefixtures("scratch_registry", "tuned_folder")

CPU = sm.Target("cpu")
SHAPE = "--shape 48x64 --tokens 4"


@pytest.fixture
def kernel(monkeypatch):
    """Registers a kernel with the µs of each config. The first config is its own choice."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def register(name, times, after=lambda config, out: None, on_build=str, a="bf16", **fields):
        def build(problem, config, device):
            def launch(a, b, bias, out):
                product = values_of(a) @ values_of(b).T
                out.copy_(product if bias is None else product + bias)
                clock.now += times[config] * 1e-6
                after(config, out)

            on_build(config)
            return launch

        sm.register_kernel(
            sm.KernelSpec(
                name=name,
                op="matmul",
                signatures=[sm.format_signature(a=a, b="fp8_block")],
                build=build,
                configure=lambda problem: next(iter(times)),
                candidates=lambda problem: [*times, *times],
                **fields,
            )
        )
        return times

    return register


@pytest.fixture
def tune(capsys):
    def tune(line, code=0):
        assert main(["tune", "--device", "cpu", *line.split()]) == code
        out, err = capsys.readouterr()
        problems = json.loads(out)["problems"] if "--json" in line else None
        return SimpleNamespace(text=out, error=err.rpartition("error: ")[2], problems=problems)

    return tune


def chosen(m=4, **call):
    found = sm.explain("matmul", target=CPU, a="bf16", b="fp8_block", m=m, n=48, k=64, **call)
    return (found.kernel, found.config) if found.tuned else None


def stored():
    return [[tuple(each) for each in timings] for timings in tuned_table.read(CPU).values()]


def test_the_fastest_is_stored_reported_and_then_runs(kernel, tune, tuned_folder):
    ran = []
    kernel("first", {"a": 30, "b": 20, "c": 25})
    kernel("second", {"d": 40, "e": 10}, after=lambda config, out: ran.append(config))
    assert tune(SHAPE).text.splitlines() == [
        "M=4 N=48 K=64, bf16 x e4m3[128x128]: 3 of first, 2 of second",
        "  default  30.0 µs, first: a",
        "  tuned    10.0 µs, second: e (3.00x as fast)",
        "",
        "Tuned 1 of 1 problem on cpu",
        f"Table: {tuned_folder / 'cpu.json'}",
    ]
    assert stored() == [[("second", "e", 10), ("first", "b", 20)]]
    ran.clear()
    x, w = torch.randn(4, 64).bfloat16(), sm.quantize(torch.randn(48, 64), "fp8_block")
    assert_product(sm.linear(x, w), x, w)
    assert ran == ["e"]


@pytest.mark.parametrize(
    ("own_rival", "other_kernel", "winner"),
    [(98, 98, ("first", "a")), (96, 94, ("first", "b")), (98, 96, ("second", "c"))],
)
def test_only_a_clear_lead_overrules_the_heuristics(kernel, tune, own_rival, other_kernel, winner):
    kernel("first", {"a": 100, "b": own_rival})
    kernel("second", {"c": other_kernel})
    tune(SHAPE)
    assert chosen() == winner
    assert ("second", "c", other_kernel) in stored()[0]


def test_a_lucky_first_pass_does_not_win_and_few_are_timed_again(kernel, tune):
    ran = []

    def slow_down(config, out):
        ran.append(config)
        if ran.count("lucky") == 2:
            times["lucky"] = 99

    times = kernel("first", {"own": 90, "lucky": 1} | {n: 50 + n for n in range(20)}, slow_down)
    tune(SHAPE)
    assert chosen() == ("first", 0)
    assert {config for config in ran if ran.count(config) > 2} == {"own", "lucky", 0, 1, 2}


@pytest.mark.parametrize("from_call", [1, 2, 5])
@pytest.mark.parametrize(
    "spoil", [lambda out: out[1].mul_(1.1), lambda out: out[2].fill_(torch.inf)]
)
def test_a_wrong_candidate_is_never_stored(kernel, tune, spoil, from_call):
    ran = []

    def after(config, out):
        ran.append(config)
        if config == "bad" and ran.count("bad") >= from_call:
            spoil(out)

    kernel("first", {"a": 30, "bad": 1, "c": 20}, after)
    result = tune(SHAPE, code=1)
    assert "first with 'bad' is wrong" in result.error
    assert "wrong    first with bad" in result.text
    assert chosen() == ("first", "c")


def test_a_kernel_that_writes_nothing_does_not_inherit_a_right_answer(kernel, tune):
    kernel("first", {"a": 30})
    signatures = [sm.format_signature(a="bf16", b="fp8_block")]
    sm.register_kernel(name="idle", op="matmul", signatures=signatures)(lambda *operands: None)
    assert "idle with None is wrong" in tune(SHAPE, code=1).error


def test_a_wrong_kernel_that_ranks_first_is_said_to_go_on_running(kernel, tune):
    kernel("first", {"a": 1}, lambda config, out: out.zero_())
    kernel("second", {"a": 30})
    assert "no table stops first from running" in tune(SHAPE, code=1).text
    assert chosen() is None


def test_a_candidate_that_fails_is_reported_and_the_rest_go_on(kernel, tune):
    times = {"unbuilt": 1, "raises": 2, "sound": 30}
    kernel("first", times, lambda c, out: 1 / (c != "raises"), lambda c: 1 / (c != "unbuilt"))
    (problem,) = tune(SHAPE + " --json").problems
    faults = [(fault["config"], fault["status"]) for fault in problem["faults"]]
    assert faults == [("unbuilt", "failed"), ("raises", "failed")]
    assert (problem["tuned"]["us"], problem["gain"], chosen()) == (30, None, ("first", "sound"))


def test_a_kernel_that_stops_working_loses_its_timing(kernel, tune):
    times = kernel("first", {"a": 30})
    tune(SHAPE)
    times["a"] = None
    assert "no candidate works" in tune(SHAPE, code=1).error
    assert stored() == []


def test_candidates_compile_at_the_same_time(kernel, tune, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    together = threading.Barrier(3, timeout=10)
    kernel("first", {"a": 3, "b": 2, "c": 1}, on_build=lambda config: together.wait())
    assert tune(SHAPE + " --json").problems[0]["faults"] == []


def test_no_override_and_no_earlier_table_sways_the_search(kernel, tune, monkeypatch):
    kernel("first", {"a": 30, "b": 20})
    kernel("second", {"c": 10})
    before = tune(SHAPE + " --json").problems
    monkeypatch.setenv("SCALEMUL_KERNEL", "reference")
    assert tune(SHAPE + " --json").problems == before
    with sm.kernel_override("second"):
        assert tune(SHAPE + " --json").problems == before


def test_later_runs_keep_other_entries_and_other_kernels(kernel, tune):
    kernel("first", {"a": 100})
    times = kernel("second", {"b": 200, "c": 150})
    kernel("removed", {"d": 120})
    tune("--shape 48x64 --tokens 4 40")
    del registry._state.kernels["matmul", "removed"]
    for us, winner in ((99, ("first", "a")), (50, ("second", "c"))):
        times["c"] = us
        tune(SHAPE + " --kernel second")
        assert (chosen(4), chosen(40)) == (winner, ("first", "a"))
    assert stored()[0] == [("second", "c", 50), ("first", "a", 100), ("removed", "d", 120)]


def test_what_another_process_stores_meanwhile_is_kept(kernel, tune):
    other = {tuned_table.Key("matmul", *["bf16"] * 3, "forward", 8, 1, 1): []}
    kernel("first", {"a": 30}, on_build=lambda config: tuned_table.write(CPU, other))
    tune(SHAPE)
    assert stored() == [[], [("first", "a", 30)]]


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(KeyboardInterrupt, 130, ""), (torch.OutOfMemoryError, 1, "M=40 N=48 K=64, on cpu gave Out")],
)
def test_a_run_that_is_cut_short_keeps_what_it_finished(kernel, tune, error, code, message):
    def stop(config, out):
        if len(out) == 40:
            raise error

    kernel("first", {"a": 30, "b": 20}, stop)
    result = tune("--shape 48x64 --tokens 4 40 --json", code)
    assert [problem["status"] for problem in result.problems] == ["tuned", "not reached"]
    assert (chosen(4), chosen(40)) == (("first", "b"), None)
    assert message in result.error


def test_a_fault_that_kills_the_device_stops_the_run(kernel, tune, monkeypatch):
    monkeypatch.setattr(search, "_still_works", lambda device: False)
    kernel("first", {"a": 30, "fatal": 1}, lambda config, out: 1 / (config != "fatal"))
    assert "first with 'fatal' left cpu unusable" in tune(SHAPE, code=1).error
    assert stored() == []


@pytest.mark.parametrize("content", ["{", '{"version": 2}', '{"version": 1, "card": "other"}'])
def test_a_table_that_cannot_be_used_is_not_overwritten(kernel, tune, tuned_folder, content):
    built = []
    kernel("first", {"a": 30}, on_build=built.append)
    (tuned_folder / "cpu.json").write_text(content)
    assert "cpu.json cannot be used" in tune(SHAPE, code=1).error
    assert ((tuned_folder / "cpu.json").read_text(), built) == (content, [])


def test_a_folder_that_cannot_be_written_is_refused_first(tune, tuned_folder):
    tuned_folder.rmdir()
    tuned_folder.touch()
    result = tune(SHAPE, code=1)
    assert (result.text, result.error[:15]) == ("", "cannot write in")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to tune; expected --shape, --model or --shapes-file"),
        (f"{SHAPE} --kernel fast", "'fast'; expected one of cuda_decode"),
        (f"{SHAPE} --kernel triton", "triton: needs a GPU"),
        (f"{SHAPE} --format fp7", "format is 'fp7'"),
        (f"{SHAPE} --device tpu", "device is 'tpu'"),
        ("--shape 99999999x99999999", "GB; expected at most"),
        ("--shapes-file absent.csv", "cannot read absent.csv"),
        ("--shapes-file absent.csv --tokens 3", "--tokens is given beside a shapes file"),
        ("--shapes-file absent.csv --act auto", "--act is given beside a shapes file"),
        (f"{SHAPE} --act bf16", "act is 'bf16'; expected None, 'auto' or a format with scales"),
        ("--model ./absent", "is not a folder"),
    ],
)
def test_refusals(tune, tuned_folder, line, message):
    assert message in tune(line, code=1).error
    assert list(tuned_folder.iterdir()) == []


def test_act_tunes_the_product_that_such_a_call_runs(kernel, tune):
    ran = []
    kernel("dense", {"a": 5})
    kernel("quantized", {"b": 30, "c": 10}, lambda config, out: ran.append(config), a="fp8_group")
    heading = tune(f"{SHAPE} --act fp8_group --dtype fp16").text.splitlines()[0]
    assert heading == "M=4 N=48 K=64, e4m3[1x128] x e4m3[128x128], out fp16: 2 of quantized"
    ran.clear()
    sm.linear(torch.randn(4, 64).half(), make_weight(48, 64), act="fp8_group")
    assert (ran, chosen()) == (["c"], None)


def test_a_wrong_candidate_is_caught_with_quantized_activations(kernel, tune):
    kernel("first", {"a": 1}, lambda config, out: out.mul_(1.01), a="int8_row")
    assert "first with 'a' is wrong" in tune(f"{SHAPE} --act int8_row", code=1).error


def test_a_dry_run_lists_one_problem_for_each_entry(kernel, tune, tuned_folder):
    built = []
    kernel("first", {"a": 3, "b": 2}, on_build=built.append, traits={"max_m": 16})
    line = "--shape 48x64 48x64 --tokens 1 5 9 20 30 --dry-run"
    listed = [(each["m"], each["candidates"]) for each in tune(line + " --json").problems]
    assert listed == [(5, {"first": 2}), (9, {"first": 2}), (30, {"reference": 1})]
    text = tune(line + " --kernel first").text
    assert "skipped (first: M is 30, and it takes at most 16)" in text
    assert "Would tune 2 of 3 problems" in text
    assert (built, list(tuned_folder.iterdir())) == ([], [])


def test_a_model_needs_only_its_config(tune, tmp_path):
    transformers.Qwen2Config(
        vocab_size=10**9,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=2,
        num_attention_heads=64,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        dtype="float16",
    ).save_pretrained(tmp_path)
    problems = tune(f"--model {tmp_path} --tokens 1 --dry-run --json").problems
    assert [(each["n"], each["k"], each["a"], each["bias"]) for each in problems] == [
        (8192, 8192, "fp16", "fp16"),
        (1024, 8192, "fp16", "fp16"),
        (28672, 8192, "fp16", "none"),
        (8192, 28672, "fp16", "none"),
    ]
    with_act = tune(f"--model {tmp_path} --tokens 1 --act int8_row --dry-run --json").problems
    assert with_act == [each | {"a": "int8[row]"} for each in problems]


def test_a_models_own_code_is_not_run(tune, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "cannot load" in tune(f"--model {tmp_path}", code=1).error
    assert not (tmp_path / "ran").exists()


def test_captured_calls_are_tuned_on_operands_like_theirs(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(tmp_path / "run.csv"))
    w = sm.quantize(torch.randn(48, 80), sm.TensorFormat("e5m2", sm.ScaleFormat((16, 64))))
    x, dy = torch.randn(6, 80).half(), torch.randn(6, 48).half()
    calls = [
        {"a": x, "b": w.T, "bias": torch.randn(48), "out_dtype": torch.float32},
        {"a": dy, "b": w},
        {"a": dy.T, "b": x},
        {"a": sm.quantize(x, "fp8_group"), "b": w.T},
        {"a": sm.quantize(x, "int8_row"), "b": make_weight(48, 80, block=(None, None)).T},
        {"a": sm.quantize(dy, "fp8_group", dim=-2).T, "b": sm.quantize(x, "fp8_group", dim=-2)},
        {"a": sm.quantize(dy.T.contiguous(), "fp8_tensor"), "b": x},
    ]
    for call in calls:
        sm.matmul(**call)
    tune(f"--shapes-file {tmp_path / 'run.csv'}")
    for call in calls:
        plan, seen = sm.select_kernel("matmul", **call), []
        assert plan.tuned
        with pytest.raises(sm.ScalemulError, match="NaN"):
            workload.Workload(plan.problem, torch.device("cpu")).check_call(
                lambda *operands, seen=seen: seen.extend(operands)
            )
        a, b, bias, out = seen
        assert sm.select_kernel("matmul", a=a, b=b.T, bias=bias, out=out).problem == plan.problem


def test_a_captured_call_on_a_preshuffled_weight_is_tuned_on_one(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(tmp_path / "run.csv"))
    sm.linear(torch.randn(4, 64).bfloat16(), preshuffled(make_weight(48, 64)))
    seen = []

    def launch(a, b, bias, out):
        seen.append(type(b))
        sm.linear(a, b, out=out, kernel="reference")

    fields = {"signatures": sm.format_signatures(a="bf16", b="fp8_block"), "_reads_tiles": True}
    sm.register_kernel(name="tiles", op="matmul", **fields)(launch)
    tune(f"--shapes-file {tmp_path / 'run.csv'}")
    assert set(seen) == {TiledQTensor}
    assert (chosen(layout="preshuffled"), chosen()) == (("tiles", None), None)


@pytest.mark.gpu
def test_quantized_activations_on_a_gpu(capsys):
    line = "tune --shape 2048x1024 --tokens 4 --act fp8_group --kernel cuda_decode --json"
    if torch.version.hip or not sm.supports("matmul", a="fp8_group", b="fp8_block").native:
        pytest.skip("needs an NVIDIA card with FP8")
    assert main(line.split()) == 0
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert (problem["a"], problem["status"], problem["faults"]) == ("e4m3[1x128]", "tuned", [])


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    assert main(["tune", "--shape", "2048x1024", "--tokens", "4", "--json"]) == 0
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert problem["faults"] == []
    assert 0 < problem["tuned"]["us"] <= problem["default"]["us"]
    x = torch.randn(4, 1024, device="cuda").bfloat16()
    w = sm.quantize(torch.randn(2048, 1024, device="cuda"), "fp8_block")
    plan = sm.select_kernel("matmul", a=x, b=w.T)
    assert plan.tuned
    assert tuned_table.stored_form(plan.config) == problem["tuned"]["config"]
    assert_product(sm.linear(x, w), x, w)
