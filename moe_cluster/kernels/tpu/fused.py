"""Dispatch, experts and combine in one kernel, for one round of the exchange.

    barrier ▶ send waves 0, 1 ▶ experts of wave 0 ▶ experts of wave 1 ▶ … ▶ await returns ▶ sum each token's rows
                                  send wave 2         send wave 3
                                  finished rows go home from VMEM as each tile ends

A token goes to a device in the wave of the first slot that it needs there, by one DMA straight from the input.
Waves travel ahead of the experts that use them, and a device waits for nothing but its own rows: the barrier at
the start, which says that every inbox exists, is the only one. Every device sends all of its waves, each before
it waits for that wave, so no order of arrival can deadlock.

One all-gather shares the routes, from which every device derives the same layout. An inbox holds 1.125 times the
balanced load plus three standard deviations, and at least 1,024 rows; it lies in VMEM if it takes no more than a third
of that. A step that does not fit takes further rounds, each the longest run of tokens that does.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from moe_cluster.kernels.contract import ExpertWeights
from moe_cluster.kernels.tpu.grouped import PallasKernel
from moe_cluster.kernels.tpu.pipeline import Recipe, await_rows, run_experts
from moe_cluster.kernels.tpu.tiles import Tiles, choose_tiles
from moe_cluster.kernels.tpu.worklist import IN_HBM, IN_SMEM, Cursor, Ref, Worklist, bitmap_words, walk
from moe_cluster.planning.traffic import Buffers
from moe_cluster.spec import ExpertSpec

PLACE_BITS = 18  # an address is `device << PLACE_BITS | place`
_WAVES_AHEAD = 2
_MOST_WAVES = 16
_SUM_ROWS = 256  # read at once for the last sum
_INBOX_SHARE = 1 / 3  # of VMEM, at the most
_BARRIER_ID = 0


class Manifest(NamedTuple):
    """One round's traffic, in SMEM. There are P devices with n tokens each; `[P * n]` is by device, then token."""

    tokens: Ref  # [2]: the range of every device's tokens that this round covers
    send_bitmaps: Ref  # [waves * words]: which of [P * n] each of our waves holds
    send_counts: Ref  # [waves]
    send_addresses: Ref  # [P * n]: in each device's inbox, of each of our tokens
    arrive_counts: Ref  # [waves]
    inbox_places: Ref  # [P * n]: of each device's tokens here; the next place holds the running sum, if it needs one
    home_addresses: Ref  # [P * n]: in their own device's returns
    return_starts: Ref  # [n + 1]: of each of our tokens' rows in our returns


@dataclass(frozen=True)
class FusedConfig:
    """All that is static in a fused call."""

    spec: ExpertSpec
    kernel: PallasKernel
    axes: tuple[str, ...]
    devices: int
    slots_per_wave: int
    waves: int
    rows_per_token: int  # the most that come back
    buffers: Buffers  # `receive` rows of inbox, and `send` rows of returns
    inbox_in_vmem: bool
    tiles: Tiles


class Load(NamedTuple):
    """What a device expects in one step."""

    tokens: int  # its own
    top_k: int
    row: jax.ShapeDtypeStruct  # folded
    buffers: Buffers


