"""The loop over tiles that both kernels run. A tile is rows of one expert, and nothing between them leaves VMEM.

              ┌──────────────────────────── tile t ────────────────────────────┐
    compute    flatten │ gate, up, activation │           │ down │ gate and sum │
    rows in                                    sums of t,  ░░░░░░
                                               rows of t+1 ░░░░░░░░░░░░░░░░░░░░░
    rows out   ░░░░░░░░░░ sums of t-1 ░░░░░░░░                                  ░░░
    weights    ░░░░░░░░░░░░░░░ two rings, running ahead into later tiles ░░░░░░░░░░

A row with several experts here meets them in the order of their slots. Each adds to the row's running sum in
float32, and the sum is kept in the rows' dtype in between, so that no buffer grows with top-k or with skew.

No weight is rounded. A scale multiplies its channel's or block's product. FP4 is decoded to bfloat16 with integer
operations. int4 in blocks of up to 64 with 16-bit scales is scaled first, exactly, as two bfloat16 parts. Zero points
come off the codes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from moe_cluster.kernels.activations import activate
from moe_cluster.kernels.contract import ExpertWeights, Projection
from moe_cluster.kernels.tpu.matrices import Product
from moe_cluster.kernels.tpu.rows import fold_in_vmem, unfold_in_vmem
from moe_cluster.kernels.tpu.stream import Matrices, Ring, Stream
from moe_cluster.kernels.tpu.tiles import MIN_ROWS, Tiles
from moe_cluster.kernels.tpu.worklist import Cursor, Ref, Worklist, walk
from moe_cluster.planning.traffic import LANES
from moe_cluster.spec import Activation, ExpertSpec


class RowTransfers(Protocol):
    """Where the pipeline's rows come from and go to. Rows are folded, and named by their index in the worklist."""

    @property
    def row(self) -> jax.ShapeDtypeStruct: ...

    def open(self) -> None:
        """Called once, when the first weights are already on their way."""

    def await_slot(self, slot: Array) -> None:
        """Returns once the rows of this slot can be read. Slots come in ascending order."""

    def source(self, row: Array) -> Ref: ...

    def running_sum(self, row: Array) -> Ref: ...

    def deliver(self, row: Array, total: Ref, semaphore: Ref) -> None:
        """Starts the DMA of a finished row. `semaphore` counts it once `total` may be overwritten."""


class Semaphores(NamedTuple):
    listed: Ref
    gathered: Ref
    resumed: Ref
    kept: Ref
    delivered: Ref


class Scratch(NamedTuple):
    bitmap: Ref  # SMEM: of the next tile's group
    group_gates: Ref  # SMEM: likewise
    members: Ref  # SMEM [2 * tile]: this tile's rows, and the next's
    gates: Ref  # [2 * tile, 128]: their gates, in every lane
    arriving: Ref  # [tile, S, 128]
    x: Ref  # [tile, H]
    activations: Ref  # [tile, width]
    y: Ref  # [tile, H], float32
    leaving: Ref  # [tile, S, 128]: running sums come in here, and go out again
    inner: Ring
    outer: Ring
    semaphores: Semaphores


class Tile(NamedTuple):
    number: Array
    group: Array
    size: Array
    offset: Array  # in the scratch that holds two tiles


class Stores(NamedTuple):
    """A tile's rows that are still leaving VMEM."""

    kept: Array
    delivered: Array


class Recipe(NamedTuple):
    """What is static in the loop."""

    spec: ExpertSpec
    tiles: Tiles
    multiply: Product


def run_experts(work: Worklist, weights: ExpertWeights[Ref], transfers: RowTransfers, recipe: Recipe) -> None:
    """Delivers each listed row's gated sum. Its VMEM is free again, and no DMA is left, when this returns."""
    tiles = recipe.tiles
    rows, dtype, folded = tiles.rows, transfers.row.dtype, transfers.row.shape
    shapes = Scratch(
        bitmap=pltpu.SMEM(work.bitmaps.shape[1:], jnp.int32),
        group_gates=pltpu.SMEM(work.gates.shape[1:], jnp.float32),
        members=pltpu.SMEM((2 * rows,), jnp.int32),
        gates=pltpu.VMEM((2 * rows, LANES), jnp.float32),
        arriving=pltpu.VMEM((rows, *folded), dtype),
        x=pltpu.VMEM((rows, tiles.outer.columns), dtype),
        activations=pltpu.VMEM((rows, tiles.inner.columns), dtype),
        y=pltpu.VMEM((rows, tiles.outer.columns), jnp.float32),
        leaving=pltpu.VMEM((rows, *folded), dtype),
        inner=Ring.shapes(weights.inward, tiles.inner),
        outer=Ring.shapes((weights.down,), tiles.outer),
        semaphores=Semaphores(*[pltpu.SemaphoreType.DMA] * len(Semaphores._fields)),
    )
    pl.run_scoped(lambda scratch: _Pipeline(work, transfers, *recipe, scratch).run(weights), shapes)


