"""`scalemul explain`, `support` and `kernels` answer for cards that the machine lacks."""

import json
import re
from pathlib import Path

import pytest

import scalemul as sm
from scalemul._cli import main

SUPPORT_PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TARGETS = "sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120 sm_121 gfx942 gfx950"
KERNELS = ["cuda_decode", "cuda_tiled", "torch_mm", "triton", "reference"]


@pytest.fixture
def run(capsys):
    def output_of(line, code=0):
        assert main(line.split()) == code
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return output_of


def rows_of(table):
    lines = re.findall(r"^\| (.*) \|$", table, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines[2:]]


def test_the_support_page_is_the_commands_output(run):
    _, tables = SUPPORT_PAGE.read_text().split("\n## ", 1)
    assert f"## {tables}" == run(f"support --target {TARGETS}"), "regenerate it, as the page says"


def test_support_gives_a_reason_for_every_no(run):
    table = run("support --target sm_120 --cuda 12.6 --kernel cuda_decode")
    assert [row[2:] for row in rows_of(table)] == [
        ["forward", "no (1)", "no (2)"],
        ["not forward", "no (3)", "no (2)"],
    ]
    assert table.splitlines()[-3:] == [
        "1. cuda_decode: needs CUDA 12.8 or later, not 12.6",
        "2. cuda_decode: M is 4096, and it takes at most 16",
        "3. cuda_decode: b has a stride of 4096 along its rows, and it needs 1",
    ]


def test_without_triton_the_table_shows_the_slow_path(run):
    rows = rows_of(run("support --target gfx950 --triton 0"))
    assert {row[-1] for row in rows} == {"torch_mm, native", "reference, emulated"}


def test_support_as_json_has_each_signature_and_layout(run):
    records = run("support --target gfx942 --op matmul --json")
    assert len(records) == (3 + 3 * 4 * 25) * 3
    scaled = [record for record in records if "[" in record["signature"]["b"]]
    for record in scaled:
        is_native = "fnuz" in record["signature"]["b"]
        answer = {"supported": True, "kernel": "triton", "native": is_native, "reason": None}
        assert record["few_tokens"] == {"m": 1} | answer
        assert record["many_tokens"] == {"m": 4096} | answer
    assert len(scaled) == 900


def test_explain_prints_the_choice_and_each_other_kernels_reason(run):
    heading, chosen, *others = run("explain --target sm_120 -m 64 -n 7168 -k 2048").splitlines()
    assert heading == "matmul(a=bf16, b=fp8_block), M=64 N=7168 K=2048, on sm_120"
    assert re.fullmatch(r"  triton +chosen: tiles of .*; mma 16x8x16 bf16 x bf16", chosen)
    assert dict(line.split(maxsplit=1) for line in others) == {
        "cuda_decode": "M is 64, and it takes at most 16",
        "cuda_tiled": "needs wgmma, which sm_120 lacks",
        "torch_mm": "does not take a=bf16, b=fp8_block",
        "reference": "could run, but triton ranks higher",
    }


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


def test_explain_exits_with_1_and_gives_the_reasons_if_no_kernel_takes_the_call(run):
    line = "explain --target sm_80 --instruction wgmma"
    assert "  triton: wgmma needs sm_90, not sm_80\n" in run(line, code=1)
    answer = run(f"{line} --json", code=1)
    assert (answer["kernel"], list(answer["rejected"])) == (None, KERNELS)


def test_explain_says_when_a_named_card_has_no_tuned_table(capsys, tuned_folder):
    assert main(["explain", "--target", "sm_90", "--card", "NVIDIA H100 PCIe"]) == 0
    assert f"no tuned table at {tuned_folder}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ("--op matmul", KERNELS),
        ("--format fp8_block", ["cuda_decode", "cuda_tiled", "triton", "reference"]),
        ("--format e5m2[64x64]", ["triton", "reference"]),
        ("--dtype float32", ["torch_mm", "triton", "reference"]),
        ("--dtype float8_e4m3fnuz --target sm_80", ["cuda_decode", "triton", "reference"]),
        ("--target gfx942", ["torch_mm", "triton", "reference"]),
        ("--target sm_75 --format bf16", ["torch_mm", "reference"]),
        ("--target cpu --format fp8_block", ["reference"]),
        ("--format e5m2[64x64] --dtype float8_e4m3fn", []),
    ],
)
def test_kernels_filters(run, filters, names):
    assert [kernel["name"] for kernel in run(f"kernels {filters} --json")["kernels"]] == names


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
        ("explain --layout", "forward input_gradient weight_gradient"),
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
