"""What the tests of gradients share: float64 twins that autograd follows, and what it saved."""

import contextlib

import torch

import scalemul as sm
from expert_oracle import activated, quantized, spans_of
from oracle import values_of

FORMATS = [
    *(f"{element}_{block}" for element in ("fp8", "int8") for block in ("tensor", "row", "group")),
    *("fp8_block", "int8_block", "e5m2_row", "mxfp8", "mxfp4", "nvfp4"),
]
REPACKED = [
    *(("fp8_block", "prepared"), ("mxfp4", "prepared"), ("nvfp4", "prepared")),
    *(("mxfp8", "swizzled"), ("nvfp4", "swizzled")),
]
EVERY_WEIGHT = [(name, "linear") for name in FORMATS] + REPACKED


def learnt(*operands):
    """The dense ones, as leaves that need a gradient."""
    return [t.requires_grad_() for t in operands if isinstance(t, torch.Tensor)]


def twins(*operands):
    """In float64 on the CPU. A twin needs a gradient if its operand does."""
    return [
        t if t is None else values_of(t).cpu().requires_grad_(getattr(t, "requires_grad", False))
        for t in operands
    ]


def gradients(y, leaves, grad, **options):
    leaves = [t for t in leaves if getattr(t, "requires_grad", False)]
    return torch.autograd.grad(y, leaves, grad.to(y), **options)


def assert_gradients(found, expected, tolerance):
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        error = (values_of(ours).cpu() - exact.detach()).norm()
        assert error <= tolerance * exact.norm(), f"gradient {index}: {error / exact.norm():.3g}"
        assert exact.any() or not ours.any()


def rounded(t, act):
    """With the values that `act` leaves, and the gradient of the identity."""
    return t if act is None else t + (values_of(quantized(t.float(), act)) - t).detach()


def exact_grouped(x, w, offsets, bias=None, act=None):
    """It reads nothing past the last offset, and cuts K if `w` is one matrix."""
    axis = 0 if w.ndim == 3 else 1
    spans = spans_of(offsets, x.shape[axis])
    is_used = (torch.arange(x.shape[axis]) < spans[-1].stop).unsqueeze(1 - axis)
    x = rounded(x.where(is_used, 0), act)
    if axis:
        return torch.stack([x[:, span] @ w[:, span].T for span in spans])
    parts = [x[span] @ w[e].T + (0 if bias is None else bias[e]) for e, span in enumerate(spans)]
    return torch.cat([*parts, x.new_zeros(len(x) - spans[-1].stop, w.shape[1])])


def exact_moe(call, x, w_gate_up, w_down, weights, gate_up_bias, down_bias):
    """`call` gives the ids and the options, and the rest are twins."""
    tokens, top_k = rounded(x.flatten(0, -2), call.act), call.ids.shape[-1]
    ids = call.ids.flatten().cpu() - (call.local_experts or (0,))[0]
    each = [(ids == expert).nonzero()[:, 0] for expert in range(len(w_down))]
    slots, offsets = torch.cat(each), torch.tensor([len(own) for own in each]).cumsum(0)
    gate, up = exact_grouped(tokens[slots // top_k], w_gate_up, offsets, gate_up_bias).chunk(2, 1)
    h = torch.mul(*activated(gate, up, call.activation, call.alpha, call.limit))
    act = call.x.format if isinstance(call.x, sm.QTensor) else call.act
    y = exact_grouped(h, w_down, offsets, down_bias, act) * weights.flatten()[slots, None]
    return torch.zeros_like(tokens).index_add(0, slots // top_k, y).view(x.shape)


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


def assert_only_views_of(saved, *operands):
    parts = [part for t in operands if t is not None for part in getattr(t, "_parts", [t])]
    held = {part.untyped_storage().data_ptr() for part in parts}
    assert saved
    assert [t.shape for t in saved if t.untyped_storage().data_ptr() not in held] == []


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)
