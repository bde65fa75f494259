"""From tokens to logits, and from logits to experts and gates. All of it is float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.spec import Routing


class TopK(NamedTuple):
    """Each token's experts, by the model's own ids (-1: none), and their weights."""

    ids: Int32[Array, "T K"]
    weights: Float32[Array, "T K"]


def project(x: Float[Array, "T H"], weight: Float32[Array, "H N"]) -> Float32[Array, "T N"]:
    return jnp.dot(x.astype(jnp.float32), weight, precision=lax.Precision.HIGHEST)


def choose(logits: Float32[Array, "T E"], selection_bias: Float32[Array, " E"] | None, rule: Routing) -> TopK:
    def score(values: Array) -> Array:
        return jax.nn.softmax(values, axis=-1) if rule.score == "softmax" else jax.nn.sigmoid(values)

    scores = logits if rule.select_first else score(logits)
    # Without a bias or groups the logits rank as the scores do, and still differ where scores saturate.
    merit = scores if selection_bias is not None or rule.top_groups < rule.groups else logits
    if selection_bias is not None:
        merit = merit + selection_bias
    # Finite, so that a NaN row still picks distinct experts, and only a losing group is at minus infinity.
    merit = jnp.nan_to_num(merit, nan=0.0)
    if rule.top_groups < rule.groups:
        merit = _keep_best_groups(merit, rule)
    ids = _top_ids(merit, rule.top_k)
    weights = jnp.take_along_axis(scores, ids, axis=-1)
    if rule.select_first:
        weights = score(weights)
    if rule.renormalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
    return TopK(ids, weights * rule.scale)


def _keep_best_groups(merit: Float32[Array, "T E"], rule: Routing) -> Float32[Array, "T E"]:
    grouped = merit.reshape(len(merit), rule.groups, -1)
    counted = min(2 if rule.group_score == "top2_sum" else 1, grouped.shape[-1])
    best = _top_ids(lax.top_k(grouped, counted)[0].sum(axis=-1), rule.top_groups)
    kept = (best[:, :, None] == jnp.arange(rule.groups)).any(axis=1)
    return jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)


def _top_ids(merit: Float32[Array, "T N"], count: int) -> Int32[Array, "T count"]:
    # top_k orders -0.0 below 0.0, which would break the rule that ties go to the lower id.
    return lax.top_k(jnp.where(merit == 0, 0.0, merit), count)[1]
