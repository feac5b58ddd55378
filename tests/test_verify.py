"""`scalemul verify` catches each planted fault, passes a sound kernel, and says what it skipped."""

import itertools
import json
import re
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

import scalemul as sm
from oracle import CODE_DTYPES, GRANULARITIES
from scalemul._cli import main
from scalemul._formats.tensor_format import is_microscaled
from scalemul._selection import plugins, registry
from scalemul._tools.verify import ahead, quantizers, schedule
from scalemul._tools.verify.cases import Case, Depth
from scalemul._tools.verify.claims import Scope, claims_in, depths_for
from scalemul._tools.verify.codes import code_values
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.inputs import inputs_for
from scalemul._tools.verify.oracle import Oracle

pytestmark = pytest.mark.usefixtures("scratch_registry")

DENSE = ("bf16", "fp16", "fp32")
CASES = 39  # for BF16 by FP8 on a CPU


class Sound:
    """A right kernel in small steps, so that a fault can replace one of them."""

    def __call__(self, a, b, bias, out):
        total = self.product(self.activations(a), self.weight(b))
        self.store(self.biased(total, bias), out)
        self.afterwards(a, b, bias, out)

    def activations(self, a):
        return a.float() if isinstance(a, torch.Tensor) else self.values(a)

    def weight(self, b):
        return self.values(b)

    def values(self, q):
        block = q.format.scale.block
        rows, columns = (
            (torch.arange(size, device=q.device) + start) // (side or 2**62)
            for size, start, side in zip(q.shape, self.offset(q), block, strict=True)
        )
        return self.codes(q) * self.scales(q)[rows][:, columns]

    def offset(self, b):
        return b._offset

    def codes(self, b):
        values = torch.arange(256, dtype=torch.uint8).view(self.element(b)).float()
        return values.to(b.device).take(self.bytes(b).long())

    def bytes(self, b):
        data = b.data.view(torch.uint8)
        return data if data.ndim == 2 else data.transpose(1, 2).reshape(b.shape)

    def element(self, b):
        return b.data.dtype

    def scales(self, b):
        return b.scale

    def product(self, a, w):
        return a @ w.T

    def biased(self, total, bias):
        return total if bias is None else total + bias

    def store(self, total, out):
        out.copy_(total)

    def afterwards(self, a, b, bias, out):
        pass


def plant(name="planted", *, a="bf16", b="fp8_block", traits=None, tiles=False, **steps):
    kernel = Sound()
    vars(kernel).update(steps)
    signatures = sm.format_signatures(a=a, b=b)
    fields = {"signatures": signatures, "traits": traits or {}, "_reads_tiles": tiles}
    sm.register_kernel(name=name, op="matmul", **fields)(kernel)


def spec_with(**fields):
    signatures = sm.format_signatures(a="bf16", b="fp8_block")
    sound = {"name": "planted", "op": "matmul", "build": lambda *_: Sound()}
    return sm.KernelSpec(signatures=signatures, **sound | fields)


@pytest.fixture
def verify(capsys):
    def run(line="--kernel planted", device="cpu"):
        scope = [] if "--op" in line else ["--op", "matmul"]
        code = main(["verify", "--device", device, *scope, *line.split()])
        out, err = capsys.readouterr()
        result = SimpleNamespace(code=code, out=out, err=err)
        if "--json" in line:
            result.report = json.loads(out)
            result.kernels = {kernel["name"]: kernel for kernel in result.report["kernels"]}
        return result

    return run


@pytest.fixture
def keep_cases(monkeypatch):
    """Drops all other cases from those that a signature gets, which saves their time."""

    def keep(*names):
        every = schedule.cases_for
        monkeypatch.setattr(
            schedule, "cases_for", lambda *call: [c for c in every(*call) if c.name in names]
        )

    return keep


@pytest.fixture
def install(monkeypatch):
    """Makes `load` the entry point of the only plugin, which is named "acme"."""

    def run(load):
        entry = SimpleNamespace(name="acme", value="acme:kernels", load=load)
        monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])
        monkeypatch.setattr(plugins, "_outcomes", {})
        monkeypatch.delenv(plugins.DISABLE_VARIABLE)
        registry._state.plugins_are_loaded = False

    return run


def failures_in(text):
    """The reason of each case that the text report lists."""
    line = r"^  planted \(a=\w+, b=\S+\), (.+?), M=\d+ N=\d+ K=\d+: (.+)$"
    return dict(re.findall(line, text, re.MULTILINE))


def section(text, title):
    return text.split(f"\n\n{title}\n")[1].split("\n\n")[0].splitlines()


