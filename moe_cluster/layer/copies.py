"""Spreads a shard's tokens over the copies of their experts, so as to even out the devices in this very step.

Each shard decides alone, from its own counts, so this adds no collective; and equal steps are spread alike.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from moe_cluster.kernels.contract import NOT_HERE
from moe_cluster.planning.shares import ROUNDS, better_shares, even_shares
from moe_cluster.planning.slots import EMPTY

_GOLDEN = 0.618034  # its multiples stay evenly apart, modulo 1


def spread(
    ids: Int32[Array, "t K"], placement: Int32[Array, "devices held"], shard: Int32[Array, ""]
) -> Int32[Array, "t K"]:
    """A slot for each expert id; an id of -1 gets none. An expert's copies take consecutive runs of its tokens."""
    experts = placement.reshape(-1)
    slots = jnp.arange(len(experts))
    matches = (ids[:, :, None] == experts) & (experts != EMPTY)
    wants = matches.any(axis=1).astype(jnp.int32)
    counts, siblings = wants.sum(axis=0).astype(jnp.float32), experts[:, None] == experts
    shares = even_shares(siblings).astype(jnp.float32)
    shares = lax.fori_loop(0, ROUNDS, lambda _, last: better_shares(last, counts, siblings, len(placement)), shares)
    before = jnp.where(siblings & (slots < slots[:, None]), shares, 0).sum(axis=1)
    # Shards round differently, or all those with a single token would send it to the same copy.
    starts = jnp.floor(before * counts + (0.5 + _GOLDEN * shard) % 1)
    reached = jnp.cumsum(wants, axis=0) > starts
    return jnp.where(matches & reached[:, None], slots, NOT_HERE).max(axis=2)
