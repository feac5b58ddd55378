"""Tiny random transformers models, and their dequantized twins as an oracle."""

import copy

import torch
import transformers

import scalemul as sm

TOKENS = torch.arange(3, 43).view(2, 20) * 7 % 61

# No width is a multiple of 128, so blocks are partial and an expert's up starts inside one.
_SIZES = {
    "vocab_size": 64,
    "hidden_size": 160,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OWN = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"sliding_window": 8, "rope_parameters": {"rope_type": "default"}},
}


def tiny_model(kind="llama", dtype=torch.float32, **changes):
    """Every bias and norm is random too, and its weights are exact in BF16."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OWN.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            parameter.copy_(parameter.bfloat16())
    return model.eval()


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


def in_float64(model):
    twin = copy.deepcopy(model).double()
    twin.set_experts_implementation("eager")
    return twin


def expert_matrices(module):
    """Views [E, N, K] of a dense module's gate, up and down."""
    both, down = module.gate_up_proj.data, module.down_proj.data
    if type(module).__name__ == "GptOssExperts":
        return {"gate": both.mT[:, 0::2], "up": both.mT[:, 1::2], "down": down.mT}
    return dict(zip(("gate", "up"), both.chunk(2, dim=1), strict=True)) | {"down": down}


def rounded_to(model, format):
    """In float64, with each Linear and each expert's matrices as `format` holds them."""
    twin = in_float64(model)

    def round_in_place(*matrices):
        values = sm.quantize(torch.cat(matrices).float(), format).dequantize(torch.float64)
        for matrix, part in zip(matrices, values.chunk(len(matrices)), strict=True):
            matrix.copy_(part)

    for module in twin.modules():
        if type(module) is torch.nn.Linear:
            round_in_place(module.weight.data)
        elif type(module).__name__.endswith("Experts"):
            for gate, up, down in zip(*expert_matrices(module).values(), strict=True):
                for together in (
                    ([gate, up], [down]) if format == "nvfp4" else ([gate], [up], [down])
                ):
                    round_in_place(*together)
    return twin


def relative_error(found, expected):
    return float((found.double().cpu() - expected.cpu()).norm() / expected.norm())
