"""The table of targets, their detection, and each platform's FP8 types."""

import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch

import scalemul as sm
from oracle import make_tensor, values_of
from scalemul._targets import as_target, detect

# Shared memory in KiB, lanes, the newest matrix instruction, and the low-precision types.
OCP, FNUZ = "e4m3 e5m2", "e4m3fnuz e5m2fnuz"
FACTS = {
    "sm_80": (163, 32, "mma", ""),
    "sm_86": (99, 32, "mma", ""),
    "sm_89": (99, 32, "mma", OCP),
    "sm_90": (227, 32, "wgmma", OCP),
    "sm_100": (227, 32, "tcgen05", f"{OCP} mx nvfp4"),
    "sm_103": (227, 32, "tcgen05", f"{OCP} mx nvfp4"),
    "sm_120": (99, 32, "mma", f"{OCP} mx nvfp4"),
    "sm_121": (99, 32, "mma", f"{OCP} mx nvfp4"),
    "gfx942": (64, 64, "mfma", FNUZ),
    "gfx950": (160, 64, "mfma", f"{OCP} mx"),
}


def kernel_on(target, m):
    return sm.explain("matmul", target=target, a="bf16", b="fp8_block", m=m, n=4096, k=4096).kernel


@pytest.mark.parametrize("name", FACTS)
def test_a_listed_target(name):
    kib, lanes, family, types = FACTS[name]
    target = sm.Target(name)
    assert (target.shared_memory, target.lanes) == (kib * 1024, lanes)
    assert target.features & {*OCP.split(), *FNUZ.split(), "mx", "nvfp4"} == set(types.split())
    assert sm.infer_instruction(name, "bf16", "bf16").family == family
    assert kernel_on(name, 1) == ("cuda_decode" if name.startswith("sm_") else "triton")
    assert kernel_on(name, 17) == ("cuda_tiled" if name == "sm_90" else "triton")


@pytest.mark.parametrize("name", ["sm_87", "sm_110", "sm_130", "gfx90a", "gfx1100", "gfx1201"])
def test_an_unlisted_card_gets_the_portable_kernel(name):
    assert [kernel_on(name, m) for m in (1, 4096)] == ["triton", "triton"]


@pytest.mark.parametrize("name", ["sm_9", "sm_99", "sm_999", "gfx94", "h100", "", None])
def test_a_slip_lists_the_names(name):
    with pytest.raises(sm.FormatError, match=f"expected one of cpu, {', '.join(FACTS)}"):
        sm.Target(name)


def test_a_suffix_is_dropped():
    assert sm.Target("gfx942:sramecc+:xnack-") == sm.Target("gfx942")
    assert as_target("sm_90a") == sm.Target("sm_90")


def test_what_is_given_replaces_the_table_s():
    small = sm.Target("sm_90", "cuda", 14, 100_000, cuda="12.9", triton="3.6.0+git1a2b")
    assert (small.processors, small.shared_memory) == (14, 100_000)
    assert (small.cuda, small.cublaslt, small.triton) == ((12, 9), None, (3, 6, 0))
    assert dataclasses.replace(small, cuda="13").cuda == (13,)
    assert {pickle.loads(pickle.dumps(small)), dataclasses.replace(small)} == {small}
    with pytest.raises(dataclasses.FrozenInstanceError):
        small.processors = 1


@pytest.mark.parametrize("version", [12.9, "new", "12,9", "", "12..9", ()])
def test_a_version_that_is_none(version):
    with pytest.raises(sm.FormatError, match=r"cuda is .*; expected a version such as '12\.9'"):
        sm.Target("sm_90", cuda=version)


