"""Holds every backend, exchange and mesh to the reference."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from moe_cluster.errors import ConfigError, InvalidArgumentError
from moe_cluster.layer import Choices, TopK, make_plan, moe, shard_weights
from moe_cluster.spec import Activation, ExpertSpec, Formats, MeshRoles, MeshShape, Routing
from tests import reference
from tests.layers import FORMATS, PATHS, and_fused_ep, every_path, layer_spec, plan_on, random_layer, random_tokens

MIXED = "attn_dp=2,expert=2,model=2"
SHAPES = [MeshShape(*sizes) for sizes in itertools.product((1, 2, 4, 8), repeat=4)]
MESHES = [
    "attn_dp=1",
    "attn_dp=4",
    "data=2,attn_dp=2,model=2",
    "attn_dp=3,expert=2",
    *(pytest.param(str(shape), marks=pytest.mark.slow) for shape in SHAPES if shape.devices == 4 and shape.attn_dp < 4),
]
# Nothing here divides evenly, and everything that must be counted once is present.
AWKWARD = layer_spec(
    hidden=72,
    num_experts=7,
    routing=Routing(3, renormalize=True, router_bias=True),
    experts=ExpertSpec(50, bias=True),
    shared=ExpertSpec(22, bias=True),
    shared_gate=True,
)
BLOCKS = {
    "granite": layer_spec(routing=Routing(2, select_first=True)),
    "deepseek": layer_spec(
        routing=Routing(3, "sigmoid", renormalize=True, scale=2.5, selection_bias=True, groups=4, top_groups=2),
        shared=ExpertSpec(64),
    ),
    "gpt_oss": layer_spec(
        routing=Routing(4, select_first=True, router_bias=True),
        experts=ExpertSpec(96, Activation("swigluoai", limit=1.5), bias=True),
    ),
    "llama4": layer_spec(
        routing=Routing(1, "sigmoid", select_first=True),
        experts=ExpertSpec(128, Activation("gelu"), gates_on="input"),
        shared=ExpertSpec(128, Activation("gelu_tanh")),
    ),
}


def mixed(path):
    return "attn_dp=2,expert=2" if path.backend == "fused_ep" else MIXED


def check_block(plan, tokens):
    host, x = random_layer(plan.spec), random_tokens(tokens, plan.spec)
    y = moe(x, shard_weights(host, plan), plan)
    assert y.dtype == x.dtype
    assert reference.row_error(y, reference.layer(x, host, plan.spec)) < reference.TOLERANCE[plan.spec.dtype]


@every_path
@pytest.mark.parametrize("mesh", MESHES)
def test_every_mesh(mesh, path):
    check_block(plan_on(mesh, AWKWARD, path), tokens=37)


@and_fused_ep
@pytest.mark.parametrize("block", BLOCKS)
def test_each_kind_of_block_in_bfloat16(block, path):
    check_block(plan_on(mixed(path), replace(BLOCKS[block], dtype="bfloat16"), path), tokens=24)


@pytest.mark.parametrize(("format", "path"), list(zip(FORMATS[-4:], itertools.cycle(PATHS))), ids=str)
def test_quantised_weights_split_off_their_scale_blocks(format, path):
    experts = ExpertSpec(288, bias=True, formats=Formats.all(format))  # half of it is not a whole number of blocks
    check_block(plan_on("attn_dp=2,model=2", layer_spec(experts=experts, shared=experts), PATHS[path]), tokens=9)


@every_path
def test_the_xla_kernel_inside_each_path(path):
    check_block(plan_on(MIXED, AWKWARD, replace(path, kernel="xla")), tokens=37)


@and_fused_ep
def test_the_callers_logits_and_routes_give_the_routed_experts_alone(path):
    plan = plan_on(mixed(path), BLOCKS["deepseek"], path)
    host, x, rng = random_layer(plan.spec), random_tokens(11, plan.spec), np.random.default_rng(2)
    weights = shard_weights(host, plan)
    logits = rng.normal(size=(11, 8)).astype(np.float32)
    routes = TopK(rng.integers(-1, 8, (11, 3), np.int32), rng.normal(size=(11, 3)).astype(np.float32))

    by_logits, by_routes = moe(x, weights, plan, logits), moe(x, weights, plan, routes)

    assert reference.row_error(by_logits, reference.layer(x, host, plan.spec, logits)) < 1e-4
    assert reference.row_error(by_routes, reference.routed(x, host.experts, plan.spec.experts, *routes)) < 1e-4


@settings(max_examples=6)
@given(
    data=st.data(),
    shape=st.sampled_from([shape for shape in SHAPES if shape.devices <= jax.device_count()]),
    path=st.sampled_from([*PATHS.values(), PATHS["gmm_ep-all_to_all"]]),
    tokens=st.integers(1, 700),
    skew=st.sampled_from([0, 1, 3, 100]),  # from uniform to every token on one expert
)
def test_any_shape_under_any_skew(data, shape, path, tokens, skew):
    num_experts = data.draw(st.integers(1, 20))
    top_k, hidden, width = (data.draw(st.integers(1, most)) for most in (min(num_experts, 6), 150, 150))
    spec = layer_spec(hidden=hidden + 7, num_experts=num_experts, routing=Routing(top_k), experts=ExpertSpec(width + 3))
    plan, rng = plan_on(str(shape), spec, path), np.random.default_rng(tokens)
    popularity = rng.permutation(np.arange(1.0, num_experts + 1) ** -skew)
    ids = rng.choice(num_experts, (tokens, top_k), p=popularity / popularity.sum()).astype(np.int32)
    routes = TopK(ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32))
    host, x = random_layer(spec), random_tokens(tokens, spec)

    y = moe(x, shard_weights(host, plan), plan, routes)

    assert reference.row_error(y, reference.routed(x, host.experts, spec.experts, *routes)) < 1e-4


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize(("kind", "tokens"), [(AxisType.Auto, 5), (AxisType.Explicit, 5), (AxisType.Explicit, 32)])
def test_inside_a_callers_program_on_the_callers_mesh(kind, tokens):
    mesh = jax.make_mesh((2, 4), ("tp", "batch"), axis_types=(kind, kind), devices=jax.devices()[:8])
    plan = make_plan(AWKWARD, mesh, roles=MeshRoles(data=(), attn_dp=("batch",), expert=(), model=("tp",)))
    host, x = random_layer(AWKWARD), random_tokens(tokens, AWKWARD)
    by_feature = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "tp")))

    y = jax.jit(lambda x, weights: 2 * moe(x, weights, plan))(by_feature, shard_weights(host, plan))

    assert reference.row_error(y, 2 * reference.layer(x, host, AWKWARD)) < 1e-4


@every_path
def test_tokens_leave_in_the_attention_layout(path):
    plan = plan_on("data=2,attn_dp=2,model=2", layer_spec(), path)
    y = moe(random_tokens(16, plan.spec), shard_weights(random_layer(plan.spec), plan), plan)
    assert y.sharding.is_equivalent_to(NamedSharding(plan.mesh, PartitionSpec(("data", "attn_dp"))), 2)


def test_what_no_path_can_honour_is_refused():
    plan = plan_on("attn_dp=1", layer_spec())
    weights, x = shard_weights(random_layer(plan.spec), plan), random_tokens(4, plan.spec)
    with pytest.raises(ConfigError, match="its exchange is gather"):
        make_plan(plan.spec, plan.mesh, Choices("gmm_tp", "all_to_all"))
    with pytest.raises(ConfigError, match="distinct axes of the mesh"):
        make_plan(plan.spec, plan.mesh, roles=MeshRoles(model=("modle",)))
    with pytest.raises(ConfigError, match="needs expert biases"):
        shard_weights(random_layer(layer_spec(experts=ExpertSpec(128, bias=True))), plan)
    with pytest.raises(InvalidArgumentError, match=r"x: .*\[tokens, 128\]"):
        moe(x[:, :5], weights, plan)
    with pytest.raises(InvalidArgumentError, match=r"routing: .*\[4, 8\]"):
        moe(x, weights, plan, x)
