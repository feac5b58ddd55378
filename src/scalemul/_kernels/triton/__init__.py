"""The portable kernels. Only the files that hold their bodies and parts import Triton on load."""
