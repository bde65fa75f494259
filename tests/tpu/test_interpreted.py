"""Both Pallas kernels on four devices in the interpreter, which detects races and reads unwritten memory as NaN."""

import logging
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

from moe_cluster.errors import ConfigError
from moe_cluster.formats import MXFP4, WeightFormat
from moe_cluster.kernels.tpu import fused
from moe_cluster.layer import Choices, TopK, abstract_weights, moe, shard_weights
from moe_cluster.spec import Activation, ExpertSpec, Formats, Routing
from tests import reference
from tests.layers import PALLAS_PATHS, TINY, layer_spec, plan_on, random_layer, random_tokens, with_limits

FUSED = PALLAS_PATHS["fused_ep"]
both_kernels = pytest.mark.parametrize(
    "path", [FUSED, pytest.param(PALLAS_PATHS["gmm_ep-pallas"], marks=pytest.mark.slow)], ids=PALLAS_PATHS
)

# One shape for most tests, so that they share a compiled program. Neither size is a multiple of a block, and each
# device has three experts: one more than the waves that are sent ahead.
TOKENS = 24
LAYER = layer_spec(
    hidden=300,
    num_experts=12,
    experts=ExpertSpec(
        288,
        Activation("swigluoai"),
        bias=True,
        formats=Formats(MXFP4, WeightFormat("int8"), WeightFormat("fp8", 128)),
    ),
)
TOKEN = np.arange(TOKENS)
ROUTES = {
    "spread": np.stack([TOKEN * 5 % 12, (TOKEN * 5 + 1 + TOKEN // 4) % 12], axis=1),
    "every token on one expert": np.stack([np.full(TOKENS, 4), np.full(TOKENS, -1)], axis=1),
    "three idle devices": np.tile([11, 9], (TOKENS, 1)),
    "skipped and repeated experts": np.array([[-1, -1]] * 18 + [[2, 2], [-1, 7], [0, 2], [7, 7], [12, 3], [-1, -1]]),
    "no route at all": np.full((TOKENS, 2), -1),
}


def run_routes(plan, ids, x=None):
    host, x = random_layer(plan.spec), random_tokens(len(ids), plan.spec) if x is None else x
    routes = TopK(ids.astype(np.int32), np.random.default_rng(3).uniform(0.1, 1, ids.shape).astype(np.float32))
    y = np.asarray(moe(x, shard_weights(host, plan), plan, routes))
    known = np.where(ids < plan.spec.num_experts, ids, -1)
    expected = reference.routed(x, host.experts, plan.spec.experts, known, routes.weights)
    assert reference.row_error(y, expected) < reference.TOLERANCE[plan.spec.dtype]
    return y


def tiny_plan(path, spec=LAYER, mesh="attn_dp=4", limits=TINY):
    return with_limits(plan_on(mesh, spec, path), limits)


@both_kernels
@pytest.mark.parametrize("routes", ROUTES)
def test_any_skew(routes, path):
    run_routes(tiny_plan(path), ROUTES[routes])


@both_kernels
def test_a_rows_bits_do_not_depend_on_its_batch(path):
    plan, x = tiny_plan(path), random_tokens(TOKENS, LAYER)
    crowded = np.where(TOKEN[:, None] == 5, [9, 1], ROUTES["every token on one expert"] + [5, 0])
    alone = np.where(TOKEN[:, None] == 5, crowded, -1)
    beside_large_rows = run_routes(plan, crowded, np.where(TOKEN[:, None] == 5, x, 3 * x))
    np.testing.assert_array_equal(beside_large_rows[5], run_routes(plan, alone, x)[5])


@pytest.mark.slow
def test_a_late_device_changes_nothing(monkeypatch):
    send, delays = fused._Exchange._send, []

    def hold_back(wave, device):
        if device == 1:
            delays.append(time.sleep(0.3))
        return wave

    def send_late(exchange, wave):
        send(exchange, jax.pure_callback(hold_back, jax.typeof(wave), wave, lax.axis_index("attn_dp")))

    monkeypatch.setattr(fused._Exchange, "_send", send_late)
    run_routes(tiny_plan(FUSED, limits=replace(TINY, block_weights=2)), ROUTES["spread"])  # a program of its own
    assert len(delays) >= 3


@pytest.mark.slow
def test_negative_logits_in_a_batch_smaller_than_any_tile_choose_real_experts():
    plan = plan_on("attn_dp=4", layer_spec(), FUSED)
    host, x = random_layer(plan.spec), random_tokens(16, plan.spec)
    logits = -np.random.default_rng(0).uniform(1, 9, (16, 8)).astype(np.float32)
    y = moe(x, shard_weights(host, plan), plan, logits)
    assert reference.row_error(y, reference.layer(x, host, plan.spec, logits)) < 1e-4


@pytest.mark.slow
def test_data_replicas_under_different_skews_with_the_inbox_in_hbm(monkeypatch):
    monkeypatch.setattr(fused, "_INBOX_SHARE", 0)
    plan = tiny_plan(FUSED, layer_spec(), "data=2,attn_dp=2")
    run_routes(plan, np.array([[0, 1]] * 20 + [[token % 8, -1] for token in range(20)]))


@pytest.mark.slow
def test_more_tokens_than_one_call_holds_on_three_devices_with_gates_on_the_input(monkeypatch):
    monkeypatch.setattr(fused, "_SUM_ROWS", 2)  # so that the last sum takes several runs
    spec = layer_spec(num_experts=7, routing=Routing(2), experts=ExpertSpec(64, gates_on="input"))
    plan = tiny_plan(FUSED, spec, "attn_dp=3", replace(TINY, call_rows=9))
    run_routes(plan, np.random.default_rng(0).integers(-1, 7, (24, 2)))


@pytest.mark.slow
def test_the_expert_kernel_on_shards_of_the_width_and_in_pieces():
    plan = tiny_plan(Choices("gmm_tp", kernel="pallas"), mesh="attn_dp=2,model=2", limits=replace(TINY, call_rows=7))
    run_routes(plan, ROUTES["spread"][:8])


def test_fused_ep_says_that_it_is_interpreted(caplog):
    if jax.default_backend() == "tpu":
        pytest.skip("on a TPU it is not")
    with caplog.at_level(logging.WARNING):
        plan = plan_on("attn_dp=4", LAYER, FUSED)
    assert "for checking only" in caplog.text
    assert (plan.interpreted, plan.kernel.name, plan.exchange) == (True, "pallas (interpreted)", "all_to_all")
    assert not plan_on("attn_dp=4", LAYER).interpreted


@pytest.mark.parametrize("exchange", ["gather", "all_to_all"])
def test_gmm_ep_and_fused_ep_take_the_same_weights(exchange):
    plan = plan_on("attn_dp=2,expert=2", LAYER, FUSED)
    assert abstract_weights(replace(plan, backend="gmm_ep", exchange=exchange)) == abstract_weights(plan)


@pytest.mark.parametrize(
    ("mesh", "path", "cause"),
    [
        ("attn_dp=2,model=2", FUSED, "needs model=1"),
        ("attn_dp=2", Choices("fused_ep", "gather"), "all_to_all exchange built in"),
        ("attn_dp=2", Choices("fused_ep", kernel="xla"), "cannot use the xla kernel"),
    ],
)
def test_what_fused_ep_cannot_honour_is_refused(mesh, path, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_on(mesh, LAYER, path)


def test_a_mesh_on_which_the_interpreter_would_hang_is_refused(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the threads are the CPU backend's")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setenv("PJRT_NPROC", "1")
    everything = f"attn_dp={jax.device_count()}"
    with pytest.raises(ConfigError, match="set PJRT_NPROC="):
        plan_on(everything, LAYER, FUSED)
    monkeypatch.setenv("PJRT_NPROC", str(2 * jax.device_count()))
    assert plan_on(everything, LAYER, FUSED).interpreted


@pytest.mark.slow
def test_the_checks_see_a_missing_wait():
    """In a process of its own, since an interpreter that has raised is no use afterwards."""
    if jax.default_backend() != "cpu":
        pytest.skip("it would corrupt a real chip's memory")
    program = """
import tests.conftest
from moe_cluster.kernels.tpu import pipeline
from tests.tpu.test_interpreted import *
plan, routes = plan_on("attn_dp=1", layer_spec(), FUSED), TopK(np.int32([[0, 1]]), np.ones((1, 2), np.float32))
host, x = random_layer(plan.spec), random_tokens(1, plan.spec)
right = reference.routed(x, host.experts, plan.spec.experts, *routes)
for wait in (pipeline._Pipeline.await_stores, lambda *_: None):
    pipeline._Pipeline.await_stores = wait
    jax.clear_caches()
    print(reference.row_error(np.asarray(moe(x, shard_weights(host, plan), plan, routes)), right))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=Path(__file__).parents[2])
    with_the_wait, without_it = map(float, printed.split())
    assert with_the_wait < 1e-4
    assert not without_it < 0.5  # The row is lost, or is NaN.
