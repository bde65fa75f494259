"""`fused_ep`: works out who sends what where, and runs the fused kernel once for each round.

Every device derives the same layout from all devices' routes, so the kernel exchanges no counts. Inboxes and
returns are in order of token, and a round is the longest run of tokens that fits every device's buffers.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from moe_cluster.kernels.contract import NOT_HERE, ExpertWeights, Routes
from moe_cluster.kernels.tpu import fused
from moe_cluster.kernels.tpu.fused import PLACE_BITS, FusedConfig, Manifest
from moe_cluster.kernels.tpu.grouped import PallasKernel, in_pieces
from moe_cluster.kernels.tpu.rows import fold, unfold
from moe_cluster.kernels.tpu.worklist import count_members, make_bitmaps, make_worklist
from moe_cluster.layer.devices import index_along, local_routes, pairs_by_target, share_routes
from moe_cluster.layer.plan import Plan
from moe_cluster.planning.traffic import Buffers, fused_buffers


class FusedSchedule(NamedTuple):
    """A whole step of P devices with n tokens each, as if the buffers had no end."""

    inbox_starts: Int32[Array, "P n+1"]  # places that each device's inbox needs before each token
    return_starts: Int32[Array, "P n+1"]  # and its returns
    send_places: Int32[Array, "P n"]  # of our tokens in each device's inbox
    send_slots: Int32[Array, "P n"]  # the first that they need there; past the last for none
    inbox_places: Int32[Array, "P n"]  # of each device's tokens in ours
    home_places: Int32[Array, "P n"]  # of our answers in their returns
    slots: Int32[Array, "K P n"]  # of every token, as our own
    gates: Float32[Array, "K P n"]


def fused_experts(
    x: Float[Array, "n H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan
) -> Float[Array, "n H"]:
    kernel, devices = plan.kernel, plan.size(plan.expert_axes)
    assert isinstance(kernel, PallasKernel)
    run = partial(_run_rounds, weights=weights, plan=plan, kernel=kernel)
    return in_pieces(run, x, routes, max(kernel.limits.call_rows // devices, 1))


def _run_rounds(
    x: Float[Array, "n H"], routes: Routes, weights: ExpertWeights[Array], plan: Plan, kernel: PallasKernel
) -> Float[Array, "n H"]:
    spec, count, axes = plan.spec, len(x), plan.split(plan.expert_axes)
    buffers = fused_buffers(count, spec.num_experts, spec.routing.top_k, plan.size(axes), kernel.limits.buffer_rows)
    row = jax.ShapeDtypeStruct(jax.eval_shape(fold, x).shape[1:], x.dtype)
    config = fused.choose_config(
        axes, fused.Load(count, spec.routing.top_k, row, buffers), weights, spec.experts, kernel
    )
    schedule = make_schedule(routes, plan)

    def run_round(start: Array, end: Array, rows: Float[Array, "n H"]) -> Float[Array, "n H"]:
        # Folded for each round, so that the loop keeps its rows in the layer's output instead of a buffer of its own.
        round = make_round(schedule, (start, end), config, plan)
        return unfold(fused.run_round(fold(rows), round, weights, config), spec.expert_hidden)

    def next_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, rows = state
        end = end_of_round(schedule, start, buffers)
        if others := plan.split(plan.roles.data):
            end = lax.pmin(end, others)  # so that all devices make the same calls
        return end, run_round(start, end, rows)

    if buffers.one_round:
        return run_round(jnp.int32(0), jnp.int32(count), x)
    return lax.while_loop(lambda state: state[0] < count, next_round, (jnp.int32(0), x))[1]


def make_schedule(routes: Routes, plan: Plan) -> FusedSchedule:
    me, device = index_along(plan.expert_axes, plan), jnp.arange(plan.size(plan.expert_axes))
    everyones = share_routes(routes, plan.split(plan.expert_axes))
    pairs = pairs_by_target(everyones.slots, plan)
    rows, places = jnp.minimum(pairs, 1), jnp.minimum(pairs, 2)
    inbox_starts, return_starts = _starts(places.sum(axis=1)), _starts(rows.sum(axis=0))
    there = routes.slots.T - device[:, None, None] * plan.slots_per_device
    here = local_routes(everyones, plan)
    return FusedSchedule(
        inbox_starts,
        return_starts,
        send_places=inbox_starts[:, :-1] + jnp.where(device[:, None] < me, places, 0).sum(axis=1),
        send_slots=jnp.where(there >= 0, there, plan.slots_per_device).min(axis=1),
        inbox_places=inbox_starts[me, :-1] + jnp.cumsum(places[me], axis=0) - places[me],
        home_places=return_starts[:, :-1] + jnp.where(device[:, None, None] < me, rows, 0).sum(axis=0),
        slots=here.slots,
        gates=here.gates,
    )


def end_of_round(schedule: FusedSchedule, start: Array, buffers: Buffers) -> Int32[Array, ""]:
    inboxes, returns = _since(schedule.inbox_starts, start), _since(schedule.return_starts, start)
    fits = (schedule.inbox_starts - inboxes <= buffers.receive) & (schedule.return_starts - returns <= buffers.send)
    return fits.all(axis=0).sum(dtype=jnp.int32) - 1


def make_round(schedule: FusedSchedule, tokens: tuple[Array, Array], config: FusedConfig, plan: Plan) -> fused.Round:
    (start, end), me, num_slots = tokens, index_along(plan.expert_axes, plan), plan.slots_per_device
    top_k, devices, count = schedule.slots.shape
    now = (jnp.arange(count) >= start) & (jnp.arange(count) < end)
    inboxes, returns = _since(schedule.inbox_starts, start), _since(schedule.return_starts, start)

    def waves(first_slots: Int32[Array, "P n"]) -> Int32[Array, "waves words"]:
        wave = jnp.where(now & (first_slots < num_slots), first_slots // config.slots_per_wave, -1)
        return make_bitmaps(wave.reshape(1, -1), config.waves)

    def addresses(places: Int32[Array, "P n"]) -> Array:
        return ((jnp.arange(devices)[:, None] << PLACE_BITS) + places).reshape(-1)

    leaving = waves(schedule.send_slots)
    arriving = waves(jnp.where(schedule.slots >= 0, schedule.slots, num_slots).min(axis=0))
    manifest = Manifest(
        tokens=jnp.stack([start, end]),
        send_bitmaps=leaving.reshape(-1),
        send_counts=count_members(leaving),
        send_addresses=addresses(schedule.send_places - inboxes),
        arrive_counts=count_members(arriving),
        inbox_places=(schedule.inbox_places - inboxes[me]).reshape(-1),
        home_addresses=addresses(schedule.home_places - returns),
        return_starts=(schedule.return_starts - returns)[me],
    )
    slots, gates = (a.reshape(top_k, -1) for a in (jnp.where(now, schedule.slots, NOT_HERE), schedule.gates))
    return fused.Round(manifest, make_worklist(slots, gates, num_slots, plan.spec.experts, config.tiles.rows))


def _starts(sizes: Int32[Array, "P n"]) -> Int32[Array, "P n+1"]:
    return jnp.pad(jnp.cumsum(sizes, axis=1), ((0, 0), (1, 0)))


def _since(starts: Int32[Array, "P n+1"], token: Array) -> Int32[Array, "P 1"]:
    return lax.dynamic_slice_in_dim(starts, token, 1, axis=1)
