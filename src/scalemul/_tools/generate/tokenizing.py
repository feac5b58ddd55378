"""A checkpoint's tokenizer, and the tokens of a prompt."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from scalemul._checkpoints.reading import Checkpoint
from scalemul._errors import FormatError
from scalemul._models.library import blaming, import_transformers


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    """Through a folder of links, since transformers refuses a config that starts with a BOM."""
    with (
        blaming(checkpoint.name, "a tokenizer beside the model"),
        tempfile.TemporaryDirectory() as folder,
    ):
        for file in checkpoint.folder.absolute().iterdir():
            if file.name in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
                Path(folder, file.name).write_text(file.read_text("utf-8-sig"), "utf-8")
            else:
                Path(folder, file.name).symlink_to(file)
        return import_transformers().AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )


def encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template is None:
        tokens = tokenizer(prompt, return_tensors="pt")["input_ids"]
    else:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )["input_ids"]
    if not tokens.numel():
        raise FormatError("prompt has no tokens; expected text that the model's tokenizer knows")
    return tokens


def check_tokens(config: Any, tokens: Tensor, new_tokens: int) -> None:
    config, prompt_length, highest = config.get_text_config(), tokens.shape[1], int(tokens.max())
    if highest >= getattr(config, "vocab_size", highest + 1):
        raise FormatError(
            f"prompt has token {highest}; expected tokens below {config.vocab_size}, the model's "
            "vocab_size. Is the tokenizer another model's?"
        )
    limit = getattr(config, "max_position_embeddings", None)
    if limit and 0 < limit < prompt_length + new_tokens:
        raise FormatError(
            f"prompt has {prompt_length} tokens and max_new_tokens is {new_tokens}; expected "
            f"at most {limit} in all, the model's context"
        )
