"""Shapes files: reading them however they were saved, and capturing them from a run."""

import multiprocessing
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from damaging import damaged_bytes
from scalemul._selection import capture, registry, shapes_file
from scalemul._selection.layout_names import described_problem, layout_name
from scalemul._selection.shapes_file import read_shapes

FIXTURE = Path(__file__).parent / "fixtures" / "shapes_v1.csv"
H100, CPU = sm.Target("sm_90"), sm.Target("cpu")
PLAIN = "m,n,k\n1,4096,14336\n300,128,576\n"
HEADER = "version,op,a,b,m,n,k,out,bias,layout\n"


def problem(m, n, k, target=H100, **others):
    call = {"a": "bf16", "b": "fp8_block"} | others
    return described_problem("matmul", target, m=m, n=n, k=k, **call)


@pytest.fixture
def read(tmp_path):
    def read(content, target=H100):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(path, target)

    return read


def test_version_1_opens():
    wide = {"out_dtype": torch.float32, "bias_dtype": torch.float16}
    assert read_shapes(FIXTURE, H100) == [
        problem(1, 4096, 4096),
        problem(300, 14336, 2048, a="fp16", b="e5m2[64x128]", layout="input_gradient", **wide),
        problem(1000, 128, 4096, b="bf16", bias_dtype=torch.bfloat16, layout="weight_gradient"),
    ]


