"""A roofline estimate of one layer's step on a TPU slice, for uniform routing. None of it has been timed on one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moe_cluster.planning.chips import Slice
from moe_cluster.planning.layout import choose_path, expert_shards, weight_bytes, width_shards
from moe_cluster.planning.rounding import why_not_on_tpu
from moe_cluster.planning.traffic import LANES, sent_bytes
from moe_cluster.spec import Activations, Backend, Exchange, ExpertSpec, LayerSpec, MeshShape

# Assumed, for want of a measurement: what a collective costs before its first byte, and for each hop.
_LAUNCH_SECONDS, _HOP_SECONDS = 5e-6, 1e-6


class Path(NamedTuple):
    backend: Backend
    exchange: Exchange

    def __str__(self) -> str:
        return f"{self.backend} with {self.exchange}"


@dataclass(frozen=True)
class Deployment:
    spec: LayerSpec
    slice: Slice
    mesh: MeshShape
    activations: Activations | None = None


@dataclass(frozen=True)
class Estimate:
    """Seconds on the fullest device."""

    compute: float
    hbm: float
    links: float
    latency: float
    overlapped: bool  # whether rows travel while experts compute

    @property
    def seconds(self) -> float:
        work = max(self.compute, self.hbm)
        return self.latency + (max(work, self.links) if self.overlapped else work + self.links)

    @property
    def bound(self) -> str:
        return max(("compute", "hbm", "links", "latency"), key=lambda part: getattr(self, part))


def estimate(deployment: Deployment, path: Path, tokens: int) -> Estimate:
    spec, mesh, chip = deployment.spec, deployment.mesh, deployment.slice.chip
    seen, share = tokens / mesh.data, spec.routing.top_k / spec.router_outputs
    held = math.ceil(spec.num_experts / expert_shards(path.backend, mesh))
    areas = seen * share * held * spec.expert_hidden * spec.experts.width / width_shards(path.backend, mesh)
    areas /= _speed(deployment, spec.experts)
    if spec.shared:
        areas += tokens * spec.hidden * spec.shared.width / mesh.devices / _speed(deployment, spec.shared)
    # An expert that no token chose is not read, but some device always has one to read.
    used = max(1 - (1 - share) ** seen, 1 / held)
    sent = sent_bytes(spec, *path, mesh, tokens)
    collectives = (3 if mesh.attn_dp * mesh.expert > 1 else 0) + (mesh.expert > 1) + (mesh.model > 1)
    group = _group_shape(deployment.slice, mesh.data)
    hops = sum(size // 2 if wraps else size - 1 for size, wraps in group)
    return Estimate(
        compute=2 * (3 if spec.experts.gated else 2) * areas / (chip.flops / chip.devices),
        hbm=(used * weight_bytes(spec, path.backend, mesh, LANES) + 2 * sent) / (chip.hbm_bandwidth / chip.devices),
        links=link_seconds(sent, path.exchange, deployment.slice, mesh.data),
        latency=collectives * (_LAUNCH_SECONDS + hops * _HOP_SECONDS),
        overlapped=path.backend == "fused_ep",
    )


def _speed(deployment: Deployment, experts: ExpertSpec) -> int:
    """Of the matrix unit on these experts, over its speed in bfloat16."""
    activations = deployment.activations
    return 2 if activations and not why_not_on_tpu(activations, experts.used_formats, deployment.slice.chip) else 1


def link_seconds(sent: float, exchange: Exchange, slice: Slice, data_groups: int = 1) -> float:
    """The time for every device to send `sent` bytes within its data group. The busiest link sets it."""
    chip, group = slice.chip, [(size, wraps) for size, wraps in _group_shape(slice, data_groups) if size > 1]
    if not group:
        return 0
    one_way, chips = chip.ici_bandwidth / (4 * chip.dimensions), math.prod(size for size, _ in group)
    if exchange == "gather":  # a row enters a chip once, over any link of the worst-connected chip
        return sent / (one_way * sum(2 if wraps else 1 for _, wraps in group))
    # Half of what half the chips send crosses the middle of the longest axis.
    to_each = sent * chip.devices / (chips * chip.devices - 1) * chip.devices
    return to_each * chips * max(size / (8 if wraps else 4) for size, wraps in group) / one_way


def _group_shape(slice: Slice, data_groups: int) -> list[tuple[int, bool]]:
    """Each axis's length in one data group, and whether it is a ring. The groups halve the longest axis."""
    cubes = slice.chip.dimensions == 3 and all(size % 4 == 0 for size in slice.shape)
    axes = [(size, cubes if slice.chip.dimensions == 3 else size == 16) for size in slice.shape]
    while data_groups > 1 and max(axes)[0] > 1:
        longest = max(axes)
        axes[axes.index(longest)] = (longest[0] // 2, False)
        data_groups //= 2
    return axes


def candidate_paths(backend: str, exchange: str, mesh: MeshShape, on_tpu: bool) -> list[Path]:
    """What `auto` may choose among, the likeliest first. They share one layout of the weights."""
    named = Path(*choose_path(backend, exchange, mesh))
    if named.backend != "gmm_ep" or expert_shards("gmm_ep", mesh) == 1:
        return [named]
    paths = [named, Path("gmm_ep", "all_to_all"), Path("gmm_ep", "gather")]
    if backend == "auto" and on_tpu and mesh.model == 1:
        paths.append(Path("fused_ep", "all_to_all"))
    return [path for path in dict.fromkeys(paths) if exchange in ("auto", path.exchange)]
