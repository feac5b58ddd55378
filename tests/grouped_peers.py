"""Stand-ins for Humming's and DeepGEMM's grouped products, which insist on what theirs do."""

import itertools
import json
import types
from importlib.machinery import ModuleSpec

import torch

import scalemul as sm


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def _tile_rows(config, shape_m, gemm_type, use_m_major_input_scale):
    assert not (gemm_type == "indexed" and use_m_major_input_scale)
    return {"block_shape": (config.n // 32, 128, 128)}  # so that the two products' tiles differ


class HummingLayer:
    def __init__(self, n, k, schema, inputs, num_experts, torch_dtype, **padding):
        self.shape, self.has_8_bit_rows = (num_experts, n, k), inputs is not None
        self.humming_config = types.SimpleNamespace(n=n)

    def load_from_tensors(self, tensors):
        if "weight_scale_inv" in tensors:
            self.w = sm.QTensor(tensors["weight"], tensors["weight_scale_inv"], "fp8_block")
            return
        parts = tensors["weight"].view(torch.uint8), tensors["weight_scale"]
        if (whole := tensors.get("weight_scale_2")) is None:
            self.w = sm.QTensor(*parts, "mxfp4")
        else:
            assert whole.shape == self.shape[:1]
            self.w = sm.QTensor(*parts, "nvfp4", global_scale=whole)

    def transform(self):
        assert self.w.shape == self.shape
        self.w = self.w.dequantize()

    def __call__(self, inputs, outputs, input_scale, compute_config, tuning_config, **routing):
        compute, tuning = json.loads(compute_config), json.loads(tuning_config)
        given = [t for t in (inputs, outputs, input_scale, *routing.values()) if torch.is_tensor(t)]
        assert all(t.is_contiguous() for t in given)
        assert (input_scale is not None) == self.has_8_bit_rows
        assert isinstance(tuning["use_pdl"], bool)
        if compute["use_m_major_input_scale"]:
            assert input_scale.shape[1] == len(inputs) + -len(inputs) % 4
            input_scale = input_scale.T[: len(inputs)]
        if self.has_8_bit_rows:
            inputs = sm.QTensor(inputs, input_scale, "fp8_group").dequantize()
        form = {"indexed": self._indexed, "grouped_contiguous": self._contiguous}
        form[compute["gemm_type"]](inputs.float(), outputs, tuning["block_shape"][0], **routing)

    def _indexed(self, a, out, tile, top_k, sorted_ids, expert_ids, num_tokens_padded):
        assert {sorted_ids.dtype, expert_ids.dtype, num_tokens_padded.dtype} == {torch.int32}
        assert (len(out), num_tokens_padded.item()) == (len(a) * top_k, len(sorted_ids))
        for slots, expert in zip(sorted_ids.view(-1, tile), expert_ids.tolist(), strict=True):
            assert 0 <= expert < len(self.w)
            used = slots[slots < len(out)]
            out[used] = (a[used // top_k] @ self.w[expert].T).bfloat16()

    def _contiguous(self, a, out, tile, expert_layout):
        assert len(out) == len(a) == expert_layout[-1]
        for w, (start, stop) in zip(self.w, itertools.pairwise(expert_layout), strict=True):
            out[start:stop] = a[start:stop] @ w.T


def humming_modules():
    return [
        _module("humming"),
        _module("humming.layer", HummingLayer=HummingLayer),
        _module("humming.tune", get_heuristics_config=_tile_rows),
    ]


def deep_gemm_module():
    alignments = []

    def dequantized(a, b, d):
        rows = a[0].shape[-2]
        assert (a[1].stride(-2), d.shape[:-1]) == (1, a[0].shape[:-1])
        assert a[1].shape[-1] == 1 or a[1].stride(-1) == rows
        assert all(t.is_contiguous() for t in (a[0], *b, d))
        return sm.QTensor(*a, "fp8_group").dequantize(), sm.QTensor(*b, "fp8_block").dequantize()

    def masked(a, b, d, masked_m, expected_m):
        assert (masked_m.dtype, d.shape[1] % 128, expected_m > 0) == (torch.int32, 0, True)
        for x, w, y, count in zip(*dequantized(a, b, d), d, masked_m, strict=True):
            y[:count] = x[:count] @ w.T

    def contiguous(a, b, d, owners):
        x, w, tile = *dequantized(a, b, d), alignments[-1]
        assert (owners.dtype, len(owners), len(x) % tile) == (torch.int32, len(x), 0)
        for start in range(0, len(x), tile):  # a tile's first row names its expert
            assert owners[start] >= 0
            d[start : start + tile] = x[start : start + tile] @ w[owners[start]].T

    return _module(
        "deep_gemm",
        set_pdl=lambda on: None,
        set_mk_alignment_for_contiguous_layout=alignments.append,
        get_mn_major_tma_aligned_tensor=lambda scale: scale,
        m_grouped_fp8_gemm_nt_masked=masked,
        m_grouped_fp8_gemm_nt_contiguous=contiguous,
    )
