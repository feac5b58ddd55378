"""Bad input raises an error that names the operand, what it was and what was expected."""

import re

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map

import scalemul as sm
from oracle import make_tensor, make_weight
from routes import K, N

X, W = make_tensor((3, K)), make_weight(N, K)
BIAS, OUT, DENSE = make_tensor(N), make_tensor((3, N)), make_tensor((N, K))
STACK = sm.quantize(torch.ones(2, N, K), "fp8_block")
FLOATS = "expected torch.bfloat16, float16 or float32"
NAMES = "expected a TensorFormat or one of bf16, fp16, fp32, fp8_tensor, ... int8_block"


def cases(table):
    return pytest.mark.parametrize(("message", "call"), table.items(), ids=list(table))


def raises(message, error=sm.FormatError):
    """The message starts with these words; ... stands for any."""
    return pytest.raises(error, match="^" + ".*".join(map(re.escape, message.split(" ... "))))


LINEAR = {
    "x is a list; expected a QTensor or a torch.Tensor": {"x": [1.0]},
    "x has shape [576, 192]; expected [..., 576], since w has K = 576": {"x": W.T},
    "w is on cpu; expected meta, where x is": {"x": W.to("meta")},
    "out has shape [3, 192]; expected [2, 192, 192]": {"x": STACK, "out": OUT},
    "x is a torch.sparse_coo tensor; expected a strided one": {"x": X.to_sparse()},
    "x has shape [3, 575]; expected [..., 576], since w has K = 576": {"x": X[:, 1:]},
    "x has shape [0, 5]; expected [..., 576]": {"x": X[:0, :5]},
    "x has shape []; expected [..., 576]": {"x": X[0, 0]},
    "x has shape [3, 576]; expected [..., 192], since w has K = 192": {"w": W.T},
    f"x has dtype torch.float64; {FLOATS}": {"x": X.double()},
    f"x has dtype torch.int8; {FLOATS}": {"x": X.to(torch.int8)},
    "w is a NoneType; expected a QTensor or a torch.Tensor": {"w": None},
    "w has shape [2, 192, 576]; expected [N, K]": {"w": STACK},
    "w has shape [576]; expected [N, K]": {"w": DENSE[0]},
    f"w has dtype torch.float8_e4m3fn; {FLOATS}; wrap 8-bit data ... QTensor": {"w": W.data},
    "w has dtype torch.float16; expected torch.bfloat16, as x has": {"w": DENSE.half()},
    "w is on meta; expected cpu, where x is": {"w": W.to("meta")},
    "bias is a float; expected a torch.Tensor": {"bias": 1.0},
    "bias has shape [191]; expected [192]": {"bias": BIAS[1:]},
    "bias has shape [1, 192]; expected [192]": {"bias": BIAS[None]},
    f"bias has dtype torch.int64; {FLOATS}": {"bias": BIAS.long()},
    "bias is on meta; expected cpu, where x is": {"bias": BIAS.to("meta")},
    "out is a tuple; expected a torch.Tensor": {"out": (OUT,)},
    "out has shape [192, 3]; expected [3, 192]": {"out": OUT.T},
    f"out has dtype torch.float64; {FLOATS}": {"out": OUT.double()},
    "out has dtype torch.bfloat16; expected out_dtype, torch.float16": {
        "out": OUT,
        "out_dtype": torch.float16,
    },
    "out is on meta; expected cpu, where x is": {"out": OUT.to("meta")},
    "out has strides [0, 1] for shape [3, 192]; expected elements that do not overlap": {
        "out": OUT[0].expand(3, N)
    },
    "out has strides [191, 1] ... do not overlap": {"out": OUT.as_strided((3, N), (N - 1, 1))},
    f"the result (out_dtype) has dtype torch.int32; {FLOATS}": {"out_dtype": torch.int32},
    f"the result (out_dtype) has dtype 'bf16'; {FLOATS}": {"out_dtype": "bf16"},
    f"the result (out_dtype) has dtype []; {FLOATS}": {"out_dtype": []},
    "kernel is ['triton']; expected a kernel's name or None": {"kernel": ["triton"]},
    "kernel is 0; expected a kernel's name or None": {"kernel": 0},
}


@cases(LINEAR)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_linear(message, call, needs_grad):
    good = {"x": X, "w": W, "bias": BIAS.clone().requires_grad_(needs_grad)}
    sm.linear(**good)  # a plan for the good call must not let the bad one through
    with raises(message):
        sm.linear(**good | call)


