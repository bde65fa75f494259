"""The gather exchange: every device sees all of its data group's tokens, and their partial sums are reduced.

Off TPU a small step takes two collectives, since the routes ride at the end of the rows. On a CPU the sum is an
all-to-all, which takes Gloo one round of messages.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_cluster.kernels.contract import ExpertWeights, Routes
from moe_cluster.layer.devices import (
    arrived,
    by_token,
    flat,
    local_routes,
    outbound,
    share_routes,
    sum_and_scatter,
    sum_over,
    tiled,
)
from moe_cluster.layer.plan import Plan

_SMALL_VALUES = 1 << 16  # in a device's rows. Up to here, a collective's latency costs more than copying them.


def gather_experts(
    x: Float[Array, "t H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    attn_dp = plan.split(plan.roles.attn_dp)
    is_small = x.size <= _SMALL_VALUES
    if attn_dp:  # ATTN_DATA to MLP_DATA
        with jax.named_scope("dispatch"):
            if is_small and plan.platform != "tpu" and not plan.interpreted:
                rows, routes = _gather_together(outbound(x, plan), routes, attn_dp)
                x = arrived(rows, plan)
            else:
                x = arrived(lax.all_gather(outbound(x, plan), attn_dp, tiled=True), plan)
                routes = by_token(share_routes(routes, attn_dp))
    with jax.named_scope("experts"):
        y = plan.kernel.experts(x, local_routes(routes, plan), weights, plan.spec.experts)
    with jax.named_scope("combine"):
        if attn_dp:  # and back
            y = flat(sum_and_scatter(tiled(y, plan), attn_dp, plan, is_small), plan)
        return sum_over(y, plan.roles.token_copies, plan)


def _gather_together(rows: Array, routes: Routes, axes: tuple[str, ...]) -> tuple[Array, Routes]:
    """In one collective: each token's routes ride at the end of its row. A TPU's rows are tiles, with no room."""
    bits = jnp.dtype(f"uint{8 * rows.dtype.itemsize}")
    own = [lax.bitcast_convert_type(array, bits) for array in (rows, *routes)]
    parcel = jnp.concatenate([array.reshape(len(rows), -1) for array in own], axis=1)
    parcel = lax.all_gather(parcel, axes, tiled=True)
    width, route_width = own[0][0].size, own[1][0].size
    columns = jnp.split(parcel, [width, width + route_width], axis=1)
    rows, slots, gates = (
        lax.bitcast_convert_type(column.reshape(-1, *sent.shape[1:]), given.dtype)
        for column, sent, given in zip(columns, own, (rows, *routes), strict=True)
    )
    return rows, Routes(slots, gates)
