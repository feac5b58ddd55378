"""`scalemul explain`, `support` and `kernels` answer for cards that the machine lacks."""

import json
import re
from pathlib import Path

import pytest

import scalemul as sm
from scalemul._cli import main
from scalemul._selection import registry

SUPPORT_PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TARGETS = "sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120 sm_121 gfx942 gfx950"
_SPECS = sorted(registry._state.kernels.values(), key=lambda spec: -spec.priority)
KERNELS = [spec.name for spec in _SPECS if spec.op == "matmul"]
TRITON = ["triton", "triton_dequant"]


@pytest.fixture
def run(capsys):
    def output_of(line, code=0):
        assert main(line.split()) == code
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return output_of


def rows_of(table):
    lines = re.findall(r"^\| (?!a +\||-)(.*) \|$", table, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def test_the_support_page_is_the_commands_output(run):
    _, tables = SUPPORT_PAGE.read_text().split("\n## ", 1)
    assert f"## {tables}" == run(f"support --target {TARGETS}"), "regenerate it, as the page says"


def test_support_gives_a_reason_for_every_no(run):
    table = run(
        "support --op matmul --target sm_120 --cuda 12.6 --kernel cuda_decode --a bf16 fp16"
    )
    assert [row[3:] for row in rows_of(table)] == [
        ["forward", "no (1)", "no (2)"],
        ["not forward", "no (3)", "no (2)"],
    ]
    assert table.splitlines()[-3:] == [
        "1. cuda_decode: needs CUDA 12.8 or later, not 12.6",
        "2. cuda_decode: M is 4096, and it takes at most 16",
        "3. cuda_decode: b has a stride of 4096 along its rows, and it needs 1",
    ]


def test_without_triton_the_table_shows_the_slow_path(run):
    rows = rows_of(run("support --op matmul --target gfx950 --triton 0"))
    rows = [row for row in rows if " x " not in row[2]]
    assert {row[-1] for row in rows} == {"torch_mm, native", "reference, emulated"}


def test_support_as_json_has_each_weight_format_and_layout(run):
    records = run("support --target gfx942 --op matmul --json")
    formats = [record["signature"] for record in records]
    assert formats.count({"a": "int8[row]", "b": "int8[row]"}) == 3
    weight_only = [
        record
        for record, each in zip(records, formats, strict=True)
        if "[" in each["b"] and "[" not in each["a"]
    ]
    for record in weight_only:
        is_native = record["signature"]["b"].startswith(("e4m3fnuz", "e5m2fnuz", "int8"))
        runs_across_k = record["signature"]["b"].endswith(("x1]", "[column]"))  # with FP32 scales
        kernel = "triton_dequant" if runs_across_k else "triton"
        answer = {"supported": True, "kernel": kernel, "native": is_native, "reason": None}
        assert record["few_tokens"] == {"m": 1} | answer
        assert record["many_tokens"] == {"m": 4096} | answer
    assert len(weight_only) == 3 * 5 * 39 * 3 + 3 * 8 * 3


def test_support_answers_for_named_formats_in_each_cards_own_e4m3(run):
    table = run("support --op matmul --target gfx942 --a fp8_group int8[32x64] --b fp8_row")
    assert [row[:4] for row in rows_of(table)] == [
        ["e4m3fnuz", "e4m3fnuz", "group x row", "any"],
        ["int8", "e4m3fnuz", "32x64 x row", "any"],
    ]


def test_support_answers_for_microscaled_formats_beside_any_other(run):
    table = run("support --op matmul --target sm_80 --a e2m1[32x1:e8m0] fp8_row --b nvfp4")
    assert [row[:4] for row in rows_of(table)] == [
        ["e4m3", "nvfp4", "row", "any"],
        ["e2m1[32x1:e8m0]", "nvfp4", "", "any"],
    ]


@pytest.mark.parametrize("sides", [(64,), (1, 16, 32, 64, 256)])
def test_support_shows_a_kernel_that_takes_none_of_the_usual_formats(run, scratch_registry, sides):
    formats = [f"e5m2[{rows}x{columns}]" for rows in sides for columns in sides]
    signatures = sm.format_signatures(a=formats, b=formats)
    sm.register_kernel(name="odd", op="matmul", signatures=signatures)(print)
    (row,) = [row for row in rows_of(run("support --target cpu")) if row[-1] == "odd, emulated"]
    assert row[:2] == ["e5m2", "e5m2"]
    assert len(row[2].split(", ")) == len(formats)


def test_explain_prints_the_choice_and_each_other_kernels_reason(run):
    heading, chosen, *others = run("explain --target sm_120 -m 64 -n 7168 -k 2048").splitlines()
    assert heading == "matmul(a=bf16, b=fp8_block), M=64 N=7168 K=2048, on sm_120"
    assert re.fullmatch(r"  triton +chosen: tiles of .*; mma 16x8x16 bf16 x bf16", chosen)
    reasons = dict(line.split(maxsplit=1) for line in others)
    assert {"triton", *reasons} == set(KERNELS)
    assert (
        reasons.items()
        >= {
            "cuda_decode": "M is 64, and it takes at most 16",
            "cuda_tiled": "needs wgmma, which sm_120 lacks",
            "torch_mm": "does not take a=bf16, b=fp8_block",
            "reference": "could run, but triton ranks higher",
        }.items()
    )


@pytest.mark.parametrize(
    ("options", "kernel", "family"),
    [
        ("--target sm_90", "cuda_decode", "mma"),
        ("--target sm_90 -m 64", "cuda_tiled", "wgmma"),
        ("--target sm_90 -m 64 --instruction mma", "triton", "mma"),
        ("--target sm_90 -m 64 --layout input_gradient", "triton", "wgmma"),
        ("--target sm_90 -k 4100", "triton", "mma"),
        ("--target sm_90 --kernel reference", "reference", None),
        ("--target sm_90 --a fp16 --format fp16", "torch_mm", None),
        ("--target sm_100 -m 512", "triton", "tcgen05"),
        ("--target sm_120 --cuda 12.6", "triton", "mma"),
        ("--target gfx942", "triton", "mfma"),
        ("--target gfx1201", "triton", "wmma"),
        ("--target gfx1201 --triton 3.2", "reference", None),
    ],
)
def test_explain_follows_its_options(run, options, kernel, family):
    answer = run(f"explain {options} --json")
    assert (answer["kernel"], (answer["instruction"] or {}).get("family")) == (kernel, family)
    assert list(answer["rejected"]) == [name for name in KERNELS if name != kernel]


def test_explain_as_json_says_what_was_asked(run):
    answer = run("explain --target gfx942 --processors 80 --out-dtype float32 -m 3 --json")
    assert answer["signature"] == {"a": "bf16", "b": "e4m3fnuz[128x128]"}
    assert (answer["target"]["processors"], answer["out_dtype"], answer["m"]) == (80, "float32", 3)


@pytest.mark.parametrize(
    ("options", "a", "act"),
    [
        ("--act fp8_group", "e4m3[1x128]", "e4m3[1x128]"),
        ("--act auto -m 4096", "e4m3[1x128]", "e4m3[1x128]"),
        ("--act auto -m 4096 --b bf16", "bf16", None),
        ("--a int8_row --b int8_row", "int8[row]", None),
    ],
)
def test_explain_with_quantized_activations(run, options, a, act):
    answer = run(f"explain --target sm_90 {options} --json")
    assert (answer["signature"]["a"], answer["act"], answer["out_dtype"]) == (a, act, "bfloat16")
    assert (answer["act_reason"] is not None) == ("auto" in options)


def test_explain_knows_which_kernels_read_a_preshuffled_weight(run, scratch_registry):
    signatures = sm.format_signatures(a="bf16", b="fp8_block")
    sm.register_kernel(name="plain", op="matmul", signatures=signatures)(print)
    answer = run("explain --target cpu --layout preshuffled --json")
    assert answer["rejected"]["plain"] == "does not read a preshuffled weight"


def test_explain_exits_with_1_and_gives_the_reasons_if_no_kernel_takes_the_call(run):
    line = "explain --target sm_80 --instruction wgmma"
    assert "  triton: wgmma needs sm_90, not sm_80\n" in run(line, code=1)
    answer = run(f"{line} --json", code=1)
    assert (answer["kernel"], list(answer["rejected"])) == (None, KERNELS)


@pytest.mark.parametrize(
    ("line", "asked"),
    [
        (
            "attention --q fp16 -m 64 --heads 6 --kv-heads 2 --head-dim 64 --sequences 4",
            {"signature": {"q": "fp16", "kv": "fp16"}, "heads": 6, "kv_heads": 2, "sequences": 4},
        ),
        (
            "paged_attention --kv fp8_row --length 100 --page-size 64 --window 7",
            {"signature": {"q": "bf16", "kv": "e4m3fnuz[row]"}, "n": 128, "window": 7},
        ),
        ("merge_attention --a fp32 --head-dim 7", {"signature": {"a": "fp32"}, "head_dim": 7}),
        (
            "rope --width 32 --style interleaved --inplace",
            {"width": 32, "style": "interleaved", "inplace": True, "page_size": None},
        ),
    ],
)
def test_explain_takes_the_roles_and_sizes_of_attention(run, line, asked):
    answer = run(f"explain {line} --target gfx942 --json")
    assert answer.items() >= asked.items()
    assert answer.keys() >= run("explain --json").keys()


def test_explain_passes_on_the_options_of_attention(run, scratch_registry):
    def rejects(problem):
        return repr((problem.causal, problem.logit_cap, problem.returns_lse, problem.bias_dtype))

    signatures = sm.format_signatures(q="bf16", kv="bf16")
    sm.register_kernel(name="echo", op="attention", signatures=signatures, rejects=rejects)(print)
    assert "(True, None, False, None)" in run("explain attention")
    options = "--no-causal --logit-cap 30 --return-lse --sinks"
    assert "(False, 30.0, True, torch.float32)" in run(f"explain attention {options}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain attention --format fp8_row", "--b is given for attention; expected only q, kv"),
        ("explain --kv fp8_row", "--kv is given for matmul; expected only a, b"),
        ("explain attention --page-size 16", "expected it only for paged_attention or rope"),
        ("explain paged_attention --head-dim 80", "head_dim is 80; expected one of 64"),
        ("support --a bf16 --kv fp8_row", "--kv is given for matmul"),
    ],
)
def test_a_flag_of_another_op_is_refused(capsys, line, message):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


