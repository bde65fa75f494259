"""What a device knows of its place in the mesh, inside `shard_map`."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from moe_cluster.kernels.contract import NOT_HERE, Routes
from moe_cluster.layer.plan import Plan


def index_along(axes: tuple[str, ...], plan: Plan) -> Int32[Array, ""]:
    axes = plan.split(axes)
    return lax.axis_index(axes) if axes else jnp.int32(0)


def sum_over(y: Array, axes: tuple[str, ...], plan: Plan) -> Array:
    axes = plan.split(axes)
    return lax.psum(y, axes) if axes else y


def local_routes(routes: Routes, plan: Plan) -> Routes:
    """Renumbers the mesh's slots as this device's own, and strikes out the rest."""
    slots = routes.slots - index_along(plan.expert_axes, plan) * plan.slots_per_device
    return Routes(jnp.where((slots >= 0) & (slots < plan.slots_per_device), slots, NOT_HERE), routes.gates)
