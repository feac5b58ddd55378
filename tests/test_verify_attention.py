"""`scalemul verify` on the attention ops and `rope`: each planted fault is caught."""

import functools
import json
from dataclasses import replace

import pytest
import torch

import scalemul as sm
from scalemul._cli import main
from scalemul._qtensor import assemble
from scalemul._selection import registry
from scalemul._selection.problem import OP_ROLES
from scalemul._tools.verify import run, schedule
from scalemul._tools.verify.cases import Depth
from scalemul._tools.verify.claims import Scope, claims_in, depths_for
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.suites import SUITES

pytestmark = pytest.mark.usefixtures("scratch_registry")

PACKED, PAGED, MERGE, ROPE = OPS = "attention", "paged_attention", "merge_attention", "rope"
EVERY_OP = " ".join(f"--op {op}" for op in OPS)
CPU = torch.device("cpu")
_ATTENTION = "q k v starts counts table sinks out lse"
ARGUMENTS = {
    PACKED: _ATTENTION,
    PAGED: _ATTENTION,
    MERGE: "out_a lse_a out_b lse_b out lse",
    ROPE: "positions q k cos_sin v k_cache v_cache slots q_out k_out",
}


class Call:
    """A launch's arguments by name. Calling it runs the reference, with any of them changed."""

    def __init__(self, problem, *arguments):
        self.given = dict(zip(ARGUMENTS[problem.op].split(), arguments, strict=True))
        vars(self).update(self.given, problem=problem)

    def __call__(self, fields=None, **changes):
        problem = replace(self.problem, **fields or {})
        reference = registry._state.kernels[problem.op, "reference"]
        reference.build(problem, None, CPU)(*(self.given | changes).values())
        return self


def signature_of(op, formats):
    return sm.format_signature(**dict(zip(OP_ROLES[op], formats.split(), strict=True)))


def plant(op, formats, fault=Call.__call__, **fields):
    def build(problem, config, device):
        return lambda *arguments: fault(Call(problem, *arguments))

    signatures = [signature_of(op, formats)]
    sm.register_kernel(
        sm.KernelSpec(name="planted", op=op, signatures=signatures, build=build, **fields)
    )


@functools.cache
def sound_trial(op, formats, name):
    signature = signature_of(op, formats)
    (case,) = (c for c in SUITES[op].cases(signature, Depth.THOROUGH, True) if c.name == name)
    trial = SUITES[op].trial(signature, case, False)
    assert trial.check("reference", None, CPU) <= 1
    return trial


@pytest.fixture
def verify(capsys, monkeypatch):
    every = schedule.cases_for

    def report(line, *names, device="cpu"):
        def kept(*call):
            return [case for case in every(*call) if not names or case.name in names]

        monkeypatch.setattr(schedule, "cases_for", kept)
        main(["verify", "--device", device, "--json", *line.split()])
        return json.loads(capsys.readouterr().out)

    return report


def beside(t, distance):
    return t.as_strided((1,), (1,), t.storage_offset() + distance)


def rescaled(cache, change):
    return assemble(cache.data, change(cache.scale), cache.format)