@cases(
    {
        "w.data has dtype torch.float32; expected torch.float8_e4m3fn": torch.Tensor.float,
        "w.scale has dtype torch.float16; expected torch.float32": torch.Tensor.half,
        "w.scale has shape [1, 5]; expected [2, 5]": lambda t: t[:1] if len(t) == 2 else t,
        "w.scale is on meta; expected cpu": lambda t: t.to("meta") if len(t) == 2 else t,
        "w.scale is a TwoTensor; expected a plain": lambda t: TwoTensor(t, t) if len(t) == 2 else t,
    }
)
def test_a_weight_that_a_pytree_map_has_spoiled(message, call):
    sm.linear(X, W)
    with raises(message):
        sm.linear(X, tree_map(call, W))
    sm.linear(W, W)
    with raises(message.replace("w.", "x.")):
        sm.linear(tree_map(call, W), W)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor(layout):
    with raises("x is a nested tensor; expected a strided one"):
        sm.linear(torch.nested.nested_tensor([X, X[:1]], layout=layout), W)


@pytest.mark.gpu
@pytest.mark.parametrize("stray", ["w", "bias", "out"])
def test_an_operand_left_on_the_cpu(stray):
    on_cpu = {"x": X, "w": W, "bias": BIAS, "out": OUT}
    on_gpu = {name: operand.to("cuda:0") for name, operand in on_cpu.items()}
    with raises(f"{stray} is on cpu; expected cuda:0, where x is"):
        sm.linear(**on_gpu | {stray: on_cpu[stray]})


@cases(
    {
        "a has shape [3, 576]; expected [..., 192], since b has K = 192": lambda: sm.matmul(X, W),
        "b has shape [2, 192, 576]; expected [K, N]": lambda: sm.matmul(X, STACK),
        "b is a str; expected a QTensor or a torch.Tensor": lambda: sm.matmul(X, "w"),
        "a has shape [192, 576]; expected [..., 192], since b has K = 192": lambda: sm.matmul(W, W),
    }
)
def test_matmul(message, call):
    with raises(message):
        call()


@cases(
    {
        f"format is 'fp8'; {NAMES}": {"format": "fp8"},
        "format is bf16, which has no scales; expected one like ... fp8_block": {"format": "bf16"},
        "data is a list; expected a torch.Tensor": {"data": []},
        "data has dtype torch.uint8; expected torch.float8_e4m3fn for fp8_block": {
            "data": W.data.view(torch.uint8)
        },
        "data has dtype torch.float8_e5m2; expected torch.float8_e4m3fn": {
            "data": W.data.view(torch.float8_e5m2)
        },
        "data has shape [576]; expected [N, K] or a stack": {"data": W.data[0]},
        "scale is a float; expected a torch.Tensor": {"scale": 1.0},
        "scale has dtype torch.float64; expected one of torch.float32": {"scale": W.scale.double()},
        "scale is on meta; expected cpu, where data is": {"scale": W.scale.to("meta")},
        "scale has shape [5, 2]; expected [2, 5] for fp8_block data of shape [192, 576]": {
            "scale": W.scale.T
        },
        "scale has shape [1, 4]; expected [2, 5]": {"scale": W.scale[:1, :4]},
        "scale has shape [2, 5]; expected [2, 2, 5]": {"data": STACK.data},
        "scale has shape [2, 5]; expected [1, 1] for fp8_tensor": {"format": "fp8_tensor"},
        "scale has shape [2, 5]; expected [192, 5] for fp8_group": {"format": "fp8_group"},
        "scale has shape [576]; expected [192, 1]": {"format": "fp8_row", "scale": torch.ones(K)},
        "data has dtype torch.float8_e4m3fn; expected torch.int8": {"format": "int8_block"},
    }
)
def test_wrapping(message, call):
    with raises(message):
        sm.QTensor(**{"data": W.data, "scale": W.scale, "format": "fp8_block"} | call)


@cases(
    {
        "dim is 2; expected -2 to 1": lambda: W.narrow(2, 0, 1),
        "start is 100 and length is 93; expected a range within 192": lambda: W.narrow(0, 100, 93),
        "start is -193 and length is 1; expected a range within 192": lambda: W.narrow(0, -193, 1),
        "start is 5 and length is -1; expected a range within 576": lambda: W.narrow(1, 5, -1),
        "length is 96.0; expected an int": lambda: W.narrow(0, 0, N / 2),
        "dtype is torch.float16; expected torch.float8_e4m3fnuz": lambda: W.to(torch.float16),
        "device is 1.5; expected a device": lambda: W.to(1.5),
        f"the result has dtype torch.int8; {FLOATS}": lambda: W.dequantize(torch.int8),
        f"format is None; {NAMES}": lambda: sm.quantize(DENSE, None),
        "t is a QTensor; expected a torch.Tensor": lambda: sm.quantize(W, "fp8_block"),
        f"t has dtype torch.int64; {FLOATS}": lambda: sm.quantize(DENSE.long(), "fp8_block"),
        "t has shape [192]; expected [N, K] or a stack": lambda: sm.quantize(BIAS, "fp8_block"),
        "dim is 0; expected one of t's last two": lambda: sm.quantize(X[None], "fp8_block", dim=0),
        "block is (128, 100); expected (rows, columns), each one of (1, 16, 32, 64, 128, 256)": (
            lambda: sm.ScaleFormat((128, 100))
        ),
        "block is (128, None); expected": lambda: sm.ScaleFormat((128, None)),
        "block is 128; expected (rows, columns)": lambda: sm.ScaleFormat(128),
        "element is 'e5m3'; expected one of bf16, fp16, fp32, e4m3": lambda: sm.TensorFormat(
            "e5m3"
        ),
        "element is []; expected one of": lambda: sm.TensorFormat([]),
        "scale is None; expected a ScaleFormat for e4m3": lambda: sm.TensorFormat("e4m3"),
        "scale is ... expected None for bf16": lambda: sm.TensorFormat("bf16", W.format.scale),
        f"b is 'fp9'; {NAMES}": lambda: sm.format_signature(a="bf16", b="fp9"),
    }
)
def test_tensors_and_formats(message, call):
    with raises(message):
        call()


