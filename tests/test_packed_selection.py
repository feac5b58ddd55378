"""Prepared and swizzled operands in selection, `explain`, shapes files and `tune`."""

import itertools
import json
import pickle

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_microscaled, make_tensor, make_weight, values_of
from scalemul._cli import main
from scalemul._qtensor.repacked import prepared
from scalemul._selection import capture, tuned_table
from scalemul._selection.layout_names import LAYOUTS, described_problem, layout_name
from scalemul._selection.shapes_file import read_shapes
from scalemul._selection.tuned_table import Timing
from scalemul._tools.tune import sources
from scalemul._tools.tune.jobs import jobs_for
from scalemul._tools.tune.workload import Workload

pytestmark = pytest.mark.usefixtures("scratch_registry", "tuned_folder")

CPU = sm.Target("cpu")
M, N, K = 4, 48, 64
CALL = {"target": CPU, "a": "bf16", "b": "mxfp4", "m": M, "n": N, "k": K}


def swizzled(q):
    return q.with_scale_layout("swizzled")


def register(name, reads=(), a="bf16", b="mxfp4", **fields):
    """Returns the layouts of the problems that it is built for, and of the weights it meets."""
    seen = {"built": [], "run": set()}

    def launch(a, b, bias, out):
        seen["run"].add(b._packing)
        a = a if isinstance(a, torch.Tensor) else a._standard()
        out.copy_(values_of(a) @ values_of(b._standard()).T)

    def build(problem, config, device):
        seen["built"].append(layout_name(problem))
        return launch

    if reads:
        fields["_reads_packing"] = lambda problem, role: getattr(problem, role).packing in reads
    signatures = sm.format_signatures(a=a, b=b)
    sm.register_kernel(
        sm.KernelSpec(name=name, op="matmul", signatures=signatures, build=build, **fields)
    )
    return seen


@pytest.fixture
def captured(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(tmp_path / "run.csv"))
    monkeypatch.setattr(capture, "_files", {})
    return tmp_path / "run.csv"


