"""Lays stacked experts out for a plan, inside a JAX program. `weights.py` does the same on the host, from files."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from moe_cluster.formats import Matrix, WeightFormat, zero_padded
from moe_cluster.kernels.contract import ExpertWeights, Kernel, LayerWeights, Projection
from moe_cluster.layer.plan import Plan
from moe_cluster.planning.layout import shard_width
from moe_cluster.planning.slots import slot_of_expert
from moe_cluster.spec import ExpertSpec, LayerSpec
from moe_cluster.weights import Expert, RouterWeights

Stack = ExpertWeights[jax.Array]  # Each projection has a `Matrix`'s values and scales, and a bias.


def on_mesh(array: Any, plan: Plan) -> jax.Array:
    """Moves an array that is on other devices. Its experts are spread over all of the mesh's, if they divide evenly."""
    if isinstance(array, jax.core.Tracer) or getattr(getattr(array, "sharding", None), "mesh", None) == plan.mesh:
        return array
    spec = PartitionSpec() if len(array) % plan.mesh.size else PartitionSpec(plan.mesh.axis_names)
    return jax.device_put(array, NamedSharding(plan.mesh, spec))


def by_slot_and_shard(stack: Stack, plan: Plan) -> Stack:
    """From `[experts, ...]` to `[slots, shards of the width, ...]`."""
    spec, shards = plan.spec.experts, plan.size(plan.tensor_axes)
    width, down = shard_width(spec, shards), spec.formats.down

    def split(array: jax.Array, axis: int, size: int) -> jax.Array:
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        whole = zero_padded(array, (*before, shards * size, *after))  # type: ignore[arg-type]
        return jnp.moveaxis(whole.reshape(*before, shards, size, *after), axis, 1)

    scales, bias = stack.down.scales, stack.down.bias
    if scales is not None:
        scales = split(scales, 2, width // down.block) if down.block else jnp.repeat(scales[:, None], shards, 1)
    if bias is not None:  # The shards' results are summed, and the bias counts once.
        bias = split(bias, 1, plan.spec.hidden)
    gate, up = jax.tree.map(lambda array: split(array, 1, width), (stack.gate, stack.up))
    stack = ExpertWeights(gate, up, Projection(split(stack.down.values, 2, width // down.per_item), scales, bias))
    placement = plan.default_placement
    if np.array_equal(placement, np.arange(plan.spec.num_experts)):
        return stack
    return jax.tree.map(lambda array: array[np.maximum(placement, 0)], stack)  # No token goes to an empty slot.


def pack_stack(stack: Stack, kernel: Kernel, spec: ExpertSpec) -> Stack:
    """Of one shard's slots."""
    return jax.vmap(lambda one: kernel.pack(as_expert(one, spec)))(stack)  # type: ignore[return-value]


def as_expert(one: ExpertWeights[Any], spec: ExpertSpec) -> Expert:
    def matrix(projection: Projection[Any], format: WeightFormat) -> Matrix:
        return Matrix(format, projection.values, projection.scales)

    assert one.gate
    formats = spec.formats
    matrices = matrix(one.gate, formats.gate), matrix(one.up, formats.up), matrix(one.down, formats.down)
    return Expert(*matrices, one.gate.bias, one.up.bias, one.down.bias)


def router(spec: LayerSpec, selection_bias: Any) -> RouterWeights[Any]:
    """The caller brings the logits, so the router's own weight and bias are never used."""
    bias = jnp.zeros(spec.router_outputs, jnp.float32) if spec.routing.router_bias else None
    selection_bias = None if selection_bias is None else selection_bias.astype(jnp.float32)
    return RouterWeights(jnp.zeros((spec.hidden, spec.router_outputs), jnp.float32), bias, selection_bias)


def layer_weights(experts: Stack, selection_bias: jax.Array | None, plan: Plan) -> LayerWeights[jax.Array]:
    slots = jnp.asarray(slot_of_expert(plan.default_placement, plan.spec.num_experts))
    return LayerWeights(router(plan.spec, selection_bias), slots, experts, None)
