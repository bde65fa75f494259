"""The all-to-all exchange: a token goes once to each device that it needs, and one summed row comes back.

    share routes and counts ▶ for each round: dispatch ▶ experts ▶ combine

Buffers follow the balanced load. Under skew the rows between each pair of devices are cut into equal rounds;
every device works the same cuts out from the same table of counts, so none waits and no row is dropped.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Routes
from moe_cluster.layer.devices import index_along, local_routes, sum_over
from moe_cluster.layer.plan import Plan
from moe_cluster.layer.ragged import emulated_ragged_all_to_all
from moe_cluster.planning.traffic import Buffers, all_to_all_buffers


class Schedule(NamedTuple):
    """A step's rows, numbered from 0 between each pair of the P devices. Each device dispatches n tokens."""

    counts: Int32[Array, "P P"]  # rows from each source to each target
    targets: Int32[Array, "n K"]  # the device of each of our tokens' slots
    outgoing: Int32[Array, "n K"]  # that row's number; -1 for no slot, or a device that the token already names
    incoming: Int32[Array, "P n"]  # the number of each source's token among its rows to us; -1 if it stays away
    routes: Routes  # of all P * n tokens, in our own slots


class Handle(NamedTuple):
    """What `dispatch` leaves for `combine`."""

    sizes: Int32[Array, "P P"]  # this round's rows from each source to each target
    places: Int32[Array, "n K"]  # of our tokens in the send buffer; past its end for none


def all_to_all_experts(
    x: Float[Array, "t H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "t H"]:
    # Devices along `expert` hold the same tokens, so each dispatches a share of its own.
    share = len(x) // plan.shape.expert
    start = index_along(plan.roles.expert, plan) * share
    x, routes = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, share), (x, routes))
    if plan.split(plan.expert_axes):
        y = _run_rounds(x, routes, weights, plan)
    else:
        y = plan.kernel.experts(x, routes, weights, plan.spec.experts)
    y = sum_over(y, plan.tensor_axes, plan)
    return lax.all_gather(y, plan.split(plan.roles.expert), tiled=True) if plan.shape.expert > 1 else y


def buffers_for(tokens: int, plan: Plan) -> Buffers:
    """For `tokens` dispatched by each device."""
    return all_to_all_buffers(tokens, plan.spec.num_experts, plan.spec.routing.top_k, plan.size(plan.expert_axes))


