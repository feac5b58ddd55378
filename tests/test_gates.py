"""supports, traits and priority bands."""

import pickle

import pytest
import torch

import scalemul as sm
from oracle import FP8_DTYPES, block_format, make_tensor, make_weight
from routes import K, N, amid_nan
from scalemul._targets.table import GPUS


def supports(target, **changes):
    return sm.supports("matmul", target=target, **{"a": "bf16", "b": "fp8_block"} | changes)


def register(name="mine", **fields):
    signatures = sm.format_signatures(a="bf16", b="fp8_block")
    sm.register_kernel(name=name, op="matmul", signatures=signatures, **fields)(print)


@pytest.mark.parametrize("layout", ["forward", "input_gradient", "weight_gradient"])
@pytest.mark.parametrize("target", GPUS)
def test_every_element_is_a_weight_on_every_target(target, layout):
    own = {
        sm.fp8_dtype(name, target) for name in ("e4m3", "e5m2") if target not in ("sm_80", "sm_86")
    }
    for element, dtype in FP8_DTYPES.items():
        for a in ("bf16", "fp16"):
            support = supports(target, a=a, b=block_format(128, 128, element), layout=layout)
            assert support
            assert (support.native, support.reason) == (dtype in own, None)
            assert support.kernel != "reference"


def test_the_reference_is_never_native():
    assert supports("sm_90").native
    assert repr(supports("sm_90", kernel="reference")) == "yes, emulated, by reference"


def test_a_no_has_its_reason():
    support = supports("sm_90", b="fp16")
    assert (bool(support), support.native, support.kernel) == (False, False, None)
    assert support.reason.endswith("triton_scaled, reference: does not take a=bf16, b=fp16")
    assert not supports("sm_90", a="fp8_block", kernel="torch_mm")
    assert "needs tma and wgmma" in supports("sm_89", kernel="cuda_tiled").reason
    assert "wgmma needs sm_90, not sm_120" in supports("sm_120", instruction="wgmma").reason


def test_sizes_count_only_if_they_are_given():
    assert supports("sm_80", kernel="cuda_decode")
    assert "M is 17" in supports("sm_80", kernel="cuda_decode", m=17).reason
    assert "K is 40" in supports("sm_80", kernel="cuda_decode", k=40).reason


def test_a_layout_is_that_of_its_product():
    x, dy, w = make_tensor((32, K)), make_tensor((32, N)), make_weight(N, K)
    xq = sm.quantize(x, "fp8_block")
    products = {"forward": (x, w.T), "input_gradient": (dy, w), "weight_gradient": (dy.T, xq)}
    for layout, (a, b) in products.items():
        sizes = dict(zip("mkn", (len(a), *b.shape), strict=True))
        described = {"a": "bf16", "b": "fp8_block", "layout": layout} | sizes
        real = sm.select_kernel("matmul", target="sm_90", a=a, b=b)
        assert sm.select_kernel("matmul", target="sm_90", **described) == real
        assert bool(supports("sm_90", a=a, b=b, kernel="cuda_tiled")) == (layout == "forward")


@pytest.mark.parametrize(
    ("name", "kernel", "library", "old", "enough", "reason"),
    [
        ("sm_90", "cuda_tiled", "cuda", "11.8", "12", "needs CUDA 12.0 or later, not 11.8"),
        ("sm_120", "cuda_decode", "cuda", "12.6", "12.8", "needs CUDA 12.8 or later, not 12.6"),
        ("sm_121", "cuda_decode", "cuda", "12.8", "12.10", "needs CUDA 12.9 or later, not 12.8"),
        ("gfx942", "triton", "triton", "3.5.1", "3.6.0", "needs Triton 3.6 or later, not 3.5.1"),
        ("sm_80", "triton", "triton", "0", "3.10", "Triton is not installed"),
    ],
)
def test_both_sides_of_a_version(name, kernel, library, old, enough, reason):
    assert supports(sm.Target(name, **{library: enough}), kernel=kernel)
    behind = sm.Target(name, **{library: old})
    assert supports(behind, kernel=kernel).reason == f"{kernel}: {reason}"
    assert supports(behind).kernel not in (None, kernel)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": "fast"}, sm.NoKernelFoundError, "expected one of cuda_decode"),
        ({"layout": "TN"}, sm.FormatError, "expected one of forward, input_gradient"),
        ({"b": "fp7"}, sm.FormatError, "fp8_block"),
        ({"m": 0}, sm.FormatError, "m is 0"),
        ({"k": 10**400}, sm.FormatError, "k is over"),
    ],
    ids=["kernel", "layout", "format", "size", "huge"],
)
def test_a_slip_is_an_error_and_not_a_no(changes, error, message):
    with pytest.raises(error, match=message):
        supports("sm_90", **changes)