def test_each_platform_s_fp8_types():
    for name in (*FACTS, "cpu", "gfx1201"):
        found = sm.fp8_dtype("e4m3", name), sm.fp8_dtype("e5m2", name)
        if name == "gfx942":
            assert found == (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
        else:
            assert found == (torch.float8_e4m3fn, torch.float8_e5m2)
    with pytest.raises(sm.FormatError, match="element is 'e4m3fn'; expected one of e4m3, e5m2"):
        sm.fp8_dtype("e4m3fn")


def test_only_an_fp8_name_follows_the_target():
    def element(b):
        plan = sm.select_kernel("matmul", target="gfx942", a="bf16", b=b, m=1, n=16, k=16)
        return plan.problem.signature["b"].element

    assert [element("fp8_block"), element("e4m3[128x128]")] == ["e4m3fnuz", "e4m3"]


@pytest.fixture
def machine_with(monkeypatch):
    def install(hip, *cards):
        def properties(device):
            return SimpleNamespace(**cards[getattr(device, "index", device)])

        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else "12.8")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)

    detect._detect_gpu.cache_clear()
    yield install
    detect._detect_gpu.cache_clear()


def test_each_device_is_asked_for_itself(machine_with):
    def card(name, major, minor):
        sizes = {"multi_processor_count": 50, "shared_memory_per_block_optin": 101376}
        return {"name": name, "major": major, "minor": minor} | sizes

    machine_with(None, card("A", 8, 6), card("B", 12, 1), card("C", 14, 0))
    targets = [as_target(torch.device("cuda", index)) for index in range(3)]
    assert [(t.name, t.card, t.processors, t.cuda) for t in targets] == [
        ("sm_86", "A", 50, (12, 8)),
        ("sm_121", "B", 50, (12, 8)),
        ("sm_140", "C", 50, (12, 8)),
    ]
    # The second card needs a newer NVRTC than this torch brings.
    assert [kernel_on(f"cuda:{index}", 1) for index in range(3)] == ["cuda_decode", *["triton"] * 2]


def test_amd_cards_are_detected_and_quantized_for(machine_with):
    from scalemul._targets.fp8_types import format_on_device

    names = "gfx942:sramecc+:xnack-", "gfx950:sramecc+", "gfx1100"
    machine_with(
        "7.0", *({"name": "", "gcnArchName": n, "multi_processor_count": 9} for n in names)
    )
    devices = [torch.device("cuda", index) for index in range(3)]
    assert [(t.name, t.lanes, t.shared_memory >> 10) for t in map(as_target, devices)] == [
        ("gfx942", 64, 64),
        ("gfx950", 64, 160),
        ("gfx1100", 32, 64),
    ]
    elements = [format_on_device("fp8_block", device).element for device in devices]
    assert elements == ["e4m3fnuz", "e4m3", "e4m3"]
    assert sm.fp8_dtype("e5m2", devices[0]) == torch.float8_e5m2fnuz
    on_the_cpu = sm.quantize(make_tensor((4, 4)), "fp8_block")
    assert on_the_cpu.format.element == "e4m3"
    assert values_of(on_the_cpu).isfinite().all()


@pytest.mark.gpu
def test_this_card_agrees_with_the_table():
    import triton

    found = as_target("cuda")
    assert found.shared_memory == sm.Target(found.name).shared_memory
    assert found.lanes == torch.cuda.get_device_properties(0).warp_size
    assert triton.__version__.startswith("{}.{}.".format(*found.triton))
    assert torch.version.hip or found.cublaslt[0] == found.cuda[0]


def test_too_little_shared_memory_is_a_reason_or_an_error():
    call = {"a": "bf16", "b": "fp8_block", "m": 4096, "n": 4096, "k": 4096}
    choice = sm.explain("matmul", target=sm.Target("sm_90", shared_memory=48 << 10), **call)
    assert choice.kernel == "triton"
    assert choice.rejected["cuda_tiled"] == "its tiles need 227 KiB of shared memory, not 48"
    with pytest.raises(sm.FormatError, match="shared_memory is 227; expected bytes"):
        sm.Target("sm_90", shared_memory=227)


def test_hip_is_no_target():
    with pytest.raises(sm.FormatError, match=r"target is 'hip'; expected .*gfx942"):
        sm.supports("matmul", target="hip", a="bf16", b="bf16")
