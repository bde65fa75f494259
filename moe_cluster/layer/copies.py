"""Spreads a shard's tokens over the copies of their experts, so as to even out the devices in this very step.

Each shard decides alone, from its own counts, so this adds no collective; and equal steps are spread alike.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from moe_cluster.kernels.contract import NOT_HERE
from moe_cluster.planning.shares import ROUNDS, Copies
from moe_cluster.planning.slots import EMPTY

_GOLDEN = 0.618034  # its multiples stay evenly apart, modulo 1


def spread(
    ids: Int32[Array, "t K"],
    placement: Int32[Array, "devices held"],
    first_slots: Int32[Array, " E"],
    shard: Int32[Array, ""],
) -> Int32[Array, "t K"]:
    """A slot for each expert id; an id of -1 gets none. An expert's copies take consecutive runs of its tokens."""
    devices, held = placement.shape
    slots, experts = _copies(placement.reshape(-1), first_slots)
    matches = (ids[:, :, None] == experts) & (experts != EMPTY)
    wants = matches.any(axis=1).astype(jnp.int32)
    only_slots = jnp.where((ids < 0) | matches.any(axis=2), NOT_HERE, first_slots[jnp.maximum(ids, 0)])
    copies = Copies(
        counts=wants.sum(axis=0).astype(jnp.float32),
        siblings=experts[:, None] == experts,
        on_device=slots // held == jnp.arange(devices)[:, None],
        other_load=(only_slots.reshape(-1, 1) // held == jnp.arange(devices)).sum(axis=0).astype(jnp.float32),
    )
    shares = copies.even_shares().astype(jnp.float32)
    shares = lax.fori_loop(0, ROUNDS, lambda _, last: copies.better_shares(last), shares)
    before = jnp.where(copies.siblings & (slots < slots[:, None]), shares, 0).sum(axis=1)
    # Shards round differently, or all those with a single token would send it to the same copy.
    starts = jnp.floor(before * copies.counts + (0.5 + _GOLDEN * shard) % 1)
    reached = jnp.cumsum(wants, axis=0) > starts
    return jnp.maximum(only_slots, jnp.where(matches & reached[:, None], slots, NOT_HERE).max(axis=2))


def _copies(placement: Int32[Array, " slots"], first_slots: Int32[Array, " E"]) -> tuple[Array, Array]:
    """The slots whose expert is in another too, and those experts. Entries that are left over are `EMPTY`."""
    slots, spare = jnp.arange(len(placement), dtype=jnp.int32), len(placement) - len(first_slots)
    if 2 * spare >= len(placement):
        return slots, placement
    is_later = (placement != EMPTY) & (first_slots[jnp.maximum(placement, 0)] != slots)
    _, copied = _chosen(is_later, placement, spare)
    return _chosen((placement != EMPTY) & (placement[:, None] == copied).any(axis=1), placement, 2 * spare)


def _chosen(is_chosen: Array, placement: Array, most: int) -> tuple[Array, Array]:
    found, slots = lax.top_k(is_chosen.astype(jnp.float32), most)
    return slots, jnp.where(found > 0, placement[slots], EMPTY)
