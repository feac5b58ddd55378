"""Training under DDP and FSDP2. The checks are in data_parallel_worker.py, which starts once."""

from pathlib import Path

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import data_parallel_worker
from data_parallel_worker import CHECKS, CPU, NCCL, SHARED_GPU
from test_parallel import run_python
from tiny_models import tiny_model

# Starting takes longer than training, so on a CPU torchrun forks its ranks after the slow imports.
FORKING_TORCHRUN = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from torch.distributed.run import main
from transformers import AutoTokenizer, GptOssForCausalLM, LlamaForCausalLM
import scalemul, torch.distributed.fsdp
main()
"""
LOCALHOST = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def save_a_model_and_a_text(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    tiny_model(tie_word_embeddings=True, **sizes).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "text").write_text(" ".join(str(3 * nth % 11) for nth in range(200)))


@pytest.mark.parametrize(
    ("world", "ranks"),
    [
        pytest.param(CPU, 2, id="two-gloo-ranks"),
        pytest.param(SHARED_GPU, 2, id="two-gloo-ranks-on-one-gpu", marks=pytest.mark.gpu),
        pytest.param(NCCL, 1, id="one-nccl-rank", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_passes_every_check(world, ranks, tmp_path):
    save_a_model_and_a_text(tmp_path)
    torchrun = ["-m", "torch.distributed.run"]
    if world == CPU:
        torchrun = ["-c", FORKING_TORCHRUN, "--run-path", "--start-method", "fork"]
    worker = data_parallel_worker.__file__, tmp_path, *world
    options = *LOCALHOST.split(), "--nproc-per-node", ranks
    result = run_python(*torchrun, *options, *worker, device=world[1])
    assert result.returncode == 0, result.stdout + result.stderr
    passed = result.stdout.split()
    assert [each.__name__ for each in CHECKS[world] if passed.count(each.__name__) != ranks] == []
