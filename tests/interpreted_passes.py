"""Runs the cases of the passes around the experts' products in Triton's interpreter."""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter

import interpreted
import routing
import scalemul as sm
from expert_passes import CASES
from scalemul._kernels.triton import body, compiler

if __name__ == "__main__":
    interpreted.Builder.create_splat = interpreted.splat_that_keeps_booleans
    interpreter.InterpretedFunction.__call__ = interpreted.quick_call
    compiler.loaded, body.overlap_with_neighbours = interpreted.Interpreted, lambda early: None
    torch._C._cuda_getDevice = torch._C._cuda_getCurrentRawStream = lambda *index: None
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # for speed
    np.seterr(all="ignore")
    torch.manual_seed(0)
    for case in (*CASES, *routing.CASES):
        case.check(sm.Target("gfx950"), "cpu")
        print(f"right: {case}")
