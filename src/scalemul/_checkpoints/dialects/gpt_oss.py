"""`quant_method` "mxfp4": gpt-oss's experts, under transformers' names or OpenAI's own."""

from scalemul._checkpoints.dialects.dialect import MXFP4, Dialect
from scalemul._checkpoints.layer import Scheme
from scalemul._checkpoints.parts import Naming, Parts

OPENAI_NAMING = Naming("_weight.blocks", ("_weight.scales",), has_block_axis=True)


class GptOss(Dialect):
    name = "mxfp4"
    namings = (Naming("_blocks", ("_scales",), has_block_axis=True), OPENAI_NAMING)
    skip_keys = ("modules_to_not_convert",)

    def scheme(self, parts: Parts) -> Scheme:
        if (shape := parts.data.shape)[-1:] != (16,) or len(shape) < 3:
            raise parts.data.error(f"has shape {list(shape)}", "[E, N, K / 32, 16]")
        return Scheme(MXFP4)
