"""A layer's weights on a mesh. Each host reads, pads and packs only what its own devices hold."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from moe_cluster.errors import ConfigError
from moe_cluster.formats import Matrix
from moe_cluster.kernels.contract import Expert, ExpertWeights, Leaf
from moe_cluster.layer.plan import Plan
from moe_cluster.planning.layout import shard_width
from moe_cluster.planning.placement import EMPTY, default_placement, slot_of_expert
from moe_cluster.spec import ExpertSpec, Formats, LayerSpec

_READERS = 8
_ALIGNMENT = 64  # from here on, XLA's CPU backend adopts a host buffer instead of copying it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RouterWeights(Generic[Leaf]):
    """Float32, and the same on every device."""

    weight: Leaf  # [hidden, experts]
    bias: Leaf | None = None  # [experts]
    selection_bias: Leaf | None = None  # [experts]
    shared_gate: Leaf | None = None  # [hidden, 1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerWeights(Generic[Leaf]):
    router: RouterWeights[Leaf]
    slot_of_expert: Leaf  # data, not part of the program, so that moving an expert never recompiles
    experts: ExpertWeights[Leaf]  # leaves are [slots, width shards, *packed]
    shared: ExpertWeights[Leaf] | None  # leaves are [1, width shards, *packed]


class LayerReader(Protocol):
    """Where a layer's weights come from. Its methods are called from several threads."""

    def router(self) -> RouterWeights[np.ndarray]: ...

    def expert(self, index: int, width: slice) -> Expert:
        """A range of one routed expert's width."""

    def shared(self, width: slice) -> Expert: ...


@dataclass(frozen=True, eq=False)
class HostLayer:
    """A `LayerReader` over arrays in memory."""

    router_weights: RouterWeights[np.ndarray]
    experts: Sequence[Expert]
    shared_expert: Expert | None = None

    def router(self) -> RouterWeights[np.ndarray]:
        return self.router_weights

    def expert(self, index: int, width: slice) -> Expert:
        return self.experts[index].part(width)

    def shared(self, width: slice) -> Expert:
        if self.shared_expert is None:
            raise ConfigError("the layer's spec has a shared expert, but its weights have none")
        return self.shared_expert.part(width)


def abstract_weights(plan: Plan) -> LayerWeights[jax.ShapeDtypeStruct]:
    """The shapes and shardings that `shard_weights` fills."""
    spec, roles = plan.spec, plan.roles

    def replicated(wanted: bool, *shape: int, dtype: type = np.float32) -> Any:
        sharding = NamedSharding(plan.mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) if wanted else None

    def stack(expert: ExpertSpec, slots: int, slot_axes: tuple[str, ...], width_axes: tuple[str, ...]) -> Any:
        shards = plan.size(width_axes)
        sharding = NamedSharding(plan.mesh, PartitionSpec(slot_axes, width_axes))
        packed = plan.kernel.pack(_zero_expert(expert, spec.hidden, shard_width(expert, shards)))
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((slots, shards, *a.shape), a.dtype, sharding=sharding), packed
        )

    router = RouterWeights(
        replicated(True, spec.hidden, spec.num_experts),
        replicated(spec.routing.router_bias, spec.num_experts),
        replicated(spec.routing.selection_bias, spec.num_experts),
        replicated(spec.shared_gate, spec.hidden, 1),
    )
    return LayerWeights(
        router,
        replicated(True, spec.num_experts, dtype=np.int32),
        stack(spec.experts, plan.num_slots, plan.expert_axes, plan.tensor_axes),
        stack(spec.shared, 1, (), roles.token_copies) if spec.shared else None,
    )


