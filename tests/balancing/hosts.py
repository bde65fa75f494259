"""A runtime over experts in memory, whose scales differ a hundredfold."""

from collections import namedtuple
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from moe_cluster.checkpoint.quantize import encode
from moe_cluster.formats import WeightFormat
from moe_cluster.layer import Choices, HostLayer
from moe_cluster.runtime.host import Runtime
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.spec import ExpertSpec, Formats, MeshShape
from moe_cluster.wire.steps import shard_rows
from tests.layers import layer_spec, random_layer

StepResult = namedtuple("StepResult", "y pairs sampled_slots")


def uneven_layer(spec, seed):
    """Odd experts' answers are 100 times larger, so a scale or a bias that stays behind cannot hide."""
    layer = random_layer(spec, seed)

    def enlarged(expert):
        down = encode(100 * expert.down.decode(), expert.down.format)
        return replace(expert, down=down, down_bias=100 * expert.down_bias)

    return replace(layer, experts=[enlarged(e) if n % 2 else e for n, e in enumerate(layer.experts)])


@dataclass
class MemoryModel:
    specs: dict
    layers: dict
    reads: list = field(default_factory=list)
    name: str = "memory"

    @classmethod
    def of(cls, num_experts, format=WeightFormat("int8"), layers=(0,)):
        spec = layer_spec(num_experts=num_experts, experts=ExpertSpec(128, bias=True, formats=Formats.all(format)))
        return cls(dict.fromkeys(layers, spec), {layer: uneven_layer(spec, layer) for layer in layers})

    @property
    def first_spec(self):
        return next(iter(self.specs.values()))

    def reader(self, layer):
        reads = self.reads

        class Counting(HostLayer):
            def expert(self, index, width):
                reads.append(index)
                return super().expert(index, width)

        return Counting(self.layers[layer].router_weights, self.layers[layer].experts)


def start_runtime(model, mesh, path=Choices(), placements=None):
    shape = MeshShape.parse(mesh)
    runtime = Runtime(model, RuntimeOptions(shape, path, 16, spare_slots=1), jax.devices()[: shape.devices])
    for layer in model.specs:
        runtime.load(layer, model.reader(layer), (placements or {}).get(layer))
    return runtime


def run_step(runtime, step, arrays):
    role, tokens = runtime.sharding.role, len(arrays[0])
    shards = {s: [[array[shard_rows(tokens, step.bucket // role.shards, s)] for array in arrays]] for s in role.needs}
    results = runtime.run(step, shards)
    ys, pairs, samples, _ = zip(*results.values(), strict=True)
    by_shard = np.zeros((role.shards, len(pairs[0])), np.int32)
    by_shard[list(results)] = pairs
    return StepResult(np.concatenate(ys), by_shard, np.concatenate(samples))
