"""From tokens to logits, and from logits to experts and gates. All of it is float32."""

from functools import partial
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
        if rule.score == "sqrtsoftplus":
            return jnp.sqrt(jax.nn.softplus(values))
        return jax.nn.softmax(values, axis=-1) if rule.score == "softmax" else jax.nn.sigmoid(values)

    if rule.logit_cap:
        logits = rule.logit_cap * jnp.tanh(logits / rule.logit_cap)
    scores = logits if rule.select_first or rule.score == "sparsemixer" else score(logits)
    # Without a bias or groups the logits rank as the scores do, and still differ where scores saturate.
    merit = scores if selection_bias is not None or rule.top_groups < rule.groups else logits
    if selection_bias is not None:
        merit = merit + selection_bias
    # Finite, so that a NaN row still picks distinct experts, and only a losing group is at minus infinity.
    merit = jnp.nan_to_num(merit, nan=0.0)
    if rule.top_groups < rule.groups:
        merit = _keep_best_groups(merit, rule)
    on_tpu, elsewhere = (partial(top, count=rule.top_k) for top in (top_by_elimination, top_by_sorting))
    ids, weights = lax.platform_dependent(merit, scores, tpu=on_tpu, default=elsewhere)
    if rule.select_first:
        weights = score(weights)
    if rule.score == "sparsemixer":
        weights = _sparsemixer_gates(logits, TopK(ids, weights), rule.jitter)
    if rule.renormalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
    return TopK(ids, weights * rule.scale)


def _sparsemixer_gates(logits: Float32[Array, "T E"], best: TopK, jitter: float) -> Float32[Array, "T K"]:
    """Each choice's share of a softmax over the logits that are near its own, and were not chosen before it."""
    chosen = best.ids[:, :, None] == jnp.arange(logits.shape[1])
    own, others = best.weights[:, :, None], logits[:, None]
    far = own - others > 2 * jitter * jnp.maximum(jnp.abs(others), own)
    earlier = jnp.cumsum(chosen, axis=1) > chosen
    return 1 / jnp.where(far | earlier, 0, jnp.exp(others - own)).sum(axis=-1)


def _keep_best_groups(merit: Float32[Array, "T E"], rule: Routing) -> Float32[Array, "T E"]:
    grouped = merit.reshape(len(merit), rule.groups, -1)
    group_merit = best = grouped.max(axis=-1)
    if rule.group_score == "top2_sum" and grouped.shape[-1] > 1:
        is_best = grouped == best[..., None]
        group_merit += jnp.where(is_best.sum(axis=-1) > 1, best, jnp.where(is_best, -jnp.inf, grouped).max(axis=-1))
    theirs, ours, earlier = group_merit[:, None], group_merit[..., None], jnp.tri(rule.groups, k=-1, dtype=bool)
    kept = ((theirs > ours) | ((theirs == ours) & earlier)).sum(axis=-1) < rule.top_groups
    return jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)


def top_by_sorting(merit: Float32[Array, "T E"], scores: Float32[Array, "T E"], count: int) -> TopK:
    # top_k orders -0.0 below 0.0, which would break the rule that ties go to the lower id.
    ids = lax.top_k(jnp.where(merit == 0, 0.0, merit), count)[1]
    return TopK(ids, jnp.take_along_axis(scores, ids, axis=-1))


def top_by_elimination(merit: Float32[Array, "T E"], scores: Float32[Array, "T E"], count: int) -> TopK:
    """The same for a TPU, where top_k sorts whole rows and a gather moves one element at a time."""
    experts = jnp.arange(merit.shape[1], dtype=jnp.int32)[:, None]

    def take_best(left: Float32[Array, "E T"], _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.where(left == left.max(axis=0), experts, len(experts)).min(axis=0)
        return jnp.where(experts == best, -jnp.inf, left), (best, jnp.where(experts == best, scores.T, 0).sum(axis=0))

    ids, weights = lax.scan(take_best, merit.T, length=count)[1]
    return TopK(ids.T, weights.T)
