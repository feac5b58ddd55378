"""Quantizing and then multiplying, 10,000 times over.

A kernel starts before the one that writes its operands has ended. Two sets of inputs take turns in
the same memory, so a read that comes too early gets the other set's codes, and other bits.
"""

from typing import NamedTuple

import pytest
import torch

import scalemul as sm
from expert_oracle import Moe, assert_moe, make_routing
from oracle import assert_product, make_tensor
from replay import captured

REPEATS = {"cuda": 10_000, "cpu": 4}
TURNS_IN_A_GRAPH = 10  # of both sets, so that one chain's end also meets the next one's start


class Product(NamedTuple):
    m: int
    n: int
    k: int
    weight: str
    act: str | None = None

    def inputs(self, device, seed):
        shrink = 1 if device == "cuda" else 8
        m, n, k = max(1, self.m // shrink), self.n // shrink, self.k // shrink
        x, w = make_tensor((m, k), device, seed=seed), make_tensor((n, k), device, seed=seed + 1)
        return x * seed, w / seed

    def run(self, x, w):
        """The result, and the operands."""
        w = sm.quantize(w, self.weight)
        x = sm.quantize(x, self.act) if self.act else x
        return sm.linear(x, w), (x, w)

    def check(self, y, operands):
        assert_product(y, *operands)


class Layer(NamedTuple):
    m: int
    experts: int
    weight: str
    act: str | None = None

    def inputs(self, device, seed):
        hidden, inner = (512, 256) if device == "cuda" else (128, 128)
        shapes = (self.experts, 2 * inner, hidden), (self.experts, hidden, inner)
        stacks = [make_tensor(shape, device, seed=seed + 1) / shape[2] ** 0.5 for shape in shapes]
        x = make_tensor((self.m, hidden), device, seed=seed)
        return x, *stacks, *make_routing(self.m, self.experts, 2, "even", device, seed)

    def run(self, x, gate_up, down, weights, ids):
        down, gate_up = (sm.quantize(stack, self.weight) for stack in (down, gate_up))
        call = Moe(x, gate_up, down, weights, ids, act=self.act)
        return call.run(), call

    def check(self, y, call):
        assert_moe(y, call)


_SIZES = {"decode": (4, 1024, 2048), "split K": (48, 512, 8192), "prefill": (2048, 2304, 512)}
_FORMATS = [("fp8_block",), ("fp8_block", "fp8_group"), ("nvfp4",), ("mxfp4", "mxfp4")]
CHAINS = {
    f"{size}, {' by '.join(formats)}": Product(*_SIZES[size], *formats)
    for size in _SIZES
    for formats in _FORMATS
} | {
    "moe, one token": Layer(1, 8, "mxfp4"),
    "moe, fp8_block": Layer(96, 8, "fp8_block"),
    "moe, fp8_block by fp8_group": Layer(96, 8, "fp8_block", "fp8_group"),
}
every_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


class Repeater:
    """It counts, on the device, the values that differ from the first results."""

    def __init__(self, chain, device, seeds):
        self.chain, self.sets = chain, [chain.inputs(device, seed) for seed in seeds]
        self.firsts = []
        for inputs in self.sets:
            y, operands = chain.run(*inputs)
            chain.check(y, operands)
            self.firsts.append(y)
        assert not torch.equal(*self.firsts)
        self.expected = torch.stack(self.firsts).view(torch.int16)
        self.differing = torch.zeros((), dtype=torch.int64, device=device)
        self.weight_addresses = []

    def take_turns(self, turns):
        """A chain's operands are freed before the next, which then gets their memory."""
        results = []
        for inputs in self.sets * turns:
            y, operands = self.chain.run(*inputs)
            w = operands.w_gate_up if isinstance(operands, Moe) else operands[1]
            self.weight_addresses.append(w.data.data_ptr())
            results.append(y)
            del operands, w
        found = torch.stack(results).view(torch.int16).unflatten(0, (turns, 2))
        self.differing += (found != self.expected).sum()

    def assert_steady(self):
        assert int(self.differing) == 0
        if self.differing.is_cuda:  # or no read could be stale
            addresses = self.weight_addresses
            assert set(addresses[0::2]) & set(addresses[1::2])


def _graph_of(repeater, device):
    """With how many replays make the repeats."""
    turns = min(TURNS_IN_A_GRAPH, REPEATS[device] // 2)
    return captured(device, lambda: repeater.take_turns(turns)), REPEATS[device] // (2 * turns)


@every_chain
def test_replays_give_the_first_bits(chain, device):
    repeater = Repeater(chain, device, (1, 3))
    replay, count = _graph_of(repeater, device)
    for _ in range(count):
        replay()
    repeater.assert_steady()


@pytest.mark.gpu
@every_chain
@pytest.mark.parametrize("in_graphs", [True, False], ids=["graphs", "eager"])
def test_two_streams_at_once_give_the_first_bits(chain, in_graphs):
    """They share every plan. Eager calls wait for the host, so a tenth as many are made."""
    repeaters = [Repeater(chain, "cuda", seeds) for seeds in ((1, 3), (5, 7))]
    if in_graphs:
        (first, count), (second, _) = (_graph_of(each, "cuda") for each in repeaters)
        steps = first, second
    else:
        steps = [lambda each=each: each.take_turns(2) for each in repeaters]
        count = REPEATS["cuda"] // 40
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(count):
        for stream, step in zip(streams, steps, strict=True):
            with torch.cuda.stream(stream):
                step()
    torch.cuda.synchronize()
    for repeater in repeaters:
        repeater.assert_steady()


def test_a_stale_operand_shows():
    class Stale(Product):
        def run(self, x, w):
            y, operands = super().run(x, w)
            if len(seen) == 3:  # one call gets the weight of the call before
                y = sm.linear(x, seen[-1])
            seen.append(operands[1])
            return y, operands

    seen = []
    repeater = Repeater(Stale(8, 256, 1024, "fp8_block"), "cpu", (1, 3))
    repeater.take_turns(2)
    with pytest.raises(AssertionError):
        repeater.assert_steady()


@pytest.mark.parametrize("formats", _FORMATS, ids=" by ".join)
def test_on_an_h100_a_chain_splits_k(formats):
    (m, n, k), (b, a, *_) = _SIZES["split K"], (*formats, "bf16")
    plan = sm.select_kernel("matmul", target="sm_90", m=m, n=n, k=k, a=a, b=b)
    assert "K split" in str(plan.config)