@pytest.fixture
def run(capsys):
    def json_of(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return json_of


@pytest.mark.parametrize(
    ("b", "pack"), [("fp8_block", prepared), ("nvfp4", prepared), ("mxfp8", swizzled)]
)
def test_a_plugin_never_meets_a_packed_operand(b, pack):
    problems = []
    seen = register("plain", b=b, rejects=problems.append, configure=problems.append)
    x, w = make_tensor((M, K)), make_weight(N, K) if b == "fp8_block" else make_microscaled(N, K, b)
    assert_product(sm.linear(x, pack(w)), x, w)
    assert seen == {"built": ["forward"], "run": {"standard"}}
    assert set(problems) == {sm.select_kernel("matmul", a=x, b=w.T).problem}


@pytest.mark.parametrize(("layout", "copied"), [("prepared", "b"), ("swizzled", "b's scales")])
def test_explain_says_what_each_call_restores(run, layout, copied):
    assert sm.select_kernel("matmul", layout=layout, **CALL).restored == ("b",)
    assert sm.supports("matmul", layout=layout, **CALL).kernel == "reference"
    answer = sm.explain("matmul", layout=layout, **CALL)
    assert (answer.restored, answer.problem.b.packing) == (("b",), layout)
    assert str(answer).splitlines()[-1] == (
        f"reference cannot read b as it is {layout}, so each call copies {copied}"
    )
    line = f"explain --target cpu --b mxfp4 --layout {layout}"
    assert run(line).items() >= {"layout": layout, "restored": ["b"]}.items()
    register("reader", [layout])
    assert run(line).items() >= {"kernel": "reader", "restored": []}.items()
    assert "copies" not in str(sm.explain("matmul", layout=layout, **CALL))


def test_each_other_kernel_is_asked_about_the_layout_that_the_caller_holds():
    register("first")
    register("reader", ["prepared"], rejects=lambda problem: f"b is {problem.b.packing}")
    assert sm.explain("matmul", layout="prepared", **CALL).rejected["reader"] == "b is prepared"


def test_a_kernel_does_not_yield_to_one_that_needs_a_copy():
    register("reader", ["prepared"], _yields_to=lambda problem: "plain")
    register("plain")
    assert sm.select_kernel("matmul", **CALL).kernel == "plain"
    answer = sm.explain("matmul", layout="prepared", **CALL)
    assert answer.kernel == "reader"
    assert answer.rejected["plain"] == "could run, but only on a copy of b"


@pytest.mark.parametrize("b", ["mxfp8", "mxfp4"])
def test_a_layouts_name_describes_the_operands_that_have_it(b):
    x, w = make_microscaled(M, K, "mxfp8"), make_microscaled(N, K, b)
    x_turned, w_turned = (q._with_parts(q.data.T.contiguous().T, q.scale) for q in (x, w))
    for name, left, right in (
        ("swizzled", swizzled(x), swizzled(w)),
        ("swizzled_a", swizzled(x), w),
        ("swizzled_b", x, swizzled(w)),
        ("prepared", x, prepared(w)),
        ("prepared+swizzled", swizzled(x), prepared(w)),
        ("input_gradient+swizzled_b", x, swizzled(w_turned)),
        ("weight_gradient+swizzled", swizzled(x_turned), swizzled(w_turned)),
    ):
        problem = sm.explain("matmul", a=left, b=right.T).problem
        assert layout_name(problem) == name
        assert described_problem("matmul", layout=name, **CALL | {"a": "mxfp8", "b": b}) == problem
    assert (
        layout_name(sm.explain("matmul", a=make_tensor((M, N)), b=prepared(w)).problem) == "other"
    )
    assert layout_name(sm.explain("matmul", a=prepared(w), b=x.T).problem) == "other"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "prepared", "k": 48}, "b is mxfp4 with N = 48 and K = 48; .* multiple of 32"),
        ({"layout": "prepared", "b": "bf16"}, "b is bf16 .*; expected a quantized weight"),
        ({"layout": "prepared", "b": "e2m1[32x1:e8m0]"}, "blocks along K"),
        ({"layout": "swizzled", "b": "fp8_block"}, "expected MX or NVFP4.* for a or b"),
        ({"layout": "swizzled_a"}, "a=bf16, b=mxfp4; expected MX or NVFP4.* for a in"),
        ({"layout": "prepared+swizzled"}, "not prepared"),
        ({"layout": "forward+prepared"}, r"expected one of forward, .* input_gradient\+swizzled"),
        ({"layout": "forward+"}, "expected one of forward"),
        ({"k": 63}, "b has 63 values along its blocks; expected an even number"),
    ],
    ids=str,
)
def test_a_layout_that_the_operands_cannot_have_is_refused(changes, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.explain("matmul", **CALL | changes)


def test_each_layout_has_an_entry_of_its_own_in_a_tuned_table():
    register("first")
    register("second")
    problem = described_problem("matmul", layout="prepared", **CALL)
    timings = [Timing("second", None, 1.0), Timing("first", None, 2.0)]
    tuned_table.write(CPU, {tuned_table.key_of(problem): timings})
    answer = sm.explain("matmul", layout="prepared", **CALL)
    assert (answer.kernel, answer.tuned, answer.restored) == ("second", True, ("b",))
    assert answer.rejected["first"] == "could run, but measured 2.0 µs against 1.0"
    for layout in ("forward", "swizzled"):
        assert sm.select_kernel("matmul", layout=layout, **CALL).kernel == "first"


def test_a_forward_entry_serves_a_prepared_weight_with_no_entry():
    register("reader", ["prepared"], configure=lambda _: "own", candidates=lambda _: ["other"])
    register("plain")
    forward, packed = (
        tuned_table.key_of(described_problem("matmul", layout=layout, **CALL))
        for layout in ("forward", "prepared")
    )

    def chosen(table):
        tuned_table.write(CPU, table)
        answer = sm.explain("matmul", layout="prepared", **CALL)
        return answer.kernel, answer.config, answer.tuned

    table = {forward: [Timing("plain", None, 1.0), Timing("reader", "other", 2.0)]}
    assert chosen(table) == ("reader", "other", True)
    assert chosen(table | {packed: [Timing("reader", "own", 1.0)]}) == ("reader", "own", True)
    assert chosen({forward: [Timing("reader", "withdrawn", 1.0)]}) == ("reader", "own", False)


def test_a_forward_row_also_warms_the_prepared_kernel(tmp_path):
    seen = register("reader", ["prepared"])
    (path := tmp_path / "shapes.csv").write_text("m,n,k,b\n4,48,64,mxfp4\n4,49,64,mxfp4\n")
    assert [plan.problem.n for plan in sm.warmup(path, device="cpu")] == [48, 49]
    assert sorted(seen["built"]) == ["forward", "forward", "prepared"]


@pytest.mark.parametrize(
    ("target", "named", "is_timed"),
    [("sm_90", [], False), ("sm_90", ["triton", "triton_scaled"], True), ("sm_100", [], True)],
)
def test_an_emulated_instruction_is_tuned_only_by_name(target, named, is_timed):
    problem = sm.explain("matmul", **CALL | {"target": target, "a": "mxfp4"}).problem
    (job,) = jobs_for([problem], named)
    timed = [plan.kernel for plan in job.plans]
    assert "triton" in timed
    assert ("triton_scaled" in timed) == is_timed


def test_an_explanation_from_an_earlier_release_prints():
    answer = sm.explain("matmul", **CALL)
    text = str(answer)
    del vars(answer)["restored"]
    assert str(pickle.loads(pickle.dumps(answer))) == text


def test_supports_takes_activations_with_two_tokens_in_a_byte():
    assert sm.supports("matmul", target=CPU, a="e2m1[32x1:e8m0]", b="mxfp4").kernel == "reference"


def test_a_captured_layout_is_warmed_and_tuned_as_it_ran(captured, run):
    x, w = make_tensor((M, K)), make_microscaled(N, K, "mxfp4")
    for weight in (prepared(w), swizzled(w)):
        sm.linear(x, weight)
    assert captured.read_text().splitlines()[1:] == [
        f"1,matmul,bf16,e2m1[1x32:e8m0],4,48,64,bf16,none,{layout}"
        for layout in ("prepared", "swizzled")
    ]
    reader, plain = register("reader", ["prepared", "swizzled"]), register("plain")
    sm.warmup(captured, device="cpu")
    assert sorted(reader["built"]) == ["prepared", "swizzled"]
    problems = run(f"tune --device cpu --shapes-file {captured}")["problems"]
    assert [(each["status"], each["faults"]) for each in problems] == [("tuned", [])] * 2
    assert (reader["run"], plain["run"]) == ({"prepared", "swizzled"}, {"standard"})
    assert sm.select_kernel("matmul", a=x, b=prepared(w).T).tuned
    assert not sm.select_kernel("matmul", a=x, b=w.T).tuned


def test_tune_makes_operands_like_those_of_each_row(tmp_path):
    pairs = "mxfp8,mxfp4", "nvfp4,nvfp4", "bf16,e2m1[16x1:e4m3]"
    layouts = *LAYOUTS, "swizzled", "weight_gradient+swizzled_b"
    rows = [f"6,48,64,{pair},{layout}" for pair, layout in itertools.product(pairs, layouts)]
    rows += ["6,48,64,bf16,fp8_group,prepared", "6,48,64,mxfp8,nvfp4,prepared+swizzled"]
    (tmp_path / "shapes.csv").write_text("\n".join(["m,n,k,a,b,layout", *rows]))
    for problem in read_shapes(tmp_path / "shapes.csv", CPU):

        def launch(a, b, bias, out, problem=problem):
            assert sm.explain("matmul", a=a, b=b.T, out=out).problem == problem
            sm.linear(a, b, out=out)

        Workload(problem, torch.device("cpu")).check_call(launch)


def test_a_model_is_tuned_as_its_layers_would_hold_their_weights(run, monkeypatch):
    layers = [sources._Layer(n, K, prepares=True) for n in (N, N + 1)]
    monkeypatch.setattr(sources, "_layers_of_model", lambda name: layers)

    def layouts(options):
        line = f"tune --device cpu --format mxfp4 --tokens 4 --dry-run {options}"
        return [problem["layout"] for problem in run(line)["problems"]]

    assert layouts("--model any") == ["forward", "forward"]
    register("reader", ["prepared"])
    assert layouts("--model any") == ["prepared", "forward"]
    assert layouts("--model any --layout forward") == ["forward", "forward"]
    assert layouts("--shape 48x64") == ["forward"]
    assert layouts("--shape 48x64 --layout prepared") == ["prepared"]
    monkeypatch.setenv("SCALEMUL_PREPARE", "0")
    assert layouts("--model any") == ["forward", "forward"]


@pytest.mark.gpu
def test_a_prepared_weight_is_tuned_on_a_gpu(run):
    if not sm.supports("matmul", a="bf16", b="nvfp4", kernel="cuda_decode"):
        pytest.skip("needs an NVIDIA card")
    line = "tune --shape 2048x1024 --tokens 4 --format nvfp4 --layout prepared --kernel cuda_decode"
    (problem,) = run(line)["problems"]
    assert (problem["layout"], problem["status"], problem["faults"]) == ("prepared", "tuned", [])
