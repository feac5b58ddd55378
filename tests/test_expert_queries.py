"""The queries, their commands, traits, plugins and overrides, for the expert ops."""

import copy
import json
import pickle
import re

import pytest
import torch

import scalemul as sm
from scalemul._cli import main
from scalemul._ops.queries import QUERIES
from scalemul._ops.query import Query
from scalemul._selection.problem import OP_ROLES, Layout, Problem
from scalemul._targets.table import GPUS

E, M, N, K = 3, 10, 128, 256
PRODUCTS = ["grouped_linear", "grouped_linear_k", "moe"]
EIGHT_BIT = [
    f"{element}_{scales}"
    for element in ("fp8", "int8")
    for scales in ("tensor", "row", "group", "block")
]
MICROSCALED = ["mxfp8", "mxfp4", "nvfp4"]
DOCUMENTED = [
    *((dense, b) for dense in ("bf16", "fp16") for b in (dense, *EIGHT_BIT, *MICROSCALED)),
    *((a, b) for a in EIGHT_BIT for b in EIGHT_BIT if a[:3] == b[:3]),
    *((a, b) for a in MICROSCALED for b in MICROSCALED),
    ("fp32", "fp32"),
    ("fp32", "fp8_block"),
]


def held(format, *shape, across=False):
    """`across` gives one that is contiguous along its rows."""
    t = torch.randn(shape).bfloat16()
    if across:
        t = t.mT.contiguous()
        return t.mT if format == "bf16" else sm.quantize(t, format, dim=-2).T
    return t if format == "bf16" else sm.quantize(t, format)


def layer(a="bf16", b="fp8_block", experts=E):
    return {"a": held(a, M, K), "b": held(b, experts, 2 * N, K), "down": held(b, experts, K, N)}


def register(op, launch=print, name="mine", b="fp8_block", **fields):
    signatures = sm.format_signatures(a="bf16", b=b)
    sm.register_kernel(name=name, op=op, signatures=signatures, **fields)(launch)


@pytest.fixture
def run(capsys):
    def output_of(line, code=0):
        assert main(line.split()) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return output_of


@pytest.mark.parametrize("op", PRODUCTS)
@pytest.mark.parametrize("target", [*GPUS, "cpu"])
def test_every_documented_pair_resolves_on_every_target(target, op):
    for a, b in DOCUMENTED:
        for m in (2, 4096):
            support = sm.supports(op, target=target, a=a, b=b, m=m)
            assert support, (a, b, m, support)
            assert (support.kernel == "reference") == (target == "cpu"), (a, b, m, support)


@pytest.mark.parametrize("target", [*GPUS, "cpu"])
def test_routing_resolves_on_every_target(target):
    deepseek = {"experts": 256, "top_k": 8, "scoring": "sigmoid", "groups": 8, "top_groups": 4}
    for a in ("bf16", "fp16", "fp32"):
        for rule in ({}, deepseek):
            kernel = sm.supports("route", target=target, a=a, **rule).kernel
            assert kernel == ("reference" if target == "cpu" else "triton")


@pytest.mark.parametrize("op", ["grouped_linear", "moe"])
@pytest.mark.parametrize("m", [1, 4096])
def test_grouped_mxfp8_is_native_on_sm_120(op, m):
    call = {"a": "mxfp8", "b": "mxfp8", "m": m, "n": 2048, "k": 2048, "experts": 32}
    assert sm.supports(op, target="sm_120", **call).native
    assert sm.explain(op, target="sm_120", **call).instruction.scale == "e8m0"
    assert not sm.supports(op, target="sm_90", **call).native


@pytest.mark.parametrize("experts", [1, E])
@pytest.mark.parametrize(
    ("a", "b"),
    [("bf16", "bf16"), ("bf16", "nvfp4"), ("fp8_group", "fp8_block"), ("mxfp4", "mxfp4")],
)
def test_formats_and_sizes_describe_the_problem_of_whole_operands(a, b, experts):
    described = {"a": a, "b": b, "m": M, "n": N, "k": K, "experts": experts}
    ids = torch.zeros(M, 4, dtype=torch.int32)
    choice = {"activation": "geglu", "out_dtype": torch.float16}
    calls = [
        ("grouped_linear", {}, {"a": held(a, M, K), "b": held(b, experts, N, K)}),
        ("moe", {"top_k": 4} | choice, layer(a, b, experts) | {"ids": ids} | choice),
    ]
    if b == "bf16":
        x, w = held(a, M, K), held(b, experts, N, K, across=True)
        calls.append(("grouped_linear", {"layout": "input_gradient"}, {"a": x, "b": w}))
        x, w = held(a, M, K, across=True), held(b, N, K, across=True)
        calls.append(("grouped_linear_k", {}, {"a": x, "b": w, "experts": experts}))
    for op, options, operands in calls:
        real = sm.select_kernel(op, target="sm_90", **operands)
        assert sm.select_kernel(op, target="sm_90", **described, **options) == real


