"""`jax.lax.ragged_all_to_all`, and a stand-in with the same meaning for XLA's CPU backend, which lacks it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Shaped


def emulated_ragged_all_to_all(
    operand: Shaped[Array, "N ..."],
    output: Shaped[Array, "M ..."],
    input_offsets: Int32[Array, " slices"],
    send_sizes: Int32[Array, " slices"],
    output_offsets: Int32[Array, " slices"],
    recv_sizes: Int32[Array, " slices"],
    *,
    axis_name: tuple[str, ...],
    longest_slice: int | None = None,
) -> Shaped[Array, "M ..."]:
    """One dense all-to-all of slices padded to `longest_slice`, a bound that only saves traffic.

    Rows of `output` that no slice covers keep their values.
    """
    slices, longest = len(send_sizes), longest_slice or min(len(operand), len(output))
    position = jnp.arange(longest)
    # As integers of the same size: the CPU's collectives would widen bfloat16, and the offsets must ride along.
    bits = jnp.dtype(f"uint{8 * operand.dtype.itemsize}")
    picked = jnp.where(position < send_sizes[:, None], input_offsets[:, None] + position, len(operand))
    rows = lax.bitcast_convert_type(operand, bits).at[picked].get(mode="fill", fill_value=0).reshape(slices, -1)
    offsets = lax.bitcast_convert_type(output_offsets.astype(jnp.int32), bits)
    parcel = jnp.concatenate([rows, offsets.reshape(slices, -1)], axis=1)

    parcel = lax.all_to_all(parcel, axis_name, 0, 0, tiled=True)

    starts = lax.bitcast_convert_type(parcel[:, rows.shape[1] :].reshape(offsets.shape), jnp.int32)
    targets = jnp.where(position < recv_sizes[:, None], starts[:, None] + position, len(output))
    rows = parcel[:, : rows.shape[1]].reshape(slices, longest, *operand.shape[1:])
    written = lax.bitcast_convert_type(output, bits).at[targets].set(rows, mode="drop")
    return lax.bitcast_convert_type(written, output.dtype)
