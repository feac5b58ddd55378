"""The command line: its help, its refusals, and what it passes on."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import scalemul as sm
from scalemul._cli import main


def exit_code(*argv):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    return stop.value.code


@pytest.fixture
def generate():
    with mock.patch("scalemul._tools.generate.generate", autospec=True) as replacement:
        yield replacement


@pytest.fixture
def bench():
    with mock.patch("scalemul._cli.bench_dispatch.bench", autospec=True) as replacement:
        yield replacement


def test_version(capsys):
    with mock.patch("importlib.metadata.version", return_value="1.2.3"):
        assert exit_code("--version") == 0
    assert capsys.readouterr().out == "scalemul 1.2.3\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["generate", "bench", "--version"]),
        (["generate"], ["MODEL", "--prompt", "fp8_block", "example:"]),
        (["bench"], ["--shape NxK", "28672x4096", "--kernel", "--json", "--plot", "example:"]),
    ],
)
def test_help(capsys, command, words):
    assert exit_code(*command, "--help") == 0
    text = capsys.readouterr().out
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("benchmark", "invalid choice"),
        ("bench --suite row --act auto", "a suite names its own formats"),
        ("bench --quantizer-shape 8x8", "needs --suite quantizers"),
        ("generate model", "--prompt"),
        ("generate model --prompt hi --max-new-tokens 0", "1 or more"),
        *((f"bench --shape={bad}", "expected NxK") for bad in ("8", "8x", "0x8", "-8x8", "8x8x8")),
        *((f"bench --tokens={bad}", "whole number") for bad in ("0", "-1", "1.5", "1,2", "many")),
    ],
)
def test_malformed_arguments_are_refused(capsys, line, message):
    assert exit_code(*line.split()) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_generate_defaults(generate):
    assert main(["generate", "model", "--prompt", "Hi there"]) == 0
    generate.assert_called_once_with(
        "model", None, "Hi there", act=None, max_new_tokens=64, device=None, kv_format=None
    )


def test_generate_options(generate):
    options = ["--format", "other", "--max-new-tokens", "3", "--device", "cpu", "--act", "auto"]
    assert main(["generate", "model", "--prompt", "Hi", *options]) == 0
    generate.assert_called_once_with(
        "model", "other", "Hi", act="auto", max_new_tokens=3, device="cpu", kv_format=None
    )


def test_bench_defaults_to_the_standard_cases(bench):
    assert main(["bench"]) == 0
    shapes = (4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048)
    bench.assert_called_once_with(
        "fp8_block",
        shapes,
        (1, 16, 64, 256, 4096),
        act=None,
        product_only=False,
        layout="prepared",
        spaced=False,
        invariant=False,
        against=(),
        kernels=(),
        device=None,
        jobs=None,
        as_json=False,
        save=None,
        plot=None,
    )


def test_bench_options_repeat_and_replace_the_defaults(bench):
    line = "bench --shape 1x2 3X4 --shape 5x6 --tokens 7 8 --tokens 9 --kernel a --kernel b --json"
    assert main([*line.split(), "--plot", "p.svg", "--device", "cpu"]) == 0
    bench.assert_called_once_with(
        "fp8_block",
        [(1, 2), (3, 4), (5, 6)],
        [7, 8, 9],
        act=None,
        product_only=False,
        layout="prepared",
        spaced=False,
        invariant=False,
        against=(),
        kernels=["a", "b"],
        device="cpu",
        jobs=None,
        as_json=True,
        save=None,
        plot=Path("p.svg"),
    )


def test_a_scalemul_error_is_one_line(capsys, bench):
    bench.side_effect = sm.NoKernelFoundError("no kernel\n  triton: needs a GPU")
    assert main(["bench"]) == 1
    assert capsys.readouterr() == ("", "scalemul: error: no kernel triton: needs a GPU\n")


def test_an_interrupt_has_no_traceback(capsys, bench):
    bench.side_effect = KeyboardInterrupt
    assert main(["bench"]) == 130
    assert capsys.readouterr() == ("", "")


def test_python_m_passes_on_the_exit_code():
    done = subprocess.run(
        [sys.executable, "-m", "scalemul", "bench", "--format", "fp7"],
        env=os.environ | {"PYTHONPATH": str(Path(sm.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("scalemul: error: format is 'fp7'")


def test_a_reader_that_stops_early_causes_no_traceback():
    with subprocess.Popen(
        [sys.executable, "-m", "scalemul", "kernels"],
        env=os.environ | {"PYTHONPATH": str(Path(sm.__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        command.stdout.close()
        assert "BrokenPipeError" not in command.stderr.read()
    assert command.returncode == 141
