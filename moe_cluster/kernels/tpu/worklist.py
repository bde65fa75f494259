"""Which rows each expert gets, without a sort: XLA builds a bitmap for each, and the kernel walks its set bits.

A sort of all token-expert pairs takes tens of seconds to compile, and under expert parallelism most of what it
sorts belongs to other devices.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int32, Shaped

from moe_cluster.formats import round_up
from moe_cluster.planning.traffic import LANES
from moe_cluster.spec import ExpertSpec

Ref = Any  # an array outside a kernel, and a reference to it inside

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
_WORD = 32


class Worklist(NamedTuple):
    """A group is the rows of one slot, each at most once. A tile is as much of a group as VMEM holds."""

    bitmaps: Ref  # [groups, 1, words], in HBM; a group's goes to SMEM when its turn comes
    gates: Ref  # [groups, rows / 128, 128], likewise
    spans: Ref  # [rows]: each row's first group << 16 | its last group
    tile_count: Ref  # [1]
    tile_groups: Ref  # [tiles]; this and the next two end with an empty tile
    tile_slots: Ref
    tile_sizes: Ref

    @classmethod
    def memory(cls) -> "Worklist":
        return cls(IN_HBM, IN_HBM, IN_SMEM, IN_SMEM, IN_SMEM, IN_SMEM, IN_SMEM)


def make_worklist(
    slots: Int32[Array, "K rows"], gates: Float32[Array, "K rows"], num_slots: int, spec: ExpertSpec, tile_rows: int
) -> Worklist:
    top_k, rows = slots.shape
    # A row may name a slot twice. Gates on the output simply add up; on the input, each naming needs its own group.
    groups, per_slot = slots, 1
    if spec.gates_on == "input":
        earlier = jnp.tri(top_k, k=-1, dtype=bool)[:, :, None]
        groups, per_slot = slots * top_k + (earlier & (slots[:, None] == slots)).sum(axis=1), top_k
    num_groups, used = num_slots * per_slot, (slots >= 0) & (slots < num_slots)
    bitmaps = make_bitmaps(groups, num_groups)
    bitmaps = jnp.pad(bitmaps, ((0, 0), (0, -bitmaps.shape[1] % LANES)))
    named, their_gates = _in_runs(groups, LANES, -1), _in_runs(gates, LANES, 0)
    group = jnp.arange(num_groups)[:, None, None]
    group_gates = reduce(jnp.add, (jnp.where(named[k] == group, their_gates[k], 0) for k in range(top_k)))
    spans = jnp.where(used, groups, num_groups).min(axis=0) << 16 | jnp.where(used, groups, 0).max(axis=0)

    most_tiles = min(num_groups, rows * top_k) + rows * top_k // tile_rows
    count, tile_groups, sizes = _cut_into_tiles(count_members(bitmaps), tile_rows, most_tiles + 1)
    return Worklist(bitmaps[:, None], group_gates, spans, count[None], tile_groups, tile_groups // per_slot, sizes)


def _cut_into_tiles(sizes: Int32[Array, " groups"], tile_rows: int, length: int) -> tuple[Array, Array, Array]:
    tiles, group = -(-sizes // tile_rows), jnp.arange(len(sizes))
    place = jnp.arange(length)[:, None] - jnp.where(group[:, None] < group, tiles[:, None], 0).sum(axis=0)
    within = (place >= 0) & (place < tiles)
    tile_sizes = jnp.where(within, jnp.minimum(sizes - place * tile_rows, tile_rows), 0).sum(axis=1)
    return tiles.sum(), jnp.where(within, group, 0).sum(axis=1), tile_sizes


def bitmap_words(rows: int) -> int:
    return round_up(rows, _WORD) // _WORD


def make_bitmaps(named: Int32[Array, "K rows"], sets: int) -> Int32[Array, "sets words"]:
    """The rows that name each set. Bit `b` of word `w`, from the top, is row `b * words + w`: no lane has to move."""
    runs = _in_runs(named, bitmap_words(named.shape[1]), -1)
    member = reduce(jnp.logical_or, (choice[:, None] == jnp.arange(sets)[:, None] for choice in runs))
    bits = 1 << (_WORD - 1 - jnp.arange(runs.shape[1]))
    return jnp.where(member, bits[:, None, None], 0).sum(axis=0, dtype=jnp.int32)


def count_members(bitmaps: Int32[Array, "sets words"]) -> Int32[Array, " sets"]:
    return lax.population_count(bitmaps).sum(axis=1)


def _in_runs(values: Shaped[Array, "K rows"], length: int, fill: int) -> Shaped[Array, "K runs length"]:
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % length)), constant_values=fill)
    return padded.reshape(len(values), -1, length)


class Cursor(NamedTuple):
    """A place in a bitmap: a word, and those of its bits that are still to be visited."""

    word: Array
    bits: Array

    @classmethod
    def start(cls) -> "Cursor":
        return cls(jnp.int32(-1), jnp.int32(0))


def walk(
    read_word: Callable[[Array], Array], rows: int, cursor: Cursor, count: Array, visit: Callable[[Array, Array], None]
) -> Cursor:
    """Calls `visit(n, row)` for the next `count` members of a bitmap over `rows`, which must have that many."""

    def visit_next(n: Array, cursor: Cursor) -> Cursor:
        word, bits = lax.while_loop(lambda c: c.bits == 0, lambda c: Cursor(c.word + 1, read_word(c.word + 1)), cursor)
        bit = lax.clz(bits)
        visit(n, bit * bitmap_words(rows) + word)
        return Cursor(word, bits ^ (1 << (_WORD - 1 - bit)))

    return lax.fori_loop(0, count, visit_next, cursor)
