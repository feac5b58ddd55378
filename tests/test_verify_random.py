"""`scalemul verify --random` passes sound kernels, catches planted faults, and repeats itself."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from configured import H100
from scalemul._cli import main
from scalemul._kernels.quantize import reference as reference_quantizer
from scalemul._ops import attention_eager, quantize_eager
from scalemul._selection import registry
from scalemul._selection.plan import plan_for
from scalemul._tools.verify.claims import OPS, QUANTIZE
from scalemul._tools.verify.fuzz import checks, run
from scalemul._tools.verify.fuzz.problems import FAMILIES, op_of, problem_at
from scalemul._tools.verify.suites import SUITES

pytestmark = pytest.mark.usefixtures("scratch_registry")


@pytest.fixture
def verify(capsys):
    def report_of(*options):
        code = main(["verify", "--device", "cpu", "--json", *map(str, options)])
        report = json.loads(capsys.readouterr().out)
        assert code == bool(report["faults"])
        return report

    return report_of


def some_of(op, count):
    indices = [index for index in range(count * len(FAMILIES)) if op_of(index) == op][:count]
    return [word for index in indices for word in ("--problem", index)]


def plant(fault, configs=("whole",)):
    """A kernel for every product, which runs `fault(out, config)` on the right result."""
    (reference,) = (spec for spec in registry.kernels_for("matmul") if spec.name == "reference")

    def build(problem, config, device):
        multiply = reference.build(problem, reference.configure(problem), device)
        return lambda a, b, bias, out: (multiply(a, b, bias, out), fault(out, config))

    sm.register_kernel(
        sm.KernelSpec(
            name="planted",
            op="matmul",
            signatures=reference.signatures,
            configure=lambda problem: configs[0],
            candidates=lambda problem: configs,
            build=build,
            _reads_tiles=True,
        )
    )


def test_a_problem_of_each_family_passes(verify):
    report = verify("--random", len(FAMILIES), "--seed", 1)
    assert (report["failures"], report["passed"]) == ([], len(FAMILIES))
    assert {kernel["op"] for kernel in report["kernels"]} == set(OPS)
    assert sum(kernel["problems"] for kernel in report["kernels"]) == len(FAMILIES)


def _spoil_odd_tails(out, config):
    if len(out) % 2:
        out[-1, -1] += 1 + out[-1, -1].abs()


def _write_past_the_end(out, config):
    end = sum((size - 1) * step for size, step in zip(out.shape, out.stride(), strict=True))
    out.as_strided((1,), (1,), out.storage_offset() + end + 1).zero_()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(_spoil_odd_tails, r"1 of \d+ values are wrong"), (_write_past_the_end, "1 values outside")],
)
def test_a_planted_fault_is_caught_and_fails_again_alone(verify, fault, reason):
    plant(fault)
    failures = verify("--seed", 5, *some_of("matmul", 8))["failures"]
    assert failures
    assert all(re.search(reason, each["reason"]) for each in failures)
    assert {each["kernel"] for each in failures} == {"planted"}
    assert verify("--seed", 5, "--problem", failures[-1]["problem"])["failures"] == failures[-1:]


def test_a_fault_in_a_configuration_that_selection_never_picks_is_caught(verify):
    plant(lambda out, config: config == "other" and out.zero_(), ("own", "other"))
    before = registry.kernel_names()
    report = verify(*some_of("matmul", 8))
    assert report["failures"]
    assert all(each["reason"].startswith("other: ") for each in report["failures"])
    assert [kernel["configs"] for kernel in report["kernels"]] == [2]
    assert registry.kernel_names() == before


def test_a_fault_between_the_public_call_and_its_kernel_is_caught(verify, monkeypatch):
    def with_q_negated(op, operands, *rest, sound=attention_eager.run):
        return sound(op, operands._replace(q=-operands.q), *rest)

    monkeypatch.setattr(attention_eager, "run", with_q_negated)
    assert "other bits" in verify(*some_of("attention", 2))["failures"][0]["reason"]


def _shrink_a_scale(q):
    q.scale[..., -1, -1] /= 1.5


def _write_before_the_codes(q):
    if q.data.storage_offset():
        q.data.as_strided((1,), (1,), q.data.storage_offset() - 1).view(torch.uint8).zero_()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(_shrink_a_scale, "values are wrong"), (_write_before_the_codes, "1 values outside")],
)
def test_a_fault_that_the_cpus_quantizer_shares_is_caught(verify, monkeypatch, fault, reason):
    def launch(recipe, t, given, results, *rest, sound=reference_quantizer.launch):
        sound(recipe, t, given, results, *rest)
        fault(results[0])

    monkeypatch.setattr(reference_quantizer, "launch", launch)
    monkeypatch.setattr(quantize_eager, "_calls", {})
    assert reason in verify(*some_of(QUANTIZE, 1))["failures"][0]["reason"]


def test_a_broken_device_is_blamed_on_one_problem(verify, monkeypatch):
    calls = []
    plant(lambda out, config: calls.append(out.zero_()))
    monkeypatch.setattr(checks, "lasting_fault", lambda device: "illegal access" * bool(calls))
    report = verify(*some_of("matmul", 3))
    assert [each["problem"] for each in report["failures"]] == [0]
    assert report["unchecked"] == [1, 2]
    assert "problem 0 left the device unusable" in report["faults"]


def test_new_processes_take_the_families_that_a_broken_one_leaves(verify, monkeypatch):
    calls, pools = [], []

    def new_pool(*arguments):
        pools.append(len(calls))
        return ThreadPoolExecutor(1)

    def break_the_first(out, config):
        calls.append(out if calls else out.zero_())

    plant(break_the_first)
    monkeypatch.setattr(checks, "lasting_fault", lambda device: calls and len(pools) == 1)
    monkeypatch.setattr(run, "ProcessPoolExecutor", new_pool)
    monkeypatch.setattr(run, "most_processes", lambda device: 2)
    monkeypatch.setattr(run, "PROBLEMS_FOR_A_PROCESS", 1)
    report = verify(*some_of("matmul", 3), "--problem", len(FAMILIES))
    assert (report["passed"], report["unchecked"], len(pools)) == (2, [len(FAMILIES)], 2)


@pytest.mark.exhaustive
def test_processes_give_the_same_report(verify, monkeypatch):
    options = "--random", 2 * len(FAMILIES), "--op", "route", "--op", "rope"
    monkeypatch.setattr(run, "most_processes", lambda device: 1)
    alone = verify(*options)
    monkeypatch.setattr(run, "most_processes", lambda device: 2)
    monkeypatch.setattr(run, "PROBLEMS_FOR_A_PROCESS", 1)
    assert verify(*options) == alone


def test_the_text_gives_the_options_that_repeat_a_failure(capsys):
    plant(lambda out, config: out.zero_())
    assert main(["verify", "--device", "cpu", "--seed", "7", "--problem", "123"]) == 1
    text = capsys.readouterr().out
    assert "--seed 7 --problem 123: planted, whole: " in text
    assert re.search(r"matmul +planted +1 +1 ", text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seed 1", "--seed is given alone"),
        ("--random 5 --kernel triton", "--kernel is given for random problems"),
        ("--random 5 --op nothing", "op is 'nothing'"),
        ("--random 1 --op rope", "nothing was checked"),
        ("--random 10000001", "expected at most 10000000"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    assert main(["verify", "--device", "cpu", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_problem_depends_only_on_its_seed_and_number():
    assert problem_at(3, 4321, True) == problem_at(3, 4321, True)
    assert len({problem_at(seed, index, True) for seed in (3, 4) for index in (21, 121)}) == 4


def test_what_only_a_gpu_gets_can_be_drawn():
    pairs = ([problem_at(0, index, on_gpu) for on_gpu in (False, True)] for index in range(500))
    wild = [gpus for cpus, gpus in pairs if gpus != cpus]
    assert {"grouped_linear", "moe"} <= {problem.op for problem in wild}
    for op, formats, case in wild:
        SUITES[op].trial(formats, case, True)


def test_on_an_h100_most_problems_reach_every_tuned_kernel():
    problems = [problem_at(0, index, True) for index in range(5 * len(FAMILIES))]
    reached = Counter(
        (op, plan_for(SUITES[op].problem(formats, case, H100, None), None).kernel)
        for op, formats, case in problems
        if op != QUANTIZE
    )
    tuned = {spec._key for spec in registry.all_kernels() if spec.name.startswith("cuda_")}
    assert tuned <= set(reached)
    assert sum(reached[key] for key in tuned) > 0.75 * len(problems)
