"""`scalemul verify` on the expert ops: each planted fault is caught, and its sound twin passes."""

import functools
import itertools
import json
import re

import pytest
import torch
from torch.nn.functional import gelu, silu

import scalemul as sm
from scalemul._cli import main
from scalemul._ops.quantize import quantize_activations
from scalemul._selection import registry
from scalemul._tools.verify import run, schedule
from scalemul._tools.verify.cases import Depth
from scalemul._tools.verify.claims import Scope, claims_in, depths_for
from scalemul._tools.verify.experts import grouped, layer
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.suites import SUITES, cases_for

pytestmark = pytest.mark.usefixtures("scratch_registry")

ROWS, COLUMNS, MOE, ROUTE = OPS = "grouped_linear", "grouped_linear_k", "moe", "route"
EVERY_OP = " ".join(f"--op {op}" for op in OPS)


@pytest.fixture
def verify(capsys, monkeypatch):
    """On the cases that are named, or on all."""
    every = schedule.cases_for

    def report(*names, line="--kernel planted", device="cpu"):
        def kept(*call):
            return [case for case in every(*call) if not names or case.name in names]

        monkeypatch.setattr(schedule, "cases_for", kept)
        main(["verify", "--device", device, "--json", *line.split()])
        return json.loads(capsys.readouterr().out)

    return report


class Sound:
    """A right kernel in small steps, so that a fault can replace one of them."""

    def __init__(self, steps, problem, *_):
        self.problem = problem
        vars(self).update({name: functools.partial(step, self) for name, step in steps.items()})

    def __call__(self, *arguments):
        self.launch(*arguments)
        self.afterwards(*arguments)

    def afterwards(self, *arguments):
        pass

    def values(self, t):
        return t.float() if isinstance(t, torch.Tensor) else t.dequantize()

    def stack(self, b):
        return self.values(b)

    def spans(self, offsets):
        return itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()]))

    def clear(self, out):
        out.zero_()


class Rows(Sound):
    def launch(self, a, b, offsets, bias, out):
        x, w = self.values(a), self.stack(b)
        self.clear(out)
        for group, rows in enumerate(self.spans(offsets)):
            out[rows] = x[rows] @ w[group].T + (0 if bias is None else self.bias(bias, group))

    def bias(self, bias, group):
        return bias[group]


class Columns(Sound):
    def launch(self, a, b, offsets, bias, out):
        for group, columns in enumerate(self.spans(offsets)):
            self.store(out[group], self.values(a), self.values(b), columns)

    def store(self, out, x, w, columns):
        out.copy_(x[:, columns] @ w[:, columns].T)


