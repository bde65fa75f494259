"""A layer's weights on a mesh. Each host reads, pads and packs only what its own devices hold."""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from moe_cluster.errors import ConfigError
from moe_cluster.formats import Matrix
from moe_cluster.kernels.contract import ExpertWeights, LayerWeights
from moe_cluster.layer.plan import Plan
from moe_cluster.planning.layout import shard_width
from moe_cluster.planning.slots import EMPTY, check_placement, slot_of_expert
from moe_cluster.spec import ExpertSpec
from moe_cluster.weights import Expert, LayerReader, RouterWeights, router_arrays

_READERS = range(8, 33)  # that read a layer's experts at once
_READING_BYTES = 8  # that a weight can take while it is read and quantised
_LEAST_READING_BYTES = 64 << 20
_ALIGNMENT = 64  # from here on, XLA's CPU backend adopts a host buffer instead of copying it


def abstract_weights(plan: Plan) -> LayerWeights[jax.ShapeDtypeStruct]:
    """The shapes and shardings that `shard_weights` fills."""
    spec, roles = plan.spec, plan.roles

    def replicated(wanted: bool, *shape: int, dtype: Any = np.float32) -> Any:
        sharding = NamedSharding(plan.mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) if wanted else None

    def stack(
        expert: ExpertSpec, hidden: int, slots: int, slot_axes: tuple[str, ...], width_axes: tuple[str, ...]
    ) -> Any:
        shards = plan.size(width_axes)
        sharding = NamedSharding(plan.mesh, PartitionSpec(slot_axes, width_axes))
        packed = plan.kernel.pack(_zero_expert(expert, hidden, shard_width(expert, shards)))
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((slots, shards, *a.shape), a.dtype, sharding=sharding), packed
        )

    arrays = router_arrays(spec).items()
    router = RouterWeights(**{name: replicated(True, *shape, dtype=dtype) for name, (shape, dtype) in arrays})
    return LayerWeights(
        router,
        replicated(True, spec.num_experts, dtype=np.int32),
        stack(spec.experts, spec.expert_hidden, plan.num_slots, plan.expert_axes, plan.tensor_axes),
        stack(spec.shared, spec.hidden, 1, (), roles.token_copies) if spec.shared else None,
        replicated(plan.has_copies, plan.size(plan.expert_axes), plan.slots_per_device, dtype=np.int32),
    )


def shard_weights(reader: LayerReader, plan: Plan, placement: np.ndarray | None = None) -> LayerWeights[jax.Array]:
    """Puts a layer on the plan's mesh. `placement` gives the expert in each slot (-1: none)."""
    return read_shards(reader, plan, placement)()


def read_shards(
    reader: LayerReader, plan: Plan, placement: np.ndarray | None = None
) -> Callable[[], LayerWeights[jax.Array]]:
    """Reads this host's part of a layer into its own memory. Returns what puts that on the devices."""
    spec, abstract = plan.spec, abstract_weights(plan)
    placement = plan.default_placement if placement is None else np.array(placement)
    maps = _maps(placement, abstract, plan)
    router = reader.router()
    wanted, given = (jax.tree.map(lambda array: array.shape, tree) for tree in (abstract.router, router))
    if given != wanted:
        raise ConfigError(f"the layer's spec needs {wanted}, but its weights are {given}")
    shared = None
    if spec.shared and abstract.shared:
        stack = _Stack(lambda _, width: reader.shared(width), spec.shared, spec.hidden, abstract.shared, plan)
        shared = stack.read(np.zeros(1, np.int32))
    experts = _Stack(reader.expert, spec.experts, spec.expert_hidden, abstract.experts, plan).read(placement)

    def put() -> LayerWeights[jax.Array]:
        on_devices = jax.tree.map(_replicate, abstract.router, router)
        return jax.block_until_ready(LayerWeights(on_devices, experts=experts(), shared=shared and shared(), **maps))

    return put


class Placed(NamedTuple):
    weights: LayerWeights[jax.Array]
    placement: np.ndarray


def move_experts(old: Placed, placement: np.ndarray, reader: LayerReader, plan: Plan) -> Placed:
    """The same layer under another placement, beside the old one, which stays usable.

    It needs no other host and compiles nothing. It reads only the experts that this host lacks, and a device whose
    slots stay as they are shares its memory with the old layer.
    """
    abstract, placement = abstract_weights(plan), np.array(placement)
    maps = _maps(placement, abstract, plan)
    stack = _Stack(reader.expert, plan.spec.experts, plan.spec.expert_hidden, abstract.experts, plan)
    experts = stack.read(placement, old)()
    return Placed(replace(old.weights, experts=experts, **maps), placement)


def _maps(placement: np.ndarray, abstract: LayerWeights[jax.ShapeDtypeStruct], plan: Plan) -> dict[str, Any]:
    check_placement(placement, plan.spec.num_experts, plan.size(plan.expert_axes), plan.num_slots)
    table = abstract.placement
    return {
        "slot_of_expert": _replicate(abstract.slot_of_expert, slot_of_expert(placement, plan.spec.num_experts)),
        "placement": None if table is None else _replicate(table, placement.reshape(table.shape)),
    }


