"""How a backend splits a layer's weights over a mesh, and which backend and exchange `auto` means."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moe_cluster.errors import ConfigError
from moe_cluster.formats import round_up
from moe_cluster.planning.slots import slots_per_device
from moe_cluster.spec import Backend, Exchange, ExpertSpec, LayerSpec, MeshShape, require_one_of
from moe_cluster.weights import router_arrays


@dataclass(frozen=True, eq=False)
class ServiceLayout:
    """How a service's layers lie on its mesh. It stays the same for the life of the service."""

    mesh: MeshShape
    buckets: tuple[int, ...]
    expert_shards: int  # 1 if every device holds every expert
    placements: Mapping[int, np.ndarray]  # by layer: the expert in each slot, until experts are moved


def usable_cores() -> int:
    """A container's quota counts too: threads past it would be stopped in the middle of a step."""
    import joblib

    return int(joblib.cpu_count())


def visible_cores() -> int:
    """By which XLA sizes its own pool of threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_path(backend: str, exchange: str, mesh: MeshShape) -> tuple[Backend, Exchange]:
    """Resolves `auto`, and refuses a pair that does not exist."""
    backend = "gmm_ep" if backend == "auto" else backend
    require_one_of("backend", backend, Backend)
    if exchange == "auto":
        direct = backend == "fused_ep" or (backend == "gmm_ep" and mesh.attn_dp > 1)
        exchange = "all_to_all" if direct else "gather"
    require_one_of("exchange", exchange, Exchange)
    if backend == "gmm_tp" and exchange != "gather":
        raise ConfigError("gmm_tp keeps every expert on every device, so its exchange is gather; or use gmm_ep")
    if backend == "fused_ep" and exchange != "all_to_all":
        raise ConfigError("fused_ep has the all_to_all exchange built in; for gather, use gmm_ep")
    if backend == "fused_ep" and mesh.model > 1:
        raise ConfigError(f"fused_ep cannot split an expert's width, so it needs model=1; the mesh has {mesh}")
    return backend, exchange  # type: ignore[return-value]


def expert_shards(backend: Backend, mesh: MeshShape) -> int:
    return 1 if backend == "gmm_tp" else mesh.attn_dp * mesh.expert


def width_shards(backend: Backend, mesh: MeshShape) -> int:
    return mesh.devices // mesh.data // expert_shards(backend, mesh)


def shard_width(spec: ExpertSpec, shards: int) -> int:
    """The width that each shard holds. Splits fall on the down projection's scale blocks, so the last may be short."""
    return round_up(math.ceil(spec.width / shards), spec.formats.down.block or spec.formats.down.per_item)


def weight_bytes(spec: LayerSpec, backend: Backend, mesh: MeshShape, multiple: int = 1, spare_slots: int = 0) -> int:
    """One layer's bytes on one device, if its kernel pads each side of a matrix to `multiple`: 128 on TPU."""
    slots = slots_per_device(spec.num_experts, expert_shards(backend, mesh), spare_slots)
    total = slots * _expert_bytes(spec.experts, spec.expert_hidden, width_shards(backend, mesh), multiple)
    if spec.shared:
        total += _expert_bytes(spec.shared, spec.hidden, mesh.expert * mesh.model, multiple)
    return total + sum(math.prod(shape) * dtype.itemsize for shape, dtype in router_arrays(spec).values())


def _expert_bytes(spec: ExpertSpec, hidden: int, shards: int, multiple: int) -> int:
    hidden, width, formats = round_up(hidden, multiple), round_up(shard_width(spec, shards), multiple), spec.formats
    matrices = spec.gated * formats.gate.nbytes(width, hidden) + formats.up.nbytes(width, hidden)
    return matrices + formats.down.nbytes(hidden, width) + spec.bias * 4 * ((1 + spec.gated) * width + hidden)
