"""The portable kernels' expert layers."""

from dataclasses import replace

from scalemul._kernels.experts import combine, sort
from scalemul._kernels.experts.layer import Layer
from scalemul._kernels.triton import grouped, matmul
from scalemul._selection.expert_problems import MoeProblem
from scalemul._selection.spec import KernelSpec


def _layer_of(product: KernelSpec) -> KernelSpec:
    return Layer(product, sort.build, combine.build, grouped.requantizes).spec()


SPEC, SCALED_SPEC = _layer_of(grouped.SPEC), _layer_of(grouped.SCALED_SPEC)
# It may be that only one of the two products scales by element, and the other must not object.
_EITHER_WAY = _layer_of(grouped.for_rows(replace(matmul.DEQUANT_SPEC, rejects=matmul.lacks_bf16)))


def _dequant_rejects(problem: MoeProblem) -> str | None:
    return _EITHER_WAY.rejects(problem) if SPEC.rejects(problem) else matmul.NO_NEED_TO_DEQUANTIZE


SPECS = SPEC, replace(_EITHER_WAY, rejects=_dequant_rejects), SCALED_SPEC
