"""The ops: their checks, their eager path and their place in torch.compile and autograd."""