def as_if_contiguous(t):
    return t.as_strided(t.shape, (t.shape[1], 1)) if t.ndim == 2 else t.as_strided(t.shape, (1,))


def beside(t, distance):
    """The element at this distance from the first."""
    return t.as_strided((1,), (1,), t.storage_offset() + distance)


def just_past(t):
    last = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    return beside(t, last + 1)


def without_k_tail(a, w):
    whole = a.shape[1] // 16 * 16
    return a[:, :whole] @ w[:, :whole].T


def with_one_wrong_element(total, out):
    """So slightly that the norm of the error stays within the contract."""
    if total.shape == (256, 512):
        total[200, 300] += total[:, 300].std() / 5
    out.copy_(total)


def summed_in_bf16(a, w):
    total = a.new_zeros(len(a), len(w), dtype=torch.bfloat16)
    for a_part, w_part in zip(a.split(32, 1), w.split(32, 1), strict=True):
        total += a_part @ w_part.T
    return total.float()


def without_subnormals(b):
    codes = Sound().codes(b)
    return codes.where(codes.abs() >= torch.finfo(b.data.dtype).tiny, 0)


def normalized_by_row(a, w):
    largest = a.abs().amax(1, keepdim=True)
    return (a / largest) @ w.T * largest


def unsteady(total, out, calls=itertools.count()):  # noqa: B008 - it counts across calls
    out.copy_(total * (1 + next(calls) % 2 * 2**-12))


def refuse(*_):
    raise ValueError("no such tile")


WRONG = r"values are wrong; out\[\d+, \d+\] is \S+; expected"

# The step that is replaced, the fault, a case that must catch it, and what it must say.
FAULTS = {
    "swapped scale index": (
        "scales",
        lambda b: b.scale.reshape(b.scale.shape[::-1]).T,
        "partial blocks",
        WRONG,
    ),
    "dropped K tail": ("product", without_k_tail, "odd K tail", WRONG),
    "unwritten row": (
        "store",
        lambda total, out: out[:299].copy_(total[:299]),
        "300 tokens",
        r"left 400 values unwritten, from out\[299, 0\]",
    ),
    "one wrong element": (
        "store",
        with_one_wrong_element,
        "whole tiles",
        r"^1 of 131072 values are wrong; out\[200, 300\]",
    ),
    "every element slightly wrong": (
        "product",
        lambda a, w: a @ w.T + 0.008 * (a.square() @ w.square().T).sqrt(),
        "whole tiles",
        r"relative error is 8\.\d+e-03; expected 0.005",
    ),
    "write after the output": (
        "afterwards",
        lambda a, b, bias, out: just_past(out).zero_(),
        "1x1x1",
        "wrote 1 values outside the output",
    ),
    "write between the output's rows": (
        "afterwards",
        lambda a, b, bias, out: out.stride(0) > out.shape[1] and just_past(out[0]).zero_(),
        "slices",
        "wrote 1 values outside the output",
    ),
    "read past an input": (
        "activations",
        lambda a: a.float() + 0 * just_past(a),
        "3x5x2",
        "is nan",
    ),
    "ignored bias": ("biased", lambda total, bias: total, "bias", WRONG),
    "ignored stride of the bias": (
        "biased",
        lambda total, bias: total if bias is None else total + as_if_contiguous(bias),
        "bias with a step",
        WRONG,
    ),
    "ignored row offset": ("offset", lambda b: (0, b._offset[1]), "shard of rows", WRONG),
    "ignored column offset": ("offset", lambda b: (b._offset[0], 0), "shard of columns", WRONG),
    "ignored strides of a": ("activations", lambda a: as_if_contiguous(a).float(), "steps", WRONG),
    "ignored strides of the scales": (
        "scales",
        lambda b: as_if_contiguous(b.scale),
        "transposed b",
        WRONG,
    ),
    "ignored strides of the output": (
        "store",
        lambda total, out: as_if_contiguous(out).copy_(total),
        "transposes",
        WRONG,
    ),
    "wrong FP8 element": ("element", lambda b: torch.float8_e4m3fnuz, "every code", WRONG),
    "flushed subnormal codes": ("codes", without_subnormals, "every code", WRONG),
    "scales held in FP16": ("scales", lambda b: b.scale.half().float(), "extreme scales", WRONG),
    "sums in BF16": ("product", summed_in_bf16, "K of 4160", "expected"),
    "NaN from a row of zeros": ("product", normalized_by_row, "zeros", "is nan; expected 0"),
    "swallowed NaN": (
        "activations",
        lambda a: a.float().nan_to_num(0, 0, 0),
        "NaN and Inf rows",
        "finite in rows where `a` has NaN or Inf",
    ),
    "modified input that a second call restores": (
        "afterwards",
        lambda a, b, bias, out: a[0].neg_(),
        "3x5x2",
        "wrote in or around its input `a`",
    ),
    "write before the scales": (
        "afterwards",
        lambda a, b, bias, out: beside(b.scale, -1).zero_(),
        "3x5x2",
        "wrote in or around its input `b.scale`",
    ),
    "other bits each time": ("store", unsteady, "whole tiles", "a second call gave other bits"),
    "an exception": ("product", refuse, "1x1x1", "ValueError: no such tile"),
}


