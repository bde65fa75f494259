"""The all-to-all exchange: a token goes once to each device that it needs, and one summed row comes back.

    share routes and counts ▶ for each round: dispatch ▶ experts ▶ combine

Buffers follow the balanced load. Under skew the rows between each pair of devices are cut into equal rounds;
every device works the same cuts out from the same table of counts, so none waits and no row is dropped.

The routes travel first, in one small all-gather: a TPU's ragged all-to-all rounds every row up to 512 bytes, which
would dwarf them. XLA's CPU backend has none, and one function stands in for it there.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Routes
from moe_cluster.layer.devices import (
    arrived,
    by_token,
    flat,
    index_along,
    local_routes,
    outbound,
    pairs_by_target,
    share_routes,
    sum_over,
    tiled,
)
from moe_cluster.layer.plan import Plan
from moe_cluster.layer.ragged import emulated_ragged_all_to_all
from moe_cluster.planning.traffic import Buffers, all_to_all_buffers


class Schedule(NamedTuple):
    """A step's rows, numbered from 0 between each pair of the P devices. Each device dispatches n tokens."""

    counts: Int32[Array, "P P"]  # rows from each source to each target
    outgoing: Int32[Array, "P n"]  # the number of each of our tokens among our rows to each target; -1 if not one
    incoming: Int32[Array, "P n"]  # the number of each source's token among its rows to us; -1 if it stays away
    routes: Routes  # of all P * n tokens, in our own slots


class Handle(NamedTuple):
    """What `dispatch` leaves for `combine`."""

    sizes: Int32[Array, "P P"]  # this round's rows from each source to each target
    places: Int32[Array, "D n"]  # of each token's rows in the send buffer, D at the most; past its end for none


def all_to_all_experts(
    x: Float[Array, "t H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    # Devices along `expert` hold the same tokens, so each dispatches a share of its own.
    share = len(x) // plan.shape.expert
    start = index_along(plan.roles.expert, plan) * share
    x, routes = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, share), (x, routes))
    if not plan.split(plan.expert_axes):
        with jax.named_scope("experts"):
            y = plan.kernel.experts(x, routes, weights, plan.spec.experts)
    elif plan.backend == "fused_ep":
        from moe_cluster.layer.fused import fused_experts  # Imported here, so that no other path needs Pallas.

        with jax.named_scope("experts"):
            y = fused_experts(x, routes, weights, plan)
    else:
        y = _run_rounds(x, routes, weights, plan)
    with jax.named_scope("combine"):
        y = sum_over(y, plan.tensor_axes, plan)
        return lax.all_gather(y, plan.split(plan.roles.expert), tiled=True) if plan.shape.expert > 1 else y


def buffers_for(tokens: int, plan: Plan) -> Buffers:
    """For `tokens` dispatched by each device."""
    return all_to_all_buffers(tokens, plan.spec.num_experts, plan.spec.routing.top_k, plan.size(plan.expert_axes))


