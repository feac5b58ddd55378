"""The manual is true to the code: examples run, commands parse, and links lead somewhere."""

import operator
import re
import shlex

import pytest
import torch
import torch.distributed as dist

import manual
import public_api
import scalemul as sm
from manual import DOCS, PAGES, ROOT
from scalemul import _cli
from tiny_models import tiny_model

HUB_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "llama", "Qwen/Qwen3-30B-A3B": "qwen3_moe"}
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, kind in HUB_MODELS.items():
        tiny_model(kind, torch.bfloat16).save_pretrained(folder / name)
    return folder


@pytest.fixture
def run_examples(small_models, tmp_path, monkeypatch, scratch_registry):
    """Runs a page's Python blocks in order. One that opens with "python gpu" needs a GPU.

    A folder with each Hub model's name holds a small one, and a process group has one rank.
    """
    for folder in (*small_models.iterdir(), ROOT / "tests"):
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {"__name__": page.stem}
        for block in manual.blocks(page, "python"):
            if "torch.distributed" in block.content and not dist.is_initialized():
                backend = "nccl" if HAS_GPU else "gloo"
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            # The blank lines make a traceback point into the page.
            code = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
            if HAS_GPU or block.info != "python gpu":
                exec(code, names)
        return names

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()


def check_attention(names):
    assert names["out"].shape == (2, 8, 128)
    assert names["out"].isfinite().all()
    assert int(names["caches"]["v_cache"].dequantize().flatten(2).any(-1).sum()) == 27


def check_errors_of_formats(names):
    table = (DOCS / "formats.md").read_text()
    rows = re.findall(r"\| `(\w+)` \|(?: `(\w+)`)? \| ([\d.]+)% \| ([\d.]+)%", table)
    assert len(rows) == 23
    for format, act, *shown in [*rows[1::4], rows[-1]]:
        errors = [100 * names["error"](names[x], format, act or None) for x in ("x", "spiky")]
        assert errors == pytest.approx(list(map(float, shown)), abs=0.02)


def check_parallel(names):
    keys = " ".join(names["model"].state_dict())
    for shard in ("q_proj.rows_0", "o_proj.columns_0", "down.experts_0", "lm_head.rows_0"):
        assert shard in keys


def check_training(names):
    assert names["model"][0].recipe == "fp8_row"
    assert names["experts"].weight.grad[0].any()


# What a page claims of its examples' results, beyond what they assert themselves.
CHECKS = {
    DOCS / "attention.md": check_attention,
    DOCS / "formats.md": check_errors_of_formats,
    DOCS / "parallel.md": check_parallel,
    DOCS / "training.md": check_training,
}


@pytest.mark.parametrize(
    "page",
    [
        # The examples take the GPU if there is one, so `-m gpu` must then select them.
        pytest.param(page, id=page.name, marks=[pytest.mark.gpu] * HAS_GPU)
        for page in PAGES
        if manual.blocks(page, "python") or page in CHECKS
    ],
)
def test_the_examples_run(page, run_examples):
    names = run_examples(page)
    if page in CHECKS:
        CHECKS[page](names)


def test_explain_prints_what_is_shown(capsys):
    shown = [block.content for page in PAGES for block in manual.blocks(page, "console")]
    sessions = [session for session in shown if session.startswith("$ scalemul explain")]
    assert sessions
    for session in sessions:
        line, output = session.removeprefix("$ scalemul ").split("\n", 1)
        assert _cli.main(shlex.split(line)) == 0
        assert capsys.readouterr().out == output


def test_commands_parse():
    parser = _cli._parser()
    lines = [words for page in PAGES for words in manual.commands(page) if words[0] == "scalemul"]
    assert len(lines) > 40
    for words in lines:
        try:
            parser.parse_args(words[1:])
        except SystemExit:
            pytest.fail(f"`{shlex.join(words)}` does not parse")


def test_scripts_and_make_targets_exist_and_take_their_flags():
    for words in (words for page in PAGES for words in manual.commands(page)):
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), words
        for at, word in enumerate(words):
            if re.fullmatch(r"(benchmarks|examples|tests)/\w+\.py", word):
                source = (ROOT / word).read_text()
                flags = (
                    [] if "pytest" in words else re.findall(r" (--[\w-]+)", " ".join(words[at:]))
                )
                assert [flag for flag in flags if f'"{flag}"' not in source] == [], words


def test_signatures_have_the_real_options_and_defaults():
    """A bare `*` tells a signature from a call."""
    pattern = re.compile(r"(?:sm\.)?(\w+)([\w.]*)\((.*\*, \w.*?)(?:, \.\.\.)?\)")
    spans = (pattern.fullmatch(span) for page in PAGES for span in manual.code_spans(page))
    signatures = [match for match in spans if match and match[1] in sm.__all__]
    assert len(signatures) > 15
    for match in signatures:
        real = public_api.parameters("f", operator.attrgetter(match[1] + match[2])(sm))
        shown = public_api.parameters("f", eval(f"lambda {match[3]}: None", {"torch": torch}))
        assert {fact for fact in shown if "=" in fact} - set(real) == set(), match[0]


def test_every_public_name_flag_and_variable_is_mentioned():
    index = (DOCS / "api.md").read_text()
    names = [*sm.__all__, *(f"nn.{name}" for name in sm.nn.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", index)] == []
    variables = (DOCS / "compatibility.md").read_text()
    assert [name for name in public_api.variables() if f"`{name}`" not in variables] == []
    text = "".join(page.read_text() for page in PAGES)
    flags = set(re.findall(r"--\w[\w-]+", " ".join(public_api.command_line(_cli._parser()))))
    assert flags - set(re.findall(r"--\w[\w-]+", text)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in manual.links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            assert (linked := page.parent / path if path else page).exists(), link
            assert not anchor or anchor in manual.anchors(linked), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in manual.links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page not in listed] == []
