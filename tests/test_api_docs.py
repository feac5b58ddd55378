"""The examples in the docs run as they are written, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import scalemul as sm
from scalemul._cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [
        ("api.md", "y", (4, 192)),
        ("experts.md", "y", (10, 256)),
        ("gpus.md", "w", (256, 256)),
        ("plugins.md", "y", (4, 192)),
        ("quantizing.md", "w", (190, 576)),
        ("selection.md", "y", (4, 128)),
    ],
)
def test_the_examples_run_in_order(page, name, shape, scratch_registry):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(example, names)
    assert isinstance(names["w"], sm.QTensor)
    assert names[name].shape == shape


def test_the_examples_of_training_run():
    names = {}
    for example in re.findall(
        r"```python\n(.*?)```", (DOCS / "training.md").read_text(), re.DOTALL
    ):
        exec(example, names)
    assert names["model"][0].recipe == "fp8_row"
    assert names["experts"].weight.grad[0].any()


def test_the_example_of_attention_runs():
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (DOCS / "attention.md").read_text(), re.DOTALL)[1], names
    )
    assert names["out"].shape == (2, 8, 128)
    assert names["out"].isfinite().all()
    assert int(names["caches"]["v_cache"].dequantize().flatten(2).any(-1).sum()) == 27


def test_the_guide_to_formats_gives_the_errors_in_its_table():
    page, names = (DOCS / "formats.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    rows = re.findall(r"\| `(\w+)` \|(?: `(\w+)`)? \| ([\d.]+)% \| ([\d.]+)%", page)
    assert len(rows) == 23
    for format, act, *shown in [*rows[1::4], rows[-1]]:
        errors = [100 * names["error"](names[x], format, act or None) for x in ("x", "spiky")]
        assert errors == pytest.approx(list(map(float, shown)), abs=0.02)


def test_the_command_prints_what_is_shown(capsys):
    page = (DOCS / "selection.md").read_text()
    line, shown = re.search(r"```console\n\$ scalemul (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert main(shlex.split(line)) == 0
    assert capsys.readouterr().out == shown


def test_every_public_name_is_mentioned():
    page = (DOCS / "api.md").read_text()
    assert [name for name in sm.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        assert (linked := page.parent / path if path else page).exists()
        if anchor:
            assert re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", linked.read_text())
