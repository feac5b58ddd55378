"""Fine-tunes a model whose weights stay in 4 bits, with LoRA adapters in plain PyTorch.

python examples/lora.py --text tests/fixtures/passage.txt
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers import AutoTokenizer

import scalemul as sm


class Adapted(Module):
    """A frozen layer plus a low-rank update, which starts at zero."""

    def __init__(self, frozen: sm.nn.QuantLinear, rank: int) -> None:
        super().__init__()
        self.frozen, device = frozen, frozen.weight.device
        self.down = Linear(frozen.in_features, rank, bias=False, device=device)
        self.up = Linear(rank, frozen.out_features, bias=False, device=device)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        # The adapters are FP32, since BF16 would round away small steps.
        return self.frozen(x) + self.up(self.down(x.float())).to(x.dtype)


def add_adapters(model: Module, rank: int) -> None:
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, sm.nn.QuantLinear):
            model.set_submodule(name, Adapted(module, rank))


def loss_of(model: Module, batch: Tensor) -> Tensor:
    batch = batch.to(model.device)
    return model(batch, labels=batch, use_cache=False).loss


def megabytes(tensors: Iterable[Tensor]) -> str:
    return f"{sum(t.nbytes for t in tensors) / 1e6:.2f} MB"


def report_memory(model: Module) -> None:
    weights = [m.weight for m in model.modules() if isinstance(m, sm.nn.QuantLinear)]
    wide = sum(2 * w.shape.numel() for w in weights) / 1e6
    parameters = list(model.parameters())
    print(f"quantized weights: {megabytes(weights)} ({wide:.2f} MB in BF16)")
    print(f"other frozen weights: {megabytes(p for p in parameters if not p.requires_grad)}")
    print(f"adapters: {megabytes(p for p in parameters if p.requires_grad)}")
    if model.device.type == "cuda":
        print(f"peak on the GPU: {torch.cuda.max_memory_allocated() / 1e6:.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to learn from")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3, help="AdamW's learning rate")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"--text is {arguments.text}; expected a file")
    for name, least in {"steps": 1, "rank": 1, "length": 2, "batch": 1}.items():
        if (value := getattr(arguments, name)) < least:
            parser.error(f"--{name} is {value}; expected {least} or more")
    try:
        text = arguments.text.read_text("utf-8-sig")
    except UnicodeError as error:
        parser.error(f"--text is {arguments.text}; expected UTF-8 ({error})")

    model = sm.from_pretrained(arguments.model, format="mxfp4", device=arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if len(tokens) < arguments.length:
        parser.error(f"--text has {len(tokens)} tokens; expected at least {arguments.length}")
    sequences = tokens.unfold(0, arguments.length, 1)

    # Each step draws other sequences, so only a fixed sample shows the progress.
    sample = sequences[:: arguments.length][: arguments.batch]
    with torch.no_grad():
        before = loss_of(model, sample)

    torch.manual_seed(0)
    add_adapters(model.train(), arguments.rank)
    adapters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=arguments.lr)
    for step in range(1, arguments.steps + 1):
        loss = loss_of(model, sequences[torch.randint(len(sequences), (arguments.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

    with torch.no_grad():
        after = loss_of(model.eval(), sample)
    print(f"on the start of the text: {before:.3f} before, {after:.3f} after")
    report_memory(model)


if __name__ == "__main__":
    main()
