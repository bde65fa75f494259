"""How a model lies on a mesh: each layer's plan, the buckets, and the token shards that this host holds.

Shards follow devices, not ranks, since a TPU slice assigns JAX's process indices itself. A shard that lies on several
hosts takes rows at the first of them, and the step's program hands them on.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax

from moe_cluster.calls import LayerInfo, RowLayout, row_layout
from moe_cluster.checkpoint import Model
from moe_cluster.layer import Plan, make_mesh, make_plan
from moe_cluster.layer.plan import round_activations
from moe_cluster.planning.buckets import bucket_ladder
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime.options import RuntimeOptions
from moe_cluster.spec import MeshShape, Source
from moe_cluster.wire.steps import HostRole


class Sharding:
    def __init__(self, model: Model, options: RuntimeOptions, devices: Sequence[jax.Device]) -> None:
        first = model.first_spec
        self.shape = options.mesh or MeshShape.default(len(devices), first.num_experts)
        self.mesh = make_mesh(self.shape, devices)
        self.buckets = bucket_ladder(first.routing.top_k, self.shape, options.max_batch_tokens)

        # Layers with equal specs share a plan and its programs. The first of them stands for the others.
        leaders = {spec: layer for layer, spec in reversed(list(model.specs.items()))}
        choices = replace(options.choices, activations=None)
        exact = [make_plan(spec, self.mesh, choices, spare_slots=options.spare_slots) for spec in leaders]
        plans = dict(zip(leaders, round_activations(exact, options.choices.activations), strict=True))
        self.plans = {layer: plans[spec] for layer, spec in model.specs.items()}
        self.leader = {layer: leaders[spec] for layer, spec in model.specs.items()}
        self.distinct_layers = sorted(leaders.values())

        self.tokens, shards = self.plan.token_sharding, self.shape.token_shards
        shard_of = {device: index[0].start or 0 for device, index in self.tokens.devices_indices_map((shards,)).items()}
        # Several devices may hold one shard. The first of them in the mesh returns its answer.
        first_holder = {shard_of[device]: device for device in reversed(list(self.mesh.devices.flat))}
        ours = self.tokens.addressable_devices
        self.devices = [device for device in self.mesh.devices.flat if device in ours]  # this host's
        self.held = [shard_of[device] for device in self.devices]  # the shard on each
        # By shard: the place in `devices` of the one that answers for it.
        self.answering = {s: self.devices.index(device) for s, device in sorted(first_holder.items()) if device in ours}
        self.role = HostRole(shards, tuple(sorted(set(self.held))), tuple(self.answering))
        # A shard's rows enter at the host that answers for it. If other hosts hold it too, the step hands them on.
        holders = {(shard_of[device], device.process_index) for device in self.mesh.devices.flat}
        self.shards_span_hosts = len(holders) > shards

    @property
    def plan(self) -> Plan:
        """The first layer's plan. All layers have the same backend."""
        return self.plans[self.distinct_layers[0]]

    def row_layout(self, layer: int, source: Source) -> RowLayout:
        return row_layout(LayerInfo.of(layer, self.plans[layer].spec), source)

    def service_layout(self) -> ServiceLayout:
        placements = {layer: plan.default_placement for layer, plan in self.plans.items()}
        return ServiceLayout(self.shape, self.buckets, self.plan.size(self.plan.expert_axes), placements)