def _run_rounds(x: Float[Array, "n H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan) -> Array:
    buffers = buffers_for(len(x), plan)
    with jax.named_scope("dispatch"):
        schedule = make_schedule(routes, plan)
        rounds = count_rounds(schedule.counts, buffers)
        if not buffers.one_round and (others := plan.split(plan.roles.data)):
            rounds = lax.pmax(rounds, others)  # one collective spans all data groups, so they must loop alike
    tokens = outbound(x, plan)

    def add_round(index: Array | int, y: Float32[Array, "n ..."]) -> Float32[Array, "n ..."]:
        cuts = schedule.counts * index // rounds, schedule.counts * (index + 1) // rounds
        with jax.named_scope("dispatch"):
            rows, row_routes, handle = dispatch(tokens, schedule, cuts, plan)
        with jax.named_scope("experts"):
            rows = plan.kernel.experts(arrived(rows, plan), row_routes, weights, plan.spec.experts)
        with jax.named_scope("combine"):
            return y + combine(tiled(rows, plan), handle, plan)

    y = jnp.zeros(tiled(x, plan).shape, jnp.float32)
    y = add_round(0, y) if buffers.one_round else lax.fori_loop(0, rounds, add_round, y)
    return flat(y.astype(x.dtype), plan)


def make_schedule(routes: Routes, plan: Plan) -> Schedule:
    """Routes are tiny beside rows, so one all-gather hands every device all of them, and the counts follow."""
    me, everyones = index_along(plan.expert_axes, plan), share_routes(routes, plan.split(plan.expert_axes))
    needs = pairs_by_target(everyones.slots, plan) > 0
    outgoing, incoming = (jnp.where(n, jnp.cumsum(n, axis=1) - 1, -1) for n in (needs[:, me], needs[me]))
    here = by_token(local_routes(everyones, plan))
    return Schedule(needs.sum(axis=2, dtype=jnp.int32).T, outgoing, incoming, here)


def count_rounds(counts: Int32[Array, "P P"], buffers: Buffers) -> Int32[Array, ""] | int:
    if buffers.one_round:
        return 1
    # The send buffer is as large as the receive buffer, or holds its own worst case.
    busiest = jnp.maximum(counts.sum(axis=0).max(), counts.sum(axis=1).max())
    return jnp.where(busiest <= buffers.receive, 1, -(-busiest // (buffers.receive - len(counts))))


def dispatch(
    x: Float[Array, "n ..."], schedule: Schedule, cuts: tuple[Array, Array], plan: Plan
) -> tuple[Float[Array, "rows ..."], Routes, Handle]:
    """Sends the rows numbered from `cuts[0]` up to `cuts[1]`, and returns those that arrive, with their routes."""
    buffers, me = buffers_for(len(x), plan), index_along(plan.expert_axes, plan)
    first, end = cuts
    sizes = end - first

    def place(numbers: Int32[Array, "P n"], first: Array, sizes: Array, nowhere: int) -> Int32[Array, "P n"]:
        numbers = numbers - first[:, None]
        return jnp.where((numbers >= 0) & (numbers < sizes[:, None]), _starts(sizes)[:, None] + numbers, nowhere)

    by_target = place(schedule.outgoing, first[me], sizes[me], buffers.send)
    nth = jnp.arange(1, min(plan.spec.routing.top_k, len(sizes)) + 1)[:, None, None]
    places = jnp.where(jnp.cumsum(by_target < buffers.send, axis=0) == nth, by_target, buffers.send).min(axis=1)
    token = jnp.broadcast_to(jnp.arange(len(x)), places.shape)
    sent_tokens = jnp.zeros(buffers.send, jnp.int32).at[places.reshape(-1)].set(token.reshape(-1), mode="drop")
    rows = _send(x[sent_tokens], buffers.receive, sizes, len(x), plan)

    arrivals = place(schedule.incoming, first[:, me], sizes[:, me], buffers.receive).reshape(-1)
    origin = jnp.full(buffers.receive, len(arrivals)).at[arrivals].set(jnp.arange(len(arrivals)), mode="drop")
    routes = Routes(
        schedule.routes.slots.at[origin].get(mode="fill", fill_value=NOT_HERE),
        schedule.routes.gates.at[origin].get(mode="fill", fill_value=0),
    )
    return rows, routes, Handle(sizes, places)


def combine(rows: Float[Array, "rows ..."], handle: Handle, plan: Plan) -> Float32[Array, "n ..."]:
    """Returns each row to where it was sent from, and sums a token's rows."""
    tokens = handle.places.shape[1]
    back = _send(rows, buffers_for(tokens, plan).send, handle.sizes.T, tokens, plan)
    return back.at[handle.places].get(mode="fill", fill_value=0).sum(axis=0, dtype=jnp.float32)


def _send(rows: Array, capacity: int, sizes: Int32[Array, "P P"], longest_slice: int, plan: Plan) -> Array:
    """Rows lie in order of target before, and in order of source after."""
    me = index_along(plan.expert_axes, plan)
    exchange = lax.ragged_all_to_all
    if plan.platform == "cpu":
        exchange = partial(emulated_ragged_all_to_all, longest_slice=longest_slice)
    # NaN, so that reading a row that nobody wrote cannot pass unnoticed.
    nan = jnp.uint32(0xFFFFFFFF) if rows.dtype == jnp.uint32 else jnp.nan
    output = jnp.full((capacity, *rows.shape[1:]), nan, rows.dtype)
    axes = plan.split(plan.expert_axes)
    return exchange(rows, output, _starts(sizes[me]), sizes[me], _starts(sizes)[me], sizes[:, me], axis_name=axes)


def _starts(sizes: Int32[Array, "P ..."]) -> Int32[Array, "P ..."]:
    return jnp.cumsum(sizes, axis=0) - sizes
