"""Plugins are found through real entry points, and a broken one harms nothing else."""

import importlib
import json
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from scalemul._cli import main
from scalemul._selection import plugins, registry

ROOT = Path(__file__).parents[1]
CALL = {"target": "cpu", "a": "bf16", "b": "fp8_block", "m": 4, "n": 192, "k": 576}

PREAMBLE = """
import torch
import scalemul as sm

FIELDS = {"op": "matmul", "signatures": sm.format_signatures(a="bf16", b="fp8_block")}

def multiply(a, b, bias, out):
    out.copy_(a.double() @ b.dequantize(torch.float64).T)

def spec(name, **fields):
    return sm.KernelSpec(name=name, **{"build": lambda *_: multiply} | FIELDS | fields)

def refuse(*_):
    raise ValueError("no such tile")
"""


@pytest.fixture
def site(tmp_path, monkeypatch, scratch_registry):
    """A folder on the path, in a process that has yet to look for plugins."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(plugins.DISABLE_VARIABLE)
    monkeypatch.setattr(plugins, "_outcomes", {})
    monkeypatch.setattr(plugins, "_registered_early", {})
    registry._state.plugins_are_loaded = False
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture
def install(site):
    """Writes the module `<name>_kernels`, and the metadata of a package that offers it."""

    def run(name, source, attribute=""):
        (site / f"{name}_kernels.py").write_text(PREAMBLE + source)
        (folder := site / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        entry = f"[scalemul.kernels]\n{name} = {name}_kernels{attribute}\n"
        (folder / "entry_points.txt").write_text(entry)
        importlib.invalidate_caches()

    return run


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("example")
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", folder]
    subprocess.run([*pip, ROOT / "examples" / "plugin"], check=True)
    return folder


def owners():
    """The plugin of each kernel that has one."""
    found = {spec.name: registry.plugin_of(spec) for spec in registry.all_kernels()}
    return {name: plugin for name, plugin in found.items() if plugin}


def chosen():
    return sm.select_kernel("matmul", **CALL).kernel


def assert_calls_work():
    x, w = make_tensor((4, 576)), make_weight(192, 576)
    assert_product(sm.linear(x, w), x, w)


def test_the_installed_example_loads_on_the_first_call_and_not_on_import(example):
    code = """
