"""Trains a language model on a text in low precision, with a process for each GPU.

torchrun --nproc-per-node 2 examples/train_distributed.py MODEL TEXT --parallel fsdp
"""

import argparse
import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

import scalemul as sm


def sharded(model: Module, mesh: DeviceMesh) -> Module:
    """The shards stay FP32. Each block's weights are gathered in BF16, and then quantized."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    blocks = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    for module in [*reversed(blocks), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    device, rank, is_ddp = mesh.device_type, mesh.get_rank(), arguments.parallel == "ddp"
    try:
        words = arguments.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"the text is {arguments.text}; expected a UTF-8 file ({error})") from None
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = tokenizer(words, return_tensors="pt", verbose=False).input_ids[0]
    if len(text) < arguments.length:
        raise SystemExit(f"the text has {len(text)} tokens; expected at least {arguments.length}")
    windows = text.unfold(0, arguments.length, 1)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    # Convert first, then wrap.
    sm.convert_for_training(model, arguments.recipe, cache_weight=arguments.cache_weight)
    model = DistributedDataParallel(model.to(device)) if is_ddp else sharded(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)

    generator = torch.Generator().manual_seed(0)  # every rank draws all rows, and takes its own
    shape = mesh.size(), arguments.micro_batches, arguments.batch_size
    for step in range(1, arguments.steps + 1):
        batches = windows[torch.randint(len(windows), shape, generator=generator)[rank]].to(device)
        total = torch.zeros((), device=device)
        for index, tokens in enumerate(batches, 1):
            # DDP reduces once a step. FSDP reduces each time, so that it keeps no whole gradient.
            with model.no_sync() if is_ddp and index < len(batches) else contextlib.nullcontext():
                with torch.autocast(device, torch.bfloat16, enabled=is_ddp):
                    loss = model(tokens, labels=tokens, use_cache=False).loss / len(batches)
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total.item() / mesh.size():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--recipe", default="fp8_tensor")
    parser.add_argument("--cache-weight", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--micro-batches", type=int, default=2, help="for each rank and step")
    parser.add_argument("--batch-size", type=int, default=4, help="the rows of a micro-batch")
    parser.add_argument("--length", type=int, default=512, help="the tokens of a row")
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("LOCAL_RANK is not set; expected this script to be started by torchrun")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
            parser.error(
                f"--nproc-per-node is {ranks}; expected at most {gpus}, one for each GPU. Set "
                "CUDA_VISIBLE_DEVICES to nothing to run on the CPU"
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(arguments, init_device_mesh(device, (dist.get_world_size(),)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
