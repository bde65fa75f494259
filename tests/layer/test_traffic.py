"""Holds `sent_bytes` to what a run on CPU devices hands to its collectives and DMAs."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from threading import Lock

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from benchmarks.tpu import memory
from moe_cluster.layer import TopK, all_to_all, shard_weights
from moe_cluster.layer.forward import prefix_counts, step
from moe_cluster.planning.traffic import sent_bytes
from moe_cluster.spec import ExpertSpec, MeshShape
from tests.layers import PALLAS_PATHS, PATHS, layer_spec, plan_on, random_layer, random_tokens

LAYER = layer_spec(hidden=1024, num_experts=4, experts=ExpertSpec(8))  # a row that fills a TPU's tiles as it is


def count_bytes(monkeypatch, plan):
    """Returns a counter that fills, by device, as the plan's program runs."""
    sent, lock = Counter(), Lock()

    def add(device, size):
        with lock:
            sent[int(device)] += int(size)

    def record(size):
        jax.debug.callback(add, lax.axis_index(plan.mesh.axis_names), size)

    def nbytes(shape, dtype):
        return math.prod(shape) * dtype.itemsize

    def watch(module, name, size_of):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kw: (record(size_of(*args, **kw)), real(*args, **kw))[1])

    def on_a_ring(shares):
        return lambda x, axes, *_, **__: shares(plan.size(axes)) * nbytes(x.shape, x.dtype)

    def ragged(rows, _output, _offsets, sizes, *_, axis_name, **__):
        return (sizes.sum() - sizes[lax.axis_index(axis_name)]) * nbytes(rows.shape[1:], rows.dtype)

    def dma(row, _target, _sent, _arrived, to):
        ((axes, device),) = to.items()
        return (device != lax.axis_index(axes)) * nbytes(row.shape, row.dtype)

    watch(lax, "all_gather", on_a_ring(lambda n: n - 1))
    watch(lax, "psum_scatter", on_a_ring(lambda n: (n - 1) / n))
    if plan.exchange == "gather":
        watch(lax, "all_to_all", on_a_ring(lambda n: (n - 1) / n))
    watch(lax, "psum", on_a_ring(lambda n: 2 * (n - 1) / n))
    watch(all_to_all, "emulated_ragged_all_to_all", ragged)
    watch(pltpu, "make_async_remote_copy", dma)
    return sent


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="watches the CPU's stand-ins")
@pytest.mark.parametrize(
    ("path", "mesh"),
    [
        ("gmm_tp", "attn_dp=2,model=2"),
        ("gmm_ep-gather", "data=2,attn_dp=2,expert=2"),
        ("gmm_ep-all_to_all", "attn_dp=2,expert=2,model=2"),
        ("gmm_ep-all_to_all", "attn_dp=3"),
        pytest.param("fused_ep", "attn_dp=2", marks=pytest.mark.slow),
    ],
)
def test_sent_bytes_are_those_of_a_run(path, mesh, monkeypatch):
    plan = plan_on(mesh, LAYER, (PATHS | PALLAS_PATHS)[path])
    senders = plan.shape.token_shards * plan.shape.expert
    # Each sender's tokens take every pair of experts equally often, which is uniform routing without its noise.
    ids = np.tile(list(itertools.combinations(range(4), 2)), (math.lcm(senders, 4), 1)).astype(np.int32)
    weights, x = shard_weights(random_layer(LAYER), plan), random_tokens(len(ids), LAYER)
    sent = count_bytes(monkeypatch, plan)

    run = jax.jit(
        lambda *arrays: step(
            *arrays, plan, TopK(ids, np.ones(ids.shape, np.float32)), prefix_counts(len(ids), len(ids), plan)
        )
    )
    jax.block_until_ready(run(x, weights))
    jax.effects_barrier()

    assert max(sent.values()) == sent_bytes(LAYER, plan.backend, plan.exchange, plan.shape, len(ids))


def test_a_row_counts_as_padded_to_a_tpus_tiles_and_one_device_sends_nothing():
    arguments = ("fused_ep", "auto", MeshShape(attn_dp=2), 64)
    assert sent_bytes(replace(LAYER, hidden=900), *arguments) == sent_bytes(LAYER, *arguments)
    assert sent_bytes(LAYER, "auto", "auto", MeshShape(), 64) == 0


@pytest.mark.parametrize("case", [case for case in memory.cases() if case.spec.routing.top_k == 8], ids=str)
def test_top_8_layers_send_a_tenth_less_than_the_peers_best(case):
    backend = case.path.split("-")[0]
    assert sent_bytes(case.spec, backend, "all_to_all", MeshShape(attn_dp=16), case.tokens) <= memory.sent_limit(case)
