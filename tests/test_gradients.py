"""A gradient is refused when it is asked for, and not before."""

import jax
import numpy as np
import pytest
import torch

import moe_cluster
from moe_cluster import GradientError
from moe_cluster.layer import Choices, TopK, make_mesh, make_plan, moe, shard_weights
from moe_cluster.spec import MeshShape
from tests.checkpoints import write_tiny
from tests.layers import layer_spec, random_layer, random_tokens


@pytest.mark.parametrize("exchange", ["all_to_all", "gather"])
def test_in_jax(exchange):
    spec, mesh = layer_spec(dtype="float32"), make_mesh(MeshShape(attn_dp=2), jax.devices()[:2])
    plan = make_plan(spec, mesh, Choices(exchange=exchange, kernel="xla"))
    weights, x = shard_weights(random_layer(spec), plan), random_tokens(8, spec)
    ids, gates = np.zeros((8, spec.routing.top_k), np.int32), np.ones((8, spec.routing.top_k), np.float32)
    for asked in (
        lambda: jax.grad(lambda x: moe(x, weights, plan).sum())(x),
        lambda: jax.grad(jax.jit(lambda gates: moe(x, weights, plan, TopK(ids, gates)).sum()))(gates),
        lambda: jax.grad(lambda weights: moe(x, weights, plan).sum(), allow_int=True)(weights),
        lambda: jax.jvp(lambda x: moe(x, weights, plan), (x,), (x,)),
    ):
        with pytest.raises(GradientError, match="computes no gradient"):
            asked()
    slope = jax.grad(lambda scale: (scale * moe(jax.lax.stop_gradient(scale * x), weights, plan)).sum())(1.0)
    assert slope == pytest.approx(float(moe(x, weights, plan).sum()), rel=1e-4)


@pytest.mark.parametrize("mesh", ["attn_dp=1", "attn_dp=2"])
def test_in_torch(mesh, tmp_path):
    write_tiny("mixtral", tmp_path, num_hidden_layers=1)
    experts, ids = moe_cluster.load(tmp_path, mesh=mesh), torch.tensor([[0, 1, 2]] * 2)
    plain = {"x": torch.randn(2, 64), "topk_weights": torch.rand(2, 3)}
    expected = experts.forward(0, topk_ids=ids, **plain)
    assert not expected.requires_grad
    for name, tensor in plain.items():
        y = experts.forward(0, topk_ids=ids, **plain | {name: tensor.clone().requires_grad_()})
        assert torch.equal(y.mul_(2), 2 * expected)
        with pytest.raises(GradientError):
            y.sum().backward()
        with torch.autograd.forward_ad.dual_level(), pytest.raises(GradientError):
            experts.forward(0, topk_ids=ids, **plain | {name: torch.autograd.forward_ad.make_dual(tensor, tensor)})
    with pytest.raises(GradientError):
        jax.grad(lambda x: experts.forward(0, x).sum())(plain["x"].numpy())