def test_support_gives_keys_the_format_of_their_queries_unless_it_is_named(run):
    def asked(options):
        records = run(f"support --target sm_90 {options} --json")
        return [(each["op"], each["signature"]["q"], each["signature"]["kv"]) for each in records]

    assert asked("--op rope --q bf16 fp16") == [("rope", "bf16", "bf16"), ("rope", "fp16", "fp16")]
    ops = "attention", "paged_attention", "rope"
    assert asked("--kv fp8_row") == [(op, "bf16", "e4m3[row]") for op in ops]


def test_explain_says_when_a_named_card_has_no_tuned_table(capsys, tuned_folder):
    assert main(["explain", "--target", "sm_90", "--card", "NVIDIA H100 PCIe"]) == 0
    assert f"no tuned table at {tuned_folder}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ("", KERNELS),
        ("--format e5m2[64x64]", [*TRITON, "reference"]),
        ("--dtype float32", ["torch_mm", *TRITON, "reference"]),
        ("--dtype int8 --target sm_80", ["cuda_decode", *TRITON, "reference"]),
        ("--target gfx942", ["torch_mm", "torch_scaled_mm", *TRITON, "reference"]),
        ("--target sm_75 --format bf16", ["torch_mm", "reference"]),
        ("--target cpu --format fp8_block", ["reference"]),
        ("--format fp32 --dtype bfloat16", []),
    ],
)
def test_kernels_filters(run, filters, names):
    listing = run(f"kernels --op matmul {filters}")
    assert re.findall(r"^(\w+): matmul", listing, re.MULTILINE) == names