def _replicate(shape: jax.ShapeDtypeStruct, array: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(shape.shape, shape.sharding, lambda _: np.asarray(array, shape.dtype))


class _Stack:
    """Builds this host's part of a stack of experts."""

    def __init__(
        self,
        read: Callable[[int, slice], Expert],
        spec: ExpertSpec,
        hidden: int,
        abstract: ExpertWeights[jax.ShapeDtypeStruct],
        plan: Plan,
    ) -> None:
        self._read, self._spec, self._hidden, self._plan = read, spec, hidden, plan
        self._shapes, self._tree = jax.tree.flatten(abstract)
        first = self._shapes[0]
        self._width = shard_width(spec, first.shape[1])
        # By run of slots and shard of the width.
        self._holders: dict[tuple[range, int], list[jax.Device]] = defaultdict(list)
        for device, index in first.sharding.addressable_devices_indices_map(first.shape).items():
            self._holders[range(first.shape[0])[index[0]], index[1].start or 0].append(device)
        # Packed experts that are on our devices already: (expert, shard) to that device's arrays, and its row in them.
        self._held: dict[tuple[int, int], tuple[list[jax.Array], int]] = {}
        # Likewise those that are being read, for the slots that hold copies of them.
        self._coming: dict[tuple[int, int], tuple[Future[None], list[np.ndarray]]] = {}
        # As many readers as fit in half a layer's bytes, since two layers may be loading.
        layer = sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in self._shapes)
        fitting = max(layer // 2, _LEAST_READING_BYTES) // (_READING_BYTES * 3 * hidden * self._width)
        self._readers = min(max(fitting, _READERS[0]), _READERS[-1])

    def read(self, placement: np.ndarray, old: Placed | None = None) -> Callable[[], ExpertWeights[jax.Array]]:
        """Returns what puts it on the devices."""
        before: dict[jax.Device, list[jax.Array]] = defaultdict(list)
        if old:
            for leaf in jax.tree.leaves(old.weights.experts):
                for piece in leaf.addressable_shards:
                    before[piece.device].append(piece.data)
            for (slots, shard), devices in self._holders.items():
                self._remember(old.placement[slots], shard, before[devices[0]])
        changed = [
            key for key in self._holders if not (old and np.array_equal(old.placement[key[0]], placement[key[0]]))
        ]
        pool = ThreadPoolExecutor(self._readers)
        try:
            # Every device's reads are queued at once, so that a slow store's link stays full between two devices.
            staged = {(slots, shard): self._stage(placement[slots], shard, pool) for slots, shard in changed}
            for _, reads in staged.values():
                for read in reads:
                    read.result()
        finally:
            pool.shutdown(cancel_futures=True)

        def put() -> ExpertWeights[jax.Array]:
            pieces = [
                jax.device_put(staged[key][0], device) if key in staged else before[device]
                for key, devices in self._holders.items()
                for device in devices
            ]
            arrays = [
                jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, list(parts))
                for shape, parts in zip(self._shapes, zip(*pieces, strict=True), strict=True)
            ]
            return jax.block_until_ready(jax.tree.unflatten(self._tree, arrays))

        return put

    def _remember(self, experts: np.ndarray, shard: int, arrays: list[jax.Array]) -> None:
        for row, expert in enumerate(experts.tolist()):
            self._held.setdefault((expert, shard), (arrays, row))

    def _stage(
        self, experts: np.ndarray, shard: int, pool: ThreadPoolExecutor
    ) -> tuple[list[np.ndarray], list[Future[None]]]:
        """One device's arrays on the host, and the reads that are filling them."""
        host = [_aligned_zeros((len(experts), 1, *shape.shape[2:]), shape.dtype) for shape in self._shapes]
        reads = []
        for row, expert in enumerate(experts.tolist()):
            key, targets = (expert, shard), [array[row] for array in host]
            if key in self._held:
                arrays, source = self._held[key]
                for target, array in zip(targets, arrays, strict=True):
                    target[:] = np.asarray(array)[source]  # indexing on the device would compile
            elif key in self._coming:
                reads.append(pool.submit(_copy_once_read, *self._coming[key], targets))
            elif expert != EMPTY:
                reads.append(pool.submit(self._fill, expert, shard, targets))
                self._coming[key] = reads[-1], targets
        return host, reads

    def _fill(self, index: int, shard: int, targets: list[np.ndarray]) -> None:
        start, stop = shard * self._width, min((shard + 1) * self._width, self._spec.width)
        if start >= stop:
            return
        expert = self._read(index, slice(start, stop))
        _check_expert(expert, self._spec, self._hidden, stop - start)
        if shard and expert.down_bias is not None:  # the shards' results are summed, and the bias counts once
            expert = replace(expert, down_bias=np.zeros_like(expert.down_bias))
        packed = self._plan.kernel.pack(expert.padded(self._hidden, self._width))
        for target, leaf in zip(targets, jax.tree.leaves(packed), strict=True):
            target[0] = leaf


def _copy_once_read(read: Future[None], sources: list[np.ndarray], targets: list[np.ndarray]) -> None:
    read.result()
    for source, target in zip(sources, targets, strict=True):
        target[:] = source


def _check_expert(expert: Expert, spec: ExpertSpec, hidden: int, width: int) -> None:
    def traits(of: Expert) -> dict[str, list[object]]:
        matrices = of.gate, of.up, of.down
        return {
            "shapes": [matrix and matrix.shape for matrix in matrices],
            "biases": [None if bias is None else bias.shape for bias in (of.gate_bias, of.up_bias, of.down_bias)],
            "formats": [matrix and matrix.format for matrix in matrices],
        }

    given = traits(expert)
    for name, wanted in traits(_zero_expert(spec, hidden, width)).items():
        if given[name] != wanted:
            raise ConfigError(f"the layer's spec needs expert {name} {wanted}, but its weights have {given[name]}")


def _zero_expert(spec: ExpertSpec, hidden: int, width: int) -> Expert:
    biases = [np.zeros(size, np.float32) if spec.bias else None for size in (width, width, hidden)]
    return Expert(
        Matrix.zeros(spec.formats.gate, width, hidden) if spec.gated else None,
        Matrix.zeros(spec.formats.up, width, hidden),
        Matrix.zeros(spec.formats.down, hidden, width),
        biases[0] if spec.gated else None,
        *biases[1:],
    )


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