@dataclass(frozen=True)
class _Pipeline:
    work: Worklist
    transfers: RowTransfers
    spec: ExpertSpec
    tiles: Tiles
    multiply: Product
    scratch: Scratch

    def run(self, weights: ExpertWeights[Ref]) -> None:
        scratch, count = self.scratch, self.work.tile_count[0]
        inner = Stream(weights.inward, scratch.inner, self.tiles.inner, self.work, count)
        outer = Stream((weights.down,), scratch.outer, self.tiles.outer, self.work, count)

        def run_tile(index: Array, state: tuple[Cursor, Stores]) -> tuple[Cursor, Stores]:
            tile, following, (cursor, stores) = self.tile(index), self.tile(index + 1), state
            self.request_list(following)
            self.flatten(tile)
            inner.for_each_block(index, lambda blocks, columns: self.gate_and_up(tile, blocks, columns))
            self.await_stores(stores)  # one of them may be a sum that this tile goes on with
            resumed = self.fetch_sums(tile)
            same_group = following.group == tile.group
            cursor = jax.tree.map(lambda kept, new: jnp.where(same_group, kept, new), cursor, Cursor.start())
            cursor = self.gather(following, cursor)
            outer.for_each_block(index, lambda blocks, columns: self.down(tile, blocks, columns))
            await_rows(scratch.leaving, resumed, scratch.semaphores.resumed)
            self.add_to_sums(tile)
            return cursor, self.store(tile)

        first = self.tile(jnp.int32(0))
        self.request_list(first)
        inner.prime()
        outer.prime()
        self.transfers.open()
        state = self.gather(first, Cursor.start()), Stores(jnp.int32(0), jnp.int32(0))
        self.await_stores(lax.fori_loop(0, count, run_tile, state)[1])

    def tile(self, index: Array) -> Tile:
        return Tile(index, self.work.tile_groups[index], self.work.tile_sizes[index], (index & 1) * self.tiles.rows)

    def list_copies(self, tile: Tile) -> list[Any]:
        pairs = (self.work.bitmaps, self.scratch.bitmap), (self.work.gates, self.scratch.group_gates)
        return [pltpu.make_async_copy(table.at[tile.group], to, self.scratch.semaphores.listed) for table, to in pairs]

    def request_list(self, tile: Tile) -> None:
        for copy in self.list_copies(tile):
            copy.start()

    def gather(self, tile: Tile, cursor: Cursor) -> Cursor:
        scratch, rows = self.scratch, self.work.spans.shape[0]

        def fetch(n: Array, row: Array) -> None:
            pltpu.make_async_copy(
                self.transfers.source(row), scratch.arriving.at[n], scratch.semaphores.gathered
            ).start()
            scratch.members[tile.offset + n] = row
            gate = scratch.group_gates[row >> LANES.bit_length() - 1, row & LANES - 1]
            scratch.gates[pl.ds(tile.offset + n, 1), :] = jnp.full((1, LANES), gate)

        for copy in self.list_copies(tile):
            copy.wait()
        self.transfers.await_slot(self.work.tile_slots[tile.number])
        return walk(lambda word: scratch.bitmap[0, word], rows, cursor, tile.size, fetch)

    def flatten(self, tile: Tile) -> None:
        scratch = self.scratch
        await_rows(scratch.arriving, tile.size, scratch.semaphores.gathered)

        @_for_each_run(tile, MIN_ROWS)
        def _(rows: Any) -> None:
            scratch.x[rows, :] = unfold_in_vmem(scratch.arriving[rows], scratch.x.shape[1])

    def gate_and_up(self, tile: Tile, blocks: Matrices, columns: Any) -> None:
        formats, multiply = self.spec.formats, self.multiply

        @_for_each_run(tile, self.tiles.step_rows)
        def _(rows: Any) -> None:
            x, inward = self.scratch.x[rows, :], _load(blocks)
            gate, up = inward[0], inward[-1]
            if not self.spec.gated:
                products = [multiply(x, up, formats.up)]
            elif formats.gate == formats.up:  # as one product, which fills the MXU even if a block is 128 wide
                both = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), gate, up)
                products = jnp.split(multiply(x, both, formats.gate), 2, axis=1)
            else:
                products = [multiply(x, gate, formats.gate), multiply(x, up, formats.up)]
            if self.spec.gates_on == "input":
                products = [product * self.gates(tile, rows, columns.size) for product in products]
            products = [_biased(product, block) for product, block in zip(products, inward, strict=True)]
            activations = _activate(products[0], products[1] if self.spec.gated else 1.0, self.spec.activation)
            self.scratch.activations[rows, columns] = activations.astype(x.dtype)

    def down(self, tile: Tile, blocks: Matrices, columns: Any) -> None:
        @_for_each_run(tile, self.tiles.step_rows)
        def _(rows: Any) -> None:
            (down,) = _load(blocks)
            product = self.multiply(self.scratch.activations[rows, :], down, self.spec.formats.down)
            self.scratch.y[rows, columns] = _biased(product, down)

    def fetch_sums(self, tile: Tile) -> Array:
        """Starts each row from zero, or from where an earlier expert left it. Returns how many of the latter."""
        scratch = self.scratch

        def fetch(n: Array, resumed: Array) -> Array:
            row = scratch.members[tile.offset + n]
            begun = self.work.spans[row] >> 16 != tile.group

            def resume() -> None:
                pltpu.make_async_copy(self.transfers.running_sum(row), scratch.leaving.at[n], semaphore).start()

            def begin() -> None:
                scratch.leaving[n] = jnp.zeros(self.transfers.row.shape, self.transfers.row.dtype)

            lax.cond(begun, resume, begin)
            return resumed + begun.astype(jnp.int32)

        semaphore = scratch.semaphores.resumed
        return lax.fori_loop(0, tile.size, fetch, jnp.int32(0))

    def add_to_sums(self, tile: Tile) -> None:
        scratch = self.scratch

        @_for_each_run(tile, MIN_ROWS)
        def _(rows: Any) -> None:
            y = scratch.y[rows, :]
            if self.spec.gates_on == "output":
                y = y * self.gates(tile, rows, y.shape[1])
            sums = unfold_in_vmem(scratch.leaving[rows], y.shape[1])
            scratch.leaving[rows] = fold_in_vmem((sums.astype(jnp.float32) + y).astype(sums.dtype))

    def store(self, tile: Tile) -> Stores:
        scratch, semaphores = self.scratch, self.scratch.semaphores

        def store_row(n: Array, delivered: Array) -> Array:
            row, total = scratch.members[tile.offset + n], scratch.leaving.at[n]
            finished = self.work.spans[row] & 0xFFFF == tile.group
            lax.cond(
                finished,
                lambda: self.transfers.deliver(row, total, semaphores.delivered),
                lambda: pltpu.make_async_copy(total, self.transfers.running_sum(row), semaphores.kept).start(),
            )
            return delivered + finished.astype(jnp.int32)

        delivered = lax.fori_loop(0, tile.size, store_row, jnp.int32(0))
        return Stores(tile.size - delivered, delivered)

    def await_stores(self, stores: Stores) -> None:
        await_rows(self.scratch.leaving, stores.kept, self.scratch.semaphores.kept)
        await_rows(self.scratch.leaving, stores.delivered, self.scratch.semaphores.delivered)

    def gates(self, tile: Tile, rows: Any, columns: int) -> Array:
        gates = self.scratch.gates[pl.ds(pl.multiple_of(tile.offset + rows.start, MIN_ROWS), rows.size), :]
        return jnp.tile(gates, (1, columns // LANES))


def _for_each_run(tile: Tile, length: int) -> Callable[[Callable[[Any], None]], None]:
    """Over the runs that hold any of the tile's rows. The last ends in stale rows, whose results go nowhere."""

    def loop(body: Callable[[Any], None]) -> None:
        runs = lax.div(tile.size + length - 1, length)
        pl.loop(0, runs)(lambda run: body(pl.ds(pl.multiple_of(run * length, length), length)))

    return loop


def _load(blocks: Matrices) -> tuple[Projection[Array], ...]:
    return jax.tree.map(lambda ref: ref[...], blocks)


def _biased(product: Array, block: Projection[Array]) -> Array:
    return product if block.bias is None else product + block.bias


def _activate(gate: Array, up: Array | float, activation: Activation) -> Array:
    if activation.name == "gelu":  # JAX's own uses erfc, which Pallas lacks on TPU
        return 0.5 * gate * (1 + lax.erf(gate * 0.5**0.5)) * up
    return activate(gate, up, activation)


def await_rows(like: Ref, count: Array, semaphore: Ref) -> None:
    """Waits for `count` rows at once, however many DMAs carry them: a DMA semaphore counts bytes.

    `like` only lends its shape, and must have that many rows.
    """

    @pl.when(count > 0)
    def _() -> None:
        rows = like.at[pl.ds(0, count)]
        pltpu.make_async_copy(rows, rows, semaphore).wait()
