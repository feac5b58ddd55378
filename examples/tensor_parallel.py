"""Generates text with a model that is sharded across processes, one for each GPU.

torchrun --nproc-per-node 2 examples/tensor_parallel.py MODEL --format fp8_block --prompt "Hello"
"""

import argparse
import os
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import Module, Parameter
from transformers import AutoTokenizer

import scalemul as sm
from scalemul.nn import ColwiseParallel, ExpertParallel, RowwiseParallel

MLP = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
ATTENTION = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"o_proj": RowwiseParallel()}

# Those plans need whole heads on each rank, and nothing between the projections that spans the
# ranks, such as a norm over all of the features. Read a model's code before you add its type.
MODEL_TYPES = {
    *("llama", "mistral", "mixtral", "smollm3", "granite", "gpt_oss", "deepseek_v3", "glm4_moe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3", "gemma3_text"),
}


def why_whole(module: Module, plan: dict, model_type: str, ranks: int) -> str | None:
    if model_type not in MODEL_TYPES:
        return f"{model_type} is not in the example's MODEL_TYPES"
    if plan is ATTENTION and (heads := module.k_proj.out_features // module.head_dim) % ranks:
        return f"{ranks} ranks cannot share {heads} key-value heads"
    return None


def shard(model: Module, mesh: DeviceMesh) -> Counter:
    """Returns what became of each kind of module."""
    outcomes = Counter()
    for module in list(model.modules()):
        children, reason = dict(module.named_children()).keys(), None
        if isinstance(module, sm.nn.QuantExperts):
            plan = ExpertParallel()
        elif children >= MLP.keys() or children >= ATTENTION.keys():
            plan = MLP if children >= MLP.keys() else ATTENTION
            reason = why_whole(module, plan, model.config.model_type, mesh.size())
        elif module is model.get_output_embeddings() and isinstance(module, sm.nn.QuantLinear):
            plan = ColwiseParallel(output_layouts=Replicate())
        else:
            continue
        kind = "lm_head" if isinstance(module, sm.nn.QuantLinear) else type(module).__name__
        outcomes[f"{kind}: " + (f"whole, since {reason}" if reason else "sharded")] += 1
        if reason:
            continue
        # Every rank has read the same files, so no weight needs to travel.
        parallelize_module(module, mesh, plan, src_data_rank=None)
        if hasattr(module, "sinks"):  # gpt-oss has a logit for each head
            module.sinks = Parameter(module.sinks.chunk(mesh.size())[mesh.get_local_rank()].clone())
    return outcomes


def generate(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    model = sm.from_pretrained(arguments.model, device="cpu", format=arguments.format)
    outcomes = shard(model, mesh)
    model.to(mesh.device_type)  # the rest: embeddings, norms and routers

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_token_type_ids=False, return_tensors="pt")
    # The ranks must choose the same tokens. To sample, give them all one seed.
    tokens = model.generate(
        **inputs.to(mesh.device_type), max_new_tokens=arguments.max_new_tokens, do_sample=False
    )
    if mesh.get_local_rank() == 0:
        for outcome, count in outcomes.items():
            print(f"{count} x {outcome}")
        print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--format", help="quantizes a dense checkpoint, to fp8_block for example")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, default=64)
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
    generate(arguments, init_device_mesh(device, (dist.get_world_size(),)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
