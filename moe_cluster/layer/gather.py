"""The gather exchange: every device sees all of its `data` replica's tokens, and their partial sums are reduced."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_cluster.kernels.contract import ExpertWeights, Routes
from moe_cluster.layer.devices import local_routes, sum_over
from moe_cluster.layer.plan import Plan


def gather_experts(
    x: Float[Array, "t H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    attn_dp = plan.split(plan.roles.attn_dp)
    if attn_dp:  # ATTN_DATA to MLP_DATA
        x = lax.all_gather(x, attn_dp, tiled=True)
        packed = jnp.stack([routes.slots, lax.bitcast_convert_type(routes.gates, jnp.int32)], axis=1)
        packed = lax.all_gather(packed, attn_dp, tiled=True)
        routes = Routes(packed[:, 0], lax.bitcast_convert_type(packed[:, 1], jnp.float32))
    with jax.named_scope("experts"):
        y = plan.kernel.experts(x, local_routes(routes, plan), weights, plan.spec.experts)
    if attn_dp:  # and back
        y = lax.psum_scatter(y, attn_dp, tiled=True)
    return sum_over(y, plan.roles.token_copies, plan)
