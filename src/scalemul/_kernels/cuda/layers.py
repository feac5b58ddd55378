"""The tuned kernels of the expert ops."""

from scalemul._kernels.cuda import ragged_decode, ragged_k, ragged_tiled, unsorted
from scalemul._kernels.experts import combine, sort
from scalemul._kernels.experts.layer import Layer

LAYERS = (
    Layer(ragged_decode.SPEC, sort.build, combine.build),
    Layer(ragged_tiled.SPEC, sort.build, combine.build),
    Layer(ragged_tiled.SPEC8, sort.build, combine.build, ragged_tiled.requantizes),
)
SPECS = (
    *(layer.product for layer in LAYERS),
    *(layer.spec() for layer in LAYERS),
    unsorted.SPEC,
    ragged_k.SPEC,
)
