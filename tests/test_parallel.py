"""The parallel styles. The checks are in parallel_worker.py, which starts once for each world."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import scalemul as sm

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

import parallel_worker
from parallel_worker import CHECKS, CPU, NCCL, SHARED_GPU

EXAMPLE = Path(__file__).parents[1] / "examples" / "tensor_parallel.py"


def run_python(*arguments, device="cpu"):
    """Every process that it starts talks over loopback only, and ends with it."""
    paths = [str(Path(sm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # which torchrun passes on to its ranks
            output, errors = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@pytest.mark.parametrize(
    ("world", "ranks"),
    [
        pytest.param(CPU, 2, id="two-gloo-ranks"),
        pytest.param(SHARED_GPU, 2, id="two-gloo-ranks-on-one-gpu", marks=pytest.mark.gpu),
        pytest.param(NCCL, 1, id="one-nccl-rank", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_passes_every_check(world, ranks, tmp_path):
    result = run_python(parallel_worker.__file__, tmp_path, ranks, *world, device=world[1])
    assert result.returncode == 0, result.stdout + result.stderr
    passed = result.stdout.split()
    assert [each.__name__ for each in CHECKS[world] if passed.count(each.__name__) != ranks] == []


def test_a_build_without_distributed_lacks_only_the_styles(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(AttributeError, match=r"RowwiseParallel needs torch\.distributed"):
        sm.nn.RowwiseParallel()


# Starting takes far longer than generating. So torchrun forks its ranks after the slow imports,
# and they run the example for each model in one process group.
TORCHRUN = """
from torch.distributed.run import main
from transformers import AutoTokenizer, LlamaForCausalLM
import scalemul.nn._parallel
main()
"""
EACH_MODEL = """
import runpy, sys
from unittest import mock
import torch.distributed as dist

example, folder, *options = sys.argv[1:]
for model in ("llama", "qwen3_moe", "gemma3n_text"):
    sys.argv = [example, f"{folder}/{model}", *options]
    with mock.patch.object(dist, "destroy_process_group"):
        runpy.run_path(example, run_name="__main__")
    dist.init_process_group = mock.Mock()
dist.destroy_process_group()
"""
# Its MLP takes a mean over all of its features.
SPARSE_GEMMA = {
    "num_hidden_layers": 1,
    "num_kv_shared_layers": 0,
    "activation_sparsity_pattern": [0.95],
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 16,
    "tie_word_embeddings": False,
}


def saved_with_its_text(folder, kind, **changes):
    """Saves a tiny model, and returns what one process generates from the words 5 9 14 3."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tiny_models import tiny_model

    tiny_model(kind, **changes).save_pretrained(folder := folder / kind)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model = sm.from_pretrained(folder, device="cpu", format="fp8_block", progress=False)
    tokens = model.generate(torch.tensor([[5, 9, 14, 3]]), max_new_tokens=12, do_sample=False)
    assert len(tokens[0, 4:].unique()) > 4
    return " ".join(map(str, tokens[0, 4:].tolist()))


def test_the_example_generates_under_torchrun_what_one_process_does(tmp_path):
    pytest.importorskip("transformers")
    heads = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
    dense_text = saved_with_its_text(tmp_path, "llama", **heads)
    moe_text = saved_with_its_text(tmp_path, "qwen3_moe", num_experts=5)
    sparse_text = saved_with_its_text(tmp_path, "gemma3n_text", **SPARSE_GEMMA)
    (script := tmp_path / "each_model.py").write_text(EACH_MODEL)
    torchrun = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    torchrun += " --local-addr 127.0.0.1 --run-path --start-method fork"
    options = "--format", "fp8_block", "--prompt", "5 9 14 3", "--max-new-tokens", 12
    result = run_python("-c", TORCHRUN, *torchrun.split(), script, EXAMPLE, tmp_path, *options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "2 x LlamaAttention: whole, since 2 ranks cannot share 3 key-value heads",
        "2 x LlamaMLP: sharded",
        "1 x lm_head: sharded",
        dense_text,
        "2 x Qwen3MoeAttention: sharded",
        "2 x QuantExperts: sharded",
        "1 x lm_head: sharded",
        moe_text,
        "1 x Gemma3nTextAttention: whole, since gemma3n_text is not in the example's MODEL_TYPES",
        "1 x Gemma3nTextMLP: whole, since gemma3n_text is not in the example's MODEL_TYPES",
        "1 x lm_head: sharded",
        sparse_text,
    ]
