"""`route` against a float64 definition, and against the routers of published models."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import scalemul as sm
from replay import captured
from routing import CASES, V2, V3, assert_routing
from scalemul._ops.route_problem import Rule, described, problem_of
from scalemul._selection.plan import plan_for
from scalemul._targets.table import GPUS


@pytest.mark.parametrize("kernel", [None, "reference"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.top_k}of{case.experts}")
def test_it_matches_the_definition(case, kernel, device):
    logits, bias = case.operands(device, 30)
    options = case.options | {"correction_bias": bias}
    result = sm.route(logits, case.top_k, kernel=kernel, **options)
    assert_routing(result, logits, case.top_k, **options)


@pytest.mark.parametrize(
    ("model", "router", "experts", "top_k", "options"),
    [
        ("mixtral", "MixtralTopKRouter", 8, 2, {"renormalize": True}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", 60, 4, {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, {"renormalize": True}),
        ("gpt_oss", "GptOssTopKRouter", 32, 4, {"renormalize": True}),
        ("deepseek_v2", "DeepseekV2TopkRouter", 160, 6, V2),
        ("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, V3),
    ],
)
def test_it_matches_transformers(model, router, experts, top_k, options):
    pytest.importorskip("transformers")
    config = SimpleNamespace(
        hidden_size=16,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=options.get("renormalize", False),
        n_group=options.get("groups"),
        topk_group=options.get("top_groups"),
        topk_method="group_limited_greedy",
        routed_scaling_factor=options.get("scale"),
    )
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    module = getattr(source, router)(config).requires_grad_(False)
    for t in module.state_dict().values():
        t.normal_(std=0.3)
    logits, their_weights, their_ids = module(torch.randn(200, 16))
    bias = getattr(module, "e_score_correction_bias", None)
    weights, ids = sm.route(logits, top_k, correction_bias=bias, **options)

    def by_expert(weights, ids):  # DeepSeek's choices come in no order
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    theirs = by_expert(their_weights, their_ids)
    torch.testing.assert_close(by_expert(weights, ids), theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: t[0, 0],
        lambda t: t.transpose(0, 1),
        lambda t: t[:1, 0].expand(5, -1),
        lambda t: t._neg_view(),
    ],
)
def test_leading_dimensions_and_views(view, device):
    logits = view(torch.randn(3, 4, 160, device=device))
    weights, ids = sm.route(logits, 6, **V2)
    assert weights.is_contiguous()
    assert ids.is_contiguous()
    assert_routing((weights, ids), logits, 6, **V2)


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_tokens(leading, device):
    weights, ids = sm.route(torch.empty(*leading, 8, device=device), 2)
    assert (weights.shape, weights.dtype) == ((*leading, 2), torch.float32)
    assert (ids.shape, ids.dtype) == ((*leading, 2), torch.int32)


def test_a_bias_that_is_not_finite(device):
    logits, bias = torch.randn(4, 256, device=device), torch.zeros(256, device=device)
    bias[:200], bias[7] = -torch.inf, torch.inf
    options = V3 | {"correction_bias": bias}
    assert_routing(sm.route(logits, 8, **options), logits, 8, **options)
    bias[9] = torch.nan
    result = sm.route(logits, 8, **options)
    assert result[0].isnan().all()
    assert_routing(result, logits, 8, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton", "reference"])
def test_a_graph_replays_with_new_logits(kernel):
    logits = torch.randn(33, 256, device="cuda")
    options = V3 | {"correction_bias": torch.randn(256, device="cuda") / 4}
    replay = captured("cuda", lambda: sm.route(logits, 8, kernel=kernel, **options))
    logits.normal_()
    assert_routing(replay(), logits, 8, **options)


@pytest.mark.gpu
def test_logits_that_span_more_than_32_bits():
    memory = torch.empty(2**31 + 8, dtype=torch.bfloat16, device="cuda")
    logits = memory.as_strided((3, 8), (2**30, 1)).copy_(torch.randn(3, 8))
    assert_routing(sm.route(logits, 2, renormalize=True), logits, 2, renormalize=True)


def test_it_compiles_once_for_every_token_count(device):
    def choose(logits, bias):
        weights, ids = sm.route(logits * 2, 8, correction_bias=bias, **V3)
        return weights / 2, ids

    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(choose, fullgraph=True, dynamic=True, backend=backend)
    bias = torch.randn(256, device=device) / 4
    for index, tokens in enumerate((13, 2, 70)):
        logits = torch.randn(tokens, 256, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            weights, ids = compiled(logits, bias)
        assert_routing((weights * 2, ids), logits * 2, 8, correction_bias=bias, **V3)


def test_a_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(sm.FormatError, match="logits has a forward-mode"):
        sm.route(forward_ad.make_dual(torch.zeros(3, 8), torch.ones(3, 8)), 2)


def test_tensors_without_memory():
    with FakeTensorMode():
        fake = sm.route(torch.empty(3, 5, 8), 2)
    for weights, ids in (fake, sm.route(torch.empty(3, 5, 8, device="meta"), 2)):
        assert (weights.shape, weights.dtype) == ((3, 5, 2), torch.float32)
        assert (ids.shape, ids.dtype) == ((3, 5, 2), torch.int32)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": [1.0]}, "logits is a list; expected a torch.Tensor"),
        ({"logits": torch.zeros(())}, "logits has shape []; expected [..., experts]"),
        ({"logits": torch.zeros(3, 0)}, "logits has shape [3, 0]"),
        ({"logits": torch.zeros(3, 8).double()}, "logits has dtype torch.float64"),
        ({"logits": torch.zeros(3, 8).to_sparse()}, "logits is a torch.sparse_coo tensor"),
        ({"top_k": 0}, "top_k is 0; expected an int from 1 to 8"),
        ({"top_k": 9}, "top_k is 9; expected an int from 1 to 8"),
        ({"top_k": 2.0}, "top_k is 2.0"),
        ({"top_k": [2]}, "top_k is [2]"),
        ({"scoring": "tanh"}, "scoring is 'tanh'; expected one of softmax, sigmoid"),
        ({"renormalize": 0}, "renormalize is 0; expected True or False"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"scale": 1e39}, "scale is 1e+39; expected a number that is finite in FP32"),
        ({"scale": torch.ones(())}, "scale is tensor(1.)"),
        ({"groups": 2}, "top_groups is None; expected an int from 1 to 2"),
        ({"top_groups": 2}, "groups is None"),
        ({"groups": 3, "top_groups": 1}, "groups is 3; expected a divisor of the 8 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"groups": 8, "top_groups": 1}, "top_k is 2; expected an int from 1 to 1"),
        ({"groups": 8, "top_groups": 2, "correction_bias": torch.zeros(8)}, "at most 4"),
        ({"correction_bias": 1.0}, "correction_bias is a float"),
        ({"correction_bias": torch.zeros(1, 8)}, "correction_bias has shape [1, 8]; expected [8]"),
        ({"correction_bias": torch.zeros(8).int()}, "correction_bias has dtype torch.int32"),
        ({"correction_bias": torch.zeros(8, device="meta")}, "correction_bias is on meta"),
        ({"kernel": 3}, "kernel is 3"),
    ],
)
def test_bad_input(change, message, needs_grad):
    arguments = {"logits": torch.zeros(3, 8, requires_grad=needs_grad), "top_k": 2}
    sm.route(**arguments)  # a call that was remembered must not let an equal value through
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        sm.route(**arguments | change)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_kernel_that_cannot_run_is_refused(needs_grad):
    logits = torch.zeros(3, 8, requires_grad=needs_grad)
    with pytest.raises(sm.NoKernelFoundError, match="expected one of triton, reference"):
        sm.route(logits[:0], 2, kernel="fastest")
    with sm.kernel_override("triton"), pytest.raises(sm.NoKernelFoundError, match="needs a GPU"):
        sm.route(logits, 2)


@pytest.mark.parametrize("name", [*GPUS, "cpu"])
def test_what_each_target_runs(name):
    def kernel(format, experts):
        problem = described(sm.Target(name), a=format, m=16, experts=experts, top_k=8)
        return plan_for(problem, None).kernel

    kernels = {kernel(format, 512) for format in ("bf16", "fp16", "fp32")}
    assert kernels == {"reference" if name == "cpu" else "triton"}
    assert kernel("fp32", 10_000) == "reference"


def test_a_description_gives_the_problem_of_the_call():
    target, logits, bias = sm.Target("sm_90"), torch.zeros(5, 256), torch.zeros(256)
    problem = described(target, a="fp32", m=5, experts=256, top_k=8, bias_dtype=bias.dtype, **V3)
    assert problem == problem_of(logits, bias, Rule(8, **V3), target)


def test_the_scale_may_be_one_of_numpy_s_numbers():
    logits, scale = torch.randn(3, 8), pytest.importorskip("numpy").float32(2.5)
    expected, _ = sm.route(logits, 2, scale=2.5)
    for each in (logits, logits.clone().requires_grad_()):  # the second goes through the op
        assert torch.equal(sm.route(each, 2, scale=scale)[0], expected)
