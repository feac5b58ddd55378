"""`rope`'s writes under torch.compile."""

import pytest
import torch

import scalemul as sm
from gradients import compiled
from oracle import make_tensor
from rotating import FP32, Rope, assert_rope

SMALL = {"tokens": 5, "dim": 16, "width": 16}


def backend_for(device):
    """Inductor needs a C++ compiler on a CPU, which a test cannot count on."""
    return "aot_eager" if device == "cpu" else "inductor"


@pytest.mark.parametrize(
    ("cache", "inplace"), [("row", True), pytest.param("tensor", False, marks=pytest.mark.gpu)]
)
def test_it_compiles_once_for_every_token_count(cache, inplace, device):
    """It turns views of a fused input, and what follows must see each write."""
    seen = []

    def step(fused, positions, cos_sin, k_cache, v_cache, slots):
        q, k, v = fused.split((3, 2, 2), 1)
        write = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        q, k = sm.rope(positions, q, k, cos_sin, inplace=inplace, **write)
        return q, k, fused.clone(), k_cache.data.float() * k_cache.scale

    def call(positions, q, cos_sin, k_cache, v_cache, slots, **rest):
        fused = q._base.detach()
        torch._dynamo.mark_static(fused, 2)  # as a model's head size is
        *results, seen_fused, keys = fast(fused, positions, cos_sin, k_cache, v_cache, slots)
        seen.append((seen_fused.clone(), fused.clone()))
        seen.append((keys, k_cache.data.float() * k_cache.scale))
        return results

    fast = compiled(step, backend_for(device), dynamic=True)
    for index, tokens in enumerate((27, 37)):
        case = Rope(cache, inplace=inplace, **SMALL | {"tokens": tokens})
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_rope(case.arguments(device), call)
    for found, expected in seen:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("layer", "is_split_inside", "dynamic"),
    [
        (1, True, False),
        pytest.param(0, False, False, marks=pytest.mark.gpu),
        pytest.param(0, True, True, marks=pytest.mark.gpu),
    ],
)
def test_caches_that_are_views_of_one_pool(layer, is_split_inside, dynamic, device):
    """Inductor misplaces a custom op's writes to each of these."""

    def step(arguments, kv):
        return sm.rope(**arguments | {"k_cache": kv[0], "v_cache": kv[1]})

    arguments = Rope("dense", inplace=True, dtype=FP32, view="steps", **SMALL).arguments(device)
    pools = [make_tensor((2, 2, 3, 4, 2, 16), device, FP32) for _ in range(2)]
    copies = arguments | {name: arguments[name].clone() for name in "qk"}
    kv = pools[0][layer] if is_split_inside else pools[0][layer].unbind()
    compiled(step, backend_for(device), dynamic=dynamic)(arguments, kv)
    expected = step(copies, pools[1][layer])
    torch.testing.assert_close((arguments["q"], arguments["k"]), expected, rtol=0, atol=0)
    torch.testing.assert_close(*pools, rtol=0, atol=0)
