"""The quantizers: one definition in PyTorch, and Triton kernels that give the same bits."""
