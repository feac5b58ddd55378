"""The tuned kernels: CUDA C++ in csrc/, compiled by NVRTC on first use and planned in Python."""
