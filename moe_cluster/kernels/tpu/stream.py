"""Weights on their way from HBM: a ring of blocks in VMEM, filled ahead of the products and across experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from moe_cluster.kernels.contract import Projection
from moe_cluster.kernels.tpu.tiles import Blocks
from moe_cluster.kernels.tpu.worklist import Ref, Worklist
from moe_cluster.planning.traffic import LANES

Matrices = tuple[Projection[Ref], ...]


class Ring(NamedTuple):
    blocks: Matrices  # leaves are [depth, in, width]
    arrived: Ref  # [depth] semaphores

    @classmethod
    def shapes(cls, matrices: Matrices, blocks: Blocks) -> "Ring":
        def ring(leaf: Ref) -> Any:
            return pltpu.VMEM((blocks.depth, leaf.shape[1], blocks.width), leaf.dtype)

        return cls(jax.tree.map(ring, matrices), pltpu.SemaphoreType.DMA((blocks.depth,)))


@dataclass(frozen=True)
class Stream:
    """Step `n` of the stream is block `n % count` of tile `n // count`, so it never asks for an idle expert."""

    matrices: Matrices  # in HBM; leaves are [slots, in, out]
    ring: Ring
    blocks: Blocks
    work: Worklist
    tiles: Array  # how many there are

    def prime(self) -> None:
        pl.loop(0, self.blocks.depth - 1)(self._request)

    def for_each_block(self, tile: Array, use: Callable[[Matrices, Any], None]) -> None:
        """Calls `use(blocks, columns)` as each of a tile's blocks arrives."""

        @pl.loop(0, self.blocks.count)
        def _(block: Array) -> None:
            step = tile * self.blocks.count + block
            self._request(step + self.blocks.depth - 1)  # into the place of the block that was just used
            arrived, semaphore = self._place(step)
            for leaf in jax.tree.leaves(arrived):
                pltpu.make_async_copy(leaf, leaf, semaphore).wait()
            use(arrived, self._columns(block))

    def _request(self, step: Array) -> None:
        tile, block = lax.div(step, self.blocks.count), lax.rem(step, self.blocks.count)

        @pl.when(tile < self.tiles)
        def _() -> None:
            slot, (targets, semaphore) = self.work.tile_slots[tile], self._place(step)
            for source, target in zip(jax.tree.leaves(self.matrices), jax.tree.leaves(targets), strict=True):
                # The other DMA queue, so that rows never wait behind megabytes of weights.
                pltpu.make_async_copy(source.at[slot, :, self._columns(block)], target, semaphore).start(priority=1)

    def _place(self, step: Array) -> tuple[Matrices, Ref]:
        place = lax.rem(step, self.blocks.depth)
        return jax.tree.map(lambda leaf: leaf.at[place], self.ring.blocks), self.ring.arrived.at[place]

    def _columns(self, block: Array) -> Any:
        width = self.blocks.width
        if self.blocks.count == 1:
            return pl.ds(0, width)
        return pl.ds(pl.multiple_of(jnp.minimum(block * width, self.blocks.columns - width), LANES), width)
