"""Checks that every rank runs together: `data_parallel_worker.py FOLDER BACKEND DEVICE`.

torchrun starts it, and each rank prints the checks that it passes. FOLDER holds a model and a text.
The oracle is one process that runs every rank's batches, keeps no quantized weight, and adds the
gradients in the same order. It quantizes the same tensors, so the two agree closely.
"""

import contextlib
import copy
import datetime
import io
import os
import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import scalemul as sm
from scalemul._ops import quantize_eager
from scalemul._training.weight_cache import _sampled
from tiny_models import tiny_model

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_distributed.py"
STEPS, MICRO_BATCHES = 3, 2
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

# A backend and a device. On a GPU gloo can only be counted on to reduce and to broadcast.
CPU, SHARED_GPU, NCCL = ("gloo", "cpu"), ("gloo", "cuda"), ("nccl", "cuda")
CHECKS = {CPU: [], SHARED_GPU: [], NCCL: []}


def check(*worlds):
    def register(function):
        for world in worlds:
            CHECKS[world].append(function)
        return function

    return register


class Block(nn.Module):
    """Two ranks cannot share its 3 experts or 135 rows evenly, and one expert gets no token."""

    def __init__(self):
        super().__init__()
        self.up, self.experts = nn.Linear(72, 135), sm.nn.GroupedLinear(3, 135, 72)

    def forward(self, x):
        offsets = torch.tensor([5, 5, len(x)], dtype=torch.int32, device=x.device)
        return x + self.experts(self.up(x).tanh(), offsets)


class Net(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.embed, self.head = nn.Embedding(61, 72), nn.Linear(72, 61, bias=False)
        self.embed.weight = self.head.weight
        self.layers, self.checkpoints = nn.ModuleList([Block()]), checkpoints

    def forward(self, tokens):
        x = self.embed(tokens[0])
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens[1])


class Moe(nn.Module):
    """gpt-oss's experts are transposed, so their quantized copies are those of a view."""

    def __init__(self, checkpoints):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 1}
        self.model = tiny_model("gpt_oss", **sizes).train()

    @property
    def layers(self):
        return [self.model.model.layers[0].mlp.experts, self.model.model.layers[0]]

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


class Case(NamedTuple):
    recipe: str
    mixed: bool = False  # BF16 products from FP32 parameters: autocast, or FSDP's policy
    caches: bool = True
    checkpoints: bool = False
    reshards: bool = True
    reduces_once: bool = True  # a step, and not for each micro-batch
    kind: type = Net

    def model(self, mesh):
        torch.manual_seed(0)
        model = self.kind(self.checkpoints).to(mesh.device_type)
        return sm.convert_for_training(model, self.recipe, cache_weight=self.caches)

    def sharded(self, mesh):
        model, policy = self.model(mesh), MIXED if self.mixed else MixedPrecisionPolicy()
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=self.reshards)
        return model


def batches_of(mesh, step=0):
    """[rank, micro-batch, 2, 17]. No token comes twice, so no sum is atomic."""
    draws = torch.rand(
        mesh.size(), MICRO_BATCHES, 61, generator=torch.Generator().manual_seed(step)
    )
    return draws.argsort()[..., :34].unflatten(-1, (2, 17)).to(mesh.device_type)


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, fused=True)


def whole_state(model):
    state = model.state_dict()
    return {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()}


def trained_alone(case, mesh, is_ddp):
    model = case._replace(caches=False, checkpoints=False).model(mesh)
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        worker = copy.deepcopy(model)
        if case.mixed and not is_ddp:
            for parameter in worker.parameters():  # as FSDP, it leaves the buffers alone
                parameter.data = parameter.data.bfloat16()
        grads = []
        for tokens in batches_of(mesh, step).flatten(0, 1):
            with torch.autocast(mesh.device_type, torch.bfloat16, case.mixed and is_ddp):
                loss = worker(tokens)
            grads.append(torch.autograd.grad(loss, list(worker.parameters())))
        for parameter, parts in zip(model.parameters(), zip(*grads, strict=True), strict=True):
            each = torch.stack(parts).float().unflatten(0, (mesh.size(), -1))
            parameter.grad = each.sum(1).mean(0) if case.reduces_once else each.mean(0).sum(0)
        optimizer.step()
    return model.state_dict()