def test_logits_and_their_description_give_one_problem():
    rule = {"target": "sm_90", "top_k": 3, "scoring": "sigmoid", "groups": 4, "top_groups": 2}
    real = sm.select_kernel("route", a=torch.randn(2, 5, 16), **rule)
    assert sm.select_kernel("route", a="fp32", m=10, experts=16, **rule) == real


@pytest.mark.parametrize("act", [None, "fp8_tensor", "mxfp8"])
def test_a_query_has_the_problem_that_the_call_gets(scratch_registry, act):
    seen = []

    def build(problem, config, device):
        seen.append(problem)
        return lambda *operands: None

    signatures = sm.format_signatures(a=["bf16", "fp8_row", "mxfp8"], b="fp8_block")
    sm.register_kernel(sm.KernelSpec(name="spy", op="moe", signatures=signatures, build=build))
    x, w_gate_up, w_down = (operands := layer()).values()
    routing = {"weights": torch.ones(M, 2).half(), "ids": torch.zeros(M, 2, dtype=torch.int64)}
    call = routing | {"activation": "clamped_swiglu", "limit": 5, "local_experts": range(3, 6)}
    call |= {"down_bias": torch.ones(E, K), "act": act}
    sm.moe(x, w_gate_up, w_down, **call)
    assert seen == [sm.select_kernel("moe", **operands, **call).problem]


def test_explain_names_each_weight_that_is_copied():
    call = {"a": "bf16", "b": "mxfp4", "m": 512, "n": N, "k": K, "layout": "prepared"}
    answer = sm.explain("moe", target="gfx950", **call)
    assert answer.restored == ("b", "down")
    assert str(answer).endswith(
        "triton cannot read down as it is prepared, so each call copies down"
    )


LAYER = layer()
SIZES = {"a": "bf16", "b": "fp8_block", "m": M, "n": N, "k": K}
OFFSETS = torch.tensor([4, 4, 9], dtype=torch.int32)
GROUPED = {"a": LAYER["a"], "b": LAYER["b"]}


