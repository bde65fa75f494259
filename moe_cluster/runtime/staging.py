"""New weights in a host's memory, where they wait for their commit while the old ones serve."""

from collections.abc import Callable
from dataclasses import replace

import jax

from moe_cluster.checkpoint import Model
from moe_cluster.checkpoint.digest import Hashes
from moe_cluster.layer import LayerWeights
from moe_cluster.layer.weights import read_shards
from moe_cluster.runtime import memory
from moe_cluster.runtime.resident import ResidentWeights
from moe_cluster.runtime.sharding import Sharding


class Staging:
    """Where the weights cannot be kept, for lack of room or of programs for their formats, they are only checked."""

    def __init__(self, model: Model, sharding: Sharding, resident: ResidentWeights, hosts_on_machine: int) -> None:
        self.model = model
        self.layers: dict[int, Callable[[], LayerWeights[jax.Array]]] = {}  # Each puts its layer on the devices.
        self.is_kept = all(spec == sharding.plans[layer].spec for layer, spec in model.specs.items())
        self._sharding = sharding
        self._resident = resident
        copies = len(sharding.devices) * hosts_on_machine
        self._unread_bytes = {layer: copies * size for layer, size in resident.layer_bytes.items()}

    def read(self, layer: int) -> Hashes:
        """This host's part of a layer. Room is looked for each time, since other processes may be staging too."""
        if self.is_kept and not memory.can_spare(sum(self._unread_bytes.values())):
            self.is_kept = False
            self.layers.clear()
        reader = self.model.reader(layer)
        plan = replace(self._sharding.plans[layer], spec=self.model.specs[layer])
        put = read_shards(reader, plan, self._resident.layers[layer].placement)
        self._unread_bytes[layer] = 0
        if self.is_kept:
            self.layers[layer] = put
        return reader.hashes