def run_micro_batches(model, case, mesh, step=0):
    is_ddp = isinstance(model, DistributedDataParallel)
    for index, tokens in enumerate(batches_of(mesh, step)[mesh.get_rank()], 1):
        reduces = index == MICRO_BATCHES or not case.reduces_once
        if not is_ddp:
            model.set_requires_gradient_sync(reduces)
        with model.no_sync() if is_ddp and not reduces else contextlib.nullcontext():
            with torch.autocast(mesh.device_type, torch.bfloat16, case.mixed and is_ddp):
                loss = model(tokens)
            loss.backward()


def assert_trains_as_one_process(model, case, mesh):
    is_ddp = isinstance(model, DistributedDataParallel)
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        run_micro_batches(model, case, mesh, step)
        optimizer.step()
        optimizer.zero_grad()
    found = whole_state(model.module if is_ddp else model)
    if mesh.get_rank() != mesh.size() - 1:  # the last has seen the first's gradients, or shards
        return
    start, expected = case.model(mesh).state_dict(), trained_alone(case, mesh, is_ddp)
    # Stale weights are off by about a quarter. A GPU may sum some gradients in another order,
    # and a last bit can then change a code.
    limit = 1e-4 if mesh.device_type == "cpu" else 0.05
    for key, tensor in expected.items():
        error = (found[key] - tensor).norm() / (tensor - start[key]).norm()
        assert error < limit, (case, key, error)


@check(CPU, SHARED_GPU, NCCL)
def ddp_trains_as_one_process(mesh):
    for case in (
        Case("fp8_tensor"),
        Case("fp8_row", mixed=True, checkpoints=True),
        Case("fp8_block", mixed=True, caches=False),
        Case("mxfp8", kind=Moe),
    ):
        assert_trains_as_one_process(DistributedDataParallel(case.model(mesh)), case, mesh)


@check(CPU, NCCL)
def fsdp_trains_as_one_process(mesh):
    for case in (
        Case("fp8_tensor", reduces_once=False),
        Case("fp8_row", reshards=False, checkpoints=True),
        Case("fp8_block", mixed=True, checkpoints=True, reduces_once=False),
        Case("mxfp8", mixed=True, reshards=False),
        Case("fp8_tensor", mixed=True, caches=False, checkpoints=True),
        Case("fp8_block", caches=False, reshards=False, reduces_once=False),
        Case("fp8_row", mixed=True, kind=Moe),
    ):
        assert_trains_as_one_process(case.sharded(mesh), case, mesh)


@check(CPU, SHARED_GPU, NCCL)
def a_model_inside_ddp_can_be_converted(mesh):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(checkpoints=False).to(mesh.device_type))
    assert_trains_as_one_process(sm.convert_for_training(model, "fp8_row"), Case("fp8_row"), mesh)


def weight_reads(model, case, mesh):
    """How often the quantizer reads any of the 3 weights, over one step's micro-batches."""
    shapes, reads, run = {each.shape for each in model.parameters()}, [], quantize_eager.run

    def counting(t, recipe, given=(), controls=quantize_eager.UNCONTROLLED, results=None):
        reads.append(t.shape in shapes and (controls.is_needed is None or bool(controls.is_needed)))
        return run(t, recipe, given, controls, results)

    with mock.patch.object(quantize_eager, "run", counting):
        run_micro_batches(model, case, mesh)
    return sum(reads)


@check(CPU, NCCL)
def fsdp_quantizes_a_weight_once_between_updates(mesh):
    for case in (
        Case("fp8_tensor", reduces_once=False),
        Case("fp8_block", mixed=True, checkpoints=True),
        Case("mxfp8", reshards=False),
    ):
        optimizer = make_optimizer(model := case.sharded(mesh))
        assert [weight_reads(model, case, mesh) for _ in range(2)] == [3, 0], case
        optimizer.step()
        assert [weight_reads(model, case, mesh) for _ in range(2)] == [3, 0], case
    case = Case("fp8_row", caches=False)
    assert weight_reads(case.sharded(mesh), case, mesh) == 3 * 2 * MICRO_BATCHES