@cases(
    {
        "op is 'conv'; expected one of matmul": {"op": "conv"},
        "the roles are ['a', 'b', 'c']; expected ['a', 'b'] for matmul": {"c": "bf16"},
        f"a is torch.bfloat16; {NAMES}": {"a": torch.bfloat16},
        "m is None; expected a size of 1 or more": {"m": None},
        "n is 0; expected a size of 1 or more": {"n": 0},
        "k is True; expected a size of 1 or more": {"k": True},
        "target is 'sm_9'; expected a torch device or one of cpu, ... gfx950": {"target": "sm_9"},
        "target is 'cuda:99', which this machine lacks; expected": {"target": "cuda:99"},
        f"the result (out_dtype) has dtype torch.int8; {FLOATS}": {"out_dtype": torch.int8},
        "kernel is []; expected a kernel's name or None": {"kernel": []},
        "a and b are an operand and a format; expected two of either": {"a": X},
        "m, n or k is given beside the operands; expected one or the other": {"a": X, "b": W.T},
    }
)
@pytest.mark.parametrize("query", [sm.select_kernel, sm.explain])
def test_queries(query, message, call):
    with raises(message):
        query(**{"op": "matmul", "a": "bf16", "b": "fp8_block", "m": 1, "n": N, "k": K} | call)


@cases(
    {
        "name is None; expected str": {"name": None},
        "op is 'conv'; expected one of matmul": {"op": "conv", "signatures": []},
        "signatures is ... expected Collection": {"signatures": sm.format_signature(a="bf16")},
        "signatures holds 'bf16'; expected FormatSignature": {"signatures": ["bf16"]},
        "the roles are ['x']; expected ['a', 'b']": {"signatures": [sm.format_signature(x="bf16")]},
        "build is None; expected Callable": {"build": None},
        "priority is 'high'; expected int": {"priority": "high"},
    }
)
def test_kernel_specs(message, call):
    with raises(message):
        sm.KernelSpec(**{"name": "k", "op": "matmul", "signatures": [], "build": print} | call)


def test_registering(scratch_registry):
    with raises("spec is a dict; expected a KernelSpec"):
        sm.register_kernel({})
    with raises("a kernel named 'triton' is already registered", sm.ScalemulError):
        sm.register_kernel(sm.KernelSpec(name="triton", op="matmul", signatures=[], build=print))


@pytest.mark.parametrize("x", [X, X[:0]], ids=["tokens", "no tokens"])
def test_an_unknown_kernel(x):
    with raises("kernel is 'fast'; expected one of ... reference", sm.NoKernelFoundError):
        sm.linear(x, W, kernel="fast")


def test_a_forced_kernel_gives_its_reason():
    heading = "no kernel for matmul(a=bf16, b=fp8_block), M=3 N=192 K=576, on cpu"
    with raises(f"{heading}\n  cuda_tiled: needs an NVIDIA GPU, not cpu", sm.NoKernelFoundError):
        sm.linear(X, W, kernel="cuda_tiled")


def test_formats_that_no_kernel_takes_list_every_reason():
    with pytest.raises(sm.NoKernelFoundError) as caught:
        sm.select_kernel("matmul", a="bf16", b="fp16", m=1, n=N, k=K)
    assert set(caught.value.rejected.values()) == {"does not take a=bf16, b=fp16"}
    assert str(caught.value).count(": does not take") == len(caught.value.rejected) >= 5


def test_one_base_catches_every_error():
    errors = sm.FormatError, sm.NoKernelFoundError, sm.CheckpointError
    assert all(issubclass(error, sm.ScalemulError) for error in errors)
    assert issubclass(sm.FormatError, ValueError)
