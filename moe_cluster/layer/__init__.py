"""The sharded MoE layer as a JAX function.

plan = make_plan(spec, make_mesh(MeshShape(attn_dp=4)))
weights = shard_weights(reader, plan)
y = moe(x, weights, plan)
"""

from moe_cluster.kernels.contract import LayerWeights
from moe_cluster.layer.forward import moe
from moe_cluster.layer.plan import Plan, make_mesh, make_plan
from moe_cluster.layer.routing import TopK
from moe_cluster.layer.stacked import ShardedExperts, StackedExperts
from moe_cluster.layer.unpacked import fused_moe
from moe_cluster.layer.weights import abstract_weights, shard_weights
from moe_cluster.spec import Choices
from moe_cluster.weights import Expert, HostLayer, LayerReader, RouterWeights

__all__ = [
    "Choices",
    "Expert",
    "HostLayer",
    "LayerReader",
    "LayerWeights",
    "Plan",
    "RouterWeights",
    "ShardedExperts",
    "StackedExperts",
    "TopK",
    "abstract_weights",
    "fused_moe",
    "make_mesh",
    "make_plan",
    "moe",
    "shard_weights",
]