def _run_rounds(x: Float[Array, "n H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan) -> Array:
    buffers = buffers_for(len(x), plan)
    schedule = make_schedule(routes, plan)
    rounds = count_rounds(schedule.counts, buffers)
    if not buffers.one_round and (others := plan.split(plan.roles.data)):
        rounds = lax.pmax(rounds, others)  # one collective spans all replicas, so they must loop alike

    def add_round(index: Array | int, y: Float32[Array, "n H"]) -> Float32[Array, "n H"]:
        cuts = schedule.counts * index // rounds, schedule.counts * (index + 1) // rounds
        with jax.named_scope("dispatch"):
            rows, row_routes, handle = dispatch(x, schedule, cuts, plan)
        with jax.named_scope("experts"):
            rows = plan.kernel.experts(rows, row_routes, weights, plan.spec.experts)
        with jax.named_scope("combine"):
            return y + combine(rows, handle, plan)

    y = jnp.zeros(x.shape, jnp.float32)
    return (add_round(0, y) if buffers.one_round else lax.fori_loop(0, rounds, add_round, y)).astype(x.dtype)


def make_schedule(routes: Routes, plan: Plan) -> Schedule:
    """Routes are tiny beside rows, so one all-gather hands every device all of them, with the counts."""
    tokens, top_k = routes.slots.shape
    devices = plan.size(plan.expert_axes)
    targets = routes.slots // plan.slots_per_device  # -1 stays -1
    needs = (targets[:, :, None] == jnp.arange(devices)).any(axis=1)
    repeated = jnp.tril(targets[:, :, None] == targets[:, None, :], k=-1).any(axis=-1)
    numbers = jnp.take_along_axis(jnp.cumsum(needs, axis=0) - 1, jnp.maximum(targets, 0), axis=1)
    outgoing = jnp.where((targets < 0) | repeated, -1, numbers)

    gate_bits = lax.bitcast_convert_type(routes.gates, jnp.int32)
    ours = jnp.concatenate([routes.slots.reshape(-1), gate_bits.reshape(-1), needs.sum(axis=0, dtype=jnp.int32)])
    everyones = lax.all_gather(ours, plan.split(plan.expert_axes))
    slots, gate_bits, counts = jnp.split(everyones, [tokens * top_k, 2 * tokens * top_k], axis=1)
    gates = lax.bitcast_convert_type(gate_bits, jnp.float32)
    here = local_routes(Routes(slots.reshape(-1, top_k), gates.reshape(-1, top_k)), plan)
    arrives = (here.slots >= 0).any(axis=1).reshape(devices, tokens)
    return Schedule(counts, targets, outgoing, jnp.where(arrives, jnp.cumsum(arrives, axis=1) - 1, -1), here)


def count_rounds(counts: Int32[Array, "P P"], buffers: Buffers) -> Int32[Array, ""] | int:
    if buffers.one_round:
        return 1
    # The send buffer is as large as the receive buffer, or holds its own worst case.
    busiest = jnp.maximum(counts.sum(axis=0).max(), counts.sum(axis=1).max())
    return jnp.where(busiest <= buffers.receive, 1, -(-busiest // (buffers.receive - len(counts))))


def dispatch(
    x: Float[Array, "n H"], schedule: Schedule, cuts: tuple[Array, Array], plan: Plan
) -> tuple[Float[Array, "rows H"], Routes, Handle]:
    """Sends the rows numbered from `cuts[0]` up to `cuts[1]`, and returns those that arrive, with their routes."""
    buffers, me = buffers_for(len(x), plan), index_along(plan.expert_axes, plan)
    first, end = cuts
    sizes = end - first

    def place(numbers: Array, first: Array, size: Array, offset: Array, nowhere: int) -> Array:
        return jnp.where((numbers >= first) & (numbers < first + size), offset + numbers - first, nowhere)

    to = schedule.targets
    places = place(schedule.outgoing, first[me][to], sizes[me][to], _starts(sizes[me])[to], buffers.send)
    token = jnp.broadcast_to(jnp.arange(len(x))[:, None], places.shape)
    sent_tokens = jnp.zeros(buffers.send, jnp.int32).at[places].set(token, mode="drop")
    rows = _send(_tiled(x, plan)[sent_tokens], buffers.receive, sizes, len(x), plan)

    per_source = (column[:, None] for column in (first[:, me], sizes[:, me], _starts(sizes[:, me])))
    arrivals = place(schedule.incoming, *per_source, buffers.receive).reshape(-1)  # type: ignore[call-arg]
    origin = jnp.full(buffers.receive, len(arrivals)).at[arrivals].set(jnp.arange(len(arrivals)), mode="drop")
    routes = Routes(
        schedule.routes.slots.at[origin].get(mode="fill", fill_value=NOT_HERE),
        schedule.routes.gates.at[origin].get(mode="fill", fill_value=0),
    )
    return rows.reshape(len(rows), -1), routes, Handle(sizes, places)


def combine(rows: Float[Array, "rows H"], handle: Handle, plan: Plan) -> Float32[Array, "n H"]:
    """Returns each row to where it was sent from, and sums a token's rows."""
    tokens = len(handle.places)
    capacity = buffers_for(tokens, plan).send
    back = _send(_tiled(rows, plan), capacity, handle.sizes.T, tokens, plan)
    y = sum(back.at[places].get(mode="fill", fill_value=0).astype(jnp.float32) for places in handle.places.T)
    return jnp.reshape(y, (tokens, -1))


def _send(rows: Array, capacity: int, sizes: Int32[Array, "P P"], longest_slice: int, plan: Plan) -> Array:
    """Rows lie in order of target before, and in order of source after."""
    me = index_along(plan.expert_axes, plan)
    exchange = lax.ragged_all_to_all
    if plan.platform == "cpu":
        exchange = partial(emulated_ragged_all_to_all, longest_slice=longest_slice)
    # NaN, so that reading a row that nobody wrote cannot pass unnoticed.
    output = jnp.full((capacity, *rows.shape[1:]), jnp.nan, rows.dtype)
    axes = plan.split(plan.expert_axes)
    return exchange(rows, output, _starts(sizes[me]), sizes[me], _starts(sizes)[me], sizes[:, me], axis_name=axes)


def _tiled(rows: Float[Array, "rows H"], plan: Plan) -> Array:
    """On TPU a row that fills whole tiles is sent as it lies, where `[rows, H]` is copied first."""
    return rows.reshape(len(rows), -1, 128) if plan.platform == "tpu" and rows.shape[1] % 128 == 0 else rows


def _starts(sizes: Int32[Array, "P ..."]) -> Int32[Array, "P ..."]:
    return jnp.cumsum(sizes, axis=0) - sizes
