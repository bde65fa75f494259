"""The MoE layer as one JAX function: route ▶ dispatch ▶ experts ▶ combine."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int32

from moe_cluster.errors import InvalidArgumentError
from moe_cluster.formats import round_up
from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, LayerWeights, Routes
from moe_cluster.kernels.cpu import native
from moe_cluster.layer import forms
from moe_cluster.layer.all_to_all import all_to_all_experts
from moe_cluster.layer.copies import spread
from moe_cluster.layer.devices import index_along, sum_over
from moe_cluster.layer.gather import gather_experts
from moe_cluster.layer.plan import Plan
from moe_cluster.layer.routing import TopK, choose, project
from moe_cluster.planning.buckets import token_multiple
from moe_cluster.traced.call import without_gradient

Result = TypeVar("Result")
Given = Float[Array, "T E"] | TopK | None  # the caller's logits, the caller's routes, or neither


class StepOutput(NamedTuple):
    y: Float[Array, "T H"]
    pairs: Int32[Array, "shards slots"]  # each shard's token-expert pairs in each slot
    sampled_slots: Int32[Array, "shards sample*K"]  # where some of its rows went, which shows what fires together


@partial(jax.jit, static_argnames="plan")
def moe(x: Float[Array, "T H"], weights: LayerWeights[Array], plan: Plan, routing: Given = None) -> Float[Array, "T H"]:
    """The layer, for any number of tokens, in `x`'s dtype.

    Without `routing` it is the whole block. With logits or a `TopK` it is the routed experts alone;
    a `TopK`'s weights are used as given, and an id outside the model's experts is skipped.
    With a `TopK`, latent experts take and return latent rows: the caller keeps the projections, as engines do.
    """
    _check(x, routing, plan)
    x, weights, routing = without_gradient((x, weights, routing))
    tokens = len(x)
    if tokens == 0:
        return x
    padding = round_up(tokens, token_multiple(plan.spec.routing.top_k, plan.shape)) - tokens
    rows = (x.astype(plan.spec.dtype), routing)
    if padding:
        rows = jax.tree.map(lambda a: jnp.pad(_replicate_if_explicit(a, plan), ((0, padding), (0, 0))), rows)
    y = step(rows[0], weights, plan, rows[1], prefix_counts(tokens, tokens + padding, plan)).y
    y = (_replicate_if_explicit(y, plan)[:tokens] if padding else y).astype(x.dtype)
    given = jax.typeof(x).sharding
    return jax.sharding.reshard(y, given) if given.mesh.explicit_axes else y  # There it is part of x's type.


def prefix_counts(tokens: int, bucket: int, plan: Plan) -> Int32[Array, " shards"]:
    """The counts for a bucket whose first `tokens` rows are real."""
    size = bucket // plan.shape.token_shards
    return jnp.clip(tokens - size * jnp.arange(plan.shape.token_shards, dtype=jnp.int32), 0, size)


def step(
    x: Float[Array, "T H"],
    weights: LayerWeights[Array],
    plan: Plan,
    routing: Given,
    counts: Int32[Array, " shards"],
    sample: int = 0,
) -> StepOutput:
    """The layer on a bucket. The first `counts[s]` rows of token shard `s` are real, and the others may hold anything.

    Up to `sample` rows of each shard report their slots.
    """
    on_device = partial(_device_step, plan=plan, sample=sample)
    if plan.mesh.size == 1 and jax.typeof(weights.slot_of_expert).sharding.mesh != plan.mesh.abstract_mesh:
        # Weights that name no mesh go wherever the caller's program runs, even into its own `shard_map`.
        return on_device(x, weights, routing, counts)
    by_token, everywhere = plan.token_sharding.spec, PartitionSpec()
    weight_specs = LayerWeights(
        everywhere,  # type: ignore[arg-type]
        everywhere,
        PartitionSpec(plan.expert_axes, plan.tensor_axes),  # type: ignore[arg-type]
        PartitionSpec(None, plan.roles.token_copies) if plan.spec.shared else None,  # type: ignore[arg-type]
        everywhere if plan.has_copies else None,
    )
    if AxisType.Explicit in plan.mesh.axis_types:  # such a mesh never reshards by itself
        x, routing, counts = jax.sharding.reshard((x, routing, counts), plan.token_sharding)
    on_mesh = jax.shard_map(
        on_device,
        mesh=plan.mesh,
        in_specs=(by_token, weight_specs, by_token, by_token),
        out_specs=by_token,
        check_vma=False,
    )
    return on_mesh(x, weights, routing, counts)


def _device_step(
    x: Float[Array, "t H"],
    weights: LayerWeights[Array],
    routing: Given,
    count: Int32[Array, " 1"],
    plan: Plan,
    sample: int,
) -> StepOutput:
    real = (jnp.arange(len(x)) < count)[:, None]
    with jax.named_scope("route"):
        chosen, routes = _route(x, weights, routing, real, plan)
    if plan.spec.latent and not isinstance(routing, TopK):
        rows = _on_rows(partial(forms.enter_latent, router=weights.router), x, plan)
        y = _routed_experts(rows, chosen, routes, weights, plan)
        y = _on_rows(partial(forms.leave_latent, router=weights.router, latent=plan.spec.latent), y, plan)
    else:
        y = _routed_experts(x, chosen, routes, weights, plan)
    if routing is None and plan.spec.shared and weights.shared:
        with jax.named_scope("shared_expert"):
            gates = jnp.ones(real.shape, jnp.float32)
            if (gate := weights.router.shared_gate) is not None:
                gates = _shared_gates(x, gate, plan)
            if plan.spec.shared_scale != 1:
                gates = gates * plan.spec.shared_scale
            everyone = Routes(jnp.where(real, jnp.int32(0), NOT_HERE), gates)
            shared = plan.kernel.experts(x, everyone, _own_shard(weights.shared), plan.spec.shared)
            y = y + sum_over(shared, plan.roles.token_copies, plan)
    pairs = (routes.slots.reshape(-1, 1) == jnp.arange(plan.num_slots)).sum(axis=0, dtype=jnp.int32)
    sample = min(sample, len(x))
    sampled = (
        (2 * jnp.arange(sample) + 1) * jnp.maximum(count, sample) // max(2 * sample, 1)
    )  # spread over the real rows
    return StepOutput(y, pairs[None], routes.slots[sampled].reshape(1, -1))


def _routed_experts(
    x: Float[Array, "t H"], chosen: TopK, routes: Routes, weights: LayerWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    """The exchange, with any norm on each output and any zero-compute experts."""
    spec, router = plan.spec, weights.router
    exchange = all_to_all_experts if plan.exchange == "all_to_all" else gather_experts
    experts = _own_shard(weights.experts)
    if spec.output_norm:
        outputs = exchange(*forms.one_row_for_each_pair(x, routes), experts, plan)
        scales = forms.output_scales(chosen.ids, router)
        normed = _on_rows(partial(forms.normalise_output, spec=spec), jnp.hstack([outputs, scales]), plan)
        y = forms.weighted_sum(normed, routes.gates).astype(x.dtype)
    else:
        y = exchange(x, routes, experts, plan)
    return forms.add_zero_experts(y, x, chosen, spec) if spec.routing.zero_experts else y


def _route(
    x: Float[Array, "t H"], weights: LayerWeights[Array], routing: Given, real: Bool[Array, "t 1"], plan: Plan
) -> tuple[TopK, Routes]:
    router = weights.router

    def from_logits(logits: Float[Array, "rows E"]) -> TopK:
        return choose(logits.astype(jnp.float32), router.selection_bias, plan.spec.routing)

    def from_tokens(rows: Float[Array, "rows H"]) -> TopK:
        logits = project(rows, router.weight)
        return from_logits(logits if router.bias is None else logits + router.bias)

    if not isinstance(routing, TopK) and (kernel := _native_router(plan)):
        given, weight = (x, router.weight) if routing is None else (routing.astype(jnp.float32), None)
        routing = TopK(*kernel.route(given, plan.spec.routing, weight, router.bias, router.selection_bias))
    elif not isinstance(routing, TopK):
        routing = _on_rows(from_tokens, x, plan) if routing is None else _on_rows(from_logits, routing, plan)
    used = real & (routing.ids >= 0) & (routing.ids < plan.spec.num_experts)
    if weights.placement is None:
        slots = weights.slot_of_expert[jnp.where(used, routing.ids, 0)]
    else:
        shard = index_along(plan.roles.attn_data, plan)
        slots = spread(jnp.where(used, routing.ids, -1), weights.placement, weights.slot_of_expert, shard)
    return routing, Routes(jnp.where(used, slots, NOT_HERE), jnp.where(used, routing.weights.astype(jnp.float32), 0))


def _shared_gates(x: Float[Array, "t H"], weight: Float[Array, "H 1"], plan: Plan) -> Float[Array, "t 1"]:
    if kernel := _native_router(plan):
        return kernel.route(x, native.SHARED_GATE, weight)[1]
    return _on_rows(lambda rows: jax.nn.sigmoid(project(rows, weight)), x, plan)


def _native_router(plan: Plan) -> native.NativeKernel | None:
    """A deterministic plan routes as a whole step does, so that either may answer."""
    is_wanted = plan.deterministic and native.can_route(plan.spec.routing)
    return plan.kernel if is_wanted and isinstance(plan.kernel, native.NativeKernel) else None


def _on_rows(function: Callable[[Array], Result], rows: Array, plan: Plan) -> Result:
    """XLA orders a sum to suit its array's shape, so a deterministic plan shows it the same shape in every bucket."""
    if not plan.deterministic:
        return function(rows)
    block = 1 if plan.platform == "cpu" else 128
    blocks = max(2, -(-len(rows) // block))  # a loop of one turn would be inlined, and fused with its neighbours
    padded = jnp.pad(rows, ((0, blocks * block - len(rows)), (0, 0))).reshape(blocks, block, -1)
    return jax.tree.map(lambda array: array.reshape(blocks * block, -1)[: len(rows)], jax.lax.map(function, padded))


def _own_shard(stack: ExpertWeights[Array]) -> ExpertWeights[Array]:
    return jax.tree.map(lambda leaf: leaf.squeeze(1), stack)


def _replicate_if_explicit(rows: Array, plan: Plan) -> Array:
    """Explicit axes refuse to pad or cut a sharded dimension."""
    if AxisType.Explicit not in plan.mesh.axis_types:
        return rows
    return jax.sharding.reshard(rows, NamedSharding(plan.mesh, PartitionSpec()))


def _check(x: Array, routing: Given, plan: Plan) -> None:
    spec = plan.spec
    width = spec.expert_hidden if isinstance(routing, TopK) else spec.hidden
    if x.ndim != 2 or x.shape[1] != width or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InvalidArgumentError(f"x: expected floats of shape [tokens, {width}], got {x.dtype}{list(x.shape)}")
    if spec.routing.by_client and not isinstance(routing, TopK):
        raise InvalidArgumentError(f"routing: expected a TopK, because {spec.routing.by_client}")
    wanted = [len(x), spec.routing.top_k if isinstance(routing, TopK) else spec.router_outputs]
    for array in jax.tree.leaves(routing):
        if list(array.shape) != wanted:
            raise InvalidArgumentError(f"routing: expected shape {wanted}, got {list(array.shape)}")
