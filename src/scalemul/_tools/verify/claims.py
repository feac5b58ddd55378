"""Which kernels and signatures the filters leave."""

from collections.abc import Sequence

from scalemul._errors import NoKernelFoundError
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat, formats_named
from scalemul._selection import registry
from scalemul._selection.problem import check_op
from scalemul._selection.spec import KernelSpec

Claims = dict[KernelSpec, list[FormatSignature]]


def claims_matching(kernels: Sequence[str], ops: Sequence[str], formats: Sequence[str]) -> Claims:
    """An empty filter lets everything through. A format may be in any role."""
    for op in ops:
        check_op(op)
    wanted = {format for name in formats for format in formats_named(name)}
    return {
        spec: sorted((each for each in spec.signatures if _has_any(each, wanted)), key=str)
        for spec in _kernels_named(kernels)
        if not ops or spec.op in ops
    }


def _kernels_named(names: Sequence[str]) -> list[KernelSpec]:
    specs = {spec.name: spec for spec in registry.all_kernels()}
    for name in names:
        if name not in specs:
            raise NoKernelFoundError(f"kernel is {name!r}; expected one of {', '.join(specs)}")
    return [spec for name, spec in specs.items() if not names or name in names]


def _has_any(signature: FormatSignature, formats: set[TensorFormat]) -> bool:
    return not formats or any(format in formats for _, format in signature.roles)
