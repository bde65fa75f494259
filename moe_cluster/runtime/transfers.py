"""Moves a step's rows to this host's devices with one copy, and its answers back with none.

JAX's public ways take up to fifteen times as long as the private ones here, and all of it under the GIL.
"""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla

from moe_cluster.errors import require_private_names
from moe_cluster.formats import round_up
from moe_cluster.runtime.programs import StepProgram
from moe_cluster.runtime.sharding import Sharding
from moe_cluster.transport.buffers import BufferPool
from moe_cluster.transport.workers import Workers
from moe_cluster.wire.steps import Shards

_JAX = "a JAX that moe-cluster's `local` extra allows"
_HELPED_BYTES = 512 << 10  # in a shard. Fewer are copied sooner than another thread wakes.
_IDLE_BYTES = 256 << 20
_ALIGNMENT = 64  # bytes. A CPU device copies a shard that is not aligned so.

_abstract = lru_cache(maxsize=1024)(jax.core.ShapedArray)

require_private_names(pxla, "batched_device_put", library=_JAX)
require_private_names(
    ArrayImpl, "_copy_single_device_array_to_host_async", "_single_device_array_to_np_array_did_copy", library=_JAX
)


class Transfers:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._is_lone = sharding.shape.devices == 1
        self._places = [sharding.role.needs.index(shard) for shard in sharding.held]  # of each device's shard
        self._buffers = BufferPool(_IDLE_BYTES)  # JAX holds a buffer until its device has read it.
        self._helpers = Workers("moe-gather", len(sharding.role.needs))

    def gather(self, program: StepProgram, shards: Shards) -> tuple[Any, dict[int, int]]:
        """Returns the packed x, and the count of real rows in each shard that has any.

        Padding is whatever the buffer held before.
        """
        packing, needs = program.x, self._sharding.role.needs
        (rows, width), itemsize = packing.shape, packing.dtype.itemsize
        stride = round_up(rows * width * itemsize, _ALIGNMENT)
        memory = self._buffers.take(len(needs) * stride)
        packed = np.ndarray((len(needs), rows, width), packing.bits, memory, 0, (stride, width * itemsize, itemsize))
        x = packed[:, packing.table_rows :].view(packing.dtype)
        counts, copies = {}, []
        for place, shard in enumerate(needs):
            table, count = memory[place * stride :], 0
            if pieces := shards.get(shard):
                x_pieces, *columns = zip(*pieces, strict=True)
                count = sum(map(len, x_pieces))
                for start, column in zip(program.columns, columns, strict=True):
                    words = b"".join(column)
                    table[4 * start : 4 * start + len(words)] = words
            table[:4] = count.to_bytes(4, "little")
            if count:
                counts[shard] = count
                copies.append(partial(np.concatenate, x_pieces, out=x[place, :count]))
        if max(counts.values(), default=0) * width * itemsize < _HELPED_BYTES:
            for copy in copies:
                copy()
        else:
            self._helpers.run_all(copies)
        return self._put(packed), counts

    def start_fetch(self, array: Any, shards: Iterable[int]) -> dict[int, Any]:
        """Of the shards that this host answers for. Each device copies its own as soon as it has computed it."""
        pieces, answering = array._arrays, self._sharding.answering
        wanted = {shard: pieces[answering[shard]] for shard in shards if shard in answering}
        for piece in wanted.values():
            piece._copy_single_device_array_to_host_async()
        return wanted

    def _put(self, by_shard: np.ndarray) -> Any:
        if self._is_lone:  # The program's own transfer is the quickest.
            return by_shard[0]
        sharding = self._sharding
        whole = _abstract((by_shard.shape[1] * sharding.role.shards, *by_shard.shape[2:]), by_shard.dtype)
        by_device = [by_shard[place] for place in self._places]
        return pxla.batched_device_put(whole, sharding.tokens, by_device, sharding.devices)


def fetched(piece: Any) -> np.ndarray:
    """Waits for one of `start_fetch`'s pieces."""
    return piece._single_device_array_to_np_array_did_copy()[0]
