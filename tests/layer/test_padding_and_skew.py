"""Inputs on which other MoE layers have dropped, mixed up or invented rows."""

import jax
import numpy as np
import pytest

from moe_cluster.errors import ConfigError
from moe_cluster.layer import TopK, moe, shard_weights
from moe_cluster.layer.forward import prefix_counts, step
from moe_cluster.spec import ExpertSpec, Routing
from tests import reference
from tests.layers import and_fused_ep, every_path, layer_spec, plan_on, random_layer, random_tokens


def check_routes(plan, ids, placement=None):
    host, x = random_layer(plan.spec), random_tokens(len(ids), plan.spec)
    routes = TopK(np.asarray(ids, np.int32), np.random.default_rng(3).uniform(0.1, 1, np.shape(ids)).astype(np.float32))
    y = moe(x, shard_weights(host, plan, placement), plan, routes)
    assert reference.row_error(y, reference.routed(x, host.experts, plan.spec.experts, *routes)) < 1e-4


@and_fused_ep
def test_junk_in_padding_rows_reaches_neither_answers_nor_load(path):
    plan = plan_on("attn_dp=2", layer_spec(), path)
    host, x = random_layer(plan.spec), random_tokens(8, plan.spec)
    routes = TopK(np.array([[1, 6]] + [[-1, 13]] * 4 + [[1, 2]] * 3, np.int32), np.full((8, 2), 0.5, np.float32))
    expected = reference.routed(x[:1], host.experts, plan.spec.experts, *routes)
    x[1:], routes.weights[1:] = np.nan, np.nan

    y, load, _ = jax.jit(step, static_argnums=2)(
        x, shard_weights(host, plan), plan, routes, prefix_counts(1, len(x), plan)
    )

    assert reference.row_error(y[:1], expected) < 1e-4
    assert (np.asarray(y)[1:] == 0).all()
    assert load.tolist() == [[0, 1, 0, 0, 0, 0, 1, 0], [0] * 8]


@and_fused_ep
def test_a_nan_token_spoils_only_its_own_row(path):
    plan = plan_on("attn_dp=4", layer_spec(shared=ExpertSpec(64)), path)
    host, x = random_layer(plan.spec), random_tokens(16, plan.spec)
    x[0] = np.nan

    y = np.asarray(moe(x, shard_weights(host, plan), plan))

    assert np.isnan(y[0]).all()
    assert reference.row_error(y[1:], reference.layer(x[1:], host, plan.spec)) < 1e-4


@pytest.mark.parametrize(("tokens", "top_k"), [(24, 8), (1, 3), (1, 6), (1, 10), (0, 2)])
def test_any_token_count_gives_exactly_its_rows(tokens, top_k):
    plan = plan_on("attn_dp=2", layer_spec(num_experts=12, routing=Routing(top_k)))
    check_routes(plan, (np.arange(tokens)[:, None] + np.arange(top_k)) % 12)


@and_fused_ep
def test_an_idle_device_adds_exact_zeros(path):
    plan = plan_on("attn_dp=2", layer_spec(experts=ExpertSpec(128, bias=True)), path)
    check_routes(plan, [[0, 1], [6, 7]] * 4)
    check_routes(plan, [[5, 6]] * 8)


@every_path
@pytest.mark.parametrize(("mesh", "tokens"), [("attn_dp=4", 16), ("attn_dp=4", 512), ("attn_dp=2,expert=2", 512)])
def test_no_token_is_dropped_when_all_go_to_one_device(path, mesh, tokens):
    check_routes(plan_on(mesh, layer_spec(), path), [[0, 1]] * tokens)


@every_path
def test_data_replicas_under_different_skews(path):
    spread = np.arange(1024).reshape(512, 2) % 8
    check_routes(plan_on("data=2,attn_dp=4", layer_spec(), path), [[0, 1]] * 512 + spread.tolist())


@and_fused_ep
def test_placement_never_changes_the_answer(path):
    plan = plan_on("attn_dp=2", layer_spec(num_experts=4), path)
    check_routes(plan, [[0, 1], [1, 2], [3, 0], [2, 3]], placement=np.array([2, 3, 0, 1]))
    with pytest.raises(ConfigError, match="each of the 4 experts"):
        shard_weights(random_layer(plan.spec), plan, np.array([2, 3, 0, -1]))