def choose_config(
    axes: tuple[str, ...], load: Load, weights: ExpertWeights[Array], spec: ExpertSpec, kernel: PallasKernel
) -> FusedConfig:
    limits, devices, slots = kernel.chip_limits(), lax.axis_size(axes), len(weights.up.values)
    pairs, row_bytes = load.tokens * load.top_k, load.row.size * load.row.dtype.itemsize
    slots_per_wave = -(-slots // min(max(pairs // limits.wave_rows, 1), _MOST_WAVES))
    # Where it leaves the experts enough, an inbox in VMEM spares each row a trip through HBM.
    inbox_bytes = load.buffers.receive * row_bytes
    inbox_in_vmem = inbox_bytes <= _INBOX_SHARE * limits.vmem_bytes
    taken = inbox_bytes if inbox_in_vmem else 0
    limits = replace(limits, vmem_bytes=limits.vmem_bytes - taken)
    tiles = choose_tiles(weights, load.row.dtype, load.tokens * devices, pairs / slots, limits)
    waves, per_token = -(-slots // slots_per_wave), min(load.top_k, devices)
    return FusedConfig(
        spec, kernel, axes, devices, slots_per_wave, waves, per_token, load.buffers, inbox_in_vmem, tiles
    )


class Round(NamedTuple):
    manifest: Manifest
    work: Worklist


def run_round(
    tokens: Float[Array, "n S 128"], round: Round, weights: ExpertWeights[Array], config: FusedConfig
) -> Float[Array, "n S 128"]:
    """Replaces the round's tokens with their results, in place, and leaves the others."""

    def body(
        _same: Ref, round: Round, weights: ExpertWeights[Ref], tokens: Ref, returns: Ref, inbox: Ref, *state: Ref
    ) -> None:
        exchange = _Exchange(config, round.manifest, tokens, inbox, returns, *state)
        run_experts(
            round.work, weights, exchange, Recipe(config.spec, config.tiles, config.kernel.product(config.spec))
        )
        exchange.close()
        _sum_returns(returns, tokens, round.manifest, config.rows_per_token)

    # HBM scratch has to be an output. A kernel's outputs come before its scratch, so `inbox` is either.
    row, buffers = tokens.shape[1:], config.buffers
    in_hbm = [len(tokens), buffers.send] + [buffers.receive] * (not config.inbox_in_vmem)
    in_vmem = [pltpu.VMEM((buffers.receive, *row), tokens.dtype)] * config.inbox_in_vmem
    dma = pltpu.SemaphoreType.DMA
    tables = Round(jax.tree.map(lambda _: IN_SMEM, round.manifest), Worklist.memory())
    return pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct((rows, *row), tokens.dtype) for rows in in_hbm],
        in_specs=(IN_HBM, tables, jax.tree.map(lambda _: IN_HBM, weights)),
        out_specs=[pl.BlockSpec(memory_space=pltpu.HBM)] * len(in_hbm),
        scratch_shapes=[*in_vmem, pltpu.SMEM((1,), jnp.int32), dma(()), dma((config.waves,)), dma(())],
        input_output_aliases={0: 0},
        **config.kernel.call_options("moe_fused", _BARRIER_ID),
    )(tokens, round, weights)[0]


@dataclass(frozen=True)
class _Exchange:
    """The pipeline's transfers, with other devices behind them."""

    config: FusedConfig
    manifest: Manifest
    tokens: Ref
    inbox: Ref
    returns: Ref
    next_wave: Ref  # SMEM [1]: the first that has not been awaited
    sent: Ref
    arrived: Ref  # one semaphore for each wave
    returned: Ref

    def open(self) -> None:
        barrier = pltpu.get_barrier_semaphore()

        @pl.loop(0, self.config.devices)
        def _(device: Array) -> None:
            pl.semaphore_signal(barrier, device_id=self._peer(device))

        pl.semaphore_wait(barrier, self.config.devices)
        pl.loop(0, min(_WAVES_AHEAD, self.config.waves))(self._send)
        self.next_wave[0] = jnp.int32(0)

    def close(self) -> None:
        """Sends the waves that our own experts never came to, then waits until every row has left and come back."""
        self._await_waves(jnp.int32(self.config.waves))
        starts, tokens = self.manifest.return_starts, self.manifest.tokens
        await_rows(self.returns, starts[tokens[1]], self.sent)
        await_rows(self.returns, starts[tokens[1]], self.returned)

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.tokens.shape[1:], self.tokens.dtype)

    def await_slot(self, slot: Array) -> None:
        self._await_waves(lax.div(slot, self.config.slots_per_wave) + 1)

    def source(self, row: Array) -> Ref:
        return self.inbox.at[self.manifest.inbox_places[row]]

    def running_sum(self, row: Array) -> Ref:
        return self.inbox.at[self.manifest.inbox_places[row] + 1]

    def deliver(self, row: Array, total: Ref, semaphore: Ref) -> None:
        device, place = _split(self.manifest.home_addresses[row])
        to = self._peer(device)
        pltpu.make_async_remote_copy(total, self.returns.at[place], semaphore, self.returned, to).start()

    def _peer(self, device: Array) -> Any:
        """Along the mesh's other axes it is where we are."""
        return {self.config.axes: device}

    def _await_waves(self, end: Array) -> None:
        start = self.next_wave[0]
        self.next_wave[0] = jnp.maximum(start, end)

        @pl.loop(start, end)
        def _(wave: Array) -> None:
            if self.config.waves > _WAVES_AHEAD:
                pl.when(wave + _WAVES_AHEAD < self.config.waves)(lambda: self._send(wave + _WAVES_AHEAD))
            await_rows(self.inbox, self.manifest.arrive_counts[wave], self.arrived.at[wave])

    def _send(self, wave: Array) -> None:
        manifest, entries = self.manifest, self.manifest.send_addresses.shape[0]

        def send_row(_: Array, entry: Array) -> None:
            device, place = _split(manifest.send_addresses[entry])
            token, to = self.tokens.at[entry - device * self.tokens.shape[0]], self._peer(device)
            pltpu.make_async_remote_copy(token, self.inbox.at[place], self.sent, self.arrived.at[wave], to).start()

        first = wave * bitmap_words(entries)
        walk(
            lambda word: manifest.send_bitmaps[first + word],
            entries,
            Cursor.start(),
            manifest.send_counts[wave],
            send_row,
        )