def test_the_error_carries_the_reasons_that_explain_gives():
    call = {"target": "sm_80", "a": "bf16", "b": "fp8_block", "m": 99, "n": N, "k": K}
    with pytest.raises(sm.NoKernelFoundError) as caught:
        sm.select_kernel("matmul", kernel="cuda_decode", **call)
    reason = sm.explain("matmul", **call).rejected["cuda_decode"]
    assert pickle.loads(pickle.dumps(caught.value)).rejected == {"cuda_decode": reason}


X, W = make_tensor((8, K)), make_weight(N, K)


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize(
    ("traits", "changes", "reason"),
    [
        ({"backends": "cuda"}, {"target": "gfx950"}, "needs an NVIDIA GPU, not gfx950"),
        ({"features": ["e4m3"]}, {"target": "sm_86"}, "needs e4m3, which sm_86 lacks"),
        (
            {"versions": {"cublaslt": "13.6.0.2"}},
            {"target": sm.Target("sm_120", cublaslt="13.6")},
            "needs cuBLASLt 13.6.0.2 or later, not 13.6",
        ),
        ({"max_m": 8}, {"a": make_tensor((9, K))}, "M is 9, and it takes at most 8"),
        ({"k_multiple": 64}, {"a": X[:, :96], "b": W.narrow(1, 0, 96).T}, "K is 96"),
        ({"contiguous_rows": True}, {"a": amid_nan(X, step=2)}, "a has a stride of 2"),
        ({"alignment": 8}, {"a": amid_nan(X, margin=2)}, "a's rows are 4-byte aligned"),
        ({"block_offset_multiple": 128}, {"b": W.narrow(0, 64, 8).T}, "b starts at (64, 0)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_trait(traits, changes, reason):
    register(traits=traits)
    call = {"target": "sm_90", "a": X, "b": W.T}
    assert sm.explain("matmul", **call).kernel == "mine"
    assert sm.explain("matmul", **call | changes).rejected["mine"].startswith(reason)


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"dtype": torch.bfloat16}, "traits has 'dtype'; expected some of backends"),
        ({"features": "wgma"}, "features is 'wgma'; expected some of .*wgmma"),
        ({"versions": {"cudnn": "9"}}, "expected a dict of cuda, cublaslt, triton"),
        ({"versions": {"cuda": 12.9}}, "expected a version"),
        ({"k_multiple": 0}, "k_multiple is 0"),
        ({"alignment": 32}, "expected a power of two up to 16"),
        ({"contiguous_rows": "no"}, "expected True or False"),
    ],
)
def test_unsound_traits(traits, message, scratch_registry):
    with pytest.raises(sm.FormatError, match=message):
        register(traits=traits)


@pytest.mark.parametrize(
    ("band", "wins_on"),
    [
        ("reference", []),
        ("portable", ["cpu"]),
        ("tuned", ["cpu", "gfx950"]),
        ("plugin", ["cpu", "gfx950", "sm_90"]),
    ],
)
def test_priority_bands(band, wins_on, scratch_registry):
    register(priority=band)
    assert [t for t in ("cpu", "gfx950", "sm_90") if supports(t).kernel == "mine"] == wins_on


def test_signatures_are_the_product_of_each_role_s_formats():
    formats = iter(["fp8_block", block_format(64, 64)])
    assert set(map(str, sm.format_signatures(a=["bf16", "fp16"], b=formats))) == {
        f"a={a}, b={b}" for a in ("bf16", "fp16") for b in ("fp8_block", "e4m3[64x64]")
    }
    with pytest.raises(sm.FormatError, match="b is 'fp9'"):
        sm.format_signatures(a="bf16", b=["fp9"])