def wrapped(cache):
    """As 32-bit offsets would find its pages."""
    pages = torch.arange(len(cache)) * cache.stride(0)
    return cache[pages % 2**31 // cache.stride(0)]


def skips_padding(call):
    before = call.out.clone()
    call().out[-1] = before[-1]


def changes_each_time(call, signs=[1]):  # noqa: B006
    signs[0] *= -1
    call().lse[0] += 1e-5 * signs[0]


def weighs_unused_slots_by_0(call):
    call().out[0] += 0 * call.v.dequantize()[call.table[0, 0], -1, 0]


def reads_one_more_page(call):
    k, v = (t.as_strided((len(t) + 1, *t.shape[1:]), t.stride()) for t in (call.k, call.v))
    call({"pages": len(k)}, k=k, v=v)


def merges_plainly(call, combine):
    a, b = call.lse_a.exp()[..., None], call.lse_b.exp()[..., None]
    call().out.copy_(combine(a, b, call.out_a, call.out_b))


def rounds_products(call):
    cos, sin = call.cos_sin[call.positions][:, None].chunk(2, -1)
    x, y = call.q.chunk(2, -1)
    call().q_out[..., :64] = (x * cos).bfloat16() - (y * sin).bfloat16()


BF16, ROW, TENSOR = "bf16 bf16", "bf16 fp8_row", "fp16 fp8_tensor"
WRONG, WRONG_LSE, HIDDEN = r"are wrong; out\[", r"are wrong; lse\[", "finite, though they see"
CROSS, OPTIONS, WILD = "keys of their own", "window, cap and sinks", "wild positions and slots"
HUGE = "a cache above 2^31 elements"

# Each has its formats, the case that catches it, what is then said, and the wrong launch.
FAULTS = {
    PACKED: {
        "no mask": (BF16, CROSS, WRONG, lambda c: c({"causal": False})),
        "padding left alone": (BF16, CROSS, "unwritten", skips_padding),
        "write past the lse": (
            *(BF16, "one token", "1 values outside"),
            lambda c: beside(c().lse, c.lse.numel()).zero_(),
        ),
        "q changed": (BF16, "one token", "its input `q`", lambda c: c().q.mul_(2)),
        "no fixed order": (BF16, "one token", "other bits", changes_each_time),
        "lse in bits": (BF16, "one token", WRONG_LSE, lambda c: c().lse.mul_(1.4427)),
        "ends trusted": (
            *(BF16, "ragged, falling cu_seqlens", HIDDEN),
            lambda c: c().out.nan_to_num_(),
        ),
    },
    PAGED: {
        "window too wide": (ROW, OPTIONS, WRONG, lambda c: c({"window": c.problem.window + 1})),
        "no cap": (ROW, OPTIONS, WRONG, lambda c: c({"logit_cap": None})),
        "no sinks": (ROW, OPTIONS, WRONG, lambda c: c(sinks=None)),
        "last key lost": (
            ROW,
            "decode",
            WRONG,
            lambda c: c(counts=c.counts - (c.counts > 256).int()),
        ),
        "unused slots read": (ROW, "decode", "is nan", weighs_unused_slots_by_0),
        "another head's scale": (
            *(ROW, "decode", WRONG),
            lambda c: c(v=rescaled(c.v, lambda scale: scale.flip(2))),
        ),
        "a little too large": (ROW, "decode", "relative error", lambda c: c().out.mul_(1.0052)),
        "finite lse of nothing": (ROW, "decode", WRONG_LSE, lambda c: c().lse.clamp_(min=-1e30)),
        "NaN swallowed": (ROW, "decode, NaN", HIDDEN, lambda c: c(q=c.q.nan_to_num())),
        "NaN spread": (ROW, "decode, NaN", "is nan", lambda c: c().out.add_(0 * c.out.sum(0))),
        "length clamped": (
            *(ROW, "decode, bad pages", HIDDEN),
            lambda c: c(counts=c.counts.clamp(max=c.problem.n)),
        ),
        "page clamped": (ROW, "decode, bad pages", HIDDEN, lambda c: c(table=c.table.clamp(min=0))),
        "page past the cache read": (BF16, "decode, bad pages", HIDDEN, reads_one_more_page),
        "scales in FP16": (
            *(ROW, "decode, small keys, large values", WRONG),
            lambda c: c(k=rescaled(c.k, lambda scale: scale.half().float())),
        ),
        "extend not causal": (TENSOR, "extend", WRONG, lambda c: c({"causal": False})),
        "32-bit offsets": (BF16, HUGE, WRONG, lambda c: c(v=wrapped(c.v))),
    },
    MERGE: {
        "overflow": (
            *("bf16", "large sums", WRONG),
            lambda c: merges_plainly(c, lambda a, b, x, y: (a * x + b * y) / (a + b)),
        ),
        "empty side read": (
            *("bf16", "empty sides", "is nan"),
            lambda c: merges_plainly(c, lambda a, b, x, y: (a * x + b * y) / (a + b + 1e-30)),
        ),
        "the larger lse": (
            *("fp32", "close sums", WRONG_LSE),
            lambda c: c().lse.copy_(c.lse_a.maximum(c.lse_b)),
        ),
        "NaN swallowed": ("bf16", "NaN", HIDDEN, lambda c: c(lse_b=c.lse_b.nan_to_num())),
    },
    ROPE: {
        "other style": (BF16, "no cache", r"wrong; q\[", lambda c: c({"style": "interleaved"})),
        "two roundings": (BF16, "no cache", r"wrong; q\[", rounds_products),
        "rest changed": (
            *(BF16, "interleaved part, in place", r"wrong; k\[\d+, \d+, 127\]"),
            lambda c: c().k_out[..., -1].mul_(1.01),
        ),
        "position clamped": (ROW, WILD, HIDDEN, lambda c: c(positions=c.positions.clamp(0, 49))),
        "slot cut to 32 bits": (
            *(ROW, "part of the head", "k_cache"),
            lambda c: c(slots=c.slots.int().long()),
        ),
        "write before the cache": (
            ROW,
            WILD,
            "outside",
            lambda c: beside(c().v_cache.scale, -1).zero_(),
        ),
        "every slot's scale": (
            *(ROW, "cache write", "of k_cache, which no token has"),
            lambda c: c().k_cache.scale.nan_to_num_(),
        ),
        "scale a bit off": (
            *(ROW, "cache write", "the scales of v_cache"),
            lambda c: c().v_cache.scale.mul_(1 + 2**-23),
        ),
        "k for v": (BF16, "cache write", "wrong; v_cache", lambda c: c(v=c.k)),
        "Inf saturated": (
            *(TENSOR, "zeros, NaN and Inf", "wrong; v_cache"),
            lambda c: c(v=c.v.clamp(-1e4, 1e4)),
        ),
        "given scale changed": (
            *(TENSOR, "cache write", "its input `k_scale`"),
            lambda c: c().k_cache.scale[0, 0].mul_(2),
        ),
        "32-bit offsets": (
            ROW,
            HUGE,
            "k_cache",
            lambda c: c(slots=c.slots.where(c.slots < 64, -1)),
        ),
    },
}


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in FAULTS[op]])
def test_a_planted_fault_is_caught_where_the_reference_passes(op, name):
    formats, case, reason, fault = FAULTS[op][name]
    trial = sound_trial(op, formats, case)
    plant(op, formats, fault)
    with pytest.raises(KernelFaultError, match=reason):
        trial.check("planted", None, CPU)