import sys, torch, scalemul as sm
x, w = torch.ones(8, 256, dtype=torch.bfloat16), sm.quantize(torch.ones(3, 256), "fp8_block")
print("scalemul_float64" in sys.modules, sm.linear(x, w).unique().item())
print(*(sm.explain("matmul", a=a, b=w.T).kernel for a in (x, x.repeat(2, 1))))
"""
    paths = os.pathsep.join([str(ROOT / "src"), str(example)])
    environment = os.environ | {"PYTHONPATH": paths, plugins.DISABLE_VARIABLE: ""}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["False", "256.0", "float64_decode", "reference"]


def test_the_installed_example_is_listed_verified_and_timed(example, site, monkeypatch, capsys):
    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.syspath_prepend(example)
    first = run("kernels")["kernels"][0]
    assert (first["name"], first["plugin"], first["band"]) == (
        "float64_decode",
        "float64",
        "plugin",
    )
    (checked,) = run("verify --device cpu --kernel float64_decode")["kernels"]
    assert (checked["status"], checked["signatures_checked"]) == ("passed", 4)
    (case,) = run("bench --device cpu --shape 256x256 --tokens 2")["cases"]
    assert case["results"]["scalemul"]["kernel"] == "float64_decode"


@pytest.mark.parametrize(
    ("source", "attribute", "kernels"),
    [
        ("sm.register_kernel(spec('one')); UNUSED = spec('two')", "", ["one"]),
        ("SPEC = spec('one')", ":SPEC", ["one"]),
        ("SPEC = sm.register_kernel(spec('one'))", ":SPEC", ["one"]),
        ("SPECS = [spec('one'), spec('two')]", ":SPECS", ["one", "two"]),
        ("def offer(): yield spec('one')", ":offer", ["one"]),
        ("def offer(): sm.register_kernel(spec('one'))", ":offer", ["one"]),
        ("sm.register_kernel(name='one', **FIELDS)(multiply)", ":multiply", ["one"]),
        ("sm.supports('matmul', a='bf16', b='bf16'); SPEC = spec('one')", ":SPEC", ["one"]),
    ],
)
def test_each_form_of_entry_point(install, source, attribute, kernels):
    install("acme", source, attribute)
    assert owners() == dict.fromkeys(kernels, "acme")
    assert chosen() == "one"
    assert_calls_work()


@pytest.mark.parametrize(
    ("source", "attribute", "fault"),
    [
        ("import not_installed", "", "ModuleNotFoundError: No module named 'not_installed'"),
        ("def (", "", "SyntaxError"),
        ("raise SystemExit('no GPU')", "", "SystemExit: no GPU"),
        ("sm.register_kernel(spec('one')); refuse()", "", "ValueError: no such tile"),
        ("spec('one', op='conv')", "", "FormatError: op is 'conv'"),
        ("", ":ABSENT", "AttributeError"),
        ("SPEC = 7", ":SPEC", "it gives 7; expected a KernelSpec"),
        ("", ":multiply", "it names a function that takes arguments, and registers no kernel"),
    ],
)
def test_a_broken_plugin_warns_once_and_is_skipped(install, capsys, source, attribute, fault):
    install("acme", source, attribute)
    install("sound", "sm.register_kernel(spec('two'))")
    with pytest.warns(RuntimeWarning) as caught:
        assert_calls_work()
    (warning,) = caught
    assert f"skips the plugin 'acme' (acme_kernels{attribute}): {fault}" in str(warning.message)
    with warnings.catch_warnings(action="error"):
        assert owners() == {"two": "sound"}
        assert main(["kernels"]) == 0
    assert f"The plugin 'acme' was skipped: {fault}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:scalemul skips")
@pytest.mark.parametrize("ending", ["", "refuse()"])
def test_a_plugin_that_imports_another_leaves_it_its_kernels(install, ending):
    install("acme", f"import base_kernels; sm.register_kernel(spec('one')); {ending}")
    install("base", "sm.register_kernel(spec('two'))")
    assert owners() == {"two": "base"} | ({} if ending else {"one": "acme"})


@pytest.mark.parametrize(
    ("names", "left"), [("acme", ["two"]), ("other, acme", []), ("*", []), ("acm", ["one", "two"])]
)
def test_a_plugin_that_is_switched_off_is_not_imported(install, monkeypatch, names, left):
    install("acme", "sm.register_kernel(spec('one'))")
    install("other", "sm.register_kernel(spec('two'))")
    monkeypatch.setenv("SCALEMUL_DISABLE_PLUGINS", names)
    assert list(owners()) == left
    assert ("acme_kernels" in sys.modules) == ("one" in left)


@pytest.mark.parametrize(("name", "holder"), [("triton", ""), ("one", " by the plugin 'acme'")])
def test_a_taken_name_is_an_error_until_the_plugin_is_off(install, monkeypatch, name, holder):
    install("acme", "sm.register_kernel(spec('one'))")
    install("late", f"sm.register_kernel(spec({name!r}))")
    message = f"'{name}' is already registered{holder}, .* SCALEMUL_DISABLE_PLUGINS=late"
    for _ in range(2):
        with pytest.raises(sm.ScalemulError, match=message):
            assert_calls_work()
    monkeypatch.setenv("SCALEMUL_DISABLE_PLUGINS", "late")
    assert owners() == {"one": "acme"}


@pytest.mark.parametrize("hook", ["rejects", "configure", "instruction", "build"])
def test_a_hook_that_raises_warns_once_and_the_next_kernel_runs(install, hook):
    install("acme", f"sm.register_kernel(spec('one', {hook}=refuse))")
    with pytest.warns(RuntimeWarning, match="cannot load one.*no such tile") as caught:
        assert_calls_work()
    assert len(caught) == 1
    reason = sm.explain("matmul", **CALL).rejected["one"]
    assert reason == "could not load: ValueError: no such tile"
    with pytest.raises(sm.NoKernelFoundError, match="no such tile"):
        sm.linear(make_tensor((2, 576)), make_weight(192, 576), kernel="one")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("def build(*_): return refuse", ValueError),
        ("def build(*_): raise torch.OutOfMemoryError", torch.OutOfMemoryError),
    ],
)
def test_a_failed_launch_or_a_full_card_reaches_the_caller(install, source, error):
    install("acme", f"{source}\nsm.register_kernel(spec('one', build=build))")
    with pytest.raises(error):
        assert_calls_work()
    assert chosen() == "one"


def test_no_thread_selects_before_the_plugins_have_loaded(install):
    install("acme", "import time; time.sleep(0.2); sm.register_kernel(spec('one'))")
    together = threading.Barrier(4)

    def choose(_):
        together.wait()
        return chosen()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(choose, range(4))) == {"one"}


@pytest.mark.parametrize("line", ["kernels", "explain --target cpu", "support --target cpu"])
def test_a_plugins_prints_stay_out_of_json(install, capsys, line):
    install("acme", "print('hello'); sm.register_kernel(spec('one'))")
    assert main([*line.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert '"one"' in json.dumps(json.loads(out))
    assert err == "hello\n"


def test_a_plugin_that_the_program_imports_first_may_ask_as_it_loads(install):
    install("asks", f"sm.explain('matmul', **{CALL})\nSPEC = spec('mine')", ":SPEC")
    importlib.import_module("asks_kernels")
    assert chosen() == "mine"


@pytest.mark.parametrize("hook", ["build=lambda *_: None", "instruction=lambda *_: 'mma'"])
def test_a_hook_that_gives_nonsense_warns_and_the_next_kernel_runs(install, hook):
    install("odd", f"SPEC = spec('mine', {hook})", ":SPEC")
    with pytest.warns(RuntimeWarning, match=r"mine's \w+ gave .*; expected"):
        assert_calls_work()
    assert chosen() == "reference"


def test_rejects_may_answer_with_a_bool(install):
    install("terse", "SPEC = spec('mine', rejects=lambda problem: problem.m > 8)", ":SPEC")
    assert chosen() == "mine"
    assert sm.explain("matmul", **CALL | {"m": 9}).rejected["mine"] == "its rejects gave True"
