"""What a captured step and a paged cache need of transformers' internals, from 5.17 on."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module

_MASKED = ("sdpa", "eager")  # attention that takes a mask of numbers to add
_ROTATE = "apply_rotary_pos_emb"
_REPLACED = "scalemul"  # the name of an attention implementation
_PLAIN_LAYERS = (
    *("full_attention", "sliding_attention"),
    *("DynamicLayer", "DynamicSlidingWindowLayer"),
    "DummyLayer",  # it uses an earlier layer's keys and values
)


def cache_argument(model: Any) -> str:
    """What `forward` calls its cache of keys and values."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def has_static_shapes(model: Any) -> bool:
    """Whether a step over a static cache runs the same kernels whatever the token."""
    return bool(model._can_compile_fullgraph) and model.config._attn_implementation in _MASKED


def attention_windows(model: Any) -> dict[str, int | None] | int | None:
    """How far back attention looks, with None for all the way: by kind of layer, if it has kinds.

    transformers' cache keeps to a config's window even if the model has none, and so does this.
    """
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if (kinds := getattr(config, "layer_types", None)) is None:
        return window
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}


def own_cache(model: Any, rounding: Callable[[Tensor], Tensor] | None = None) -> Any:
    """The one that `generate` would make, which may take keys and values through `rounding`."""
    import transformers

    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    if rounding is not None:
        own = cache.update
        cache.update = lambda k, v, *args, **kwargs: own(rounding(k), rounding(v), *args, **kwargs)
    return cache


def other_state(model: Any) -> str | None:
    """A kind of layer that is not plain attention over keys and values, if it has one."""
    config = model.config.get_text_config()
    is_chunked = getattr(config, "attention_chunk_size", None) is not None
    kinds = getattr(config, "layer_types", None) or ["chunked_attention"] * is_chunked
    kinds = [*kinds, *(type(layer).__name__ for layer in own_cache(model).layers)]
    return next((kind for kind in kinds if kind not in _PLAIN_LAYERS), None)


def gathering_experts(model: Any) -> contextlib.AbstractContextManager[None]:
    """Dense experts copy the weights that a token chose, as when transformers decodes on a GPU."""
    return model._optimize_model_for_decode()


def fixed_cache(layers: int, length: int, position: Tensor) -> Any:
    """A static cache whose layers all write one token at `position` [1], which they only read.

    None of them slides: such a layer counts its tokens in Python, which a graph does not run.
    """
    import transformers

    class Layer(transformers.StaticLayer):
        def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
            return self.keys.index_copy_(2, position, keys), self.values.index_copy_(
                2, position, values
            )

        def fill(self, keys: Tensor, values: Tensor) -> None:
            if not self.is_initialized:
                self.lazy_initialization(keys, values)
                self.cumulative_length = position[0]
            self.keys[:, :, : keys.shape[2]] = keys
            self.values[:, :, : keys.shape[2]] = values

    return transformers.Cache(layers=[Layer(length) for _ in range(layers)])


def norm_epsilon(module: Module) -> float | None:
    """None unless it is one of transformers' own RMS norms."""
    is_own = type(module).__module__.startswith("transformers.")
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    return eps if is_own and type(module).__name__.endswith("RMSNorm") else None


@contextlib.contextmanager
def wrapping_rotations(model: Module, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Each model's file has its own function for that, which its attention calls by name."""
    with contextlib.ExitStack() as stack:
        for file in {sys.modules[type(module).__module__] for module in model.modules()}:
            if file.__name__.startswith("transformers.models.") and hasattr(file, _ROTATE):
                stack.enter_context(patch.object(file, _ROTATE, wrap(getattr(file, _ROTATE))))
        yield


@contextlib.contextmanager
def wrapping_attention(attend: Callable[..., Tensor]) -> Iterator[None]:
    """`attend(query, key, value, mask, scale)` takes the plain calls of "sdpa" for one token."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as FUNCTIONS

    own = FUNCTIONS["sdpa"]

    def attention(module: Module, *tensors: Tensor, **options: Any) -> Any:
        extras = (options.get(name) for name in ("position_bias", "softcap", "s_aux"))
        is_plain = len(tensors) == 4 and all(extra is None for extra in extras)
        if is_plain and tensors[3] is not None and tensors[3].shape[:3] == (1, 1, 1):
            return attend(*tensors, options.get("scaling")), None
        return own(module, *tensors, **options)

    with patch.dict(FUNCTIONS._local_mapping, sdpa=attention):
        yield


@contextlib.contextmanager
def attending_by(model: Any, implementation: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before


class AttentionCall(NamedTuple):
    """One layer's. Its q, k and v are [tokens, heads, dim], and none is rotated yet."""

    layer: int
    q: Tensor
    k: Tensor
    v: Tensor
    cos_sin: Tensor  # a row for each token
    options: dict[str, Any]  # as the attention ops name them


@contextlib.contextmanager
def replacing_attention(model: Any, attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """For one pass of one sequence, with no cache of transformers'. `attend` also rotates."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as MASKS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as FUNCTIONS

    put_off: list[tuple[Tensor, ...]] = []
    tables: dict[Tensor, Tensor] = {}  # by their cosines, which layers share

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        put_off.append((q, k, cos, sin))
        return q, k

    # Not every model gives attention its window, but each gives every layer its mask.
    def window_as_mask(local_size: int | None = None, **_: Any) -> int | None:
        return local_size

    def attention(
        module: Any, q: Tensor, k: Tensor, v: Tensor, window: int | None, **given: Any
    ) -> tuple[Tensor, None]:
        if len(put_off) != 1 or put_off[0][0] is not q or put_off[0][1] is not k:
            raise NotImplementedError("attention does not come straight after a rotary embedding")
        *_, cos, sin = put_off.pop()
        if cos not in tables:
            half = q.shape[-1] // 2  # most models hold each angle twice
            tables[cos] = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=-1)
        options = {"softmax_scale": given["scaling"], "window": window}
        options |= {"logit_cap": given.get("softcap"), "sinks": given.get("s_aux")}
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        return attend(AttentionCall(module.layer_idx, q, k, v, tables[cos], options))[None], None

    with (
        wrapping_rotations(model, lambda own: rotate),
        patch.dict(MASKS._global_mapping, {_REPLACED: window_as_mask}),
        patch.dict(FUNCTIONS._local_mapping, {_REPLACED: attention}),
        attending_by(model, _REPLACED),
    ):
        yield
