"""`scalemul verify` on MX and NVFP4: planted faults, what its inputs hold, and what it samples."""

import json
import re

import pytest
import torch

import scalemul as sm
from oracle import E2M1, E4M3, E8M0, MICROSCALED, VALUES, values_of
from scalemul._cli import main
from scalemul._formats.tensor_format import MICROSCALED_FORMATS
from scalemul._selection import registry, restoring
from scalemul._tools.verify import schedule
from scalemul._tools.verify.cases import Depth, product_cases
from scalemul._tools.verify.claims import Scope, claims_in, depths_for
from scalemul._tools.verify.codes import code_values
from scalemul._tools.verify.inputs import inputs_for
from scalemul._tools.verify.operands import operands_of
from scalemul._tools.verify.sizes import resized

pytestmark = pytest.mark.usefixtures("scratch_registry")

NAMED_PAIRS = [(a, b) for a in ("bf16", "fp16") for b in ("mxfp8", "mxfp4", "nvfp4")] + [
    ("mxfp8", "mxfp8"),
    ("mxfp8", "mxfp4"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
]


class Sound:
    """A right kernel in small steps, so that a fault can replace one of them."""

    def __call__(self, a, b, bias, out):
        out.copy_(self.product(self.values(a), self.values(b)))

    def product(self, a, b):
        return a @ b.T

    def values(self, q):
        if isinstance(q, torch.Tensor):
            return q.double()
        q = self.standard(q)
        rows, columns = (
            (torch.arange(size) + start) // side
            for size, start, side in zip(q.shape, self.offset(q), q.format.scale.block, strict=True)
        )
        scales = self.scales(q.scale.view(torch.uint8).long(), self.table(q))
        return self.scaled(self.codes(q), scales[rows][:, columns]) * self.global_scale(q)

    def standard(self, q):
        return q._standard()

    def offset(self, q):
        return q._offset

    def codes(self, q):
        data = self.bytes(q).long()
        if q.format.element != "e2m1":
            return VALUES[q.format.element][data]
        dim = self.packed_dim(q)
        return E2M1.double()[torch.stack(self.halves(data), dim + 1).flatten(dim, dim + 1)]

    def bytes(self, q):
        return q.data.view(torch.uint8)

    def packed_dim(self, q):
        return int(q.format.scale.block[0] == 1)

    def halves(self, data):
        return data % 16, data // 16

    def table(self, q):
        return E8M0 if q.global_scale is None else E4M3

    def scales(self, held, table):
        return table[held]

    def scaled(self, codes, scales):
        return codes * scales

    def global_scale(self, q):
        return 1 if q.global_scale is None else q.global_scale.double()


def plant(a, b, reads="", **steps):
    kernel = Sound()
    vars(kernel).update(steps)
    fields = {"_reads_packing": lambda problem, role: getattr(problem, role).packing == reads}
    fields |= {"signatures": sm.format_signatures(a=a, b=b)}
    sm.register_kernel(name="planted", op="matmul", **fields)(kernel)


@pytest.fixture
def verify(capsys, monkeypatch):
    """One kernel's report, on the named cases alone."""
    every = schedule.cases_for

    def run(*names, line="--kernel planted", device="cpu"):
        monkeypatch.setattr(
            schedule, "cases_for", lambda *call: [c for c in every(*call) if c.name in names]
        )
        main(["verify", "--device", device, "--op", "matmul", "--json", *line.split()])
        (report,) = json.loads(capsys.readouterr().out)["kernels"]
        return report

    return run


def by_shift(held, table):
    return (held.int() << 23).view(torch.float32).double()


def without(byte):
    return lambda held, table: table[held].where(held != byte, table[byte - 1])


def as_if_contiguous(q):
    return q.data.view(torch.uint8).as_strided(q.data.shape, (q.data.shape[1], 1))


def as_if_linear(q):
    rows, columns = q._standard().scale.shape
    return q._standard()._with_parts(q.data, q.scale[:rows, :columns], q.global_scale)


def as_if_stored(q):
    standard = q._standard()
    return standard._with_parts(q._held[0].view(standard.data.shape), *standard._parts[1:])


def write_past_the_tiles(q):
    tiles = q._held[1]
    tiles.as_strided((1,), (1,), tiles.storage_offset() + tiles.numel()).zero_()
    return q._standard()


def rounded_to(dtype):
    return lambda codes, scales: (codes * scales).to(dtype).double()


WRONG, NOT_NAN = "values are wrong", "values are not NaN"
MXFP4_ACROSS = "e2m1[32x1:e8m0]"

# a, b, the step that is replaced, the fault, a case that must catch it, and what it must say.
FAULTS = {
    "swapped nibbles": (
        *("bf16", "mxfp4", "halves", lambda data: (data // 16, data % 16)),
        *("every code", WRONG),
    ),
    "swapped nibbles across K": (
        *(MXFP4_ACROSS, "fp16", "halves", lambda data: (data // 16, data % 16)),
        *("every code of a", WRONG),
    ),
    "byte 0 by a shift": ("fp16", "mxfp4", "scales", by_shift, "small scale bytes of b", WRONG),
    "byte 0 of a": ("mxfp8", "mxfp8", "scales", by_shift, "small scale bytes of a", WRONG),
    "byte 0 undone": ("mxfp8", "mxfp4", "scales", by_shift, "e8m0 bytes 0 and 254", WRONG),
    "byte 0 beside 254": ("bf16", "mxfp8", "scales", by_shift, "e8m0 bytes 0 and 254", WRONG),
    "Inf for NaN": (
        *("bf16", "mxfp4", "product", lambda a, b: (a @ b.T).nan_to_num(torch.inf)),
        *("NaN scale bytes", NOT_NAN),
    ),
    "byte 254 held at 253": (
        *("bf16", "mxfp8_e5m2", "scales", without(254)),
        *("large scale bytes of b", WRONG),
    ),
    "scaled in BF16": (
        *("bf16", "mxfp4", "scaled", rounded_to(torch.bfloat16)),
        *("large scale bytes of b", WRONG),
    ),
    "e4m3's first NaN missed": (
        "bf16",
        "nvfp4",
        "scales",
        without(0x7F),
        "NaN scale bytes",
        NOT_NAN,
    ),
    "e4m3's other NaN missed": (
        "bf16",
        "nvfp4",
        "scales",
        without(0xFF),
        "NaN scale bytes",
        NOT_NAN,
    ),
    "NaN lost over zero codes": (
        *("mxfp4", "mxfp4", "scaled", lambda codes, scales: (codes * scales).where(codes != 0, 0)),
        *("NaN scale bytes", NOT_NAN),
    ),
    "flushed subnormal scales": (
        *("nvfp4", "nvfp4", "scales", lambda held, table: table[held] * (held > 7)),
        *("subnormal scales", WRONG),
    ),
    "scaled in FP16": (
        *("fp16", "mxfp8", "scaled", rounded_to(torch.float16)),
        *("FP16 overflow on the way", WRONG),
    ),
    "no global scale": ("bf16", "nvfp4", "global_scale", lambda q: 1, "several blocks", WRONG),
    "byte 0 as NaN": (
        *("bf16", "mxfp8", "scales", lambda held, table: table[held].where(held > 0, torch.nan)),
        *("zero blocks", "is nan"),
    ),
    "ignored offset": ("nvfp4", "nvfp4", "offset", lambda q: (0, 0), "odd shard", WRONG),
    "dY @ W as forward": ("mxfp8", "mxfp8", "bytes", as_if_contiguous, "input gradient", WRONG),
    "dY.T @ X as forward": ("mxfp8", "mxfp8", "bytes", as_if_contiguous, "weight gradient", WRONG),
    "swizzle ignored": ("bf16", "nvfp4", "standard", as_if_linear, "swizzled, K of 640", WRONG),
    "tiles ignored": ("bf16", "mxfp4", "standard", as_if_stored, "prepared, 3x5x2", WRONG),
    "write past the tiles": (
        *("bf16", "nvfp4", "standard", write_past_the_tiles),
        *("prepared, 3x5x2", "around its input `b.scale`"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_its_sound_twin_passes(verify, fault):
    a, b, step, replacement, case, reason = FAULTS[fault]
    plant(a, b, reads=case.partition(",")[0])
    assert verify(case)["status"] == "passed"
    del registry._state.kernels["matmul", "planted"]
    plant(a, b, reads=case.partition(",")[0], **{step: replacement})
    (failure,) = verify(case)["failures"]
    assert re.search(reason, failure["reason"])


def operands(a, b, name):
    signature = sm.format_signature(a=a, b=b)
    (case,) = (c for c in product_cases(signature, Depth.CORE, False) if c.name == name)
    case = next(resized(case, signature))
    return operands_of(inputs_for(signature, case), signature, case).arguments()[:2]


@pytest.mark.parametrize("format", MICROSCALED_FORMATS, ids=str)
def test_every_finite_code_and_scale_byte_is_alone_in_some_product(format):
    def picked(x, by_element):
        return set(by_element[:, x.nonzero()[:, 1]].unique().tolist())

    x, w = operands("bf16", format, "every code")
    codes = E2M1 if format.element == "e2m1" else VALUES[format.element]
    assert picked(x, values_of(w)) == set(codes[codes.isfinite()].tolist())
    seen = set()
    for half in ("small", "large"):
        x, w = operands("bf16", format, f"{half} scale bytes of b")
        held, (rows, columns) = w.scale.view(torch.uint8), format.scale.block
        seen |= picked(x, held.repeat_interleave(rows, 0).repeat_interleave(columns, 1))
        sizes = (values_of(x) @ values_of(w).T).abs()
        assert 2.0**-126 <= sizes[sizes > 0].min() <= sizes.max() < 2.0**127
    assert seen == set(range(255 if w.global_scale is None else 127))


def test_the_fp16_overflow_is_4096_on_the_way_to_4096():
    x, w = operands("fp16", "nvfp4", "FP16 overflow on the way")
    assert (w.scale.float() == 448).all()
    torch.testing.assert_close(values_of(x) @ values_of(w).T, torch.full((13, 48), 4096.0).double())


def test_the_oracle_agrees_with_that_of_the_tests():
    for element, values in (("e2m1", E2M1.double()), ("e8m0", E8M0)):
        torch.testing.assert_close(code_values(element), values, rtol=0, atol=0, equal_nan=True)


def test_the_reference_passes_on_mixed_formats_and_blocks_across_k(verify):
    cases = "1x1x1", "odd shard", "expanded row", "swizzled, several blocks"
    line = f"--kernel reference --a {MXFP4_ACROSS} --a fp8_group --b nvfp4"
    report = verify(*cases, line=line)
    assert (report["passed"], report["failures"]) == (12, [])


def test_a_kernel_gets_only_the_layouts_that_it_reads(verify):
    cases = "3x5x2", "prepared, 3x5x2", "swizzled, 3x5x2"
    seen = []
    plant("bf16", "mxfp4", "swizzled", standard=lambda q: seen.append(q._packing) or q._standard())
    report = verify(*cases)
    assert (report["passed"], report["skipped"], set(seen)) == (2, 0, {"standard", "swizzled"})


def test_a_fault_in_the_copy_that_restores_a_layout_is_caught(verify, monkeypatch):
    monkeypatch.setattr(restoring, "RESTORERS", [lambda plan, role, device: as_if_stored])
    report = verify("prepared, every code", line="--kernel reference --a bf16 --b mxfp4")
    assert report["failed"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "a", "passed"), [("cuda_tiled", "bf16", 6), ("triton_scaled", "mxfp8", 3)]
)
def test_the_hardest_scale_bytes_pass_on_a_gpu(verify, kernel, a, passed):
    if not sm.supports("matmul", a=a, b="mxfp4", kernel=kernel):
        pytest.skip(f"needs a card that runs {kernel}")
    cases = "small scale bytes of b", "e8m0 bytes 0 and 254", "NaN scale bytes"
    cases += tuple(f"prepared, {case}" for case in cases)
    report = verify(*cases, line=f"--kernel {kernel} --a {a} --b mxfp4", device="cuda")
    assert (report["passed"], report["failures"]) == (passed, [])


def test_an_h100_checks_the_block_scaled_kernel_though_it_is_not_the_default():
    (spec,) = claims_in(Scope(kernels=["triton_scaled"], ops=["matmul"]))
    h100, signature = sm.Target("sm_90"), sm.format_signature(a="mxfp8", b="mxfp4")
    entries = list(schedule.schedule(spec, {signature: Depth.VALUES}, h100, None))
    assert {type(entry) for entry in entries} == {schedule.Check}
    call = {"target": h100, "m": 270, "n": 272, "k": 336, **dict(signature.roles)}
    assert sm.select_kernel("matmul", **call).kernel != "triton_scaled"


def sample(**options):
    pytest.importorskip("triton")
    scope, h100 = Scope(ops=["matmul"], **options), sm.Target("sm_90")
    claims = claims_in(scope).items()
    return {
        spec: depths_for(spec, claim, scope, h100)
        for spec, claim in claims
        if any(sm.format_signature(a=a, b=b) in claim for a, b in NAMED_PAIRS)
    }


def test_the_default_run_has_the_named_pairs_of_every_kernel_and_can_be_cut_down_to_such():
    default, only = sample(), sample(microscaled=True)
    for spec, depths in default.items():
        for signature in (sm.format_signature(a=a, b=b) for a, b in NAMED_PAIRS):
            assert signature not in spec.signatures or depths[signature] >= Depth.VALUES
        micro = {s: d for s, d in depths.items() if {s["a"], s["b"]} & set(MICROSCALED_FORMATS)}
        assert only[spec] == micro
    reference = next(depths for spec, depths in only.items() if spec.name == "reference")
    for role in "ab":
        assert {signature[role] for signature in reference} >= set(MICROSCALED_FORMATS)


def test_the_microscaled_part_has_only_their_quantizers(capsys, monkeypatch):
    monkeypatch.setattr("scalemul._tools.verify.quantizers.fault_in", lambda *check: None)
    assert main(["verify", "--device", "cpu", "--op", "quantize", "--microscaled", "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["quantizers"]["formats"]) == set(MICROSCALED)
