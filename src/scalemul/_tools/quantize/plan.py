"""What will be quantized. Every refusal that headers allow comes here, before any work."""

import math

from scalemul._checkpoints.reading import Checkpoint
from scalemul._checkpoints.writing.schemes import check_width, scheme_of
from scalemul._formats.tensor_format import values_per_byte
from scalemul._models.loading import empty_model
from scalemul._models.quantizing import choose_layers
from scalemul._models.saved_layout import Layout
from scalemul._models.sources import Sources


class Plan:
    def __init__(
        self, checkpoint: Checkpoint, format: str, act: str | None, skip: list[str]
    ) -> None:
        self.checkpoint, self.format, self.act = checkpoint, format, act
        self.scheme = scheme_of("each layer", format, act)
        self.model = empty_model(checkpoint)
        self.sources = Sources(self.model, checkpoint)
        self.sources.names.remember_those_used()
        self.layout = Layout(self.model, self.sources.names)
        choice = choose_layers(self.model, format, act, skip)
        self.linears, self.experts = ({n for names in kind for n in names} for kind in choice)
        self.ignore = list(self.layout.left_dense(self.linears | self.experts))

        # Of a quantized matrix: its name, how many are like it, and its shape.
        matrices = [(name, 1, self.model.get_submodule(name).weight) for name, *_ in choice.linears]
        for name, *_ in choice.experts:
            dense = self.sources.experts[name].dense
            for role, one in dense.views(0).by_role().items():
                matrices.append((self.layout.expert(name, 0, role), dense.size, one.weight))
        self.widths = {name: weight.shape[1] for name, _, weight in matrices}
        for name, width in self.widths.items():
            check_width(name, self.scheme.weight, width)
        for key in self.sources.tensors:
            self.layout.key(key)  # which refuses a tensor that no name would bring back

        self.source_bytes = sum(entry.nbytes for entry in checkpoint.entries.values())
        values = sum(count * math.prod(weight.shape) for _, count, weight in matrices)
        others = sum(parameter.numel() for parameter in self.model.parameters()) - values
        self.fewest_bytes = 2 * others + values // values_per_byte(self.scheme.weight)