def test_kernels_writes_the_largest_claim_in_a_few_rows_and_as_json_in_full(run):
    (reference,) = run("kernels --op matmul --target cpu --dtype int8 --json")["kernels"]
    dense, scaled = "bf16, fp16, fp32", "e4m3, e5m2, e4m3fnuz, e5m2fnuz, int8 [any]"
    kinds = dense, scaled, "mxfp8, mxfp8_e5m2, mxfp4, nvfp4 [any]"
    assert reference["summary"] == [
        f"a: {a}; b: {'as a' if a == b == dense else b}" for a in kinds for b in kinds
    ]
    assert len(reference["signatures"]) == 3 + 2 * 3 * 203 + 203**2
    assert {"a": "e2m1[16x1:e4m3]", "b": "e4m3[1x32:e8m0]"} in reference["signatures"]
    assert {"a": "int8[row]", "b": "e5m2[1x128]"} in reference["signatures"]


def test_kernels_names_a_microscaled_format_and_the_way_that_its_blocks_run(run, scratch_registry):
    signatures = sm.format_signatures(a="e2m1[16x1:e4m3]", b=["mxfp8", "mxfp4"])
    sm.register_kernel(name="micro", op="matmul", signatures=signatures)(print)
    assert run("kernels --target cpu --format mxfp4").splitlines()[1] == (
        "  takes   a: nvfp4 [across K]; b: mxfp8, mxfp4 [along K]"
    )


def test_kernels_shows_band_formats_and_traits(run, scratch_registry):
    signatures = sm.format_signatures(a=["bf16", "fp16"], b="e5m2[64x64]")
    fields = {"op": "matmul", "signatures": signatures, "traits": {"k_multiple": 96}}
    sm.register_kernel(name="choosy", priority=250, **fields)(print)
    assert run("kernels --target sm_86").splitlines()[:3] == [
        "choosy: matmul, tuned band, priority 250",
        "  takes   a: bf16, fp16; b: e5m2 [64x64]",
        "  traits  k_multiple=96",
    ]


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        *((f"{command} --target", TARGETS) for command in ("explain", "support", "kernels")),
        *((f"{command} --kernel", " ".join(KERNELS)) for command in ("explain", "support")),
        *((line, "matmul") for line in ("explain", "support --op", "kernels --op")),
        *((f"{command} --format", "bf16 fp8_block") for command in ("explain", "kernels")),
        (
            "explain --layout",
            "forward input_gradient weight_gradient preshuffled prepared swizzled",
        ),
        ("explain --act", "auto fp8_group int8_row"),
        ("support --a", "bf16 fp8_group"),
        ("explain --instruction", "tcgen05 wgmma mfma wmma"),
        ("explain --out-dtype", "bfloat16 float32"),
        ("kernels --dtype", "bfloat16 float8_e5m2fnuz"),
        ("support --cuda", "12.9"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(capsys, line, valid):
    assert main([*line.split(), "nope"]) == 1
    out, err = capsys.readouterr()
    assert (out, "'nope'; expected" in err) == ("", True)
    assert [name for name in valid.split() if name not in err] == []
