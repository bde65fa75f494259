"""How a token shard crosses between host and device: as one array, since each transfer costs more than its bytes do.

The array's first rows hold a table of int32, and the others are the shard's own. All are unsigned integers, so that
nothing on the way takes a table's bits for floats.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_cluster.arrays import FP8, SCALE_BYTES
from moe_cluster.layer import fp8


@dataclass(frozen=True)
class Packing:
    words: int  # in the table
    rows: int
    hidden: int
    dtype: np.dtype  # of the rows

    @cached_property
    def bits(self) -> np.dtype:
        return np.dtype(f"u{self.dtype.itemsize}")

    @cached_property
    def width(self) -> int:
        return self.hidden + SCALE_BYTES if self.dtype == FP8 else self.hidden

    @cached_property
    def table_rows(self) -> int:
        return -(-4 * self.words // (self.width * self.dtype.itemsize))

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.table_rows + self.rows, self.width

    @cached_property
    def _shifts(self) -> np.ndarray:
        """Of a word's parts. XLA merges two bitcasts that change the size into one that it then refuses."""
        return np.arange(0, 32, 8 * self.dtype.itemsize, dtype=np.uint32)

    def with_dtype(self, dtype: np.dtype) -> "Packing":
        return replace(self, dtype=dtype)

    def unpack(self, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """On a device: the table and the rows. FP8 rows are widened."""
        head, rows = packed[: self.table_rows], packed[self.table_rows :]
        parts = head.ravel()[: self.words * len(self._shifts)].reshape(self.words, -1).astype(jnp.uint32)
        table = lax.bitcast_convert_type((parts << self._shifts).sum(axis=1, dtype=jnp.uint32), jnp.int32)
        return table, fp8.from_wire(rows) if self.dtype == FP8 else lax.bitcast_convert_type(rows, self.dtype)

    def pack(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        """On a device. The rows may have any float dtype."""
        head = (lax.bitcast_convert_type(table, jnp.uint32)[:, None] >> self._shifts).astype(self.bits).ravel()
        head = jnp.pad(head, (0, self.table_rows * self.width - len(head))).reshape(self.table_rows, self.width)
        bits = fp8.to_wire(rows) if self.dtype == FP8 else lax.bitcast_convert_type(rows.astype(self.dtype), self.bits)
        return jnp.concatenate([head, bits])
