"""The portable kernel. Only matmul.py may be imported without Triton."""