def test_the_reference_is_built_ahead_for_the_very_problems(verify, monkeypatch):
    every, misses = run._run, []

    def counting(*call):
        before = run.build_launch.cache_info().misses
        outcomes = every(*call)
        misses.append(run.build_launch.cache_info().misses - before)
        return outcomes

    monkeypatch.setattr(run, "_run", counting)
    names = "odd offsets and steps", "odd layouts", "heads before slots"
    report = verify("--kernel reference --q fp16 --kv e4m3fnuz[row]", *names)
    checked = [(each["op"], each["passed"]) for each in report["kernels"] if each["signatures"]]
    assert (checked, report["faults"], misses) == ([(PAGED, 2), (ROPE, 2)], [], [0])


def test_a_choosy_kernel_gets_other_heads_and_pages_unless_they_are_the_point(verify):
    def rejects(problem):
        return (problem.k, problem.page_size, problem.returns_lse) != (64, 64, False) and "no"

    plant(PAGED, ROW, lambda call: call({"causal": False}), rejects=rejects)
    (kernel,) = verify("--kernel planted", "decode", "extend", "pages of 5")["kernels"]
    assert (kernel["passed"], [skip["case"] for skip in kernel["skips"]]) == (1, ["pages of 5"])
    assert [(each["case"], each["k"]) for each in kernel["failures"]] == [("extend", 64)]


def test_a_default_run_goes_deep_on_few_caches_and_a_format_on_all():
    def depths(target="sm_90", **filters):
        scope = Scope(kernels=["reference"], ops=[PAGED], **filters)
        ((spec, claim),) = claims_in(scope).items()
        found = depths_for(spec, claim, scope, sm.Target(target))
        return len(found), [each for each in found if found[each] == Depth.THOROUGH]

    assert depths() == (15, [signature_of(PAGED, ROW)])
    assert depths("gfx942") == (15, [signature_of(PAGED, "bf16 e4m3fnuz[row]")])
    count, thorough = depths(kv=["fp8_tensor"])
    assert count == len(thorough) == 6
    assert depths(a=["bf16"]) == depths(instruction="mma") == (0, [])


@pytest.mark.gpu
def test_the_kernels_pass_on_bad_indices(verify):
    cases = "ragged, falling cu_seqlens", "decode, bad pages", WILD, "empty sides"
    report = verify(f"{EVERY_OP} --format bf16", *cases, device="cuda")
    assert report["faults"] == [], [kernel["failures"] for kernel in report["kernels"]]
