"""The native step for one process's CPU devices, against the reference that XLA's program is held to."""

import numpy as np
import pytest

from moe_cluster.checkpoint.readers import DummyReader
from moe_cluster.kernels.cpu import native
from moe_cluster.layer import Choices, TopK, moe, shard_weights
from moe_cluster.runtime.runners import whole_step
from moe_cluster.spec import Activation, ExpertSpec, Formats, Latent, Routing
from tests import reference
from tests.layers import FORMATS, layer_spec, plan_on, random_layer, random_tokens

pytestmark = pytest.mark.skipif(not native.is_built(), reason=native.NOT_BUILT)

RULES = [
    Routing(3),
    Routing(3, renormalize=True, scale=2.5, router_bias=True),
    Routing(2, select_first=True),
    Routing(1, score="sigmoid", select_first=True),
    Routing(4, score="sigmoid", renormalize=True, selection_bias=True, groups=4, top_groups=2),
    Routing(3, groups=3, top_groups=1, group_score="max"),
    Routing(2, score="sigmoid", groups=12, top_groups=5),
    Routing(3, score="sqrtsoftplus", renormalize=True, selection_bias=True),
]


def prepared(spec):
    host, plan = random_layer(spec), plan_on("attn_dp=1", spec)
    placement = np.arange(spec.num_experts, dtype=np.int32)[::-1]
    return host, whole_step(shard_weights(host, plan, placement), plan)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rule", "format"), list(zip(RULES, [*FORMATS, FORMATS[0]], strict=True)), ids=str)
def test_every_rule_and_format_from_every_source(rule, format, dtype):
    odd = rule.top_k % 2 == 1
    experts = ExpertSpec(
        96, Activation("swigluoai" if odd else "gelu"), odd, "input" if odd else "output", Formats.all(format)
    )
    spec = layer_spec(
        hidden=160, num_experts=12, routing=rule, experts=experts, dtype=dtype, shared=ExpertSpec(40), shared_gate=odd
    )
    (host, step), x, rng = prepared(spec), random_tokens(19, spec), np.random.default_rng(0)
    logits = rng.integers(-2, 3, (19, 12)).astype(np.float32)  # full of ties
    ids = rng.integers(-1, 12, (19, rule.top_k), np.int32)
    gates = rng.uniform(0.2, 1, ids.shape).astype(np.float32)

    by_routes = step.run("topk", [x, ids, gates])
    for y, expected in (
        (step.run("router", [x])[0], reference.layer(x, host, spec)),
        (step.run("logits", [x, logits])[0], reference.layer(x, host, spec, logits)),
        (by_routes[0], reference.routed(x, host.experts, experts, ids, gates)),
    ):
        assert reference.row_error(y, expected) < reference.TOLERANCE[dtype]
    np.testing.assert_array_equal(by_routes[1][::-1], np.bincount(ids[ids >= 0], minlength=12))


@pytest.mark.parametrize(
    "form",
    [
        {"latent": Latent(64), "shared": ExpertSpec(40)},
        {"routing": Routing(2, score="sparsemixer")},
        {"routing": Routing(2, by_client="it needs token ids")},
        {"shared": ExpertSpec(40), "shared_scale": 0.5},
    ],
    ids=str,
)
def test_of_a_rarer_form_it_takes_only_the_callers_routes(form):
    spec, rng = layer_spec(**form), np.random.default_rng(0)
    plan = plan_on("attn_dp=1", spec)
    weights = shard_weights(DummyReader(spec, 0), plan)
    x = rng.standard_normal((19, spec.expert_hidden), np.float32)
    routes = TopK(rng.integers(-1, 8, (19, 2), np.int32), rng.random((19, 2), np.float32))
    step = whole_step(weights, plan)
    assert step.sources == ("topk",)
    np.testing.assert_array_equal(step.run("topk", [x, *routes])[0], moe(x, weights, plan, routes))


@pytest.mark.parametrize("instruction_set", native.instruction_sets() if native.is_built() else [])
def test_a_wide_router_and_many_rows_on_every_instruction_set(instruction_set):
    spec = layer_spec(num_experts=70, routing=RULES[1], shared=ExpertSpec(40), shared_gate=True)
    host, plan = random_layer(spec), plan_on("attn_dp=1", spec, Choices(kernel=f"cpu:{instruction_set}"))
    x = random_tokens(403, spec)
    y, _ = whole_step(shard_weights(host, plan), plan).run("router", [x])
    assert reference.row_error(y, reference.layer(x, host, spec)) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_it_declines_a_value_that_is_not_finite(dtype, bad):
    spec = layer_spec(dtype=dtype)
    x = random_tokens(5, spec)
    x[-1, -1] = bad
    assert prepared(spec)[1].run("router", [x]) is None


@pytest.mark.parametrize("rule", [RULES[0], RULES[4]], ids=str)
def test_a_row_that_overflows_spoils_only_itself(rule):
    spec = layer_spec(num_experts=12, routing=rule)
    (host, step), x = prepared(spec), random_tokens(3, spec)
    x[1] = 3e38
    y, load = step.run("router", [x])
    assert reference.row_error(y[::2], reference.layer(x[::2], host, spec)) < 1e-4
    assert load.sum() == 3 * rule.top_k


@pytest.mark.parametrize(
    ("mesh", "backend"),
    [("attn_dp=4", "gmm_ep"), ("data=2,model=2", "gmm_ep"), ("attn_dp=2,model=2", "gmm_ep"), ("expert=2", "gmm_tp")],
)
def test_it_sums_over_the_devices_of_one_process(mesh, backend):
    spec = layer_spec(num_experts=7, experts=ExpertSpec(150, bias=True), shared=ExpertSpec(70, bias=True))
    host, plan, x = random_layer(spec), plan_on(mesh, spec, Choices(backend)), random_tokens(19, spec)
    y, load = whole_step(shard_weights(host, plan), plan).run("router", [x])
    assert reference.row_error(y, reference.layer(x, host, spec)) < 1e-4
    assert load.sum() == 19 * spec.routing.top_k


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", [RULES[1], RULES[4]], ids=str)
def test_a_deterministic_one_has_the_bits_of_xlas_program_whatever_shares_it(rule, dtype):
    spec = layer_spec(num_experts=44, routing=rule, dtype=dtype, shared=ExpertSpec(40), shared_gate=True)
    plan, x = plan_on("attn_dp=1", spec, Choices(deterministic=True)), random_tokens(19, spec)
    weights = shard_weights(random_layer(spec), plan)
    logits = np.random.default_rng(0).standard_normal((19, 44), np.float32)
    step = whole_step(weights, plan)
    for source, arrays in (("router", [x]), ("logits", [x, logits])):
        whole = step.run(source, arrays)[0]
        np.testing.assert_array_equal(whole, moe(x, weights, plan, *arrays[1:]))
        alone = [step.run(source, [array[[token]] for array in arrays])[0] for token in range(19)]
        np.testing.assert_array_equal(whole, np.concatenate(alone))


@pytest.mark.parametrize(
    ("mesh", "choices"),
    [("attn_dp=1", {"kernel": "xla"}), ("attn_dp=2", {"deterministic": True}), ("attn_dp=2", {"fp8_dispatch": True})],
    ids=str,
)
def test_it_does_not_stand_in_for_a_program_that_computes_otherwise(mesh, choices):
    assert whole_step(None, plan_on(mesh, layer_spec(), Choices(**choices))) is None