def shard_weights(reader: LayerReader, plan: Plan, placement: np.ndarray | None = None) -> LayerWeights[jax.Array]:
    """Puts a layer on the plan's mesh. `placement` gives the expert in each slot (-1: none)."""
    spec, abstract = plan.spec, abstract_weights(plan)
    if placement is None:
        placement = default_placement(spec.num_experts, plan.size(plan.expert_axes))
    if placement.shape != (plan.num_slots,):
        raise ConfigError(f"this plan has {plan.num_slots} slots, but the placement has shape {placement.shape}")
    router = reader.router()
    wanted, given = (jax.tree.map(lambda array: array.shape, tree) for tree in (abstract.router, router))
    if given != wanted:
        raise ConfigError(f"the layer's spec needs {wanted}, but its weights are {given}")

    def replicate(shape: jax.ShapeDtypeStruct, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(shape.shape, shape.sharding, lambda _: np.asarray(array, shape.dtype))

    def routed(slot: int, width: slice) -> Expert | None:
        return None if placement[slot] == EMPTY else reader.expert(int(placement[slot]), width)

    shared = None
    if spec.shared and abstract.shared:
        shared = _shard_stack(lambda _, width: reader.shared(width), spec.shared, abstract.shared, plan)
    return LayerWeights(
        jax.tree.map(replicate, abstract.router, router),
        replicate(abstract.slot_of_expert, slot_of_expert(placement, spec.num_experts)),
        _shard_stack(routed, spec.experts, abstract.experts, plan),
        shared,
    )


def _shard_stack(
    read: Callable[[int, slice], Expert | None],
    spec: ExpertSpec,
    abstract: ExpertWeights[jax.ShapeDtypeStruct],
    plan: Plan,
) -> ExpertWeights[jax.Array]:
    shapes, tree = jax.tree.flatten(abstract)
    slots, shards = shapes[0].shape[:2]
    width = shard_width(spec, shards)
    holders: dict[tuple[range, int], list[jax.Device]] = defaultdict(list)
    for device, index in shapes[0].sharding.addressable_devices_indices_map(shapes[0].shape).items():
        holders[range(slots)[index[0]], index[1].start or 0].append(device)

    def fill(slot: int, shard: int, targets: list[np.ndarray]) -> None:
        start, stop = shard * width, min((shard + 1) * width, spec.width)
        if start >= stop or (expert := read(slot, slice(start, stop))) is None:
            return
        _check_expert(expert, spec, plan.spec, stop - start)
        if shard and expert.down_bias is not None:  # the shards' results are summed, and the bias counts once
            expert = replace(expert, down_bias=np.zeros_like(expert.down_bias))
        packed = plan.kernel.pack(expert.padded(plan.spec.hidden, width))
        for target, leaf in zip(targets, jax.tree.leaves(packed), strict=True):
            target[0] = leaf

    pieces = []
    with ThreadPoolExecutor(_READERS) as pool:
        for (held, shard), devices in holders.items():
            host = [_aligned_zeros((len(held), 1, *shape.shape[2:]), shape.dtype) for shape in shapes]
            for job in [pool.submit(fill, slot, shard, [a[row] for a in host]) for row, slot in enumerate(held)]:
                job.result()
            pieces += [jax.block_until_ready(jax.device_put(host, device)) for device in devices]
    arrays = [
        jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, list(parts))
        for shape, parts in zip(shapes, zip(*pieces, strict=True), strict=True)
    ]
    return jax.tree.unflatten(tree, arrays)


def _check_expert(expert: Expert, spec: ExpertSpec, layer: LayerSpec, width: int) -> None:
    hidden, matrices = layer.hidden, (expert.gate, expert.up, expert.down)
    biases = [None if bias is None else bias.shape for bias in (expert.gate_bias, expert.up_bias, expert.down_bias)]
    for name, wanted, given in (
        ("shapes", [(width, hidden), (width, hidden), (hidden, width)], [matrix.shape for matrix in matrices]),
        ("biases", [(size,) if spec.bias else None for size in (width, width, hidden)], biases),
        ("formats", spec.formats, Formats(*(matrix.format for matrix in matrices))),
    ):
        if given != wanted:
            raise ConfigError(f"the layer's spec needs expert {name} {wanted}, but its weights have {given}")


def _zero_expert(spec: ExpertSpec, hidden: int, width: int) -> Expert:
    biases = [np.zeros(size, np.float32) if spec.bias else None for size in (width, width, hidden)]
    return Expert(
        Matrix.zeros(spec.formats.gate, width, hidden),
        Matrix.zeros(spec.formats.up, width, hidden),
        Matrix.zeros(spec.formats.down, hidden, width),
        *biases,
    )


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