def _split(address: Array) -> tuple[Array, Array]:
    return address >> PLACE_BITS, address & (1 << PLACE_BITS) - 1


def _sum_returns(returns: Ref, tokens: Ref, manifest: Manifest, rows_per_token: int) -> None:
    """A token's rows lie together, in order of device. Runs of tokens are read, summed and written two at a time."""
    length = min(max(_SUM_ROWS // rows_per_token, 1), tokens.shape[0])
    row, starts, start, end = tokens.shape[1:], manifest.return_starts, manifest.tokens[0], manifest.tokens[1]
    runs = lax.div(end - start + length - 1, length)

    def bounds(run: Array) -> tuple[Array, Array]:
        return jnp.minimum(start + run * length, end), jnp.minimum(start + (run + 1) * length, end)

    def sum_runs(parts: Ref, totals: Ref, read: Ref, written: Ref) -> None:
        def fetch(run: Array) -> None:
            first, stop = (starts[token] for token in bounds(run))
            source, target = returns.at[pl.ds(first, stop - first)], parts.at[run & 1, pl.ds(0, stop - first)]
            pl.when(stop > first)(lambda: pltpu.make_async_copy(source, target, read.at[run & 1]).start())

        def write(run: Array) -> Any:
            first, stop = bounds(run)
            source, target = totals.at[run & 1, pl.ds(0, stop - first)], tokens.at[pl.ds(first, stop - first)]
            return pltpu.make_async_copy(source, target, written.at[run & 1])

        fetch(jnp.int32(0))

        @pl.loop(0, runs)
        def _(run: Array) -> None:
            (first, stop), side = bounds(run), run & 1
            fetch(run + 1)
            base = starts[first]
            await_rows(returns, starts[stop] - base, read.at[side])
            pl.when(run >= 2)(lambda: write(run - 2).wait())

            @pl.loop(first, stop)
            def _(token: Array) -> None:
                def add(place: Array, total: Array) -> Array:
                    return total + parts[side, place - base].astype(jnp.float32)

                total = lax.fori_loop(starts[token], starts[token + 1], add, jnp.zeros(row, jnp.float32))
                totals[side, token - first] = total.astype(totals.dtype)

            write(run).start()

        pl.loop(jnp.maximum(runs - 2, 0), runs)(lambda run: write(run).wait())

    parts, totals = (pltpu.VMEM((2, rows, *row), tokens.dtype) for rows in (length * rows_per_token, length))
    pl.run_scoped(sum_runs, parts, totals, pltpu.SemaphoreType.DMA((2,)), pltpu.SemaphoreType.DMA((2,)))
