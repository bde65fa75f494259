"""Rows as DMAs move them. `[rows, H]` cannot be cut between any two rows, but `[rows, H / 128, 128]` can."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from moe_cluster.kernels.tpu.worklist import Ref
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


def await_rows(like: Ref, count: Array, semaphore: Ref) -> None:
    """Waits for `count` rows at once, however many DMAs carry them: a DMA semaphore counts bytes.

    `like` only lends its shape, and must have that many rows.
    """

    @pl.when(count > 0)
    def _() -> None:
        rows = like.at[pl.ds(0, count)]
        pltpu.make_async_copy(rows, rows, semaphore).wait()