@pytest.mark.parametrize(
    ("op", "call", "message"),
    [
        ("matmul", SIZES | {"top_k": 2}, "top_k is given for matmul; expected it only for moe or"),
        ("grouped_linear", SIZES | {"experts": 0}, "experts is 0; expected a size"),
        ("grouped_linear", SIZES | {"m": 2**31}, "m is 2147483648; expected at most"),
        ("grouped_linear", SIZES | {"layout": "preshuffled"}, "layout is 'preshuffled'"),
        ("grouped_linear", SIZES | {"offsets": OFFSETS}, "offsets is given beside formats"),
        ("grouped_linear", GROUPED | {"b": held("bf16", N, K)}, r"expected \[E, N, K\]"),
        ("grouped_linear", GROUPED | {"offsets": OFFSETS, "experts": E}, "beside offsets"),
        ("grouped_linear", GROUPED | {"a": held("bf16", 0, K)}, "m is 0"),
        ("moe", SIZES | {"activation": "relu"}, "activation is 'relu'; expected one of swiglu"),
        ("moe", SIZES | {"m": 2**30}, r"m \* top_k is 2147483648"),
        ("moe", SIZES | {"b": "mxfp4", "n": 33}, "w_down"),
        ("moe", GROUPED, "down is missing"),
        ("moe", LAYER | {"experts": E}, "experts is given beside the operands"),
        ("moe", LAYER | {"ids": [0]}, "ids is a list"),
        ("moe", LAYER | {"down": "fp8_block"}, "w_down is a str"),
        ("route", {"a": "bf16", "b": "bf16", "m": 1}, r"expected \['a'\] for route"),
        ("route", {"a": "bf16", "m": 1, "act": "auto"}, "act is given for route"),
        ("route", {"a": "bf16", "m": 1, "top_k": 9}, "top_k is 9; expected an int from 1 to 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_is_named(op, call, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.explain(op, **call)


WIDE = held("bf16", E, K, 2 * N + 4)


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize(
    ("traits", "down", "reason"),
    [
        ({"contiguous_rows": True}, WIDE[..., : 2 * N : 2], "down has a stride of 2"),
        ({"alignment": 16}, WIDE[..., :N], "down's rows are 8-byte aligned"),
        (
            {"alignment": 16},
            WIDE.as_strided((E, K, N), (K * N + 2, N, 1)),
            "down's rows are 4-byte",
        ),
    ],
    ids=["stride", "rows", "experts"],
)
def test_traits_hold_for_the_second_weight(traits, down, reason):
    register("moe", b="bf16", traits=traits)
    call = layer(b="bf16")
    assert sm.explain("moe", **call).kernel == "mine"
    assert sm.explain("moe", **call | {"down": down}).rejected["mine"].startswith(reason)


def test_a_layer_sums_over_both_of_its_sizes(scratch_registry, run):
    register("moe", traits={"k_multiple": 96})
    call = {"target": "cpu", "a": "bf16", "b": "fp8_block", "kernel": "mine", "k": 192}
    assert sm.supports("moe", n=96, **call)
    assert sm.supports("moe", n=128, **call).reason.startswith("mine: N is 128, and it needs")
    assert run("kernels --op moe --target cpu").startswith("mine: moe")


def test_a_registered_product_serves_its_own_op_and_no_layer(scratch_registry):
    calls = []

    def launch(a, b, offsets, bias, out):
        calls.append((a.shape, b.shape, offsets.tolist(), bias.shape))
        out.fill_(7)

    register("grouped_linear", launch)
    register("matmul")  # ops may share a name
    x, w, down = LAYER.values()
    assert (sm.grouped_linear(x, w, OFFSETS, torch.ones(E, 2 * N)) == 7).all()
    sm.moe(x, w, down, torch.ones(M, 1), torch.zeros(M, 1, dtype=torch.int32))
    assert calls == [(x.shape, w.shape, [4, 4, 9], (E, 2 * N))]
    with pytest.raises(sm.ScalemulError, match="'mine' is already registered"):
        register("grouped_linear")
    with pytest.raises(sm.FormatError, match=r"expected \['a'\] for route"):
        register("route")


def test_an_override_that_the_op_lacks_is_a_refusal(monkeypatch):
    lack = "is 'torch_mm', which grouped_linear lacks; expected one of .*triton.*, reference"
    with sm.kernel_override("torch_mm"):
        with pytest.raises(sm.NoKernelFoundError, match=f"kernel_override {lack}"):
            sm.grouped_linear(*GROUPED.values(), OFFSETS)
        assert re.search(lack, sm.supports("grouped_linear", **GROUPED).reason)
    monkeypatch.setenv("SCALEMUL_KERNEL", "reference")
    assert {sm.supports(op, target="sm_90", **SIZES).kernel for op in PRODUCTS} == {"reference"}
    with pytest.raises(sm.NoKernelFoundError, match="kernel is 'fast'; expected"):
        sm.supports("moe", kernel="fast", **SIZES)


@pytest.mark.parametrize("op", [op for op in QUERIES if op != "matmul"])
def test_warmup_and_tune_refuse_them(op, tmp_path, tuned_folder, run):
    (shapes := tmp_path / "shapes.csv").write_text(f"op,m,n,k\n{op},1,128,128\n")
    message = f"op is '{op}'; expected matmul, the only op"
    for problems in (shapes, [{"op": op} | SIZES]):
        with pytest.raises(sm.FormatError, match=message):
            sm.warmup(problems, device="cpu")
    assert message in run(f"tune --device cpu --shapes-file {shapes}", code=1)


def test_capture_leaves_them_out(tmp_path, monkeypatch, scratch_registry):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(path := tmp_path / "captured.csv"))
    x, w, down = LAYER.values()
    sm.grouped_linear(x, w, OFFSETS)
    sm.moe(x, w, down, *sm.route(torch.randn(M, E), 2))
    sm.linear(x, x)
    assert [row.split(",")[1] for row in path.read_text().splitlines()] == ["op", "matmul"]


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx950"])
@pytest.mark.parametrize(("m", "act"), [(1, None), (64, None), (4096, "fp8_group")])
@pytest.mark.parametrize("op", PRODUCTS)
def test_an_explanation_is_a_plain_value(op, target, m, act):
    call = {"target": target, "a": "bf16", "b": "fp8_block", "n": N, "k": K, "act": act}
    answer = sm.explain(op, m=m, **call)
    for twin in (pickle.loads(pickle.dumps(answer)), copy.deepcopy(answer)):
        assert twin == answer
        assert (str(twin), hash(twin.config)) == (str(answer), hash(answer.config))


def test_the_explain_command(run):
    options = "--target gfx950 -m 16 -k 2048 -n 768 --experts 128 --top-k 8 --activation geglu"
    assert run(f"explain moe {options}").startswith(
        "moe(a=bf16, b=fp8_block), M=16, top 8 of 128 experts, hidden 2048, intermediate 768"
    )
    answer = run(f"explain moe {options} --act fp8_group --json")
    assert answer.keys() >= run("explain --json").keys()
    asked = {"experts": 128, "top_k": 8, "activation": "geglu", "act": "e4m3[1x128]"}
    assert answer.items() >= (asked | {"kernel": "triton", "layout": "forward"}).items()
    assert answer["config"].keys() == {"first", "second"}
    assert (
        answer["config"]["first"].keys() == run("explain --target gfx950 --json")["config"].keys()
    )
    assert run("explain grouped_linear_k --b bf16 --json")["layout"] == "weight_gradient"
    answer = run("explain route --target sm_80 --experts 64 --json")
    assert (answer["signature"], answer["kernel"]) == ({"a": "bf16"}, "triton")
    assert "n is given for route" in run("explain route -n 64", code=1)


def test_the_support_command_shows_the_ops_that_have_the_kernel_and_the_roles(run):
    def ops(options):
        records = run(f"support --target sm_90 {options} --json")
        return list(dict.fromkeys(record["op"] for record in records))

    assert ops("--a bf16") == ["matmul", *PRODUCTS, "route", "merge_attention"]
    assert ops("--b mxfp4") == ["matmul", *PRODUCTS]
    assert ops("--kernel torch_mm") == ["matmul"]
    assert "which route lacks" in run("support --op route --kernel torch_mm", code=1)
    assert "--b is given for route" in run("support --op route --b bf16", code=1)
    table = run("support --op grouped_linear --target gfx942 --b int8_row")
    assert "| forward, input_gradient | triton, native | triton, native |" in table


def test_the_summary_shows_a_registered_kernel(run, scratch_registry):
    register("moe", b="e5m2[64x64]")
    summary = run("support --target cpu --kernel mine")
    assert summary.startswith("## moe on cpu")
    assert re.search(r"e5m2\[64x64\] .*\| mine, emulated", run("support --target cpu"))


def test_the_kernels_command_lists_each_op_s_own(run):
    listed = re.findall(r"^(\w+): (\w+),", run("kernels --target cpu --format fp16"), re.MULTILINE)
    own = {"matmul": ["torch_mm"], "attention": ["torch_sdpa"]}
    assert listed == [(name, op) for op in QUERIES for name in (*own.get(op, ()), "reference")]
    triton, _ = run("kernels --op route --target gfx942 --json")["kernels"]
    assert triton["summary"] == ["a: bf16, fp16, fp32"]
    assert triton["signatures"][0] == {"a": "bf16"}
    assert run("kernels --op route --format mxfp4").startswith("No kernel passes")


def test_an_op_joins_by_its_roles_and_its_query(run, scratch_registry, monkeypatch):
    def described(target, *, q, kv, m=None):
        signature, whole = sm.format_signature(q=q, kv=kv), Layout((64, 1))
        return Problem("attend", signature, target, m, 64, 64, whole, whole, whole, torch.float32)

    monkeypatch.setitem(OP_ROLES, "attend", ("q", "kv"))
    monkeypatch.setitem(QUERIES, "attend", Query(described, described, takes_act=False))
    signatures = sm.format_signatures(q="bf16", kv=["bf16", "fp8_row"])
    sm.register_kernel(name="mine", op="attend", signatures=signatures, traits={"max_m": 8})(print)
    assert sm.supports("attend", target="sm_90", q="bf16", kv="fp8_row").native
    assert "takes   q: bf16; kv: bf16, e4m3[row]" in run("kernels --op attend --target sm_90")
    assert "| bf16, fp8_row | sm_90   | mine, native | no (1) " in run(
        "support --op attend --target sm_90"
    )
