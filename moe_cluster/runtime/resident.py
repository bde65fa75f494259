"""The weights that this host holds on its devices."""

import math

import jax
import numpy as np

from moe_cluster.layer import Plan, abstract_weights, shard_weights
from moe_cluster.layer.weights import Placed
from moe_cluster.runtime.memory import require_room
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.weights import LayerReader


class ResidentWeights:
    def __init__(self, sharding: Sharding) -> None:
        self.layers: dict[int, Placed] = {}
        self._sharding = sharding

    @property
    def bytes_per_device(self) -> int:
        """What each device holds once every layer is loaded."""
        sharding = self._sharding
        sizes = {layer: _layer_bytes(sharding.plans[layer]) for layer in sharding.distinct_layers}
        return sum(sizes[leader] for leader in sharding.leader.values())

    def require_room(self, hosts_on_machine: int) -> None:
        require_room(self.bytes_per_device, list(self._sharding.tokens.addressable_devices), hosts_on_machine)

    def load(self, layer: int, reader: LayerReader, placement: np.ndarray | None) -> None:
        plan = self._sharding.plans[layer]
        placement = plan.default_placement if placement is None else placement
        self.layers[layer] = Placed(shard_weights(reader, plan, placement), placement)


def _layer_bytes(plan: Plan) -> int:
    leaves = jax.tree.leaves(abstract_weights(plan))
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