def unsampled(weight):
    """A mask of one element of the first rank's shard, which the cache does not compare."""
    mask = torch.ones(weight.shape, device=weight.device)
    mask.view(-1)[_sampled(weight.shape, weight.device)] = 0
    return mask * (mask.flatten().cumsum(0) == 1).view_as(mask)


@check(CPU, NCCL)
def fsdp_never_uses_a_stale_weight(mesh):
    def one_element(weight):
        return distribute_tensor(unsampled(weight), mesh, weight.placements)

    def load(model, weight, **options):
        state = {key: t.clone() for key, t in model.state_dict().items()}
        state["layers.0.experts.weight"] += one_element(weight)
        model.load_state_dict(state, **options)

    updates = {
        "a fused step": lambda model, weight: make_optimizer(model).step(),
        "one element": lambda model, weight: weight.add_(one_element(weight)),
        "a local one": lambda model, weight: weight.to_local().add_(one_element(weight).to_local()),
        "foreach, which moves no version": lambda model, weight: torch._foreach_mul_([weight], 0.7),
        "around the version": lambda model, weight: weight.to_local().data.mul_(1.5),
        "a load": load,
        "a load that assigns": lambda model, weight: load(model, weight, assign=True),
    }
    tokens = batches_of(mesh)[0, 0]
    for case in (Case("fp8_row"), Case("fp8_tensor", mixed=True, reshards=False)):
        model, twin = case.sharded(mesh), case._replace(caches=False).model(mesh)
        twin.to(torch.bfloat16 if case.mixed else torch.float32)
        for name, update in updates.items():
            (before := model(tokens)).backward()
            with torch.no_grad():
                update(model, model.layers[0].experts.weight)
            (after := model(tokens)).backward()
            twin.load_state_dict(whole_state(model))
            assert before != after == twin(tokens), (case, name)


@check(CPU, NCCL)
def sharding_before_converting_is_refused(mesh):
    def make():
        return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(mesh.device_type)

    fully_shard((model := make())[1], mesh=mesh)
    with pytest.raises(sm.FormatError, match=r"1 is sharded by FSDP.* before fully_shard"):
        sm.convert_for_training(model)
    assert type(model[0]) is nn.Linear

    fully_shard((model := sm.convert_for_training(make()))[1], mesh=mesh)
    assert sm.convert_for_training(model, "mxfp8")[1].recipe == "mxfp8"

    plan = {"1": parallel.ColwiseParallel()}
    model = parallel.parallelize_module(make(), mesh, plan)
    with pytest.raises(sm.FormatError, match=r"1 holds a DTensor.* Put '1' in skip"):
        sm.convert_for_training(model)
    assert type(model[0]) is nn.Linear
    x = torch.ones(2, 16, device=mesh.device_type)
    assert sm.convert_for_training(model, skip="1")(x).shape == (2, 16 // mesh.size())

    model = parallel.parallelize_module(sm.convert_for_training(make()), mesh, plan)
    with pytest.raises(sm.FormatError, match="is a DTensor; expected a whole tensor"):
        model(x)


@check(CPU, NCCL)
def the_example_learns_alike_under_ddp_and_fsdp(mesh):
    folder, curves = sys.argv[1], []
    for style in ("ddp", "fsdp"):
        options = f"--parallel {style} --steps 4 --length 16 --batch-size 2 --lr 0.005".split()
        with (
            mock.patch.object(sys, "argv", ["", folder, f"{folder}/text", *options]),
            mock.patch.object(dist, "init_process_group"),  # this one's goes on
            mock.patch.object(dist, "destroy_process_group"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        curves.append([float(line.split()[-1]) for line in printed.getvalue().splitlines()])
    ddp, fsdp = curves
    if mesh.get_rank() == 0:
        assert len(ddp) == 4
        assert ddp[-1] < 0.6 * ddp[0]
        assert fsdp == pytest.approx(ddp, rel=0.05)


def main():
    _, backend, device = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=240))
    # init_device_mesh would give a GPU's tensors to NCCL, which cannot share a card.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for each in CHECKS[backend, device]:
        each(mesh)
        os.write(1, f"{each.__name__}\n".encode())  # one write, so that lines do not mix
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