def test_only_a_spelled_out_format_is_the_same_on_every_card(read):
    rows = "m,n,k,b\n1,2,3,e4m3[128x128]\n1,2,3,fp8_block"
    found = read(rows, sm.Target("gfx942"))
    assert [each.signature["b"].element for each in found] == ["e4m3", "e4m3fnuz"]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        *(PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",\n", "\n\n,,\n")),
        *(PLAIN.replace(",", delimiter) for delimiter in (";", "\t", " , ", "   ", "|")),
        PLAIN.rstrip(),
        PLAIN + "\ufeff" + PLAIN,
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Shapes as M N K\nof 3 May, 2026\n\n" + PLAIN,
        "Größen\n".encode("cp1252") + PLAIN.encode(),
        '# a 5" card\nm,n,k\n  # 7,7,7\n1,4096,14336\n"# up, gate",,\n300,128,576',
        " K , M ,n\n14336,1,4096\n576,300,128\n",
        '"m","n","k"\n"1", "4096","14336"\n"300","128","576"\n',
        "m,n,k\n1.0,4096.0,14336.000\n300.00,128.0,576.0\n",
        "m;n;k\n1,0;4096,0;14336,00\n300;128;576\n",
        ",m,n,k\n0,1,4096,14336\n1,300,128,576\n",
        'name,m,n,k,a,note\ndown,1,4096,14336,BF16,"two\nlines"\nlayer #2,300,128,576\n',
        'm,n,k,note\n1,4096,14336,"see\n# 12"\n300,128,576,"y"\n',
        "name,m,n,k\n#todo: more\ndown,1,4096,14336\nup,300,128,576\n",
        "m,n,k\n1,4096,14336\nk,n,m\n576,128,300\n",
    ],
)
def test_the_result_is_the_same_however_it_was_saved(read, content):
    assert read(content) == [problem(1, 4096, 14336), problem(300, 128, 576)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('m,n,k\n\n1,"4,096",64', r"line 3: n is '4,096'; expected a whole number"),
        ("m;n;k\r1;64;64\r1;4.096;64", r"line 3: n is '4\.096'"),
        ("m;n;k\n4.000;64;64", r"line 2: m is '4\.000'"),
        ("m,n,k\n1,14,336,64", "line 2: .*'1,14,336,64' has 4 cells.*thousands"),
        ("m,n,k,note\n1,4,096,64", "line 2: k is '096'"),
        *((f"m,n,k\n{m},64,64", f"line 2: m is '{m}'") for m in ("0", "-1", "1.5", "1e3", "1_0")),
        ("m,n,k\n" + "9" * 5000 + ",1,1", "line 2: m is '999"),
        ("m,n,k\n#N/A,64,64", "line 2: m is '#n/a'"),
        ("m,n,k\n1,64", "line 2: k is missing"),
        ("m,n,k,b\n1,2,3,fp7", "line 2: b is 'fp7'.*fp8_block"),
        ("m,n,k,out\n1,2,3,half", "line 2: out is 'half'.*bf16, fp16, fp32"),
        ("m,n,k,bias\n1,2,3,yes", "line 2: bias is 'yes'.*none"),
        ("m,n,k,op\n1,2,3,conv", "line 2: op is 'conv'.*matmul"),
        ("m,n,k,layout\n1,24,32,preshuffled", "line 2: .*N = 24.*multiples of 16"),
        ("m,n,k,layout\n1,2,3,TN", "line 2: layout is 'tn'.*input_gradient"),
        ("m,n,k,dtype\n1,2,3,fp16", "line 2: .*column 'dtype'; expected some of version, op, a"),
        ("m,n,k" + ",note" * 62 + "\n1,2,3", "line 2: its header has 65 columns"),
        ("m,n,k,n\n1,2,3,4", "'n' twice"),
        ("version,m,n,k,experts\n2,1,2,3,8", "line 2: version is 2; expected 1. Upgrade"),
        (HEADER + "1,matmul,bf16,bf16,1,4096,40", "line 2: .* has 7 cells"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6', "line 2: a quote is never closed"),
        ('m,n,k,note\n1,2,3,"12\n4,5,6,x\n7,8,9,3" y', "line 2: a quote runs on"),
        ("name,m,n,k\n#1 qkv,1,2,3\nup,4,5,6", "line 2: '#1 qkv' may start a comment or be a name"),
        ("m,n,k\n1,2," + "x" * 200_000, "line 2: field larger"),
        ("title\n1.0,2.0,3.0\nm,n,k\n4,5,6", "line 2: found '1.0,2.0,3.0'; expected a header"),
        ("\nm,n\n1,2", "line 2: found 'm,n'"),
        ("m,n,k\n", "has no row"),
        ("", "is empty"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08", "is binary"),
        ("m,n,k\n" + "1,2,3\n" * shapes_file.MAX_LINES, "over 100000 lines"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_what_is_unclear_is_refused(read, content, message):
    with pytest.raises(sm.FormatError, match=r"shapes\.csv.*" + message):
        read(content)


def test_what_is_no_shapes_file_is_refused(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(1 << 30)
    for name, message in {"absent": "cannot read", ".": "cannot read", "large": "16 MiB"}.items():
        with pytest.raises(sm.FormatError, match=message):
            read_shapes(tmp_path / name, H100)


ODD_CELLS = ["", "0", "-1", "9" * 19, "9" * 5000, "nan", "٣", '"', "[" * 9000, "mxfp4", "prepared"]


def with_cell(index, cell):
    pieces = re.split("([,\n])", FIXTURE.read_text())
    pieces[2 * index] = cell
    return "".join(pieces)


@settings(max_examples=300)
@given(
    damaged_bytes(FIXTURE.read_bytes())
    | st.builds(
        with_cell,
        st.integers(0, 39),
        st.sampled_from(ODD_CELLS) | st.text(',;"\n\r#. 0', max_size=4),
    )
)
def test_damage_gives_problems_or_a_short_error_that_names_the_file(read, content):
    try:
        problems = read(content)
    except sm.FormatError as error:
        message = str(error)
    else:
        assert min(min(each.m, each.n, each.k) for each in problems) > 0
        return
    assert "shapes.csv" in message
    assert len(message) < 1500


@pytest.fixture
def captured(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALEMUL_CAPTURE", str(tmp_path / "captured.csv"))
    monkeypatch.setattr(capture, "_files", {})
    registry.forget_choices()
    return tmp_path / "captured.csv"


def multiply(m):
    return sm.linear(torch.ones(m, 8), torch.ones(4, 8))


def test_a_capture_reads_back_as_the_problems_that_ran(captured):
    w, bias = sm.quantize(torch.randn(48, 64), "fp8_block"), torch.randn(48)
    x, dy = torch.randn(6, 64).half(), torch.randn(6, 48).half()
    calls = [
        {"a": x, "b": w.T, "bias": bias, "out_dtype": torch.float32},
        {"a": dy, "b": w},
        {"a": dy.T, "b": x},
    ]
    for call in calls:
        sm.matmul(**call)
    sm.linear(x.view(2, 3, 64), w, bias, out_dtype=torch.float32)  # the first problem again
    found = read_shapes(captured, CPU)
    assert found == [sm.select_kernel("matmul", **call).problem for call in calls]
    assert list(map(layout_name, found)) == ["forward", "input_gradient", "weight_gradient"]
    first = "1,matmul,fp16,e4m3[128x128],6,48,64,fp32,fp32,forward\n"
    assert captured.read_text().startswith(HEADER + first)
    assert captured.read_text().count("\n") == 4
    assert [plan.problem for plan in sm.warmup(captured, device="cpu")] == found


def test_a_call_with_act_is_captured_as_the_product_that_runs(captured):
    sm.linear(
        torch.randn(3, 8).half(), sm.quantize(torch.randn(4, 8), "int8_row"), act="int8_group"
    )
    assert (
        captured.read_text() == f"{HEADER}1,matmul,int8[1x128],int8[row],3,4,8,fp16,none,forward\n"
    )
    formats = {"a": "int8_group", "b": "int8_row", "out_dtype": torch.float16}
    assert read_shapes(captured, H100) == [problem(3, 4, 8, **formats)]


def test_a_layout_that_no_row_describes_is_a_comment(captured):
    sm.linear(torch.ones(8, 3).T, torch.ones(4, 8))
    multiply(2)
    assert "\n# 1,matmul,fp32,fp32,3,4,8,fp32,none,other\n" in captured.read_text()
    assert [each.m for each in read_shapes(captured, CPU)] == [2]


def test_a_later_run_adds_only_what_is_new(captured):
    captured.write_bytes(FIXTURE.read_bytes().replace(b"\n", b"\r\n").rstrip())
    earlier = read_shapes(FIXTURE, H100)
    for each in [*earlier, problem(7, 8, 9)]:
        capture.capture(each)
    assert read_shapes(captured, H100) == [*earlier, problem(7, 8, 9)]
    assert len(captured.read_text().splitlines()) == 5


def capture_many(first):
    for m in range(first, first + 200):
        capture.capture(problem(m, 64, 64))


def test_threads_write_each_row_once(captured):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(capture_many, [1] * 4))
    assert len(captured.read_text().splitlines()) == 201


def test_processes_share_a_file(captured):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=capture_many, args=[first]) for first in (1, 101, 201)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert sorted(each.m for each in read_shapes(captured, H100)) == list(range(1, 401))


@pytest.mark.parametrize("content", [PLAIN, "import torch\n", None])
def test_any_other_file_is_left_alone_with_one_warning(captured, content):
    captured.mkdir() if content is None else captured.write_text(content)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [multiply(m).sum() for m in (1, 2)] == [32, 64]
    assert [str(captured) in str(warning.message) for warning in caught] == [True]
    assert content is None or captured.read_text() == content


def test_capture_stops_while_the_file_can_still_be_read(captured, monkeypatch):
    monkeypatch.setattr(capture, "MAX_LINES", 10)
    with pytest.warns(RuntimeWarning, match="as long as a shapes file may be"):
        capture_many(1)
    assert len(read_shapes(captured, H100)) == 9


def test_a_relative_name_stays_put_when_the_process_moves(captured, monkeypatch):
    monkeypatch.setenv("SCALEMUL_CAPTURE", captured.name)
    (captured.parent / "elsewhere").mkdir()
    for m, folder in enumerate((".", "elsewhere"), 1):
        monkeypatch.chdir(captured.parent / folder)
        multiply(m)
    assert len(read_shapes(captured, CPU)) == 2
