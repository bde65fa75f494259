"""`load`'s experts inside compiled JAX programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import moe_cluster
from moe_cluster import CancelledError, ConfigError, InvalidArgumentError
from tests.checkpoints import write_tiny
from tests.reference import row_error

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
X = np.random.default_rng(0).normal(size=(2, 4, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its MoE layers are 0 and 2."""
    write_tiny("qwen2_moe", folder := tmp_path_factory.mktemp("model"))
    return folder


def error(y, expected):
    return row_error(np.reshape(y, (-1, 64)), expected.reshape(-1, 64))


@pytest.mark.parametrize("mesh", ["data=1", "attn_dp=2,model=2"])
def test_under_jit_and_scan_the_layer_is_part_of_the_program(folder, mesh):
    experts, rng = moe_cluster.load(folder, mesh=mesh), np.random.default_rng(1)
    chosen = {"topk_ids": rng.integers(-1, 8, (2, 4, 3)), "topk_weights": rng.random((8, 3))}
    for routing in ({}, {"router_logits": rng.random((2, 4, 8))}, chosen):
        step = jax.jit(lambda x, routing: experts.forward(2, x, **routing))
        assert error(step(X, routing), experts.forward(2, X, **routing)) < 1e-4
        assert "callback" not in step.lower(X, routing).as_text()
    through = jax.jit(lambda x, layers: jax.lax.scan(lambda x, n: (x + experts.forward(n, x), None), x, layers)[0])
    middle = X + experts.forward(0, X)
    assert error(through(X, jnp.array([0, 2])), middle + experts.forward(2, middle)) < 1e-4
    assert np.isnan(through(X, jnp.array([0, 1]))).all()
    with pytest.raises(InvalidArgumentError, match=r"layer: expected one of \[0, 2\]"):
        jax.jit(lambda x: experts.forward(1, x))(X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kernel", ["cpu", "xla"])
def test_on_the_callers_own_mesh(folder, kernel, kind):
    experts = moe_cluster.load(folder, mesh="data=1", kernel=kernel)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices()[:4])
    x, right = jax.device_put(X, NamedSharding(mesh, P("a"))), experts.forward(0, X)

    def forward(x, experts=experts):
        return jax.lax.scan(lambda x, layer: (experts.forward(layer, x), None), x, np.array([0]))[0]

    for step in forward, jax.shard_map(forward, mesh=mesh, in_specs=P("a"), out_specs=P("a")):
        assert error(jax.jit(step)(x), right) < 1e-4
    with jax.set_mesh(mesh):
        y = jax.jit(forward)(x, jax.device_put(experts, NamedSharding(mesh, P())))
    assert error(y, right) < 1e-4
    with pytest.raises(ValueError, match="replicat"):  # JAX knows that each device has another answer.
        jax.jit(jax.shard_map(lambda x: experts.forward(0, x), mesh=mesh, in_specs=P("a"), out_specs=P()))(x)
    split = moe_cluster.load(folder, mesh="attn_dp=2")
    with jax.set_mesh(mesh), pytest.raises(ConfigError, match="split over 2 devices"):
        forward(x, split)


@pytest.mark.parametrize("mesh", ["data=1", "attn_dp=2"])
def test_under_vmap_and_with_64_bit_types(folder, mesh):
    experts = moe_cluster.load(folder, mesh=mesh)
    with jax.enable_x64():
        y = jax.jit(jax.vmap(lambda x: experts.forward(0, x)))(X)
    assert error(y, experts.forward(0, X)) < 1e-4


def test_a_jitted_function_follows_an_update(folder, tmp_path):
    write_tiny("qwen2_moe", tmp_path, seed=1)
    experts = moe_cluster.load(folder, mesh="data=1")
    capturing, taking = jax.jit(lambda x: experts.forward(0, x)), jax.jit(lambda own, x: own.forward(0, x))
    before = capturing(X)
    assert len(taking.lower(experts, X).as_text()) < len(capturing.lower(X).as_text()) / 5  # It holds no weights.
    assert error(taking(experts, X), np.asarray(before)) < 1e-5
    returned = jax.jit(lambda own: own)(experts)
    returned.update(tmp_path)
    after = experts.forward(0, X)
    assert error(before, after) > 0.5
    assert error(capturing(X), after) < 1e-4 and error(taking(experts, X), after) < 1e-4
    assert error(taking(returned, X), after) < 1e-4 and error(returned.forward(0, X), after) < 1e-4
    assert returned.describe() == experts.describe()
    experts.close()
    with pytest.raises(CancelledError):
        capturing(X)