class Layer(Sound):
    def launch(self, x, gate_up, down, weights, ids, gate_up_bias, down_bias, out):
        problem, x, first, second = (
            self.problem,
            self.values(x),
            self.stack(gate_up),
            self.stack(down),
        )
        local = self.local(ids)
        keys = local.where((local >= 0) & (local < problem.groups), problem.groups).flatten()
        experts, slots = keys.sort(stable=True)
        h, y = self.workspace(len(slots), problem.n), torch.zeros(len(slots), problem.k)
        for e in range(problem.groups):
            sums = x[slots[experts == e] // problem.top_k] @ first[e].T + self.bias(gate_up_bias, e)
            h[experts == e] = self.activate(*self.halves(sums))
        h = self.requantize(h.to(problem.inner_dtype))
        for e in range(problem.groups):
            y[slots[experts == e]] = h[experts == e] @ second[e].T + self.down_bias(down_bias, e)
        y = y.to(problem.inner_dtype).view(*ids.shape, -1)
        out.copy_(self.combine(y, weights.float(), keys.view(ids.shape) < problem.groups, ids))

    def local(self, ids):
        return ids.long() - self.problem.first_expert

    def workspace(self, *shape):
        return torch.zeros(shape)

    def bias(self, bias, expert):
        return 0 if bias is None else bias[expert]

    down_bias = bias

    def halves(self, sums):
        return sums.chunk(2, 1)

    def activate(self, gate, up):
        name = self.problem.activation.name
        if name == "clamped_swiglu":
            gate, up = self.clamp(gate, up, self.problem.activation.limit)
            return (up + 1) * gate * torch.sigmoid(self.alpha() * gate)
        return up * (silu(gate) if name == "swiglu" else self.gelu(gate, name))

    def alpha(self):
        return self.problem.activation.alpha

    def clamp(self, gate, up, limit):
        return gate.clamp(max=limit), up.clamp(-limit, limit)

    def gelu(self, gate, name):
        return gelu(gate, approximate="tanh" if name == "geglu_tanh" else "none")

    def requantize(self, h):
        return self.values(quantize_activations(h, act) if (act := self.problem.act) else h)

    def combine(self, y, weights, is_local, ids):
        return (weights.where(is_local, 0)[..., None] * y).sum(1)


class Route(Sound):
    def launch(self, logits, bias, weights, ids):
        problem, logits = self.problem, self.values(logits)
        scores = self.softmax(logits) if problem.scoring == "softmax" else logits.sigmoid()
        keys = (logits if bias is None else scores + bias).nan_to_num(-1e30)
        keys = keys.unflatten(1, (problem.groups, -1))
        best = self.best(self.group_scores(keys, bias), problem.top_groups)
        is_kept = torch.zeros(keys.shape[:2], dtype=torch.bool).scatter(1, best, True)
        ids.copy_(self.best(self.rule_out(keys, is_kept[..., None]).flatten(1), problem.k))
        shares = self.shares(scores, bias).gather(1, ids.long())
        shares = self.renormalize(shares) if problem.renormalize else shares
        weights.copy_(self.mark(shares * problem.scale, logits.isnan().any(1, keepdim=True)))

    def softmax(self, logits):
        return logits.softmax(1)

    def group_scores(self, keys, bias):
        return keys.topk(1 if bias is None else 2).values.sum(2)

    def best(self, keys, count):
        return keys.argsort(dim=1, descending=True, stable=True)[:, :count]

    def rule_out(self, keys, is_kept):
        return keys.where(is_kept, -torch.inf)

    def shares(self, scores, bias):
        return scores

    def renormalize(self, shares):
        return shares / (shares.sum(1, keepdim=True) + 1e-20)

    def mark(self, weights, has_nan):
        return weights.masked_fill(has_nan, torch.nan)


KERNELS = {ROWS: Rows, COLUMNS: Columns, MOE: Layer, ROUTE: Route}


def plant(op, formats, fields=None, **steps):
    registry._state.kernels.pop((op, "planted"), None)
    signatures = sm.format_signatures(**dict(zip("ab", formats.split(), strict=False)))
    build = functools.partial(KERNELS[op], steps)
    fields = {"signatures": signatures, "build": build} | (fields or {})
    sm.register_kernel(sm.KernelSpec(name="planted", op=op, **fields))


def just_past(t):
    last = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    return t.as_strided((1,), (1,), t.storage_offset() + last + 1)


def under_global_scale(whole):
    return lambda _, b: b.dequantize() * (whole(b.global_scale) / b.global_scale)[:, None, None]


def with_one_experts_scales(_, b):
    return b._with_parts(b.data, b.scale[:1].expand_as(b.scale)).dequantize()


def as_if_touching(_, b):
    rows = b.data.shape[1]
    data = b.data.as_strided(b.shape, (rows * b.data.stride(1), *b.data.stride()[1:]))
    return b._with_parts(data, b.scale).dequantize()


def masked_by_product(_, out, x, w, columns):
    mask = torch.zeros(x.shape[1])
    mask[columns] = 1
    out.copy_((x * mask).nan_to_num(0) @ (w * mask).T)


def in_whole_tiles(_, offsets):
    return [slice(s.start // 16 * 16, s.stop) for s in Sound.spans(_, offsets)]


def counted_once(self, y, weights, is_local, ids):
    is_new = ~(ids[:, :, None] == ids[:, None]).tril(-1).any(2)
    return Layer.combine(self, y, weights, is_local & is_new, ids)


def clamps_that_drop_nan(_, gate, up, limit):
    limit = torch.tensor(limit)
    return gate.fmin(limit), up.fmin(limit).fmax(-limit)


def quantized_before_rounding(self, gate, up):
    return self.values(quantize_activations(Layer.activate(self, gate, up), self.problem.act))


def unsteady(self, *arguments, calls=itertools.count()):  # noqa: B008 - it counts across calls
    arguments[-1].view(torch.int16)[0, 0] ^= next(calls) % 2


def highest_first(_, keys, count):
    return keys.shape[1] - 1 - Route.best(_, keys.flip(1), count)


WRONG = r"values are wrong; out\[\d+, \d+\] is \S+; expected"
UNWRITTEN, OUTSIDE = "values unwritten", "wrote 1 values outside the output"
GROUPS, SKEWED = "groups of 5, 0, 130, 0", "experts of 5, 0, 130, 0, 75 rows"
BLOCK, BOTH, NVFP4 = "bf16 fp8_block", "fp8_group fp8_block", "bf16 nvfp4"

# The formats, the step that is replaced, the fault, a case that must catch it, and what it says.
ROW_FAULTS = {
    "wrong expert": (
        BLOCK,
        "stack",
        lambda _, b: b.dequantize().roll(1, 0),
        "no row left over",
        WRONG,
    ),
    "one expert's scales": (
        *("bf16 fp8_tensor", "stack", with_one_experts_scales),
        *("no row left over", "^in group 1, of rows 64 to 64, "),
    ),
    "ignored global scale": (NVFP4, "stack", under_global_scale(torch.ones_like), GROUPS, WRONG),
    "one expert's global scale": (
        NVFP4,
        "stack",
        under_global_scale(lambda g: g[0]),
        GROUPS,
        WRONG,
    ),
    "ignored stride of the global scales": (
        *(NVFP4, "stack", under_global_scale(lambda g: g.as_strided(g.shape, (1,)))),
        *("slices", WRONG),
    ),
    "ignored stride of the stack": (BLOCK, "stack", as_if_touching, "slices", WRONG),
    "unzeroed rest": (
        BLOCK,
        "clear",
        lambda _, out: None,
        GROUPS,
        r"unwritten, from out\[135, 0\]",
    ),
    "nothing for no rows": (BLOCK, "clear", lambda _, out: None, "every group empty", UNWRITTEN),
    "rest taken for the last group": (
        *(
            BOTH,
            "spans",
            lambda _, ends: [*Sound.spans(_, ends[:-1]), slice(ends[-2], None)],
        ),
        *(GROUPS, r"no group gives are wrong; out\[135, 0\] is nan; expected 0"),
    ),
    "a tile's earlier rows": (
        BLOCK,
        "spans",
        in_whole_tiles,
        GROUPS,
        "^in group 0, of rows 0 to 4, ",
    ),
    "one expert's bias": (BLOCK, "bias", lambda _, bias, group: bias[0], "bias", "^in group 2"),
    "write after the output": (
        *(BLOCK, "afterwards", lambda _, *call: just_past(call[-1]).zero_()),
        *("all in one group", OUTSIDE),
    ),
    "changed offsets": (
        *(BLOCK, "afterwards", lambda _, *call: call[2].zero_()),
        *(GROUPS, "around its input `offsets`"),
    ),
    "other bits each time": (
        BLOCK,
        "afterwards",
        unsteady,
        GROUPS,
        "a second call gave other bits",
    ),
}
COLUMN_FAULTS = {
    "unwritten empty group": (
        *(BOTH, "store", lambda _, *call: call[3].stop > call[3].start and Columns.store(_, *call)),
        *(GROUPS, r"unwritten, from out\[1, 0, 0\]"),
    ),
    "NaN times a mask": (BOTH, "store", masked_by_product, GROUPS, "is nan"),
    "a tile's earlier columns": (
        "bf16 bf16",
        "spans",
        in_whole_tiles,
        GROUPS,
        "of columns 5 to 134",
    ),
    "NaN in another group": (
        *(
            "bf16 bf16",
            "store",
            lambda _, out, x, w, s: Columns.store(_, out, x + 0 * x[:, :1], w, s),
        ),
        *("NaN and Inf", "^in group 1, .* is nan"),
    ),
}
LAYER_FAULTS = {
    "wrong expert": (BLOCK, "stack", lambda _, b: b.dequantize().roll(1, 0), "I of 160", WRONG),
    "ignored global scale": (NVFP4, "stack", under_global_scale(torch.ones_like), SKEWED, WRONG),
    "one expert's global scale": (
        *("nvfp4 nvfp4", "stack", under_global_scale(lambda g: g[0])),
        *(SKEWED, WRONG),
    ),
    "swapped gate and up": (BLOCK, "halves", lambda _, sums: sums.chunk(2, 1)[::-1], SKEWED, WRONG),
    "swapped under act=": (BOTH, "halves", lambda _, sums: sums.chunk(2, 1)[::-1], SKEWED, WRONG),
    "gate and up rounded": (
        *(BOTH, "halves", lambda _, sums: sums.bfloat16().float().chunk(2, 1)),
        *("I of 160", "expected"),
    ),
    "h not quantized": ("int8_row int8_row", "requantize", Sound.values, "I of 160", "expected"),
    "h quantized before it is rounded": (
        *(BOTH, "activate", quantized_before_rounding),
        *("quantized x", "expected"),
    ),
    "unused rows in a scale": (
        *("fp8_row fp8_row", "workspace", lambda _, *shape: torch.full(shape, 1e3)),
        *("act= across rows", WRONG),
    ),
    "ignored first bias": (BLOCK, "bias", lambda *_: 0, "clamped_swiglu", WRONG),
    "ignored second bias": (BOTH, "down_bias", lambda *_: 0, "clamped_swiglu", WRONG),
    "ignored alpha": (BOTH, "alpha", lambda _: 1.702, "clamped_swiglu", WRONG),
    "gate clamped from below": (
        *(
            BOTH,
            "clamp",
            lambda _, gate, up, most: (gate.clamp(-most, most), up.clamp(-most, most)),
        ),
        *("clamped_swiglu", WRONG),
    ),
    "swallowed NaN": (BLOCK, "clamp", clamps_that_drop_nan, "NaN through clamps", "are finite in"),
    "approximate GELU": (
        *(BLOCK, "gelu", lambda _, gate, name: gelu(gate, approximate="tanh")),
        *("geglu, negative gates", WRONG),
    ),
    "exact GELU": (
        BOTH,
        "gelu",
        lambda _, gate, name: gelu(gate),
        "geglu_tanh, negative gates",
        WRONG,
    ),
    "an expert counted once": (BLOCK, "combine", counted_once, "an expert named twice", WRONG),
    "NaN weight times zero": (
        *(BLOCK, "combine", lambda _, y, weights, *rest: (weights[..., None] * y).sum(1)),
        *("no local expert", "is nan; expected 0"),
    ),
    "ignored first expert": (
        BLOCK,
        "local",
        lambda _, ids: ids.long(),
        "local experts",
        WRONG,
    ),
    "ids cut to 32 bits": (
        *(BLOCK, "local", lambda self, ids: Layer.local(self, ids.int())),
        *("int64 ids", "is nan"),
    ),
    "ignored strides of the ids": (
        *(BLOCK, "local", lambda _, ids: ids.as_strided(ids.shape, (ids.shape[1], 1)).long()),
        *("slices", WRONG),
    ),
    "write after the output": (
        *(BLOCK, "afterwards", lambda _, *call: just_past(call[-1]).zero_()),
        *("one token", OUTSIDE),
    ),
    "other bits each time": (BLOCK, "afterwards", unsteady, "one token", "a second call gave"),
}
STEERED, WRONG_IDS, WRONG_WEIGHTS = "groups and a bias", "have wrong ids", "wrong; weights"
ROUTE_FAULTS = {
    "wrong tie": ("bf16", "best", highest_first, "softmax, ties", WRONG_IDS),
    "wrong tie under a bias": ("fp32", "best", highest_first, f"{STEERED}, ties", WRONG_IDS),
    "an expert twice": (
        *("bf16", "best", lambda _, keys, count: keys.argmax(1, True).expand(-1, count)),
        *("one token", "expected different ones below 60"),
    ),
    "overflow": (
        *("fp16", "softmax", lambda _, t: t.exp() / t.exp().sum(1, keepdim=True)),
        *("softmax, large logits", WRONG_WEIGHTS),
    ),
    "scores in FP16": (
        "fp16",
        "softmax",
        lambda _, t: t.softmax(1).half(),
        "softmax",
        WRONG_WEIGHTS,
    ),
    "not renormalized": ("bf16", "renormalize", lambda _, shares: shares, "sigmoid", WRONG_WEIGHTS),
    "bias in the weights": ("bf16", "shares", lambda _, s, bias: s + bias, STEERED, WRONG_WEIGHTS),
    "groups by their best": ("bf16", "group_scores", lambda _, k, b: k.amax(2), STEERED, WRONG_IDS),
    "ruled out by a zero": (
        "bf16",
        "rule_out",
        lambda _, keys, kept: keys * kept,
        STEERED,
        WRONG_IDS,
    ),
    "swallowed NaN": (
        "bf16",
        "mark",
        lambda _, w, nan: w.nan_to_num(),
        "softmax, NaN logits",
        "not NaN",
    ),
    "write after the ids": (
        *("bf16", "afterwards", lambda _, *call: just_past(call[-1]).zero_()),
        *("softmax", OUTSIDE),
    ),
}
FAULTS = {ROWS: ROW_FAULTS, COLUMNS: COLUMN_FAULTS, MOE: LAYER_FAULTS, ROUTE: ROUTE_FAULTS}


@pytest.mark.parametrize(("op", "fault"), [(op, fault) for op in OPS for fault in FAULTS[op]])
def test_a_planted_fault_is_caught_and_its_sound_twin_passes(op, fault):
    formats, name, replacement, case, reason = FAULTS[op][fault]
    trial, cpu = trial_of(op, formats, case), torch.device("cpu")
    plant(op, formats)
    assert trial.check("planted", None, cpu) < 1
    plant(op, formats, **{name: replacement})
    with pytest.raises(KernelFaultError, match=reason):
        trial.check("planted", None, cpu)


def case_of(op, formats, name, on_gpu=False):
    signature = sm.format_signature(**dict(zip("ab", formats.split(), strict=False)))
    cases = cases_for(op, signature, Depth.THOROUGH, on_gpu, False, {})
    (case,) = (case for case in cases if case.name == name)
    return signature, case


def trial_of(op, formats, name, on_gpu=False):
    return SUITES[op].trial(*case_of(op, formats, name, on_gpu), False)


@pytest.mark.parametrize("formats", [BOTH, "int8_row int8_row", "nvfp4 nvfp4", "mxfp8 mxfp4"])
@pytest.mark.parametrize("name", ["I of 160", "clamped_swiglu"])
def test_errors_in_the_first_product_do_not_reach_a_quantized_h(formats, name):
    trial, shares = trial_of(MOE, formats, name), set()
    for error in (0, 2**-14):

        def halves(_, sums, error=error):
            signs = torch.randint(2, sums.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            return (sums * (1 + error * signs)).chunk(2, 1)

        plant(MOE, formats, halves=halves)
        shares.add(trial.check("planted", None, torch.device("cpu")))
    assert len(shares) == 1


@pytest.mark.parametrize("op", [ROWS, COLUMNS])
@pytest.mark.parametrize("name", ["falling offsets", "wild offsets"])
def test_wild_offsets_must_be_clamped(monkeypatch, op, name):
    """As on a GPU, where nothing reads them first."""

    def run_with(spans):
        def call(a, b, offsets, bias, out, **_):
            KERNELS[op]({"spans": spans}, None)(a, b, offsets, bias, out)

        monkeypatch.setattr(grouped, "grouped_linear", call)
        return trial_of(op, "bf16 bf16", name, on_gpu=True).check("", None, torch.device("cpu"))

    assert run_with(lambda _, offsets: Sound.spans(_, offsets.cummax(0).values.clamp_min(0))) < 1
    with pytest.raises(KernelFaultError):
        run_with(lambda _, offsets: Sound.spans(_, offsets.clamp_min(0)) if name[0] == "f" else [])


def test_wild_ids_must_add_nothing(monkeypatch):
    trial, cpu = trial_of(MOE, BLOCK, "wild ids", on_gpu=True), torch.device("cpu")
    monkeypatch.setattr(layer, "moe", lambda **call: sm.moe(**call | {"local_experts": range(5)}))
    assert trial.check("reference", None, cpu) < 1
    plant(MOE, BLOCK, local=lambda _, ids: ids.long().clamp(0, 4))
    with pytest.raises(KernelFaultError, match="is nan"):
        trial.check("planted", None, cpu)


ACT_CASES = "quantized x", "act= across rows", "geglu", "odd layouts", "prepared, local experts"


@pytest.mark.parametrize(
    ("op", "formats", "names"),
    [
        (ROWS, BOTH, ()),
        (COLUMNS, BOTH, ()),
        (MOE, "fp16 fp16", ()),
        (MOE, BOTH, ACT_CASES),
        (MOE, "nvfp4 nvfp4", ("swizzled, NaN tokens", "swizzled, I of 160")),
        (ROUTE, "fp16", ()),
    ],
)
def test_the_reference_passes_and_is_built_ahead_for_the_very_problems(
    verify, monkeypatch, op, formats, names
):
    every, misses = run._run, []

    def counting(*call):
        before = run.build_launch.cache_info().misses
        outcomes = every(*call)
        misses.append(run.build_launch.cache_info().misses - before)
        return outcomes

    monkeypatch.setattr(run, "_run", counting)
    roles = " ".join(map("--{} {}".format, "ab", formats.split()))
    report = verify(*names, line=f"--op {op} --kernel reference {roles}")
    (kernel,) = report["kernels"]
    assert (kernel["failures"], report["faults"], kernel["skipped"]) == ([], [], 0)
    assert kernel["passed"] >= (len(names) or 13)
    assert (kernel["op"], misses) == (op, [0])


def test_a_kernel_gets_prepared_stacks_if_it_reads_them(verify):
    def as_if_stored(_, b):
        if b._packing == "prepared":
            b = sm.QTensor(b._held[0].view(b.data.shape), b.scale, b.format)
        return b.dequantize()

    reads = {"_reads_packing": lambda problem, role: getattr(problem, role).packing == "prepared"}
    for op in (ROWS, MOE):
        plant(op, "bf16 mxfp4", reads, stack=as_if_stored)
    names = [GROUPS, SKEWED]
    kernels = verify(*names, *(f"prepared, {name}" for name in names))["kernels"]
    assert [(each["passed"], [f["case"] for f in each["failures"]]) for each in kernels] == [
        (1, [f"prepared, {name}"]) for name in names
    ]


def test_kernels_that_share_a_name_are_reported_apart(verify, capsys):
    plant(ROWS, BLOCK)
    plant(MOE, BLOCK, halves=lambda _, sums: sums.chunk(2, 1)[::-1])
    plant(ROUTE, "bf16", {"rejects": lambda problem: "not today"})
    report = verify(GROUPS, "one token")
    assert [(each["op"], each["status"]) for each in report["kernels"]] == [
        (ROWS, "passed"),
        (MOE, "failed"),
        (ROUTE, "not run"),
    ]
    assert report["faults"] == [
        "planted for moe failed 1 of 1 checks",
        "planted for route was not checked",
    ]
    assert main(["verify", "--device", "cpu", "--kernel", "planted", "--op", MOE]) == 1
    line = r"^  planted for moe \(a=bf16, b=fp8_block\), one token, M=1 N=160 K=352: "
    assert re.search(line, capsys.readouterr().out, re.MULTILINE)
    assert verify(GROUPS, line=f"--kernel planted --op {ROWS}")["faults"] == []


def test_the_default_sample_is_small_and_a_format_widens_it():
    def chosen(**filters):
        scope = Scope(kernels=["reference"], ops=[MOE], **filters)
        ((spec, claim),) = claims_in(scope).items()
        return depths_for(spec, claim, scope, sm.Target("sm_90"))

    assert len(chosen()) < 10 < len(chosen(b=["mxfp4"]))
    assert Depth.THOROUGH in chosen().values()


def test_a_default_run_on_an_h100_has_few_signatures_for_every_kernel():
    pytest.importorskip("triton")
    scope, h100 = Scope(ops=[MOE]), sm.Target("sm_90")
    for spec, claim in claims_in(scope).items():
        assert 0 < len(depths_for(spec, claim, scope, h100)) < 10, spec.name


@pytest.mark.gpu
def test_the_kernels_pass_on_wild_routing(verify):
    cases = "falling offsets", "wild offsets", "wild ids"
    report = verify(*cases, line=f"{EVERY_OP} --a bf16 --b e4m3[128x128]", device="cuda")
    assert report["faults"] == [], [kernel["failures"] for kernel in report["kernels"]]
