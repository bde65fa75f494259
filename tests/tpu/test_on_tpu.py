"""`pytest -m tpu`, on every host of a slice at once: each path on all its devices, against the reference."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from benchmarks.tpu.cases import PATHS, plan_for
from moe_cluster.layer import TopK, moe, shard_weights
from moe_cluster.spec import Activation, ExpertSpec, Formats, Routing
from tests import reference
from tests.layers import FORMATS, layer_spec, random_layer, random_tokens

pytestmark = [pytest.mark.tpu, pytest.mark.parametrize("path", PATHS)]

LAYER = layer_spec(
    hidden=1152,
    num_experts=64,
    routing=Routing(4, renormalize=True),
    experts=ExpertSpec(640, bias=True),
    shared=ExpertSpec(256),
    dtype="bfloat16",
)


@pytest.fixture
def devices():
    if jax.default_backend() != "tpu":
        pytest.skip("needs a TPU")  # and JAX_PLATFORMS=tpu,cpu
    return jax.devices()


def on_host(y):
    return multihost_utils.process_allgather(y, tiled=True)


def check_block(plan, tokens):
    host, x = random_layer(plan.spec), random_tokens(tokens, plan.spec)
    y = on_host(moe(x, shard_weights(host, plan), plan))
    assert reference.row_error(y, reference.layer(x, host, plan.spec)) < reference.TOLERANCE[plan.spec.dtype]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_weight_format(format, path, devices):
    experts = replace(LAYER.experts, formats=Formats.all(format))
    check_block(plan_for(replace(LAYER, experts=experts), path, devices), tokens=200)


@pytest.mark.parametrize(("name", "gates_on"), [("gelu", "input"), ("gelu_tanh", "output"), ("swigluoai", "output")])
def test_every_activation_in_float32(name, gates_on, path, devices):
    experts = replace(LAYER.experts, activation=Activation(name), gates_on=gates_on)
    check_block(plan_for(replace(LAYER, experts=experts, dtype="float32"), path, devices), tokens=3)


@pytest.mark.parametrize("popular", [1, 4, 64])
def test_any_skew_gives_the_same_bits_step_after_step(popular, path, devices):
    """A race or a semaphore left over shows as a step that differs from the first."""
    plan, rng = plan_for(LAYER, path, devices), np.random.default_rng(0)
    host, x = random_layer(LAYER), random_tokens(4096, LAYER)
    routes = TopK(rng.integers(-1, popular, (4096, 4), np.int32), rng.uniform(0.1, 1, (4096, 4)).astype(np.float32))
    weights = shard_weights(host, plan)

    first, *others = map(on_host, [moe(x, weights, plan, routes) for _ in range(20)])

    expected = reference.routed(x, host.experts, LAYER.experts, *routes)
    assert reference.row_error(first, expected) < reference.TOLERANCE["bfloat16"]
    assert all(other.tobytes() == first.tobytes() for other in others)