def of_a(step, fault):
    """A fault in a step that both operands take, for the activations alone."""
    sound = getattr(Sound(), step)
    return step, lambda q: (fault if q.format.scale.block[0] == 1 else sound)(q)


def cut_to_14_bits(a, w):
    """As a tensor core sums if nothing moves its sum into FP32."""
    total = a.new_zeros(len(a), len(w))
    for a_part, w_part in zip(a.split(32, 1), w.split(32, 1), strict=True):
        total = ((total + a_part @ w_part.T).view(torch.int32) & -1024).view(torch.float32)
    return total


def by_ratio_of_scales(q):
    return q.scale / q.scale[:, :1] * q.scale[:, :1]


def as_if_unshuffled(q):
    data = q.data.view(torch.uint8)
    return data.reshape(q.shape)


def as_if_bands_touched(q):
    data = q.data.view(torch.uint8)
    if data.ndim == 2:
        return data
    tiles = data.as_strided(data.shape, (data.shape[1] * 256, 256, 16, 1))
    return tiles.transpose(1, 2).reshape(q.shape)


# The same for `fp8_group` by `fp8_block`, in a kernel that reads preshuffled weights.
QUANTIZED_FAULTS = {
    "one row's scales for all": (
        *of_a("scales", lambda q: q.scale[:1].expand_as(q.scale)),
        "several blocks",
        WRONG,
    ),
    "flushed subnormal codes": (*of_a("codes", without_subnormals), "every code of a", WRONG),
    "swallowed NaN scale": (
        "activations",
        lambda a: Sound().values(a).nan_to_num(0, 0, 0),
        "NaN and Inf scales",
        "finite in rows where `a` has NaN or Inf",
    ),
    "NaN scale spread to a tile": (
        *of_a("scales", lambda q: q.scale + 0 * q.scale.roll(1, 0)),
        "NaN and Inf scales",
        "is nan",
    ),
    "division by a zero scale": (*of_a("scales", by_ratio_of_scales), "zero blocks", "is nan"),
    "scales held in FP16": (
        *of_a("scales", lambda q: q.scale.half().float()),
        "extreme scales",
        WRONG,
    ),
    "ignored offset": (*of_a("offset", lambda q: (0, 0)), "shards in step", WRONG),
    "offset rounded to 16": (
        *of_a("offset", lambda q: (0, q._offset[1] // 16 * 16)),
        "odd shard of a",
        WRONG,
    ),
    "ignored strides of the scales": (
        *of_a("scales", lambda q: as_if_contiguous(q.scale)),
        "transposed scales",
        WRONG,
    ),
    "ignored strides of the codes": (
        *of_a("bytes", lambda q: as_if_contiguous(q.data.view(torch.uint8))),
        "transposed a",
        WRONG,
    ),
    "write before the scales": (
        "afterwards",
        lambda a, b, bias, out: beside(a.scale, -1).zero_(),
        "3x5x2",
        "wrote in or around its input `a.scale`",
    ),
    "drifting sums": ("product", cut_to_14_bits, "all positive", "expected"),
    "drifting sums in FP32": ("product", cut_to_14_bits, "all positive in FP32", "expected"),
    "tiles read as rows": ("bytes", as_if_unshuffled, "preshuffled", WRONG),
    "ignored stride of the tiles": ("bytes", as_if_bands_touched, "preshuffled slice", WRONG),
    "ignored offset of the tiles": (
        "offset",
        lambda q: q._offset if q.data.ndim == 2 else (0, 0),
        "preshuffled shard",
        WRONG,
    ),
}


@pytest.mark.parametrize(
    ("a", "b", "tiles", "cases"),
    [
        ("bf16", "fp8_block", False, CASES),
        ("fp8_group", "fp8_block", True, CASES + 11),
    ],
)
def test_the_sound_twin_passes_every_case(verify, a, b, tiles, cases):
    plant(a=a, b=b, tiles=tiles)
    run = verify()
    assert (run.code, run.err) == (0, "")  # no progress bar either, as this is no terminal
    assert re.search(rf"planted +1 of 1 +{cases} +0 +0 +0\.\d\d +passed$", run.out)


@pytest.mark.parametrize(
    ("a", "fault"),
    [("bf16", fault) for fault in FAULTS] + [("fp8_group", fault) for fault in QUANTIZED_FAULTS],
)
def test_a_planted_fault_is_caught(verify, keep_cases, a, fault):
    step, replacement, case, reason = (FAULTS if a == "bf16" else QUANTIZED_FAULTS)[fault]
    plant(a=a, tiles=True, **{step: replacement})
    keep_cases(case)
    run = verify("--kernel planted --json")
    assert (run.code, run.kernels["planted"]["status"]) == (1, "failed")
    assert run.err == "scalemul: error: planted failed 1 of 1 checks\n"
    assert re.search(reason, run.kernels["planted"]["failures"][0]["reason"])


@pytest.mark.parametrize(
    ("a", "on_gpu", "is_allowed"),
    [("fp8_row", True, True), ("fp8_row", False, False), ("int8_row", True, False)],
)
def test_only_fp8_tensor_cores_may_lose_more_and_never_by_norm(a, on_gpu, is_allowed):
    case, signature = Case("long", 32, 32, 4096), sm.format_signature(a=a, b="fp8_row")
    inputs = inputs_for(signature, case)
    x, w = (
        code_values(each.format.element)[each.data.long()] * each.scale
        for each in (inputs.a, inputs.b)
    )
    oracle, result = Oracle(inputs, case, on_gpu), (x @ w.T).float()
    loss = (x.abs() @ w.abs().T / 2**10).float()
    with pytest.raises(KernelFaultError):
        oracle.check(result + loss)
    result[2, 2] += loss[2, 2]
    if is_allowed:
        assert oracle.check(result) < 1
    else:
        with pytest.raises(KernelFaultError, match=r"^1 of 1024 values are wrong; out\[2, 2\]"):
            oracle.check(result)


def with_one_code_off(t, q, options):
    q.data.view(torch.uint8)[200, 200] ^= 1


def with_one_scale_off(t, q, options):
    q.scale.view(torch.int32)[1, 0] ^= 1


def spoil_second(t, q, options):
    if isinstance(q, tuple):
        with_one_code_off(t, q[1], options)


# What is done to a result, which calls get that, a case that must catch it, and what it must say.
QUANTIZER_FAULTS = {
    "code": (with_one_code_off, lambda o: o["dim"] == -2, "along columns", r"^1 of .* code\[200"),
    "scale": (with_one_scale_off, lambda o: o["power_of_two"], "power of two", r"scale\[1, 0\]"),
    "static": (with_one_code_off, lambda o: o["scale"] is not None, "static scale", "codes differ"),
    "second": (spoil_second, lambda o: True, "both orientations", "codes differ"),
    "NaN": (
        lambda t, q, options: q.scale.nan_to_num_(1),
        lambda o: o["dim"] == -1,
        "NaN and Inf",
        "is 1.0; expected nan",
    ),
    "write": (
        lambda t, q, options: just_past(t).zero_(),
        lambda o: o["power_of_two"],
        "power of two",
        "wrote in or around its input",
    ),
    "exception": (refuse, lambda o: o["dim"] == -2, "along columns", "ValueError: no such tile"),
}


@pytest.mark.parametrize("fault", QUANTIZER_FAULTS)
def test_a_planted_fault_in_a_quantizer_is_caught(verify, monkeypatch, fault):
    spoil, applies, case, reason = QUANTIZER_FAULTS[fault]

    def quantize(t, format, **options):
        result = sm.quantize(t, format, **options)
        if t.storage_offset() and applies(options):  # only the device's input lies in a buffer
            spoil(t, result, options)
        return result

    monkeypatch.setattr(quantizers, "quantize", quantize)
    run = verify("--op quantize --format int8_group")
    assert run.err == "scalemul: error: the quantizers failed 1 of 7 checks\n"
    (line,) = section(run.out, "Quantizers of 1 format: 6 checks passed, 1 failed")
    assert re.search(reason, line.removeprefix(f"  int8_group, {case}: "))
    assert line.startswith(f"  int8_group, {case}: ")


def test_the_quantizers_of_every_named_format_pass(verify):
    run = verify("--op quantize --json")
    checked = run.report["quantizers"]
    assert (run.code, run.kernels, checked["failures"]) == (0, {}, [])
    named = {f"{family}_{name}" for family in ("fp8", "int8") for name in GRANULARITIES}
    assert set(checked["formats"]) > named
    assert checked["passed"] == 7 * len(checked["formats"])


def chosen_for(kernel, target="sm_90", **scope):
    scope = Scope(kernels=[kernel], ops=["matmul"], **scope)
    ((spec, claim),) = claims_in(scope).items()
    return claim, depths_for(spec, claim, scope, sm.Target(target))


def test_the_sample_of_a_large_claim_is_small_and_covers_it():
    claim, depths = chosen_for("reference")
    assert len(claim) > 39_000
    assert len(depths) < 150
    assert all(signature in claim for signature in depths)
    assert list(depths.items()) == list(chosen_for("reference")[1].items())
    pairs = [(each["a"], each["b"]) for each in depths]
    elements = {(a.element, b.element) for a, b in pairs if not any(map(is_microscaled, (a, b)))}
    assert len(elements) == 3 + 2 * 3 * len(CODE_DTYPES) + len(CODE_DTYPES) ** 2
    scales = [(a.scale, b.scale) for a, b in pairs]
    assert [len(set(side)) for side in zip(*scales, strict=True)] == [1 + 6 * 6 + 3 + 4] * 2
    named = map(sm.ScaleFormat, GRANULARITIES.values())
    assert set(scales) >= set(itertools.product(named, repeat=2))
    for role, family, name in itertools.product("ab", ("fp8", "int8"), GRANULARITIES):
        assert f"{family}_{name}" in {each[role].name for each in depths}


@pytest.mark.parametrize(("target", "element"), [("sm_90", "e4m3"), ("gfx942", "e4m3fnuz")])
def test_the_pairs_that_models_run_get_more_cases(target, element):
    _, depths = chosen_for("reference", target)
    for a, b, depth in (
        ("1x128", "128x128", Depth.THOROUGH),
        ("1x128", "1x128", Depth.CORE),
        ("row", "row", Depth.CORE),
        ("tensor", "tensor", Depth.CORE),
    ):
        assert depths[sm.format_signature(a=f"{element}[{a}]", b=f"{element}[{b}]")] == depth


def test_a_sample_has_every_format_where_those_are_few():
    formats = [f"{element}[{side}x64]" for element in CODE_DTYPES for side in (1, 16, 32)]
    plant(a=formats, b=formats)
    _, depths = chosen_for("planted")
    assert len(depths) < 15 * 15 / 4
    assert [len({each[role] for each in depths}) for role in "ab"] == [15, 15]
    assert Depth.THOROUGH in depths.values()


def test_a_sample_is_spent_on_signatures_that_the_kernel_takes():
    def rejects(problem):
        return problem.signature["b"].scale.block != (32, 32) and "not this block"

    formats = [f"{element}[{side}x32]" for element in CODE_DTYPES for side in (1, 16, 32, 64)]
    signatures = sm.format_signatures(a=formats, b=formats)
    sm.register_kernel(name="planted", op="matmul", signatures=signatures, rejects=rejects)(Sound())
    _, depths = chosen_for("planted")
    assert {each["b"].scale.block for each in depths} == {(32, 32)}
    assert len({(each["a"].element, each["b"].element) for each in depths}) == 5 * 5


def test_a_sample_is_called_one_and_what_it_leaves_out_can_be_asked_for(verify, keep_cases):
    formats = [f"{element}[{side}x64]" for element in ("e5m2", "int8") for side in (1, 16, 32, 64)]
    plant(a=[*formats, "fp8_row"], b=formats, traits={"max_m": 1})
    claim, depths = chosen_for("planted")
    missed = next(each for each in claim if each not in depths)

    def spoil(a, b, bias, out):
        if (a.format, b.format) == (missed["a"], missed["b"]):
            out.zero_()

    plant("spoilt", a=[*formats, "fp8_row"], b=formats, traits={"max_m": 1}, afterwards=spoil)
    keep_cases("several blocks")
    run = verify("--kernel spoilt")
    assert run.code == 0
    assert f" {len(depths)} of 72 " in run.out
    assert "Only a sample of the signatures was checked for spoilt." in run.out
    for options, checked in (("--all", 72), (f"--a {missed['a']} --b {missed['b']}", 1)):
        spoilt = verify(f"--kernel spoilt {options} --json").kernels["spoilt"]
        assert (spoilt["signatures_checked"], spoilt["failed"]) == (checked, 1)


def test_the_text_names_the_kernel_and_case_and_blames_no_other_kernel(verify, device, keep_cases):
    keep_cases("1x1x1", "3x5x2", "K of 128")
    plant(afterwards=lambda a, b, bias, out: a.shape == (3, 2) and a.zero_())
    plant("twin")
    run = verify("--kernel planted --kernel twin", device)
    assert run.code == 1
    assert section(run.out, "planted failed") == [
        "  planted (a=bf16, b=fp8_block), 3x5x2, M=3 N=5 K=2: it wrote in or around its input `a`"
    ]
    assert re.search(r"twin .* passed\n", run.out)


def test_the_text_cuts_a_long_list_of_failures_short(verify):
    plant(product=refuse)
    *shown, last = section(verify().out, "planted failed")
    assert (len(shown), last) == (10, f"  and {CASES - 10} more, which --json lists")


def test_the_reference_passes_on_scales_that_span_an_axis(verify, keep_cases):
    keep_cases("several blocks", "every code of a", "NaN and Inf scales", "shards in step", "zeros")
    run = verify("--kernel reference --a int8_tensor --a e5m2[column] --b e5m2[row] --json")
    assert (run.code, run.kernels["reference"]["passed"]) == (0, 10)


def test_fp16_has_the_tighter_bound(verify, keep_cases):
    keep_cases("several blocks")
    plant(a=["bf16", "fp16"], product=lambda a, w: a @ w.T * 1.002)
    planted = verify("--kernel planted --json").kernels["planted"]
    assert {each["signature"] for each in planted["failures"]} == {"a=fp16, b=fp8_block"}
    assert planted["signatures_checked"] == 2


@pytest.mark.parametrize("element", CODE_DTYPES)
def test_the_oracle_and_torch_agree_on_every_code(element):
    dtype = sm.TensorFormat(element, sm.ScaleFormat((16, 16))).dtype
    values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    expected = values.where(values.isfinite(), torch.nan)
    torch.testing.assert_close(code_values(element), expected, rtol=0, atol=0, equal_nan=True)


def test_few_signatures_are_all_checked_and_exhaustive_gives_each_every_case(verify, keep_cases):
    formats = [f"{element}[{side}x16]" for element in CODE_DTYPES for side in (1, 64, 128, 256)]

    def spoil_the_tallest(a, b, bias, out):
        if b.format.name == "e5m2[256x16]":
            out.zero_()

    def failed_cases(line):
        planted = verify(line).kernels["planted"]
        assert planted["signatures_checked"] == 20
        assert {each["signature"] for each in planted["failures"]} == {"a=bf16, b=e5m2[256x16]"}
        return {each["case"] for each in planted["failures"]}

    plant(b=formats, afterwards=spoil_the_tallest, traits={"max_m": 1})
    keep_cases("several blocks", "bias")
    assert failed_cases("--kernel planted --json") == {"several blocks"}
    assert failed_cases("--kernel planted --json --exhaustive") == {"several blocks", "bias"}


def test_a_choosy_kernel_gets_other_sizes_and_its_skips_have_reasons(verify):
    plant(traits={"max_m": 8, "k_multiple": 128}, biased=lambda total, bias: total)
    planted = verify("--kernel planted --json").kernels["planted"]
    sizes = {each["case"]: (each["m"], each["n"], each["k"]) for each in planted["failures"]}
    assert sizes["bias"] == (8, 192, 768)
    reasons = {skip["case"]: skip["reason"] for skip in planted["skips"]}
    assert reasons["odd K tail"] == "K is 203, and it needs a multiple of 128"
    assert reasons["17 tokens"] == "M is 17, and it takes at most 8"
    assert planted["skipped"] == len(reasons) == CASES - planted["passed"] - planted["failed"]


def test_a_kernel_that_takes_only_large_weights_is_checked(verify, keep_cases):
    keep_cases("K of 128")

    def rejects(problem):
        return "it is small" if problem.n < 1024 or problem.k != 128 else None

    sm.register_kernel(spec_with(rejects=rejects, build=lambda *_: lambda *parts: parts[3].zero_()))
    (failure,) = verify("--kernel planted --json").kernels["planted"]["failures"]
    assert failure["n"] == 4096


def test_a_named_kernel_must_get_a_check_on_every_signature(verify, keep_cases):
    keep_cases("K of 640")

    def rejects(problem):
        return "not today" if problem.signature["a"].element == "fp16" or problem.m > 1 else None

    signatures = sm.format_signatures(a=["bf16", "fp16"], b="fp8_block")
    sm.register_kernel(name="planted", op="matmul", signatures=signatures, rejects=rejects)(Sound())
    assert verify().err == "scalemul: error: planted was checked on 1 of its 2 signatures\n"


def test_skips_that_differ_only_in_a_dtype_share_a_line(verify, keep_cases):
    keep_cases("odd K tail", *map(" ".join, itertools.product(DENSE, ("bias", "output"))))
    run = verify("--kernel torch_mm")
    assert run.code == 0
    assert section(run.out, "torch_mm skipped") == [
        f"  fp16 {part}, fp32 {part}, bf16 {part}: e.g. the {part} is torch.float16, and it needs "
        "the operands' torch.bfloat16"
        for part in ("bias", "output")
    ]


def test_skips_that_differ_only_in_a_size_share_a_line(verify, keep_cases):
    keep_cases("odd shard", "one token", "16 tokens", "17 tokens", "300 tokens")
    plant(traits={"max_m": 8, "block_offset_multiple": 16})
    assert section(verify().out, "planted skipped") == [
        "  odd shard: b starts at (101, 59) in a scale block; it needs multiples of 16",
        "  16 tokens, 17 tokens, 300 tokens: e.g. M is 16, and it takes at most 8",
    ]


def test_a_signature_that_no_call_can_reach_is_named(verify):
    plant(a="bf16", b="fp16")
    run = verify()
    assert run.code == 1
    assert section(run.out, "planted skipped") == [
        "  (a=bf16, b=fp16): no call can reach it, since a dense `b` must have the dtype of `a`",
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--kernel cuda_decode", "needs an NVIDIA GPU, not cpu"),
        ("--kernel torch_mm --format fp8_block", "claims no signature that was asked for"),
        ("--kernel planted", "K is "),
        ("--kernel torch_mm --instruction wgmma", "wgmma "),
    ],
)
def test_a_run_that_checks_nothing_fails(verify, keep_cases, line, reason):
    keep_cases("3x5x2", "bias")
    plant(traits={"k_multiple": 1000})
    run = verify(line)
    assert (run.code, run.err) == (1, "scalemul: error: nothing was checked\n")
    assert f"not run: {reason}" in run.out.splitlines()[-1]


def test_a_kernel_that_is_named_must_get_a_check(verify, keep_cases):
    keep_cases("K of 640")
    plant()
    run = verify("--kernel planted --kernel cuda_decode")
    assert (run.code, run.err) == (1, "scalemul: error: cuda_decode was not checked\n")


def test_filters_leave_out_a_faulty_signature_and_kernels_for_other_devices_are_no_fault(
    verify, keep_cases
):
    keep_cases("several blocks")
    plant(b=["fp8_block", "e5m2[64x32]"], element=lambda b: torch.float8_e5m2)
    run = verify("--op matmul --a bf16 --a fp32 --format e5m2[64x32] --json")
    assert run.code == 0
    checked = {name: kernel["signatures_checked"] for name, kernel in run.kernels.items()}
    assert {name: n for name, n in checked.items() if n} == {"planted": 1, "reference": 2}
    assert run.kernels["triton"]["reason"] == "needs a GPU, not cpu"


def test_a_format_name_covers_both_e4m3_elements_and_filters_add_up(verify):
    formats = ["e4m3[128x128]", "e4m3fnuz[128x128]", "e5m2[128x128]", "e4m3[64x64]"]
    plant(b=formats, traits={"backends": "hip"})
    run = verify("--kernel planted --format fp8_block --format e4m3[64x64] --json")
    assert run.kernels["planted"]["signatures"] == 3


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        ("--kernel nope", ["planted", "cuda_tiled", "reference"]),
        ("--op nope", ["matmul", "moe", "route", "quantize"]),
        ("--a nope", ["bf16", "fp8_group"]),
        ("--format nope", ["bf16", "fp8_block", "e5m2fnuz"]),
        ("--instruction nope", ["wgmma", "mfma"]),
        ("--device nope", ["cpu"]),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(verify, line, valid):
    plant()
    run = verify(line)
    assert (run.code, run.out) == (1, "")
    assert "'nope'; expected" in run.err
    assert [name for name in valid if name not in run.err] == []


def test_json_has_its_documented_fields_and_none_of_a_kernels_prints(verify, keep_cases):
    keep_cases("3x5x2", "K of 640")
    plant(traits={"k_multiple": 128}, store=lambda total, out: print("hello"))
    run = verify("--kernel planted --json")
    assert "hello" in run.err
    planted = run.kernels["planted"]
    assert run.report == {
        "version": 1,
        "device": run.report["device"],
        "target": "cpu",
        "libraries": run.report["libraries"],
        "instruction": None,
        "kernels": [planted],
        "quantizers": None,
        "broken_plugins": {},
        "stopped": None,
        "faults": [f"planted failed {planted['failed']} of {planted['failed']} checks"],
    }
    assert " ".join(planted) == (
        "name op plugin status reason signatures signatures_chosen signatures_checked passed "
        "failed skipped worst_error failures skips"
    )
    assert " ".join(planted["failures"][0]) == "signature case m n k reason"
    assert " ".join(planted["skips"][0]) == "case reason signatures"


def test_an_override_does_not_hide_a_fault(verify, monkeypatch, keep_cases):
    keep_cases("1x1x1")
    monkeypatch.setenv("SCALEMUL_KERNEL", "reference")
    plant(product=refuse)
    assert failures_in(verify().out)["1x1x1"] == "ValueError: no such tile"


def test_a_plugins_kernel_is_checked(verify, install, keep_cases):
    keep_cases("3x5x2", "bias")
    install(lambda: spec_with(build=lambda *_: lambda a, b, bias, out: out.zero_()))
    run = verify("--kernel planted --json")
    assert (run.code, run.kernels["planted"]["plugin"]) == (1, "acme")
    assert run.kernels["planted"]["failed"] == 2


@pytest.mark.filterwarnings("ignore:scalemul cannot load")
@pytest.mark.parametrize("hook", ["rejects", "configure", "build"])
@pytest.mark.parametrize("is_plugin", [False, True])
def test_a_hook_that_raises_is_a_failure_and_no_skip(verify, install, keep_cases, hook, is_plugin):
    keep_cases("1x1x1", "3x5x2")
    spec = spec_with(**{hook: refuse})
    install(lambda: spec) if is_plugin else sm.register_kernel(spec)
    run = verify()
    assert run.err == "scalemul: error: planted failed 2 of 2 checks\n"
    assert failures_in(run.out)["1x1x1"].endswith("ValueError: no such tile")


def test_a_broken_plugin_fails_the_run(verify, install, keep_cases):
    keep_cases("K of 640")
    plant()
    install(refuse)
    with pytest.warns(RuntimeWarning, match="skips the plugin"):
        run = verify()
    assert (run.code, run.err) == (1, "scalemul: error: the plugin 'acme' is broken\n")
    assert "The plugin 'acme' is broken: ValueError: no such tile" in run.out


def test_the_run_stops_once_the_device_is_unusable(verify, monkeypatch):
    def illegal_access(*_, **__):
        raise RuntimeError("an illegal memory access")

    def spoil_the_device(*_):
        monkeypatch.setattr(torch, "ones", illegal_access)
        illegal_access()

    plant(afterwards=spoil_the_device)
    plant("twin")
    run = verify("--kernel planted --kernel twin --json")
    assert run.code == 1
    assert "unusable after a check of planted" in run.report["stopped"]
    assert (run.kernels["planted"]["failed"], run.kernels["twin"]["status"]) == (1, "unfinished")


def test_other_processes_get_whole_problems_and_their_faults_stay_there(monkeypatch, tmp_path):
    monkeypatch.setattr(ahead, "process_count", lambda calls, device: 1)
    problem = sm.select_kernel(
        "matmul", target="sm_90", a="bf16", b="nvfp4", m=1, n=16, k=32
    ).problem
    calls = [(int, ("nope",)), (torch.save, (problem, tmp_path / "made"))]
    with ahead.rehearsed(calls, torch.device("cpu")) as wait_for:
        wait_for(0)
        wait_for(1)
        assert torch.load(tmp_path / "made", weights_only=False) == problem


def test_reduced_precision_sums_are_off_during_the_run_and_restored_after(verify, keep_cases):
    keep_cases("K of 640")
    settings, seen = torch.backends.cuda.matmul, set()
    plant(
        afterwards=lambda *_: seen.add(settings.allow_bf16_reduced_precision_reduction),
    )
    verify()
    assert (seen, settings.allow_bf16_reduced_precision_reduction) == ({False}, True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "line", ["--kernel cuda_decode --kernel cuda_tiled", "--kernel cuda_decode --instruction mma"]
)
def test_the_cuda_kernels_pass(verify, line):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("needs a Hopper card")
    run = verify(f"{line} --a bf16 --b e4m3[128x128] --json", "cuda")
    assert run.code == 0, [kernel["failures"] for kernel in run.kernels.values()]
    for kernel in run.kernels.values():
        assert kernel["signatures_checked"] == 1
        assert kernel["passed"] > kernel["skipped"]
