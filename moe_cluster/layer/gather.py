"""The gather exchange: every device sees all of its data group's tokens, and their partial sums are reduced."""

import jax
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


def gather_experts(
    x: Float[Array, "t H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    attn_dp = plan.split(plan.roles.attn_dp)
    if attn_dp:  # ATTN_DATA to MLP_DATA
        with jax.named_scope("dispatch"):
            x = arrived(lax.all_gather(outbound(x, plan), attn_dp, tiled=True), plan)
            routes = by_token(share_routes(routes, attn_dp))
    with jax.named_scope("experts"):
        y = plan.kernel.experts(x, local_routes(routes, plan), weights, plan.spec.experts)
    with jax.named_scope("combine"):
        if attn_dp:  # and back
            y = flat(sum_and_scatter(tiled(y, plan), attn_dp, plan), plan)
        return sum_over(y, plan.roles.token_copies, plan)
