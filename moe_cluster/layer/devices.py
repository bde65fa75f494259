"""What the exchanges share, inside `shard_map`: a device's place in the mesh, and the form that things travel in."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from moe_cluster.kernels.contract import NOT_HERE, Routes
from moe_cluster.kernels.tpu.rows import fold, unfold
from moe_cluster.layer import fp8
from moe_cluster.layer.plan import Plan


def index_along(axes: tuple[str, ...], plan: Plan) -> Int32[Array, ""]:
    axes = plan.split(axes)
    return lax.axis_index(axes) if axes else jnp.int32(0)


def sum_over(y: Array, axes: tuple[str, ...], plan: Plan) -> Array:
    axes = plan.split(axes)
    if not axes:
        return y
    return _sum_in_order(lax.all_gather(y, axes)) if plan.deterministic else lax.psum(y, axes)


def sum_and_scatter(y: Array, axes: tuple[str, ...], plan: Plan, is_small: bool) -> Array:
    """Each device along `axes` gets the sum of its own run of rows."""
    # Gloo's reduce-scatter takes several rounds of messages, and its all-to-all takes one.
    if not (plan.deterministic or (is_small and plan.platform == "cpu")):
        return lax.psum_scatter(y, axes, tiled=True)
    return _sum_in_order(lax.all_to_all(y.reshape(plan.size(axes), -1, *y.shape[1:]), axes, 0, 0))


def _sum_in_order(parts: Array) -> Array:
    """A collective's own sum goes round a ring, from a start that depends on where the row lies."""
    return functools.reduce(jnp.add, list(parts.astype(jnp.float32))).astype(parts.dtype)


def local_routes(routes: Routes, plan: Plan) -> Routes:
    """Renumbers the mesh's slots as this device's own, and strikes out the rest."""
    slots = routes.slots - index_along(plan.expert_axes, plan) * plan.slots_per_device
    return Routes(jnp.where((slots >= 0) & (slots < plan.slots_per_device), slots, NOT_HERE), routes.gates)


def share_routes(routes: Routes, axes: tuple[str, ...]) -> Routes:
    """The routes of all P devices along `axes`, as `[K, P, tokens]`: a TPU wants the longest axis last."""
    ours = jnp.stack([routes.slots.T, lax.bitcast_convert_type(routes.gates.T, jnp.int32)])
    slots, gate_bits = lax.all_gather(ours, axes, axis=2)
    return Routes(slots, lax.bitcast_convert_type(gate_bits, jnp.float32))


def by_token(shared: Routes) -> Routes:
    """From `[K, P, tokens]` to `[P * tokens, K]`."""
    return Routes(*(array.reshape(len(array), -1).T for array in shared))


def pairs_by_target(slots: Int32[Array, "K P n"], plan: Plan) -> Int32[Array, "target source n"]:
    """How many of each token's slots each device holds."""
    first = jnp.arange(slots.shape[1])[:, None, None, None] * plan.slots_per_device
    return ((slots >= first) & (slots < first + plan.slots_per_device)).sum(axis=1, dtype=jnp.int32)


def outbound(x: Float[Array, "rows H"], plan: Plan) -> Array:
    """Tokens as they are dispatched."""
    return fp8.pack(x) if plan.fp8_dispatch else tiled(x, plan)


def arrived(rows: Array, plan: Plan) -> Float[Array, "rows H"]:
    return fp8.unpack(rows, plan.spec) if plan.fp8_dispatch else flat(rows, plan)


def tiled(rows: Float[Array, "rows H"], plan: Plan) -> Float[Array, "rows ..."]:
    """Rows as they cross devices. On TPU that is as the Pallas kernel takes them, so that nothing copies them again."""
    return fold(rows) if plan.platform == "tpu" or plan.interpreted else rows


def flat(rows: Float[Array, "rows ..."], plan: Plan) -> Float[Array, "rows H"]:
    return unfold(rows, plan.spec.expert_hidden)
