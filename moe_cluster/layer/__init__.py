"""The sharded MoE layer as a JAX function.

plan = make_plan(spec, make_mesh(MeshShape(attn_dp=4)))
weights = shard_weights(reader, plan)
y = moe(x, weights, plan)
"""

from moe_cluster.kernels.contract import Expert
from moe_cluster.layer.forward import moe
from moe_cluster.layer.plan import Choices, Plan, make_mesh, make_plan
from moe_cluster.layer.routing import TopK
from moe_cluster.layer.weights import (
    HostLayer,
    LayerReader,
    LayerWeights,
    RouterWeights,
    abstract_weights,
    shard_weights,
)

__all__ = [
    "Choices",
    "Expert",
    "HostLayer",
    "LayerReader",
    "LayerWeights",
    "Plan",
    "RouterWeights",
    "TopK",
    "abstract_weights",
    "make_mesh",
    "make_plan",
    "moe",
    "shard_weights",
]
