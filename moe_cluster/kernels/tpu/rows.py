"""Rows as DMAs move them. `[rows, H]` cannot be cut between any two rows, but `[rows, H / 128, 128]` can.

Every platform imports this module, so it must not import Pallas.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_cluster.planning.traffic import LANES, padded_hidden


def fold(x: Float[Array, "rows H"]) -> Float[Array, "rows S 128"]:
    rows, hidden = x.shape
    return jnp.pad(x, ((0, 0), (0, padded_hidden(hidden) - hidden))).reshape(rows, -1, LANES)


def unfold(x: Float[Array, "rows S 128"], hidden: int) -> Float[Array, "rows H"]:
    return x.reshape(len(x), -1)[:, :hidden]


def unfold_in_vmem(x: Float[Array, "rows S 128"], hidden: int) -> Float[Array, "rows H"]:
    """As fast as a reshape, which the libtpu of JAX 0.10 cannot compile beside a load at a run-time offset."""
    return jnp.concatenate(jnp.unstack(x.swapaxes(0, 1))[: hidden // LANES], axis=1)


def fold_in_vmem(x: Float[Array, "rows H"]) -> Float[Array, "rows S 128"]:
    columns = jnp.split(x, x.shape[1] // LANES, axis=1)
    padding = [jnp.zeros_like(columns[0])] * (padded_hidden(x.shape[1]) // LANES - len(columns))
    return jnp.stack(columns + padding).swapaxes(0, 1)
