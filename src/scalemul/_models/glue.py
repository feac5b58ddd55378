"""What loading and saving need of transformers' internals, from 5.17 on."""

import copy
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from scalemul._errors import CheckpointError


def meta_model(model_class: Any, config: Any, **options: Any) -> Any:
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config, trust_remote_code=False, **options)
        return model_class._from_config(config, **options)


def compute_constants(model: Any, names: Iterable[str], device: torch.device) -> None:
    """Those that no checkpoint holds, such as rotary frequencies. The rest is still on meta."""
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        zeros = torch.zeros_like(like := getattr(module, leaf), device=device)
        setattr(module, leaf, Parameter(zeros, False) if isinstance(like, Parameter) else zeros)
    for module in model.modules():
        module._is_hf_initialized = False
    with torch.device("cpu"):  # the same bits, whatever the default device
        model.initialize_weights()


def untie(model: Any) -> None:
    """Or a later `tie_weights` would overwrite a head that the checkpoint stores apart."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns of the tensors that the model wants in FP32 when the rest are in `dtype`."""
    return [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]


def may_be_unused(model: Any, key: str) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(inv_freq|position_ids)$"]
    config = model.config.get_text_config()
    count = getattr(config, "num_nextn_predict_layers", None)  # multi-token prediction
    if isinstance(count, int) and count > 0:
        layers = range(config.num_hidden_layers, config.num_hidden_layers + count)
        patterns += [rf"(^|\.)layers\.{layer}\." for layer in layers]
    return any(re.search(pattern, key) for pattern in patterns)


def may_be_missing(model: Any, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_missing or ())


class Names:
    """transformers' rules between the names in a model's checkpoints and those in the model."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._rules = model, get_model_conversion_mapping(model)
        self._converters = [rule for rule in self._rules if hasattr(rule, "operations")]
        self._renamings = [rule for rule in self._rules if not hasattr(rule, "operations")]
        self._reversed: list[Any] | None = None

    def renamed(self, stored: str) -> str:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(stored, self._renamings, [])[0]

    def conversion(self, renamed: str) -> "Conversion | None":
        """How tensors are joined, split or reordered on the way into the model, if this one is."""
        for rule in self._converters:
            target, pattern = rule.rename_source_key(renamed)
            if pattern is not None:
                first, *_ = patterns = rule.target_patterns
                return Conversion(tuple(target.replace(first, p) for p in patterns), rule, pattern)
        return None

    def convert(self, inputs: list[tuple["Conversion", Tensor]]) -> dict[str, Tensor]:
        (first, *_), rule = inputs[0][0].targets, copy.deepcopy(inputs[0][0].rule)
        for conversion, tensor in inputs:
            rule.add_tensor(first, first, conversion.pattern, tensor)
        results = rule.convert(first, model=self._model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}

    def remember_those_used(self) -> None:
        """As transformers does when it loads, so that saving gives the same names back."""
        self._model._weight_conversions = [rule for rule in self._rules if rule.was_used()]

    def stored(self, key: str) -> str:
        """The name under which the model's own checkpoints hold `key`, or one expert's part."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, rename_source_key

        if self._reversed is None:
            if (rules := getattr(self._model, "_weight_conversions", None)) is None:
                rules = get_model_conversion_mapping(self._model, add_legacy=False)
                rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
            renamings = [rule for rule in rules if not hasattr(rule, "operations")]
            self._reversed = [rule.reverse_transform() for rule in reversed(renamings)]
        stored = rename_source_key(key, self._reversed, [], reverse=True)[0]
        conversion = self.conversion(self.renamed(stored))
        if conversion is None or "*" in conversion.pattern:
            return stored
        if not conversion.only_turns_misfits:
            raise CheckpointError(
                f"{key} would be converted again by whoever loads it; expected a model whose "
                "checkpoints hold it as it is"
            )
        return stored

    def stored_roles(self) -> dict[str, str]:
        """What the model's own checkpoints call an expert's gate, up and down."""
        patterns = (pattern for rule in self._converters for pattern in rule.source_patterns)
        if any(pattern.endswith("w1.weight") for pattern in patterns):
            return {"gate": "w1", "up": "w3", "down": "w2"}
        return {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class Conversion(NamedTuple):
    targets: tuple[str, ...]
    rule: Any
    pattern: str

    @property
    def only_turns_misfits(self) -> bool:
        """Whether it is a transpose that leaves a tensor of the model's own shape alone."""
        return all(getattr(step, "check_dims", False) for step in self.rule.operations)


class ExpertsLayout(NamedTuple):
    """How a module of transformers' experts interface holds its stacks."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool  # [E, K, N]
    is_interleaved: bool  # gate and up rows alternate
    takes_copies: bool = False  # a weighted copy of every token for each expert, and no ids

    @property
    def parameters(self) -> dict[str, tuple[str, str]]:
        """The role and the part that each parameter is."""
        roles = "gate_up" if self.has_gate else "up", "down"
        weights = {f"{role}_proj": (role, "weight") for role in roles}
        return weights | {f"{role}_proj_bias": (role, "bias") for role in roles if self.has_bias}


def experts_layout(module: Module) -> ExpertsLayout | None:
    """None for any other module, and for experts that do more than two products and a gate."""
    flags = vars(module)
    if type(module).__name__ == "Llama4TextExperts" and "has_gate" not in flags:
        layout = ExpertsLayout(True, False, True, False, takes_copies=True)
    elif {"has_gate", "has_bias", "is_transposed", "is_concatenated"} <= flags.keys():
        is_interleaved = flags["has_gate"] and not flags["is_concatenated"]
        layout = ExpertsLayout(
            flags["has_gate"], flags["has_bias"], flags["is_transposed"], is_interleaved
        )
    else:
        return None
    is_all = module.state_dict(keep_vars=True).keys() == layout.parameters.keys()
    does_more = flags.get("has_post_expert_norm") or flags.get("_is_expert_parallel")
    return layout if is_all and not does_more else None


def apply_gate(experts: Any, projected: Tensor) -> Tensor:
    """The module's activation, of its first product's result."""
    if not hasattr(experts, "has_gate"):  # Llama 4
        gate, up = projected.chunk(2, dim=-1)
        return up * experts.act_fn(gate)
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
