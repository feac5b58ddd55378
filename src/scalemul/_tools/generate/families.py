"""Which models can run on a paged cache, from their config alone."""

from typing import Any

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import dense_format
from scalemul._kernels.attention.heads import CACHE_FORMAT_NAMES
from scalemul._kernels.attention.problem import HEAD_SIZES

# Each rotates whole heads in the NeoX style, straight before an attention that the ops can express.
# A few tokens would not show every way in which another family differs, so it must be read first.
FAMILIES = (
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3_text", "gpt_oss"),
)
# The others change their frequencies as the sequence grows, and read its length on the host.
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")


def check_paging(config: Any, kv_format: str, dtype: torch.dtype) -> None:
    own = str(dense_format(dtype, "the model"))
    if kv_format not in (*CACHE_FORMAT_NAMES, own):
        raise FormatError(
            f"kv_format is {kv_format!r}; expected {', '.join(CACHE_FORMAT_NAMES)} or {own}, "
            "the model's own type"
        )
    if obstacle := _obstacle(config):
        raise refusal(config, obstacle)


def refusal(config: Any, reason: str) -> FormatError:
    name = config.name_or_path or "the model"
    return FormatError(f"{name} cannot run with a kv_format: {reason}")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _obstacle(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        is_latent = getattr(config.get_text_config(), "kv_lora_rank", None) is not None
        latent = ", with latent attention (MLA)" * is_latent
        return f"its model_type is {config.model_type!r}{latent}; expected {_one_of(FAMILIES)}"
    if (size := head_size(config)) not in HEAD_SIZES:
        return f"its head size is {size}; expected {_one_of(HEAD_SIZES)}"
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    if is_bidirectional or not getattr(config, "is_causal", True):
        return "its attention is bidirectional; expected causal attention"
    by_layer_type = [each for each in config.rope_parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [config.rope_parameters]:
        if (kind := rope["rope_type"]) not in _STATIC_ROPES:
            return f"its rope_type is {kind!r}; expected a static one, {_one_of(_STATIC_ROPES)}"
    return None


def _one_of(choices: tuple[Any, ...]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
