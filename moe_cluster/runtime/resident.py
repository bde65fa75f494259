"""The weights that this host holds on its devices."""

import math

import jax
import numpy as np

from moe_cluster.layer import Plan, abstract_weights, shard_weights
from moe_cluster.layer.weights import Placed
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.weights import LayerReader


class ResidentWeights:
    def __init__(self, sharding: Sharding) -> None:
        self.layers: dict[int, Placed] = {}
        self._sharding = sharding

    @property
    def layer_bytes(self) -> dict[int, int]:
        """On each device, by layer."""
        sharding = self._sharding
        sizes = {layer: _layer_bytes(sharding.plans[layer]) for layer in sharding.distinct_layers}
        return {layer: sizes[leader] for layer, leader in sharding.leader.items()}

    @property
    def bytes_per_device(self) -> int:
        """What each device holds once every layer is loaded."""
        return sum(self.layer_bytes.values())

    def load(self, layer: int, reader: LayerReader, placement: np.ndarray | None) -> None:
        plan = self._sharding.plans[layer]
        placement = plan.default_placement if placement is None else placement
        self.layers[layer] = Placed(shard_weights(reader, plan, placement), placement)


def _layer_bytes(plan: Plan) -> int:
    leaves = jax.tree.leaves(abstract_weights(plan))
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
