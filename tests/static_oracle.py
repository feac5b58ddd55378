"""Activations under a static scale, worked out apart from scalemul's quantizers."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def statically_rounded(x, act, scale):
    """The float64 values that a product sees."""
    scale = torch.as_tensor(scale, dtype=torch.float32).cpu()
    quotient = x.float().cpu() / scale
    if act == "int8_tensor":
        return quotient.round().clamp(-127, 127).double() * scale
    if act == "nvfp4":
        blocks = quotient.unflatten(-1, (-1, 16))
        own = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448)
        own = own.to(torch.float8_e4m3fn).double()
        distances = ((blocks / own).abs()[..., None] - _E2M1).abs()
        distances[..., 1::2] += 1e-7  # a tie goes to the even code
        return (blocks.sign() * _E2M1[distances.argmin(-1)] * own).flatten(-2) * scale
    dtype = torch.float8_e5m2 if act.startswith("e5m2") else torch.float8_e4m3fn
    largest = torch.finfo(dtype).max
    return quotient.clamp(-largest, largest).to(dtype).double() * scale
