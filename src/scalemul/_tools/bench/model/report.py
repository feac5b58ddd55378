"""The model suite's report, exactly as `--json` prints it, and its table."""

from typing import Any, TypedDict

from scalemul._tools.bench.report import Header
from scalemul._tools.bench.tables import library_list
from scalemul._tools.columns import aligned

SUITE = "model"


class Timing(TypedDict):
    token_ms: float
    prompt_ms: float


class Run(TypedDict):
    format: str
    act: str | None
    weight_bytes: int
    error: float  # of a replayed step's logits, against transformers' own uncaptured step
    fused: Timing  # as `scalemul generate` runs it
    plain: Timing  # with transformers' own norms, rotary embedding and attention


class ModelReport(Header):
    suite: str
    model: str
    context: int  # the tokens before the first that is timed
    new_tokens: int
    prompt_tokens: int
    runs: list[Run]  # the first is BF16


def model_table(report: ModelReport) -> str:
    heading = (
        f"{report['model']}, with random weights, on {report['device']} ({library_list(report)})\n"
        f"Batch 1: {report['new_tokens']} new tokens after {report['context']}, and a prompt of "
        f"{report['prompt_tokens']}"
    )
    sections = [heading]
    header = ["weights", "GiB", "tokens/s", "x BF16", "prompt ms", "x BF16"]
    for way, title in (("fused", "As scalemul generate runs it"), ("plain", "With no shortcut")):
        rows = [_row(run, way, report["runs"][0]) for run in report["runs"]]
        sections.append(f"{title}\n{aligned([header, *rows], left=(0,))}")
    return "\n\n".join(sections)


def _row(run: Any, way: str, dense: Any) -> list[str]:
    token, prompt = run[way]["token_ms"], run[way]["prompt_ms"]
    return [
        run["format"] + f", act={run['act']}" * (run["act"] is not None),
        f"{run['weight_bytes'] / 2**30:.2f}",
        f"{1e3 / token:.1f}",
        f"{dense[way]['token_ms'] / token:.2f}",
        f"{prompt:.1f}",
        f"{dense[way]['prompt_ms'] / prompt:.2f}",
    ]
