"""examples/lora.py, on a tiny model."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from saved_models import tiny_tokenizer
from tiny_models import TOKENS, tiny_model

EXAMPLE = Path(__file__).parents[1] / "examples" / "lora.py"


@pytest.fixture
def run(tmp_path, monkeypatch):
    tiny_model(dtype=torch.bfloat16).save_pretrained(folder := tmp_path / "model")
    tiny_tokenizer().save_pretrained(folder)
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{t}" for t in TOKENS[0].tolist()))

    def run(options):
        given = ["--model", str(folder), "--text", str(text), *options.split()]
        monkeypatch.setattr("sys.argv", ["lora.py", *given])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    return run


def test_the_loss_falls_and_the_weights_stay_small(run, device, capsys):
    run(f"--device {device} --steps 8 --length 20 --batch 1 --lr 1e-2")
    printed = capsys.readouterr().out
    assert len(re.findall(r"step \d+: loss", printed)) == 8
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", printed).groups())
    assert after < 0.6 * before
    held, wide = re.search(r"quantized weights: (\S+) MB \((\S+) MB", printed).groups()
    assert 0 < float(held) < float(wide) / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--text has 20 tokens; expected at least 128"),
        ("--rank 0", "--rank is 0; expected 1 or more"),
    ],
)
def test_bad_arguments_are_refused(options, message, run, capsys):
    with pytest.raises(SystemExit):
        run(f"--device cpu {options}")
    assert message in capsys.readouterr().err
