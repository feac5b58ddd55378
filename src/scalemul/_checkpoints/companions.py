"""The files that go with a model's weights. Only these are copied, so never code or a pickle."""

import shutil
from collections.abc import Iterable
from pathlib import Path

VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm"),
)
TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "normalizer.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
PROCESSOR = ("*processor_config.json",)
LEGAL = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt")
ALL = (*TOKENIZER, *PROCESSOR, *LEGAL, "generation_config.json")


def files_like(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def copy_companions(source: Path, folder: Path, patterns: Iterable[str]) -> None:
    """Their contents: in the Hub's cache they are links."""
    for path in files_like(source, patterns):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
